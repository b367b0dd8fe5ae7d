//! The disks as the planner sees them, where new chunks go, and how much fits.

use super::context::Context;
use super::copy::{Copies, Copy};
use crate::disk::{Condition, Fault, Member, Members, Outcome, Roster};
use crate::ids::{DiskId, GroupId};
use crate::io::BLOCK;
use crate::plan::{self, DiskSet, DiskView, Inventory, Placer, Placing, Standing};
use crate::text::Text;
use parking_lot::Mutex;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

#[derive(Default)]
struct Placement {
    placer: Placer,
    /// The disks that a fast rebalance is using.
    busy: BTreeSet<DiskId>,
}

/// In bytes of files, each counted once.
#[derive(Clone, Copy, Debug)]
pub struct Capacity {
    pub size: u64,
    pub free: u64,
    /// What one big file could take: all its chunks but the last must be whole.
    pub available: u64,
}

fn standing(members: &Members, member: &Member) -> Standing {
    let disk = members.disk(member.id);
    match disk.condition() {
        Condition::Absent | Condition::Hung => {
            let overdue = !member.offline && disk.out_for() >= members.shared.settings().grace;
            if overdue || member.leaving || disk.is_damaged() { Standing::Lost } else { Standing::Away }
        }
        _ if member.offline => Standing::Away,
        Condition::Damaged => Standing::Failing,
        _ if member.leaving => Standing::Leaving,
        _ if member.unswept => Standing::Recovering,
        _ => Standing::Active,
    }
}

