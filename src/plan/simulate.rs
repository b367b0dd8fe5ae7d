//! Runs the planner on imagined disks.

mod layout;
mod pool;
mod scenario;

pub use layout::{DiskOutcome, Layout};
pub use pool::{Pool, merge_classes};
pub use scenario::{DiskList, Scenario, SimulateError};

use super::DiskSet;
use serde::Serialize;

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

pub fn run(scenario: &Scenario) -> Result<Outcome, SimulateError> {
    let mut pool = Pool::filled(scenario)?;
    let (layout_before, before) = (pool.layout(), pool.placements.clone());
    let (from, to) = (scenario.from.sizes().len(), scenario.to.sizes().len());
    let stops: Vec<_> = match scenario.one_at_a_time {
        true if from < to => (from + 1..=to).collect(),
        true if from > to => (to..from).rev().collect(),
        _ => vec![to],
    };
    let counts = |pool: &Pool| pool.snapshot.disks.iter().map(|disk| disk.chunks).collect::<Vec<_>>();
    let (mut moves, mut least_moves, mut last_whole) = (0, 0, counts(&pool));
    for disks in stops {
        pool.resize(scenario, disks)?;
        moves += pool.settle()?;
        if disks == to || disks % usize::from(scenario.subcluster_size.max(1)) == 0 {
            let earlier = std::mem::replace(&mut last_whole, counts(&pool)).into_iter().chain(std::iter::repeat(0));
            least_moves += last_whole.iter().zip(earlier).map(|(now, then)| now.saturating_sub(then)).sum::<u64>();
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
        limit: pool.limit.map(|limit| limit.to_string()),
        before,
        after: pool.placements,
    })
}
