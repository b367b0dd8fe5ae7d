//! Levels the subclusters with each other, by moving whole chunks that leave their donors level.

use super::draft::{Draft, Lot, Shelf, WINDOW};
use super::gauge::{FULL, Gauge};
use super::rounds::{LEAST_CAPACITY, LEAST_CHUNKS};
use super::{DiskSet, Round, Urgency};
use crate::ids::DiskId;
use fastrand::Rng;
use std::collections::BTreeSet;

mod swap;

/// A step moves this fraction of a disk's share of what its subcluster has left to give or to take.
const STEP: f64 = 0.5;

/// Moves chunks wherever that narrows the gap between two subclusters, widest gap first. A subcluster with a disk that
/// is out, marked or missing takes no part, since its chunks would only have to come back, unless it has a full disk to
/// relieve. A forming subcluster takes chunks and gives none.
pub fn donate(draft: &mut Draft, round: Round) {
    let nodes = |site: usize| draft.sites[site].ranking.iter().map(|&disk| &draft[disk]);
    let exact = round == Round::Exact;
    let mut hosts = draft.hosts();
    hosts.retain(|&site| exact || draft.sites[site].gauge.capacity >= LEAST_CAPACITY);
    let counts = |site| exact || nodes(site).map(|node| node.chunks).fold(0, u64::saturating_add) > LEAST_CHUNKS;
    let willing = |site: usize| draft.sites[site].steady || nodes(site).any(|node| node.gauge.usage() >= FULL);
    let takers: Vec<_> = hosts.iter().copied().filter(|&site| draft.sites[site].steady).collect();
    let mut donors: Vec<_> =
        hosts.iter().copied().filter(|&site| counts(site) && willing(site) && !draft.sites[site].forming).collect();
    hosts.retain(|site| takers.contains(site) || donors.contains(site));
    let level = Gauge::total(hosts.iter().map(|&site| draft.sites[site].gauge)).usage();

    let (mut gave, mut random) = (BTreeSet::new(), Rng::with_seed(0));
    let usage = |draft: &Draft, site: usize| draft.sites[site].gauge.usage();
    while let Some(donor) = donors.iter().copied().max_by(|&a, &b| usage(draft, a).total_cmp(&usage(draft, b))) {
        let mut emptier: Vec<_> =
            takers.iter().copied().filter(|&site| usage(draft, site) < usage(draft, donor)).collect();
        emptier.sort_by(|&a, &b| usage(draft, a).total_cmp(&usage(draft, b)));
        if emptier.into_iter().any(|taker| give(draft, donor, taker, level, &mut random)) {
            gave.insert(donor);
        } else {
            donors.retain(|&site| site != donor);
        }
    }
    swap::reconsider(draft, &gave);
}

/// Whether `lot` may leave its subcluster.
fn is_donable(draft: &Draft, lot: Lot) -> bool {
    draft.all_active(draft.disks(lot)) && !draft.spans_sites(draft.disks(lot))
}

fn give(draft: &mut Draft, donor: usize, taker: usize, level: f64, random: &mut Rng) -> bool {
    if draft.sites[taker].allowance <= 0.0 {
        return false;
    }
    let fullest_first: Vec<_> = draft.sites[donor].ranking.iter().rev().copied().collect();
    let Some((lot, to)) = fullest_first.iter().find_map(|&disk| best_gift(draft, disk, taker)) else { return false };
    let (from, into) = (draft.sites[donor].gauge, draft.sites[taker].gauge);
    let (excess, shortage) = (from.used - level * from.capacity, level * into.capacity - into.used);
    // Sites without room can make the level unreachable. Once it is passed, only the gap between the two sites sets the
    // amount.
    let bounds = [excess, shortage].into_iter().filter(|&bytes| bytes > -draft.size(lot) * to.len() as f64);
    let bytes = bounds.fold(from.surplus_over(into).min(draft.sites[taker].allowance), f64::min) * STEP
        / fullest_first.len().max(to.len()) as f64;
    let to = mixed_home(draft, lot, taker, level, bytes, random).unwrap_or(to);
    draft.send_about(lot, bytes, to, Urgency::Rebalance);
    draft.sites[taker].allowance -= draft.sites[taker].gauge.used - into.used;
    true
}

/// Disks for all copies, starting from any disk that is `bytes` short of `level`. Always taking the emptiest disks
/// would fill them in lockstep, and leave each with the same few partners for its repair.
fn mixed_home(draft: &Draft, lot: Lot, taker: usize, level: f64, bytes: f64, random: &mut Rng) -> Option<DiskSet> {
    let disk = *random.choice(&draft.sites[taker].ranking)?;
    let (Gauge { used, capacity }, size) = (draft[disk].gauge, draft.size(lot));
    let wanting = used + bytes.max(size) <= level * capacity && draft.accepts(disk, &[], size, Urgency::Rebalance);
    wanting.then(|| draft.home_in(lot, &[disk], taker, Urgency::Rebalance))?
}

/// The lot on `disk` whose copies lie on the fullest disks, among those that narrow the gap to `taker`.
fn best_gift(draft: &mut Draft, disk: DiskId, taker: usize) -> Option<(Lot, DiskSet)> {
    let mut best: Option<(f64, Lot, DiskSet)> = None;
    draft.find_lot(disk, Shelf::Resting, WINDOW, |draft, lot| {
        let disks = draft.disks(lot);
        let copies = disks.len() as f64;
        if draft.sites[draft[disk].site].gauge.narrows(draft.sites[taker].gauge, draft.largest_chunk * copies) {
            let fullness = disks.iter().map(|&disk| draft[disk].gauge.usage()).sum::<f64>() / copies;
            if best.as_ref().is_none_or(|(most, ..)| fullness > *most)
                && is_donable(draft, lot)
                && let Some(to) = draft.home_in(lot, &[], taker, Urgency::Rebalance)
            {
                best = Some((fullness, lot, to));
            }
        }
        None::<()>
    });
    best.map(|(_, lot, to)| (lot, to))
}
