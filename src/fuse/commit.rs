//! Which changes must be durable before they are answered. The kernel sees to that only for `write`.

use super::Flags;
use super::process::is_nfs_server;
use crate::ids::Ino;
use foldhash::HashMap;
use parking_lot::Mutex;
use rustix::mount::MountFlags;
use std::time::{Duration, Instant};

/// Process numbers are given again, and exports change.
const MEMORY: Duration = Duration::from_secs(1);

/// What a request changes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Effect {
    Nothing,
    Names,
    /// Anything about an inode, other than by `write`.
    Inode(Ino),
    Write,
    /// A write of pages that were dirtied through a mapping.
    WriteBack,
}

#[derive(Default)]
pub struct CommitPolicy(Mutex<Option<(Instant, HashMap<u32, bool>)>>);

impl CommitPolicy {
    pub fn is_due(&self, effect: Effect, flags: Flags, pid: u32) -> bool {
        match effect {
            Effect::Nothing | Effect::Write | Effect::WriteBack => false,
            Effect::Names if flags.has(MountFlags::DIRSYNC) => true,
            Effect::Names | Effect::Inode(_) => flags.has(MountFlags::SYNCHRONOUS) || self.serves_sync_export(pid),
        }
    }

    /// The NFS server commits a change by writing its inodes if they are dirty, and FUSE's never are.
    fn serves_sync_export(&self, pid: u32) -> bool {
        let known = &mut *self.0.lock();
        known.take_if(|(since, _)| since.elapsed() > MEMORY);
        let (_, by_process) = known.get_or_insert_with(|| (Instant::now(), HashMap::default()));
        let exports = || std::fs::read_to_string("/proc/fs/nfsd/exports").unwrap_or_default();
        *by_process.entry(pid).or_insert_with(|| is_nfs_server(pid) && !are_all_async(&exports()))
    }
}

/// A request does not tell which export it came by, so one `sync` export that can be written counts for all.
fn are_all_async(exports: &str) -> bool {
    let has = |line: &&str, option| line.split(['(', ',', ')']).skip(1).any(|word| word == option);
    let mut writable = exports.lines().filter(|line| has(line, "rw")).peekable();
    writable.peek().is_some() && writable.all(|line| has(&line, "async"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_exports_known_to_be_async_go_without_commits() {
        let exports = "# Path Client(Flags)\n/\t*(ro,sync,v4root)\n/pool\t*(rw,root_squash,async,fsid=1)\n";
        assert!(are_all_async(exports));
        assert!(!are_all_async(&format!("{exports}/pool/async\t*(rw,sync)\n")));
        assert!(!are_all_async(""));
    }
}
