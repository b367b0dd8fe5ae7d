//! The chunks whose written blocks are only in memory: those that wait their turn, and those that wait for room.

use super::chunk::Chunk;
use super::chunk_state::ChunkState;
use super::context::Context;
use crate::blocks::BlockSet;
use crate::disk::{Fault, block_sum};
use crate::events::{Event, Kind};
use crate::ids::ChunkKey;
use crate::io::{BLOCK, Bell};
use bytes::Bytes;
use parking_lot::Mutex;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

/// Blocks that are worth writing out as soon as their writer has moved on.
pub const LONG_RUN: u32 = 256;

pub struct WriteQueue {
    cx: Arc<Context>,
    dirty: Mutex<BTreeMap<ChunkKey, Arc<Chunk>>>,
    /// No disk had room for their data.
    refused: Mutex<BTreeMap<ChunkKey, Arc<Chunk>>>,
    has_refused: AtomicBool,
    pub(super) write_behind_due: Bell,
    pub retry_due: Bell,
}

impl WriteQueue {
    pub fn new(cx: &Arc<Context>) -> Arc<Self> {
        Arc::new(Self {
            cx: cx.clone(),
            dirty: Default::default(),
            refused: Default::default(),
            has_refused: Default::default(),
            write_behind_due: Default::default(),
            retry_due: Default::default(),
        })
    }

    pub(super) fn hold(&self, chunk: &Arc<Chunk>, state: &mut ChunkState, first: u32, data: Bytes) {
        if state.held.unclaimed() == 0 && !self.cx.is_read_only() {
            self.dirty.lock().insert(chunk.key, chunk.clone());
        }
        state.held.insert(first, data);
        state.back_held(self.cx.geometry);
        if state.held.unclaimed() >= LONG_RUN {
            self.write_behind_due.ring();
        }
    }

    /// Has blocks written to every copy again, where `data` is still what they hold. Since the bytes do not change on
    /// a good copy, a crash meanwhile can harm none, and no mark is needed. Returns how many.
    pub(super) fn restore(&self, chunk: &Arc<Chunk>, first: u32, data: &Bytes) -> u32 {
        let state = &mut *chunk.state.lock();
        let mut current = BlockSet::default();
        for (block, bytes) in (first..).zip(data.chunks(BLOCK)) {
            if state.blocks.touches(block..block + 1)
                && state.sums.as_ref().is_some_and(|sums| sums[block as usize] == block_sum(bytes))
            {
                current.insert(block..block + 1);
            }
        }
        for run in current.runs() {
            let part = data.slice((run.start - first) as usize * BLOCK..(run.end - first) as usize * BLOCK);
            self.hold(chunk, state, run.start, part);
        }
        current.count()
    }

    pub(super) fn dirty(&self) -> Vec<Arc<Chunk>> {
        self.dirty.lock().values().cloned().collect()
    }

    /// A write-back has taken what the chunk holds, or it holds nothing any more.
    pub(super) fn remove(&self, key: ChunkKey) {
        self.dirty.lock().remove(&key);
    }

    pub(super) fn refused(&self) -> Vec<Arc<Chunk>> {
        self.refused.lock().values().cloned().collect()
    }

    /// Whether accepted changes are waiting for room or descriptors.
    pub fn is_starved(&self) -> bool {
        self.has_refused.load(SeqCst) || self.cx.meta.is_waiting_for_room()
    }

    pub(super) fn wait_for_room(&self, chunk: &Arc<Chunk>, fault: Fault) {
        let refused = &mut *self.refused.lock();
        refused.insert(chunk.key, chunk.clone());
        self.retry_due.ring();
        if !self.has_refused.swap(true, SeqCst) {
            let what = format!("written data is waiting in memory, and new writes are refused: {fault}");
            self.cx.members.shared.events.record(Event::error(Kind::Pool, what));
        }
    }

    pub(super) fn stop_waiting(&self, chunk: &Chunk) {
        if self.has_refused.load(SeqCst) {
            let refused = &mut *self.refused.lock();
            if refused.remove(&chunk.key).is_some() && refused.is_empty() {
                self.has_refused.store(false, SeqCst);
                self.cx.members.shared.events.record(Event::info(Kind::Pool, "no written data is waiting any more"));
            }
        }
    }
}
