//! Why a command was refused. Each message names the thing, the cause and the next step.

use crate::disk::{BadChunkSize, FOLDER, Fault};
use crate::ids::MAX_COPIES;
use crate::jobs;
use crate::plan::{LayoutError, Obstacle};
use crate::report::Files;
use crate::settings::SettingError;
use crate::snapshots;
use crate::text::Text;
use crate::units::show_size;

const FILES_NAMED: usize = 20;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Work(#[from] jobs::Error),
    #[error(transparent)]
    Setting(#[from] SettingError),
    #[error(transparent)]
    Layout(#[from] LayoutError),
    #[error(transparent)]
    ChunkSize(#[from] BadChunkSize),
    #[error(transparent)]
    Snapshot(#[from] snapshots::Error),

    #[error("cannot use {0} as a disk: {1}; name a writable directory on a mounted filesystem")]
    Unusable(Text, String),
    #[error("{0} is a member of this pool already; `keelfs status` lists the disks")]
    AlreadyMember(Text),
    #[error(
        "{0} is a disk of a pool already, and may hold its data; `keelfs mount {0} POOL` mounts that pool, and then \
         `keelfs disk remove POOL {0}` frees the disk"
    )]
    OtherPool(Text),
    #[error("{0} still holds data from when it was in this pool; delete {0}/{FOLDER}, and then add it")]
    FormerMember(Text),
    #[error(
        "{0} is the path of a member that is not there; mount that disk, or put the new one in its place with \
         `keelfs disk replace POOL {0} {0}`"
    )]
    PathOfMissing(Text),
    #[error("{0} is named twice; name each disk once")]
    NamedTwice(Text),
    #[error("{inner} lies inside {outer}, which is a disk too; name a directory outside it")]
    Nested { inner: Text, outer: Text },
    #[error("{0} lies inside a keelfs pool; name a directory on a disk's own filesystem")]
    InsidePool(Text),
    #[error(
        "{0} and {1} are on one filesystem; check that each disk is mounted, or cap every such directory with --size"
    )]
    SharedFilesystem(Text, Text),
    #[error("{0} is on the root filesystem; mount the drive there, or to use this directory, cap it with --size")]
    RootFilesystem(Text),
    #[error("{0}: {1}")]
    SharedDrive(String, LayoutError),
    #[error("{0} offers {size}, and a disk needs {least}; use a larger disk or --size, or a smaller --chunk-size",
        size = show_size(*.1), least = show_size(*.2))]
    TooSmall(Text, u64, u64),
    #[error("a pool has at most {0} disks, and numbers each new one once; make another pool")]
    TooManyDisks(usize),
    #[error("copies cannot be {0:?}: it takes a number from 1 to {MAX_COPIES}")]
    Copies(String),
    #[error("{copies} copies need as many isolation groups, and the pool has {groups}; add a disk, or ask for fewer")]
    TooFewGroups { copies: u8, groups: usize },
    #[error("{0} is fixed when a pool is made; make a new pool with `keelfs create` to change it")]
    Fixed(&'static str),
    #[error("{0} applies to the whole pool; set it on the mountpoint. Only copies can be set below it")]
    PoolWide(String),

    #[error("{0} is not a disk of this pool; `keelfs status` lists them")]
    NotMember(Text),
    #[error("{0} cannot be removed: {1}")]
    CannotRemove(Text, Obstacle),
    #[error("{0} holds the only copy of data in {files}; bring the disk back, or give them up with --force",
        files = name_files(.1))]
    WouldLose(Text, Files),
    #[error(
        "{0} cannot go offline: it holds the only copy at hand of {1}; use `keelfs disk remove` to empty it instead"
    )]
    WouldHide(Text, String),
    #[error("{0} cannot come online: {1}; mount the disk, or drop it with `keelfs disk remove`")]
    CannotReturn(Text, String),
    #[error("{0} is being removed; cancel that with `keelfs disk mark POOL {0} normal` first")]
    Leaving(Text),
    #[error("rebalancing is off; turn it on with `keelfs set POOL rebalance.mode=auto rebalance.utilization=20`")]
    RebalancingOff,
    #[error("only a regular file has chunks; name one in the pool")]
    NotAFile,

    #[error("that path is in a snapshot, which never changes; name the same path in the pool itself")]
    InSnapshot,
    #[error("{path} is not inside the snapshot {name}; name a path in that snapshot, or in the pool itself")]
    OtherSnapshot { path: Text, name: Text },
    #[error("the pool was remounted read-only; `mount -o remount,rw POOL` lets it change again")]
    RemountedReadOnly,
}

impl From<Fault> for Error {
    fn from(fault: Fault) -> Error {
        Error::Work(fault.into())
    }
}

fn name_files(files: &Files) -> String {
    let named: Vec<_> = files.paths.iter().take(FILES_NAMED).map(Text::as_str).collect();
    match files.count - named.len() as u64 {
        0 => named.join(", "),
        more => format!("{} and {more} more files (`keelfs status --if-lost` lists them)", named.join(", ")),
    }
}
