//! What the jobs show of their progress.

use super::Job;
use crate::disk::Fault;
use crate::events::{Event, Kind, Recorder};
use crate::plan::{Inventory, Plan, Standing, Uneven, Urgency};
use crate::report::{Work, WorkKind};
use crate::units::show_size;
use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

/// The rate, and so the time left, is taken over this long.
const RATE_WINDOW: Duration = Duration::from_secs(60);
const LEAST_SAMPLE: Duration = Duration::from_millis(150);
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

/// What a plan was made for. When it changes, so may the plan.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Situation {
    pub epoch: u64,
    /// Deleting a damaged file may free work that was stuck on it.
    pub damage_cleared: u64,
    pub standings: Vec<Standing>,
}

#[derive(Default)]
pub struct Progress {
    done: u64,
    left: u64,
    /// How much was done at some recent times. It starts with the first result, which took longer than later ones do.
    history: VecDeque<(Instant, u64)>,
    pub stuck: Option<String>,
}

#[derive(Default)]
pub struct Board {
    pub work: BTreeMap<WorkKind, Progress>,
    /// What the mover last planned for.
    pub situation: Situation,
    pub moved: u64,
    /// Why the last plan could not make usage equal.
    pub limit: Option<Uneven>,
    /// No round of levelling starts by itself before this.
    pub rest_until: Option<Instant>,
    /// The mover does not plan again before this, unless the situation changes.
    pub retry_at: Option<Instant>,
    pub is_moving: bool,
    /// Counts the changes to numbers of copies, so that none is missed by a search that finds nothing to pass down.
    pub copies_changed: u64,
    /// The last cause that was logged for stuck work, so that retries do not repeat it.
    logged_stuck: Option<String>,
    /// Why the last change to the metadata's replicas failed.
    pub replica_trouble: Option<Fault>,
    /// The situation in which chunks that a crash left marked were last looked at.
    pub recovered_in: Situation,
    pub is_settling: bool,
    /// The situation in which a hung disk last kept emptied disks from leaving.
    pub stalled_in: Option<Situation>,
    failures: BTreeMap<Job, Failure>,
    events: Arc<Recorder>,
}

/// A job's last step, which failed.
struct Failure {
    fault: Fault,
    situation: Situation,
    in_a_row: u32,
}

impl Board {
    pub fn new(events: Arc<Recorder>) -> Board {
        Board { events, ..Board::default() }
    }

    pub(super) fn note_failure(&mut self, job: Job, fault: Fault, situation: Situation) {
        let in_a_row = self.failures.get(&job).map_or(1, |last| last.in_a_row.saturating_add(1));
        if in_a_row == LASTING_FAILURE {
            self.events.record(Event::error(Kind::Work, format!("the {job:?} job keeps failing: {fault}")));
        }
        self.failures.insert(job, Failure { fault, situation, in_a_row });
    }

    pub(super) fn forget_failures(&mut self, job: Job) {
        self.failures.remove(&job);
    }

    /// Why a job behind this kind of work keeps failing. A new situation may be the cure, so it gets a try first.
    pub fn lasting_failure(&self, kind: WorkKind, situation: &Situation) -> Option<Fault> {
        let jobs: &[Job] = match kind {
            WorkKind::Recovery => &[Job::Recovery],
            WorkKind::Repair => &[Job::Recopy, Job::Mover],
            // A round with no moves left stays open until every disk is swept.
            WorkKind::Rebalance if self.situation == *situation && !self.work.contains_key(&kind) => {
                &[Job::Mover, Job::Recovery]
            }
            WorkKind::Removal | WorkKind::Rebalance => &[Job::Mover],
            WorkKind::Scrub => &[Job::Scrub],
        };
        let mut failures = jobs.iter().filter_map(|job| self.failures.get(job));
        failures.find(|last| last.in_a_row >= LASTING_FAILURE && last.situation == *situation).map(|last| last.fault)
    }

    /// How long the mover is to wait before it plans again.
    pub fn time_to_retry(&self, situation: &Situation) -> Option<Duration> {
        self.retry_at.filter(|_| self.situation == *situation)?.checked_duration_since(Instant::now())
    }

    /// Returns whether it is due, which it is once in each situation.
    pub fn start_settling(&mut self, situation: Situation) -> bool {
        self.is_settling = self.recovered_in != situation;
        self.recovered_in = situation;
        self.is_settling
    }

    /// Shows the work of a new plan.
    pub fn post(&mut self, inventory: &Inventory, plan: &Plan, situation: &Situation) {
        for kind in PLANNED_KINDS {
            let transfers = plan.transfers.iter().filter(|transfer| kind_of(transfer.urgency) == kind);
            if let Some(bytes) = transfers.map(|transfer| transfer.bytes_to_copy(inventory)).reduce(u64::saturating_add)
            {
                if !self.work.contains_key(&kind) {
                    let message = format!("{kind} starts, with {} to copy", show_size(bytes));
                    self.events.record(Event::info(Kind::Work, message));
                }
                let progress = self.work.entry(kind).or_default();
                progress.expect(bytes);
                progress.stuck = None;
            } else if !plan.transfers.is_empty() && plan.obstacles.is_empty() {
                // The plan concludes only after its other work.
                self.mark_done(kind);
            } else if self.situation != *situation {
                self.work.entry(kind).and_modify(|progress| progress.stuck = None);
            }
        }
        self.situation = situation.clone();
        self.limit = plan.limit;
    }

