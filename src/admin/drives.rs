//! Telling the operator which disks share a drive.

use super::Error;
use crate::disk::{Disk, Member, Members, Roster};
use crate::plan::{LayoutError, isolation_groups};
use crate::store::isolating_drives;
use std::collections::BTreeMap;
use std::sync::Arc;

/// For each set of disks that `drives` joins, a clause that names them and a drive.
fn clauses<'a, D: Iterator<Item = &'a str>>(roster: &'a Roster, drives: impl Fn(&'a Member) -> D) -> Vec<String> {
    let mut sets = BTreeMap::<_, Vec<&Member>>::new();
    for (member, group) in roster.members.iter().zip(isolation_groups(roster.members.iter().map(drives))) {
        sets.entry(group).or_default().push(member);
    }
    let describe = |set: Vec<&Member>| {
        let (last, others) = set.split_last()?;
        let shared = last.drives.iter().find(|drive| others.iter().any(|other| other.drives.contains(*drive)))?;
        let others: Vec<_> = others.iter().map(|member| member.path.as_str()).collect();
        Some(format!("{} and {} share a drive ({shared})", others.join(", "), last.path))
    };
    sets.into_values().filter_map(describe).collect()
}

fn grouped(members: &Members, roster: &Roster) -> Vec<String> {
    let clauses = clauses(roster, |member| isolating_drives(members, member));
    clauses.into_iter().map(|clause| clause + ", so they are one isolation group").collect()
}

/// A sentence for each set of disks that share a drive.
pub fn notes(members: &Members, roster: &Roster) -> Vec<String> {
    let mut notes: Vec<_> = grouped(members, roster).into_iter().map(|clause| clause + ".").collect();
    // Capped directories on one filesystem have a note of their own.
    let is_alone = |disks: &Vec<Arc<Disk>>| disks.len() == 1;
    let alone: Vec<_> = members.by_filesystem().into_iter().filter(is_alone).map(|disks| disks[0].id).collect();
    if notes.is_empty() {
        let warn = |clause| format!("{clause} and fail together, but with --size each may hold a copy of a chunk.");
        notes.extend(clauses(roster, |member| drives_if(member, alone.contains(&member.id))).into_iter().map(warn));
    }
    notes
}

fn drives_if(member: &Member, counts: bool) -> impl Iterator<Item = &str> {
    member.drives.iter().filter(move |_| counts).map(String::as_str)
}

/// Adds the shared drives to an error about too few groups, since the operator may not know of them.
pub fn explain(members: &Members, roster: &Roster, error: LayoutError) -> Error {
    match (error, grouped(members, roster)) {
        (LayoutError::TooFewGroups { .. } | LayoutError::SubclusterLacksGroups { .. }, sets) if !sets.is_empty() => {
            Error::SharedDrive(sets.join("; "), error)
        }
        _ => error.into(),
    }
}
