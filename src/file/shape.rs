//! Changing a file's size, holes, reservations and number of copies.

use super::cut::Cutter;
use super::map::ChunkMap;
use super::map_edit::MapEditor;
use super::node::{Exclusive, Node};
use super::publish::Publisher;
use super::room::Room;
use super::small::SmallFiles;
use super::unpublished::Unpublished;
use super::write::FileWriter;
use crate::blocks::{BlockSet, Run};
use crate::disk::{Geometry, Outcome};
use crate::ids::{ChunkKey, Ino};
use crate::io::BLOCK;
use crate::meta::Body;
use crate::store::{Context, Store};
use std::ops::Range;
use std::sync::Arc;

const RESERVE_AT_ONCE: usize = 32;
const BLOCK_BYTES: u64 = BLOCK as u64;

pub struct Shaper {
    cx: Arc<Context>,
    store: Arc<Store>,
    unpublished: Arc<Unpublished>,
    map: Arc<ChunkMap>,
    editor: Arc<MapEditor>,
    publisher: Arc<Publisher>,
    cutter: Arc<Cutter>,
    room: Arc<Room>,
    small: Arc<SmallFiles>,
    writer: Arc<FileWriter>,
}

impl Shaper {
    #[expect(clippy::too_many_arguments, reason = "they are the parts that it may call")]
    pub fn new(
        cx: &Arc<Context>,
        store: &Arc<Store>,
        unpublished: &Arc<Unpublished>,
        map: &Arc<ChunkMap>,
        editor: &Arc<MapEditor>,
        publisher: &Arc<Publisher>,
        cutter: &Arc<Cutter>,
        room: &Arc<Room>,
        small: &Arc<SmallFiles>,
        writer: &Arc<FileWriter>,
    ) -> Arc<Self> {
        Arc::new(Self {
            cx: cx.clone(),
            store: store.clone(),
            unpublished: unpublished.clone(),
            map: map.clone(),
            editor: editor.clone(),
            publisher: publisher.clone(),
            cutter: cutter.clone(),
            room: room.clone(),
            small: small.clone(),
            writer: writer.clone(),
        })
    }

    pub async fn truncate(self: &Arc<Self>, node: &Arc<Node>, size: u64) -> Outcome {
        self.cx.meta.admit().await?;
        let node = &node.exclusive().await;
        self.resize(node, size).await?;
        node.state.lock().touch();
        self.unpublished.add(node);
        Ok(())
    }

    async fn resize(&self, node: &Exclusive<'_>, size: u64) -> Outcome {
        if size <= node.state.lock().size {
            return self.cutter.shrink(node, size).await;
        }
        if node.state.lock().chunk_blocks.is_some() {
            self.writer.zero_tail(node).await?;
        }
        node.state.lock().size = size;
        Ok(())
    }

    pub async fn punch(self: &Arc<Self>, node: &Arc<Node>, range: Range<u64>) -> Outcome {
        self.cx.meta.admit().await?;
        let node = &node.exclusive().await;
        self.small.move_to_chunks(node).await?;
        let size = node.state.lock().size;
        let (start, end) = (range.start.next_multiple_of(BLOCK_BYTES), range.end / BLOCK_BYTES * BLOCK_BYTES);
        for edge in [range.start..start.min(range.end), end.max(start)..range.end] {
            self.writer.zero_within_block(node, edge.start..edge.end.min(size)).await?;
        }
        if start < end {
            // The holes are logged at once, and no crash may keep the old times with them.
            node.state.lock().touch();
            self.cutter.hollow(node, start..end).await?;
        }
        node.state.lock().touch();
        self.unpublished.add(node);
        Ok(())
    }

    /// Comes before a reservation. It refuses at once what cannot fit, rather than after filling the pool.
    pub async fn require_room(self: &Arc<Self>, node: &Arc<Node>, range: &Range<u64>) -> Outcome {
        self.cx.meta.admit().await?;
        self.room.refuse_while_starved().await?;
        self.room.making_room(node, None, || async { self.could_hold(node, range) }).await
    }

    /// Has the disks set the start of a range aside, so that writes to it cannot lack room. Returns where it got to.
    pub async fn reserve_some(self: &Arc<Self>, node: &Arc<Node>, range: Range<u64>) -> Outcome<u64> {
        let mut done = range.start;
        for (index, bytes) in self.cx.geometry.spans(range.clone()).take(RESERVE_AT_ONCE) {
            self.room
                .making_room(node, Some(index), || self.reserve_span(node, index, Geometry::covering(&bytes)))
                .await?;
            done += bytes.len() as u64;
        }
        if done < range.end {
            self.publisher.publish(node, false).await?;
            self.cx.meta.admit().await?;
        }
        Ok(done)
    }

    /// Ends a reservation. The file grows to `size`, unless it is larger.
    pub async fn finish_reserving(self: &Arc<Self>, node: &Arc<Node>, size: u64) -> Outcome {
        let node = &node.exclusive().await;
        if size > node.state.lock().size {
            self.resize(node, size).await?;
        }
        node.state.lock().touch();
        self.unpublished.add(node);
        Ok(())
    }

    fn could_hold(&self, node: &Node, range: &Range<u64>) -> Outcome {
        let attributes = node.attributes();
        self.store
            .space
            .require_room(attributes.inode.copies, (range.end - range.start).saturating_sub(attributes.occupied))
    }

    async fn reserve_span(self: &Arc<Self>, node: &Arc<Node>, index: u64, run: Run) -> Outcome {
        let node = &node.writing().await;
        self.small.move_to_chunks(node).await?;
        let slot = self.editor.slot_to_write(node, index).await?;
        self.editor.reserve(node, &slot, &BlockSet::of(run)).await
    }

    /// Brings a file's chunks to the number of copies that its inode asks for, by recording the wish for the planner.
    /// A packed file is packed again.
    pub async fn apply_copies(self: &Arc<Self>, node: &Arc<Node>) -> Outcome {
        let node = &node.exclusive().await;
        let (copies, body) = node.read(|inode| (inode.copies, inode.body));
        if let (Body::Packed { pack, .. }, None) = (body, { node.state.lock().chunk_blocks }) {
            let pack = self.store.chunks.get(ChunkKey { ino: Ino::PACKS, index: pack }).await?;
            let differs = pack.record().is_none_or(|record| record.wanted != copies);
            return if differs { self.small.edit_small(node, 0, &[]).await } else { Ok(()) };
        }
        for index in self.map.used_slots(node, 0..u64::MAX, usize::MAX).await? {
            self.cx.meta.admit().await?;
            let slot = self.map.slot(node, index).await?;
            let edit = self.editor.open(node, slot, &BlockSet::of(0..self.cx.geometry.blocks())).await?;
            let mut batch = self.cx.meta.begin();
            edit.slot.own.set_wanted(&mut batch, copies);
            self.editor.set_copies(&mut batch, &edit, copies);
        }
        Ok(())
    }
}
