//! A file's size, holes and reservations.

use super::chunk::Chunk;
use super::{Node, Pool};
use crate::blocks::{BlockSet, Run};
use crate::disk::{Fault, Geometry, Lane, Outcome};
use crate::ids::ChunkKey;
use crate::io::BLOCK;
use crate::meta::{Body, Row, Transaction};
use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

/// Chunks that one transaction cuts. A longer cut goes from the end, in steps.
const CUT_AT_ONCE: usize = 4096;
const RESERVE_AT_ONCE: usize = 64;
const BLOCK_BYTES: u64 = BLOCK as u64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Seek {
    Data,
    Hole,
}

impl Pool {
    /// The first `most` of a file's chunks in a range, recorded or not.
    pub(super) async fn chunk_indexes(&self, node: &Node, range: Range<u64>, most: usize) -> Outcome<Vec<u64>> {
        let mut indexes: BTreeSet<u64> =
            node.state.lock().touched.range(range.clone()).map(|(index, _)| *index).take(most).collect();
        let first = Row::Chunk.chunk(ChunkKey { ino: node.ino, index: range.start });
        let mut rows = self.meta.scan(Row::Chunk.of(node.ino)).starting_at(first);
        for _ in 0..most {
            match rows.next().await?.map(|(key, _)| key.last_chunk()).transpose()? {
                Some(key) if key.index < range.end => indexes.insert(key.index),
                _ => break,
            };
        }
        Ok(indexes.into_iter().take(most).collect())
    }

    pub async fn truncate(self: &Arc<Self>, node: &Arc<Node>, size: u64) -> Outcome {
        self.meta.admit().await?;
        let (_publishing, _writing) = (node.publishing.lock().await, node.writing.lock().await);
        self.resize(node, size).await?;
        node.state.lock().touch();
        self.publish_later(node);
        Ok(())
    }

    /// The caller holds both of the file's locks.
    pub(super) async fn resize(self: &Arc<Self>, node: &Arc<Node>, size: u64) -> Outcome {
        let (old_size, is_chunked) = {
            let state = node.state.lock();
            (state.size, state.chunk_blocks.is_some())
        };
        if size > old_size {
            if is_chunked {
                self.zero_tail(node).await?;
            }
            node.state.lock().size = size;
            return Ok(());
        }
        let chunk_size = self.geometry.chunk_size();
        let indexes = if is_chunked {
            self.chunk_indexes(node, size / chunk_size..u64::MAX, usize::MAX).await?
        } else {
            Vec::new()
        };
        let mut steps = indexes.chunks(CUT_AT_ONCE);
        let last_step = steps.next().unwrap_or(&[]);
        for step in steps.rev() {
            self.shorten(node, step, old_size.min(step[0] * chunk_size)).await?;
            self.meta.admit().await?;
        }
        self.shorten(node, last_step, size).await
    }

    async fn shorten(self: &Arc<Self>, node: &Arc<Node>, indexes: &[u64], size: u64) -> Outcome {
        self.cut_chunks(node, indexes, size.next_multiple_of(BLOCK_BYTES)..u64::MAX, |transaction| {
            let state = &mut *node.state.lock();
            (state.size, state.inode.size) = (size, state.inode.size.min(size));
            if let Body::Inline { len } | Body::Packed { len, .. } = &mut state.inode.body {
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
                self.replace_body(transaction, node.ino, state, Body::Empty);
                (state.chunk_blocks, state.failure, state.has_lost_holes) = (None, None, false);
                state.touched.clear();
                self.clear_damage(transaction, node.ino);
                self.note_stored(transaction, node.ino, state);
            }
            state.log(transaction, node.ino);
        })
        .await
    }

