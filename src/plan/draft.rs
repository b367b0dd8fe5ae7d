//! The layout as it will be once the moves decided so far are done.

use super::gauge::{FULL, Gauge};
use super::membership::slots_taken;
use super::space::fit;
use super::{DiskSet, DiskView, Inventory, Standing, Urgency, difference};
use crate::ids::{DiskId, GroupId, SubclusterId};
use crate::report::Direction;
use std::collections::BTreeMap;
use std::ops::{Index, IndexMut};

/// How many of a disk's lots one search looks at. It bounds the time for a move, however many classes there are.
pub const WINDOW: usize = 256;
/// More classes than this are shuffled in runs of neighbours.
const MOST_RUNS: usize = 1 << 16;

/// Chunks of one class that all go to the same disks. The first ids are the classes' resting chunks, and the rest are
/// moves.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Lot(pub u32);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Shelf {
    /// Lots that stay as they are, so far.
    Resting,
    Moving,
}

pub struct Move {
    pub class: u32,
    pub to: DiskSet,
    pub chunks: u64,
    pub urgency: Urgency,
}

/// A disk.
pub struct Node {
    pub group: GroupId,
    /// An index into [`Draft::sites`].
    pub site: usize,
    pub standing: Standing,
    pub mark: Direction,
    pub gauge: Gauge,
    /// The most that `used` may become.
    pub ceiling: f64,
    /// Bytes that the draft sends to a forming site, and that may have to wait here for a disk that it lacks.
    withheld: f64,
    /// What is used by anything but chunks.
    pub foreign: f64,
    pub chunks: u64,
    pub successor: Option<DiskId>,
    /// It replaces a disk no larger than itself, so it keeps all that it gets and gives nothing in levelling.
    pub inherits: bool,
    /// It stands in for a disk that a forming subcluster has yet to get.
    pub imagined: bool,
    /// Whether it gives and takes chunks in the levelling under way, and the `used` that it aims at.
    pub gives: bool,
    pub takes: bool,
    pub target: f64,
    /// May list lots that have since left.
    shelves: [Vec<Lot>; 2],
    cursors: [usize; 2],
}

impl Node {
    pub fn new(disk: &DiskView) -> Self {
        Self {
            group: disk.group,
            site: 0,
            standing: disk.standing,
            mark: disk.mark,
            gauge: Gauge::of(disk),
            ceiling: disk.used.saturating_add(disk.room) as f64,
            withheld: 0.0,
            foreign: disk.used as f64,
            chunks: disk.chunks,
            successor: None,
            inherits: false,
            imagined: false,
            gives: false,
            takes: false,
            target: 0.0,
            shelves: Default::default(),
            cursors: [0; 2],
        }
    }

    /// Bytes that it may still take. Only repair and removal may go past 99%.
    pub fn headroom(&self, urgency: Urgency) -> f64 {
        let most =
            if urgency == Urgency::Rebalance { self.ceiling.min(FULL * self.gauge.capacity) } else { self.ceiling };
        (most - self.gauge.used - self.withheld).max(0.0)
    }

    pub fn excess(&self) -> f64 {
        self.gauge.used - self.target
    }
}

/// A subcluster, or all of a flat pool.
pub struct Site {
    pub id: SubclusterId,
    /// Its writable disks, emptiest first.
    pub ranking: Vec<DiskId>,
    /// The [`Draft::rank`] of each of those, side by side so that a search is quick.
    ranks: Vec<u64>,
    /// Counts only the capacity that its groups let it use.
    pub gauge: Gauge,
    pub groups: usize,
    pub forming: bool,
    /// Bytes that donors may still give it. A forming site takes no more than its share.
    pub allowance: f64,
    pub dissolving: bool,
    /// It has a vacancy or a dead disk.
    pub lacks_disk: bool,
    /// All its slots hold active, unmarked disks.
    pub steady: bool,
}

pub struct Draft<'a> {
    pub inventory: &'a Inventory,
    /// By disk id. Ids that the inventory does not describe are lost disks.
    pub nodes: Vec<Node>,
    pub sites: Vec<Site>,
    pub moves: Vec<Move>,
    /// The largest chunk size. A new move must narrow its gap even at this size: sizes are only averages, and chasing
    /// the difference between two of them would trade chunks back and forth.
    pub largest_chunk: f64,
    /// Chunks of each class that have not moved, and may.
    resting: Vec<u64>,
    /// The number of copies that most bytes ask for.
    usual_copies: usize,
}

