//! Copying whole slots from one file to another, by having both share their chunks.
//!
//! Both files are published first, so that only durable blocks are shared and the target's size covers nothing that is
//! not. Then one batch freezes the source's chunks and gives them to the target, in the place of what that had.

use super::map::ChunkMap;
use super::node::{Exclusive, Node};
use super::publish::Publisher;
use super::room::Room;
use super::slot::{Share, Slot};
use super::small::SmallFiles;
use super::write::FileWriter;
use crate::blocks::BlockSet;
use crate::disk::{Feature, Outcome};
use crate::meta::Batch;
use crate::store::{Chunk, Context, Flushing, Store};
use std::collections::BTreeSet;
use std::sync::Arc;

/// Slots with data that one batch takes on.
const SLOTS_AT_ONCE: usize = 256;
/// Each clone of a slot that has been written since the last adds a share, and a read may have to ask them all.
const MOST_SHARES: usize = 8;

/// What to copy, in bytes.
#[derive(Clone, Copy, Debug)]
pub struct Span {
    pub from: u64,
    pub to: u64,
    pub len: u64,
}

impl Span {
    /// How many of its bytes are in slots that it replaces whole. A last part counts if both files end with it.
    fn in_whole_slots(self, chunk_size: u64, source_size: u64, target_size: u64) -> u64 {
        let len = self.len.min(source_size.saturating_sub(self.from));
        match self.from.is_multiple_of(chunk_size) && self.to.is_multiple_of(chunk_size) {
            true if self.from + len == source_size && self.to + len >= target_size => len,
            true => len / chunk_size * chunk_size,
            false => 0,
        }
    }
}

struct Pair {
    source: Slot,
    target: Slot,
    /// The source's next own chunk, if the one that it has is to be frozen.
    successor: Option<Arc<Chunk>>,
}

/// Whether `fallocate` has promised it room that it has not used. Sharing would drop that promise.
fn has_reservation(slot: &Slot) -> bool {
    !slot.own.blocks().contains(&slot.own.occupied()[0])
}

/// A chunk with fewer copies than the target asks for is not shared, since `fsync` must leave the target with all.
fn can_share(source: &Slot, target: &Slot, copies: u8) -> bool {
    let own = (!source.is_own_blank()).then_some(&source.own);
    let mut chunks = source.shares.iter().map(|share| &share.chunk).chain(own);
    chunks.clone().count() <= MOST_SHARES
        && chunks.all(|chunk| {
            chunk.record().is_some_and(|record| usize::from(record.wanted).min(record.copies.len()) >= copies.into())
        })
        && !has_reservation(source)
        && !has_reservation(target)
}

pub struct Cloner {
    cx: Arc<Context>,
    store: Arc<Store>,
    map: Arc<ChunkMap>,
    publisher: Arc<Publisher>,
    room: Arc<Room>,
    small: Arc<SmallFiles>,
    writer: Arc<FileWriter>,
}

impl Cloner {
    pub fn new(
        cx: &Arc<Context>,
        store: &Arc<Store>,
        map: &Arc<ChunkMap>,
        publisher: &Arc<Publisher>,
        room: &Arc<Room>,
        small: &Arc<SmallFiles>,
        writer: &Arc<FileWriter>,
    ) -> Arc<Self> {
        let (cx, store, map, publisher) = (cx.clone(), store.clone(), map.clone(), publisher.clone());
        Arc::new(Self { cx, store, map, publisher, room: room.clone(), small: small.clone(), writer: writer.clone() })
    }

    /// Copies the start of a span. Returns how many bytes, which is 0 if the first slot cannot be shared.
    pub async fn clone_some(&self, source: &Arc<Node>, target: &Arc<Node>, span: Span) -> Outcome<u64> {
        if self.shareable(source, target, span) == 0 {
            return Ok(0);
        }
        self.cx.meta.admit().await?;
        self.room.refuse_while_starved().await?;
        self.room.require_metadata_room().await?;
        self.cx.members.start_using(Feature::Clones).await?;
        if source.ino == target.ino {
            let both = source.exclusive().await;
            return self.clone_locked(&both, &both, span).await;
        }
        // In the order of their numbers, or two clones in opposite directions could wait for each other.
        let first = if source.ino < target.ino { source } else { target }.exclusive().await;
        let second = if source.ino < target.ino { target } else { source }.exclusive().await;
        let (source, target) = if source.ino < target.ino { (&first, &second) } else { (&second, &first) };
        self.clone_locked(source, target, span).await
    }

