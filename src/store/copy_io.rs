//! The bytes and the head of one copy, unverified.

use super::context::Context;
use super::copy::Copy;
use crate::blocks::Run;
use crate::disk::{Fault, Head, Header, Lane, Outcome};
use crate::ids::{ChunkKey, Serial};
use crate::io::BLOCK;
use bytes::Bytes;
use futures_util::future::join_all;
use std::sync::Arc;

pub struct CopyIo {
    cx: Arc<Context>,
}

impl CopyIo {
    pub fn new(cx: &Arc<Context>) -> Arc<Self> {
        Arc::new(Self { cx: cx.clone() })
    }

    pub(super) fn encode_head(&self, key: ChunkKey, generation: Serial, length: u32, sums: &[u32]) -> bytes::Bytes {
        Head::encode(self.cx.geometry, &Header { pool: self.cx.members.roster().pool, key, generation, length }, sums)
    }

    /// A copy older than `generation` has been rolled back. Its blocks count only where another head vouches for them.
    pub(super) async fn read_head(&self, key: ChunkKey, copy: &Copy, generation: Serial, lane: Lane) -> Outcome<Head> {
        let file = copy.disk.open_chunk(copy.name(key), lane).await?;
        let bytes = copy.disk.read(&file, 0, self.cx.geometry.head_size(), lane).await?;
        let head = Head::decode(self.cx.geometry, key, &bytes);
        if head.header.is_some_and(|header| header.generation < generation) { Err(Fault::Stale) } else { Ok(head) }
    }

    /// Unverified.
    pub(super) async fn read_copy(&self, key: ChunkKey, copy: &Copy, run: &Run, lane: Lane) -> Outcome<Bytes> {
        let file = copy.disk.open_chunk(copy.name(key), lane).await?;
        copy.disk.read(&file, self.cx.geometry.position(run.start), run.len() * BLOCK, lane).await
    }

    pub(super) async fn read_each(&self, key: ChunkKey, copies: &[Copy], run: &Run, lane: Lane) -> Vec<Outcome<Bytes>> {
        let reads = copies.iter().map(|copy| copy.disk.unless_hung(self.read_copy(key, copy, run, lane)));
        join_all(reads.collect::<Vec<_>>()).await
    }

    /// An older image is expected to differ, which says nothing against its drive.
    pub(super) fn count_damage(&self, key: ChunkKey, copy: &Copy, fault: Fault) {
        if !self.cx.is_behind(copy.disk.id) {
            copy.disk.note_bad_chunk(copy.name(key), fault);
        }
    }
}

pub(super) fn block_of(data: &Outcome<Bytes>, number: usize) -> Option<&[u8]> {
    data.as_ref().ok().map(|data| &data[number * BLOCK..][..BLOCK])
}

/// A copy that this process could not even ask must not be taken for a bad one.
pub(super) fn require_descriptors<T>(outcomes: &[Outcome<T>]) -> Outcome {
    outcomes
        .iter()
        .filter_map(|outcome| outcome.as_ref().err())
        .find(|it| it.is_process_limit())
        .map_or(Ok(()), |it| Err(*it))
}
