//! Bringing a chunk into memory: first its record, and then, when they are needed, its checksums.

use super::Pool;
use super::chunk::{Chunk, ChunkState, Copy};
use crate::disk::{Fault, Head, Lane, Outcome, on_any};
use crate::ids::{ChunkKey, Serial};
use crate::meta::{ChunkRecord, Row};
use parking_lot::Mutex;
use std::sync::Arc;

/// What a loaded chunk takes beside its checksums.
const CHUNK_OVERHEAD: u64 = 768;

impl Pool {
    pub(super) async fn chunk(&self, key: ChunkKey) -> Outcome<Arc<Chunk>> {
        if let Some(chunk) = self.chunks.peek(key) {
            return Ok(chunk);
        }
        Box::pin(self.chunks.load(key, self.chunks_to_cache(), self.load_chunk(key))).await
    }

    pub(super) fn chunks_to_cache(&self) -> usize {
        let weight = CHUNK_OVERHEAD + 4 * u64::from(self.geometry.blocks());
        (self.members.shared.settings().metadata_cache / 3 / weight) as usize
    }

    async fn load_chunk(&self, key: ChunkKey) -> Outcome<Chunk> {
        let record: Option<ChunkRecord> = self.meta.get(Row::Chunk.chunk(key)).await?;
        // Whatever last changed the record may not be durable yet.
        let mut state = ChunkState { stamp: self.meta.begin().stamp(), ..ChunkState::default() };
        if let Some(record) = record {
            if record.blocks.end().max(record.reserved.end()) > self.geometry.blocks() {
                return Err(Fault::Corrupt);
            }
            let charged = record.footprint(self.geometry);
            let copy = |&(disk, serial)| Copy::listed(self.members.disk(disk), serial, charged);
            state.copies = record.copies.iter().map(copy).collect();
            (state.blocks, state.guarded) = (record.blocks.clone(), record.blocks.clone());
            (state.written_generation, state.synced_generation) = (record.generation, record.generation);
            (state.reserved, state.wanted) = (record.reserved.clone(), record.wanted);
            state.record = Some(record);
        }
        state.unsettled = self.pending.lock().unsettled.contains(&key);
        state.marked = state.unsettled;
        Ok(Chunk { key, state: Mutex::new(state), flushing: Default::default(), loading: Default::default() })
    }

    /// Makes sure that the chunk's checksums are in memory, and that its copies agree.
    pub(super) async fn prepare(self: &Arc<Self>, chunk: &Arc<Chunk>, lane: Lane) -> Outcome {
        if chunk.state.lock().sums.is_some() { Ok(()) } else { Box::pin(self.load_sums(chunk, lane)).await }
    }

    async fn load_sums(self: &Arc<Self>, chunk: &Arc<Chunk>, lane: Lane) -> Outcome {
        // Background work may be kept waiting for long, so it takes no turn.
        let _turn = if lane == Lane::Foreground { Some(chunk.loading.lock().await) } else { None };
        let unsettled = chunk.state.lock().unsettled;
        let _flushing = if unsettled { Some(chunk.flushing.lock().await) } else { None };
        loop {
            let (sources, generation, edits, unsettled) = {
                let mut transaction = self.meta.begin();
                let state = &mut *chunk.state.lock();
                if state.copies.is_empty() && state.record.is_none() {
                    // A mark can be durable before the chunk's first record is.
                    if state.unsettled && !self.is_read_only() {
                        self.discard(&mut transaction, chunk, state);
                    }
                    state.sums.get_or_insert_with(|| vec![0; self.geometry.blocks() as usize]);
                }
                if state.sums.is_some() {
                    return Ok(());
                }
                (state.sources(state.favourite), state.synced_generation, state.edits, state.unsettled)
            };
            if unsettled {
                return self.reconcile(chunk).await;
            }
            let (mut failed, patchwork) = (Vec::new(), Mutex::new(None::<Head>));
            let ask = async |number: usize| {
                let head = self.read_head(chunk.key, &sources[number], generation, lane).await?;
                if head.is_whole() {
                    return Ok(head);
                }
                patchwork.lock().get_or_insert_with(|| head.clone()).mend(&head);
                Err(Fault::Corrupt)
            };
            let disks: Vec<_> = sources.iter().map(|copy| &copy.disk).collect();
            let whole = on_any(&disks, ask, &mut failed).await;
            // A checksum from a damaged sector can only fail its block, so the best that there is will do. But it may
            // come to be written out, which must not happen while a copy that is out of reach has the right one.
            let have_all_answered = disks.iter().all(|disk| disk.condition().is_reachable())
                && failed.iter().all(|(_, fault)| !fault.is_process_limit());
            let is_the_best = self.is_read_only() || have_all_answered;
            let head = whole.or_else(|fault| patchwork.into_inner().filter(|_| is_the_best).ok_or(fault));
            {
                let state = &mut *chunk.state.lock();
                if state.edits != edits || state.sums.is_some() {
                    continue;
                }
                let head = head?;
                state.length = head.header.map_or(self.geometry.chunk_size() as u32, |header| header.length);
                if !head.is_whole() {
                    failed.clear();
                }
                state.sums = Some(head.sums);
            }
            self.heal(chunk, failed.iter().map(|(number, fault)| (&sources[*number], *fault)), None);
            return Ok(());
        }
    }

    /// A copy older than `generation` has been rolled back. Its blocks count only where another head vouches for them.
    pub(super) async fn read_head(&self, key: ChunkKey, copy: &Copy, generation: Serial, lane: Lane) -> Outcome<Head> {
        let file = copy.disk.open_chunk(copy.name(key), lane).await?;
        let bytes = copy.disk.read(&file, 0, self.geometry.head_size(), lane).await?;
        let head = Head::decode(self.geometry, key, &bytes);
        if head.header.is_some_and(|header| header.generation < generation) { Err(Fault::Stale) } else { Ok(head) }
    }
}
