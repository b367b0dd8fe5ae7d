//! The number of copies follows the directory, and `set` says what changing it costs.

use crate::prelude::*;

/// `one` has 1 copy, `three` has 3, and the rest has 2.
fn mixed_pool(rig: &Rig) -> Pool {
    let pool = rig.pool(3, "");
    for (name, copies) in [("one", 1), ("three", 3)] {
        fs::create_dir(pool.join(name)).unwrap();
        set(&pool, name, &format!("copies={copies}")).ok();
    }
    pool
}

fn set(pool: &Pool, name: &str, words: &str) -> std::process::Command {
    let mut set = keelfs("set");
    set.arg(pool.join(name)).words(words);
    set
}

#[track_caller]
fn assert_copies(pool: &Pool, expected: &[(&str, usize)]) {
    pool.wait_for_work();
    for (name, copies) in expected {
        let counts: BTreeSet<_> = pool.locate(name).chunks.iter().map(|chunk| chunk.disks.len()).collect();
        assert_eq!(counts, [*copies].into(), "{name}");
    }
}

fn fill(pool: &Pool, names: &[&str]) {
    for name in names {
        fs::create_dir_all(pool.join(name).parent().unwrap()).unwrap();
        write_synced(&pool.join(name), &bytes(1, MIB)).unwrap();
    }
}

#[test]
fn what_is_moved_takes_the_copies_of_its_new_directory() {
    with_fuse(|rig| {
        let mut pool = mixed_pool(rig);
        fill(&pool, &["one/folder/deep/a", "one/folder/own", "one/file", "lowered", "one/x", "three/y"]);
        write_synced(&pool.join("one/folder/packed"), &bytes(2, 20 * KIB)).unwrap();
        set(&pool, "one/folder/own", "copies=1").ok();
        bash(&pool.path, "mv one/folder .; mv one/file three; mv lowered one").ok();
        let (cwd, exchange) = (rustix::fs::CWD, rustix::fs::RenameFlags::EXCHANGE);
        rustix::fs::renameat_with(cwd, pool.join("one/x"), cwd, pool.join("three/y"), exchange).unwrap();
        fill(&pool, &["folder/deep/later"]);
        assert_copies(&pool, &[("folder/deep/a", 2), ("folder/deep/later", 2), ("folder/packed", 2)]);
        assert_copies(&pool, &[("folder/own", 1), ("three/file", 3), ("one/lowered", 1), ("one/x", 1), ("three/y", 3)]);

        // The work outlasts a pause and the mount.
        pool.run("pause").ok();
        bash(&pool.path, "mv folder three").ok();
        pool.remount("");
        pool.run("resume").ok();
        assert_copies(&pool, &[("three/folder/deep/a", 3)]);
        assert_holds(&pool.join("three/folder/deep/a"), &bytes(1, MIB));
        pool.assert_sound();
    });
}

#[test]
fn a_linked_file_gets_the_most_that_its_directories_ask_for() {
    with_fuse(|rig| {
        let pool = mixed_pool(rig);
        fill(&pool, &["one/raised", "kept", "three/folder/shared", "three/folder/twice"]);
        let script = "ln one/raised three/; ln kept link; mv link one/
            ln three/folder/shared .; ln three/folder/twice three/folder/again; mv three/folder one/";
        bash(&pool.path, script).ok();
        assert_copies(&pool, &[("one/raised", 3), ("kept", 2), ("shared", 2), ("one/folder/twice", 1)]);
        set(&pool, "one", "copies=1").ok();
        assert_copies(&pool, &[("one/raised", 3), ("kept", 2), ("shared", 2)]);

        fs::remove_file(pool.join("three/raised")).unwrap();
        assert_copies(&pool, &[("one/raised", 3)]);
        set(&pool, "one", "copies=1").ok();
        set(&pool, "", "copies=1").ok();
        assert_copies(&pool, &[("one/raised", 1), ("kept", 1), ("shared", 1)]);
    });
}

#[test]
fn set_says_what_it_costs_and_a_dry_run_changes_nothing() {
    with_fuse(|rig| {
        let pool = mixed_pool(rig);
        for name in ["a", "b", "one/own"] {
            write_synced(&pool.join(name), &bytes(1, MIB)).unwrap();
        }
        let before: Vec<SettingValue> = pool.run("get").json();
        let cost = |words: &str| set(&pool, "", words).json::<Vec<SettingValue>>().remove(0).cost.unwrap();
        let (raised, lowered) = (cost("copies=3 --dry-run"), cost("copies=1 --dry-run"));
        assert_eq!((raised.files, raised.bytes_to_copy, raised.partial), (2, 2 * MIB as u64, false));
        assert_eq!((lowered.files, lowered.bytes_freed), (2, 2 * MIB as u64));
        let said = set(&pool, "", "copies=1 scrub.interval=1d subcluster_size=3 --dry-run").ok();
        assert!(["one dead disk", "scrub.interval = 1d", "nothing was changed"].iter().all(|part| said.contains(part)));
        assert_eq!(pool.run("get").json::<Vec<SettingValue>>(), before);
        assert_copies(&pool, &[("a", 2)]);
        assert_eq!(cost("copies=1"), lowered);
        assert_copies(&pool, &[("a", 1)]);
    });
}

#[test]
fn a_forced_removal_shows_the_dead_disk_as_emptied() {
    with_fuse(|rig| {
        let mut pool = rig.pool(2, "");
        Sample::write(&pool.path, 1);
        pool.unmount();
        unplug(&pool.disks[1]);
        pool.mount("");
        let dead = pool.disk("remove --force --dry-run", &pool.disks[1]).json::<Change>().disks.remove(1);
        assert!(dead.used_before >= MIB as u64 && dead.used_after == 0, "{dead:?}");
    });
}

#[test]
fn a_folder_with_one_copy_does_not_keep_the_pool_from_mounting_without_a_disk() {
    with_fuse(|rig| {
        let mut pool = mixed_pool(rig);
        fill(&pool, &["one/a", "one/b", "c"]);
        pool.unmount();
        unplug(&pool.disks[2]);
        pool.mount("");
        assert_holds(&pool.join("c"), &bytes(1, MIB));
        assert!(pool.status().chunks_unavailable > 0);
    });
}