impl Index<DiskId> for Draft<'_> {
    type Output = Node;

    fn index(&self, disk: DiskId) -> &Node {
        &self.nodes[usize::from(disk.0)]
    }
}

impl IndexMut<DiskId> for Draft<'_> {
    fn index_mut(&mut self, disk: DiskId) -> &mut Node {
        &mut self.nodes[usize::from(disk.0)]
    }
}

impl<'a> Draft<'a> {
    pub fn new(inventory: &'a Inventory) -> Self {
        let named = inventory.classes.iter().flat_map(|(class, _)| class.disks.iter().copied());
        let last = named.chain(inventory.disks.iter().map(|disk| disk.id)).max().unwrap_or_default();
        let lost = DiskView { standing: Standing::Lost, ..DiskView::empty(last, GroupId(0), 0) };
        let mut draft = Self {
            inventory,
            nodes: (0..=last.0).map(|_| Node::new(&lost)).collect(),
            sites: Vec::new(),
            moves: Vec::new(),
            largest_chunk: 1.0,
            resting: inventory.classes.iter().map(|(_, tally)| tally.chunks).collect(),
            usual_copies: 1,
        };
        for disk in &inventory.disks {
            draft[disk.id] = Node::new(disk);
        }
        draft.link_successors();
        draft.shelve_classes();
        draft.build_sites();
        draft
    }

    fn link_successors(&mut self) {
        for successor in self.inventory.disks.iter().filter(|disk| disk.standing.is_writable()) {
            let Some(old) = successor.replaces.filter(|&old| old != successor.id) else { continue };
            let Some(node) = self.nodes.get_mut(usize::from(old.0)) else { continue };
            node.successor = Some(successor.id);
            if node.standing.is_writable() {
                node.standing = Standing::Leaving;
            }
            self[successor.id].inherits = node.chunks > 0 && node.gauge.capacity <= successor.capacity as f64;
        }
    }

    /// Shuffles the classes, so that moves draw on all of them and the copies stay well mixed. Every disk gets the same
    /// order, so in a large pool they all work on the same few pages of memory at a time.
    fn shelve_classes(&mut self) {
        let (classes, mut bytes_by_copies) = (&self.inventory.classes, [0.0; 256]);
        let run = classes.len() / MOST_RUNS + 1;
        let mut runs: Vec<_> =
            (0..classes.len()).step_by(run).map(|start| start..classes.len().min(start + run)).collect();
        fastrand::Rng::with_seed(0).shuffle(&mut runs);
        let shuffled = runs.into_iter().flatten().map(|index| (index, &classes[index]));
        for (index, (class, tally)) in shuffled.filter(|(_, (_, tally))| tally.bytes > 0 && tally.chunks > 0) {
            bytes_by_copies[usize::from(class.wanted)] += tally.bytes as f64;
            self.largest_chunk = self.largest_chunk.max(self.size(Lot(index as u32)));
            for &disk in &class.disks {
                self[disk].foreign -= tally.bytes as f64;
                self[disk].shelves[Shelf::Resting as usize].push(Lot(index as u32));
            }
        }
        self.usual_copies = (1..256).min_by(|&a, &b| bytes_by_copies[b].total_cmp(&bytes_by_copies[a])).unwrap_or(1);
    }

