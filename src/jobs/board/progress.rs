//! How far one kind of work has come, and how fast it goes.

use crate::report::{Work, WorkKind};
use std::collections::VecDeque;
use std::time::{Duration, Instant};

/// The rate, and so the time left, is taken over this long.
const RATE_WINDOW: Duration = Duration::from_secs(60);
const LEAST_SAMPLE: Duration = Duration::from_millis(150);

#[derive(Default)]
pub struct Progress {
    done: u64,
    left: u64,
    /// How much was done at some recent times. It starts with the first result, which took longer than later ones do.
    history: VecDeque<(Instant, u64)>,
    stuck: Option<String>,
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

    /// For when the work waits, since that time would make the rate look lower.
    pub fn reset_rate(&mut self) {
        self.history.clear();
    }

    pub fn is_stuck(&self) -> bool {
        self.stuck.is_some()
    }

    /// `blocked` is the bytes that cannot be copied, or 0 if that is unknown. Returns whether it was not stuck before.
    pub fn set_stuck(&mut self, cause: String, blocked: u64) -> bool {
        if blocked > 0 {
            self.left = blocked;
        }
        self.reset_rate();
        self.stuck.replace(cause).is_none()
    }

    pub fn clear_stuck(&mut self) {
        self.stuck = None;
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
