//! One chunk-sized piece of a file: its own chunk, which takes all writes, laid over the frozen chunks that it shares.

use crate::blocks::{BlockSet, Run};
use crate::ids::{ChunkKey, SlotId};
use crate::meta::Shares;
use crate::store::Chunk;
use std::sync::Arc;

#[derive(Clone)]
pub(super) struct Slot {
    pub id: SlotId,
    /// It may be blank, and in a snapshot always is. A block that it has hides the same block of any share, from the
    /// moment that it is written.
    pub own: Arc<Chunk>,
    pub shares: Arc<Shares>,
    /// The generation in its row, if it has a row. That is `own`'s, unless that one is frozen.
    pub logged: Option<u16>,
}

impl Slot {
    /// Those that hold data.
    pub fn blocks(&self) -> BlockSet {
        self.own.blocks().with(&self.shares.blocks())
    }

    /// How many blocks it occupies: now, and in the records.
    pub fn count(&self) -> [u64; 2] {
        let shared = self.shares.blocks();
        self.own.occupied().map(|own| own.with(&shared).count().into())
    }

    /// How many blocks of `run` it has only from its shares. Writing those does not add to what the file occupies.
    pub fn count_shared(&self, run: Run) -> u32 {
        let shared = self.shares.blocks_within(run);
        if shared.is_empty() { 0 } else { shared.without(&self.own.occupied()[0]).count() }
    }

    /// The blocks that `fallocate` has promised it, and that it has not used.
    pub fn reservation(&self) -> BlockSet {
        let [occupied, _] = self.own.occupied();
        occupied.without(&self.own.blocks())
    }

    pub fn is_own_blank(&self) -> bool {
        self.own.occupied()[0].is_empty()
    }

    /// Blank, and with no record either. A crash can leave one that lists no block.
    pub fn is_own_unused(&self) -> bool {
        self.is_own_blank() && self.own.record().is_none()
    }

    /// Where all its blocks are, as if its own chunk were one more share.
    pub fn layers(&self) -> Shares {
        self.shares.under(&Shares::of(self.own.key, &self.own.blocks(), self.own.born().unwrap_or_default()))
    }

    /// Where to read each part of `run`, in order. `None` stands for its own chunk, which also gives the holes.
    pub fn sources(&self, run: Run) -> Vec<(Run, Option<ChunkKey>)> {
        partition(run, &self.own.blocks(), self.shares.iter())
    }
}

/// Cuts `run` into parts, each with the share that gives it, if one does.
fn partition<'a, K: Copy>(
    run: Run,
    own: &BlockSet,
    shares: impl Iterator<Item = (K, &'a BlockSet)>,
) -> Vec<(Run, Option<K>)> {
    let (mut parts, mut rest) = (Vec::new(), BlockSet::of(run.clone()));
    let own = own.within(run.clone());
    for (key, share) in shares.filter(|(_, share)| share.touches(run.clone())) {
        let given = share.within(run.clone()).without(&own).and(&rest);
        parts.extend(given.runs().map(|run| (run, Some(key))));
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
        let parts = partition(1..10, &BlockSet::of(2..4), shares.iter().enumerate());
        assert_eq!(parts, [(1..2, Some(0)), (2..4, None), (4..6, Some(0)), (6..8, None), (8..10, Some(1))]);
    }

    #[test]
    fn shares_that_overlap_on_a_disk_still_give_each_block_once() {
        let shares = [BlockSet::of(0..4), BlockSet::of(2..6)];
        assert_eq!(
            partition(0..6, &BlockSet::default(), shares.iter().enumerate()),
            [(0..4, Some(0)), (4..6, Some(1))]
        );
    }
}
