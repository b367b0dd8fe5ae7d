//! Changes to the table. All that one transaction does reaches the log in one frame.

use super::records::{ChunkRecord, Counters, encode};
use super::table::Live;
use super::{Key, Meta, Row};
use crate::ids::ChunkKey;
use bytes::Bytes;
use parking_lot::MutexGuard;
use serde::Serialize;

/// The frame that must be durable for some change to be.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Stamp(pub(super) u64);

/// Holds the table's lock, so it must not wait for anything. The locks of nodes and chunks are taken inside it.
pub struct Transaction<'a> {
    meta: &'a Meta,
    live: MutexGuard<'a, Live>,
}

impl Meta {
    pub fn begin(&self) -> Transaction<'_> {
        Transaction { meta: self, live: self.live.lock() }
    }
}

impl Transaction<'_> {
    fn set(&mut self, key: Key, value: Option<Bytes>) {
        if self.live.overlay.unlogged.is_empty() {
            self.meta.changed.ring();
        }
        self.live.overlay.set(key, value);
    }

    pub fn put(&mut self, key: Key, value: &impl Serialize) {
        self.set(key, Some(encode(value)));
    }

    pub fn put_bytes(&mut self, key: Key, value: &[u8]) {
        self.set(key, Some(Bytes::copy_from_slice(value)));
    }

    pub fn delete(&mut self, key: Key) {
        self.set(key, None);
    }

    /// Covers every change so far.
    pub fn stamp(&self) -> Stamp {
        Stamp(self.live.frame + u64::from(!self.live.overlay.unlogged.is_empty()))
    }

    pub fn count<T>(&mut self, change: impl FnOnce(&mut Counters) -> T) -> T {
        let outcome = change(&mut self.live.counters);
        let counters = self.live.counters;
        self.put(Row::Counters.key(), &counters);
        outcome
    }

    /// Replaces a chunk's record, and keeps the census and the index of classes in step.
    pub fn set_chunk(&mut self, key: ChunkKey, old: Option<&ChunkRecord>, new: Option<&ChunkRecord>) {
        self.set(Row::Chunk.chunk(key), new.map(encode));
        let [old, new] =
            [old, new].map(|record| record.map(|record| (record.class(), record.footprint(self.meta.geometry))));
        if old == new {
            return;
        }
        for (entry, arrives) in [(old, false), (new, true)] {
            let Some((class, bytes)) = entry else { continue };
            let tally = self.live.census.entry(class.clone()).or_default();
            (tally.chunks, tally.bytes) = match arrives {
                true => (tally.chunks + 1, tally.bytes + bytes),
                false => (tally.chunks.saturating_sub(1), tally.bytes.saturating_sub(bytes)),
            };
            let row = (tally.chunks > 0).then(|| encode(&(tally.chunks, tally.bytes)));
            if row.is_none() {
                self.live.census.remove(&class);
            }
            self.set(Row::Tally.class(&class), row);
            self.set(Row::Classed.class(&class).number(key.ino.0).number(key.index), arrives.then(|| encode(&bytes)));
        }
    }
}
