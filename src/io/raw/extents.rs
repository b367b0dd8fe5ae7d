//! Keeps a ring from waiting on ext4's extent tree.

use std::os::fd::{AsRawFd, BorrowedFd};

const EXT4_IOC_PRECACHE_EXTENTS: libc::Ioctl = 0x6612;

/// ext4 reads a cold extent tree in the submitting thread, even for a request that must not block. Loading it now keeps
/// a hung disk from holding a worker later. Other filesystems refuse the call, and need none.
pub fn preload(file: BorrowedFd<'_>) {
    // SAFETY: the descriptor is open, and this request takes no argument, so the kernel touches none of our memory.
    unsafe { libc::ioctl(file.as_raw_fd(), EXT4_IOC_PRECACHE_EXTENTS, 0) };
}
