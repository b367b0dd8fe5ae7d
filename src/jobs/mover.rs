//! Repair, removal and rebalancing: when to plan, and what to do with the plan.

use super::board::{Situation, kind_of};
use super::headroom::withhold_working_room;
use super::picker::pickers;
use super::run::Run;
use super::{Again, Job, Jobs};
use crate::blocks::BlockSet;
use crate::disk::{Fault, Lane, Outcome, Pace, Roster};
use crate::ids::ChunkKey;
use crate::io::Latch;
use crate::plan::{self, Inventory, Plan, Round, Transfer, Urgency};
use crate::pool::Order;
use crate::report::WorkKind;
use crate::settings::{Mode, Settings};
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// After a round of levelling, and between looks at an idle pool, whose disks may hold other people's files.
const REST: Duration = Duration::from_secs(60);
const STUCK_RETRY: Duration = Duration::from_secs(30);
/// Planning takes at most one part in this many of an unchanging pool's time.
const PLANNING_SHARE: u32 = 100;
/// How many of the chunks that failed to move are read again, to find the files that they hurt.
const MOST_BLAMED: usize = 1000;

pub fn allows_levelling(settings: &Settings) -> bool {
    settings.mode != Mode::Off && (settings.mode != Mode::Slow || settings.utilization > 0)
}

fn round_for(is_exact: bool, is_running: bool, is_resting: bool) -> Round {
    match (is_exact, is_running, is_resting) {
        (true, ..) => Round::Exact,
        (false, false, true) => Round::None,
        (false, running, _) => Round::Automatic { running },
    }
}

fn is_only_levelling(plan: &Plan) -> bool {
    let levels = |transfer: &Transfer| transfer.urgency == Urgency::Rebalance;
    plan.obstacles.is_empty() && !plan.transfers.is_empty() && plan.transfers.iter().all(levels)
}

impl Jobs {
    pub(super) fn situation(&self) -> Situation {
        let roster = self.pool.members.roster();
        Situation {
            epoch: roster.epoch,
            damage_cleared: self.pool.damage_cleared(),
            standings: roster.members.iter().map(|member| self.pool.standing(member)).collect(),
        }
    }

    /// Leaves out levelling where the settings forbid it.
    pub(super) async fn plan(&self, mut inventory: Inventory, round: Round) -> (Inventory, Plan) {
        let levels = allows_levelling(&self.pool.members.shared.settings());
        let plan = move || {
            let round = if levels { round } else { Round::None };
            let mut plan = plan::plan(&inventory, round);
            if withhold_working_room(&mut inventory, &plan) {
                plan = plan::plan(&inventory, round);
            }
            plan.transfers.retain(|transfer| levels || transfer.urgency != Urgency::Rebalance);
            (inventory, plan)
        };
        self.pool.workers.compute(plan).await
    }

    pub(super) async fn move_chunks(self: &Arc<Self>) -> Again {
        // The chunks that could not be moved, and the urgencies of which nothing could, in the situation `failed_in`.
        let (mut failed, mut fruitless, mut is_levelling) = (BTreeMap::new(), Vec::new(), false);
        let mut failed_in = self.situation();
        if let Some(wait) = self.board.lock().time_to_retry(&failed_in) {
            return Ok(Some(wait));
        }
        loop {
            self.pool.collect_garbage(None).await?;
            let (situation, roster, started) = (self.situation(), self.pool.members.roster(), Instant::now());
            if roster.paused || self.pool.stopping.is_set() {
                self.board.lock().work.values_mut().for_each(|progress| progress.rest());
                return Ok(None);
            }
            if std::mem::replace(&mut failed_in, situation.clone()) != situation {
                (failed, fruitless) = Default::default();
            }
            let is_resting = self.board.lock().rest_until.is_some_and(|until| started < until);
            let (inventory, plan) =
                self.plan(self.pool.snapshot(&roster), round_for(roster.exact_round, is_levelling, is_resting)).await;
            let planning = started.elapsed();
            // Levelling can take days, and an emptied disk need not wait for it.
            if is_only_levelling(&plan) && self.finish_removals(&situation).await? {
                continue;
            }
            self.board.lock().post(&inventory, &plan, &situation);

            let Some(urgency) =
                plan.transfers.iter().map(|transfer| transfer.urgency).find(|urgency| !fruitless.contains(urgency))
            else {
                if self.finish_removals(&situation).await? || self.conclude(&roster, &plan, &failed).await? {
                    continue;
                }
                let board = &mut *self.board.lock();
                if is_levelling {
                    board.rest_until = Some(Instant::now() + REST);
                }
                let is_stuck = board.work.values().any(|progress| progress.stuck.is_some());
                board.retry_at =
                    Some(Instant::now() + if failed.is_empty() { planning * PLANNING_SHARE } else { STUCK_RETRY });
                return Ok(Some(if is_stuck { STUCK_RETRY } else { REST }));
            };
            is_levelling |= urgency == Urgency::Rebalance;
            if self.run(&inventory, &plan, urgency, &roster, situation, &mut failed).await? == 0 {
                fruitless.push(urgency);
            } else {
                // A new copy protects nothing after a crash until its record is durable.
                self.pool.meta.flush_all().await?;
                self.board.lock().forget_failures(Job::Mover);
                fruitless.clear();
                failed.retain(|_, fault| *fault != Fault::NoSpace);
            }
        }
    }

