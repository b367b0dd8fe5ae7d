//! What background work picks, in which order, and what it reports as left.

use crate::sim::{DISKS, Machine, Part, State, Touch, disk_path};
use crate::support::{CHUNK, Check, Edit, Rig, candidate, disk_name, pattern, store_sample};
use futures_util::future::{join, maybe_done};
use keelfs::ids::{ChunkKey, DiskId, Ino};
use keelfs::io::{BLOCK, Backend};
use keelfs::meta::{CHUNKS as CHUNK_RECORDS, ChunkRecord};
use keelfs::report::{IoMode, WorkKind};
use std::collections::{BTreeMap, BTreeSet};
use std::pin::pin;
use std::sync::Arc;

const CHUNKS: usize = 60;

fn filled_pool(machine: &Machine, disks: usize, copies: u8) -> Check<Rig> {
    let rig = Rig::create(machine, disks, copies)?;
    rig.set(Ino::ROOT, "rebalance.mode", "off")?;
    rig.make_file("file", &pattern(1, CHUNKS * CHUNK))?;
    rig.run(rig.pool.files.publisher.sync_all())?;
    Ok(rig)
}

/// Mounts the pool for one round of background work, or until that has read a chunk. Returns the chunks that it read.
fn scrub_for_one_mount(machine: &mut Machine, is_cut_short: bool) -> Check<BTreeSet<ChunkKey>> {
    *machine = Machine::new(machine.state());
    let rig = Rig::open(machine)?;
    let mut work = pin!(rig.jobs.catch_up());
    rig.run(std::future::poll_fn(|context| {
        if is_cut_short && !machine.touched(Touch::Read).is_empty() {
            rig.pool.stopping.set();
        }
        work.as_mut().poll(context)
    }))?;
    rig.close()?;
    Ok(machine.touched(Touch::Read).into_iter().map(|name| name.key).collect())
}

#[test]
fn the_scrub_verifies_only_what_is_due_and_resumes_after_a_restart() -> Check {
    let mut machine = Machine::default();
    let rig = filled_pool(&machine, 2, 2)?;
    let mut due = BTreeSet::new();
    for (key, record) in rig.chunks()?.into_iter().step_by(2) {
        let mut batch = rig.pool.meta.begin();
        CHUNK_RECORDS.put(&mut batch, key, &ChunkRecord { verified: 1, ..record });
        batch.count(|counters| counters.oldest_verified = 1);
        due.insert(key);
    }
    rig.close()?;

    let first = scrub_for_one_mount(&mut machine, true)?;
    assert!(!first.is_empty() && first.len() < due.len() && first.is_subset(&due), "it began with {first:?}");
    assert_eq!(scrub_for_one_mount(&mut machine, false)?, &due - &first);
    assert_eq!(scrub_for_one_mount(&mut machine, false)?, BTreeSet::new());
    Ok(())
}

#[test]
fn repair_starts_with_the_chunks_that_have_fewest_copies() -> Check {
    let (machine, lost) = (Machine::default(), [1, 3]);
    let rig = filled_pool(&machine, 5, 3)?;
    rig.set(Ino::ROOT, "repair.grace", "0s")?;
    let survives = |disk: &&DiskId| !lost.contains(&disk.0.into());
    let survivors = |record: &ChunkRecord| record.class().disks.iter().filter(survives).count();
    let left: BTreeMap<_, _> = rig.chunks()?.iter().map(|(key, record)| (*key, survivors(record))).collect();
    rig.close()?;

    let machine = Machine::new(machine.state());
    machine.hardware().unplugged = lost.into();
    let rig = Rig::open(&machine)?;
    rig.catch_up()?;
    let mut order: Vec<_> = machine.touched(Touch::Create).iter().map(|name| left[&name.key]).collect();
    order.dedup();
    assert_eq!(order, [1, 2]);
    assert!(rig.chunks()?.iter().all(|(_, record)| survivors(record) == 3));
    Ok(())
}

#[test]
fn collecting_a_chunk_that_never_reached_its_disk_harms_nothing() -> Check {
    let rig = Rig::create(&Machine::default(), 1, 1)?;
    let ino = rig.make_file("file", &pattern(1, CHUNK / 2))?;
    rig.edit(ino, Edit::Truncate(0))?;
    rig.run(rig.pool.files.reclaimer.reclaim(None))?;
    Ok(rig.run(rig.pool.members.disk(DiskId(0)).sync_removals())?)
}

/// What `wait` would go by: each kind of work, and whether it is stuck.
fn work_left(rig: &Rig) -> Vec<(WorkKind, bool)> {
    rig.run(rig.admin.status.get()).work.iter().map(|work| (work.kind, work.stuck.is_some())).collect()
}

#[test]
fn a_surplus_copy_on_an_offline_disk_is_no_work_until_it_returns() -> Check {
    let rig = filled_pool(&Machine::default(), 2, 2)?;
    rig.run(rig.admin.maintenance.offline(&disk_name(1)))?;
    rig.set(Ino::ROOT, "copies", "1")?;
    rig.catch_up()?;
    assert_eq!(work_left(&rig), []);

    rig.run(rig.admin.maintenance.online(&disk_name(1)))?;
    assert!(work_left(&rig).contains(&(WorkKind::Repair, false)));
    rig.catch_up()?;
    assert!(rig.chunks()?.iter().all(|(_, record)| record.copies.len() == 1));
    Ok(())
}

