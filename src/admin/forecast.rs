//! What a change to the disks will move, and how long that will take.

use crate::disk::{Condition, Disk, Member, Members, Roster};
use crate::plan::{DiskView, Inventory, Plan, Urgency};
use crate::report::{Change, DiskChange};
use crate::settings::{Mode, Settings};
use crate::units::MIB;

/// Adds to `notes` what the plan cannot do.
pub fn forecast(
    members: &Members,
    roster: &Roster,
    inventory: &Inventory,
    plan: &Plan,
    mut notes: Vec<String>,
) -> Change {
    let describe = |((member, view), after): ((&Member, &DiskView), &u64)| DiskChange {
        id: member.id,
        path: member.path.clone(),
        leaving: member.leaving,
        size: view.capacity,
        used_before: view.used,
        // What cannot be copied off a dead disk is given up with it.
        used_after: if member.forced && view.standing.is_dead() { 0 } else { *after },
    };
    let disks: Vec<_> = roster.members.iter().zip(&inventory.disks).zip(&plan.used_after).map(describe).collect();
    notes.extend(plan.obstacles_by_cause().iter().map(|obstacle| sentence(&obstacle.to_string())));
    let path_of = |disk| roster.member(disk).map(|member| member.path.to_string()).unwrap_or_default();
    notes.extend(plan.limit.map(|limit| limit.describe(path_of)));
    let each = seconds_for(members, inventory, plan);
    let estimated_seconds = overall(&each, levelling_share(plan), &members.shared.settings()).ceil() as u64;
    Change { dry_run: true, bytes_to_move: plan.bytes_to_copy(inventory), estimated_seconds, disks, notes }
}

/// For new copies that are spread over `disks`. Each is read from one and written to another.
pub fn seconds_to_copy(members: &Members, bytes: u64, disks: &[DiskView]) -> u64 {
    let per_mib = disks.iter().map(|view| members.disk(view.id).cost(MIB as usize, false));
    (per_mib.fold(0.0, f64::max) * 2.0 * bytes as f64 / MIB as f64 / disks.len().max(1) as f64).ceil() as u64
}

/// How long each disk must work. One that is not there counts as the slowest of the others.
fn seconds_for(members: &Members, inventory: &Inventory, plan: &Plan) -> Vec<f64> {
    let per_mib = |disk: &Disk| disk.cost(MIB as usize, false);
    let slowest = members.disks().iter().map(|disk| per_mib(disk)).fold(0.0, f64::max);
    let seconds = |(view, after): (&DiskView, &u64)| {
        let disk = members.disk(view.id);
        let per_mib = if disk.condition() == Condition::Absent { slowest } else { per_mib(&disk) };
        per_mib * after.abs_diff(view.used) as f64 / MIB as f64
    };
    inventory.disks.iter().zip(&plan.used_after).map(seconds).collect()
}

fn sentence(clause: &str) -> String {
    let mut letters = clause.trim_end_matches('.').chars();
    letters.next().into_iter().flat_map(char::to_uppercase).chain(letters).chain(['.']).collect()
}

fn levelling_share(plan: &Plan) -> f64 {
    let levelling = plan.transfers.iter().filter(|transfer| transfer.urgency == Urgency::Rebalance);
    let all: u64 = plan.transfers.iter().map(|transfer| transfer.amount.bytes).sum();
    levelling.map(|transfer| transfer.amount.bytes).sum::<u64>() as f64 / all.max(1) as f64
}

/// The disks work side by side, but for slow mode's levelling, which reads, writes and rests in turn.
fn overall(each: &[f64], levelling_share: f64, settings: &Settings) -> f64 {
    let slow_share = if settings.mode == Mode::Slow { levelling_share } else { 0.0 };
    let in_turn = each.iter().sum::<f64>() * 100.0 / f64::from(settings.utilization.max(1));
    slow_share * in_turn + (1.0 - slow_share) * each.iter().copied().fold(0.0, f64::max)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slow_mode_draws_out_levelling_alone() {
        let seconds =
            |mode, share| overall(&[10.0; 4], share, &Settings { mode, utilization: 20, ..Settings::default() });
        assert_eq!([seconds(Mode::Auto, 1.0), seconds(Mode::Slow, 1.0), seconds(Mode::Slow, 0.0)], [10.0, 200.0, 10.0]);
    }
}
