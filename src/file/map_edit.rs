//! Changing a slot's map, with the frozen chunks' references and the snapshots' saved rows kept in step.
//!
//! A slot's own chunk is frozen at the first change after a snapshot that sees it. From then on, each block that the slot
//! gives up while some snapshot sees it passes to a saved row, which has references of its own.

use super::map::ChunkMap;
use super::map_rows::MapRows;
use super::node::{Node, Writing};
use super::scattered::Scattered;
use super::slot::Slot;
use super::unpublished::Unpublished;
use super::versions::note_death;
use crate::blocks::BlockSet;
use crate::disk::{Fault, Lane, Outcome};
use crate::ids::{ChunkKey, Epoch, SlotId};
use crate::meta::{Batch, DEATHS, Reference, SAVED_SLOTS, Shares, User, Versioned};
use crate::store::{Chunk, Context, Store};
use std::collections::BTreeMap;
use std::sync::Arc;

/// Frozen chunks, loaded so that a batch can change their references.
#[derive(Default)]
pub(super) struct Loaded(BTreeMap<ChunkKey, Arc<Chunk>>);

/// A slot with all that a batch needs to change some of its blocks. No one else may change its row meanwhile.
pub(super) struct Edit {
    pub slot: Slot,
    pub chunks: Loaded,
    /// When the blocks that it gives up die, and those that have died in that epoch so far.
    died: Epoch,
    saved: Shares,
}

pub struct MapEditor {
    cx: Arc<Context>,
    store: Arc<Store>,
    rows: Arc<MapRows>,
    map: Arc<ChunkMap>,
    scattered: Arc<Scattered>,
    unpublished: Arc<Unpublished>,
}

impl MapEditor {
    pub(super) fn new(
        cx: &Arc<Context>,
        store: &Arc<Store>,
        rows: &Arc<MapRows>,
        map: &Arc<ChunkMap>,
        scattered: &Arc<Scattered>,
        unpublished: &Arc<Unpublished>,
    ) -> Arc<Self> {
        let (cx, store, rows, map) = (cx.clone(), store.clone(), rows.clone(), map.clone());
        Arc::new(Self { cx, store, rows, map, scattered: scattered.clone(), unpublished: unpublished.clone() })
    }

    pub(super) fn is_own_seen(&self, slot: &Slot) -> bool {
        slot.own.born().is_some_and(|born| self.cx.meta.begin().timeline().sees_live(born))
    }

    /// A slot whose own chunk may be written: no snapshot sees it, and the table names it before it can have a record.
    pub(super) async fn slot_to_write(&self, node: &Writing<'_>, slot: u64) -> Outcome<Slot> {
        let slot = self.map.slot(node, slot).await?;
        if self.is_own_seen(&slot) {
            return Box::pin(self.freeze(node, slot, &BlockSet::default())).await;
        }
        if slot.shares.iter().len() == 1
            && let Some(thawed) = Box::pin(self.thaw(node, &slot)).await?
        {
            return Ok(thawed);
        }
        let generation = slot.own.key.generation();
        if slot.logged.unwrap_or(0) == generation {
            return Ok(slot);
        }
        self.rows.set(&mut self.cx.meta.begin(), slot.id, Some((generation, slot.shares.clone())));
        Ok(Slot { logged: Some(generation), ..slot })
    }

    /// A file that is alone with its old chunk again goes back to writing it in place.
    async fn thaw(&self, node: &Writing<'_>, slot: &Slot) -> Outcome<Option<Slot>> {
        let is_its_own = |(key, _): &(ChunkKey, _)| (key.ino, key.slot()) == (slot.id.ino, slot.id.slot);
        let Some((key, blocks)) = slot.shares.iter().find(is_its_own).filter(|_| slot.is_own_unused()) else {
            return Ok(None);
        };
        let (own, copies) = (self.store.chunks.get(key).await?, node.read(|inode| inode.copies));
        let mut batch = self.cx.meta.begin();
        let is_thawed = slot.shares.seen_by(batch.timeline().latest_by(Epoch::LAST)).is_empty()
            && self.store.sharing.thaw(&mut batch, &own, slot.id.into(), &Reference { blocks: blocks.clone(), copies });
        Ok(is_thawed.then(|| self.log(&mut batch, Slot { own, shares: Arc::default(), ..slot.clone() })))
    }

