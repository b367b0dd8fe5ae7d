//! One method for each request. Locks are left to the kernel, which is the only one who sees all users of the mount.

use super::chattr::Ioctl;
use super::commit::Effect;
use super::convert::{self, FOREVER, attr, attr_ttl, errno, generation};
use super::page_cache::WHOLE;
use super::serving::{Call, Server};
use super::session::{Ending, Terms};
use super::{Credentials, SYNC_XATTR, atime, contents, listing, privileges};
use crate::file::{Attributes, Incoming, Seek};
use crate::fs::{self, Allocation, Changes, LONGEST_NAME, NewNode, Rename, XattrWrite};
use crate::ids::Ino;
use crate::io::{BLOCK, Pieces};
use crate::meta::{Inode, Kind};
use fuser::*;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

/// The least that an entry takes in a listing, without and with its attributes.
const ENTRY_BYTES: [usize; 2] = [32, 160];

pub struct Requests {
    pub server: Arc<Server>,
    pub ending: Arc<Ending>,
    pub terms: Terms,
}

/// Runs `$work` with `$server` as a task, and answers `$reply` with `$answer` if it succeeds.
macro_rules! serve {
    ($self:ident, $call:expr, $reply:ident, |$server:ident| $work:expr, |$value:pat_param| $answer:expr) => {
        $self.server.serve(
            $call,
            |$server| async move { $work },
            move |outcome| match outcome {
                Ok($value) => $answer,
                Err(error) => $reply.error(errno(error)),
            },
        )
    };
}

fn change(request: &Request, effect: Effect) -> Call {
    Call { id: request.request_id().0, pid: request.pid(), effect }
}

