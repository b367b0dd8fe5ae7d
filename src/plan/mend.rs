//! Repair and removal: gives each chunk the copies that it wants, on disks that stay, in different groups.

use super::draft::{Draft, Lot};
use super::{Cause, DiskSet, Obstacle, Risk, Standing, Tally, Urgency, difference, risk, rounds};
use crate::ids::{DiskId, GroupId};
use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

/// A step places this fraction of a disk's share of the work left, so the steps shrink to single chunks.
const STEP: f64 = 0.25;
/// How often to shuffle the new copies, and try again those that found no room.
const ATTEMPTS: usize = 8;

pub fn mend(draft: &mut Draft) -> Vec<Obstacle> {
    let mut unmended: Vec<_> = draft.lots().filter_map(|lot| Some((diagnose(draft, lot)?, lot))).collect();
    unmended.sort_unstable();
    let writable = draft.nodes.iter().filter(|node| node.standing.is_writable());
    let mender = Mender { groups: writable.clone().map(|node| node.group).collect(), disks: writable.count().max(1) };
    for attempt in 0..ATTEMPTS {
        let moves = draft.moves.len();
        // Fewer copies than wanted are accepted only at the end, since shuffling may yet find room for all.
        mender.place(draft, &unmended, false);
        unmended.retain(|&(_, lot)| draft.chunks(lot) > 0);
        if draft.moves.len() == moves || (attempt > 0 && unmended.is_empty()) {
            break;
        }
        rounds::spread_new_copies(draft);
    }
    let first_partial = draft.moves.len();
    mender.place(draft, &unmended, true);

    let partial = (first_partial..draft.moves.len()).map(|index| Lot((draft.inventory.classes.len() + index) as u32));
    let obstacles = mender.obstacles(draft, unmended.iter().map(|&(_, lot)| lot).chain(partial));
    unmended.into_iter().for_each(|(_, lot)| draft.freeze(lot));
    obstacles
}

/// How urgently a lot needs mending, if it does.
fn diagnose(draft: &Draft, lot: Lot) -> Option<Urgency> {
    let disks = draft.disks(lot);
    match risk(disks, draft.wanted(lot) as u8, |disk| draft[disk].standing.copy_state(draft[disk].group)) {
        Risk::Lost => return Some(Urgency::Repair { copies_left: 0 }),
        Risk::AtRisk { groups } => return Some(Urgency::Repair { copies_left: groups }),
        Risk::Safe => {}
    }
    let in_place = disks.len() == draft.wanted(lot) && disks.iter().all(|&disk| draft[disk].standing.is_writable());
    (!in_place && copies_to_keep(draft, lot).len() < disks.len()).then_some(Urgency::Removal)
}

fn with_standing(draft: &Draft, disks: &[DiskId], wanted: impl Fn(Standing) -> bool) -> DiskSet {
    disks.iter().copied().filter(|&disk| wanted(draft[disk].standing)).collect()
}

/// The site with most of `disks`.
fn main_site(draft: &Draft, disks: &[DiskId]) -> Option<usize> {
    disks.iter().map(|&disk| draft[disk].site).min_by_key(|&site| Reverse(draft.count_in_site(disks, site)))
}

/// The copies worth keeping: all on disks that are away, and as many as are wanted on writable disks, one to a group.
/// Those that are away are not counted, so that no readable copy is dropped because of one that is not.
fn copies_to_keep(draft: &Draft, lot: Lot) -> DiskSet {
    let mut at_hand = with_standing(draft, draft.disks(lot), Standing::is_writable);
    let away = with_standing(draft, draft.disks(lot), |standing| standing == Standing::Away);
    let home = main_site(draft, &at_hand);
    let drawbacks = |disk: DiskId| (draft.shares_group(disk, &away), Some(draft[disk].site) != home);
    at_hand.sort_by_key(|&disk| (drawbacks(disk), draft.rank(disk)));
    let mut kept = DiskSet::new();
    for disk in at_hand {
        if kept.len() < draft.wanted(lot) && !draft.shares_group(disk, &kept) {
            kept.push(disk);
        }
    }
    kept.extend(away);
    kept
}

struct Mender {
    /// The groups that have a writable disk.
    groups: BTreeSet<GroupId>,
    disks: usize,
}

impl Mender {
    fn place(&self, draft: &mut Draft, unmended: &[(Urgency, Lot)], allow_fewer: bool) {
        let mut left: f64 = unmended.iter().map(|&(_, lot)| draft.size(lot) * draft.chunks(lot) as f64).sum();
        for &(urgency, lot) in unmended {
            while draft.chunks(lot) > 0
                && let Some(to) = self.destination(draft, lot, urgency, allow_fewer)
            {
                let step = (left * STEP / self.disks as f64).max(draft.least_step(lot));
                left -= draft.send_about(lot, step, to, urgency) as f64 * draft.size(lot);
            }
        }
    }

