//! Which subcluster each disk belongs to, and which changes to the disks are allowed.

use super::space::count_groups_up_to;
use super::{DiskView, Standing};
use crate::ids::{DiskId, GroupId, SubclusterId};
use std::collections::{BTreeMap, BTreeSet};

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum LayoutError {
    #[error(
        "{copies} copies need {copies} isolation groups, and the pool would have only {groups}; \
         add a disk in another group or ask for fewer copies"
    )]
    TooFewGroups { groups: usize, copies: u8 },
    #[error("a subcluster of {size} cannot hold {copies} copies; choose a subcluster size of at least {copies}")]
    SubclusterTooSmall { size: u16, copies: u8 },
    #[error(
        "subcluster {subcluster} could have only {groups} of the {copies} isolation groups that {copies} copies need; \
         use disks from other groups"
    )]
    SubclusterLacksGroups { subcluster: SubclusterId, groups: usize, copies: u8 },
    #[error(
        "subclusters {first} and {second} would both be partial, and only one may be; \
         first complete one of them, or remove all of its disks"
    )]
    TwoPartial { first: SubclusterId, second: SubclusterId },
}

/// Assigns every disk its subcluster. Size 0 makes the pool flat. A refusal changes nothing.
pub fn arrange(disks: &mut [DiskView], subcluster_size: u16, copies: u8) -> Result<(), LayoutError> {
    require_groups(disks.iter().filter(|disk| disk.standing != Standing::Leaving), copies)?;
    admit(disks, disks.len(), &mut Vec::new(), subcluster_size, copies)
}

/// Assigns the last `new` disks their subclusters: vacancies first, then the partial one, then new ones. A disk that
/// replaces another takes its slot. A refusal changes nothing.
pub fn admit(
    disks: &mut [DiskView],
    new: usize,
    vacancies: &mut Vec<SubclusterId>,
    subcluster_size: u16,
    copies: u8,
) -> Result<(), LayoutError> {
    let first_new = disks.len().saturating_sub(new);
    if subcluster_size == 0 {
        disks[first_new..].iter_mut().for_each(|disk| disk.subcluster = SubclusterId(0));
        return Ok(());
    }
    if subcluster_size < copies.into() {
        return Err(LayoutError::SubclusterTooSmall { size: subcluster_size, copies });
    }
    let attempt = |deal: fn(&mut Assignment)| {
        let mut assignment = Assignment::new(disks, first_new, vacancies, subcluster_size);
        assignment.fill_vacancies();
        deal(&mut assignment);
        assignment.assign_successors(first_new);
        assignment.check(first_new, copies).map(|()| assignment)
    };
    let assignment =
        attempt(Assignment::deal_in_order).or_else(|error| attempt(Assignment::deal_by_group).or(Err(error)))?;
    disks.clone_from_slice(&assignment.disks);
    *vacancies = assignment.vacancies;
    Ok(())
}

