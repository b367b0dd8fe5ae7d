//! What the jobs show of their progress.

use crate::disk::Fault;
use crate::plan::Standing;
use crate::report::{Work, WorkKind};
use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

/// The rate, and so the time left, is taken over this long.
const RATE_WINDOW: Duration = Duration::from_secs(60);

/// What a plan was made for. When it changes, so may the plan.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Situation {
    pub epoch: u64,
    pub standings: Vec<Standing>,
}

#[derive(Default)]
pub struct Progress {
    done: u64,
    left: u64,
    /// How much was done at some recent times.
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
    pub limit: Option<String>,
    /// No round of levelling starts by itself before this.
    pub rest_until: Option<Instant>,
    /// Stuck work is not tried again before this, unless the situation changes.
    pub retry_at: Option<Instant>,
    pub is_moving: bool,
    /// The last cause that was logged for stuck work, so that retries do not repeat it.
    pub logged_stuck: Option<String>,
    /// Why the last change to the metadata's replicas failed.
    pub replica_trouble: Option<Fault>,
    /// The situation in which chunks that a crash left marked were last looked at.
    pub recovered_in: Situation,
    pub is_settling: bool,
}

impl Progress {
    pub fn expect(&mut self, left: u64) {
        self.left = left;
        if self.history.is_empty() {
            self.history.push_back((Instant::now(), self.done));
        }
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

    pub fn rate(&self) -> u64 {
        self.history.front().map_or(0, |(when, done)| ((self.done - done) as f64 / when.elapsed().as_secs_f64()) as u64)
    }

    pub fn report(&self, kind: WorkKind) -> Work {
        let rate = self.rate();
        let eta = (rate > 0).then(|| self.left.div_ceil(rate));
        Work { kind, done: self.done, total: self.done + self.left, rate, eta, stuck: self.stuck.clone() }
    }
}
