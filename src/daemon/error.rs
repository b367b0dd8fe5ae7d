//! What can go wrong in starting, reaching and stopping a daemon.

use super::engine;
use super::holders::Holder;
use super::wire::WireError;
use crate::text::Text;
use std::io;
use std::path::Path;

/// Each message names the thing, the cause and the next step.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Engine(#[from] engine::Error),
    /// The daemon's own words.
    #[error("{0}")]
    Refused(String),
    #[error("cannot reach {path}: {cause}; check the path")]
    Path { path: Text, cause: io::Error },
    #[error("there is no directory {0} to mount on; make one with `mkdir`")]
    NoMountpoint(Text),
    #[error("no keelfs pool is mounted at {0}; `findmnt -t fuse.keelfs,fuseblk.keelfs` lists those that are")]
    NotMounted(Text),
    #[error("{path} is inside a pool, and not its mountpoint; run `keelfs unmount {mountpoint}`")]
    NotMountpoint { path: Text, mountpoint: Text },
    #[error("a keelfs pool is already mounted at {0}; choose another mountpoint, or run `keelfs unmount {0}` first")]
    AlreadyMounted(Text),
    #[error("the daemon behind {0} has died; run `keelfs mount SOURCE {0}` to recover, or `keelfs unmount {0}`")]
    Dead(Text),
    #[error("the daemon behind {0} has no control socket here; run this in the network namespace that mounted it")]
    Unreachable(Text),
    #[error("the daemon behind {mountpoint} gave no answer: {cause}; see its log and `keelfs status {mountpoint}`")]
    Unanswered { mountpoint: Text, cause: WireError },
    #[error("{0} is busy, and stays mounted; close what `fuser -vm {0}` lists, and try again")]
    Busy(Text),
    #[error("{mountpoint} is busy, and stays mounted: {holder}")]
    Held { mountpoint: Text, holder: Box<Holder> },
    #[error(
        "{0} is detached, but a program or another mount namespace still uses it; \
         the daemon serves on, and stops by itself after its last user, whom `lsof` or `lsns -t mnt` may find"
    )]
    StillUsed(Text),
    /// An error that these mounts may explain.
    #[error("{0}{lines}", lines = .1.iter().map(|holder| format!("\n{holder}")).collect::<String>())]
    Elsewhere(Box<Error>, Vec<Holder>),
    #[error(
        "{0} stays mounted, since data that was written to it is waiting for room; \
         free some space on its disks or run `keelfs disk add {0} DISK`, and try again"
    )]
    AwaitingRoom(Text),
    #[error("not everything in {mountpoint} could be made durable: {cause}; run `keelfs status {mountpoint}`")]
    Unsynced { mountpoint: Text, cause: io::Error },
    #[error("cannot remount {mountpoint}: {cause}; run this as root, or unmount the pool and mount it anew")]
    Remount { mountpoint: Text, cause: io::Error },
    #[error(
        "{0} was mounted with `ro`, so its disks are not open for writing; run `keelfs unmount {0}`, and mount it anew"
    )]
    OpenedReadOnly(Text),
    #[error(
        "permission denied: only root and the user who mounted {mountpoint} (uid {owner}) may command it, \
         and only those who may read it may see its status; use sudo"
    )]
    Forbidden { mountpoint: Text, owner: u32 },
    #[error("another filesystem is mounted over the pool at {0}; run `umount {0}` first")]
    Covered(Text),
    #[error("cannot unmount {mountpoint}: {cause}; try `umount {mountpoint}` as root")]
    Unmount { mountpoint: Text, cause: io::Error },
    #[error("{0} is unmounted and durable, but its daemon has not exited; look for a hung disk in `dmesg`")]
    Lingering(Text),
    #[error("the daemon ended while starting ({0}); run `keelfs mount -f` to see why")]
    DiedStarting(std::process::ExitStatus),
    #[error("cannot {action}: {cause}")]
    System { action: &'static str, cause: io::Error },
}

impl Error {
    /// Adds the pools that are mounted only in other namespaces.
    pub(super) fn or_elsewhere(self) -> Error {
        match super::mounts::Table::read().map(|table| super::holders::mounted_only_elsewhere(&table)) {
            Ok(strays) if !strays.is_empty() => Error::Elsewhere(Box::new(self), strays),
            _ => self,
        }
    }

    /// For `map_err` on looking up a path that the user gave.
    pub fn reaching(path: &Path) -> impl FnOnce(io::Error) -> Error {
        move |cause| Error::Path { path: Text::from_path(path), cause }
    }

    /// For `map_err` on a sync.
    pub fn syncing(mountpoint: Text) -> impl FnOnce(crate::disk::Fault) -> Error {
        move |fault| Error::Unsynced { mountpoint, cause: io::Error::other(fault) }
    }

    /// For `map_err` on a system call that has no business failing.
    pub fn system<E: Into<io::Error>>(action: &'static str) -> impl FnOnce(E) -> Error {
        move |cause| Error::System { action, cause: cause.into() }
    }
}
