//! Keeping the roster true, and taking back disks that return.

use super::{Again, Job, Jobs};
use crate::disk::{self, Condition, Found, Member, Outcome};
use crate::events::{Kind, Level};
use crate::ids::DiskId;
use std::time::Duration;

/// How often a missing disk is looked for, and a grace period checked.
const LOOK_AGAIN: Duration = Duration::from_secs(2);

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
            self.bells[Job::Mover as usize].ring();
            self.bells[Job::Replicas as usize].ring();
        }
        Ok(is_waiting.then_some(LOOK_AGAIN))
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
        let disk = self.pool.members.disk(id);
        disk.attach(found.path.clone(), found.folder);
        disk.record(Level::Info, Kind::Disk, "is back");
        let _ = disk.unless_hung(disk.measure()).await;
        self.pool
            .members
            .change(|roster| {
                roster.edit(id, |member| member.drives = found.drives);
                roster.edit(id, |member| (member.path, member.offline, member.unswept) = (found.path, false, true))
            })
            .await
    }
}
