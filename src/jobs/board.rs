//! What the jobs publish of their progress and their failures.

mod progress;

use super::job::Job;
use super::situation::Situation;
use crate::disk::Fault;
use crate::events::{Event, Kind, Recorder};
use crate::plan::{Inventory, Plan, Uneven, Urgency};
use crate::report::{Work, WorkKind};
use crate::units::show_size;
use parking_lot::Mutex;
use progress::Progress;
use std::collections::BTreeMap;
use std::sync::Arc;

/// A job whose step has failed this often in a row is stuck.
const LASTING_FAILURE: u32 = 3;
const PLANNED_KINDS: [WorkKind; 3] = [WorkKind::Repair, WorkKind::Removal, WorkKind::Rebalance];

pub fn kind_of(urgency: Urgency) -> WorkKind {
    match urgency {
        Urgency::Repair { .. } => WorkKind::Repair,
        Urgency::Removal => WorkKind::Removal,
        Urgency::Rebalance => WorkKind::Rebalance,
    }
}

#[derive(Default)]
pub struct Board(Mutex<State>);

#[derive(Default)]
struct State {
    work: BTreeMap<WorkKind, Progress>,
    /// What the mover last planned for.
    planned_for: Situation,
    /// Why the last plan could not make usage equal.
    limit: Option<Uneven>,
    is_moving: bool,
    moved: u64,
    /// The last cause that was logged for stuck work, so that retries do not repeat it.
    logged_stuck: Option<String>,
    failures: BTreeMap<Job, Failure>,
    events: Arc<Recorder>,
}

/// A job's last step, which failed.
struct Failure {
    fault: Fault,
    situation: Situation,
    in_a_row: u32,
}

/// The board at one moment, as it applies to one situation.
pub(super) struct Summary {
    pub work: Vec<Work>,
    pub is_moving: bool,
    /// Whether the last plan was made for this situation. If not, what it found stuck may be so no longer.
    pub is_plan_current: bool,
    /// Why a job behind each kind of work keeps failing.
    pub lasting_failures: BTreeMap<WorkKind, Fault>,
}

impl Board {
    pub(super) fn new(events: Arc<Recorder>) -> Board {
        Board(Mutex::new(State { events, ..State::default() }))
    }

    /// The bytes that background work has copied since the pool was opened.
    pub fn moved(&self) -> u64 {
        self.0.lock().moved
    }

    /// Why the last plan could not make usage equal.
    pub fn limit(&self) -> Option<Uneven> {
        self.0.lock().limit
    }

    pub(super) fn is_planned_for(&self, situation: &Situation) -> bool {
        self.0.lock().planned_for == *situation
    }

    pub(super) fn has_stuck_work(&self) -> bool {
        self.0.lock().work.values().any(Progress::is_stuck)
    }

    pub(super) fn summary(&self, situation: &Situation) -> Summary {
        let state = self.0.lock();
        let kinds = PLANNED_KINDS.into_iter().chain([WorkKind::Recovery]);
        Summary {
            work: state.work.iter().map(|(kind, progress)| progress.report(*kind)).collect(),
            is_moving: state.is_moving,
            is_plan_current: state.planned_for == *situation,
            lasting_failures: kinds.filter_map(|kind| Some((kind, state.lasting_failure(kind, situation)?))).collect(),
        }
    }

    pub(super) fn note_failure(&self, job: Job, fault: Fault, situation: Situation) {
        let mut state = self.0.lock();
        let in_a_row = state.failures.get(&job).map_or(1, |last| last.in_a_row.saturating_add(1));
        if in_a_row == LASTING_FAILURE {
            state.events.record(Event::error(Kind::Work, format!("the {job:?} job keeps failing: {fault}")));
        }
        state.failures.insert(job, Failure { fault, situation, in_a_row });
    }

    pub(super) fn forget_failures(&self, job: Job) {
        self.0.lock().failures.remove(&job);
    }

    /// Lists the work of a new plan.
    pub(super) fn show_plan(&self, inventory: &Inventory, plan: &Plan, situation: &Situation) {
        let mut state = self.0.lock();
        for kind in PLANNED_KINDS {
            let transfers = plan.transfers.iter().filter(|transfer| kind_of(transfer.urgency) == kind);
            if let Some(bytes) = transfers.map(|transfer| transfer.bytes_to_copy(inventory)).reduce(u64::saturating_add)
            {
                if !state.work.contains_key(&kind) {
                    let message = format!("{kind} starts, with {} to copy", show_size(bytes));
                    state.events.record(Event::info(Kind::Work, message));
                }
                let progress = state.work.entry(kind).or_default();
                progress.expect(bytes);
                progress.clear_stuck();
            } else if !plan.transfers.is_empty() && plan.obstacles.is_empty() {
                // Otherwise it would stay listed until `conclude`, which comes only after the plan's other work.
                state.set_done(kind);
            } else if state.planned_for != *situation {
                state.work.entry(kind).and_modify(Progress::clear_stuck);
            }
        }
        state.planned_for = situation.clone();
        state.limit = plan.limit;
    }

