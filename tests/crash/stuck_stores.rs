//! Checkpoints that meet a bad page in every replica, on disks too full for a new store.

use crate::sim::{Machine, Part, State};
use crate::support::{CHUNK, Check, Files, Rig, during, is_soak, pattern, require};
use fastrand::Rng;
use keelfs::disk::Feature;
use keelfs::ids::Ino;
use keelfs::io::BLOCK;
use keelfs::meta::{BodyId, DATA, Kind};
use keelfs::report::Health;
use std::sync::LazyLock;

const DISKS: usize = 2;
const FILES: u32 = 9000;
/// Two files that lie far apart in the store, and are deleted just before the crash.
const DELETED: [u32; DISKS] = [1000, 5000];

fn name(number: u32) -> String {
    format!("small {number}")
}

fn contents(number: u32) -> Vec<u8> {
    [format!("contents of {number}.").into_bytes(), pattern(number, 900)].concat()
}

/// A full pool whose logs have deletions that its stores lack. Each store is larger than its disk's reserve.
static FULL_POOL: LazyLock<State> = LazyLock::new(|| full_pool_after_a_crash().expect("the pool can be filled"));

fn full_pool_after_a_crash() -> Check<State> {
    let machine = Machine::new(State { capacity: Some(36 << 20), ..State::default() });
    let rig = Rig::create_uncapped(&machine, DISKS, 2, CHUNK)?;
    (0..FILES).try_for_each(|number| rig.make_file(&name(number), &contents(number)).map(drop))?;
    let big = rig.make(Ino::ROOT, "big", Kind::File)?;
    (0..).find(|chunk| rig.write(big, chunk * CHUNK, &pattern(1, CHUNK)).is_err());
    rig.close()?;
    let rig = Rig::open(&machine)?;
    DELETED.iter().try_for_each(|number| rig.run(rig.fs.remove(Ino::ROOT, name(*number).as_bytes(), false)))?;
    rig.run(rig.pool.files.reclaimer.reclaim(None))?;
    rig.run(rig.pool.files.publisher.sync_all())?;
    Ok(machine.state())
}

/// Changes the first bytes of a file's contents, wherever a disk's store has them.
fn spoil(state: &mut State, disk: usize, number: u32, flips: &[u8]) {
    let row = contents(number);
    state.mangle(disk, Part::Store, |bytes| {
        for page in bytes.chunks_mut(BLOCK) {
            if let Some(at) = page.windows(20).position(|bytes| *bytes == row[..20]) {
                page[at..].iter_mut().zip(flips).for_each(|(byte, flip)| *byte ^= flip);
            }
        }
    });
}

/// Every file near the damage, and some of the rest.
fn sample() -> Files {
    let is_near = |number: &u32| DELETED.iter().any(|deleted| deleted.abs_diff(*number) < 8);
    let numbers = (0..FILES).filter(|number| (is_near(number) || number % 500 == 1) && !DELETED.contains(number));
    numbers.map(|number| (name(number), contents(number))).collect()
}

fn count_unreadable(rig: &Rig, files: &Files) -> Check<usize> {
    require!(DELETED.iter().all(|number| rig.find(Ino::ROOT, &name(*number)).is_err()), "a deleted file is back");
    let mut unreadable = 0;
    for (name, expected) in files {
        match rig.contents(rig.find(Ino::ROOT, name)?) {
            Ok(bytes) => require!(bytes == *expected, "{name} reads wrong"),
            Err(_) => unreadable += 1,
        }
    }
    Ok(unreadable)
}

/// Mounts for writing, twice, and then deletes enough for new stores. No more than `may_lose` files get unreadable.
fn require_recovery(state: State, may_lose: usize) -> Check<Rig> {
    let (machine, mut files) = (Machine::new(state), sample());
    let require_files = |rig: &Rig, files: &Files| -> Check {
        let lost = count_unreadable(rig, files)?;
        require!(lost <= may_lose, "{lost} files cannot be read");
        Ok(())
    };
    // The last ones come after the attempts to build a successor.
    machine.hardware().most_crash_points = Some(if is_soak() { 120 } else { 60 });
    machine.take_crash_points();
    let rig = Rig::open(&machine)?;
    require!(rig.pool.members.roster().uses(Feature::DivertedChanges), "the damage stopped no checkpoint");
    require!(rig.pool.meta.replicas().len() == DISKS, "a replica was given up");
    let points = machine.hardware().crash_points.take().unwrap_or_default();
    for (step, state) in (0..).zip(points.into_iter().rev()) {
        if is_soak() || step % 20 == 10 {
            let rig = Rig::open(&Machine::new(state.after_power_cut(&mut Rng::with_seed(step))))?;
            during(format!("after a power cut {step} steps before the end"), require_files(&rig, &files))?;
        }
    }

    // One of these rows shares the bad page. They are changed directly, since a full pool refuses writes.
    let mut changed = Files::new();
    for number in [DELETED[0] - 1, DELETED[0] + 1] {
        let (ino, bytes) = (rig.find(Ino::ROOT, &name(number))?, pattern(7, contents(number).len()));
        DATA.put_slice(&mut rig.pool.meta.begin(), BodyId { ino, born: Default::default() }, &bytes);
        changed.insert(name(number), bytes);
    }
    files.extend(changed.clone());
    rig.close()?;

    let rig = Rig::open(&machine)?;
    during("while diverting", require_files(&rig, &files))?;
    require!(rig.health() != Health::Healthy, "damaged stores pass for healthy");
    rig.run(rig.fs.remove(Ino::ROOT, b"big", false))?;
    rig.run(rig.pool.files.reclaimer.reclaim(None))?;
    rig.run(rig.pool.members.measure());
    during("healing", rig.catch_up().map_err(Into::into))?;
    rig.close()?;

    let rig = Rig::open(&machine)?;
    let replicas = rig.pool.meta.replicas();
    require!(replicas.len() == DISKS && replicas.iter().all(|(_, is_tainted)| !is_tainted), "{replicas:?}");
    require!(count_unreadable(&rig, &changed)? == 0, "a diverted change is lost");
    during("healed", require_files(&rig, &files)).map(|()| rig)
}

#[test]
fn a_full_pool_with_a_different_bad_page_in_each_replica_loses_nothing() -> Check {
    let mut state = FULL_POOL.clone();
    (0..DISKS).for_each(|disk| spoil(&mut state, disk, DELETED[disk], &[0xff; 8]));
    require_recovery(state, 0)?.require_sound()
}

#[test]
fn a_full_pool_with_one_flipped_bit_in_every_replica_loses_nothing() -> Check {
    let mut state = FULL_POOL.clone();
    (0..DISKS).for_each(|disk| spoil(&mut state, disk, DELETED[0], &[4]));
    require_recovery(state, 0)?.require_sound()
}

#[test]
fn a_full_pool_with_the_same_bad_page_in_every_replica_loses_only_that_page() -> Check {
    let mut state = FULL_POOL.clone();
    (0..DISKS).for_each(|disk| spoil(&mut state, disk, DELETED[0], &[0xff; 8]));
    require_recovery(state, 3).map(drop)
}