/// Checks that `leaving` may go, and returns the subclusters that this dissolves, which may be dissolving already.
/// A disk that is out or dead only leaves a vacancy, and one that is replaced leaves nothing. A refusal changes nothing.
pub fn release(
    disks: &[DiskView],
    leaving: &[DiskId],
    vacancies: &mut Vec<SubclusterId>,
    subcluster_size: u16,
    copies: u8,
) -> Result<Vec<SubclusterId>, LayoutError> {
    let stays = |disk: &&DiskView| disk.standing != Standing::Leaving && !leaving.contains(&disk.id);
    let lasting = || disks.iter().filter(stays).filter(|disk| !disk.standing.is_dead());
    let unreplaced = || disks.iter().filter(|disk| leaving.contains(&disk.id) && !is_replaced(disk, disks));
    // A like-for-like replacement is welcome even in a pool that lacks groups already.
    let replaced_in_group =
        |old: &DiskView| disks.iter().any(|new| new.replaces == Some(old.id) && new.group == old.group);
    if !disks.iter().filter(|disk| leaving.contains(&disk.id)).all(replaced_in_group) {
        require_groups(lasting(), copies)?;
    }
    if subcluster_size == 0 {
        return Ok(Vec::new());
    }

    let size = usize::from(subcluster_size);
    let before = slots_taken(disks, vacancies, |disk| disk.standing != Standing::Leaving);
    let mut vacant = vacancies.clone();
    let mut dissolving = BTreeSet::new();
    for disk in unreplaced() {
        if disk.standing.is_writable() {
            dissolving.insert(disk.subcluster);
        } else if disk.standing != Standing::Leaving && before.get(&disk.subcluster).is_some_and(|&taken| taken >= size)
        {
            vacant.push(disk.subcluster);
        }
    }
    let inhabited: BTreeSet<_> = disks.iter().filter(stays).map(|disk| disk.subcluster).collect();
    vacant.retain(|subcluster| inhabited.contains(subcluster) && !dissolving.contains(subcluster));
    let after = slots_taken(disks, &vacant, |disk| stays(&disk));
    let mut partial = after.iter().filter(|&(_, &taken)| taken < size).map(|(&subcluster, _)| subcluster);
    if let (Some(first), Some(second), false) = (partial.next(), partial.next(), dissolving.is_empty()) {
        return Err(LayoutError::TwoPartial { first, second });
    }
    // The last subcluster has nowhere to dissolve into, so it only shrinks.
    if inhabited.is_subset(&dissolving) {
        dissolving.retain(|subcluster| !inhabited.contains(subcluster));
    }
    *vacancies = vacant;
    Ok(dissolving.into_iter().collect())
}

fn require_groups<'a>(disks: impl Iterator<Item = &'a DiskView>, copies: u8) -> Result<(), LayoutError> {
    match count_groups_up_to(disks.map(|disk| disk.group), copies.into()) {
        groups if groups < copies.into() => Err(LayoutError::TooFewGroups { groups, copies }),
        _ => Ok(()),
    }
}

fn is_replaced(disk: &DiskView, disks: &[DiskView]) -> bool {
    disks.iter().any(|successor| successor.replaces == Some(disk.id) && successor.id != disk.id)
}

/// Counts each subcluster's vacancies, and its disks for which `counted` holds. A disk and its successor share
/// one slot.
pub(super) fn slots_taken(
    disks: &[DiskView],
    vacancies: &[SubclusterId],
    counted: impl Fn(&DiskView) -> bool,
) -> BTreeMap<SubclusterId, usize> {
    let replaced: BTreeSet<_> = disks.iter().filter_map(|disk| disk.replaces).collect();
    let members = disks.iter().filter(|disk| counted(disk) && !replaced.contains(&disk.id)).map(|disk| disk.subcluster);
    let mut taken = BTreeMap::new();
    for subcluster in members.chain(vacancies.iter().copied()) {
        *taken.entry(subcluster).or_default() += 1;
    }
    taken
}

/// One attempt to place the newcomers.
struct Assignment {
    disks: Vec<DiskView>,
    vacancies: Vec<SubclusterId>,
    size: usize,
    /// Indexes into `disks`.
    waiting: Vec<usize>,
    /// Slots beyond the vacancies, in the order to fill them.
    slots: Vec<SubclusterId>,
    /// Disks that will last, by subcluster and group.
    census: BTreeMap<(SubclusterId, GroupId), usize>,
}

