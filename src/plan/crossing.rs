//! How urgently a transfer between subclusters should run.

use super::gauge::{Gauge, POINT};
use super::{Inventory, Transfer, Urgency};
use crate::ids::{DiskId, SubclusterId};
use std::time::Duration;

const LONGEST_REST_SECONDS: f64 = 10.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Crossing {
    pub from: SubclusterId,
    pub to: SubclusterId,
    /// The gap is over 1.5 times the acceptable difference.
    pub far: bool,
    /// The time to leave between two starts.
    pub rest: Duration,
}

impl Crossing {
    /// Describes a rebalance between subclusters, and no other transfer. `acceptable_difference` is in points.
    pub fn of(inventory: &Inventory, transfer: &Transfer, acceptable_difference: f64) -> Option<Crossing> {
        if transfer.urgency != Urgency::Rebalance || inventory.subcluster_size == 0 {
            return None;
        }
        let subcluster = |id: DiskId| inventory.disks.iter().find(|disk| disk.id == id).map(|disk| disk.subcluster);
        let to = transfer.gains(inventory).find_map(subcluster)?;
        let from = transfer.losses(inventory).filter_map(subcluster).find(|&from| from != to)?;
        let usage = |subcluster| {
            let members =
                inventory.disks.iter().filter(|disk| disk.subcluster == subcluster && disk.standing.is_writable());
            Gauge::total(members.map(Gauge::of)).usage()
        };
        // Gathering a chunk that spans subclusters is not about usage, so a small gap must not hold it back.
        let origin = &inventory.classes.get(transfer.class)?.0.disks;
        let gathering = origin.iter().any(|&disk| subcluster(disk) != Some(from));
        let gap = (usage(from) - usage(to)).abs() / POINT;
        let rest = if gathering || gap > acceptable_difference { 0.0 } else { gap.recip().min(LONGEST_REST_SECONDS) };
        Some(Crossing { from, to, far: gap > 1.5 * acceptable_difference, rest: Duration::from_secs_f64(rest) })
    }
}
