//! Choosing which chunks of a class fill each of its transfers.
//!
//! They are taken evenly along the class, in file order, so that every file gives its share and ends up spread over
//! more disks. Between subclusters they are taken from the front instead, which keeps files whole.

use crate::disk::{Lane, Outcome, Pace};
use crate::ids::ChunkKey;
use crate::meta::{CLASS_INDEX, Meta};
use crate::plan::{Class, Crossing, Inventory, Tally, Transfer, Urgency};
use crate::store::Order;
use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

const ROWS_AT_ONCE: usize = 256;

/// A picker for each class that `transfers` draw on, in the order of the first that does.
pub fn pickers<'a>(
    inventory: &Inventory,
    transfers: impl Iterator<Item = &'a Transfer>,
    acceptable_difference: f64,
    order_for: impl Fn(&Transfer) -> Order,
) -> Vec<Picker> {
    let (mut pickers, mut places) = (Vec::new(), BTreeMap::new());
    for (number, transfer) in transfers.enumerate() {
        let (class, tally) = &inventory.classes[transfer.class];
        let place = *places.entry(transfer.class).or_insert_with(|| {
            pickers.push(Picker::new(class, *tally));
            pickers.len() - 1
        });
        let crossing = Crossing::of(inventory, transfer, acceptable_difference);
        let is_strict = transfer.urgency == Urgency::Rebalance;
        let quota = Quota::new(order_for(transfer), crossing, is_strict, transfer.amount, *tally, number);
        pickers[place].quotas.push(quota);
    }
    pickers
}

/// One transfer, and how much of it is still to be chosen.
pub struct Quota {
    pub order: Arc<Order>,
    pub crossing: Option<Crossing>,
    /// It never takes more than `left`, since levelling that overshoots would have to be undone.
    is_strict: bool,
    left: u64,
    share: f64,
    /// Its share of the bytes seen so far, less what it has taken.
    credit: f64,
    average_chunk: f64,
}

impl Quota {
    /// `number` staggers the quotas, so that they do not all take the same part of a file.
    fn new(
        order: Order,
        crossing: Option<Crossing>,
        is_strict: bool,
        amount: Tally,
        class: Tally,
        number: usize,
    ) -> Quota {
        let share = if crossing.is_some() { 1.0 } else { amount.bytes as f64 / class.bytes.max(1) as f64 };
        let average_chunk = class.bytes as f64 / class.chunks.max(1) as f64;
        let credit = average_chunk * (0.05 + 0.9 * (number as f64 * 0.618).fract());
        Quota { order: Arc::new(order), crossing, is_strict, left: amount.bytes, share, credit, average_chunk }
    }

    /// With less than an average chunk left, it cannot count on another that fits.
    fn is_owed(&self, bytes: u64) -> bool {
        self.credit >= bytes as f64 || (self.left as f64) < self.average_chunk
    }

    fn takes(&self, bytes: u64) -> bool {
        self.left >= if self.is_strict { bytes } else { 1 }
    }
}

#[derive(Clone, Copy)]
pub struct Pick {
    pub key: ChunkKey,
    pub bytes: u64,
    pub quota: usize,
}

pub struct Picker {
    pub quotas: Vec<Quota>,
    pub ready: VecDeque<Pick>,
    class: Class,
    /// The last chunk that was read from the index of the class.
    last_seen: Option<ChunkKey>,
    is_at_end: bool,
    /// Bytes of the class that have not been seen yet.
    unseen: u64,
}

impl Picker {
    fn new(class: &Class, tally: Tally) -> Picker {
        let (quotas, ready) = Default::default();
        Picker { quotas, ready, class: class.clone(), last_seen: None, is_at_end: false, unseen: tally.bytes }
    }

    /// Makes sure that `ready` has a chunk, if any is left to choose.
    pub async fn refill(&mut self, meta: &Meta, is_barred: impl Fn(ChunkKey) -> bool) -> Outcome {
        while self.ready.is_empty() && !self.is_at_end && self.quotas.iter().any(|quota| quota.left > 0) {
            let mut rows =
                CLASS_INDEX.scan_under(meta, self.class.clone()).surviving().in_lane(Lane::Background(Pace::Yielding));
            if let Some(last) = self.last_seen {
                rows = rows.starting_after((self.class.clone(), last));
            }
            let chunks = rows.take(ROWS_AT_ONCE).await?;
            self.is_at_end = chunks.len() < ROWS_AT_ONCE;
            for ((_, key), bytes) in chunks {
                self.last_seen = Some(key);
                if !is_barred(key) {
                    self.consider(key, bytes);
                }
                self.unseen = self.unseen.saturating_sub(bytes);
            }
        }
        Ok(())
    }

    fn consider(&mut self, key: ChunkKey, bytes: u64) {
        self.quotas.iter_mut().for_each(|quota| quota.credit += quota.share * bytes as f64);
        let must_take = self.quotas.iter().map(|quota| quota.left).sum::<u64>() + bytes > self.unseen;
        let willing = self
            .quotas
            .iter_mut()
            .enumerate()
            .filter(|(_, quota)| quota.takes(bytes) && (must_take || quota.is_owed(bytes)));
        let most_owed = |quota: &Quota| if quota.crossing.is_some() { f64::MAX } else { quota.credit };
        if let Some((number, quota)) =
            willing.rev().max_by(|(_, left), (_, right)| most_owed(left).total_cmp(&most_owed(right)))
        {
            (quota.left, quota.credit) = (quota.left.saturating_sub(bytes), quota.credit - bytes as f64);
            self.ready.push_back(Pick { key, bytes, quota: number });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ids::Ino;

    fn picks(sizes: &[u64], amounts: &[u64]) -> Vec<(u64, usize)> {
        let (class, total) = (
            Class { disks: Default::default(), wanted: 1 },
            Tally { chunks: sizes.len() as u64, bytes: sizes.iter().sum() },
        );
        let order = Order {
            from: class.clone(),
            to: Default::default(),
            lane: Lane::Foreground,
            salvage: false,
            cancel: Arc::default(),
        };
        let mut picker = Picker::new(&class, total);
        let quota = |(number, bytes): (usize, &u64)| {
            Quota::new(order.clone(), None, true, Tally { chunks: 0, bytes: *bytes }, total, number)
        };
        picker.quotas = amounts.iter().enumerate().map(quota).collect();
        for (index, bytes) in (0..).zip(sizes) {
            picker.consider(ChunkKey { ino: Ino(2), index }, *bytes);
            picker.unseen -= bytes;
        }
        picker.ready.iter().map(|pick| (pick.key.index, pick.quota)).collect()
    }

    #[test]
    fn a_quarter_is_every_fourth_chunk_so_that_files_spread() {
        assert_eq!(picks(&[10; 12], &[30]), [(3, 0), (7, 0), (11, 0)]);
    }

    #[test]
    fn quotas_that_add_up_to_the_class_take_all_of_it() {
        let taken = picks(&[10; 9], &[20, 40, 30]);
        assert_eq!([0, 1, 2].map(|quota| taken.iter().filter(|pick| pick.1 == quota).count()), [2, 4, 3]);
    }

    #[test]
    fn levelling_never_takes_more_than_its_amount() {
        assert_eq!(picks(&[100, 100, 5, 100], &[76]), [(2, 0)]);
    }
}
