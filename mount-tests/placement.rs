//! Where copies go: isolation groups, subclusters and copies per directory.

use crate::prelude::*;
use std::collections::BTreeMap;

/// Twelve directories for two subclusters of six; disk `n` is in group `n % 3`.
fn twelve_disks(rig: &Rig) -> Vec<PathBuf> {
    (0..12).map(|n| grouped(rig, &format!("d{n}"), &format!("g{}", n % 3))).collect()
}

/// Each chunk of the big file must have `copies` copies, in different groups of one subcluster.
#[track_caller]
fn assert_isolated(pool: &Pool, copies: usize) {
    let status = pool.status();
    let members: BTreeMap<_, _> = status.disks.iter().map(|disk| (&disk.path, disk)).collect();
    for chunk in pool.locate("big").chunks {
        let groups: BTreeSet<_> = chunk.disks.iter().map(|path| &members[path].group).collect();
        let subclusters: BTreeSet<_> = chunk.disks.iter().map(|path| members[path].subcluster).collect();
        assert_eq!((chunk.disks.len(), groups.len(), subclusters.len()), (copies, copies, 1), "{chunk:?}");
    }
    assert_eq!(status.chunks_spanning, 0);
}

#[test]
fn twelve_disks_grow_lose_a_group_and_shrink_under_load() {
    with_fuse(|rig| {
        let (named, disks) = (twelve_disks(rig), rig.dirs(12));
        let mut pool = rig.pool_on_dirs(&named[..6], "--subcluster-size 6");
        let sample = Sample::write(&pool.path, 24);
        let change = |pool: &Pool, words: &str, disks: &[PathBuf]| {
            under_load(|| fio_verify(&pool.path, ""), || pool.run(words).args(disks).ok());
        };
        change(&pool, &format!("disk add --wait {CAPPED}"), &named[6..]);
        assert_level(&pool.wait_for_work(), 2.0);
        assert_isolated(&pool, 2);
        let homes = |pool: &Pool| -> Vec<bool> {
            pool.locate("big").chunks.iter().map(|chunk| disks[..6].contains(&holders(chunk)[0])).collect()
        };
        let before = homes(&pool);

        pool.unmount();
        for dead in [2, 5, 8, 11] {
            unplug(&disks[dead]);
        }
        pool.mount("");
        pool.set("rebalance.mode=off");
        sample.verify(&pool.path);
        pool.disk("remove", &disks[2]).arg(&disks[5]).ok();
        wait_until("the first subcluster is repaired", || pool.status().disks.len() == 10);
        for bystander in [6, 7, 9, 10].map(|n| pool.member(&disks[n]).unwrap()) {
            let Traffic { read_bytes, written_bytes, .. } = bystander.background;
            assert!(read_bytes + written_bytes < CHUNK as u64, "repair strayed to {bystander:?}");
        }
        change(&pool, "disk remove --wait", &[8, 11].map(|n| disks[n].clone()));
        assert_isolated(&pool, 2);
        assert_eq!(homes(&pool), before);

        pool.set("rebalance.mode=auto");
        change(&pool, "disk remove --wait", &[6, 7, 9, 10].map(|n| disks[n].clone()));
        assert_eq!(pool.wait_for_work().disks.len(), 4);
        assert_isolated(&pool, 2);
        sample.verify(&pool.path);
        pool.assert_sound();
    });
}

#[test]
fn a_flat_pool_converts_live_and_dissolves_one_subcluster_at_a_time() {
    with_fuse(|rig| {
        let pool = rig.pool_on_dirs(&twelve_disks(rig)[..9], "");
        let sample = Sample::write(&pool.path, 12);
        pool.run("set").arg("subcluster_size=1").refused("subcluster");
        pool.set("subcluster_size=3");
        let status = pool.wait_for_work();
        assert_isolated(&pool, 2);
        let one_of_each: BTreeMap<_, _> =
            status.disks.iter().map(|disk| (disk.subcluster, disk.path.to_path())).collect();
        let one_of_each: Vec<_> = one_of_each.into_values().collect();
        assert_eq!(one_of_each.len(), 3);

        pool.run("disk remove").args(&one_of_each[..2]).refused("partial");
        let removal: Change = pool.disk("remove", &one_of_each[0]).json();
        assert!(removal.notes.iter().any(|note| note.contains("dissol")), "{removal:#?}");
        pool.run("wait").ok();
        sample.verify(&pool.path);
    });
}