    /// Nothing more of `plan` can be done, so each kind of work is done or stuck. `failure` says why moves failed.
    pub(super) fn conclude(&self, plan: &Plan, failure: Option<String>) {
        let (obstacles, mut state) = (plan.obstacles_by_cause(), self.0.lock());
        for kind in PLANNED_KINDS {
            let obstacles = obstacles.iter().filter(|obstacle| kind_of(obstacle.urgency) == kind);
            let is_left =
                kind != WorkKind::Rebalance && plan.transfers.iter().any(|transfer| kind_of(transfer.urgency) == kind);
            let causes = obstacles.clone().map(ToString::to_string).chain(failure.clone().filter(|_| is_left));
            match causes.reduce(|earlier, cause| format!("{earlier}. {cause}")) {
                Some(causes) => state.set_stuck(kind, causes, obstacles.map(|obstacle| obstacle.amount.bytes).sum()),
                None => state.set_done(kind),
            }
        }
    }

    pub(super) fn set_moving(&self, is_moving: bool) {
        self.0.lock().is_moving = is_moving;
    }

    pub(super) fn note_moved(&self, kind: WorkKind, bytes: u64) {
        let mut state = self.0.lock();
        state.moved += bytes;
        state.work.entry(kind).or_default().advance(bytes);
    }

    /// For when work is paused, since that time would make its rate look lower.
    pub(super) fn reset_rates(&self) {
        self.0.lock().work.values_mut().for_each(Progress::reset_rate);
    }

    pub(super) fn start_scrub(&self, bytes: u64) {
        self.0.lock().work.entry(WorkKind::Scrub).or_default().expect(bytes);
    }

    /// Returns how far the scrub has come.
    pub(super) fn note_scrubbed(&self, bytes: u64) -> Work {
        let mut state = self.0.lock();
        let progress = state.work.entry(WorkKind::Scrub).or_default();
        progress.advance(bytes);
        progress.report(WorkKind::Scrub)
    }

    pub(super) fn end_scrub(&self) {
        self.0.lock().work.remove(&WorkKind::Scrub);
    }
}

impl State {
    /// Failures in an earlier situation do not count, since the change may have cured them.
    fn lasting_failure(&self, kind: WorkKind, situation: &Situation) -> Option<Fault> {
        let jobs: &[Job] = match kind {
            WorkKind::Recovery => &[Job::Recovery],
            WorkKind::Repair => &[Job::Recopy, Job::Mover],
            // A round with no moves left stays open until every disk is swept.
            WorkKind::Rebalance if self.planned_for == *situation && !self.work.contains_key(&kind) => {
                &[Job::Mover, Job::Recovery]
            }
            WorkKind::Removal | WorkKind::Rebalance => &[Job::Mover],
            WorkKind::Cleanup => &[],
            WorkKind::Scrub => &[Job::Scrub],
        };
        let mut failures = jobs.iter().filter_map(|job| self.failures.get(job));
        failures.find(|last| last.in_a_row >= LASTING_FAILURE && last.situation == *situation).map(|last| last.fault)
    }

    fn set_stuck(&mut self, kind: WorkKind, cause: String, blocked: u64) {
        if self.work.entry(kind).or_default().set_stuck(cause.clone(), blocked)
            && self.logged_stuck.replace(cause.clone()).as_ref() != Some(&cause)
        {
            self.events.record(Event::error(Kind::Work, format!("{kind} is stuck: {cause}")));
        }
    }

    fn set_done(&mut self, kind: WorkKind) {
        if self.work.remove(&kind).is_some() {
            self.events.record(Event::info(Kind::Work, format!("{kind} is done")));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::{Cause, Obstacle, Tally, Transfer};

    #[test]
    fn stuck_work_accounts_for_every_chunk_that_is_blocked() {
        let obstacle = |copies_left, chunks, cause| Obstacle {
            urgency: Urgency::Repair { copies_left },
            amount: Tally { chunks, bytes: chunks },
            cause,
        };
        let (no_room, no_group) = (Cause::NoRoom { shortfall: 10 }, Cause::TooFewGroups { groups: 2, wanted: 3 });
        let obstacles = vec![obstacle(1, 40, no_room), obstacle(2, 4, no_room), obstacle(2, 12, no_group)];
        let board = Board::default();
        board.conclude(&Plan { obstacles, ..Plan::default() }, None);
        let work = board.summary(&Situation::default()).work.remove(0);
        let cause = work.stuck.unwrap();
        assert!(cause.starts_with("44 chunks") && cause.contains("20 B short") && cause.contains(". 12 chunks"));
        assert_eq!(work.total, 56);
    }

    #[test]
    fn finished_work_leaves_the_board_while_other_work_goes_on() {
        let board = Board::default();
        for urgencies in [&[Urgency::Repair { copies_left: 1 }, Urgency::Rebalance][..], &[Urgency::Rebalance]] {
            let transfer =
                |&urgency| Transfer { class: 0, to: Default::default(), amount: Default::default(), urgency };
            let plan = Plan { transfers: urgencies.iter().map(transfer).collect(), ..Plan::default() };
            board.show_plan(&Inventory::default(), &plan, &Situation::default());
            let work = board.summary(&Situation::default()).work;
            assert!(work.iter().map(|work| work.kind).eq(urgencies.iter().copied().map(kind_of)));
        }
    }
}