    /// A slot from which `holes` may be cut.
    pub(super) async fn slot_to_cut(&self, node: &Writing<'_>, slot: u64, holes: &BlockSet) -> Outcome<Edit> {
        let mut slot = self.map.slot(node, slot).await?;
        if self.is_own_seen(&slot) && !slot.own.blocks().and(holes).is_empty() {
            slot = Box::pin(self.freeze(node, slot, holes)).await?;
        }
        self.open(node, slot, holes).await
    }

    /// Makes a slot's own chunk, which must be published, into a share. That changes nothing that a reader sees. The new
    /// own chunk gets the old one's reservation, but for the blocks that are `going`, if the disks have the room.
    pub(super) async fn freeze(&self, node: &Writing<'_>, slot: Slot, going: &BlockSet) -> Outcome<Slot> {
        self.drop_unpublished(node, &slot).await?;
        let (own, reservation) = (self.map.successor(slot.own.key).await?, slot.reservation().without(going));
        let (layers, frozen) = (slot.layers(), slot.own.clone());
        let mut edit = self.open(node, slot, &frozen.blocks()).await?;
        edit.chunks.0.insert(frozen.key, frozen);
        {
            let mut batch = self.cx.meta.begin();
            let (state, before, timeline) = (&mut *node.state.lock(), edit.slot.count(), batch.timeline().clone());
            edit.slot.own = own;
            self.replace(&mut batch, &mut edit, layers.coarsened(|born| timeline.latest_by(born)), state.inode.copies);
            state.note_moved();
            if !state.inode.is_mapped || before != edit.slot.count() {
                state.inode.is_mapped = true;
                state.recount(before, edit.slot.count());
                state.log(&mut batch, node.ino);
            }
        }
        if !reservation.is_empty() {
            let _ = self.reserve(node, &edit.slot, &reservation).await;
        }
        Ok(edit.slot)
    }

    /// A snapshot publishes every file but one that has failed, whose newer blocks can never be.
    async fn drop_unpublished(&self, node: &Writing<'_>, slot: &Slot) -> Outcome {
        let unpublished = slot.own.blocks().without(&slot.own.record().unwrap_or_default().blocks);
        if !unpublished.is_empty() {
            node.state.lock().failure.ok_or(Fault::Corrupt)?;
            let own = slot.own.flushing().await;
            self.store.editor.cut(&mut self.cx.meta.begin(), &own, &unpublished);
        }
        Ok(())
    }

    /// Has the disks set blocks aside in a slot that may be written.
    pub(super) async fn reserve(&self, node: &Writing<'_>, slot: &Slot, blocks: &BlockSet) -> Outcome {
        let shared: u32 = blocks.runs().map(|run| slot.count_shared(run)).sum();
        self.store.reader.prepare(&slot.own, Lane::Foreground).await?;
        let added = self.store.editor.reserve(&slot.own, blocks, &node.placing(self.cx.geometry)).await?;
        self.unpublished.add_chunk(node, &mut node.state.lock(), &slot.own, added.saturating_sub(shared));
        Ok(())
    }

    /// Prepares for a change to these blocks of a slot.
    pub(super) async fn open(&self, node: &Node, slot: Slot, blocks: &BlockSet) -> Outcome<Edit> {
        let (mut edit, changing) = (Edit::of(slot.clone()), slot.shares.only(blocks));
        if !changing.is_empty() {
            self.load(&mut edit.chunks, &changing).await?;
            let timeline = self.cx.meta.begin().timeline().clone();
            edit.died = node.state.lock().inode.death(timeline.now());
            if timeline.latest_by(edit.died).is_some() {
                edit.saved = SAVED_SLOTS.get(&self.cx.meta, (slot.id, edit.died)).await?.unwrap_or_default();
            }
        }
        Ok(edit)
    }