#[test]
fn a_new_disk_fills_the_vacancy_that_a_dead_one_left() {
    with_fuse(|rig| {
        let mut pool = rig.pool_on_dirs(&twelve_disks(rig)[..6], "--subcluster-size 3");
        Sample::write(&pool.path, 8);
        let dead = pool.disks[1].clone();
        let home = pool.member(&dead).unwrap().subcluster;
        pool.unmount();
        unplug(&dead);
        pool.mount("");
        pool.disk("remove --wait", dead).ok();
        pool.disk("add --wait", grouped(rig, "new", "g1")).words(CAPPED).ok();
        assert_eq!(pool.member(rig.dir("new")).unwrap().subcluster, home);
        assert_isolated(&pool, 2);
    });
}

#[test]
fn copies_follow_a_disk_into_its_new_group() {
    with_fuse(|rig| {
        let pool = rig.pool_on_dirs(&twelve_disks(rig)[..3], "");
        let sample = Sample::write(&pool.path, 8);
        pool.disk("group", &pool.disks[1]).arg("g0").ok();
        pool.wait_for_work();
        assert_isolated(&pool, 2);
        pool.disk("group", &pool.disks[2]).arg("g0").refused("group");
        sample.verify(&pool.path);
    });
}

#[test]
fn a_directorys_copies_are_inherited_and_old_files_converge() {
    with_fuse(|rig| {
        let mut pool = rig.pool(3, "");
        let old = Sample::write(&rig.dir("pool/films/old"), 2);
        Sample::write(&rig.dir("pool/photos"), 2);
        let copies = |pool: &Pool, name| -> BTreeSet<_> {
            pool.locate(name).chunks.iter().map(|chunk| chunk.disks.len()).collect()
        };
        for wanted in [1, 3] {
            keelfs("set").arg(pool.join("films")).arg(format!("copies={wanted}")).ok();
            Sample::write(&rig.dir("pool/films/new"), 1);
            assert_eq!(copies(&pool, "films/new/big"), [wanted].into());
            fs::remove_dir_all(pool.join("films/new")).unwrap();
            wait_until("old files converge", || copies(&pool, "films/old/big") == [wanted].into());
            assert_eq!(copies(&pool, "photos/big"), [2].into());
        }
        wait_until("packed files converge", || copies(&pool, "films/old/sub/packed1") == [3].into());
        keelfs("set").arg(pool.join("films")).arg("copies=4").refused("copies");
        pool.remount("");
        assert_eq!(keelfs("get").arg(pool.join("films")).arg("copies").json::<Vec<SettingValue>>()[0].value, "3");
        old.verify(&pool.join("films/old"));
        pool.assert_sound();
    });
}

#[test]
fn simulate_prints_placements_that_keep_the_rules() {
    #[derive(Debug, PartialEq, serde::Deserialize)]
    struct Simulation {
        before: Vec<Vec<usize>>,
        after: Vec<Vec<usize>>,
        moves: usize,
    }
    let layout = "--from 6x1T --to 18x1T --copies 3 --groups 3 --subcluster-size 6 --chunks 128 --fill 30";
    let simulate = || keelfs("simulate --placements").words(layout).json::<Simulation>();
    let run = simulate();
    assert_eq!((run.before.len(), run.after.len()), (128, 128));
    for disks in run.before.iter().chain(&run.after) {
        assert_eq!(disks.iter().map(|disk| disk % 3).collect::<BTreeSet<_>>().len(), 3);
        assert!(disks.iter().all(|disk| disk / 6 == disks[0] / 6));
    }
    assert_eq!(run.moves, run.after.iter().flatten().filter(|disk| **disk >= 6).count());
    assert!((255..=258).contains(&run.moves), "{}", run.moves);
    assert_eq!(simulate(), run);
}
