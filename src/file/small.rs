//! Changing a small file, which is held whole in memory until it is packed or outgrows that.

use super::map_edit::MapEditor;
use super::node::{Small, Writing};
use super::packs::Packer;
use super::read::FileReader;
use super::unpublished::Unpublished;
use crate::disk::{Lane, Outcome};

use crate::io::{BLOCK, Buffer};
use crate::store::{Addition, Context, Store};
use std::sync::Arc;

pub struct SmallFiles {
    cx: Arc<Context>,
    store: Arc<Store>,
    editor: Arc<MapEditor>,
    unpublished: Arc<Unpublished>,
    reader: Arc<FileReader>,
    packer: Arc<Packer>,
}

impl SmallFiles {
    pub fn new(
        cx: &Arc<Context>,
        store: &Arc<Store>,
        editor: &Arc<MapEditor>,
        unpublished: &Arc<Unpublished>,
        reader: &Arc<FileReader>,
        packer: &Arc<Packer>,
    ) -> Arc<Self> {
        Arc::new(Self {
            cx: cx.clone(),
            store: store.clone(),
            editor: editor.clone(),
            unpublished: unpublished.clone(),
            reader: reader.clone(),
            packer: packer.clone(),
        })
    }

    /// The whole contents of a small file.
    async fn small_contents(self: &Arc<Self>, node: &Writing<'_>) -> Outcome<Vec<u8>> {
        let len = node.state.lock().small_len();
        if len == 0 { Ok(Vec::new()) } else { Ok(Box::pin(self.reader.read(node, 0, len)).await?.to_vec()) }
    }

    /// Writes to a small file without changing its times.
    pub(super) async fn edit_small(self: &Arc<Self>, node: &Writing<'_>, at: usize, data: &[u8]) -> Outcome {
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
                    state.small = Some(Box::new(Small { bytes, _charge: self.cx.memory.charge(room, true), backing }));
                    state.size = state.size.max(len as u64);
                    state.version += 1;
                    self.packer.pack_later(node);
                    return Ok(());
                }
                needs_room
            };
            if needs_room {
                self.store.space.require_room(copies, room as u64)?;
                backing = Some(self.store.backer.back_small_file(room).await?);
            } else {
                loaded = Some(Arc::new(self.small_contents(node).await?));
            }
        }
    }

    pub(super) async fn write_small(self: &Arc<Self>, node: &Writing<'_>, at: usize, data: &[u8]) -> Outcome {
        self.edit_small(node, at, data).await?;
        node.state.lock().touch();
        self.unpublished.add(node);
        Ok(())
    }

    /// Gives a small file chunks of its own. Its record keeps the old body until they are published.
    pub(super) async fn move_to_chunks(self: &Arc<Self>, node: &Writing<'_>) -> Outcome {
        if node.state.lock().chunk_blocks.is_some() {
            return Ok(());
        }
        let contents = self.small_contents(node).await?;
        let mut first = None;
        if !contents.is_empty() {
            let chunk = self.editor.slot_to_write(node, 0).await?.own;
            self.store.reader.prepare(&chunk, Lane::Foreground).await?;
            let buffer = Buffer::copy_of(&contents);
            let (weight, placing) = (buffer.capacity(), node.placing(self.cx.geometry));
            let data = self.cx.memory.hold(buffer, weight);
            let added = self
                .store
                .editor
                .accept(
                    &chunk,
                    Addition { margin: 0, ..self.store.editor.addition(0, &data, &placing) },
                    data,
                    contents.len(),
                )
                .await?;
            first = Some((chunk, added));
        }
        let state = &mut *node.state.lock();
        (state.small, state.chunk_blocks) = (None, Some(0));
        state.note_moved();
        match first {
            Some((chunk, added)) => self.unpublished.add_chunk(node, state, &chunk, added),
            None => self.unpublished.add(node),
        }
        Ok(())
    }
}
