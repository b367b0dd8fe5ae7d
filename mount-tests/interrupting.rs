//! Programs, and the daemon itself, can be stopped while a disk hangs.

use crate::prelude::*;
use crate::rig::command::signal;
use rustix::fs::SeekFrom::{Data, Hole};

/// A pool whose only copy of `file` is on a disk that has just begun to hang, with a write to it under way.
fn hung_pool(rig: &Rig) -> (Disk, Pool) {
    let disk = rig.disk("d0", Kind::Simulated, 64);
    let pool = rig.pool_on(&[&disk], &format!("{SMALL_CHUNKS} --copies 1"));
    write_synced(&pool.join("file"), &bytes(1, MIB)).unwrap();
    write_synced(&pool.join("old"), b"old").unwrap();
    disk.tell("hang");
    open(&pool.join("file")).write_all_at(&bytes(2, 4 * KIB), 0).unwrap();
    (disk, pool)
}

fn wait_until_it_waits(pid: u32) {
    let is_waiting = || fs::read_to_string(format!("/proc/{pid}/wchan")).unwrap() == "request_wait_answer";
    wait_until("the program waits for the pool", || is_waiting() && (sleep(0.2), is_waiting()).1);
}

#[test]
fn ctrl_c_ends_a_wait_and_what_was_interrupted_does_not_happen() {
    with_root(|rig| {
        let (disk, pool) = hung_pool(rig);
        for call in ["sync file", "mv file old"] {
            let mut program = cmd!("env", "--default-signal=INT").words(call).current_dir(&pool.path).daemon();
            wait_until_it_waits(program.id());
            signal(&program, Signal::INT);
            wait_until("the program has ended", || program.try_wait().unwrap().is_some());
        }
        disk.tell("heal");
        pool.run("sync").ok();
        assert_holds(&pool.join("old"), b"old");
        assert_eq!(read_cold(&pool.join("file")).unwrap().len(), MIB);
    });
}

#[test]
fn seeking_a_hole_does_not_wait_for_a_hung_disk() {
    with_root(|rig| {
        let (disk, pool) = hung_pool(rig);
        // Not `fsync`, during which the kernel itself keeps every seek in that file waiting.
        let mut syncer = pool.run("sync").daemon();
        wait_until_it_waits(syncer.id());
        let file = open(&pool.join("file"));
        let seeker = thread::spawn(move || [Hole(0), Data(5)].map(|from| rustix::fs::seek(&file, from)));
        let has_answered = crate::rig::holds_within(std::time::Duration::from_secs(10), || seeker.is_finished());
        disk.tell("heal");
        assert!(has_answered && syncer.wait().unwrap().success());
        assert_eq!(seeker.join().unwrap(), [Ok(MIB as u64), Ok(5)]);
    });
}

#[test]
fn a_killed_daemon_holds_nobody_up_while_it_cannot_exit() {
    with_root(|rig| {
        let (disk, mut pool) = hung_pool(rig);
        let mut syncer = cmd!("sync", pool.join("file")).daemon();
        wait_until_it_waits(syncer.id());
        pool.signal(Signal::KILL);
        wait_until("the program has its error", || syncer.try_wait().unwrap().is_some());
        assert_errno(rustix::fs::statvfs(&pool.path), libc::ENOTCONN);
        disk.tell("heal");
        pool.reap();
    });
}
