//! Every kind of row, in the order of their prefixes. Prefixes, key types and value types are part of the format.

use super::history::{BodyId, Death, SavedXattrs, Snapshot, User, Versioned};
use super::key_part::{EndedName, Name};
use super::lost::Gap;
use super::records::{ChunkRecord, Counters, Damage, Entry, Inode, Listing, Mapping, Reference, decode, encode};
use super::shares::Shares;
use super::store::Applied;
use super::table::Table;
use crate::disk::ErrorCounts;
use crate::events::Event;
use crate::ids::{ChunkKey, DiskId, Epoch, Ino, Serial, SlotId};
use crate::plan::Class;
use bytes::Bytes;

/// How much of the log a store holds. Each replica has its own value.
pub(super) static APPLIED: Table<(), Applied> = Table::new(b"@");

/// How each damaged file is damaged. Format 1 knew only the default kind, and left the value empty.
pub static DAMAGED: Table<Ino, Damage> =
    Table::with_codec(b"B", encode, |bytes| Some(decode(&bytes).unwrap_or_default()));

/// Changed through [`super::Batch::set_chunk`], which keeps [`CLASS_INDEX`] and the census in step.
pub static CHUNKS: Table<ChunkKey, ChunkRecord> =
    Table::new(b"C").valid_if(|_, record, geometry| ChunkRecord::is_valid(record, geometry));

/// The bytes of a tiny file, or a link's target.
pub static DATA: Table<BodyId, Bytes> =
    Table::bytes(b"D").valid_if(|_, bytes, geometry| bytes.len() <= geometry.small_file());

/// Each disk's errors since they were last cleared.
pub static ERROR_COUNTS: Table<DiskId, ErrorCounts> = Table::json(b"Ec");

/// The pool's history, by event number.
pub static EVENTS: Table<u64, Event> = Table::json(b"Ee");

/// A pack and a first block → a count of blocks that no small file needs any more.
pub static FREED: Table<(u64, u32), u32> = Table::new(b"F")
    .valid_if(|(_, first): &(u64, u32), count, geometry| first.saturating_add(*count) <= geometry.blocks());

pub(super) static COUNTERS: Table<(), Counters> = Table::new(b"G");

/// The slots that use frozen chunks, or whose own chunk is not of generation 0.
pub static MAPS: Table<SlotId, Mapping> =
    Table::new(b"H").valid_if(|_, mapping: &Mapping, geometry| mapping.shares.is_valid(geometry));

pub static INODES: Table<Ino, Inode> = Table::new(b"I").valid_if(|_, inode, geometry| Inode::is_valid(inode, geometry));

/// Slots whose blocks are scattered over several chunks.
pub static MERGES: Table<SlotId, ()> = Table::new(b"J");

/// The chunks of each class → the bytes of one copy.
pub static CLASS_INDEX: Table<(Class, ChunkKey), u64> = Table::new(b"K");

/// A directory's entries, by position.
pub static LISTINGS: Table<(Ino, u64), Listing> = Table::new(b"L").valid_if(|_, listing, _| Listing::is_valid(listing));

/// Chunks whose copies may differ from each other and from their checksums.
pub static MARKS: Table<ChunkKey, ()> = Table::new(b"M");

/// A directory's entries, by name.
pub static NAMES: Table<(Ino, Name), Entry> = Table::new(b"N");

/// Inodes that have no name left.
pub static ORPHANS: Table<Ino, ()> = Table::new(b"O");

/// The time that each disk's clock has reached.
pub static CLOCKS: Table<DiskId, Serial> = Table::new(b"P");

/// Frozen chunks of which some slot has stopped using some blocks.
pub static RELEASED: Table<ChunkKey, ()> = Table::new(b"Q");

/// Chunks whose files hold blocks that the record no longer lists.
pub static TRIMS: Table<ChunkKey, ()> = Table::new(b"R");

/// The other way round from [`MAPS`] and [`SAVED_SLOTS`]: who uses each frozen chunk. A pack has references only for the
/// files that are kept for snapshots, or were restored from one.
pub static REFERENCES: Table<(ChunkKey, User), Reference> =
    Table::new(b"S").valid_if(|_, reference: &Reference, geometry| reference.blocks.end() <= geometry.blocks());

/// The number of chunks in each class, and the bytes of one copy of each.
pub(super) static TALLIES: Table<Class, (u64, u64)> = Table::new(b"T");

pub static SNAPSHOTS: Table<Epoch, Snapshot> = Table::new(b"U");

/// All versions that are kept for snapshots, by the epoch in which they died. That epoch ends the key of each in its
/// own table, below.
pub static DEATHS: Table<(Epoch, Versioned), Death> =
    Table::new(b"Vd").valid_if(|_, death: &Death, geometry| death.body.is_valid(geometry));

pub static SAVED_INODES: Table<(Ino, Epoch), Inode> =
    Table::new(b"Vi").valid_if(|_, inode, geometry| Inode::is_valid(inode, geometry));

