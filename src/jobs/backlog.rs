//! The work that is left, and whether it can go on.
//!
//! Work is listed from the moment that it is due, whether or not a job has picked it up, so that `wait` has no gaps.

use super::Jobs;
use crate::disk::{Disk, Member, Roster};
use crate::plan::Standing;
use crate::report::{Work, WorkKind};
use crate::units::show_duration;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

/// A repair that starts within this is worth waiting for.
const SOON: Duration = Duration::from_secs(60);

impl Jobs {
    pub(super) fn backlog(&self) -> Vec<Work> {
        let (pool, members) = (&self.pool, &self.pool.members);
        // In the order in which one phase hands over to the next, so that none falls between two looks.
        let is_recovering = pool.restorer.has_work(pool)
            || (pool.has_uncounted_disks() && !members.roster().paused)
            || !self.unswept().is_empty();
        let changes_replicas = self.replicas_need_work();
        let mends_replicas = changes_replicas && (self.lacks_replicas() || !pool.meta.lost().is_empty());
        let is_repairing = self.recopy_due.load(SeqCst) || mends_replicas;
        let has_wrong_count = self.lacking_copies() > 0 || self.has_surplus_copies();
        let (roster, situation) = (members.roster(), self.situation());
        let is_leaving = |disk: &Arc<Disk>| roster.member(disk.id).is_none_or(|member| member.leaving);
        let is_removing = members.disks().iter().any(is_leaving);

        let moves_replica = changes_replicas && !mends_replicas && !is_removing;

        let board = self.board.lock();
        let is_settling = board.is_settling || (board.recovered_in != situation && !pool.unsettled_chunks().is_empty());
        let due = [
            (WorkKind::Recovery, is_recovering || is_settling),
            (WorkKind::Repair, is_repairing || has_wrong_count),
            (WorkKind::Removal, is_removing),
            (WorkKind::Rebalance, roster.exact_round || members.roster().exact_round || moves_replica),
        ];
        let due = due.into_iter().filter(|(_, is_due)| *is_due && !pool.is_read_only());
        let mut work: BTreeMap<_, _> = due.map(|(kind, _)| (kind, Work { kind, ..Work::default() })).collect();
        work.extend(board.work.iter().map(|(kind, progress)| (*kind, progress.report(*kind))));

        // A removal that waits for a repair is stuck with it.
        let cause = work.values().find_map(|work| work.stuck.clone());
        let cause = cause.or(board.replica_trouble.filter(|_| changes_replicas).map(|fault| {
            let remedy = if fault.is_shortage() { "free space" } else { "mend the disks" };
            format!("the metadata cannot be copied: {fault}; {remedy}, or add a disk")
        }));
        for work in work.values_mut().filter(|work| work.kind != WorkKind::Scrub) {
            work.stuck = match work.kind {
                _ if roster.paused => Some("background work is paused; run `keelfs resume POOL`".into()),
                _ if let Some(fault) = pool.meta.failure() => {
                    Some(format!("no disk can take the metadata: {fault}; mend the disks and mount the pool again"))
                }
                _ if board.is_moving => None,
                kind if let Some(fault) = board.lasting_failure(kind, &situation) => {
                    Some(format!("it keeps failing: {fault}; check the disks, and it is tried again"))
                }
                _ if board.situation != situation => None,
                WorkKind::Removal if board.stalled_in.as_ref() == Some(&situation) => {
                    Some("writes are waiting for a disk that does not answer; wait for that disk, or remove it".into())
                }
                WorkKind::Repair if is_repairing && board.replica_trouble.is_none() => None,
                WorkKind::Rebalance if moves_replica && board.replica_trouble.is_some() => cause.clone(),
                WorkKind::Removal if changes_replicas && board.replica_trouble.is_none() => None,
                WorkKind::Repair | WorkKind::Removal => work.stuck.take().or(cause.clone()),
                _ => None,
            };
        }
        if let Some(awaited) = self.awaited(&roster) {
            work.entry(WorkKind::Repair).or_insert(awaited);
        }
        work.into_values().collect()
    }

    /// The repair that a missing or hung disk's grace period holds back.
    fn awaited(&self, roster: &Roster) -> Option<Work> {
        let is_awaited = |member: &&Member| {
            self.pool.standing(member) == Standing::Away && !member.offline && self.is_needed(member.id)
        };
        let member = roster.members.iter().find(is_awaited).filter(|_| !self.pool.is_read_only())?;
        let left =
            self.pool.members.shared.settings().grace.saturating_sub(self.pool.members.disk(member.id).out_for());
        let (path, time) = (&member.path, show_duration(Duration::from_secs(left.as_secs())));
        let cause = format!(
            "it waits {time} more for {path} to return; to repair at once, run `keelfs disk remove POOL {path}`"
        );
        Some(Work { kind: WorkKind::Repair, stuck: (left > SOON).then_some(cause), ..Work::default() })
    }
}
