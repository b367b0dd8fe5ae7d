//! The end of a removal: an emptied disk has its files deleted, and is struck off the roster.

use super::command_lock::{CommandLock, Commanding};
use super::holdings;
use super::situation::Situation;
use super::subclusters::end_removal;
use crate::disk::{Condition, Fault, Member, Outcome};
use crate::events::{Kind, Level};
use crate::ids::DiskId;
use crate::plan::Class;
use crate::pool::Pool;
use parking_lot::Mutex;
use std::sync::Arc;

/// The mover empties a leaving disk, and then calls on this.
pub struct Removal {
    pool: Arc<Pool>,
    commanding: Arc<CommandLock>,
    stalled_in: Mutex<Option<Situation>>,
}

impl Removal {
    pub fn new(pool: Arc<Pool>, commanding: Arc<CommandLock>) -> Removal {
        Removal { pool, commanding, stalled_in: Mutex::new(None) }
    }

    /// Whether a hung disk has kept emptied disks from leaving in this situation.
    pub fn is_stalled_in(&self, situation: &Situation) -> bool {
        self.stalled_in.lock().as_ref() == Some(situation)
    }

    /// To be called when a plan made in `situation` has no more copies to save. Returns whether to plan again.
    pub async fn finish(&self, situation: &Situation) -> Outcome<bool> {
        if !self.pool.members.roster().members.iter().any(|member| member.leaving) {
            return Ok(false);
        }
        // A chunk that was placed before the removal began shows in the census only after a sync.
        let recorded = self.pool.meta.census();
        let is_stalled = self.sync_stalls().await;
        let holds = |census: &[(Class, _)], disk| census.iter().any(|(class, _)| class.disks.contains(&disk));

        let commanding = self.commanding.lock().await;
        // A disk may have begun to leave, or died, after the plan was made and the sync began.
        if Situation::of(&self.pool) != *situation {
            return Ok(true);
        }
        *self.stalled_in.lock() = is_stalled.then(|| situation.clone());
        let (roster, mut changed) = (self.pool.members.roster(), false);
        for (member, standing) in roster.members.iter().zip(situation.standings()).filter(|(member, _)| member.leaving)
        {
            // While writes are stalled, it may hold chunks that are not yet recorded. Only the hung disk itself may
            // go, which ends the stall.
            if is_stalled && self.pool.members.disk(member.id).condition().is_reachable() {
                continue;
            }
            if member.forced && standing.is_dead() {
                self.give_up_copies_on(&commanding, member.id).await?;
            }
            if holdings::is_needed(&self.pool, member.id) {
                changed |= !holds(&recorded, member.id) && holds(&self.pool.meta.census(), member.id);
            } else {
                self.release(&commanding, member).await?;
                changed = true;
            }
        }
        Ok(changed)
    }

    /// Syncs everything, and returns whether some of it still waits for a hung disk. A file that has failed for good
    /// holds up no removal.
    async fn sync_stalls(&self) -> bool {
        self.pool.files.publisher.sync_all().await == Err(Fault::Hung)
            && self.pool.members.disks().iter().any(|disk| disk.condition() == Condition::Hung)
    }

    async fn give_up_copies_on(&self, _: &Commanding<'_>, disk: DiskId) -> Outcome {
        for ino in holdings::files_only_on(&self.pool, &[disk]).await? {
            self.pool.files.damage.note(ino);
        }
        for (class, _) in holdings::classes_on(&self.pool, disk) {
            let mut chunks = holdings::chunks_in(&self.pool, class);
            while let Some((_, key)) = chunks.next_key().await? {
                self.pool.store.delister.give_up(key, disk).await?;
            }
        }
        Ok(())
    }

    async fn release(&self, _: &Commanding<'_>, member: &Member) -> Outcome {
        let (members, disk) = (&self.pool.members, self.pool.members.disk(member.id));
        self.pool.meta.flush_all().await?;
        self.pool.store.garbage.collect(None).await?;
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
        members.wipe_and_forget(&disk).await;
        let news = match members.roster().members.iter().any(|other| other.path == member.path) {
            true => "has been replaced by the new disk at the same path",
            false => "has left the pool, and is safe to unplug",
        };
        disk.record(Level::Info, Kind::Disk, news);
        Ok(())
    }
}
