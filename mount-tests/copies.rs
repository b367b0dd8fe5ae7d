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
    pool.settle();
    for (name, copies) in expected {
        let counts: BTreeSet<_> = pool.locate(name).chunks.iter().map(|chunk| chunk.disks.len()).collect();
        assert_eq!(counts, [*copies].into(), "{name}");
    }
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
