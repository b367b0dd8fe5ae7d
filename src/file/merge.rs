//! Writing a scattered slot's blocks into one new chunk, so that reads do not get slower as snapshots pile up.
//!
//! The blocks keep their births, so each snapshot that saw them now sees them there, and the old chunks keep only what
//! has died. They are read and written with no lock held. The new chunk is synced before one batch puts it in the map.

use super::map::ChunkMap;
use super::map_edit::MapEditor;
use super::node::Node;
use super::nodes::Nodes;
use super::publish::Publisher;
use super::scattered::{COOLING, Scattered, is_overdue, worth_merging};
use super::slot::Slot;
use crate::blocks::{BlockSet, Run};
use crate::disk::{Fault, Lane, Outcome, Pace};
use crate::ids::{Epoch, SlotId};
use crate::io::{BLOCK, Pieces};
use crate::meta::{REFERENCES, Shares};
use crate::store::{Addition, Chunk, Context, Goal, Store};
use futures_util::stream::{self, StreamExt, TryStreamExt};
use std::sync::Arc;
use std::time::Duration;

const BLOCKS_PER_READ: u32 = 64;
const READS_AT_ONCE: usize = 4;
/// A merge needs room only for a moment, and leaves the last of it to users.
const SPARE_CHUNKS: u64 = 4;

/// A chunk that is read from, and its [`Chunk::incarnation`] before that.
type Source = (Arc<Chunk>, u64);

pub struct Merger {
    cx: Arc<Context>,
    store: Arc<Store>,
    nodes: Arc<Nodes>,
    map: Arc<ChunkMap>,
    editor: Arc<MapEditor>,
    publisher: Arc<Publisher>,
    scattered: Arc<Scattered>,
    merging: async_lock::Mutex<()>,
}

impl Merger {
    pub(super) fn new(
        cx: &Arc<Context>,
        store: &Arc<Store>,
        nodes: &Arc<Nodes>,
        map: &Arc<ChunkMap>,
        editor: &Arc<MapEditor>,
        publisher: &Arc<Publisher>,
        scattered: &Arc<Scattered>,
    ) -> Arc<Self> {
        let (cx, store, nodes, map) = (cx.clone(), store.clone(), nodes.clone(), map.clone());
        let (editor, publisher, scattered) = (editor.clone(), publisher.clone(), scattered.clone());
        Arc::new(Self { cx, store, nodes, map, editor, publisher, scattered, merging: Default::default() })
    }

    /// Whether a pass is under way, or due now.
    pub fn is_busy(&self) -> bool {
        self.scattered.due_in() == Some(Duration::ZERO) || self.merging.try_lock().is_none()
    }

    /// One pass over the scattered slots. An own chunk that no snapshot sees is merged only if it has been `idle`.
    pub async fn merge_all(&self, idle: Duration) -> Outcome {
        let _merging = self.merging.lock().await;
        let mut outcome = Ok(());
        for id in self.scattered.take_turn() {
            if self.cx.stopping.is_set() || self.cx.members.roster().paused {
                self.scattered.look_again_in(Duration::ZERO);
                break;
            }
            // A slot that fails stays listed for the next pass. Its blocks are all where they were.
            outcome = outcome.and(self.merge(id, idle).await);
        }
        outcome
    }

    async fn merge(&self, id: SlotId, idle: Duration) -> Outcome {
        self.cx.meta.admit().await?;
        let unlist = || self.scattered.remove(&mut self.cx.meta.begin(), id);
        let Some(node) = self.nodes.get_if_any(id.ino).await? else {
            unlist();
            return Ok(());
        };
        let mut slot = self.map.slot(&node, id.slot).await?;
        let movable = self.unshared(&slot).await?;
        if worth_merging(&Slot { shares: Arc::new(movable), ..slot.clone() }.layers()).is_none() {
            unlist();
            return Ok(());
        }
        // While a snapshot sees the shares, the slot goes on needing an overlay. Waiting for the next snapshot to freeze
        // that keeps the merges to one for each.
        let latest = self.cx.meta.begin().timeline().latest_by(Epoch::LAST);
        let is_past_snapshots = slot.shares.seen_by(latest).is_empty();
        if self.editor.is_own_seen(&slot) || (is_past_snapshots && slot.own.is_idle_for(idle)) {
            let node = node.exclusive().await;
            self.publisher.publish_exclusively(&node).await?;
            slot = self.map.slot(&node, id.slot).await?;
            if slot.own.born().is_some() {
                slot = self.editor.freeze(&node, slot, &BlockSet::default()).await?;
            }
        } else if is_past_snapshots {
            self.scattered.look_again_in(COOLING);
        }
        let movable = self.unshared(&slot).await?;
        let Some(blocks) = worth_merging(&movable) else { return Ok(()) };
        let lane = Lane::Background(if is_overdue(&movable) { Pace::Unyielding } else { Pace::Yielding });
        self.rewrite(&node, &slot, &movable.only(&blocks), lane).await
    }

    /// The shares of which nobody else has a block. Moving another would store its blocks twice.
    async fn unshared(&self, slot: &Slot) -> Outcome<Shares> {
        let mut shared = BlockSet::default();
        for (key, blocks) in slot.shares.iter() {
            let mut references = REFERENCES.scan_under(&self.cx.meta, key);
            while let Some(((_, user), reference)) = references.next().await? {
                if user != slot.id.into() && !reference.blocks.and(blocks).is_empty() {
                    shared = shared.with(blocks);
                    break;
                }
            }
        }
        Ok(slot.shares.without(&shared))
    }

