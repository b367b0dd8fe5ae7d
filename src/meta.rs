//! Names, inodes and the chunk map: an ordered table, replicated on several disks.
//!
//! A change goes to an overlay in memory, from there to a log on every replica's disk, and at a checkpoint into the
//! store beside each log. Recovery is opening a store and replaying the log.

mod commit;
mod correction;
mod deferring;
mod frame;
mod key;
mod key_part;
mod log;
mod lost;
mod overlay;
mod pages;
mod rebuild;
mod records;
mod recovery;
mod replay;
mod replica;
mod store;
mod table;
mod tables;
mod transaction;
mod typed;
mod view;

pub use key::{Key, Row};
pub use key_part::{Compound, KeyPart, Name};
pub use lost::Lost;
pub use records::{Body, ChunkRecord, Counters, Damage, Entry, Inode, Kind, Listing, Time, decode};
pub use recovery::Expected;
pub use replica::REPLICA_FILES;
pub use table::{Cursor, Meta};
pub use tables::*;
pub use transaction::{Stamp, Transaction};
pub use typed::{Scan, Table};
