//! What every disk of a pool records about all of them.

use super::{Feature, Geometry};
use crate::ids::{DiskId, SubclusterId};
use crate::report::Direction;
use crate::text::Text;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};
use uuid::Uuid;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Member {
    pub id: DiskId,
    pub uuid: Uuid,
    /// Where it was last seen.
    pub path: Text,
    pub group: Option<Text>,
    /// The drives underneath it. Their names change, so they are looked up anew whenever it is found.
    #[serde(default)]
    pub drives: BTreeSet<String>,
    pub subcluster: SubclusterId,
    /// The operator's cap on the pool's bytes there.
    pub size: Option<u64>,
    /// As last seen, for when it is missing.
    pub capacity: u64,
    pub mark: Direction,
    pub leaving: bool,
    /// It may leave with the only copy of something.
    pub forced: bool,
    pub replaces: Option<DiskId>,
    pub offline: bool,
    pub damaged: bool,
    /// It did not get this roster.
    pub away: bool,
    /// It may hold chunk files that nothing refers to.
    pub unswept: bool,
    /// It lacks writes that it had taken, as an older image does. Its copies are doubtful until they are verified.
    #[serde(default)]
    pub behind: bool,
    /// The last frame of the metadata when the pool was first mounted without it.
    #[serde(default)]
    pub left_at: Option<u64>,
    /// The pool had been unmounted in good order before that mount.
    #[serde(default)]
    pub left_clean: bool,
    /// It turned up with frames past `left_at`, so the pool that is mounted went on from an older state than its.
    #[serde(default)]
    pub ahead: bool,
    /// Metadata was lost, so its unlisted chunk files may be all that is left of some file. They are not swept.
    #[serde(default)]
    pub keeps_unlisted: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Roster {
    pub pool: Uuid,
    /// The additions to the format that the pool uses. A program that does not know one refuses the pool.
    #[serde(default)]
    pub features: BTreeSet<String>,
    pub chunk_size: Geometry,
    /// Rises with every change.
    pub epoch: u64,
    /// A random number for each time that the pool went on without a disk. Halves that were written apart differ here.
    pub lineage: Vec<u64>,
    /// The last of `lineage` may not have reached every disk, so nothing has been written on the strength of it.
    pub tentative: bool,
    /// The last daemon stopped in good order.
    pub clean: bool,
    pub members: Vec<Member>,
    pub next_disk: DiskId,
    /// The disks that each hold all acknowledged metadata.
    pub replicas: Vec<DiskId>,
    /// Only those that the operator has set.
    pub settings: BTreeMap<String, String>,
    pub paused: bool,
    /// The operator caused a round of rebalancing that has not yet ended.
    pub exact_round: bool,
    pub vacancies: Vec<SubclusterId>,
    pub dissolving: Vec<SubclusterId>,
}

impl Member {
    /// What `disk clear` resets: everything that is held against the disk until the operator has seen it.
    pub fn clear(&mut self) {
        self.damaged = false;
        self.unswept |= std::mem::take(&mut self.keeps_unlisted);
    }
}

impl Roster {
    pub fn uses(&self, feature: Feature) -> bool {
        self.features.contains(feature.name())
    }

    pub fn member(&self, id: DiskId) -> Option<&Member> {
        self.members.iter().find(|member| member.id == id)
    }

    pub fn edit(&mut self, id: DiskId, change: impl FnOnce(&mut Member)) {
        self.members.iter_mut().find(|member| member.id == id).map(change);
    }

    pub(super) fn durable_lineage(&self) -> &[u64] {
        &self.lineage[..self.lineage.len().saturating_sub(self.tentative.into())]
    }

    /// Of two rosters with a common history, the later is the greater.
    pub(super) fn recency(&self) -> (usize, u64) {
        (self.durable_lineage().len(), self.epoch)
    }

    /// Whether everything acknowledged under `other` is part of this roster's history.
    pub fn descends_from(&self, other: &Roster) -> bool {
        self.pool == other.pool && self.lineage.starts_with(other.durable_lineage())
    }

    /// What the host keeps, to tell whether the disks at hand are the latest.
    pub(super) fn witness(&self) -> Vec<u8> {
        serde_json::to_vec(&(self.epoch, &self.lineage)).expect("numbers always encode")
    }

    pub(super) fn is_confirmed_by(&self, witness: &[u8]) -> bool {
        serde_json::from_slice::<(u64, Vec<u64>)>(witness)
            .is_ok_and(|(epoch, lineage)| self.epoch >= epoch && self.lineage.starts_with(&lineage))
    }
}
