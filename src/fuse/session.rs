//! Mounting, and what is agreed with the kernel.

use super::requests::Requests;
use super::serving::Server;
use crate::fs::Fs;
use crate::io;
use crate::report::Traffic;
use fuser::{Config, InitFlags, KernelConfig, MountOption, Session, SessionACL};
use parking_lot::Mutex;
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::Arc;

const MOST_THREADS: usize = 8;
const BACKGROUND_REQUESTS: u16 = 256;

pub struct MountOptions {
    pub name: String,
    pub allow_other: bool,
    /// Such as `nosuid`, as `mount` spells them.
    pub flags: Vec<String>,
}

pub struct Mount {
    server: Arc<Server>,
    session: Mutex<Option<fuser::BackgroundSession>>,
}

pub fn negotiate(config: &mut KernelConfig) {
    let wanted = InitFlags::FUSE_DO_READDIRPLUS
        | InitFlags::FUSE_PARALLEL_DIROPS
        | InitFlags::FUSE_HANDLE_KILLPRIV_V2
        | InitFlags::FUSE_POSIX_ACL
        | InitFlags::FUSE_DONT_MASK
        | InitFlags::FUSE_EXPORT_SUPPORT
        | InitFlags::FUSE_CACHE_SYMLINKS
        | InitFlags::FUSE_NO_OPEN_SUPPORT
        | InitFlags::FUSE_NO_OPENDIR_SUPPORT
        | InitFlags::FUSE_CREATE_SUPP_GROUP
        | InitFlags::FUSE_HAS_SYNCFS;
    log::debug!("the kernel speaks FUSE {}", config.kernel_abi());
    config.add_capabilities(wanted & config.capabilities()).expect("only what the kernel offers");
    config.set_max_background(BACKGROUND_REQUESTS).expect("more than none");
}

fn flag(name: &str) -> MountOption {
    match name {
        "dev" => MountOption::Dev,
        "nodev" => MountOption::NoDev,
        "suid" => MountOption::Suid,
        "nosuid" => MountOption::NoSuid,
        "exec" => MountOption::Exec,
        "noexec" => MountOption::NoExec,
        "sync" => MountOption::Sync,
        "async" => MountOption::Async,
        "dirsync" => MountOption::DirSync,
        other => MountOption::CUSTOM(other.into()),
    }
}

impl Mount {
    /// Returns once the mount serves.
    pub fn new(fs: Fs, mountpoint: &Path, options: &MountOptions) -> std::io::Result<Mount> {
        let mut config = Config::default();
        config.mount_options = vec![
            // fusermount3 would take a comma for the start of another option.
            MountOption::FSName(options.name.replace([',', '\\'], "_")),
            MountOption::Subtype("keelfs".into()),
            MountOption::DefaultPermissions,
            MountOption::NoAtime,
            if fs.pool.is_read_only() { MountOption::RO } else { MountOption::RW },
        ];
        config.mount_options.extend(options.flags.iter().map(|name| flag(name)));
        config.acl = if options.allow_other { SessionACL::All } else { SessionACL::Owner };
        // No request blocks its thread, and the programs and the workers need cores too.
        config.n_threads =
            Some((std::thread::available_parallelism().map_or(1, usize::from) / 2).clamp(1, MOST_THREADS));
        let server = Server::new(fs);
        let session = Session::new(Requests(server.clone()), mountpoint, &config)?;
        let _ = server.device.set(session.as_fd().try_clone_to_owned()?);
        Ok(Mount { server, session: Mutex::new(Some(session.spawn()?)) })
    }

    /// Returns when the kernel ends the session.
    pub fn wait(&self) {
        let session = self.session.lock().take();
        if let Some(Err(error)) = session.map(fuser::BackgroundSession::join) {
            log::error!("the FUSE session failed: {error}");
        }
    }

    pub fn traffic(&self) -> Traffic {
        self.server.traffic.lock().clone()
    }

    /// Refuses further requests, and gives those under way the disks' timeout to end.
    pub async fn stop_serving(&self) {
        io::within(self.server.fs.pool.members.shared.settings().timeout, self.server.drain()).await;
        self.server.fs.forget_all();
    }
}
