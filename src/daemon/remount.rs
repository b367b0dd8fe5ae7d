//! Changing a mount's flags. The kernel does that, and tells the daemon nothing.

use super::engine::Engine;
use super::mounts::{Mount, Table};
use super::options::Options;
use super::protocol::Request;
use super::{Error, client};
use crate::text::Text;
use rustix::event::{PollFd, PollFlags, poll};
use std::fs::File;
use std::path::Path;

/// Returns once everything is durable, and the daemon goes by the new flags.
pub fn remount(mountpoint: &Path, options: &Options) -> Result<(), Error> {
    let table = Table::read()?;
    let mount = table.pool_at(mountpoint).ok_or_else(|| Error::NotMounted(Text::from_path(mountpoint)))?;
    let flags = options.flags(mount.flags);
    let tell = || client::ask(mountpoint, &Request::Remount { writable: !flags.is_read_only() }).map(drop);
    tell()?;
    rustix::mount::mount_remount(mountpoint, flags.0, "").map_err(|errno| match errno {
        rustix::io::Errno::BUSY => Error::Busy(mount.name()),
        errno => Error::Remount { mountpoint: mount.name(), cause: errno.into() },
    })?;
    tell()
}

/// The daemon's part, both before and after.
pub(super) fn prepare(engine: &Engine, mount: &Mount, writable: bool) -> Result<(), Error> {
    if writable && engine.was_opened_read_only() {
        return Err(Error::OpenedReadOnly(mount.name()));
    }
    present(mount).inspect(|mount| engine.observe(mount, true));
    match engine.sync() {
        // A failed sync refuses only a change to read-only, which promises that everything is on the disks.
        Err(fault) if !writable => Err(Error::syncing(mount.name())(fault)),
        _ => Ok(()),
    }
}

/// Notices remounts that are made without the helper. Never returns while the table can be read.
pub(super) fn watch(engine: &Engine, mut mount: Mount) {
    let Ok(table) = File::open("/proc/self/mountinfo") else { return };
    loop {
        if let Some(changed) = present(&mount).filter(|now| now.flags != mount.flags) {
            engine.observe(&changed, true);
            let _ = engine.sync();
            mount = changed;
        }
        if rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(&table, PollFlags::PRI)], None)).is_err() {
            return;
        }
    }
}

/// The first of the pool's mounts. Any later one is bound to it.
fn present(mount: &Mount) -> Option<Mount> {
    Table::read().ok()?.pools().find(|now| now.device == mount.device).cloned()
}
