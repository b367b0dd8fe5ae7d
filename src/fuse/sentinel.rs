//! Hears `sync` on kernels that tell no FUSE filesystem of it.
//!
//! Every `sync` has each ext4 filesystem flush its device, and waits for that. A loop device turns a flush into an
//! `fsync` of its file. So an empty ext4 is mounted from a file that this daemon serves, and the `fsync` is answered
//! once the pool is durable. Neither mount is in any directory tree, and both end with the process.

mod image;

use super::attach::open_device;
use super::convert::{self, FOREVER};
use crate::file::Attributes;
use crate::ids::Ino;
use crate::io::{LoopDevice, spawn_apart};
use crate::meta::Inode;
use crossbeam_channel::{Sender, bounded};
use fuser::*;
use parking_lot::Mutex;
use rustix::mount::{FsMountFlags, FsOpenFlags, MountAttrFlags, fsconfig_create, fsconfig_set_string, fsmount, fsopen};
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::thread::JoinHandle;

pub struct Sentinel {
    /// Dropping it has the keeper unmount.
    stay: Sender<()>,
    keeper: JoinHandle<()>,
}

impl Sentinel {
    /// `sync` is called for each `sync`, which waits until it has called what it is given.
    pub fn start(sync: impl Fn(Box<dyn FnOnce() + Send>) + Send + Sync + 'static) -> io::Result<Sentinel> {
        let device = open_device()?;
        let fd = device.as_raw_fd().to_string();
        let file = mount_unseen("fuse", &[("fd", &fd), ("rootmode", "100600"), ("user_id", "0"), ("group_id", "0")])?;
        let image = Image { bytes: Mutex::new(image::empty_ext4()), sync };
        Session::from_fd(image, device, SessionACL::All, Config::default())?.spawn()?;

        let path = format!("/proc/self/fd/{}", file.as_raw_fd());
        let ((report, outcome), (stay, leave)) = (bounded(1), bounded(0));
        let keeper = spawn_apart("sentinel", move || match mount_image(&path) {
            Ok(_mounted) => _ = (report.send(Ok(())), leave.recv()),
            Err(error) => _ = report.send(Err(error)),
        })?;
        outcome.recv().map_err(io::Error::other)?.map(|()| Sentinel { stay, keeper })
    }

    /// Unmounts while the file is still served, which spares the kernel's log some write errors.
    pub fn stop(self) {
        drop(self.stay);
        let _ = self.keeper.join();
    }
}

fn mount_image(path: &str) -> io::Result<OwnedFd> {
    let file = File::options().read(true).write(true).open(path)?;
    // The loop driver of older kernels takes the size that the kernel has cached, which is 0 until someone asks.
    file.metadata()?;
    let device = LoopDevice::attach(file.as_fd())?;
    mount_unseen("ext4", &[("source", &device.path.to_string_lossy())])
}

fn mount_unseen(kind: &str, options: &[(&str, &str)]) -> io::Result<OwnedFd> {
    let context = fsopen(kind, FsOpenFlags::FSOPEN_CLOEXEC)?;
    options.iter().try_for_each(|(key, value)| fsconfig_set_string(&context, *key, *value))?;
    fsconfig_create(&context)?;
    Ok(fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::empty())?)
}

/// A filesystem whose root is one file in memory.
struct Image<F> {
    bytes: Mutex<Vec<u8>>,
    sync: F,
}

#[rustfmt::skip]
impl<F: Fn(Box<dyn FnOnce() + Send>) + Send + Sync + 'static> Filesystem for Image<F> {
    fn getattr(&self, _: &Request, _: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        let inode = Inode { size: image::LEN as u64, permissions: 0o600, links: 1, ..Inode::default() };
        reply.attr(&FOREVER, &convert::attr(&Attributes { ino: Ino::ROOT, inode, occupied: 0 }));
    }

    fn read(&self, _: &Request, _: INodeNo, _: FileHandle, offset: u64, size: u32, _: OpenFlags, _: Option<LockOwner>,
            reply: ReplyData) {
        let bytes = self.bytes.lock();
        let rest = bytes.get(offset as usize..).unwrap_or_default();
        reply.data(&rest[..rest.len().min(size as usize)]);
    }

    fn write(&self, _: &Request, _: INodeNo, _: FileHandle, offset: u64, data: &[u8], _: WriteFlags, _: OpenFlags,
             _: Option<LockOwner>, reply: ReplyWrite) {
        match self.bytes.lock().get_mut(offset as usize..).and_then(|rest| rest.get_mut(..data.len())) {
            Some(place) => {
                place.copy_from_slice(data);
                reply.written(data.len() as u32);
            }
            None => reply.error(Errno::ENOSPC),
        }
    }

    /// Never fails: `sync` has no way to pass that on, and ext4 might stop asking.
    fn fsync(&self, _: &Request, _: INodeNo, _: FileHandle, _: bool, reply: ReplyEmpty) {
        (self.sync)(Box::new(|| reply.ok()));
    }
}
