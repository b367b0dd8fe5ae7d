//! The types that keys are made of. Numbers are big-endian, so rows sort by their parts from left to right.

use super::Key;
use crate::ids::{ChunkKey, DiskId, Epoch, Ino, SlotId};
use crate::plan::Class;
use smallvec::SmallVec;
use std::ops::Deref;

/// A key, or a part of one. What it writes is part of the format.
pub trait KeyPart: Sized {
    fn append_to(&self, key: Key) -> Key;
    /// Takes one off the front of `bytes`.
    fn take_from(bytes: &mut &[u8]) -> Option<Self>;
}

/// A key of several parts. The rows that share the first part can be scanned by themselves.
pub trait Compound: KeyPart {
    type First: KeyPart;
}

/// The name of a directory entry or of an extended attribute. It is stored without a length, so it must end its key.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Name(SmallVec<u8, 32>);

impl From<&[u8]> for Name {
    fn from(name: &[u8]) -> Name {
        Name(name.into())
    }
}

impl Deref for Name {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

fn take_array<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
    bytes.split_off(..N)?.try_into().ok()
}

impl KeyPart for Name {
    fn append_to(&self, key: Key) -> Key {
        key.bytes(self)
    }

    fn take_from(bytes: &mut &[u8]) -> Option<Name> {
        Some(std::mem::take(bytes).into())
    }
}

/// A directory entry's name, ended by a zero so that other parts can follow it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EndedName(pub Name);

impl KeyPart for EndedName {
    fn append_to(&self, key: Key) -> Key {
        key.bytes(&self.0).bytes(&[0])
    }

    fn take_from(bytes: &mut &[u8]) -> Option<EndedName> {
        let (name, rest) = bytes.split_at(bytes.iter().position(|byte| *byte == 0)?);
        *bytes = &rest[1..];
        Some(EndedName(name.into()))
    }
}

impl KeyPart for Epoch {
    fn append_to(&self, key: Key) -> Key {
        key.bytes(&self.0.to_be_bytes())
    }

    fn take_from(bytes: &mut &[u8]) -> Option<Epoch> {
        take_array(bytes).map(u32::from_be_bytes).map(Epoch)
    }
}

/// The key of a table that has one row.
impl KeyPart for () {
    fn append_to(&self, key: Key) -> Key {
        key
    }

    fn take_from(_: &mut &[u8]) -> Option<()> {
        Some(())
    }
}

impl KeyPart for u64 {
    fn append_to(&self, key: Key) -> Key {
        key.bytes(&self.to_be_bytes())
    }

    fn take_from(bytes: &mut &[u8]) -> Option<u64> {
        take_array(bytes).map(u64::from_be_bytes)
    }
}

/// Stored in eight bytes, like every number that is a part by itself.
impl KeyPart for u32 {
    fn append_to(&self, key: Key) -> Key {
        u64::from(*self).append_to(key)
    }

    fn take_from(bytes: &mut &[u8]) -> Option<u32> {
        u64::take_from(bytes)?.try_into().ok()
    }
}

impl KeyPart for DiskId {
    fn append_to(&self, key: Key) -> Key {
        u64::from(self.0).append_to(key)
    }

    fn take_from(bytes: &mut &[u8]) -> Option<DiskId> {
        u64::take_from(bytes)?.try_into().ok().map(DiskId)
    }
}

impl KeyPart for Ino {
    fn append_to(&self, key: Key) -> Key {
        self.0.append_to(key)
    }

    fn take_from(bytes: &mut &[u8]) -> Option<Ino> {
        u64::take_from(bytes).map(Ino)
    }
}

impl KeyPart for ChunkKey {
    fn append_to(&self, key: Key) -> Key {
        (self.ino, self.index).append_to(key)
    }

    fn take_from(bytes: &mut &[u8]) -> Option<ChunkKey> {
        KeyPart::take_from(bytes).map(|(ino, index)| ChunkKey { ino, index })
    }
}

impl Compound for ChunkKey {
    type First = Ino;
}

impl KeyPart for SlotId {
    fn append_to(&self, key: Key) -> Key {
        (self.ino, self.slot).append_to(key)
    }

    fn take_from(bytes: &mut &[u8]) -> Option<SlotId> {
        KeyPart::take_from(bytes).map(|(ino, slot)| SlotId { ino, slot })
    }
}

impl Compound for SlotId {
    type First = Ino;
}

/// The number of copies wanted, the number of disks, and two bytes for each disk.
impl KeyPart for Class {
    fn append_to(&self, key: Key) -> Key {
        let start = key.bytes(&[self.wanted, self.disks.len() as u8]);
        self.disks.iter().fold(start, |key, disk| key.bytes(&disk.0.to_be_bytes()))
    }

    fn take_from(bytes: &mut &[u8]) -> Option<Class> {
        let [wanted, count] = take_array(bytes)?;
        let disks = (0..count).map(|_| take_array(bytes).map(u16::from_be_bytes).map(DiskId));
        Some(Class { wanted, disks: disks.collect::<Option<_>>()? })
    }
}

impl<A: KeyPart, B: KeyPart> KeyPart for (A, B) {
    fn append_to(&self, key: Key) -> Key {
        self.1.append_to(self.0.append_to(key))
    }

    fn take_from(bytes: &mut &[u8]) -> Option<(A, B)> {
        Some((A::take_from(bytes)?, B::take_from(bytes)?))
    }
}

impl<A: KeyPart, B: KeyPart> Compound for (A, B) {
    type First = A;
}
