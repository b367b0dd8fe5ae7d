//! keelfs pools mounted disks into one striped, checksummed, self-balancing filesystem.
//!
//! Modules import only those listed below them; `docs/design.md` describes each.

pub mod cli;

pub mod daemon;

pub mod fuse;

pub mod admin;
pub mod rescue;

pub mod snapshots;

pub mod fs;
pub mod jobs;

pub mod pool;

pub mod file;

pub mod store;

pub mod meta;

pub mod disk;

pub mod io;

pub mod plan;

pub mod blocks;
pub mod events;
pub mod ids;
pub mod report;
pub mod settings;
pub mod text;
pub mod units;
