//! One disk's space: what its filesystem last said, what has been promised since, and how much ballast that takes.

use crate::io::Space;
use crate::units::{GIB, KIB, MIB};

/// Ballast that is always there for writes in memory, so that a full pool can still be overwritten.
const LEAST_WINDOW: u64 = 2 * MIB;
/// Ballast for the labels and the clock, which need room to be rewritten on a filesystem that copies on write.
const FOR_LABELS: u64 = MIB;
const MOST_FOR_METADATA: u64 = 96 * MIB;
/// A write may need a file of its own for as little as this, its head included.
const LEAST_FILE: u64 = 8 * KIB;
/// Inodes that chunks leave to the labels, the metadata and their own directories.
const SPARE_FILES: u64 = 64;

#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    pub capacity: u64,
    pub used: u64,
    /// Kept free of chunks, so that a full pool can still record a deletion.
    pub reserve: u64,
    pub free: u64,
    /// Its filesystem has room for bytes, but not for more files.
    pub lacks_inodes: bool,
}

impl Usage {
    /// What chunks may still take.
    pub fn room(&self) -> u64 {
        if self.lacks_inodes { 0 } else { self.free.saturating_sub(self.reserve) }
    }

    /// What new names and attributes may still take. The rest of the reserve is for deleting and overwriting.
    pub fn metadata_room(&self) -> u64 {
        self.free.saturating_sub(self.reserve / 8 * 5)
    }
}

/// The ballast counts as free space throughout, since it is the pool's to use.
#[derive(Debug, Default)]
pub struct Ledger {
    /// The operator's `--size`.
    pub(super) limit: Option<u64>,
    sample: Space,
    /// The ballast's size when `sample` was taken, and now.
    sampled_ballast: u64,
    pub(super) ballast: u64,
    /// Other members on the same filesystem.
    pub(super) sharers: u64,
    /// Written since `sample`.
    pub(super) taken: u64,
    /// What writes in memory will add to the disk.
    promised: u64,
    /// Writes in memory, overwrites included: on some filesystems they too need room.
    backed: u64,
    /// What the metadata has taken from the ballast since that last had its full size.
    overdrawn: u64,
    /// The pool's chunk files, promises included.
    chunk_bytes: u64,
    pub metadata_bytes: u64,
    pub(super) holds_replica: bool,
}

impl Ledger {
    pub fn new(limit: Option<u64>, sample: Space) -> Ledger {
        Ledger { limit, sample, ..Ledger::default() }
    }

    pub fn device(&self) -> u64 {
        self.sample.device
    }

    pub(super) fn filesystem(&self) -> u64 {
        self.sample.filesystem.unwrap_or(self.sample.device)
    }

    /// `counted` is what `taken` was before the sample.
    pub(super) fn record_sample(&mut self, sample: Space, ballast: u64, counted: u64) {
        (self.sample, self.sampled_ballast, self.ballast) = (sample, ballast, ballast);
        self.taken = self.taken.saturating_sub(counted);
    }

    /// The disk refused a write, so whatever it said, only the ballast is free.
    pub(super) fn note_full(&mut self) {
        self.taken = self.taken.max(self.sampled_free().saturating_sub(self.ballast));
    }

    fn sampled_free(&self) -> u64 {
        self.sample.available / (self.sharers + 1) + self.sampled_ballast
    }

    pub fn usage(&self) -> Usage {
        let available = self.sampled_free().saturating_sub(self.taken + self.promised);
        let capacity = self.limit.unwrap_or((self.sample.used + self.sample.available) / (self.sharers + 1));
        let used = match self.limit {
            Some(_) => self.chunk_bytes + self.metadata_bytes,
            None => capacity.saturating_sub(available),
        };
        Usage {
            capacity,
            used,
            reserve: (capacity / 64).clamp(8 * MIB, GIB),
            free: available.min(capacity.saturating_sub(used)),
            lacks_inodes: self.sample.inodes.is_some_and(|free| free < SPARE_FILES + self.backed / LEAST_FILE / 2),
        }
    }

    /// The ballast that only the metadata may use.
    pub(super) fn ballast_floor(&self) -> u64 {
        if self.holds_replica { (self.usage().reserve / 8 * 3).min(MOST_FOR_METADATA) } else { FOR_LABELS }
    }

