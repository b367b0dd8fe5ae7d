//! A finished plan, and the reasons why it may fall short.

use super::{DiskSet, Inventory, Tally, Uneven, difference};
use crate::ids::DiskId;
use crate::units::show_size;
use std::fmt;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Plan {
    /// In the order to run them.
    pub transfers: Vec<Transfer>,
    /// Parallel to [`Inventory::disks`].
    pub used_after: Vec<u64>,
    /// Most urgent first.
    pub obstacles: Vec<Obstacle>,
    pub limit: Option<Uneven>,
}

impl Plan {
    pub fn bytes_to_copy(&self, inventory: &Inventory) -> u64 {
        self.transfers.iter().map(|transfer| transfer.bytes_to_copy(inventory)).fold(0, u64::saturating_add)
    }

    /// The obstacles as the operator is told them: one for each cause, however many copies its chunks have left.
    pub fn obstacles_by_cause(&self) -> Vec<Obstacle> {
        let mut merged: Vec<Obstacle> = Vec::new();
        for obstacle in &self.obstacles {
            if !merged.iter_mut().any(|earlier| earlier.absorb(obstacle)) {
                merged.push(*obstacle);
            }
        }
        merged
    }
}

/// Why chunks move, most urgent first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Urgency {
    Repair { copies_left: u8 },
    Removal,
    Rebalance,
}

/// Some chunks of one class, and the disks that are to hold them instead. Disks in `to` that the class lacks get a
/// copy, and then the others lose theirs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Transfer {
    /// An index into [`Inventory::classes`].
    pub class: usize,
    pub to: DiskSet,
    pub amount: Tally,
    pub urgency: Urgency,
}

impl Transfer {
    /// The disks that get a copy.
    pub fn gains(&self, inventory: &Inventory) -> impl Iterator<Item = DiskId> {
        difference(&self.to, self.origin(inventory))
    }

    /// The disks that lose theirs.
    pub fn losses(&self, inventory: &Inventory) -> impl Iterator<Item = DiskId> {
        difference(self.origin(inventory), &self.to)
    }

    /// Over all new copies.
    pub fn bytes_to_copy(&self, inventory: &Inventory) -> u64 {
        self.amount.bytes.saturating_mul(self.gains(inventory).count() as u64)
    }

    fn origin<'a>(&self, inventory: &'a Inventory) -> &'a [DiskId] {
        inventory.classes.get(self.class).map_or(&[], |(class, _)| &class.disks)
    }
}

/// Repair or removal that cannot be done.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Obstacle {
    pub urgency: Urgency,
    pub amount: Tally,
    pub cause: Cause,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Cause {
    /// `shortfall` is the bytes of the copies that found no place.
    NoRoom {
        shortfall: u64,
    },
    TooFewGroups {
        groups: usize,
        wanted: u8,
    },
    NoCopyAtHand,
}

impl Obstacle {
    /// Returns whether `other` is alike, and is now counted here.
    fn absorb(&mut self, other: &Obstacle) -> bool {
        match (&mut self.cause, other.cause) {
            _ if (self.urgency == Urgency::Removal) != (other.urgency == Urgency::Removal) => return false,
            (Cause::NoRoom { shortfall }, Cause::NoRoom { shortfall: more }) => {
                *shortfall = shortfall.saturating_add(more)
            }
            (cause, other) if *cause == other => {}
            _ => return false,
        }
        self.amount += other.amount;
        true
    }
}

impl fmt::Display for Obstacle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let noun = if self.amount.chunks == 1 { "chunk" } else { "chunks" };
        let verb = if self.urgency == Urgency::Removal { "moved" } else { "repaired" };
        write!(f, "{} {noun} ({}) cannot be {verb}: ", self.amount.chunks, show_size(self.amount.bytes))?;
        match self.cause {
            Cause::NoRoom { shortfall } => {
                write!(
                    f,
                    "the disks that could take a copy are {} short; add a disk or free space",
                    show_size(shortfall)
                )
            }
            Cause::TooFewGroups { groups, wanted } => write!(
                f,
                "{wanted} copies need {wanted} isolation groups, and the pool can use only {groups}; \
                 add a disk in another group or ask for fewer copies"
            ),
            Cause::NoCopyAtHand => write!(f, "no copy can be read; bring back a disk that holds one"),
        }
    }
}
