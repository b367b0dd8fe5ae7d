//! A pool mounts, grows and shrinks while it is in use.

use crate::prelude::*;

fn grow_and_shrink_under_fio(rig: &Rig, copies: u8, io: IoMode) {
    let disks = rig.disks(4, Kind::Ext4, 192);
    let mut pool = rig.create(&disks[..3], &format!("{SMALL_CHUNKS} --copies {copies}"));
    pool.mount(&format!("-o io={io}"));
    assert_eq!((pool.status().io, pool.status().copies), (io, copies));
    let sample = Sample::write(&pool.path, 32);
    let sources = concat!(env!("CARGO_MANIFEST_DIR"), "/src");
    cmd!("cp", "-a", sources, pool.path).ok();
    let spread = || pool.locate("big").chunks.iter().flat_map(holders).collect::<BTreeSet<_>>();
    assert_eq!(spread().len(), 3);

    under_load(
        || fio_verify(&pool.path, ""),
        || {
            pool.disk("add --wait", &disks[3]).ok();
            assert_eq!(spread().len(), 4);
            assert_level(&pool.status(), 5.0);
            let outcome = pool.disk("remove --wait", &disks[0]).outcome();
            assert!(outcome.status.success() && outcome.text().contains("safe to unplug"), "{outcome:?}");
        },
    );
    assert!(!disks[0].path.join(".keelfs").exists());
    disks[0].unmount();

    pool.source = disks[3].path.clone();
    pool.remount("");
    sample.verify(&pool.path);
    cmd!("diff", "-r", sources, pool.join("src")).ok();
    for chunk in pool.locate("big").chunks {
        assert_eq!(holders(&chunk).iter().collect::<BTreeSet<_>>().len(), usize::from(copies));
    }
    pool.assert_sound();
}

#[test]
fn one_copy_on_io_uring() {
    with_root(|rig| grow_and_shrink_under_fio(rig, 1, IoMode::Uring));
}

#[test]
fn two_copies_on_io_uring() {
    with_root(|rig| grow_and_shrink_under_fio(rig, 2, IoMode::Uring));
}

#[test]
fn one_copy_on_plain_calls() {
    with_root(|rig| grow_and_shrink_under_fio(rig, 1, IoMode::Sync));
}

#[test]
fn two_copies_on_plain_calls() {
    with_root(|rig| grow_and_shrink_under_fio(rig, 2, IoMode::Sync));
}

#[test]
fn the_defaults_are_two_copies_in_a_private_folder_beside_other_files() {
    with_fuse(|rig| {
        let disks = rig.dirs(3);
        fs::write(disks[0].join("mine"), "mine").unwrap();
        let mut pool = rig.pool_on(&disks, CAPPED);
        let sample = Sample::write(&pool.path, 20);
        assert_eq!(pool.status().copies, 2);
        assert!(!pool.status().notes.is_empty(), "directories on one filesystem fail together");
        assert!(pool.locate("sub/tiny").in_metadata && pool.locate("sub/packed1").packed);
        assert_eq!(fs::metadata(disks[0].join(".keelfs")).unwrap().mode() & 0o777, 0o700);
        pool.disk("remove --wait", &disks[0]).ok();
        assert_eq!(bash(&disks[0], "ls -A; cat mine").ok(), "mine\nmine");

        pool.disk("add --wait", &disks[0]).words(CAPPED).ok();
        pool.remount("");
        sample.verify(&pool.path);
        pool.assert_sound();
    });
}

#[test]
fn a_filesystem_that_refuses_direct_io_serves_as_a_disk() {
    with_root(|rig| {
        let disks = rig.dirs(3);
        for disk in &disks {
            cmd!("mount", "-t", "ramfs", "ramfs", disk).ok();
        }
        bash(&disks[0], "dd if=/dev/zero of=probe count=1 oflag=direct").refused("Invalid argument");
        let mut pool = rig.pool_on_dirs(&disks[..2], "");
        let sample = Sample::write(&pool.path, 4);
        pool.disk("add --wait", &disks[2]).words(CAPPED).ok();
        assert!(pool.member(&disks[2]).unwrap().chunks > 0);
        pool.remount("");
        sample.verify(&pool.path);
        pool.assert_sound();
    });
}

#[test]
fn more_chunks_than_descriptors_can_be_written_moved_and_read() {
    with_fuse(|rig| {
        cmd!("prlimit", "--nofile=1024:1024", "--pid", std::process::id().to_string()).ok();
        let mut pool = rig.pool_on(&rig.dirs(2), &format!("--chunk-size 64K {CAPPED}"));
        let sample = Sample::write(&pool.path, 48);
        pool.disk("add --wait", rig.dir("new")).words(CAPPED).ok();
        sample.verify(&pool.path);
        pool.assert_sound();
    });
}
