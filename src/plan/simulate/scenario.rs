//! What to simulate, and the limits on it.

use crate::ids::{DiskId, GroupId, MAX_COPIES};
use crate::plan::{DiskView, LayoutError, Obstacle};
use crate::units::{GIB, UnitError, parse_size};
use std::str::FromStr;

const MOST_DISKS: usize = 2_000;
const MOST_CHUNKS: u64 = 100_000_000;
/// With [`Scenario::placements`].
const MOST_LISTED_CHUNKS: u64 = 1_000_000;
/// Disks added or removed one at a time.
const MOST_STEPS: usize = 200;
const LARGEST_DISK: u64 = 1 << 50;
/// Steps times classes of chunks, since every step plans over all classes.
const MOST_WORK: f64 = 2e7;

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum SimulateError {
    #[error("{0:?} is not a list of disks; write it like 6x1T or 4x8T,2x16T")]
    DiskList(String),
    #[error(transparent)]
    Size(#[from] UnitError),
    #[error("{what} must be from 1 to {most}")]
    OutOfRange { what: &'static str, most: u64 },
    #[error("the fill must be above 0 and at most 99 percent")]
    Fill,
    #[error("there is no disk {0} to remove; the first disks are numbered from 0 to {1}")]
    NoSuchDisk(usize, usize),
    #[error("the chunks would be smaller than a byte; use fewer chunks or larger disks")]
    ChunksTooSmall,
    #[error("too many chunks and disks to simulate one at a time; use fewer, or change the disks at once")]
    TooSlow,
    #[error("the chunks do not fit on the first disks, given the copies and groups; lower the fill or use more chunks")]
    DoesNotFit,
    #[error(transparent)]
    Layout(#[from] LayoutError),
    #[error("{0}")]
    Stuck(Obstacle),
}

fn require(what: &'static str, value: u64, most: u64) -> Result<(), SimulateError> {
    (1..=most).contains(&value).then_some(()).ok_or(SimulateError::OutOfRange { what, most })
}

/// The sizes of some disks, written like `6x1T` or `4x8T,2x16T`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DiskList(Vec<u64>);

impl DiskList {
    pub fn sizes(&self) -> &[u64] {
        &self.0
    }

    /// What is left without the disks of these numbers.
    pub fn without(&self, numbers: &[usize]) -> DiskList {
        DiskList((0..).zip(&self.0).filter(|(number, _)| !numbers.contains(number)).map(|(_, size)| *size).collect())
    }
}

impl FromStr for DiskList {
    type Err = SimulateError;

    fn from_str(text: &str) -> Result<Self, SimulateError> {
        let mut sizes = Vec::new();
        for part in text.split(',') {
            let (count, size) = part.split_once(['x', 'X']).unwrap_or(("1", part));
            let count = count.trim().parse::<u64>().ok().filter(|&count| count > 0);
            let count = count.ok_or_else(|| SimulateError::DiskList(text.into()))?;
            let size = parse_size(size)?;
            require("the number of disks", count.saturating_add(sizes.len() as u64), MOST_DISKS as u64)?;
            require("a disk's size in bytes", size, LARGEST_DISK)?;
            sizes.extend(std::iter::repeat_n(size, count as usize));
        }
        Ok(Self(sizes))
    }
}

/// One change to the disks.
#[derive(Clone, Debug)]
pub enum Step {
    /// The disk that it replaces, if any, leaves.
    Add(DiskView),
    Remove(DiskId),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Scenario {
    pub from: DiskList,
    pub to: DiskList,
    /// Disks of `from` that go, even if `to` has one of their size.
    pub remove: Vec<usize>,
    pub copies: u8,
    /// Disk `i` is in group `i % groups`. Without it, each disk is its own group.
    pub groups: Option<u16>,
    /// 0 for a flat pool.
    pub subcluster_size: u16,
    pub chunks: u64,
    /// The percentage of the first disks that all copies fill.
    pub fill: f64,
    /// Let each disk's moves finish before the next is added or removed.
    pub one_at_a_time: bool,
    /// List each chunk's disks.
    pub placements: bool,
}

impl Scenario {
    /// Goes at once from `from` disks to `to`, all of one size, in as many groups as there are copies.
    pub fn with_equal_disks(copies: u8, subcluster_size: u16, chunks: u64, from: usize, to: usize) -> Self {
        let [from, to] = [from, to].map(|count| DiskList(vec![1024 * GIB; count]));
        let (remove, groups, fill) = (Vec::new(), Some(copies.into()), 30.0);
        Self {
            from,
            to,
            remove,
            copies,
            groups,
            subcluster_size,
            chunks,
            fill,
            one_at_a_time: false,
            placements: false,
        }
    }

    /// What turns the first disks into the last. Disks of equal size stay, the earliest first. Of the others, each new
    /// one replaces an old one while there is any, and is numbered after all before it.
    pub fn steps(&self) -> Vec<Step> {
        let (mut arriving, mut leaving) = (self.to.sizes().to_vec(), Vec::new());
        for (number, size) in self.from.sizes().iter().enumerate() {
            match arriving.iter().position(|other| other == size).filter(|_| !self.remove.contains(&number)) {
                Some(place) => drop(arriving.remove(place)),
                None => leaving.push(DiskId(number as u16)),
            }
        }
        // Those that were named are the first to be replaced.
        leaving.sort_by_key(|disk| !self.remove.contains(&disk.0.into()));
        let mut leaving = leaving.into_iter();
        let arrive = |(number, size)| {
            let (new, replaces) = (self.disk(number, size), leaving.next());
            let group = replaces.filter(|_| self.groups.is_some()).map_or(new.group, |old| self.group(old.0));
            Step::Add(DiskView { group, replaces, ..new })
        };
        let mut steps: Vec<_> = (self.from.sizes().len()..).zip(arriving).map(arrive).collect();
        steps.extend(leaving.rev().map(Step::Remove));
        steps
    }

    pub(super) fn check(&self) -> Result<(), SimulateError> {
        let (from, to) = (self.from.sizes(), self.to.sizes());
        require("the number of copies", self.copies.into(), MAX_COPIES.into())?;
        require("the number of groups", self.groups.unwrap_or(1).into(), MOST_DISKS as u64)?;
        require("the subcluster size", self.subcluster_size.max(1).into(), MOST_DISKS as u64)?;
        require("the number of chunks", self.chunks, MOST_CHUNKS)?;
        if self.placements {
            require("the number of chunks to list", self.chunks, MOST_LISTED_CHUNKS)?;
        }
        if !(self.fill > 0.0 && self.fill <= 99.0) {
            return Err(SimulateError::Fill);
        }
        if let Some(disk) = self.remove.iter().find(|number| **number >= from.len()) {
            return Err(SimulateError::NoSuchDisk(*disk, from.len() - 1));
        }
        if self.chunk_size() == 0 {
            return Err(SimulateError::ChunksTooSmall);
        }
        if self.one_at_a_time {
            let steps = self.steps().len();
            require("the number of disks to change one at a time", steps.max(1) as u64, MOST_STEPS as u64)?;
            let disks = from.len().max(to.len()) as f64;
            let partners = if self.subcluster_size == 0 { disks } else { self.subcluster_size.into() };
            let classes = (disks * partners.powi(i32::from(self.copies) - 1)).min(self.chunks as f64);
            if steps as f64 * if self.placements { self.chunks as f64 } else { classes } > MOST_WORK {
                return Err(SimulateError::TooSlow);
            }
        }
        Ok(())
    }

    pub(super) fn chunk_size(&self) -> u64 {
        let capacity: u64 = self.from.sizes().iter().sum();
        (capacity as f64 * self.fill / 100.0 / (self.chunks as f64 * f64::from(self.copies))) as u64
    }

    /// Disk `number`, empty.
    pub(super) fn disk(&self, number: usize, size: u64) -> DiskView {
        DiskView::empty(DiskId(number as u16), self.group(number as u16), size)
    }

    fn group(&self, number: u16) -> GroupId {
        GroupId(self.groups.map_or(number, |groups| number % groups))
    }
}
