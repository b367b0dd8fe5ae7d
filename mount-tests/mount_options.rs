//! What mount(8) and fstab ask of a pool, and who may watch one.

use crate::prelude::*;

/// Runs `script` with the mount helpers installed, `$0` as the first disk, and `flags` to show the pool's.
fn with_helpers(rig: &Rig, script: &str) -> Pool {
    let (pool, helpers) = (rig.create(&rig.dirs(2), CAPPED), rig.dir("helpers"));
    for name in ["mount.keelfs", "mount.fuseblk.keelfs"] {
        std::os::unix::fs::symlink(KEELFS, helpers.join(name)).unwrap();
    }
    let start = r#"mount --bind helpers /sbin; flags() { findmnt -no VFS-OPTIONS "$PWD/pool"; }; set -x"#;
    bash(&rig.root, &format!("{start}\n{script}")).arg(&pool.source).env("KEELFS", KEELFS).ok();
    pool
}

#[test]
fn mount_gives_the_flags_that_any_filesystem_gets() {
    let script = r#"
        mount -t keelfs "$0" pool
        [ "$(flags)" = rw,noatime ]
        umount pool
        mount -t keelfs -o user "$0" pool
        [ "$(flags)" = rw,nosuid,nodev,noexec,noatime ]
        umount pool
        mount -t keelfs -o nosuid,nosymfollow,relatime,acl,user_xattr "$0" pool
        [ "$(flags)" = rw,nosuid,relatime,nosymfollow ]
        umount pool
        "$KEELFS" mount "$0" pool
        [ "$(flags)" = rw,nosuid,nodev,noatime ]"#;
    with_root(|rig| drop(with_helpers(rig, script)));
}

#[test]
fn mount_a_knows_a_pool_however_its_source_is_spelled() {
    let script = r#"
        for source in "$PWD/d0" "$PWD/d0/:$PWD/d1/" d0/:d1; do
            echo "$source $PWD/pool keelfs defaults 0 0" > fstab
            mount --fstab fstab -a
            mount --fstab fstab -a
            [ "$(findmnt -no SOURCE "$PWD/pool")" = "${source%/}" ]
            [ "$(df --output=source pool | tail -1)" = "${source%/}" ]
            umount pool
        done"#;
    with_root(|rig| drop(with_helpers(rig, script)));
}

#[test]
fn a_remount_changes_flags_and_makes_all_durable() {
    let script = r#"
        crash() { kill -KILL "$(pgrep -xn keelfs)"; umount --lazy pool; mount -t keelfs "$@" "$0" pool; }
        mount -t keelfs "$0" pool
        echo kept > pool/file
        mount -o remount,ro pool
        if touch pool/new; then exit 1; fi
        "$KEELFS" status pool | grep read-only
        crash
        [ "$(cat pool/file)" = kept ]
        mount -o remount,ro,noexec,nosuid pool
        [ "$(flags)" = ro,nosuid,noexec,noatime ]
        mount -o remount,rw,exec,sync pool
        [ "$(flags)" = rw,nosuid,noatime ]
        mkdir pool/made
        crash -o ro
        [ -d pool/made ]
        if mount -o remount,rw pool 2> refusal; then exit 1; fi
        grep 'keelfs unmount' refusal"#;
    with_root(|rig| drop(with_helpers(rig, script)));
}

#[test]
fn the_helper_mounts_in_another_namespace() {
    let script = r#"
        unshare --mount sh -c 'touch ready; exec sleep 99' &
        until [ -e ready ]; do sleep 0.05; done
        mount -N $! -t keelfs "$0" "$PWD/pool"
        grep -q keelfs /proc/$!/mounts"#;
    with_root(|rig| assert!(!is_mounted(&with_helpers(rig, script).path)));
}

#[test]
fn whoever_may_read_the_root_may_watch_the_pool_but_sees_no_names() {
    with_root(|rig| {
        let (pool, program) = (rig.pool(2, ""), rig.root.join("keelfs"));
        fs::copy(KEELFS, &program).unwrap();
        write_synced(&pool.join("secret"), &bytes(1, CHUNK)).unwrap();
        (0..2).for_each(|copy| rot_block(&pool.locate("secret").chunks[0], copy, 0));
        pool.run("scrub").outcome().failed();
        assert!(lists(&pool.status().damaged_files, "secret"));
        let guest = |words: &str| {
            let mut guest = cmd!("setpriv", "--reuid=nobody", "--regid=nogroup", "--groups=34", program);
            guest.words(words).arg(&pool.path);
            guest
        };
        assert_eq!(guest("status").json::<Status>().damaged_files.count, 1);
        for words in ["status", "status --json", "metrics"] {
            assert!(!guest(words).ok().contains("secret"));
        }
        guest("events").refused("permission denied");
        for (change, may) in [
            ("chmod 711 .", false),
            ("chgrp 34 .; chmod 750 .", true),
            ("setfacl -m u:nobody:- .", false),
            ("chgrp 0 .; setfacl -m u:nobody:rx .", true),
            ("chmod g= .", false),
        ] {
            bash(&pool.path, change).ok();
            assert_eq!(guest("status").outcome().status.success(), may, "{change}");
        }
    });
}
