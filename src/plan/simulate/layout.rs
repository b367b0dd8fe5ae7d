//! Measures how level a layout is, and how exposed to failures.

use super::place_of;
use crate::ids::{DiskId, GroupId, SubclusterId};
use crate::plan::Inventory;
use crate::plan::gauge::{Gauge, POINT, spread};
use serde::Serialize;

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct DiskOutcome {
    pub id: DiskId,
    pub group: GroupId,
    pub subcluster: SubclusterId,
    pub size: u64,
    pub used: u64,
    pub chunks: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Layout {
    pub disks: Vec<DiskOutcome>,
    /// Chunks between the fullest disk and the emptiest, with each count scaled to a disk of the average size.
    pub skew: u64,
    /// The same gap, in percentage points of usage.
    pub skew_points: f64,
    /// The most other disks that share a chunk with one disk: those that its failure involves.
    pub failure_involves: usize,
    /// Of all pairs of disks, the share whose failure together loses a chunk, from 0 to 1.
    pub double_failure_loss: f64,
    /// Chunks with copies in more than one subcluster.
    pub chunks_spanning: u64,
}

impl Layout {
    pub(super) fn of(inventory: &Inventory) -> Self {
        let (disks, count) = (&inventory.disks, inventory.disks.len());
        let mut share = vec![vec![false; count]; count];
        let mut fatal_with = share.clone();
        let mut fatal_alone = vec![false; count];
        let mut chunks_spanning = 0;
        for (class, tally) in &inventory.classes {
            let holders = || class.disks.iter().map(|disk| place_of(disks, *disk));
            holders().for_each(|a| holders().for_each(|b| share[a][b] |= a != b));
            match class.disks[..] {
                [only] => fatal_alone[place_of(disks, only)] = true,
                [a, b] => fatal_with[place_of(disks, a)][place_of(disks, b)] = true,
                _ => {}
            }
            if holders().zip(holders().skip(1)).any(|(a, b)| disks[a].subcluster != disks[b].subcluster) {
                chunks_spanning += tally.chunks;
            }
        }
        let pairs = (0..count).flat_map(|b| (0..b).map(move |a| (a, b)));
        let fatal = pairs.clone().filter(|&(a, b)| fatal_alone[a] || fatal_alone[b] || fatal_with[a][b]).count();
        let average_size = Gauge::total(disks.iter().map(Gauge::of)).capacity / count as f64;
        let scaled_counts = disks.iter().map(|disk| disk.chunks as f64 * average_size / disk.capacity as f64);
        let outcomes = disks.iter().map(|disk| DiskOutcome {
            id: disk.id,
            group: disk.group,
            subcluster: disk.subcluster,
            size: disk.capacity,
            used: disk.used,
            chunks: disk.chunks,
        });
        Self {
            disks: outcomes.collect(),
            skew: spread(scaled_counts).round() as u64,
            skew_points: spread(disks.iter().map(|disk| Gauge::of(disk).usage())) / POINT,
            failure_involves: share.iter().map(|row| row.iter().filter(|&&shares| shares).count()).max().unwrap_or(0),
            double_failure_loss: fatal as f64 / pairs.count().max(1) as f64,
            chunks_spanning,
        }
    }
}
