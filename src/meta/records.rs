//! The table's values. They are stored with postcard, so the order of fields and variants is part of the format.
//!
//! A record's length is its version: a new field goes last, and is read with [`or_default`].

use super::shares::Shares;
use crate::blocks::{BlockSet, Run};
use crate::disk::{Fault, Geometry, Outcome};
use crate::ids::{ChunkKey, DiskId, Epoch, Ino, Serial};
use crate::plan::{Class, DiskSet};
use bytes::Bytes;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize};
use smallvec::SmallVec;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

pub(super) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Outcome<T> {
    postcard::from_bytes(bytes).map_err(|_| Fault::Corrupt)
}

/// Reads a field that older records end before.
pub(super) fn or_default<'de, T: Deserialize<'de> + Default, D: Deserializer<'de>>(rest: D) -> Result<T, D::Error> {
    Ok(T::deserialize(rest).unwrap_or_default())
}

/// With no room to spare, since the overlay keeps hundreds of thousands, most of a few bytes.
pub(super) fn encode(value: &impl Serialize) -> Bytes {
    let mut bytes = Vec::with_capacity(128);
    postcard::to_extend(value, &mut bytes).expect("records always encode");
    Bytes::copy_from_slice(&bytes)
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kind {
    #[default]
    File,
    Directory,
    Symlink,
    Fifo,
    Socket,
    CharDevice,
    BlockDevice,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Time {
    pub seconds: i64,
    pub nanos: u32,
}

impl Time {
    pub fn now() -> Time {
        SystemTime::now().into()
    }
}

impl From<SystemTime> for Time {
    fn from(time: SystemTime) -> Time {
        let since = time.duration_since(UNIX_EPOCH);
        let nanos =
            since.map_or_else(|before| -(before.duration().as_nanos() as i128), |after| after.as_nanos() as i128);
        Time { seconds: nanos.div_euclid(1_000_000_000) as i64, nanos: nanos.rem_euclid(1_000_000_000) as u32 }
    }
}

impl From<Time> for SystemTime {
    fn from(time: Time) -> SystemTime {
        let seconds = Duration::from_secs(time.seconds.unsigned_abs());
        let whole = if time.seconds < 0 { UNIX_EPOCH.checked_sub(seconds) } else { UNIX_EPOCH.checked_add(seconds) };
        whole.and_then(|whole| whole.checked_add(Duration::from_nanos(time.nanos.into()))).unwrap_or(UNIX_EPOCH)
    }
}

/// Where a file's bytes are. Past a `len`, the file reads as zeros up to its size.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Body {
    #[default]
    Empty,
    Inline {
        len: u32,
    },
    Packed {
        pack: u64,
        first: u32,
        blocks: u32,
        len: u32,
    },
    /// `blocks` counts those that are written or reserved.
    Chunks {
        blocks: u64,
    },
}

impl Body {
    pub(super) fn is_valid(self, geometry: Geometry) -> bool {
        match self {
            Body::Empty | Body::Chunks { .. } => true,
            Body::Inline { len } => len as usize <= geometry.small_file(),
            Body::Packed { first, blocks, len, .. } => {
                len as usize <= geometry.small_file() && first.saturating_add(blocks) <= geometry.blocks()
            }
        }
    }

    pub fn is_small(self) -> bool {
        matches!(self, Body::Inline { .. } | Body::Packed { .. })
    }

    /// For a packed file, its pack and its blocks there.
    pub fn place_in_pack(self) -> Option<(ChunkKey, Run)> {
        let Body::Packed { pack, first, blocks, .. } = self else { return None };
        Some((ChunkKey { ino: Ino::PACKS, index: pack }, first..first + blocks))
    }

    /// `None` for a file that is not in chunks.
    pub fn chunk_blocks(self) -> Option<u64> {
        if let Body::Chunks { blocks } = self { Some(blocks) } else { None }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Inode {
    pub kind: Kind,
    pub permissions: u16,
    pub links: u32,
    pub uid: u32,
    pub gid: u32,
    pub device: u32,
    /// For a directory, the number of entries.
    pub size: u64,
    pub body: Body,
    pub accessed: Time,
    pub modified: Time,
    pub changed: Time,
    pub born: Time,
    /// Where its latest name is listed.
    pub parent: Ino,
    pub position: u64,
    /// For a directory, the position of its latest entry.
    pub last_position: u64,
    /// The length of the list of its extended attributes' names.
    pub xattr_names: u32,
    pub copies: u8,
    /// `copies` was set here, and does not follow the directory above.
    pub copies_pinned: bool,
    /// As `chattr` sets them, with the kernel's `FS_*_FL` values.
    #[serde(deserialize_with = "or_default")]
    pub flags: u32,
    /// Some of its chunks have been shared, with a clone or a snapshot, so its slots may have a [`Mapping`].
    #[serde(deserialize_with = "or_default")]
    pub is_mapped: bool,
    #[serde(deserialize_with = "or_default")]
    pub epochs: Epochs,
    /// Records of its chunks were lost, so what looks like a hole may have been data.
    #[serde(deserialize_with = "or_default")]
    pub has_lost_holes: bool,
}

/// When each part of an inode was last written.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Epochs {
    /// For an inode with no name, when it lost its last.
    pub inode: Epoch,
    /// Of a small file's contents.
    pub body: Epoch,
    pub xattrs: Epoch,
}

impl Inode {
    /// Blank, with the present as all its times.
    pub fn born_now() -> Inode {
        let now = Time::now();
        Inode { accessed: now, modified: now, changed: now, born: now, ..Inode::default() }
    }

    /// Whether its lengths are ones that a pool can have written. Others must not size a buffer.
    pub fn is_valid(&self, geometry: Geometry) -> bool {
        self.body.is_valid(geometry) && i64::try_from(self.size).is_ok()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    pub ino: Ino,
    pub position: u64,
    #[serde(deserialize_with = "or_default")]
    pub born: Epoch,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Listing {
    pub ino: Ino,
    pub kind: Kind,
    pub name: Bytes,
    #[serde(deserialize_with = "or_default")]
    pub born: Epoch,
}

impl Listing {
    pub const LONGEST_NAME: usize = 255;

    pub fn of(entry: Entry, kind: Kind, name: &[u8]) -> Listing {
        Listing { ino: entry.ino, kind, name: Bytes::copy_from_slice(name), born: entry.born }
    }

    pub fn entry(&self, position: u64) -> Entry {
        Entry { ino: self.ino, position, born: self.born }
    }

    pub fn is_valid(&self) -> bool {
        (1..=Listing::LONGEST_NAME).contains(&self.name.len())
    }
}

/// How a file is damaged, least first. All but the first last until it is deleted or rewritten from the start.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Damage {
    /// No copy at hand could supply some range. One may turn up.
    #[default]
    Unreadable,
    /// Something that was accepted is gone, though what is left may read well.
    Dropped,
    /// Records of its chunks are gone, so its holes may have been data.
    Unmapped,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ChunkRecord {
    pub copies: SmallVec<(DiskId, Serial), 2>,
    pub wanted: u8,
    /// No listed copy's head is older.
    pub generation: Serial,
    /// The blocks that hold data. Nothing else in a chunk file is ever read.
    pub blocks: BlockSet,
    /// The blocks that `fallocate` has set aside, written or not.
    pub reserved: BlockSet,
    /// When it was first written or last scrubbed, in seconds since 1970.
    pub verified: u64,
    /// For a pack, the files that still live in it.
    pub tenants: u32,
    /// For a chunk that is frozen because it has been shared, how many [`Reference`]s it has.
    #[serde(deserialize_with = "or_default")]
    pub references: Option<u32>,
    /// When it got its first blocks. Until it is frozen, no snapshot was taken between that and its last write.
    #[serde(deserialize_with = "or_default")]
    pub born: Epoch,
    /// How many of its blocks only snapshots use.
    #[serde(deserialize_with = "or_default")]
    pub held: u32,
}

/// Where a slot's blocks are, if not simply in the chunk of generation 0 that is named after it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mapping {
    /// Of the slot's own chunk, which takes all its writes.
    pub generation: u16,
    pub shares: Shares,
}

/// One slot's use of a frozen chunk.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reference {
    pub blocks: BlockSet,
    pub copies: u8,
}

impl ChunkRecord {
    /// Whether all its blocks lie within a chunk.
    pub fn is_valid(&self, geometry: Geometry) -> bool {
        self.blocks.end().max(self.reserved.end()) <= geometry.blocks()
    }

    pub fn class(&self) -> Class {
        let mut disks: DiskSet = self.copies.iter().map(|(disk, _)| *disk).collect();
        disks.sort();
        Class { disks, wanted: self.wanted }
    }

    /// The blocks that are written or reserved.
    pub fn occupied(&self) -> BlockSet {
        self.blocks.clone().with(&self.reserved)
    }

    pub fn footprint(&self, geometry: Geometry) -> u64 {
        geometry.footprint(self.occupied().count())
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counters {
    pub last_ino: Ino,
    pub inodes: u64,
    /// No chunk was verified before this, in seconds since 1970.
    pub oldest_verified: u64,
    #[serde(deserialize_with = "or_default")]
    pub history: HistoryCounters,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct HistoryCounters {
    pub epoch: Epoch,
    /// No inode with a name has been written in this epoch.
    pub is_unchanged: bool,
    /// The bytes that only snapshots use, one copy counted.
    pub held: u64,
    /// A restore has given some blocks of a pack a second live owner, so live owners may have references.
    pub has_shared_packs: bool,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_inode_from_before_there_were_flags_has_none() {
        let inode = Inode { flags: 0x10, ..Inode::born_now() };
        let bytes = encode(&inode);
        assert_eq!(decode(&bytes), Ok(inode.clone()));
        assert_eq!(decode(&bytes[..bytes.len() - 6]), Ok(Inode { flags: 0, ..inode }));
        assert_eq!(decode::<Inode>(&bytes[..bytes.len() - 7]), Err(Fault::Corrupt));
    }

    #[test]
    fn times_before_1970_and_after_2038_keep_their_nanoseconds() {
        for seconds in [i64::MIN, -1, 0, 1 << 40, i64::MAX] {
            let time = Time { seconds, nanos: 123_456_789 };
            assert_eq!(Time::from(SystemTime::from(time)), time);
        }
    }
}
