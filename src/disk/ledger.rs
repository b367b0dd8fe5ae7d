//! One disk's space: what its filesystem last said, and what has been promised since.

use crate::io::Space;
use crate::units::{GIB, MIB};

#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    pub capacity: u64,
    pub used: u64,
    /// Kept free of chunks, so that a full pool can still record a deletion.
    pub reserve: u64,
    pub free: u64,
}

impl Usage {
    /// What chunks may still take.
    pub fn room(&self) -> u64 {
        self.free.saturating_sub(self.reserve)
    }
}

#[derive(Debug, Default)]
pub struct Ledger {
    /// The operator's `--size`.
    pub(super) limit: Option<u64>,
    pub(super) sample: Space,
    /// Other members on the same filesystem.
    pub(super) sharers: u64,
    /// Written since `sample`.
    pub(super) taken: u64,
    /// Accepted from applications, and not yet written.
    promised: u64,
    /// The pool's chunk files, promises included.
    chunk_bytes: u64,
    pub metadata_bytes: u64,
}

impl Ledger {
    pub fn new(limit: Option<u64>, sample: Space) -> Ledger {
        Ledger { limit, sample, ..Ledger::default() }
    }

    pub fn device(&self) -> u64 {
        self.sample.device
    }

    pub fn usage(&self) -> Usage {
        let available = (self.sample.available / (self.sharers + 1)).saturating_sub(self.taken + self.promised);
        let capacity = self.limit.unwrap_or(self.sample.used + self.sample.available);
        let used = match self.limit {
            Some(_) => self.chunk_bytes + self.metadata_bytes,
            None => capacity - available,
        };
        let reserve = (capacity / 64).clamp(8 * MIB, GIB);
        Usage { capacity, used, reserve, free: available.min(capacity.saturating_sub(used)) }
    }

    /// Counts chunk files that are there already.
    pub fn hold(&mut self, bytes: u64) {
        self.chunk_bytes += bytes;
    }

    pub fn promise(&mut self, bytes: u64) {
        self.promised += bytes;
        self.chunk_bytes += bytes;
    }

    /// Promised bytes have been written, or never will be. The next sample tells which.
    pub fn settle(&mut self, bytes: u64) {
        self.promised -= bytes;
        self.taken += bytes;
    }

    pub fn release(&mut self, bytes: u64) {
        self.chunk_bytes = self.chunk_bytes.saturating_sub(bytes);
    }
}
