//! The pool's status. It waits for no disk.
//!
//! Work is listed from the moment that it is due, whether or not a job has picked it up, so that `wait` has no gaps.

use super::Jobs;
use super::paths::by_number;
use crate::disk::{Condition, Disk, Member, Roster};
use crate::ids::{DiskId, Ino};
use crate::io;
use crate::plan::{Class, Standing, Tally};
use crate::report::{DiskState, DiskStatus, Files, Health, Status, Work, WorkKind};
use crate::units::{show_duration, unix_now};
use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

/// Names may have to be read from a disk. After this long, numbers will do.
const NAMING_PATIENCE: Duration = Duration::from_millis(800);
/// A repair that starts within this is worth waiting for.
const SOON: Duration = Duration::from_secs(60);

pub fn sentence(clause: &str) -> String {
    let mut letters = clause.trim_end_matches('.').chars();
    letters.next().into_iter().flat_map(char::to_uppercase).chain(letters).chain(['.']).collect()
}

fn state_of(disk: &Disk, member: &Member) -> DiskState {
    match disk.condition() {
        Condition::Absent if member.offline => DiskState::Offline,
        Condition::Hung => DiskState::Hung,
        _ if disk.is_damaged() => DiskState::Damaged,
        Condition::Absent => DiskState::Missing,
        _ if member.leaving => DiskState::Leaving,
        _ => DiskState::Healthy,
    }
}

impl Jobs {
    pub async fn status(&self) -> Status {
        let (pool, members) = (&self.pool, &self.pool.members);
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
        let work = self.work();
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
        count_chunks(&mut status, &census, |disk| members.disk(disk).condition());
        let is_out = |disk: &DiskStatus| !matches!(disk.state, DiskState::Healthy | DiskState::Leaving);
        status.health = if status.damaged_files.count + status.chunks_unavailable > 0
            || (pool.meta.failure().is_some() && !pool.stopping.is_set())
        {
            Health::Damaged
        } else if status.chunks_at_risk > 0
            || status.disks.iter().any(is_out)
            || pool.meta.replicas().iter().any(|(_, tainted)| *tainted)
        {
            Health::Degraded
        } else {
            Health::Healthy
        };
        self.advise(&mut status);
        status
    }

