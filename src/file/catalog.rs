//! The pool's snapshots. It keeps their table and the metadata's timeline in step.

use super::damage::DamageList;
use super::unpublished::Unpublished;
use crate::disk::Outcome;
use crate::ids::Epoch;
use crate::meta::{Batch, Origin, SNAPSHOTS, Snapshot, Time, Timeline};
use crate::store::Context;
use bytes::Bytes;
use parking_lot::Mutex;
use std::collections::BTreeMap;
use std::sync::Arc;

pub struct Catalog {
    cx: Arc<Context>,
    damage: Arc<DamageList>,
    unpublished: Arc<Unpublished>,
    /// Those that are deleted stay until what they held has been freed.
    rows: Mutex<BTreeMap<Epoch, Snapshot>>,
}

impl Catalog {
    pub(super) async fn load(
        cx: &Arc<Context>,
        damage: &Arc<DamageList>,
        unpublished: &Arc<Unpublished>,
    ) -> Outcome<Arc<Self>> {
        let rows = Mutex::new(SNAPSHOTS.scan(&cx.meta).surviving().all().await?.into_iter().collect());
        let catalog = Self { cx: cx.clone(), damage: damage.clone(), unpublished: unpublished.clone(), rows };
        catalog.publish_timeline(&mut cx.meta.begin());
        Ok(Arc::new(catalog))
    }

    fn publish_timeline(&self, batch: &mut Batch<'_>) {
        let rows = self.rows.lock();
        let now = batch.counters().history.epoch.max(rows.keys().last().copied().unwrap_or_default());
        batch.set_timeline(Timeline::new(now, rows.values().filter(|it| !it.is_deleted).map(|it| it.number)));
    }

    fn put(&self, batch: &mut Batch<'_>, snapshot: Snapshot) {
        SNAPSHOTS.put(batch, snapshot.number, &snapshot);
        self.rows.lock().insert(snapshot.number, snapshot);
    }

    /// Oldest first.
    pub fn list(&self) -> Vec<Snapshot> {
        self.rows.lock().values().filter(|snapshot| !snapshot.is_deleted).cloned().collect()
    }

    pub fn count(&self) -> usize {
        self.rows.lock().values().filter(|snapshot| !snapshot.is_deleted).count()
    }

    pub fn get(&self, number: Epoch) -> Option<Snapshot> {
        self.rows.lock().get(&number).filter(|snapshot| !snapshot.is_deleted).cloned()
    }

    pub fn named(&self, name: &[u8]) -> Option<Snapshot> {
        self.rows.lock().values().find(|snapshot| !snapshot.is_deleted && snapshot.name == name).cloned()
    }

    /// The bytes that only snapshots use, one copy counted.
    pub fn held(&self) -> u64 {
        self.cx.meta.counters().history.held
    }

    /// Whether a new snapshot would differ from the latest.
    pub fn has_changes(&self) -> bool {
        // In this order, since a change is logged before its file leaves that list.
        let is_published = self.unpublished.is_all_published();
        let history = self.cx.meta.counters().history;
        !(is_published && history.is_unchanged && self.get(history.epoch).is_some())
    }

    /// The snapshot from which a restore has begun and not ended, so that the tree is in part as it has it.
    pub fn being_restored(&self) -> Option<Snapshot> {
        self.rows.lock().values().find(|snapshot| snapshot.restoring.is_some()).cloned()
    }

    pub fn is_freeing(&self) -> bool {
        !self.deleted().is_empty()
    }

    /// Begins a new epoch. Every file must be published, and no change be under way.
    pub fn add(&self, batch: &mut Batch<'_>, name: &[u8], origin: Origin) -> Snapshot {
        let number = Epoch(batch.timeline().now().0 + 1);
        batch.count(|counters| (counters.history.epoch, counters.history.is_unchanged) = (number, true));
        let name = Bytes::copy_from_slice(name);
        let snapshot = Snapshot { number, name, taken: Time::now(), origin, ..Snapshot::default() };
        self.put(batch, snapshot.clone());
        self.publish_timeline(batch);
        snapshot
    }

    pub fn set_restoring(&self, batch: &mut Batch<'_>, number: Epoch, restoring: Option<Vec<Bytes>>) {
        if let Some(snapshot) = self.get(number) {
            self.put(batch, Snapshot { restoring, ..snapshot });
        }
    }

    /// Returns once that is durable. Only one call at a time may change the snapshots.
    pub async fn delete(&self, numbers: &[Epoch]) -> Outcome {
        let (meta, doomed) = (&self.cx.meta, Vec::from_iter(numbers.iter().filter_map(|number| self.get(*number))));
        let log = |is_deleted| {
            let mut batch = meta.begin();
            doomed.iter().for_each(|it| SNAPSHOTS.put(&mut batch, it.number, &Snapshot { is_deleted, ..it.clone() }));
            batch.stamp()
        };
        // Their blocks may be overwritten in place as soon as the timeline lacks them, so no crash may bring them back.
        meta.flush(log(true)).await.inspect_err(|_| _ = log(false))?;
        let mut batch = meta.begin();
        self.rows.lock().extend(doomed.into_iter().map(|it| (it.number, Snapshot { is_deleted: true, ..it })));
        self.publish_timeline(&mut batch);
        for ino in self.damage.files().into_iter().filter(|ino| ino.snapshot().is_some_and(|it| numbers.contains(&it)))
        {
            self.damage.clear(&mut batch, ino);
        }
        Ok(())
    }

    /// The deleted snapshots that may still hold something. Epoch 0 stands for any whose rows were lost.
    pub(super) fn deleted(&self) -> Vec<Epoch> {
        self.rows.lock().values().filter(|snapshot| snapshot.is_deleted).map(|snapshot| snapshot.number).collect()
    }

    pub(super) fn forget(&self, batch: &mut Batch<'_>, deleted: Epoch) {
        SNAPSHOTS.delete(batch, deleted);
        self.rows.lock().remove(&deleted);
    }

    /// Some metadata was lost. `latest` is the latest epoch that any surviving row names.
    pub(super) fn doubt_all(&self, batch: &mut Batch<'_>, latest: Epoch) {
        let now = latest.max(batch.timeline().now());
        if now == Epoch(0) {
            return;
        }
        batch.count(|counters| (counters.history.epoch, counters.history.is_unchanged) = (now, false));
        let rows: Vec<_> = self.rows.lock().values().cloned().collect();
        rows.into_iter().for_each(|snapshot| self.put(batch, Snapshot { is_doubtful: true, ..snapshot }));
        self.put(batch, Snapshot { is_deleted: true, ..Snapshot::default() });
        self.publish_timeline(batch);
    }
}
