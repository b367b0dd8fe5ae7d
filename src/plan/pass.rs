//! One pass of levelling: which disks give in it, and how much at a time, whether directly or along a route.

use super::draft::Draft;
use super::gauge::whole_chunks;
use crate::ids::DiskId;

/// A disk gives its excess in about this many parts at a time, each from another class.
const PARTS: u64 = 8;

#[derive(Clone, Copy, PartialEq)]
pub enum Spend {
    /// Only revise moves that the draft has already.
    Nothing,
    /// Add moves that would narrow a gap even if they were `slack` of the largest chunks.
    Moves { slack: f64 },
}

#[derive(Clone, Copy)]
pub struct Pass {
    pub site: usize,
    pub spend: Spend,
    /// Only from disks a whole chunk over their targets to disks a whole chunk under, so that none does both.
    pub bulk: bool,
}

impl Pass {
    /// Fullest first.
    pub fn givers(self, draft: &Draft) -> Vec<DiskId> {
        let ranking = draft.sites[self.site].ranking.iter().rev().copied();
        ranking.filter(|&disk| draft[disk].gives && (!self.bulk || draft[disk].excess() > 0.0)).collect()
    }

    /// How many chunks of `size` one disk should give another in one step.
    pub fn worthwhile(self, draft: &Draft, from: DiskId, to: DiskId, size: f64) -> u64 {
        let (giver, taker) = (&draft[from], &draft[to]);
        let least = if let Spend::Moves { slack } = self.spend { slack * draft.largest_chunk } else { size };
        if !giver.gauge.narrows(taker.gauge, least) {
            return 0;
        }
        let (excess, shortage, surplus) = (giver.excess(), -taker.excess(), giver.gauge.surplus_over(taker.gauge));
        if self.bulk {
            let part = whole_chunks(excess, size).div_ceil(PARTS);
            return part.min(whole_chunks(shortage, size)).min(whole_chunks(surplus, size).max(1));
        }
        // A disk that is well past its target shows that the targets are out of reach. Then only the gap limits the
        // amount.
        let bounds = [excess, shortage].into_iter().filter(|&bytes| bytes > -size);
        whole_chunks(bounds.fold(surplus, f64::min), size).max(whole_chunks(surplus, size) >> 10).max(1)
    }
}
