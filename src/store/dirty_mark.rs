//! When a chunk needs a dirty mark in the metadata, and when that may go.
//!
//! Overwriting a listed block can leave the copies differing from each other and from their checksums. So the mark is
//! durable before such a write reaches a disk, and stays until all copies and their heads have been synced.

use crate::blocks::{BlockSet, Run};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Phase {
    /// No mark. Every listed block is equal on all copies, and matches its checksum.
    #[default]
    Sealed,
    /// No mark yet, and an overwrite waits in memory.
    Wanted,
    /// Marked, and write-back has taken every overwrite.
    Marked,
    /// Marked, and another overwrite waits in memory.
    Rewritten,
    /// Marked before a crash. The copies have not been compared since.
    Crashed,
}

#[derive(Debug, Default)]
pub struct DirtyMark {
    phase: Phase,
    /// The blocks that the record lists, or is about to.
    listed: BlockSet,
}

impl DirtyMark {
    pub fn new(listed: BlockSet, has_crashed: bool) -> DirtyMark {
        DirtyMark { phase: if has_crashed { Phase::Crashed } else { Phase::Sealed }, listed }
    }

    pub fn list(&mut self, blocks: BlockSet) {
        self.listed = blocks;
    }

    pub fn unlist(&mut self, run: Run) {
        self.listed.remove(run);
    }

    /// Blocks have been written in memory. Returns whether some of them are not listed yet.
    pub fn note_write(&mut self, run: Run) -> bool {
        if self.listed.touches(run.clone()) {
            self.phase = match self.phase {
                Phase::Sealed | Phase::Wanted => Phase::Wanted,
                Phase::Marked | Phase::Rewritten => Phase::Rewritten,
                Phase::Crashed => Phase::Crashed,
            };
        }
        !self.listed.has_all(run)
    }

    /// A write-back is about to take all that is in memory. Returns whether the mark must be logged first.
    #[must_use]
    pub fn start_write_back(&mut self) -> bool {
        let was = self.phase;
        if matches!(was, Phase::Wanted | Phase::Rewritten) {
            self.phase = Phase::Marked;
        }
        was == Phase::Wanted
    }

    /// A write-back has synced all copies with their heads. Returns whether the mark is to be deleted.
    #[must_use]
    pub fn seal(&mut self) -> bool {
        let may_go = self.phase == Phase::Marked;
        if may_go {
            self.phase = Phase::Sealed;
        }
        may_go
    }

    /// One version of each block has been chosen. The mark stays until that is on every copy.
    pub fn note_reconciled(&mut self) {
        self.phase = Phase::Marked;
    }

    pub fn allows_writing(&self) -> bool {
        self.phase != Phase::Wanted
    }

    pub fn is_logged(&self) -> bool {
        !matches!(self.phase, Phase::Sealed | Phase::Wanted)
    }

    pub fn has_crashed(&self) -> bool {
        self.phase == Phase::Crashed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sealed() -> DirtyMark {
        DirtyMark::new(BlockSet::of(0..4), false)
    }

    #[test]
    fn new_blocks_need_no_mark_until_they_are_listed() {
        let mut mark = sealed();
        assert!(mark.note_write(4..8) && !mark.start_write_back());
        mark.list(BlockSet::of(0..8));
        assert!(!mark.note_write(4..8) && !mark.allows_writing() && mark.start_write_back());
    }

    #[test]
    fn a_block_that_was_cut_is_new_again() {
        let mut mark = sealed();
        mark.unlist(1..2);
        assert!(mark.note_write(1..2) && !mark.start_write_back() && !mark.is_logged());
    }

    #[test]
    fn the_mark_is_logged_once_and_outlasts_an_overwrite_during_the_sealing() {
        let mut mark = sealed();
        mark.note_write(0..1);
        assert!(!mark.seal() && mark.start_write_back());
        mark.note_write(0..1);
        assert!(!mark.seal() && !mark.start_write_back() && mark.is_logged());
        assert!(mark.seal() && !mark.is_logged() && !mark.seal());
    }

    #[test]
    fn a_mark_from_before_a_crash_stays_until_the_copies_are_compared() {
        let mut mark = DirtyMark::new(BlockSet::of(0..4), true);
        mark.note_write(0..1);
        assert!(!mark.start_write_back() && !mark.seal() && mark.has_crashed());
        mark.note_reconciled();
        assert!(mark.is_logged() && mark.seal());
    }
}
