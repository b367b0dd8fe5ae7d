//! Levels the disks of one subcluster, a copy at a time.

use super::draft::{Draft, Shelf, WINDOW};
use super::gauge::whole_chunks;
use super::pass::{Pass, Spend};
use super::route;
use super::rules::Hop;
use crate::ids::DiskId;

/// Free revisions go before new moves, and bulk before the last few chunks. That order keeps the moves fewest.
pub fn level(draft: &mut Draft, site: usize, spend: Spend) {
    for bulk in [true, false] {
        let free = Pass { site, spend: Spend::Nothing, bulk };
        free.run(draft);
        if spend != Spend::Nothing {
            Pass { spend, ..free }.run(draft);
        }
    }
}

impl Pass {
    fn run(self, draft: &mut Draft) {
        loop {
            let mut givers = self.givers(draft);
            let mut moved = false;
            while !givers.is_empty() {
                givers.retain(|&from| self.give(draft, from));
                moved |= !givers.is_empty();
            }
            if !moved && !route::relay(draft, self) {
                return;
            }
        }
    }

    /// Makes one hop from a disk, to the emptiest that can take it.
    fn give(self, draft: &mut Draft, from: DiskId) -> bool {
        let searches: &[_] = match self.spend {
            Spend::Nothing => &[(Shelf::Moving, true)],
            Spend::Moves { .. } if self.bulk => &[(Shelf::Resting, false), (Shelf::Moving, false)],
            Spend::Moves { .. } => &[(Shelf::Moving, true), (Shelf::Resting, false), (Shelf::Moving, false)],
        };
        let found = searches.iter().find_map(|&(shelf, only_free)| {
            draft.find_lot(from, shelf, WINDOW, |draft, lot| {
                let (giver, size) = (&draft[from], draft.size(lot));
                if self.bulk && whole_chunks(giver.excess(), size) == 0 {
                    return None;
                }
                let below = giver.gauge.usage() - size / giver.gauge.capacity / 2.0;
                let emptier = draft.sites[self.site].ranking.iter().take_while(|&&to| draft[to].gauge.usage() < below);
                let wanting = emptier.filter(|&&to| draft[to].takes && (!self.bulk || draft[to].excess() < 0.0));
                let hops = wanting.map(|&to| Hop { lot, from, to });
                hops.filter(|&hop| draft.allows(hop) && (!only_free || draft.is_free(hop))).find_map(|hop| {
                    let chunks = self.worthwhile(draft, from, hop.to, size).min(draft.most_chunks(hop));
                    (chunks > 0).then_some((hop, chunks))
                })
            })
        });
        found.map(|(hop, chunks)| draft.hop(hop, chunks)).is_some()
    }
}
