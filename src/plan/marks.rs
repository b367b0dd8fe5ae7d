//! Moves that the operator forces by marking disks, whatever their usage.

use super::draft::{Draft, Shelf, WINDOW};
use super::rules::Hop;
use super::{Standing, Urgency};
use crate::ids::DiskId;
use crate::report::Direction;

/// The most that one step changes a disk's usage by, so that the unmarked disks stay level.
const STEP: f64 = 0.001;

/// Sources drain to the other disks of their subcluster, and destinations pull from them. Where a subcluster has both,
/// only the marked disks are paired.
pub fn obey(draft: &mut Draft) {
    for site in 0..draft.sites.len() {
        let active = |disk: &DiskId| draft[*disk].standing == Standing::Active;
        let marked =
            |mark| draft.sites[site].ranking.iter().copied().filter(active).any(|disk| draft[disk].mark == mark);
        let (giving, taking) = match (marked(Direction::Source), marked(Direction::Destination)) {
            (false, false) => continue,
            (true, false) => (Direction::Source, Direction::Normal),
            (false, true) => (Direction::Normal, Direction::Destination),
            (true, true) => (Direction::Source, Direction::Destination),
        };
        for disk in draft.sites[site].ranking.clone() {
            let node = &mut draft[disk];
            node.gives = node.standing == Standing::Active && node.mark == giving;
            node.takes = node.standing == Standing::Active && node.mark == taking;
        }
        while let Some(&fullest) = draft.sites[site].ranking.iter().rfind(|&&disk| draft[disk].gives) {
            draft[fullest].gives =
                give(draft, fullest, site) || (taking == Direction::Normal && export(draft, fullest, site));
        }
    }
}

fn give(draft: &mut Draft, from: DiskId, site: usize) -> bool {
    let pick = |draft: &Draft, lot| {
        let mut hops = draft.sites[site].ranking.iter().filter(|&&to| draft[to].takes).map(|&to| Hop { lot, from, to });
        hops.find(|&hop| draft.allows(hop) && draft.most_chunks(hop) > 0)
    };
    let shelves = [Shelf::Moving, Shelf::Resting];
    let Some(hop) = shelves.into_iter().find_map(|shelf| draft.find_lot(from, shelf, usize::MAX, pick)) else {
        return false;
    };
    let step = STEP * draft[from].gauge.capacity.min(draft[hop.to].gauge.capacity);
    let chunks = step.max(draft.least_step(hop.lot)) / draft.size(hop.lot);
    draft.hop(hop, (chunks as u64).clamp(1, draft.most_chunks(hop)));
    true
}

/// What no sibling can take from a source goes, with all its copies, to another subcluster.
fn export(draft: &mut Draft, from: DiskId, site: usize) -> bool {
    let hosts: Vec<_> = draft.hosts().into_iter().filter(|&host| host != site).collect();
    let found = draft.find_lot(from, Shelf::Resting, WINDOW, |draft, lot| {
        let mut open = hosts.iter().filter(|_| draft.all_active(draft.disks(lot)));
        Some((lot, open.find_map(|&host| draft.home_in(lot, draft.disks(lot), host, Urgency::Rebalance))?))
    });
    let Some((lot, to)) = found else { return false };
    let step = (STEP * draft[from].gauge.capacity).max(draft.least_step(lot));
    draft.send_about(lot, step, to, Urgency::Rebalance);
    true
}