    pub(super) async fn load(&self, chunks: &mut Loaded, shares: &Shares) -> Outcome {
        for (key, _) in shares.iter() {
            chunks.0.insert(key, self.store.chunks.get(key).await?);
        }
        Ok(())
    }

    /// Has a slot stop using these blocks of its shares. `copies` is what the file asks for.
    pub(super) fn unshare(&self, batch: &mut Batch<'_>, edit: &mut Edit, blocks: &BlockSet, copies: u8) {
        let kept = edit.slot.shares.only(blocks).seen_by(batch.timeline().latest_by(edit.died));
        if !kept.is_empty() {
            let saved = edit.saved.under(&kept);
            self.save(batch, &edit.chunks, (edit.slot.id, edit.died), [&edit.saved, &saved], |_| copies);
            edit.saved = saved;
        }
        self.replace(batch, edit, edit.slot.shares.without(blocks), copies);
    }

    /// Gives a slot other shares. What it loses by that must be the same data elsewhere, or have been unshared.
    pub(super) fn replace(&self, batch: &mut Batch<'_>, edit: &mut Edit, shares: Shares, copies: u8) {
        self.refer(batch, &edit.chunks, edit.slot.id.into(), [&edit.slot.shares, &shares], |_| copies);
        edit.slot = self.log(batch, Slot { shares: Arc::new(shares), ..edit.slot.clone() });
    }

    /// Has each reference of a slot that was opened whole ask for `copies`.
    pub(super) fn set_copies(&self, batch: &mut Batch<'_>, edit: &Edit, copies: u8) {
        for (key, blocks) in edit.slot.shares.iter() {
            let reference = Reference { blocks: blocks.clone(), copies };
            self.store.sharing.refer(batch, &edit.chunks.0[&key], edit.slot.id.into(), Some(blocks), Some(&reference));
        }
    }

    /// Changes a saved row from one set of shares to another.
    pub(super) fn save(
        &self,
        batch: &mut Batch<'_>,
        chunks: &Loaded,
        (id, died): (SlotId, Epoch),
        [old, new]: [&Shares; 2],
        copies: impl Fn(ChunkKey) -> u8,
    ) {
        self.refer(batch, chunks, User { id, died: Some(died) }, [old, new], copies);
        SAVED_SLOTS.set(batch, (id, died), Some(new).filter(|new| !new.is_empty()));
        if new.is_empty() {
            DEATHS.delete(batch, (died, Versioned::Slot(id)));
        } else if old.is_empty() {
            note_death(batch, Versioned::Slot(id), Epoch(0), died);
        }
    }

    fn refer(
        &self,
        batch: &mut Batch<'_>,
        chunks: &Loaded,
        user: User,
        [old, new]: [&Shares; 2],
        copies: impl Fn(ChunkKey) -> u8,
    ) {
        for (key, chunk) in &chunks.0 {
            let (old, new) = (old.from_chunk(*key), new.from_chunk(*key));
            if old != new {
                let reference = new.map(|blocks| Reference { blocks: blocks.clone(), copies: copies(*key) });
                self.store.sharing.refer(batch, chunk, user, old, reference.as_ref());
            }
        }
        debug_assert!(
            old.iter()
                .chain(new.iter())
                .all(|(key, _)| chunks.0.contains_key(&key) || old.from_chunk(key) == new.from_chunk(key)),
            "a chunk whose share changes must be loaded"
        );
    }

    /// Writes a slot's row, or deletes it if it would say nothing.
    fn log(&self, batch: &mut Batch<'_>, slot: Slot) -> Slot {
        let generation = slot.own.key.generation();
        let has_row = !slot.shares.is_empty() || (generation != 0 && !slot.is_own_unused());
        if has_row || slot.logged.is_some() {
            self.rows.set(batch, slot.id, has_row.then(|| (generation, slot.shares.clone())));
            self.scattered.note(batch, &slot);
        }
        Slot { logged: has_row.then_some(generation), ..slot }
    }
}

impl Edit {
    fn of(slot: Slot) -> Edit {
        Edit { slot, chunks: Loaded::default(), died: Epoch(0), saved: Shares::default() }
    }
}