/// The drives that put a member in one isolation group with others on them.
pub fn isolating_drives<'a>(members: &Members, member: &'a Member) -> impl Iterator<Item = &'a str> + use<'a> {
    // Experiments rest on capped directories. And the name of a drive that is gone may be another's by now.
    let counts = member.size.is_none() && !member.drives.is_empty() && !members.is_absent(member.id);
    member.drives.iter().filter(move |_| counts).map(String::as_str)
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Shares<'a> {
    Group(&'a Text),
    Drive(&'a str),
}

fn groups(members: &Members, roster: &Roster, by_drive: bool) -> Vec<GroupId> {
    plan::isolation_groups(roster.members.iter().map(|member| {
        let drives = isolating_drives(members, member).filter(move |_| by_drive);
        member.group.iter().map(Shares::Group).chain(drives.map(Shares::Drive))
    }))
}

/// In the roster's order. The counts of chunks are left at 0.
pub fn views(members: &Members, roster: &Roster) -> Vec<DiskView> {
    let view = |(member, group): (&Member, GroupId)| {
        let usage = members.usage(member);
        DiskView {
            id: member.id,
            group,
            subcluster: member.subcluster,
            standing: standing(members, member),
            mark: member.mark,
            capacity: usage.capacity,
            used: usage.used,
            room: usage.room(),
            chunks: 0,
            replaces: member.replaces,
            busy: false,
        }
    };
    roster.members.iter().zip(groups(members, roster, true)).map(view).collect()
}

pub struct Space {
    cx: Arc<Context>,
    placement: Mutex<Placement>,
}

impl Space {
    pub fn new(cx: &Arc<Context>) -> Arc<Self> {
        Arc::new(Self { cx: cx.clone(), placement: Default::default() })
    }

    pub fn standing(&self, member: &Member) -> Standing {
        standing(&self.cx.members, member)
    }

    pub fn views(&self, roster: &Roster) -> Vec<DiskView> {
        views(&self.cx.members, roster)
    }

    /// The disks as new chunks see them. Where the pool lacks the drives for so many copies, disks on one drive count
    /// apart, since a second copy there still heals a bad block.
    pub fn views_for(&self, copies: u8) -> Vec<DiskView> {
        let roster = self.cx.members.roster();
        let mut views = self.views(&roster);
        let staying = views.iter().filter(|view| view.standing != Standing::Leaving);
        if plan::count_groups_up_to(staying.map(|view| view.group), copies.into()) < copies.into() {
            views.iter_mut().zip(groups(&self.cx.members, &roster, false)).for_each(|(view, group)| view.group = group);
        }
        views
    }

    pub fn inventory(&self, roster: &Roster) -> Inventory {
        let (mut disks, mut classes) = (self.views(roster), self.cx.meta.census());
        classes.retain(|(class, _)| !class.disks.is_empty());
        let mut chunks: BTreeMap<DiskId, u64> = BTreeMap::new();
        for (class, tally) in &classes {
            class.disks.iter().for_each(|disk| *chunks.entry(*disk).or_default() += tally.chunks);
        }
        disks.iter_mut().for_each(|disk| disk.chunks = chunks.get(&disk.id).copied().unwrap_or(0));
        let subcluster_size = crate::settings::Settings::with(&roster.settings).subcluster_size;
        Inventory {
            disks,
            classes,
            subcluster_size,
            vacancies: roster.vacancies.clone(),
            dissolving: roster.dissolving.clone(),
        }
    }

    pub fn set_busy(&self, disks: BTreeSet<DiskId>) {
        self.placement.lock().busy = disks;
    }

    pub fn choose_disks(&self, placing: &Placing, full_disks: &[DiskId]) -> Outcome<DiskSet> {
        let mut views = self.views_for(placing.copies);
        let Placement { placer, busy } = &mut *self.placement.lock();
        for view in &mut views {
            view.busy = busy.contains(&view.id) || self.cx.members.disk(view.id).condition() == Condition::Slow;
            view.room = if full_disks.contains(&view.id) { 0 } else { view.room };
        }
        // A disk that is damaged or on its way out is better than none at all.
        if !views.iter().any(|view| view.standing.is_writable()) {
            let willing =
                views.iter_mut().filter(|view| matches!(view.standing, Standing::Leaving | Standing::Failing));
            willing.map(|view| view.standing = Standing::Active).last().ok_or(Fault::Absent)?;
        }
        let (subcluster_size, mut placing) = (self.cx.members.shared.settings().subcluster_size, placing.clone());
        // With no room left for a whole chunk, the last one goes where it can grow most, as `df` has promised.
        if placing.bytes < self.cx.geometry.footprint(self.cx.geometry.blocks())
            && let (0, blocks @ 1..) = self.chunks_that_fit(&views, placing.copies)
        {
            placing.bytes = placing.bytes.max(self.cx.geometry.footprint(blocks));
        }
        placer.place(&views, subcluster_size, &placing).ok_or(Fault::NoSpace)
    }

    /// How many whole chunks fit, and how many blocks one more could have.
    fn chunks_that_fit(&self, views: &[DiskView], copies: u8) -> (u64, u32) {
        let (whole, subcluster_size) =
            (self.cx.geometry.footprint(self.cx.geometry.blocks()), self.cx.members.shared.settings().subcluster_size);
        let with_last = |last: u64| {
            plan::usable(views, subcluster_size, copies, |view| {
                view.room / whole + u64::from(view.room % whole >= last)
            })
        };
        let (chunks, mut blocks) = (with_last(whole), 0);
        for bit in (0..self.cx.geometry.blocks().ilog2()).rev() {
            blocks += u32::from(with_last(self.cx.geometry.footprint(blocks + (1 << bit))) > chunks) << bit;
        }
        (chunks, blocks)
    }

    pub(super) fn place(&self, placing: &Placing, full_disks: &[DiskId]) -> Outcome<Copies> {
        let disks = self.choose_disks(placing, full_disks)?;
        Ok(disks.into_iter().map(|disk| Copy::new(self.cx.members.disk(disk), self.cx.members.serial())).collect())
    }

    /// Small files that have been accepted and that no disk has promised room for yet.
    pub(super) fn unplaced_bytes(&self) -> u64 {
        self.cx.memory.small() as u64
    }

    pub fn capacity(&self, copies: u8) -> Capacity {
        let (views, subcluster_size) = (self.views_for(copies), self.cx.members.shared.settings().subcluster_size);
        let usable = |of: &dyn Fn(&DiskView) -> u64| plan::usable(&views, subcluster_size, copies, of);
        let reserve = |view: &DiskView| self.cx.members.disk(view.id).ledger.lock().usage().reserve;
        let (chunks, blocks) = self.chunks_that_fit(&views, copies);
        let free = usable(&|view| view.room).saturating_sub(self.unplaced_bytes());
        Capacity {
            size: usable(&|view| view.capacity.saturating_sub(reserve(view))),
            free,
            available: free.min(chunks * self.cx.geometry.chunk_size() + u64::from(blocks) * BLOCK as u64),
        }
    }

    pub fn require_room(&self, copies: u8, bytes: u64) -> Outcome {
        let views = self.views_for(copies);
        let free = plan::usable(&views, self.cx.members.shared.settings().subcluster_size, copies, |view| view.room);
        let has_no_writable_disk = !views.iter().any(|view| view.standing.is_writable());
        if bytes == 0 || has_no_writable_disk || free >= bytes + self.unplaced_bytes() {
            Ok(())
        } else {
            Err(Fault::NoSpace)
        }
    }
}