    async fn run(
        self: &Arc<Self>,
        inventory: &Inventory,
        plan: &Plan,
        urgency: Urgency,
        roster: &Roster,
        situation: Situation,
        failed: &mut BTreeMap<ChunkKey, Fault>,
    ) -> Outcome<u64> {
        let (settings, cancel) = (self.pool.members.shared.settings(), Arc::new(Latch::default()));
        let mode = match settings.mode {
            Mode::Slow if urgency != Urgency::Rebalance => Mode::Auto,
            mode => mode,
        };
        let pace = match urgency {
            _ if mode == Mode::Fast => Pace::Unyielding,
            Urgency::Repair { copies_left: ..=1 } => Pace::Urgent,
            _ => Pace::Yielding,
        };
        let is_forced = |disk| roster.member(disk).is_some_and(|member| member.forced);
        let due = plan.transfers.iter().filter(|transfer| transfer.urgency == urgency);
        let pickers = pickers(inventory, due, settings.acceptable_difference, |transfer| Order {
            from: inventory.classes[transfer.class].0.clone(),
            to: transfer.to.clone(),
            lane: Lane::Background(pace),
            salvage: transfer.losses(inventory).any(is_forced),
            cancel: cancel.clone(),
        });
        let lacking = self.lacking_copies();
        // Where repair is stuck, each new chunk lacks a copy, and that must not keep interrupting everything else.
        let can_repair = plan.obstacles.iter().all(|obstacle| kind_of(obstacle.urgency) != WorkKind::Repair);
        let is_overtaken = || can_repair && kind_of(urgency) != WorkKind::Repair && self.lacking_copies() > lacking;
        let _moving = self.moving.lock().await;
        if self.situation() != situation {
            return Ok(0);
        }
        self.board.lock().is_moving = true;
        let moved = Run::new(self, kind_of(urgency), mode, situation, cancel, pickers, failed).go(is_overtaken).await;
        self.board.lock().is_moving = false;
        moved
    }

    /// Nothing more can be moved: says why, and ends the round. Returns whether to plan again.
    async fn conclude(
        self: &Arc<Self>,
        roster: &Roster,
        plan: &Plan,
        failed: &BTreeMap<ChunkKey, Fault>,
    ) -> Outcome<bool> {
        let unreadable = self.blame(failed).await?;
        self.board.lock().conclude(plan, unreadable);
        if roster.exact_round && self.unswept().is_empty() {
            // A command that came in meanwhile gets a round of its own.
            self.pool.members.change(|now| now.exact_round = now.epoch != roster.epoch).await?;
            return Ok(self.pool.members.roster().exact_round);
        }
        Ok(false)
    }

    /// Notes the files whose chunks could not be read, and says what to do about them.
    async fn blame(self: &Arc<Self>, failed: &BTreeMap<ChunkKey, Fault>) -> Outcome<Option<String>> {
        let mut lost: BTreeMap<ChunkKey, BlockSet> = BTreeMap::new();
        for key in failed.keys().take(MOST_BLAMED) {
            let findings = self.pool.verify(*key, Lane::Background(Pace::Yielding)).await?;
            lost.extend((!findings.lost.is_empty()).then_some((*key, findings.lost)));
        }
        let files: Vec<_> = self.pool.owners(&lost).await?.into_iter().collect();
        files.iter().for_each(|ino| self.pool.note_damage(*ino));
        let Some(fault) = failed.values().next() else { return Ok(None) };
        let count = failed.len();
        if files.is_empty() {
            return Ok(Some(format!(
                "{count} chunks cannot be copied: {fault}; mend the disks or add one, and it is tried again"
            )));
        }
        let first = self.name_files(&files[..1]).await.paths.pop().unwrap_or_default();
        Ok(Some(format!(
            "{count} chunks cannot be copied, among them one of {first}: {fault}; restore or delete the files that \
             `keelfs status` names, or give up the unreadable parts with `keelfs disk remove --force`"
        )))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_round_is_followed_by_a_rest_that_only_the_operator_cuts_short() {
        assert_eq!(round_for(false, false, true), Round::None);
        assert_eq!(round_for(true, false, true), Round::Exact);
        assert_eq!(round_for(false, false, false), Round::Automatic { running: false });
        assert_eq!(round_for(false, true, true), Round::Automatic { running: true });
    }

    #[test]
    fn off_and_a_utilization_of_zero_stop_levelling() {
        let with = |mode, utilization| allows_levelling(&Settings { mode, utilization, ..Settings::default() });
        assert_eq!(
            [with(Mode::Off, 20), with(Mode::Slow, 0), with(Mode::Slow, 20), with(Mode::Auto, 0)],
            [false, false, true, true]
        );
    }
}