    fn build_sites(&mut self) {
        let Inventory { disks, vacancies, dissolving, subcluster_size, .. } = self.inventory;
        let divided = *subcluster_size > 0;
        let mut members = BTreeMap::<_, BTreeMap<_, _>>::new();
        for disk in disks.iter().map(|disk| (disk.id, disk)).collect::<BTreeMap<_, _>>().into_values() {
            members.entry(if divided { disk.subcluster } else { SubclusterId(0) }).or_default().insert(disk.id, disk);
        }
        let taken = slots_taken(disks, vacancies, |_| true);
        let partial = |id| taken.get(&id).is_some_and(|&taken| taken < usize::from(*subcluster_size));
        let has_whole = members.keys().any(|&id| !partial(id) && !dissolving.contains(&id));
        for (site, (id, members)) in members.into_iter().enumerate() {
            members.keys().for_each(|&disk| self[disk].site = site);
            let nodes = || members.keys().map(|&disk| &self[disk]);
            let dissolving = divided && dissolving.contains(&id);
            let vacant = vacancies.contains(&id);
            self.sites.push(Site {
                id,
                ranking: members.keys().copied().filter(|&disk| self[disk].standing.is_writable()).collect(),
                ranks: Vec::new(),
                gauge: Gauge::new(0.0, 0.0),
                groups: 0,
                allowance: f64::INFINITY,
                forming: has_whole && partial(id) && !dissolving,
                dissolving,
                lacks_disk: divided
                    && (vacant || nodes().any(|node| node.standing.is_dead() && node.successor.is_none())),
                steady: !vacant
                    && nodes().all(|node| node.standing == Standing::Active && node.mark == Direction::Normal),
            });
            self.measure_site(site);
        }
    }

    /// Ranks and measures a site whose disks have changed.
    pub fn measure_site(&mut self, site: usize) {
        let mut ranking = std::mem::take(&mut self.sites[site].ranking);
        ranking.sort_by_key(|&disk| self.rank(disk));
        self.sites[site].ranks = ranking.iter().map(|&disk| self.rank(disk)).collect();
        let mut groups = BTreeMap::<_, f64>::new();
        for &disk in &ranking {
            *groups.entry(self[disk].group).or_default() += self[disk].gauge.capacity;
        }
        let copies = self.usual_copies.min(groups.len());
        let capacity = fit(groups.values().copied(), copies) * copies as f64;
        let whole = Gauge::total(ranking.iter().map(|&disk| self[disk].gauge));
        let foreign: f64 = ranking.iter().map(|&disk| self[disk].foreign).sum();
        let site = &mut self.sites[site];
        site.gauge = Gauge::new(whole.used - foreign * (1.0 - capacity / whole.capacity), capacity);
        (site.ranking, site.groups) = (ranking, groups.len());
    }

    /// Orders disks by usage, and then by id. Positive floats sort in the same order as their bits.
    pub fn rank(&self, disk: DiskId) -> u64 {
        self[disk].gauge.usage().max(f64::MIN_POSITIVE).to_bits() & !0xffff | u64::from(disk.0)
    }

    /// Every lot that has chunks.
    pub fn lots(&self) -> impl Iterator<Item = Lot> {
        (0..self.resting.len() + self.moves.len()).map(|id| Lot(id as u32)).filter(|&lot| self.chunks(lot) > 0)
    }

    fn move_index(&self, lot: Lot) -> Option<usize> {
        (lot.0 as usize).checked_sub(self.resting.len())
    }

    fn move_of(&self, lot: Lot) -> Option<&Move> {
        self.move_index(lot).map(|index| &self.moves[index])
    }

    fn class(&self, lot: Lot) -> usize {
        self.move_of(lot).map_or(lot.0, |moving| moving.class) as usize
    }

    pub fn is_resting(&self, lot: Lot) -> bool {
        self.move_index(lot).is_none()
    }

