//! Noticing trouble that no request runs into, and telling of it.

use super::{Again, Jobs};
use crate::events::{Event, Kind};
use crate::ids::Ino;
use crate::io;
use futures_util::future::join_all;
use std::collections::BTreeSet;
use std::time::{Duration, Instant};

/// How often the disks' filesystems are looked at when nobody asks. That reaches no drive.
const ROUND: Duration = Duration::from_secs(60);
/// A look takes microseconds, unless the filesystem is stuck.
const PATIENCE: Duration = Duration::from_millis(500);
/// Each gets an event of its own. Any more are only counted.
const FILES_NAMED: usize = 10;

pub(super) struct Lookout {
    next_round: Instant,
    /// The damaged files that have been told of.
    damaged: BTreeSet<Ino>,
}

impl Lookout {
    pub fn new(damaged: Vec<Ino>) -> Lookout {
        Lookout { next_round: Instant::now(), damaged: damaged.into_iter().collect() }
    }

    /// Whether a round is due, and how long until the next.
    fn start_round(&mut self, now: Instant) -> (bool, Duration) {
        let is_due = now >= self.next_round;
        if is_due {
            self.next_round = now + ROUND;
        }
        (is_due, self.next_round - now)
    }

    fn newly_damaged(&mut self, damaged: Vec<Ino>) -> Vec<Ino> {
        let known = std::mem::replace(&mut self.damaged, damaged.into_iter().collect());
        self.damaged.difference(&known).copied().collect()
    }
}

impl Jobs {
    pub(super) async fn look_out(&self) -> Again {
        let (is_due, rest) = self.lookout.lock().start_round(Instant::now());
        if is_due {
            self.inspect_disks().await;
        }
        self.tell_of_damage().await;
        Ok(Some(rest))
    }

    /// The events after number `after`. If there are none, it waits up to `patience` for one.
    pub async fn events(&self, after: u64, patience: Duration) -> Vec<Event> {
        self.inspect_disks().await;
        self.tell_of_damage().await;
        self.pool.history.after(after, patience).await
    }

    pub(super) async fn inspect_disks(&self) {
        let disks = self.pool.members.disks();
        io::within(PATIENCE, join_all(disks.iter().map(|disk| disk.inspect()).collect::<Vec<_>>())).await;
    }

    pub(super) async fn tell_of_damage(&self) {
        let fresh = self.lookout.lock().newly_damaged(self.pool.damaged_files());
        let (named, rest) = fresh.split_at(fresh.len().min(FILES_NAMED));
        let numbered = || named.iter().map(|ino| super::paths::by_number(*ino)).collect();
        let paths = io::within(4 * PATIENCE, self.name_files(named)).await.map_or_else(numbered, |files| files.paths);
        let tell = |message| self.pool.members.shared.events.record(Event::error(Kind::File, message));
        paths.iter().for_each(|path| tell(format!("{path} has data that no copy can supply; restore or delete it")));
        if !rest.is_empty() {
            tell(format!("{} more files are damaged; `keelfs status --json` lists them", rest.len()));
        }
    }
}
