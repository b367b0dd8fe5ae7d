//! The roster's account of subclusters and groups.

use crate::disk::Roster;
use crate::ids::{DiskId, SubclusterId};
use crate::plan::{DiskView, Standing};
use crate::settings::Settings;
use std::collections::BTreeSet;

/// Records the subclusters that the planner has assigned.
pub fn seat(roster: &mut Roster, views: &[DiskView]) {
    roster.members.iter_mut().zip(views).for_each(|(member, view)| member.subcluster = view.subcluster);
}

/// A subcluster is no longer dissolving once it is gone, or whole again; and one that is gone has no vacancies.
pub fn forget_finished(roster: &mut Roster) {
    let size = usize::from(Settings::with(&roster.settings).subcluster_size);
    let Roster { members, vacancies, dissolving, .. } = roster;
    let of = |subcluster| members.iter().filter(move |member| member.subcluster == subcluster);
    vacancies.retain(|subcluster| of(*subcluster).next().is_some());
    dissolving.sort();
    dissolving.dedup();
    dissolving.retain(|subcluster| {
        let seats = of(*subcluster).filter(|member| !member.leaving).count()
            + vacancies.iter().filter(|other| *other == subcluster).count();
        of(*subcluster).next().is_some() && seats < size
    });
}

/// Tidies up after a removal that has finished or was cancelled, and asks for a round of levelling.
pub fn end_removal(roster: &mut Roster, disk: DiskId) {
    for heir in &mut roster.members {
        heir.replaces.take_if(|old| *old == disk);
    }
    forget_finished(roster);
    roster.exact_round = true;
}

pub fn count_groups<'a>(views: impl Iterator<Item = &'a DiskView>) -> usize {
    views.map(|view| view.group).collect::<BTreeSet<_>>().len()
}

/// Among the disks that are staying.
pub fn groups_in(views: &[DiskView], subcluster: SubclusterId) -> usize {
    count_groups(views.iter().filter(|view| view.standing != Standing::Leaving && view.subcluster == subcluster))
}
