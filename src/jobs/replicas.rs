//! Keeping the metadata's replicas sound, and on the disks that the planner chooses.

use super::job::Again;
use crate::disk::{Fault, Outcome};
use crate::events::{Kind, Level};
use crate::file::Mending;
use crate::ids::{DiskId, Ino};
use crate::plan::{CopyState, ReplicaStep, Risk, next_replica_step, risk};
use crate::pool::Pool;
use crate::text::Text;
use async_lock::MutexGuard;
use parking_lot::Mutex;
use std::sync::Arc;

/// What a scrub or a check says of a bad replica.
pub fn describe_damaged_replica(disk: &Text) -> String {
    format!("The metadata on {disk} is damaged.")
}

pub struct Replicas {
    pool: Arc<Pool>,
    replicating: async_lock::Mutex<()>,
    last_fault: Mutex<Option<Fault>>,
}

/// While this is held, nothing else changes the set of replicas.
pub struct Replicating<'a> {
    _guard: MutexGuard<'a, ()>,
}

impl Replicas {
    pub(super) fn new(pool: Arc<Pool>) -> Replicas {
        Replicas { pool, replicating: async_lock::Mutex::new(()), last_fault: Mutex::new(None) }
    }

    pub async fn lock(&self) -> Replicating<'_> {
        Replicating { _guard: self.replicating.lock().await }
    }

    /// Why the last attempt to heal or change the replicas failed.
    pub(super) fn last_fault(&self) -> Option<Fault> {
        *self.last_fault.lock()
    }

    /// Whether the metadata could not lose as many disks as the files that it describes.
    pub(super) fn are_at_risk(&self) -> bool {
        let (members, replicas) = (&self.pool.members, self.pool.meta.replicas());
        let views = self.pool.store.space.views(&members.roster());
        let state = |disk| match views.iter().find(|view| view.id == disk) {
            Some(view) if members.disk(disk).condition().is_writable() => CopyState::Counted(view.group),
            _ => CopyState::Unreadable,
        };
        let disks: Vec<_> = replicas.iter().map(|(disk, _)| *disk).collect();
        replicas.iter().any(|(_, tainted)| *tainted) || risk(&disks, self.most_copies(), state) != Risk::Safe
    }

    /// The disks whose replica has failed a read.
    pub(super) fn tainted(&self) -> Vec<DiskId> {
        self.pool.meta.replicas().into_iter().filter_map(|(disk, tainted)| tainted.then_some(disk)).collect()
    }

    fn next_change(&self) -> Option<ReplicaStep> {
        let (members, replicas) = (&self.pool.members, self.pool.meta.replicas());
        let needed =
            replicas.iter().map(|(disk, _)| members.disk(*disk).ledger.lock().metadata_bytes).max().unwrap_or(0);
        let mut views = self.pool.store.space.views(&members.roster());
        views.iter_mut().for_each(|view| view.room = members.disk(view.id).ledger.lock().usage().metadata_room());
        next_replica_step(&views, &replicas, needed, self.most_copies()).filter(|_| self.pool.meta.failure().is_none())
    }

    /// The most copies that the root directory or any chunk asks for.
    fn most_copies(&self) -> u8 {
        let of_chunks = self.pool.meta.census().into_iter().map(|(class, _)| class.wanted);
        of_chunks
            .chain(self.pool.files.nodes.peek(Ino::ROOT).map(|root| root.read(|inode| inode.copies)))
            .max()
            .unwrap_or(1)
    }

    /// Whether the metadata needs healing, mending or another set of disks.
    pub(super) fn need_work(&self) -> bool {
        let is_damaged = !self.tainted().is_empty() || !self.pool.meta.lost().is_empty();
        (is_damaged && self.pool.meta.failure().is_none()) || self.next_change().is_some()
    }

    pub(super) async fn step(&self) -> Again {
        let replicating = self.lock().await;
        if !self.need_work() {
            return Ok(None);
        }
        // A replica that cannot be healed where it is may still get a successor on another disk.
        let (healed, mut stepped) = (self.pool.meta.heal().await, Ok(()));
        while stepped.is_ok()
            && !self.pool.stopping.is_set()
            && let Some(step) = self.next_change()
        {
            stepped = self.apply(&replicating, &step).await;
        }
        let healed = if self.tainted().is_empty() { Ok(()) } else { healed };
        let outcome = Mending::run(&self.pool.files, false).await.and(healed).and(stepped);
        *self.last_fault.lock() = outcome.err();
        outcome.map(|()| None)
    }

    async fn apply(&self, _: &Replicating<'_>, step: &ReplicaStep) -> Outcome {
        let (ReplicaStep::Add(id) | ReplicaStep::Drop(id)) = step;
        let (meta, disk) = (&self.pool.meta, self.pool.members.disk(*id));
        let outcome = match step {
            ReplicaStep::Add(_) => meta
                .add_replica(&disk, &self.pool.stopping)
                .await
                .inspect(|()| disk.record(Level::Info, Kind::Metadata, "now has a replica of the metadata")),
            ReplicaStep::Drop(_) => meta.drop_replica(*id).await,
        };
        if outcome.is_ok() && disk.condition().is_writable() {
            let _ = meta.remove_leftovers(&disk).await;
        }
        outcome
    }
}
