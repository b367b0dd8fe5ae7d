//! Which chunks a file has.
//!
//! A slot with no row in the table has just the chunk of generation 0 that is named after it, unless that is frozen: a
//! frozen chunk is reached only through rows. So a file that was never cloned needs no rows, and no look at them.

use super::map_rows::MapRows;
use super::node::Node;
use super::slot::Slot;
use crate::blocks::BlockSet;
use crate::disk::{Fault, Outcome};
use crate::ids::{ChunkKey, Epoch, SlotId};
use crate::meta::{CHUNKS, ChunkRecord, MAPS, SAVED_SLOTS, Shares};
use crate::store::{Chunk, Context, Store};
use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

/// Set in the generation of a chunk that a merge writes. Writers take the others, so the two never pick the same.
const MERGED: u16 = 1 << 15;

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
    rows: Arc<MapRows>,
    no_shares: Arc<Shares>,
}

impl ChunkMap {
    pub(super) fn new(cx: &Arc<Context>, store: &Arc<Store>, rows: &Arc<MapRows>) -> Arc<Self> {
        Arc::new(Self { cx: cx.clone(), store: store.clone(), rows: rows.clone(), no_shares: Arc::default() })
    }

    /// It stays true for as long as the live node is held exclusively.
    pub(super) async fn slot(&self, node: &Node, slot: u64) -> Outcome<Slot> {
        let id = SlotId { ino: node.ino, slot };
        if node.read(|inode| inode.is_mapped) {
            return Box::pin(self.mapped_slot(id)).await;
        }
        let own = self.store.chunks.get(ChunkKey::in_generation(id.ino, slot, 0)).await?;
        Ok(Slot { id, own, shares: self.no_shares.clone(), logged: None })
    }

    pub(super) async fn mapped_slot(&self, id: SlotId) -> Outcome<Slot> {
        if let Some(snapshot) = id.ino.snapshot() {
            // No chunk is named after such an inode, so one blank serves all its slots.
            let own = self.store.chunks.get(ChunkKey::in_generation(id.ino, 0, 0)).await?;
            return Ok(Slot { id, own, shares: self.rows.seen_by(snapshot, id.origin()).await?, logged: None });
        }
        let row = self.rows.get(id).await?;
        let logged = row.as_ref().map(|(generation, _)| *generation);
        let own = self.store.chunks.get(ChunkKey::in_generation(id.ino, id.slot, logged.unwrap_or(0))).await?;
        let own = if own.is_frozen() { self.successor(own.key).await? } else { own };
        Ok(Slot { id, own, shares: row.map_or_else(|| self.no_shares.clone(), |(_, shares)| shares), logged })
    }

    /// A blank chunk to take the writes of the slot that `own` is named after.
    pub(super) async fn successor(&self, own: ChunkKey) -> Outcome<Arc<Chunk>> {
        self.unused_chunk(own, 0).await
    }

    /// A blank chunk to merge that slot into.
    pub(super) async fn merge_target(&self, own: ChunkKey) -> Outcome<Arc<Chunk>> {
        self.unused_chunk(own, MERGED).await
    }

    async fn unused_chunk(&self, own: ChunkKey, kind: u16) -> Outcome<Arc<Chunk>> {
        // A file that is shared and rewritten again and again has taken long runs of generations.
        let leap = fastrand::u16(..);
        for step in [1].into_iter().chain((0..MERGED).map(|step| step.wrapping_add(leap))) {
            let key =
                ChunkKey::in_generation(own.ino, own.slot(), own.generation().wrapping_add(step) & !MERGED | kind);
            let chunk = self.store.chunks.get(key).await?;
            if key != own && chunk.record().is_none() {
                return Ok(chunk);
            }
        }
        Err(Fault::NoSpace)
    }

