//! The parts of the table that no replica could supply, until the rest has been made to fit together without them.
//!
//! A key there may have had a row, so reading it fails. Taking it for absent would turn a file's data into zeros.

use super::Key;
use super::refill::could_refill;
use super::tables::GAPS;
use super::tables::{COUNTERS, INODES, TALLIES};
use crate::ids::Ino;
use bytes::Bytes;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Gap {
    /// The first key and the last.
    Keys(Key, Key),
    /// Frames of the log, which may have changed any row.
    Frames,
}

#[derive(Clone, Debug, Default)]
pub struct Lost(Vec<Gap>);

impl Lost {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    /// Returns whether it is new.
    pub(super) fn add(&mut self, gap: Gap) -> bool {
        let is_new = match &gap {
            Gap::Keys(from, to) => !self.ranges().any(|(first, last)| first <= from && to <= last),
            Gap::Frames => !self.has_frames(),
        };
        self.0.extend(is_new.then_some(gap));
        is_new
    }

    pub fn has_frames(&self) -> bool {
        self.0.contains(&Gap::Frames)
    }

    /// Whether an older store could help, and the pool can be used until one comes. A gap is safe to leave, since
    /// reading it fails, unless it has the root or the counts of inodes and chunks.
    pub fn can_wait(&self) -> bool {
        let touches = |prefix: Key| self.touches(&prefix, &prefix, None);
        could_refill(self)
            && !self.has_frames()
            && ![COUNTERS.prefix(), TALLIES.prefix(), INODES.key(&Ino::ROOT)].into_iter().any(touches)
    }

    pub(super) fn ranges(&self) -> impl Iterator<Item = (&Key, &Key)> {
        self.0.iter().filter_map(|gap| if let Gap::Keys(first, last) = gap { Some((first, last)) } else { None })
    }

    pub(super) fn covers(&self, key: &Key) -> bool {
        self.ranges().any(|(first, last)| first <= key && key <= last)
    }

    /// Whether a key that starts with `prefix` may be lost, from `from` up to but not including `to`.
    pub(super) fn touches(&self, prefix: &Key, from: &Key, to: Option<&Key>) -> bool {
        self.ranges().any(|(first, last)| {
            let start = first.max(from);
            start <= last && start.as_slice().starts_with(prefix.as_slice()) && to.is_none_or(|to| start < to)
        })
    }

    /// As the table keeps them across mounts.
    pub(super) fn rows(&self) -> impl Iterator<Item = (Key, Option<Bytes>)> {
        (0..).zip(&self.0).map(|(number, gap)| GAPS.row(&number, gap)).map(|(key, value)| (key, Some(value)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ids::{ChunkKey, Ino};
    use crate::meta::{CHUNKS, KeyPart};

    #[test]
    fn a_scan_is_spoilt_only_where_it_would_pass_through_a_gap() {
        let chunk = |ino, index| CHUNKS.key(&ChunkKey { ino: Ino(ino), index });
        let file = |ino| Ino(ino).append_to(CHUNKS.prefix());
        let lost = Lost(vec![Gap::Frames, Gap::Keys(chunk(5, 3), chunk(7, 1))]);
        let whole_file = |ino| lost.touches(&file(ino), &file(ino), None);
        assert_eq!([4, 5, 6, 7, 8].map(whole_file), [false, true, true, true, false]);
        assert!(!lost.touches(&file(5), &chunk(5, 0), Some(&chunk(5, 3))));
        assert!(!lost.touches(&file(7), &chunk(7, 2), None));
        assert!(lost.covers(&chunk(6, 9)) && !lost.covers(&chunk(5, 2)));
    }
}
