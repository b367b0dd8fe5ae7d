//! One method for each request. Locks are left to the kernel, which is the only one who sees all users of the mount.

use super::convert::{self, FOREVER, attr, attr_ttl, errno, generation};
use super::serving::Server;
use crate::fs::{self, Allocation, Changes, LONGEST_NAME, NewNode, Rename, XattrWrite};
use crate::ids::Ino;
use crate::io::{BLOCK, Pieces};
use crate::meta::{Inode, Kind};
use crate::pool::{Attributes, Incoming, Seek};
use fuser::*;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

/// The least that an entry takes in a listing, without and with its attributes.
const ENTRY_BYTES: [usize; 2] = [32, 160];

pub struct Requests(pub Arc<Server>);

/// Runs `$work` with `$fs` as a task, and answers `$reply` with `$answer` if it succeeds.
macro_rules! serve {
    ($self:ident, $reply:ident, |$fs:ident| $work:expr, |$value:pat_param| $answer:expr) => {
        $self.0.serve(
            |server| async move {
                let $fs = &server.fs;
                $work
            },
            move |outcome| match outcome {
                Ok($value) => $answer,
                Err(error) => $reply.error(errno(error)),
            },
        )
    };
}

fn entry(reply: ReplyEntry, found: &Attributes) {
    reply.entry_with_ttls(&attr_ttl(found), &FOREVER, &attr(found), generation(found));
}

fn data(reply: ReplyData, pieces: &Pieces) {
    reply.data_vectored(&pieces.slices());
}

fn sized(reply: ReplyXattr, room: u32, value: &[u8]) {
    match room as usize {
        0 => reply.size(value.len() as u32),
        room if room < value.len() => reply.error(Errno::ERANGE),
        _ => reply.data(value),
    }
}

fn new_node(kind: Kind, mode: Mode, umask: Mode, owner: Owner) -> NewNode {
    NewNode {
        kind,
        permissions: mode.bits(),
        umask: umask.bits(),
        caller: convert::caller(owner),
        ..NewNode::default()
    }
}

fn owned(name: &OsStr) -> Vec<u8> {
    name.as_bytes().to_vec()
}

fn is_root(request: &Request) -> bool {
    request.uid() == Some(0)
}

impl Requests {
    fn make(&self, parent: INodeNo, name: &OsStr, new: NewNode, reply: ReplyEntry) {
        let name = owned(name);
        serve!(self, reply, |fs| fs.make(Ino(parent.0), Some(&name), new).await, |made| entry(reply, &made));
    }

    fn remove(&self, parent: INodeNo, name: &OsStr, is_directory: bool, reply: ReplyEmpty) {
        let name = owned(name);
        serve!(self, reply, |fs| fs.remove(Ino(parent.0), &name, is_directory).await, |()| reply.ok());
    }
}

#[rustfmt::skip]
impl Filesystem for Requests {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> std::io::Result<()> {
        super::session::negotiate(config);
        Ok(())
    }

    fn lookup(&self, _: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let name = owned(name);
        // Inode 0 has the kernel remember that the name is not there.
        let absent = || Attributes { ino: Ino(0), inode: Inode::default(), occupied: 0 };
        serve!(self, reply, |fs| fs.lookup(Ino(parent.0), &name).await,
            |found| entry(reply, &found.unwrap_or_else(absent)));
    }

    fn forget(&self, _: &Request, ino: INodeNo, times: u64) {
        self.0.attend(|| self.0.fs.forget(Ino(ino.0), times));
    }

    fn batch_forget(&self, _: &Request, nodes: &[Forget]) {
        self.0.attend(|| nodes.iter().for_each(|node| self.0.fs.forget(Ino(node.ino().0), node.nlookup())));
    }

    fn getattr(&self, _: &Request, ino: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        serve!(self, reply, |fs| fs.attributes(Ino(ino.0)).await, |found| reply.attr(&attr_ttl(&found), &attr(&found)));
    }

    fn statx(&self, _: &Request, ino: INodeNo, _: Option<FileHandle>, _: StatxMask, reply: ReplyStatx) {
        let with_birth = |attr: FileAttr| StatxAttr { btime: Some(attr.crtime), ..attr.into() };
        serve!(self, reply, |fs| fs.attributes(Ino(ino.0)).await,
            |found| reply.statx(&attr_ttl(&found), &with_birth(attr(&found))));
    }