pub static SAVED_LISTINGS: Table<(Ino, (u64, Epoch)), Listing> =
    Table::new(b"Vl").valid_if(|_, listing, _| Listing::is_valid(listing));

pub static SAVED_NAMES: Table<((Ino, EndedName), Epoch), Entry> = Table::new(b"Vn");

/// The blocks that each slot gave up in each epoch.
pub static SAVED_SLOTS: Table<(SlotId, Epoch), Shares> =
    Table::new(b"Vs").valid_if(|_, shares, geometry| Shares::is_valid(shares, geometry));

pub static SAVED_XATTRS: Table<(Ino, Epoch), SavedXattrs> = Table::new(b"Vx");

/// Inodes whose number of copies has yet to reach their chunks, or what lies below them.
pub static RECOPY: Table<Ino, ()> = Table::new(b"W").ending_at(RECOPY_LINKED_PREFIX);

/// Files with several links, whose number of copies waits for a look at all their directories. After them may come
/// [`Ino::SNAPSHOTS`], for what only snapshots hold.
pub static RECOPY_LINKED: Table<Ino, ()> = Table::new(RECOPY_LINKED_PREFIX);

/// The key that [`RECOPY`] would have for the inode `u64::MAX`, which does not exist.
const RECOPY_LINKED_PREFIX: &[u8] = b"W\xff\xff\xff\xff\xff\xff\xff\xff";

/// The values of extended attributes.
pub static XATTRS: Table<(Ino, Name), Bytes> = Table::bytes(b"X");

/// The parts of the metadata that are lost, until the rest has been mended. No table sorts after this one.
pub(super) static GAPS: Table<u64, Gap> = Table::new(b"Z");

#[cfg(test)]
mod tests {
    use super::super::key_part::KeyPart;
    use super::super::{Body, Key, Kind};
    use super::*;
    use crate::blocks::BlockSet;
    use crate::disk::{Fault, Geometry};
    use std::fmt::Debug;

    fn number(last_byte: u8) -> [u8; 8] {
        [0, 0, 0, 0, 0, 0, 0, last_byte]
    }

    #[track_caller]
    fn assert_stored_as<K: KeyPart + PartialEq + Debug, V>(table: &Table<K, V>, key: K, parts: &[&[u8]]) {
        assert_eq!(table.key(&key).as_slice(), parts.concat());
        assert_eq!(table.parse_key(&table.key(&key)), Ok(key));
    }

    #[test]
    fn keys_keep_the_bytes_of_format_1() {
        let (chunk, [two, three]) = (ChunkKey { ino: Ino(2), index: 3 }, [2, 3].map(number));
        let class = Class { disks: [DiskId(1), DiskId(258)].into_iter().collect(), wanted: 3 };
        assert_stored_as(&CHUNKS, chunk, &[b"C", &two, &three]);
        assert_stored_as(&DATA, BodyId { ino: Ino(2), born: Epoch(0) }, &[b"D", &two]);
        assert_stored_as(&ERROR_COUNTS, DiskId(2), &[b"Ec", &two]);
        assert_stored_as(&FREED, (2, 3), &[b"F", &two, &three]);
        assert_stored_as(&CLASS_INDEX, (class, chunk), &[b"K\x03\x02\0\x01\x01\x02", &two, &three]);
        assert_stored_as(&NAMES, (Ino(2), b"name"[..].into()), &[b"N", &two, b"name"]);
        assert_stored_as(&RECOPY_LINKED, Ino(2), &[b"W", &[0xff; 8], &two]);
    }

    #[test]
    fn a_key_of_the_wrong_length_is_corrupt() {
        for length in [7, 9] {
            assert_eq!(INODES.parse_key(&Key::default().bytes(b"I").bytes(&vec![0; length])), Err(Fault::Corrupt));
        }
    }

    #[test]
    fn records_that_no_pool_can_have_written_are_corrupt() {
        let geometry = Geometry::default();
        let inode = Inode { body: Body::Inline { len: u32::MAX }, ..Inode::default() };
        assert_eq!(INODES.load(&Ino(2), encode(&inode), geometry), Err(Fault::Corrupt));
        for (end, is_valid) in [(geometry.blocks(), true), (geometry.blocks() + 1, false)] {
            let record = ChunkRecord { reserved: BlockSet::of(0..end), ..ChunkRecord::default() };
            assert_eq!(CHUNKS.load(&ChunkKey::default(), encode(&record), geometry).is_ok(), is_valid);
            assert_eq!(FREED.load(&(1, 1), encode(&(end - 1)), geometry).is_ok(), is_valid);
        }
        let listing = Listing { ino: Ino(2), kind: Kind::File, name: vec![b'a'; 256].into(), born: Epoch(0) };
        assert_eq!(LISTINGS.load(&(Ino(1), 1), encode(&listing), geometry), Err(Fault::Corrupt));
    }

    #[test]
    fn an_empty_row_of_damage_is_the_default_kind() {
        assert_eq!(DAMAGED.load(&Ino(2), Bytes::new(), Geometry::default()), Ok(Damage::Unreadable));
    }
}
