//! The ways in which a pool is mounted and unmounted, and by whom.

use crate::prelude::*;

/// Leaves data in the daemon's buffers, ends the mount with `end`, and finds the data again.
fn ending_loses_nothing(rig: &Rig, end: impl FnOnce(&Pool)) {
    let mut pool = rig.pool(2, "");
    fs::write(pool.join("unsynced"), bytes(1, 3 * MIB)).unwrap();
    end(&pool);
    assert!(pool.reap().success());
    assert!(!is_mounted(&pool.path));
    pool.mount("");
    assert_holds(&pool.join("unsynced"), &bytes(1, 3 * MIB));
}

#[test]
fn umount_loses_nothing() {
    with_fuse(|rig| ending_loses_nothing(rig, |pool| drop(cmd!("umount", pool.path).ok())));
}

#[test]
fn sigterm_loses_nothing() {
    with_fuse(|rig| ending_loses_nothing(rig, |pool| pool.signal(Signal::TERM)));
}

#[test]
fn the_end_of_a_login_session_loses_nothing() {
    with_fuse(|rig| {
        ending_loses_nothing(rig, |pool| {
            pool.signal(Signal::HUP);
            pool.run("status --check").ok();
            pool.signal(Signal::TERM);
            pool.signal(Signal::HUP);
        })
    });
}

#[test]
fn a_busy_pool_stays_mounted() {
    with_fuse(|rig| {
        let mut pool = rig.pool(2, "");
        let file = open(&pool.join("file"));
        pool.run("unmount").refused(&pool.path);
        file.write_all_at(b"still here", 0).and_then(|()| file.sync_all()).unwrap();
        drop(file);
        pool.assert_sound();
    });
}

#[test]
fn a_background_mount_serves_at_once_and_takes_relative_paths() {
    with_fuse(|rig| {
        let script = r#"
            mkdir a b c pool
            "$0" create --size 256M a ./b
            "$0" mount a pool
            echo hello > pool/file
            (cd pool; "$0" disk add . ../c --size 256M --wait; "$0" locate file)
            "$0" unmount pool
            test ! -e pool/file
            "$0" mount c:b pool/"#;
        bash(&rig.root, script).arg(KEELFS).ok();
        assert_holds(&rig.root.join("pool/file"), b"hello\n");
    });
}

#[test]
fn mounting_over_a_dead_mount_works() {
    with_fuse(|rig| {
        let mut pool = rig.pool(2, "");
        let sample = Sample::write(&pool.path, 1);
        pool.signal(Signal::KILL);
        pool.reap();
        pool.mounting("").ok();
        sample.verify(&pool.path);
        pool.run("unmount").ok();
        assert!(!is_mounted(&pool.path));
    });
}

#[test]
fn an_fstab_line_mounts_or_says_why_not() {
    with_root(|rig| {
        let pool = rig.create(&rig.dirs(2), CAPPED);
        // mount(8) gives its helpers the standard PATH.
        cmd!("mount", "-t", "tmpfs", "bin", "/usr/local/bin").ok();
        std::os::unix::fs::symlink(KEELFS, "/usr/local/bin/keelfs").unwrap();
        let mount = |source: &Path| {
            let options = "defaults,nofail,noatime,_netdev,x-systemd.device-timeout=5";
            let line = format!("{} {} fuse.keelfs {options} 0 0\n", source.display(), pool.path.display());
            fs::write(rig.root.join("fstab"), line).unwrap();
            cmd!("mount", "--fstab", rig.root.join("fstab"), pool.path)
        };
        mount(&rig.dir("plain")).refused("plain");
        mount(&pool.source).ok();
        assert_eq!(cmd!("findmnt", "-no", "FSTYPE", pool.path).ok(), "fuseblk.keelfs\n");
        pool.run("unmount").ok();

        cmd!(KEELFS, pool.source, pool.path, "-o", "rw,dev,suid,nofail,x-note").ok();
        pool.wait_for_work();
    });
}

