//! Inodes as snapshots have them, and the folder that holds the snapshots.

use super::catalog::Catalog;
use super::node::FIRST_POSITION;
use super::versions::saved;
use crate::disk::{Fault, Outcome};
use crate::ids::{Epoch, Ino};
use crate::meta::{Entry, INODES, Inode, Kind, Meta, SAVED_INODES};

/// A snapshot's place in their folder.
pub(super) fn entry_of(snapshot: Epoch) -> Entry {
    Entry { ino: Ino::ROOT.in_snapshot(snapshot), position: FIRST_POSITION + u64::from(snapshot.0), born: Epoch(0) }
}

pub(super) async fn load(meta: &Meta, ino: Ino, snapshot: Epoch) -> Outcome<Inode> {
    let born = |inode: &Inode| inode.epochs.inode;
    let inode = match INODES.get(meta, ino.origin()).await?.filter(|live| born(live) < snapshot) {
        None => saved(&SAVED_INODES, meta, ino.origin(), snapshot, born).await?,
        live => live,
    };
    let inode = inode.filter(|inode| inode.links > 0).ok_or(Fault::NoSuchInode)?;
    let (parent, position) = match ino.origin() {
        Ino::ROOT => (Ino::SNAPSHOTS, entry_of(snapshot).position),
        _ => (inode.parent.in_snapshot(snapshot), inode.position),
    };
    Ok(Inode { parent, position, is_mapped: true, ..inode })
}

/// Anyone who may enter the pool may list it. Each snapshot's root then has the permissions that the pool's had.
pub(super) fn folder(catalog: &Catalog, root: &Inode) -> Inode {
    let snapshots = catalog.list();
    let time = snapshots.last().map_or(root.born, |latest| latest.taken);
    Inode {
        kind: Kind::Directory,
        permissions: 0o555,
        links: snapshots.len() as u32 + 2,
        size: snapshots.len() as u64,
        last_position: snapshots.last().map_or(0, |latest| entry_of(latest.number).position),
        parent: Ino::ROOT,
        uid: root.uid,
        gid: root.gid,
        copies: root.copies,
        born: root.born,
        accessed: time,
        modified: time,
        changed: time,
        ..Inode::default()
    }
}
