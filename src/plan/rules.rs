//! Where a copy may go: the rules on groups and room that every stage shares.

use super::draft::{Draft, Lot};
use super::gauge::whole_chunks;
use super::{DiskSet, Standing, Urgency, difference};
use crate::ids::DiskId;
use crate::report::Direction;

/// One copy of a lot changing disks.
#[derive(Clone, Copy)]
pub struct Hop {
    pub lot: Lot,
    pub from: DiskId,
    pub to: DiskId,
}

impl Draft<'_> {
    pub fn shares_group(&self, disk: DiskId, others: &[DiskId]) -> bool {
        others.iter().any(|&other| self[other].group == self[disk].group)
    }

    pub fn count_groups(&self, disks: &[DiskId]) -> usize {
        (0..disks.len()).filter(|&at| !self.shares_group(disks[at], &disks[..at])).count()
    }

    /// The copies that `lot` would lack on `disks`. Copies that are away count, but at least one must be on a writable
    /// disk.
    pub fn lacking(&self, lot: Lot, disks: &[DiskId]) -> usize {
        let none_at_hand = !disks.iter().any(|&disk| self[disk].standing.is_writable());
        self.wanted(lot).saturating_sub(self.count_groups(disks)).max(none_at_hand.into())
    }

    pub fn spans_sites(&self, disks: &[DiskId]) -> bool {
        disks.windows(2).any(|pair| self[pair[0]].site != self[pair[1]].site)
    }

    pub fn count_in_site(&self, disks: &[DiskId], site: usize) -> usize {
        disks.iter().filter(|&&disk| self[disk].site == site).count()
    }

    /// Levelling moves a chunk as a whole only if all its disks may take part.
    pub fn all_active(&self, disks: &[DiskId]) -> bool {
        disks.iter().all(|&disk| self[disk].standing == Standing::Active)
    }

    /// Whether `disk` can take a copy of `size` beside those on `others`.
    pub fn accepts(&self, disk: DiskId, others: &[DiskId], size: f64, urgency: Urgency) -> bool {
        let node = &self[disk];
        let willing =
            urgency != Urgency::Rebalance || (node.standing == Standing::Active && node.mark != Direction::Source);
        willing && !self.shares_group(disk, others) && node.headroom(urgency) >= size
    }

    /// Adds the emptiest disks of `site` that accept a copy, until `lot` would lack none on `disks`.
    pub fn extend_in_site(&self, disks: &mut DiskSet, lot: Lot, site: usize, urgency: Urgency) -> bool {
        let (mut lacking, size) = (self.lacking(lot, disks), self.size(lot));
        for last_resort in [false, true] {
            for &disk in &self.sites[site].ranking {
                if lacking == 0 {
                    return true;
                }
                if (self[disk].mark == Direction::Source) == last_resort && self.accepts(disk, disks, size, urgency) {
                    disks.push(disk);
                    lacking -= 1;
                }
            }
        }
        lacking == 0
    }

    /// Disks for all copies of `lot` in `site`, keeping those of `kept` that are there already.
    pub fn home_in(&self, lot: Lot, kept: &[DiskId], site: usize, urgency: Urgency) -> Option<DiskSet> {
        let mut disks: DiskSet = kept.iter().copied().filter(|&disk| self[disk].site == site).collect();
        self.extend_in_site(&mut disks, lot, site, urgency).then_some(disks)
    }

    /// The sites that may receive whole chunks, emptiest first.
    pub fn hosts(&self) -> Vec<usize> {
        let mut hosts: Vec<_> = (0..self.sites.len()).filter(|&site| !self.sites[site].dissolving).collect();
        hosts.sort_by(|&a, &b| self.sites[a].gauge.usage().total_cmp(&self.sites[b].gauge.usage()));
        hosts
    }

    /// The fewest bytes to send in a step where all of `lot` is to go, so that a vast lot takes few steps.
    pub fn least_step(&self, lot: Lot) -> f64 {
        self.size(lot) * self.chunks(lot) as f64 / 4096.0
    }

    /// Sends as many chunks as come to `bytes` and have room on `to`, but at least one. Returns how many.
    pub fn send_about(&mut self, lot: Lot, bytes: f64, to: DiskSet, urgency: Urgency) -> u64 {
        let room = difference(&to, self.disks(lot)).map(|disk| self[disk].headroom(urgency)).fold(bytes, f64::min);
        let chunks = ((room / self.size(lot)) as u64).clamp(1, self.chunks(lot));
        self.send(lot, chunks, to, urgency);
        chunks
    }

    /// Whether the hop keeps the number of groups. An imagined disk may neither take a repair or a removal, nor pass
    /// chunks between its real siblings, which could then trade them for ever.
    pub fn allows(&self, Hop { lot, from, to }: Hop) -> bool {
        let disks = self.disks(lot);
        let keeps_groups =
            if self[from].group == self[to].group { !disks.contains(&to) } else { !self.shares_group(to, disks) };
        let puts_off_mending = self[to].imagined && self.urgency(lot) != Urgency::Rebalance;
        let is_local = || self.origin(lot).iter().all(|&disk| self[disk].site == self[to].site);
        let makes_real = self[from].imagined && !self[to].imagined && is_local();
        keeps_groups && !puts_off_mending && !makes_real
    }

    /// Whether the hop only revises the draft, and adds nothing to copy.
    pub fn is_free(&self, Hop { lot, from, to }: Hop) -> bool {
        !self.origin(lot).contains(&from) || self.origin(lot).contains(&to)
    }

    /// How many chunks can make the hop.
    pub fn most_chunks(&self, hop: Hop) -> u64 {
        let urgency = if self.is_free(hop) { self.urgency(hop.lot) } else { Urgency::Rebalance };
        whole_chunks(self[hop.to].headroom(urgency), self.size(hop.lot)).min(self.chunks(hop.lot))
    }

    pub fn hop(&mut self, Hop { lot, from, to }: Hop, chunks: u64) {
        let disks = self.disks(lot).iter().map(|&disk| if disk == from { to } else { disk }).collect();
        self.send(lot, chunks, disks, self.urgency(lot));
    }
}
