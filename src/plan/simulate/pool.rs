//! An imagined pool that carries out plans at once.

use super::{Layout, Scenario, SimulateError, Step, place_of};
use crate::ids::DiskId;
use crate::plan::{
    Class, DiskSet, DiskView, Inventory, Placer, Placing, Round, Standing, Tally, Transfer, Uneven, admit, arrange,
    plan, release,
};
use std::collections::BTreeMap;

/// Placements times the disks that each weighs. Past it, chunks are placed in batches; sooner with many copies,
/// which cost more to plan.
const PLACING_WORK: u64 = 16_000_000;
/// In a wide flat pool, each batch chooses among this many disks, drawn at random. That buys far more batches, and so
/// more nearly as many different sets of disks as a real pool has.
const HAND: usize = 16;

/// Its disks are in the order of their numbers, and its chunks are equal.
#[derive(Clone)]
pub struct Pool {
    pub inventory: Inventory,
    pub(super) placements: Option<Vec<DiskSet>>,
    pub(super) limit: Option<Uneven>,
    pub(super) batched: bool,
}

impl Pool {
    /// The scenario's first layout: written as the daemon would, then levelled.
    pub fn filled(scenario: &Scenario) -> Result<Self, SimulateError> {
        scenario.check()?;
        let mut disks: Vec<_> =
            (0..).zip(scenario.from.sizes()).map(|(number, size)| scenario.disk(number, *size)).collect();
        arrange(&mut disks, scenario.subcluster_size, scenario.copies)?;
        let inventory = Inventory { disks, subcluster_size: scenario.subcluster_size, ..Inventory::default() };
        let mut pool = Self { inventory, placements: scenario.placements.then(Vec::new), limit: None, batched: false };
        // A change that will be refused is refused before the slow part.
        pool.clone().change(&scenario.steps(), scenario.copies)?;
        pool.write(scenario)?;
        pool.converge()?;
        Ok(pool)
    }

    fn write(&mut self, scenario: &Scenario) -> Result<(), SimulateError> {
        let Inventory { disks, classes, subcluster_size, .. } = &mut self.inventory;
        let wide = *subcluster_size == 0 && disks.len() > 4 * HAND;
        let weighed = if wide { HAND } else { disks.len().max(HAND) } as u64;
        let mut batch = scenario.chunks.div_ceil(PLACING_WORK / weighed / u64::from(scenario.copies.max(2) - 1).pow(2));
        self.batched = batch > 1;
        let (mut placer, mut random, mut left) = (Placer::default(), fastrand::Rng::with_seed(0), scenario.chunks);
        while left > 0 {
            batch = batch.min(left);
            let want =
                Placing { copies: scenario.copies, bytes: batch * scenario.chunk_size(), previous: DiskSet::new() };
            let from_hand = wide.then(|| {
                let hand: Vec<_> = (0..HAND).map(|_| disks[random.usize(..disks.len())].clone()).collect();
                placer.place(&hand, 0, &want).filter(|chosen| chosen.len() == usize::from(scenario.copies))
            });
            let Some(chosen) = from_hand.flatten().or_else(|| placer.place(disks, *subcluster_size, &want)) else {
                batch = Some(batch / 2).filter(|&half| half > 0).ok_or(SimulateError::DoesNotFit)?;
                continue;
            };
            let tally = Tally { chunks: batch, bytes: want.bytes };
            chosen.iter().for_each(|disk| gain(&mut disks[usize::from(disk.0)], tally));
            if let Some(placements) = &mut self.placements {
                placements.extend(std::iter::repeat_n(chosen.clone(), batch as usize));
            }
            classes.push((Class { disks: chosen, wanted: scenario.copies }, tally));
            left -= batch;
        }
        merge_classes(classes);
        Ok(())
    }

