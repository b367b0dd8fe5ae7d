//! Reading a file, wherever its bytes are.

use super::damage::DamageList;
use super::map::ChunkMap;
use super::node::Node;
use crate::blocks::{BlockSet, Run};
use crate::disk::{Fault, Geometry, Outcome};
use crate::ids::{ChunkKey, Ino, SlotId};
use crate::io::{BLOCK, Pieces};
use crate::meta::{Body, BodyId, DATA};
use crate::store::{Context, Store};
use bytes::Bytes;
use futures_util::future::join_all;
use std::ops::Range;
use std::sync::Arc;

/// A slot in an old snapshot may have a few blocks in each of many chunks, and each would take a share of the memory.
const CHUNKS_FETCHED_AHEAD: usize = 8;

pub struct FileReader {
    cx: Arc<Context>,
    store: Arc<Store>,
    map: Arc<ChunkMap>,
    damage: Arc<DamageList>,
}

impl FileReader {
    pub fn new(cx: &Arc<Context>, store: &Arc<Store>, map: &Arc<ChunkMap>, damage: &Arc<DamageList>) -> Arc<Self> {
        Arc::new(Self { cx: cx.clone(), store: store.clone(), map: map.clone(), damage: damage.clone() })
    }

    /// Up to `len` bytes; fewer only at the end of the file.
    pub async fn read(self: &Arc<Self>, node: &Node, offset: u64, len: usize) -> Outcome<Pieces> {
        loop {
            let (range, size, version, body, small, has_lost_holes) = {
                let state = &mut *node.state.lock();
                let range = offset.min(state.size)..offset.saturating_add(len as u64).min(state.size);
                if state.chunk_blocks.is_some() && !range.is_empty() {
                    let ahead = self.store.read_ahead.notice_read(&mut state.streams, &range, state.size);
                    self.fetch_ahead(node.ino, state.inode.is_mapped, ahead);
                }
                let body = state.chunk_blocks.map_or(state.inode.body, |blocks| Body::Chunks { blocks });
                let part = |bytes: &[u8]| Bytes::copy_from_slice(&bytes[clip(&range, bytes.len())]);
                (
                    range.clone(),
                    state.size,
                    state.stored_version,
                    body,
                    state.small.as_ref().map(|small| part(&small.bytes)),
                    state.inode.has_lost_holes,
                )
            };
            let read = match (small, body) {
                (Some(bytes), _) => return Ok(padded(bytes.into(), &range)),
                _ if has_lost_holes && Box::pin(self.has_hole(node, range.clone())).await? => Err(Fault::Corrupt),
                (None, Body::Chunks { .. }) => self.read_chunks(node, range.clone(), size).await,
                (None, _) => self.read_small(node, body, &range).await,
            };
            // The place that it was read from may have been given up meanwhile.
            if node.ino.snapshot().is_some_and(|snapshot| !self.cx.meta.begin().timeline().has(snapshot)) {
                return Err(Fault::NoSuchInode);
            }
            if node.state.lock().stored_version == version {
                if read.as_ref().is_err_and(|fault| !fault.is_shortage()) {
                    self.damage.note(node.ino);
                }
                return read.map(|data| padded(data, &range));
            }
        }
    }

    fn fetch_ahead(self: &Arc<Self>, ino: Ino, is_mapped: bool, range: Range<u64>) {
        for (slot, bytes) in self.cx.geometry.spans(range) {
            if !is_mapped {
                self.store.read_ahead.fetch_segments(ChunkKey::in_generation(ino, slot, 0), bytes);
                continue;
            }
            let this = self.clone();
            self.cx.workers.spawn(async move {
                let Ok(slot) = this.map.mapped_slot(SlotId { ino, slot }).await else { return };
                let layers = slot.layers().only(&BlockSet::of(Geometry::covering(&bytes)));
                let mut layers: Vec<_> = layers.iter().collect();
                layers.sort_by_cached_key(|(_, blocks)| std::cmp::Reverse(blocks.count()));
                for (key, _) in layers.into_iter().take(CHUNKS_FETCHED_AHEAD) {
                    this.store.read_ahead.fetch_segments(key, bytes.clone());
                }
            });
        }
    }