#[test]
fn a_read_only_mount_writes_to_no_disk() {
    with_root(|rig| {
        let disks = rig.disks(2, Kind::Ext4, 128);
        let mut pool = rig.pool_on(&disks, SMALL_CHUNKS);
        let sample = Sample::write(&pool.path, 2);
        // After a crash there is a log to replay, which tempts a mount to write.
        pool.kill();
        let before = fingerprint(&disks);
        pool.mount("-o ro");
        sample.verify(&pool.path);
        assert!(pool.status().read_only);
        assert_errno(File::create(pool.join("new")), libc::EROFS);
        pool.run("set").arg("rebalance.mode=off").refused("read-only");
        pool.unmount();
        assert_eq!(fingerprint(&disks), before);

        for disk in &disks {
            cmd!("mount", "-o", "remount,ro", disk.path).ok();
        }
        pool.mount("-o ro");
        sample.verify(&pool.path);
    });
}

/// A copy of the program that any user can run, wherever the build is.
fn public_program(rig: &Rig) -> PathBuf {
    let program = rig.root.join("keelfs");
    fs::copy(KEELFS, &program).unwrap();
    program
}

#[test]
fn an_ordinary_user_runs_a_pool() {
    with_root(|rig| {
        // The usual mode of /dev/fuse, in this sandbox alone.
        let script = "mount -t tmpfs -o mode=755 dev nodes; mknod -m666 nodes/fuse c 10 229
            mount --bind nodes/fuse /dev/fuse; chown nobody home state";
        let (home, _) = (rig.dir("home"), rig.dir("nodes"));
        bash(&rig.root, script).ok();
        let script = r#"
            mkdir a b c pool
            head -c 3M /dev/urandom > original
            "$0" create --size 256M --chunk-size 256K a b
            "$0" mount a pool
            cp original pool/copy
            "$0" disk add pool c --size 256M --wait
            "$0" disk remove pool a --wait
            "$0" unmount pool
            "$0" mount c pool
            cmp original pool/copy
            "$0" unmount pool"#;
        let mut user = as_nobody("bash");
        user.current_dir(&home).env("HOME", &home).env_remove("XDG_RUNTIME_DIR");
        user.args(["-ec", script]).arg(public_program(rig)).ok();
        assert!(!is_mounted(&home.join("pool")));
    });
}

#[test]
fn other_users_may_use_a_root_mount_but_not_command_it() {
    with_root(|rig| {
        let (pool, program) = (rig.pool(3, ""), public_program(rig));
        bash(&pool.path, "mkdir -m1777 public").ok();
        as_nobody("touch").arg(pool.join("public/file")).ok();
        as_nobody("touch").arg(pool.join("file")).refused("Permission denied");
        as_nobody(&program).arg("set").arg(&pool.path).arg("rebalance.mode=off").refused(&pool.path);
        as_nobody(&program).words("disk remove").args([&pool.path, &pool.source]).refused(&pool.path);
        as_nobody(&program).arg("unmount").arg(&pool.path).refused(&pool.path);
        assert_eq!((pool.get("rebalance.mode").as_str(), pool.wait_for_work().disks.len()), ("auto", 3));
    });
}

#[test]
fn a_service_manager_is_told_once_the_pool_serves() {
    with_fuse(|rig| {
        let (pool, address) = (rig.create(&rig.dirs(2), CAPPED), rig.root.join("notify"));
        let (manager, mut message) = (std::os::unix::net::UnixDatagram::bind(&address).unwrap(), [0; 4096]);
        let daemon = pool.mounting("-f").env("NOTIFY_SOCKET", address).start();
        wait_until("the daemon is ready", || {
            let len = manager.recv(&mut message).unwrap();
            String::from_utf8_lossy(&message[..len]).contains("READY=1")
        });
        pool.run("unmount").ok();
        daemon.finish().ok();
    });
}
