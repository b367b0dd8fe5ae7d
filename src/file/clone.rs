//! Copying whole slots from one file to another, by having both share their chunks.
//!
//! Both files are published first, so that only durable blocks are shared and the target's size covers nothing that is
//! not. Then one batch freezes the source's chunks and gives them to the target, in the place of what that had.
//!
//! A file in a snapshot may be read from the own chunks of the live file that it is a version of. So that one is locked
//! and frozen in its place.

use super::map::ChunkMap;
use super::map_edit::{Edit, MapEditor};
use super::node::{Exclusive, Node};
use super::nodes::Nodes;
use super::publish::Publisher;
use super::room::Room;
use super::slot::Slot;
use super::small::SmallFiles;
use super::write::FileWriter;
use crate::blocks::BlockSet;
use crate::disk::{Fault, Feature, Outcome};
use crate::meta::{Batch, Shares};
use crate::store::{Context, Flushing, Store};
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

/// Which slots a clone shares.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Terms {
    /// Those for which that is as good as a copy. It stops before any other.
    LikeCopy,
    /// All, since the caller cannot copy.
    All,
}

/// A clone that is under way, with its locks.
struct Job<'a> {
    source: &'a Node,
    /// The source, or for one in a snapshot, the live file if there still is one.
    holder: Option<&'a Exclusive<'a>>,
    target: &'a Exclusive<'a>,
    terms: Terms,
}

pub struct Cloner {
    cx: Arc<Context>,
    store: Arc<Store>,
    nodes: Arc<Nodes>,
    map: Arc<ChunkMap>,
    editor: Arc<MapEditor>,
    publisher: Arc<Publisher>,
    room: Arc<Room>,
    small: Arc<SmallFiles>,
    writer: Arc<FileWriter>,
}

impl Cloner {
    #[expect(clippy::too_many_arguments, reason = "they are the parts that it may call")]
    pub fn new(
        cx: &Arc<Context>,
        store: &Arc<Store>,
        nodes: &Arc<Nodes>,
        map: &Arc<ChunkMap>,
        editor: &Arc<MapEditor>,
        publisher: &Arc<Publisher>,
        room: &Arc<Room>,
        small: &Arc<SmallFiles>,
        writer: &Arc<FileWriter>,
    ) -> Arc<Self> {
        let (cx, store, nodes, map, editor) = (cx.clone(), store.clone(), nodes.clone(), map.clone(), editor.clone());
        let (publisher, room, small, writer) = (publisher.clone(), room.clone(), small.clone(), writer.clone());
        Arc::new(Self { cx, store, nodes, map, editor, publisher, room, small, writer })
    }

    /// Copies the start of a span. Returns how many bytes, which is 0 if the first slot cannot be shared.
    pub async fn clone_some(&self, source: &Arc<Node>, target: &Arc<Node>, span: Span) -> Outcome<u64> {
        self.clone_on_terms(source, target, span, Terms::LikeCopy).await
    }

    pub(super) async fn clone_on_terms(
        &self,
        source: &Node,
        target: &Arc<Node>,
        span: Span,
        terms: Terms,
    ) -> Outcome<u64> {
        if self.shareable(source, target, span, terms) == 0 {
            return Ok(0);
        }
        self.cx.meta.admit().await?;
        self.room.refuse_while_starved().await?;
        self.room.require_metadata_room().await?;
        self.cx.members.start_using(&[Feature::Clones]).await?;
        let other = self.nodes.get_if_any(source.ino.origin()).await?.filter(|holder| holder.ino != target.ino);
        // In the order of their numbers, or two clones in opposite directions could wait for each other.
        let (mut lower, mut higher) = (None, None);
        if let Some(other) = other.as_ref().filter(|other| other.ino < target.ino) {
            lower = Some(other.exclusive().await);
        }
        let target = &target.exclusive().await;
        if let Some(other) = other.as_ref().filter(|other| other.ino > target.ino) {
            higher = Some(other.exclusive().await);
        }
        let holder = if source.ino.origin() == target.ino { Some(target) } else { lower.as_ref().or(higher.as_ref()) };
        self.clone_locked(&Job { source, holder, target, terms }, span).await
    }

    fn shareable(&self, source: &Node, target: &Node, span: Span, terms: Terms) -> u64 {
        let target_size = target.state.lock().size;
        let state = source.state.lock();
        let overlaps = source.ino == target.ino && span.from.abs_diff(span.to) < span.len;
        if overlaps || state.chunk_blocks.is_none() || (state.inode.has_lost_holes && terms == Terms::LikeCopy) {
            return 0;
        }
        span.in_whole_slots(self.cx.geometry.chunk_size(), state.size, target_size)
    }

