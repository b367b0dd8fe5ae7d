//! Finding a file's data and holes.

use super::map::ChunkMap;
use super::node::Node;
use crate::blocks::BlockSet;
use crate::disk::Outcome;

use crate::io::BLOCK;
use crate::store::Context;
use std::sync::Arc;

const BLOCK_BYTES: u64 = BLOCK as u64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Seek {
    Data,
    Hole,
}

pub struct Seeker {
    cx: Arc<Context>,

    map: Arc<ChunkMap>,
}

impl Seeker {
    pub fn new(cx: &Arc<Context>, map: &Arc<ChunkMap>) -> Arc<Self> {
        Arc::new(Self { cx: cx.clone(), map: map.clone() })
    }

    /// Where the next data or hole starts, at `offset` or after. `None` at the end of the file, or with no more data.
    pub async fn seek(&self, node: &Node, offset: u64, target: Seek) -> Outcome<Option<u64>> {
        // A publication takes chunks out of `touched` before it records them.
        let _publishing = node.publishing().await;
        let (size, small_end) = {
            let state = node.state.lock();
            let small_end = state.chunk_blocks.is_none().then(|| state.small_len().next_multiple_of(BLOCK) as u64);
            // A copy must meet the error, and not skip what may have been data.
            (state.size, small_end.or(state.inode.has_lost_holes.then_some(state.size)))
        };
        let found = match (small_end, target) {
            _ if offset >= size => return Ok(None),
            (Some(end), Seek::Data) => (offset < end).then_some(offset),
            (Some(end), Seek::Hole) => Some(end.max(offset)),
            (None, _) => self.seek_in_chunks(node, offset, target).await?,
        };
        Ok(if target == Seek::Hole { found.map(|at| at.min(size)) } else { found.filter(|at| *at < size) })
    }

    async fn seek_in_chunks(&self, node: &Node, mut offset: u64, target: Seek) -> Outcome<Option<u64>> {
        let chunk_size = self.cx.geometry.chunk_size();
        loop {
            let mut index = offset / chunk_size;
            if target == Seek::Data {
                let Some(&next) = self.map.used_slots(node, index..u64::MAX, 1).await?.first() else {
                    return Ok(None);
                };
                (index, offset) = (next, offset.max(next * chunk_size));
            }

            let blocks = self.blocks_of(node, index).await?;
            let rest = (offset % chunk_size / BLOCK_BYTES) as u32..self.cx.geometry.blocks();
            let candidates = if target == Seek::Data { blocks.within(rest) } else { blocks.gaps(rest) };
            if let Some(run) = candidates.runs().next() {
                return Ok(Some(offset.max(index * chunk_size + u64::from(run.start) * BLOCK_BYTES)));
            }
            offset = (index + 1) * chunk_size;
        }
    }

    /// A write may freeze the slot's own chunk between the looks at its row and at that chunk, and then neither has them.
    async fn blocks_of(&self, node: &Node, slot: u64) -> Outcome<BlockSet> {
        loop {
            let version = node.state.lock().stored_version;
            let blocks = self.map.slot(node, slot).await?.blocks();
            if node.state.lock().stored_version == version {
                return Ok(blocks);
            }
        }
    }
}
