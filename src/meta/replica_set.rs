//! Which replicas are in use, and keeping the roster in step with that.

use super::replica::Replica;
use super::state::Live;
use crate::disk::{ErrorCounts, Fault, Members, Outcome};
use crate::events::{Kind, Level};
use crate::ids::DiskId;
use parking_lot::Mutex;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

/// The list is part of [`Live`], so that a reader takes it and the overlay under one lock.
pub(super) struct ReplicaSet {
    members: Arc<Members>,
    live: Arc<Mutex<Live>>,
}

impl ReplicaSet {
    pub fn new(members: &Arc<Members>, live: &Arc<Mutex<Live>>) -> Arc<Self> {
        Arc::new(Self { members: members.clone(), live: live.clone() })
    }

    pub fn in_use(&self) -> Arc<[Arc<Replica>]> {
        self.live.lock().replicas.clone()
    }

    /// The disks with a replica in use, and for each whether it has failed a read.
    pub fn list(&self) -> Vec<(DiskId, bool)> {
        self.live.lock().replicas.iter().map(|replica| (replica.disk.id, replica.tainted.load(Relaxed))).collect()
    }

    pub fn failure(&self) -> Option<Fault> {
        self.live.lock().broken
    }

    /// Marks a replica for replacement, if `fault` shows that it is damaged.
    pub fn taint(&self, replica: &Replica, fault: Fault) {
        let is_damage = !fault.is_shortage() && !fault.is_interruption();
        if is_damage && !replica.tainted.swap(true, Relaxed) {
            replica.disk.add_errors(ErrorCounts { checksum: (fault == Fault::Corrupt).into(), ..Default::default() });
            replica.disk.record(Level::Warning, Kind::Metadata, &format!("has damaged metadata: {fault}"));
            self.members.shared.news.ring();
        }
    }

    pub fn give_up(&self, fault: Fault) {
        log::error!("no disk can take the metadata ({fault}); the pool accepts no more changes until it is remounted");
        self.live.lock().broken = Some(fault);
        self.members.shared.news.ring();
    }

    /// Takes replicas out of use and off the roster, unless none would be left.
    pub async fn strike(&self, disks: &[DiskId]) -> Outcome {
        let struck = {
            let live = &mut *self.live.lock();
            let kept: Arc<[_]> =
                live.replicas.iter().filter(|replica| !disks.contains(&replica.disk.id)).cloned().collect();
            if kept.is_empty() {
                return Err(Fault::LastReplica);
            }
            std::mem::replace(&mut live.replicas, kept)
        };
        drop(struck);
        self.record().await
    }

    /// Makes the roster list the replicas in use. Another task may have struck one and not yet recorded that.
    pub async fn record(&self) -> Outcome {
        let in_use = || self.live.lock().replicas.iter().map(|replica| replica.disk.id).collect::<Vec<_>>();
        if self.members.roster().replicas == in_use() {
            return Ok(());
        }
        Box::pin(self.members.change(|roster| roster.replicas = in_use())).await
    }

    /// Does nothing if `old` has been struck meanwhile.
    pub fn replace(&self, old: &Arc<Replica>, new: Arc<Replica>) {
        let live = &mut *self.live.lock();
        let replace = |replica| if Arc::ptr_eq(replica, old) { &new } else { replica }.clone();
        live.replicas = live.replicas.iter().map(replace).collect();
    }

    /// Puts a replica in use, in the place of any that its disk had.
    pub fn put(&self, replica: Arc<Replica>) {
        let replaced = {
            let live = &mut *self.live.lock();
            let mut replicas = live.replicas.to_vec();
            match replicas.iter_mut().find(|old| old.disk.id == replica.disk.id) {
                Some(old) => *old = replica,
                None => replicas.push(replica),
            }
            std::mem::replace(&mut live.replicas, replicas.into())
        };
        drop(replaced);
    }

    /// Lets go of every replica. Later reads and commits fail.
    pub fn close(&self) {
        let replicas = {
            let live = &mut *self.live.lock();
            live.broken.get_or_insert(Fault::Stopping);
            std::mem::take(&mut live.replicas)
        };
        drop(replicas);
    }
}
