//! Which disks fail together.

use crate::ids::GroupId;
use std::collections::BTreeMap;

/// Each disk's isolation group, given what each depends on, such as a shelf or a drive. Disks that share anything are
/// in one group, and so are those that a third disk joins. A group has the number of its first disk.
pub fn isolation_groups<T: Ord>(disks: impl Iterator<Item = impl Iterator<Item = T>>) -> Vec<GroupId> {
    let (mut groups, mut first_users) = (Vec::new(), BTreeMap::new());
    for (number, needs) in disks.enumerate() {
        let own = GroupId(number as u16);
        groups.push(own);
        for need in needs {
            match (groups[number], groups[*first_users.entry(need).or_insert(number)]) {
                (mine, theirs) if mine == own => groups[number] = theirs,
                (mine, theirs) => groups
                    .iter_mut()
                    .filter(|group| **group == mine.max(theirs))
                    .for_each(|group| *group = mine.min(theirs)),
            }
        }
    }
    groups
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn disks_that_share_anything_are_one_group() {
        let groups = |disks: &[&str]| -> Vec<_> {
            isolation_groups(disks.iter().map(|needs| needs.chars())).into_iter().map(|group| group.0).collect()
        };
        assert_eq!(groups(&["", "", "a", "b"]), [0, 1, 2, 3]);
        assert_eq!(groups(&["a", "b", "a", ""]), [0, 1, 0, 3]);
        assert_eq!(groups(&["a", "b", "c", "b", "ba"]), [0, 0, 2, 0, 0]);
    }
}
