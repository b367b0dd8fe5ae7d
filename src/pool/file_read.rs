//! Reading a file, wherever its bytes are.

use super::{Node, Pool};
use crate::disk::{Fault, Geometry, Outcome};
use crate::ids::{ChunkKey, Ino};
use crate::io::{BLOCK, Pieces};
use crate::meta::{Body, Row};
use bytes::Bytes;
use futures_util::future::join_all;
use std::ops::Range;
use std::sync::Arc;

impl Pool {
    /// Up to `len` bytes; fewer only at the end of the file.
    pub async fn read(self: &Arc<Self>, node: &Node, offset: u64, len: usize) -> Outcome<Pieces> {
        loop {
            let (range, size, version, body, small, has_lost_holes) = {
                let state = &mut *node.state.lock();
                let range = offset.min(state.size)..offset.saturating_add(len as u64).min(state.size);
                if state.chunk_blocks.is_some() && !range.is_empty() {
                    self.notice_read(node.ino, &mut state.streams, &range, state.size);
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
                    self.note_damage(node.ino);
                }
                return read.map(|data| padded(data, &range));
            }
        }
    }

    async fn has_hole(&self, ino: Ino, range: Range<u64>) -> Outcome<bool> {
        for (index, bytes) in self.geometry.spans(range) {
            let chunk = self.chunk(ChunkKey { ino, index }).await?;
            if !chunk.state.lock().blocks.gaps(Geometry::covering(&bytes)).is_empty() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    async fn read_chunks(self: &Arc<Self>, ino: Ino, range: Range<u64>, size: u64) -> Outcome<Pieces> {
        let read = |(index, bytes)| self.read_span(ChunkKey { ino, index }, bytes, range.end == size);
        let mut spans = self.geometry.spans(range.clone());
        match (spans.next(), spans.next()) {
            (Some(only), None) => read(only).await,
            _ => {
                // All run to their end, since one may be settling its chunk after a crash.
                let spans = join_all(self.geometry.spans(range.clone()).map(read).collect::<Vec<_>>()).await;
                let spans = spans.into_iter().collect::<Outcome<Vec<_>>>()?;
                Ok(spans.iter().flat_map(Pieces::iter).cloned().collect())
            }
        }
    }

    /// The part of `range` that a small file's stored body has.
    pub(super) async fn read_small(self: &Arc<Self>, ino: Ino, body: Body, range: &Range<u64>) -> Outcome<Pieces> {
        match body {
            Body::Inline { len } => {
                let bytes = self.meta.get_bytes(Row::Data.of(ino)).await?.ok_or(Fault::Corrupt)?;
                Ok(Pieces::from(bytes).slice(clip(range, len as usize)))
            }
            Body::Packed { pack, first, len, .. } => {
                let (base, within) = (first as usize * BLOCK, clip(range, len as usize));
                let bytes = base + within.start..base + within.end;
                if bytes.end as u64 > self.geometry.chunk_size() {
                    return Err(Fault::Corrupt);
                }
                let key = ChunkKey { ino: Ino::PACKS, index: pack };
                // A packed file has no holes, so one there means that a record was lost.
                if !bytes.is_empty()
                    && !self.chunk(key).await?.state.lock().blocks.gaps(Geometry::covering(&bytes)).is_empty()
                {
                    return Err(Fault::Corrupt);
                }
                self.notice_pack_read(pack, &bytes);
                self.read_span(key, bytes, false).await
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
