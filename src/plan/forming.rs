//! Plans for a forming subcluster as if it were finished.
//!
//! Imagined disks fill its empty slots. A copy meant for one of them stays where it is, so each newcomer takes only its
//! final share, and has nothing to pass on when its siblings arrive.

use super::draft::{Draft, Node};
use super::gauge::Gauge;
use super::{DiskSet, DiskView, difference};
use crate::ids::{DiskId, GroupId};
use std::cmp::Reverse;

pub fn imagine_missing_disks(draft: &mut Draft) {
    let whole = draft.sites.iter().filter(|site| !site.forming && !site.dissolving);
    let Some(model) = whole.max_by_key(|site| (site.ranking.len(), Reverse(site.id))) else { return };
    let mut model: Vec<GroupId> = model.ranking.iter().map(|&disk| draft[disk].group).collect();
    model.sort_unstable();
    for site in 0..draft.sites.len() {
        if draft.sites[site].forming && draft.sites[site].steady {
            complete(draft, site, &model);
        }
    }
}

/// Adds imagined disks of the average size of those present, in the groups that the site lacks most compared with
/// `model`, a whole site.
fn complete(draft: &mut Draft, site: usize, model: &[GroupId]) {
    let members = draft.sites[site].ranking.clone();
    let mean = |of: fn(&Node) -> f64| members.iter().map(|&disk| of(&draft[disk])).sum::<f64>() / members.len() as f64;
    let (capacity, foreign) = (mean(|node| node.gauge.capacity), mean(|node| node.foreign));
    for _ in members.len()..draft.inventory.subcluster_size.into() {
        let present = |group| draft.sites[site].ranking.iter().filter(|&&disk| draft[disk].group == group).count();
        let neediest =
            model.chunk_by(|a, b| a == b).min_by_key(|group| present(group[0]) as isize - group.len() as isize);
        let (Some(group), Ok(id)) = (neediest, u16::try_from(draft.nodes.len())) else { break };
        let mut node = Node::new(&DiskView::empty(DiskId(id), group[0], capacity as u64));
        (node.site, node.imagined, node.foreign, node.gauge) = (site, true, foreign, Gauge::new(foreign, capacity));
        draft.nodes.push(node);
        draft.sites[site].ranking.push(DiskId(id));
    }
    draft.measure_site(site);
}

/// Keeps an old copy for each that was meant for an imagined disk.
pub fn forget_imagined_disks(draft: &mut Draft) {
    let mut moves = std::mem::take(&mut draft.moves);
    for moving in &mut moves {
        let Some(site) = moving.to.iter().find(|&&disk| draft[disk].imagined).map(|&disk| draft[disk].site) else {
            continue;
        };
        let copies = moving.to.len();
        moving.to.retain(|disk| !draft[*disk].imagined);
        let origin = &draft.inventory.classes[moving.class as usize].0.disks;
        let new: DiskSet = difference(&moving.to, origin).collect();
        let mut old: DiskSet = difference(origin, &moving.to).filter(|&disk| !draft.shares_group(disk, &new)).collect();
        old.sort_by_key(|&disk| (draft[disk].site != site, draft.rank(disk)));
        old.truncate(copies - moving.to.len());
        moving.to.extend(old);
        moving.to.sort_unstable();
    }
    draft.moves = moves;
}
