//! Brings all copies of a chunk that spans subclusters into one.

use super::draft::{Draft, Lot};
use super::gauge::{Gauge, Vessel, waterline};
use super::{DiskSet, Urgency};
use std::cmp::Reverse;

/// A step settles this fraction of a subcluster's share of what is left.
const STEP: f64 = 0.05;
/// Chunks that a forming subcluster may be over its share before one that is on its way in turns back.
const FORMING_GRACE: f64 = 4.0;

pub fn gather(draft: &mut Draft) {
    if draft.sites.len() < 2 {
        return;
    }
    let waits = |lot| {
        draft.disks(lot).iter().map(|&disk| &draft.sites[draft[disk].site]).any(|site| site.forming && !site.steady)
    };
    let spans = |&lot: &Lot| draft.is_resting(lot) && draft.spans_sites(draft.disks(lot));
    let mut spanning: Vec<_> =
        draft.lots().filter(spans).filter(|&lot| draft.all_active(draft.disks(lot)) && !waits(lot)).collect();
    // Chunks with most copies together choose first: they have most to lose.
    spanning.sort_by_cached_key(|&lot| {
        let disks = draft.disks(lot);
        Reverse(disks.iter().map(|&disk| draft.count_in_site(disks, draft[disk].site) as u8).max())
    });
    let mut ledger = Ledger::new(draft, &spanning);
    for lot in spanning {
        while draft.chunks(lot) > 0
            && let Some((site, to)) = ledger.choose(draft, lot)
        {
            let copies = to.len() as f64;
            let step = ledger.shortage(site).min(ledger.unsettled * STEP / ledger.hosts.len() as f64) / copies;
            let step = step.max(draft.least_step(lot));
            let bytes = draft.send_about(lot, step, to, Urgency::Rebalance) as f64 * draft.size(lot) * copies;
            ledger.settled[site].used += bytes;
            ledger.unsettled -= bytes;
        }
    }
}

/// What each site holds, leaving out the chunks that have yet to choose one.
struct Ledger {
    settled: Vec<Gauge>,
    unsettled: f64,
    hosts: Vec<usize>,
    final_usage: f64,
}

impl Ledger {
    fn new(draft: &Draft, spanning: &[Lot]) -> Self {
        let mut settled: Vec<_> = draft.sites.iter().map(|site| site.gauge).collect();
        let mut unsettled = 0.0;
        for &lot in spanning {
            let bytes = draft.size(lot) * draft.chunks(lot) as f64;
            for &disk in draft.disks(lot) {
                settled[draft[disk].site].used -= bytes;
                unsettled += bytes;
            }
        }
        let hosts = draft.hosts();
        let gauges = hosts.iter().map(|&site| settled[site]);
        let vessels = gauges.clone().map(|Gauge { capacity, .. }| Vessel { capacity, least: 0.0, most: capacity });
        let final_usage = waterline(vessels, Gauge::total(gauges).used + unsettled);
        Self { settled, unsettled, hosts, final_usage }
    }

    fn shortage(&self, site: usize) -> f64 {
        self.final_usage * self.settled[site].capacity - self.settled[site].used
    }

    /// A site that has a copy already and is short of its share, or else the emptiest.
    fn choose(&self, draft: &Draft, lot: Lot) -> Option<(usize, DiskSet)> {
        let disks = draft.disks(lot);
        let bytes = draft.size(lot) * disks.len() as f64;
        let by_usage = |a: &usize, b: &usize| self.settled[*a].usage().total_cmp(&self.settled[*b].usage());
        let home = |site| Some((site, draft.home_in(lot, disks, site, Urgency::Rebalance)?));
        let wants = |&site: &usize| {
            let least = if draft.sites[site].forming { -FORMING_GRACE * bytes } else { bytes / 2.0 };
            !draft.sites[site].dissolving && self.shortage(site) >= least
        };
        let mut holders: Vec<_> = disks.iter().map(|&disk| draft[disk].site).filter(wants).collect();
        let claim = |site: usize| (draft.sites[site].forming, draft.count_in_site(disks, site));
        holders.sort_by(|a, b| claim(*b).cmp(&claim(*a)).then(by_usage(a, b)));
        holders.into_iter().find_map(home).or_else(|| {
            let mut hosts = self.hosts.clone();
            hosts.sort_by(by_usage);
            hosts.into_iter().find_map(home)
        })
    }
}
