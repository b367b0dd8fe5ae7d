//! Our types as fuser's, and back.

use crate::file::Attributes;
use crate::fs::Caller;
use crate::meta::{Kind, Time};
use fuser::{FileAttr, FileType, Generation, INodeNo, Owner, TimeOrNow};
use std::time::Duration;

/// Every change passes through the mount, so the kernel may trust its caches.
pub const FOREVER: Duration = Duration::from_secs(86_400);
/// Programs size their buffers by it, and each buffer costs a round trip.
const PREFERRED_IO: u32 = 128 << 10;

const KINDS: [(Kind, FileType); 7] = [
    (Kind::File, FileType::RegularFile),
    (Kind::Directory, FileType::Directory),
    (Kind::Symlink, FileType::Symlink),
    (Kind::Fifo, FileType::NamedPipe),
    (Kind::Socket, FileType::Socket),
    (Kind::CharDevice, FileType::CharDevice),
    (Kind::BlockDevice, FileType::BlockDevice),
];

pub fn file_type(kind: Kind) -> FileType {
    KINDS.iter().find(|pair| pair.0 == kind).map_or(FileType::RegularFile, |pair| pair.1)
}

pub fn kind(file_type: FileType) -> Kind {
    KINDS.iter().find(|pair| pair.1 == file_type).map_or(Kind::File, |pair| pair.0)
}

pub fn attr(Attributes { ino, inode, occupied }: &Attributes) -> FileAttr {
    FileAttr {
        ino: INodeNo(ino.0),
        size: inode.size,
        blocks: occupied / 512,
        atime: inode.accessed.into(),
        mtime: inode.modified.into(),
        ctime: inode.changed.into(),
        crtime: inode.born.into(),
        kind: file_type(inode.kind),
        perm: inode.permissions,
        nlink: inode.links,
        uid: inode.uid,
        gid: inode.gid,
        rdev: inode.device,
        blksize: if inode.kind == Kind::File { PREFERRED_IO } else { 4096 },
        flags: 0,
    }
}

pub fn is_sparse(attributes: &Attributes) -> bool {
    attributes.inode.kind == Kind::File && attributes.occupied < attributes.inode.size
}

/// A write clears the set-id bits here without telling the kernel, which must not run a file on the strength of old
/// ones. And a mapping fills holes without telling us, so a sparse file's blocks are counted anew each time.
pub fn attr_ttl(attributes: &Attributes) -> Duration {
    let runs_as_another = attributes.inode.kind == Kind::File && attributes.inode.permissions & 0o6000 != 0;
    if runs_as_another || is_sparse(attributes) { Duration::ZERO } else { FOREVER }
}

/// A crash can make an inode number be given again. This keeps an old file handle from opening the new file.
pub fn generation(attributes: &Attributes) -> Generation {
    Generation((attributes.inode.born.nanos ^ attributes.inode.born.seconds as u32).into())
}

pub fn time(time: TimeOrNow) -> Time {
    match time {
        TimeOrNow::SpecificTime(time) => time.into(),
        TimeOrNow::Now => Time::now(),
    }
}

pub fn caller(owner: Owner) -> Caller {
    Caller { uid: owner.uid, gid: owner.gid, other_gid: owner.supplementary_gid }
}

pub fn errno(errno: rustix::io::Errno) -> fuser::Errno {
    fuser::Errno::from_i32(errno.raw_os_error())
}
