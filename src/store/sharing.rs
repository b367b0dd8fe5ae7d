//! Chunks that several slots use. Such a chunk is frozen: its blocks never change, and each goes with its last user.

use super::cache::ChunkCache;
use super::chunk::Chunk;
use super::context::Context;
use super::edit::ChunkEditor;
use super::garbage::Garbage;
use super::stall::Stalls;
use crate::blocks::BlockSet;
use crate::disk::{Fault, Outcome};
use crate::ids::ChunkKey;
use crate::meta::{Batch, CHUNKS, ChunkRecord, Meta, REFERENCES, RELEASED, Reference, User};
use parking_lot::Mutex;
use std::collections::BTreeSet;
use std::sync::Arc;

/// What the references to one chunk add up to.
#[derive(Default)]
pub struct Usage {
    pub references: u32,
    copies: u8,
    pub used: BlockSet,
    /// Those that some live file uses.
    live: BlockSet,
}

impl Usage {
    pub async fn of(meta: &Meta, key: ChunkKey) -> Outcome<Usage> {
        let (mut rows, mut usage) = (REFERENCES.scan_under(meta, key), Usage::default());
        while let Some(((_, user), Reference { blocks, copies })) = rows.next().await? {
            let live = if user.died.is_none() { usage.live.with(&blocks) } else { usage.live };
            let (references, used) = (usage.references + 1, usage.used.with(&blocks));
            usage = Usage { references, copies: usage.copies.max(copies), used, live };
        }
        Ok(usage)
    }

    /// How many blocks only snapshots use.
    pub fn held(&self) -> u32 {
        self.used.count() - self.live.count()
    }
}

pub struct Sharing {
    cx: Arc<Context>,
    stalls: Arc<Stalls>,
    garbage: Arc<Garbage>,
    chunks: Arc<ChunkCache>,
    editor: Arc<ChunkEditor>,
    /// Chunks that may have blocks or copies which nobody asks for.
    released: Mutex<BTreeSet<ChunkKey>>,
}

impl Sharing {
    pub fn new(
        cx: &Arc<Context>,
        stalls: &Arc<Stalls>,
        garbage: &Arc<Garbage>,
        chunks: &Arc<ChunkCache>,
        editor: &Arc<ChunkEditor>,
    ) -> Arc<Self> {
        let (cx, stalls, garbage) = (cx.clone(), stalls.clone(), garbage.clone());
        Arc::new(Self {
            cx,
            stalls,
            garbage,
            chunks: chunks.clone(),
            editor: editor.clone(),
            released: Mutex::default(),
        })
    }

    /// Changes what `user` has of a chunk from the blocks `old` to `new`. The first reference freezes the chunk, all of
    /// whose blocks must be in its record by then.
    pub fn refer(
        &self,
        batch: &mut Batch<'_>,
        chunk: &Chunk,
        user: User,
        old: Option<&BlockSet>,
        new: Option<&Reference>,
    ) {
        match new {
            Some(new) => REFERENCES.put(batch, (chunk.key, user), new),
            None => REFERENCES.delete(batch, (chunk.key, user)),
        }
        let state = &mut *chunk.state.lock();
        // Only a loss of metadata leaves a share of a chunk that is not frozen, and that chunk is another's now.
        if old.is_some() && !state.is_frozen() {
            return;
        }
        debug_assert!(state.record.as_ref().is_none_or(|record| record.blocks == state.blocks), "it is not published");
        state.reference_edits += 1;
        state.wanted = state.wanted.max(new.map_or(0, |new| new.copies));
        state.amend(batch, chunk.key, |record| {
            let count = record.references.unwrap_or(0).saturating_add(new.is_some().into());
            record.references = Some(count.saturating_sub(old.is_some().into()));
        });
        let has_shrunk =
            old.is_some_and(|old| new.is_none_or(|new| !new.blocks.contains(old) || new.copies < state.wanted));
        // A reservation is of no use to a frozen chunk, and a new user may be one that snapshots no longer hold alone.
        let is_overcounted = |record: &ChunkRecord| record.held > 0 || !record.blocks.contains(&record.reserved);
        if has_shrunk || state.record.as_ref().is_some_and(is_overcounted) {
            self.release(batch, chunk.key);
        }
    }

