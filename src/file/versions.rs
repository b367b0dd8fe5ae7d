//! Keeping a row's old version for the snapshots that see it, and finding it again.
//!
//! A version leaves the live table in the batch that saves it. So a reader who looks at the live row first, and then at
//! the saved ones, cannot miss it.

use crate::disk::Outcome;
use crate::ids::{Epoch, Ino};
use crate::meta::{Batch, DEATHS, Death, Inode, KeyPart, Meta, SAVED_INODES, Table, Versioned};
use std::ops::{Deref, DerefMut};

/// The saved version of a row that a snapshot sees, if it sees one.
pub(super) async fn saved<K: KeyPart + Clone, V>(
    table: &Table<(K, Epoch), V>,
    meta: &Meta,
    key: K,
    snapshot: Epoch,
    born: impl Fn(&V) -> Epoch,
) -> Outcome<Option<V>> {
    let first = table.scan_under(meta, key.clone()).starting_at((key, snapshot)).next().await?;
    Ok(first.map(|(_, version)| version).filter(|version| born(version) < snapshot))
}

/// Lists a saved version, for the deletion of its last snapshot to find.
pub(super) fn note_death(batch: &mut Batch<'_>, what: Versioned, born: Epoch, died: Epoch) {
    DEATHS.put(batch, (died, what), &Death { born, ..Death::default() });
}

/// An inode that remembers how it was last logged, since a batch cannot read that back.
#[derive(Default)]
pub(super) struct VersionedInode {
    current: Inode,
    /// `None` if that is `current`.
    logged: Option<Box<Inode>>,
}

impl From<Inode> for VersionedInode {
    fn from(current: Inode) -> Self {
        VersionedInode { current, logged: None }
    }
}

impl Deref for VersionedInode {
    type Target = Inode;

    fn deref(&self) -> &Inode {
        &self.current
    }
}

impl DerefMut for VersionedInode {
    fn deref_mut(&mut self) -> &mut Inode {
        self.logged.get_or_insert_with(|| Box::new(self.current.clone()));
        &mut self.current
    }
}

impl VersionedInode {
    /// Comes before its row is written.
    pub fn save_last(&mut self, batch: &mut Batch<'_>, ino: Ino) {
        let (logged, now) = (self.logged.take(), batch.timeline().now());
        let old = logged.as_deref().unwrap_or(&self.current);
        let born = old.epochs.inode;
        if born >= now || (old.links == 0 && self.links == 0) {
            return;
        }
        if old.links > 0 && batch.timeline().sees_live(born) {
            SAVED_INODES.put(batch, (ino, now), old);
            note_death(batch, Versioned::Inode(ino), born, now);
        }
        self.current.epochs.inode = now;
        if batch.counters().history.is_unchanged {
            batch.count(|counters| counters.history.is_unchanged = false);
        }
    }

    /// The epoch in which a part of it dies that is given up `now`. A snapshot that was taken after it lost its last name
    /// cannot reach it, and must not hold its space.
    pub fn death(&self, now: Epoch) -> Epoch {
        if self.links == 0 { self.epochs.inode } else { now }
    }
}
