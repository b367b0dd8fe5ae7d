//! A change to the disks, which is tried on a copy of the roster and recorded only if nothing speaks against it.

use crate::admin::forecast::forecast;
use crate::admin::grouping::{assign_subclusters, groups_in};
use crate::admin::lookup::root_copies;
use crate::admin::newcomer::{self, Candidate, Cap, Newcomer};
use crate::admin::{Error, drives};
use crate::disk::{Condition, Fault, Member, Roster};
use crate::events::{Kind, Level};
use crate::ids::DiskId;
use crate::jobs::planning::make_plan;
use crate::jobs::subclusters::prune_lists;
use crate::jobs::{Commanding, holdings, paths};
use crate::plan::{self, Cause, DiskView, Round, Standing, Urgency};
use crate::pool::Pool;
use crate::report::Change;
use crate::text::Text;
use crate::units::show_size;
use std::sync::Arc;

pub struct Draft<'a> {
    pool: &'a Arc<Pool>,
    /// No other change may come between copying the roster and recording the result.
    _commanding: &'a Commanding<'a>,
    dry_run: bool,
    roster: Roster,
    newcomers: Vec<Newcomer>,
    leaving: Vec<DiskId>,
    notes: Vec<String>,
}

impl<'a> Draft<'a> {
    pub async fn new(pool: &'a Arc<Pool>, commanding: &'a Commanding<'a>, dry_run: bool) -> Result<Draft<'a>, Error> {
        if pool.is_read_only() && !dry_run {
            return Err(Fault::ReadOnly.into());
        }
        // The plan must know of everything that has been written. A file that cannot be synced stops no command.
        let _ = pool.files.publisher.sync_all().await;
        pool.members.measure().await;
        let (roster, (newcomers, leaving, notes)) = (Roster::clone(&pool.members.roster()), Default::default());
        Ok(Draft { pool, _commanding: commanding, dry_run, roster, newcomers, leaving, notes })
    }

    fn views(&self) -> Vec<DiskView> {
        let mut views = self.pool.store.space.views(&self.roster);
        newcomer::fill_in_views(&mut views, &self.newcomers);
        views
    }

    /// Adds disks, which take over the chunks of `replaces` if it is given.
    pub async fn add(
        &mut self,
        candidates: &[Candidate],
        size: Option<u64>,
        replaces: Option<DiskId>,
    ) -> Result<(), Error> {
        let (members, roster) = (&self.pool.members, &mut self.roster);
        let shared_cap =
            roster.members.iter().map(|member| member.size).reduce(|one, other| one.filter(|_| one == other)).flatten();
        let old_cap = replaces.and_then(|old| roster.member(old)?.size);
        if let (None, Some(cap)) = (size.or(old_cap), shared_cap) {
            self.notes.push(format!("Capped at {} like the other disks; --size sets another cap.", show_size(cap)));
        }
        let present = roster
            .members
            .iter()
            .map(|member| (member, members.disk(member.id)))
            .filter(|(_, disk)| disk.condition().is_writable());
        let present: Vec<_> = present.map(|(member, disk)| (member, disk.ledger.lock().device())).collect();
        let cap = Cap { size: size.or(old_cap).or(shared_cap), is_inherited: size.is_none() };
        self.newcomers = newcomer::vet(&members.shared, &members.host, roster, &present, candidates, cap).await?;
        // An empty directory at a member's path is most likely that disk's mountpoint, with nothing mounted on it.
        let is_taken = |new: &&Newcomer| {
            roster.members.iter().any(|member| member.path == new.member.path && Some(member.id) != replaces)
        };
        if let Some(new) = self.newcomers.iter().find(is_taken) {
            return Err(Error::PathOfMissing(new.member.path.clone()));
        }
        for newcomer in &mut self.newcomers {
            newcomer.member.replaces = replaces;
            roster.members.push(newcomer.member.clone());
            roster.next_disk.0 += 1;
        }
        let mut views = self.views();
        let subcluster_size = members.shared.settings().subcluster_size;
        plan::admit(
            &mut views,
            candidates.len(),
            &mut self.roster.vacancies,
            subcluster_size,
            root_copies(self.pool).await?,
        )
        .map_err(|error| drives::explain(members, &self.roster, error))?;
        self.notes.extend(drives::notes(members, &self.roster));
        assign_subclusters(&mut self.roster, &views);
        Ok(())
    }

    pub async fn remove(&mut self, disks: Vec<DiskId>, force: bool) -> Result<(), Error> {
        self.leaving = disks;
        let (views, members, leaving) = (self.views(), &self.pool.members, &self.leaving);
        let is_dead = |disk: &DiskId| !members.disk(*disk).condition().is_writable();
        let new: Vec<_> = leaving
            .iter()
            .copied()
            .filter(|disk| self.roster.member(*disk).is_some_and(|member| !member.leaving))
            .collect();
        // With --force, a dead disk may go even if the pool is then too small for all copies.
        let copies = if force && leaving.iter().all(is_dead) { 1 } else { root_copies(self.pool).await? };
        let subcluster_size = members.shared.settings().subcluster_size;
        let released = plan::release(&views, &new, &mut self.roster.vacancies, subcluster_size, copies);
        for subcluster in released.map_err(|error| drives::explain(members, &self.roster, error))? {
            self.roster.dissolving.push(subcluster);
            self.notes.push(format!(
                "This starts to dissolve subcluster {subcluster}: remove its other disks too, or add one to make it \
                 whole again."
            ));
        }
        for disk in leaving {
            self.roster.edit(*disk, |member| (member.leaving, member.forced) = (true, member.forced || force));
        }
        self.notes.push(
            "A disk that leaves is not erased: what it held can still be read from the drive. Erase the drive before \
             you sell or return it."
                .into(),
        );

        let gone: Vec<_> =
            leaving.iter().copied().filter(|disk| members.disk(*disk).condition() > Condition::Damaged).collect();
        let can_be_copied = |(class, _): &(plan::Class, _)| {
            class.disks.iter().any(|disk| leaving.contains(disk) && !gone.contains(disk))
        };
        if !force && !holdings::classes_only_on(self.pool, &gone).iter().all(can_be_copied) {
            let files = paths::name_files(self.pool, &holdings::files_only_on(self.pool, &gone).await?).await;
            return Err(Error::WouldLose(members.disk(gone[0]).path(), files));
        }
        Ok(())
    }

    /// Refuses to leave the disk's subcluster with too few groups, unless it had no more before.
    pub async fn regroup(&mut self, member: &Member, group: Text) -> Result<(), Error> {
        let groups_before = groups_in(&self.views(), member.subcluster);
        self.roster.edit(member.id, |member| member.group = Some(group));
        let (groups, copies) = (groups_in(&self.views(), member.subcluster), root_copies(self.pool).await?);
        if groups < copies.into() && groups < groups_before {
            return Err(Error::TooFewGroups { copies, groups });
        }
        Ok(())
    }

    /// Plans for the draft, and unless this is a dry run, records it.
    pub async fn commit(mut self) -> Result<Change, Error> {
        let (leaving, dry_run) = (&self.leaving, self.dry_run);
        prune_lists(&mut self.roster);
        let mut inventory = self.pool.store.space.inventory(&self.roster);
        newcomer::fill_in_views(&mut inventory.disks, &self.newcomers);
        let (inventory, plan) = make_plan(self.pool, inventory, Round::Exact).await;
        let is_healthy =
            |disk: &&DiskId| inventory.disks.iter().any(|view| view.id == **disk && view.standing == Standing::Leaving);
        let blocks = |obstacle: &&plan::Obstacle| {
            obstacle.urgency == Urgency::Removal && !matches!(obstacle.cause, Cause::NoCopyAtHand)
        };
        if let Some((disk, obstacle)) = leaving.iter().find(is_healthy).zip(plan.obstacles.iter().find(blocks)) {
            return Err(Error::CannotRemove(self.pool.members.disk(*disk).path(), *obstacle));
        }
        let change = Change { dry_run, ..forecast(&self.pool.members, &self.roster, &inventory, &plan, self.notes) };
        if dry_run {
            return Ok(change);
        }

        let members = &self.pool.members;
        newcomer::register(members, &self.newcomers, &self.roster).await?;
        let Roster { members: drafted, next_disk, vacancies, dissolving, .. } = self.roster;
        let recorded = members.change(|roster| {
            // The jobs may have changed other fields meanwhile.
            for new in drafted {
                match roster.members.iter_mut().find(|member| member.id == new.id) {
                    Some(old) => {
                        (old.leaving, old.forced, old.subcluster, old.group) =
                            (new.leaving, new.forced, new.subcluster, new.group)
                    }
                    None => roster.members.push(new),
                }
            }
            (roster.next_disk, roster.vacancies, roster.dissolving, roster.exact_round) =
                (next_disk, vacancies, dissolving, true);
        });
        if let Err(fault) = recorded.await {
            newcomer::withdraw(members, &self.newcomers).await;
            return Err(fault.into());
        }
        let tell = |disk, what| members.disk(disk).record(Level::Info, Kind::Disk, what);
        self.newcomers.iter().for_each(|new| tell(new.member.id, "has joined the pool"));
        leaving.iter().for_each(|disk| tell(*disk, "is being emptied"));
        Ok(change)
    }
}
