//! Clearing up after crashes and absences: settling marked chunks, and sweeping away files that nothing lists.

use super::{Again, Jobs};
use crate::disk::{Lane, Pace};
use crate::events::{Event, Kind};
use crate::ids::DiskId;
use crate::plan::Standing;
use futures_util::stream::{self, StreamExt};
use std::sync::Arc;

const SETTLED_AT_ONCE: usize = 2;
/// A sweep keeps a number for each of its disk's files.
const SWEPT_AT_ONCE: usize = 4;

impl Jobs {
    pub(super) fn unswept(&self) -> Vec<DiskId> {
        self.disks_that(|standing| standing == Standing::Recovering)
    }

    pub(super) async fn recover(self: &Arc<Self>) -> Again {
        let (pool, lane) = (&self.pool, Lane::Background(Pace::Yielding));
        let situation = self.situation();
        if self.board.lock().start_settling(situation) {
            // One whose disks are out waits for their return.
            let settle = |key| async move { pool.stopping.is_set() || pool.settle(key).await.is_ok() };
            stream::iter(pool.unsettled_chunks()).map(settle).buffer_unordered(SETTLED_AT_ONCE).count().await;
            self.board.lock().is_settling = false;
        }

        pool.count_files(lane).await;
        let unswept = self.unswept();
        if unswept.is_empty() {
            return Ok(None);
        }
        let sweep = |id: DiskId| async move {
            let disk = pool.members.disk(id);
            let before = (disk.tenure(), pool.is_behind(id), pool.searches(id));
            pool.sweep(&disk, lane).await.map(|()| (disk, before))
        };
        let swept = stream::iter(unswept).map(sweep).buffer_unordered(SWEPT_AT_ONCE).collect::<Vec<_>>().await;
        if swept.iter().any(Result::is_ok) {
            pool.recheck_damage(lane).await?;
            let record = pool.members.change(|roster| {
                for (disk, before) in swept.iter().flatten() {
                    roster.edit(disk.id, |member| {
                        member.unswept = (disk.tenure(), member.behind, pool.searches(disk.id)) != *before;
                        member.behind &= member.unswept;
                    });
                }
            });
            record.await?;
            swept.iter().flatten().for_each(|(disk, (.., searches))| pool.end_searches(disk.id, *searches));
            if self.unswept().is_empty() {
                pool.members.shared.events.record(Event::info(Kind::Recovery, "recovery is done"));
            }
        }
        swept.into_iter().try_for_each(|outcome| outcome.map(drop)).map(|()| None)
    }
}
