//! Why stored data could not be read or written.

use rustix::io::Errno;
use std::io;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Fault {
    #[error("{0}")]
    System(Errno),
    #[error("the disk is not there")]
    Absent,
    #[error("the disk does not answer")]
    Hung,
    #[error("the stored bytes fail their checksum")]
    Corrupt,
    #[error("the block was given up with a dead disk")]
    GivenUp,
    #[error("a file of the pool is missing from its disk")]
    Vanished,
    #[error("a file of the pool is older than what was last written to it")]
    Stale,
    #[error("no space is left")]
    NoSpace,
    #[error("the pool is read-only")]
    ReadOnly,
    #[error("the work was cancelled")]
    Cancelled,
    #[error("the pool is being unmounted")]
    Stopping,
    #[error("no other disk has a sound replica of the metadata")]
    LastReplica,
    #[error("there is no such file in the pool")]
    NoSuchInode,
}

pub type Outcome<T = ()> = Result<T, Fault>;

impl Fault {
    /// Whether this process ran short of descriptors or memory, which says nothing of any disk or file.
    pub fn is_process_limit(self) -> bool {
        matches!(self, Fault::System(Errno::MFILE | Errno::NFILE | Errno::NOMEM))
    }

    /// Whether something ran out, so that the same call may succeed later.
    pub fn is_shortage(self) -> bool {
        self == Fault::NoSpace || self.is_process_limit()
    }

    /// Whether the work got no answer or was called off, which says nothing about the stored data.
    pub fn is_interruption(self) -> bool {
        matches!(self, Fault::Absent | Fault::Hung | Fault::Cancelled | Fault::Stopping)
    }

    /// Whether the disk is at fault, rather than one file or this process.
    pub fn blames_disk(self) -> bool {
        let is_ours = |errno| matches!(errno, Errno::CANCELED | Errno::OPNOTSUPP | Errno::EXIST | Errno::NOTEMPTY);
        matches!(self, Fault::System(errno) if !is_ours(errno)) && !self.is_process_limit()
    }
}

impl From<io::Error> for Fault {
    fn from(error: io::Error) -> Fault {
        Fault::from(&error)
    }
}

impl From<&io::Error> for Fault {
    fn from(error: &io::Error) -> Fault {
        match error.kind() {
            io::ErrorKind::NotFound => Fault::Vanished,
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => Fault::NoSpace,
            io::ErrorKind::InvalidData => Fault::Corrupt,
            _ => Fault::System(Errno::from_io_error(error).unwrap_or(Errno::IO)),
        }
    }
}

/// What an application is told.
impl From<Fault> for Errno {
    fn from(fault: Fault) -> Errno {
        match fault {
            Fault::NoSpace => Errno::NOSPC,
            Fault::ReadOnly => Errno::ROFS,
            Fault::NoSuchInode => Errno::STALE,
            Fault::System(Errno::OPNOTSUPP) => Errno::OPNOTSUPP,
            _ => Errno::IO,
        }
    }
}
