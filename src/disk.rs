//! The disks: each one's identity, lock, space, health and pace, its chunk files, and the roster that they all carry.

mod ballast;
mod chunk_file;
mod clock;
mod device;
mod discovery;
mod errors;
mod fault;
mod flow;
mod geometry;
mod head;
mod health;
mod label;
mod ledger;
mod members;
mod redundancy;
mod room;
mod roster;
mod shared;

pub use chunk_file::FileName;
pub use clock::Clock;
pub use device::Disk;
pub use discovery::{DiscoveryError, FOLDER, Found, Gathering, Probe, gather, probe};
pub use errors::ErrorCounts;
pub use fault::{Fault, Outcome};
pub use flow::{Lane, Pace};
pub use geometry::{BadChunkSize, Geometry};
pub use head::{Head, Header, block_sum};
pub use health::Condition;
pub use label::{Label, LabelError};
pub use ledger::{Ledger, Usage};
pub use members::Members;
pub use redundancy::{on_all, on_any};
pub use roster::{Member, Roster};
pub use shared::Shared;
