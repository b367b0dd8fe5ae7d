//! The planner's input: the disks, and how many chunks lie on each set of them.

use super::CopyState;
use crate::ids::{DiskId, GroupId, SubclusterId};
use crate::report::Direction;
use smallvec::SmallVec;
use std::ops::{AddAssign, SubAssign};

/// The disks that hold one chunk, in rising order.
pub type DiskSet = SmallVec<DiskId, 4>;

/// The disks in `these` that `those` lacks.
pub fn difference(these: &[DiskId], those: &[DiskId]) -> impl Iterator<Item = DiskId> {
    these.iter().copied().filter(|disk| !those.contains(disk))
}

/// What a disk can be asked to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    Active,
    /// Not yet cleared of leftover files after a crash or an absence. It takes new chunks and repairs, and no part in
    /// levelling.
    Recovering,
    /// Readable, and to be emptied.
    Leaving,
    /// Out for now: its copies still count, but it can be neither read nor written.
    Away,
    /// Damaged: its copies no longer count, but may be read where there is no other.
    Failing,
    /// Gone: its copies neither count nor can be read.
    Lost,
}

impl Standing {
    pub fn is_writable(self) -> bool {
        matches!(self, Self::Active | Self::Recovering)
    }

    pub(super) fn is_readable(self) -> bool {
        !matches!(self, Self::Away | Self::Lost)
    }

    pub fn is_dead(self) -> bool {
        matches!(self, Self::Failing | Self::Lost)
    }

    /// What a copy on such a disk is worth to repair. One that is away counts, since it is expected back.
    pub fn copy_state(self, group: GroupId) -> CopyState {
        match self {
            Self::Lost => CopyState::Unreadable,
            Self::Failing => CopyState::Readable,
            Self::Active | Self::Recovering | Self::Leaving | Self::Away => CopyState::Counted(group),
        }
    }
}

#[derive(Clone, Debug)]
pub struct DiskView {
    pub id: DiskId,
    pub group: GroupId,
    pub subcluster: SubclusterId,
    pub standing: Standing,
    pub mark: Direction,
    /// Usage is `used` over `capacity`. `used` includes other people's files and the metadata.
    pub capacity: u64,
    pub used: u64,
    /// Bytes that chunks may still take: what is unused, less the reserve.
    pub room: u64,
    /// Copies of chunks that it holds.
    pub chunks: u64,
    /// The disk whose chunks it is to inherit.
    pub replaces: Option<DiskId>,
    /// A fast rebalance is using it, so new chunks go elsewhere if they can.
    pub busy: bool,
}

impl DiskView {
    /// An empty, active disk in subcluster 0.
    pub fn empty(id: DiskId, group: GroupId, capacity: u64) -> Self {
        Self {
            id,
            group,
            subcluster: SubclusterId(0),
            standing: Standing::Active,
            mark: Direction::Normal,
            capacity,
            used: 0,
            room: capacity,
            chunks: 0,
            replaces: None,
            busy: false,
        }
    }
}

/// All chunks that lie on the same disks and ask for the same number of copies. They are interchangeable, so
/// planning takes time by the class and not by the chunk.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Class {
    pub disks: DiskSet,
    pub wanted: u8,
}

/// How much a class holds. `bytes` counts one copy.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    pub chunks: u64,
    pub bytes: u64,
}

impl AddAssign for Tally {
    fn add_assign(&mut self, more: Self) {
        (self.chunks, self.bytes) = (self.chunks + more.chunks, self.bytes + more.bytes);
    }
}

impl SubAssign for Tally {
    fn sub_assign(&mut self, less: Self) {
        (self.chunks, self.bytes) = (self.chunks - less.chunks, self.bytes - less.bytes);
    }
}

#[derive(Clone, Debug, Default)]
pub struct Inventory {
    pub disks: Vec<DiskView>,
    pub classes: Vec<(Class, Tally)>,
    /// 0 in a flat pool.
    pub subcluster_size: u16,
    /// One entry for each slot that a dead disk left.
    pub vacancies: Vec<SubclusterId>,
    /// Subclusters that lost a healthy disk, and are not whole again.
    pub dissolving: Vec<SubclusterId>,
}

/// How much levelling a plan includes, beside repair and removal.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Round {
    None,
    /// Started by the pool itself: the floors and thresholds hold. `running` halves the threshold.
    Automatic {
        running: bool,
    },
    /// Caused by the operator: runs to the exact layout.
    Exact,
}
