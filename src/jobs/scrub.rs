//! Verifying stored data: all of it on request, and by itself whatever has gone unverified for too long.

use super::Error;
use super::board::Board;
use super::job::Again;
use super::lookout::Lookout;
use super::paths::name_files;
use super::replicas::{Replicas, describe_damaged_replica};
use crate::disk::{Lane, Outcome, Pace};
use crate::events::{Event, Kind, Level};
use crate::meta::CHUNKS;
use crate::pool::Pool;
use crate::report::Verdict;
use crate::units::unix_now;
use async_lock::{Mutex, MutexGuard, RwLock};
use futures_util::stream::{FuturesUnordered, StreamExt};
use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

/// A pass also takes what falls due within this share of the interval, so that disks wake seldom.
const EARLY: f64 = 0.1;
/// The clock may jump, so a long wait is looked at again.
const LONGEST_WAIT: Duration = Duration::from_secs(3600);
const MOST_AT_ONCE: usize = 48;

pub struct Scrub {
    pool: Arc<Pool>,
    board: Arc<Board>,
    replicas: Arc<Replicas>,
    lookout: Arc<Lookout>,
    /// The scheduler's. A scrub on request holds it as a step does, so that shutdown waits for it.
    stepping: Arc<RwLock<()>>,
    /// Held for a whole pass, so that only one runs at a time.
    scrubbing: Mutex<()>,
    /// Scrubs that the operator is waiting for. The background one gives way to them.
    requests: AtomicUsize,
}

/// Counts a request until it is dropped, which covers one that is cancelled.
struct Request<'a>(&'a AtomicUsize);

impl<'a> Request<'a> {
    fn new(requests: &'a AtomicUsize) -> Request<'a> {
        requests.fetch_add(1, SeqCst);
        Request(requests)
    }
}

impl Drop for Request<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, SeqCst);
    }
}

impl Scrub {
    pub(super) fn new(
        pool: Arc<Pool>,
        board: Arc<Board>,
        replicas: Arc<Replicas>,
        lookout: Arc<Lookout>,
        stepping: Arc<RwLock<()>>,
    ) -> Scrub {
        Scrub { pool, board, replicas, lookout, stepping, scrubbing: Mutex::new(()), requests: AtomicUsize::new(0) }
    }

    /// Verifies what has gone unverified for the scrub interval.
    pub(super) async fn step(&self) -> Again {
        let interval = self.pool.members.shared.settings().scrub_interval;
        if interval.is_zero() {
            return Ok(None);
        }
        let due = self.pool.meta.counters().oldest_verified.saturating_add(interval.as_secs());
        if let seconds @ 1.. = due.saturating_sub(unix_now()) {
            return Ok(Some(Duration::from_secs(seconds).min(LONGEST_WAIT)));
        }
        let scrubbing = self.scrubbing.lock().await;
        let before = unix_now().saturating_sub(interval.mul_f64(1.0 - EARLY).as_secs());
        let gives_way = || self.pool.members.roster().paused || self.requests.load(SeqCst) > 0;
        self.verify_older(&scrubbing, before, Pace::Yielding, gives_way, &|_, _| ()).await?;
        Ok(Some(Duration::from_secs(1)))
    }

    /// Verifies everything now. `progress` is told the bytes done and their total.
    pub async fn verify_all(&self, progress: &(dyn Fn(u64, u64) + Sync)) -> Result<Verdict, Error> {
        let _request = Request::new(&self.requests);
        let (_stepping, scrubbing) = (self.stepping.read().await, self.scrubbing.lock().await);
        // What cannot be synced shows as damage.
        let _ = self.pool.files.publisher.sync_all().await;
        let mut verdict = self
            .verify_older(&scrubbing, u64::MAX, Pace::Unyielding, || false, progress)
            .await?
            .ok_or(Error::Interrupted)?;
        let tainted = self.replicas.tainted().into_iter();
        verdict.faults.extend(tainted.map(|disk| describe_damaged_replica(&self.pool.members.disk(disk).path())));
        if !self.pool.is_read_only() {
            verdict.mended = self.replicas.step().await.is_ok() && self.replicas.tainted().is_empty();
            self.lookout.report_new_damage().await;
            self.pool.history.save_all();
            self.pool.meta.flush_all().await?;
        }
        verdict.damaged_files = name_files(&self.pool, &self.pool.files.damage.files()).await;
        Ok(verdict)
    }

