//! Takes mounts out of the directory tree.

use super::Error;
use super::mounts::{Mount, Table};
use super::patience::unless_hung;
use rustix::mount::UnmountFlags;
use std::io;
use std::process::{Command, Stdio};

#[derive(Clone, Copy, PartialEq)]
pub enum IfBusy {
    Refuse,
    /// Detach it at once, and let whoever still uses it get errors.
    Detach,
}

pub fn unmount(mount: &Mount, if_busy: IfBusy) -> Result<(), Error> {
    let result = match rustix::process::geteuid().is_root() {
        true => by_system_call(mount, if_busy),
        false => by_fusermount(mount, if_busy),
    };
    result.map_err(|cause| match cause.kind() {
        io::ErrorKind::ResourceBusy => Error::Busy(mount.name()),
        _ => Error::Unmount { mountpoint: mount.name(), cause },
    })
}

/// Unmounts a pool wherever it is now, since it may have been moved or bound elsewhere.
pub fn unmount_everywhere(device: &str, if_busy: IfBusy) -> Result<(), Error> {
    loop {
        let table = Table::read()?;
        let Some(mount) = table.newest_of(device) else { return Ok(()) };
        if table.pool_at(&mount.mountpoint) != Some(mount) {
            return Err(Error::Covered(mount.name()));
        }
        match unmount(mount, IfBusy::Refuse) {
            Err(Error::Busy(name)) if if_busy == IfBusy::Detach => {
                log::warn!("{name} is busy; detaching it from under its users");
                write_back(mount);
                unmount(mount, IfBusy::Detach)?;
            }
            result => result?,
        }
    }
}

/// Has the kernel hand over the dirty pages of files that are still open.
///
/// Another process does the asking: a daemon that is killed while it waits on its own mount can never exit.
fn write_back(mount: &Mount) {
    let mut sync = Command::new("sync");
    sync.arg("--file-system").arg(&mount.mountpoint).stdout(Stdio::null()).stderr(Stdio::null());
    if !matches!(unless_hung(move || sync.status()), Some(Ok(status)) if status.success()) {
        log::warn!("could not sync {}; unsynced writes to files that are still open may be lost", mount.name());
    }
}

fn by_system_call(mount: &Mount, if_busy: IfBusy) -> io::Result<()> {
    let mut flags = UnmountFlags::NOFOLLOW;
    flags.set(UnmountFlags::DETACH, if_busy == IfBusy::Detach);
    Ok(rustix::mount::unmount(&mount.mountpoint, flags)?)
}

fn by_fusermount(mount: &Mount, if_busy: IfBusy) -> io::Result<()> {
    let flags = if if_busy == IfBusy::Detach { "-uz" } else { "-u" };
    let output = Command::new("fusermount3").env("LC_ALL", "C").args([flags, "--"]).arg(&mount.mountpoint).output();
    let output = output.map_err(|cause| io::Error::other(format!("fusermount3: {cause}")))?;
    match String::from_utf8_lossy(&output.stderr).trim() {
        _ if output.status.success() => Ok(()),
        complaint if complaint.ends_with("busy") => Err(io::ErrorKind::ResourceBusy.into()),
        complaint => Err(io::Error::other(complaint)),
    }
}
