//! Which disks are to hold the metadata: three, or as many as any file has copies, that are staying, and in different
//! isolation groups where the pool has them.

use super::{DiskView, Standing};
use crate::ids::DiskId;
use std::cmp::Reverse;

const LEAST_REPLICAS: u8 = 3;

#[derive(Debug, PartialEq)]
pub enum ReplicaStep {
    Add(DiskId),
    Drop(DiskId),
}

/// The next change, given each replica's disk and whether it is tainted. `needed` is the size of a replica.
pub fn next_replica_step(
    disks: &[DiskView],
    replicas: &[(DiskId, bool)],
    needed: u64,
    copies: u8,
) -> Option<ReplicaStep> {
    let wanted = usize::from(copies.max(LEAST_REPLICAS));
    let is_staying = |disk: &&DiskView| disk.standing.is_writable();
    let holds = |disk: &&DiskView| replicas.iter().any(|(id, _)| *id == disk.id);
    let sound: Vec<_> = disks.iter().filter(is_staying).filter(|disk| replicas.contains(&(disk.id, false))).collect();
    let sharing_group =
        |disk: &DiskView| sound.iter().filter(|other| other.id != disk.id && other.group == disk.group).count();
    let candidates =
        disks.iter().filter(is_staying).filter(|disk| !holds(disk) && (disk.room > needed || sound.len() < 2));
    let candidate = candidates.min_by_key(|disk| (sharing_group(disk), Reverse(disk.room)));
    let crowded = sound.iter().max_by_key(|disk| (sharing_group(disk), Reverse(disk.room)));
    let unsound = replicas.iter().map(|(id, _)| *id).find(|id| sound.iter().all(|disk| disk.id != *id));
    // A disk that is out for a while gets its replica back, unless a single one would be left meanwhile.
    let can_wait = sound.len() >= 2 && unsound.is_none() && disks.iter().any(|disk| disk.standing == Standing::Away);

    match (candidate, crowded, unsound) {
        (Some(new), ..) if sound.len() < wanted && !can_wait => Some(ReplicaStep::Add(new.id)),
        (_, _, Some(old)) if !sound.is_empty() => Some(ReplicaStep::Drop(old)),
        (_, Some(old), _) if sound.len() > wanted => Some(ReplicaStep::Drop(old.id)),
        (Some(new), Some(old), _) if sharing_group(new) == 0 && sharing_group(old) > 0 && !can_wait => {
            Some(ReplicaStep::Add(new.id))
        }
        // A replica with no room to grow in makes way for one on a disk with plenty.
        (Some(new), Some(old), _) if old.room == 0 && new.room > 2 * needed && sharing_group(new) == 0 && !can_wait => {
            Some(ReplicaStep::Add(new.id))
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ids::GroupId;

    fn converge(groups: &[u16], leaving: Option<usize>, start: &[u16]) -> Vec<u16> {
        let mut disks: Vec<_> =
            (0..).zip(groups).map(|(id, group)| DiskView::empty(DiskId(id), GroupId(*group), 100)).collect();
        leaving.into_iter().for_each(|number| disks[number].standing = Standing::Leaving);
        let mut replicas: Vec<_> = start.iter().map(|id| (DiskId(*id), false)).collect();
        while let Some(step) = next_replica_step(&disks, &replicas, 1, 2) {
            match step {
                ReplicaStep::Add(id) => replicas.push((id, false)),
                ReplicaStep::Drop(id) => replicas.retain(|(other, _)| *other != id),
            }
            assert!(replicas.len() >= start.len().min(groups.len() - 1), "a replica went before its successor came");
        }
        replicas.into_iter().map(|(id, _)| id.0).collect()
    }

    #[test]
    fn replicas_spread_over_groups_and_leave_a_leaving_disk() {
        assert_eq!(converge(&[0, 0, 1, 1, 2], None, &[]), [0, 2, 4]);
        assert_eq!(converge(&[0, 0, 1, 2], None, &[0, 1, 2]), [0, 2, 3]);
        assert_eq!(converge(&[0, 1, 2, 3], Some(0), &[0, 1, 2]), [1, 2, 3]);
        assert_eq!(converge(&[0, 1], Some(0), &[0, 1]), [1]);
    }
}
