//! An inode in memory: its record, and how far its contents have run ahead of that.

use super::versions::{VersionedInode, note_death};
use crate::disk::{Fault, Geometry};
use crate::ids::{Epoch, Ino};
use crate::io::BLOCK;
use crate::meta::{
    Batch, Body, EndedName, Entry, INODES, Inode, Kind, LISTINGS, Listing, NAMES, SAVED_LISTINGS, SAVED_NAMES, Stamp,
    Time, Versioned,
};
use crate::plan::{DiskSet, Placing};
use crate::store::{Backing, Charge, Chunk, Streams};
use parking_lot::Mutex;
use std::collections::BTreeMap;
use std::ops::Deref;
use std::sync::Arc;

/// `.` and `..` take the positions before it.
pub(super) const FIRST_POSITION: u64 = 3;

pub struct Node {
    pub ino: Ino,
    pub(super) state: Mutex<NodeState>,
    /// Held from the moment that contents are chosen for the record until they are in it.
    publishing: async_lock::Mutex<()>,
    /// Held for the whole of one change to the contents.
    writing: async_lock::Mutex<()>,
}

/// A node whose contents nobody else changes.
pub(super) struct Writing<'a> {
    node: &'a Arc<Node>,
    _guard: async_lock::MutexGuard<'a, ()>,
}

/// A node whose contents nobody else changes or publishes.
pub(super) struct Exclusive<'a> {
    writing: Writing<'a>,
    _publishing: async_lock::MutexGuard<'a, ()>,
}

impl Deref for Writing<'_> {
    type Target = Arc<Node>;

    fn deref(&self) -> &Arc<Node> {
        self.node
    }
}

impl<'a> Deref for Exclusive<'a> {
    type Target = Writing<'a>;

    fn deref(&self) -> &Writing<'a> {
        &self.writing
    }
}

/// The whole contents of a small file, until they are stored.
pub(super) struct Small {
    pub bytes: Arc<Vec<u8>>,
    pub _charge: Charge,
    pub backing: Backing,
}

#[derive(Default)]
pub(super) struct NodeState {
    /// Its `size` and `body` describe only what is durable on the disks, so it can be logged at any time.
    pub inode: VersionedInode,
    pub stamp: Stamp,
    /// Its times have changed since it was logged.
    pub unlogged: bool,
    /// The last epoch in which such a change was logged, as far as this mount knows.
    pub times_logged_in: Epoch,
    pub size: u64,
    /// The occupied blocks, if the contents are in chunks.
    pub chunk_blocks: Option<u64>,
    /// Its own chunks that have changed since they were last published, by slot.
    pub touched: BTreeMap<u64, Arc<Chunk>>,
    /// Some were taken out of `touched`, and are being synced.
    pub is_publishing: bool,
    /// Boxed, since few of the cached nodes have one.
    pub small: Option<Box<Small>>,
    /// Counts changes to a small file. Contents older than `stored_version` must not be stored, and a read during
    /// which that has changed starts again.
    pub version: u64,
    pub stored_version: u64,
    pub last_placed: DiskSet,
    pub streams: Streams,
    /// Written data was lost. Every later write and sync says so, until the file is emptied.
    pub failure: Option<Fault>,
    /// Written data is waiting for room, and the table has the file as damaged in case it never gets any.
    pub is_at_risk: bool,

    /// It is in a doubtful snapshot, and its blocks have been counted.
    pub is_checked: bool,
    pub deleted: bool,
}

/// An inode as `stat` shows it.
#[derive(Clone, Debug)]
pub struct Attributes {
    pub ino: Ino,
    pub inode: Inode,
    /// Bytes that the contents occupy, one copy counted.
    pub occupied: u64,
}

impl NodeState {
    pub fn log(&mut self, batch: &mut Batch<'_>, ino: Ino) {
        debug_assert!(ino.snapshot().is_none(), "a snapshot never changes");
        if !self.deleted {
            self.inode.save_last(batch, ino);
            INODES.put(batch, ino, &self.inode);
            if self.unlogged {
                self.times_logged_in = batch.timeline().now();
            }
            (self.stamp, self.unlogged) = (batch.stamp(), false);
        }
    }

    pub fn touch(&mut self) {
        self.inode.modified = Time::now();
        (self.inode.changed, self.unlogged) = (self.inode.modified, true);
    }

    /// Some of its bytes are no longer where a read that is under way may look for them.
    pub fn note_moved(&mut self) {
        self.version += 1;
        self.stored_version = self.version;
    }

    /// A slot has gone from occupying `before` blocks to `after`, each as [`super::slot::Slot::count`] gives them.
    pub fn recount(&mut self, before: [u64; 2], after: [u64; 2]) {
        self.chunk_blocks = self.chunk_blocks.map(|blocks| (blocks + after[0]).saturating_sub(before[0]));
        if let Body::Chunks { blocks } = &mut self.inode.body {
            *blocks = (*blocks + after[1]).saturating_sub(before[1]);
        }
    }

