//! What a change to the disks will move, and how long that will take.

use super::Jobs;
use super::advice::sentence;
use crate::disk::{Condition, Disk, Member, Roster};
use crate::plan::{DiskView, Plan, Snapshot};
use crate::report::{Change, DiskChange};
use crate::settings::{Mode, Settings};
use crate::units::MIB;

impl Jobs {
    /// Adds to `notes` what the plan cannot do.
    pub(super) fn forecast(&self, roster: &Roster, snapshot: &Snapshot, plan: &Plan, mut notes: Vec<String>) -> Change {
        let describe = |((member, view), after): ((&Member, &DiskView), &u64)| DiskChange {
            id: member.id,
            path: member.path.clone(),
            leaving: member.leaving,
            size: view.capacity,
            used_before: view.used,
            used_after: *after,
        };
        let disks: Vec<_> = roster.members.iter().zip(&snapshot.disks).zip(&plan.used_after).map(describe).collect();
        notes.extend(plan.obstacles.iter().map(|obstacle| sentence(&obstacle.to_string())));
        notes.extend(plan.limit.iter().map(|limit| sentence(&limit.to_string())));
        let (bytes_to_move, estimated_seconds) = (plan.bytes_to_copy(snapshot), self.seconds_for(&disks).ceil() as u64);
        Change { dry_run: true, bytes_to_move, estimated_seconds, disks, notes }
    }

    /// A disk that is not there counts as the slowest of the others.
    fn seconds_for(&self, changes: &[DiskChange]) -> f64 {
        let (members, per_mib) = (&self.pool.members, |disk: &Disk| disk.cost(MIB as usize, false));
        let slowest = members.disks().iter().map(|disk| per_mib(disk)).fold(0.0, f64::max);
        let seconds = |change: &DiskChange| {
            let disk = members.disk(change.id);
            let per_mib = if disk.condition() == Condition::Absent { slowest } else { per_mib(&disk) };
            per_mib * change.used_after.abs_diff(change.used_before) as f64 / MIB as f64
        };
        overall(changes.iter().map(seconds), &members.shared.settings())
    }
}

/// From the seconds that each disk must work.
fn overall(each: impl Iterator<Item = f64>, settings: &Settings) -> f64 {
    match settings.mode {
        // It moves one chunk at a time, and reads, writes and rests in turn.
        Mode::Slow => each.sum::<f64>() * 100.0 / f64::from(settings.utilization.max(1)),
        _ => each.fold(0.0, f64::max),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn disks_work_side_by_side_except_in_slow_mode() {
        let in_mode = |mode| overall([10.0; 4].into_iter(), &Settings { mode, utilization: 20, ..Settings::default() });
        assert_eq!([Mode::Auto, Mode::Slow].map(in_mode), [10.0, 200.0]);
    }
}
