//! A chunk's locks, and all that may be asked of it or recorded about it from outside the store.

use super::chunk_state::ChunkState;
use crate::blocks::{BlockSet, Run};
use crate::disk::{Condition, Fault};
use crate::ids::{ChunkKey, Epoch};
use crate::io;
use crate::meta::{Batch, ChunkRecord, Stamp};
use crate::plan::DiskSet;
use crate::units::unix_now;
use parking_lot::Mutex;
use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

pub struct Chunk {
    pub key: ChunkKey,
    pub(super) state: Mutex<ChunkState>,
    flushing: async_lock::Mutex<()>,
    /// Lets one of many readers fetch the head. It is taken before `flushing`.
    pub(super) loading: async_lock::Mutex<()>,
}

/// The sole right to write a chunk's files, which keeps every copy's writes in one order. Readers never need it.
pub struct Flushing<'a> {
    chunk: &'a Arc<Chunk>,
    _guard: async_lock::MutexGuard<'a, ()>,
}

impl Deref for Flushing<'_> {
    type Target = Arc<Chunk>;

    fn deref(&self) -> &Arc<Chunk> {
        self.chunk
    }
}

/// The blocks that a chunk had at one moment, to be recorded once a later sync has made them durable.
pub struct Contents {
    pub chunk: Arc<Chunk>,
    pub blocks: BlockSet,
    reserved: BlockSet,
}

impl Contents {
    pub fn is_empty(&self) -> bool {
        self.blocks.is_empty() && self.reserved.is_empty()
    }

    pub fn record(&self, batch: &mut Batch<'_>) {
        let state = &mut *self.chunk.state.lock();
        debug_assert!(state.copies.iter().all(|copy| copy.exists), "a record must not list a file that was never made");
        let old = state.record.clone().unwrap_or_else(|| ChunkRecord { verified: unix_now(), ..Default::default() });
        let born = if old.blocks.is_empty() { batch.timeline().now() } else { old.born };
        let record = ChunkRecord { blocks: self.blocks.clone(), reserved: self.reserved.clone(), born, ..old };
        state.log(batch, self.chunk.key, record);
    }
}

impl Chunk {
    pub(super) fn new(key: ChunkKey, state: ChunkState) -> Chunk {
        Chunk { key, state: Mutex::new(state), flushing: Default::default(), loading: Default::default() }
    }

    pub async fn flushing(self: &Arc<Self>) -> Flushing<'_> {
        Flushing { chunk: self, _guard: self.flushing.lock().await }
    }

    pub(super) fn try_flushing(self: &Arc<Self>) -> Option<Flushing<'_>> {
        Some(Flushing { chunk: self, _guard: self.flushing.try_lock()? })
    }

    /// As last logged.
    pub fn record(&self) -> Option<ChunkRecord> {
        self.state.lock().record.clone()
    }

    /// What must be durable for the record to be.
    pub fn stamp(&self) -> Stamp {
        self.state.lock().stamp
    }

    /// Those that hold data, recorded or not.
    pub fn blocks(&self) -> BlockSet {
        self.state.lock().blocks.clone()
    }

    /// The blocks that are written or reserved: now, and in the record.
    pub fn occupied(&self) -> [BlockSet; 2] {
        let state = self.state.lock();
        let recorded = state.record.as_ref().map(ChunkRecord::occupied);
        [state.occupied(), recorded.unwrap_or_default()]
    }

    /// Whether it has been shared, so that its blocks never change.
    pub fn is_frozen(&self) -> bool {
        self.state.lock().is_frozen()
    }

    /// When the blocks in its record were born, if it has any and is not frozen.
    pub fn born(&self) -> Option<Epoch> {
        let state = self.state.lock();
        state.record.as_ref().filter(|it| it.references.is_none() && !it.blocks.is_empty()).map(|record| record.born)
    }

    /// Changes whenever blocks that were frozen may come to hold other data.
    pub fn incarnation(&self) -> u64 {
        self.state.lock().incarnation
    }

    pub fn is_idle_for(&self, time: Duration) -> bool {
        self.state.lock().last_write.is_none_or(|written| written.elapsed() >= time)
    }

    pub fn has_all(&self, run: Run) -> bool {
        self.state.lock().blocks.has_all(run)
    }

    pub fn disks(&self) -> DiskSet {
        let mut disks: DiskSet = self.state.lock().complete().map(|copy| copy.disk.id).collect();
        disks.sort();
        disks
    }

    /// Why written data reached no disk.
    pub fn failure(&self) -> Option<Fault> {
        self.state.lock().failure
    }

    /// From here on these blocks count as listed: the record is about to vouch for what the coming sync finds in them.
    pub fn contents(self: Arc<Self>) -> Contents {
        let (blocks, reserved) = {
            let state = &mut *self.state.lock();
            state.mark.list(state.blocks.clone());
            (state.blocks.clone(), state.reserved.clone())
        };
        Contents { chunk: self, blocks, reserved }
    }

    /// Records a pack that has just been written and synced, with this many files in it.
    pub fn record_pack(&self, batch: &mut Batch<'_>, tenants: u32) {
        let state = &mut *self.state.lock();
        let record = ChunkRecord { blocks: state.blocks.clone(), verified: unix_now(), tenants, ..Default::default() };
        state.log(batch, self.key, record);
    }

    /// Records how many of its blocks only snapshots use.
    pub fn set_held(&self, batch: &mut Batch<'_>, blocks: u32) {
        self.state.lock().amend(batch, self.key, |record| record.held = blocks);
    }

    /// Records how many copies it should have, for the planner to see to.
    pub fn set_wanted(&self, batch: &mut Batch<'_>, copies: u8) {
        let state = &mut *self.state.lock();
        state.wanted = copies;
        state.amend(batch, self.key, |_| ());
    }

    /// Returns once some copy is on a disk that answers. Data for one that hangs would take memory from everyone else.
    pub async fn wait_while_hung(&self) {
        while {
            let state = self.state.lock();
            !state.has_copy_in(Condition::Damaged) && state.has_copy_in(Condition::Hung)
        } {
            io::sleep(Duration::from_millis(200)).await;
        }
    }
}