    async fn has_hole(&self, node: &Node, range: Range<u64>) -> Outcome<bool> {
        for (slot, bytes) in self.cx.geometry.spans(range) {
            if !self.map.slot(node, slot).await?.blocks().has_all(Geometry::covering(&bytes)) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Reads from one slot. `is_last` ends a stream.
    pub(super) async fn read_slot(
        &self,
        node: &Node,
        slot: u64,
        bytes: Range<usize>,
        is_last: bool,
    ) -> Outcome<Pieces> {
        if node.read(|inode| inode.is_mapped) {
            return Box::pin(self.read_mapped(SlotId { ino: node.ino, slot }, bytes, is_last)).await;
        }
        self.store.read_ahead.read_span(ChunkKey::in_generation(node.ino, slot, 0), bytes, is_last).await
    }

    async fn read_mapped(&self, id: SlotId, bytes: Range<usize>, is_last: bool) -> Outcome<Pieces> {
        let mut slot = self.map.mapped_slot(id).await?;
        loop {
            let sources = slot.sources(Geometry::covering(&bytes));
            let read = async |(run, share): &(Run, Option<ChunkKey>)| {
                let part = bytes.start.max(run.start as usize * BLOCK)..bytes.end.min(run.end as usize * BLOCK);
                let key = share.unwrap_or(slot.own.key);
                let data = self.store.read_ahead.read_span(key, part.clone(), is_last && part.end == bytes.end).await;
                // A share has no holes, so one there means that a record was lost.
                let is_whole = share.is_none() || self.store.chunks.get(key).await?.has_all(run.clone());
                if is_whole { data } else { Err(Fault::Corrupt) }
            };
            let parts = join_all(sources.iter().map(read).collect::<Vec<_>>()).await;
            // Blocks that a write has replaced or a merge has moved meanwhile may have been freed under the read.
            slot = self.map.mapped_slot(id).await?;
            let is_still_shared = |(run, share): &(Run, Option<ChunkKey>)| {
                share.is_none_or(|key| slot.shares.from_chunk(key).is_some_and(|blocks| blocks.has_all(run.clone())))
            };
            if sources.iter().all(is_still_shared) {
                // Or what was fetched ahead from the others would keep its memory until it expires.
                let last = sources.last().map(|(_, share)| share.unwrap_or(slot.own.key));
                let others =
                    slot.shares.iter().map(|(key, _)| key).chain([slot.own.key]).filter(|key| Some(*key) != last);
                others.for_each(|key| self.store.read_ahead.pass_by(key, bytes.end));
                return concatenate(parts);
            }
        }
    }

    async fn read_chunks(self: &Arc<Self>, node: &Node, range: Range<u64>, size: u64) -> Outcome<Pieces> {
        let read = |(slot, bytes)| self.read_slot(node, slot, bytes, range.end == size);
        let mut spans = self.cx.geometry.spans(range.clone());
        match (spans.next(), spans.next()) {
            (Some(only), None) => read(only).await,
            _ => {
                // All run to their end, since one may be recovering its chunk after a crash.
                concatenate(join_all(self.cx.geometry.spans(range.clone()).map(read).collect::<Vec<_>>()).await)
            }
        }
    }

    /// The part of `range` that a small file's stored body has.
    pub(super) async fn read_small(self: &Arc<Self>, node: &Node, body: Body, range: &Range<u64>) -> Outcome<Pieces> {
        match body {
            Body::Inline { len } => {
                let id = BodyId { ino: node.ino.origin(), born: node.read(|inode| inode.epochs.body) };
                let bytes = DATA.get(&self.cx.meta, id).await?.ok_or(Fault::Corrupt)?;
                Ok(Pieces::from(bytes).slice(clip(range, len as usize)))
            }
            Body::Packed { pack, first, len, .. } => {
                let (base, within) = (first as usize * BLOCK, clip(range, len as usize));
                let bytes = base + within.start..base + within.end;
                if bytes.end as u64 > self.cx.geometry.chunk_size() {
                    return Err(Fault::Corrupt);
                }
                let key = ChunkKey { ino: Ino::PACKS, index: pack };
                // A packed file has no holes, so one there means that a record was lost.
                if !bytes.is_empty() && !self.store.chunks.get(key).await?.has_all(Geometry::covering(&bytes)) {
                    return Err(Fault::Corrupt);
                }
                self.store.read_ahead.notice_pack_read(key, &bytes);
                self.store.read_ahead.read_span(key, bytes, false).await
            }
            Body::Empty | Body::Chunks { .. } => Ok(Pieces::default()),
        }
    }
}

fn concatenate(parts: Vec<Outcome<Pieces>>) -> Outcome<Pieces> {
    Ok(parts.into_iter().collect::<Outcome<Vec<_>>>()?.iter().flat_map(Pieces::iter).cloned().collect())
}

fn clip(range: &Range<u64>, len: usize) -> Range<usize> {
    range.start.min(len as u64) as usize..range.end.min(len as u64) as usize
}

fn padded(mut data: Pieces, range: &Range<u64>) -> Pieces {
    data.append(Pieces::zeros((range.end - range.start) as usize - data.len()));
    data
}
