//! Noticing trouble that no request runs into, and telling of it.

use super::job::Again;
use super::paths::name_files_within;
use crate::events::{Event, Kind};
use crate::ids::Ino;
use crate::io;
use crate::pool::Pool;
use futures_util::future::join_all;
use parking_lot::Mutex;
use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// How often the disks' filesystems are looked at when nobody asks. That wakes no drive.
const ROUND: Duration = Duration::from_secs(60);
/// A look takes microseconds, unless the filesystem is stuck.
const TIMEOUT: Duration = Duration::from_millis(500);
/// Each gets an event of its own. Any more are only counted.
const FILES_NAMED: usize = 10;

pub struct Lookout {
    pool: Arc<Pool>,
    next_round: Mutex<Instant>,
    /// The damaged files that have been reported.
    reported: Mutex<BTreeSet<Ino>>,
}

impl Lookout {
    pub(super) fn new(pool: Arc<Pool>) -> Lookout {
        let reported = Mutex::new(pool.files.damage.files().into_iter().collect());
        Lookout { pool, next_round: Mutex::new(Instant::now()), reported }
    }

    pub(super) async fn step(&self) -> Again {
        let (is_due, rest) = self.start_round(Instant::now());
        if is_due {
            self.inspect_disks().await;
        }
        self.report_new_damage().await;
        Ok(Some(rest))
    }

    /// Whether a round is due, and how long until the next.
    fn start_round(&self, now: Instant) -> (bool, Duration) {
        let mut next_round = self.next_round.lock();
        let is_due = now >= *next_round;
        if is_due {
            *next_round = now + ROUND;
        }
        (is_due, *next_round - now)
    }

    pub async fn inspect_disks(&self) {
        let disks = self.pool.members.disks();
        io::within(TIMEOUT, join_all(disks.iter().map(|disk| disk.inspect()).collect::<Vec<_>>())).await;
    }

    fn take_newly_damaged(&self) -> Vec<Ino> {
        let mut reported = self.reported.lock();
        let known = std::mem::replace(&mut *reported, self.pool.files.damage.files().into_iter().collect());
        reported.difference(&known).copied().collect()
    }

    /// Records events for the files that have become damaged since the last call.
    pub async fn report_new_damage(&self) {
        let fresh = self.take_newly_damaged();
        let (named, rest) = fresh.split_at(fresh.len().min(FILES_NAMED));
        let paths = name_files_within(&self.pool, named, 4 * TIMEOUT).await.paths;
        let tell = |message| self.pool.members.shared.events.record(Event::error(Kind::File, message));
        paths.iter().for_each(|path| tell(format!("{path} has data that no copy can supply; restore or delete it")));
        if !rest.is_empty() {
            tell(format!("{} more files are damaged; `keelfs status --json` lists them", rest.len()));
        }
    }
}
