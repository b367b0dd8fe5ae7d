//! The commands that steer background work.

use crate::prelude::*;
use crate::rig::command::signal;

fn filled_pool(rig: &Rig, disks: usize) -> (Pool, Sample) {
    let pool = rig.pool(disks, "--copies 1");
    let sample = Sample::write(&pool.path, 24);
    (pool, sample)
}

fn placement(pool: &Pool) -> Vec<PathBuf> {
    pool.locate("big").chunks.iter().flat_map(holders).collect()
}

#[test]
fn a_dry_run_foretells_the_moves_and_makes_none() {
    with_fuse(|rig| {
        let ((pool, _), new) = (filled_pool(rig, 3), rig.dir("new"));
        let before = placement(&pool);
        let plan: Change = pool.disk("add --dry-run", &new).words(CAPPED).json();
        assert!(plan.dry_run && plan.disks.len() == 4 && plan.bytes_to_move > 0, "{plan:#?}");
        let removal: Change = pool.disk("remove --dry-run", &pool.source).json();
        assert_eq!(removal.disks.iter().filter(|disk| disk.leaving).count(), 1);
        assert!(pool.run("rebalance --dry-run").json::<Change>().dry_run);
        assert_eq!((pool.wait_for_work().disks.len(), placement(&pool)), (3, before.clone()));
        assert!(!new.join(".keelfs").exists());

        pool.disk("add --wait", &new).words(CAPPED).ok();
        let status = pool.wait_for_work();
        assert_level(&status, 1.0);
        assert!(status.moved.abs_diff(plan.bytes_to_move) <= plan.bytes_to_move / 5, "{status:#?} for {plan:#?}");
        assert!(placement(&pool).iter().zip(&before).all(|(now, then)| now == then || *now == new));
    });
}

#[test]
fn a_removal_that_cannot_fit_or_leaves_too_few_groups_is_refused() {
    with_fuse(|rig| {
        let pool = rig.pool_on(&rig.dirs(2), &format!("{SMALL_CHUNKS} --copies 1 --size 40M"));
        Sample::write(&pool.path, 44);
        pool.disk("remove", &pool.source).refused("iB");
        assert_eq!(pool.member(&pool.source).unwrap().state, DiskState::Healthy);

        fs::remove_file(pool.join("big")).unwrap();
        pool.set("copies=2");
        pool.disk("remove", &pool.source).refused("group");
    });
}

#[test]
fn a_pause_a_removal_and_its_cancelling_all_survive_restarts() {
    with_fuse(|rig| {
        let (mut pool, sample) = filled_pool(rig, 3);
        let (leaving, before) = (pool.disks[2].clone(), placement(&pool));
        pool.run("pause").ok();
        pool.disk("remove", &leaving).ok();
        pool.kill();
        pool.mount("");
        sleep(1.0);
        let status = pool.status();
        assert!(status.paused && status.work.iter().any(|work| work.kind == WorkKind::Removal), "{status:#?}");
        assert_eq!((pool.member(&leaving).unwrap().state, placement(&pool)), (DiskState::Leaving, before));
        pool.run("wait").refused("resume");

        pool.disk("mark", &leaving).arg("normal").ok();
        pool.remount("");
        assert_eq!(pool.member(&leaving).unwrap().state, DiskState::Healthy);

        pool.disk("remove", &leaving).ok();
        pool.remount("");
        pool.run("resume").ok();
        assert_eq!(pool.wait_for_work().disks.len(), 2);
        sample.verify(&pool.path);
    });
}

#[test]
fn work_outlasts_its_watcher_and_a_shutdown() {
    with_root(|rig| {
        let (disks, slow) = (rig.disks(2, Kind::Ext4, 128), rig.disk("slow", Kind::Simulated, 128));
        let mut pool = rig.pool_on(&disks, &format!("{SMALL_CHUNKS} --copies 1"));
        let sample = Sample::write(&pool.path, 96);
        slow.tell("speed 4 0");
        let watcher = pool.disk("add --wait", &slow).start();
        wait_until("chunks move", || pool.status().moved > 0);
        signal(&watcher.child, Signal::INT);
        assert!(!watcher.finish().status.success());
        let moved = pool.status().moved;
        wait_until("more chunks move", || pool.status().moved > moved);
        let work = pool.status().work;
        assert!(!work.is_empty() && work.iter().all(|work| work.done <= work.total), "{work:?}");

        pool.signal(Signal::TERM);
        assert!(pool.reap().success());
        slow.tell("speed 0 0");
        pool.mount("");
        assert_level(&pool.wait_for_work(), 2.0);
        sample.verify(&pool.path);
    });
}

