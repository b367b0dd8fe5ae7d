//! Keeping the roster's lists of vacant and dissolving subclusters true as disks come and go.

use crate::disk::Roster;
use crate::ids::DiskId;
use crate::settings::Settings;

/// A subcluster is no longer dissolving once it is gone, or whole again; and one that is gone has no vacancies.
pub fn prune_lists(roster: &mut Roster) {
    let size = usize::from(Settings::with(&roster.settings).subcluster_size);
    let Roster { members, vacancies, dissolving, .. } = roster;
    let of = |subcluster| members.iter().filter(move |member| member.subcluster == subcluster);
    vacancies.retain(|subcluster| of(*subcluster).next().is_some());
    dissolving.sort();
    dissolving.dedup();
    dissolving.retain(|subcluster| {
        let slots = of(*subcluster).filter(|member| !member.leaving).count()
            + vacancies.iter().filter(|other| *other == subcluster).count();
        of(*subcluster).next().is_some() && slots < size
    });
}

/// Tidies up after a removal that has finished or was cancelled, and asks for a round of levelling.
pub fn end_removal(roster: &mut Roster, disk: DiskId) {
    for successor in &mut roster.members {
        successor.replaces.take_if(|old| *old == disk);
    }
    prune_lists(roster);
    roster.exact_round = true;
}
