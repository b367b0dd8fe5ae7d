//! What a status means, in sentences, and the command to run next.

use super::Jobs;
use super::layout::groups_in;
use super::status::sentence;
use crate::plan::Standing;
use crate::report::{DiskState, DiskStatus, IoMode, Status, WorkKind};

/// A note, and the command that it calls for.
type Advice = (String, Option<String>);

fn about(disk: &DiskStatus) -> Option<Advice> {
    let path = &disk.path;
    let (what, command) = match disk.state {
        DiskState::Damaged => (
            "is damaged. Replace it, or if the fault was elsewhere, `keelfs disk online` it",
            format!("keelfs disk replace POOL {path} NEW"),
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

impl Jobs {
    pub(super) fn advise(&self, status: &mut Status) {
        let (pool, mut advice) = (&self.pool, Vec::<Advice>::new());
        let mut note = |holds: bool, note: String, command: Option<&str>| {
            advice.extend(holds.then(|| (note, command.map(String::from))))
        };
        if let Some(fault) = pool.meta.failure().filter(|_| !pool.stopping.is_set()) {
            note(
                true,
                format!(
                    "No disk can take the metadata ({fault}), so nothing can be changed. Mend the disks and mount again."
                ),
                Some("keelfs unmount POOL"),
            );
        }
        note(
            status.chunks_unavailable > 0,
            format!("{} chunks have no copy at hand, and cannot be read.", status.chunks_unavailable),
            None,
        );
        let views = pool.views(&pool.members.roster());
        let groups = groups_in(&views, |view| matches!(view.standing, Standing::Active | Standing::Recovering));
        note(
            groups < status.copies.into(),
            format!("The pool is degraded: new data gets {groups} of its {} copies.", status.copies),
            None,
        );
        status.disks.iter().filter_map(about).for_each(|(text, command)| note(true, text, command.as_deref()));
        note(
            status.damaged_files.count > 0,
            "Restore or delete the damaged files, and then scrub.".into(),
            Some("keelfs scrub POOL"),
        );
        note(
            groups < status.copies.into(),
            "Another isolation group is needed.".into(),
            Some("keelfs disk add POOL DISK"),
        );
        note(status.paused, "Background work is paused.".into(), Some("keelfs resume POOL"));
        let unverified = status.blocks_unverified;
        note(
            unverified > 0,
            format!(
                "A crash left {unverified} overwritten blocks with no checksum to compare with; they were accepted."
            ),
            None,
        );
        if let Some(limit) = &self.board.lock().limit {
            note(true, sentence(limit), None);
        }
        for fellows in pool.members.by_filesystem().iter().filter(|fellows| fellows.len() > 1) {
            let names = match &fellows[..] {
                [first, second] => format!("{} and {}", first.path(), second.path()),
                _ => format!("{} and {} other disks", fellows[0].path(), fellows.len() - 1),
            };
            note(true, format!("{names} are on one filesystem, and fail together."), None);
        }
        note(status.io == IoMode::Sync, "I/O uses pread and pwrite, not io_uring.".into(), None);

        let is_busy = status.work.iter().any(|work| work.kind != WorkKind::Scrub && work.stuck.is_none());
        status.next =
            advice.iter().find_map(|(_, command)| command.clone()).or(is_busy.then(|| "keelfs wait POOL".into()));
        status.notes = advice.into_iter().map(|(note, _)| note).collect();
    }
}
