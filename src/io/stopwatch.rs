//! Time during which this process ran, for the limits that judge a disk.
//!
//! The monotonic clock goes on while the process is stopped or frozen, or its virtual machine is paused. A disk may have
//! answered long ago by then, with nobody there to hear it. So while any stopwatch runs, a thread takes the process's
//! pulse, and a long gap between two beats is left out.

use super::{either, sleep};
use parking_lot::{Condvar, Mutex};
use std::sync::Once;
use std::time::{Duration, Instant};

const PULSE: Duration = Duration::from_millis(200);
/// A gap between beats counts for this much at most.
const LONGEST_GAP: Duration = Duration::from_millis(400);

#[derive(Default)]
struct Clock {
    ran: Duration,
    last_beat: Option<Instant>,
    stopwatches: usize,
}

impl Clock {
    /// Every reading is a beat too, so it does not matter which thread wakes first after a stop.
    fn beat(&mut self, now: Instant) -> Duration {
        self.ran += self.last_beat.replace(now).map_or(Duration::ZERO, |last| (now - last).min(LONGEST_GAP));
        self.ran
    }
}

static CLOCK: Mutex<Clock> = Mutex::new(Clock { ran: Duration::ZERO, last_beat: None, stopwatches: 0 });
static STARTED: Condvar = Condvar::new();

fn take_pulse() {
    loop {
        let mut clock = CLOCK.lock();
        while clock.stopwatches == 0 {
            STARTED.wait(&mut clock);
        }
        clock.beat(Instant::now());
        drop(clock);
        std::thread::sleep(PULSE);
    }
}

/// Keeps a thread waking, so it should be dropped once its time no longer matters.
pub struct Stopwatch(Duration);

impl Stopwatch {
    pub fn start() -> Stopwatch {
        static THREAD: Once = Once::new();
        THREAD.call_once(|| drop(std::thread::Builder::new().name("pulse".into()).spawn(take_pulse).expect("thread")));
        let mut clock = CLOCK.lock();
        clock.stopwatches += 1;
        STARTED.notify_one();
        Stopwatch(clock.beat(Instant::now()))
    }

    pub fn elapsed(&self) -> Duration {
        let mut clock = CLOCK.lock();
        clock.beat(Instant::now()) - self.0
    }

    /// The time so far, after which it starts again.
    pub fn lap(&mut self) -> Duration {
        let lap = self.elapsed();
        self.0 += lap;
        lap
    }
}

impl Drop for Stopwatch {
    fn drop(&mut self) {
        CLOCK.lock().stopwatches -= 1;
    }
}

/// Returns once the process has run for `duration`.
pub async fn run_for(duration: Duration) {
    let stopwatch = Stopwatch::start();
    while let Some(rest) = duration.checked_sub(stopwatch.elapsed()).filter(|rest| !rest.is_zero()) {
        sleep(rest).await;
    }
}

/// The outcome of `work`, unless the process runs for `limit` without it.
pub async fn within_running<T>(limit: Duration, work: impl Future<Output = T>) -> Option<T> {
    either(work, run_for(limit)).await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stop_is_left_out_and_the_time_around_it_is_not() {
        let (mut clock, start) = (Clock::default(), Instant::now());
        let mut beat = |millis| clock.beat(start + Duration::from_millis(millis)).as_millis();
        assert_eq!([0, 200, 410, 60_000, 60_200].map(&mut beat), [0, 200, 410, 810, 1010]);
    }
}
