//! Names, inodes and the chunk map: an ordered table, replicated on several disks.
//!
//! A change goes to an overlay in memory, from there to a log on every replica's disk, and at a checkpoint into the
//! store beside each log. Recovery is opening a store and replaying the log.

mod commit;
mod frame;
mod key;
mod overlay;
mod pages;
mod rebuild;
mod records;
mod recovery;
mod replica;
mod table;
mod transaction;

pub use key::{Key, Row};
pub use records::{Body, ChunkRecord, Counters, Entry, Inode, Kind, Listing, Time, decode};
pub use table::{Cursor, Meta};
pub use transaction::{Stamp, Transaction};