    /// Adds disks and starts to remove others, all at once.
    pub fn change(&mut self, steps: &[Step], copies: u8) -> Result<(), SimulateError> {
        let Inventory { disks, vacancies, dissolving, subcluster_size, .. } = &mut self.inventory;
        let (present, mut leaving) = (disks.len(), Vec::new());
        for step in steps {
            match step {
                Step::Add(new) => {
                    leaving.extend(new.replaces);
                    disks.push(new.clone());
                }
                Step::Remove(old) => leaving.push(*old),
            }
        }
        if let new @ 1.. = disks.len() - present {
            admit(disks, new, vacancies, *subcluster_size, copies)?;
        }
        if !leaving.is_empty() {
            dissolving.extend(release(disks, &leaving, vacancies, *subcluster_size, copies)?);
            leaving.into_iter().for_each(|old| numbered(disks, old).standing = Standing::Leaving);
        }
        Ok(())
    }

    /// Plans and moves until nothing is left to do, and lets the leaving disks go. Returns the copies transferred.
    pub fn converge(&mut self) -> Result<u64, SimulateError> {
        let mut moves = 0;
        loop {
            let plan = plan(&self.inventory, Round::Exact);
            let disks = &mut self.inventory.disks;
            if !plan.transfers.is_empty() {
                moves += self.carry_out(&plan.transfers);
            } else if let Some(obstacle) = plan.obstacles.first() {
                return Err(SimulateError::Stuck(*obstacle));
            } else if disks.iter().any(|disk| disk.standing == Standing::Leaving) {
                // As in the daemon, another round follows: a subcluster trades chunks only once they are gone.
                disks.retain(|disk| disk.standing != Standing::Leaving);
                disks.iter_mut().for_each(|disk| disk.replaces = None);
            } else {
                self.limit = plan.limit;
                return Ok(moves);
            }
        }
    }

    /// Returns the copies transferred.
    pub fn carry_out(&mut self, transfers: &[Transfer]) -> u64 {
        self.follow_chunks(transfers);
        let mut moves = 0;
        for transfer in transfers {
            let (gains, losses): (DiskSet, DiskSet) =
                (transfer.gains(&self.inventory).collect(), transfer.losses(&self.inventory).collect());
            let Inventory { disks, classes, .. } = &mut self.inventory;
            gains.iter().for_each(|disk| gain(numbered(disks, *disk), transfer.amount));
            losses.iter().for_each(|disk| lose(numbered(disks, *disk), transfer.amount));
            moves += gains.len() as u64 * transfer.amount.chunks;
            let (class, tally) = &mut classes[transfer.class];
            *tally -= transfer.amount;
            let wanted = class.wanted;
            classes.push((Class { disks: transfer.to.clone(), wanted }, transfer.amount));
        }
        merge_classes(&mut self.inventory.classes);
        moves
    }

    pub fn layout(&self) -> Layout {
        Layout::of(&self.inventory)
    }

    fn follow_chunks(&mut self, transfers: &[Transfer]) {
        let Some(placements) = &mut self.placements else { return };
        let mut pending = BTreeMap::<_, Vec<_>>::new();
        for transfer in transfers {
            let destinations = std::iter::repeat_n(&transfer.to, transfer.amount.chunks as usize);
            pending.entry(&self.inventory.classes[transfer.class].0.disks).or_default().extend(destinations);
        }
        for disks in placements {
            if let Some(to) = pending.get_mut(disks).and_then(Vec::pop) {
                disks.clone_from(to);
            }
        }
    }
}

/// Sorts the classes, lists each once, and drops the empty ones.
pub fn merge_classes(classes: &mut Vec<(Class, Tally)>) {
    classes.retain(|(_, tally)| tally.chunks > 0);
    classes.sort_unstable_by(|a, b| a.0.cmp(&b.0));
    classes.dedup_by(|(class, tally), (kept, sum)| {
        if class == kept {
            *sum += *tally;
        }
        class == kept
    });
}

fn numbered(disks: &mut [DiskView], id: DiskId) -> &mut DiskView {
    &mut disks[place_of(disks, id)]
}

fn gain(disk: &mut DiskView, tally: Tally) {
    (disk.used, disk.chunks) = (disk.used + tally.bytes, disk.chunks + tally.chunks);
    disk.room = disk.capacity.saturating_sub(disk.used);
}

fn lose(disk: &mut DiskView, tally: Tally) {
    (disk.used, disk.chunks) = (disk.used - tally.bytes, disk.chunks - tally.chunks);
    disk.room = disk.capacity.saturating_sub(disk.used);
}
