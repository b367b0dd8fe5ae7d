//! Pure functions from a snapshot of the disks to placements and moves. No I/O and no clock.

mod snapshot;

pub use snapshot::*;
