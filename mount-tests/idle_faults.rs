//! A disk that dies while no request is there to see it is noticed, and one that only seems dead is not condemned.

use crate::events::has_event;
use crate::prelude::*;
use keelfs::events::Level;
use std::time::{Duration, Instant};

/// A way to die, and what the event says of it.
type Death = (fn(&Disk), &'static str);

/// Kills a disk of an idle pool. It holds neither chunks nor metadata, so nothing else would tell.
fn an_idle_disk_dies(rig: &Rig, kind: Kind, deaths: &[Death]) {
    let mut pool = rig.pool(3, "");
    let size = if kind == Kind::Xfs { 300 } else { 128 };
    let disks: Vec<_> = (0..deaths.len()).map(|number| rig.disk(&format!("idle{number}"), kind, size)).collect();
    pool.run("disk add --wait").args(disks.iter().map(|disk| &disk.path)).ok();
    pool.remount("");
    pool.wait_for_work();

    for (disk, (kill, cause)) in disks.iter().zip(deaths) {
        let member = pool.member(disk).unwrap();
        assert_eq!((member.state, member.metadata), (DiskState::Healthy, false));
        kill(disk);
        wait_until("the disk is damaged", || pool.member(disk).unwrap().state == DiskState::Damaged);
        pool.run("status --check").refused(&disk.path);
        assert!(has_event(&pool, Level::Error, &format!("{} is damaged: {cause}", disk.path.display())));
    }
}

/// A loop device cannot be removed while it is in use, but it can be left with no size, as a network device is.
fn remove_device(disk: &Disk) {
    open(&disk.path.with_extension("img")).set_len(0).unwrap();
    cmd!("losetup", "--set-capacity", disk.device).ok();
}

fn make_read_only(disk: &Disk) {
    wait_until("nothing is open for writing", || {
        cmd!("mount", "-o", "remount,ro", disk.path).outcome().status.success()
    });
}

const SHUT_DOWN: Death = (Disk::cut_power, "its filesystem has shut down");
const READ_ONLY: Death = (make_read_only, "its filesystem has turned read-only");
const REMOVED: Death = (remove_device, "its device is gone");

#[test]
fn status_notices_a_dead_ext4() {
    fn meet_error(disk: &Disk) {
        cmd!("mount", "-o", "remount,errors=remount-ro", disk.path).ok();
        let device = disk.device.file_name().unwrap();
        fs::write(Path::new("/sys/fs/ext4").join(device).join("trigger_fs_error"), "test").unwrap();
    }
    with_root(|rig| an_idle_disk_dies(rig, Kind::Ext4, &[SHUT_DOWN, REMOVED, (meet_error, READ_ONLY.1)]));
}

#[test]
fn status_notices_a_dead_xfs() {
    with_root(|rig| an_idle_disk_dies(rig, Kind::Xfs, &[SHUT_DOWN, REMOVED, READ_ONLY]));
}

#[test]
fn status_notices_a_dead_btrfs() {
    with_root(|rig| an_idle_disk_dies(rig, Kind::Btrfs, &[REMOVED, READ_ONLY]));
}

#[test]
fn a_disk_that_is_unmounted_lazily_is_missing_and_costs_no_data() {
    with_root(|rig| {
        let disks = rig.disks(2, Kind::Ext4, 128);
        let mut pool = rig.pool_on(&disks, &format!("{SMALL_CHUNKS} --copies 1"));
        cmd!("umount", "--lazy", disks[1].path).ok();
        wait_until("the disk is missing", || pool.member(&disks[1]).unwrap().state == DiskState::Missing);
        pool.run("status --check").refused("mounted");
        assert!(has_event(&pool, Level::Error, "no longer mounted"));
        let sample = Sample::write(&pool.path, 2);

        disks[1].mount();
        wait_until("the pool is healthy", || pool.status().health == Health::Healthy);
        pool.remount("");
        sample.verify(&pool.path);
    });
}

/// Stops the daemon, as a suspend or a paused machine does.
fn stop_for(pool: &Pool, seconds: f64) {
    pool.signal(Signal::STOP);
    sleep(seconds);
    pool.signal(Signal::CONT);
}

#[test]
fn time_that_the_daemon_was_stopped_makes_no_disk_hung() {
    with_root(|rig| {
        let disks = rig.disks(2, Kind::Simulated, 128);
        let pool = rig.pool_on(&disks, SMALL_CHUNKS);
        pool.set("disk.timeout=5s");
        pool.wait_for_work();
        disks[0].tell("hang");
        thread::scope(|scope| {
            let writer = scope.spawn(|| write_synced(&pool.join("file"), &bytes(1, 4 * CHUNK)));
            let is_waiting = || fs::read_to_string(disks[0].sysfs().join("inflight")).unwrap().contains(|c| c > '0');
            wait_until("a write waits for the disk", is_waiting);
            stop_for(&pool, 6.0);
            // The daemon looks at the clock before it hears the answer.
            sleep(0.4);
            disks[0].tell("heal");
            writer.join().unwrap().unwrap();
        });
        assert!(!has_event(&pool, Level::Error, "has not answered"));
        let status = pool.status();
        assert_eq!((status.health, status.moved), (Health::Healthy, 0), "{status:#?}");
    });
}

#[test]
fn time_that_the_daemon_was_stopped_uses_up_no_grace() {
    with_fuse(|rig| {
        let mut pool = rig.pool(3, "");
        Sample::write(&pool.path, 2);
        pool.unmount();
        unplug(&pool.disks[2]);
        let started = Instant::now();
        pool.mount("");
        pool.run("wait").refused("it waits");
        stop_for(&pool, 4.0);
        let message = pool.status().work.into_iter().find_map(|work| work.stuck).unwrap();
        let left = message.strip_prefix("it waits ").unwrap().split_once(" more").unwrap().0;
        let used = Duration::from_secs(600) - keelfs::units::parse_duration(left).unwrap();
        assert!(used + Duration::from_secs(2) < started.elapsed(), "{message}");
    });
}
