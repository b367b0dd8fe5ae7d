//! The work that follows a write by itself: publishing, committing, sealing and freeing. With none, nothing runs.

use super::chunk::Chunk;
use super::damage::Damage;
use super::read_ahead::PATIENCE;
use super::reclaim::Garbage;
use super::restorer::Restorer;
use super::{Node, Pool, clocks};
use crate::blocks::Run;
use crate::disk::{Condition, Fault, Outcome};
use crate::ids::{ChunkKey, DiskId, Ino};
use crate::io::{self, Bell};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant};

/// These two, and the time that the disks take, make the five seconds within which everything is durable.
const PUBLISH_DELAY: Duration = Duration::from_secs(2);
const COMMIT_DELAY: Duration = Duration::from_secs(1);
const WRITE_BEHIND_DELAY: Duration = Duration::from_millis(100);
const RECLAIM_DELAY: Duration = Duration::from_millis(500);
const RETRY_DELAY: Duration = Duration::from_millis(500);
/// A disk that goes back by less than this, just before a crash, cannot be told from one that has not.
const CLOCK_DELAY: Duration = Duration::from_secs(5);
/// A chunk keeps its mark this long after a write, so that a database does not pay for one in every transaction.
const SEAL_AFTER: Duration = Duration::from_secs(30);
/// Bounds the memory of marked chunks, and the reading that a crash leaves.
const MOST_MARKS: usize = 8192;
const SEALS_AT_ONCE: usize = 16;

/// Everything that waits for a chore. Holding an object here also keeps it in memory.
#[derive(Default)]
pub struct Pending {
    /// With a number that changes whenever the file needs publishing anew.
    pub files: BTreeMap<Ino, (Arc<Node>, u64)>,
    tickets: u64,
    pub small: BTreeMap<Ino, Arc<Node>>,
    pub dirty_chunks: BTreeMap<ChunkKey, Arc<Chunk>>,
    pub marked: BTreeMap<ChunkKey, Arc<Chunk>>,
    pub unsettled: BTreeSet<ChunkKey>,
    pub trims: BTreeMap<ChunkKey, Arc<Chunk>>,
    pub orphans: Vec<Ino>,
    pub vacated: BTreeMap<u64, Vec<Run>>,
    pub garbage: BTreeMap<DiskId, Vec<Garbage>>,
    pub last_freed: Option<Instant>,
    /// Chunks whose written data no disk had room for.
    pub waiting: BTreeMap<ChunkKey, Arc<Chunk>>,
    /// The chunk files that each disk should have had at the mount, until they have been counted.
    pub uncounted: BTreeMap<DiskId, u64>,
    /// How often each disk has been found to lack unknown chunk files since it was last swept.
    pub searches: BTreeMap<DiskId, u64>,
    /// Chunks that a task is verifying because a read met damage.
    pub verifying: BTreeSet<ChunkKey>,
    pub damaged: BTreeMap<Ino, Damage>,
    pub damage_cleared: u64,
}

#[derive(Default)]
pub struct Chores {
    publish: Bell,
    seal: Bell,
    pub write_behind: Bell,
    pub pack: Bell,
    pub reclaim: Bell,
    pub read_ahead: Bell,
    pub retry: Bell,
    /// Whether `Pending::waiting` has anything.
    pub has_waiting: AtomicBool,
    pub retrying: async_lock::Mutex<()>,
    pub shedding: async_lock::Mutex<()>,
    pub pack_started: AtomicBool,
    pub packing: async_lock::Mutex<()>,
    pub reclaiming: async_lock::Mutex<()>,
    pub collecting: async_lock::Mutex<()>,
}

impl Pool {
    pub(super) fn publish_later(&self, node: &Arc<Node>) {
        let pending = &mut *self.pending.lock();
        pending.tickets += 1;
        pending.files.insert(node.ino, (node.clone(), pending.tickets));
        self.chores.publish.ring();
        self.chores.pack.ring();
    }

    pub(super) fn seal_later(&self, chunk: &Arc<Chunk>) {
        self.pending.lock().marked.insert(chunk.key, chunk.clone());
        self.chores.seal.ring();
    }

