//! Takes mounts out of the directory tree.

use super::Error;
use super::mounts::{Mount, Table};
use crate::io::spawn_apart;
use rustix::mount::UnmountFlags;
use std::io;
use std::process::Command;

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
                unmount(mount, IfBusy::Detach)?;
            }
            result => result?,
        }
    }
}

fn by_system_call(mount: &Mount, if_busy: IfBusy) -> io::Result<()> {
    let mut flags = UnmountFlags::NOFOLLOW;
    flags.set(UnmountFlags::DETACH, if_busy == IfBusy::Detach);
    // The kernel may wait for the daemon, which is this process.
    let mountpoint = mount.mountpoint.clone();
    let unmounting = spawn_apart("unmount", move || rustix::mount::unmount(&mountpoint, flags))?;
    Ok(unmounting.join().expect("a panic ends the process")?)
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
