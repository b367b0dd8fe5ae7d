//! A chunk in memory: what its record says, what has changed since, and what each copy still lacks.

use super::copy::{Copies, Copy};
use super::dirty_mark::DirtyMark;
use super::head_state::HeadState;
use super::held::Held;
use crate::blocks::{BlockSet, Run};
use crate::disk::{Condition, Fault, Geometry};
use crate::ids::{ChunkKey, DiskId, Serial};
use crate::meta::{Batch, ChunkRecord, Stamp};
use std::time::Instant;

/// What a move must know to catch up with writers.
#[derive(Default)]
pub struct MoveLog {
    pub targets: Vec<Serial>,
    pub changed: BlockSet,
}

/// A hole has no copies.
#[derive(Default)]
pub(super) struct ChunkState {
    /// As last logged.
    pub record: Option<ChunkRecord>,
    pub stamp: Stamp,
    pub copies: Copies,
    pub wanted: u8,
    pub blocks: BlockSet,
    pub reserved: BlockSet,
    pub length: u32,
    /// The checksum of each block's latest contents, once the head has been read.
    pub sums: Option<Vec<u32>>,
    pub held: Held,
    /// Counts changes to contents and copies, so that a reader can tell a race from damage.
    pub edits: u64,
    /// Counts changes to its references, so that a scan of them can tell whether it has missed one.
    pub reference_edits: u64,
    /// Counts the times that it was thawed or discarded.
    pub incarnation: u64,

    pub mark: DirtyMark,
    pub last_write: Option<Instant>,
    /// Must be durable before the chunk's files change again.
    pub fence: Stamp,

    pub head: HeadState,
    pub to_allocate: BlockSet,
    pub to_punch: BlockSet,

    pub watch: Option<MoveLog>,
    /// Written data reached no disk. This is never cleared, since a later success would not bring it back.
    pub failure: Option<Fault>,
    /// The copy that read-ahead keeps to.
    pub read_from: Option<DiskId>,
}

impl ChunkState {
    pub fn complete(&self) -> impl Iterator<Item = &Copy> + Clone {
        self.copies.iter().filter(|copy| !copy.joining)
    }

    /// The copies to read, best first.
    pub fn sources(&self, prefer: Option<DiskId>) -> Copies {
        let mut sources: Copies = self.complete().filter(|copy| copy.exists).cloned().collect();
        if sources.len() > 1 {
            sources.sort_by_cached_key(|copy| (copy.disk.condition(), Some(copy.disk.id) != prefer, copy.disk.load()));
        }
        sources
    }

    /// Has each copy's ballast answer for what is held, and for the head that goes with it.
    pub fn back_held(&mut self, geometry: Geometry) {
        let bytes = if self.held.bytes() == 0 { 0 } else { self.held.bytes() + geometry.head_size() as u64 };
        self.copies.iter_mut().for_each(|copy| copy.back(bytes));
    }

    /// It has neither data nor files, so it can still go to any disks.
    pub fn is_blank(&self) -> bool {
        self.record.is_none() && self.occupied().is_empty() && self.copies.iter().all(|copy| !copy.exists)
    }

    pub fn is_frozen(&self) -> bool {
        self.record.as_ref().is_some_and(|record| record.references.is_some())
    }

    pub fn has_copy_in(&self, condition: Condition) -> bool {
        self.complete().any(|copy| copy.disk.condition() <= condition)
    }

    pub fn occupied(&self) -> BlockSet {
        self.blocks.clone().with(&self.reserved)
    }

    pub fn owns(&self, serial: Serial) -> bool {
        self.copies.iter().any(|copy| copy.serial == serial) || self.is_watched_for(serial)
    }

    pub fn is_watched_for(&self, serial: Serial) -> bool {
        self.watch.as_ref().is_some_and(|watch| watch.targets.contains(&serial))
    }

    pub fn note_change(&mut self, run: Run) {
        self.edits += 1;
        if let Some(watch) = &mut self.watch {
            watch.changed.insert(run);
        }
    }

    /// Logs the record with today's copies, after `change`. A chunk with no record gets none.
    pub fn amend(&mut self, batch: &mut Batch<'_>, key: ChunkKey, change: impl FnOnce(&mut ChunkRecord)) {
        if let Some(mut record) = self.record.clone() {
            change(&mut record);
            self.log(batch, key, record);
        }
    }

    pub fn log(&mut self, batch: &mut Batch<'_>, key: ChunkKey, record: ChunkRecord) {
        let copies = self.complete().map(|copy| (copy.disk.id, copy.serial)).collect();
        let record = Some(ChunkRecord { copies, wanted: self.wanted, generation: self.head.synced(), ..record });
        if record != self.record {
            batch.set_chunk(key, self.record.as_ref(), record.as_ref());
            (self.record, self.stamp) = (record, batch.stamp());
        }
    }
}
