//! The room that repairs need, and the room that they leave to users.

use super::{Cause, DiskView, Inventory, Obstacle, Plan, Urgency, count_groups_up_to, usable};
use crate::units::GIB;

/// What a repair that cannot finish leaves free on a disk.
fn working_room(disk: &DiskView) -> u64 {
    (disk.capacity / 20).min(64 * GIB)
}

/// A repair that can finish may take all that it needs. One that cannot would only trade the users' last room for a
/// few more copies, so this takes that room out of `inventory`, and returns whether to plan again.
pub fn withhold_working_room(inventory: &mut Inventory, plan: &Plan) -> bool {
    let lacks_room = |it: &Obstacle| matches!((it.urgency, it.cause), (Urgency::Repair { .. }, Cause::NoRoom { .. }));
    let is_short = plan.obstacles.iter().any(lacks_room);
    for disk in inventory.disks.iter_mut().filter(|_| is_short) {
        disk.room = disk.room.saturating_sub(working_room(disk));
    }
    is_short
}

/// The position of the largest disk, and the bytes that the others would lack to take its copies. `None` if they have
/// the room, or if they lack the groups, which no room would mend.
pub fn shortfall_without_largest(inventory: &Inventory, copies: u8) -> Option<(usize, u64)> {
    let staying = inventory.disks.iter().enumerate().filter(|(_, disk)| disk.standing.is_writable());
    let (largest, _) = staying.rev().max_by_key(|(_, disk)| disk.capacity)?;
    let mut others = inventory.disks.clone();
    others.remove(largest);
    let groups = others.iter().filter(|disk| disk.standing.is_writable()).map(|disk| disk.group);
    if copies < 2 || count_groups_up_to(groups, copies.into()) < copies.into() {
        return None;
    }
    let mut held = std::collections::BTreeMap::<_, u64>::new();
    for (class, tally) in &inventory.classes {
        class.disks.iter().for_each(|disk| *held.entry(*disk).or_default() += tally.bytes);
    }
    let needed: u64 = inventory.classes.iter().map(|(class, tally)| tally.bytes * u64::from(class.wanted)).sum();
    let space = |disk: &DiskView| disk.room + held.get(&disk.id).copied().unwrap_or(0);
    let offered = usable(&others, inventory.subcluster_size, copies, space) * u64::from(copies);
    needed.checked_sub(offered).filter(|lack| *lack > 0).map(|lack| (largest, lack))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ids::{DiskId, GroupId};
    use crate::plan::{Class, Tally};

    /// Three disks of 100 bytes with two copies, each `used` full.
    fn filled(used: u64) -> Inventory {
        let disk = |id| DiskView { used, room: 100 - used, ..DiskView::empty(DiskId(id), GroupId(id), 100) };
        let class = |pair: [u16; 2]| {
            (Class { disks: pair.map(DiskId).into_iter().collect(), wanted: 2 }, Tally { chunks: 1, bytes: used / 2 })
        };
        Inventory {
            disks: [0, 1, 2].map(disk).into(),
            classes: [[0, 1], [0, 2], [1, 2]].map(class).into(),
            ..Inventory::default()
        }
    }

    #[test]
    fn three_disks_can_absorb_the_loss_of_one_up_to_two_thirds() {
        assert_eq!(shortfall_without_largest(&filled(66), 2), None);
        assert_eq!(shortfall_without_largest(&filled(76), 2), Some((0, 28)));
        assert_eq!(shortfall_without_largest(&filled(76), 3), None);
    }
}