    /// Lets a chunk be written again, if `user` is its only one and has all of it. Returns whether that was so. No
    /// snapshot may see its blocks.
    pub fn thaw(&self, batch: &mut Batch<'_>, chunk: &Chunk, user: User, reference: &Reference) -> bool {
        let state = &mut *chunk.state.lock();
        let is_sole =
            state.record.as_ref().is_some_and(|it| it.references == Some(1) && it.occupied() == reference.blocks);
        if is_sole {
            REFERENCES.delete(batch, (chunk.key, user));
            state.reference_edits += 1;
            state.incarnation += 1;
            state.wanted = reference.copies;
            let now = batch.timeline().now();
            state.amend(batch, chunk.key, |record| (record.references, record.born, record.held) = (None, now, 0));
            // Until this is durable a crash brings its other users back, and a dirty mark may be there already.
            state.fence = batch.stamp();
        }
        is_sole
    }

    /// Records a shared chunk whose record was lost as having no blocks, so that no new chunk takes its name.
    pub fn keep_name(&self, batch: &mut Batch<'_>, key: ChunkKey) {
        let empty = ChunkRecord { references: Some(0), ..ChunkRecord::default() };
        // It cannot be loaded while its row is lost.
        let Some(chunk) = self.chunks.peek(key) else { return batch.set_chunk(key, None, Some(&empty)) };
        let state = &mut *chunk.state.lock();
        match &state.record {
            Some(record) => CHUNKS.put(batch, key, record),
            None => state.log(batch, key, empty),
        }
    }

    /// Sets the count to what a recount has found.
    pub fn recount(&self, batch: &mut Batch<'_>, chunk: &Chunk, references: u32) {
        let state = &mut *chunk.state.lock();
        state.reference_edits += 1;
        state.amend(batch, chunk.key, |record| record.references = Some(references));
        self.release(batch, chunk.key);
    }

    /// Has the chunk looked at for blocks and copies that nobody asks for.
    pub fn release(&self, batch: &mut Batch<'_>, key: ChunkKey) {
        RELEASED.put(batch, key, &());
        self.released.lock().insert(key);
        self.garbage.due.ring();
    }

    /// Queues what a crash or a shutdown left undone.
    pub async fn resume(&self) -> Outcome {
        let released = RELEASED.scan(&self.cx.meta).surviving().all_keys().await?;
        self.released.lock().extend(released);
        Ok(())
    }

    /// Returns whether all is done. What met a shortage stays queued.
    pub async fn free_unused(self: &Arc<Self>) -> bool {
        // After a loss of metadata, the blocks of a lost map may be among the unused.
        if self.cx.members.roster().members.iter().any(|member| member.keeps_unlisted) {
            return true;
        }
        let due: Vec<_> = std::mem::take(&mut *self.released.lock()).into_iter().collect();
        due.first().inspect(|_| self.garbage.expect_freeing());
        let left = self.stalls.free_each(due, |key| self.clone().free(key)).await;
        self.released.lock().extend(&left);
        left.is_empty()
    }

    async fn free(self: Arc<Self>, key: ChunkKey) -> Outcome {
        self.cx.meta.admit().await?;
        let chunk = self.chunks.get(key).await?;
        let edits = chunk.state.lock().reference_edits;
        let usage = Usage::of(&self.cx.meta, key).await?;
        let chunk = chunk.flushing().await;
        let mut batch = self.cx.meta.begin();
        if chunk.state.lock().reference_edits != edits {
            // Not at once, or a chunk that is cloned all the time would hold up all other freeing.
            self.release(&mut batch, key);
            return Ok(());
        }
        match chunk.record().and_then(|record| record.references) {
            // It was thawed or freed meanwhile.
            None => {}
            // A reference is lost, and with it the knowledge of what is unused.
            Some(recorded) if recorded != usage.references => return Err(Fault::Corrupt),
            Some(0) => self.editor.cut(&mut batch, &chunk, &BlockSet::of(0..self.cx.geometry.blocks())),
            Some(_) => {
                chunk.set_wanted(&mut batch, usage.copies);
                chunk.set_held(&mut batch, usage.held());
                let [occupied, _] = chunk.occupied();
                if !usage.used.contains(&occupied) {
                    self.editor.cut(&mut batch, &chunk, &occupied.without(&usage.used));
                }
            }
        }
        RELEASED.delete(&mut batch, key);
        Ok(())
    }
}
