//! Repair, removal and rebalancing: when to plan, and what to do with the plan.

mod picker;
mod run;

use super::board::{Board, kind_of};
use super::holdings::{chunks_lacking_copies, unswept_disks};
use super::job::{Again, Job};
use super::paths::name_files;
use super::planning::make_plan;
use super::removal::Removal;
use super::situation::Situation;
use crate::blocks::BlockSet;
use crate::disk::{Fault, Lane, Outcome, Pace, Roster};
use crate::ids::ChunkKey;
use crate::io::Latch;
use crate::plan::{Inventory, Plan, Round, Transfer, Urgency};
use crate::pool::Pool;
use crate::report::WorkKind;
use crate::settings::Mode;
use crate::store::Order;
use async_lock::MutexGuard;
use parking_lot::Mutex;
use picker::pickers;
use run::Run;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// After a round of levelling, and between looks at an idle pool, whose disks may hold other people's files.
const REST: Duration = Duration::from_secs(60);
const STUCK_RETRY: Duration = Duration::from_secs(30);
/// Planning takes at most one part in this many of an unchanging pool's time.
const PLANNING_SHARE: u32 = 100;
/// How many of the chunks that failed to move are read again, to find the files that they hurt.
const MOST_VERIFIED: usize = 1000;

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

pub struct Mover {
    pool: Arc<Pool>,
    board: Arc<Board>,
    removal: Arc<Removal>,
    moving: async_lock::Mutex<()>,
    delays: Mutex<Delays>,
}

#[derive(Default)]
struct Delays {
    /// No round of levelling starts by itself before this.
    rest_until: Option<Instant>,
    /// No plan is made before this, unless the situation changes.
    retry_at: Option<Instant>,
}

/// While this is held, nothing else moves chunks in the background.
pub struct Moving<'a> {
    _guard: MutexGuard<'a, ()>,
}

impl Mover {
    pub(super) fn new(pool: Arc<Pool>, board: Arc<Board>, removal: Arc<Removal>) -> Mover {
        Mover { pool, board, removal, moving: async_lock::Mutex::new(()), delays: Mutex::default() }
    }