    /// What accepted data must leave of the ballast. The share that the metadata has used is no longer kept for it.
    pub(super) fn floor_for_data(&mut self) -> u64 {
        self.overdraw(0);
        self.ballast_floor().saturating_sub(self.overdrawn).max(self.ballast_floor() / 4)
    }

    /// The metadata is about to take `bytes` of the ballast.
    pub(super) fn overdraw(&mut self, bytes: u64) {
        let spare = self.ballast.checked_sub(self.ballast_needed(0));
        self.overdrawn = spare.map_or(self.overdrawn + bytes, |spare| bytes.saturating_sub(spare));
    }

    /// The ballast that it takes to hold `more` bytes of writes beside those in memory. The filesystem needs a share.
    pub(super) fn ballast_needed(&self, more: u64) -> u64 {
        self.ballast_floor() + LEAST_WINDOW.max((self.backed + more) / 16 * 17 + 256 * KIB)
    }

    /// The same with room to spare, so that it seldom has to grow.
    pub(super) fn ballast_wanted(&self, more: u64) -> u64 {
        let (needed, most) = (self.ballast_needed(more), self.usage().free + self.promised);
        (2 * needed - self.ballast_floor()).min(most).max(needed)
    }

    /// The ballast to keep with nothing more asked. What is spare goes once the disk is nearly full, since moves and
    /// neighbours cannot reach it.
    pub(super) fn ballast_at_rest(&self) -> u64 {
        let (usage, needed) = (self.usage(), self.ballast_needed(0));
        if usage.room() < 2 * self.ballast { needed } else { self.ballast.max(needed) }
    }

    /// Whether the ballast can hold `more` bytes of writes.
    pub fn can_back(&self, more: u64) -> bool {
        self.ballast >= self.ballast_needed(more)
    }

    pub fn is_backing(&self) -> bool {
        self.backed > 0
    }

    /// A share of the writes in memory has gone from `old` bytes to `new`.
    pub fn back(&mut self, old: u64, new: u64) {
        self.backed = (self.backed + new).saturating_sub(old);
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
    pub fn end_promise(&mut self, bytes: u64) {
        self.promised -= bytes;
        self.taken += bytes;
    }

    pub fn release(&mut self, bytes: u64) {
        self.chunk_bytes = self.chunk_bytes.saturating_sub(bytes);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sampled(available: u64, ballast: u64) -> Ledger {
        let mut ledger = Ledger { holds_replica: true, ..Ledger::default() };
        ledger.record_sample(Space { used: GIB - available, available, ..Space::default() }, ballast, 0);
        ledger
    }

    #[test]
    fn ballast_is_free_space_and_all_that_a_refusal_leaves() {
        let mut ledger = sampled(500 * MIB, 40 * MIB);
        assert_eq!((ledger.usage().free, ledger.usage().used), (540 * MIB, 484 * MIB));
        ledger.note_full();
        assert_eq!(ledger.usage().free, 40 * MIB);
    }

    #[test]
    fn writes_never_reach_the_metadatas_share() {
        let mut ledger = sampled(0, 16 * MIB);
        assert_eq!(ledger.ballast_floor(), 6 * MIB);
        assert!(ledger.can_back(9 * MIB) && !ledger.can_back(10 * MIB));
        ledger.back(0, 9 * MIB);
        assert!(!ledger.can_back(MIB));
    }

    #[test]
    fn accepted_data_keeps_its_share_when_the_metadata_has_used_its_own() {
        let mut ledger = sampled(0, 8 * MIB);
        assert_eq!(ledger.floor_for_data(), 6 * MIB);
        ledger.overdraw(3 * MIB);
        ledger.ballast = 5 * MIB;
        assert_eq!(ledger.floor_for_data(), 3 * MIB);
        ledger.ballast = 8 * MIB;
        assert_eq!(ledger.floor_for_data(), 6 * MIB);
    }

    #[test]
    fn a_full_disk_keeps_enough_to_be_overwritten_and_no_more() {
        assert_eq!(sampled(500 * MIB, 40 * MIB).ballast_at_rest(), 40 * MIB);
        let kept = sampled(0, 40 * MIB).ballast_at_rest();
        assert!(kept == 8 * MIB && sampled(0, kept).can_back(MIB + 64 * KIB));
    }
}
