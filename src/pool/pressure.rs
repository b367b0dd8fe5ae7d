//! Holding writers to the pace of the disks.

use super::Pool;
use super::chunk::Chunk;
use super::write_back::Goal;
use crate::disk::{Condition, Fault, Outcome};
use crate::io::{self, until};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

/// Seconds of work that the budget may hold for the disks, however slow they are or scattered the writes.
const BACKLOG_SECONDS: f64 = 1.5;

/// Chunks in memory, as a multiple of those that are cached, past which writers wait for some to be sealed.
const WRITTEN_CHUNKS: usize = 3;

/// Blocks that are worth writing out as soon as their writer has moved on.
pub const LONG_RUN: u32 = 256;

impl Pool {
    /// Starts the writing of chunks that hold much and have been left alone for `quiet`, such as a file's last.
    pub(super) fn write_behind(self: &Arc<Self>, quiet: Duration) {
        let dirty: Vec<_> = self.pending.lock().dirty_chunks.values().cloned().collect();
        for chunk in dirty {
            let state = chunk.state.lock();
            match state.last_write {
                _ if state.held.unclaimed() < LONG_RUN => {}
                Some(written) if written.elapsed() < quiet => self.chores.write_behind.ring(),
                _ => self.start_writing(chunk.clone()),
            }
        }
    }

    fn start_writing(self: &Arc<Self>, chunk: Arc<Chunk>) {
        self.pending.lock().dirty_chunks.remove(&chunk.key);
        self.write_back_soon(chunk, Goal::Written);
    }

    /// What a write counts for in the budget: its memory, or its share of the disks' time if that is more.
    pub(super) fn weight_of(&self, chunk: &Chunk, first: u32, bytes: usize) -> usize {
        let state = chunk.state.lock();
        let seeks = first == 0 || state.held.within(first - 1..first + 1).next().is_none();
        let seconds: f64 = state.complete().map(|copy| copy.disk.cost(bytes, seeks)).sum();
        let disks = self.members.roster().members.len().min(8) as f64;
        bytes.max((self.members.shared.settings().write_cache as f64 * seconds / (disks * BACKLOG_SECONDS)) as usize)
    }

    pub(super) fn write_everything_soon(self: &Arc<Self>) {
        let dirty = std::mem::take(&mut self.pending.lock().dirty_chunks);
        dirty.into_values().for_each(|chunk| self.write_back_soon(chunk, Goal::Written));
        self.pack_soon();
    }

    fn has_too_many_chunks(&self) -> bool {
        self.chunks.len() > WRITTEN_CHUNKS * self.chunks_to_cache()
    }

    /// A chunk keeps its checksums in memory from a write until it is sealed, however little was written.
    async fn limit_written_chunks(self: &Arc<Self>) {
        let _shedding = self.chores.shedding.lock().await;
        if self.has_too_many_chunks() {
            let _ = self.sync_all().await;
            let _ = self.seal_oldest(self.chunks_to_cache()).await;
            self.chunks.shrink(self.chunks_to_cache());
        }
    }

    pub(super) async fn wait_for_memory(self: &Arc<Self>) -> Outcome {
        if self.has_too_many_chunks() {
            Box::pin(self.limit_written_chunks()).await;
        }
        let budget = self.members.shared.settings().write_cache as usize;
        // What waits for a hung disk cannot be freed, and must not stop the writers of the others.
        let is_hung = || self.members.disks().iter().any(|disk| disk.condition() == Condition::Hung);
        let has_room = || self.memory.used() < budget || (self.memory.used() < 2 * budget && is_hung());
        loop {
            if self.memory.waiting() > budget / 2 || !has_room() {
                self.relieve(budget / 4);
            }
            let patience = Duration::from_millis(100);
            if has_room() || Box::pin(io::within(patience, until(&self.memory.freed, has_room))).await.is_some() {
                return Ok(());
            }
            if self.is_starved() {
                return Err(Fault::NoSpace);
            }
        }
    }

    /// Starts the writing of the fullest chunks, and of the small files, until no more than `leave` bytes wait.
    fn relieve(self: &Arc<Self>, leave: usize) {
        let waiting = self.memory.waiting();
        if waiting <= leave {
            return;
        }
        if self.memory.small.load(SeqCst) > leave / 2 {
            self.pack_soon();
        }
        let mut dirty: Vec<_> = self.pending.lock().dirty_chunks.values().cloned().collect();
        dirty.sort_by_cached_key(|chunk| std::cmp::Reverse(chunk.state.lock().held.unclaimed()));
        dirty.drain(..dirty.len().div_ceil(2)).for_each(|chunk| self.start_writing(chunk));
    }

    /// Data for a disk that hangs would take memory from everyone else.
    pub(super) async fn outwait_hang(&self, chunk: &Chunk) {
        while {
            let state = chunk.state.lock();
            !state.has_copy_in(Condition::Damaged) && state.has_copy_in(Condition::Hung)
        } {
            io::sleep(Duration::from_millis(200)).await;
        }
    }
}
