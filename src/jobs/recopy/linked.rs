//! Lowering the copies of files that have several links, to the most that any of their directories asks for.
//!
//! Nothing leads from a file to all its names, so that takes a look at every name in the pool. Such files are therefore
//! put aside, and many share one look.

use super::{LANE, must_stop};
use crate::disk::Outcome;
use crate::ids::Ino;
use crate::meta::{Inode, Key, Listing, Row, Transaction, decode};
use crate::pool::Pool;
use foldhash::HashMap;

/// Bounds the memory of one look, to about 10 MiB.
const FILES_AT_ONCE: usize = 100_000;

/// The rows of files that are put aside lie under a number that no inode has, after all other rows of their kind.
fn aside() -> Key {
    Row::Recopy.of(Ino(u64::MAX))
}

pub(super) fn is_aside(key: &Key) -> bool {
    key.as_slice().starts_with(aside().as_slice())
}

pub(super) fn put_aside(transaction: &mut Transaction<'_>, file: Ino) {
    transaction.put(aside().number(file.0), &());
}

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

/// Decides on some of the files that were put aside. Every directory must have its own number by now.
pub(super) async fn lower_copies(pool: &Pool) -> Outcome {
    let mut files = HashMap::default();
    for ino in pool.meta.scan(aside()).in_lane(LANE).take(FILES_AT_ONCE, |key, _| key.last_ino()).await? {
        let before = pool.files.nodes.get(ino).await.ok().map(|node| node.read(naming));
        files.insert(ino, Names { before, ..Names::default() });
    }
    let mut entries = pool.meta.scan(Row::Listing.key()).in_lane(LANE);
    while let Some((key, listing)) = entries.next().await? {
        if must_stop(pool) {
            return Ok(());
        }
        if let Some(names) = files.get_mut(&decode::<Listing>(&listing)?.ino) {
            let [directory, _] = key.tail()?;
            let asked =
                pool.files.nodes.get(Ino(directory)).await.map_or(u8::MAX, |node| node.read(|inode| inode.copies));
            (names.met, names.most_asked) = (names.met + 1, names.most_asked.max(asked));
        }
    }
    for (ino, Names { before, met, most_asked }) in files {
        pool.meta.admit().await?;
        let node = pool.files.nodes.get(ino).await.ok();
        let mut transaction = pool.meta.begin();
        transaction.delete(aside().number(ino.0));
        // A name that moved meanwhile may have been missed. The file then keeps what it has.
        let is_known = |inode: &Inode| before == Some(naming(inode)) && met == inode.links && met > 0;
        let is_lowered = |inode: &Inode| is_known(inode) && !inode.copies_pinned && most_asked < inode.copies;
        if let Some(node) = node.filter(|node| node.read(is_lowered)) {
            node.update(&mut transaction, |inode| inode.copies = most_asked);
            transaction.put(Row::Recopy.of(ino), &());
        }
    }
    Ok(())
}
