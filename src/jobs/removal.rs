//! The end of a removal: an emptied disk has its files deleted, and is struck off the roster.

use super::Jobs;
use super::board::Situation;
use super::seating::end_removal;
use crate::disk::{Condition, Fault, Member, Outcome};
use crate::events::{Kind, Level};
use crate::ids::DiskId;
use crate::plan::Class;

impl Jobs {
    /// To be called when a plan made in `situation` has no more copies to save. Returns whether to plan again.
    pub(super) async fn finish_removals(&self, situation: &Situation) -> Outcome<bool> {
        if !self.pool.members.roster().members.iter().any(|member| member.leaving) {
            return Ok(false);
        }
        // Chunks that were placed before a removal began count only once they are recorded.
        let recorded = self.pool.meta.census();
        let is_stalled = self.sync_stalls().await;
        let holds = |census: &[(Class, _)], disk| census.iter().any(|(class, _)| class.disks.contains(&disk));

        let _commanding = self.commanding.lock().await;
        // Neither the plan nor the sync has dealt with a disk that began to leave, or died, since.
        if self.situation() != *situation {
            return Ok(true);
        }
        self.board.lock().stalled_in = is_stalled.then(|| situation.clone());
        let (roster, mut changed) = (self.pool.members.roster(), false);
        for (member, standing) in roster.members.iter().zip(&situation.standings).filter(|(member, _)| member.leaving) {
            // It may hold chunks that are yet to be recorded. The hung disk itself may go, which ends the stall.
            if is_stalled && self.pool.members.disk(member.id).condition().is_reachable() {
                continue;
            }
            if member.forced && standing.is_dead() {
                self.give_up_copies_on(member.id).await?;
            }
            if self.is_needed(member.id) {
                changed |= !holds(&recorded, member.id) && holds(&self.pool.meta.census(), member.id);
            } else {
                self.release(member).await?;
                changed = true;
            }
        }
        Ok(changed)
    }

    /// Syncs everything, and returns whether some of it still waits for a hung disk. A file that has failed for good
    /// holds up no removal.
    async fn sync_stalls(&self) -> bool {
        self.pool.sync_all().await == Err(Fault::Hung)
            && self.pool.members.disks().iter().any(|disk| disk.condition() == Condition::Hung)
    }

    async fn give_up_copies_on(&self, disk: DiskId) -> Outcome {
        for ino in self.files_only_on(&[disk]).await? {
            self.pool.note_damage(ino);
        }
        for (class, _) in self.classes_on(disk) {
            let mut chunks = self.chunks_in(&class);
            while let Some((row, _)) = chunks.next().await? {
                self.pool.give_up(row.last_chunk()?, disk).await?;
            }
        }
        Ok(())
    }

    async fn release(&self, member: &Member) -> Outcome {
        let (members, disk) = (&self.pool.members, self.pool.members.disk(member.id));
        self.pool.meta.flush_all().await?;
        self.pool.collect_garbage(None).await?;
        if disk.condition().is_reachable() {
            let chunks = disk.unless_hung(disk.remove_all_chunks()).await;
            let wiped = chunks.and(self.pool.meta.remove_leftovers(&disk).await);
            if disk.condition().is_writable() {
                wiped?;
            }
        }
        members
            .change(|roster| {
                roster.members.retain(|other| other.id != member.id);
                end_removal(roster, member.id);
            })
            .await?;
        members.dismiss(&disk).await;
        let news = match members.roster().members.iter().any(|heir| heir.path == member.path) {
            true => "has been replaced by the new disk at the same path",
            false => "has left the pool, and is safe to unplug",
        };
        disk.record(Level::Info, Kind::Disk, news);
        Ok(())
    }
}
