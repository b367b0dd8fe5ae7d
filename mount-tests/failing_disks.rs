//! Disks that die or hang under a mounted pool.

use crate::prelude::*;

fn wait_until_out(pool: &Pool, disk: &Disk) {
    wait_until("the disk is out", || pool.member(disk).unwrap().state != DiskState::Healthy);
}

fn a_metadata_disk_dies_under_load(rig: &Rig, kind: Kind, kill: fn(&Disk)) {
    let disks = rig.disks(4, kind, 128);
    let mut pool = rig.pool_on(&disks, SMALL_CHUNKS);
    pool.set("repair.grace=0s");
    let sample = Sample::write(&pool.path, 8);
    let victim = disks.iter().find(|disk| pool.member(disk).unwrap().metadata).unwrap();
    under_load(
        || fio_verify(&pool.path, ""),
        || {
            sleep(0.5);
            kill(victim);
            sample.verify(&pool.path);
            wait_until_out(&pool, victim);
        },
    );
    pool.run("status --check").refused(&victim.path);
    wait_until("copies and replicas are restored", || {
        let status = pool.status();
        let replicas = status.disks.iter().filter(|disk| disk.metadata && disk.state == DiskState::Healthy);
        status.chunks_at_risk == 0 && replicas.count() == 3
    });
    pool.disk("remove --wait", victim).ok();
    pool.source = pool.wait_for_work().disks[0].path.to_path();
    pool.remount("");
    sample.verify(&pool.path);
    pool.assert_sound();
}

#[test]
fn a_drive_fails_and_no_application_notices() {
    with_root(|rig| a_metadata_disk_dies_under_load(rig, Kind::Simulated, |disk| disk.tell("fail")));
}

#[test]
fn a_filesystem_shuts_down_and_no_application_notices() {
    with_root(|rig| a_metadata_disk_dies_under_load(rig, Kind::Ext4, Disk::cut_power));
}

#[test]
fn a_mirror_writes_on_with_one_disk_and_catches_the_other_up() {
    with_root(|rig| {
        let disks = rig.disks(2, Kind::Ext4, 128);
        let mut pool = rig.pool_on(&disks, SMALL_CHUNKS);
        Sample::write(&pool.path, 4);
        disks[1].cut_power();
        let sample = Sample::write(&pool.path, 4);
        wait_until_out(&pool, &disks[1]);
        let status = pool.status();
        assert!(status.health == Health::Degraded && status.chunks_at_risk > 0 && status.next.is_some(), "{status:#?}");
        assert!(pool.run("status").outcome().stdout.to_lowercase().contains("degraded"));

        disks[1].remount();
        pool.disk("online", &disks[1]).ok();
        pool.wait_for_work();
        pool.unmount();
        disks[0].unmount();
        pool.source = disks[1].path.clone();
        pool.mount("");
        sample.verify(&pool.path);
    });
}

#[test]
fn with_one_copy_a_dead_disk_costs_its_chunks_and_no_metadata() {
    with_root(|rig| {
        let disks = rig.disks(3, Kind::Simulated, 128);
        let mut pool = rig.pool_on(&disks, &format!("{SMALL_CHUNKS} --copies 1"));
        let sample = Sample::write(&pool.path, 4);
        pool.remount("");
        let chunks = pool.locate("big").chunks;
        disks[0].tell("fail");
        for chunk in &chunks {
            match read_direct(&pool.join("big"), chunk.offset as usize, CHUNK) {
                Ok(found) => assert!(found == sample.big()[chunk.offset as usize..][..CHUNK]),
                Err(error) => assert!(holders(chunk) == [disks[0].path.clone()], "{error}"),
            }
        }
        wait_until("the disk is damaged", || pool.member(&disks[0]).unwrap().state == DiskState::Damaged);
        assert!(pool.member(&disks[0]).unwrap().io_errors > 2);
        wait_until("the file is named", || lists(&pool.status().damaged_files, "big"));
        assert_eq!(pool.status().health, Health::Damaged);
        assert_eq!(read_cold(&pool.join("sub/tiny")).unwrap().len(), 100);
        Sample::write(&rig.dir("pool/later"), 2).verify(&pool.join("later"));
    });
}

