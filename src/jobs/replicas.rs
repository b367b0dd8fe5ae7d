//! Keeping three sound replicas of the metadata, or as many as any file has copies, on disks that are staying, in different groups where there are any.

use super::{Again, Jobs};
use crate::disk::Outcome;
use crate::events::{Kind, Level};
use crate::ids::{DiskId, Ino};
use crate::plan::{DiskView, Standing};
use crate::pool::Mending;
use crate::text::Text;
use std::cmp::Reverse;

const LEAST_REPLICAS: u8 = 3;

#[derive(Debug, PartialEq)]
pub enum Step {
    Add(DiskId),
    Drop(DiskId),
}

/// The next change, given each replica's disk and whether it is tainted. `needed` is the size of a replica.
pub fn next_step(disks: &[DiskView], replicas: &[(DiskId, bool)], needed: u64, copies: u8) -> Option<Step> {
    let wanted = usize::from(copies.max(LEAST_REPLICAS));
    let is_staying = |disk: &&DiskView| disk.standing.is_writable();
    let holds = |disk: &&DiskView| replicas.iter().any(|(id, _)| *id == disk.id);
    let sound: Vec<_> = disks.iter().filter(is_staying).filter(|disk| replicas.contains(&(disk.id, false))).collect();
    let fellows =
        |disk: &DiskView| sound.iter().filter(|other| other.id != disk.id && other.group == disk.group).count();
    let candidates =
        disks.iter().filter(is_staying).filter(|disk| !holds(disk) && (disk.room > needed || sound.len() < 2));
    let candidate = candidates.min_by_key(|disk| (fellows(disk), Reverse(disk.room)));
    let crowded = sound.iter().max_by_key(|disk| (fellows(disk), Reverse(disk.room)));
    let unsound = replicas.iter().map(|(id, _)| *id).find(|id| sound.iter().all(|disk| disk.id != *id));
    // A disk that is out for a while gets its replica back, unless a single one would be left meanwhile.
    let can_wait = sound.len() >= 2 && unsound.is_none() && disks.iter().any(|disk| disk.standing == Standing::Away);

    match (candidate, crowded, unsound) {
        (Some(new), ..) if sound.len() < wanted && !can_wait => Some(Step::Add(new.id)),
        (_, _, Some(old)) if !sound.is_empty() => Some(Step::Drop(old)),
        (_, Some(old), _) if sound.len() > wanted => Some(Step::Drop(old.id)),
        (Some(new), Some(old), _) if fellows(new) == 0 && fellows(old) > 0 && !can_wait => Some(Step::Add(new.id)),
        // A replica with no room to grow in makes way for one on a disk with plenty.
        (Some(new), Some(old), _) if old.room == 0 && new.room > 2 * needed && fellows(new) == 0 && !can_wait => {
            Some(Step::Add(new.id))
        }
        _ => None,
    }
}

/// What a scrub or a check says of a bad replica.
pub fn damaged_replica(disk: &Text) -> String {
    format!("The metadata on {disk} is damaged.")
}

impl Jobs {
    /// The disks whose replica has failed a read.
    pub(super) fn tainted_replicas(&self) -> Vec<DiskId> {
        self.pool.meta.replicas().into_iter().filter_map(|(disk, tainted)| tainted.then_some(disk)).collect()
    }

    pub(super) fn replica_step(&self) -> Option<Step> {
        let (members, replicas) = (&self.pool.members, self.pool.meta.replicas());
        let needed =
            replicas.iter().map(|(disk, _)| members.disk(*disk).ledger.lock().metadata_bytes).max().unwrap_or(0);
        let mut views = self.pool.views(&members.roster());
        views.iter_mut().for_each(|view| view.room = members.disk(view.id).ledger.lock().usage().metadata_room());
        next_step(&views, &replicas, needed, self.most_copies()).filter(|_| self.pool.meta.failure().is_none())
    }

    /// That the root directory or any chunk asks for.
    pub(super) fn most_copies(&self) -> u8 {
        let of_chunks = self.pool.meta.census().into_iter().map(|(class, _)| class.wanted);
        of_chunks.chain(self.pool.cached_node(Ino::ROOT).map(|root| root.read(|inode| inode.copies))).max().unwrap_or(1)
    }

    /// Whether the metadata needs healing, mending or another set of disks.
    pub(super) fn replicas_need_work(&self) -> bool {
        let is_damaged = !self.tainted_replicas().is_empty() || !self.pool.meta.lost().is_empty();
        (is_damaged && self.pool.meta.failure().is_none()) || self.replica_step().is_some()
    }

    pub(super) async fn keep_replicas(&self) -> Again {
        let _replicating = self.replicating.lock().await;
        if !self.replicas_need_work() {
            return Ok(None);
        }
        // A replica that cannot be healed where it is may still get a successor on another disk.
        let (healed, mut stepped) = (self.pool.meta.heal().await, Ok(()));
        while stepped.is_ok()
            && !self.pool.stopping.is_set()
            && let Some(step) = self.replica_step()
        {
            stepped = self.take_replica_step(&step).await;
        }
        let healed = if self.tainted_replicas().is_empty() { Ok(()) } else { healed };
        let outcome = Mending::run(&self.pool, false).await.and(healed).and(stepped);
        self.board.lock().replica_trouble = outcome.err();
        outcome.map(|()| None)
    }

    async fn take_replica_step(&self, step: &Step) -> Outcome {
        let (Step::Add(id) | Step::Drop(id)) = step;
        let (meta, disk) = (&self.pool.meta, self.pool.members.disk(*id));
        let outcome = match step {
            Step::Add(_) => meta
                .add_replica(&disk, &self.pool.stopping)
                .await
                .inspect(|()| disk.record(Level::Info, Kind::Metadata, "now has a replica of the metadata")),
            Step::Drop(_) => meta.drop_replica(*id).await,
        };
        if outcome.is_ok() && disk.condition().is_writable() {
            let _ = meta.remove_leftovers(&disk).await;
        }
        outcome
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ids::GroupId;

    fn settle(groups: &[u16], leaving: Option<usize>, start: &[u16]) -> Vec<u16> {
        let mut disks: Vec<_> =
            (0..).zip(groups).map(|(id, group)| DiskView::empty(DiskId(id), GroupId(*group), 100)).collect();
        leaving.into_iter().for_each(|number| disks[number].standing = Standing::Leaving);
        let mut replicas: Vec<_> = start.iter().map(|id| (DiskId(*id), false)).collect();
        while let Some(step) = next_step(&disks, &replicas, 1, 2) {
            match step {
                Step::Add(id) => replicas.push((id, false)),
                Step::Drop(id) => replicas.retain(|(other, _)| *other != id),
            }
            assert!(replicas.len() >= start.len().min(groups.len() - 1), "a replica went before its successor came");
        }
        replicas.into_iter().map(|(id, _)| id.0).collect()
    }

    #[test]
    fn replicas_spread_over_groups_and_leave_a_leaving_disk() {
        assert_eq!(settle(&[0, 0, 1, 1, 2], None, &[]), [0, 2, 4]);
        assert_eq!(settle(&[0, 0, 1, 2], None, &[0, 1, 2]), [0, 2, 3]);
        assert_eq!(settle(&[0, 1, 2, 3], Some(0), &[0, 1, 2]), [1, 2, 3]);
        assert_eq!(settle(&[0, 1], Some(0), &[0, 1]), [1]);
    }
}
