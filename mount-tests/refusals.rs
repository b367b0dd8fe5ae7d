//! Bad input gets a message that names it, a non-zero exit and no change.

use crate::prelude::*;

#[test]
fn create_refuses_bad_disks_and_layouts() {
    with_fuse(|rig| {
        let [a, b, inner] = ["a", "b", "a/inner"].map(|name| rig.dir(name));
        let (absent, file) = (rig.root.join("absent"), rig.root.join("file"));
        fs::write(&file, "").unwrap();
        let create = |words: &str| {
            let mut create = keelfs(&format!("create {CAPPED} {words}"));
            create.current_dir(&rig.root);
            create
        };
        create("a absent").refused("absent");
        create("a file").refused(&file);
        create("a b a").refused(&a);
        create("a a/inner").refused(&inner);
        create("a").refused("copies");
        create("--copies 3 a b").refused("copies");
        create("--copies 0 a b").refused("copies");
        create("a@shelf b@shelf").refused("group");
        create("--chunk-size 1K a b").refused("chunk");
        create("--chunk-size plenty a b").refused("plenty");
        create("--subcluster-size 1 a b").refused("subcluster");
        keelfs("create").args([&a, &b]).refused("--size");
        assert!(!absent.exists() && [a, b, inner].iter().all(|dir| !dir.join(".keelfs").exists()));
    });
}

#[test]
fn create_refuses_a_disk_of_an_existing_pool() {
    with_fuse(|rig| {
        let (pool, fresh) = (rig.create(&rig.dirs(2), CAPPED), rig.dir("fresh"));
        let before = fingerprint(&pool.disks);
        keelfs("create").words(CAPPED).args([&fresh, &pool.disks[1]]).refused(&pool.disks[1]);
        assert_eq!(fingerprint(&pool.disks), before);
        assert!(!fresh.join(".keelfs").exists());
    });
}

#[test]
fn add_refuses_what_cannot_be_a_new_disk() {
    with_fuse(|rig| {
        let (pool, fresh) = (rig.pool(2, ""), rig.dir("fresh"));
        let other = rig.create(&[rig.dir("x"), rig.dir("y")], CAPPED);
        let before = fingerprint(&other.disks);
        let (absent, in_pool, in_member) = (rig.root.join("absent"), rig.dir("pool/inner"), rig.dir("d0/inner"));
        for bad in [&absent, &pool.disks[1], &other.disks[0], &in_pool, &in_member] {
            pool.disk("add", &fresh).arg(bad).words(CAPPED).refused(bad);
        }
        assert_eq!(pool.status().disks.len(), 2);
        assert_eq!(fingerprint(&other.disks), before);
        assert!([fresh, in_pool, in_member].iter().all(|dir| !dir.join(".keelfs").exists()));
    });
}

#[test]
fn disk_commands_refuse_a_stranger() {
    with_fuse(|rig| {
        let (pool, stranger) = (rig.pool(3, ""), rig.dir("stranger"));
        for verb in ["remove", "offline", "online"] {
            pool.disk(verb, &stranger).refused(&stranger);
        }
        pool.disk("mark", &stranger).arg("source").refused(&stranger);
        pool.disk("group", &stranger).arg("shelf").refused(&stranger);
        pool.disk("replace", &stranger).arg(rig.dir("new")).words(CAPPED).refused(&stranger);
        pool.run("status").arg("--if-lost").arg(&stranger).refused(&stranger);
        assert_eq!(pool.wait_for_work().disks.len(), 3);
    });
}

#[test]
fn commands_refuse_a_path_that_is_no_pool() {
    with_fuse(|rig| {
        let plain = rig.dir("plain");
        for words in ["status", "unmount", "wait", "get", "scrub", "pause", "metrics", "locate", "check"] {
            keelfs(words).arg(&plain).refused(&plain);
        }
        keelfs("mount").arg(&plain).arg(rig.dir("pool")).refused(&plain);
        assert_eq!(fs::read_dir(plain).unwrap().count(), 0);
    });
}

#[test]
fn a_live_pool_cannot_be_opened_twice() {
    with_fuse(|rig| {
        let (pool, second) = (rig.pool(2, ""), rig.dir("second"));
        let sample = Sample::write(&pool.path, 1);
        keelfs("mount").args([&pool.disks[1], &second]).refused(&rig.root);
        pool.mounting("").refused(&rig.root);
        pool.offline("check --repair").refused(&rig.root);
        assert!(!is_mounted(&second));
        sample.verify(&pool.path);
        pool.wait_for_work();
    });
}

#[test]
fn mount_refuses_a_bad_mountpoint_option_or_mixture() {
    with_fuse(|rig| {
        let pool = rig.create(&rig.dirs(2), CAPPED);
        let other = rig.create(&[rig.dir("x"), rig.dir("y")], CAPPED);
        assert!(pool.offline("mount").arg(rig.root.join("absent")).refused("absent").contains("mkdir"));
        pool.mounting("-o io=psychic").refused("psychic");
        let mixture = format!("{}:{}", pool.source.display(), other.source.display());
        keelfs("mount").arg(mixture).arg(&pool.path).refused(&other.source);
        assert!(!is_mounted(&pool.path));
    });
}

#[test]
fn one_bad_setting_refuses_them_all() {
    with_fuse(|rig| {
        let pool = rig.pool(2, "");
        let before: Vec<SettingValue> = pool.run("get").json();
        let bad = [("colour=red", "colour"), ("rebalance.mode=warp", "warp"), ("rebalance.limit=11", "11")];
        for (setting, named) in bad.into_iter().chain([("copies=3", "copies"), ("repair.grace", "repair.grace")]) {
            pool.run("set").args(["disk.timeout=7s", setting]).refused(named);
        }
        pool.run("get").arg("colour").refused("colour");
        assert_eq!(pool.run("get").json::<Vec<SettingValue>>(), before);
    });
}

#[test]
fn a_newer_format_is_refused_untouched() {
    with_fuse(|rig| {
        let pool = rig.create(&rig.dirs(2), CAPPED);
        bash(&rig.root, "sed -i '1s/format [0-9]* /format 99 /' d?/.keelfs/label.?").ok();
        let before = fingerprint(&pool.disks);
        pool.mounting("").refused("format 99");
        pool.offline("check --repair").refused("format 99");
        assert_eq!(fingerprint(&pool.disks), before);
    });
}
