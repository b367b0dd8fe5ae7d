//! Reading rows as bytes: the overlay on top of any one replica.

use super::Key;
use super::lost::Gap;
use super::overlay::Slice;
use super::pages::{catch_read_errors, without_waiting};
use super::replica::Replica;
use super::replica_set::ReplicaSet;
use super::state::Live;
use super::tables::GAPS;
use super::view::View;
use crate::disk::{Condition, Fault, Lane, Members, Outcome, on_any};
use bytes::Bytes;
use parking_lot::Mutex;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

pub(super) struct Reader {
    members: Arc<Members>,
    live: Arc<Mutex<Live>>,
    replicas: Arc<ReplicaSet>,
}

impl Reader {
    pub fn new(members: &Arc<Members>, live: &Arc<Mutex<Live>>, replicas: &Arc<ReplicaSet>) -> Arc<Self> {
        Arc::new(Self { members: members.clone(), live: live.clone(), replicas: replicas.clone() })
    }

    pub async fn get(&self, key: Key) -> Outcome<Option<Bytes>> {
        let (replicas, may_be_lost) = {
            let live = self.live.lock();
            match live.overlay.get(&key) {
                Some(value) => return Ok(value),
                None => (live.replicas.clone(), live.lost.covers(&key)),
            }
        };
        let value = self.read_stores(&replicas, Lane::Foreground, move |view| view.get(&key)).await?;
        if value.is_none() && may_be_lost { Err(Fault::Corrupt) } else { Ok(value) }
    }

    /// The rows whose keys start with `prefix`, in order.
    pub fn scan(&self, prefix: Key) -> Cursor<'_> {
        Cursor {
            reader: self,
            from: Some(prefix.clone()),
            prefix,
            rows: Vec::new().into_iter(),
            step: 32,
            lane: Lane::Foreground,
            skips_lost: false,
        }
    }

    /// Reads from the stores: at once if the pages are in memory and someone is waiting, else on a pool thread.
    pub async fn read_stores<T: Send + 'static>(
        &self,
        replicas: &[Arc<Replica>],
        lane: Lane,
        read: impl Fn(&View) -> Result<T, redb::Error> + Clone + Send + Sync + 'static,
    ) -> Outcome<T> {
        let rank = |replica: &&Arc<Replica>| (replica.disk.condition(), replica.tainted.load(Relaxed));
        if lane == Lane::Foreground
            && let Some(best) = replicas.iter().min_by_key(rank)
            && let Ok(answer) = without_waiting(|| read(&best.store.view()))
        {
            return Ok(answer);
        }
        let mut ranked: Vec<_> =
            replicas.iter().filter(|replica| replica.disk.condition() != Condition::Absent).collect();
        ranked.sort_by_cached_key(rank);
        let disks: Vec<_> = ranked.iter().map(|replica| &replica.disk).collect();
        let ask = |number: usize| {
            let (replica, read) = (ranked[number].clone(), read.clone());
            disks[number].call(lane, move |_| catch_read_errors(|| read(&replica.store.view())))
        };
        let mut failed = Vec::new();
        let mut answer = Box::pin(on_any(&disks, &ask, &mut failed)).await;
        if answer.is_err() && failed.iter().any(|(_, fault)| *fault == Fault::Corrupt) {
            failed.iter().for_each(|(number, _)| ranked[*number].store.pages.start_correcting());
            answer = Box::pin(on_any(&disks, &ask, &mut failed)).await;
        }
        for (number, fault) in failed {
            self.replicas.taint(ranked[number], fault);
        }
        answer
    }

    /// A slice of the stores. Where the first row is on none of them, the loss is noted, and the slice reaches to the
    /// end of the gap with only the changes that were diverted from it.
    pub async fn salvage(
        &self,
        replicas: &[Arc<Replica>],
        lane: Lane,
        prefix: Key,
        from: Key,
        most: usize,
    ) -> Outcome<Slice> {
        let (within, start) = (prefix.clone(), from.clone());
        let fault = match self.read_stores(replicas, lane, move |view| view.slice(&within, &start, most)).await {
            Err(fault) => fault,
            slice => return slice,
        };
        let mut ends = Vec::new();
        for replica in replicas {
            let (store, from) = (replica.store.clone(), from.clone());
            let end = replica.disk.call(lane, move |_| catch_read_errors(|| store.view().end_of_damage(&from)));
            ends.push(replica.disk.unless_hung(end).await?.ok_or(fault)?);
        }
        let last = ends.into_iter().min().ok_or(fault)?;
        // The root page is bad. An empty successor must not replace a store whose leaves a recovery tool could read.
        if from == Key::default() && last > GAPS.prefix() {
            return Err(fault);
        }
        let mut slices = Vec::new();
        for replica in replicas.chunks(1).filter(|alone| alone[0].store.is_diverting()) {
            let (prefix, from) = (prefix.clone(), from.clone());
            slices
                .push(self.read_stores(replica, lane, move |view| view.diverted_changes(&prefix, &from, most)).await?);
        }
        if self.live.lock().lost.add(Gap::Keys(from, last.clone())) {
            self.members.shared.news.ring();
        }
        slices.push(Slice { rows: vec![(last, None)], cut_short: true });
        Ok(Slice::layered(slices))
    }
}

/// A scan in progress. It is no snapshot: it sees every row that exists throughout, and may see others.
pub(super) struct Cursor<'a> {
    reader: &'a Reader,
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
                let live = self.reader.live.lock();
                (
                    Vec::<Slice>::from(live.overlay.slices(&prefix, &from, step)),
                    live.replicas.clone(),
                    live.lost.clone(),
                )
            };
            let start = from.clone();
            slices.push(match self.skips_lost {
                true => Box::pin(self.reader.salvage(&replicas, self.lane, prefix, start, step)).await?,
                false => {
                    self.reader.read_stores(&replicas, self.lane, move |view| view.slice(&prefix, &start, step)).await?
                }
            });
            let merged = Slice::layered(slices);
            let (next, rows) = (merged.next_key(), merged.into_live_rows());
            if !self.skips_lost && lost.touches(&self.prefix, &from, next.as_ref()) {
                return Err(Fault::Corrupt);
            }
            self.from = next.filter(|next| next.as_slice().starts_with(self.prefix.as_slice()));
            (self.rows, self.step) = (rows.into_iter(), (2 * step).min(Self::LONGEST_STEP));
        }
        Ok(self.rows.next())
    }
}
