//! The chunks in memory. A chunk comes with its record; its checksums are read when they are first needed.

use super::chunk::Chunk;
use super::chunk_state::ChunkState;
use super::context::Context;
use super::copy::Copy;
use super::dirty_mark::DirtyMark;
use super::head_state::HeadState;
use super::marked::MarkedChunks;
use super::registry::Registry;
use crate::disk::Outcome;
use crate::ids::ChunkKey;
use crate::meta::CHUNKS;
use std::sync::Arc;

/// What a loaded chunk takes beside its checksums.
const CHUNK_OVERHEAD: u64 = 768;
/// Chunks in memory, as a multiple of those that are cached, past which writers wait for some to be sealed.
const WRITTEN_CHUNKS: usize = 3;

pub struct ChunkCache {
    cx: Arc<Context>,
    marked: Arc<MarkedChunks>,
    loaded: Registry<ChunkKey, Chunk>,
}

impl ChunkCache {
    pub fn new(cx: &Arc<Context>, marked: &Arc<MarkedChunks>) -> Arc<Self> {
        Arc::new(Self { cx: cx.clone(), marked: marked.clone(), loaded: Default::default() })
    }

    pub async fn get(&self, key: ChunkKey) -> Outcome<Arc<Chunk>> {
        if let Some(chunk) = self.loaded.peek(key) {
            return Ok(chunk);
        }
        Box::pin(self.loaded.load(key, self.capacity(), self.load_chunk(key))).await
    }

    pub fn peek(&self, key: ChunkKey) -> Option<Arc<Chunk>> {
        self.loaded.peek(key)
    }

    pub(super) fn shrink(&self) {
        self.loaded.shrink(self.capacity());
    }

    pub(super) fn capacity(&self) -> usize {
        let weight = CHUNK_OVERHEAD + 4 * u64::from(self.cx.geometry.blocks());
        (self.cx.members.shared.settings().metadata_cache / 3 / weight) as usize
    }

    pub fn is_overfull(&self) -> bool {
        self.loaded.len() > WRITTEN_CHUNKS * self.capacity()
    }

    async fn load_chunk(&self, key: ChunkKey) -> Outcome<Chunk> {
        let record = CHUNKS.get(&self.cx.meta, key).await?;
        // Whatever last changed the record may not be durable yet.
        let mut state = ChunkState { stamp: self.cx.meta.begin().stamp(), ..ChunkState::default() };
        if let Some(record) = record {
            let charged = record.footprint(self.cx.geometry);
            let copy = |&(disk, serial)| Copy::listed(self.cx.members.disk(disk), serial, charged);
            state.copies = record.copies.iter().map(copy).collect();
            state.blocks = record.blocks.clone();
            state.head = HeadState::at(record.generation);
            (state.reserved, state.wanted) = (record.reserved.clone(), record.wanted);
            state.record = Some(record);
        }
        state.mark = DirtyMark::new(state.blocks.clone(), self.marked.has_crashed(key));
        Ok(Chunk::new(key, state))
    }
}