#[test]
fn replace_copies_straight_from_old_to_new() {
    with_fuse(|rig| {
        let ((mut pool, sample), new) = (filled_pool(rig, 3), rig.dir("new"));
        let old = pool.disks[1].clone();
        let swap = |disk| if disk == old { new.clone() } else { disk };
        let expected: Vec<_> = placement(&pool).into_iter().map(swap).collect();
        pool.disk("replace --wait", &old).arg(&new).words(CAPPED).ok();
        let strays = placement(&pool).iter().zip(&expected).filter(|(found, expected)| found != expected).count();
        assert!(strays <= 2, "{strays} chunks went elsewhere");
        assert!(pool.member(&old).is_none() && !old.join(".keelfs").exists());
        sample.verify(&pool.path);
        pool.assert_sound();
    });
}

#[test]
fn replace_uses_the_other_copies_of_a_missing_disk() {
    with_fuse(|rig| {
        let mut pool = rig.pool(2, "");
        let sample = Sample::write(&pool.path, 4);
        pool.unmount();
        unplug(&pool.disks[1]);
        pool.mount("");
        pool.disk("replace --wait", &pool.disks[1]).arg(rig.dir("new")).words(CAPPED).ok();
        pool.wait_for_work();
        pool.disk("offline", &pool.disks[0]).ok();
        sample.verify(&pool.path);
    });
}

#[test]
fn marks_override_usage() {
    with_fuse(|rig| {
        let (pool, sample) = filled_pool(rig, 3);
        let marked = &pool.disks[0];
        let chunks_when = |mark: Direction| {
            pool.disk("mark", marked).arg(mark.to_string()).ok();
            pool.run("wait").ok();
            assert_eq!(pool.member(marked).unwrap().mark, mark);
            pool.member(marked).unwrap().chunks
        };
        let [source, normal, destination] =
            [Direction::Source, Direction::Normal, Direction::Destination].map(chunks_when);
        assert!(source < normal && normal < destination, "{source} {normal} {destination}");
        sample.verify(&pool.path);
    });
}

#[test]
fn off_stops_levelling_but_not_removal() {
    with_fuse(|rig| {
        let ((pool, sample), new) = (filled_pool(rig, 2), rig.dir("new"));
        pool.set("rebalance.mode=off");
        pool.disk("add", &new).words(CAPPED).ok();
        sleep(1.5);
        assert_eq!(pool.member(&new).unwrap().chunks, 0);
        pool.disk("remove --wait", &pool.disks[1]).ok();
        sample.verify(&pool.path);
    });
}

#[test]
fn every_other_mode_levels_the_disks() {
    with_fuse(|rig| {
        let (pool, sample) = filled_pool(rig, 2);
        for mode in [keelfs::settings::Mode::Slow, keelfs::settings::Mode::Fast] {
            pool.set("rebalance.mode=off");
            pool.disk("add", rig.dir(&mode.to_string())).words(CAPPED).ok();
            pool.set(&format!("rebalance.mode={mode}"));
            pool.run("rebalance --wait").ok();
            assert_eq!(pool.status().mode, mode);
            assert_level(&pool.status(), 1.0);
        }
        sample.verify(&pool.path);
    });
}

#[test]
fn a_chunk_under_constant_writes_still_moves() {
    with_fuse(|rig| {
        let pool = rig.pool(2, "--copies 1");
        let (path, mut model) = (pool.join("hot"), bytes(1, CHUNK));
        write_synced(&path, &model).unwrap();
        let (file, home) = (open(&path), holders(&pool.locate("hot").chunks[0]).remove(0));
        let scribble = || {
            let (at, patch) = (fastrand::usize(..CHUNK - 5000), bytes(fastrand::u64(..), 5000));
            file.write_all_at(&patch, at as u64).and_then(|()| file.sync_data()).unwrap();
            model[at..][..5000].copy_from_slice(&patch);
        };
        under_load(scribble, || pool.disk("remove --wait", home).ok());
        assert_holds(&path, &model);
    });
}
