//! Takes and deletes snapshots as the schedule says. All that it goes by is in memory, so looking wakes no disk.

use super::schedule::{Schedule, name_at};
use super::{Error, Snapshots};
use crate::events::{Event, Kind};
use crate::io::{self, Bell, Latch};
use crate::meta::{Origin, Snapshot};
use crate::pool::Pool;
use crate::units::unix_now;
use bytes::Bytes;
use parking_lot::Mutex;
use std::sync::Arc;
use std::time::Duration;

/// A timer for the end of the period would miss a clock that is set, a host that is suspended, and the first change.
const LOOK: Duration = Duration::from_secs(10);
const RETRY: Duration = Duration::from_secs(60);

pub struct Scheduler {
    pool: Arc<Pool>,
    snapshots: Arc<Snapshots>,
    new_settings: Bell,
    stopping: Latch,
    stepping: async_lock::Mutex<()>,
    failure: Mutex<Option<String>>,
}

impl Scheduler {
    pub fn new(pool: Arc<Pool>, snapshots: Arc<Snapshots>) -> Arc<Scheduler> {
        let (new_settings, stopping, stepping, failure) = Default::default();
        Arc::new(Scheduler { pool, snapshots, new_settings, stopping, stepping, failure })
    }

    /// Runs until it is stopped, and rests whenever the mount `is_read_only`.
    pub async fn run(&self, is_read_only: impl Fn() -> bool) {
        loop {
            let stepping = self.stepping.lock().await;
            if self.stopping.is_set() {
                return;
            }
            let schedule = Schedule::of(&self.pool.members.shared.settings());
            let outcome = if schedule.is_off() || is_read_only() { Ok(()) } else { self.step(&schedule).await };
            let rest = if outcome.is_ok() { LOOK } else { RETRY };
            self.report(outcome);
            drop(stepping);
            let news = self.new_settings.heard();
            let wait = async { if schedule.is_off() { news.await } else { _ = io::within(rest, news).await } };
            self.stopping.unless_set(wait).await;
        }
    }

    pub fn note_new_settings(&self) {
        self.new_settings.ring();
    }

    /// Why the last step failed, if it did.
    pub fn failure(&self) -> Option<String> {
        self.failure.lock().clone()
    }

    /// Waits for the step under way, unless a hung disk holds it up.
    pub async fn stop(&self) {
        self.stopping.set();
        io::within_running(self.pool.members.shared.settings().timeout, self.stepping.lock()).await;
    }

    async fn step(&self, schedule: &Schedule) -> Result<(), Error> {
        let (now, last) = (unix_now(), scheduled(&self.pool).last().map(time_of));
        let mut taken = Ok(());
        if schedule.is_due(last, now) && self.pool.files.snapshots.has_changes() {
            taken = self.snapshots.create(Some(name_at(now).as_bytes()), Origin::Schedule).await.map(drop);
        }
        // Deleting may be what makes room for the next try. Taking can be slow, so the settings are read again.
        match &expired(&self.pool, &Schedule::of(&self.pool.members.shared.settings()))[..] {
            [] => taken,
            names => taken.and(self.snapshots.delete(names).await),
        }
    }

    /// A run of failures is one event.
    fn report(&self, outcome: Result<(), Error>) {
        let failure = outcome.err().map(|error| error.to_string());
        let before = std::mem::replace(&mut *self.failure.lock(), failure.clone());
        if let (None, Some(cause)) = (before, failure) {
            let message = format!("scheduled snapshots are failing: {cause}");
            self.pool.members.shared.events.record(Event::error(Kind::Work, message));
        }
    }
}

fn scheduled(pool: &Pool) -> Vec<Snapshot> {
    pool.files.snapshots.list().into_iter().filter(|snapshot| snapshot.origin == Origin::Schedule).collect()
}

/// The names of the snapshots that `schedule` does not keep.
pub fn expired(pool: &Pool, schedule: &Schedule) -> Vec<Bytes> {
    let scheduled = scheduled(pool);
    let times: Vec<_> = scheduled.iter().map(time_of).collect();
    schedule.expired(&times).into_iter().map(|at| scheduled[at].name.clone()).collect()
}

fn time_of(snapshot: &Snapshot) -> u64 {
    snapshot.taken.seconds.try_into().unwrap_or(0)
}
