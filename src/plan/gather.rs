//! Brings all copies of a chunk that spans subclusters into one.

use super::draft::{Draft, Lot, Site};
use super::gauge::{Gauge, Vessel, waterline};
use super::{DiskSet, Urgency};

/// A step settles this fraction of a subcluster's share of what is left.
const STEP: f64 = 0.05;
/// Copies that rounding may leave a forming subcluster over its share.
const FORMING_GRACE: f64 = 16.0;

pub fn gather(draft: &mut Draft) {
    if draft.sites.len() < 2 {
        return;
    }
    let spans = |&lot: &Lot| draft.is_resting(lot) && draft.spans_sites(draft.disks(lot));
    let waits = |lot| bound_for(draft, lot).is_some_and(|site| !draft.sites[site].steady);
    let free = |&lot: &Lot| draft.all_active(draft.disks(lot)) && !waits(lot);
    let mut spanning: Vec<_> = draft.lots().filter(spans).filter(free).collect();
    // Chunks with most copies together choose first, as they have most to lose. Those bound for a forming subcluster
    // come last, and there the ones with fewest copies in it are the first to turn back.
    spanning.sort_by_cached_key(|&lot| {
        let count = |site| draft.count_in_site(draft.disks(lot), site) as i16;
        let most_together = draft.disks(lot).iter().map(|&disk| count(draft[disk].site)).max().unwrap_or_default();
        bound_for(draft, lot).map_or(-most_together, count)
    });
    let mut ledger = Ledger::new(draft, &spanning);
    for lot in spanning {
        while draft.chunks(lot) > 0
            && let Some((site, to)) = ledger.choose(draft, lot)
        {
            let copies = to.len() as f64;
            let step = ledger.step(draft, lot, site) / copies;
            let bytes = draft.send_about(lot, step, to, Urgency::Rebalance) as f64 * draft.size(lot) * copies;
            ledger.settled[site].used += bytes;
            ledger.unsettled -= bytes;
            if let Some(forming) = bound_for(draft, lot) {
                ledger.settled[forming].used -= bytes;
            }
        }
    }
    for (index, site) in draft.sites.iter_mut().enumerate().filter(|(_, site)| site.forming) {
        site.allowance = ledger.shortage(index);
    }
}

/// The forming site that holds a copy of `lot`, and may yet hold all. Such a chunk is taken to be on its way in.
fn bound_for(draft: &Draft, lot: Lot) -> Option<usize> {
    let awaits = |site: &Site| site.forming && (!site.steady || site.groups >= draft.wanted(lot));
    draft.disks(lot).iter().map(|&disk| draft[disk].site).find(|&site| awaits(&draft.sites[site]))
}

/// What each site holds or has on its way in, leaving out the chunks that have yet to choose one.
struct Ledger {
    settled: Vec<Gauge>,
    unsettled: f64,
    hosts: Vec<usize>,
    final_usage: f64,
}

impl Ledger {
    fn new(draft: &Draft, spanning: &[Lot]) -> Self {
        let hosts = draft.hosts();
        let mut settled: Vec<_> = draft.sites.iter().map(|site| site.gauge).collect();
        let (mut unsettled, mut total) = (0.0, Gauge::total(hosts.iter().map(|&site| settled[site])).used);
        for &lot in spanning {
            let (bytes, forming) = (draft.size(lot) * draft.chunks(lot) as f64, bound_for(draft, lot));
            for site in draft.disks(lot).iter().map(|&disk| draft[disk].site) {
                settled[site].used -= bytes;
                unsettled += bytes;
                if let Some(forming) = forming {
                    settled[forming].used += bytes;
                }
                if draft.sites[site].dissolving {
                    total += bytes;
                }
            }
        }
        let capacities = hosts.iter().map(|&site| settled[site].capacity);
        let final_usage = waterline(capacities.map(|capacity| Vessel { capacity, least: 0.0, most: capacity }), total);
        Self { settled, unsettled, hosts, final_usage }
    }

    fn shortage(&self, site: usize) -> f64 {
        self.final_usage * self.settled[site].capacity - self.settled[site].used
    }

    /// The bytes of `lot`, over all copies, to settle in `site` before choosing again.
    fn step(&self, draft: &Draft, lot: Lot, site: usize) -> f64 {
        let step = (self.unsettled * STEP / self.hosts.len() as f64).max(draft.least_step(lot));
        match bound_for(draft, lot) {
            Some(forming) if forming == site => step,
            Some(forming) => {
                step.min(self.settled[forming].surplus_over(self.settled[site])).min(-self.shortage(forming))
            }
            None => step.min(self.shortage(site)).max(draft.least_step(lot)),
        }
    }

    /// A site that has a copy already and is short of its share, or else the emptiest. A chunk turns back only
    /// from a forming site that is well over its share, where no donation could have put it.
    fn choose(&self, draft: &Draft, lot: Lot) -> Option<(usize, DiskSet)> {
        let (disks, forming) = (draft.disks(lot), bound_for(draft, lot));
        let home = |site| Some((site, draft.home_in(lot, disks, site, Urgency::Rebalance)?));
        let relieves = |forming: usize, site: usize| {
            self.shortage(forming) < -FORMING_GRACE * draft.grain
                && self.settled[forming].narrows(self.settled[site], draft.grain * disks.len() as f64)
        };
        let open =
            |&site: &usize| !draft.sites[site].dissolving && forming.is_none_or(|forming| relieves(forming, site));
        let wants = |&site: &usize| self.shortage(site) >= draft.size(lot) * disks.len() as f64 / 2.0;
        let by_usage = |a: &usize, b: &usize| self.settled[*a].usage().total_cmp(&self.settled[*b].usage());
        let held = |&site: &usize| draft.count_in_site(disks, site);
        let mut holders: Vec<_> = disks.iter().map(|&disk| draft[disk].site).filter(open).filter(wants).collect();
        holders.sort_by(|a, b| held(b).cmp(&held(a)).then(by_usage(a, b)));
        holders.into_iter().find_map(home).or_else(|| {
            let mut hosts: Vec<_> = self.hosts.iter().copied().filter(open).collect();
            hosts.sort_by(by_usage);
            hosts.into_iter().chain(forming).find_map(home)
        })
    }
}
