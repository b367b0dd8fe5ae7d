//! Keeping the roster true, taking back disks that return, and clearing up after crashes and absences.

use super::{Again, Jobs};
use crate::disk::{self, Condition, Found, Lane, Member, Outcome, Pace};
use crate::ids::DiskId;
use crate::plan::Standing;
use futures_util::future::join_all;
use futures_util::stream::{self, StreamExt};
use std::sync::Arc;
use std::time::Duration;

/// How often a missing disk is looked for, and a grace period checked.
const LOOK_AGAIN: Duration = Duration::from_secs(2);
const SETTLED_AT_ONCE: usize = 2;

impl Jobs {
    pub(super) async fn keep_roster(&self) -> Again {
        let members = &self.pool.members;
        if members.has_news() {
            members.change(|_| ()).await?;
        }
        let mut is_waiting = false;
        for member in &members.roster().members {
            let disk = members.disk(member.id);
            match disk.condition() {
                Condition::Absent if !member.offline && !member.damaged => is_waiting |= !self.look_for(member).await?,
                Condition::Hung => is_waiting = true,
                // Nothing needs it any more, and it cannot be unmounted while it is held.
                Condition::Damaged if !self.is_needed(member.id) => {
                    let _commanding = self.commanding.lock().await;
                    if disk.is_damaged() && !members.roster().member(member.id).is_some_and(|member| member.leaving) {
                        disk.detach().await;
                    }
                }
                _ => {}
            }
        }
        if is_waiting && self.board.lock().situation != self.situation() {
            self.bells[super::Job::Mover as usize].ring();
            self.bells[super::Job::Replicas as usize].ring();
        }
        Ok(is_waiting.then_some(LOOK_AGAIN))
    }

    /// Whether a disk holds a replica, or a listed copy of any chunk.
    pub(super) fn is_needed(&self, disk: DiskId) -> bool {
        self.pool.members.roster().replicas.contains(&disk)
            || self.pool.meta.census().iter().any(|(class, _)| class.disks.contains(&disk))
    }

    /// Returns whether it is back.
    async fn look_for(&self, member: &Member) -> Outcome<bool> {
        let members = &self.pool.members;
        for path in [member.path.to_path()].into_iter().chain(members.host.mountpoints()) {
            let Some(probe) = self.pool.stopping.unless_set(disk::probe(&members.shared, &members.host, &path)).await
            else {
                break;
            };
            if let Some(found) = probe.ok().filter(|found| found.is(member, &members.roster())) {
                let _commanding = self.commanding.lock().await;
                let is_awaited = members.roster().member(member.id).is_some_and(|member| !member.offline);
                if is_awaited
                    && members.disk(member.id).condition() == Condition::Absent
                    && found.folder.try_lock().unwrap_or(false)
                {
                    return self.take_back(member.id, found).await.map(|()| true);
                }
            }
        }
        Ok(false)
    }

    /// Its copies that are still listed are current, since a copy that missed a write was delisted. The rest is swept.
    pub(super) async fn take_back(&self, id: DiskId, found: Found) -> Outcome {
        log::info!("disk {} is back", found.path);
        let disk = self.pool.members.disk(id);
        disk.attach(found.path.clone(), found.folder);
        let _ = disk.unless_hung(disk.measure()).await;
        self.pool
            .members
            .change(|roster| {
                roster.edit(id, |member| (member.path, member.offline, member.unswept) = (found.path, false, true))
            })
            .await
    }

    pub(super) fn unswept(&self) -> Vec<DiskId> {
        let roster = self.pool.members.roster();
        roster
            .members
            .iter()
            .filter(|member| self.pool.standing(member) == Standing::Recovering)
            .map(|member| member.id)
            .collect()
    }

    pub(super) async fn recover(self: &Arc<Self>) -> Again {
        let (pool, lane) = (&self.pool, Lane::Background(Pace::Yielding));
        let situation = self.situation();
        if std::mem::replace(&mut self.board.lock().recovered_in, situation.clone()) != situation {
            self.board.lock().is_settling = true;
            // One whose disks are out waits for their return.
            let settle = |key| async move { pool.stopping.is_set() || pool.settle(key).await.is_ok() };
            stream::iter(pool.unsettled_chunks()).map(settle).buffer_unordered(SETTLED_AT_ONCE).count().await;
            self.board.lock().is_settling = false;
        }

        let unswept = self.unswept();
        if unswept.is_empty() {
            return Ok(None);
        }
        let sweep = |id: DiskId| async move {
            let disk = pool.members.disk(id);
            let tenure = disk.tenure();
            pool.sweep(&disk, lane).await.map(|()| (disk, tenure))
        };
        let swept = join_all(unswept.into_iter().map(sweep).collect::<Vec<_>>()).await;
        pool.recheck_damage(lane).await?;
        pool.members
            .change(|roster| {
                for (disk, tenure) in swept.iter().flatten() {
                    roster.edit(disk.id, |member| member.unswept = disk.tenure() != *tenure);
                }
            })
            .await?;
        swept.into_iter().try_for_each(|outcome| outcome.map(drop)).map(|()| None)
    }
}
