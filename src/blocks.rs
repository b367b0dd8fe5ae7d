//! Sets of block numbers within a chunk.

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;
use std::ops::Range;

pub type Run = Range<u32>;

/// Kept as runs that rise, and neither touch nor are empty.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "SmallVec<Run, 2>")]
pub struct BlockSet(SmallVec<Run, 2>);

impl BlockSet {
    pub fn of(run: Run) -> BlockSet {
        let mut set = BlockSet::default();
        set.insert(run);
        set
    }

    pub fn runs(&self) -> impl Iterator<Item = Run> + Send + '_ {
        self.0.iter().cloned()
    }

    /// The runs, cut so that none is longer than `most`.
    pub fn pieces(&self, most: u32) -> Vec<Run> {
        let cut = |run: Run| run.clone().step_by(most as usize).map(move |start| start..run.end.min(start + most));
        self.runs().flat_map(cut).collect()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn count(&self) -> u32 {
        self.runs().map(|run| run.end - run.start).sum()
    }

    /// One past the highest block.
    pub fn end(&self) -> u32 {
        self.0.last().map_or(0, |run| run.end)
    }

    fn overlapping(&self, run: &Run) -> Range<usize> {
        let first = self.0.partition_point(|held| held.end <= run.start);
        first..if run.is_empty() { first } else { self.0.partition_point(|held| held.start < run.end) }
    }

    pub fn touches(&self, run: Run) -> bool {
        !self.overlapping(&run).is_empty()
    }

    /// The parts of `run` that are in the set.
    pub fn within(&self, run: Run) -> BlockSet {
        let clip = |held: &Run| held.start.max(run.start)..held.end.min(run.end);
        BlockSet(self.0[self.overlapping(&run)].iter().map(clip).collect())
    }

    /// The parts of `run` that are not in the set.
    pub fn gaps(&self, run: Run) -> BlockSet {
        BlockSet::of(run.clone()).without(&self.within(run))
    }

    pub fn insert(&mut self, run: Run) {
        if !run.is_empty() {
            let merged = self.overlapping(&(run.start.saturating_sub(1)..run.end.saturating_add(1)));
            let at = merged.start;
            let whole = self.0.drain(merged).fold(run, |run, held| run.start.min(held.start)..run.end.max(held.end));
            self.0.insert(at, whole);
        }
    }

    pub fn remove(&mut self, run: Run) {
        let cut = self.overlapping(&run);
        if !cut.is_empty() {
            let ends = [self.0[cut.start].start..run.start, run.end..self.0[cut.end - 1].end];
            self.0.splice(cut, ends.into_iter().filter(|end| !end.is_empty()));
        }
    }

    pub fn with(self, other: &BlockSet) -> BlockSet {
        if other.is_empty() { self } else { self.combine(other, |ours, theirs| ours || theirs) }
    }

    pub fn without(self, other: &BlockSet) -> BlockSet {
        if other.is_empty() { self } else { self.combine(other, |ours, theirs| ours && !theirs) }
    }

    pub fn and(&self, other: &BlockSet) -> BlockSet {
        self.combine(other, |ours, theirs| ours && theirs)
    }

    pub fn has_all(&self, run: Run) -> bool {
        run.is_empty()
            || self.0[self.overlapping(&run)].first().is_some_and(|it| it.start <= run.start && run.end <= it.end)
    }

    pub fn contains(&self, other: &BlockSet) -> bool {
        other.runs().all(|run| self.has_all(run))
    }

    /// The blocks for which `keep` holds, given whether each set has them. It takes one pass over the edges of both.
    fn combine(&self, other: &BlockSet, keep: impl Fn(bool, bool) -> bool) -> BlockSet {
        let edge = |set: &BlockSet, passed: usize| set.0.get(passed / 2).map(|run| [run.start, run.end][passed % 2]);
        let (mut runs, mut start, mut ours, mut theirs) = (SmallVec::new(), None, 0, 0);
        while let Some(at) = edge(self, ours).into_iter().chain(edge(other, theirs)).min() {
            ours += usize::from(edge(self, ours) == Some(at));
            theirs += usize::from(edge(other, theirs) == Some(at));
            match keep(ours % 2 == 1, theirs % 2 == 1) {
                true => _ = start.get_or_insert(at),
                false => runs.extend(start.take().map(|start| start..at)),
            }
        }
        BlockSet(runs)
    }
}

impl FromIterator<Run> for BlockSet {
    fn from_iter<I: IntoIterator<Item = Run>>(runs: I) -> BlockSet {
        let mut set = BlockSet::default();
        runs.into_iter().for_each(|run| set.insert(run));
        set
    }
}

/// Takes runs in any order, so that no stored bytes can break the type's rule.
impl From<SmallVec<Run, 2>> for BlockSet {
    fn from(runs: SmallVec<Run, 2>) -> BlockSet {
        runs.into_iter().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn agrees_with_a_plain_array() {
        let mut random = fastrand::Rng::with_seed(7);
        let (mut set, mut plain) = (BlockSet::default(), [false; 64]);
        for _ in 0..5000 {
            let start = random.u32(..64);
            let run = start..random.u32(start..=64.min(start + 12));
            let span = &mut plain[run.start as usize..run.end as usize];
            let held = span.iter().filter(|held| **held).count() as u32;
            assert_eq!((set.within(run.clone()).count(), set.touches(run.clone())), (held, held > 0));
            assert_eq!(set.gaps(run.clone()).count(), span.len() as u32 - held);
            let add = random.bool();
            span.fill(add);
            if add {
                set.insert(run)
            } else {
                set.remove(run)
            }
            assert!(set.runs().flatten().eq((0..64).filter(|block| plain[*block as usize])));
            assert!(set.0.windows(2).all(|pair| pair[0].end < pair[1].start));
        }
    }

    #[test]
    fn sets_combine_as_bits_do() {
        let set = |bits: u8| (0..8).filter(|bit| bits >> bit & 1 == 1).map(|bit| bit..bit + 1).collect::<BlockSet>();
        for (left, right) in (0..=u8::MAX).flat_map(|left| (0..=u8::MAX).step_by(5).map(move |right| (left, right))) {
            assert_eq!(set(left).with(&set(right)), set(left | right));
            assert_eq!(set(left).without(&set(right)), set(left & !right));
            assert_eq!(set(left).and(&set(right)), set(left & right));
            assert_eq!(set(left).contains(&set(right)), left & right == right);
        }
    }
}
