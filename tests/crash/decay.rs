//! Disks that rot, go back in time and lose files, mixed with crashes. Two rules hold whatever happens: what had a good
//! copy before a recovery has one after it, and a pool that says it is healthy survives the loss of any disk.

use crate::sim::{Machine, Part, State};
use crate::support::{Check, Edit, Files, Rig, during, for_seeds, is_soak, mangle, pattern, require};
use fastrand::Rng;
use keelfs::ids::Ino;
use keelfs::io::BLOCK;
use keelfs::meta::Kind;
use keelfs::report::Health;
use rustix::io::Errno;
use std::time::Duration;

const ACTIVE_FILES: usize = 6;

/// A pool with two copies whose files are all durable, and states that it passed through on the way.
struct Past {
    disks: usize,
    /// Those in a snapshot are named `SNAPSHOT/FILE`.
    files: Files,
    state: State,
    earlier: Vec<State>,
}

fn live(rng: &mut Rng, has_snapshots: bool) -> Check<Past> {
    let (machine, disks) = (Machine::default(), rng.usize(2..=4));
    let (mut rig, mut files, mut earlier) = (Rig::create(&machine, disks, 2)?, Files::new(), Vec::new());
    // Enough rows for many pages.
    for number in 0..60 {
        let (name, bytes) = (format!("still {number}"), pattern(number, rng.usize(1..3000)));
        rig.make_file(&name, &bytes)?;
        files.insert(name, bytes);
    }
    machine.take_crash_points();
    for step in 0..30 {
        if has_snapshots && step % 8 == 2 {
            take_snapshot(&rig, &format!("snapshot {step}"), &mut files, rng)?;
        }
        let name = format!("active {}", rng.usize(..ACTIVE_FILES));
        let ino = rig.find(Ino::ROOT, &name).or_else(|_| rig.make(Ino::ROOT, &name, Kind::File))?;
        let bytes = files.entry(name).or_default();
        let edit = Edit::random(rng, bytes.len());
        edit.apply(bytes);
        rig.edit(ino, edit)?;
        match rng.u8(..12) {
            0..=5 => rig.run(rig.fs.sync(ino, true))?,
            6 => rig.run(rig.pool.meta.checkpoint())?,
            7 => rig.let_time_pass()?,
            8 => rig.run(rig.pool.files.reclaimer.reclaim(None))?,
            9 => {
                rig.close()?;
                rig = Rig::open(&machine)?;
            }
            _ => {}
        }
        earlier.extend(rng.choice(machine.take_crash_points()));
    }
    rig.run(rig.pool.files.publisher.sync_all())?;
    // Rot in a chunk that was being overwritten can pass for an overwrite, which `status` owns up to.
    rig.run(rig.pool.store.flusher.seal_idle(Duration::ZERO))?;
    rig.let_time_pass()?;
    if rng.bool() {
        rig.close()?;
    }
    Ok(Past { disks, files, state: machine.state().after_power_cut(rng), earlier })
}

