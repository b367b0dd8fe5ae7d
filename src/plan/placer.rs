//! Chooses the disks for each new chunk.

use super::space::{Writable, by_group, fit, total};
use super::{DiskSet, DiskView, Standing};
use crate::report::Direction;
use smallvec::SmallVec;
use std::hash::BuildHasher;

/// A chunk that needs disks.
#[derive(Clone, Debug, Default)]
pub struct Placing {
    pub copies: u8,
    pub bytes: u64,
    /// Where the file's previous chunk is. May be empty.
    pub previous: DiskSet,
}

/// A smooth round-robin, weighted by capacity: each chunk credits every disk with its share, and charges those that
/// take it. Any disk in credit will do, which leaves the freedom to spread each file and to vary the pairs.
#[derive(Default)]
pub struct Placer {
    disks: Credits,
    subclusters: Credits,
    turn: u64,
}

/// Chunks owed, by id.
#[derive(Default)]
struct Credits(Vec<f64>);

impl Credits {
    /// Bounds the burst with which a disk catches up after it was passed over.
    const MOST: f64 = 16.0;
    /// Below this, a credit is rounding.
    const LEAST: f64 = 1e-6;

    fn get(&self, id: u16) -> f64 {
        self.0.get(usize::from(id)).copied().unwrap_or_default()
    }

    fn add(&mut self, id: u16, chunks: f64) {
        let credit = (self.get(id) + chunks).clamp(-Self::MOST, Self::MOST);
        self.0.resize(self.0.len().max(usize::from(id) + 1), 0.0);
        self.0[usize::from(id)] = credit;
    }
}

/// A disk's claim to a copy. The least wins, and earlier fields outweigh later ones.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Claim {
    /// Leaving this group out wastes no room elsewhere.
    dispensable: bool,
    avoided: bool,
    overdrawn: bool,
    holds_previous: bool,
    paid_up: bool,
    order: u64,
}

fn is_avoided(disk: &DiskView) -> bool {
    disk.busy || disk.mark == Direction::Source
}

fn capacity(disk: &DiskView) -> u64 {
    disk.capacity.max(1)
}

impl Placer {
    /// Gives fewer disks than copies if too few groups are writable, and nothing if they are full.
    pub fn place(&mut self, disks: &[DiskView], subcluster_size: u16, want: &Placing) -> Option<DiskSet> {
        let writable = Writable::new(disks, subcluster_size, want.copies);
        let home = self.choose_home(disks, &writable, want)?;
        let open: Vec<_> = home.iter().copied().filter(|disk| disk.room >= want.bytes).collect();
        self.turn = self.turn.wrapping_add(1);
        self.credit_shares(&open, writable.copies);

        let mut claims = self.best_claim_of_each_group(&open, writable.copies, want);
        claims.select_nth_unstable_by_key(writable.copies - 1, |(claim, _)| *claim);
        let mut chosen: DiskSet = claims[..writable.copies].iter().map(|(_, disk)| disk.id).collect();
        chosen.sort_unstable();
        for disk in &chosen {
            self.disks.add(disk.0, -1.0);
        }
        Some(chosen)
    }

    fn choose_home<'a>(
        &mut self,
        all: &[DiskView],
        writable: &'a Writable,
        want: &Placing,
    ) -> Option<&'a [&'a DiskView]> {
        let holds_copies = |home: &[&DiskView], allowed: fn(&DiskView) -> bool| {
            let open = by_group(home).filter(|group| group.iter().any(|disk| disk.room >= want.bytes && allowed(disk)));
            open.take(writable.copies).count() == writable.copies
        };
        let inherited = |old: &DiskView| all.iter().any(|disk| disk.replaces == Some(old.id));
        let leaving = all.iter().filter(|disk| disk.standing == Standing::Leaving && !inherited(disk));
        let dissolving: SmallVec<_, 8> = leaving.map(|disk| disk.subcluster).collect();
        let drawbacks = |home: &[&DiskView]| {
            let splits_file = !home.iter().any(|disk| want.previous.contains(&disk.id));
            (dissolving.contains(&home[0].subcluster), !holds_copies(home, |disk| !is_avoided(disk)), splits_file)
        };
        let open = writable.homes().filter(|home| holds_copies(home, |_| true));
        let mut homes: SmallVec<_, 8> = open.map(|home| (drawbacks(home), home)).collect();
        let fewest = homes.iter().map(|(drawbacks, _)| *drawbacks).min()?;
        homes.retain(|(drawbacks, _)| *drawbacks == fewest);
        if let [(_, only)] = homes[..] {
            return Some(only);
        }

        let weight = |home| fit(by_group(home).map(|group| total(group, capacity)), writable.copies);
        let weights: SmallVec<f64, 8> = homes.iter().map(|(_, home)| weight(home)).collect();
        let all_weight: f64 = weights.iter().sum();
        for ((_, home), weight) in homes.iter().zip(weights) {
            self.subclusters.add(home[0].subcluster.0, weight / all_weight);
        }
        let credit = |home: &[&DiskView]| self.subclusters.get(home[0].subcluster.0);
        let (_, home) = *homes.iter().min_by(|a, b| credit(b.1).total_cmp(&credit(a.1)))?;
        self.subclusters.add(home[0].subcluster.0, -1.0);
        Some(home)
    }

    /// A group takes at most one copy of a chunk, so that caps its share.
    fn credit_shares(&mut self, open: &[&DiskView], copies: usize) {
        let mut earning: Vec<_> = open.iter().copied().filter(|disk| !is_avoided(disk)).collect();
        if by_group(&earning).count() < copies {
            earning = open.to_vec();
        }
        let data = fit(by_group(&earning).map(|group| total(group, capacity)), copies);
        for group in by_group(&earning) {
            let whole = total(group, capacity).max(data);
            for disk in group {
                self.disks.add(disk.id.0, capacity(disk) as f64 / whole);
            }
        }
    }

    fn best_claim_of_each_group<'a>(
        &self,
        open: &[&'a DiskView],
        copies: usize,
        want: &Placing,
    ) -> Vec<(Claim, &'a DiskView)> {
        let room = |group| total(group, |disk| disk.room);
        let room_after = fit(by_group(open).map(room), copies) - want.bytes as f64;
        let claim = |disk: &DiskView, dispensable| Claim {
            dispensable,
            avoided: is_avoided(disk),
            overdrawn: self.disks.get(disk.id.0) < Credits::LEAST - 1.0,
            holds_previous: want.previous.contains(&disk.id),
            paid_up: self.disks.get(disk.id.0) < Credits::LEAST,
            order: self.order(disk, copies, &want.previous),
        };
        let best = |group: &'_ [&'a DiskView]| {
            let dispensable = total(group, |disk| disk.room) <= room_after;
            group.iter().map(|&disk| (claim(disk, dispensable), disk)).min_by_key(|(claim, _)| *claim)
        };
        by_group(open).filter_map(best).collect()
    }

    /// With one copy, the disks are taken in turn, from that of the previous chunk. With more they are shuffled, so
    /// that a repair has many sources.
    fn order(&self, disk: &DiskView, copies: usize, previous: &DiskSet) -> u64 {
        match copies {
            1 => disk.id.0.wrapping_sub(previous.first().map_or(0, |last| last.0.wrapping_add(1))).into(),
            _ => foldhash::quality::FixedState::default().hash_one((self.turn, disk.id)),
        }
    }
}
