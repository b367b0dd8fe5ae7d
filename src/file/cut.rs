//! Turning parts of a file into holes, and cutting off its end.

use super::damage::DamageList;
use super::map::ChunkMap;
use super::map_edit::MapEditor;
use super::node::Exclusive;
use super::small_bodies::SmallBodies;
use crate::blocks::BlockSet;
use crate::disk::Outcome;

use crate::io::BLOCK;
use crate::meta::{Batch, Body};
use crate::store::{Context, Store};
use std::ops::Range;
use std::sync::Arc;

/// Chunks that one batch cuts. A longer cut goes from the end, in steps.
const CUT_AT_ONCE: usize = 4096;
const BLOCK_BYTES: u64 = BLOCK as u64;

pub struct Cutter {
    cx: Arc<Context>,
    store: Arc<Store>,
    damage: Arc<DamageList>,
    bodies: Arc<SmallBodies>,
    map: Arc<ChunkMap>,
    editor: Arc<MapEditor>,
}

impl Cutter {
    pub fn new(
        cx: &Arc<Context>,
        store: &Arc<Store>,
        damage: &Arc<DamageList>,
        bodies: &Arc<SmallBodies>,
        map: &Arc<ChunkMap>,
        editor: &Arc<MapEditor>,
    ) -> Arc<Self> {
        Arc::new(Self {
            cx: cx.clone(),
            store: store.clone(),
            damage: damage.clone(),
            bodies: bodies.clone(),
            map: map.clone(),
            editor: editor.clone(),
        })
    }

    /// Cuts a file down to `size`.
    pub(super) async fn shrink(self: &Arc<Self>, node: &Exclusive<'_>, size: u64) -> Outcome {
        let (old_size, has_slots) = {
            let state = node.state.lock();
            (state.size, state.chunk_blocks.is_some() || state.inode.is_mapped)
        };
        let chunk_size = self.cx.geometry.chunk_size();
        let indexes = if has_slots {
            self.map.used_slots(node, size / chunk_size..u64::MAX, usize::MAX).await?
        } else {
            Vec::new()
        };
        let mut steps = indexes.chunks(CUT_AT_ONCE);
        let last_step = steps.next().unwrap_or(&[]);
        for step in steps.rev() {
            self.shorten(node, step, old_size.min(step[0] * chunk_size)).await?;
            self.cx.meta.admit().await?;
        }
        self.shorten(node, last_step, size).await
    }

    async fn shorten(self: &Arc<Self>, node: &Exclusive<'_>, indexes: &[u64], size: u64) -> Outcome {
        self.cut_chunks(node, indexes, size.next_multiple_of(BLOCK_BYTES)..u64::MAX, |batch| {
            let state = &mut *node.state.lock();
            (state.size, state.inode.size) = (size, state.inode.size.min(size));
            // A body that goes keeps its length, which is what snapshots then hold.
            if let (Body::Inline { len } | Body::Packed { len, .. }, 1..) = (&mut state.inode.body, size) {
                *len = u64::from(*len).min(size) as u32;
            }
            state.small.take_if(|_| size == 0);
            if let Some(small) = &mut state.small {
                Arc::make_mut(&mut small.bytes).truncate(size.try_into().unwrap_or(usize::MAX));
            }
            // Whatever was being packed is now too long, and what is in memory has yet to be stored.
            state.stored_version = state.version + 1;
            state.version += 2;
            if size == 0 {
                self.bodies.replace_body(batch, node.ino, state, Body::Empty);
                (state.chunk_blocks, state.failure, state.inode.has_lost_holes) = (None, None, false);
                state.touched.clear();
                self.damage.clear(batch, node.ino);
                self.damage.note_stored(batch, node.ino, state);
            }
            state.log(batch, node.ino);
        })
        .await
    }

    /// Makes a hole of a range of whole blocks.
    pub(super) async fn hollow(&self, node: &Exclusive<'_>, range: Range<u64>) -> Outcome {
        let chunk_size = self.cx.geometry.chunk_size();
        let indexes = self.map.used_slots(node, range.start / chunk_size..range.end.div_ceil(chunk_size), usize::MAX);
        for step in indexes.await?.chunks(CUT_AT_ONCE) {
            self.cut_chunks(node, step, range.clone(), |batch| node.update(batch, |_| ())).await?;
            self.cx.meta.admit().await?;
        }
        Ok(())
    }

    /// Makes a hole of the blocks that start in `range`, and does `also` in the same batch.
    async fn cut_chunks(
        &self,
        node: &Exclusive<'_>,
        indexes: &[u64],
        range: Range<u64>,
        also: impl FnOnce(&mut Batch<'_>),
    ) -> Outcome {
        let mut slots = Vec::new();
        for &index in indexes {
            let base = index * self.cx.geometry.chunk_size();
            let block = |at: u64| (at.saturating_sub(base).min(self.cx.geometry.chunk_size()) / BLOCK_BYTES) as u32;
            let holes = BlockSet::of(block(range.start)..block(range.end));
            slots.push((self.editor.slot_to_cut(node, index, &holes).await?, holes));
        }
        let (chunks, mut flushing) = (Vec::from_iter(slots.iter().map(|(edit, _)| edit.slot.own.clone())), Vec::new());
        for own in &chunks {
            flushing.push(own.flushing().await);
        }
        let mut batch = self.cx.meta.begin();
        for ((edit, holes), own) in slots.iter_mut().zip(&flushing) {
            let (state, before) = (&mut *node.state.lock(), edit.slot.count());
            self.store.editor.cut(&mut batch, own, holes);
            self.editor.unshare(&mut batch, edit, holes, state.inode.copies);
            state.recount(before, edit.slot.count());
            if state.inode.is_mapped && state.chunk_blocks.is_some() {
                state.note_moved();
            }
        }
        also(&mut batch);
        Ok(())
    }
}
