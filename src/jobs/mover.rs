//! Repair, removal and rebalancing: when to plan, and what to do with the plan.

use super::board::Situation;
use super::picker::{Picker, Quota};
use super::run::Run;
use super::{Again, Jobs};
use crate::blocks::BlockSet;
use crate::disk::{Fault, Lane, Outcome, Pace, Roster};
use crate::ids::ChunkKey;
use crate::io::Latch;
use crate::plan::{self, Plan, Round, Snapshot, Transfer, Urgency};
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
const KINDS: [WorkKind; 3] = [WorkKind::Repair, WorkKind::Removal, WorkKind::Rebalance];

fn kind_of(urgency: Urgency) -> WorkKind {
    match urgency {
        Urgency::Repair { .. } => WorkKind::Repair,
        Urgency::Removal => WorkKind::Removal,
        Urgency::Rebalance => WorkKind::Rebalance,
    }
}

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

impl Jobs {
    pub(super) fn situation(&self) -> Situation {
        let roster = self.pool.members.roster();
        Situation {
            epoch: roster.epoch,
            standings: roster.members.iter().map(|member| self.pool.standing(member)).collect(),
        }
    }

    /// Leaves out levelling where the settings forbid it.
    pub(super) async fn plan(&self, snapshot: Snapshot, round: Round) -> (Snapshot, Plan) {
        let levels = allows_levelling(&self.pool.members.shared.settings());
        let plan = move || {
            let mut plan = plan::plan(&snapshot, if levels { round } else { Round::None });
            plan.transfers.retain(|transfer| levels || transfer.urgency != Urgency::Rebalance);
            (snapshot, plan)
        };
        self.pool.workers.compute(plan).await
    }

    pub(super) async fn move_chunks(self: &Arc<Self>) -> Again {
        let (mut failed, mut is_levelling, mut fruitless) = (BTreeMap::new(), false, Vec::new());
        let mut failed_in = self.situation();
        {
            let board = self.board.lock();
            let wait = board.retry_at.and_then(|retry| retry.checked_duration_since(Instant::now()));
            if board.situation == failed_in && wait.is_some() {
                return Ok(wait);
            }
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
            let (snapshot, plan) =
                self.plan(self.pool.snapshot(&roster), round_for(roster.exact_round, is_levelling, is_resting)).await;
            let planning = started.elapsed();
            self.post(&snapshot, &plan, &situation);

            let Some(urgency) =
                plan.transfers.iter().map(|transfer| transfer.urgency).find(|urgency| !fruitless.contains(urgency))
            else {
                if self.conclude(&roster, &plan, &failed).await? {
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
            if self.run(&snapshot, &plan, urgency, &roster, situation, &mut failed).await? == 0 {
                fruitless.push(urgency);
            } else {
                fruitless.clear();
                failed.retain(|_, fault| *fault != Fault::NoSpace);
            }
        }
    }

    /// Puts a plan on the board.
    fn post(&self, snapshot: &Snapshot, plan: &Plan, situation: &Situation) {
        let board = &mut *self.board.lock();
        for kind in KINDS {
            let mut transfers = plan.transfers.iter().filter(|transfer| kind_of(transfer.urgency) == kind).peekable();
            if transfers.peek().is_some() {
                let bytes: u64 =
                    transfers.map(|transfer| transfer.amount.bytes * transfer.gains(snapshot).count() as u64).sum();
                if !board.work.contains_key(&kind) {
                    log::info!("{kind} starts, with {} to copy", crate::units::show_size(bytes));
                }
                let progress = board.work.entry(kind).or_default();
                progress.expect(bytes);
                progress.stuck = None;
            } else if board.situation != *situation {
                board.work.entry(kind).and_modify(|progress| progress.stuck = None);
            }
        }
        board.situation = situation.clone();
        board.limit = plan.limit.as_ref().map(ToString::to_string);
    }

    async fn run(
        self: &Arc<Self>,
        snapshot: &Snapshot,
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
        let (mut pickers, mut places) = (Vec::new(), BTreeMap::new());
        let due = plan.transfers.iter().filter(|transfer| transfer.urgency == urgency);
        for (number, transfer @ Transfer { class, to, amount, .. }) in due.enumerate() {
            let (from, tally) = &snapshot.classes[*class];
            let salvage = transfer.losses(snapshot).any(|disk| roster.member(disk).is_some_and(|member| member.forced));
            let order = Order {
                from: from.clone(),
                to: to.clone(),
                lane: Lane::Background(pace),
                salvage,
                cancel: cancel.clone(),
            };
            let crossing = plan::Crossing::of(snapshot, transfer, settings.acceptable_difference);
            let place = *places.entry(class).or_insert_with(|| {
                pickers.push(Picker::new(from, *tally));
                pickers.len() - 1
            });
            pickers[place].quotas.push(Quota::new(
                order,
                crossing,
                urgency == Urgency::Rebalance,
                *amount,
                *tally,
                number,
            ));
        }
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

    /// Nothing more can be moved: says why, lets emptied disks go, and ends the round. Returns whether to plan again.
    async fn conclude(
        self: &Arc<Self>,
        roster: &Roster,
        plan: &Plan,
        failed: &BTreeMap<ChunkKey, Fault>,
    ) -> Outcome<bool> {
        if self.finish_removals().await? {
            return Ok(true);
        }
        let unreadable = self.blame(failed).await?;
        {
            let board = &mut *self.board.lock();
            for kind in KINDS {
                let obstacle =
                    plan.obstacles.iter().find(|obstacle| kind_of(obstacle.urgency) == kind).map(ToString::to_string);
                let is_left = kind != WorkKind::Rebalance
                    && plan.transfers.iter().any(|transfer| kind_of(transfer.urgency) == kind);
                match obstacle.or(unreadable.clone().filter(|_| is_left)) {
                    Some(cause) => {
                        let progress = board.work.entry(kind).or_default();
                        progress.rest();
                        if progress.stuck.replace(cause.clone()).is_none()
                            && board.logged_stuck.replace(cause.clone()).as_ref() != Some(&cause)
                        {
                            log::warn!("{kind} is stuck: {cause}");
                        }
                    }
                    None if board.work.remove(&kind).is_some() => log::info!("{kind} is done"),
                    None => {}
                }
            }
        }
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
        for key in failed.keys().take(1000) {
            let findings = self.pool.verify(*key, Lane::Background(Pace::Yielding)).await?;
            lost.extend((!findings.lost.is_empty()).then_some((*key, findings.lost)));
        }
        let files: Vec<_> = self.pool.owners(&lost).await?.into_iter().collect();
        files.iter().for_each(|ino| self.pool.note_damage(*ino));
        let Some(fault) = failed.values().next() else { return Ok(None) };
        if files.is_empty() {
            let count = failed.len();
            return Ok(Some(format!(
                "{count} chunks cannot be copied: {fault}; mend the disks or add one, and it is tried again"
            )));
        }
        let first = self.name_files(&files[..1]).await.paths.pop().unwrap_or_default();
        Ok(Some(format!(
            "{} chunks cannot be copied, among them one of {first}: {fault}; restore or delete the files that `keelfs status` names, or give up \
             the unreadable parts with `keelfs disk remove --force`",
            failed.len()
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
