//! How much data fits on disks whose copies must lie in different groups and in one subcluster.

use super::DiskView;
use crate::ids::GroupId;

/// The bytes of one big file that fit in `of` each writable disk, such as its room or its capacity.
pub fn usable(disks: &[DiskView], subcluster_size: u16, copies: u8, of: impl Fn(&DiskView) -> u64) -> u64 {
    let writable = Writable::new(disks, subcluster_size, copies);
    let fitting = |home: &[&DiskView]| fit(by_group(home).map(|group| total(group, &of)), writable.copies);
    writable.homes().map(fitting).sum::<f64>() as u64
}

/// The disks that new chunks may go to.
pub struct Writable<'a> {
    /// By home, then by group.
    disks: Vec<&'a DiskView>,
    confined: bool,
    /// As many of the copies asked for as there are groups to hold.
    pub copies: usize,
}

impl<'a> Writable<'a> {
    pub fn new(disks: &'a [DiskView], subcluster_size: u16, copies: u8) -> Self {
        let mut disks: Vec<_> = disks.iter().filter(|disk| disk.standing.is_writable()).collect();
        let copies = count_groups_up_to(disks.iter().map(|disk| disk.group), copies.max(1).into());
        disks.sort_unstable_by_key(|disk| (disk.subcluster, disk.group, disk.id));
        let mut writable = Self { disks, confined: true, copies };
        // Redundancy matters more than confinement: if no subcluster has the groups, the pool is one home.
        if subcluster_size == 0 || writable.homes().next().is_none() {
            writable.confined = false;
            writable.disks.sort_by_key(|disk| disk.group);
        }
        writable
    }

    /// The sets of disks that can each hold all copies of a chunk.
    pub fn homes(&self) -> impl Iterator<Item = &[&'a DiskView]> {
        let homes = self.disks.chunk_by(|a, b| !self.confined || a.subcluster == b.subcluster);
        homes.filter(|home| by_group(home).nth(self.copies - 1).is_some())
    }
}

pub fn by_group<'a, 'b>(home: &'a [&'b DiskView]) -> impl Iterator<Item = &'a [&'b DiskView]> {
    home.chunk_by(|a, b| a.group == b.group)
}

pub fn total(disks: &[&DiskView], of: impl Fn(&DiskView) -> u64) -> f64 {
    disks.iter().map(|disk| of(disk) as f64).sum()
}

/// The number of different groups, or `enough` if there are more.
pub fn count_groups_up_to(groups: impl Iterator<Item = GroupId>, enough: usize) -> usize {
    let mut seen = smallvec::SmallVec::<GroupId, 8>::new();
    for group in groups {
        if seen.len() == enough {
            break;
        }
        if !seen.contains(&group) {
            seen.push(group);
        }
    }
    seen.len()
}

/// The most data that groups of these sizes hold `copies` times over. The `k` largest take at most one copy each, so
/// the others must hold the remaining copies, and the tightest `k` decides.
pub fn fit(groups: impl Iterator<Item = f64>, copies: usize) -> f64 {
    let mut groups: smallvec::SmallVec<f64, 32> = groups.collect();
    if copies == 0 || groups.len() < copies {
        return 0.0;
    }
    groups.sort_unstable_by(|a, b| b.total_cmp(a));
    (0..copies).map(|k| groups[k..].iter().sum::<f64>() / (copies - k) as f64).fold(f64::INFINITY, f64::min)
}
