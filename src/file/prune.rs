//! Freeing the versions that only deleted snapshots saw.
//!
//! A version is seen by the last snapshot before its death, if by any. So deleting a snapshot looks only at what died
//! between it and the next, and writes nothing for what stays.

use super::catalog::Catalog;
use super::map_edit::{Loaded, MapEditor};
use super::node::Node;
use super::nodes::Nodes;
use super::scattered::Scattered;
use super::small_bodies::SmallBodies;
use crate::disk::{Fault, Outcome};
use crate::ids::{Epoch, SlotId};
use crate::meta::{
    DEATHS, Death, EndedName, REFERENCES, SAVED_INODES, SAVED_LISTINGS, SAVED_NAMES, SAVED_SLOTS, SAVED_XATTRS, User,
    Versioned,
};
use crate::store::{Context, Store};
use parking_lot::Mutex;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

const VERSIONS_PER_ROUND: usize = 4096;

type Row = (Epoch, Versioned);

#[derive(Default)]
struct Progress {
    /// The snapshot that is being freed, and the last row that has been looked at for it.
    place: Option<(Epoch, Row)>,
    /// These keep their rows, so that the next mount tries again.
    spoilt: BTreeSet<Epoch>,
    finished: BTreeSet<Epoch>,
}

pub struct Pruner {
    cx: Arc<Context>,
    store: Arc<Store>,
    catalog: Arc<Catalog>,
    nodes: Arc<Nodes>,
    editor: Arc<MapEditor>,
    bodies: Arc<SmallBodies>,
    scattered: Arc<Scattered>,
    progress: Mutex<Progress>,
    /// A round does not wait for a slot that a hung disk holds up, and the next must not work on it meanwhile.
    pruning_slot: async_lock::Mutex<()>,
}

impl Pruner {
    pub(super) fn new(
        cx: &Arc<Context>,
        store: &Arc<Store>,
        catalog: &Arc<Catalog>,
        nodes: &Arc<Nodes>,
        editor: &Arc<MapEditor>,
        bodies: &Arc<SmallBodies>,
        scattered: &Arc<Scattered>,
    ) -> Arc<Self> {
        let (cx, store, catalog, nodes) = (cx.clone(), store.clone(), catalog.clone(), nodes.clone());
        let (editor, bodies, scattered) = (editor.clone(), bodies.clone(), scattered.clone());
        Arc::new(Self {
            cx,
            store,
            catalog,
            nodes,
            editor,
            bodies,
            scattered,
            progress: Mutex::default(),
            pruning_slot: Default::default(),
        })
    }

    /// The deleted snapshots whose turn has yet to end, oldest first.
    fn waiting(&self) -> Vec<Epoch> {
        let mut deleted = self.catalog.deleted();
        deleted.retain(|snapshot| !self.progress.lock().finished.contains(snapshot));
        deleted
    }

    /// The deleted snapshot to work on, and where to go on.
    fn next(&self) -> Option<(Epoch, Option<Row>)> {
        let place = self.progress.lock().place.map(|(snapshot, row)| (snapshot, Some(row)));
        place.or_else(|| self.waiting().first().map(|snapshot| (*snapshot, None)))
    }

    pub fn has_work(&self) -> bool {
        self.next().is_some()
    }

    /// One round, of which only one may run at a time. Returns `false` if it met a shortage or a hung disk.
    pub(super) async fn prune_some(self: &Arc<Self>) -> bool {
        let mut budget = VERSIONS_PER_ROUND;
        while let Some((snapshot, after)) = self.next().filter(|_| budget > 0) {
            self.store.garbage.expect_freeing();
            match self.prune_step(snapshot, after, &mut budget).await {
                Err(fault) if fault.is_shortage() || fault.is_interruption() => return false,
                Err(fault) => self.finish(snapshot, Err(fault)),
                Ok(()) => {}
            }
        }
        true
    }

