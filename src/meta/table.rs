//! The table as its readers see it: the overlay on top of any one replica.

use super::commit::LogWriter;
use super::lost::{Gap, Lost};
use super::overlay::{self, Overlay, Slice};
use super::pages::attempt;
use super::records::{Counters, Listing, decode};
use super::replica::Replica;
use super::store::Store;
use super::view::View;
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
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};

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
    /// The last commit, or the last checkpoint, lacked room and is waiting for it.
    pub logs_are_full: bool,
    pub stores_are_full: bool,
    pub lost: Lost,
}

pub struct Meta {
    /// Rung when there is something to commit.
    pub changed: Bell,
    pub(super) members: Arc<Members>,
    pub(super) geometry: Geometry,
    pub(super) live: Mutex<Live>,
    pub(super) durable: AtomicU64,
    pub(super) salt: u64,
    /// Held while a store is being built, and taken before `stores`.
    pub(super) building: async_lock::Mutex<()>,
    /// Held for a whole checkpoint, and taken before `log`. It holds the store being built, if any.
    pub(super) stores: async_lock::Mutex<Option<Arc<Store>>>,
    pub(super) log: async_lock::Mutex<LogWriter>,
    pub(super) checkpoint_started: AtomicBool,
    pub(super) checkpoint_volume: AtomicUsize,
}

impl Meta {
    pub(super) fn new(members: Arc<Members>, live: Live) -> Arc<Meta> {
        let meta = Meta {
            changed: Bell::default(),
            geometry: members.roster().chunk_size,
            members,
            durable: live.frame.into(),
            live: live.into(),
            salt: uuid::Uuid::new_v4().as_u64_pair().1,
            building: Default::default(),
            stores: Default::default(),
            log: Default::default(),
            checkpoint_started: false.into(),
            checkpoint_volume: 0.into(),
        };
        meta.fit_checkpoints_to_room();
        Arc::new(meta)
    }

    /// Whether changes are waiting for room on the replicas' disks.
    pub fn is_waiting_for_room(&self) -> bool {
        let live = self.live.lock();
        live.logs_are_full || live.stores_are_full
    }

    /// Whether enough replicas have room for the table to grow: two, or the only one.
    pub fn can_grow(&self) -> bool {
        let live = self.live.lock();
        // Pages are left half full as they split.
        let pending = 2 * live.overlay.unstored() as u64;
        let roomy = live.replicas.iter().filter(|replica| replica.disk.ledger.lock().usage().metadata_room() > pending);
        !live.logs_are_full && !live.stores_are_full && roomy.count() >= live.replicas.len().min(2)
    }

