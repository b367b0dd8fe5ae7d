//! A small pool that carries out plans, and holds each one to the rules that are never broken.

mod levelling;
mod membership;
mod mending;
mod placing;
mod properties;
mod simulation;
mod subclusters;

use super::*;
use crate::ids::{DiskId, GroupId, SubclusterId};
use crate::report::Direction;
use crate::units::MIB;
use fastrand::Rng;
use std::collections::{BTreeMap, BTreeSet};

const CHUNK: u64 = 16 * MIB;
const IDLE: Round = Round::Automatic { running: false };
const RUNNING: Round = Round::Automatic { running: true };

/// `KEELFS_SEEDS` asks for a longer search. A failing test's output ends with its seed.
fn seeds(usual: u64) -> impl Iterator<Item = Rng> {
    let count = std::env::var("KEELFS_SEEDS").ok().and_then(|count| count.parse().ok()).unwrap_or(usual);
    (0..count).inspect(|seed| println!("seed {seed}")).map(Rng::with_seed)
}

fn set(disks: &[u16]) -> DiskSet {
    disks.iter().copied().map(DiskId).collect()
}

/// Capacities are in chunks, and disks are numbered from 0.
#[derive(Clone, Debug)]
struct Pool(Inventory);

impl Pool {
    fn new(capacities: &[u64]) -> Self {
        let disks = (0..).zip(capacities).map(|(id, chunks)| DiskView::empty(DiskId(id), GroupId(id), chunks * CHUNK));
        Self(Inventory { disks: disks.collect(), ..Inventory::default() })
    }

    fn groups(mut self, groups: &[u16]) -> Self {
        self.0.disks.iter_mut().zip(groups.iter().cycle()).for_each(|(disk, &group)| disk.group = GroupId(group));
        self
    }

    fn subclusters(mut self, size: u16) -> Self {
        self.0.subcluster_size = size;
        self.0
            .disks
            .iter_mut()
            .for_each(|disk| disk.subcluster = SubclusterId(disk.id.0.checked_div(size).unwrap_or(0)));
        self
    }

    fn hold(self, disks: &[u16], chunks: u64) -> Self {
        self.hold_wanting(disks, disks.len() as u8, chunks)
    }

    fn hold_wanting(mut self, disks: &[u16], wanted: u8, chunks: u64) -> Self {
        self.add(Class { disks: set(disks), wanted }, Tally { chunks, bytes: chunks * CHUNK });
        self
    }

    /// Writes one-chunk files to the first `disks` disks.
    fn write(mut self, disks: usize, copies: u8, chunks: u64) -> Self {
        let (mut placer, want) = (Placer::default(), Placing { copies, bytes: CHUNK, ..Placing::default() });
        for _ in 0..chunks {
            let disks = placer.place(&self.0.disks[..disks], self.0.subcluster_size, &want).expect("room");
            self.add(Class { disks, wanted: copies }, Tally { chunks: 1, bytes: CHUNK });
        }
        self
    }

    fn foreign(mut self, disk: usize, chunks: u64) -> Self {
        self.0.disks[disk].used += chunks * CHUNK;
        self.0.disks[disk].room = self.0.disks[disk].room.saturating_sub(chunks * CHUNK);
        self
    }

    fn standing(mut self, disk: usize, standing: Standing) -> Self {
        self.0.disks[disk].standing = standing;
        self
    }

    fn mark(mut self, disk: usize, mark: Direction) -> Self {
        self.0.disks[disk].mark = mark;
        self
    }

    fn replacing(mut self, new: usize, old: u16) -> Self {
        self.0.disks[new].replaces = Some(DiskId(old));
        self
    }

