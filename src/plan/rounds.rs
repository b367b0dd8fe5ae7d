//! Which disks take part in levelling, and when it starts.

use super::draft::{Draft, Node};
use super::gauge::{Gauge, POINT};
use super::level::level;
use super::pass::Spend;
use super::{Round, Standing, Uneven, targets};
use crate::report::Direction;

/// In an automatic round, only a disk with more chunks than this counts toward the average, or gives.
pub const LEAST_CHUNKS: u64 = 100;
/// In an automatic round, a disk smaller than this takes no part.
pub const LEAST_CAPACITY: f64 = 1e9;
/// While a subcluster forms, usage rests on moves that are only imagined, and that the next plan may imagine
/// differently. Gaps of this few chunks wait until it is whole.
const FORMING_SLACK: f64 = 4.0;

/// Redirects the copies that are to be made anyway, so that they leave the disks as level as they can.
pub fn spread_new_copies(draft: &mut Draft) {
    if draft.moves.is_empty() {
        return;
    }
    assign_roles(draft, |node| (node.standing.is_writable(), true));
    targets::aim(draft);
    (0..draft.sites.len()).for_each(|site| level(draft, site, Spend::Nothing));
}

/// Levels the disks within each subcluster that is due. Returns what keeps them from equal usage.
pub fn level_disks(draft: &mut Draft, round: Round) -> Option<Uneven> {
    spread_new_copies(draft);
    let floors = matches!(round, Round::Automatic { .. });
    assign_roles(draft, |node| {
        let large = !floors || node.gauge.capacity >= LEAST_CAPACITY;
        (node.standing == Standing::Active && large, !floors || node.chunks > LEAST_CHUNKS)
    });
    let limits = targets::aim(draft);
    let slack = if draft.nodes.iter().any(|node| node.imagined) { FORMING_SLACK } else { 1.0 };
    for (site, limit) in limits.iter().enumerate() {
        if !draft.sites[site].dissolving && is_due(draft, site, round, limit.is_some()) {
            level(draft, site, Spend::Moves { slack });
        }
    }
    overriding_limit(draft).or(limits.into_iter().flatten().next())
}

/// `role` says whether a disk takes part, and whether it may then give. Marked disks never take part.
fn assign_roles(draft: &mut Draft, role: impl Fn(&Node) -> (bool, bool)) {
    for node in &mut draft.nodes {
        let (takes_part, may_give) = role(node);
        node.takes = takes_part && node.mark == Direction::Normal;
        node.gives = node.takes && may_give && !node.inherits;
    }
}

fn is_due(draft: &Draft, site: usize, round: Round, limited: bool) -> bool {
    let band = match round {
        Round::None => return false,
        Round::Exact => return true,
        Round::Automatic { running: false } => POINT,
        Round::Automatic { running: true } => POINT / 2.0,
    };
    let nodes = || draft.sites[site].ranking.iter().map(|&disk| &draft[disk]).filter(|node| node.takes);
    let average = Gauge::total(nodes().filter(|node| node.gives).map(|node| node.gauge)).usage();
    let outlying =
        |node: &Node| node.gauge.usage() < average - band || (node.gives && node.gauge.usage() > average + band);
    // Where the average is out of reach, some disk is always an outlier, and every write would start a round.
    let improvable = !limited || nodes().any(|node| node.excess().abs() > band * node.gauge.capacity);
    nodes().any(outlying) && improvable
}

/// A state of the pool that takes precedence over usage.
fn overriding_limit(draft: &Draft) -> Option<Uneven> {
    let marked =
        draft.inventory.disks.iter().find(|disk| disk.standing == Standing::Active && disk.mark != Direction::Normal);
    let mut inhabited = draft.sites.iter().filter(|site| draft.sites.len() > 1 && !site.ranking.is_empty());
    marked.map(|disk| Uneven::Marked { disk: disk.id }).or_else(|| {
        inhabited.find_map(|site| match site {
            _ if site.dissolving => Some(Uneven::Dissolving { subcluster: site.id }),
            _ if site.forming => Some(Uneven::Forming { subcluster: site.id }),
            _ => site.lacks_disk.then_some(Uneven::Vacancy { subcluster: site.id }),
        })
    })
}
