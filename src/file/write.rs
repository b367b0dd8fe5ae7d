//! Writing to a file. A write returns once it is in memory and its disks have promised the room.

use super::map::ChunkMap;
use super::map_edit::MapEditor;
use super::node::{Node, Writing};
use super::read::FileReader;
use super::room::Room;
use super::small::SmallFiles;
use super::unpublished::Unpublished;
use crate::disk::{Fault, Geometry, Lane, Outcome};

use crate::io::{BLOCK, Buffer};
use crate::store::{Context, Goal, Store};
use smallvec::SmallVec;
use std::sync::Arc;

/// Bytes to be written within one chunk, already where they will lie in their blocks.
pub struct Incoming {
    offset: u64,
    len: usize,
    buffer: Buffer,
}

impl Incoming {
    /// Makes the only copy that a write needs.
    pub fn split(geometry: Geometry, mut offset: u64, mut data: &[u8]) -> SmallVec<Incoming, 1> {
        let mut pieces = SmallVec::new();
        while !data.is_empty() {
            let to_border = (geometry.chunk_size() - offset % geometry.chunk_size()) as usize;
            let (now, later) =
                data.split_at(data.len().min(to_border).min(Buffer::LARGEST / 2 - offset as usize % BLOCK));
            pieces.push(Incoming::new(offset, now));
            (offset, data) = (offset + now.len() as u64, later);
        }
        pieces
    }

    fn new(offset: u64, data: &[u8]) -> Incoming {
        let lead = offset as usize % BLOCK;
        let mut buffer = Buffer::new((lead + data.len()).next_multiple_of(BLOCK));
        buffer[lead..][..data.len()].copy_from_slice(data);
        Incoming { offset, len: data.len(), buffer }
    }

    fn data(&self) -> &[u8] {
        &self.buffer[self.offset as usize % BLOCK..][..self.len]
    }

    pub fn end(&self) -> u64 {
        self.offset + self.len as u64
    }
}

/// Why a piece was not taken, and the piece again if it is worth another try.
type Refusal = (Fault, Option<Incoming>);

pub struct FileWriter {
    cx: Arc<Context>,
    store: Arc<Store>,
    map: Arc<ChunkMap>,
    editor: Arc<MapEditor>,
    reader: Arc<FileReader>,
    unpublished: Arc<Unpublished>,
    room: Arc<Room>,
    small: Arc<SmallFiles>,
}

impl FileWriter {
    #[expect(clippy::too_many_arguments, reason = "they are the parts that it may call")]
    pub fn new(
        cx: &Arc<Context>,
        store: &Arc<Store>,
        map: &Arc<ChunkMap>,
        editor: &Arc<MapEditor>,
        reader: &Arc<FileReader>,
        unpublished: &Arc<Unpublished>,
        room: &Arc<Room>,
        small: &Arc<SmallFiles>,
    ) -> Arc<Self> {
        Arc::new(Self {
            cx: cx.clone(),
            store: store.clone(),
            map: map.clone(),
            editor: editor.clone(),
            reader: reader.clone(),
            unpublished: unpublished.clone(),
            room: room.clone(),
            small: small.clone(),
        })
    }

    /// Returns the bytes written, which are fewer than asked only if the rest failed.
    pub async fn write(
        self: &Arc<Self>,
        node: &Arc<Node>,
        pieces: impl IntoIterator<Item = Incoming>,
    ) -> Outcome<usize> {
        self.cx.meta.admit().await?;
        self.room.refuse_while_starved().await?;
        let mut written = 0;
        for piece in pieces {
            let len = piece.len;
            match self.write_piece(node, piece).await {
                Ok(()) => written += len,
                Err(fault) if written == 0 => return Err(fault),
                Err(_) => break,
            }
        }
        Ok(written)
    }

    async fn write_piece(self: &Arc<Self>, node: &Arc<Node>, mut piece: Incoming) -> Outcome {
        let slot = piece.offset / self.cx.geometry.chunk_size();
        if node.state.lock().chunk_blocks.is_some() {
            // Before the file's lock, so that writers to different chunks wait for their heads together.
            let chunk = self.map.slot(node, slot).await?.own;
            self.store.reader.prepare(&chunk, Lane::Foreground).await?;
            chunk.wait_while_hung().await;
        }
        self.room.wait_for_memory().await?;
        for attempt in 0.. {
            let outcome = self.write_locked(&node.writing().await, piece).await;
            piece = match outcome {
                Ok(()) => break,
                Err((Fault::NoSpace, Some(piece)))
                    if Box::pin(self.room.make_room(node, Some(slot), attempt)).await =>
                {
                    piece
                }
                Err((fault, _)) => return Err(fault),
            };
        }
        Ok(())
    }

