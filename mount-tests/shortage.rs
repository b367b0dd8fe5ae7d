//! Running out of room or descriptors loses no accepted write and wedges nothing, on each kind of member.

use crate::prelude::*;
use crate::space::fill;
use rustix::process::{Pid, Resource, Rlimit, prlimit};

/// Another program takes every byte that the disks have.
fn crowd(disks: &[Disk]) {
    for disk in disks {
        for (mut file, len) in [MIB, 4 * KIB].map(|len| (open(&disk.path.join(format!("neighbour{len}"))), len)) {
            let block = bytes(9, len);
            while file.write_all(&block).is_ok() {}
            let _ = file.sync_all();
        }
    }
}

fn make_way(disks: &[Disk]) {
    disks.iter().for_each(|disk| drop(bash(&disk.path, "rm neighbour*; sync -f .").ok()));
}

/// Writes files with no sync, and returns those for which no call failed.
fn write_many(pool: &Pool, count: u64, len: usize) -> Vec<(PathBuf, Vec<u8>)> {
    let files = (0..count).map(|number| (pool.join(&format!("{len}-{number}")), bytes(number, len)));
    files.filter(|(path, contents)| fs::write(path, contents).is_ok()).collect()
}

fn a_neighbour_fills_the_members(rig: &Rig, kind: Kind) {
    let disks = rig.disks(2, kind, 300);
    let mut pool = rig.pool_on(&disks, SMALL_CHUNKS);
    let sample = Sample::write(&pool.path, 2);
    let mut accepted = [(2, 100 * KIB), (20, 700), (20, 30 * KIB)].map(|it| write_many(&pool, it.0, it.1)).concat();
    assert_eq!(accepted.len(), 42);
    // With those still in its memory.
    pool.signal(Signal::STOP);
    crowd(&disks);
    pool.signal(Signal::CONT);
    accepted.extend(write_many(&pool, 40, MIB));
    assert!(accepted.len() < 82, "nothing was refused");
    fs::remove_file(accepted.remove(0).0).unwrap();
    pool.remount("");
    accepted.iter().for_each(|(path, contents)| assert_holds(path, contents));

    make_way(&disks);
    wait_until("the pool takes writes again", || write_synced(&pool.join("after"), &bytes(3, 8 * MIB)).is_ok());
    sample.verify(&pool.path);
    pool.wait_for_work();
    pool.assert_sound();
}

#[test]
fn a_neighbour_on_ext4_takes_nothing_that_was_promised() {
    with_root(|rig| a_neighbour_fills_the_members(rig, Kind::Ext4));
}

#[test]
fn a_neighbour_on_xfs_takes_nothing_that_was_promised() {
    with_root(|rig| a_neighbour_fills_the_members(rig, Kind::Xfs));
}

#[test]
fn a_neighbour_on_btrfs_takes_nothing_that_was_promised() {
    with_root(|rig| a_neighbour_fills_the_members(rig, Kind::Btrfs));
}

#[test]
fn a_full_pool_on_btrfs_keeps_what_it_accepted_through_overwrites() {
    with_root(|rig| {
        let disks = rig.disks(2, Kind::Btrfs, 256);
        let mut pool = rig.pool_on(&disks, "--chunk-size 1M");
        let (path, block) = (pool.join("image"), bytes(1, 128 * KIB));
        let mut image: Vec<u8> = block.iter().copied().cycle().take(fill(&path) as usize).collect();
        let (file, mut rng) = (open(&path), fastrand::Rng::with_seed(1));
        for seed in 0..400 {
            let (offset, block) = (rng.usize(..image.len() / block.len()) * block.len(), bytes(seed, 64 * KIB));
            match file.write_at(&block, offset as u64) {
                Ok(len) => image[offset..][..len].copy_from_slice(&block[..len]),
                refusal => assert_errno(refusal, libc::ENOSPC),
            }
        }
        drop(file);
        pool.remount("");
        assert_holds(&path, &image);
        fs::remove_file(&path).unwrap();
        wait_until("the pool takes writes again", || write_synced(&path, &bytes(3, 8 * MIB)).is_ok());
        pool.assert_sound();
    });
}

#[test]
fn few_descriptors_lose_nothing() {
    with_fuse(|rig| {
        let mut pool = rig.pool(3, "");
        let daemon = pool.process().file_name().and_then(|name| Pid::from_raw(name.to_str()?.parse().ok()?));
        prlimit(daemon, Resource::Nofile, Rlimit { current: Some(256), maximum: Some(256) }).unwrap();
        let accepted = write_many(&pool, 400, 200 * KIB);
        assert_eq!(accepted.len(), 400);
        pool.remount("");
        accepted.iter().for_each(|(path, contents)| assert_holds(path, contents));
    });
}

#[test]
fn a_refused_write_to_a_small_file_leaves_it_as_it_was() {
    with_fuse(|rig| {
        let pool = rig.pool_on(&rig.dirs(2), &format!("{SMALL_CHUNKS} --size 32M"));
        let (path, contents) = (pool.join("small"), bytes(1, 5000));
        write_synced(&path, &contents).unwrap();
        (0..3).for_each(|number| _ = fill(&pool.join(&format!("filler{number}"))));
        assert_errno(open(&path).write_all_at(&bytes(2, MIB), 100), libc::ENOSPC);
        assert!(fs::read(&path).unwrap() == contents);
        assert_holds(&path, &contents);
    });
}