#[test]
fn moving_a_sound_replica_is_no_repair() -> Check {
    let rig = filled_pool(&Machine::default(), 2, 2)?;
    rig.catch_up()?;
    rig.run(rig.admin.layout.add(&[candidate(&disk_path(2))], None, false))?;
    assert_eq!((rig.pool.meta.replicas().len(), work_left(&rig)), (2, vec![(WorkKind::Rebalance, false)]));
    rig.catch_up()?;
    assert_eq!(rig.pool.meta.replicas().len(), 3);
    Ok(())
}

#[test]
fn a_pool_that_is_mounted_paused_reports_only_work_that_it_has() -> Check {
    let machine = Machine::default();
    let mut rig = filled_pool(&machine, 2, 2)?;
    rig.catch_up()?;
    rig.run(rig.admin.work.pause())?;
    for left in [&[][..], &[(WorkKind::Repair, true)]] {
        rig.close()?;
        rig = Rig::open(&machine)?;
        rig.catch_up()?;
        assert_eq!(work_left(&rig), left);
        rig.set(Ino::ROOT, "copies", "1")?;
    }
    assert!(rig.chunks()?.iter().all(|(_, record)| record.wanted == 2));
    Ok(())
}

#[test]
fn an_emptied_disk_leaves_before_the_others_are_levelled() -> Check {
    let machine = Machine::default();
    let rig = filled_pool(&machine, 3, 1)?;
    rig.run(rig.admin.layout.add(&[3, 4].map(|disk| candidate(&disk_path(disk))), None, false))?;
    rig.run(rig.admin.layout.remove(&[disk_name(0)], false, false))?;
    rig.set(Ino::ROOT, "rebalance.mode", "auto")?;
    machine.take_crash_points();
    rig.catch_up()?;

    let on_new_disks = |state: &State| state.chunk_files(3).len() + state.chunk_files(4).len();
    let wiped = machine.take_crash_points().into_iter().find(|state| state.drives[0].named_files().count() == 0);
    assert_eq!(wiped.as_ref().map(on_new_disks), Some(CHUNKS / 3));
    assert!(on_new_disks(&machine.state()) > CHUNKS / 3);
    Ok(())
}

#[test]
fn a_stray_file_among_the_chunks_does_not_keep_a_disk_in_the_pool() -> Check {
    let machine = Machine::default();
    let rig = filled_pool(&machine, 3, 2)?;
    let files_among_chunks = || -> Vec<String> {
        let drive = &machine.hardware().state.drives[0];
        drive.named_files().map(|(path, _)| path.into()).filter(|path: &String| path.contains("/chunks/")).collect()
    };
    machine.hardware().state.drives[0].make_dir(".keelfs/chunks/---")?;
    machine.hardware().state.drives[0].create(".keelfs/chunks/---/stray")?;
    assert!(files_among_chunks().len() > 1);
    rig.run(rig.admin.layout.remove(&[disk_name(0)], false, false))?;
    rig.catch_up()?;
    assert_eq!(files_among_chunks(), [".keelfs/chunks/---/stray"]);
    assert_eq!((rig.member_disks(), work_left(&rig)), (vec![1, 2], vec![]));
    Ok(())
}

#[test]
fn a_forced_removal_saves_what_can_be_read_whenever_it_is_asked_for() -> Check {
    for polls in 0.. {
        let rig = filled_pool(&Machine::default(), 3, 1)?;
        rig.run(rig.admin.layout.remove(&[disk_name(0)], false, false))?;
        let mut work = pin!(rig.jobs.catch_up());
        if let Some(outcome) = rig.run_for(polls, &mut work) {
            assert!(polls > 1, "the work was never interrupted");
            return Ok(outcome?);
        }
        rig.pool.members.disk(DiskId(1)).set_damaged();
        let damaged = [disk_name(1)];
        let mut command = pin!(maybe_done(rig.admin.layout.remove(&damaged, true, false)));
        // The command gets through first, unless it needs a lock that the work holds.
        rig.run_for(20, &mut command);
        rig.run(join(command, work)).1?;
        rig.catch_up()?;
        assert_eq!((rig.member_disks(), rig.pool.files.damage.files()), (vec![2], vec![]), "after {polls} polls");
    }
    Ok(())
}