    /// Verifies the chunks last verified no later than `before`, and then the metadata. `None` if it was cut short;
    /// each chunk's record says how far it got.
    async fn verify_older(
        &self,
        _scrubbing: &MutexGuard<'_, ()>,
        before: u64,
        pace: Pace,
        gives_way: impl Fn() -> bool,
        progress: &(dyn Fn(u64, u64) + Sync),
    ) -> Outcome<Option<Verdict>> {
        let total = self.pool.meta.census().iter().map(|(class, tally)| tally.bytes * class.disks.len() as u64).sum();
        self.board.start_scrub(total);
        let advance = |bytes| {
            let work = self.board.note_scrubbed(bytes);
            progress(work.done, work.total);
        };
        let verdict = self
            .verify_chunks(before, Lane::Background(pace), || gives_way() || self.pool.stopping.is_set(), advance)
            .await;
        self.board.end_scrub();
        if let Ok(Some(Verdict { chunks, blocks_bad, .. })) = verdict {
            let damaged = self.pool.files.damage.files().len();
            let level = if blocks_bad > 0 || damaged > 0 { Level::Warning } else { Level::Info };
            let message = format!("scrub is done: {chunks} chunks, {blocks_bad} bad blocks, {damaged} damaged files");
            self.pool.members.shared.events.record(Event::new(level, Kind::Work, message));
        }
        verdict
    }

    async fn verify_chunks(
        &self,
        before: u64,
        lane: Lane,
        gives_way: impl Fn() -> bool,
        advance: impl Fn(u64),
    ) -> Outcome<Option<Verdict>> {
        let (pool, mut oldest) = (&self.pool, unix_now());
        let at_once = (3 * pool.members.roster().members.len()).min(MOST_AT_ONCE);
        let (mut rows, mut running) = (CHUNKS.scan(&pool.meta).in_lane(lane), FuturesUnordered::new());
        let (mut verdict, mut lost, mut is_whole) = (Verdict::default(), BTreeMap::new(), false);
        loop {
            while running.len() < at_once && !is_whole && !gives_way() {
                let Some((key, record)) = rows.next().await? else {
                    is_whole = true;
                    break;
                };
                let bytes = record.footprint(pool.geometry) * record.copies.len() as u64;
                if record.verified <= before {
                    let pool_there = pool.clone();
                    running.push(
                        pool.workers
                            .launch(async move { (key, bytes, pool_there.store.verifier.verify(key, lane).await) }),
                    );
                } else {
                    oldest = oldest.min(record.verified);
                    advance(bytes);
                }
            }
            let Some((key, bytes, findings)) = running.next().await else { break };
            let findings = findings?;
            advance(bytes);
            (verdict.chunks, verdict.bytes) = (verdict.chunks + 1, verdict.bytes + findings.bytes);
            verdict.blocks_bad += findings.mendable;
            lost.extend((!findings.lost.is_empty()).then_some((key, findings.lost)));
        }
        if is_whole {
            pool.files.recheck.run(lane).await?;
        }
        pool.files.damage.owners(&lost).await?.into_iter().for_each(|ino| pool.files.damage.note(ino));
        if !is_whole {
            return Ok(None);
        }
        pool.meta.verify(lane).await;
        if !pool.is_read_only() {
            pool.meta.begin().count(|counters| counters.oldest_verified = oldest);
        }
        Ok(Some(verdict))
    }
}