    /// Makes a hole of the blocks that start in `range`, and does `also` in the same transaction.
    async fn cut_chunks(
        &self,
        node: &Node,
        indexes: &[u64],
        range: Range<u64>,
        also: impl FnOnce(&mut Transaction<'_>),
    ) -> Outcome {
        let mut chunks: Vec<(Arc<Chunk>, Run)> = Vec::new();
        for &index in indexes {
            let base = index * self.geometry.chunk_size();
            let block = |at: u64| (at.saturating_sub(base).min(self.geometry.chunk_size()) / BLOCK_BYTES) as u32;
            chunks.push((self.chunk(ChunkKey { ino: node.ino, index }).await?, block(range.start)..block(range.end)));
        }
        let mut flushing = Vec::new();
        for (chunk, _) in &chunks {
            flushing.push(chunk.flushing.lock().await);
        }
        let mut transaction = self.meta.begin();
        for (chunk, run) in &chunks {
            let (now, recorded) = self.cut(&mut transaction, chunk, &BlockSet::of(run.clone()));
            let state = &mut *node.state.lock();
            state.chunk_blocks = state.chunk_blocks.map(|blocks| blocks.saturating_sub(now.into()));
            if let Body::Chunks { blocks } = &mut state.inode.body {
                *blocks = blocks.saturating_sub(recorded.into());
            }
        }
        also(&mut transaction);
        Ok(())
    }

    pub async fn punch(self: &Arc<Self>, node: &Arc<Node>, range: Range<u64>) -> Outcome {
        self.meta.admit().await?;
        let (_publishing, _writing) = (node.publishing.lock().await, node.writing.lock().await);
        self.move_to_chunks(node).await?;
        let size = node.state.lock().size;
        let (start, end) = (range.start.next_multiple_of(BLOCK_BYTES), range.end / BLOCK_BYTES * BLOCK_BYTES);
        for edge in [range.start..start.min(range.end), end.max(start)..range.end] {
            self.zero_within_block(node, edge.start..edge.end.min(size)).await?;
        }
        if start < end {
            let chunk_size = self.geometry.chunk_size();
            for step in self
                .chunk_indexes(node, start / chunk_size..end.div_ceil(chunk_size), usize::MAX)
                .await?
                .chunks(CUT_AT_ONCE)
            {
                self.cut_chunks(node, step, start..end, |transaction| node.update(transaction, |_| ())).await?;
                self.meta.admit().await?;
            }
        }
        node.state.lock().touch();
        self.publish_later(node);
        Ok(())
    }

    /// Has the disks set a range aside, so that writes to it cannot lack room. With `extend` the file grows to hold it.
    pub async fn allocate(self: &Arc<Self>, node: &Arc<Node>, range: Range<u64>, extend: bool) -> Outcome {
        self.meta.admit().await?;
        self.refuse_while_starved().await?;
        let key = |index| ChunkKey { ino: node.ino, index };
        self.making_room(node, key(u64::MAX), || async { self.could_hold(node, &range) }).await?;
        for (done, (index, bytes)) in self.geometry.spans(range.clone()).enumerate() {
            self.making_room(node, key(index), || self.reserve_span(node, key(index), Geometry::covering(&bytes)))
                .await?;
            if (done + 1) % RESERVE_AT_ONCE == 0 {
                self.publish(node, false).await?;
                self.meta.admit().await?;
            }
        }
        let (_publishing, _writing) = (node.publishing.lock().await, node.writing.lock().await);
        if extend && range.end > node.state.lock().size {
            self.resize(node, range.end).await?;
        }
        node.state.lock().touch();
        self.publish_later(node);
        Ok(())
    }

    async fn making_room<F: Future<Output = Outcome>>(
        self: &Arc<Self>,
        node: &Arc<Node>,
        key: ChunkKey,
        work: impl Fn() -> F,
    ) -> Outcome {
        let mut attempt = 0;
        loop {
            match work().await {
                Err(Fault::NoSpace) if self.make_room(node, key, attempt).await => attempt += 1,
                outcome => return outcome,
            }
        }
    }

    /// Refuses at once what cannot fit, rather than after filling the pool.
    fn could_hold(&self, node: &Node, range: &Range<u64>) -> Outcome {
        let attributes = node.attributes();
        self.require_room(attributes.inode.copies, (range.end - range.start).saturating_sub(attributes.occupied))
    }

    async fn reserve_span(self: &Arc<Self>, node: &Arc<Node>, key: ChunkKey, run: Run) -> Outcome {
        let _writing = node.writing.lock().await;
        self.move_to_chunks(node).await?;
        let chunk = self.chunk(key).await?;
        self.prepare(&chunk, Lane::Foreground).await?;
        let added = self.reserve(&chunk, run, &self.placing_for(node)).await?;
        self.note_touched(node, &mut node.state.lock(), &chunk, added);
        Ok(())
    }

    /// Where the next data or hole starts, at `offset` or after. `None` at the end of the file, or with no more data.
    pub async fn seek(&self, node: &Node, offset: u64, target: Seek) -> Outcome<Option<u64>> {
        // A publication takes chunks out of `touched` before it records them.
        let _publishing = node.publishing.lock().await;
        let (size, small_end) = {
            let state = node.state.lock();
            let small_end = state.chunk_blocks.is_none().then(|| state.small_len().next_multiple_of(BLOCK) as u64);
            // A copy must meet the error, and not skip what may have been data.
            (state.size, small_end.or(state.has_lost_holes.then_some(state.size)))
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
        let chunk_size = self.geometry.chunk_size();
        loop {
            let mut index = offset / chunk_size;
            if target == Seek::Data {
                let Some(&next) = self.chunk_indexes(node, index..u64::MAX, 1).await?.first() else { return Ok(None) };
                (index, offset) = (next, offset.max(next * chunk_size));
            }
            let chunk = self.chunk(ChunkKey { ino: node.ino, index }).await?;
            let (state, rest) =
                (chunk.state.lock(), (offset % chunk_size / BLOCK_BYTES) as u32..self.geometry.blocks());
            let candidates = if target == Seek::Data { state.blocks.within(rest) } else { state.blocks.gaps(rest) };
            if let Some(run) = candidates.runs().next() {
                return Ok(Some(offset.max(index * chunk_size + u64::from(run.start) * BLOCK_BYTES)));
            }
            offset = (index + 1) * chunk_size;
        }
    }

    /// Brings a file's chunks to the number of copies that its inode asks for, by recording the wish for the planner.
    /// A packed file is packed again.
    pub async fn apply_copies(self: &Arc<Self>, node: &Arc<Node>) -> Outcome {
        let (_publishing, _writing) = (node.publishing.lock().await, node.writing.lock().await);
        let (copies, body) = node.read(|inode| (inode.copies, inode.body));
        if let (Body::Packed { pack, .. }, None) = (body, { node.state.lock().chunk_blocks }) {
            let pack = self.chunk(ChunkKey { ino: crate::ids::Ino::PACKS, index: pack }).await?;
            let differs = pack.state.lock().wanted != copies;
            return if differs { self.edit_small(node, 0, &[]).await } else { Ok(()) };
        }
        for index in self.chunk_indexes(node, 0..u64::MAX, usize::MAX).await? {
            self.meta.admit().await?;
            let chunk = self.chunk(ChunkKey { ino: node.ino, index }).await?;
            let mut transaction = self.meta.begin();
            let state = &mut *chunk.state.lock();
            state.wanted = copies;
            state.amend(&mut transaction, chunk.key, |_| ());
        }
        Ok(())
    }
}
