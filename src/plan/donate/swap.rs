//! Improves on the greedy choice of gifts, whose last picks can leave a donor a chunk or two from level.
//!
//! Exchanging a gift for a chunk that was to stay costs nothing, while a corrective move would.

use super::is_donable;
use crate::plan::draft::{Draft, Lot, Shelf, WINDOW};
use crate::plan::{Urgency, difference};
use std::collections::{BTreeMap, BTreeSet};

/// Exchanges that gain nothing, tried in the hope that they open the way to one that does.
const MOST_SIDESTEPS: usize = 64;
const MOST_EXCHANGES: usize = 512;
/// Pairs of a gift and a kept lot to weigh, over all donors. Past it, corrective moves do the rest.
const BUDGET: usize = 20_000_000;

pub fn reconsider(draft: &mut Draft, donors: &BTreeSet<usize>) {
    let mut gifts = BTreeMap::<usize, Vec<Lot>>::new();
    for lot in draft.lots().filter(|&lot| !draft.is_resting(lot) && draft.urgency(lot) == Urgency::Rebalance) {
        let (origin, to) = (draft.origin(lot), draft.disks(lot));
        let donor = draft[origin[0]].site;
        let left_whole = !draft.spans_sites(origin) && draft.count_in_site(to, donor) == 0;
        if left_whole && donors.contains(&donor) && draft.sites[donor].steady {
            gifts.entry(donor).or_default().push(lot);
        }
    }
    for (donor, gifts) in gifts {
        improve(draft, donor, gifts, BUDGET / donors.len());
    }
}

fn improve(draft: &mut Draft, donor: usize, mut gifts: Vec<Lot>, mut budget: usize) {
    let mut random = fastrand::Rng::with_seed(0);
    let mut sidesteps = 0;
    for _ in 0..MOST_EXCHANGES {
        gifts.retain(|&gift| draft.chunks(gift) > 0);
        if sidesteps == MOST_SIDESTEPS || gifts.first().is_none_or(|&gift| is_level(draft, donor, draft.size(gift))) {
            return;
        }
        let mut kept = kept_lots(draft, donor);
        random.shuffle(&mut kept);
        random.shuffle(&mut gifts);
        let (some_gifts, kept) = (&gifts[..gifts.len().min(WINDOW)], &kept[..kept.len().min(WINDOW)]);
        let Some(left) = budget.checked_sub(some_gifts.len() * kept.len()) else { return };
        budget = left;
        let pairs = some_gifts.iter().flat_map(|&gift| kept.iter().map(move |&other| (gift, other)));
        let weighed = pairs.filter_map(|(gift, other)| Some((added_imbalance(draft, gift, other)?, gift, other)));
        let Some((strain @ ..=0, gift, other)) = weighed.min_by_key(|(strain, ..)| *strain) else { return };
        sidesteps += usize::from(strain == 0);
        let to = draft.disks(gift).clone();
        draft.send(gift, 1, draft.origin(gift).clone(), Urgency::Rebalance);
        gifts.push(draft.send(other, 1, to, Urgency::Rebalance));
    }
}

fn kept_lots(draft: &mut Draft, donor: usize) -> Vec<Lot> {
    let mut kept = BTreeSet::new();
    for disk in draft.sites[donor].ranking.clone() {
        draft.find_lot(disk, Shelf::Resting, WINDOW, |draft, lot| {
            kept.extend(is_donable(draft, lot).then_some(lot));
            None::<()>
        });
    }
    kept.into_iter().collect()
}

/// Whether no chunk of `size` would narrow the gap between the site's extremes.
fn is_level(draft: &Draft, site: usize, size: f64) -> bool {
    let ranking = &draft.sites[site].ranking;
    ranking
        .last()
        .zip(ranking.first())
        .is_none_or(|(&top, &bottom)| !draft[top].gauge.narrows(draft[bottom].gauge, size))
}

/// What giving a chunk of `other` in place of one of `gift` does to the donor, in thousandths of what one chunk too
/// many does to a disk. Only like chunks are exchanged, so that the taker is not affected.
fn added_imbalance(draft: &Draft, gift: Lot, other: Lot) -> Option<i64> {
    let (returning, leaving, size) = (draft.origin(gift), draft.origin(other), draft.size(gift));
    if returning == leaving || returning.len() != leaving.len() || draft.size(other) != size {
        return None;
    }
    let gained: f64 = difference(returning, leaving).map(|disk| draft[disk].gauge.added_imbalance(size)).sum();
    let lost: f64 = difference(leaving, returning).map(|disk| draft[disk].gauge.added_imbalance(-size)).sum();
    Some(((gained + lost) * draft[returning[0]].gauge.capacity / (size * size) * 1000.0).round() as i64)
}
