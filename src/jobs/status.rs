//! The pool's status. It waits for no disk.

use super::Jobs;
use super::paths::by_number;
use crate::disk::{Condition, Disk, Fault, Member, Roster};
use crate::ids::{DiskId, Ino};
use crate::io;
use crate::plan::{Class, DiskView, Isolation, Tally};
use crate::report::{DiskState, DiskStatus, Files, Health, Status};
use crate::units::unix_now;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

/// Names may have to be read from a disk. After this long, numbers will do.
const NAMING_PATIENCE: Duration = Duration::from_millis(800);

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

impl Jobs {
    pub async fn status(&self) -> Status {
        let (pool, members) = (&self.pool, &self.pool.members);
        self.inspect_disks().await;
        members.disks().iter().for_each(|disk| disk.hear_deletions());
        io::within(NAMING_PATIENCE / 16, members.measure()).await;
        let copies = io::within(NAMING_PATIENCE, pool.node(Ino::ROOT))
            .await
            .and_then(Result::ok)
            .map_or(1, |root| root.read(|inode| inode.copies));
        let damaged = pool.damaged_files();
        let numbered = || Files {
            count: damaged.len() as u64,
            paths: damaged.iter().take(Files::MOST_PATHS).map(|ino| by_number(*ino)).collect(),
        };
        let damaged_files = io::within(NAMING_PATIENCE, self.name_files(&damaged)).await.unwrap_or_else(numbered);

        // Work first: a disk that has left by then is gone from the list too.
        let work = self.backlog();
        let (roster, settings, census) = (members.roster(), members.shared.settings(), pool.meta.census());
        let (capacity, counters) = (pool.capacity(copies), pool.meta.counters());
        let mut status = Status {
            pool: roster.pool.to_string(),
            read_only: pool.is_read_only(),
            io: pool.workers.mode(),
            copies,
            chunk_size: pool.geometry.chunk_size(),
            subcluster_size: settings.subcluster_size,
            size: capacity.size,
            available: capacity.available,
            files: counters.inodes.saturating_sub(1),
            blocks_unverified: pool.unverified.load(Relaxed),
            blocks_healed: pool.healed.load(Relaxed),
            dirty: pool.dirty_bytes(),
            damaged_files,
            disks: self.disks(&roster, &census),
            mode: settings.mode,
            paused: roster.paused,
            work,
            moved: self.board.lock().moved,
            scrub_age: unix_now().saturating_sub(counters.oldest_verified),
            ..Status::default()
        };
        // A doubtful copy may be read, and does not count.
        let least = |disk| if pool.is_behind(disk) { Condition::Damaged } else { Condition::Good };
        count_chunks(&mut status, &census, &pool.views(&roster), |disk| {
            members.disk(disk).condition().max(least(disk))
        });
        status.health = if status.damaged_files.count + status.chunks_unavailable > 0
            || self.metadata_failure().is_some()
            || !pool.meta.lost().is_empty()
        {
            Health::Damaged
        } else if self.lacks_redundancy(&status)
            || status.disks.iter().any(|disk| disk.state == DiskState::Failing)
            || roster.members.iter().any(|member| member.keeps_unlisted)
            || pool.is_starved()
        {
            Health::Degraded
        } else {
            Health::Healthy
        };
        self.advise(&mut status);
        status
    }

    pub(super) fn lacks_redundancy(&self, status: &Status) -> bool {
        let has_lost_files = self.pool.members.disks().iter().any(|disk| self.has_lost_files(disk));
        status.chunks_at_risk > 0 || status.disks.iter().any(is_out) || self.lacks_replicas() || has_lost_files
    }

    pub(super) fn has_lost_files(&self, disk: &Disk) -> bool {
        self.pool.restorer.is_lacking(disk) || self.pool.searches(disk.id) > 0
    }

    /// Whether the metadata could not lose as many disks as the files that it describes.
    pub(super) fn lacks_replicas(&self) -> bool {
        let (members, replicas) = (&self.pool.members, self.pool.meta.replicas());
        let views = self.pool.views(&members.roster());
        let at_hand: Isolation = views.iter().filter(|view| members.disk(view.id).condition().is_writable()).collect();
        let disks: Vec<_> = replicas.iter().map(|(disk, _)| *disk).collect();
        replicas.iter().any(|(_, tainted)| *tainted) || at_hand.groups_of(&disks) < self.most_copies().into()
    }

    /// Metadata that refuses changes because the pool is closing has not failed.
    pub(super) fn metadata_failure(&self) -> Option<Fault> {
        self.pool.meta.failure().filter(|_| !self.pool.stopping.is_set())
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

fn count_chunks(
    status: &mut Status,
    census: &[(Class, Tally)],
    views: &[DiskView],
    condition: impl Fn(DiskId) -> Condition,
) {
    let at_hand: Isolation = views.iter().filter(|view| condition(view.id).is_writable()).collect();
    let known: BTreeMap<_, _> =
        status.disks.iter().map(|disk| (disk.id, (condition(disk.id), disk.subcluster))).collect();
    for (class, tally) in census {
        let disks = || class.disks.iter().filter_map(|disk| known.get(disk));
        status.chunks += tally.chunks;
        if !disks().any(|(condition, _)| condition.is_reachable()) {
            status.chunks_unavailable += tally.chunks;
        } else if at_hand.groups_of(&class.disks) < class.wanted.into() {
            status.chunks_at_risk += tally.chunks;
        }
        if disks().zip(disks().skip(1)).any(|(one, next)| one.1 != next.1) {
            status.chunks_spanning += tally.chunks;
        }
    }
}