    /// The first `most` slots in a range that may have blocks, recorded or not.
    pub(super) async fn used_slots(&self, node: &Node, range: Range<u64>, most: usize) -> Outcome<Vec<u64>> {
        let (ino, meta) = (node.ino.origin(), &*self.cx.meta);
        let (start, mut found) = (SlotId { ino, slot: range.start }, Lowest { slots: BTreeSet::new(), range, most });
        node.state.lock().touched.range(found.range.clone()).all(|(slot, _)| found.add(*slot));
        let is_past = node.ino.snapshot().is_some();
        // Blocks pass from a slot's own chunk to its row, and from there to a saved row. Nothing stops that under a
        // snapshot's reader, who must therefore look in this order.
        if is_past {
            let mut rows = CHUNKS.scan_under(meta, ino).starting_at(ChunkKey::in_generation(ino, start.slot, 0));
            while rows.next_key().await?.is_some_and(|key| key.generation() == 0 && found.add(key.slot())) {}
        }
        if node.read(|inode| inode.is_mapped) {
            let mut rows = MAPS.scan_under(meta, ino).starting_at(start);
            while rows.next_key().await?.is_some_and(|id| found.add(id.slot)) {}
        }
        if is_past {
            let mut rows = SAVED_SLOTS.scan(meta).starting_at((start, Epoch(0)));
            while rows.next_key().await?.is_some_and(|(id, _)| id.ino == ino && found.add(id.slot)) {}
        } else {
            let mut rows = CHUNKS.scan_under(meta, ino).starting_at(ChunkKey::in_generation(ino, start.slot, 0));
            while let Some((key, record)) = rows.next_or_invalid().await?
                && key.generation() == 0
                && found.range.contains(&key.slot())
            {
                if !record.is_ok_and(|record| record.references.is_some()) {
                    found.add(key.slot());
                }
            }
        }
        Ok(found.slots.into_iter().collect())
    }

    /// How many blocks hold a file's data.
    pub(super) async fn count_blocks(&self, node: &Node) -> Outcome<u64> {
        let mut count = 0;
        for slot in self.used_slots(node, 0..u64::MAX, usize::MAX).await? {
            count += u64::from(self.slot(node, slot).await?.blocks().count());
        }
        Ok(count)
    }

    /// In the order of their slots.
    pub async fn chunks_of(&self, node: &Node) -> Outcome<Vec<FileChunk>> {
        let (meta, mut chunks, mut shares) = (&*self.cx.meta, Vec::new(), Vec::new());
        let mut add = |slot, given: &Shares| shares.extend(given.iter().map(|(key, it)| (slot, key, it.clone())));
        let (body, is_mapped) = node.read(|inode| (inode.body, inode.is_mapped));
        if let Some((pack, run)) = body.place_in_pack() {
            add(0, &Shares::of(pack, &BlockSet::of(run), Epoch(0)));
        }
        if node.ino.snapshot().is_some() {
            for slot in self.used_slots(node, 0..u64::MAX, usize::MAX).await? {
                add(slot, &self.slot(node, slot).await?.shares);
            }
        } else if is_mapped {
            MAPS.scan_under(meta, node.ino).all().await?.iter().for_each(|(id, mapping)| add(id.slot, &mapping.shares));
        }
        for (key, record) in CHUNKS.scan_under(meta, node.ino).all().await? {
            let blocks = record.occupied();
            chunks.extend(record.references.is_none().then(|| FileChunk { slot: key.slot(), key, record, blocks }));
        }
        for (slot, key, blocks) in shares {
            chunks.extend(CHUNKS.get(meta, key).await?.map(|record| FileChunk { slot, key, record, blocks }));
        }
        chunks.sort_by_key(|chunk| chunk.slot);
        Ok(chunks)
    }
}

/// The lowest `most` slots in a range, out of several rising runs of them.
struct Lowest {
    slots: BTreeSet<u64>,
    /// It ends sooner once there are enough. Or each look for the next slot of a clone's source would pass over all its
    /// frozen chunks.
    range: Range<u64>,
    most: usize,
}

impl Lowest {
    /// Returns whether later slots of this run can still count.
    fn add(&mut self, slot: u64) -> bool {
        let counts = self.range.contains(&slot);
        if counts && self.slots.insert(slot) && self.slots.len() > self.most {
            self.slots.pop_last();
        }
        if self.slots.len() == self.most {
            self.range.end = self.slots.last().copied().unwrap_or(0);
        }
        counts
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lowest_slots_of_several_runs_are_kept() {
        let mut lowest = Lowest { slots: BTreeSet::new(), range: 2..50, most: 3 };
        let mut taken = |run: &[u64]| run.iter().take_while(|slot| lowest.add(**slot)).count();
        assert_eq!([taken(&[10, 20, 30, 40]), taken(&[5, 10, 25, 26]), taken(&[60])], [3, 2, 0]);
        assert_eq!(Vec::from_iter(lowest.slots), [5, 10, 20]);
    }
}
