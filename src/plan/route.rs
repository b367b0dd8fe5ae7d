//! Levels through other disks, where groups bar every direct move: A gives to B, and B gives another chunk to C.

use super::draft::{Draft, Shelf};
use super::pass::{Pass, Spend};
use super::rules::Hop;
use crate::ids::DiskId;
use std::collections::{BTreeMap, VecDeque};

/// How many of each disk's lots a search tries. A search may visit every disk, so it sees fewer than a direct one.
const WINDOW: usize = 48;

/// Finds and takes one route. Returns whether there was one.
pub fn relay(draft: &mut Draft, pass: Pass) -> bool {
    let mut unreached: Vec<_> =
        draft.sites[pass.site].ranking.iter().copied().filter(|&disk| draft[disk].takes).collect();
    for source in pass.givers(draft) {
        // Disks that a failed search from a fuller disk has reached lead nowhere, so they are not searched again.
        let Some(place) = unreached.iter().position(|&disk| disk == source) else { continue };
        unreached.remove(place);
        if let Some(steps) = search(draft, pass, source, &mut unreached) {
            steps.into_iter().for_each(|(hop, chunks)| draft.hop(hop, chunks));
            return true;
        }
    }
    false
}

/// Breadth first, with free hops ahead of the others, so that the route found adds the least to copy.
fn search(draft: &mut Draft, pass: Pass, source: DiskId, unreached: &mut Vec<DiskId>) -> Option<Vec<(Hop, u64)>> {
    let mut arrivals = BTreeMap::new();
    let mut queue = VecDeque::from([(source, true)]);
    while let Some((from, only_free)) = queue.pop_front() {
        if only_free && pass.spend != Spend::Nothing {
            queue.push_back((from, false));
        }
        let shelves: &[_] = if only_free { &[Shelf::Moving] } else { &[Shelf::Resting, Shelf::Moving] };
        for &shelf in shelves {
            let found = draft.find_lot(from, shelf, WINDOW, |draft, lot| {
                let hop = |to| Hop { lot, from, to };
                let open = |to: &mut DiskId| draft.allows(hop(*to)) && (!only_free || draft.is_free(hop(*to)));
                unreached.extract_if(.., open).find_map(|to| {
                    arrivals.insert(to, hop(to));
                    if draft[to].gives {
                        queue.push_front((to, true));
                    }
                    let backwards = std::iter::successors(Some(hop(to)), |hop| arrivals.get(&hop.from).copied());
                    measure(draft, pass, &backwards.collect::<Vec<_>>())
                })
            });
            if found.is_some() {
                return found;
            }
        }
    }
    None
}

/// The chunks to move on each hop of a route, given last hop first, if that leaves the disks more level.
fn measure(draft: &Draft, pass: Pass, route: &[Hop]) -> Option<Vec<(Hop, u64)>> {
    let (last, first) = (route.first()?, route.last()?);
    let largest = route.iter().map(|hop| draft.size(hop.lot)).fold(0.0, f64::max);
    let mut bytes = pass.worthwhile(draft, first.from, last.to, largest) as f64 * largest;
    for (at, &hop) in route.iter().enumerate() {
        if route[..at].iter().any(|later| later.lot == hop.lot) {
            return None;
        }
        // A disk needs no room for a copy that takes the place of another that it was to get.
        let cancels =
            |next: &Hop| !draft.origin(next.lot).contains(&hop.to) && draft.size(next.lot) == draft.size(hop.lot);
        let exchanged = route[..at].last().is_some_and(cancels);
        let most = if exchanged { draft.chunks(hop.lot) } else { draft.most_chunks(hop) };
        bytes = bytes.min(most as f64 * draft.size(hop.lot));
    }
    if bytes < largest {
        return None;
    }
    let chunks = |hop: Hop| ((bytes / draft.size(hop.lot)).round() as u64).min(draft.chunks(hop.lot));
    let (mut strain, mut passed_on) = (0.0, 0.0);
    for &hop in route {
        let arriving = chunks(hop) as f64 * draft.size(hop.lot);
        strain += draft[hop.to].gauge.added_imbalance(arriving - passed_on);
        passed_on = arriving;
    }
    let giver = draft[first.from].gauge;
    let gain = -(strain + giver.added_imbalance(-passed_on));
    (gain > 1e-3 * largest * largest / giver.capacity).then(|| route.iter().map(|&hop| (hop, chunks(hop))).collect())
}
