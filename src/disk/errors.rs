//! A disk's errors since the operator last cleared them, and what they say about it.

use crate::ids::Serial;
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;

/// One accident spoils a chunk or two. A disk that has spoilt this many will go on.
const FAILING: u64 = 8;
/// Far more than it takes to reach a verdict.
const MOST_REMEMBERED: usize = 1024;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct ErrorCounts {
    pub io: u64,
    /// Each read that met wrong bytes, or a missing file.
    pub checksum: u64,
    /// Each time that a chunk went bad there, however often it was then read.
    pub bad_chunks: u64,
}

impl ErrorCounts {
    pub fn is_failing(&self) -> bool {
        self.bad_chunks >= FAILING
    }
}

#[derive(Default)]
pub(super) struct ErrorRecord {
    counts: ErrorCounts,
    /// The copies that were counted as bad, and have not been found whole since.
    bad: BTreeSet<Serial>,
}

impl ErrorRecord {
    pub fn counts(&self) -> ErrorCounts {
        self.counts
    }

    pub fn add(&mut self, more: ErrorCounts) {
        let ErrorCounts { io, checksum, bad_chunks } = self.counts;
        self.counts = ErrorCounts {
            io: io.saturating_add(more.io),
            checksum: checksum.saturating_add(more.checksum),
            bad_chunks: bad_chunks.saturating_add(more.bad_chunks),
        };
    }

    /// Returns whether this is the one that makes the disk a failing one.
    pub fn note_bad(&mut self, copy: Serial) -> bool {
        let was_failing = self.counts.is_failing();
        if self.bad.len() >= MOST_REMEMBERED {
            self.bad.pop_first();
        }
        let bad_chunks = self.bad.insert(copy).into();
        self.add(ErrorCounts { bad_chunks, ..ErrorCounts::default() });
        self.counts.is_failing() && !was_failing
    }

    pub fn note_whole(&mut self, copy: Serial) {
        self.bad.remove(&copy);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reading_one_bad_chunk_again_and_again_fails_no_disk() {
        let mut record = ErrorRecord::default();
        assert!((0..100).all(|_| !record.note_bad(Serial(1))));
        assert_eq!(record.counts().bad_chunks, 1);
    }

    #[test]
    fn one_chunk_that_keeps_going_bad_does_and_that_is_told_once() {
        let mut record = ErrorRecord::default();
        let mut rot_and_heal = || (record.note_bad(Serial(1)), record.note_whole(Serial(1))).0;
        assert_eq!((1..20).filter(|_| rot_and_heal()).collect::<Vec<_>>(), [FAILING]);
    }
}
