//! The pool's status. It waits for no disk.

mod advice;

use crate::ids::Ino;
use crate::io;
use crate::jobs::paths::name_files_within;
use crate::jobs::{Backlog, Board, HealthCheck};
use crate::pool::Pool;
use crate::report::Status;
use crate::units::unix_now;
use advice::Advisor;
use std::sync::Arc;
use std::time::Duration;

/// Metadata may have to be read from a disk. After this long, the status does without it.
const READ_TIMEOUT: Duration = Duration::from_millis(800);

pub struct StatusReport {
    pool: Arc<Pool>,
    board: Arc<Board>,
    backlog: Arc<Backlog>,
    health: Arc<HealthCheck>,
}

impl StatusReport {
    pub(super) fn new(
        pool: Arc<Pool>,
        board: Arc<Board>,
        backlog: Arc<Backlog>,
        health: Arc<HealthCheck>,
    ) -> StatusReport {
        StatusReport { pool, board, backlog, health }
    }

    pub async fn get(&self) -> Status {
        let (pool, members) = (&self.pool, &self.pool.members);
        self.health.refresh_disks().await;
        let root = io::within(READ_TIMEOUT, pool.files.nodes.get(Ino::ROOT)).await.and_then(Result::ok);
        let copies = root.map_or(1, |root| root.read(|inode| inode.copies));
        let damaged_files = name_files_within(pool, &pool.files.damage.files(), READ_TIMEOUT).await;

        // Work is read before the disks, so that a disk whose removal shows as done is no longer listed either.
        let work = self.backlog.list();
        let (roster, settings) = (members.roster(), members.shared.settings());
        let (capacity, counters) = (pool.store.space.capacity(copies), pool.meta.counters());
        let assessment = self.health.assess(damaged_files.count);
        let snapshots = pool.files.snapshots.list();
        let mut status = Status {
            pool: roster.pool.to_string(),
            health: assessment.health,
            read_only: pool.is_read_only(),
            io: pool.workers.mode(),
            copies,
            chunk_size: pool.geometry.chunk_size(),
            subcluster_size: settings.subcluster_size,
            size: capacity.size,
            available: capacity.available,
            files: counters.inodes.saturating_sub(1),
            chunks: assessment.chunks.total,
            chunks_at_risk: assessment.chunks.at_risk,
            chunks_unavailable: assessment.chunks.unavailable,
            chunks_spanning: assessment.chunks.spanning,
            blocks_unverified: pool.store.reconciler.unverified(),
            blocks_healed: pool.store.reader.healed(),
            snapshots: snapshots.len() as u64,
            snapshots_doubtful: snapshots.iter().filter(|snapshot| snapshot.is_doubtful).count() as u64,
            snapshot_bytes: pool.files.snapshots.held(),
            dirty: pool.dirty_bytes(),
            damaged_files,
            disks: assessment.disks,
            mode: settings.mode,
            paused: roster.paused,
            work,
            moved: self.board.moved(),
            scrub_age: unix_now().saturating_sub(counters.oldest_verified),
            ..Status::default()
        };
        Advisor { pool, lacks_replicas: assessment.lacks_replicas, limit: self.board.limit() }.advise(&mut status);
        status
    }
}