    fn add(&mut self, class: Class, amount: Tally) {
        for disk in self.0.disks.iter_mut().filter(|disk| class.disks.contains(&disk.id)) {
            (disk.used, disk.chunks) = (disk.used + amount.bytes, disk.chunks + amount.chunks);
            disk.room = disk.capacity.saturating_sub(disk.used);
        }
        match self.0.classes.iter_mut().find(|(other, _)| *other == class) {
            Some((_, tally)) => *tally += amount,
            None => self.0.classes.push((class, amount)),
        }
    }

    fn plan(&self, round: Round) -> Plan {
        plan(&self.0, round)
    }

    /// Returns the copies made.
    fn carry_out(&mut self, transfers: &[Transfer]) -> u64 {
        let mut copies = 0;
        for transfer in transfers {
            self.assert_safe(transfer);
            copies += transfer.gains(&self.0).count() as u64 * transfer.amount.chunks;
            let ((class, tally), amount) = (&mut self.0.classes[transfer.class], transfer.amount);
            *tally -= amount;
            for disk in self.0.disks.iter_mut().filter(|disk| class.disks.contains(&disk.id)) {
                (disk.used, disk.chunks) = (disk.used - amount.bytes, disk.chunks - amount.chunks);
                disk.room = disk.capacity.saturating_sub(disk.used);
            }
            let wanted = class.wanted;
            self.add(Class { disks: transfer.to.clone(), wanted }, amount);
        }
        copies
    }

    fn assert_safe(&self, transfer: &Transfer) {
        let disk = |id: DiskId| &self.0.disks[usize::from(id.0)];
        let class = &self.0.classes[transfer.class].0;
        let groups = |disks: &DiskSet| {
            let counted = disks.iter().map(|&id| disk(id)).filter(|disk| !disk.standing.is_dead());
            counted.map(|disk| disk.group).collect::<BTreeSet<_>>().len().min(class.wanted.into())
        };
        let context = format!("{class:?} {transfer:?}");
        assert!(transfer.amount.chunks > 0 && transfer.to != class.disks, "idle: {context}");
        assert!(transfer.to.is_sorted_by(|a, b| a < b), "unsorted: {context}");
        assert!(groups(&transfer.to) >= groups(&class.disks), "fewer groups: {context}");
        assert!(transfer.to.iter().any(|&id| disk(id).standing.is_readable()), "unreadable: {context}");
        assert!(transfer.gains(&self.0).all(|id| disk(id).standing.is_writable()), "unwritable: {context}");
        assert!(transfer.losses(&self.0).all(|id| disk(id).standing != Standing::Away), "away: {context}");
    }

    /// Plans again until nothing is left. Returns the copies made.
    fn converge(&mut self, round: Round) -> u64 {
        let mut copies = 0;
        for _ in 0..30 {
            let plan = self.plan(round);
            if plan.transfers.is_empty() {
                return copies;
            }
            copies += self.carry_out(&plan.transfers);
            assert_eq!(self.0.disks.iter().map(|disk| disk.used).collect::<Vec<_>>(), plan.used_after);
        }
        panic!("never came to rest: {:?}", self.plan(round).transfers);
    }

    /// The chunks on each disk once all is done.
    fn converged(mut self, round: Round) -> Vec<u64> {
        self.converge(round);
        self.counts()
    }

    fn counts(&self) -> Vec<u64> {
        self.0.disks.iter().map(|disk| disk.chunks).collect()
    }

    fn layout(&self) -> BTreeMap<Vec<u16>, u64> {
        let held = self.0.classes.iter().filter(|(_, tally)| tally.chunks > 0);
        held.map(|(class, tally)| (class.disks.iter().map(|disk| disk.0).collect(), tally.chunks)).collect()
    }

    fn spans_subclusters(&self) -> bool {
        let subcluster = |disk: u16| self.0.disks[usize::from(disk)].subcluster;
        self.layout().keys().any(|disks| disks.iter().any(|&disk| subcluster(disk) != subcluster(disks[0])))
    }
}

fn skew(counts: &[u64]) -> u64 {
    counts.iter().max().unwrap() - counts.iter().min().unwrap()
}
