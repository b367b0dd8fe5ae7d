//! Whether data is safe, at risk or lost, given the state of the disks that hold its copies.

use super::count_groups_up_to;
use crate::ids::{DiskId, GroupId};

/// What the copy on one disk is worth. That depends on the question: a disk that is away for a moment has an
/// unreadable copy for `status`, and one that counts for the planner.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CopyState {
    /// It counts toward the copies wanted, once for each isolation group.
    Counted(GroupId),
    /// It keeps the data from being lost, but adds no redundancy.
    Readable,
    Unreadable,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Risk {
    Safe,
    /// It can be read, but its counted copies are in only `groups` isolation groups, which is fewer than wanted.
    AtRisk {
        groups: u8,
    },
    /// No copy can be read, or there is none.
    Lost,
}

/// Judges a chunk, or the metadata, that wants `wanted` copies and has them on `disks`.
pub fn risk(disks: &[DiskId], wanted: u8, state: impl Fn(DiskId) -> CopyState) -> Risk {
    let mut is_readable = false;
    let counted = disks.iter().filter_map(|&disk| {
        let state = state(disk);
        is_readable |= state != CopyState::Unreadable;
        if let CopyState::Counted(group) = state { Some(group) } else { None }
    });
    let wanted = usize::from(wanted.max(1));
    match count_groups_up_to(counted, wanted) {
        _ if !is_readable => Risk::Lost,
        groups if groups < wanted => Risk::AtRisk { groups: groups as u8 },
        _ => Risk::Safe,
    }
}

#[cfg(test)]
mod tests {
    use super::CopyState::{Readable, Unreadable};
    use super::*;

    fn group(number: u16) -> CopyState {
        CopyState::Counted(GroupId(number))
    }

    fn risk_of(copies: &[CopyState], wanted: u8) -> Risk {
        let disks: Vec<_> = (0..copies.len() as u16).map(DiskId).collect();
        risk(&disks, wanted, |disk| copies[usize::from(disk.0)])
    }

    #[test]
    fn enough_groups_are_safe_whatever_else_is_listed() {
        assert_eq!(risk_of(&[group(0), group(1)], 2), Risk::Safe);
        assert_eq!(risk_of(&[Unreadable, group(0), Readable, group(1), group(2)], 2), Risk::Safe);
    }

    #[test]
    fn copies_in_one_group_count_once() {
        assert_eq!(risk_of(&[group(4), group(4)], 2), Risk::AtRisk { groups: 1 });
        assert_eq!(risk_of(&[group(4), group(5), group(4)], 3), Risk::AtRisk { groups: 2 });
    }

    #[test]
    fn a_copy_that_is_only_readable_prevents_loss_and_adds_no_redundancy() {
        assert_eq!(risk_of(&[Unreadable, Readable], 1), Risk::AtRisk { groups: 0 });
        assert_eq!(risk_of(&[group(0), Readable], 2), Risk::AtRisk { groups: 1 });
    }

    #[test]
    fn without_a_readable_copy_it_is_lost() {
        assert_eq!(risk_of(&[Unreadable, Unreadable], 2), Risk::Lost);
        assert_eq!(risk_of(&[], 1), Risk::Lost);
    }

    #[test]
    fn at_least_one_copy_is_always_wanted() {
        assert_eq!([risk_of(&[group(0)], 0), risk_of(&[Readable], 0)], [Risk::Safe, Risk::AtRisk { groups: 0 }]);
    }
}
