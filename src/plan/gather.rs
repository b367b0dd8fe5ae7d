//! Brings all copies of a chunk that spans subclusters into one.

use super::draft::{Draft, Lot, Site};
use super::gauge::{Gauge, Vessel, waterline};
use super::{DiskSet, Urgency};

/// A step assigns this fraction of a subcluster's share of what is left.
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
    // Chunks with most copies in one site choose first, since any other site would cost them most moves. Those bound
    // for a forming subcluster come last. Among them, those with fewest copies there are the first to be sent back.
    spanning.sort_by_cached_key(|&lot| {
        let count = |site| draft.count_in_site(draft.disks(lot), site) as i16;
        let most_together = draft.disks(lot).iter().map(|&disk| count(draft[disk].site)).max().unwrap_or_default();
        bound_for(draft, lot).map_or(-most_together, count)
    });
    let mut totals = Totals::new(draft, &spanning);
    for lot in spanning {
        while draft.chunks(lot) > 0
            && let Some((site, to)) = totals.choose(draft, lot)
        {
            let copies = to.len() as f64;
            let step = totals.step(draft, lot, site) / copies;
            let bytes = draft.send_about(lot, step, to, Urgency::Rebalance) as f64 * draft.size(lot) * copies;
            totals.assigned[site].used += bytes;
            totals.unassigned -= bytes;
            if let Some(forming) = bound_for(draft, lot) {
                totals.assigned[forming].used -= bytes;
            }
        }
    }
    for (index, site) in draft.sites.iter_mut().enumerate().filter(|(_, site)| site.forming) {
        site.allowance = totals.shortage(index);
    }
}

/// The forming site that holds a copy of `lot`, and may yet hold all. Such a chunk is taken to be on its way in.
fn bound_for(draft: &Draft, lot: Lot) -> Option<usize> {
    let awaits = |site: &Site| site.forming && (!site.steady || site.groups >= draft.wanted(lot));
    draft.disks(lot).iter().map(|&disk| draft[disk].site).find(|&site| awaits(&draft.sites[site]))
}

/// What each site holds or has on its way in, leaving out the chunks that have yet to choose one.
struct Totals {
    assigned: Vec<Gauge>,
    unassigned: f64,
    hosts: Vec<usize>,
    final_usage: f64,
}

impl Totals {
    fn new(draft: &Draft, spanning: &[Lot]) -> Self {
        let hosts = draft.hosts();
        let mut assigned: Vec<_> = draft.sites.iter().map(|site| site.gauge).collect();
        let (mut unassigned, mut total) = (0.0, Gauge::total(hosts.iter().map(|&site| assigned[site])).used);
        for &lot in spanning {
            let (bytes, forming) = (draft.size(lot) * draft.chunks(lot) as f64, bound_for(draft, lot));
            for site in draft.disks(lot).iter().map(|&disk| draft[disk].site) {
                assigned[site].used -= bytes;
                unassigned += bytes;
                if let Some(forming) = forming {
                    assigned[forming].used += bytes;
                }
                if draft.sites[site].dissolving {
                    total += bytes;
                }
            }
        }
        let capacities = hosts.iter().map(|&site| assigned[site].capacity);
        let final_usage = waterline(capacities.map(|capacity| Vessel { capacity, least: 0.0, most: capacity }), total);
        Self { assigned, unassigned, hosts, final_usage }
    }

    fn shortage(&self, site: usize) -> f64 {
        self.final_usage * self.assigned[site].capacity - self.assigned[site].used
    }

    /// The bytes of `lot`, over all copies, to assign to `site` before choosing again.
    fn step(&self, draft: &Draft, lot: Lot, site: usize) -> f64 {
        let step = (self.unassigned * STEP / self.hosts.len() as f64).max(draft.least_step(lot));
        match bound_for(draft, lot) {
            Some(forming) if forming == site => step,
            Some(forming) => {
                step.min(self.assigned[forming].surplus_over(self.assigned[site])).min(-self.shortage(forming))
            }
            None => step.min(self.shortage(site)).max(draft.least_step(lot)),
        }
    }

    /// Chooses a site that has a copy already and is short of its share, or else the emptiest. A chunk that is bound
    /// for a forming site goes elsewhere only if that site is so far over its share that no donation can have sent it
    /// there.
    fn choose(&self, draft: &Draft, lot: Lot) -> Option<(usize, DiskSet)> {
        let (disks, forming) = (draft.disks(lot), bound_for(draft, lot));
        let home = |site| Some((site, draft.home_in(lot, disks, site, Urgency::Rebalance)?));
        let relieves = |forming: usize, site: usize| {
            self.shortage(forming) < -FORMING_GRACE * draft.largest_chunk
                && self.assigned[forming].narrows(self.assigned[site], draft.largest_chunk * disks.len() as f64)
        };
        let open =
            |&site: &usize| !draft.sites[site].dissolving && forming.is_none_or(|forming| relieves(forming, site));
        let wants = |&site: &usize| self.shortage(site) >= draft.size(lot) * disks.len() as f64 / 2.0;
        let by_usage = |a: &usize, b: &usize| self.assigned[*a].usage().total_cmp(&self.assigned[*b].usage());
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