    async fn write_locked(self: &Arc<Self>, node: &Writing<'_>, piece: Incoming) -> Result<(), Refusal> {
        let (stays_small, leaves_gap) = {
            let state = node.state.lock();
            state.failure.map_or(Ok(()), |fault| Err((fault, None)))?;
            let adjoins = piece.offset < (state.small_len().next_multiple_of(BLOCK) + BLOCK) as u64;
            (
                state.chunk_blocks.is_none() && piece.end() <= self.cx.geometry.small_file() as u64 && adjoins,
                piece.offset > state.size,
            )
        };
        if stays_small {
            return self
                .small
                .write_small(node, piece.offset as usize, piece.data())
                .await
                .map_err(|fault| (fault, Some(piece)));
        }
        let ready = async {
            self.small.move_to_chunks(node).await?;
            if leaves_gap { Box::pin(self.zero_tail(node)).await } else { Ok(()) }
        };
        if let Err(fault) = ready.await {
            return Err((fault, Some(piece)));
        }
        let end = piece.end();
        self.write_chunk(node, piece).await?;
        let state = &mut *node.state.lock();
        state.size = state.size.max(end);
        state.touch();
        Ok(())
    }

    /// The file must be in chunks.
    async fn write_chunk(self: &Arc<Self>, node: &Writing<'_>, piece: Incoming) -> Result<(), Refusal> {
        let (Incoming { offset, len, mut buffer }, chunk_size) = (piece, self.cx.geometry.chunk_size());
        let (start, lead) = ((offset % chunk_size) as usize, offset as usize % BLOCK);
        let run = Geometry::covering(&(start..start + len));
        let ready = async {
            let slot = self.editor.slot_to_write(node, offset / chunk_size).await?;
            self.store.reader.prepare(&slot.own, Lane::Foreground).await?;
            for edge in [0..lead, lead + len..buffer.len()].into_iter().filter(|edge| !edge.is_empty()) {
                let bytes = start - lead + edge.start..start - lead + edge.end;
                let old = Box::pin(self.reader.read_slot(node, slot.id.slot, bytes, false)).await?;
                buffer[edge].copy_from_slice(&old.to_vec());
            }
            Ok((slot.count_shared(run.clone()), slot.own))
        };
        let (shared, chunk) = ready.await.map_err(|fault| (fault, None))?;

        let weight = self.store.flusher.weight_of(&chunk, run.start, buffer.capacity());
        let data = self.cx.memory.hold(buffer, weight);
        let placing = node.placing(self.cx.geometry);
        let addition = self.store.editor.addition(run.start, &data, &placing);
        let added = self.store.editor.accept(&chunk, addition, data.clone(), start + len).await;
        let added = added.map_err(|fault| (fault, Some(Incoming::new(offset, &data[lead..][..len]))))?;
        self.unpublished.add_chunk(node, &mut node.state.lock(), &chunk, added.saturating_sub(shared));
        if (start + len) as u64 == chunk_size {
            self.store.writer.write_back_soon(chunk, Goal::Written);
        }
        Ok(())
    }

    /// What lies past the end in the last block is left as it was by truncation and by crashes, so the file may grow
    /// over it only after this.
    pub(super) async fn zero_tail(self: &Arc<Self>, node: &Writing<'_>) -> Outcome {
        let size = node.state.lock().size;
        self.zero_within_block(node, size..size.next_multiple_of(BLOCK as u64)).await
    }

    /// Leaves a hole a hole, and the size as it is.
    pub(super) async fn zero_within_block(
        self: &Arc<Self>,
        node: &Writing<'_>,
        range: std::ops::Range<u64>,
    ) -> Outcome {
        let Some((index, bytes)) = self.cx.geometry.spans(range.clone()).next() else { return Ok(()) };
        let old = Box::pin(self.reader.read_slot(node, index, bytes.clone(), false)).await?;
        if old.iter().all(|piece| piece.iter().all(|byte| *byte == 0)) {
            return Ok(());
        }
        self.write_chunk(node, Incoming::new(range.start, &[0; BLOCK][..bytes.len()])).await.map_err(|(fault, _)| fault)
    }
}
