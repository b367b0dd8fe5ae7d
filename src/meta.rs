//! Names, inodes and the chunk map: typed tables in one ordered key space, replicated on several disks.
//!
//! A change goes to an overlay in memory, from there to a log on every replica's disk, and at a checkpoint into the
//! store beside each log. Recovery is opening a store and replaying the log.
//!
//! The locks, in the order in which they are taken:
//!
//! | Lock | Held across |
//! |---|---|
//! | `Meta::building` | Building, reopening or deleting a store |
//! | `Meta::stores` | A checkpoint, or one step of copying rows to a successor |
//! | `Meta::log` | Writing a frame to every replica |
//! | `Members::changing` | Writing the labels |
//! | `Logs::tail` | One blocking append, on a worker thread |
//! | `Meta::live` | No wait and no I/O. An open [`Batch`] holds it |
//!
//! The other locks of [`crate::disk`] come after all of these. `Store::view`, `Store::applied`, `Pages::sums` and
//! `DeferringFile::unsynced` are held only to read or change their value, and nothing is taken inside them.

mod batch;
mod commit;
mod correction;
mod deferring;
mod frame;
mod history;
mod key;
mod key_part;
mod log;
mod lost;
mod overlay;
mod pages;
mod read;
mod rebuild;
mod records;
mod recovery;
mod refill;
mod replay;
mod replica;
mod shares;
mod state;
mod step;
mod store;
mod table;
mod tables;
mod timeline;
mod view;

use key::Key;

pub use batch::{Batch, Stamp};
pub use history::{BodyId, Death, Origin, SavedXattrs, Snapshot, User, Versioned};
pub use key_part::{Compound, EndedName, KeyPart, Name};
pub use lost::Lost;
pub use records::{Body, ChunkRecord, Counters, Damage, Entry, Epochs, Inode, Kind, Listing, Mapping, Reference, Time};
pub use recovery::Expected;
pub use refill::Refill;
pub use replica::REPLICA_FILES;
pub use shares::Shares;
pub use state::Meta;
pub use table::{Scan, Table};
pub use tables::*;
pub use timeline::Timeline;
