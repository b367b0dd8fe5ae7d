//! A mount's life, and what is agreed with the kernel.

use super::mappings::Device;
use super::page_cache::PageCache;
use super::requests::Requests;
use super::sentinel::Sentinel;
use super::serving::Server;
use super::{Flags, attach};
use crate::disk::Outcome;
use crate::fs::Fs;
use crate::ids::Ino;
use crate::io::{self, Latch};
use crate::report::Traffic;
use crate::snapshots::Kernel;
use fuser::{Config, InitFlags, KernelConfig, Session, SessionACL};
use parking_lot::Mutex;
use rustix::mount::MountFlags;
use std::fs::File;
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

const MOST_THREADS: usize = 8;
const BACKGROUND_REQUESTS: u16 = 256;
/// The first kernel to pass `sync` and `syncfs` on to a mount on a block device.
const PASSES_SYNC_ON: (u32, u32) = (6, 18);

pub struct MountOptions {
    /// The source, as the table of mounts is to show it.
    pub name: String,
    pub allow_other: bool,
    pub flags: Flags,
    /// Options such as `context=`, for the kernel's security module.
    pub security: Vec<String>,
}

/// The end of a session.
#[derive(Default)]
pub struct Ending {
    reached: Latch,
    holds_umount: AtomicBool,
}

impl Ending {
    /// The kernel has let go of the mount. On a block device, `umount` waits until this returns or the process exits.
    pub fn reach(&self) {
        let holds_umount = self.holds_umount.load(SeqCst);
        self.reached.set();
        if holds_umount {
            loop {
                std::thread::park();
            }
        }
    }
}

pub struct Mount {
    server: Arc<Server>,
    ending: Arc<Ending>,
    is_on_block_device: bool,
    allow_other: bool,
    sentinel: Mutex<Option<Sentinel>>,
    /// If a killed daemon is the last in its mount namespace, the kernel unmounts the pool and waits for the daemon's
    /// answer. With this open, it closes `/dev/fuse` first.
    _namespace: Option<File>,
}

/// What was agreed with the kernel, and stays through remounts.
#[derive(Clone, Copy, Default)]
pub struct Terms {
    /// Opening is a request, which only access times need.
    pub sees_opens: bool,
    pub can_map_uncached: bool,
}

pub fn negotiate(config: &mut KernelConfig, flags: Flags) -> Terms {
    let sees_opens = !flags.has(MountFlags::NOATIME);
    let mut wanted = InitFlags::FUSE_DO_READDIRPLUS
        | InitFlags::FUSE_PARALLEL_DIROPS
        | InitFlags::FUSE_HANDLE_KILLPRIV_V2
        | InitFlags::FUSE_POSIX_ACL
        | InitFlags::FUSE_DONT_MASK
        | InitFlags::FUSE_EXPORT_SUPPORT
        | InitFlags::FUSE_NO_OPEN_SUPPORT
        | InitFlags::FUSE_NO_OPENDIR_SUPPORT
        | InitFlags::FUSE_CREATE_SUPP_GROUP
        | InitFlags::FUSE_HAS_SYNCFS;
    wanted.set(InitFlags::FUSE_CACHE_SYMLINKS, !sees_opens);
    wanted.set(InitFlags::FUSE_DIRECT_IO_ALLOW_MMAP, flags.has(MountFlags::STRICTATIME));
    wanted &= config.capabilities();
    log::debug!("the kernel speaks FUSE {}", config.kernel_abi());
    config.add_capabilities(wanted).expect("only what the kernel offers");
    // Refused for a mount that is kept to its owner, and by older kernels.
    let _ = config.add_capabilities(InitFlags::FUSE_ALLOW_IDMAP);
    config.set_max_background(BACKGROUND_REQUESTS).expect("more than none");
    Terms { sees_opens, can_map_uncached: wanted.contains(InitFlags::FUSE_DIRECT_IO_ALLOW_MMAP) }
}

