//! Why the disks cannot all reach the same usage, and when that is worth telling.

use super::gauge::{Gauge, POINT, spread};
use super::{DiskView, Inventory};
use crate::ids::{DiskId, SubclusterId};
use std::collections::BTreeMap;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Uneven {
    /// The group of this disk is too large to get its share.
    Groups {
        disk: DiskId,
    },
    /// What this disk cannot give away is more than its share.
    Immovable {
        disk: DiskId,
    },
    Marked {
        disk: DiskId,
    },
    Forming {
        subcluster: SubclusterId,
    },
    Dissolving {
        subcluster: SubclusterId,
    },
    Vacancy {
        subcluster: SubclusterId,
    },
}

impl Uneven {
    /// A sentence, with each disk called what `name` calls it.
    pub fn describe(self, name: impl Fn(DiskId) -> String) -> String {
        match self {
            Self::Groups { disk } => format!(
                "{} stays emptier than others: its isolation group already holds a copy of every chunk it can.",
                name(disk)
            ),
            Self::Immovable { disk } => {
                format!("{} stays fuller than others: it holds other files, or chunks that cannot move.", name(disk))
            }
            Self::Marked { disk } => format!("{} is marked, which overrides its usage.", name(disk)),
            Self::Forming { subcluster } => format!(
                "Subcluster {subcluster} is still forming: its disks take only their share of the finished subcluster."
            ),
            Self::Dissolving { subcluster } => {
                format!("Subcluster {subcluster} is dissolving: remove its other disks, or add disks to make it whole.")
            }
            Self::Vacancy { subcluster } => {
                format!("Subcluster {subcluster} lacks a disk, and keeps its chunks until a new one takes the seat.")
            }
        }
    }

    /// The cause to report, if any, for a plan that this has limited and that leaves the disks with `used_after`.
    ///
    /// Where one disk holds other files, it stays fuller and the rest stay emptier, and which of the two levelling meets
    /// first changes with every write. So the cause is taken from the other files, which do not change with them.
    pub(super) fn worth_telling(self, inventory: &Inventory, used_after: &[u64]) -> Option<Uneven> {
        let staying = || inventory.disks.iter().zip(used_after).filter(|(disk, _)| disk.standing.is_writable());
        let share = |disk: &DiskView, bytes: u64| Gauge::new(bytes as f64, disk.capacity as f64).usage();
        // An automatic round leaves a gap of one point.
        let gap = Some(spread(staying().map(|(disk, used)| share(disk, *used)))).filter(|gap| *gap > POINT)?;
        if !matches!(self, Self::Groups { .. } | Self::Immovable { .. }) {
            return Some(self);
        }
        let mut held = BTreeMap::<DiskId, u64>::new();
        for (class, tally) in &inventory.classes {
            for disk in &class.disks {
                held.entry(*disk).and_modify(|bytes| *bytes = bytes.saturating_add(tally.bytes)).or_insert(tally.bytes);
            }
        }
        let held_by = |disk: &DiskView| held.get(&disk.id).copied().unwrap_or(0);
        // The chunks are too few to make a difference to usage, so there is nothing to explain.
        if staying().all(|(disk, _)| share(disk, held_by(disk)) <= POINT) {
            return None;
        }
        let foreign = || staying().map(|(disk, _)| (disk.id, share(disk, disk.used.saturating_sub(held_by(disk)))));
        let is_foreign_to_blame = spread(foreign().map(|(_, share)| share)) > gap / 2.0;
        let most_foreign = foreign().max_by(|a, b| a.1.total_cmp(&b.1)).filter(|_| is_foreign_to_blame);
        Some(most_foreign.map_or(self, |(disk, _)| Self::Immovable { disk }))
    }
}