    fn shareable(&self, source: &Node, target: &Node, span: Span) -> u64 {
        let target_size = target.state.lock().size;
        let state = source.state.lock();
        let overlaps = source.ino == target.ino && span.from.abs_diff(span.to) < span.len;
        if overlaps || state.chunk_blocks.is_none() || state.has_lost_holes {
            return 0;
        }
        span.in_whole_slots(self.cx.geometry.chunk_size(), state.size, target_size)
    }

    async fn clone_locked(&self, source: &Exclusive<'_>, target: &Exclusive<'_>, span: Span) -> Outcome<u64> {
        let len = self.shareable(source, target, span);
        if len == 0 {
            return Ok(0);
        }
        self.small.move_to_chunks(target).await?;
        if span.to > target.state.lock().size {
            self.writer.zero_tail(target).await?;
        }
        self.publisher.publish_exclusively(source).await?;
        self.publisher.publish_exclusively(target).await?;

        let (pairs, len) = self.pair_slots(source, target, Span { len, ..span }).await?;
        if len == 0 {
            return Ok(0);
        }
        let mut replaced = Vec::new();
        for pair in &pairs {
            replaced.push(pair.target.own.flushing().await);
        }
        let mut batch = self.cx.meta.begin();
        for (pair, replaced) in pairs.iter().zip(&replaced) {
            self.share(&mut batch, source, target, pair, replaced);
        }
        for (node, is_target) in [(source, false), (target, true)] {
            let state = &mut *node.state.lock();
            if is_target {
                state.size = state.size.max(span.to + len);
                state.inode.size = state.size;
                state.touch();
            }
            state.inode.is_mapped = true;
            state.note_moved();
            state.log(&mut batch, node.ino);
        }
        Ok(len)
    }

    /// The slots at the start of a span that either file uses, and how many of its bytes they account for.
    async fn pair_slots(
        &self,
        source: &Exclusive<'_>,
        target: &Exclusive<'_>,
        span: Span,
    ) -> Outcome<(Vec<Pair>, u64)> {
        let chunk_size = self.cx.geometry.chunk_size();
        let (from, to, mut count) = (span.from / chunk_size, span.to / chunk_size, span.len.div_ceil(chunk_size));
        let mut used = BTreeSet::new();
        for (node, first) in [(source, from), (target, to)] {
            let slots = self.map.used_slots(node, first..first + count, SLOTS_AT_ONCE + 1).await?;
            count = slots.get(SLOTS_AT_ONCE).map_or(count, |beyond| beyond - first);
            used.extend(slots.into_iter().map(|slot| slot - first));
        }
        let (mut pairs, copies) = (Vec::new(), target.read(|inode| inode.copies));
        for number in used.range(..count).copied().collect::<Vec<_>>() {
            let (source, target) =
                (self.map.slot(source, from + number).await?, self.map.slot(target, to + number).await?);
            if !can_share(&source, &target, copies) {
                count = number;
                break;
            }
            let successor =
                if source.is_own_blank() { None } else { Some(self.map.unused_chunk(source.own.key).await?) };
            pairs.push(Pair { source, target, successor });
        }
        Ok((pairs, span.len.min(count * chunk_size)))
    }

    fn share(&self, batch: &mut Batch<'_>, source: &Node, target: &Node, pair: &Pair, replaced: &Flushing<'_>) {
        let mut shares = pair.source.shares.clone();
        if let Some(own) = pair.successor.clone() {
            shares.push(Share { chunk: pair.source.own.clone(), blocks: pair.source.own.blocks() });
            let frozen = Slot { own, shares: shares.clone(), ..pair.source.clone() };
            self.map.replace(batch, &pair.source, frozen, source.read(|inode| inode.copies));
        }
        let (state, before) = (&mut *target.state.lock(), pair.target.count());
        self.store.editor.cut(batch, replaced, &BlockSet::of(0..self.cx.geometry.blocks()));
        let clone = self.map.replace(batch, &pair.target, Slot { shares, ..pair.target.clone() }, state.inode.copies);
        state.recount(before, clone.count());
        // Under the same lock as the cut, or a read could take the blank chunk for the contents.
        state.inode.is_mapped = true;
        state.note_moved();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_slots_that_are_replaced_whole_are_shared() {
        let shared = |from, to, len, target_size| Span { from, to, len }.in_whole_slots(10, 35, target_size);
        assert_eq!([shared(0, 0, 99, 0), shared(10, 40, 25, 65), shared(0, 0, 34, 0)], [35, 25, 30]);
        // The target's bytes behind the copy share a slot with its last part.
        assert_eq!([shared(0, 0, 35, 36), shared(30, 0, 5, 6)], [30, 0]);
        assert_eq!([shared(1, 0, 30, 0), shared(0, 1, 30, 0), shared(40, 0, 10, 0)], [0, 0, 0]);
    }
}