    async fn rewrite(&self, node: &Arc<Node>, slot: &Slot, moving: &Shares, lane: Lane) -> Outcome {
        let copies = node.read(|inode| inode.copies);
        if self.store.space.views_for(copies).iter().filter(|view| view.standing.is_writable()).count() < copies.into()
        {
            return Err(Fault::Absent);
        }
        self.store.space.require_room(copies, SPARE_CHUNKS * self.cx.geometry.chunk_size())?;
        let mut sources = Vec::new();
        for (key, _) in moving.iter() {
            let chunk = self.store.chunks.get(key).await?;
            sources.push((chunk.clone(), chunk.incarnation()));
        }
        // Only now is it certain that these are the chunks that the map means.
        let moving = &still_there(moving, &self.map.slot(node, slot.id.slot).await?.shares);
        let data = self.read(moving, &sources, lane).await?;
        let target = self.map.merge_target(slot.own.key).await?;
        let merged = async {
            self.write(node, &target, data, lane).await?;
            self.switch(node, slot.id.slot, moving, &sources, &target).await
        };
        let merged = merged.await;
        if merged != Ok(true) {
            let target = target.flushing().await;
            self.store.delister.discard(&mut self.cx.meta.begin(), &target);
        }
        merged.map(drop)
    }

    /// In the order of the blocks.
    async fn read(&self, moving: &Shares, sources: &[Source], lane: Lane) -> Outcome<Vec<(u32, Pieces)>> {
        let mut runs: Vec<(Arc<Chunk>, Run)> = Vec::new();
        for (chunk, _) in sources {
            let blocks = moving.from_chunk(chunk.key).map(|blocks| blocks.pieces(BLOCKS_PER_READ));
            runs.extend(blocks.into_iter().flatten().map(|run| (chunk.clone(), run)));
        }
        let read = |(chunk, run): (Arc<Chunk>, Run)| async move {
            let data = self.store.reader.read_blocks(&chunk, run.clone(), lane, None).await?;
            Ok::<_, Fault>((run.start, data))
        };
        let mut data: Vec<_> = stream::iter(runs).map(read).buffered(READS_AT_ONCE).try_collect().await?;
        data.sort_by_key(|(first, _)| *first);
        Ok(data)
    }

    async fn write(&self, node: &Node, target: &Arc<Chunk>, data: Vec<(u32, Pieces)>, lane: Lane) -> Outcome {
        self.store.reader.prepare(target, Lane::Foreground).await?;
        let (target, placing) = (target.flushing().await, node.placing(self.cx.geometry));
        for (mut next, pieces) in data {
            for piece in pieces.iter() {
                // If the disks refuse it, nothing is lost.
                let addition = Addition { ballast: 0, ..self.store.editor.addition(next, piece, &placing) };
                next = addition.run.end;
                self.store.editor.accept(&target, addition, piece.clone(), next as usize * BLOCK).await?;
            }
        }
        self.store.writer.write_back_in(&target, Goal::Durable, lane).await
    }

    /// Returns whether the slot has taken the new chunk.
    async fn switch(
        &self,
        node: &Arc<Node>,
        slot: u64,
        moved: &Shares,
        sources: &[Source],
        target: &Arc<Chunk>,
    ) -> Outcome<bool> {
        self.cx.meta.admit().await?;
        let node = node.exclusive().await;
        let slot = self.map.slot(&node, slot).await?;
        let moved = still_there(moved, &slot.shares);
        let (blocks, copies) = (moved.blocks(), node.read(|inode| inode.copies));
        let shares = slot.shares.moved(&blocks, target.key);
        let mut edit = self.editor.open(&node, slot, &blocks).await?;
        self.editor.load(&mut edit.chunks, &shares.only(&blocks)).await?;

        let mut batch = self.cx.meta.begin();
        // A share whose record was lost reads as zeros, which must not become data.
        let is_as_read = |(chunk, incarnation): &Source| {
            moved
                .from_chunk(chunk.key)
                .is_none_or(|it| chunk.incarnation() == *incarnation && chunk.blocks().contains(it))
        };
        if blocks.is_empty() || !sources.iter().all(is_as_read) || !self.is_safe(target, copies) {
            return Ok(false);
        }
        target.clone().contents().record(&mut batch);
        self.editor.replace(&mut batch, &mut edit, shares, copies);
        // For the blocks that were overwritten meanwhile.
        self.store.sharing.release(&mut batch, target.key);
        Ok(true)
    }

    /// Whether a chunk has all its copies, on disks that stay. A removal does not know of one that has no record yet.
    fn is_safe(&self, chunk: &Chunk, copies: u8) -> bool {
        let (roster, disks) = (self.cx.members.roster(), chunk.disks());
        let stays = |disk| roster.member(disk).is_some_and(|it| !it.leaving && !it.offline && !it.behind);
        disks.len() >= copies.into()
            && disks.iter().all(|disk| stays(*disk) && self.cx.members.disk(*disk).condition().is_writable())
    }
}

/// The blocks of `earlier` that a slot still has from the same chunks.
fn still_there(earlier: &Shares, now: &Shares) -> Shares {
    let same = earlier.iter().filter_map(|(key, blocks)| Some(now.from_chunk(key)?.and(blocks)));
    earlier.only(&same.fold(BlockSet::default(), |all, blocks| all.with(&blocks)))
}
