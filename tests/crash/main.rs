//! The engine's proofs that need no mount. Most run on simulated disks, in a repeatable order.
//!
//! `KEELFS_SEED=n` repeats one seed of a seeded test. `KEELFS_SOAK=1` makes the seeded runs long.

mod background;
mod clones;
mod corruption;
mod decay;
mod deletions;
mod format;
mod lost_metadata;
mod model;
mod packing;
mod runs;
mod shortage;
mod sim;
mod snapshots;
mod stuck_stores;
mod support;
mod threads;