    pub fn has_unstored_data(&self) -> bool {
        self.is_publishing || !self.touched.is_empty() || (self.small.is_some() && self.stored_version < self.version)
    }

    /// How much of a small file is data. The rest is a hole.
    pub fn small_len(&self) -> usize {
        match (&self.small, self.inode.body) {
            (Some(small), _) => small.bytes.len(),
            (None, Body::Inline { len } | Body::Packed { len, .. }) => len as usize,
            (None, _) => 0,
        }
    }
}

impl Node {
    pub(super) fn new(ino: Ino, inode: Inode, stamp: Stamp) -> Node {
        let chunk_blocks = inode.body.chunk_blocks();
        let state = NodeState { size: inode.size, chunk_blocks, inode: inode.into(), stamp, ..NodeState::default() };
        Node { ino, state: Mutex::new(state), publishing: Default::default(), writing: Default::default() }
    }

    pub fn attributes(&self) -> Attributes {
        let state = self.state.lock();
        let blocks = state.chunk_blocks.unwrap_or_else(|| state.small_len().div_ceil(BLOCK) as u64);
        let size = if state.inode.kind == Kind::File { state.size } else { state.inode.size };
        Attributes {
            ino: self.ino,
            inode: Inode { size, ..Inode::clone(&state.inode) },
            occupied: blocks * BLOCK as u64,
        }
    }

    pub fn read<T>(&self, read: impl FnOnce(&Inode) -> T) -> T {
        read(&self.state.lock().inode)
    }

    /// Changes and logs the record. A file's size and body are the pool's to change.
    pub fn update<T>(&self, batch: &mut Batch<'_>, change: impl FnOnce(&mut Inode) -> T) -> T {
        let state = &mut *self.state.lock();
        let outcome = change(&mut state.inode);
        state.log(batch, self.ino);
        outcome
    }

    /// Enters a name in this directory: last, or at the position of one that it replaces, so that a listing under way
    /// misses neither.
    pub fn attach(&self, batch: &mut Batch<'_>, name: &[u8], node: &Node, position: Option<u64>, now: Time) {
        let kind = node.read(|inode| inode.kind);
        let position = self.update(batch, |parent| {
            (parent.size, parent.modified, parent.changed) = (parent.size + 1, now, now);
            parent.links = parent.links.saturating_add((kind == Kind::Directory).into());
            position.unwrap_or_else(|| {
                parent.last_position = (parent.last_position + 1).max(FIRST_POSITION);
                parent.last_position
            })
        });
        node.update(batch, |inode| (inode.parent, inode.position, inode.changed) = (self.ino, position, now));
        let entry = Entry { ino: node.ino, position, born: batch.timeline().now() };
        NAMES.put(batch, (self.ino, name.into()), &entry);
        LISTINGS.put(batch, (self.ino, position), &Listing::of(entry, kind, name));
    }

    /// Takes a name out of this directory. `node` is what `entry` names.
    pub fn detach(&self, batch: &mut Batch<'_>, name: &[u8], entry: Entry, node: &Node, now: Time) {
        let kind = node.read(|inode| inode.kind);
        self.update(batch, |parent| {
            (parent.size, parent.modified, parent.changed) = (parent.size.saturating_sub(1), now, now);
            parent.links = parent.links.saturating_sub((kind == Kind::Directory).into());
        });
        NAMES.delete(batch, (self.ino, name.into()));
        LISTINGS.delete(batch, (self.ino, entry.position));
        if batch.timeline().sees_live(entry.born) {
            let died = batch.timeline().now();
            SAVED_NAMES.put(batch, ((self.ino, EndedName(name.into())), died), &entry);
            SAVED_LISTINGS.put(batch, (self.ino, (entry.position, died)), &Listing::of(entry, kind, name));
            note_death(batch, Versioned::Entry(self.ino, entry.position), entry.born, died);
        }
    }

    pub(super) async fn publishing(&self) -> async_lock::MutexGuard<'_, ()> {
        self.publishing.lock().await
    }

    pub(super) fn is_being_published(&self) -> bool {
        self.publishing.try_lock().is_none()
    }

    pub(super) async fn writing(self: &Arc<Self>) -> Writing<'_> {
        Writing { node: self, _guard: self.writing.lock().await }
    }

    pub(super) async fn exclusive(self: &Arc<Self>) -> Exclusive<'_> {
        let _publishing = self.publishing().await;
        Exclusive { writing: self.writing().await, _publishing }
    }

    /// What its next chunk asks of the disks.
    pub(super) fn placing(&self, geometry: Geometry) -> Placing {
        let state = self.state.lock();
        let bytes = geometry.footprint(geometry.blocks());
        Placing { copies: state.inode.copies, bytes, previous: state.last_placed.clone() }
    }

    /// Whether it has a name, and contents that are only in memory.
    pub fn would_lose_data(&self) -> bool {
        let state = self.state.lock();
        state.inode.links > 0 && state.has_unstored_data()
    }

    pub fn is_deleted(&self) -> bool {
        self.state.lock().deleted
    }
}
