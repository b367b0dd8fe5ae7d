//! The real filesystems.

mod backing;
mod deletions;
mod vitals;

use super::raw::extents;
use super::volume::Backing;
use super::{Access, Ailment, BLOCK, Handle, Host, Listener, Space, Volume};
use deletions::Watches;
use parking_lot::Mutex;
use rustix::fs::{self, AtFlags, FallocateFlags, FlockOperation, Mode, OFlags};
use rustix::io::{Errno, ReadWriteFlags, retry_on_intr};
use std::io::{self, IoSlice, IoSliceMut, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use vitals::Vitals;

const DIRECTORY: OFlags = OFlags::DIRECTORY.union(OFlags::CLOEXEC);

pub struct RealHost {
    pub state_dir: PathBuf,
    pub mountpoints: fn() -> Vec<PathBuf>,
}

impl RealHost {
    pub fn from_environment(mountpoints: fn() -> Vec<PathBuf>) -> RealHost {
        let set = |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let personal = || set("XDG_STATE_HOME").or_else(|| Some(std::env::home_dir()?.join(".local/state")));
        let base = if rustix::process::geteuid().is_root() { None } else { personal() };
        let state_dir = set("KEELFS_STATE_DIR").unwrap_or(base.unwrap_or("/var/lib".into()).join("keelfs"));
        RealHost { state_dir, mountpoints }
    }
}

impl Host for RealHost {
    fn attach(&self, directory: &Path) -> io::Result<Arc<dyn Volume>> {
        Ok(Arc::new(Directory::new(fs::open(directory, DIRECTORY, Mode::empty())?)))
    }

    fn mountpoints(&self) -> Vec<PathBuf> {
        (self.mountpoints)()
    }

    fn descriptor_limit(&self) -> u64 {
        rustix::process::getrlimit(rustix::process::Resource::Nofile).current.unwrap_or(u64::MAX)
    }

    fn recall(&self, name: &str) -> io::Result<Vec<u8>> {
        std::fs::read(self.state_dir.join(name))
    }

    fn remember(&self, name: &str, note: &[u8]) -> io::Result<()> {
        std::fs::create_dir_all(&self.state_dir)?;
        // In place: a torn note confirms nothing, which is safe, while an old one that outlived a failed write is not.
        let mut file = std::fs::File::create(self.state_dir.join(name))?;
        let written = file.write_all(note);
        file.sync_all().and(written)
    }
}

struct Directory {
    descriptor: Mutex<Arc<OwnedFd>>,
    traits: Traits,
    vitals: Mutex<Vitals>,
    watches: Watches,
    reviving: Mutex<()>,
}

/// What is found out about a directory's filesystem once, on first need.
#[derive(Default)]
struct Traits {
    filesystem: OnceLock<Option<u64>>,
    takes_direct_blocks: OnceLock<bool>,
}

/// Whether direct I/O may be as small as a block. With larger sectors, only the page cache can fill in the rest.
fn takes_direct_blocks(file: &OwnedFd) -> bool {
    let alignment = fs::statx(file, "", AtFlags::EMPTY_PATH, fs::StatxFlags::DIOALIGN);
    !alignment.is_ok_and(|needs| needs.stx_dio_offset_align.max(needs.stx_dio_mem_align) as usize > BLOCK)
}

impl Directory {
    fn new(descriptor: OwnedFd) -> Directory {
        let (traits, vitals, watches, reviving) = Default::default();
        Directory { descriptor: Mutex::new(Arc::new(descriptor)), traits, vitals, watches, reviving }
    }

    fn fd(&self) -> Arc<OwnedFd> {
        self.descriptor.lock().clone()
    }

    fn open_dir(&self, name: &str) -> io::Result<OwnedFd> {
        Ok(fs::openat(self.fd(), name, DIRECTORY | OFlags::NOFOLLOW, Mode::empty())?)
    }
}

impl Volume for Directory {
    fn enter(&self, name: &str) -> io::Result<Arc<dyn Volume>> {
        Ok(Arc::new(Directory::new(self.open_dir(name)?)))
    }

    fn open(&self, name: &str, access: Access) -> io::Result<Arc<dyn Handle>> {
        let mut flags = OFlags::CLOEXEC | OFlags::NOFOLLOW;
        flags.set(OFlags::RDWR, access.write);
        flags.set(OFlags::CREATE, access.create);
        let file = fs::openat(self.fd(), name, flags, Mode::RUSR | Mode::WUSR)?;
        // Set afterwards, so that a refusal (no O_DIRECT here, or not our file) leaves the file open and usable.
        let quiet = if fs::fcntl_setfl(&file, OFlags::NOATIME).is_ok() { OFlags::NOATIME } else { OFlags::empty() };
        let direct = access.direct
            && *self.traits.takes_direct_blocks.get_or_init(|| takes_direct_blocks(&file))
            && fs::fcntl_setfl(&file, quiet | OFlags::DIRECT).is_ok();
        if direct && !access.create {
            extents::preload(file.as_fd());
        }
        Ok(Arc::new(OpenFile { file, direct }))
    }

    fn make_dir(&self, name: &str) -> io::Result<()> {
        Ok(fs::mkdirat(self.fd(), name, Mode::RWXU)?)
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        Ok(fs::unlinkat(self.fd(), name, AtFlags::empty())?)
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        Ok(fs::renameat(self.fd(), from, self.fd(), to)?)
    }

    fn remove_dir(&self, name: &str) -> io::Result<()> {
        Ok(fs::unlinkat(self.fd(), name, AtFlags::REMOVEDIR)?)
    }

    fn sync_dir(&self, name: &str) -> io::Result<()> {
        Ok(fs::fsync(self.open_dir(name)?)?)
    }

    fn list(&self, name: &str) -> io::Result<Vec<String>> {
        let mut names = Vec::new();
        for entry in fs::Dir::new(self.open_dir(name)?)? {
            names
                .extend(entry?.file_name().to_str().ok().filter(|name| !matches!(*name, "." | "..")).map(String::from));
        }
        Ok(names)
    }

    fn space(&self) -> io::Result<Space> {
        let space = fs::fstatvfs(self.fd())?;
        let device = fs::fstat(self.fd())?.st_dev;
        // A filesystem with no size of its own, such as ramfs, reports zeros.
        let available = if space.f_blocks == 0 { 1 << 50 } else { space.f_bavail * space.f_frsize };
        Ok(Space {
            used: space.f_blocks.saturating_sub(space.f_bfree) * space.f_frsize,
            available,
            inodes: (space.f_files > 0).then_some(space.f_favail),
            device,
            filesystem: *self.traits.filesystem.get_or_init(|| self.backing().filesystem),
        })
    }

    fn backing(&self) -> Backing {
        Backing::of(self.fd().as_fd())
    }

    fn ailment(&self, path: &Path, file: &str, write: bool) -> Option<Ailment> {
        self.vitals.lock().check(self.fd().as_fd(), path, file, write)
    }

    fn watch(&self, directory: &str, listener: &Listener) -> io::Result<()> {
        self.watches.add(&self.open_dir(directory)?, directory, listener)
    }

    fn hear_deletions(&self) {
        self.watches.catch_up();
    }

    fn revive(&self, name: &str) -> io::Result<()> {
        let _reviving = self.reviving.lock();
        let old = fs::fstat(self.fd())?;
        if old.st_nlink > 0 {
            return Ok(());
        }
        // A deleted directory still knows its parent.
        let parent = Directory::new(self.open_dir("..")?);
        match fs::statat(parent.fd(), name, AtFlags::SYMLINK_NOFOLLOW) {
            // Some network filesystems count no links to any directory.
            Ok(there) if there.st_ino == old.st_ino => return Ok(()),
            // What somebody else has made there meanwhile is not ours.
            Ok(_) => return Err(io::ErrorKind::NotFound.into()),
            Err(_) => parent.make_dir(name)?,
        }
        let successor = Arc::new(parent.open_dir(name)?);
        fs::flock(&successor, FlockOperation::NonBlockingLockExclusive)?;
        let _deleted = std::mem::replace(&mut *self.descriptor.lock(), successor);
        parent.sync_dir(".")
    }

    fn try_lock(&self) -> io::Result<bool> {
        match fs::flock(self.fd(), FlockOperation::NonBlockingLockExclusive) {
            Err(Errno::WOULDBLOCK) => Ok(false),
            outcome => Ok(outcome.map(|()| true)?),
        }
    }

    fn unlock(&self) {
        let _ = fs::flock(self.fd(), FlockOperation::Unlock);
    }
}

struct OpenFile {
    file: OwnedFd,
    direct: bool,
}

impl Handle for OpenFile {
    fn read(&self, into: &mut [u8], offset: u64) -> io::Result<()> {
        let mut done = 0;
        while done < into.len() {
            let read = retry_on_intr(|| rustix::io::pread(&self.file, &mut into[done..], offset + done as u64))?;
            done += read;
            // A direct read stops inside a block only at the end, and could not go on from there.
            if read == 0 || (self.direct && done % BLOCK != 0) {
                break;
            }
        }
        into[done..].fill(0);
        Ok(())
    }

    fn read_cached(&self, into: &mut [u8], offset: u64) -> bool {
        let len = into.len();
        rustix::io::preadv2(&self.file, &mut [IoSliceMut::new(into)], offset, ReadWriteFlags::NOWAIT) == Ok(len)
    }

    fn write(&self, mut pieces: &mut [IoSlice<'_>], mut offset: u64) -> io::Result<()> {
        while !pieces.is_empty() {
            let written = retry_on_intr(|| rustix::io::pwritev(&self.file, pieces, offset))?;
            if written == 0 {
                return Err(io::ErrorKind::WriteZero.into());
            }
            offset += written as u64;
            IoSlice::advance_slices(&mut pieces, written);
        }
        Ok(())
    }

    fn sync(&self) -> io::Result<()> {
        Ok(fs::fdatasync(&self.file)?)
    }

    fn size(&self) -> io::Result<u64> {
        Ok(fs::fstat(&self.file)?.st_size as u64)
    }

    fn allocated(&self) -> io::Result<u64> {
        Ok(fs::fstat(&self.file)?.st_blocks as u64 * 512)
    }

    fn resize(&self, size: u64) -> io::Result<()> {
        Ok(fs::ftruncate(&self.file, size)?)
    }

    fn allocate(&self, offset: u64, len: u64) -> io::Result<()> {
        Ok(retry_on_intr(|| fs::fallocate(&self.file, FallocateFlags::empty(), offset, len))?)
    }

    fn punch(&self, offset: u64, len: u64) -> io::Result<()> {
        Ok(fs::fallocate(&self.file, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, offset, len)?)
    }

    fn uncache(&self) {
        let _ = fs::fadvise(&self.file, 0, None, fs::Advice::DontNeed);
    }

    fn is_direct(&self) -> bool {
        self.direct
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.file.as_fd())
    }
}
