//! One chunk-sized piece of a file: its own chunk, which takes all writes, laid over the frozen chunks that it shares.

use crate::blocks::{BlockSet, Run};
use crate::ids::SlotId;
use crate::meta::Mapping;
use crate::store::Chunk;
use std::sync::Arc;

/// A frozen chunk, and the blocks that a slot has from it.
#[derive(Clone)]
pub(super) struct Share {
    pub chunk: Arc<Chunk>,
    pub blocks: BlockSet,
}

#[derive(Clone)]
pub(super) struct Slot {
    pub id: SlotId,
    /// It may be blank. A block that it has hides the same block of any share, from the moment that it is written.
    pub own: Arc<Chunk>,
    pub shares: Vec<Share>,
    /// The generation in its row, if it has a row. That is `own`'s, unless that one is frozen.
    pub logged: Option<u16>,
}

impl Slot {
    fn shared(&self) -> BlockSet {
        self.shares.iter().flat_map(|share| share.blocks.runs()).collect()
    }

    /// Those that hold data.
    pub fn blocks(&self) -> BlockSet {
        self.own.blocks().with(&self.shared())
    }

    /// How many blocks it occupies: now, and in the records.
    pub fn count(&self) -> [u64; 2] {
        let shared = self.shared();
        self.own.occupied().map(|own| own.with(&shared).count().into())
    }

    /// How many blocks of `run` it has only from its shares. Writing those does not add to what the file occupies.
    pub fn count_shared(&self, run: Run) -> u32 {
        if self.shares.is_empty() { 0 } else { self.shared().within(run).without(&self.own.occupied()[0]).count() }
    }

    pub fn is_own_blank(&self) -> bool {
        self.own.occupied()[0].is_empty()
    }

    /// Blank, and with no record either. A crash can leave one that lists no block.
    pub fn is_own_unused(&self) -> bool {
        self.is_own_blank() && self.own.record().is_none()
    }

    /// Its shares, less some blocks.
    pub fn shares_without(&self, blocks: &BlockSet) -> Vec<Share> {
        let rest = |share: &Share| Share { chunk: share.chunk.clone(), blocks: share.blocks.clone().without(blocks) };
        self.shares.iter().map(rest).filter(|share| !share.blocks.is_empty()).collect()
    }

    /// What it has from a frozen chunk.
    pub fn share_of(&self, chunk: &Chunk) -> Option<&BlockSet> {
        self.shares.iter().find(|share| share.chunk.key == chunk.key).map(|share| &share.blocks)
    }

    pub fn mapping(&self) -> Mapping {
        let shares = self.shares.iter().map(|share| (share.chunk.key, share.blocks.clone())).collect();
        Mapping { generation: self.own.key.generation(), shares }
    }

    /// Where to read each part of `run`, in order. `None` stands for its own chunk, which also gives the holes.
    pub fn sources(&self, run: Run) -> Vec<(Run, Option<&Arc<Chunk>>)> {
        let parts = partition(run, &self.own.blocks(), self.shares.iter().map(|share| &share.blocks));
        parts.into_iter().map(|(run, share)| (run, share.map(|number| &self.shares[number].chunk))).collect()
    }
}

/// Cuts `run` into parts, each with the number of the share that gives it, if one does.
fn partition<'a>(run: Run, own: &BlockSet, shares: impl Iterator<Item = &'a BlockSet>) -> Vec<(Run, Option<usize>)> {
    let (mut parts, mut rest) = (Vec::new(), BlockSet::of(run.clone()));
    let own = own.within(run.clone());
    for (number, share) in shares.enumerate() {
        let given = share.within(run.clone()).without(&own).and(&rest);
        parts.extend(given.runs().map(|run| (run, Some(number))));
        rest = rest.without(&given);
    }
    parts.extend(rest.runs().map(|run| (run, None)));
    parts.sort_by_key(|(run, _)| run.start);
    parts
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_own_chunk_hides_the_shares_and_gives_the_holes() {
        let shares = [BlockSet::of(0..6), BlockSet::of(8..12)];
        let parts = partition(1..10, &BlockSet::of(2..4), shares.iter());
        assert_eq!(parts, [(1..2, Some(0)), (2..4, None), (4..6, Some(0)), (6..8, None), (8..10, Some(1))]);
    }

    #[test]
    fn shares_that_overlap_on_a_disk_still_give_each_block_once() {
        let shares = [BlockSet::of(0..4), BlockSet::of(2..6)];
        assert_eq!(partition(0..6, &BlockSet::default(), shares.iter()), [(0..4, Some(0)), (4..6, Some(1))]);
    }
}
