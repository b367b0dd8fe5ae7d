//! Seeded workloads, crashed at every change that they make to a disk.

mod failed_sync;
mod oracle;
mod recovery;
mod snapshots;
mod workload;

use crate::sim::{Machine, Part, State};
use crate::support::{Check, Rig, chosen_seed, for_seeds, is_soak};
use keelfs::store::OpenError;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

#[test]
fn nothing_acknowledged_is_lost_at_any_crash_point() {
    let wanted = if is_soak() { 100_000 } else { 15_000 };
    let (next_seed, points) = (AtomicU64::new(0), AtomicUsize::new(0));
    let run = |seed| workload::run(seed, None).map(|count| _ = points.fetch_add(count, Relaxed));
    if chosen_seed().is_some() {
        return for_seeds(0..0, run);
    }
    std::thread::scope(|scope| {
        for _ in 0..std::thread::available_parallelism().map_or(1, usize::from) {
            scope.spawn(|| {
                // Each kind of run gets its turn, however many points the first ones have.
                while points.load(Relaxed) < wanted || next_seed.load(Relaxed) < 2 * workload::KINDS {
                    let seed = next_seed.fetch_add(1, Relaxed);
                    for_seeds(seed..seed + 1, run);
                }
            });
        }
    });
    println!("{} crash points in {} runs", points.into_inner(), next_seed.into_inner());
}

#[test]
fn no_snapshot_changes_or_comes_undone_at_any_crash_point() {
    let points = AtomicUsize::new(0);
    for_seeds(0..if is_soak() { 10 * workload::KINDS } else { workload::KINDS }, |seed| {
        workload::run_with_snapshots(seed).map(|count| _ = points.fetch_add(count, Relaxed))
    });
    println!("{} crash points among snapshots", points.into_inner());
}

#[test]
fn leaving_out_any_kind_of_sync_is_caught() {
    use Part::{Chunk, ChunkDirectory, ChunkTree, DiskRoot, Folder, Label, Log, Store};
    for part in [Chunk, ChunkDirectory, ChunkTree, Log, Store, Label, Folder, DiskRoot] {
        // These seeds inject no failures, and pass with every sync in place.
        let caught = (0..4).find_map(|seed| workload::run(seed, Some(part)).err());
        println!("without syncs of {part:?}: {}", caught.unwrap_or_else(|| panic!("{part:?} needs no sync")));
    }
}

/// One half of a mirror goes on alone. After a power cut, only the other half comes up.
fn open_stale_half(never_synced: Option<Part>) -> Check<Result<Rig, OpenError>> {
    let machine = Machine::default();
    Rig::create(&machine, 2, 2)?.close()?;
    machine.hardware().state.never_synced = never_synced;
    machine.hardware().unplugged = vec![1];
    let rig = Rig::open(&machine)?;
    rig.make_file("new", b"acknowledged")?;
    rig.run(rig.pool.files.publisher.sync_all())?;
    let machine = Machine::new(State::after_power_cut(&machine.state(), &mut fastrand::Rng::with_seed(0)));
    machine.hardware().unplugged = vec![0];
    Ok(Rig::open(&machine))
}

#[test]
fn the_sync_of_the_hosts_note_keeps_a_stale_half_from_mounting() -> Check {
    assert!(matches!(open_stale_half(None)?, Err(OpenError::Unconfirmed(_))));
    assert_eq!(open_stale_half(Some(Part::HostNote))??.list(keelfs::ids::Ino::ROOT)?, []);
    Ok(())
}