#[test]
fn a_disk_stays_while_a_hung_one_keeps_its_new_chunks_from_being_listed() -> Check {
    let machine = Machine::default();
    let rig = Rig::create_on(Arc::new(machine.clone()), Backend::Threads(IoMode::Sync), &Machine::disk_paths(), 1)?;
    rig.set(Ino::ROOT, "disk.timeout", "1s")?;
    let ino = rig.make_file("file", &pattern(1, CHUNK))?;
    rig.run(rig.pool.files.publisher.sync_all())?;
    let hung = usize::from(rig.chunks()?[0].1.class().disks[0].0);
    let leaving = (hung + 1) % DISKS;
    machine.hardware().hung = Some(hung);
    // A chunk that is stored already cannot go elsewhere, and the rest of the file is listed only with it.
    let bytes = [pattern(1, CHUNK / 2), pattern(2, 20 * CHUNK)].concat();
    rig.write(ino, CHUNK / 2, &bytes[CHUNK / 2..])?;
    rig.run(rig.admin.layout.remove(&[disk_name(leaving)], false, false))?;
    assert!(rig.chunks()?.len() == 1 && !machine.state().chunk_files(leaving).is_empty());
    // The first ends the round, and the new roster calls for another.
    rig.catch_up().and(rig.catch_up())?;
    assert!(rig.member_disks().contains(&leaving));
    assert!(work_left(&rig).contains(&(WorkKind::Removal, true)));

    machine.hardware().hung = None;
    rig.run(rig.fs.sync(ino, false))?;
    rig.catch_up()?;
    assert!(!rig.member_disks().contains(&leaving));
    rig.close()?;
    rig.pool.workers.stop();
    assert!(Rig::open(&machine)?.contents(ino)? == bytes);
    Ok(())
}

/// A file where the sweep expects a directory.
const UNLISTABLE: &str = ".keelfs/chunks/xyz";

fn pool_that_cannot_be_swept(machine: &Machine) -> Check<Rig> {
    let rig = filled_pool(machine, 3, 2)?;
    rig.run(rig.admin.maintenance.offline(&disk_name(0)))?;
    machine.hardware().state.drives[0].create(UNLISTABLE)?;
    rig.run(rig.admin.maintenance.online(&disk_name(0)))?;
    Ok(rig)
}

#[test]
fn a_round_that_waits_for_a_stuck_recovery_is_stuck_too() -> Check {
    let rig = pool_that_cannot_be_swept(&Machine::default())?;
    rig.run(rig.admin.layout.add(&[candidate(&disk_path(3))], None, false))?;
    (0..3).for_each(|_| assert!(rig.catch_up().is_err()));
    assert_eq!(work_left(&rig), [(WorkKind::Recovery, true), (WorkKind::Rebalance, true)]);
    Ok(())
}

#[test]
fn failed_work_is_not_stuck_before_it_has_been_tried_since_the_last_command() -> Check {
    let machine = Machine::default();
    let rig = pool_that_cannot_be_swept(&machine)?;
    (0..3).for_each(|_| assert!(rig.catch_up().is_err()));
    rig.run(rig.admin.maintenance.offline(&disk_name(0)))?;
    machine.hardware().state.drives[0].remove(UNLISTABLE)?;
    rig.run(rig.admin.maintenance.online(&disk_name(0)))?;
    assert!(work_left(&rig).contains(&(WorkKind::Recovery, false)));
    Ok(())
}

#[test]
fn work_that_keeps_failing_is_stuck_until_it_succeeds() -> Check {
    let machine = Machine::default();
    let rig = pool_that_cannot_be_swept(&machine)?;
    let mut epochs = BTreeSet::new();
    for is_stuck in [false, false, true] {
        assert!(rig.catch_up().is_err());
        assert!(work_left(&rig).contains(&(WorkKind::Recovery, is_stuck)));
        epochs.insert(rig.pool.members.roster().epoch);
    }
    assert_eq!(epochs.len(), 1, "a new roster would interrupt the moves");
    machine.hardware().state.drives[0].remove(UNLISTABLE)?;
    rig.catch_up()?;
    assert_eq!(work_left(&rig), []);
    Ok(())
}

#[test]
fn each_file_that_a_lost_disk_would_hurt_is_named_once() -> Check {
    let rig = Rig::create(&Machine::default(), 1, 1)?;
    store_sample(&rig)?;
    let files = rig.run(rig.admin.inquiry.if_lost(&disk_name(0)))?.files;
    assert_eq!(files.paths.iter().map(|path| path.as_str()).collect::<Vec<_>>(), ["/chunked", "/neighbour", "/packed"]);
    assert_eq!(files.count, 3);
    Ok(())
}

#[test]
fn what_a_forced_removal_gives_up_is_listed_and_blames_no_other_disk() -> Check {
    let machine = Machine::default();
    let rig = Rig::create(&machine, 3, 1)?;
    let ino = rig.make_file("large", &pattern(1, 60 * CHUNK))?;
    rig.close()?;
    let mut state = machine.state();
    state.mangle(1, Part::Chunk, |bytes| bytes[2 * BLOCK] ^= 1);
    let rig = Rig::open(&Machine::new(state))?;
    rig.run(rig.admin.layout.remove(&[disk_name(1)], true, false))?;
    rig.catch_up()?;
    assert_eq!((rig.member_disks(), rig.pool.files.damage.files()), (vec![0, 2], vec![ino]));
    rig.scrub()?;
    assert!(rig.contents(ino).is_err() && rig.pool.members.disks().iter().all(|disk| disk.errors().checksum == 0));
    Ok(())
}
