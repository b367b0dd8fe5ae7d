//! Recording the subclusters of disks, and counting their isolation groups.

use crate::disk::Roster;
use crate::ids::SubclusterId;
use crate::plan::{DiskView, Standing};
use std::collections::BTreeSet;

/// Records the subclusters that the planner has assigned.
pub fn assign_subclusters(roster: &mut Roster, views: &[DiskView]) {
    roster.members.iter_mut().zip(views).for_each(|(member, view)| member.subcluster = view.subcluster);
}

pub fn count_groups<'a>(views: impl Iterator<Item = &'a DiskView>) -> usize {
    views.map(|view| view.group).collect::<BTreeSet<_>>().len()
}

/// Among the disks that are staying.
pub fn groups_in(views: &[DiskView], subcluster: SubclusterId) -> usize {
    count_groups(views.iter().filter(|view| view.standing != Standing::Leaving && view.subcluster == subcluster))
}
