//! How healthy the pool, its disks and its chunks are. `status` and `check` both go by this.

use super::lookout::Lookout;
use super::replicas::Replicas;
use crate::disk::{Condition, Disk, Fault, Member, Roster};
use crate::ids::DiskId;
use crate::io;
use crate::plan::{Class, CopyState, Risk, Tally, risk};
use crate::pool::Pool;
use crate::report::{DiskState, DiskStatus, Health};
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

/// A disk that takes longer to tell its free space keeps its last figures.
const MEASURE_TIMEOUT: Duration = Duration::from_millis(50);

pub struct Assessment {
    pub health: Health,
    /// A disk is out, or some chunk or the metadata has fewer copies than it should.
    pub lacks_redundancy: bool,
    /// The metadata could not lose as many disks as the files that it describes.
    pub lacks_replicas: bool,
    pub disks: Vec<DiskStatus>,
    pub chunks: ChunkCounts,
}

/// [`crate::report::Status`] says what each counts.
#[derive(Default)]
pub struct ChunkCounts {
    pub total: u64,
    pub at_risk: u64,
    pub unavailable: u64,
    pub spanning: u64,
}

/// Whether files were deleted from the pool's folder on a disk, and are not yet restored or accounted for.
pub fn has_lost_files(pool: &Pool, disk: &Disk) -> bool {
    pool.store.restorer.is_lacking(disk) || pool.store.sweeper.searches(disk.id) > 0
}

/// Metadata that refuses changes because the pool is closing has not failed.
pub fn metadata_failure(pool: &Pool) -> Option<Fault> {
    pool.meta.failure().filter(|_| !pool.stopping.is_set())
}

pub fn is_out(disk: &DiskStatus) -> bool {
    !matches!(disk.state, DiskState::Healthy | DiskState::Leaving | DiskState::Failing)
}

fn state_of(disk: &Disk, member: &Member) -> DiskState {
    match disk.condition() {
        Condition::Absent if member.offline => DiskState::Offline,
        Condition::Hung => DiskState::Hung,
        _ if disk.is_damaged() => DiskState::Damaged,
        Condition::Absent => DiskState::Missing,
        _ if disk.is_unmounted() => DiskState::Missing,
        _ if member.leaving => DiskState::Leaving,
        _ if disk.errors().is_failing() => DiskState::Failing,
        _ => DiskState::Healthy,
    }
}

pub struct HealthCheck {
    pool: Arc<Pool>,
    replicas: Arc<Replicas>,
    lookout: Arc<Lookout>,
}

impl HealthCheck {
    pub(super) fn new(pool: Arc<Pool>, replicas: Arc<Replicas>, lookout: Arc<Lookout>) -> HealthCheck {
        HealthCheck { pool, replicas, lookout }
    }

    /// Brings what is known of the disks up to date, without waiting for one that is stuck.
    pub async fn refresh_disks(&self) {
        self.lookout.inspect_disks().await;
        self.pool.members.disks().iter().for_each(|disk| disk.hear_deletions());
        io::within(MEASURE_TIMEOUT, self.pool.members.measure()).await;
    }

    /// The caller counts the damaged files, so that the health agrees with the list that it shows.
    pub fn assess(&self, damaged_files: u64) -> Assessment {
        let (pool, roster, census) = (&self.pool, self.pool.members.roster(), self.pool.meta.census());
        let disks = self.disks(&roster, &census);
        let (chunks, lacks_replicas) = (self.count_chunks(&roster, &census, &disks), self.replicas.are_at_risk());
        let lacks_redundancy = chunks.at_risk > 0
            || disks.iter().any(is_out)
            || lacks_replicas
            || pool.members.disks().iter().any(|disk| has_lost_files(pool, disk));
        let is_metadata_damaged = metadata_failure(pool).is_some() || !pool.meta.lost().is_empty();
        let health = if damaged_files + chunks.unavailable > 0 || is_metadata_damaged {
            Health::Damaged
        } else if lacks_redundancy
            || disks.iter().any(|disk| disk.state == DiskState::Failing)
            || roster.members.iter().any(|member| member.keeps_unlisted)
            || pool.store.queue.is_starved()
        {
            Health::Degraded
        } else {
            Health::Healthy
        };
        Assessment { health, lacks_redundancy, lacks_replicas, disks, chunks }
    }

    fn count_chunks(&self, roster: &Roster, census: &[(Class, Tally)], disks: &[DiskStatus]) -> ChunkCounts {
        let groups: BTreeMap<_, _> =
            self.pool.store.space.views(roster).iter().map(|view| (view.id, view.group)).collect();
        let state_on = |disk| match (self.pool.members.disk(disk).condition(), groups.get(&disk)) {
            // The copies on a disk that has gone back in time count only once they are verified.
            (condition, Some(group)) if condition.is_writable() && !self.pool.store.cx.is_behind(disk) => {
                CopyState::Counted(*group)
            }
            (condition, _) if condition.is_reachable() => CopyState::Readable,
            _ => CopyState::Unreadable,
        };
        let known: BTreeMap<_, _> = disks.iter().map(|disk| (disk.id, (state_on(disk.id), disk.subcluster))).collect();
        let state = |disk| known.get(&disk).map_or(CopyState::Unreadable, |(state, _)| *state);
        let mut counts = ChunkCounts::default();
        for (class, tally) in census {
            counts.total += tally.chunks;
            match risk(&class.disks, class.wanted, state) {
                Risk::Lost => counts.unavailable += tally.chunks,
                Risk::AtRisk { .. } => counts.at_risk += tally.chunks,
                Risk::Safe => {}
            }
            let mut subclusters = class.disks.iter().filter_map(|disk| Some(known.get(disk)?.1));
            if subclusters.next().is_some_and(|first| subclusters.any(|other| other != first)) {
                counts.spanning += tally.chunks;
            }
        }
        counts
    }

    fn disks(&self, roster: &Roster, census: &[(Class, Tally)]) -> Vec<DiskStatus> {
        let mut held: BTreeMap<DiskId, Tally> = BTreeMap::new();
        for (class, tally) in census {
            class.disks.iter().for_each(|disk| *held.entry(*disk).or_default() += *tally);
        }
        let describe = |disk: Arc<Disk>| {
            // One that the roster does not list is being let go, or about to join.
            let unlisted =
                || Member { id: disk.id, path: disk.path(), leaving: disk.id < roster.next_disk, ..Member::default() };
            let member = roster.member(disk.id).cloned().unwrap_or_else(unlisted);
            let (usage, (foreground, background)) = (self.pool.members.usage(&member), disk.traffic());
            let Tally { chunks, bytes: chunk_bytes } = held.get(&disk.id).copied().unwrap_or_default();
            DiskStatus {
                id: disk.id,
                state: state_of(&disk, &member),
                subcluster: member.subcluster,
                mark: member.mark,
                metadata: roster.replicas.contains(&disk.id),
                size: usage.capacity,
                used: if disk.condition() == Condition::Absent { chunk_bytes } else { usage.used },
                chunks,
                chunk_bytes,
                io_errors: disk.errors().io,
                checksum_errors: disk.errors().checksum,
                foreground,
                background,
                path: member.path,
                group: member.group,
            }
        };
        self.pool.members.disks().into_iter().map(describe).collect()
    }
}
