//! Immutable and append-only inodes. The kernel does not know that a FUSE inode is either, so all checks are ours.

use super::{Fs, Result};
use crate::file::Node;
use crate::ids::Ino;
use crate::io::begin_change;
use crate::meta::Time;
use rustix::io::Errno;

pub const IMMUTABLE: u32 = 0x10;
pub const APPEND_ONLY: u32 = 0x20;

/// For anything that adds to a file or a directory.
pub(super) fn require_extensible(node: &Node) -> Result {
    require_none(node, IMMUTABLE)
}

/// For anything that changes or removes what is there.
pub(super) fn require_unprotected(node: &Node) -> Result {
    require_none(node, IMMUTABLE | APPEND_ONLY)
}

fn require_none(node: &Node, flags: u32) -> Result {
    if node.read(|inode| inode.flags) & flags == 0 { Ok(()) } else { Err(Errno::PERM) }
}

impl Fs {
    /// Stands in for the check that another filesystem gets when the file is opened, with `O_APPEND` or without.
    pub async fn require_writable(&self, ino: Ino, offset: u64, appends: bool) -> Result {
        let node = self.node(ino).await?;
        match node.read(|inode| inode.flags) & (IMMUTABLE | APPEND_ONLY) {
            _ if ino.snapshot().is_some() => Err(Errno::ROFS),
            0 => Ok(()),
            APPEND_ONLY if appends && offset >= node.attributes().inode.size => Ok(()),
            _ => Err(Errno::PERM),
        }
    }

    pub async fn set_flags(&self, ino: Ino, flags: u32) -> Result {
        if flags & !(IMMUTABLE | APPEND_ONLY) != 0 {
            return Err(Errno::OPNOTSUPP);
        }
        let _pass = self.pass(&[ino]).await?;
        self.pool.meta.admit().await?;
        let node = self.node(ino).await?;
        self.admit_replacing(node.read(|inode| inode.epochs.inode)).await?;
        begin_change()?;
        node.update(&mut self.pool.meta.begin(), |inode| (inode.flags, inode.changed) = (flags, Time::now()));
        Ok(())
    }
}