fn query(request: &Request) -> Call {
    change(request, Effect::Nothing)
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

impl Requests {
    fn forget_one(&self, ino: Ino, times: u64) {
        self.server.fs.forget(ino, times);
        self.server.holes.forget_if(ino, || !self.server.fs.is_remembered(ino));
    }

    fn make(&self, request: &Request, parent: INodeNo, name: &OsStr, new: NewNode, reply: ReplyEntry) {
        let name = owned(name);
        serve!(
            self,
            change(request, Effect::Names),
            reply,
            |server| server.fs.make(Ino(parent.0), Some(&name), new).await,
            |made| entry(reply, &made)
        );
    }

    fn remove(&self, request: &Request, parent: INodeNo, name: &OsStr, is_directory: bool, reply: ReplyEmpty) {
        let name = owned(name);
        serve!(
            self,
            change(request, Effect::Names),
            reply,
            |server| server.fs.remove(Ino(parent.0), &name, is_directory).await,
            |()| reply.ok()
        );
    }
}

#[rustfmt::skip]
impl Filesystem for Requests {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> std::io::Result<()> {
        self.terms = super::session::negotiate(config, self.server.flags());
        Ok(())
    }

    fn destroy(&self) {
        self.ending.reach();
    }

    fn interrupt(&self, _: &Request, request: RequestId) -> Result<(), Errno> {
        self.server.interrupts.interrupt(request.0);
        Ok(())
    }

    fn lookup(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let name = owned(name);
        // Inode 0 has the kernel remember that the name is not there.
        let absent = || Attributes { ino: Ino(0), inode: Inode::default(), occupied: 0 };
        serve!(self, query(request), reply, |server| server.fs.lookup(Ino(parent.0), &name).await,
            |found| entry(reply, &found.unwrap_or_else(absent)));
    }

    fn forget(&self, _: &Request, ino: INodeNo, times: u64) {
        self.server.attend(|| self.forget_one(Ino(ino.0), times));
    }

    fn batch_forget(&self, _: &Request, nodes: &[Forget]) {
        self.server.attend(|| nodes.iter().for_each(|node| self.forget_one(Ino(node.ino().0), node.nlookup())));
    }

    fn getattr(&self, request: &Request, ino: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        serve!(self, query(request), reply, |server| contents::attributes(&server, Ino(ino.0)).await,
            |found| reply.attr(&attr_ttl(&found), &attr(&found)));
    }

    fn statx(&self, request: &Request, ino: INodeNo, _: Option<FileHandle>, _: StatxMask, reply: ReplyStatx) {
        let with_birth = |attr: FileAttr| StatxAttr { btime: Some(attr.crtime), ..attr.into() };
        serve!(self, query(request), reply, |server| contents::attributes(&server, Ino(ino.0)).await,
            |found| reply.statx(&attr_ttl(&found), &with_birth(attr(&found))));
    }

    fn setattr(&self, request: &Request, ino: INodeNo, set: SetAttr, _: Option<FileHandle>, clear_set_ids: bool,
               reply: ReplyAttr) {
        let (ino, pid) = (Ino(ino.0), request.pid());
        let (accessed, modified) = (set.atime.map(convert::time), set.mtime.map(convert::time));
        let is_touch = [set.atime, set.mtime] == [Some(TimeOrNow::Now); 2];
        let permissions = set.mode.map(|mode| mode.bits());
        let mut changes =
            Changes { permissions, uid: set.uid, gid: set.gid, size: set.size, accessed, modified, is_touch, clear_set_ids };
        serve!(self, change(request, Effect::Inode(ino)), reply, |server| {
            if changes == Changes::default() {
                changes.clear_set_ids = privileges::may_clear(&server.fs, ino, pid).await?;
            }
            if changes.clear_set_ids {
                privileges::before_change(&server.fs, ino, pid).await?;
            }
            if changes.modified.is_some() && changes.size.is_none() {
                Box::pin(contents::take_stores_of(&server, pid, ino)).await;
            }
            server.fs.change(ino, changes).await
        }, |changed| reply.attr(&attr_ttl(&changed), &attr(&changed)));
    }

    fn readlink(&self, request: &Request, ino: INodeNo, reply: ReplyData) {
        serve!(self, query(request), reply, |server| {
            atime::note_read(&server, Ino(ino.0), 0).await;
            server.fs.read_link(Ino(ino.0)).await
        }, |target| data(reply, &target));
    }

    fn mknod(&self, request: &Request, parent: INodeNo, name: &OsStr, kind: FileType, mode: Mode, umask: Mode, device: u32,
             owner: Owner, _: &[SecurityContext<'_>], reply: ReplyEntry) {
        self.make(request, parent, name, NewNode { device, ..new_node(convert::kind(kind), mode, umask, owner) }, reply);
    }

    fn mkdir(&self, request: &Request, parent: INodeNo, name: &OsStr, mode: Mode, umask: Mode, owner: Owner,
             _: &[SecurityContext<'_>], reply: ReplyEntry) {
        self.make(request, parent, name, new_node(Kind::Directory, mode, umask, owner), reply);
    }

    fn symlink(&self, request: &Request, parent: INodeNo, name: &OsStr, target: &Path, owner: Owner,
               _: &[SecurityContext<'_>], reply: ReplyEntry) {
        let new = new_node(Kind::Symlink, Mode::from_bits_retain(0o777), Mode::empty(), owner);
        self.make(request, parent, name, NewNode { target: owned(target.as_os_str()), ..new }, reply);
    }

    fn tmpfile(&self, request: &Request, parent: INodeNo, mode: Mode, umask: Mode, _: OpenFlags, _: bool, owner: Owner,
               _: &[SecurityContext<'_>], reply: ReplyCreate) {
        let new = new_node(Kind::File, mode, umask, owner);
        serve!(self, change(request, Effect::Names), reply, |server| server.fs.make(Ino(parent.0), None, new).await, |made| {
            let (ttl, flags) = (attr_ttl(&made), FopenFlags::FOPEN_KEEP_CACHE);
            reply.created_with_ttls(&ttl, &FOREVER, &attr(&made), generation(&made), FileHandle(0), flags)
        });
    }

    fn link(&self, request: &Request, ino: INodeNo, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let name = owned(name);
        serve!(self, change(request, Effect::Names), reply, |server| server.fs.link(Ino(ino.0), Ino(parent.0), &name).await, |linked| entry(reply, &linked));
    }

    fn unlink(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        self.remove(request, parent, name, false, reply);
    }

    fn rmdir(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        self.remove(request, parent, name, true, reply);
    }

    fn rename(&self, request: &Request, parent: INodeNo, name: &OsStr, new_parent: INodeNo, new_name: &OsStr,
              flags: RenameFlags, owner: Option<Owner>, reply: ReplyEmpty) {
        let (name, new_name) = (owned(name), owned(new_name));
        let how = Rename {
            no_replace: flags.contains(RenameFlags::RENAME_NOREPLACE),
            exchange: flags.contains(RenameFlags::RENAME_EXCHANGE),
            whiteout: flags.contains(RenameFlags::RENAME_WHITEOUT).then(|| owner.map(convert::caller).unwrap_or_default()),
        };
        serve!(self, change(request, Effect::Names), reply, |server| {
            let (from, to) = ((Ino(parent.0), &name[..]), (Ino(new_parent.0), &new_name[..]));
            let moved = server.fs.rename_noting_moves(from, to, how).await?;
            server.cache().note_renamed([from, to]);
            // The kernel would go on listing the old `..`.
            if !moved.is_empty() {
                Box::pin(server.cache().evict(moved.into_iter().map(|directory| (directory, WHOLE)).collect())).await;
            }
            Ok(())
        }, |()| reply.ok());
    }

    // Handles hold no state, so these four tell the kernel never to ask again. It then creates files with `mknod`, and
    // sends no `release` either. Only a mount with access times goes on hearing of opens.

    fn create(&self, _: &Request, _: INodeNo, _: &OsStr, _: Mode, _: Mode, _: OpenFlags, _: bool, _: Owner,
              _: &[SecurityContext<'_>], reply: ReplyCreate) {
        reply.error(Errno::ENOSYS);
    }

    fn open(&self, request: &Request, ino: INodeNo, flags: OpenFlags, _: bool, reply: ReplyOpen) {
        let Terms { sees_opens: true, can_map_uncached } = self.terms else { return reply.error(Errno::ENOSYS) };
        if Ino(ino.0).snapshot().is_some() && flags.0 & libc::O_ACCMODE != libc::O_RDONLY {
            return reply.error(Errno::EROFS);
        }
        serve!(self, query(request), reply, |server| {
            let inode = server.fs.attributes(Ino(ino.0)).await?.inode;
            Ok(atime::caching(server.flags(), &inode, flags.0, can_map_uncached))
        }, |caching| reply.opened(FileHandle(0), caching));
    }

    fn opendir(&self, request: &Request, ino: INodeNo, flags: OpenFlags, reply: ReplyOpen) {
        self.open(request, ino, flags, false, reply);
    }

    fn flush(&self, _: &Request, _: INodeNo, _: FileHandle, _: LockOwner, reply: ReplyEmpty) {
        reply.error(Errno::ENOSYS);
    }

    fn read(&self, request: &Request, ino: INodeNo, _: FileHandle, offset: u64, size: u32, flags: OpenFlags,
            _: Option<LockOwner>, reply: ReplyData) {
        let (server, started) = (self.server.clone(), Instant::now());
        serve!(self, query(request), reply, |server| {
            atime::note_read(&server, Ino(ino.0), flags.0).await;
            contents::read(&server, Ino(ino.0), offset, size as usize).await
        }, |read| {
            data(reply, &read);
            server.count(false, read.len(), started);
        });
    }

    fn write(&self, request: &Request, ino: INodeNo, _: FileHandle, offset: u64, data: &[u8], how: WriteFlags,
             flags: OpenFlags, _: Option<LockOwner>, reply: ReplyWrite) {
        let (server, started, ino, pid) = (self.server.clone(), Instant::now(), Ino(ino.0), request.pid());
        let (pieces, len) = (Incoming::split(server.fs.pool.geometry, offset, data), data.len());
        let effect = if how.contains(WriteFlags::FUSE_WRITE_CACHE) { Effect::WriteBack } else { Effect::Write };
        serve!(self, change(request, effect), reply, |server| {
            let unprivileged = how.contains(WriteFlags::FUSE_WRITE_KILL_SUIDGID).then_some(pid);
            let written = contents::write(&server, ino, pieces, unprivileged, (offset, flags.0 & libc::O_APPEND != 0)).await;
            if written != Ok(len) {
                let refused = offset + written.unwrap_or(0) as u64..offset + len as u64;
                Box::pin(contents::retract(&server, ino, refused, effect == Effect::WriteBack)).await;
            }
            let written = written?;
            // The kernel follows other synchronous writes with an fsync of its own.
            if flags.0 & libc::O_DSYNC != 0 && flags.0 & libc::O_DIRECT != 0 {
                Box::pin(server.fs.sync(ino, flags.0 & libc::O_SYNC != libc::O_SYNC)).await?;
            }
            Ok(written)
        }, |written| {
            reply.written(written as u32);
            server.count(true, written, started);
        });
    }

    fn fsync(&self, request: &Request, ino: INodeNo, _: FileHandle, data_only: bool, reply: ReplyEmpty) {
        serve!(self, query(request), reply, |server| server.fs.sync(Ino(ino.0), data_only).await, |()| reply.ok());
    }

    fn fsyncdir(&self, request: &Request, ino: INodeNo, handle: FileHandle, data_only: bool, reply: ReplyEmpty) {
        self.fsync(request, ino, handle, data_only, reply);
    }

    fn syncfs(&self, request: &Request, _: INodeNo, reply: ReplyEmpty) {
        serve!(self, query(request), reply, |server| Ok(Box::pin(server.sync()).await?), |()| reply.ok());
    }

    fn readdir(&self, request: &Request, ino: INodeNo, _: FileHandle, offset: u64, mut reply: ReplyDirectory) {
        let most = reply.remaining_capacity() / ENTRY_BYTES[0];
        serve!(self, query(request), reply, |server| listing::list(&server, Ino(ino.0), offset, most).await, |entries| {
            for (position, entry) in entries {
                if reply.add(INodeNo(entry.ino.0), position, convert::file_type(entry.kind), OsStr::from_bytes(&entry.name)) {
                    break;
                }
            }
            reply.ok();
        });
    }

    fn readdirplus(&self, request: &Request, ino: INodeNo, _: FileHandle, offset: u64, mut reply: ReplyDirectoryPlus) {
        let (server, most) = (self.server.clone(), reply.remaining_capacity() / ENTRY_BYTES[1]);
        serve!(self, query(request), reply, |server| {
            let mut entries = Vec::with_capacity(most);
            for (position, entry) in listing::list(&server, Ino(ino.0), offset, most).await? {
                let is_dot = matches!(&entry.name[..], b"." | b"..");
                entries.push((position, if is_dot { None } else { server.fs.attributes(entry.ino).await.ok() }, entry));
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

    fn statfs(&self, request: &Request, ino: INodeNo, reply: ReplyStatfs) {
        let blocks = |bytes: u64| bytes / BLOCK as u64;
        serve!(self, query(request), reply, |server| {
            server.await_freeing().await;
            server.fs.statistics(Ino(ino.0)).await
        }, |fs::Statistics { capacity, inodes, free_inodes }| {
            reply.statfs(blocks(capacity.size), blocks(capacity.free), blocks(capacity.available), inodes + free_inodes,
                free_inodes, BLOCK as u32, LONGEST_NAME as u32, BLOCK as u32);
        });
    }

    fn getxattr(&self, request: &Request, ino: INodeNo, name: &OsStr, room: u32, reply: ReplyXattr) {
        if name == SYNC_XATTR {
            return serve!(self, query(request), reply, |server| Ok(server.sync().await?), |()| sized(reply, room, &[]));
        }
        let name = owned(name);
        serve!(self, query(request), reply, |server| server.fs.xattr(Ino(ino.0), &name).await, |value| sized(reply, room, &value));
    }

    fn listxattr(&self, request: &Request, ino: INodeNo, room: u32, reply: ReplyXattr) {
        // A caller who cannot be seen may be a backup. The kernel still guards the values.
        let pid = request.pid();
        let is_root = move || Credentials::of(pid).is_none_or(|caller| caller.may_see_trusted_xattrs());
        serve!(self, query(request), reply, |server| server.fs.xattr_names(Ino(ino.0), is_root).await, |names| sized(reply, room, &names));
    }

    fn setxattr(&self, request: &Request, ino: INodeNo, name: &OsStr, value: &[u8], flags: XattrFlags, _: u32,
                clear_setgid: bool, reply: ReplyEmpty) {
        let (name, value) = (owned(name), value.to_vec());
        let (must_be_new, must_exist) = (flags.contains(XattrFlags::XATTR_CREATE), flags.contains(XattrFlags::XATTR_REPLACE));
        let how = XattrWrite { must_be_new, must_exist, clear_setgid };
        serve!(self, change(request, Effect::Inode(Ino(ino.0))), reply, |server| server.fs.set_xattr(Ino(ino.0), &name, Some(&value), how).await, |()| reply.ok());
    }

    fn removexattr(&self, request: &Request, ino: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        let (name, how) = (owned(name), XattrWrite { must_exist: true, ..XattrWrite::default() });
        serve!(self, change(request, Effect::Inode(Ino(ino.0))), reply, |server| server.fs.set_xattr(Ino(ino.0), &name, None, how).await, |()| reply.ok());
    }

    fn fallocate(&self, request: &Request, ino: INodeNo, _: FileHandle, offset: u64, len: u64, mode: FallocateFlags,
                 reply: ReplyEmpty) {
        let (keep_size, ino, pid) = (mode.contains(FallocateFlags::FALLOC_FL_KEEP_SIZE), Ino(ino.0), request.pid());
        let how = match mode - FallocateFlags::FALLOC_FL_KEEP_SIZE {
            FallocateFlags::FALLOC_FL_PUNCH_HOLE => Allocation::Punch,
            FallocateFlags::FALLOC_FL_ZERO_RANGE => Allocation::Zero { keep_size },
            rest if rest.is_empty() => Allocation::Reserve { keep_size },
            _ => return reply.error(Errno::EOPNOTSUPP),
        };
        serve!(self, change(request, Effect::Inode(ino)), reply, |server| {
            let clear_set_ids = privileges::before_change(&server.fs, ino, pid).await?;
            server.fs.allocate(ino, offset, len, how, clear_set_ids).await
        }, |()| reply.ok());
    }

    fn ioctl(&self, request: &Request, ino: INodeNo, _: FileHandle, _: IoctlFlags, command: u32, input: &[u8], room: u32,
             reply: ReplyIoctl) {
        let (ino, ioctl) = match Ioctl::parse(command, input) {
            Ok(ioctl) => (Ino(ino.0), ioctl),
            Err(error) => return reply.error(errno(error)),
        };
        let effect = if matches!(ioctl, Ioctl::Set(_)) { Effect::Inode(ino) } else { Effect::Nothing };
        serve!(self, change(request, effect), reply, |server| ioctl.run(&server, ino, room as usize).await,
            |output| reply.ioctl(0, &output));
    }

    fn lseek(&self, request: &Request, ino: INodeNo, _: FileHandle, offset: u64, whence: Whence, reply: ReplyLseek) {
        let target = if whence == Whence::Data { Seek::Data } else { Seek::Hole };
        serve!(self, query(request), reply, |server| contents::seek(&server, Ino(ino.0), offset, target).await, |found| reply.offset(found));
    }

    fn copy_file_range(&self, request: &Request, from: INodeNo, _: FileHandle, from_offset: u64, to: INodeNo,
                       _: FileHandle, to_offset: u64, len: u64, _: CopyFileRangeFlags, reply: ReplyCopyFileRange) {
        let (from, to, pid) = ((Ino(from.0), from_offset), (Ino(to.0), to_offset), request.pid());
        serve!(self, query(request), reply, |server| contents::copy(&server, from, to, len, pid).await, |copied| reply.copied(copied));
    }
}
