//! Which chunks a file has.
//!
//! A slot with no row in the table has just the chunk of generation 0 that is named after it, unless that is frozen: a
//! frozen chunk is reached only through rows. So a file that was never cloned needs no rows, and no look at them.

use super::node::{Node, Writing};
use super::slot::{Share, Slot};
use crate::blocks::BlockSet;
use crate::disk::{Fault, Outcome};
use crate::ids::{ChunkKey, Ino, SlotId};
use crate::meta::{Batch, Body, CHUNKS, ChunkRecord, MAPS, Reference};
use crate::store::{Chunk, Context, Store};
use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

/// A recorded chunk that holds some of a file's bytes.
pub struct FileChunk {
    pub slot: u64,
    pub key: ChunkKey,
    pub record: ChunkRecord,
    /// Those of its blocks that are the file's.
    pub blocks: BlockSet,
}

pub struct ChunkMap {
    cx: Arc<Context>,
    store: Arc<Store>,
}

impl ChunkMap {
    pub fn new(cx: &Arc<Context>, store: &Arc<Store>) -> Arc<Self> {
        Arc::new(Self { cx: cx.clone(), store: store.clone() })
    }

    /// It stays true for as long as the node is held exclusively.
    pub(super) async fn slot(&self, node: &Node, slot: u64) -> Outcome<Slot> {
        let id = SlotId { ino: node.ino, slot };
        if node.read(|inode| inode.is_mapped) {
            return Box::pin(self.mapped_slot(id)).await;
        }
        let own = self.store.chunks.get(ChunkKey::in_generation(id.ino, slot, 0)).await?;
        Ok(Slot { id, own, shares: Vec::new(), logged: None })
    }

    pub(super) async fn mapped_slot(&self, id: SlotId) -> Outcome<Slot> {
        // Mending puts such a row back a part at a time.
        if MAPS.has_lost_row(&self.cx.meta.lost(), id) {
            return Err(Fault::Corrupt);
        }
        let row = MAPS.get(&self.cx.meta, id).await?;
        let (logged, mapping, mut shares) =
            (row.as_ref().map(|row| row.generation), row.unwrap_or_default(), Vec::new());
        for (key, blocks) in mapping.shares {
            shares.push(Share { chunk: self.store.chunks.get(key).await?, blocks });
        }
        let own = self.store.chunks.get(ChunkKey::in_generation(id.ino, id.slot, mapping.generation)).await?;
        let own = if own.is_frozen() { self.unused_chunk(own.key).await? } else { own };
        Ok(Slot { id, own, shares, logged })
    }

    /// A blank chunk for the slot that `taken` is named after.
    pub(super) async fn unused_chunk(&self, taken: ChunkKey) -> Outcome<Arc<Chunk>> {
        // A file that is cloned and rewritten again and again has taken long runs of generations.
        let leap = fastrand::u16(..);
        for step in [1].into_iter().chain((0..=u16::MAX).map(|step| step.wrapping_add(leap))) {
            let key = ChunkKey::in_generation(taken.ino, taken.slot(), taken.generation().wrapping_add(step));
            let chunk = self.store.chunks.get(key).await?;
            if chunk.record().is_none() {
                return Ok(chunk);
            }
        }
        Err(Fault::NoSpace)
    }

    /// A slot whose own chunk may be written: the table names that chunk before it can have a record.
    pub(super) async fn slot_to_write(&self, node: &Writing<'_>, slot: u64) -> Outcome<Slot> {
        let slot = self.slot(node, slot).await?;
        let copies = node.read(|inode| inode.copies);
        // A file that is alone with its old chunk again goes back to writing it in place.
        if let [Share { chunk, blocks }] = &slot.shares[..]
            && (chunk.key.ino, chunk.key.slot()) == (slot.id.ino, slot.id.slot)
            && slot.is_own_unused()
        {
            let (mut batch, reference) = (self.cx.meta.begin(), Reference { blocks: blocks.clone(), copies });
            if self.store.sharing.thaw(&mut batch, chunk, slot.id, &reference) {
                return Ok(log(&mut batch, Slot { own: chunk.clone(), shares: Vec::new(), ..slot.clone() }));
            }
        }
        let generation = slot.own.key.generation();
        if slot.logged.unwrap_or(0) == generation {
            return Ok(slot);
        }
        MAPS.put(&mut self.cx.meta.begin(), slot.id, &slot.mapping());
        Ok(Slot { logged: Some(generation), ..slot })
    }

