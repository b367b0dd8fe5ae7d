//! Changing a small file, which is held whole in memory until it is packed or outgrows that.

use super::node::Small;
use super::{Node, Pool};
use crate::disk::{Lane, Outcome};
use crate::ids::ChunkKey;
use crate::io::{BLOCK, Buffer};
use std::sync::Arc;

impl Pool {
    /// The whole contents of a small file. The caller holds `writing`.
    async fn small_contents(self: &Arc<Self>, node: &Node) -> Outcome<Vec<u8>> {
        let len = node.state.lock().small_len();
        if len == 0 { Ok(Vec::new()) } else { Ok(Box::pin(self.read(node, 0, len)).await?.to_vec()) }
    }

    /// Writes to a small file without changing its times. The caller holds `writing`.
    pub(super) async fn edit_small(self: &Arc<Self>, node: &Arc<Node>, at: usize, data: &[u8]) -> Outcome {
        let (len, copies) = {
            let state = node.state.lock();
            (state.small_len().max(at + data.len()), state.inode.copies)
        };
        let (room, mut loaded, mut backing) = (len.next_multiple_of(BLOCK), None, None);
        loop {
            let needs_room = {
                let state = &mut *node.state.lock();
                let grows = state.small.as_ref().is_none_or(|small| small.bytes.len().next_multiple_of(BLOCK) < room);
                let needs_room = grows && backing.is_none();
                if !needs_room && (state.small.is_some() || loaded.is_some() || state.small_len() == 0) {
                    let (bytes, old) = state.small.take().map(|small| (small.bytes, small.backing)).unzip();
                    let (mut bytes, backing) =
                        (bytes.or(loaded).unwrap_or_default(), backing.or(old).unwrap_or_default());
                    let contents: &mut Vec<u8> = Arc::make_mut(&mut bytes);
                    contents.resize(len, 0);
                    contents[at..at + data.len()].copy_from_slice(data);
                    state.small = Some(Small { bytes, _charge: self.memory.charge(room, true), backing });
                    state.size = state.size.max(len as u64);
                    state.version += 1;
                    self.pack_later(node);
                    return Ok(());
                }
                needs_room
            };
            if needs_room {
                self.require_room(copies, room as u64)?;
                backing = Some(self.back_small_file(room).await?);
            } else {
                loaded = Some(Arc::new(self.small_contents(node).await?));
            }
        }
    }

    pub(super) async fn write_small(self: &Arc<Self>, node: &Arc<Node>, at: usize, data: &[u8]) -> Outcome {
        self.edit_small(node, at, data).await?;
        node.state.lock().touch();
        self.publish_later(node);
        Ok(())
    }

    /// Gives a small file chunks of its own. Its record keeps the old body until they are published.
    pub(super) async fn move_to_chunks(self: &Arc<Self>, node: &Arc<Node>) -> Outcome {
        if node.state.lock().chunk_blocks.is_some() {
            return Ok(());
        }
        let contents = self.small_contents(node).await?;
        let mut first = None;
        if !contents.is_empty() {
            let chunk = self.chunk(ChunkKey { ino: node.ino, index: 0 }).await?;
            self.prepare(&chunk, Lane::Foreground).await?;
            let buffer = Buffer::copy_of(&contents);
            let (weight, placing) = (buffer.capacity(), self.placing_for(node));
            let data = self.memory.hold(buffer, weight);
            let added = self.accept(&chunk, self.addition(0, &data, &placing, 0), data, contents.len()).await?;
            first = Some((chunk, added));
        }
        let state = &mut *node.state.lock();
        state.version += 1;
        (state.small, state.chunk_blocks, state.stored_version) = (None, Some(0), state.version);
        match first {
            Some((chunk, added)) => self.note_touched(node, state, &chunk, added),
            None => self.publish_later(node),
        }
        Ok(())
    }
}