    /// Nothing more of `plan` can be done, so each kind of work is done or stuck. `failure` says why moves failed.
    pub fn conclude(&mut self, plan: &Plan, failure: Option<String>) {
        let obstacles = plan.obstacles_by_cause();
        for kind in PLANNED_KINDS {
            let obstacles = obstacles.iter().filter(|obstacle| kind_of(obstacle.urgency) == kind);
            let is_left =
                kind != WorkKind::Rebalance && plan.transfers.iter().any(|transfer| kind_of(transfer.urgency) == kind);
            let causes = obstacles.clone().map(ToString::to_string).chain(failure.clone().filter(|_| is_left));
            match causes.reduce(|earlier, cause| format!("{earlier}. {cause}")) {
                Some(causes) => self.mark_stuck(kind, causes, obstacles.map(|obstacle| obstacle.amount.bytes).sum()),
                None => self.mark_done(kind),
            }
        }
    }

    fn mark_stuck(&mut self, kind: WorkKind, cause: String, blocked: u64) {
        let progress = self.work.entry(kind).or_default();
        progress.expect(if blocked > 0 { blocked } else { progress.left });
        progress.rest();
        if progress.stuck.replace(cause.clone()).is_none()
            && self.logged_stuck.replace(cause.clone()).as_ref() != Some(&cause)
        {
            self.events.record(Event::error(Kind::Work, format!("{kind} is stuck: {cause}")));
        }
    }

    fn mark_done(&mut self, kind: WorkKind) {
        if self.work.remove(&kind).is_some() {
            self.events.record(Event::info(Kind::Work, format!("{kind} is done")));
        }
    }
}

impl Progress {
    pub fn expect(&mut self, left: u64) {
        self.left = left;
    }

    pub fn advance(&mut self, bytes: u64) {
        (self.done, self.left) = (self.done + bytes, self.left.saturating_sub(bytes));
        if self.history.back().is_none_or(|(when, _)| when.elapsed() > RATE_WINDOW / 60) {
            self.history.push_back((Instant::now(), self.done));
        }
        while self.history.get(1).is_some_and(|(when, _)| when.elapsed() > RATE_WINDOW) {
            self.history.pop_front();
        }
    }

    /// Time spent waiting says nothing of the rate.
    pub fn rest(&mut self) {
        self.history.clear();
    }

    fn rate(&self) -> u64 {
        let since = self.history.front().filter(|(when, _)| when.elapsed() >= LEAST_SAMPLE);
        since.map_or(0, |(when, done)| ((self.done - done) as f64 / when.elapsed().as_secs_f64()) as u64)
    }

    pub fn report(&self, kind: WorkKind) -> Work {
        let rate = self.rate();
        let eta = (rate > 0).then(|| (self.left + rate / 2) / rate);
        Work { kind, done: self.done, total: self.done + self.left, rate, eta, stuck: self.stuck.clone() }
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
        let mut board = Board::default();
        board.conclude(&Plan { obstacles, ..Plan::default() }, None);
        let work = board.work[&WorkKind::Repair].report(WorkKind::Repair);
        let cause = work.stuck.unwrap();
        assert!(cause.starts_with("44 chunks") && cause.contains("20 B short") && cause.contains(". 12 chunks"));
        assert_eq!(work.total, 56);
    }

    #[test]
    fn finished_work_leaves_the_board_while_other_work_goes_on() {
        let mut board = Board::default();
        for urgencies in [&[Urgency::Repair { copies_left: 1 }, Urgency::Rebalance][..], &[Urgency::Rebalance]] {
            let transfer =
                |&urgency| Transfer { class: 0, to: Default::default(), amount: Default::default(), urgency };
            let plan = Plan { transfers: urgencies.iter().map(transfer).collect(), ..Plan::default() };
            board.post(&Inventory::default(), &plan, &Situation::default());
            assert!(board.work.keys().copied().eq(urgencies.iter().copied().map(kind_of)));
        }
    }

    #[test]
    fn progress_never_passes_its_total_and_the_time_left_follows_the_rate() {
        let mut progress = Progress::default();
        progress.expect(1_000_000);
        progress.history.push_back((Instant::now() - Duration::from_secs(50), 0));
        progress.advance(500_000);
        assert!(progress.report(WorkKind::Repair).eta.is_some_and(|eta| (50..60).contains(&eta)));
        progress.advance(700_000);
        let work = progress.report(WorkKind::Repair);
        assert_eq!((work.done, work.total, work.eta), (1_200_000, 1_200_000, Some(0)));
    }
}
