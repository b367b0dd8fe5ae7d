//! The identifiers that every layer shares.

use serde::{Deserialize, Serialize};
use std::fmt;

macro_rules! id {
    ($(#[$doc:meta])* $name:ident($inner:ty)) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        pub struct $name(pub $inner);

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    };
}

id!(
    /// A member's number in its pool. Never reused.
    DiskId(u16)
);
id!(
    /// An isolation group's number within one inventory of the planner.
    GroupId(u16)
);
id!(
    /// A subcluster's number. A flat pool has only number 0.
    SubclusterId(u16)
);
id!(
    /// An inode number. It lasts as long as its file.
    Ino(u64)
);
id!(
    /// A number that a pool hands out once, in rising order. It names chunk files and dates their contents.
    Serial(u64)
);

impl Ino {
    /// Owns the chunks that hold many small files each.
    pub const PACKS: Ino = Ino(0);
    pub const ROOT: Ino = Ino(1);
}

/// Names a chunk by where it was first written: an inode, and a slot of that file. Above the slot, `index` has a
/// generation, which is 0 unless a clone still uses the chunk that had that name.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ChunkKey {
    pub ino: Ino,
    pub index: u64,
}

impl ChunkKey {
    /// The largest file has this many bits of the smallest chunks.
    const SLOT_BITS: u32 = 47;

    pub fn in_generation(ino: Ino, slot: u64, generation: u16) -> ChunkKey {
        ChunkKey { ino, index: u64::from(generation) << Self::SLOT_BITS | slot }
    }

    /// Which chunk-sized piece of its first file it held. Packs have none.
    pub fn slot(self) -> u64 {
        self.index & ((1 << Self::SLOT_BITS) - 1)
    }

    pub fn generation(self) -> u16 {
        (self.index >> Self::SLOT_BITS) as u16
    }
}

/// A chunk-sized piece of a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SlotId {
    pub ino: Ino,
    pub slot: u64,
}

/// The most copies that a file can ask for.
pub const MAX_COPIES: u8 = 8;
