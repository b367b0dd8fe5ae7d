//! Why a command on snapshots was refused. Each message names the thing, the cause and the next step.

use super::MOST_SNAPSHOTS;
use crate::disk::Fault;
use crate::ids::Epoch;
use crate::text::Text;
use rustix::io::Errno;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("\"{0}\" cannot name a snapshot: {1}; choose another name")]
    BadName(Text, &'static str),
    #[error("there is a snapshot named {0} already; choose another name, or delete it with `keelfs snapshot delete`")]
    Taken(Text),
    #[error("there is no snapshot named {0}; `keelfs snapshot list POOL` lists them")]
    Unknown(Text),
    #[error("snapshot {0} has no {1}; look for it in the folder that `keelfs snapshot list POOL` names")]
    UnknownPath(Text, Text),
    #[error("{0} cannot be restored: a part of its path is no longer a directory; restore that part, or move it away")]
    Blocked(Text),
    #[error("the pool has {MOST_SNAPSHOTS} snapshots, which is the limit; delete some with `keelfs snapshot delete`")]
    TooMany,
    #[error("the pool has had {} snapshots, which is all that it can number; copy it to a new pool", Epoch::LAST)]
    NoNumber,
    #[error("the pool is mounted read-only; mount it again without `-o ro` to change it")]
    ReadOnly,
    #[error("the pool is full; delete files or snapshots, or add a disk")]
    Full,
    #[error("what was written could not be synced in time; `keelfs status` shows whether a disk does not answer")]
    Stalled,
    #[error("the pool's disks failed: {0}; `keelfs status` shows which")]
    Fault(Fault),
    #[error(
        "the restore stopped part of the way: {cause}; put that right and run it again, or undo it with \
         `keelfs snapshot restore POOL {undo}`"
    )]
    Unfinished { cause: Errno, undo: Text },
    #[error("the restore was cut short because the pool is being unmounted; the next mount finishes it")]
    Interrupted,
}

impl From<Fault> for Error {
    fn from(fault: Fault) -> Error {
        match fault {
            Fault::ReadOnly => Error::ReadOnly,
            Fault::NoSpace => Error::Full,
            Fault::Hung => Error::Stalled,
            _ => Error::Fault(fault),
        }
    }
}
