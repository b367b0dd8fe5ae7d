//! Reading, writing, syncing, recovering and moving the contents of files. All ordering for durability lives here.
//!
//! Locks are taken in this order: a node's `publishing`, its `writing`, a chunk's `flushing`, a transaction, a node's
//! state, a chunk's state, `pending`. Only the first three are ever held across a wait.

mod chunk;
mod chunk_change;
mod chunk_load;
mod chunk_read;
mod clocks;
mod damage;
mod file_read;
mod file_shape;
mod file_write;
mod held;
mod history;
mod memory;
mod mending;
mod moves;
mod node;
mod open;
mod packs;
mod pressure;
mod publish;
mod read_ahead;
mod reclaim;
mod registry;
mod restorer;
mod shortage;
mod small_file;
mod space;
mod stall;
mod survey;
mod sweep;
mod upkeep;
mod write_back;

pub use file_shape::Seek;
pub use file_write::Incoming;
pub use history::History;
pub use mending::Mending;
pub use moves::{Order, Staged};
pub use node::{Attributes, Node};
pub use open::{Access, OpenError};
pub use packs::Tenant;
pub use space::{Capacity, isolating_drives, views};
pub use survey::Findings;

use crate::disk::{Geometry, Members};
use crate::ids::{ChunkKey, Ino};
use crate::io::{Latch, Workers};
use crate::meta::Meta;
use parking_lot::Mutex;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

pub struct Pool {
    pub members: Arc<Members>,
    pub meta: Arc<Meta>,
    pub history: History,
    pub restorer: restorer::Restorer,
    pub workers: Arc<Workers>,
    pub geometry: Geometry,
    /// Blocks that a crash left with no checksum to compare with.
    pub unverified: AtomicU64,
    pub healed: AtomicU64,
    /// Tells the chores and the jobs to end at their next chance.
    pub stopping: Latch,
    nodes: registry::Registry<Ino, Node>,
    chunks: registry::Registry<ChunkKey, chunk::Chunk>,
    placement: Mutex<space::Placement>,
    memory: Arc<memory::Memory>,
    ahead: Mutex<read_ahead::ReadAhead>,
    pending: Mutex<upkeep::Pending>,
    chores: upkeep::Chores,
    /// Writes that wait for a hung disk because no other has their chunk.
    stalled_writes: AtomicU64,
}

impl Pool {
    pub fn is_read_only(&self) -> bool {
        self.members.shared.read_only
    }

    /// Memory held by data that is not yet on the disks.
    pub fn dirty_bytes(&self) -> u64 {
        self.memory.used() as u64
    }
}
