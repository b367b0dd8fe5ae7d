//! What the disks hold, and what would be missed without them.

use crate::blocks::BlockSet;
use crate::disk::{Lane, Outcome, Pace};
use crate::ids::{ChunkKey, DiskId, Ino};
use crate::meta::{CLASS_INDEX, Scan};
use crate::plan::{Class, CopyState, Risk, Standing, Tally, difference, risk};
use crate::pool::Pool;
use std::collections::{BTreeMap, BTreeSet};

fn disks_with(pool: &Pool, standing: Standing) -> Vec<DiskId> {
    let roster = pool.members.roster();
    roster
        .members
        .iter()
        .filter(|member| pool.store.space.standing(member) == standing)
        .map(|member| member.id)
        .collect()
}

/// The disks that may hold leftover files from a crash or an absence.
pub fn unswept_disks(pool: &Pool) -> Vec<DiskId> {
    disks_with(pool, Standing::Recovering)
}

pub fn classes_on(pool: &Pool, disk: DiskId) -> Vec<(Class, Tally)> {
    let mut classes = pool.meta.census();
    classes.retain(|(class, _)| class.disks.contains(&disk));
    classes
}

/// Whether a disk holds a replica, or a listed copy of any chunk.
pub fn is_needed(pool: &Pool, disk: DiskId) -> bool {
    pool.members.roster().replicas.contains(&disk) || !classes_on(pool, disk).is_empty()
}

/// Chunks that are in fewer isolation groups than they want copies, not counting dead disks.
pub fn chunks_lacking_copies(pool: &Pool) -> u64 {
    let views = pool.store.space.views(&pool.members.roster());
    let states: BTreeMap<_, _> = views.iter().map(|view| (view.id, view.standing.copy_state(view.group))).collect();
    let state = |disk| states.get(&disk).copied().unwrap_or(CopyState::Unreadable);
    let lacks = |class: &Class| !class.disks.is_empty() && risk(&class.disks, class.wanted, state) != Risk::Safe;
    pool.meta.census().iter().filter(|(class, _)| lacks(class)).map(|(_, tally)| tally.chunks).sum()
}

/// Whether there are copies to drop. Copies on disks that are away are neither dropped nor counted.
pub fn has_surplus_copies(pool: &Pool) -> bool {
    let away = disks_with(pool, Standing::Away);
    pool.meta.census().iter().any(|(class, _)| difference(&class.disks, &away).count() > class.wanted.into())
}

/// The classes that would be lost with these disks. A copy on a disk that has gone back in time does not save one.
pub fn classes_only_on(pool: &Pool, disks: &[DiskId]) -> Vec<(Class, Tally)> {
    let state = |disk| {
        let is_left = !disks.contains(&disk) && pool.members.disk(disk).condition().is_reachable();
        if is_left && !pool.store.cx.is_behind(disk) { CopyState::Readable } else { CopyState::Unreadable }
    };
    let mut classes = pool.meta.census();
    classes.retain(|(class, _)| {
        class.disks.iter().any(|disk| disks.contains(disk)) && risk(&class.disks, class.wanted, state) == Risk::Lost
    });
    classes
}

/// The files that would lose data with these disks, in rising order.
pub async fn files_only_on(pool: &Pool, disks: &[DiskId]) -> Outcome<Vec<Ino>> {
    let (mut files, mut packs, whole) = (BTreeSet::new(), BTreeMap::new(), BlockSet::of(0..pool.geometry.blocks()));
    for (class, _) in classes_only_on(pool, disks) {
        let mut chunks = chunks_in(pool, class);
        while let Some((_, key)) = chunks.next_key().await? {
            if key.ino == Ino::PACKS {
                packs.insert(key, whole.clone());
            } else {
                files.extend(pool.files.damage.users(key, &whole).await?);
            }
        }
    }
    files.extend(pool.files.damage.owners(&packs).await?);
    Ok(files.into_iter().collect())
}

/// The chunks of a class, in file order.
pub fn chunks_in(pool: &Pool, class: Class) -> Scan<'_, (Class, ChunkKey), u64> {
    CLASS_INDEX.scan_under(&pool.meta, class).in_lane(Lane::Background(Pace::Unyielding))
}