    fn disks(&self, roster: &Roster, census: &[(Class, Tally)]) -> Vec<DiskStatus> {
        let mut held: BTreeMap<DiskId, (u64, u64)> = BTreeMap::new();
        for (disk, tally) in census.iter().flat_map(|(class, tally)| class.disks.iter().map(move |disk| (disk, tally)))
        {
            let (chunks, bytes) = held.entry(*disk).or_default();
            (*chunks, *bytes) = (*chunks + tally.chunks, *bytes + tally.bytes);
        }
        let describe = |disk: Arc<Disk>| {
            // One that the roster does not list is being wiped, or about to join.
            let unlisted =
                || Member { id: disk.id, path: disk.path(), leaving: disk.id < roster.next_disk, ..Member::default() };
            let member = roster.member(disk.id).cloned().unwrap_or_else(unlisted);
            let (usage, (foreground, background)) = (self.pool.members.usage(&member), disk.traffic());
            let (chunks, chunk_bytes) = held.get(&disk.id).copied().unwrap_or_default();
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
                io_errors: disk.io_errors(),
                checksum_errors: disk.checksum_errors.load(Relaxed),
                foreground,
                background,
                path: member.path,
                group: member.group,
            }
        };
        self.pool.members.disks().into_iter().map(describe).collect()
    }

    fn work(&self) -> Vec<Work> {
        let (pool, members) = (&self.pool, &self.pool.members);
        // In the order in which one phase hands over to the next, so that none falls between two looks.
        let is_recovering = !self.unswept().is_empty();
        let is_repairing = self.recopy_due.load(SeqCst) || self.replica_step().is_some();
        let has_wrong_count = self.lacking_copies() > 0
            || pool.meta.census().iter().any(|(class, _)| class.disks.len() > class.wanted.into());
        let (roster, situation) = (members.roster(), self.situation());
        let is_leaving = |disk: &Arc<Disk>| roster.member(disk.id).is_none_or(|member| member.leaving);
        let is_removing = members.disks().iter().any(is_leaving);

        let board = self.board.lock();
        let is_settling = board.is_settling || (board.recovered_in != situation && !pool.unsettled_chunks().is_empty());
        let due = [
            (WorkKind::Recovery, is_recovering || is_settling),
            (WorkKind::Repair, is_repairing || has_wrong_count),
            (WorkKind::Removal, is_removing),
            (WorkKind::Rebalance, roster.exact_round || members.roster().exact_round),
        ];
        let due = due.into_iter().filter(|(_, is_due)| *is_due && !pool.is_read_only());
        let mut work: BTreeMap<_, _> = due.map(|(kind, _)| (kind, Work { kind, ..Work::default() })).collect();
        work.extend(board.work.iter().map(|(kind, progress)| (*kind, progress.report(*kind))));

        // A removal that waits for a repair is stuck with it.
        let cause = work.values().find_map(|work| work.stuck.clone());
        let cause = cause.or(board
            .replica_trouble
            .filter(|_| is_repairing)
            .map(|fault| format!("the metadata cannot be copied: {fault}; free space, or add a disk")));
        for work in work.values_mut().filter(|work| work.kind != WorkKind::Scrub) {
            work.stuck = match work.kind {
                _ if roster.paused => Some("background work is paused; run `keelfs resume POOL`".into()),
                _ if let Some(fault) = pool.meta.failure() => {
                    Some(format!("no disk can take the metadata: {fault}; mend the disks and mount the pool again"))
                }
                _ if board.situation != situation || board.is_moving => None,
                WorkKind::Repair if is_repairing && board.replica_trouble.is_none() => None,
                WorkKind::Repair | WorkKind::Removal => work.stuck.take().or(cause.clone()),
                _ => None,
            };
        }
        if let Some(awaited) = self.awaited(&roster) {
            work.entry(WorkKind::Repair).or_insert(awaited);
        }
        work.into_values().collect()
    }

    /// The repair that a missing or hung disk's grace period holds back.
    fn awaited(&self, roster: &Roster) -> Option<Work> {
        let is_awaited = |member: &&Member| {
            self.pool.standing(member) == Standing::Away && !member.offline && self.is_needed(member.id)
        };
        let member = roster.members.iter().find(is_awaited).filter(|_| !self.pool.is_read_only())?;
        let left =
            self.pool.members.shared.settings().grace.saturating_sub(self.pool.members.disk(member.id).out_for());
        let (path, time) = (&member.path, show_duration(Duration::from_secs(left.as_secs())));
        let cause = format!(
            "it waits {time} more for {path} to return; to repair at once, run `keelfs disk remove POOL {path}`"
        );
        Some(Work { kind: WorkKind::Repair, stuck: (left > SOON).then_some(cause), ..Work::default() })
    }
}

fn count_chunks(status: &mut Status, census: &[(Class, Tally)], condition: impl Fn(DiskId) -> Condition) {
    let known: BTreeMap<_, _> =
        status.disks.iter().map(|disk| (disk.id, (condition(disk.id), disk.subcluster))).collect();
    for (class, tally) in census {
        let disks = || class.disks.iter().filter_map(|disk| known.get(disk));
        status.chunks += tally.chunks;
        if !disks().any(|(condition, _)| condition.is_reachable()) {
            status.chunks_unavailable += tally.chunks;
        } else if disks().filter(|(condition, _)| condition.is_writable()).count() < class.wanted.into() {
            status.chunks_at_risk += tally.chunks;
        }
        if disks().zip(disks().skip(1)).any(|(one, next)| one.1 != next.1) {
            status.chunks_spanning += tally.chunks;
        }
    }
}