    async fn clone_locked(&self, job: &Job<'_>, span: Span) -> Outcome<u64> {
        let (len, target) = (self.shareable(job.source, job.target, span, job.terms), job.target);
        if len == 0 {
            return Ok(0);
        }
        self.small.move_to_chunks(target).await?;
        if span.to > target.state.lock().size {
            self.writer.zero_tail(target).await?;
        }
        if let Some(source) = job.holder.filter(|holder| holder.ino == job.source.ino) {
            self.publisher.publish_exclusively(source).await?;
        }
        self.publisher.publish_exclusively(target).await?;

        let (mut pairs, len) = self.pair_slots(job, Span { len, ..span }).await?;
        if len == 0 {
            return Ok(0);
        }
        let (chunks, mut replaced) = (Vec::from_iter(pairs.iter().map(|(_, edit)| edit.slot.own.clone())), Vec::new());
        for own in &chunks {
            replaced.push(own.flushing().await);
        }
        let mut batch = self.cx.meta.begin();
        if job.source.ino.snapshot().is_some_and(|snapshot| !batch.timeline().has(snapshot)) {
            return Err(Fault::NoSuchInode);
        }
        for ((shares, edit), replaced) in pairs.iter_mut().zip(&replaced) {
            self.share(&mut batch, target, shares, edit, replaced);
        }
        let state = &mut *target.state.lock();
        state.size = state.size.max(span.to + len);
        (state.inode.size, state.inode.is_mapped) = (state.size, true);
        state.touch();
        state.note_moved();
        state.log(&mut batch, target.ino);
        Ok(len)
    }

    /// For the slots at the start of a span that either file uses: what the source has, frozen, and the target's slot. Also
    /// how many of the span's bytes they account for.
    async fn pair_slots(&self, job: &Job<'_>, span: Span) -> Outcome<(Vec<(Shares, Edit)>, u64)> {
        let chunk_size = self.cx.geometry.chunk_size();
        let (from, to, mut count) = (span.from / chunk_size, span.to / chunk_size, span.len.div_ceil(chunk_size));
        let mut used = BTreeSet::new();
        for (node, first) in [(job.source, from), (job.target, to)] {
            let slots = self.map.used_slots(node, first..first + count, SLOTS_AT_ONCE + 1).await?;
            count = slots.get(SLOTS_AT_ONCE).map_or(count, |beyond| beyond - first);
            used.extend(slots.into_iter().map(|slot| slot - first));
        }
        let (mut sources, copies) = (Vec::new(), job.target.read(|inode| inode.copies));
        for number in used.range(..count).copied().collect::<Vec<_>>() {
            let source = self.map.slot(job.source, from + number).await?;
            if job.terms == Terms::LikeCopy
                && !self.can_share(&source, &self.map.slot(job.target, to + number).await?, copies).await?
            {
                count = number;
                break;
            }
            let layers = source.layers();
            if let Some(holder) = job.holder {
                let live = self.map.slot(holder, from + number).await?;
                if layers.from_chunk(live.own.key).is_some() {
                    self.editor.freeze(holder, live, &BlockSet::default()).await?;
                }
            }
            sources.push((number, layers));
        }
        // Only now, since the target may be the file whose slots have just been frozen.
        let (mut pairs, whole) = (Vec::new(), BlockSet::of(0..self.cx.geometry.blocks()));
        for (number, shares) in sources {
            let mut edit = self.editor.slot_to_cut(job.target, to + number, &whole).await?;
            self.editor.load(&mut edit.chunks, &shares).await?;
            pairs.push((shares, edit));
        }
        Ok((pairs, span.len.min(count * chunk_size)))
    }

    /// A chunk with fewer copies than the target asks for is not shared, since `fsync` must leave the target with all. Nor
    /// is a slot with room that `fallocate` has promised, since sharing would drop that promise.
    async fn can_share(&self, source: &Slot, target: &Slot, copies: u8) -> Outcome<bool> {
        let layers = source.layers();
        let mut can_share = source.reservation().is_empty()
            && target.reservation().is_empty()
            && (layers.iter().len() <= MOST_SHARES || source.id.ino.snapshot().is_some());
        for (key, _) in layers.iter() {
            let record = self.store.chunks.get(key).await?.record();
            can_share &=
                record.is_some_and(|record| usize::from(record.wanted).min(record.copies.len()) >= copies.into());
        }
        Ok(can_share)
    }

    fn share(&self, batch: &mut Batch<'_>, target: &Node, shares: &Shares, edit: &mut Edit, replaced: &Flushing<'_>) {
        let (state, before) = (&mut *target.state.lock(), edit.slot.count());
        let (whole, now) = (BlockSet::of(0..self.cx.geometry.blocks()), batch.timeline().now());
        self.store.editor.cut(batch, replaced, &whole);
        self.editor.unshare(batch, edit, &whole, state.inode.copies);
        self.editor.replace(batch, edit, shares.clone().born_in(now), state.inode.copies);
        state.recount(before, edit.slot.count());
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
