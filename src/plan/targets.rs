//! The most level usage that the groups allow, for each disk that takes part in levelling.

use super::draft::{Draft, Node};
use super::gauge::{POINT, Vessel, waterline};
use super::{Uneven, Urgency};
use crate::ids::{DiskId, GroupId};
use smallvec::SmallVec;
use std::collections::BTreeMap;

/// A disk that gives or takes. Its vessel counts bytes used, of which `fixed` cannot move.
#[derive(Clone, Copy)]
struct Member {
    disk: DiskId,
    fixed: f64,
    vessel: Vessel,
}

/// Sets [`Node::target`]. Returns, for each site, what keeps its targets apart.
pub fn aim(draft: &mut Draft) -> Vec<Option<Uneven>> {
    let takes_part = |node: &Node| node.gives || node.takes;
    let mut movable = vec![0.0; draft.nodes.len()];
    // `layers[site][k]` is the bytes of the chunks that have more than `k` movable copies in the site.
    let mut layers = vec![Vec::<f64>::new(); draft.sites.len()];
    for lot in draft.lots() {
        let bytes = draft.size(lot) * draft.chunks(lot) as f64;
        let mut seen = SmallVec::<usize, 8>::new();
        for &disk in draft.disks(lot).iter().filter(|&&disk| takes_part(&draft[disk])) {
            let site = draft[disk].site;
            let depth = seen.iter().filter(|&&other| other == site).count();
            if layers[site].len() == depth {
                layers[site].push(0.0);
            }
            layers[site][depth] += bytes;
            movable[usize::from(disk.0)] += bytes;
            seen.push(site);
        }
    }
    let aim_site = |(site, layers): (usize, &Vec<f64>)| {
        let mut groups = BTreeMap::<GroupId, Vec<Member>>::new();
        for &disk in draft.sites[site].ranking.iter().filter(|&&disk| takes_part(&draft[disk])) {
            let (node, used) = (&draft[disk], draft[disk].gauge.used);
            let fixed = used - movable[usize::from(disk.0)];
            let least = if node.gives { fixed } else { used };
            let most = if node.takes { used + node.headroom(Urgency::Rebalance) } else { used };
            let vessel = Vessel { capacity: node.gauge.capacity, least, most };
            groups.entry(node.group).or_default().push(Member { disk, fixed, vessel });
        }
        share_out(draft, &mut groups.into_values().collect::<Vec<_>>(), layers)
    };
    layers.iter().enumerate().map(aim_site).collect()
}

/// Fills all groups to one level. Any `k` groups can hold only the first `k` layers; if some would get more, they get
/// just those layers, and the others share the rest.
fn share_out(draft: &mut Draft, groups: &mut [Vec<Member>], layers: &[f64]) -> Option<Uneven> {
    let members = groups.iter().flatten();
    let total = members.clone().map(|member| member.fixed).sum::<f64>() + layers.iter().sum::<f64>();
    let level = waterline(members.map(|member| member.vessel), total);
    let load = |group: &[Member]| group.iter().map(|member| member.vessel.filled_to(level) - member.fixed).sum::<f64>();
    groups.sort_by(|a, b| load(b).total_cmp(&load(a)));

    let (mut overflow, mut worst, mut crowded) = (0.0, total.abs() * 1e-9, 0);
    for (k, (group, layer)) in groups.iter().zip(layers).enumerate().take(groups.len().saturating_sub(1)) {
        overflow += load(group) - layer;
        if overflow > worst {
            (worst, crowded) = (overflow, k + 1);
        }
    }
    if crowded > 0 {
        let (large, small) = groups.split_at_mut(crowded);
        let disk = large[0][0].disk;
        share_out(draft, large, &layers[..crowded]);
        share_out(draft, small, &layers[crowded..]);
        return Some(Uneven::Groups { disk });
    }
    for member in groups.iter().flatten() {
        draft[member.disk].target = member.vessel.filled_to(level);
    }
    let stuck = groups.iter().flatten().find(|member| member.fixed / member.vessel.capacity > level + POINT / 2.0);
    stuck.map(|member| Uneven::Immovable { disk: member.disk })
}
