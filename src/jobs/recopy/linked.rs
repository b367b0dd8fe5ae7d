//! Lowering the copies of files that have several links, to the most that any of their directories asks for.
//!
//! No index leads from a file to all its names, so finding them takes a scan of every name in the pool. Such files are
//! therefore queued apart, and one scan serves many.

use super::{LANE, must_stop};
use crate::disk::Outcome;
use crate::ids::Ino;
use crate::meta::{Inode, LISTINGS, RECOPY, RECOPY_LINKED};
use crate::pool::Pool;
use foldhash::HashMap;

/// Bounds the memory of one scan, to about 10 MiB.
const FILES_AT_ONCE: usize = 100_000;

/// Changes whenever a file gains, loses or changes a name.
type Naming = (u32, Ino, u64);

fn naming(inode: &Inode) -> Naming {
    (inode.links, inode.parent, inode.position)
}

#[derive(Default)]
struct Names {
    before: Option<Naming>,
    met: u32,
    most_asked: u8,
}

/// Decides on some of the queued files. Every directory must have its own number by now.
pub(super) async fn lower_copies(pool: &Pool) -> Outcome {
    let mut files = HashMap::default();
    let queued = RECOPY_LINKED.scan(&pool.meta).in_lane(LANE).take_keys(FILES_AT_ONCE).await?;
    for ino in queued.into_iter().filter(|ino| *ino != Ino::SNAPSHOTS) {
        let before = pool.files.nodes.get(ino).await.ok().map(|node| node.read(naming));
        files.insert(ino, Names { before, ..Names::default() });
    }
    let mut entries = LISTINGS.scan(&pool.meta).in_lane(LANE);
    while let Some(((directory, _), listing)) = entries.next().await? {
        if must_stop(pool) {
            return Ok(());
        }
        if let Some(names) = files.get_mut(&listing.ino) {
            let asked = pool.files.nodes.get(directory).await.map_or(u8::MAX, |node| node.read(|inode| inode.copies));
            (names.met, names.most_asked) = (names.met + 1, names.most_asked.max(asked));
        }
    }
    for (ino, Names { before, met, most_asked }) in files {
        pool.meta.admit().await?;
        let node = pool.files.nodes.get(ino).await.ok();
        let mut batch = pool.meta.begin();
        RECOPY_LINKED.delete(&mut batch, ino);
        // A name that moved meanwhile may have been missed. The file then keeps what it has.
        let is_known = |inode: &Inode| before == Some(naming(inode)) && met == inode.links && met > 0;
        let is_lowered = |inode: &Inode| is_known(inode) && !inode.copies_pinned && most_asked < inode.copies;
        if let Some(node) = node.filter(|node| node.read(is_lowered)) {
            node.update(&mut batch, |inode| inode.copies = most_asked);
            RECOPY.put(&mut batch, ino, &());
        }
    }
    Ok(())
}
