//! POSIX semantics on top of the pool, with no knowledge of FUSE.
//!
//! The caller does what the kernel's VFS does: it checks permissions, refuses to move a directory below itself, and
//! lets only one change at a time into any one directory.

mod acl;
mod attributes;
mod contents;
mod copies;
mod gate;
mod names;
mod protection;
mod references;
mod rename;
mod restore;
mod xattrs;

pub use attributes::Changes;
pub use contents::{Allocation, Statistics};
pub use gate::Closed;
pub use names::{Caller, NewNode, SETGID, SETUID};
pub use protection::{APPEND_ONLY, IMMUTABLE};
pub use rename::Rename;
pub use restore::{Restore, Stale, Totals};
pub use xattrs::XattrWrite;

use crate::disk::Fault;
use crate::file::{Attributes, Node};
use crate::ids::{Epoch, Ino};
use crate::meta::Listing;
use crate::pool::Pool;
use parking_lot::Mutex;
use rustix::io::Errno;
use std::sync::Arc;

pub const LONGEST_NAME: usize = Listing::LONGEST_NAME;
pub const LONGEST_TARGET: usize = 4095;
pub const MOST_LINKS: u32 = 65_000;
pub const LARGEST_FILE: u64 = i64::MAX as u64;

pub type Result<T = ()> = std::result::Result<T, Errno>;

pub struct Fs {
    pub pool: Arc<Pool>,
    pub gate: gate::Gate,
    references: Mutex<references::References>,
    tell_of_new_copies: Box<dyn Fn() + Send + Sync>,
}

impl Fs {
    pub fn new(pool: Arc<Pool>) -> Fs {
        Fs { pool, gate: Default::default(), references: Mutex::default(), tell_of_new_copies: Box::new(|| ()) }
    }

    async fn node(&self, ino: Ino) -> Result<Arc<Node>> {
        match self.pool.files.nodes.get(ino).await {
            Ok(node) if !node.is_deleted() => Ok(node),
            Ok(_) | Err(Fault::NoSuchInode) => Err(Errno::STALE),
            Err(fault) => Err(fault.into()),
        }
    }

    pub async fn attributes(&self, ino: Ino) -> Result<Attributes> {
        Ok(self.node(ino).await?.attributes())
    }

    /// Comes before any change to these inodes, and before anything is read for it.
    async fn pass(&self, inodes: &[Ino]) -> Result<gate::Pass<'_>> {
        if inodes.iter().any(|ino| ino.snapshot().is_some()) {
            return Err(Errno::ROFS);
        }
        let pass = self.gate.pass().await;
        // The kernel then looks the path up again, if it came by one.
        if self.is_any_superseded(inodes) { Err(Errno::STALE) } else { Ok(pass) }
    }

    /// Comes before replacing a row that was written in this epoch. Keeping it for a snapshot takes room, and must leave
    /// the room that deleting the snapshot needs.
    async fn admit_replacing(&self, born: Epoch) -> Result {
        let is_kept = self.pool.meta.begin().timeline().sees_live(born);
        if is_kept { Ok(self.pool.files.room.require_metadata_room().await?) } else { Ok(()) }
    }

    /// Comes before any change that takes more space in the metadata.
    async fn admit_growth(&self) -> Result {
        self.pool.meta.admit().await?;
        Ok(self.pool.files.room.require_metadata_room().await?)
    }
}
