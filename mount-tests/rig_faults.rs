//! The rig's faults and its trace are real: shown on bare disks, with no pool.

use crate::prelude::*;
use crate::rig::trace::Trace;

fn a_power_cut_keeps_only_what_was_synced(rig: &Rig, kind: Kind) {
    let disk = rig.disk("disk", kind, 320);
    let sample = Sample::write(&disk.path, 1);
    fs::write(disk.path.join("unsynced"), bytes(1, MIB)).unwrap();
    disk.cut_power();
    assert_errno(write_synced(&disk.path.join("late"), b"x"), libc::EIO);
    disk.remount();
    sample.verify(&disk.path);
    assert!(fs::read(disk.path.join("unsynced")).unwrap_or_default() != bytes(1, MIB));
}

#[test]
fn power_cut_on_ext4() {
    with_root(|rig| a_power_cut_keeps_only_what_was_synced(rig, Kind::Ext4));
}

#[test]
fn power_cut_on_xfs() {
    with_root(|rig| a_power_cut_keeps_only_what_was_synced(rig, Kind::Xfs));
}

#[test]
fn a_simulated_drive_hangs_heals_and_fails() {
    with_root(|rig| {
        let disk = rig.disk("disk", Kind::Simulated, 64);
        let sample = Sample::write(&disk.path, 1);
        disk.tell("hang");
        thread::scope(|scope| {
            let reader = scope.spawn(|| sample.verify(&disk.path));
            sleep(0.5);
            assert!(!reader.is_finished());
            disk.tell("heal");
        });
        disk.tell("fail");
        assert_errno(read_cold(&disk.path.join("big")), libc::EIO);
    });
}

#[test]
fn the_sandbox_ends_with_a_writer_stuck_on_a_hung_drive() {
    with_root(|rig| {
        let disk = rig.disk("disk", Kind::Simulated, 64);
        disk.tell("hang");
        let mut writer = bash(&disk.path, "dd if=/dev/zero of=file bs=1M count=1 conv=fsync").start();
        sleep(0.5);
        assert_eq!(writer.child.try_wait().unwrap(), None);
    });
}

#[test]
fn the_trace_tells_idle_requests_from_others() {
    with_root(|rig| {
        let disks = rig.disks(1, Kind::Ext4, 64);
        let trace = Trace::start(rig, &disks);
        bash(&disks[0].path, "ionice -c3 dd if=/dev/zero of=file bs=1M count=4 oflag=direct").ok();
        bash(&disks[0].path, "dd if=file of=/dev/null bs=1M iflag=direct").ok();
        let [reads, writes] = trace.finish();
        assert_eq!([reads.idle, reads.other, writes.idle], [0, 4 << 20, 4 << 20]);
    });
}
