//! What a status means, in sentences, and the command to run next.

use crate::admin::drives;
use crate::admin::grouping::count_groups;
use crate::disk::{Disk, Member};
use crate::jobs::{has_lost_files, metadata_failure};
use crate::plan::{self, Uneven};
use crate::pool::Pool;
use crate::report::{DiskState, DiskStatus, IoMode, Status, WorkKind};
use crate::snapshots::describe_unfinished_restore;
use crate::units::{count, show_size};

/// A note, and the command that it calls for.
type Advice = (String, Option<String>);

fn about(disk: &DiskStatus, device: &Disk) -> Option<Advice> {
    let path = &disk.path;
    let (what, command) = match disk.state {
        DiskState::Damaged => (
            "is damaged. Replace it, or if the fault was elsewhere, `keelfs disk online` it",
            format!("keelfs disk replace POOL {path} NEW"),
        ),
        DiskState::Failing => (
            "keeps spoiling data. Replace it, or if the fault was elsewhere and is mended, `keelfs disk clear` it",
            format!("keelfs disk replace POOL {path} NEW"),
        ),
        DiskState::Missing if device.is_unmounted() => (
            "is no longer mounted, but the pool still uses it. Mount it again, or let go of it before it is unplugged",
            format!("keelfs disk offline POOL {path}"),
        ),
        DiskState::Missing => (
            "is missing. It is taken back as soon as it is mounted; if it is dead, replace it",
            format!("keelfs disk replace POOL {path} NEW"),
        ),
        DiskState::Hung => (
            "does not answer. It is taken back when it does; if it is dead, replace it",
            format!("keelfs disk replace POOL {path} NEW"),
        ),
        DiskState::Offline => ("is offline", format!("keelfs disk online POOL {path}")),
        DiskState::Healthy | DiskState::Leaving => return None,
    };
    Some((format!("{path} {what}."), Some(command)))
}

/// Speaks once under a tenth of the pool is free, and deleting snapshots would at least double that.
fn about_held_space(status: &Status) -> Option<Advice> {
    let Status { size, available, snapshots, snapshot_bytes, chunk_size, .. } = *status;
    (snapshots > 0 && available < size / 10 && snapshot_bytes >= available.max(chunk_size)).then(|| {
        let note = format!(
            "The pool is {}, and snapshots hold {}. Deleting a file frees nothing while a snapshot has it. \
             `keelfs snapshot list` names them, and `keelfs snapshot delete --dry-run` tells what would come back.",
            if available < size / 100 { "full" } else { "nearly full" },
            show_size(snapshot_bytes)
        );
        (note, Some("keelfs snapshot delete POOL NAME".into()))
    })
}

pub struct Advisor<'a> {
    pub pool: &'a Pool,
    pub lacks_replicas: bool,
    /// Why the last plan could not make usage equal.
    pub limit: Option<Uneven>,
}

