//! An open pool: its disks, its metadata, its chunks and its files, from opening to closing.

use crate::disk::{Condition, Fault, Geometry, Members, Outcome};
use crate::file::{Files, Mending};
use crate::io::{self, Host, Latch, Workers};
use crate::meta::{Damage, Meta};
use crate::store::{self, Access, Context, History, OpenError, Store};
use futures_util::future::join_all;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// Deleting may go on this long at shutdown. What is left is done after the next mount.
const LAST_RECLAIM: Duration = Duration::from_secs(3);

pub struct Pool {
    pub members: Arc<Members>,
    pub meta: Arc<Meta>,
    pub workers: Arc<Workers>,
    pub geometry: Geometry,
    /// Tells the chores and the jobs to end at their next chance.
    pub stopping: Arc<Latch>,
    pub history: History,
    pub store: Arc<Store>,
    pub files: Files,
}

impl Pool {
    /// Finds the pool and recovers its metadata. Nothing is written unless it opens.
    pub async fn open(
        workers: Arc<Workers>,
        host: Arc<dyn Host>,
        source: &[PathBuf],
        access: Access,
    ) -> Result<Arc<Pool>, OpenError> {
        let cx = store::open(workers, host, source, access).await?;
        Pool::on(&cx).await.map_err(|cause| OpenError::no_metadata(&cx.members, cause))
    }

    pub async fn on(cx: &Arc<Context>) -> Outcome<Arc<Pool>> {
        let (members, meta) = (cx.members.clone(), cx.meta.clone());
        let (history, files) = (History::load(members.clone(), meta.clone()).await, Files::open(cx).await?);
        if !cx.is_read_only() && !meta.lost().is_empty() {
            // If that fails, the damaged stores serve on, and it is tried again in the background.
            let _ = meta.heal().await;
        }
        Mending::run(&files, true).await?;
        files.store.count_chunks();
        if !cx.is_read_only() {
            files.reclaimer.resume().await?;
        }
        let (workers, stopping, store) = (cx.workers.clone(), cx.stopping.clone(), files.store.clone());
        Ok(Arc::new(Pool { members, meta, workers, geometry: cx.geometry, stopping, history, store, files }))
    }

    pub fn is_read_only(&self) -> bool {
        self.store.cx.is_read_only()
    }

    /// Memory held by data that is not yet on the disks.
    pub fn dirty_bytes(&self) -> u64 {
        self.store.cx.memory.used() as u64
    }

    pub fn start_upkeep(self: &Arc<Self>) {
        let pool = self.clone();
        self.workers.spawn(async move { pool.history.keep(&pool.stopping).await });
        self.files.start();
    }

    /// Makes everything durable and lets go of the disks. Nothing else may be using the pool.
    pub async fn close(&self) -> Outcome {
        self.stopping.set();
        let mut outcome = Ok(());
        if !self.is_read_only() {
            outcome = self.despite_hangs(self.files.publisher.sync_all()).await;
            outcome = outcome.and(self.despite_hangs(self.store.restorer.last_round()).await);
            self.history.save_all();
            self.record_unstored();
            // The rest only spares the next mount some work.
            if let Err(fault) = self.despite_hangs(self.tidy()).await {
                log::warn!("the next mount will finish tidying up: {fault}");
            }
            self.history.save_all();
            outcome = outcome.and(self.despite_hangs(self.meta.flush_all()).await);
        }
        self.meta.close();
        join_all(self.members.disks().iter().map(|disk| disk.detach()).collect::<Vec<_>>()).await;
        outcome
    }

    /// Whatever is still only in memory is about to be lost.
    fn record_unstored(&self) {
        for node in [true, false].into_iter().flat_map(|in_chunks| self.files.unpublished.list(in_chunks)) {
            if node.would_lose_data() {
                self.files.damage.record(&mut self.meta.begin(), node.ino, Damage::Dropped);
            }
        }
    }

    /// Work for a hung disk with the only copy would wait for ever.
    async fn despite_hangs(&self, work: impl Future<Output = Outcome>) -> Outcome {
        let stuck = async {
            let mut looks = 0;
            while looks < 2 {
                io::run_for(self.members.shared.settings().timeout).await;
                let is_hung = self.members.disks().iter().any(|disk| disk.condition() == Condition::Hung);
                looks = if is_hung { looks + 1 } else { 0 };
            }
        };
        io::either(work, stuck).await.unwrap_or(Err(Fault::Hung))
    }

    async fn tidy(&self) -> Outcome {
        let sealed = self.store.flusher.seal_idle(Duration::ZERO).await;
        self.files.reclaimer.reclaim(Some(Instant::now() + LAST_RECLAIM)).await?;
        let disks = self.members.disks();
        let writable = disks.iter().filter(|disk| disk.condition().is_writable());
        let removals = join_all(writable.map(|disk| disk.unless_hung(disk.sync_removals())).collect::<Vec<_>>()).await;
        let _ = self.store.clocks.advance().await;
        self.meta.checkpoint().await?;
        let unswept = self.store.garbage.disks();
        let is_tidy = self.files.unpublished.is_empty() && removals.iter().all(Result::is_ok);
        let record = self.members.change(|roster| {
            roster.clean = is_tidy;
            unswept.into_iter().for_each(|disk| roster.edit(disk, |member| member.unswept = true));
        });
        record.await.and(sealed)
    }
}
