//! The blocks that one slot has from frozen chunks: where each is, and since when the slot has had it.

use super::records::or_default;
use crate::blocks::{BlockSet, Run};
use crate::disk::Geometry;
use crate::ids::{ChunkKey, Epoch};
use serde::{Deserialize, Serialize};

/// Sets of blocks, each under its own label. No set is empty, and no two have the same block.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Partition<L>(Vec<(L, BlockSet)>);

impl<L> Default for Partition<L> {
    fn default() -> Self {
        Partition(Vec::new())
    }
}

impl<L: Copy + PartialEq> Partition<L> {
    fn union(&self, counts: impl Fn(L) -> bool) -> BlockSet {
        self.0.iter().filter(|(label, _)| counts(*label)).fold(BlockSet::default(), |all, (_, part)| all.with(part))
    }

    fn filtered(&self, filter: impl Fn(&BlockSet) -> BlockSet) -> Self {
        let parts = self.0.iter().map(|(label, part)| (*label, filter(part)));
        Partition(parts.filter(|(_, part)| !part.is_empty()).collect())
    }

    /// `blocks` must be under no other label.
    fn add(&mut self, label: L, blocks: &BlockSet) {
        match self.0.iter_mut().find(|(known, _)| *known == label) {
            Some((_, part)) => *part = std::mem::take(part).with(blocks),
            None if blocks.is_empty() => {}
            None => self.0.push((label, blocks.clone())),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shares {
    chunks: Partition<ChunkKey>,
    /// A block that is not here was born in epoch 0.
    #[serde(deserialize_with = "or_default")]
    births: Partition<Epoch>,
}

impl Shares {
    pub fn of(chunk: ChunkKey, blocks: &BlockSet, born: Epoch) -> Shares {
        let mut shares = Shares::default();
        shares.chunks.add(chunk, blocks);
        shares.born_in(born)
    }

    /// The same blocks, as a slot has them that gets them all in one epoch.
    pub fn born_in(self, epoch: Epoch) -> Shares {
        let mut births = Partition::default();
        if epoch > Epoch(0) {
            births.add(epoch, &self.blocks());
        }
        Shares { births, ..self }
    }

    pub fn is_empty(&self) -> bool {
        self.chunks.0.is_empty()
    }

    pub(super) fn is_valid(&self, geometry: Geometry) -> bool {
        self.iter().all(|(_, blocks)| blocks.end() <= geometry.blocks())
    }

    /// Each chunk, with the blocks that come from it.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (ChunkKey, &BlockSet)> + Clone + Send {
        self.chunks.0.iter().map(|(chunk, blocks)| (*chunk, blocks))
    }

    pub fn from_chunk(&self, chunk: ChunkKey) -> Option<&BlockSet> {
        self.iter().find(|(known, _)| *known == chunk).map(|(_, blocks)| blocks)
    }

    pub fn blocks(&self) -> BlockSet {
        self.chunks.union(|_| true)
    }

    pub fn blocks_within(&self, run: Run) -> BlockSet {
        self.iter().fold(BlockSet::default(), |all, (_, blocks)| all.with(&blocks.within(run.clone())))
    }

    /// Those that were born before a snapshot was taken. With no snapshot, none.
    pub fn seen_by(&self, snapshot: Option<Epoch>) -> Shares {
        snapshot.map_or_else(Shares::default, |snapshot| self.without(&self.births.union(|born| born >= snapshot)))
    }

    pub fn only(&self, blocks: &BlockSet) -> Shares {
        self.filtered(|part| part.and(blocks))
    }

    pub fn without(&self, blocks: &BlockSet) -> Shares {
        self.filtered(|part| part.clone().without(blocks))
    }

    fn filtered(&self, filter: impl Fn(&BlockSet) -> BlockSet) -> Shares {
        Shares { chunks: self.chunks.filtered(&filter), births: self.births.filtered(&filter) }
    }

    /// With the blocks of `top` in the place of any that it had there.
    pub fn under(&self, top: &Shares) -> Shares {
        let mut both = self.without(&top.blocks());
        top.chunks.0.iter().for_each(|(chunk, blocks)| both.chunks.add(*chunk, blocks));
        top.births.0.iter().for_each(|(born, blocks)| both.births.add(*born, blocks));
        both
    }

    /// With some of its blocks in another chunk. They stay as old as they were.
    pub fn moved(&self, blocks: &BlockSet, to: ChunkKey) -> Shares {
        let mut chunks = self.chunks.filtered(|part| part.clone().without(blocks));
        chunks.add(to, &self.blocks().and(blocks));
        Shares { chunks, births: self.births.clone() }
    }

    /// With each birth put back to the epoch that `start` gives, so that the row need not tell apart what no snapshot does.
    pub fn coarsened(self, start: impl Fn(Epoch) -> Option<Epoch>) -> Shares {
        let mut births = Partition::default();
        for (born, blocks) in &self.births.0 {
            start(*born).inspect(|start| births.add(*start, blocks));
        }
        Shares { births, ..self }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ids::Ino;

    fn chunk(index: u64) -> ChunkKey {
        ChunkKey { ino: Ino(2), index }
    }

    /// Blocks 0 to 7 from the start, of which 2 and 3 were written again in epoch 4.
    fn overwritten() -> Shares {
        Shares::of(chunk(0), &BlockSet::of(0..8), Epoch(0)).under(&Shares::of(chunk(1), &BlockSet::of(2..4), Epoch(4)))
    }

    #[test]
    fn a_snapshot_sees_only_the_blocks_that_are_older() {
        let seen = |snapshot: Option<u32>| overwritten().seen_by(snapshot.map(Epoch)).blocks();
        assert_eq!(seen(Some(4)), [0..2, 4..8].into_iter().collect());
        assert_eq!([seen(Some(5)), seen(None)], [BlockSet::of(0..8), BlockSet::default()]);
    }

    #[test]
    fn blocks_that_move_keep_their_age() {
        let merged = overwritten().moved(&BlockSet::of(0..20), chunk(2));
        assert_eq!(merged.iter().collect::<Vec<_>>(), [(chunk(2), &BlockSet::of(0..8))]);
        assert_eq!(merged.seen_by(Some(Epoch(4))).blocks(), overwritten().seen_by(Some(Epoch(4))).blocks());
    }

    #[test]
    fn births_that_no_snapshot_tells_apart_become_one() {
        assert_eq!(overwritten().coarsened(|_| None), overwritten().born_in(Epoch(0)));
        assert_eq!(overwritten().coarsened(|_| Some(Epoch(3))).seen_by(Some(Epoch(3))).blocks().count(), 6);
    }
}
