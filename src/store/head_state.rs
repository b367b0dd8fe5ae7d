//! How far the head in a chunk's files lags behind the checksums in memory.

use crate::ids::Serial;

#[derive(Debug, Default)]
pub struct HeadState {
    /// It lacks the checksum of an overwritten block, which a dirty mark excuses.
    is_stale: bool,
    /// It must be written with the next sync.
    is_due: bool,
    written: Serial,
    synced: Serial,
}

impl HeadState {
    pub fn at(generation: Serial) -> HeadState {
        HeadState { written: generation, synced: generation, ..HeadState::default() }
    }

    /// No mark covers new blocks, so their checksums must be durable before they are listed.
    pub fn note_write(&mut self, has_new_blocks: bool) {
        self.is_stale = true;
        self.is_due |= has_new_blocks;
    }

    pub fn require_if(&mut self, is_due: bool) {
        self.is_due |= is_due;
    }

    pub fn is_due(&self) -> bool {
        self.is_due
    }

    pub fn is_stale(&self) -> bool {
        self.is_stale
    }

    /// A head with today's checksums is on its way to every copy. Returns its generation.
    pub fn rewrite(&mut self, generation: Serial) -> Serial {
        *self = HeadState { is_stale: false, is_due: false, written: generation, synced: self.synced };
        generation
    }

    pub fn note_synced(&mut self, generation: Serial) {
        debug_assert!(generation <= self.written, "a record must not name a head that no copy has");
        self.synced = generation;
    }

    pub fn written(&self) -> Serial {
        self.written
    }

    /// No copy's head is older, even after a crash.
    pub fn synced(&self) -> Serial {
        self.synced
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_new_blocks_make_it_due_and_only_a_sync_advances_what_copies_must_have() {
        let mut head = HeadState::at(Serial(1));
        head.note_write(false);
        assert!(head.is_stale() && !head.is_due());
        head.note_write(true);
        assert!(head.is_due());
        let generation = head.rewrite(Serial(2));
        assert_eq!((head.is_due(), head.is_stale(), head.synced()), (false, false, Serial(1)));
        head.note_synced(generation);
        assert_eq!(head.synced(), Serial(2));
    }
}
