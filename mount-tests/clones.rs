//! `cp` shares chunks, and the two files are apart from then on.

use crate::prelude::*;

#[test]
fn a_copy_takes_no_space_until_either_file_is_written() {
    with_fuse(|rig| {
        let mut pool = rig.pool(3, "");
        let (original, copy, mut contents) = (pool.join("original"), pool.join("copy"), bytes(1, 32 * MIB + 77));
        let stored = |pool: &Pool| {
            pool.run("sync").ok();
            pool.wait_for_work().disks.iter().map(|disk| disk.chunk_bytes).sum::<u64>()
        };
        fs::write(&original, &contents).unwrap();
        let before = stored(&pool);
        cmd!("cp", original, copy).ok();
        assert_eq!(stored(&pool), before);
        assert!(pool.locate("copy").chunks.iter().all(|chunk| chunk.shared));

        open(&original).write_all_at(b"changed", MIB as u64).unwrap();
        assert_eq!(stored(&pool), before + 2 * 8 * KIB as u64);
        pool.kill();
        pool.offline("extract").arg(rig.root.join("extracted")).ok();
        assert_holds(&rig.root.join("extracted/copy"), &contents);
        pool.mount("");
        assert_holds(&copy, &contents);
        fs::remove_file(copy).unwrap();
        contents[MIB..][..7].copy_from_slice(b"changed");
        wait_until("the replaced block is freed", || stored(&pool) == before + 2 * 4 * KIB as u64);
        assert_holds(&original, &contents);
        pool.assert_sound();
    });
}

#[test]
fn a_copy_has_the_pages_that_are_dirty_in_a_mapping_and_replaces_those_in_the_cache() {
    with_fuse(|rig| {
        let pool = rig.pool(2, "");
        for (seed, name) in [(1, "source"), (2, "target")] {
            fs::write(pool.join(name), bytes(seed, 4 * CHUNK)).unwrap();
            fs::read(pool.join(name)).unwrap();
        }
        let script =
            format!("-C 'mmap 0 1m' -C 'mwrite -S 7 0 4k' -C 'open target' -C 'copy_range -l {} source'", 4 * CHUNK);
        bash(&pool.path, &format!("xfs_io {script} source")).ok();
        let mut expected = bytes(1, 4 * CHUNK);
        expected[..4 * KIB].fill(7);
        assert!(fs::read(pool.join("target")).unwrap() == expected && pool.locate("target").chunks[1].shared);
    });
}
