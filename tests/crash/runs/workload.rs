//! One seeded run. It is carried out once, and each state that it passed through is then crashed on its own.

use super::oracle::{Acknowledged, Oracle};
use super::recovery;
use crate::sim::{Failure, Filesystem, Machine, Part, State, disk_path};
use crate::support::{CHUNK, Check, Copying, Edit, Rig, candidate, chosen_seed, disk_name, during, is_soak, require};
use fastrand::Rng;
use keelfs::disk::Geometry;
use keelfs::fs::Rename;
use keelfs::ids::Ino;
use keelfs::io::BLOCK;
use keelfs::meta::Kind;
use keelfs::store::Staged;
use rustix::io::Errno;
use std::time::Duration;

const STEPS: usize = 50;
const NAMES: [&str; 3] = ["a", "b", "c"];
/// Consecutive seeds go through one and two copies: twice with no trouble, with four kinds of failure, with a neighbour
/// on two kinds of filesystem, with few descriptors, and with chunks of the default size. Then they
/// do it all again with clones.
pub const KINDS: u64 = 20;
const SNAPSHOTS: [&str; 4] = ["s", "t", "u", "v"];
/// Edits are this many times as long where chunks have the default size, which takes fewer steps.
const DEFAULT_SCALE: usize = 64;
const SCALED_STEPS: usize = 8;