    /// Where the lot lies in the inventory.
    pub fn origin(&self, lot: Lot) -> &'a DiskSet {
        &self.inventory.classes[self.class(lot)].0.disks
    }

    /// Where the lot lies in the draft.
    pub fn disks(&self, lot: Lot) -> &DiskSet {
        self.move_of(lot).map_or_else(|| self.origin(lot), |moving| &moving.to)
    }

    pub fn wanted(&self, lot: Lot) -> usize {
        self.inventory.classes[self.class(lot)].0.wanted.max(1).into()
    }

    pub fn chunks(&self, lot: Lot) -> u64 {
        self.move_of(lot).map_or_else(|| self.resting[lot.0 as usize], |moving| moving.chunks)
    }

    /// The bytes of one copy of one chunk.
    pub fn size(&self, lot: Lot) -> f64 {
        let tally = self.inventory.classes[self.class(lot)].1;
        (tally.bytes as f64 / tally.chunks.max(1) as f64).max(1.0)
    }

    pub fn urgency(&self, lot: Lot) -> Urgency {
        self.move_of(lot).map_or(Urgency::Rebalance, |moving| moving.urgency)
    }

    /// Keeps a resting lot out of all later stages.
    pub fn freeze(&mut self, lot: Lot) {
        self.resting[lot.0 as usize] = 0;
    }

    /// Decides that some chunks of `lot` are to lie on `to`. Returns the lot that they join.
    pub fn send(&mut self, lot: Lot, chunks: u64, mut to: DiskSet, urgency: Urgency) -> Lot {
        to.sort_unstable();
        let (from, class, bytes) = (self.disks(lot).clone(), self.class(lot), self.size(lot) * chunks as f64);
        difference(&from, &to).for_each(|disk| self.load(disk, -bytes));
        difference(&to, &from).for_each(|disk| self.load(disk, bytes));
        for (disks, change) in [(&from, -bytes), (&to, bytes)] {
            if disks.iter().any(|&disk| self.is_in_forming_site(disk)) {
                difference(self.origin(lot), disks).for_each(|disk| self[disk].withheld += change);
            }
        }
        match self.move_index(lot) {
            Some(index) => self.moves[index].chunks -= chunks,
            None => self.resting[class] -= chunks,
        }
        if to == *self.origin(lot) && urgency == Urgency::Rebalance {
            if self.resting[class] == 0 {
                self.shelve(Lot(class as u32), Shelf::Resting, &to);
            }
            self.resting[class] += chunks;
            return Lot(class as u32);
        }
        let moving = Lot((self.resting.len() + self.moves.len()) as u32);
        self.shelve(moving, Shelf::Moving, &to);
        self.moves.push(Move { class: class as u32, to, chunks, urgency });
        moving
    }

    fn is_in_forming_site(&self, disk: DiskId) -> bool {
        self[disk].standing.is_writable() && self.sites[self[disk].site].forming
    }

    fn shelve(&mut self, lot: Lot, shelf: Shelf, disks: &[DiskId]) {
        disks.iter().for_each(|&disk| self[disk].shelves[shelf as usize].push(lot));
    }

    fn load(&mut self, disk: DiskId, bytes: f64) {
        if !self[disk].standing.is_writable() {
            return;
        }
        let before = self.rank(disk);
        self[disk].gauge.used += bytes;
        let (after, site) = (self.rank(disk), self[disk].site);
        let Site { ranking, ranks, gauge, .. } = &mut self.sites[site];
        gauge.used += bytes;
        let old = ranks.partition_point(|&rank| rank < before);
        let new = ranks.partition_point(|&rank| rank < after) - usize::from(before < after);
        ranks[old] = after;
        shift(ranks, old, new);
        shift(ranking, old, new);
    }

    /// Offers `pick` up to `window` of a disk's lots. Each search goes on from the last.
    pub fn find_lot<T>(
        &mut self,
        disk: DiskId,
        shelf: Shelf,
        window: usize,
        mut pick: impl FnMut(&Self, Lot) -> Option<T>,
    ) -> Option<T> {
        /// A prime, so that the steps reach every lot.
        const STRIDE: usize = 15_485_863;
        // Only resting lots were shelved in a shuffled order.
        let step = if shelf == Shelf::Resting { 1 } else { STRIDE };
        let mut lots = std::mem::take(&mut self[disk].shelves[shelf as usize]);
        let (mut cursor, mut offered, mut found) = (self[disk].cursors[shelf as usize], 0, None);
        while found.is_none() && offered < window.min(lots.len()) {
            cursor = (cursor + step) % lots.len();
            if self.chunks(lots[cursor]) > 0 {
                found = pick(self, lots[cursor]);
                offered += 1;
            } else {
                lots.swap_remove(cursor);
                // That reorders the shelf, so a search that is to see all of it starts again.
                offered = if lots.len() <= window { 0 } else { offered };
            }
        }
        (self[disk].shelves[shelf as usize], self[disk].cursors[shelf as usize]) = (lots, cursor);
        found
    }
}

/// Takes one item of a list to another place.
fn shift<T>(list: &mut [T], from: usize, to: usize) {
    if from < to { list[from..=to].rotate_left(1) } else { list[to..=from].rotate_right(1) }
}