    fn setattr(&self, request: &Request, ino: INodeNo, set: SetAttr, _: Option<FileHandle>, clear_set_ids: bool,
               reply: ReplyAttr) {
        let (ino, caller) = (Ino(ino.0), request.uid());
        let (accessed, modified) = (set.atime.map(convert::time), set.mtime.map(convert::time));
        let permissions = set.mode.map(|mode| mode.bits());
        let mut changes = Changes { permissions, uid: set.uid, gid: set.gid, size: set.size, accessed, modified, clear_set_ids };
        serve!(self, reply, |fs| {
            // A chown that names neither owner nor group arrives empty, and still clears the bits for those who may.
            if changes == Changes::default() {
                changes.clear_set_ids = [Some(0), Some(fs.attributes(ino).await?.inode.uid)].contains(&caller);
            }
            fs.change(ino, changes).await
        }, |changed| reply.attr(&attr_ttl(&changed), &attr(&changed)));
    }

    fn readlink(&self, _: &Request, ino: INodeNo, reply: ReplyData) {
        serve!(self, reply, |fs| fs.read_link(Ino(ino.0)).await, |target| data(reply, &target));
    }

    fn mknod(&self, _: &Request, parent: INodeNo, name: &OsStr, kind: FileType, mode: Mode, umask: Mode, device: u32,
             owner: Owner, _: &[SecurityContext<'_>], reply: ReplyEntry) {
        self.make(parent, name, NewNode { device, ..new_node(convert::kind(kind), mode, umask, owner) }, reply);
    }

    fn mkdir(&self, _: &Request, parent: INodeNo, name: &OsStr, mode: Mode, umask: Mode, owner: Owner,
             _: &[SecurityContext<'_>], reply: ReplyEntry) {
        self.make(parent, name, new_node(Kind::Directory, mode, umask, owner), reply);
    }

    fn symlink(&self, _: &Request, parent: INodeNo, name: &OsStr, target: &Path, owner: Owner,
               _: &[SecurityContext<'_>], reply: ReplyEntry) {
        let new = new_node(Kind::Symlink, Mode::from_bits_retain(0o777), Mode::empty(), owner);
        self.make(parent, name, NewNode { target: owned(target.as_os_str()), ..new }, reply);
    }

    fn tmpfile(&self, _: &Request, parent: INodeNo, mode: Mode, umask: Mode, _: OpenFlags, _: bool, owner: Owner,
               _: &[SecurityContext<'_>], reply: ReplyCreate) {
        let new = new_node(Kind::File, mode, umask, owner);
        serve!(self, reply, |fs| fs.make(Ino(parent.0), None, new).await, |made| {
            let (ttl, flags) = (attr_ttl(&made), FopenFlags::FOPEN_KEEP_CACHE);
            reply.created_with_ttls(&ttl, &FOREVER, &attr(&made), generation(&made), FileHandle(0), flags)
        });
    }

    fn link(&self, _: &Request, ino: INodeNo, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let name = owned(name);
        serve!(self, reply, |fs| fs.link(Ino(ino.0), Ino(parent.0), &name).await, |linked| entry(reply, &linked));
    }

    fn unlink(&self, _: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        self.remove(parent, name, false, reply);
    }

    fn rmdir(&self, _: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        self.remove(parent, name, true, reply);
    }

    fn rename(&self, _: &Request, parent: INodeNo, name: &OsStr, new_parent: INodeNo, new_name: &OsStr,
              flags: RenameFlags, owner: Option<Owner>, reply: ReplyEmpty) {
        let (name, new_name) = (owned(name), owned(new_name));
        let how = Rename {
            no_replace: flags.contains(RenameFlags::RENAME_NOREPLACE),
            exchange: flags.contains(RenameFlags::RENAME_EXCHANGE),
            whiteout: flags.contains(RenameFlags::RENAME_WHITEOUT).then(|| owner.map(convert::caller).unwrap_or_default()),
        };
        serve!(self, reply, |fs| fs.rename((Ino(parent.0), &name), (Ino(new_parent.0), &new_name), how).await,
            |()| reply.ok());
    }

    // Handles hold no state, so these four tell the kernel never to ask again. It then creates files with `mknod`, and
    // sends no `release` either.

    fn create(&self, _: &Request, _: INodeNo, _: &OsStr, _: Mode, _: Mode, _: OpenFlags, _: bool, _: Owner,
              _: &[SecurityContext<'_>], reply: ReplyCreate) {
        reply.error(Errno::ENOSYS);
    }

    fn open(&self, _: &Request, _: INodeNo, _: OpenFlags, _: bool, reply: ReplyOpen) {
        reply.error(Errno::ENOSYS);
    }

    fn opendir(&self, _: &Request, _: INodeNo, _: OpenFlags, reply: ReplyOpen) {
        reply.error(Errno::ENOSYS);
    }

    fn flush(&self, _: &Request, _: INodeNo, _: FileHandle, _: LockOwner, reply: ReplyEmpty) {
        reply.error(Errno::ENOSYS);
    }

    fn read(&self, _: &Request, ino: INodeNo, _: FileHandle, offset: u64, size: u32, _: OpenFlags,
            _: Option<LockOwner>, reply: ReplyData) {
        let (server, started) = (self.0.clone(), Instant::now());
        serve!(self, reply, |fs| fs.read(Ino(ino.0), offset, size as usize).await, |read| {
            data(reply, &read);
            server.count(false, read.len(), started);
        });
    }

    fn write(&self, _: &Request, ino: INodeNo, _: FileHandle, offset: u64, data: &[u8], how: WriteFlags,
             flags: OpenFlags, _: Option<LockOwner>, reply: ReplyWrite) {
        let (server, started, ino) = (self.0.clone(), Instant::now(), Ino(ino.0));
        let pieces = Incoming::split(server.fs.pool.geometry, offset, data);
        serve!(self, reply, |fs| {
            let written = fs.write(ino, pieces, how.contains(WriteFlags::FUSE_WRITE_KILL_SUIDGID)).await?;
            // The kernel follows other synchronous writes with an fsync of its own.
            if flags.0 & libc::O_DSYNC != 0 && flags.0 & libc::O_DIRECT != 0 {
                Box::pin(fs.sync(ino, flags.0 & libc::O_SYNC != libc::O_SYNC)).await?;
            }
            Ok(written)
        }, |written| {
            reply.written(written as u32);
            server.count(true, written, started);
        });
    }

    fn fsync(&self, _: &Request, ino: INodeNo, _: FileHandle, data_only: bool, reply: ReplyEmpty) {
        serve!(self, reply, |fs| fs.sync(Ino(ino.0), data_only).await, |()| reply.ok());
    }

    fn fsyncdir(&self, request: &Request, ino: INodeNo, handle: FileHandle, data_only: bool, reply: ReplyEmpty) {
        self.fsync(request, ino, handle, data_only, reply);
    }

    fn syncfs(&self, _: &Request, _: INodeNo, reply: ReplyEmpty) {
        serve!(self, reply, |fs| Ok(fs.pool.sync_all().await?), |()| reply.ok());
    }

    fn readdir(&self, _: &Request, ino: INodeNo, _: FileHandle, offset: u64, mut reply: ReplyDirectory) {
        let most = reply.remaining_capacity() / ENTRY_BYTES[0];
        serve!(self, reply, |fs| fs.list(Ino(ino.0), offset, most).await, |entries| {
            for (position, entry) in entries {
                if reply.add(INodeNo(entry.ino.0), position, convert::file_type(entry.kind), OsStr::from_bytes(&entry.name)) {
                    break;
                }
            }
            reply.ok();
        });
    }

    fn readdirplus(&self, _: &Request, ino: INodeNo, _: FileHandle, offset: u64, mut reply: ReplyDirectoryPlus) {
        let (server, most) = (self.0.clone(), reply.remaining_capacity() / ENTRY_BYTES[1]);
        serve!(self, reply, |fs| {
            let mut entries = Vec::with_capacity(most);
            for (position, entry) in fs.list(Ino(ino.0), offset, most).await? {
                let is_dot = matches!(&entry.name[..], b"." | b"..");
                entries.push((position, if is_dot { None } else { fs.attributes(entry.ino).await.ok() }, entry));
            }
            fs::Result::Ok(entries)
        }, |entries| {
            for (position, found, entry) in entries {
                let name = OsStr::from_bytes(&entry.name);
                let is_full = match &found {
                    Some(found) => reply.add_with_ttls(position, name, &attr_ttl(found), &FOREVER, &attr(found), generation(found)),
                    None => reply.add_without_attr(INodeNo(entry.ino.0), position, convert::file_type(entry.kind), name),
                };
                if is_full {
                    break;
                }
                found.inspect(|found| server.fs.remember(found.ino));
            }
            reply.ok();
        });
    }

    fn statfs(&self, _: &Request, ino: INodeNo, reply: ReplyStatfs) {
        let blocks = |bytes: u64| bytes / BLOCK as u64;
        serve!(self, reply, |fs| fs.statistics(Ino(ino.0)).await, |fs::Statistics { capacity, inodes, free_inodes }| {
            reply.statfs(blocks(capacity.size), blocks(capacity.free), blocks(capacity.available), inodes + free_inodes,
                free_inodes, BLOCK as u32, LONGEST_NAME as u32, BLOCK as u32);
        });
    }

    fn getxattr(&self, _: &Request, ino: INodeNo, name: &OsStr, room: u32, reply: ReplyXattr) {
        let name = owned(name);
        serve!(self, reply, |fs| fs.xattr(Ino(ino.0), &name).await, |value| sized(reply, room, &value));
    }

    fn listxattr(&self, request: &Request, ino: INodeNo, room: u32, reply: ReplyXattr) {
        let is_root = is_root(request);
        serve!(self, reply, |fs| fs.xattr_names(Ino(ino.0), is_root).await, |names| sized(reply, room, &names));
    }

    fn setxattr(&self, _: &Request, ino: INodeNo, name: &OsStr, value: &[u8], flags: XattrFlags, _: u32,
                clear_setgid: bool, reply: ReplyEmpty) {
        let (name, value) = (owned(name), value.to_vec());
        let (must_be_new, must_exist) = (flags.contains(XattrFlags::XATTR_CREATE), flags.contains(XattrFlags::XATTR_REPLACE));
        let how = XattrWrite { must_be_new, must_exist, clear_setgid };
        serve!(self, reply, |fs| fs.set_xattr(Ino(ino.0), &name, Some(&value), how).await, |()| reply.ok());
    }

    fn removexattr(&self, _: &Request, ino: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        let (name, how) = (owned(name), XattrWrite { must_exist: true, ..XattrWrite::default() });
        serve!(self, reply, |fs| fs.set_xattr(Ino(ino.0), &name, None, how).await, |()| reply.ok());
    }

    fn fallocate(&self, request: &Request, ino: INodeNo, _: FileHandle, offset: u64, len: u64, mode: FallocateFlags,
                 reply: ReplyEmpty) {
        let (keep_size, clear_set_ids) = (mode.contains(FallocateFlags::FALLOC_FL_KEEP_SIZE), !is_root(request));
        let how = match mode - FallocateFlags::FALLOC_FL_KEEP_SIZE {
            FallocateFlags::FALLOC_FL_PUNCH_HOLE => Allocation::Punch,
            FallocateFlags::FALLOC_FL_ZERO_RANGE => Allocation::Zero { keep_size },
            rest if rest.is_empty() => Allocation::Reserve { keep_size },
            _ => return reply.error(Errno::EOPNOTSUPP),
        };
        serve!(self, reply, |fs| fs.allocate(Ino(ino.0), offset, len, how, clear_set_ids).await, |()| reply.ok());
    }

    fn lseek(&self, _: &Request, ino: INodeNo, _: FileHandle, offset: u64, whence: Whence, reply: ReplyLseek) {
        let target = if whence == Whence::Data { Seek::Data } else { Seek::Hole };
        serve!(self, reply, |fs| fs.seek(Ino(ino.0), offset, target).await, |found| reply.offset(found));
    }

    fn copy_file_range(&self, request: &Request, from: INodeNo, _: FileHandle, from_offset: u64, to: INodeNo,
                       _: FileHandle, to_offset: u64, len: u64, _: CopyFileRangeFlags, reply: ReplyCopyFileRange) {
        let (from, to, clear_set_ids) = ((Ino(from.0), from_offset), (Ino(to.0), to_offset), !is_root(request));
        serve!(self, reply, |fs| fs.copy(from, to, len, clear_set_ids).await, |copied| reply.copied(copied));
    }
}