    pub fn start_upkeep(self: &Arc<Self>) {
        let pool = self.clone();
        self.workers.spawn(async move { pool.history.keep(&pool.stopping).await });
        Restorer::start(self);
        self.repeat(
            |pool| &pool.chores.read_ahead,
            PATIENCE,
            |pool| async move {
                if pool.ahead.lock().expire() {
                    pool.chores.read_ahead.ring();
                }
            },
        );
        if self.is_read_only() {
            return;
        }
        self.repeat(
            |pool| &pool.meta.changed,
            COMMIT_DELAY,
            |pool| async move {
                let _ = pool.meta.catch_up().await;
                pool.members.measure().await;
                pool.members.shared.news.ring();
            },
        );
        self.repeat(
            |pool| &pool.chores.write_behind,
            WRITE_BEHIND_DELAY,
            |pool| async move { pool.write_behind(WRITE_BEHIND_DELAY) },
        );
        self.repeat(
            |pool| &pool.chores.publish,
            PUBLISH_DELAY,
            |pool| async move {
                // A task each, so that a file on a hung disk holds up no other.
                for node in pool.listed_files(true) {
                    if node.publishing.try_lock().is_none() {
                        pool.chores.publish.ring();
                        continue;
                    }
                    let pool_there = pool.clone();
                    pool.workers.spawn(async move { _ = pool_there.publish_listed(&node).await });
                }
            },
        );
        self.repeat(
            |pool| &pool.chores.pack,
            PUBLISH_DELAY,
            |pool| async move {
                if pool.publish_small_files().await.is_err_and(Fault::is_shortage) {
                    pool.chores.pack.ring();
                }
            },
        );
        self.repeat(|pool| &pool.chores.retry, RETRY_DELAY, |pool| async move { pool.retry_waiting().await });
        self.repeat(
            |pool| &pool.members.shared.chunks_synced,
            CLOCK_DELAY,
            |pool| async move { _ = pool.advance_clocks().await },
        );
        self.repeat(|pool| &pool.chores.reclaim, RECLAIM_DELAY, |pool| async move { _ = pool.reclaim(None).await });
        self.repeat(
            |pool| &pool.chores.seal,
            SEAL_AFTER / 6,
            |pool| async move {
                let crowded = pool.pending.lock().marked.len() > MOST_MARKS;
                let _ = pool.seal_idle(if crowded { SEAL_AFTER / 30 } else { SEAL_AFTER }).await;
                if !pool.pending.lock().marked.is_empty() {
                    pool.chores.seal.ring();
                }
            },
        );
    }

    /// Does a chore `delay` after each ring of its bell. A failure is recorded where it happens.
    fn repeat<F: Future<Output = ()> + Send>(
        self: &Arc<Self>,
        bell: fn(&Pool) -> &Bell,
        delay: Duration,
        chore: impl Fn(Arc<Pool>) -> F + Send + 'static,
    ) {
        let pool = self.clone();
        self.workers.spawn(async move {
            while pool
                .stopping
                .unless_set(async { (bell(&pool).heard().await, io::sleep(delay).await) })
                .await
                .is_some()
            {
                chore(pool.clone()).await;
            }
        });
    }

    pub async fn advance_clocks(&self) -> Outcome {
        clocks::advance(&self.members, &self.meta).await
    }

    /// Seals marked chunks until no more than `keep` are left, those written longest ago first.
    pub(super) async fn seal_oldest(self: &Arc<Self>, keep: usize) -> Outcome {
        let marked: Vec<_> = self.pending.lock().marked.values().cloned().collect();
        let mut written: Vec<_> = marked.into_iter().map(|chunk| chunk.state.lock().last_write).collect();
        written.sort_unstable();
        match written.iter().rev().nth(keep) {
            Some(last) => self.seal_idle(last.map_or(Duration::MAX, |last| last.elapsed())).await,
            None => Ok(()),
        }
    }

    /// Seals the marked chunks that have not been written for `idle`.
    pub async fn seal_idle(self: &Arc<Self>, idle: Duration) -> Outcome {
        let mut marked: Vec<_> = self.pending.lock().marked.values().cloned().collect();
        marked.retain(|chunk| {
            let state = chunk.state.lock();
            state.last_write.is_none_or(|written| written.elapsed() >= idle) && state.has_copy_in(Condition::Damaged)
        });
        let seals = marked.into_iter().map(|chunk| {
            let pool = self.clone();
            self.unless_stalled(async move { pool.seal(&chunk).await })
        });
        io::finish_all(seals, SEALS_AT_ONCE).await
    }
}
