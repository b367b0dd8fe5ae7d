//! Giving a small file its place in the metadata, and freeing the place that it had there or in a pack.
//!
//! A place that snapshots see is kept as it is, and listed among the deaths. In a pack it also gets a reference, as does
//! each owner of a place that a restore has given several. A run of a pack goes once it is vacated and has no reference.

use super::node::{Node, NodeState};
use crate::blocks::{BlockSet, Run};
use crate::disk::Outcome;
use crate::ids::{ChunkKey, Epoch, Ino, SlotId};
use crate::meta::{Batch, Body, BodyId, DATA, DEATHS, Death, FREED, REFERENCES, Reference, User, Versioned};
use crate::store::{Context, Store, Usage};
use parking_lot::Mutex;
use std::collections::BTreeMap;
use std::sync::Arc;

pub(super) fn pack_user(ino: Ino, run: &Run, died: Option<Epoch>) -> User {
    User { id: SlotId { ino, slot: run.start.into() }, died }
}

pub struct SmallBodies {
    cx: Arc<Context>,
    store: Arc<Store>,
    /// The runs that files have left, by pack.
    vacated: Mutex<BTreeMap<u64, Vec<Run>>>,
}

impl SmallBodies {
    pub fn new(cx: &Arc<Context>, store: &Arc<Store>) -> Arc<Self> {
        Arc::new(Self { cx: cx.clone(), store: store.clone(), vacated: Default::default() })
    }

    /// `bytes` are the file's present contents.
    pub(super) fn store_inline(&self, batch: &mut Batch<'_>, ino: Ino, state: &mut NodeState, bytes: &[u8]) {
        self.replace_body(batch, ino, state, Body::Inline { len: bytes.len() as u32 });
        DATA.put_slice(batch, BodyId { ino, born: state.inode.epochs.body }, bytes);
        (state.inode.size, state.stored_version) = (state.size, state.version);
        state.log(batch, ino);
    }

    /// Gives up the place of a small file's old body, in the batch that names the new one.
    pub(super) fn replace_body(&self, batch: &mut Batch<'_>, ino: Ino, state: &mut NodeState, body: Body) {
        let (old, now) = (Death { born: state.inode.epochs.body, body: state.inode.body }, batch.timeline().now());
        (state.inode.body, state.inode.epochs.body) = (body, if body.is_small() { now } else { Epoch(0) });
        let died = state.inode.death(now);
        let is_seen = old.body.is_small() && batch.timeline().sees(old.born, died);
        if is_seen {
            DEATHS.put(batch, (died, Versioned::Body(ino)), &old);
        }
        if let Some((pack, run)) = old.body.place_in_pack() {
            if batch.counters().history.has_shared_packs {
                REFERENCES.delete(batch, (pack, pack_user(ino, &run, None)));
            }
            if is_seen {
                refer(batch, pack, pack_user(ino, &run, Some(died)), &run, state.inode.copies);
            }
            self.vacate_later(batch, pack.index, run);
        } else if let Body::Inline { len } = old.body {
            match is_seen {
                true => batch.recount_held(0, len.into()),
                false => DATA.delete(batch, BodyId { ino, born: old.born }),
            }
        }
    }

    /// Gives up a place that was kept for snapshots.
    pub(super) fn free_saved(&self, batch: &mut Batch<'_>, ino: Ino, died: Epoch, Death { born, body }: Death) {
        if let Some((pack, run)) = body.place_in_pack() {
            REFERENCES.delete(batch, (pack, pack_user(ino, &run, Some(died))));
            self.vacate_later(batch, pack.index, run);
        } else if let Body::Inline { len } = body {
            batch.recount_held(len.into(), 0);
            DATA.delete(batch, BodyId { ino, born });
        }
    }

    /// Gives an empty file the place in a pack that a snapshot has for the file `origin`, which may still be live.
    pub(super) fn share(&self, batch: &mut Batch<'_>, body: Body, origin: Option<&Node>, target: &Node) {
        let Some((pack, run)) = body.place_in_pack() else { return };
        batch.count(|counters| counters.history.has_shared_packs = true);
        self.replace_body(batch, target.ino, &mut target.state.lock(), body);
        for owner in origin.into_iter().chain([target]) {
            let (place, copies) = owner.read(|inode| (inode.body.place_in_pack(), inode.copies));
            if place == body.place_in_pack() {
                refer(batch, pack, pack_user(owner.ino, &run, None), &run, copies);
            }
        }
        // It stays, but snapshots no longer hold it alone.
        self.vacate_later(batch, pack.index, run);
    }

    pub(super) fn vacate_later(&self, batch: &mut Batch<'_>, pack: u64, run: Run) {
        FREED.put(batch, (pack, run.start), &(run.end - run.start));
        self.vacated.lock().entry(pack).or_default().push(run);
        self.store.garbage.due.ring();
    }

    /// Queues what a crash or a shutdown left undone.
    pub(super) async fn resume(&self) -> Outcome {
        for ((pack, first), count) in FREED.scan(&self.cx.meta).surviving().all().await? {
            self.vacated.lock().entry(pack).or_default().push(first..first + count);
        }
        Ok(())
    }

    /// Returns whether all is done. What met a shortage stays queued.
    pub(super) async fn vacate_all(self: &Arc<Self>) -> bool {
        let due: Vec<_> = std::mem::take(&mut *self.vacated.lock()).into_iter().collect();
        due.first().inspect(|_| self.store.garbage.expect_freeing());
        let left = self.store.stalls.free_each(due, |(pack, runs)| self.clone().vacate(pack, runs)).await;
        left.iter().for_each(|(pack, runs)| self.vacated.lock().entry(*pack).or_default().extend_from_slice(runs));
        left.is_empty()
    }

    async fn vacate(self: Arc<Self>, pack: u64, mut runs: Vec<Run>) -> Outcome {
        self.cx.meta.admit().await?;
        let chunk = self.store.chunks.get(ChunkKey { ino: Ino::PACKS, index: pack }).await?;
        let may_have_references = self.cx.meta.begin().timeline().has_begun();
        let usage = if may_have_references { Usage::of(&self.cx.meta, chunk.key).await? } else { Usage::default() };
        runs.sort_by_key(|run| run.start);
        runs.dedup();
        let chunk = chunk.flushing().await;
        let mut batch = self.cx.meta.begin();
        // A run that has been queued again may have lost its last reference since they were read.
        let again: BlockSet = self.vacated.lock().get(&pack).into_iter().flatten().cloned().collect();
        runs.retain(|run| !again.touches(run.clone()));
        runs.iter().for_each(|run| FREED.delete(&mut batch, (pack, run.start)));
        runs.retain(|run| !usage.used.touches(run.clone()));
        chunk.set_held(&mut batch, usage.held());
        if !runs.is_empty() {
            self.store.editor.vacate(&mut batch, &chunk, &runs);
        }
        Ok(())
    }
}

fn refer(batch: &mut Batch<'_>, pack: ChunkKey, user: User, run: &Run, copies: u8) {
    REFERENCES.put(batch, (pack, user), &Reference { blocks: BlockSet::of(run.clone()), copies });
}