    /// What no replica could supply, and the rest of the table has yet to be mended for.
    pub fn lost(&self) -> Lost {
        self.live.lock().lost.clone()
    }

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
        let (replicas, may_be_lost) = {
            let live = self.live.lock();
            match live.overlay.get(&key) {
                Some(value) => return Ok(value),
                None => (live.replicas.clone(), live.lost.covers(&key)),
            }
        };
        let value = self.ask(&replicas, Lane::Foreground, move |view| view.get(&key)).await?;
        if value.is_none() && may_be_lost { Err(Fault::Corrupt) } else { Ok(value) }
    }

    /// Like [`Meta::get`], but a row that is lost counts as absent.
    pub async fn get_surviving<T: DeserializeOwned>(&self, key: Key) -> Outcome<Option<T>> {
        match self.get(key.clone()).await {
            Err(Fault::Corrupt) if self.live.lock().lost.covers(&key) => Ok(None),
            value => value,
        }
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
            skips_lost: false,
        }
    }

    /// Reads every row of every table, so that [`Meta::lost`] has all gaps.
    pub async fn find_gaps(&self, lane: Lane) -> Outcome {
        let mut rows = self.scan(Key::default()).surviving().in_lane(lane);
        while rows.next().await?.is_some() {}
        Ok(())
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
            && let Ok(answer) = attempt(false, || read(&best.store.view()))
        {
            return Ok(answer);
        }
        let mut ranked: Vec<_> =
            replicas.iter().filter(|replica| replica.disk.condition() != Condition::Absent).collect();
        ranked.sort_by_cached_key(rank);
        let disks: Vec<_> = ranked.iter().map(|replica| &replica.disk).collect();
        let ask = |number: usize| {
            let (replica, read) = (ranked[number].clone(), read.clone());
            disks[number].call(lane, move |_| attempt(true, || read(&replica.store.view())))
        };
        let mut failed = Vec::new();
        let mut answer = Box::pin(on_any(&disks, &ask, &mut failed)).await;
        if answer.is_err() && failed.iter().any(|(_, fault)| *fault == Fault::Corrupt) {
            failed.iter().for_each(|(number, _)| ranked[*number].store.pages.start_correcting());
            answer = Box::pin(on_any(&disks, &ask, &mut failed)).await;
        }
        for (number, fault) in failed {
            self.taint(ranked[number], fault);
        }
        answer
    }

    /// A slice of the stores. Where the first row is on none of them, it is the last key that they have lost, with no
    /// value, and the loss is noted.
    pub(super) async fn salvage(
        &self,
        replicas: &[Arc<Replica>],
        lane: Lane,
        prefix: Key,
        from: Key,
        most: usize,
    ) -> Outcome<Slice> {
        let start = from.clone();
        let fault = match self.ask(replicas, lane, move |view| view.slice(&prefix, &start, most)).await {
            Err(fault) => fault,
            slice => return slice,
        };
        let mut ends = Vec::new();
        for replica in replicas {
            let (store, from) = (replica.store.clone(), from.clone());
            let end = replica.disk.call(lane, move |_| attempt(true, || store.view().end_of_damage(&from)));
            ends.push(replica.disk.unless_hung(end).await?.ok_or(fault)?);
        }
        let last = ends.into_iter().min().ok_or(fault)?;
        // With the very root gone, an empty table must not take the place of what experts could still read.
        if from == Key::default() && last > Row::Lost.key() {
            return Err(fault);
        }
        if self.live.lock().lost.add(Gap::Keys(from, last.clone())) {
            self.members.shared.news.ring();
        }
        Ok(Slice { rows: vec![(last, None)], cut_short: true })
    }

    pub(super) fn taint(&self, replica: &Replica, fault: Fault) {
        let is_damage = !fault.is_shortage() && !matches!(fault, Fault::Hung | Fault::Absent);
        if is_damage && !replica.tainted.swap(true, Relaxed) {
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
    skips_lost: bool,
}

impl Cursor<'_> {
    const LONGEST_STEP: usize = 1024;

    pub fn starting_at(self, key: Key) -> Self {
        Cursor { from: Some(key.max(self.prefix.clone())), ..self }
    }

    /// For a long scan, which should not keep the thread that it runs on.
    pub fn in_lane(self, lane: Lane) -> Self {
        Cursor { lane, step: Self::LONGEST_STEP / 4, ..self }
    }

    /// Passes over rows that are lost, where a scan would otherwise fail.
    pub fn surviving(self) -> Self {
        Cursor { skips_lost: true, ..self }
    }

    pub async fn next(&mut self) -> Outcome<Option<(Key, Bytes)>> {
        while self.rows.len() == 0
            && let Some(from) = self.from.clone()
        {
            let (prefix, step) = (self.prefix.clone(), self.step);
            let (mut slices, replicas, lost) = {
                let live = self.meta.live.lock();
                (
                    Vec::<Slice>::from(live.overlay.slices(&prefix, &from, step)),
                    live.replicas.clone(),
                    live.lost.clone(),
                )
            };
            let start = from.clone();
            slices.push(match self.skips_lost {
                true => Box::pin(self.meta.salvage(&replicas, self.lane, prefix, start, step)).await?,
                false => self.meta.ask(&replicas, self.lane, move |view| view.slice(&prefix, &start, step)).await?,
            });
            let (rows, next) = overlay::merge(slices);
            if !self.skips_lost && lost.touches(&self.prefix, &from, next.as_ref()) {
                return Err(Fault::Corrupt);
            }
            self.from = next.filter(|next| next.as_slice().starts_with(self.prefix.as_slice()));
            (self.rows, self.step) = (rows.into_iter(), (2 * step).min(Self::LONGEST_STEP));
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