#[test]
fn reads_and_reports_go_round_a_hung_disk_before_it_times_out() {
    with_root(|rig| {
        let disks = rig.disks(2, Kind::Simulated, 128);
        let mut pool = rig.pool_on(&disks, SMALL_CHUNKS);
        // Longer than a test may run, so only the switch to the other copy can let the reads finish.
        pool.set("disk.timeout=1h");
        let sample = Sample::write(&pool.path, 4);
        pool.remount("");
        disks[1].tell("hang");
        sample.verify(&pool.path);
        assert!(bash(&pool.path, "df .; ls -lR").ok().contains("packed1"));
        assert_eq!(pool.status().disks.len(), 2);
        disks[1].tell("heal");
        pool.assert_sound();
    });
}

#[test]
fn writes_drop_a_hung_disk_and_it_is_caught_up_later() {
    with_root(|rig| {
        let disks = rig.disks(3, Kind::Simulated, 128);
        let mut pool = rig.pool_on(&disks, SMALL_CHUNKS);
        pool.set("disk.timeout=3s");
        Sample::write(&pool.path, 4);
        disks[0].tell("hang");
        let sample = Sample::write(&pool.path, 4);
        assert_eq!(pool.member(&disks[0]).unwrap().state, DiskState::Hung);
        pool.run("status --check").refused(&disks[0].path);
        assert!(available(&pool.path) > 0);
        sample.verify(&pool.path);

        disks[0].tell("heal");
        wait_until("the disk is back", || pool.member(&disks[0]).unwrap().state == DiskState::Healthy);
        pool.wait_for_work();
        pool.remount("");
        sample.verify(&pool.path);
        pool.assert_sound();
    });
}

#[test]
fn a_hung_disk_with_the_only_copy_stalls_nothing_else_and_can_be_given_up() {
    with_root(|rig| {
        let disks = rig.disks(3, Kind::Simulated, 128);
        let mut pool = rig.pool_on(&disks, &format!("{SMALL_CHUNKS} --copies 1"));
        pool.set("disk.timeout=2s");
        write_synced(&pool.join("stuck"), &bytes(1, 6 * CHUNK)).unwrap();
        disks[0].tell("hang");
        open(&pool.join("stuck")).write_all_at(&bytes(2, 6 * CHUNK), 0).unwrap();

        let sample = Sample::write(&rig.dir("pool/later"), 4);
        wait_until("the disk is hung", || pool.member(&disks[0]).unwrap().state == DiskState::Hung);
        write_synced(&pool.join("passing"), &bytes(3, 16 * MIB)).unwrap();
        let before = available(&pool.path);
        fs::remove_file(pool.join("passing")).unwrap();
        wait_until("deleted data gives its space back", || available(&pool.path) > before + 8 * MIB as u64);

        pool.disk("remove", &disks[0]).refused("stuck");
        pool.disk("remove", &disks[0]).words("--force --wait").ok();
        fs::remove_file(pool.join("stuck")).unwrap();
        disks[0].tell("heal");
        pool.remount("");
        sample.verify(&pool.join("later"));
    });
}

#[test]
fn reads_of_the_metadata_do_not_hide_a_frozen_disk() {
    with_root(|rig| {
        let disks = rig.disks(2, Kind::Ext4, 128);
        let mut pool = rig.pool_on(&disks, SMALL_CHUNKS);
        pool.set("disk.timeout=2s cache.metadata=1M");
        let tiny: Vec<_> = (0..4000).map(|number| pool.join(&number.to_string())).collect();
        tiny.iter().for_each(|path| fs::write(path, [1; 1000]).unwrap());
        pool.remount("");
        let mut random = fastrand::Rng::with_seed(1);
        let read_from_a_store = || {
            bash(&rig.root, "for store in d?/.keelfs/meta.redb; do dd if=$store iflag=nocache count=0; done").ok();
            read_cold(random.choice(&tiny).unwrap()).unwrap();
        };
        cmd!("fsfreeze", "--freeze", disks[0].path).ok();
        let mut writer = bash(&pool.path, "echo text > new; sync new").spawn().unwrap();
        let has_ended = || writer.try_wait().unwrap().is_some();
        let went_on =
            under_load(read_from_a_store, || crate::rig::holds_within(std::time::Duration::from_secs(20), has_ended));
        cmd!("fsfreeze", "--unfreeze", disks[0].path).ok();
        assert!(writer.wait().unwrap().success() && went_on);
    });
}