impl Mount {
    /// Returns once the mount serves.
    pub fn new(fs: Arc<Fs>, mountpoint: &Path, options: &MountOptions) -> std::io::Result<Mount> {
        let namespace = File::open("/proc/self/ns/mnt").ok();
        let (server, ending) = (Server::new(fs, options.flags), Arc::new(Ending::default()));
        let requests = Requests { server: server.clone(), ending: ending.clone(), terms: Terms::default() };
        let mut config = Config::default();
        config.acl = if options.allow_other { SessionACL::All } else { SessionACL::Owner };
        // No request blocks its thread, and the programs and the workers need cores too.
        config.n_threads =
            Some((std::thread::available_parallelism().map_or(1, usize::from) / 2).clamp(1, MOST_THREADS));
        config.mount_options = attach::for_fusermount(options);
        let (session, is_on_block_device) = match attach::directly(mountpoint, options)? {
            Some(mount) => (Session::from_fd(requests, mount.device, config.acl, config)?, mount.is_on_block_device),
            None => (Session::new(requests, mountpoint, &config)?, false),
        };
        let (device, workers) = (session.as_fd().try_clone_to_owned()?, server.fs.pool.workers.clone());
        server.connect(PageCache::new(device, session.notifier(), workers));
        ending.holds_umount.store(is_on_block_device, SeqCst);
        let mount = Mount {
            server,
            ending,
            allow_other: options.allow_other,
            is_on_block_device,
            sentinel: Mutex::default(),
            _namespace: namespace,
        };
        let ending = mount.ending.clone();
        std::thread::Builder::new().name("fuse".into()).spawn(move || {
            session.run().unwrap_or_else(|error| log::error!("the FUSE session failed: {error}"));
            ending.reached.set();
        })?;
        if !mount.server.fs.pool.is_read_only() && !mount.listen_for_sync() {
            mount.server.sync_at_pauses();
        }
        Ok(mount)
    }

    /// Returns whether `sync` will wait for the pool.
    fn listen_for_sync(&self) -> bool {
        if !self.is_on_block_device || io::kernel_version() >= Some(PASSES_SYNC_ON) {
            return self.is_on_block_device;
        }
        let server = self.server.clone();
        let sentinel = Sentinel::start(move |answer| {
            let server = server.clone();
            server.fs.pool.workers.clone().spawn(async move {
                let _ = server.sync().await;
                answer();
            });
        });
        let sentinel = sentinel.inspect_err(|error| log::warn!("`sync` will not wait for this pool: no ext4: {error}"));
        let mut kept = self.sentinel.lock();
        *kept = sentinel.ok();
        kept.is_some()
    }

    /// Takes what the kernel's table says of the mount, at first and after each remount.
    pub fn observe(&self, device: Device, flags: Option<Flags>) {
        self.server.device.get_or_init(|| device);
        flags.inspect(|flags| self.server.set_flags(*flags));
    }

    pub fn kernel(&self) -> Arc<dyn Kernel> {
        self.server.clone()
    }

    pub fn flags(&self) -> Flags {
        self.server.flags()
    }

    /// Whether a user other than the mount's owner could list its root.
    pub async fn may_read_root(&self, uid: u32, groups: &[u32]) -> bool {
        self.allow_other && self.server.fs.may_read(Ino::ROOT, uid, groups).await == Ok(true)
    }

    pub fn hears_sync(&self) -> bool {
        self.server.hears_sync()
    }

    /// Makes everything durable, pages dirtied through mappings too.
    pub async fn sync(&self) -> Outcome {
        self.server.sync().await
    }

    /// Runs the daemon's own `unmount`, which cannot be left to wait for the daemon's exit.
    pub fn unmounting<T>(&self, unmount: impl FnOnce() -> T) -> T {
        self.ending.holds_umount.store(false, SeqCst);
        let outcome = unmount();
        self.ending.holds_umount.store(self.is_on_block_device, SeqCst);
        outcome
    }

    /// Returns when the kernel ends the session.
    pub async fn ended(&self) {
        self.ending.reached.unless_set(std::future::pending::<()>()).await;
    }

    pub fn traffic(&self) -> Traffic {
        self.server.traffic.lock().clone()
    }

    /// Takes the kernel's dirty pages, and refuses all else. Requests under way get the disks' timeout to end.
    pub fn stop_serving(&self) {
        let server = &self.server;
        server.fs.pool.workers.block_on(server.drain(!self.ending.reached.is_set()));
        server.fs.forget_all();
        self.sentinel.lock().take().into_iter().for_each(Sentinel::stop);
    }
}
