//! Why a command fails.

use crate::daemon::{self, engine, options::OptionError};
use crate::plan::simulate::SimulateError;
use crate::report::{Health, WorkKind};
use crate::text::Text;
use std::io;
use std::path::Path;

/// Each message names the thing, the cause and the next step.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Daemon(#[from] daemon::Error),
    #[error(transparent)]
    Engine(#[from] engine::Error),
    #[error(transparent)]
    Option(#[from] OptionError),
    #[error("cannot simulate that: {0}")]
    Simulate(#[from] SimulateError),
    #[error("the daemon behind {0} answered another question; if keelfs was upgraded, mount the pool again")]
    Misunderstood(Text),
    #[error("{0} names no disk; write DISK or DISK:DISK..., such as /mnt/d1")]
    EmptySource(Text),
    #[error("{0} lacks a disk or a group; write DISK or DISK@GROUP, such as /mnt/d1@shelf1")]
    HalfGrouped(Text),
    #[error("the pool at {pool} is {health}; `keelfs status {pool}` says why, and what to do")]
    Unhealthy { pool: Text, health: Health },
    #[error("the {kind} at {pool} is stuck: {cause}")]
    Stuck { pool: Text, kind: WorkKind, cause: String },
    #[error("{disk} is still in the pool, so keep it plugged in; `keelfs status {pool}` says why")]
    StillMember { pool: Text, disk: Text },
    #[error("{path} is outside the pool at {pool}; name a path under {pool}, or one from the pool's root, as in a/b")]
    OutsidePool { path: Text, pool: Text },
    #[error(
        "{path} is a path in the pool at {pool}; to restore it alone, give it as PATH, or else name {pool} as POOL"
    )]
    RestoreWhat { path: Text, pool: Text },
    #[error("{0} shows only one folder of its pool; name the pool's own mountpoint")]
    PartOfPool(Text),
    #[error("cannot write {path}: {cause}; choose another place")]
    Write { path: Text, cause: io::Error },
    #[error("cannot run {program}: {cause}; check the command after `--`")]
    Run { program: Text, cause: io::Error },
    #[error("`top` needs a terminal; from a script, use `keelfs top --json` or `keelfs metrics`")]
    NoTerminal,
}

impl Error {
    pub fn writing(path: &Path) -> impl FnOnce(io::Error) -> Error {
        move |cause| Error::Write { path: Text::from_path(path), cause }
    }
}