    async fn prune_step(self: &Arc<Self>, snapshot: Epoch, after: Option<Row>, budget: &mut usize) -> Outcome {
        let live = self.cx.meta.begin().timeline().next_after(snapshot);
        // What lies beyond another deleted snapshot is left to that one's turn.
        let deleted = self.waiting().into_iter().find(|other| *other > snapshot);
        let next = live.into_iter().chain(deleted).min().filter(|_| snapshot > Epoch(0));
        let rows = DEATHS.scan(&self.cx.meta).surviving();
        let mut rows = match after {
            Some(row) => rows.starting_after(row),
            None => rows.starting_at((snapshot, Versioned::FIRST)),
        };
        while *budget > 0 {
            *budget -= 1;
            let Some((row, death)) =
                rows.next_or_invalid().await?.filter(|((died, _), _)| next.is_none_or(|it| *died < it))
            else {
                self.finish(snapshot, Ok(()));
                return Ok(());
            };
            self.cx.meta.admit().await?;
            match async { self.prune(row, death?).await }.await {
                Err(fault) if fault.is_shortage() || fault.is_interruption() => return Err(fault),
                Err(_) => _ = self.progress.lock().spoilt.insert(snapshot),
                Ok(()) => {}
            }
            self.progress.lock().place = Some((snapshot, row));
        }
        Ok(())
    }

    fn finish(&self, snapshot: Epoch, outcome: Outcome) {
        let mut batch = self.cx.meta.begin();
        let progress = &mut *self.progress.lock();
        progress.place = None;
        if progress.spoilt.remove(&snapshot) || outcome.is_err() {
            log::warn!("some space of a deleted snapshot could not be freed; the next mount tries again");
            progress.finished.insert(snapshot);
        } else {
            self.catalog.forget(&mut batch, snapshot);
        }
        self.scattered.look_again_in(Duration::ZERO);
    }

    async fn prune(self: &Arc<Self>, (died, what): Row, death: Death) -> Outcome {
        let meta = &*self.cx.meta;
        let listing = match what {
            Versioned::Slot(id) => {
                let this = self.clone();
                return self.store.stalls.unless_stalled(async move { this.prune_slot(id, died).await }).await;
            }
            _ if meta.begin().timeline().sees(death.born, died) => return Ok(()),
            Versioned::Entry(directory, at) => SAVED_LISTINGS.get_surviving(meta, (directory, (at, died))).await?,
            _ => None,
        };
        let batch = &mut meta.begin();
        match what {
            Versioned::Inode(ino) => SAVED_INODES.delete(batch, (ino, died)),
            Versioned::Xattrs(ino) => SAVED_XATTRS.delete(batch, (ino, died)),
            Versioned::Body(ino) => self.bodies.free_saved(batch, ino, died, death),
            Versioned::Entry(directory, position) => {
                SAVED_LISTINGS.delete(batch, (directory, (position, died)));
                listing.inspect(|it| SAVED_NAMES.delete(batch, ((directory, EndedName(it.name[..].into())), died)));
            }
            Versioned::Slot(_) => {}
        }
        DEATHS.delete(batch, (died, what));
        Ok(())
    }

    /// Keeps everyone else from changing the saved rows of a file's slots. The file itself adds to them, if it is live.
    pub(super) async fn hold_saved_rows<'a>(&'a self, node: Option<&'a Arc<Node>>) -> impl Sized + Send + use<'a> {
        let pruning = self.pruning_slot.lock().await;
        (pruning, if let Some(node) = node { Some(node.exclusive().await) } else { None })
    }

    async fn prune_slot(&self, id: SlotId, died: Epoch) -> Outcome {
        let meta = &*self.cx.meta;
        let node = self.nodes.get_if_any(id.ino).await?;
        let _held = self.hold_saved_rows(node.as_ref()).await;
        let saved = SAVED_SLOTS.get_surviving(meta, (id, died)).await?.unwrap_or_default();
        let kept = saved.seen_by(meta.begin().timeline().latest_by(died));
        let (going, mut chunks, mut copies) = (saved.without(&kept.blocks()), Loaded::default(), BTreeMap::new());
        if going.is_empty() && !saved.is_empty() {
            return Ok(());
        }
        self.editor.load(&mut chunks, &going).await?;
        for (key, _) in going.iter().filter(|(key, _)| kept.from_chunk(*key).is_some()) {
            let reference = REFERENCES.get(meta, (key, User { id, died: Some(died) })).await?;
            copies.insert(key, reference.ok_or(Fault::Corrupt)?.copies);
        }
        self.editor.save(&mut meta.begin(), &chunks, (id, died), [&saved, &kept], |key| copies[&key]);
        Ok(())
    }
}
