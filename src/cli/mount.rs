//! The `mount` command.

use super::args::Source;
use super::error::Error;
use super::paths;
use crate::daemon::logging::Role;
use crate::daemon::options::Options;
use crate::daemon::{self, background, mounts};
use std::ffi::OsString;
use std::io::ErrorKind::NotFound;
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
    ///   [no]dev, [no]suid, [no]exec, [a]sync, dirsync
    ///                  As in mount(8)
    ///
    /// Those meant for others, such as nofail, noatime and x-*, are ignored.
    /// In fstab, add helper=keelfs, so that umount waits until all is durable.
    #[arg(short, long, value_name = "OPTS", verbatim_doc_comment)]
    options: Vec<String>,
    /// Skip unknown options
    #[arg(short, long)]
    sloppy: bool,
    /// This process is the daemon that another `mount` launched
    #[arg(long, hide = true)]
    daemon: bool,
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
        let options = Options::parse(&self.options, self.sloppy)?;
        let ready: fn() = match self.role() {
            Role::Command => return Ok(background::launch(&self.daemon_arguments())?),
            Role::Foreground => || (),
            Role::Background => {
                background::leave_session()?;
                background::release_caller
            }
        };
        let mountpoint = mounts::resolve(&self.pool).map_err(|error| match error {
            daemon::Error::Path { path, cause } if cause.kind() == NotFound => daemon::Error::NoMountpoint(path),
            error => error,
        })?;
        daemon::serve(&options.plan(paths::source(&self.source.disks)?, mountpoint), ready)?;
        Ok(ExitCode::SUCCESS)
    }

    fn daemon_arguments(self) -> Vec<OsString> {
        let mut arguments = vec!["mount".into(), "--daemon".into()];
        arguments.extend(self.sloppy.then(|| "--sloppy".into()));
        arguments.extend(self.options.iter().map(|list| format!("--options={list}").into()));
        arguments.extend(["--".into(), self.source.disks.into(), self.pool.into()]);
        arguments
    }
}
