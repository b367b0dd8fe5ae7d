//! The disks: each one's identity, lock, space, health and pace, its chunk files, and the roster that they all carry.
//!
//! The locks, in the order in which they are taken:
//!
//! | Lock | Held across |
//! |---|---|
//! | `Members::changing` | Writing the labels |
//! | `Disk::writers`, `streams`, `read_stream`, `background_stream` | Their callers' requests, which they limit |
//! | `Requests::background_gate` | The wait until a background request may start |
//! | `Requests::transfers` or `Requests::calls` | One request |
//! | `Folder::syncing` | Blocking syncs of directories, on a worker thread |
//! | `Folder::ballast` | One blocking change to the ballast, on a worker thread |
//! | `Folder::losses`, then `Folder::open` | No wait |
//! | `Folder::directories`, `Health::state`, `Disk::ledger` | No wait, and none is taken inside another |
//! | `Members::roster`, `Members::disks`, `Shared::settings` | Only reading or replacing the value |

mod ballast;
mod chunk_file;
mod clock;
mod deletions;
mod device;
mod discovery;
mod errors;
mod fault;
mod feature;
mod flow;
mod folder;
mod geometry;
mod head;
mod health;
mod label;
mod ledger;
mod losses;
mod members;
mod redundancy;
mod requests;
mod room;
mod roster;
mod shared;

pub use chunk_file::FileName;
pub use clock::Clock;
pub use deletions::FolderListing;
pub use device::Disk;
pub use discovery::{DiscoveryError, FOLDER, Found, Gathering, Probe, gather, probe};
pub use errors::ErrorCounts;
pub use fault::{Fault, Outcome};
pub use feature::Feature;
pub use flow::{Lane, Pace};
pub use geometry::{BadChunkSize, Geometry};
pub use head::{Head, Header, block_sum};
pub use health::Condition;
pub use label::{Label, LabelError};
pub use ledger::{Ledger, Usage};
pub use losses::PendingChecks;
pub use members::Members;
pub use redundancy::{on_all, on_any};
pub use roster::{Member, Roster};
pub use shared::Shared;
