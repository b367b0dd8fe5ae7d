//! `df` tells the truth, and a full pool stays usable.

use crate::prelude::*;
use rustix::fs::{FallocateFlags, fallocate};

/// Writes until a write itself fails for want of space. What was accepted must then reach the disks.
pub fn fill(path: &Path) -> u64 {
    let (mut file, block) = (open(path), bytes(1, 128 * KIB));
    let refusal = std::iter::repeat_with(|| file.write_all(&block)).find(Result::is_err);
    assert_errno(refusal.unwrap(), libc::ENOSPC);
    file.sync_all().unwrap();
    file.metadata().unwrap().len()
}

fn available_space_can_be_written(pool: &Pool) {
    let promised = available(&pool.path);
    let written = fill(&pool.join("filler"));
    assert!(promised > 32 << 20 && written.abs_diff(promised) <= promised / 50, "{written} of {promised}");
    // Each disk may be left with room for part of a chunk, which takes a file of its own.
    for number in 0..pool.disks.len() {
        let rest = available(&pool.path);
        let written = fill(&pool.join(&format!("rest{number}")));
        assert!(written.abs_diff(rest) <= promised / 50, "{written} of {rest}");
    }
    assert!(available(&pool.path) <= promised / 50);
}

#[test]
fn df_is_true_with_one_copy() {
    with_fuse(|rig| available_space_can_be_written(&rig.pool_on(&rig.dirs(3), "--copies 1 --size 48M")));
}

#[test]
fn df_is_true_when_one_disk_outweighs_the_rest() {
    with_root(|rig| {
        let disks = [("a", 320), ("b", 80), ("c", 96)].map(|(name, mib)| rig.disk(name, Kind::Ext4, mib));
        write_synced(&disks[2].path.join("foreign"), &bytes(1, 10 * MIB)).unwrap();
        available_space_can_be_written(&rig.pool_on(&disks, "--chunk-size 1M"));
    });
}

#[test]
fn df_is_true_with_unequal_groups() {
    with_fuse(|rig| {
        let disks = [("a", "left"), ("b", "left"), ("c", "right")].map(|(name, group)| grouped(rig, name, group));
        available_space_can_be_written(&rig.pool_on(&disks, &format!("{SMALL_CHUNKS} --size 80M")));
    });
}

#[test]
fn a_full_pool_mounts_deletes_and_fills_again() {
    with_root(|rig| {
        let disks = rig.disks(2, Kind::Ext4, 96);
        let mut pool = rig.pool_on(&disks, SMALL_CHUNKS);
        let sample = Sample::write(&pool.path, 1);
        let empty = available(&pool.path);
        let room = fill(&pool.join("first"));
        pool.remount("");
        assert_eq!(pool.status().health, Health::Healthy);
        sample.verify(&pool.path);

        // No pause: a write must wait for space that is being freed.
        fs::remove_file(pool.join("first")).unwrap();
        write_synced(&pool.join("second"), &bytes(2, room as usize * 9 / 10)).unwrap();
        fs::remove_file(pool.join("second")).unwrap();
        wait_until("the space is back", || available(&pool.path) > empty * 95 / 100);
        pool.assert_sound();
    });
}

#[test]
fn a_reservation_may_exceed_a_disk_and_is_kept_for_its_file() {
    with_fuse(|rig| {
        let mut pool = rig.pool_on(&rig.dirs(3), &format!("{SMALL_CHUNKS} --copies 1 --size 40M"));
        let reserve = |name, len: usize| fallocate(open(&pool.join(name)), FallocateFlags::empty(), 0, len as u64);
        assert_errno(reserve("greedy", 200 * MIB), libc::ENOSPC);
        fs::remove_file(pool.join("greedy")).unwrap();
        reserve("reserved", 50 * MIB).unwrap();
        pool.remount("");
        fill(&pool.join("filler"));
        let (file, contents) = (open(&pool.join("reserved")), bytes(2, 50 * MIB));
        file.write_all_at(&contents, 0).and_then(|()| file.sync_all()).unwrap();
        assert_holds(&pool.join("reserved"), &contents);
    });
}

#[test]
fn an_open_unlinked_file_is_freed_after_a_crash() {
    with_fuse(|rig| {
        let mut pool = rig.pool(2, "");
        let (empty, file) = (available(&pool.path), open(&pool.join("orphan")));
        file.write_all_at(&bytes(1, 32 * MIB), 0).and_then(|()| file.sync_all()).unwrap();
        fs::remove_file(pool.join("orphan")).unwrap();
        File::open(&pool.path).unwrap().sync_all().unwrap();
        pool.kill();
        pool.mount("");
        wait_until("the space is back", || available(&pool.path) > empty - (8 << 20));
        wait_until("the chunk files are gone", || {
            bash(&rig.root, "find d?/.keelfs/chunks -type f").outcome().stdout.is_empty()
        });
    });
}

#[test]
fn chunks_are_placed_by_capacity() {
    with_fuse(|rig| {
        let pool = rig.pool(2, "--copies 1");
        pool.disk("add --wait", rig.dir("large")).words("--size 512M").ok();
        Sample::write(&pool.path, 64);
        assert_level(&pool.status(), 2.0);
    });
}

#[test]
fn a_file_deleted_before_it_was_written_out_harms_no_disk() {
    with_fuse(|rig| {
        let mut pool = rig.pool(2, "");
        fs::write(pool.join("brief"), bytes(1, CHUNK / 2)).unwrap();
        fs::remove_file(pool.join("brief")).unwrap();
        wait_until("it is freed", || pool.status().files == 0);
        pool.remount("");
        write_synced(&pool.join("lasting"), &bytes(2, CHUNK)).unwrap();
        pool.assert_sound();
    });
}
