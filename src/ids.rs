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

id!(
    /// Snapshots are numbered from 1. Each begins the epoch of its number, which lasts until the next is taken.
    Epoch(u32)
);

impl Epoch {
    /// A snapshot's number must fit into an inode number, above the inode's own.
    pub const LAST: Epoch = Epoch((1 << (u64::BITS - Ino::BITS)) - 1);
}

impl Ino {
    /// Owns the chunks that hold many small files each.
    pub const PACKS: Ino = Ino(0);
    pub const ROOT: Ino = Ino(1);
    /// The folder of snapshots. It counts as part of one, since it cannot be changed either.
    pub const SNAPSHOTS: Ino = Ino::PACKS.in_snapshot(Epoch(1));
    /// The highest number that a live inode can have.
    pub const LAST: Ino = Ino((1 << Ino::BITS) - 1);
    const BITS: u32 = 42;

    /// The number that this inode has in a snapshot.
    pub const fn in_snapshot(self, snapshot: Epoch) -> Ino {
        Ino((snapshot.0 as u64) << Ino::BITS | self.origin().0)
    }

    /// `None` for a live inode.
    pub fn snapshot(self) -> Option<Epoch> {
        (self > Ino::LAST).then_some(Epoch((self.0 >> Ino::BITS) as u32))
    }

    /// The live inode that this is, or is an old version of.
    pub const fn origin(self) -> Ino {
        Ino(self.0 & Ino::LAST.0)
    }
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
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SlotId {
    pub ino: Ino,
    pub slot: u64,
}

impl SlotId {
    pub fn origin(self) -> SlotId {
        SlotId { ino: self.ino.origin(), ..self }
    }
}

/// The most copies that a file can ask for.
pub const MAX_COPIES: u8 = 8;
