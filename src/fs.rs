//! POSIX semantics on top of the pool, with no knowledge of FUSE.
//!
//! The caller does what the kernel's VFS does: it checks permissions, refuses to move a directory below itself, and
//! lets only one change at a time into any one directory.

mod acl;
mod attributes;
mod contents;
mod copies;
mod names;
mod protection;
mod references;
mod rename;
mod xattrs;

pub use attributes::Changes;
pub use contents::{Allocation, Statistics};
pub use names::{Caller, NewNode, SETGID, SETUID};
pub use protection::{APPEND_ONLY, IMMUTABLE};
pub use rename::Rename;
pub use xattrs::XattrWrite;

use crate::disk::Fault;
use crate::file::{Attributes, Node};
use crate::ids::Ino;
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
    references: Mutex<references::References>,
    tell_of_new_copies: Box<dyn Fn() + Send + Sync>,
}

impl Fs {
    pub fn new(pool: Arc<Pool>) -> Fs {
        Fs { pool, references: Mutex::default(), tell_of_new_copies: Box::new(|| ()) }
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

    /// Comes before any change that takes more space in the metadata.
    async fn admit_growth(&self) -> Result {
        self.pool.meta.admit().await?;
        Ok(self.pool.files.room.require_metadata_room().await?)
    }
}
