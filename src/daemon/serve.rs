//! A daemon's life, from mounting to closing.

use super::control::{Caller, Control};
use super::engine::{Engine, MountPlan};
use super::mounts::{Mount, Table};
use super::protocol::{Request, Response};
use super::unmount::{IfBusy, unmount, unmount_everywhere};
use super::{Error, guard, holders, memory_priority, remount};
use crate::text::Text;
use crossbeam_channel::{Receiver, Sender};
use sd_notify::NotifyState;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use std::path::Path;
use std::thread;
use std::time::Duration;

/// The kernel ends a session within this of its last unmount.
const SESSION_END: Duration = Duration::from_secs(5);

/// A reason to stop.
enum Stop {
    Asked(Caller),
    Signalled,
    SessionEnded,
}

/// Mounts a pool, calls `ready` once it serves, and returns when it is closed. The process must then exit.
pub fn serve(plan: &MountPlan, ready: impl FnOnce()) -> Result<(), Error> {
    std::env::set_current_dir("/").map_err(Error::system("leave the working directory"))?;
    memory_priority::claim();
    clear_mountpoint(&plan.mountpoint)?;
    // Signals are caught from before the mount exists, so that none leaves a dead mount behind.
    let signals = Signals::new([SIGTERM, SIGINT, SIGHUP]).map_err(Error::system("catch signals"))?;
    // Threads use the engine until the process exits.
    let engine: &Engine = Box::leak(Box::new(Engine::mount(plan).map_err(|error| match error.is_in_use() {
        true => Error::from(error).or_elsewhere(),
        false => error.into(),
    })?));
    let caller = answer_requests(engine, plan, signals, ready);
    notify(NotifyState::Stopping);
    let closed = engine.close().map_err(Error::from);
    if closed.is_ok() {
        log::info!("unmounted {}", Text::from_path(&plan.mountpoint));
    }
    if let Some(caller) = caller? {
        caller.reply(&closed.as_ref().map_or_else(|error| Response::Refused(error.to_string()), |()| Response::Done));
        // The client takes the end of the stream for the end of the process.
        std::mem::forget(caller);
    }
    closed
}

/// Makes way for a mount: detaches what a crash left there, and refuses to cover a live pool.
fn clear_mountpoint(mountpoint: &Path) -> Result<(), Error> {
    while let Some(mount) = Table::read()?.pool_at(mountpoint) {
        if !mount.is_dead() {
            return Err(Error::AlreadyMounted(mount.name()));
        }
        log::info!("detaching the dead mount at {}", mount.name());
        unmount(mount, IfBusy::Detach)?;
    }
    let is_directory = mountpoint.metadata().map_err(Error::reaching(mountpoint))?.is_dir();
    is_directory.then_some(()).ok_or_else(|| Error::NoMountpoint(Text::from_path(mountpoint)))
}

/// Answers requests until the pool is unmounted, and returns the client that asked for that, if one did.
///
/// The socket closes on return, before the slow part of stopping: the next mount may get the same device number.
fn answer_requests(
    engine: &'static Engine,
    plan: &MountPlan,
    signals: Signals,
    ready: impl FnOnce(),
) -> Result<Option<Caller>, Error> {
    let name = Text::from_path(&plan.mountpoint);
    let mount = Table::read()?.pool_at(&plan.mountpoint).cloned().ok_or_else(|| Error::NotMounted(name.clone()))?;
    engine.observe(&mount, false);
    if let Some(Err(error)) = mount.device_numbers().map(guard::start) {
        log::debug!("cannot start the guard: {error}");
    }
    let (stop, stops) = crossbeam_channel::unbounded();
    let _control = listen(engine, &mount, signals, stop).map_err(|cause| {
        detach(engine, &mount.device);
        Error::System { action: "start the control socket", cause }
    })?;
    log::info!("serving {} at {name}", plan.options.name);
    notify(NotifyState::Ready);
    ready();
    Ok(await_unmount(engine, &mount, &stops))
}

fn listen(
    engine: &'static Engine,
    mount: &Mount,
    mut signals: Signals,
    stop: Sender<Stop>,
) -> std::io::Result<Control> {
    let (on_signal, on_end) = (stop.clone(), stop.clone());
    thread::Builder::new().name("signals".into()).spawn(move || {
        // A hang-up is caught only so that it does not kill: systemd sends one right after SIGTERM to end a login.
        for _ in signals.forever().filter(|signal| *signal != SIGHUP) {
            let _ = on_signal.send(Stop::Signalled);
        }
    })?;
    thread::Builder::new().name("session".into()).spawn(move || {
        engine.wait(None);
        let _ = on_end.send(Stop::SessionEnded);
    })?;
    let (watched, served) = (mount.clone(), mount.clone());
    thread::Builder::new().name("remounts".into()).spawn(move || remount::watch(engine, watched))?;
    let done = |outcome: Result<(), Error>| {
        outcome.map_or_else(|error| Response::Refused(error.to_string()), |()| Response::Done)
    };
    Control::start(&mount.device, move |request, caller| match request {
        Request::Sync => caller.reply(&done(engine.sync().map_err(Error::syncing(served.name())))),
        request if let Some(guest) = caller.guest() => {
            let status = (request == Request::Status).then(|| engine.status_for(guest.uid, &guest.groups)).flatten();
            let refusal = || done(Err(Error::Forbidden { mountpoint: served.name(), owner: served.owner }));
            caller.reply(&status.map_or_else(refusal, |status| Response::Status(Box::new(status))));
        }
        Request::Unmount => drop(stop.send(Stop::Asked(caller))),
        Request::Remount { writable } => caller.reply(&done(remount::prepare(engine, &served, writable))),
        request => caller.reply(&engine.answer(request)),
    })
}

fn await_unmount(engine: &Engine, mount: &Mount, stops: &Receiver<Stop>) -> Option<Caller> {
    loop {
        match stops.recv().ok()? {
            Stop::Asked(caller) => match unmount_unused(engine, mount) {
                Ok(()) => return Some(caller),
                Err(error) => caller.reply(&Response::Refused(error.to_string())),
            },
            Stop::Signalled => {
                log::info!("stopping on a signal");
                detach(engine, &mount.device);
                return None;
            }
            Stop::SessionEnded => return None,
        }
    }
}

/// Unmounts, unless that would lose a write or cut someone off.
fn unmount_unused(engine: &Engine, mount: &Mount) -> Result<(), Error> {
    if engine.awaits_room() {
        return Err(Error::AwaitingRoom(mount.name()));
    }
    if let Some(holder) = holders::lasting(&Table::read()?, &mount.device) {
        return Err(Error::Held { mountpoint: mount.name(), holder: Box::new(holder) });
    }
    engine.unmounting(|| unmount_everywhere(&mount.device, IfBusy::Refuse))?;
    if engine.wait(Some(SESSION_END)) { Ok(()) } else { Err(Error::StillUsed(mount.name()).or_elsewhere()) }
}

/// Unmounts as far as it can. The pool has to be closed either way.
fn detach(engine: &Engine, device: &str) {
    if let Err(error) = engine.unmounting(|| unmount_everywhere(device, IfBusy::Detach)) {
        log::warn!("{error}");
    }
}

fn notify(state: NotifyState) {
    if let Err(error) = sd_notify::notify(&[state]) {
        log::warn!("cannot notify systemd: {error}");
    }
}