impl Advisor<'_> {
    /// Fills in the notes and the next command.
    pub fn advise(&self, status: &mut Status) {
        let mut advice = self.troubles(status);
        advice.extend(self.remarks(status).into_iter().map(|remark| (remark, None)));
        let is_busy = status.work.iter().any(|work| work.kind != WorkKind::Scrub && work.stuck.is_none());
        status.next =
            advice.iter().find_map(|(_, command)| command.clone()).or(is_busy.then(|| "keelfs wait POOL".into()));
        status.notes = advice.into_iter().map(|(note, _)| note).collect();
    }

    /// The most pressing first.
    fn troubles(&self, status: &Status) -> Vec<Advice> {
        let calling_for = |command: &str, note: &str| (note.into(), Some(command.into()));
        let mut advice = Vec::new();
        if let Some(fault) = metadata_failure(self.pool) {
            let note = format!(
                "No disk can take the metadata ({fault}), so nothing can be changed. Mend the disks and mount again."
            );
            advice.push(calling_for("keelfs unmount POOL", &note));
        }
        let roster = self.pool.members.roster();
        for Member { path, .. } in roster.members.iter().filter(|member| member.ahead) {
            let note = format!(
                "{path} has newer data than the pool as it is mounted. Copy out what was written since, unmount the \
                 pool and its other disks, and mount {path} with `-o degraded`."
            );
            advice.push(calling_for("keelfs unmount POOL", &note));
        }
        if self.pool.store.queue.is_starved() {
            let note =
                "Written data is waiting in memory for room, and new writes are refused. Free space on the disks.";
            advice.push((note.into(), None));
        }
        if let Some(Member { path, .. }) = roster.members.iter().find(|member| member.keeps_unlisted) {
            let note = "Some metadata was lost on every replica at hand, so files may be missing or older than they were. Chunk \
                        files that nothing lists are kept, and `keelfs extract` saves them. Then clear each disk.";
            advice.push(calling_for(&format!("keelfs disk clear POOL {path}"), note));
        }
        for Member { path, .. } in roster.members.iter().filter(|member| member.behind) {
            advice.push((
                format!("{path} has gone back in time. Its copies do not count until they are verified."),
                None,
            ));
        }
        for disk in self.pool.members.disks().iter().filter(|disk| has_lost_files(self.pool, disk)) {
            let note = format!("Files were deleted from .keelfs on {}. Stop whatever deletes there.", disk.path());
            advice.push((note, None));
        }
        if self.lacks_replicas {
            advice.push(("The metadata lacks a sound replica.".into(), None));
        }
        if let chunks @ 1.. = status.chunks_unavailable {
            advice.push((format!("No copy is at hand of {}, which cannot be read.", count(chunks, "chunk")), None));
        }
        let copies = status.copies;
        let [groups, placed] =
            [self.pool.store.space.views(&self.pool.members.roster()), self.pool.store.space.views_for(copies)]
                .map(|views| count_groups(views.iter().filter(|view| view.standing.is_writable())));
        if placed < copies.into() {
            advice.push((format!("The pool is degraded: new data gets {placed} of its {copies} copies."), None));
        } else if groups < copies.into() {
            advice.push(("The pool is degraded: copies have to share a drive, and would die with it.".into(), None));
        }
        advice.extend(status.disks.iter().filter_map(|disk| about(disk, &self.pool.members.disk(disk.id))));
        if status.damaged_files.count > 0 {
            advice.push(match self.pool.files.damage.files().iter().all(|ino| ino.snapshot().is_some()) {
                true => calling_for(
                    "keelfs snapshot delete POOL NAME",
                    "Only snapshots have the damaged files. Delete those, and then scrub.",
                ),
                false => calling_for("keelfs scrub POOL", "Restore or delete the damaged files, and then scrub."),
            });
        }
        if groups < copies.into() {
            advice.push(calling_for("keelfs disk add POOL DISK", "Another isolation group is needed."));
        }
        advice.extend(
            describe_unfinished_restore(self.pool).filter(|_| self.pool.is_read_only()).map(|note| (note, None)),
        );
        advice.extend(about_held_space(status));
        if status.snapshots > 0 && !self.pool.is_read_only() && !self.pool.meta.can_grow() {
            let note = "The metadata has no room to keep more for snapshots, so even deleting a file that one has fails. \
                        Delete snapshots, or free space on the disks.";
            advice.push(calling_for("keelfs snapshot delete POOL NAME", note));
        }
        if let doubtful @ 1.. = status.snapshots_doubtful {
            let note = format!(
                "Metadata was lost, so files may be missing or newer in {} from before that, marked as doubtful.",
                count(doubtful, "snapshot")
            );
            advice.push(calling_for("keelfs snapshot list POOL", &note));
        }
        if status.paused {
            advice.push(calling_for("keelfs resume POOL", "Background work is paused."));
        }
        advice
    }

    /// What is worth knowing, and calls for nothing.
    fn remarks(&self, status: &Status) -> Vec<String> {
        let mut remarks = Vec::new();
        if let blocks @ 1.. = status.blocks_unverified {
            remarks.push(format!(
                "A crash left {blocks} overwritten blocks with no checksum to compare with; they were accepted."
            ));
        }
        let roster = self.pool.members.roster();
        if let Some((largest, lack)) =
            plan::shortfall_without_largest(&self.pool.store.space.inventory(&roster), status.copies)
            && status.chunks_at_risk == 0
        {
            let (path, lack) = (&roster.members[largest].path, show_size(lack));
            remarks.push(format!("If {path} died, the other disks would lack {lack} to make its copies again."));
        }
        remarks.extend(self.limit.map(|limit| limit.describe(|disk| self.pool.members.disk(disk).path().to_string())));
        remarks.extend(drives::notes(&self.pool.members, &self.pool.members.roster()));
        for disks in self.pool.members.by_filesystem().iter().filter(|disks| disks.len() > 1) {
            let names = match &disks[..] {
                [first, second] => format!("{} and {}", first.path(), second.path()),
                _ => format!("{} and {} other disks", disks[0].path(), disks.len() - 1),
            };
            remarks.push(format!("{names} are on one filesystem, and fail together."));
        }
        if status.io == IoMode::Sync {
            remarks.push("I/O uses pread and pwrite, not io_uring.".into());
        }
        remarks
    }
}
