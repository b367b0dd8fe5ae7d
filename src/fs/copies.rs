//! The number of copies follows the directory. Only the inode is changed here; a job carries that to its contents.

use super::Fs;
use crate::file::Node;
use crate::meta::{Batch, Kind, RECOPY};

impl Fs {
    /// Has `tell` called whenever a move or a link has left work for that job, which otherwise finds it at the next mount.
    pub fn on_new_copies(self, tell: impl Fn() + Send + Sync + 'static) -> Fs {
        Fs { tell_of_new_copies: Box::new(tell), ..self }
    }
}

/// Gives a node the copies of the directory in which it has just got a name. Returns whether they changed.
///
/// A file with other links is never lowered, since their directories may ask for more.
pub(super) fn follow(batch: &mut Batch<'_>, directory: &Node, node: &Node) -> bool {
    let asked = directory.read(|inode| inode.copies);
    let follows = node.read(|inode| match inode.kind {
        _ if inode.copies_pinned => false,
        Kind::File if inode.links > 1 => asked > inode.copies,
        Kind::File | Kind::Directory => asked != inode.copies,
        _ => false,
    });
    if follows {
        node.update(batch, |inode| inode.copies = asked);
        RECOPY.put(batch, node.ino, &());
    }
    follows
}