/// Then deletes some files, which only snapshots have from now on.
fn take_snapshot(rig: &Rig, name: &str, files: &mut Files, rng: &mut Rng) -> Check {
    rig.snapshot(name)?;
    for (file, bytes) in files.clone().into_iter().filter(|(file, _)| !file.contains('/')) {
        files.insert(format!("{name}/{file}"), bytes);
        if rng.u8(..4) == 0 {
            rig.run(rig.fs.remove(Ino::ROOT, file.as_bytes(), false))?;
            files.remove(&file);
        }
    }
    Ok(())
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Decay {
    GoesBack,
    LosesFiles,
    /// Every disk rots, each in other places.
    RotsApart,
    /// All of these at once, with no regard to what survives.
    Ruin,
    /// Some pages of the metadata are bad on every replica.
    LosesRows,
}

impl Decay {
    fn spares_all(self) -> bool {
        !matches!(self, Decay::Ruin | Decay::LosesRows)
    }
}

impl Past {
    fn go_back(&mut self, rng: &mut Rng) {
        let disk = rng.usize(..self.disks);
        self.state.drives[disk] = self.earlier[rng.usize(..self.earlier.len())].drives[disk].after_power_cut(rng);
    }

    fn lose_files(&mut self, rng: &mut Rng) {
        let drive = &mut self.state.drives[rng.usize(..self.disks)];
        // Without either label it would be a missing disk.
        let paths = drive.named_files().map(|(path, _)| path.to_owned()).filter(|path| !path.ends_with("label.0"));
        for path in paths.filter(|_| rng.u8(..3) == 0).collect::<Vec<_>>() {
            drive.remove(&path).expect("it was listed");
        }
        *drive = drive.after_sync();
    }

    /// Flips a bit in some of the chunk blocks, frames and pages that are this disk's to spoil.
    fn rot_apart(&mut self, disk: usize, rng: &mut Rng) {
        for part in [Part::Chunk, Part::Log, Part::Store] {
            self.state.mangle(disk, part, |bytes| {
                let salt = bytes.get(8..16).unwrap_or_default().to_vec();
                for (position, block) in bytes.as_chunks_mut::<BLOCK>().0.iter_mut().enumerate() {
                    let is_chosen = match part {
                        Part::Log => block[8..16] == salt && usize::from(block[16]) % self.disks == disk,
                        // The first two are checksums and redb's header.
                        Part::Store => position > 1 && rng.u8(..4) == 0,
                        _ => position % self.disks == disk,
                    };
                    if is_chosen && block.iter().any(|byte| *byte != 0) && rng.bool() {
                        block[rng.usize(..64)] ^= 1 << rng.u8(..8);
                    }
                }
            });
        }
    }

    /// The replicas have had the same changes, so they mostly have the same rows on the same page.
    fn lose_rows(&mut self, rng: &mut Rng) {
        let choice = rng.u64(..);
        for disk in 0..self.disks {
            self.state.mangle(disk, Part::Store, |bytes| {
                // redb marks a leaf with a 1.
                let leaves = bytes.as_chunks_mut::<BLOCK>().0.iter_mut().skip(2).filter(|page| page[0] == 1);
                Rng::with_seed(choice).choose_multiple(leaves, 2).into_iter().for_each(|page| page[99..199].fill(7));
            });
        }
    }

    fn decay(&mut self, decay: Decay, rng: &mut Rng) {
        if decay == Decay::LosesRows {
            return self.lose_rows(rng);
        }
        if decay == Decay::GoesBack || (decay == Decay::Ruin && rng.bool()) {
            self.go_back(rng);
        }
        if decay == Decay::LosesFiles || (decay == Decay::Ruin && rng.bool()) {
            self.lose_files(rng);
        }
        for disk in 0..self.disks {
            match decay {
                Decay::RotsApart => self.rot_apart(disk, rng),
                Decay::Ruin => {
                    for part in [Part::Chunk, Part::Log, Part::Store, Part::Clock, Part::Store] {
                        self.state.mangle(disk, part, |bytes| {
                            if rng.bool() {
                                mangle(bytes, rng)
                            }
                        });
                    }
                }
                _ => {}
            }
        }
    }
}

/// The files that read as they should. Wrong bytes are a failure, unless the pool has said that it lost something.
fn intact(rig: &Rig, files: &Files) -> Check<Files> {
    let mut intact = Files::new();
    for (name, expected) in files {
        if let Some((snapshot, file)) = name.split_once('/') {
            if is_intact_in_snapshot(rig, snapshot, file, expected)? {
                intact.insert(name.clone(), expected.clone());
            }
            continue;
        }
        match rig.find(Ino::ROOT, name).and_then(|ino| rig.contents(ino)) {
            Ok(bytes) if bytes == *expected => drop(intact.insert(name.clone(), bytes)),
            Ok(_) => require!(rig.pool.is_read_only() || rig.health() != Health::Healthy, "{name} reads wrong"),
            Err(_) => {}
        }
    }
    Ok(intact)
}

/// Only a snapshot that is flagged as doubtful may lack a file, or show other bytes.
fn is_intact_in_snapshot(rig: &Rig, name: &str, file: &str, expected: &[u8]) -> Check<bool> {
    let Some(snapshot) = rig.pool.files.snapshots.named(name.as_bytes()) else { return Ok(false) };
    match rig.find(Ino::ROOT.in_snapshot(snapshot.number), file).and_then(|ino| rig.contents(ino)) {
        Ok(bytes) if bytes == expected => return Ok(true),
        Ok(_) => require!(snapshot.is_doubtful, "{file} reads wrong in {name}"),
        Err(errno) => require!(errno != Errno::NOENT || snapshot.is_doubtful, "{file} has vanished from {name}"),
    }
    Ok(false)
}

fn require_all(rig: &Rig, files: &Files) -> Check {
    let intact = intact(rig, files)?;
    // Once a snapshot is in doubt, it refuses the holes that it cannot vouch for.
    let is_in_doubt = |name: &str| {
        let snapshot = name.split_once('/').and_then(|(name, _)| rig.pool.files.snapshots.named(name.as_bytes()));
        snapshot.is_some_and(|snapshot| snapshot.is_doubtful)
    };
    let lost: Vec<_> = files.keys().filter(|name| !intact.contains_key(*name) && !is_in_doubt(name)).collect();
    require!(lost.is_empty(), "{} files are lost, such as {:?}", lost.len(), lost[0]);
    Ok(())
}

fn require_true_health(machine: &Machine, rig: &Rig, past: &Past, good: &Files) -> Check {
    for disk in (0..past.disks).filter(|_| rig.health() == Health::Healthy) {
        let without = Machine::new(machine.state());
        without.hardware().unplugged = vec![disk];
        let survives = Rig::look_at(&without).map_err(Into::into).and_then(|rig| require_all(&rig, good));
        during(format_args!("healthy, but without disk {disk}"), survives)?;
    }
    Ok(())
}

fn recover(state: State, good: &Files, decay: Decay, past: &Past, rng: &mut Rng) -> Check<Vec<State>> {
    let machine = Machine::new(state);
    machine.take_crash_points();
    let rig = Rig::open(&machine)?;
    // A clock tells at once, a listing once it has been read, and rot only in a scrub.
    if decay == Decay::GoesBack {
        during("once mounted", require_true_health(&machine, &rig, past, good))?;
    }
    if rng.bool() {
        intact(&rig, &past.files)?;
    }
    let caught_up = rig.catch_up().and(rig.catch_up());
    if decay == Decay::LosesFiles {
        during("once caught up", require_true_health(&machine, &rig, past, good))?;
    }
    let scrubbed = rig.scrub().and_then(|_| Ok(rig.catch_up()?));
    during("once recovered", require_all(&rig, good).and(require_true_health(&machine, &rig, past, good)))?;
    if decay.spares_all() {
        caught_up?;
        scrubbed?;
        rig.require_sound()?;
    }
    rig.close()?;
    during("after the next mount", require_all(&Rig::open(&Machine::new(machine.state()))?, good))?;
    Ok(machine.take_crash_points())
}

fn run(seed: u64, decay: Decay, has_snapshots: bool) -> Check {
    fastrand::seed(seed);
    let rng = &mut Rng::with_seed(seed);
    let mut past = live(rng, has_snapshots)?;
    past.decay(decay, rng);
    let good = match Rig::look_at(&Machine::new(past.state.clone())) {
        _ if decay.spares_all() => past.files.clone(),
        Ok(rig) => intact(&rig, &past.files)?,
        Err(_) => return Ok(()),
    };
    let points = recover(past.state.clone(), &good, decay, &past, rng)?;
    for point in rng.choose_multiple(points, 2) {
        during("crashed in recovery", recover(point.after_power_cut(rng), &good, decay, &past, rng))?;
    }
    Ok(())
}

/// Few seeds give an image a torn head, or leave an image the only replica. The last four do.
fn seeds() -> impl Iterator<Item = u64> {
    (0..if is_soak() { 1500 } else { 40 }).chain([47, 89, 178, 187])
}

#[test]
fn a_disk_that_goes_back_is_noticed_and_caught_up() {
    for_seeds(seeds(), |seed| run(seed, Decay::GoesBack, false));
}

#[test]
fn files_that_vanish_from_a_disk_are_noticed_and_made_again() {
    for_seeds(seeds(), |seed| run(seed, Decay::LosesFiles, false));
}

#[test]
fn disks_that_rot_in_different_places_heal_each_other() {
    for_seeds(seeds(), |seed| run(seed, Decay::RotsApart, false));
}

#[test]
fn recovery_from_ruin_keeps_all_that_could_be_read() {
    for_seeds(seeds(), |seed| run(seed, Decay::Ruin, false));
}

#[test]
fn snapshots_outlast_decay_or_own_up_to_it() {
    let kinds = [Decay::GoesBack, Decay::LosesFiles, Decay::RotsApart, Decay::Ruin, Decay::LosesRows, Decay::LosesRows];
    for_seeds(0..if is_soak() { 1500 } else { 12 }, |seed| run(seed, kinds[seed as usize % kinds.len()], true));
}

#[test]
fn healing_one_block_does_not_drop_the_only_good_copy_of_another() -> Check {
    let (machine, contents) = (Machine::default(), pattern(1, 16 * BLOCK));
    let rig = Rig::create(&machine, 2, 2)?;
    let ino = rig.make_file("file", &contents)?;
    rig.close()?;
    let mut state = machine.state();
    state.mangle(0, Part::Chunk, |bytes| [4, 12].into_iter().for_each(|block| bytes[block * BLOCK] ^= 1));
    let rig = Rig::open(&Machine::new(state))?;
    rig.pool.members.disk(keelfs::ids::DiskId(1)).set_damaged();
    rig.read(ino, 3 * BLOCK, BLOCK)?;
    (0..10).for_each(|_| rig.run_tasks());
    assert!(rig.contents(ino)? == contents);
    Ok(())
}
