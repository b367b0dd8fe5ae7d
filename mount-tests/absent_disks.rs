//! Mounting without a disk, and taking it back.

use crate::prelude::*;

/// An unmounted pool that holds a sample.
fn stored_pool(rig: &Rig, disks: usize, options: &str) -> (Pool, Sample) {
    let mut pool = rig.pool(disks, options);
    let sample = Sample::write(&pool.path, 4);
    pool.unmount();
    (pool, sample)
}

/// Unplugs one disk of a mirror, and mounts the other.
fn mount_half(pool: &mut Pool, present: usize, options: &str) {
    unplug(&pool.disks[1 - present]);
    pool.source = pool.disks[present].clone();
    pool.mount(options);
}

#[test]
fn a_mirror_boots_on_either_disk_and_the_stale_one_never_wins() {
    with_fuse(|rig| {
        let (mut pool, mut sample) = stored_pool(rig, 2, "");
        for present in [0, 1, 0] {
            let absent = pool.disks[1 - present].clone();
            mount_half(&mut pool, present, "");
            assert_eq!(pool.status().health, Health::Degraded);
            assert_eq!(pool.member(&absent).unwrap().state, DiskState::Missing);
            sample.verify(&pool.path);
            sample = Sample::write(&pool.path, 4);
            pool.unmount();

            plug(&absent);
            pool.source = absent;
            pool.mount("");
            sample.verify(&pool.path);
            pool.wait_for_work();
            pool.assert_sound();
        }
    });
}

#[test]
fn a_stale_disk_alone_is_refused() {
    with_fuse(|rig| {
        let (mut pool, _) = stored_pool(rig, 2, "");
        mount_half(&mut pool, 0, "");
        Sample::write(&pool.path, 1);
        pool.unmount();
        plug(&pool.disks[1]);
        unplug(&pool.disks[0]);
        pool.source = pool.disks[1].clone();
        pool.mounting("").refused(&pool.disks[0]);
    });
}

#[test]
fn only_an_incomplete_pool_needs_the_hosts_witness() {
    with_fuse(|rig| {
        let (mut pool, sample) = stored_pool(rig, 3, "");
        rig.forget_pools();
        pool.mount("");
        pool.unmount();
        rig.forget_pools();
        unplug(&pool.disks[2]);
        assert!(pool.mounting("").refused(&pool.disks[2]).contains("degraded"));
        pool.mount("-o degraded");
        sample.verify(&pool.path);
        write_synced(&pool.join("new"), b"writable").unwrap();
    });
}

#[test]
fn halves_that_were_written_apart_are_never_merged() {
    with_fuse(|rig| {
        let (mut pool, _) = stored_pool(rig, 2, "");
        for present in [0, 1] {
            mount_half(&mut pool, present, "-o degraded");
            write_synced(&pool.join("whose"), &[present as u8]).unwrap();
            pool.unmount();
            plug(&pool.disks[1 - present]);
        }
        let before = fingerprint(&pool.disks);
        for options in ["", "-o degraded"] {
            assert!(pool.mounting(options).refused(&pool.disks[0]).contains(pool.disks[1].to_str().unwrap()));
        }
        assert_eq!(fingerprint(&pool.disks), before);
    });
}

#[test]
fn a_disk_with_the_only_copy_is_missed_and_needs_force_to_be_given_up() {
    with_fuse(|rig| {
        let (mut pool, sample) = stored_pool(rig, 3, "--copies 1");
        let absent = pool.disks[2].clone();
        unplug(&absent);
        pool.mounting("").refused(&absent);
        pool.mount("-o degraded");
        assert!(pool.status().chunks_unavailable > 0);
        assert_errno(read_cold(&pool.join("big")), libc::EIO);
        assert!(pool.disk("remove", &absent).refused("big").contains("--force"));
        pool.unmount();

        plug(&absent);
        pool.mount("");
        sample.verify(&pool.path);
        pool.unmount();

        unplug(&absent);
        pool.mount("-o degraded");
        pool.disk("remove --force --wait", &absent).ok();
        pool.remount("");
        assert_eq!(pool.status().disks.len(), 2);
        assert_errno(read_cold(&pool.join("big")), libc::EIO);
    });
}

#[test]
fn repair_waits_out_the_grace_period() {
    with_fuse(|rig| {
        let (mut pool, sample) = stored_pool(rig, 3, "");
        unplug(&pool.disks[2]);
        pool.mount("");
        sleep(2.0);
        assert!(pool.status().moved == 0 && pool.status().chunks_at_risk > 0);
        pool.set("repair.grace=1s");
        wait_until("the copies are made again", || pool.status().chunks_at_risk == 0);
        sample.verify(&pool.path);
        assert_eq!(fs::read_dir(&pool.disks[2]).unwrap().count(), 0);
    });
}

#[test]
fn removing_a_missing_disk_repairs_at_once() {
    with_fuse(|rig| {
        let (mut pool, sample) = stored_pool(rig, 3, "");
        unplug(&pool.disks[2]);
        pool.mount("");
        pool.disk("remove --wait", &pool.disks[2]).ok();
        assert_eq!(pool.wait_for_work().disks.len(), 2);
        sample.verify(&pool.path);
        pool.assert_sound();
    });
}

#[test]
fn a_disk_is_known_at_another_path() {
    with_fuse(|rig| {
        let (mut pool, sample) = stored_pool(rig, 3, "--copies 1");
        let moved = unplug(&pool.disks[2]);
        pool.source = format!("{}:{}", pool.disks[0].display(), moved.display()).into();
        pool.mount("");
        assert_eq!(pool.member(&moved).unwrap().state, DiskState::Healthy);
        pool.source = pool.disks[1].clone();
        pool.remount("");
        sample.verify(&pool.path);
    });
}

#[test]
fn an_offline_disk_is_let_go_not_repaired_and_caught_up() {
    with_root(|rig| {
        let disks = rig.disks(3, Kind::Ext4, 128);
        let mut pool = rig.pool_on(&disks, SMALL_CHUNKS);
        pool.set("repair.grace=0s");
        Sample::write(&pool.path, 8);
        pool.disk("offline", &disks[1]).ok();
        cmd!("umount", disks[1].path).ok();
        pool.disk("offline", &disks[2]).refused(&disks[2].path);
        pool.disk("online", &disks[1]).refused(&disks[1].path);
        sleep(2.0);
        assert_eq!(pool.status().moved, 0);
        let (file, changed) = (open(&pool.join("big")), bytes(1, 8 * MIB));
        file.write_all_at(&changed, 0).unwrap();
        drop(file);
        pool.remount("");
        assert_eq!(pool.member(&disks[1]).unwrap().state, DiskState::Offline);

        disks[1].mount();
        pool.disk("online", &disks[1]).ok();
        pool.wait_for_work();
        pool.disk("offline", &disks[2]).ok();
        assert_holds(&pool.join("big"), &changed);
    });
}
