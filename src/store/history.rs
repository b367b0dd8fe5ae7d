//! The part of the metadata that remembers trouble: the pool's events, and each disk's counts of errors.
//!
//! Both are in memory too, so that asking for them wakes no disk. The rows are JSON, which lets a later version add
//! fields. A row that cannot be read is passed over: a history is not worth refusing a mount for.

use crate::disk::{ErrorCounts, Members};
use crate::events::{self, Event};
use crate::ids::DiskId;
use crate::io::{self, Latch};
use crate::meta::{Batch, ERROR_COUNTS, EVENTS, KeyPart, Meta, Table};
use parking_lot::Mutex;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// During a flood of errors, their counts are saved this often.
const COUNTS_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Default)]
struct Saved {
    events: Vec<Event>,
    counts: BTreeMap<DiskId, ErrorCounts>,
}

pub struct History {
    members: Arc<Members>,
    meta: Arc<Meta>,
    saved: Mutex<Saved>,
    grown: event_listener::Event,
}

/// The rows that can be read.
async fn read<K: KeyPart, V>(table: &Table<K, V>, meta: &Meta) -> Vec<(K, V)> {
    let (mut rows, mut values) = (table.scan(meta), Vec::new());
    while let Ok(Some((key, value))) = rows.next_or_invalid().await {
        values.extend(value.ok().map(|value| (key, value)));
    }
    values
}

fn write<K: KeyPart, V>(table: &Table<K, V>, batch: &mut Batch<'_>, rows: Vec<(K, Option<V>)>) {
    for (key, value) in rows {
        match value {
            Some(value) => table.put(batch, key, &value),
            None => table.delete(batch, key),
        }
    }
}

impl History {
    /// Also gives each disk back the errors of earlier mounts.
    pub async fn load(members: Arc<Members>, meta: Arc<Meta>) -> History {
        let events = read(&EVENTS, &meta).await.into_iter().map(|(number, event)| Event { number, ..event });
        let counts = read(&ERROR_COUNTS, &meta).await.into_iter();
        let saved = Saved { events: events.collect(), counts: counts.collect() };
        saved.counts.iter().for_each(|(disk, counts)| members.disk(*disk).add_errors(*counts));
        History { members, meta, saved: Mutex::new(saved), grown: Default::default() }
    }

    /// Saves events as they come, until the pool stops. With none, nothing runs.
    pub async fn keep(&self, stopping: &Latch) {
        loop {
            let recorded = self.members.shared.events.listen();
            let held_for = self.save(false);
            let next = async {
                // Nothing else starts a checkpoint in a pool that is only read.
                let _ = self.meta.admit().await;
                match held_for {
                    Some(wait) => drop(io::within(wait.min(COUNTS_INTERVAL), recorded).await),
                    None => recorded.await,
                }
            };
            if stopping.unless_set(next).await.is_none() {
                return;
            }
        }
    }

    /// Makes everything so far part of the next commit, the events that a flood holds back included.
    pub fn save_all(&self) {
        self.save(true);
    }

    /// Returns how long until an event that is held back is due.
    fn save(&self, all: bool) -> Option<Duration> {
        let saved = &mut *self.saved.lock();
        let (events, held_for) = self.members.shared.events.take(Instant::now(), all);
        let mut rows = Vec::new();
        for event in events {
            let event = Event { number: saved.events.last().map_or(1, |last| last.number.saturating_add(1)), ..event };
            rows.push((event.number, Some(event.clone())));
            saved.events.push(event);
            self.grown.notify(usize::MAX);
        }
        rows.extend(events::trim(&mut saved.events).iter().map(|gone| (gone.number, None)));

        let counts = self.members.disks().into_iter().map(|disk| (disk.id, disk.errors()));
        let counts: BTreeMap<_, _> = counts.filter(|(_, counts)| *counts != ErrorCounts::default()).collect();
        let changed = counts.keys().chain(saved.counts.keys()).filter(|id| counts.get(id) != saved.counts.get(id));
        let changed = changed.map(|id| (*id, counts.get(id).copied())).collect();
        saved.counts = counts;

        if !self.members.shared.read_only && self.meta.failure().is_none() {
            let mut batch = self.meta.begin();
            write(&EVENTS, &mut batch, rows);
            write(&ERROR_COUNTS, &mut batch, changed);
        }
        held_for
    }

    /// The events after number `after`, oldest first. If there are none, it waits up to `patience` for one.
    pub async fn after(&self, after: u64, patience: Duration) -> Vec<Event> {
        self.save(false);
        let has_news = || self.saved.lock().events.last().is_some_and(|last| last.number > after);
        io::within(patience, io::until(&self.grown, has_news)).await;
        self.saved.lock().events.iter().filter(|event| event.number > after).cloned().collect()
    }
}
