//! Which snapshots there are, and which of them see a version of a row or of a block.
//!
//! A version is *born* in the epoch in which it is written, and *dies* in the one in which it is replaced or deleted. The
//! snapshots that were taken in between see it.

use crate::ids::Epoch;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Timeline {
    now: Epoch,
    /// In rising order.
    snapshots: Vec<Epoch>,
}

impl Timeline {
    pub fn new(now: Epoch, snapshots: impl IntoIterator<Item = Epoch>) -> Timeline {
        let mut snapshots = Vec::from_iter(snapshots);
        snapshots.sort_unstable();
        Timeline { now: snapshots.last().map_or(now, |last| now.max(*last)), snapshots }
    }

    pub fn now(&self) -> Epoch {
        self.now
    }

    /// Whether the pool has ever had a snapshot.
    pub fn has_begun(&self) -> bool {
        self.now > Epoch(0)
    }

    pub fn has(&self, snapshot: Epoch) -> bool {
        self.snapshots.binary_search(&snapshot).is_ok()
    }

    pub fn without(&self, deleted: &[Epoch]) -> Timeline {
        Timeline::new(self.now, self.snapshots.iter().copied().filter(|snapshot| !deleted.contains(snapshot)))
    }

    /// The last snapshot that was taken before `epoch` ended.
    pub fn latest_by(&self, epoch: Epoch) -> Option<Epoch> {
        self.snapshots[..self.snapshots.partition_point(|snapshot| *snapshot <= epoch)].last().copied()
    }

    pub fn next_after(&self, epoch: Epoch) -> Option<Epoch> {
        self.snapshots.get(self.snapshots.partition_point(|snapshot| *snapshot <= epoch)).copied()
    }

    pub fn sees(&self, born: Epoch, died: Epoch) -> bool {
        self.latest_by(died).is_some_and(|snapshot| born < snapshot)
    }

    /// For a version that is still live.
    pub fn sees_live(&self, born: Epoch) -> bool {
        self.sees(born, self.now)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_version_is_seen_by_the_snapshots_between_its_birth_and_its_death() {
        let timeline = Timeline::new(Epoch(7), [Epoch(5), Epoch(2)]);
        let sees = |timeline: &Timeline, born, died| timeline.sees(Epoch(born), Epoch(died));
        assert!(sees(&timeline, 1, 2) && sees(&timeline, 4, 5) && sees(&timeline, 0, 7));
        assert!(!sees(&timeline, 0, 1) && !sees(&timeline, 2, 4) && !sees(&timeline, 5, 7));
        assert!(!sees(&timeline.without(&[Epoch(5)]), 4, 5) && sees(&timeline.without(&[Epoch(5)]), 1, 5));
        assert_eq!([1, 2, 5].map(|epoch| timeline.next_after(Epoch(epoch))), [Some(Epoch(2)), Some(Epoch(5)), None]);
    }

    #[test]
    fn the_present_is_never_before_a_snapshot() {
        assert_eq!(Timeline::new(Epoch(0), [Epoch(3)]).now(), Epoch(3));
    }
}