    fn destination(&self, draft: &Draft, lot: Lot, urgency: Urgency, allow_fewer: bool) -> Option<DiskSet> {
        let origin = draft.origin(lot);
        if !origin.iter().any(|&disk| draft[disk].standing.is_readable()) {
            return None;
        }
        let mut to = copies_to_keep(draft, lot);
        if let Some(home) = home_in_other_site(draft, lot, &to, urgency) {
            return Some(home);
        }
        for successor in origin.iter().filter_map(|&old| draft[old].successor) {
            if draft.lacking(lot, &to) > 0 && draft.accepts(successor, &to, draft.size(lot), urgency) {
                to.push(successor);
            }
        }
        if self.reachable_groups(draft, &to) > draft.count_groups(&to) {
            let home = main_site(draft, &to).or_else(|| main_site(draft, origin));
            if !home.is_some_and(|site| draft.extend_in_site(&mut to, lot, site, urgency)) {
                let dissolving = (0..draft.sites.len()).filter(|&site| draft.sites[site].dissolving);
                let mut elsewhere = draft.hosts().into_iter().chain(dissolving).filter(|&site| Some(site) != home);
                elsewhere.any(|site| draft.extend_in_site(&mut to, lot, site, urgency));
            }
        }
        if draft.lacking(lot, &to) == 0 {
            return Some(to);
        }
        let new: DiskSet = difference(&to, origin).collect();
        // While copies are lacking, an old one is dropped only if it is lost, or its own group gets a new one.
        let irreplaceable = |&disk: &DiskId| draft[disk].standing != Standing::Lost && !draft.shares_group(disk, &new);
        let spares: DiskSet = difference(origin, &to).filter(irreplaceable).collect();
        to.extend(spares);
        (allow_fewer && !new.is_empty()).then_some(to)
    }

    /// The groups that hold `disks` or could take a copy.
    fn reachable_groups(&self, draft: &Draft, disks: &[DiskId]) -> usize {
        let unwritable: DiskSet =
            disks.iter().copied().filter(|&disk| !self.groups.contains(&draft[disk].group)).collect();
        self.groups.len() + draft.count_groups(&unwritable)
    }

    /// Sums up what is still wrong with `lots`, by urgency and cause.
    fn obstacles(&self, draft: &Draft, lots: impl Iterator<Item = Lot>) -> Vec<Obstacle> {
        let mut found = BTreeMap::<(Urgency, Cause), (Tally, u64)>::new();
        for lot in lots.filter(|&lot| draft.chunks(lot) > 0) {
            let Some(urgency) = diagnose(draft, lot) else { continue };
            let (disks, wanted, kept) = (draft.disks(lot), draft.wanted(lot), copies_to_keep(draft, lot));
            let groups = self.reachable_groups(draft, &kept);
            let lacking = draft.lacking(lot, &kept);
            let cause = if !disks.iter().any(|&disk| draft[disk].standing.is_readable()) {
                Cause::NoCopyAtHand
            } else if groups < wanted {
                Cause::TooFewGroups { groups, wanted: wanted as u8 }
            } else {
                Cause::NoRoom { shortfall: 0 }
            };
            let bytes = (draft.size(lot) * draft.chunks(lot) as f64).round() as u64;
            let holds_up_removal =
                urgency != Urgency::Removal && disks.iter().any(|&disk| draft[disk].standing == Standing::Leaving);
            for urgency in std::iter::once(urgency).chain(holds_up_removal.then_some(Urgency::Removal)) {
                let (amount, shortfall) = found.entry((urgency, cause)).or_default();
                amount.chunks = amount.chunks.saturating_add(draft.chunks(lot));
                amount.bytes = amount.bytes.saturating_add(bytes);
                *shortfall = shortfall.saturating_add(bytes.saturating_mul(lacking as u64));
            }
        }
        let obstacle = |((urgency, cause), (amount, shortfall))| match cause {
            Cause::NoRoom { .. } => Obstacle { urgency, amount, cause: Cause::NoRoom { shortfall } },
            cause => Obstacle { urgency, amount, cause },
        };
        found.into_iter().map(obstacle).collect()
    }
}

/// A chunk on a leaving disk of a dissolving subcluster moves to another subcluster with all its copies. A disk in the
/// same subcluster would only have to pass it on.
fn home_in_other_site(draft: &Draft, lot: Lot, kept: &[DiskId], urgency: Urgency) -> Option<DiskSet> {
    let dissolves = |&disk: &DiskId| {
        let node = &draft[disk];
        node.standing == Standing::Leaving && node.successor.is_none() && draft.sites[node.site].dissolving
    };
    if !draft.origin(lot).iter().any(dissolves) || kept.iter().any(|&disk| draft[disk].standing == Standing::Away) {
        return None;
    }
    let mut hosts = draft.hosts();
    hosts.sort_by_key(|&site| Reverse(draft.count_in_site(kept, site)));
    hosts.into_iter().find_map(|site| draft.home_in(lot, kept, site, urgency))
}
