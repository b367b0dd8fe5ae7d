//! The arithmetic of usage, the same for a disk and for a subcluster.

use super::DiskView;

/// The usage from which levelling sends nothing more.
pub const FULL: f64 = 0.99;
/// One percentage point of usage.
pub const POINT: f64 = 0.01;

#[derive(Clone, Copy, Debug)]
pub struct Gauge {
    pub used: f64,
    pub capacity: f64,
}

impl Gauge {
    pub fn new(used: f64, capacity: f64) -> Self {
        Self { used, capacity: capacity.max(1.0) }
    }

    pub fn of(disk: &DiskView) -> Self {
        Self::new(disk.used as f64, disk.capacity as f64)
    }

    pub fn total(gauges: impl Iterator<Item = Self>) -> Self {
        let (used, capacity) = gauges.fold((0.0, 0.0), |sum, gauge| (sum.0 + gauge.used, sum.1 + gauge.capacity));
        Self::new(used, capacity)
    }

    pub fn usage(self) -> f64 {
        self.used / self.capacity
    }

    /// The bytes that, given to `taker`, would make the two equally full.
    pub fn surplus_over(self, taker: Self) -> f64 {
        (self.usage() - taker.usage()) / (1.0 / self.capacity + 1.0 / taker.capacity)
    }

    /// Whether giving `bytes` to `taker` leaves a smaller gap. The margin keeps rounding from swapping a tie for ever.
    pub fn narrows(self, taker: Self, bytes: f64) -> bool {
        self.surplus_over(taker) > bytes * 0.501 + (self.used.abs() + taker.used.abs()) * 1e-14
    }

    /// What `bytes` more would add to the sum of `used² / capacity`. That sum is least in a level pool, and falls with
    /// every move that narrows a gap, which is why planning comes to rest.
    pub fn added_imbalance(self, bytes: f64) -> f64 {
        bytes * (2.0 * self.used + bytes) / self.capacity
    }
}

/// Something to fill, with bounds on what it may hold.
#[derive(Clone, Copy, Debug)]
pub struct Vessel {
    pub capacity: f64,
    pub least: f64,
    pub most: f64,
}

impl Vessel {
    pub fn filled_to(self, usage: f64) -> f64 {
        (usage * self.capacity).min(self.most).max(self.least)
    }
}

/// The usage at which `vessels` hold `total` between them.
pub fn waterline(vessels: impl Iterator<Item = Vessel> + Clone, total: f64) -> f64 {
    let (mut low, mut high) = (0.0, vessels.clone().map(|vessel| vessel.most / vessel.capacity).fold(0.0, f64::max));
    for _ in 0..64 {
        let middle = (low + high) / 2.0;
        if vessels.clone().map(|vessel| vessel.filled_to(middle)).sum::<f64>() < total {
            low = middle;
        } else {
            high = middle;
        }
    }
    high
}

/// How many chunks of `size` fit in `bytes`, forgiving the rounding of a computed target.
pub fn whole_chunks(bytes: f64, size: f64) -> u64 {
    (bytes / size + 1e-6) as u64
}

/// The gap between the greatest and the least of some amounts.
pub fn spread(amounts: impl Iterator<Item = f64> + Clone) -> f64 {
    amounts.clone().fold(0.0, f64::max) - amounts.fold(f64::INFINITY, f64::min)
}