#[derive(Clone, Copy, Debug)]
enum Step {
    Create(&'static str),
    Edit(Ino, Edit),
    /// Writes and syncs, as a database does.
    Commit(Ino, Edit),
    Sync(Ino),
    /// From the first file to the second.
    Copy(Ino, Ino, Copying),
    Replace(&'static str),
    Unlink(&'static str),
    TakeSnapshot(&'static str),
    /// Those whose places in the list are set here.
    DeleteSnapshots(u8),
    /// From the snapshot at this place in the list: one file, or everything.
    Restore(usize, Option<&'static str>),
    Merge,
    SyncNames,
    SyncAll,
    Pack,
    Seal,
    Reclaim,
    Checkpoint,
    Stage,
    Switch,
    AddOrRemoveDisk,
    /// The run's one bad disk is mended if need be, and fails again soon.
    Relapse(Failure),
    /// Another program takes all that is free on these disks, and gives back what it has on the others.
    Neighbour(u8),
    LetTimePass,
    Remount,
    Crash,
}

#[derive(Debug, thiserror::Error)]
#[error("fsync failed: {0}")]
struct SyncFailed(Errno);

fn is_full(error: &(dyn std::error::Error + 'static)) -> bool {
    matches!(error.downcast_ref(), Some(keelfs::snapshots::Error::Full))
}

struct Run {
    rng: Rng,
    machine: Machine,
    rig: Rig,
    oracle: Oracle,
    staged: Vec<Staged>,
    copies: u8,
    failure: Option<Failure>,
    has_neighbour: bool,
    has_clones: bool,
    has_snapshots: bool,
    scale: usize,
    points: usize,
}

/// Returns the number of crash points that it tried.
pub fn run(seed: u64, never_synced: Option<Part>) -> Check<usize> {
    run_as(seed, never_synced, false)
}

pub fn run_with_snapshots(seed: u64) -> Check<usize> {
    run_as(seed, None, true)
}

fn run_as(seed: u64, never_synced: Option<Part>, has_snapshots: bool) -> Check<usize> {
    fastrand::seed(seed);
    let mut rng = Rng::with_seed(seed);
    let copies = 1 + (seed % 2) as u8;
    let disks = rng.usize(copies.into()..=3);
    let (kind, mut state) = (seed % KINDS / 2, State { buffered: rng.u8(..3) == 0, never_synced, ..State::default() });
    let (has_neighbour, scale) = (matches!(kind, 6 | 7), if kind == 9 { DEFAULT_SCALE } else { 1 });
    match kind {
        7 => state.filesystem = Filesystem::CopyOnWrite,
        8 => state.descriptor_limit = Some(3 * 3 + 6),
        9 => state.capacity = Some(1 << 30),
        _ => {}
    }
    let machine = Machine::new(state);
    let chunk_size = if scale == 1 { CHUNK } else { Geometry::default().chunk_size() as usize };
    let rig = Rig::create_uncapped(&machine, disks, copies, chunk_size)?;
    let failure = match kind {
        2 => Some((Errno::IO, 1)),
        3 => Some((Errno::IO, rng.u32(2..6))),
        4 => Some((Errno::IO, u32::MAX)),
        5 => Some((Errno::NOSPC, rng.u32(1..20))),
        _ => None,
    };
    let failure = failure.map(|(errno, calls)| Failure { disk: rng.usize(..disks), errno, after: 0, calls });
    machine.take_crash_points();
    let (oracle, has_clones) = (Oracle::observe(&rig)?, has_snapshots || seed / KINDS % 2 == 1);
    let mut run = Run {
        rng,
        machine,
        rig,
        oracle,
        staged: Vec::new(),
        copies,
        failure,
        has_neighbour,
        has_clones,
        has_snapshots,
        scale,
        points: 0,
    };
    for number in 0..if scale == 1 { STEPS } else { SCALED_STEPS } {
        let step = run.choose();
        if chosen_seed().is_some() {
            println!("{number}: {step:?}");
        }
        during(format_args!("{copies} copies, {disks} disks, {failure:?}, step {number}, {step:?}"), run.take(step))?;
    }
    if run.has_snapshots {
        during("at the end", recovery::require_clean_end(&run.machine.state(), &run.oracle, &mut run.rng))?;
    }
    Ok(run.points)
}

impl Run {
    fn choose(&mut self) -> Step {
        let (name, rng) = (NAMES[self.rng.usize(..NAMES.len())], &mut self.rng);
        let Some(ino) = self.oracle.find(name) else { return Step::Create(name) };
        if let Some(failure) = self.failure.filter(|_| rng.u8(..6) == 0) {
            let horizon = [4, 16, 64][rng.usize(..3)];
            return Step::Relapse(Failure { after: rng.u32(..horizon), ..failure });
        }
        if self.has_neighbour && rng.u8(..5) == 0 {
            return Step::Neighbour(if rng.bool() { u8::MAX } else { rng.u8(..) });
        }
        if self.has_snapshots && rng.u8(..3) == 0 {
            return self.choose_for_snapshots(name);
        }
        let edit = Edit::random(rng, self.oracle.latest(ino).len() / self.scale).scaled(self.scale);
        let source = self.oracle.find(NAMES[rng.usize(..NAMES.len())]).unwrap_or(ino);
        let mut copying =
            Copying::random(rng, self.rig.pool.geometry.chunk_size() as usize, self.oracle.latest(source).len());
        // Sizes in between are then at the borders of blocks.
        (copying.from, copying.to) = (copying.from / BLOCK * BLOCK, copying.to / BLOCK * BLOCK);
        if self.has_clones && rng.u8(..5) == 0 && !(source == ino && copying.overlaps()) {
            return Step::Copy(source, ino, copying);
        }
        match rng.u8(..62) {
            0..=16 => Step::Edit(ino, edit),
            17..=27 => Step::Commit(ino, edit),
            28..=30 => Step::Sync(ino),
            31..=33 => Step::Replace(name),
            34 => Step::Unlink(name),
            35..=37 => Step::SyncNames,
            38 | 39 => Step::SyncAll,
            40..=42 => Step::Pack,
            43..=45 => Step::Seal,
            46..=48 => Step::Reclaim,
            49 => Step::Checkpoint,
            50..=56 if self.staged.is_empty() => Step::Stage,
            50..=57 if !self.staged.is_empty() => Step::Switch,
            57 => Step::AddOrRemoveDisk,
            58 => Step::Remount,
            59 | 60 => Step::LetTimePass,
            _ => Step::Crash,
        }
    }

    fn choose_for_snapshots(&mut self, file: &'static str) -> Step {
        let (taken, rng) = (self.oracle.snapshots.names(), &mut self.rng);
        let unused = SNAPSHOTS.into_iter().find(|name| !taken.iter().any(|taken| taken == name));
        match (rng.u8(..10), unused.filter(|_| taken.len() < SNAPSHOTS.len())) {
            (choice, Some(name)) if choice < 5 || taken.is_empty() => Step::TakeSnapshot(name),
            (5 | 6, Some(_)) => {
                let place = rng.usize(..taken.len());
                let has_file = self.oracle.snapshots.files(&taken[place]).contains_key(file);
                Step::Restore(place, (has_file && rng.bool()).then_some(file))
            }
            (7, _) => Step::Merge,
            _ => Step::DeleteSnapshots(1 << rng.usize(..taken.len()) | if rng.u8(..4) == 0 { rng.u8(..) } else { 0 }),
        }
    }

    fn take(&mut self, step: Step) -> Check {
        let mut outcome = self.perform(step);
        if let Step::Sync(ino) | Step::Commit(ino, _) = step
            && outcome.as_ref().is_err_and(|error| error.is::<SyncFailed>())
            && self.may_fail(step)
        {
            // A second try that succeeds is held to its word.
            outcome = self.perform(Step::Sync(ino));
        }
        // A file whose writes a disk has dropped does not keep a snapshot from being taken.
        if matches!(step, Step::TakeSnapshot(_) | Step::Restore(..))
            && self.may_fail(step)
            && let failed @ [_, ..] = &self.rig.pool.files.damage.files()[..]
        {
            self.oracle.excuse(failed);
            outcome = Err("a file has failed".into());
        }
        self.rig.run_tasks();
        let points = self.machine.take_crash_points();
        for (number, state) in points.iter().enumerate() {
            if self.passes_over_a_point(step) {
                continue;
            }
            during(format_args!("point {number} of {}", points.len()), self.check(state))?;
        }
        match outcome {
            Ok(Acknowledged::Nothing) => Ok(()),
            Ok(acknowledged) => {
                self.oracle.acknowledge(acknowledged)?;
                during("once it returned", self.check(&self.machine.state()))
            }
            // A refusal for lack of room costs nothing that was accepted, so the run goes on with no crash to excuse it.
            Err(error) if self.has_neighbour && self.may_be_refused(step, &*error) => {
                self.oracle.withdraw();
                during("once it was refused", self.check(&self.machine.state()))
            }
            Err(_) if self.may_fail(step) => during("once it failed", self.crash()),
            Err(error) => Err(error),
        }
    }

    /// Reading every snapshot makes a point dear, so a short run spends most on the steps that others lack.
    fn passes_over_a_point(&mut self, step: Step) -> bool {
        let is_new = matches!(
            step,
            Step::TakeSnapshot(_) | Step::DeleteSnapshots(_) | Step::Restore(..) | Step::Merge | Step::Reclaim
        );
        self.has_snapshots && !is_soak() && self.rng.u8(..if is_new { 3 } else { 12 }) > 0
    }

    /// Whatever takes new room may be refused it. Syncing what was accepted, deleting and mounting never are.
    fn may_be_refused(&self, step: Step, error: &(dyn std::error::Error + 'static)) -> bool {
        match step {
            Step::Create(_) | Step::Edit(..) | Step::Commit(..) | Step::Copy(..) | Step::Replace(_) => {
                error.downcast_ref() == Some(&Errno::NOSPC)
            }
            // The old rows must then be saved.
            Step::Unlink(name) => self.oracle.snapshots.have(name) && error.downcast_ref() == Some(&Errno::NOSPC),
            Step::TakeSnapshot(_) | Step::Restore(..) => is_full(error),
            _ => matches!(step, Step::Stage | Step::Switch | Step::AddOrRemoveDisk | Step::Merge),
        }
    }

    /// A second copy must hide a bad disk from applications. It cannot hide a full one.
    fn may_fail(&self, step: Step) -> bool {
        let is_own_work =
            matches!(step, Step::Stage | Step::Switch | Step::AddOrRemoveDisk | Step::LetTimePass | Step::Remount);
        !matches!(step, Step::Crash)
            && self.failure.is_some_and(|failure| self.copies == 1 || failure.errno == Errno::NOSPC || is_own_work)
    }

    fn check(&mut self, state: &State) -> Check {
        let mut spare = self.rig.member_disks();
        spare.retain(|disk| self.copies == 2 && self.failure.is_none_or(|failure| failure.disk == *disk));
        self.points += recovery::check(state, &self.oracle, &spare, &mut self.rng)?;
        Ok(())
    }

    /// Goes on from a crash, with recovery left undone as far as the engine leaves it.
    fn crash(&mut self) -> Check {
        let machine = recovery::crash(&self.machine.state(), &mut self.rng);
        self.staged.clear();
        (self.rig, self.oracle) = recovery::reopen(&machine, &self.oracle)?;
        machine.hardware().failure = self.machine.hardware().failure.filter(|failure| failure.after > 0);
        machine.take_crash_points();
        self.machine = machine;
        Ok(())
    }

    fn create(&mut self, name: &str) -> Check {
        let ino = self.rig.make(Ino::ROOT, name, Kind::File)?;
        self.oracle.create(name, ino);
        let fill = Edit::fill(&mut self.rng).scaled(self.scale);
        self.edit(ino, fill)
    }

    fn edit(&mut self, ino: Ino, edit: Edit) -> Check {
        self.oracle.edit(ino, edit);
        let outcome = self.rig.edit(ino, edit);
        self.compare(ino, outcome)
    }

    fn compare(&mut self, ino: Ino, outcome: Result<(), Errno>) -> Check {
        if self.is_refusal(outcome) {
            self.oracle.refuse(ino, self.rig.contents(ino)?)?;
        }
        outcome?;
        require!(self.rig.contents(ino)? == self.oracle.latest(ino), "the file does not read as it was written");
        Ok(())
    }

    fn perform(&mut self, step: Step) -> Check<Acknowledged> {
        let (rig, pool) = (&self.rig, &self.rig.pool);
        match step {
            Step::Create(name) => self.create(name)?,
            Step::Edit(ino, edit) => self.edit(ino, edit)?,
            Step::Commit(ino, edit) => return self.edit(ino, edit).and_then(|()| self.perform(Step::Sync(ino))),
            Step::Sync(ino) => {
                return Ok(rig
                    .run(rig.fs.sync(ino, self.rng.bool()))
                    .map(|()| Acknowledged::File(ino))
                    .map_err(SyncFailed)?);
            }
            Step::Copy(source, target, copying) => {
                self.oracle.copy(source, target, copying);
                let outcome = rig.copy(source, target, copying);
                self.compare(target, outcome)?
            }
            Step::TakeSnapshot(name) => {
                self.oracle.take_snapshot(name);
                return rig.snapshot(name).map(|_| Acknowledged::Snapshot);
            }
            Step::DeleteSnapshots(places) => {
                let names = self.oracle.snapshots.names().into_iter().enumerate();
                let names: Vec<_> = names.filter(|(place, _)| places >> place & 1 == 1).map(|(_, name)| name).collect();
                self.oracle.snapshots.delete(&names);
                return rig.delete_snapshots(&names).map(|()| Acknowledged::Deletion);
            }
            Step::Restore(place, file) => {
                let name = &self.oracle.snapshots.names()[place];
                self.oracle.restore(name, file);
                rig.restore(name, file.as_slice())?;
                return Ok(Acknowledged::Restore(Box::new(Oracle::observe(rig)?)));
            }
            Step::Merge => rig.merge()?,
            Step::SyncNames => return Ok(rig.run(rig.fs.sync(Ino::ROOT, false)).map(|()| Acknowledged::Names)?),
            Step::SyncAll => return Ok(rig.run(pool.files.publisher.sync_all()).map(|()| Acknowledged::Everything)?),
            Step::Replace(name) => self.replace(name)?,
            Step::Unlink(name) => self.unlink(name)?,
            Step::Pack => rig.run(pool.files.packer.pack_all())?,
            Step::Seal => rig.run(pool.store.flusher.seal_idle(Duration::ZERO))?,
            Step::Reclaim => rig.run(pool.files.reclaimer.reclaim(None))?,
            Step::Checkpoint => rig.run(pool.meta.checkpoint())?,
            Step::Stage => rig.stage_some(&mut self.rng, 3, &mut self.staged)?,
            Step::Switch => rig.switch(std::mem::take(&mut self.staged))?,
            Step::AddOrRemoveDisk => self.add_or_remove_disk()?,
            Step::Relapse(failure) => self.relapse(failure)?,
            Step::Neighbour(disks) => {
                let hardware = &mut *self.machine.hardware();
                hardware.dismiss_neighbour();
                (0..crate::sim::DISKS).filter(|disk| disks & 1 << disk != 0).for_each(|disk| hardware.fill(disk));
            }
            Step::LetTimePass => rig.let_time_pass()?,
            Step::Remount => {
                // The mover, too, ends its moves before the pool closes.
                rig.switch(std::mem::take(&mut self.staged))?;
                rig.close()?;
                self.rig = Rig::open(&self.machine)?;
                return Ok(Acknowledged::Everything);
            }
            Step::Crash => self.crash()?,
        }
        Ok(Acknowledged::Nothing)
    }

    fn unlink(&mut self, name: &str) -> Check {
        let outcome = self.rig.run(self.rig.fs.remove(Ino::ROOT, name.as_bytes(), false));
        if !self.is_refusal(outcome) {
            self.oracle.unlink(name);
        }
        Ok(outcome?)
    }

    fn replace(&mut self, name: &str) -> Check {
        const DRAFT: &str = "draft";
        if self.oracle.find(DRAFT).is_some() {
            self.unlink(DRAFT)?;
        }
        self.create(DRAFT)?;
        let (from, to) = ((Ino::ROOT, DRAFT.as_bytes()), (Ino::ROOT, name.as_bytes()));
        let outcome = self.rig.run(self.rig.fs.rename(from, to, Rename::default()));
        if !self.is_refusal(outcome) {
            self.oracle.replace(DRAFT, name);
        }
        Ok(outcome?)
    }

    fn is_refusal(&self, outcome: Result<(), Errno>) -> bool {
        self.has_neighbour && outcome == Err(Errno::NOSPC)
    }

    fn relapse(&mut self, failure: Failure) -> Check {
        self.machine.hardware().failure = None;
        if self.rig.member_disks().contains(&failure.disk) {
            match self.rig.run(self.rig.admin.maintenance.online(&disk_name(failure.disk))) {
                // It failed while it was being added, before it had a label.
                Err(keelfs::admin::Error::CannotReturn(..)) => {}
                outcome => outcome?,
            }
        }
        self.machine.hardware().failure = Some(failure);
        Ok(())
    }

    fn add_or_remove_disk(&mut self) -> Check {
        let rig = &self.rig;
        rig.catch_up()?;
        let members = rig.member_disks();
        if members.len() > 2 {
            let leaving = disk_name(members[self.rng.usize(..members.len())]);
            rig.run(rig.admin.layout.remove(&[leaving], false, false))?;
        } else {
            rig.run(rig.admin.layout.add(&[candidate(&disk_path(rig.spare_disk()?))], None, false))?;
        }
        rig.catch_up()?;
        require!(rig.member_disks() != members, "the disks are still {members:?}");
        Ok(())
    }
}
