//! The commands that change which disks a pool has and how they are grouped. Each tries its change on a copy of the
//! roster, plans for that, and records it only if nothing speaks against it.

use super::mover::allows_levelling;
use super::newcomer::{self, Candidate, Cap, Newcomer};
use super::seating::{forget_finished, groups_in, seat};
use super::{Error, Jobs, drives};
use crate::disk::{Condition, Member, Roster};
use crate::events::{Kind, Level};
use crate::ids::DiskId;
use crate::plan::{self, Cause, DiskView, Round, Standing, Urgency};
use crate::report::Change;
use crate::text::Text;
use crate::units::show_size;

/// A change being tried.
struct Draft {
    roster: Roster,
    newcomers: Vec<Newcomer>,
    notes: Vec<String>,
}

impl Jobs {
    async fn draft(&self, dry_run: bool) -> Result<Draft, Error> {
        if self.pool.is_read_only() && !dry_run {
            return Err(Error::ReadOnly);
        }
        // The plan must know of everything that has been written. A file that cannot be synced stops no command.
        let _ = self.pool.sync_all().await;
        self.pool.members.measure().await;
        Ok(Draft { roster: Roster::clone(&self.pool.members.roster()), newcomers: Vec::new(), notes: Vec::new() })
    }

    fn views_of(&self, draft: &Draft) -> Vec<DiskView> {
        let mut views = self.pool.views(&draft.roster);
        newcomer::imagine(&mut views, &draft.newcomers);
        views
    }

    async fn draft_arrivals(
        &self,
        draft: &mut Draft,
        candidates: &[Candidate],
        size: Option<u64>,
        replaces: Option<DiskId>,
    ) -> Result<(), Error> {
        let (members, roster) = (&self.pool.members, &mut draft.roster);
        let shared_cap =
            roster.members.iter().map(|member| member.size).reduce(|one, other| one.filter(|_| one == other)).flatten();
        let old_cap = replaces.and_then(|old| roster.member(old)?.size);
        if let (None, Some(cap)) = (size.or(old_cap), shared_cap) {
            draft.notes.push(format!("Capped at {} like the other disks; --size sets another cap.", show_size(cap)));
        }
        let present = roster
            .members
            .iter()
            .map(|member| (member, members.disk(member.id)))
            .filter(|(_, disk)| disk.condition().is_writable());
        let present: Vec<_> = present.map(|(member, disk)| (member, disk.ledger.lock().device())).collect();
        let cap = Cap { size: size.or(old_cap).or(shared_cap), is_inherited: size.is_none() };
        draft.newcomers = newcomer::vet(&members.shared, &members.host, roster, &present, candidates, cap).await?;
        // An empty directory at a member's path is most likely that disk's mountpoint, with nothing mounted on it.
        let is_taken = |new: &&Newcomer| {
            roster.members.iter().any(|member| member.path == new.member.path && Some(member.id) != replaces)
        };
        if let Some(new) = draft.newcomers.iter().find(is_taken) {
            return Err(Error::PathOfMissing(new.member.path.clone()));
        }
        for newcomer in &mut draft.newcomers {
            newcomer.member.replaces = replaces;
            roster.members.push(newcomer.member.clone());
            roster.next_disk.0 += 1;
        }
        let mut views = self.views_of(draft);
        let subcluster_size = members.shared.settings().subcluster_size;
        plan::admit(
            &mut views,
            candidates.len(),
            &mut draft.roster.vacancies,
            subcluster_size,
            self.root_copies().await?,
        )
        .map_err(|error| drives::explain(members, &draft.roster, error))?;
        draft.notes.extend(drives::notes(members, &draft.roster));
        seat(&mut draft.roster, &views);
        Ok(())
    }

    async fn draft_departures(&self, draft: &mut Draft, leaving: &[DiskId], force: bool) -> Result<(), Error> {
        let (views, members) = (self.views_of(draft), &self.pool.members);
        let is_dead = |disk: &DiskId| !members.disk(*disk).condition().is_writable();
        let new: Vec<_> = leaving
            .iter()
            .copied()
            .filter(|disk| draft.roster.member(*disk).is_some_and(|member| !member.leaving))
            .collect();
        // With --force, a dead disk may go even if the pool is then too small for all copies.
        let copies = if force && leaving.iter().all(is_dead) { 1 } else { self.root_copies().await? };
        let subcluster_size = members.shared.settings().subcluster_size;
        let released = plan::release(&views, &new, &mut draft.roster.vacancies, subcluster_size, copies);
        for subcluster in released.map_err(|error| drives::explain(members, &draft.roster, error))? {
            draft.roster.dissolving.push(subcluster);
            draft.notes.push(format!(
                "This starts to dissolve subcluster {subcluster}: remove its other disks too, or add one to make it \
                 whole again."
            ));
        }
        for disk in leaving {
            draft.roster.edit(*disk, |member| (member.leaving, member.forced) = (true, member.forced || force));
        }
        draft.notes.push(
            "A disk that leaves is not erased: what it held can still be read from the drive. Erase the drive before \
             you sell or return it."
                .into(),
        );

        let gone: Vec<_> =
            leaving.iter().copied().filter(|disk| members.disk(*disk).condition() > Condition::Damaged).collect();
        let can_be_copied = |(class, _): &(plan::Class, _)| {
            class.disks.iter().any(|disk| leaving.contains(disk) && !gone.contains(disk))
        };
        if !force && !self.classes_only_on(&gone).iter().all(can_be_copied) {
            let files = self.name_files(&self.files_only_on(&gone).await?).await;
            return Err(Error::WouldLose(members.disk(gone[0]).path(), files));
        }
        Ok(())
    }

