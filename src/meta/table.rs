//! The table as its readers see it: the overlay on top of any one replica.

use super::commit::LogWriter;
use super::overlay::{self, Overlay, Slice};
use super::pages::attempt;
use super::records::{Counters, Listing, decode};
use super::replica::{Replica, View};
use super::{Key, Row};
use crate::disk::{Condition, ErrorCounts, Fault, Geometry, Lane, Members, Outcome, on_any};
use crate::events::{Kind, Level};
use crate::ids::{DiskId, Ino};
use crate::io::Bell;
use crate::plan::{Class, Tally};
use bytes::Bytes;
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

/// What one transaction at a time may change.
#[derive(Default)]
pub(super) struct Live {
    pub overlay: Overlay,
    /// The number of the last frame that was cut.
    pub frame: u64,
    pub counters: Counters,
    pub census: BTreeMap<Class, Tally>,
    pub replicas: Arc<[Arc<Replica>]>,
    /// No replica could take a commit. Nothing more is accepted, since nothing more could be kept.
    pub broken: Option<Fault>,
}

pub struct Meta {
    /// Rung when there is something to commit.
    pub changed: Bell,
    pub(super) members: Arc<Members>,
    pub(super) geometry: Geometry,
    pub(super) live: Mutex<Live>,
    pub(super) durable: AtomicU64,
    pub(super) salt: u64,
    /// Held for a whole checkpoint, and taken before `log`. It holds the replica being rebuilt, if any.
    pub(super) stores: async_lock::Mutex<Option<Arc<Replica>>>,
    pub(super) log: async_lock::Mutex<LogWriter>,
    pub(super) checkpoint_started: AtomicBool,
    pub(super) checkpoint_volume: usize,
}

impl Meta {
    pub fn counters(&self) -> Counters {
        self.live.lock().counters
    }

    pub fn census(&self) -> Vec<(Class, Tally)> {
        self.live.lock().census.iter().map(|(class, tally)| (class.clone(), *tally)).collect()
    }

    pub fn failure(&self) -> Option<Fault> {
        self.live.lock().broken
    }

    /// The disks with a replica in use, and for each whether it has failed a read.
    pub fn replicas(&self) -> Vec<(DiskId, bool)> {
        self.live.lock().replicas.iter().map(|replica| (replica.disk.id, replica.tainted.load(Relaxed))).collect()
    }

    pub async fn get_bytes(&self, key: Key) -> Outcome<Option<Bytes>> {
        let replicas = {
            let live = self.live.lock();
            match live.overlay.get(&key) {
                Some(value) => return Ok(value),
                None => live.replicas.clone(),
            }
        };
        self.ask(&replicas, Lane::Foreground, move |view| view.get(&key)).await
    }

    pub async fn get<T: DeserializeOwned>(&self, key: Key) -> Outcome<Option<T>> {
        self.get_bytes(key).await?.map(|value| decode(&value)).transpose()
    }

    /// The rows whose keys start with `prefix`, in order.
    pub fn scan(&self, prefix: Key) -> Cursor<'_> {
        Cursor {
            meta: self,
            from: Some(prefix.clone()),
            prefix,
            rows: Vec::new().into_iter(),
            step: 32,
            lane: Lane::Foreground,
        }
    }

    /// Up to `most` of a directory's entries after a position, each with its own.
    pub async fn listings(&self, directory: Ino, after: u64, most: usize) -> Outcome<Vec<(u64, Listing)>> {
        let Some(first) = after.checked_add(1) else { return Ok(Vec::new()) };
        let mut rows = self.scan(Row::Listing.of(directory)).starting_at(Row::Listing.of(directory).number(first));
        rows.take(most, |key, listing| Ok((key.tail::<1>()?[0], decode(listing)?))).await
    }

    /// Reads from the stores: at once if the pages are in memory and someone is waiting, else on a pool thread.
    pub(super) async fn ask<T: Send + 'static>(
        &self,
        replicas: &[Arc<Replica>],
        lane: Lane,
        read: impl Fn(&View) -> Result<T, redb::Error> + Clone + Send + Sync + 'static,
    ) -> Outcome<T> {
        let rank = |replica: &&Arc<Replica>| (replica.disk.condition(), replica.tainted.load(Relaxed));
        if lane == Lane::Foreground
            && let Some(best) = replicas.iter().min_by_key(rank)
            && let Ok(answer) = attempt(false, || read(&best.view()))
        {
            return Ok(answer);
        }
        let mut ranked: Vec<_> =
            replicas.iter().filter(|replica| replica.disk.condition() != Condition::Absent).collect();
        ranked.sort_by_cached_key(rank);
        let disks: Vec<_> = ranked.iter().map(|replica| &replica.disk).collect();
        let ask = |number: usize| {
            let (replica, read) = (ranked[number].clone(), read.clone());
            disks[number].call(lane, move |_| attempt(true, || read(&replica.view())))
        };
        let mut failed = Vec::new();
        let answer = Box::pin(on_any(&disks, ask, &mut failed)).await;
        for (number, fault) in failed {
            self.taint(ranked[number], fault);
        }
        answer
    }

    pub(super) fn taint(&self, replica: &Replica, fault: Fault) {
        if !replica.tainted.swap(true, Relaxed) {
            replica.disk.add_errors(ErrorCounts { checksum: (fault == Fault::Corrupt).into(), ..Default::default() });
            replica.disk.record(Level::Warning, Kind::Metadata, &format!("has damaged metadata: {fault}"));
            self.members.shared.news.ring();
        }
    }
}

/// A scan in progress. It holds nothing still: it sees every row that exists throughout, and may see others.
pub struct Cursor<'a> {
    meta: &'a Meta,
    prefix: Key,
    from: Option<Key>,
    rows: std::vec::IntoIter<(Key, Bytes)>,
    step: usize,
    lane: Lane,
}

impl Cursor<'_> {
    const LONGEST_STEP: usize = 1024;

    pub fn starting_at(self, key: Key) -> Self {
        Cursor { from: Some(key), ..self }
    }

    /// For a long scan, which should not keep the thread that it runs on.
    pub fn in_lane(self, lane: Lane) -> Self {
        Cursor { lane, step: Self::LONGEST_STEP / 4, ..self }
    }

    pub async fn next(&mut self) -> Outcome<Option<(Key, Bytes)>> {
        while self.rows.len() == 0
            && let Some(from) = self.from.clone()
        {
            let (prefix, step) = (self.prefix.clone(), self.step);
            let (mut slices, replicas) = {
                let live = self.meta.live.lock();
                (Vec::<Slice>::from(live.overlay.slices(&prefix, &from, step)), live.replicas.clone())
            };
            slices.push(self.meta.ask(&replicas, self.lane, move |view| view.slice(&prefix, &from, step)).await?);
            let (rows, from) = overlay::merge(slices);
            (self.rows, self.from, self.step) = (rows.into_iter(), from, (2 * step).min(Self::LONGEST_STEP));
        }
        Ok(self.rows.next())
    }

    /// Up to `most` more rows, each turned into something.
    pub async fn take<T>(&mut self, most: usize, read: impl Fn(&Key, &Bytes) -> Outcome<T>) -> Outcome<Vec<T>> {
        let mut taken = Vec::new();
        while taken.len() < most
            && let Some((key, value)) = self.next().await?
        {
            taken.push(read(&key, &value)?);
        }
        Ok(taken)
    }

    pub async fn all<T>(mut self, read: impl Fn(&Key, &Bytes) -> Outcome<T>) -> Outcome<Vec<T>> {
        self.take(usize::MAX, read).await
    }
}
