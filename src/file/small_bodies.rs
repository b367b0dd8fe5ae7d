//! Giving a small file its place in the metadata, and freeing the place that it had there or in a pack.

use super::node::NodeState;
use crate::blocks::Run;
use crate::disk::Outcome;
use crate::ids::{ChunkKey, Ino};
use crate::meta::{Batch, Body, DATA, FREED};
use crate::store::{Context, Store};
use parking_lot::Mutex;
use std::collections::BTreeMap;
use std::sync::Arc;

pub struct SmallBodies {
    cx: Arc<Context>,
    store: Arc<Store>,
    /// The runs that files have left, by pack.
    vacated: Mutex<BTreeMap<u64, Vec<Run>>>,
}

impl SmallBodies {
    pub fn new(cx: &Arc<Context>, store: &Arc<Store>) -> Arc<Self> {
        Arc::new(Self { cx: cx.clone(), store: store.clone(), vacated: Default::default() })
    }

    /// `bytes` are the file's present contents.
    pub(super) fn store_inline(&self, batch: &mut Batch<'_>, ino: Ino, state: &mut NodeState, bytes: &[u8]) {
        self.replace_body(batch, ino, state, Body::Inline { len: bytes.len() as u32 });
        DATA.put_slice(batch, ino, bytes);
        (state.inode.size, state.stored_version) = (state.size, state.version);
        state.log(batch, ino);
    }

    /// Gives up the place of a small file's old body, in the batch that names the new one.
    pub(super) fn replace_body(&self, batch: &mut Batch<'_>, ino: Ino, state: &mut NodeState, body: Body) {
        match std::mem::replace(&mut state.inode.body, body) {
            Body::Inline { .. } => DATA.delete(batch, ino),
            Body::Packed { pack, first, blocks, .. } => self.vacate_later(batch, pack, first..first + blocks),
            Body::Empty | Body::Chunks { .. } => {}
        }
    }

    pub(super) fn vacate_later(&self, batch: &mut Batch<'_>, pack: u64, run: Run) {
        FREED.put(batch, (pack, run.start), &(run.end - run.start));
        self.vacated.lock().entry(pack).or_default().push(run);
        self.store.garbage.due.ring();
    }

    /// Queues what a crash or a shutdown left undone.
    pub(super) async fn resume(&self) -> Outcome {
        for ((pack, first), count) in FREED.scan(&self.cx.meta).surviving().all().await? {
            self.vacated.lock().entry(pack).or_default().push(first..first + count);
        }
        Ok(())
    }

    /// Returns whether all is done. What met a shortage stays queued.
    pub(super) async fn vacate_all(self: &Arc<Self>) -> bool {
        let due: Vec<_> = std::mem::take(&mut *self.vacated.lock()).into_iter().collect();
        due.first().inspect(|_| self.store.garbage.expect_freeing());
        let left = self.store.stalls.free_each(due, |(pack, runs)| self.clone().vacate(pack, runs)).await;
        left.iter().for_each(|(pack, runs)| self.vacated.lock().entry(*pack).or_default().extend_from_slice(runs));
        left.is_empty()
    }

    async fn vacate(self: Arc<Self>, pack: u64, runs: Vec<Run>) -> Outcome {
        self.cx.meta.admit().await?;
        let chunk = self.store.chunks.get(ChunkKey { ino: Ino::PACKS, index: pack }).await?;
        let chunk = chunk.flushing().await;
        let mut batch = self.cx.meta.begin();
        runs.iter().for_each(|run| FREED.delete(&mut batch, (pack, run.start)));
        self.store.editor.vacate(&mut batch, &chunk, &runs);
        Ok(())
    }
}
