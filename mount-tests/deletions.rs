//! Somebody deletes inside `.keelfs`, and the pool puts back what it can.

use crate::events::has_event;
use crate::prelude::*;
use keelfs::events::Level;

fn folders(pool: &Pool) -> Vec<PathBuf> {
    pool.disks.iter().map(|disk| disk.join(".keelfs")).collect()
}

/// As `rm -rf` does, which may find that some of it is back before it has finished.
fn delete(paths: &[PathBuf]) {
    cmd!("rm", "-rf").args(paths).outcome();
}

/// Each disk alone must have everything.
fn assert_each_is_whole(pool: &mut Pool, sample: &Sample) {
    for (kept, other) in [(0, 1), (1, 0)] {
        unplug(&pool.disks[other]);
        pool.source = pool.disks[kept].clone();
        pool.mount("-o ro,degraded");
        sample.verify(&pool.path);
        pool.unmount();
        plug(&pool.disks[other]);
    }
}

fn every_folder_is_deleted(rig: &Rig, mut pool: Pool) {
    let sample = Sample::write(&pool.path, 4);
    // Twice, since what was put back must be watched too.
    for _ in 0..2 {
        pool.wait_for_work();
        delete(&folders(&pool));
        assert!(pool.wait_for_work().damaged_files.count == 0 && has_event(&pool, Level::Error, "deleted"));
    }
    let mut rival = pool.offline("mount");
    rival.arg(rig.dir("rival")).refused("in use");
    // What was put back is durable, with no help from an unmount.
    pool.kill();
    pool.mount("");
    pool.wait_for_work();
    pool.assert_sound();
    sample_survives(&mut pool, &sample);
}

fn sample_survives(pool: &mut Pool, sample: &Sample) {
    pool.mount("");
    sample.verify(&pool.path);
    pool.unmount();
}

#[test]
fn folders_that_are_deleted_on_every_disk_are_put_back() {
    with_fuse(|rig| every_folder_is_deleted(rig, rig.pool(2, "")));
}

#[test]
fn that_works_on_xfs_and_btrfs_too() {
    with_root(|rig| {
        let disks = [rig.disk("d0", Kind::Xfs, 300), rig.disk("d1", Kind::Btrfs, 256)];
        every_folder_is_deleted(rig, rig.pool_on(&disks, SMALL_CHUNKS));
    });
}

#[test]
fn an_unmount_right_after_the_deletion_leaves_a_whole_pool() {
    with_fuse(|rig| {
        let mut pool = rig.pool(2, "");
        let sample = Sample::write(&pool.path, 4);
        cmd!("rsync", "-a", "--remove-source-files").args(&pool.disks).arg(rig.dir("elsewhere")).outcome();
        pool.unmount();
        assert_each_is_whole(&mut pool, &sample);
    });
}

#[test]
fn an_unmount_fails_if_there_is_nowhere_to_put_the_metadata() {
    with_fuse(|rig| {
        let mut pool = rig.pool(2, "");
        let sample = Sample::write(&pool.path, 1);
        pool.wait_for_work();
        pool.signal(Signal::STOP);
        delete(&pool.disks);
        pool.signal(Signal::CONT);
        wait_until("the disks are damaged", || pool.status().disks.iter().all(|disk| disk.state == DiskState::Damaged));
        sample.verify(&pool.path);
        pool.run("unmount").refused("missing");
        assert!(!pool.reap().success());
    });
}

#[test]
fn writers_do_not_notice() {
    with_fuse(|rig| {
        let mut pool = rig.pool(2, "");
        let sample = Sample::write(&pool.path, 2);
        under_load(
            || fio_verify(&pool.path, "--fsync=8"),
            || {
                for disk in [0, 1, 0, 1] {
                    sleep(0.3);
                    delete(&folders(&pool)[disk..=disk]);
                }
            },
        );
        let written = read_cold(&pool.join("verify.0.0")).unwrap();
        pool.wait_for_work();
        pool.assert_sound();
        assert_each_is_whole(&mut pool, &sample);
        pool.mount("");
        assert_holds(&pool.join("verify.0.0"), &written);
    });
}

fn closed_chunk_files_are_deleted(rig: &Rig, while_mounted: bool) {
    let mut pool = rig.pool(2, "");
    let sample = Sample::write(&pool.path, 4);
    // So that the small file gets a pack of its own.
    pool.remount("");
    for name in ["doomed", "sub/doomed too"] {
        write_synced(&pool.join(name), &bytes(1, if name == "doomed" { CHUNK } else { 9000 })).unwrap();
    }
    let mut victims = vec![folders(&pool)[1].join("chunks")];
    victims.extend(
        ["doomed", "sub/doomed too"]
            .map(|name| pool.locate(name).chunks.remove(0).files)
            .concat()
            .iter()
            .map(|file| file.to_path()),
    );
    pool.unmount();
    if while_mounted {
        pool.mount("");
        pool.wait_for_work();
        delete(&victims);
    } else {
        delete(&victims);
        pool.mount("");
    }
    // Nothing reads them, so only the pool's own watchfulness can tell.
    wait_until("the files are named, and the rest is repaired", || {
        let status = pool.status();
        status.damaged_files.count == 2 && status.chunks_at_risk <= 2
    });
    assert!(["doomed", "doomed too"].iter().all(|name| lists(&pool.status().damaged_files, name)));
    wait_until("they are in the history", || has_event(&pool, Level::Error, "/sub/doomed too"));
    ["doomed", "sub/doomed too"].iter().for_each(|name| fs::remove_file(pool.join(name)).unwrap());
    wait_until("the pool is healthy", || pool.status().health == Health::Healthy);
    assert!(pool.wait_for_work().disks.iter().all(|disk| disk.state == DiskState::Healthy));
    pool.unmount();
    assert_each_is_whole(&mut pool, &sample);
}

#[test]
fn chunk_files_that_were_closed_are_repaired_or_their_files_named() {
    with_fuse(|rig| closed_chunk_files_are_deleted(rig, true));
}

#[test]
fn so_are_those_that_went_while_the_pool_was_not_mounted() {
    with_fuse(|rig| closed_chunk_files_are_deleted(rig, false));
}

#[test]
fn a_directory_that_is_moved_away_is_put_back() {
    with_fuse(|rig| {
        let mut pool = rig.pool(2, "");
        let sample = Sample::write(&pool.path, 4);
        pool.wait_for_work();
        pool.signal(Signal::STOP);
        for disk in &pool.disks {
            fs::rename(disk.join(".keelfs/chunks"), disk.join("trash")).unwrap();
        }
        pool.signal(Signal::CONT);
        pool.wait_for_work();
        pool.unmount();
        assert_each_is_whole(&mut pool, &sample);
    });
}

#[test]
fn the_pools_own_deletions_raise_no_alarm() {
    with_fuse(|rig| {
        let mut pool = rig.pool(3, "");
        Sample::write(&pool.path, 8);
        pool.remount("");
        pool.wait_for_work();
        Sample::write(&pool.path, 8);
        pool.disk("replace --wait", &pool.disks[1]).arg(rig.dir("new")).ok();
        pool.wait_for_work();
        assert!(crate::events::events(&pool).iter().all(|event| event.level == Level::Info));
        assert!(!folders(&pool)[1].exists());
    });
}