    /// Makes `old` into `new`, and keeps the frozen chunks' references in step. `copies` is what the file asks for.
    pub(super) fn replace(&self, batch: &mut Batch<'_>, old: &Slot, new: Slot, copies: u8) -> Slot {
        for Share { chunk, blocks } in &new.shares {
            let reference = Reference { blocks: blocks.clone(), copies };
            self.store.sharing.refer(batch, chunk, old.id, old.share_of(chunk), Some(&reference));
        }
        for Share { chunk, blocks } in old.shares.iter().filter(|share| new.share_of(&share.chunk).is_none()) {
            self.store.sharing.refer(batch, chunk, old.id, Some(blocks), None);
        }
        log(batch, new)
    }

    /// Has a slot stop using these blocks of its shares.
    pub(super) fn unshare(&self, batch: &mut Batch<'_>, slot: &Slot, blocks: &BlockSet, copies: u8) -> Slot {
        self.replace(batch, slot, Slot { shares: slot.shares_without(blocks), ..slot.clone() }, copies)
    }

    /// The first `most` slots in a range that may have blocks, recorded or not.
    pub(super) async fn used_slots(&self, node: &Node, mut range: Range<u64>, most: usize) -> Outcome<Vec<u64>> {
        let (ino, meta) = (node.ino, &*self.cx.meta);
        let mut slots: BTreeSet<u64> =
            node.state.lock().touched.range(range.clone()).map(|(slot, _)| *slot).take(most).collect();
        if node.read(|inode| inode.is_mapped) {
            let (mut rows, mut found) = (MAPS.scan_under(meta, ino).starting_at(SlotId { ino, slot: range.start }), 0);
            while let Some(id) = rows.next_key().await?.filter(|id| id.slot < range.end) {
                slots.insert(id.slot);
                found += 1;
                // Or each look for the next slot of a clone's source would pass over all its frozen chunks.
                range.end = if found == most { id.slot } else { range.end };
            }
        }
        let (mut rows, mut found) =
            (CHUNKS.scan_under(meta, ino).starting_at(ChunkKey::in_generation(ino, range.start, 0)), 0);
        while found < most
            && let Some((key, record)) = rows.next_or_invalid().await?
            && key.generation() == 0
            && key.slot() < range.end
        {
            if !record.is_ok_and(|record| record.references.is_some()) {
                slots.insert(key.slot());
                found += 1;
            }
        }
        Ok(slots.into_iter().take(most).collect())
    }

    /// In the order of their slots.
    pub async fn chunks_of(&self, node: &Node) -> Outcome<Vec<FileChunk>> {
        let (meta, mut chunks, mut shares) = (&*self.cx.meta, Vec::new(), Vec::new());
        if let Body::Packed { pack, first, blocks, .. } = node.read(|inode| inode.body) {
            shares.push((0, ChunkKey { ino: Ino::PACKS, index: pack }, BlockSet::of(first..first + blocks)));
        }
        for (key, record) in CHUNKS.scan_under(meta, node.ino).all().await? {
            let blocks = record.blocks.clone().with(&record.reserved);
            chunks.extend(record.references.is_none().then(|| FileChunk { slot: key.slot(), key, record, blocks }));
        }
        if node.read(|inode| inode.is_mapped) {
            for (id, mapping) in MAPS.scan_under(meta, node.ino).all().await? {
                shares.extend(mapping.shares.into_iter().map(|(key, blocks)| (id.slot, key, blocks)));
            }
        }
        for (slot, key, blocks) in shares {
            chunks.extend(CHUNKS.get(meta, key).await?.map(|record| FileChunk { slot, key, record, blocks }));
        }
        chunks.sort_by_key(|chunk| chunk.slot);
        Ok(chunks)
    }
}

/// Writes a slot's row, or deletes it if it would say nothing.
fn log(batch: &mut Batch<'_>, slot: Slot) -> Slot {
    let has_row = !slot.shares.is_empty() || (slot.own.key.generation() != 0 && !slot.is_own_unused());
    if has_row {
        MAPS.put(batch, slot.id, &slot.mapping());
    } else if slot.logged.is_some() {
        MAPS.delete(batch, slot.id);
    }
    Slot { logged: has_row.then(|| slot.own.key.generation()), ..slot }
}
