//! Clearing up after crashes and absences: making the copies of dirty chunks agree, and deleting unlisted files.

use super::holdings::unswept_disks;
use super::job::Again;
use super::situation::Situation;
use crate::disk::{Lane, Outcome, Pace};
use crate::events::{Event, Kind};
use crate::ids::DiskId;
use crate::pool::Pool;
use futures_util::stream::{self, StreamExt};
use parking_lot::Mutex;
use std::sync::Arc;

const RECONCILED_AT_ONCE: usize = 2;
/// Few, since a sweep keeps a number in memory for each of its disk's files.
const SWEPT_AT_ONCE: usize = 4;
const LANE: Lane = Lane::Background(Pace::Yielding);

pub struct Recovery {
    pool: Arc<Pool>,
    last_pass: Mutex<Pass>,
}

/// A pass over the chunks that a crash left marked dirty.
#[derive(Default)]
struct Pass {
    situation: Situation,
    is_running: bool,
}

impl Recovery {
    pub fn new(pool: Arc<Pool>) -> Recovery {
        Recovery { pool, last_pass: Mutex::default() }
    }

    /// Whether a pass over dirty chunks is running, or is due in this situation.
    pub fn has_chunks_to_reconcile(&self, situation: &Situation) -> bool {
        let pass = self.last_pass.lock();
        pass.is_running || (pass.situation != *situation && !self.pool.store.marked.crashed().is_empty())
    }

    pub async fn step(&self) -> Again {
        self.reconcile_chunks().await;
        self.pool.store.sweeper.count_files(LANE).await;
        self.sweep_disks().await.map(|()| None)
    }

    /// Makes one pass in each situation. A chunk whose disks are out fails, and their return is a new situation.
    async fn reconcile_chunks(&self) {
        let pool = &self.pool;
        if self.start_pass(Situation::of(pool)) {
            let reconcile = |key| async move { pool.stopping.is_set() || pool.store.reader.recover(key).await.is_ok() };
            stream::iter(pool.store.marked.crashed()).map(reconcile).buffer_unordered(RECONCILED_AT_ONCE).count().await;
            self.last_pass.lock().is_running = false;
        }
    }

    /// Returns whether one is due.
    fn start_pass(&self, situation: Situation) -> bool {
        let mut pass = self.last_pass.lock();
        *pass = Pass { is_running: pass.situation != situation, situation };
        pass.is_running
    }

    async fn sweep_disks(&self) -> Outcome {
        let pool = &self.pool;
        let unswept = unswept_disks(pool);
        if unswept.is_empty() {
            return Ok(());
        }
        let sweep = |id: DiskId| async move {
            let disk = pool.members.disk(id);
            let before = (disk.attachment(), pool.store.cx.is_behind(id), pool.store.sweeper.searches(id));
            pool.store.sweeper.sweep(&disk, LANE).await.map(|()| (disk, before))
        };
        let swept = stream::iter(unswept).map(sweep).buffer_unordered(SWEPT_AT_ONCE).collect::<Vec<_>>().await;
        if swept.iter().any(Result::is_ok) {
            pool.files.recheck.run(LANE).await?;
            let record = pool.members.change(|roster| {
                for (disk, before) in swept.iter().flatten() {
                    roster.edit(disk.id, |member| {
                        // If any of this has changed during the sweep, the disk needs another.
                        member.unswept =
                            (disk.attachment(), member.behind, pool.store.sweeper.searches(disk.id)) != *before;
                        member.behind &= member.unswept;
                    });
                }
            });
            record.await?;
            swept
                .iter()
                .flatten()
                .for_each(|(disk, (.., searches))| pool.store.sweeper.end_searches(disk.id, *searches));
            if unswept_disks(pool).is_empty() {
                pool.members.shared.events.record(Event::info(Kind::Recovery, "recovery is done"));
            }
        }
        swept.into_iter().try_for_each(|outcome| outcome.map(drop))
    }
}
