//! Runs the planner on imagined disks.

mod layout;
mod pool;
mod scenario;

pub use layout::{DiskOutcome, Layout};
pub use pool::{Pool, merge_classes};
pub use scenario::{DiskList, Scenario, SimulateError, Step};

use super::{DiskSet, DiskView};
use crate::ids::DiskId;
use serde::Serialize;
use std::collections::BTreeMap;

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Outcome {
    pub chunks: u64,
    pub chunk_size: u64,
    /// Copies transferred.
    pub moves: u64,
    /// What the disks gained, which no plan could deliver in fewer moves. One at a time, it is summed over the steps
    /// from one whole layout to the next.
    pub least_moves: u64,
    pub layout_before: Layout,
    pub layout_after: Layout,
    /// The chunks were too many to place singly, so in a wide pool the exposure to failures reads low.
    pub batched: bool,
    /// Why the disks end with unequal usage.
    pub limit: Option<String>,
    /// For each chunk, its disk numbers. Only with [`Scenario::placements`].
    #[serde(skip_serializing_if = "Option::is_none")]
    pub before: Option<Vec<DiskSet>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub after: Option<Vec<DiskSet>>,
}

/// Where a disk is among `disks`, which are in the order of their numbers.
fn place_of(disks: &[DiskView], id: DiskId) -> usize {
    disks.partition_point(|disk| disk.id < id)
}

pub fn run(scenario: &Scenario) -> Result<Outcome, SimulateError> {
    let mut pool = Pool::filled(scenario)?;
    let (layout_before, before) = (pool.layout(), pool.placements.clone());
    let steps = scenario.steps();
    let at_once = if scenario.one_at_a_time { 1 } else { steps.len().max(1) };
    let mut stages = steps.chunks(at_once).peekable();
    let counts =
        |pool: &Pool| pool.inventory.disks.iter().map(|disk| (disk.id, disk.chunks)).collect::<BTreeMap<_, _>>();
    let (mut moves, mut least_moves, mut last_whole) = (0, 0, counts(&pool));
    while let Some(stage) = stages.next() {
        pool.change(stage, scenario.copies)?;
        moves += pool.converge()?;
        if stages.peek().is_none() || pool.inventory.disks.len() % usize::from(scenario.subcluster_size.max(1)) == 0 {
            let earlier = std::mem::replace(&mut last_whole, counts(&pool));
            let gain = |(id, now): (&DiskId, &u64)| now.saturating_sub(earlier.get(id).copied().unwrap_or(0));
            least_moves += last_whole.iter().map(gain).sum::<u64>();
        }
    }
    Ok(Outcome {
        chunks: scenario.chunks,
        chunk_size: scenario.chunk_size(),
        moves,
        least_moves,
        batched: pool.batched,
        layout_before,
        layout_after: pool.layout(),
        limit: pool.limit.map(|limit| limit.describe(|disk| format!("Disk {disk}"))),
        before,
        after: pool.placements,
    })
}