    /// Waits for the moves under way. A change to the roster cuts them short.
    pub async fn lock(&self) -> Moving<'_> {
        Moving { _guard: self.moving.lock().await }
    }

    /// Has the next step plan, even if the situation is the same.
    pub(super) fn cancel_retry_delay(&self) {
        self.delays.lock().retry_at = None;
    }

    fn time_to_retry(&self, situation: &Situation) -> Option<Duration> {
        let retry_at = self.delays.lock().retry_at?;
        retry_at.checked_duration_since(Instant::now()).filter(|_| self.board.is_planned_for(situation))
    }

    pub(super) async fn step(&self) -> Again {
        // `failed` has the chunks that could not be moved, and `exhausted` the urgencies whose last run moved nothing.
        // Both are skipped until the situation differs from `failed_in`.
        let (mut failed, mut exhausted, mut is_levelling) = (BTreeMap::new(), Vec::new(), false);
        let mut failed_in = Situation::of(&self.pool);
        if let Some(wait) = self.time_to_retry(&failed_in) {
            return Ok(Some(wait));
        }
        loop {
            self.pool.store.garbage.collect(None).await?;
            let (situation, roster, started) = (Situation::of(&self.pool), self.pool.members.roster(), Instant::now());
            if roster.paused || self.pool.stopping.is_set() {
                self.board.reset_rates();
                return Ok(None);
            }
            if std::mem::replace(&mut failed_in, situation.clone()) != situation {
                (failed, exhausted) = Default::default();
            }
            let is_resting = self.delays.lock().rest_until.is_some_and(|until| started < until);
            let round = round_for(roster.exact_round, is_levelling, is_resting);
            let (inventory, plan) = make_plan(&self.pool, self.pool.store.space.inventory(&roster), round).await;
            let planning = started.elapsed();
            // Levelling can take days, and an emptied disk need not wait for it.
            if is_only_levelling(&plan) && self.removal.finish(&situation).await? {
                continue;
            }
            self.board.show_plan(&inventory, &plan, &situation);

            let Some(urgency) =
                plan.transfers.iter().map(|transfer| transfer.urgency).find(|urgency| !exhausted.contains(urgency))
            else {
                if self.removal.finish(&situation).await? || self.conclude(&roster, &plan, &failed).await? {
                    continue;
                }
                let (is_stuck, mut delays) = (self.board.has_stuck_work(), self.delays.lock());
                if is_levelling {
                    delays.rest_until = Some(Instant::now() + REST);
                }
                delays.retry_at =
                    Some(Instant::now() + if failed.is_empty() { planning * PLANNING_SHARE } else { STUCK_RETRY });
                return Ok(Some(if is_stuck { STUCK_RETRY } else { REST }));
            };
            is_levelling |= urgency == Urgency::Rebalance;
            if self.run(&inventory, &plan, urgency, &roster, situation, &mut failed).await? == 0 {
                exhausted.push(urgency);
            } else {
                // A new copy protects nothing after a crash until its record is durable.
                self.pool.meta.flush_all().await?;
                self.board.forget_failures(Job::Mover);
                exhausted.clear();
                failed.retain(|_, fault| *fault != Fault::NoSpace);
            }
        }
    }

    /// Carries out the transfers of one urgency, and returns how many chunks it moved.
    async fn run(
        &self,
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
        let lacking = chunks_lacking_copies(&self.pool);
        // Where repair is stuck, each new chunk lacks a copy, and that must not keep interrupting everything else.
        let can_repair = plan.obstacles.iter().all(|obstacle| kind_of(obstacle.urgency) != WorkKind::Repair);
        let is_overtaken =
            || can_repair && kind_of(urgency) != WorkKind::Repair && chunks_lacking_copies(&self.pool) > lacking;
        let _moving = self.lock().await;
        if Situation::of(&self.pool) != situation {
            return Ok(0);
        }
        self.board.set_moving(true);
        let run = Run::new(&self.pool, &self.board, kind_of(urgency), mode, cancel, pickers, failed);
        let moved = run.go(|| Situation::of(&self.pool) != situation || is_overtaken()).await;
        self.board.set_moving(false);
        moved
    }

    /// Nothing more can be moved: says why, and ends the round. Returns whether to plan again.
    async fn conclude(&self, roster: &Roster, plan: &Plan, failed: &BTreeMap<ChunkKey, Fault>) -> Outcome<bool> {
        let unreadable = self.explain_failures(failed).await?;
        self.board.conclude(plan, unreadable);
        if roster.exact_round && unswept_disks(&self.pool).is_empty() {
            // A command that came in meanwhile gets a round of its own.
            self.pool.members.change(|now| now.exact_round = now.epoch != roster.epoch).await?;
            return Ok(self.pool.members.roster().exact_round);
        }
        Ok(false)
    }

    /// Notes the files whose chunks could not be read, and says what to do about them.
    async fn explain_failures(&self, failed: &BTreeMap<ChunkKey, Fault>) -> Outcome<Option<String>> {
        let mut lost: BTreeMap<ChunkKey, BlockSet> = BTreeMap::new();
        for key in failed.keys().take(MOST_VERIFIED) {
            let findings = self.pool.store.verifier.verify(*key, Lane::Background(Pace::Yielding)).await?;
            lost.extend((!findings.lost.is_empty()).then_some((*key, findings.lost)));
        }
        let files: Vec<_> = self.pool.files.damage.owners(&lost).await?.into_iter().collect();
        files.iter().for_each(|ino| self.pool.files.damage.note(*ino));
        let Some(fault) = failed.values().next() else { return Ok(None) };
        let count = failed.len();
        if files.is_empty() {
            return Ok(Some(format!(
                "{count} chunks cannot be copied: {fault}; mend the disks or add one, and it is tried again"
            )));
        }
        let first = name_files(&self.pool, &files[..1]).await.paths.pop().unwrap_or_default();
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
}
