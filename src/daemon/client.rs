//! The command line's end of the control socket.

use super::mounts::{self, Mount, Table};
use super::protocol::{Request, Response};
use super::unmount::{IfBusy, unmount};
use super::{Error, socket, wire};
use crate::fuse::SYNC_XATTR;
use crate::text::Text;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::{Duration, Instant};

/// A mount shows in the kernel's table a moment before its daemon listens.
const START_UP: Duration = Duration::from_secs(5);
const RETRY: Duration = Duration::from_millis(20);
/// Other requests may wait for disks, for as long as that takes.
const STATUS_TIMEOUT: Duration = Duration::from_secs(30);
const EXIT_TIMEOUT: Timespec = Timespec { tv_sec: 60, tv_nsec: 0 };

/// The mount of the pool that `path` lies in.
pub fn find(path: &Path) -> Result<Mount, Error> {
    let resolved = mounts::resolve(path)?;
    Table::read()?.pool_holding(&resolved).cloned().ok_or_else(|| Error::NotMounted(Text::from_path(resolved)))
}

/// Asks the daemon that serves `mountpoint` now. A refusal comes back as an error.
pub fn ask(mountpoint: &Path, request: &Request) -> Result<Response, Error> {
    exchange(&connect(mountpoint)?, mountpoint, request)
}

/// Returns once everything written to the pool that holds `path` is durable.
pub fn sync(path: &Path) -> Result<(), Error> {
    let mount = find(path)?;
    match rustix::fs::getxattr(&mount.mountpoint, SYNC_XATTR, &mut [0u8; 0]) {
        Ok(_) => Ok(()),
        // Another user's mount is closed even to root, so the daemon is asked instead. One from before an upgrade
        // refuses, and says what to do.
        Err(Errno::ACCESS | Errno::NODATA) => ask(&mount.mountpoint, &Request::Sync).map(drop),
        Err(Errno::NOTCONN | Errno::CONNABORTED) => Err(Error::Dead(mount.name())),
        Err(errno) => Err(Error::Unsynced { mountpoint: mount.name(), cause: errno.into() }),
    }
}

/// Unmounts a pool, live or dead. Returns once everything is durable and the daemon is gone.
pub fn stop(path: &Path) -> Result<(), Error> {
    let mount = find(path).map_err(Error::or_elsewhere)?;
    if mounts::resolve(path)? != mount.mountpoint {
        return Err(Error::NotMountpoint { path: Text::from_path(path), mountpoint: mount.name() });
    }
    match stop_daemon(&mount) {
        // A daemon that was just killed still takes connections for a moment.
        Err(Error::Dead(_) | Error::Unanswered { .. }) if mount.is_dead() => {
            log::warn!("the daemon behind {} had died; the next mount recovers the pool", mount.name());
            unmount(&mount, IfBusy::Detach)
        }
        result => result,
    }
}

fn stop_daemon(mount: &Mount) -> Result<(), Error> {
    let stream = connect(&mount.mountpoint)?;
    // A daemon outside this PID namespace has no number here; the end of the stream then stands for its exit.
    let pid = socket::peer(&stream).ok().and_then(|peer| Pid::from_raw(peer.pid()));
    let process = pid.and_then(|pid| pidfd_open(pid, PidfdFlags::empty()).ok());
    exchange(&stream, &mount.mountpoint, &Request::Unmount)?;
    let exit = process.unwrap_or_else(|| stream.into());
    match poll(&mut [PollFd::new(&exit, PollFlags::IN)], Some(&EXIT_TIMEOUT)) {
        Ok(0) => Err(Error::Lingering(mount.name())),
        result => result.map(drop).map_err(Error::system("wait for the daemon to exit")),
    }
}

fn connect(mountpoint: &Path) -> Result<UnixStream, Error> {
    let started = Instant::now();
    loop {
        let table = Table::read()?;
        let mount = table.pool_at(mountpoint).ok_or_else(|| Error::NotMounted(Text::from_path(mountpoint)))?;
        match socket::connect(mount).map_err(Error::system("read /proc/net/unix"))? {
            Some(stream) => return Ok(stream),
            None if mount.is_dead() => return Err(Error::Dead(mount.name())),
            None if started.elapsed() > START_UP => return Err(Error::Unreachable(mount.name())),
            None => std::thread::sleep(RETRY),
        }
    }
}

fn exchange(stream: &UnixStream, mountpoint: &Path, request: &Request) -> Result<Response, Error> {
    let timeout = (*request == Request::Status).then_some(STATUS_TIMEOUT);
    stream.set_read_timeout(timeout).map_err(Error::system("set up the control socket"))?;
    // The daemon may refuse and hang up without reading, so its answer says more than a failure to send.
    let _ = wire::send(stream, request);
    match wire::receive(stream, wire::LARGEST_RESPONSE) {
        Ok(Response::Refused(reason)) => Err(Error::Refused(reason)),
        Ok(response) => Ok(response),
        Err(cause) => Err(Error::Unanswered { mountpoint: Text::from_path(mountpoint), cause }),
    }
}
