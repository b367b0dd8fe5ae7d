//! Everything that keelfs asks of the host's filesystems. Every call may block.

use std::collections::BTreeSet;
use std::io::{self, IoSlice};
use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub trait Host: Send + Sync {
    fn attach(&self, directory: &Path) -> io::Result<Arc<dyn Volume>>;
    /// Where a disk that has changed its path may be found.
    fn mountpoints(&self) -> Vec<PathBuf>;
    /// How many files this process may have open.
    fn descriptor_limit(&self) -> u64;
    /// A note that the host keeps apart from the disks.
    fn recall(&self, name: &str) -> io::Result<Vec<u8>>;
    /// Replaces a note, durably.
    fn remember(&self, name: &str, note: &[u8]) -> io::Result<()>;
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Access {
    pub write: bool,
    pub create: bool,
    /// Bypass the page cache, if the filesystem can.
    pub direct: bool,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Space {
    pub used: u64,
    pub available: u64,
    /// Free inodes, where the filesystem has a fixed number.
    pub inodes: Option<u64>,
    /// Equal for directories on one filesystem.
    pub device: u64,
    /// Equal for those too that are in different subvolumes, and so share their room. `None` where `device` tells.
    pub filesystem: Option<u64>,
}

/// What the kernel knows to be wrong with a directory's filesystem.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
pub enum Ailment {
    #[strum(to_string = "its filesystem has shut down")]
    ShutDown,
    #[strum(to_string = "its filesystem has turned read-only")]
    ReadOnly,
    #[strum(to_string = "its device is gone")]
    DeviceGone,
    /// Or the directory was moved. It still works, for those who have it open.
    #[strum(to_string = "its filesystem was unmounted")]
    Unmounted,
}

/// What lies underneath a directory.
#[derive(Clone, Debug, Default)]
pub struct Backing {
    /// As in [`Space`].
    pub filesystem: Option<u64>,
    /// It is the root filesystem, as the bare mountpoint of a drive is.
    pub is_root: bool,
    /// The kernel's names for them, such as `sda`, which last only while they stay plugged in. Empty if there is no
    /// telling, as for a network filesystem.
    pub drives: BTreeSet<String>,
}

#[derive(Clone, Copy, Debug)]
pub enum Deletion<'a> {
    /// A name was deleted from a watched directory, or moved out of it, by anyone.
    Of { directory: &'a str, name: &'a str },
    /// Any number of names may have been.
    Untold,
}

/// Must not wait for anything.
pub type Listener = Arc<dyn Fn(Deletion<'_>) + Send + Sync>;

/// An open directory. Names are relative to it, and `.` is itself.
pub trait Volume: Send + Sync {
    fn enter(&self, name: &str) -> io::Result<Arc<dyn Volume>>;
    fn open(&self, name: &str, access: Access) -> io::Result<Arc<dyn Handle>>;
    fn make_dir(&self, name: &str) -> io::Result<()>;
    fn remove(&self, name: &str) -> io::Result<()>;
    /// Replaces `to` in one step.
    fn rename(&self, from: &str, to: &str) -> io::Result<()>;
    fn remove_dir(&self, name: &str) -> io::Result<()>;
    /// Makes a directory's entries durable.
    fn sync_dir(&self, name: &str) -> io::Result<()>;
    fn list(&self, name: &str) -> io::Result<Vec<String>>;
    fn space(&self) -> io::Result<Space>;
    fn backing(&self) -> Backing {
        Backing::default()
    }
    /// Reaches no drive. The directory is expected at `path`, with `file` in it, and with `write`, to be writable.
    fn ailment(&self, _path: &Path, _file: &str, _write: bool) -> Option<Ailment> {
        None
    }
    /// Tells `listener` of deletions in one directory, until this is dropped. All calls must pass the same listener.
    fn watch(&self, directory: &str, listener: &Listener) -> io::Result<()>;
    /// Returns once every deletion so far has been told. It never waits for the disk.
    fn hear_deletions(&self);
    /// If this directory has been deleted, makes it again as `name`, durably and locked, and stands for the new one.
    fn revive(&self, name: &str) -> io::Result<()>;
    /// Keeps other processes out until it drops or unlocks. False if one has it already.
    fn try_lock(&self) -> io::Result<bool>;
    fn unlock(&self);
}

/// An open file.
pub trait Handle: Send + Sync {
    /// Fills `into`; what lies past the end reads as zeros.
    fn read(&self, into: &mut [u8], offset: u64) -> io::Result<()>;
    /// Like `read`, but returns false rather than wait for the disk.
    fn read_cached(&self, into: &mut [u8], offset: u64) -> bool;
    fn write(&self, pieces: &mut [IoSlice<'_>], offset: u64) -> io::Result<()>;
    /// Makes data and length durable.
    fn sync(&self) -> io::Result<()>;
    fn size(&self) -> io::Result<u64>;
    /// The room that it takes on its disk.
    fn allocated(&self) -> io::Result<u64>;
    fn resize(&self, size: u64) -> io::Result<()>;
    fn allocate(&self, offset: u64, len: u64) -> io::Result<()>;
    fn punch(&self, offset: u64, len: u64) -> io::Result<()>;
    /// Lets go of cached pages, so that the next read asks the disk.
    fn uncache(&self);
    /// Whether a write has reached the device when it returns.
    fn is_direct(&self) -> bool;
    /// What a ring can use. A simulated file has none.
    fn descriptor(&self) -> Option<BorrowedFd<'_>>;
}
