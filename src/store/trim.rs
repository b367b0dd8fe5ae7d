//! Punching the blocks that a chunk no longer lists out of its files, once that is durable.

use super::cache::ChunkCache;
use super::chunk::Chunk;
use super::context::Context;
use super::garbage::Garbage;
use super::stall::Stalls;
use super::write_back::{ChunkWriter, Goal};
use crate::blocks::BlockSet;
use crate::disk::Outcome;
use crate::ids::ChunkKey;
use crate::meta::{Batch, TRIMS};
use parking_lot::Mutex;
use std::collections::BTreeMap;
use std::sync::Arc;

pub struct Trimmer {
    cx: Arc<Context>,
    stalls: Arc<Stalls>,
    garbage: Arc<Garbage>,
    chunks: Arc<ChunkCache>,
    writer: Arc<ChunkWriter>,
    /// Being here also keeps a chunk in memory until its fence is durable.
    due: Mutex<BTreeMap<ChunkKey, Arc<Chunk>>>,
}

impl Trimmer {
    pub fn new(
        cx: &Arc<Context>,
        stalls: &Arc<Stalls>,
        garbage: &Arc<Garbage>,
        chunks: &Arc<ChunkCache>,
        writer: &Arc<ChunkWriter>,
    ) -> Arc<Self> {
        Arc::new(Self {
            cx: cx.clone(),
            stalls: stalls.clone(),
            garbage: garbage.clone(),
            chunks: chunks.clone(),
            writer: writer.clone(),
            due: Default::default(),
        })
    }

    pub(super) fn trim_later(&self, batch: &mut Batch<'_>, chunk: &Arc<Chunk>) {
        TRIMS.put(batch, chunk.key, &());
        self.due.lock().insert(chunk.key, chunk.clone());
        self.garbage.due.ring();
    }

    /// Queues what a crash or a shutdown left undone.
    pub async fn resume(&self) -> Outcome {
        for key in TRIMS.scan(&self.cx.meta).surviving().all_keys().await? {
            let Ok(chunk) = self.chunks.get(key).await else { continue };
            chunk.state.lock().to_punch = BlockSet::of(0..self.cx.geometry.blocks());
            self.due.lock().insert(key, chunk);
        }
        Ok(())
    }

    /// Returns whether all is done. What met a shortage stays queued.
    pub async fn trim_all(self: &Arc<Self>) -> bool {
        let due: Vec<_> = std::mem::take(&mut *self.due.lock()).into_values().collect();
        due.first().inspect(|_| self.garbage.expect_freeing());
        let left = self.stalls.free_each(due, |chunk| self.clone().trim(chunk)).await;
        self.due.lock().extend(left.iter().map(|chunk| (chunk.key, chunk.clone())));
        left.is_empty()
    }

    async fn trim(self: Arc<Self>, chunk: Arc<Chunk>) -> Outcome {
        let chunk = chunk.flushing().await;
        self.writer.write_back_locked(&chunk, Goal::Durable).await?;
        let mut batch = self.cx.meta.begin();
        let state = &mut *chunk.state.lock();
        let footprint = self.cx.geometry.footprint(state.occupied().count());
        state.copies.iter_mut().for_each(|copy| copy.shrink(footprint));
        TRIMS.delete(&mut batch, chunk.key);
        Ok(())
    }
}
