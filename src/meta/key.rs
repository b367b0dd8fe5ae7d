//! The table's keys: a letter for the kind of row, then big-endian numbers, so that related rows sort together.

use crate::disk::{Fault, Outcome};
use crate::ids::{ChunkKey, DiskId, Ino};
use crate::plan::Class;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Row {
    /// How much of the log a store holds. Private to each replica.
    Applied = b'@',
    /// Inode → how the file is damaged.
    Damaged = b'B',
    /// Chunk → [`super::ChunkRecord`].
    Chunk = b'C',
    /// Inode → the bytes of a tiny file, or a link's target.
    Data = b'D',
    /// `e` and a number → an event, or `c` and a disk → its counts of errors. Both are JSON.
    Event = b'E',
    /// Pack and first block → count of blocks. A small file no longer needs them.
    Freed = b'F',
    /// → [`super::Counters`].
    Counters = b'G',
    /// Inode → [`super::Inode`].
    Inode = b'I',
    /// Class and chunk → the bytes of one copy.
    Classed = b'K',
    /// Directory and position → [`super::Listing`].
    Listing = b'L',
    /// Chunk → nothing. Its copies may differ from each other and from their checksums.
    Mark = b'M',
    /// Directory and name → [`super::Entry`].
    Name = b'N',
    /// Inode → nothing. It has no name left.
    Orphan = b'O',
    /// Disk → the time that its clock has reached.
    Clock = b'P',
    /// Chunk → nothing. Its files hold blocks that it no longer lists.
    Trim = b'R',
    /// Class → count of chunks, and their bytes.
    Tally = b'T',
    /// Inode → nothing. Its number of copies has yet to reach its chunks, or what lies below it. A file with
    /// several links waits under `u64::MAX` and its inode, for a look at all its directories.
    Recopy = b'W',
    /// Inode and name → the attribute's value.
    Xattr = b'X',
    /// Number → a part of the table that is lost, until the rest has been mended.
    Lost = b'Z',
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Key(SmallVec<u8, 32>);

impl Row {
    /// The key of a kind's only row, or the prefix of all its rows.
    pub fn key(self) -> Key {
        Key::default().bytes(&[self as u8])
    }

    pub fn of(self, ino: Ino) -> Key {
        self.key().number(ino.0)
    }

    pub fn chunk(self, chunk: ChunkKey) -> Key {
        self.of(chunk.ino).number(chunk.index)
    }

    pub fn class(self, class: &Class) -> Key {
        let start = self.key().bytes(&[class.wanted, class.disks.len() as u8]);
        class.disks.iter().fold(start, |key, disk| key.bytes(&disk.0.to_be_bytes()))
    }
}

impl Key {
    /// A chunk's row in the index of its class.
    pub fn classed(class: &Class, chunk: ChunkKey) -> Key {
        Row::Classed.class(class).number(chunk.ino.0).number(chunk.index)
    }

    pub fn number(self, number: u64) -> Key {
        self.bytes(&number.to_be_bytes())
    }

    pub fn bytes(mut self, bytes: &[u8]) -> Key {
        self.0.extend(bytes);
        self
    }

    pub fn as_slice(&self) -> &[u8] {
        &self.0
    }

    /// The least key above this one.
    pub fn successor(self) -> Key {
        self.bytes(&[0])
    }

    /// The last `N` numbers.
    pub fn tail<const N: usize>(&self) -> Outcome<[u64; N]> {
        let numbers = self.0.as_rchunks().1.last_chunk().ok_or(Fault::Corrupt)?;
        Ok(numbers.map(u64::from_be_bytes))
    }

    /// The inode that follows the kind.
    pub fn first_ino(&self) -> Outcome<Ino> {
        Key(self.0.iter().copied().take(9).collect()).last_ino()
    }

    pub fn last_ino(&self) -> Outcome<Ino> {
        self.tail().map(|[ino]| Ino(ino))
    }

    pub fn last_chunk(&self) -> Outcome<ChunkKey> {
        self.tail().map(|[ino, index]| ChunkKey { ino: Ino(ino), index })
    }

    /// What follows the kind and the inode.
    pub fn name(&self) -> &[u8] {
        self.0.get(9..).unwrap_or(&[])
    }

    /// Undoes [`Key::classed`].
    pub fn to_classed(&self) -> Outcome<(Class, ChunkKey)> {
        Ok((Key(self.0[..self.0.len().saturating_sub(16)].into()).to_class()?, self.last_chunk()?))
    }

    pub(super) fn to_class(&self) -> Outcome<Class> {
        let [_, wanted, _, ref disks @ ..] = self.0[..] else { return Err(Fault::Corrupt) };
        Ok(Class { wanted, disks: disks.as_chunks().0.iter().map(|disk| DiskId(u16::from_be_bytes(*disk))).collect() })
    }
}
