//! Snapshots, and the versions of rows that are kept for them. The live rows stay where they are.

use super::Key;
use super::key_part::{Compound, KeyPart};
use super::records::{Body, Time};
use crate::ids::{Epoch, Ino, SlotId};
use bytes::Bytes;
use serde::{Deserialize, Serialize};

/// Who asked for a snapshot.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Origin {
    #[default]
    Person,
    Schedule,
    /// It was taken so that a restore can be undone.
    Restore,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Snapshot {
    pub number: Epoch,
    pub name: Bytes,
    pub taken: Time,
    pub origin: Origin,
    /// Metadata that it needs may have been lost.
    pub is_doubtful: bool,
    /// It is gone for users, and what only it saw has yet to be freed.
    pub is_deleted: bool,
    /// The path, as names below the root, that is being made as this snapshot has it.
    pub restoring: Option<Vec<Bytes>>,
}

/// Something that has a kept version.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Versioned {
    Inode(Ino),
    /// A directory's entry, by its position.
    Entry(Ino, u64),
    /// All extended attributes of one inode.
    Xattrs(Ino),
    /// A small file's contents. They stay where they were.
    Body(Ino),
    Slot(SlotId),
}

impl Versioned {
    /// No other sorts before it.
    pub const FIRST: Versioned = Versioned::Inode(Ino(0));
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Death {
    /// A slot's blocks have births of their own.
    pub born: Epoch,
    /// For [`Versioned::Body`], where it is.
    pub body: Body,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SavedXattrs {
    pub born: Epoch,
    /// Names and values, in the order of the names.
    pub all: Vec<(Bytes, Bytes)>,
}

impl KeyPart for Versioned {
    fn append_to(&self, key: Key) -> Key {
        match *self {
            Versioned::Inode(ino) => ino.append_to(key.bytes(&[0])),
            Versioned::Entry(directory, position) => (directory, position).append_to(key.bytes(&[1])),
            Versioned::Xattrs(ino) => ino.append_to(key.bytes(&[2])),
            Versioned::Body(ino) => ino.append_to(key.bytes(&[3])),
            Versioned::Slot(id) => id.append_to(key.bytes(&[4])),
        }
    }

    fn take_from(bytes: &mut &[u8]) -> Option<Versioned> {
        match bytes.split_off_first()? {
            0 => Ino::take_from(bytes).map(Versioned::Inode),
            1 => KeyPart::take_from(bytes).map(|(directory, position)| Versioned::Entry(directory, position)),
            2 => Ino::take_from(bytes).map(Versioned::Xattrs),
            3 => Ino::take_from(bytes).map(Versioned::Body),
            4 => SlotId::take_from(bytes).map(Versioned::Slot),
            _ => None,
        }
    }
}

/// Who has a reference to a chunk: a slot, or for a pack, an inode and its first block there.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct User {
    pub id: SlotId,
    /// For blocks that the file no longer has, and snapshots do.
    pub died: Option<Epoch>,
}

impl From<SlotId> for User {
    fn from(id: SlotId) -> User {
        User { id, died: None }
    }
}

/// It must end its key.
impl KeyPart for User {
    fn append_to(&self, key: Key) -> Key {
        self.died.iter().fold(self.id.append_to(key), |key, died| died.append_to(key))
    }

    fn take_from(bytes: &mut &[u8]) -> Option<User> {
        Some(User { id: SlotId::take_from(bytes)?, died: Epoch::take_from(bytes) })
    }
}

/// One version of the bytes that an inode has in the metadata.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BodyId {
    pub ino: Ino,
    pub born: Epoch,
}

/// Epoch 0 is left out, as in a pool that has never had a snapshot.
impl KeyPart for BodyId {
    fn append_to(&self, key: Key) -> Key {
        let key = self.ino.append_to(key);
        if self.born == Epoch(0) { key } else { self.born.append_to(key) }
    }

    fn take_from(bytes: &mut &[u8]) -> Option<BodyId> {
        Some(BodyId { ino: Ino::take_from(bytes)?, born: Epoch::take_from(bytes).unwrap_or_default() })
    }
}

impl Compound for BodyId {
    type First = Ino;
}
