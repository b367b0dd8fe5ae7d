//! Bytes that change on a disk are noticed, never served, and healed where a good copy exists.

use crate::prelude::*;

const BLOCK: usize = 4 * KIB;

/// A pool that holds a sample, with none of it cached, and the chunks of its big file.
fn cold_pool(rig: &Rig, disks: usize, options: &str) -> (Pool, Sample, Vec<ChunkLocation>) {
    let mut pool = rig.pool(disks, options);
    let sample = Sample::write(&pool.path, 4);
    pool.remount("");
    let chunks = pool.locate("big").chunks;
    (pool, sample, chunks)
}

#[test]
fn a_read_takes_the_good_copy_and_heals_the_bad() {
    with_fuse(|rig| {
        let (mut pool, sample, chunks) = cold_pool(rig, 2, "");
        // Whichever copy is read first, one of its blocks is bad.
        rot_block(&chunks[3], 0, 1);
        rot_block(&chunks[3], 1, 2);
        sample.verify(&pool.path);
        wait_until("a block is healed", || pool.status().blocks_healed > 0);
        let status = pool.status();
        assert!(status.damaged_files.count == 0 && status.disks.iter().any(|disk| disk.checksum_errors > 0));
        pool.run("scrub").ok();
        pool.assert_sound();
    });
}

#[test]
fn with_no_good_copy_only_that_range_fails() {
    with_fuse(|rig| {
        let (pool, sample, chunks) = cold_pool(rig, 2, "");
        (0..2).for_each(|copy| rot_block(&chunks[3], copy, 5));
        let (big, bad) = (pool.join("big"), 3 * CHUNK + 5 * BLOCK);
        assert_errno(read_direct(&big, bad, BLOCK), libc::EIO);
        for at in [0, bad - BLOCK, bad + BLOCK] {
            assert!(read_direct(&big, at, BLOCK).unwrap() == sample.big()[at..][..BLOCK]);
        }
        wait_until("the file is named", || lists(&pool.status().damaged_files, "big"));
        pool.run("scrub").refused("big");

        fs::remove_file(big).unwrap();
        wait_until("the damage is forgotten", || pool.status().damaged_files.count == 0);
        pool.run("scrub").ok();
    });
}

#[test]
fn scrub_mends_every_kind_of_harm_to_a_chunk_file() {
    with_fuse(|rig| {
        let (mut pool, sample, chunks) = cold_pool(rig, 3, "");
        let file = |index: usize| chunks[index].files[0].to_path();
        let packed = pool.locate("sub/packed1").chunks;
        pool.unmount();
        rot_block(&chunks[0], 0, 7);
        rot_block(&packed[0], 1, 0);
        rot(&file(1), 0, 64);
        open(&file(2)).set_len(10_000).unwrap();
        fs::remove_file(file(3)).unwrap();
        fs::copy(file(5), file(4)).unwrap();
        pool.mount("");
        let verdict: Verdict = pool.run("scrub").json();
        assert!(verdict.mended && verdict.blocks_bad > 0 && verdict.damaged_files.count == 0, "{verdict:#?}");
        pool.run("wait").ok();
        sample.verify(&pool.path);
        pool.assert_sound();
    });
}

#[test]
fn the_background_scrub_finds_what_nobody_reads() {
    with_fuse(|rig| {
        let (mut pool, _, chunks) = cold_pool(rig, 2, "");
        rot_block(&chunks[9], 1, 0);
        pool.set("scrub.interval=2s");
        wait_until("the block is healed", || pool.status().blocks_healed > 0);
        pool.assert_sound();
    });
}

#[test]
fn one_unreadable_chunk_does_not_stop_the_rest_of_a_removal() {
    with_fuse(|rig| {
        let (pool, _, chunks) = cold_pool(rig, 3, "--copies 1");
        let leaving = &holders(&chunks[0])[0];
        rot_block(&chunks[0], 0, 0);
        let outcome = pool.disk("remove --wait", leaving).outcome().failed();
        assert!(!outcome.text().contains("is safe to unplug"), "{outcome:?}");
        assert_eq!(pool.member(leaving).unwrap().chunks, 1);
        assert!(lists(&pool.status().damaged_files, "big"));
        pool.run("wait").outcome().failed();

        pool.disk("remove --force --wait", leaving).ok();
        assert_eq!(pool.member(leaving), None);
        assert_errno(read_direct(&pool.join("big"), 0, BLOCK), libc::EIO);
    });
}

#[test]
fn damaged_metadata_is_healed_from_another_replica() {
    let harms: [fn(&Path); 5] = [
        |folder| rot(&folder.join("label.0"), 40, 8),
        |folder| rot(&folder.join("meta.redb"), 0, BLOCK),
        |folder| {
            let store = folder.join("meta.redb");
            let len = fs::metadata(&store).unwrap().len() as usize;
            (BLOCK..len).step_by(BLOCK).take(500).for_each(|page| rot(&store, page + 16, 64));
        },
        |folder| fs::remove_file(folder.join("meta.redb")).unwrap(),
        |folder| ["log.0", "log.1"].iter().for_each(|log| fs::write(folder.join(log), bytes(1, MIB)).unwrap()),
    ];
    with_fuse(|rig| {
        let (mut pool, sample, _) = cold_pool(rig, 2, "");
        pool.unmount();
        // Each disk in turn, so that the second harm meets the replica that was healed after the first.
        for (harm, disk) in harms.iter().flat_map(|harm| [(harm, 0), (harm, 1)]) {
            harm(&pool.disks[disk].join(".keelfs"));
            pool.mount("");
            sample.verify(&pool.path);
            pool.run("scrub").ok();
            pool.wait_for_work();
            pool.assert_sound();
        }
    });
}
