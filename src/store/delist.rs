//! Taking copies off a chunk. Every chunk file that the pool gives up goes through here.

use super::cache::ChunkCache;
use super::chunk::{Chunk, Flushing};
use super::chunk_state::ChunkState;
use super::context::Context;
use super::copy::{Copies, Copy};
use super::garbage::Garbage;
use super::marked::MarkedChunks;
use super::queue::WriteQueue;
use crate::disk::Outcome;
use crate::ids::{ChunkKey, DiskId};
use crate::meta::Batch;
use std::sync::Arc;

pub struct Delister {
    cx: Arc<Context>,
    garbage: Arc<Garbage>,
    marked: Arc<MarkedChunks>,
    chunks: Arc<ChunkCache>,
    queue: Arc<WriteQueue>,
}

impl Delister {
    pub fn new(
        cx: &Arc<Context>,
        garbage: &Arc<Garbage>,
        marked: &Arc<MarkedChunks>,
        chunks: &Arc<ChunkCache>,
        queue: &Arc<WriteQueue>,
    ) -> Arc<Self> {
        Arc::new(Self {
            cx: cx.clone(),
            garbage: garbage.clone(),
            marked: marked.clone(),
            chunks: chunks.clone(),
            queue: queue.clone(),
        })
    }

    /// Turns the whole chunk into a hole.
    pub fn discard(&self, batch: &mut Batch<'_>, chunk: &Flushing<'_>) {
        let state = &mut *chunk.state.lock();
        let [edits, reference_edits, incarnation] =
            [state.edits, state.reference_edits, state.incarnation].map(|it| it + 1);
        let old = std::mem::replace(state, ChunkState { edits, reference_edits, incarnation, ..ChunkState::default() });
        if old.record.is_some() {
            batch.set_chunk(chunk.key, old.record.as_ref(), None);
        }
        if old.mark.is_logged() {
            self.marked.remove(batch, chunk.key);
        }
        self.queue.remove(chunk.key);
        self.queue.stop_waiting(chunk);
        self.garbage.throw_away(chunk.key, old.copies);
    }

    /// Takes copies off the chunk, unless they are all that it has.
    pub(super) fn delist(&self, batch: &mut Batch<'_>, chunk: &Chunk, is_bad: impl Fn(&Copy) -> bool) {
        let state = &mut *chunk.state.lock();
        if state.copies.iter().any(&is_bad) && !state.complete().all(&is_bad) {
            self.drop_copies(batch, chunk, state, is_bad);
            self.cx.members.shared.news.ring();
        }
    }

    pub(super) fn drop_copies(
        &self,
        batch: &mut Batch<'_>,
        chunk: &Chunk,
        state: &mut ChunkState,
        goes: impl Fn(&Copy) -> bool,
    ) {
        let (gone, kept): (Copies, Copies) = std::mem::take(&mut state.copies).into_iter().partition(goes);
        state.copies = kept;
        state.edits += 1;
        state.amend(batch, chunk.key, |_| ());
        self.garbage.throw_away(chunk.key, gone);
    }

    /// Gives up a chunk's copy on a disk that is gone, even if it is the last.
    pub async fn give_up(&self, key: ChunkKey, disk: DiskId) -> Outcome {
        self.cx.meta.admit().await?;
        let chunk = self.chunks.get(key).await?;
        let mut batch = self.cx.meta.begin();
        self.drop_copies(&mut batch, &chunk, &mut chunk.state.lock(), |copy| copy.disk.id == disk);
        Ok(())
    }
}
