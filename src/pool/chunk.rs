//! A chunk in memory: what its record says, what has changed since, and what each copy still lacks.

use super::held::Held;
use crate::blocks::{BlockSet, Run};
use crate::disk::{Condition, Disk, Fault, FileName, Geometry};
use crate::ids::{ChunkKey, DiskId, Serial};
use crate::meta::{ChunkRecord, Stamp, Transaction};
use parking_lot::Mutex;
use smallvec::SmallVec;
use std::sync::Arc;
use std::time::Instant;

pub struct Chunk {
    pub key: ChunkKey,
    pub state: Mutex<ChunkState>,
    /// Held while its files are written, which keeps every copy's writes in one order. Readers never need it.
    pub flushing: async_lock::Mutex<()>,
    /// Lets one of many readers fetch the head. It is taken before `flushing`.
    pub loading: async_lock::Mutex<()>,
}

#[derive(Clone)]
pub struct Copy {
    pub disk: Arc<Disk>,
    pub serial: Serial,
    pub exists: bool,
    pub name_is_durable: bool,
    /// The disk's tenure in which it was last written, until it is synced.
    pub unsynced: Option<u32>,
    /// The target of a move. It takes every write, and is not yet read or listed.
    pub joining: bool,
    /// Bytes counted in its disk's ledger, and how many of them are only promised.
    pub charged: u64,
    pub promised: u64,
    /// Its share of its disk's ballast.
    backed: u64,
}

pub type Copies = SmallVec<Copy, 2>;

/// What a move must know to catch up with writers.
#[derive(Default)]
pub struct Watch {
    pub targets: Vec<Serial>,
    pub changed: BlockSet,
}

/// A hole has no copies.
#[derive(Default)]
pub struct ChunkState {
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

    /// Blocks that the record lists, or is about to. Only under a mark may they change on a disk.
    pub guarded: BlockSet,
    /// Some guarded block has been changed in memory.
    pub needs_mark: bool,
    pub marked: bool,
    /// It was marked before a crash, and its copies have not been compared since.
    pub unsettled: bool,
    pub last_write: Option<Instant>,
    /// Must be durable before the chunk's files change again.
    pub fence: Stamp,

    /// The head on the disks lacks a checksum: of an overwritten block, which a mark excuses, or of a new one.
    pub head_stale: bool,
    pub head_due: bool,
    pub written_generation: Serial,
    pub synced_generation: Serial,
    pub to_allocate: BlockSet,
    pub to_punch: BlockSet,

    pub watch: Option<Watch>,
    /// Written data reached no disk. This is never cleared, since a later success would not bring it back.
    pub failure: Option<Fault>,
    /// The copy that read-ahead keeps to.
    pub favourite: Option<DiskId>,
}

impl Copy {
    pub fn new(disk: Arc<Disk>, serial: Serial) -> Copy {
        Copy {
            disk,
            serial,
            exists: false,
            name_is_durable: false,
            unsynced: None,
            joining: false,
            charged: 0,
            promised: 0,
            backed: 0,
        }
    }

    /// One that a record lists.
    pub fn listed(disk: Arc<Disk>, serial: Serial, footprint: u64) -> Copy {
        Copy { exists: true, name_is_durable: true, charged: footprint, ..Copy::new(disk, serial) }
    }

    pub fn back(&mut self, bytes: u64) {
        if self.backed != bytes {
            self.disk.ledger.lock().back(std::mem::replace(&mut self.backed, bytes), bytes);
        }
    }

    pub fn name(&self, key: ChunkKey) -> FileName {
        FileName { key, serial: self.serial }
    }

    pub fn has_room_for(&self, footprint: u64, margin: u64) -> bool {
        footprint <= self.charged
            || !self.disk.condition().is_writable()
            || self.disk.ledger.lock().usage().room() >= footprint - self.charged + margin
    }

    /// Has its disk promise whatever it lacks of `footprint`.
    pub fn cover(&mut self, footprint: u64) {
        if footprint > self.charged {
            self.disk.ledger.lock().promise(footprint - self.charged);
            self.promised += footprint - self.charged;
            self.charged = footprint;
        }
    }

    /// Up to `bytes` of what was promised has been written, or never will be.
    pub fn settle(&mut self, bytes: u64) {
        let bytes = bytes.min(self.promised);
        self.promised -= bytes;
        self.disk.ledger.lock().settle(bytes);
    }

    pub fn shrink(&mut self, footprint: u64) {
        self.disk.ledger.lock().release(self.charged.saturating_sub(footprint));
        self.charged = self.charged.min(footprint);
    }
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
    pub fn amend(&mut self, transaction: &mut Transaction<'_>, key: ChunkKey, change: impl FnOnce(&mut ChunkRecord)) {
        if let Some(mut record) = self.record.clone() {
            change(&mut record);
            self.log(transaction, key, record);
        }
    }

    pub fn log(&mut self, transaction: &mut Transaction<'_>, key: ChunkKey, record: ChunkRecord) {
        let copies = self.complete().map(|copy| (copy.disk.id, copy.serial)).collect();
        let record = Some(ChunkRecord { copies, wanted: self.wanted, generation: self.synced_generation, ..record });
        if record != self.record {
            transaction.set_chunk(key, self.record.as_ref(), record.as_ref());
            (self.record, self.stamp) = (record, transaction.stamp());
        }
    }
}
