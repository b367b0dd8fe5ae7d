//! Reading a file, wherever its bytes are.

use super::damage::DamageList;
use super::node::Node;
use crate::disk::{Fault, Geometry, Outcome};
use crate::ids::{ChunkKey, Ino};
use crate::io::{BLOCK, Pieces};
use crate::meta::{Body, DATA};
use crate::store::{Context, Store};
use bytes::Bytes;
use futures_util::future::join_all;
use std::ops::Range;
use std::sync::Arc;

pub struct FileReader {
    cx: Arc<Context>,
    store: Arc<Store>,
    damage: Arc<DamageList>,
}

impl FileReader {
    pub fn new(cx: &Arc<Context>, store: &Arc<Store>, damage: &Arc<DamageList>) -> Arc<Self> {
        Arc::new(Self { cx: cx.clone(), store: store.clone(), damage: damage.clone() })
    }

    /// Up to `len` bytes; fewer only at the end of the file.
    pub async fn read(self: &Arc<Self>, node: &Node, offset: u64, len: usize) -> Outcome<Pieces> {
        loop {
            let (range, size, version, body, small, has_lost_holes) = {
                let state = &mut *node.state.lock();
                let range = offset.min(state.size)..offset.saturating_add(len as u64).min(state.size);
                if state.chunk_blocks.is_some() && !range.is_empty() {
                    for (index, bytes) in self.cx.geometry.spans(self.store.read_ahead.notice_read(
                        &mut state.streams,
                        &range,
                        state.size,
                    )) {
                        self.store.read_ahead.fetch_segments(ChunkKey { ino: node.ino, index }, bytes);
                    }
                }
                let body = state.chunk_blocks.map_or(state.inode.body, |blocks| Body::Chunks { blocks });
                let part = |bytes: &[u8]| Bytes::copy_from_slice(&bytes[clip(&range, bytes.len())]);
                (
                    range.clone(),
                    state.size,
                    state.stored_version,
                    body,
                    state.small.as_ref().map(|small| part(&small.bytes)),
                    state.has_lost_holes,
                )
            };
            let read = match (small, body) {
                (Some(bytes), _) => return Ok(padded(bytes.into(), &range)),
                _ if has_lost_holes && Box::pin(self.has_hole(node.ino, range.clone())).await? => Err(Fault::Corrupt),
                (None, Body::Chunks { .. }) => self.read_chunks(node.ino, range.clone(), size).await,
                (None, _) => self.read_small(node.ino, body, &range).await,
            };
            // A small file's old place may have been given up meanwhile.
            if node.state.lock().stored_version == version {
                if read.as_ref().is_err_and(|fault| !fault.is_shortage()) {
                    self.damage.note(node.ino);
                }
                return read.map(|data| padded(data, &range));
            }
        }
    }

    async fn has_hole(&self, ino: Ino, range: Range<u64>) -> Outcome<bool> {
        for (index, bytes) in self.cx.geometry.spans(range) {
            let chunk = self.store.chunks.get(ChunkKey { ino, index }).await?;
            if !chunk.has_all(Geometry::covering(&bytes)) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    async fn read_chunks(self: &Arc<Self>, ino: Ino, range: Range<u64>, size: u64) -> Outcome<Pieces> {
        let read = |(index, bytes)| self.store.read_ahead.read_span(ChunkKey { ino, index }, bytes, range.end == size);
        let mut spans = self.cx.geometry.spans(range.clone());
        match (spans.next(), spans.next()) {
            (Some(only), None) => read(only).await,
            _ => {
                // All run to their end, since one may be recovering its chunk after a crash.
                let spans = join_all(self.cx.geometry.spans(range.clone()).map(read).collect::<Vec<_>>()).await;
                let spans = spans.into_iter().collect::<Outcome<Vec<_>>>()?;
                Ok(spans.iter().flat_map(Pieces::iter).cloned().collect())
            }
        }
    }

    /// The part of `range` that a small file's stored body has.
    pub(super) async fn read_small(self: &Arc<Self>, ino: Ino, body: Body, range: &Range<u64>) -> Outcome<Pieces> {
        match body {
            Body::Inline { len } => {
                let bytes = DATA.get(&self.cx.meta, ino).await?.ok_or(Fault::Corrupt)?;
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

fn clip(range: &Range<u64>, len: usize) -> Range<usize> {
    range.start.min(len as u64) as usize..range.end.min(len as u64) as usize
}

fn padded(mut data: Pieces, range: &Range<u64>) -> Pieces {
    data.append(Pieces::zeros((range.end - range.start) as usize - data.len()));
    data
}
