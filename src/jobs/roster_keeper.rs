//! Keeping the roster true, and taking back disks that return.

use super::board::Board;
use super::command_lock::CommandLock;
use super::holdings;
use super::job::{Again, Bells, Job};
use super::situation::Situation;
use crate::disk::{self, Condition, DiscoveryError, Member, Outcome};
use crate::events::{Event, Kind};
use crate::pool::Pool;
use std::sync::Arc;
use std::time::Duration;

/// How often a missing disk is looked for, and a grace period checked.
const LOOK_AGAIN: Duration = Duration::from_secs(2);

pub struct RosterKeeper {
    pool: Arc<Pool>,
    board: Arc<Board>,
    commanding: Arc<CommandLock>,
    bells: Arc<Bells>,
}

impl RosterKeeper {
    pub fn new(pool: Arc<Pool>, board: Arc<Board>, commanding: Arc<CommandLock>, bells: Arc<Bells>) -> RosterKeeper {
        RosterKeeper { pool, board, commanding, bells }
    }

    pub async fn step(&self) -> Again {
        let members = &self.pool.members;
        if members.has_news() {
            members.change(|_| ()).await?;
        }
        let mut is_waiting = false;
        for member in &members.roster().members {
            let disk = members.disk(member.id);
            match disk.condition() {
                Condition::Absent if !member.offline && !member.damaged && !member.ahead => {
                    is_waiting |= !self.look_for(member).await?
                }
                Condition::Hung => is_waiting = true,
                // Nothing needs it any more, and it cannot be unmounted while it is held.
                Condition::Damaged if !holdings::is_needed(&self.pool, member.id) => {
                    let _commanding = self.commanding.lock().await;
                    if disk.is_damaged() && !members.roster().member(member.id).is_some_and(|member| member.leaving) {
                        disk.detach().await;
                    }
                }
                _ => {}
            }
        }
        // The end of a grace period wakes no job by itself.
        if is_waiting && !self.board.is_planned_for(&Situation::of(&self.pool)) {
            self.bells.ring(Job::Mover);
            self.bells.ring(Job::Replicas);
        }
        Ok(is_waiting.then_some(LOOK_AGAIN))
    }

    /// Returns whether it is back.
    async fn look_for(&self, member: &Member) -> Outcome<bool> {
        let members = &self.pool.members;
        let mut copies = Vec::new();
        for path in [member.path.to_path()].into_iter().chain(members.host.mountpoints()) {
            let Some(probe) = self.pool.stopping.unless_set(disk::probe(&members.shared, &members.host, &path)).await
            else {
                return Ok(false);
            };
            copies.extend(probe.ok().filter(|found| found.is(member, &members.roster())));
        }
        // The sort is stable, so a folder that is found under two paths keeps the path that it had.
        copies.sort_by_key(|found| std::cmp::Reverse(found.recency()));
        let Some((found, others)) = copies.split_first() else { return Ok(false) };
        let _commanding = self.commanding.lock().await;
        let (roster, disk) = (members.roster(), members.disk(member.id));
        let Some(member) = roster.member(member.id).filter(|member| !member.offline) else { return Ok(false) };
        if disk.condition() != Condition::Absent || !found.folder.try_lock().unwrap_or(false) {
            return Ok(false);
        }
        // Another path to the same folder cannot be locked now, so one that can be is a clone of the disk.
        for older in others.iter().filter(|other| other.folder.try_lock().unwrap_or(false)) {
            let (older, newer) = (older.path.clone(), found.path.clone());
            members.shared.events.record(Event::error(Kind::Disk, DiscoveryError::Twins { older, newer }.to_string()));
        }
        self.pool.store.take_back(member, found.clone()).await
    }
}
