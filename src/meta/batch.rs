//! Changes to the table. All that one batch does reaches the log in one frame.

use super::records::{ChunkRecord, Counters};
use super::state::Live;
use super::tables::{CHUNKS, CLASS_INDEX, COUNTERS, TALLIES};
use super::{Key, Lost, Meta, Timeline};
use crate::ids::ChunkKey;
use crate::io::BLOCK;
use crate::plan::{Class, Tally};
use bytes::Bytes;
use parking_lot::MutexGuard;
use std::collections::BTreeMap;
use std::sync::Arc;

/// The frame that must be durable for some change to be.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Stamp(pub(super) u64);

/// Holds the table's lock, so it must not wait for anything. The locks of nodes and chunks are taken inside it.
pub struct Batch<'a> {
    meta: &'a Meta,
    live: MutexGuard<'a, Live>,
}

impl<'a> Batch<'a> {
    pub(super) fn begin(meta: &'a Meta) -> Self {
        Batch { meta, live: meta.live.lock() }
    }

    pub(super) fn version(&self) -> u64 {
        self.live.overlay.version
    }

    pub(super) fn set(&mut self, key: Key, value: Option<Bytes>) {
        if self.live.overlay.unlogged.is_empty() {
            self.meta.changed.ring();
        }
        self.live.overlay.set(key, value);
    }

    /// Covers every change so far.
    pub fn stamp(&self) -> Stamp {
        Stamp(self.live.frame + u64::from(!self.live.overlay.unlogged.is_empty()))
    }

    pub fn count<T>(&mut self, change: impl FnOnce(&mut Counters) -> T) -> T {
        let outcome = change(&mut self.live.counters);
        let counters = self.live.counters;
        COUNTERS.put(self, (), &counters);
        outcome
    }

    pub fn counters(&self) -> &Counters {
        &self.live.counters
    }

    pub fn timeline(&self) -> &Arc<Timeline> {
        &self.live.timeline
    }

    /// The caller keeps the table of snapshots in step.
    pub fn set_timeline(&mut self, timeline: Timeline) {
        self.live.timeline = Arc::new(timeline);
    }

    /// Something that only snapshots use has gone from `old` bytes to `new`.
    pub fn recount_held(&mut self, old: u64, new: u64) {
        if old != new {
            self.count(|counters| {
                counters.history.held = counters.history.held.saturating_add(new).saturating_sub(old)
            });
        }
    }

    /// Replaces a chunk's record, and keeps the census and the index of classes in step.
    pub fn set_chunk(&mut self, key: ChunkKey, old: Option<&ChunkRecord>, new: Option<&ChunkRecord>) {
        CHUNKS.set(self, key, new);
        let held = |record: Option<&ChunkRecord>| record.map_or(0, |record| u64::from(record.held) * BLOCK as u64);
        self.recount_held(held(old), held(new));
        let [old, new] =
            [old, new].map(|record| record.map(|record| (record.class(), record.footprint(self.meta.geometry))));
        if old == new {
            return;
        }
        for (entry, arrives) in [(old, false), (new, true)] {
            entry.inspect(|(class, bytes)| self.classify(key, class, *bytes, arrives));
        }
    }

    /// Enters a chunk in its class's index and tally, or takes it out of both.
    pub fn classify(&mut self, key: ChunkKey, class: &Class, bytes: u64, arrives: bool) {
        let Tally { chunks, bytes: total } = self.live.census.get(class).copied().unwrap_or_default();
        let tally = match arrives {
            true => Tally { chunks: chunks + 1, bytes: total + bytes },
            false => Tally { chunks: chunks.saturating_sub(1), bytes: total.saturating_sub(bytes) },
        };
        self.set_tally(class, tally);
        CLASS_INDEX.set(self, (class.clone(), key), arrives.then_some(&bytes));
    }

    fn set_tally(&mut self, class: &Class, tally: Tally) {
        match tally.chunks {
            0 => self.live.census.remove(class),
            _ => self.live.census.insert(class.clone(), tally),
        };
        TALLIES.set(self, class.clone(), (tally.chunks > 0).then_some(&(tally.chunks, tally.bytes)));
    }

    /// Writes every tally again: from `census`, or as it is in memory.
    pub fn restate_census(&mut self, census: Option<BTreeMap<Class, Tally>>) {
        let old = self.live.census.clone();
        old.keys().for_each(|class| self.set_tally(class, Tally::default()));
        census.unwrap_or(old).iter().for_each(|(class, tally)| self.set_tally(class, *tally));
    }

    /// Forgets the gaps in `lost`, now that the other rows have been mended. If more gaps were found since, it keeps all.
    pub fn forget_lost(&mut self, lost: &Lost) {
        if self.live.lost.len() == lost.len() {
            lost.rows().for_each(|(key, _)| self.set(key, None));
            self.live.lost = Lost::default();
        }
    }
}