    /// Plans for a draft, and unless this is a dry run, makes it so.
    async fn enact(&self, mut draft: Draft, leaving: &[DiskId], dry_run: bool) -> Result<Change, Error> {
        forget_finished(&mut draft.roster);
        let mut inventory = self.pool.snapshot(&draft.roster);
        newcomer::imagine(&mut inventory.disks, &draft.newcomers);
        let (inventory, plan) = self.plan(inventory, Round::Exact).await;
        let is_healthy =
            |disk: &&DiskId| inventory.disks.iter().any(|view| view.id == **disk && view.standing == Standing::Leaving);
        let blocks = |obstacle: &&plan::Obstacle| {
            obstacle.urgency == Urgency::Removal && !matches!(obstacle.cause, Cause::NoCopyAtHand)
        };
        if let Some((disk, obstacle)) = leaving.iter().find(is_healthy).zip(plan.obstacles.iter().find(blocks)) {
            return Err(Error::CannotRemove(self.pool.members.disk(*disk).path(), *obstacle));
        }
        let change = Change { dry_run, ..self.forecast(&draft.roster, &inventory, &plan, draft.notes) };
        if dry_run {
            return Ok(change);
        }

        let members = &self.pool.members;
        newcomer::enrol(members, &draft.newcomers, &draft.roster).await?;
        let Roster { members: drafted, next_disk, vacancies, dissolving, .. } = draft.roster;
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
            newcomer::withdraw(members, &draft.newcomers).await;
            return Err(fault.into());
        }
        let tell = |disk, what| members.disk(disk).record(Level::Info, Kind::Disk, what);
        draft.newcomers.iter().for_each(|new| tell(new.member.id, "has joined the pool"));
        leaving.iter().for_each(|disk| tell(*disk, "is being emptied"));
        Ok(change)
    }

    pub async fn add(&self, disks: &[Candidate], size: Option<u64>, dry_run: bool) -> Result<Change, Error> {
        let _commanding = self.commanding.lock().await;
        let mut draft = self.draft(dry_run).await?;
        self.draft_arrivals(&mut draft, disks, size, None).await?;
        self.enact(draft, &[], dry_run).await
    }

    pub async fn remove(&self, disks: &[Text], force: bool, dry_run: bool) -> Result<Change, Error> {
        let _commanding = self.commanding.lock().await;
        let mut leaving = Vec::new();
        for disk in disks {
            match self.member_at(disk).await?.id {
                id if leaving.contains(&id) => return Err(Error::NamedTwice(disk.clone())),
                id => leaving.push(id),
            }
        }
        let mut draft = self.draft(dry_run).await?;
        self.draft_departures(&mut draft, &leaving, force).await?;
        self.enact(draft, &leaving, dry_run).await
    }

    pub async fn replace(
        &self,
        old: &Text,
        new: Candidate,
        size: Option<u64>,
        force: bool,
        dry_run: bool,
    ) -> Result<Change, Error> {
        let _commanding = self.commanding.lock().await;
        let old = self.member_at(old).await?;
        let mut draft = self.draft(dry_run).await?;
        let new = Candidate { group: new.group.or(old.group), ..new };
        self.draft_arrivals(&mut draft, &[new], size, Some(old.id)).await?;
        self.draft_departures(&mut draft, &[old.id], force).await?;
        self.enact(draft, &[old.id], dry_run).await
    }

    pub async fn rebalance(&self, dry_run: bool) -> Result<Change, Error> {
        if !allows_levelling(&self.pool.members.shared.settings()) {
            return Err(Error::RebalancingOff);
        }
        let _commanding = self.commanding.lock().await;
        self.enact(self.draft(dry_run).await?, &[], dry_run).await
    }

    pub async fn regroup(&self, disk: &Text, group: Text) -> Result<(), Error> {
        let _commanding = self.commanding.lock().await;
        let Member { id, subcluster, .. } = self.member_at(disk).await?;
        let mut draft = self.draft(false).await?;
        let groups_before = groups_in(&self.views_of(&draft), subcluster);
        draft.roster.edit(id, |member| member.group = Some(group));
        let (groups, copies) = (groups_in(&self.views_of(&draft), subcluster), self.root_copies().await?);
        if groups < copies.into() && groups < groups_before {
            return Err(Error::TooFewGroups { copies, groups });
        }
        self.enact(draft, &[], false).await.map(drop)
    }
}
