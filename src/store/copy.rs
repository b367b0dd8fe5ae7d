//! One copy of a chunk, and its account with its disk.

use crate::disk::{Disk, FileName};
use crate::ids::{ChunkKey, Serial};
use smallvec::SmallVec;
use std::sync::Arc;

#[derive(Clone)]
pub struct Copy {
    pub disk: Arc<Disk>,
    pub serial: Serial,
    pub exists: bool,
    pub name_is_durable: bool,
    /// [`Disk::attachment`] when it was last written, until it is synced.
    pub unsynced: Option<u32>,
    /// The target of a move. It takes every write, and is not yet read or listed.
    pub joining: bool,
    /// Bytes counted in its disk's ledger, and how many of them are only promised.
    pub charged: u64,
    pub promised: u64,
    /// Its share of its disk's ballast.
    backed: u64,
}

pub type Copies = SmallVec<Copy, 2>;

impl Copy {
    pub fn new(disk: Arc<Disk>, serial: Serial) -> Copy {
        Copy {
            disk,
            serial,
            exists: false,
            name_is_durable: false,
            unsynced: None,
            joining: false,
            charged: 0,
            promised: 0,
            backed: 0,
        }
    }

    /// One that a record lists.
    pub fn listed(disk: Arc<Disk>, serial: Serial, footprint: u64) -> Copy {
        Copy { exists: true, name_is_durable: true, charged: footprint, ..Copy::new(disk, serial) }
    }

    pub fn back(&mut self, bytes: u64) {
        if self.backed != bytes {
            self.disk.ledger.lock().back(std::mem::replace(&mut self.backed, bytes), bytes);
        }
    }

    pub fn name(&self, key: ChunkKey) -> FileName {
        FileName { key, serial: self.serial }
    }

    pub fn has_room_for(&self, footprint: u64, margin: u64) -> bool {
        footprint <= self.charged
            || !self.disk.condition().is_writable()
            || self.disk.ledger.lock().usage().room() >= footprint - self.charged + margin
    }

    /// Has its disk promise whatever it lacks of `footprint`.
    pub fn cover(&mut self, footprint: u64) {
        if footprint > self.charged {
            self.disk.ledger.lock().promise(footprint - self.charged);
            self.promised += footprint - self.charged;
            self.charged = footprint;
        }
    }

    /// Up to `bytes` of what was promised has been written, or never will be.
    pub fn end_promise(&mut self, bytes: u64) {
        let bytes = bytes.min(self.promised);
        self.promised -= bytes;
        self.disk.ledger.lock().end_promise(bytes);
    }

    pub fn shrink(&mut self, footprint: u64) {
        self.disk.ledger.lock().release(self.charged.saturating_sub(footprint));
        self.charged = self.charged.min(footprint);
    }
}
