//! What nearly every test uses.

pub(crate) use crate::rig::command::{Run, bash, cmd, keelfs};
pub use crate::rig::data::*;
pub use crate::rig::disk::*;
pub use crate::rig::pool::*;
pub use crate::rig::sandbox::{with_fuse, with_root};
pub use crate::rig::{KEELFS, KIB, MIB, Rig, sleep, under_load, wait_until};
pub use keelfs::report::*;
pub use rustix::process::Signal;
pub use std::collections::BTreeSet;
pub use std::fs::{self, File};
pub use std::io::Write;
pub use std::os::unix::fs::{FileExt, MetadataExt};
pub use std::path::{Path, PathBuf};
pub use std::thread;

pub fn as_nobody(program: impl AsRef<std::ffi::OsStr>) -> std::process::Command {
    cmd!("setpriv", "--reuid=nobody", "--regid=nogroup", "--clear-groups", program)
}

/// A directory to serve as a disk, spelled `DISK@GROUP`.
pub fn grouped(rig: &Rig, name: &str, group: &str) -> PathBuf {
    format!("{}@{group}", rig.dir(name).display()).into()
}
