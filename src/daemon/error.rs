//! What can go wrong in starting, reaching and stopping a daemon.

use super::engine;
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
    #[error("no keelfs pool is mounted at {0}; `findmnt -t fuse.keelfs` lists those that are")]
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
    /// For `map_err` on looking up a path that the user gave.
    pub fn reaching(path: &Path) -> impl FnOnce(io::Error) -> Error {
        move |cause| Error::Path { path: Text::from_path(path), cause }
    }

    /// For `map_err` on a system call that has no business failing.
    pub fn system<E: Into<io::Error>>(action: &'static str) -> impl FnOnce(E) -> Error {
        move |cause| Error::System { action, cause: cause.into() }
    }
}
