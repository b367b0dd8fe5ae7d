//! Access times, for a mount that asks for them. The kernel keeps none for FUSE, and tells of no read from its cache.

use super::Flags;
use super::serving::Server;
use crate::ids::Ino;
use crate::meta::{Inode, Kind, Time};
use fuser::FopenFlags;
use rustix::mount::MountFlags;

const DAY: i64 = 86_400;

/// Whether reading now would change the access time.
fn is_due(flags: Flags, inode: &Inode, now: Time) -> bool {
    let order = |time: Time| (time.seconds, time.nanos);
    let is_stale = order(inode.accessed) <= order(inode.modified).max(order(inode.changed))
        || now.seconds.saturating_sub(inode.accessed.seconds) >= DAY;
    match inode.kind {
        _ if flags.has(MountFlags::NOATIME) || flags.is_read_only() => false,
        Kind::Directory if flags.has(MountFlags::NODIRATIME) => false,
        _ => is_stale || flags.has(MountFlags::STRICTATIME),
    }
}

/// A read does not fail for want of its time.
pub async fn note_read(server: &Server, ino: Ino, open_flags: i32) {
    let flags = server.flags();
    if !flags.has(MountFlags::NOATIME) && open_flags & libc::O_NOATIME == 0 {
        let _ = Box::pin(server.fs.note_access(ino, |inode, now| is_due(flags, inode, now))).await;
    }
}

/// How to open a file so that a read which changes its access time does not end in the kernel's cache.
pub fn caching(flags: Flags, inode: &Inode, open_flags: i32, can_map_uncached: bool) -> FopenFlags {
    let access = open_flags & libc::O_ACCMODE;
    let counts = access != libc::O_WRONLY && open_flags & libc::O_NOATIME == 0 && is_due(flags, inode, Time::now());
    match inode.kind {
        Kind::Directory if !counts => FopenFlags::FOPEN_KEEP_CACHE | FopenFlags::FOPEN_CACHE_DIR,
        _ if !counts => FopenFlags::FOPEN_KEEP_CACHE,
        // Not for writers, since the kernel does not honour `O_SYNC` on such a file.
        Kind::File if flags.has(MountFlags::STRICTATIME) && access == libc::O_RDONLY && can_map_uncached => {
            FopenFlags::FOPEN_DIRECT_IO
        }
        _ => FopenFlags::empty(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn relatime_counts_the_first_read_after_a_change_and_one_a_day() {
        let at = |seconds| Time { seconds, nanos: 0 };
        let due = |word, changed, now| {
            let inode = Inode { accessed: at(10), changed: at(changed), ..Inode::default() };
            is_due(Flags::default().with(word).unwrap(), &inode, at(now))
        };
        assert!(due("relatime", 10, 20) && due("relatime", 5, 10 + DAY) && due("strictatime", 5, 20));
        assert!(!due("relatime", 5, 20) && !due("noatime", 10, 20));
    }
}
