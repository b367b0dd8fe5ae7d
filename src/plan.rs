//! Pure functions from an inventory of the disks to placements and moves. No I/O and no clock.
//!
//! [`plan`] works on a draft of the final layout. Each stage may revise what an earlier one decided, and only the
//! difference between the inventory and the finished draft becomes transfers, so a chunk moves once.
//!
//! In the draft, a *node* is a disk, and a *site* is a subcluster or all of a flat pool. A *lot* is some chunks of one
//! class that all go to the same disks; it is *resting* if they stay where they are. A *hop* takes one copy of a lot to
//! another disk. A subcluster has a *slot* for each disk that it is meant to have.

mod answer;
mod crossing;
mod donate;
mod draft;
mod forming;
mod gather;
mod gauge;
mod groups;
mod headroom;
mod inventory;
mod level;
mod marks;
mod membership;
mod mend;
mod pass;
mod placer;
mod replicas;
mod risk;
mod rounds;
mod route;
mod rules;
mod schedule;
pub mod simulate;
mod space;
mod targets;
#[cfg(test)]
mod tests;
mod uneven;

pub use answer::{Cause, Obstacle, Plan, Transfer, Urgency};
pub use crossing::Crossing;
pub use groups::isolation_groups;
pub use headroom::{shortfall_without_largest, withhold_working_room};
pub use inventory::*;
pub use membership::{LayoutError, admit, arrange, release};
pub use placer::{Placer, Placing};
pub use replicas::{ReplicaStep, next_replica_step};
pub use risk::{CopyState, Risk, risk};
pub use space::{count_groups_up_to, usable};
pub use uneven::Uneven;

/// Decides which chunks go where. The same inventory always gives the same plan.
pub fn plan(inventory: &Inventory, round: Round) -> Plan {
    let mut draft = draft::Draft::new(inventory);
    let obstacles = mend::mend(&mut draft);
    marks::obey(&mut draft);
    if round != Round::None {
        forming::imagine_missing_disks(&mut draft);
        gather::gather(&mut draft);
        donate::donate(&mut draft, round);
    }
    let limit = rounds::level_disks(&mut draft, round);
    forming::forget_imagined_disks(&mut draft);
    schedule::finish(draft, obstacles, limit)
}
