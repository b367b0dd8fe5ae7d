//! The `mount` command.

use super::args::Source;
use super::error::Error;
use super::paths;
use crate::daemon::logging::Role;
use crate::daemon::options::Options;
use crate::daemon::{self, background, mounts};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use std::ffi::OsString;
use std::fs::File;
use std::io::ErrorKind::NotFound;
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::process::ExitCode;

#[derive(clap::Args)]
pub struct Mount {
    #[command(flatten)]
    source: Source,
    /// The mountpoint
    pool: PathBuf,
    /// Stay in the foreground, and log to standard error instead of the system log
    ///
    /// Either way, KEELFS_LOG=debug in the environment logs more.
    #[arg(short, long)]
    foreground: bool,
    /// Mount options, separated by commas
    ///
    ///   ro, rw         Read-only, or not
    ///   degraded       Mount what is there, even if data is missing
    ///   io=uring|sync  Use io_uring, or pread and pwrite
    ///   allow_other    Serve all users, as a mount by root always does
    ///   remount        Change the flags below, or ro and rw, on a mounted pool
    ///   [no]dev, [no]suid, [no]exec, [a]sync, dirsync, nosymfollow, noatime,
    ///   relatime, strictatime, nodiratime, context=
    ///                  As in mount(8). The default is nosuid,nodev,noatime
    ///
    /// Those meant for others, such as nofail and x-*, are ignored.
    #[arg(short, long, value_name = "OPTS", verbatim_doc_comment)]
    options: Vec<String>,
    /// Skip unknown options
    #[arg(short, long)]
    sloppy: bool,
    /// This process is the daemon that another `mount` launched
    #[arg(long, hide = true)]
    daemon: bool,
    /// mount(8) is calling
    #[arg(long, hide = true)]
    helper: bool,
    /// The mount namespace to enter first, as a file or a process number
    #[arg(long, hide = true)]
    namespace: Option<PathBuf>,
}

impl Mount {
    pub fn role(&self) -> Role {
        match (self.daemon, self.foreground) {
            (true, _) => Role::Background,
            (_, true) => Role::Foreground,
            _ => Role::Command,
        }
    }

    pub fn run(self) -> Result<ExitCode, Error> {
        let options = Options::parse(&[self.implied_options(), self.options.clone()].concat(), self.sloppy)?;
        if options.remount {
            self.enter_namespace()?;
            daemon::remount(&mounts::resolve(&self.pool)?, &options)?;
            return Ok(ExitCode::SUCCESS);
        }
        let ready: fn() = match self.role() {
            Role::Command => return Ok(background::launch(&self.daemon_arguments())?),
            Role::Foreground => || (),
            Role::Background => {
                background::leave_session()?;
                background::release_caller
            }
        };
        self.enter_namespace()?;
        let mountpoint = mounts::resolve(&self.pool).map_err(|error| match error {
            daemon::Error::Path { path, cause } if cause.kind() == NotFound => daemon::Error::NoMountpoint(path),
            error => error,
        })?;
        let disks = &self.source.disks;
        let spelling = (self.helper || disks.is_absolute()).then_some(disks.as_path());
        daemon::serve(&options.plan(paths::source(disks)?, spelling, mountpoint), ready)?;
        Ok(ExitCode::SUCCESS)
    }

    /// mount(8) leaves out the words for its own defaults.
    fn implied_options(&self) -> Vec<String> {
        let privileges = if rustix::process::geteuid().is_root() { "suid,dev" } else { "" };
        self.helper.then(|| format!("exec,async,symfollow,diratime,nolazytime,{privileges}")).into_iter().collect()
    }

    /// The kernel allows it only while the process has one thread.
    fn enter_namespace(&self) -> Result<(), daemon::Error> {
        let Some(namespace) = &self.namespace else { return Ok(()) };
        let pid = namespace.to_str().and_then(|word| word.parse::<u32>().ok());
        let path = pid.map_or_else(|| namespace.clone(), |pid| format!("/proc/{pid}/ns/mnt").into());
        let file = File::open(&path).map_err(daemon::Error::reaching(&path))?;
        move_into_link_name_space(file.as_fd(), Some(LinkNameSpaceType::Mount))
            .map_err(daemon::Error::system("enter the mount namespace"))
    }

    fn daemon_arguments(self) -> Vec<OsString> {
        let mut arguments = vec!["mount".into(), "--daemon".into()];
        arguments.extend(self.helper.then(|| "--helper".into()));
        arguments.extend(self.namespace.into_iter().flat_map(|namespace| ["--namespace".into(), namespace.into()]));
        arguments.extend(self.sloppy.then(|| "--sloppy".into()));
        arguments.extend(self.options.iter().map(|list| format!("--options={list}").into()));
        arguments.extend(["--".into(), self.source.disks.into(), self.pool.into()]);
        arguments
    }
}
