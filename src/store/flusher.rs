//! When chunks are written back and sealed, if no sync asks for it.

use super::cache::ChunkCache;
use super::chunk::Chunk;
use super::context::Context;
use super::marked::MarkedChunks;
use super::queue::{LONG_RUN, WriteQueue};
use super::stall::Stalls;
use super::write_back::{ChunkWriter, Goal};
use crate::disk::{Condition, Outcome};
use crate::io::{self, finish_all};
use std::sync::Arc;
use std::time::Duration;

/// Seconds of work that the budget may hold for the disks, however slow they are or scattered the writes.
const BACKLOG_SECONDS: f64 = 1.5;

const WRITE_BEHIND_DELAY: Duration = Duration::from_millis(100);
/// A chunk keeps its mark this long after a write, so that a database does not pay for one in every transaction.
const SEAL_AFTER: Duration = Duration::from_secs(30);
/// Bounds the memory of marked chunks, and the reading that a crash leaves.
const MOST_MARKS: usize = 8192;
const SEALS_AT_ONCE: usize = 16;
const RETRIES_AT_ONCE: usize = 16;

pub struct Flusher {
    cx: Arc<Context>,
    stalls: Arc<Stalls>,
    marked: Arc<MarkedChunks>,
    chunks: Arc<ChunkCache>,
    queue: Arc<WriteQueue>,
    writer: Arc<ChunkWriter>,
}

impl Flusher {
    pub fn new(
        cx: &Arc<Context>,
        stalls: &Arc<Stalls>,
        marked: &Arc<MarkedChunks>,
        chunks: &Arc<ChunkCache>,
        queue: &Arc<WriteQueue>,
        writer: &Arc<ChunkWriter>,
    ) -> Arc<Self> {
        Arc::new(Self {
            cx: cx.clone(),
            stalls: stalls.clone(),
            marked: marked.clone(),
            chunks: chunks.clone(),
            queue: queue.clone(),
            writer: writer.clone(),
        })
    }

    pub(super) fn start(self: &Arc<Self>) {
        let write_behind = |flusher: Arc<Self>| async move { flusher.write_behind(WRITE_BEHIND_DELAY) };
        self.cx.repeat(self, |flusher| &flusher.queue.write_behind_due, WRITE_BEHIND_DELAY, write_behind);
        let seal = |flusher: Arc<Self>| async move {
            let is_crowded = flusher.marked.count_written() > MOST_MARKS;
            let _ = flusher.seal_idle(if is_crowded { SEAL_AFTER / 30 } else { SEAL_AFTER }).await;
            if flusher.marked.count_written() > 0 {
                flusher.marked.seal_due.ring();
            }
        };
        self.cx.repeat(self, |flusher| &flusher.marked.seal_due, SEAL_AFTER / 6, seal);
    }

    /// Starts the writing of chunks that hold much and have been left alone for `quiet`, such as a file's last.
    fn write_behind(self: &Arc<Self>, quiet: Duration) {
        for chunk in self.queue.dirty() {
            let state = chunk.state.lock();
            match state.last_write {
                _ if state.held.unclaimed() < LONG_RUN => {}
                Some(written) if written.elapsed() < quiet => self.queue.write_behind_due.ring(),
                _ => self.start_writing(chunk.clone()),
            }
        }
    }

    fn start_writing(self: &Arc<Self>, chunk: Arc<Chunk>) {
        self.queue.remove(chunk.key);
        self.writer.write_back_soon(chunk, Goal::Written);
    }

    /// What a write counts for in the budget: its memory, or its share of the disks' time if that is more.
    pub fn weight_of(&self, chunk: &Chunk, first: u32, bytes: usize) -> usize {
        let state = chunk.state.lock();
        let seeks = first == 0 || state.held.within(first - 1..first + 1).next().is_none();
        let seconds: f64 = state.complete().map(|copy| copy.disk.cost(bytes, seeks)).sum();
        let disks = self.cx.members.roster().members.len().min(8) as f64;
        bytes.max((self.cx.members.shared.settings().write_cache as f64 * seconds / (disks * BACKLOG_SECONDS)) as usize)
    }

    pub(super) fn write_everything_soon(self: &Arc<Self>) {
        self.queue.dirty().into_iter().for_each(|chunk| self.start_writing(chunk));
        self.cx.memory.spill_small();
    }

    /// Starts the writing of the fullest chunks, and of the small files, until no more than `leave` bytes wait.
    pub fn relieve(self: &Arc<Self>, leave: usize) {
        let waiting = self.cx.memory.waiting();
        if waiting <= leave {
            return;
        }
        if self.cx.memory.small() > leave / 2 {
            self.cx.memory.spill_small();
        }
        let mut dirty = self.queue.dirty();
        dirty.sort_by_cached_key(|chunk| std::cmp::Reverse(chunk.state.lock().held.unclaimed()));
        dirty.drain(..dirty.len().div_ceil(2)).for_each(|chunk| self.start_writing(chunk));
    }

    /// Writes again what the disks had no room for.
    pub async fn retry_refused(self: &Arc<Self>) {
        let retries = self.queue.refused().into_iter().map(|chunk| {
            let writer = self.writer.clone();
            self.stalls.unless_stalled(async move { writer.write_back(&chunk, Goal::Durable).await })
        });
        let _ = finish_all(retries, RETRIES_AT_ONCE).await;
    }

    /// Seals the chunks that were written longest ago, until the cache can shrink to its size.
    pub async fn shrink_cache(self: &Arc<Self>) {
        let mut written: Vec<_> =
            self.marked.written().into_iter().map(|chunk| chunk.state.lock().last_write).collect();
        written.sort_unstable();
        if let Some(last) = written.iter().rev().nth(self.chunks.capacity()) {
            let _ = self.seal_idle(last.map_or(Duration::MAX, |last| last.elapsed())).await;
        }
        self.chunks.shrink();
    }

    /// Seals the marked chunks that have not been written for `idle`.
    pub async fn seal_idle(self: &Arc<Self>, idle: Duration) -> Outcome {
        let mut marked = self.marked.written();
        marked.retain(|chunk| {
            let state = chunk.state.lock();
            state.last_write.is_none_or(|written| written.elapsed() >= idle) && state.has_copy_in(Condition::Damaged)
        });
        let seals = marked.into_iter().map(|chunk| {
            let writer = self.writer.clone();
            self.stalls.unless_stalled(async move { writer.seal(&chunk).await })
        });
        io::finish_all(seals, SEALS_AT_ONCE).await
    }
}
