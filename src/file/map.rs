//! Which chunks a file has.

use super::node::Node;
use crate::disk::Outcome;
use crate::ids::ChunkKey;
use crate::meta::CHUNKS;
use crate::store::Context;
use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

pub struct ChunkMap {
    cx: Arc<Context>,
}

impl ChunkMap {
    pub fn new(cx: &Arc<Context>) -> Arc<Self> {
        Arc::new(Self { cx: cx.clone() })
    }

    /// The first `most` of a file's chunks in a range, recorded or not.
    pub(super) async fn chunk_indexes(&self, node: &Node, range: Range<u64>, most: usize) -> Outcome<Vec<u64>> {
        let mut indexes: BTreeSet<u64> =
            node.state.lock().touched.range(range.clone()).map(|(index, _)| *index).take(most).collect();
        let first = ChunkKey { ino: node.ino, index: range.start };
        let mut rows = CHUNKS.scan_under(&self.cx.meta, node.ino).starting_at(first);
        for _ in 0..most {
            match rows.next_key().await? {
                Some(key) if key.index < range.end => indexes.insert(key.index),
                _ => break,
            };
        }
        Ok(indexes.into_iter().take(most).collect())
    }
}
