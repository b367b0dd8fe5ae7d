//! What the disks hold, and what would be missed without them.

use super::Jobs;
use crate::blocks::BlockSet;
use crate::disk::{Lane, Outcome, Pace};
use crate::ids::{DiskId, Ino};
use crate::meta::{Cursor, Row};
use crate::plan::{Class, Isolation, Standing, Tally, difference};
use std::collections::BTreeMap;

impl Jobs {
    pub(super) fn disks_that(&self, is_chosen: impl Fn(Standing) -> bool) -> Vec<DiskId> {
        let roster = self.pool.members.roster();
        roster.members.iter().filter(|member| is_chosen(self.pool.standing(member))).map(|member| member.id).collect()
    }

    pub(super) fn classes_on(&self, disk: DiskId) -> Vec<(Class, Tally)> {
        let mut classes = self.pool.meta.census();
        classes.retain(|(class, _)| class.disks.contains(&disk));
        classes
    }

    /// Whether a disk holds a replica, or a listed copy of any chunk.
    pub(super) fn is_needed(&self, disk: DiskId) -> bool {
        self.pool.members.roster().replicas.contains(&disk) || !self.classes_on(disk).is_empty()
    }

    /// Chunks that are in fewer isolation groups than they want copies, not counting dead disks.
    pub(super) fn lacking_copies(&self) -> u64 {
        let views = self.pool.views(&self.pool.members.roster());
        let living: Isolation = views.iter().filter(|view| !view.standing.is_dead()).collect();
        let lacks = |class: &Class| !class.disks.is_empty() && living.groups_of(&class.disks) < class.wanted.into();
        self.pool.meta.census().iter().filter(|(class, _)| lacks(class)).map(|(_, tally)| tally.chunks).sum()
    }

    /// Whether there are copies to drop. One on a disk that is away stays, and makes none at hand surplus.
    pub(super) fn has_surplus_copies(&self) -> bool {
        let away = self.disks_that(|standing| standing == Standing::Away);
        self.pool.meta.census().iter().any(|(class, _)| difference(&class.disks, &away).count() > class.wanted.into())
    }

    /// The classes that have a copy on these disks, and elsewhere none at hand that is beyond doubt.
    pub(super) fn classes_only_on(&self, disks: &[DiskId]) -> Vec<(Class, Tally)> {
        let is_elsewhere = |disk: &DiskId| {
            !disks.contains(disk)
                && self.pool.members.disk(*disk).condition().is_reachable()
                && !self.pool.is_behind(*disk)
        };
        let mut classes = self.pool.meta.census();
        classes.retain(|(class, _)| {
            class.disks.iter().any(|disk| disks.contains(disk)) && !class.disks.iter().any(is_elsewhere)
        });
        classes
    }

    /// In rising order.
    pub(super) async fn files_only_on(&self, disks: &[DiskId]) -> Outcome<Vec<Ino>> {
        let (mut files, mut packs) = (Vec::new(), BTreeMap::new());
        for (class, _) in self.classes_only_on(disks) {
            let mut chunks = self.chunks_in(&class);
            while let Some((row, _)) = chunks.next().await? {
                let key = row.last_chunk()?;
                if key.ino == Ino::PACKS {
                    packs.insert(key, BlockSet::of(0..self.pool.geometry.blocks()));
                } else if files.last() != Some(&key.ino) {
                    files.push(key.ino);
                }
            }
        }
        files.extend(self.pool.owners(&packs).await?);
        files.sort_unstable();
        files.dedup();
        Ok(files)
    }

    /// Rows whose keys end in the chunks of a class, in file order.
    pub(super) fn chunks_in(&self, class: &Class) -> Cursor<'_> {
        self.pool.meta.scan(Row::Classed.class(class)).in_lane(Lane::Background(Pace::Unyielding))
    }
}
