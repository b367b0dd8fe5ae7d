//! The chunks that have a dirty mark in the metadata.

use super::chunk::Chunk;
use super::context::Context;
use crate::disk::Outcome;
use crate::ids::ChunkKey;
use crate::io::Bell;
use crate::meta::{Batch, MARKS};
use parking_lot::Mutex;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

pub struct MarkedChunks {
    cx: Arc<Context>,
    /// Written in this mount. Being here keeps them in memory until they are sealed.
    written: Mutex<BTreeMap<ChunkKey, Arc<Chunk>>>,
    /// Marked before a crash or a failed write, and not compared since.
    crashed: Mutex<BTreeSet<ChunkKey>>,
    pub(super) seal_due: Bell,
}

impl MarkedChunks {
    pub fn new(cx: &Arc<Context>) -> Arc<Self> {
        Arc::new(Self {
            cx: cx.clone(),
            written: Default::default(),
            crashed: Default::default(),
            seal_due: Default::default(),
        })
    }

    pub(super) async fn load(&self) -> Outcome {
        let marks = MARKS.scan(&self.cx.meta).surviving().all_keys().await?;
        self.crashed.lock().extend(marks);
        Ok(())
    }

    /// The chunks that a crash left marked, and that nothing has touched since.
    pub fn crashed(&self) -> Vec<ChunkKey> {
        self.crashed.lock().iter().copied().collect()
    }

    pub(super) fn has_crashed(&self, key: ChunkKey) -> bool {
        self.crashed.lock().contains(&key)
    }

    pub(super) fn written(&self) -> Vec<Arc<Chunk>> {
        self.written.lock().values().cloned().collect()
    }

    pub(super) fn count_written(&self) -> usize {
        self.written.lock().len()
    }

    pub(super) fn seal_later(&self, chunk: &Arc<Chunk>) {
        self.crashed.lock().remove(&chunk.key);
        self.written.lock().insert(chunk.key, chunk.clone());
        self.seal_due.ring();
    }

    /// A write has reached no copy, so its mark must stay, as after a crash.
    pub(super) fn note_failed(&self, key: ChunkKey) {
        let written = self.written.lock().remove(&key);
        self.crashed.lock().extend(written.map(|_| key));
    }

    pub(super) fn remove(&self, batch: &mut Batch<'_>, key: ChunkKey) {
        MARKS.delete(batch, key);
        self.crashed.lock().remove(&key);
        self.written.lock().remove(&key);
    }
}
