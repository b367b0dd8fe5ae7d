//! The work that is left, and whether it can go on.
//!
//! Work is listed from the moment that it is due, whether or not a job has picked it up, so that `wait` has no gaps.

use super::board::Board;
use super::holdings;
use super::recopy::Recopy;
use super::recovery::Recovery;
use super::removal::Removal;
use super::replicas::Replicas;
use super::situation::Situation;
use crate::disk::{Disk, Member, Roster};
use crate::file::Mending;
use crate::plan::Standing;
use crate::pool::Pool;
use crate::report::{Work, WorkKind};
use crate::units::show_duration;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

/// A repair that starts within this is worth waiting for.
const SOON: Duration = Duration::from_secs(60);

pub struct Backlog {
    pool: Arc<Pool>,
    board: Arc<Board>,
    recovery: Arc<Recovery>,
    replicas: Arc<Replicas>,
    recopy: Arc<Recopy>,
    removal: Arc<Removal>,
}

impl Backlog {
    pub(super) fn new(
        pool: Arc<Pool>,
        board: Arc<Board>,
        recovery: Arc<Recovery>,
        replicas: Arc<Replicas>,
        recopy: Arc<Recopy>,
        removal: Arc<Removal>,
    ) -> Backlog {
        Backlog { pool, board, recovery, replicas, recopy, removal }
    }

    pub fn list(&self) -> Vec<Work> {
        let (pool, members) = (&self.pool, &self.pool.members);
        // Phases are checked in the order in which they follow each other. Work that passes from one to the next
        // during this call is then seen in at least one of them.
        let is_recovering = pool.store.restorer.has_work()
            || (pool.store.sweeper.has_uncounted_disks() && !members.roster().paused)
            || !holdings::unswept_disks(pool).is_empty();
        let changes_replicas = self.replicas.need_work();
        let mends_replicas = changes_replicas && (self.replicas.are_at_risk() || !pool.meta.lost().is_empty());
        let is_repairing = self.recopy.is_due() || mends_replicas;
        let has_wrong_count = holdings::chunks_lacking_copies(pool) > 0 || holdings::has_surplus_copies(pool);
        let (roster, situation) = (members.roster(), Situation::of(pool));
        let is_leaving = |disk: &Arc<Disk>| roster.member(disk.id).is_none_or(|member| member.leaving);
        let is_removing = members.disks().iter().any(is_leaving);

        let moves_replica = changes_replicas && !mends_replicas && !is_removing;

        let is_reconciling = self.recovery.has_chunks_to_reconcile(&situation);
        let (board, replica_fault) = (self.board.summary(&situation), self.replicas.last_fault());
        let due = [
            (WorkKind::Recovery, is_recovering || is_reconciling),
            (WorkKind::Repair, is_repairing || has_wrong_count),
            (WorkKind::Removal, is_removing),
            (WorkKind::Rebalance, roster.exact_round || members.roster().exact_round || moves_replica),
            (
                WorkKind::Cleanup,
                pool.files.reclaimer.is_freeing_snapshots() || (pool.files.merger.is_busy() && !roster.paused),
            ),
        ];
        let due = due.into_iter().filter(|(_, is_due)| *is_due && !pool.is_read_only());
        let mut work: BTreeMap<_, _> = due.map(|(kind, _)| (kind, Work { kind, ..Work::default() })).collect();
        work.extend(board.work.into_iter().map(|work| (work.kind, work)));

        // A removal that waits for a repair is stuck with it.
        let cause = work.values().find_map(|work| work.stuck.clone());
        let cause = cause.or(replica_fault.filter(|_| changes_replicas).map(|fault| {
            let remedy = if fault.is_shortage() { "free space" } else { "mend the disks" };
            format!("the metadata cannot be copied: {fault}; {remedy}, or add a disk")
        }));
        for work in work.values_mut().filter(|work| work.kind != WorkKind::Scrub) {
            work.stuck = match work.kind {
                // Freeing is never paused.
                kind if roster.paused && kind != WorkKind::Cleanup => {
                    Some("background work is paused; run `keelfs resume POOL`".into())
                }
                _ if let Some(fault) = pool.meta.failure() => {
                    Some(format!("no disk can take the metadata: {fault}; mend the disks and mount the pool again"))
                }
                _ if board.is_moving => None,
                WorkKind::Repair | WorkKind::Recovery if let Some(path) = Mending::awaited_disk(&pool.store.cx) => {
                    Some(format!(
                        "some metadata is damaged, and {path} may have it; bring that disk back, or give it up with \
                     `keelfs disk remove POOL {path}`"
                    ))
                }
                kind if let Some(fault) = board.lasting_failures.get(&kind) => {
                    Some(format!("it keeps failing: {fault}; check the disks, and it is tried again"))
                }
                _ if !board.is_plan_current => None,
                WorkKind::Removal if self.removal.is_stalled_in(&situation) => {
                    Some("writes are waiting for a disk that does not answer; wait for that disk, or remove it".into())
                }
                WorkKind::Repair if is_repairing && replica_fault.is_none() => None,
                WorkKind::Rebalance if moves_replica && replica_fault.is_some() => cause.clone(),
                WorkKind::Removal if changes_replicas && replica_fault.is_none() => None,
                WorkKind::Repair | WorkKind::Removal => work.stuck.take().or(cause.clone()),
                _ => None,
            };
        }
        if let Some(repair) = self.postponed_repair(&roster) {
            work.entry(WorkKind::Repair).or_insert(repair);
        }
        work.into_values().collect()
    }

    /// The repair that a missing or hung disk's grace period holds back.
    fn postponed_repair(&self, roster: &Roster) -> Option<Work> {
        let is_awaited = |member: &&Member| {
            self.pool.store.space.standing(member) == Standing::Away
                && !member.offline
                && holdings::is_needed(&self.pool, member.id)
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
