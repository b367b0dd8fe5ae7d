//! The files that somebody else has deleted from one disk, until they have been dealt with.

use super::FileName;
use crate::ids::Serial;
use crate::io::Handle;
use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

/// What is yet to be looked into, beside the chunk files that are known to be lost.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PendingChecks {
    /// Something at the top of the folder may be missing.
    pub top: bool,
    /// Any chunk file may be.
    pub chunks: bool,
}

#[derive(Default)]
pub(super) struct Losses {
    pub checks: PendingChecks,
    /// Directories whose deletions are heard of.
    watched: HashSet<String>,
    /// Chunk files that the pool has deleted itself, until that is heard of.
    expected: HashSet<Serial>,
    /// A file that was still open is kept so, since its bytes go with its last descriptor.
    lost: BTreeMap<Serial, (FileName, Option<Arc<dyn Handle>>)>,
}

impl Losses {
    pub fn note_watched(&mut self, directory: &str) {
        self.watched.insert(directory.into());
    }

    pub fn is_watched(&self, directory: &str) -> bool {
        self.watched.contains(directory)
    }

    /// The pool is about to delete a file.
    pub fn expect(&mut self, name: FileName) {
        if self.is_watched(&name.directory()) {
            self.expected.insert(name.serial);
        }
    }

    /// Returns whether the deletion was the pool's own.
    pub fn was_expected(&mut self, name: FileName) -> bool {
        self.expected.remove(&name.serial)
    }

    pub fn note_overflow(&mut self) {
        self.expected.clear();
        self.checks = PendingChecks { top: true, chunks: true };
    }

    pub fn note_lost(&mut self, name: FileName, file: Option<Arc<dyn Handle>>) {
        let (_, kept) = self.lost.entry(name.serial).or_insert((name, None));
        *kept = kept.take().or(file);
    }

    pub fn is_lost(&self, serial: Serial) -> bool {
        self.lost.contains_key(&serial)
    }

    pub fn has_lost_any(&self) -> bool {
        !self.lost.is_empty()
    }

    pub fn lost(&self) -> Vec<FileName> {
        self.lost.values().map(|(name, _)| *name).collect()
    }

    pub fn kept_open(&self, serial: Serial) -> Option<Arc<dyn Handle>> {
        self.lost.get(&serial)?.1.clone()
    }

    /// Returns the descriptor, since closing it frees the file's blocks, and no lock should be held for that.
    #[must_use]
    pub fn forget(&mut self, serial: Serial) -> Option<Arc<dyn Handle>> {
        self.lost.remove(&serial)?.1
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_deletion_is_expected_once_and_only_where_it_will_be_heard_of() {
        let (mut losses, name) = (Losses::default(), FileName::parse("3-0-1").unwrap());
        losses.expect(name);
        assert!(!losses.was_expected(name));
        losses.note_watched(&name.directory());
        losses.expect(name);
        assert_eq!([losses.was_expected(name), losses.was_expected(name)], [true, false]);
    }
}