impl Assignment {
    fn new(disks: &[DiskView], first_new: usize, vacancies: &[SubclusterId], size: u16) -> Self {
        let (members, size) = (&disks[..first_new], usize::from(size));
        let inherits = |disk: &DiskView| disks.iter().any(|old| disk.replaces == Some(old.id));
        let waiting: Vec<_> = (first_new..disks.len()).filter(|&index| !inherits(&disks[index])).collect();
        let taken = slots_taken(members, vacancies, |disk| disk.standing != Standing::Leaving);
        let in_use = |id: &SubclusterId| vacancies.contains(id) || members.iter().any(|disk| disk.subcluster == *id);
        let unopened = (0..=u16::MAX).map(SubclusterId).filter(|id| !in_use(id)).map(|id| (id, 0));
        let slots = taken.into_iter().chain(unopened);
        let slots = slots.flat_map(|(id, taken)| std::iter::repeat_n(id, size.saturating_sub(taken)));
        let slots = slots.take(waiting.len().saturating_sub(vacancies.len())).collect();
        let census = BTreeMap::new();
        let mut assignment =
            Self { disks: disks.to_vec(), vacancies: vacancies.to_vec(), size, waiting, slots, census };
        for (index, disk) in members.iter().enumerate() {
            if disk.standing != Standing::Leaving && !disk.standing.is_dead() && !is_replaced(disk, disks) {
                assignment.assign(index, disk.subcluster);
            }
        }
        assignment
    }

    fn assign(&mut self, index: usize, subcluster: SubclusterId) {
        self.disks[index].subcluster = subcluster;
        *self.census.entry((subcluster, self.disks[index].group)).or_default() += 1;
    }

    /// The first waiting disk whose group is rarest in `subcluster`: how many of its kind are there, and its place.
    fn most_needed(&self, subcluster: SubclusterId) -> Option<(usize, usize)> {
        let members =
            |index: usize| self.census.get(&(subcluster, self.disks[index].group)).copied().unwrap_or_default();
        self.waiting.iter().enumerate().map(|(place, &index)| (members(index), place)).min()
    }

    fn fill_vacancies(&mut self) {
        while let Some(((_, place), vacancy)) =
            (0..self.vacancies.len()).filter_map(|at| Some((self.most_needed(self.vacancies[at])?, at))).min()
        {
            let (index, subcluster) = (self.waiting.remove(place), self.vacancies.remove(vacancy));
            self.assign(index, subcluster);
        }
    }

    /// Keeps the order given, as far as that mixes the groups evenly.
    fn deal_in_order(&mut self) {
        for subcluster in std::mem::take(&mut self.slots) {
            if let Some((_, place)) = self.most_needed(subcluster) {
                let index = self.waiting.remove(place);
                self.assign(index, subcluster);
            }
        }
    }

    /// Spreads each group over all subclusters in turn, so that the first subcluster cannot use up a scarce group.
    fn deal_by_group(&mut self) {
        let rounds = self.slots.chunk_by(|a, b| a == b).flat_map(|slots| slots.iter().copied().enumerate());
        let mut slots: Vec<_> = rounds.collect();
        slots.sort_unstable();
        let mut waiting = std::mem::take(&mut self.waiting);
        waiting.sort_by_key(|&index| self.disks[index].group);
        for (index, (_, subcluster)) in waiting.into_iter().zip(slots) {
            self.assign(index, subcluster);
        }
    }

    fn assign_successors(&mut self, first_new: usize) {
        for index in first_new..self.disks.len() {
            if let Some(old) = self.disks.iter().find(|old| self.disks[index].replaces == Some(old.id)) {
                self.assign(index, old.subcluster);
            }
        }
    }

    /// Every subcluster that gained a disk must be able to reach `copies` groups with the slots it has left.
    fn check(&self, first_new: usize, copies: u8) -> Result<(), LayoutError> {
        for subcluster in self.disks[first_new..].iter().map(|disk| disk.subcluster) {
            let groups = self.census.range((subcluster, GroupId(0))..=(subcluster, GroupId(u16::MAX)));
            let counted: usize = groups.clone().map(|(_, disks)| disks).sum();
            let groups = groups.count() + self.size.saturating_sub(counted);
            if groups < copies.into() {
                return Err(LayoutError::SubclusterLacksGroups { subcluster, groups, copies });
            }
        }
        Ok(())
    }
}
