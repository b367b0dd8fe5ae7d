//! Listings, set-id bits, times and protections, where FUSE leaves the work to the daemon.

use crate::prelude::*;
use crate::subject::{on_subject, with_subject};
use crate::syncing::Mapper;
use std::os::unix::fs::OpenOptionsExt;

/// Defines `no`, which runs a command that has to be refused for lack of permission.
const NO: &str = r#"no() { if said=$(bash -c "$1" 2>&1); then echo "allowed: $1"; exit 1; fi
    [[ $said == *"not permitted"* ]] || { echo "$1: $said"; exit 1; }; }"#;

#[test]
fn a_listing_ends_and_shows_each_file_once_whatever_is_renamed_or_made() {
    with_fuse(|rig| {
        let pool = rig.pool(2, "");
        for count in [3, 2000] {
            let dir = pool.join(&count.to_string());
            fs::create_dir(&dir).unwrap();
            (0..count).for_each(|n| drop(open(&dir.join(n.to_string()))));
            let mut seen = Vec::new();
            for entry in fs::read_dir(&dir).unwrap().take(count + 1) {
                let name = entry.unwrap().file_name().into_string().unwrap();
                fs::rename(dir.join(&name), dir.join(format!("2024_{name}"))).unwrap();
                open(&dir.join(format!("{name}.xmp")));
                seen.push(name);
            }
            assert_eq!(seen, Vec::from_iter((0..count).map(|n| n.to_string())));
        }
    });
}

#[test]
fn a_listing_is_not_cut_short_by_a_later_one() {
    with_fuse(|rig| {
        // With the dots and one more, these fill the kernel's cache of the directory to the end of a page.
        let (pool, count) = (rig.pool(2, ""), 16 * 128 - 3);
        (0..count).for_each(|n| drop(open(&pool.join(&n.to_string()))));
        assert_eq!(fs::read_dir(&pool.path).unwrap().count(), count);
        let mut early = fs::read_dir(&pool.path).unwrap();
        early.next();
        open(&pool.join("more"));
        assert_eq!(fs::read_dir(&pool.path).unwrap().count(), count + 1);
        assert_eq!(early.count(), count - 1);
    });
}

#[test]
fn a_moved_directory_lists_its_new_parent() {
    on_subject(|dir| {
        let listed_parent = |path: &str| {
            let mut entries = rustix::fs::Dir::new(File::open(dir.join(path)).unwrap()).unwrap().map(Result::unwrap);
            let parent = entries.find(|entry| entry.file_name() == c"..").unwrap().ino();
            entries.for_each(drop);
            parent
        };
        bash(dir, "mkdir -p a/moved b").ok();
        assert_eq!(listed_parent("a/moved"), dir.join("a").metadata().unwrap().ino());
        fs::rename(dir.join("a/moved"), dir.join("b/moved")).unwrap();
        assert_eq!(listed_parent("b/moved"), dir.join("b").metadata().unwrap().ino());
    });
}

#[test]
fn setgid_without_execute_survives_only_members_and_root() {
    on_subject(|dir| {
        for change in ["echo x >> f", "truncate -s 9 f", "fallocate -l 9000 f", "chgrp nogroup f"] {
            let nobody = |groups| cmd!("setpriv", "--reuid=nobody", "--regid=nogroup", groups, "sh");
            for (mut user, mode) in
                [(nobody("--clear-groups"), 0o666), (nobody("--groups=34"), 0o2666), (cmd!("sh"), 0o2666)]
            {
                bash(dir, "rm -f f; touch f; chown nobody:34 f; chmod 2666 f").ok();
                user.current_dir(dir).args(["-c", change]).ok();
                assert_eq!(dir.join("f").metadata().unwrap().mode() & 0o7777, mode, "{user:?}");
            }
        }
    });
}

#[test]
fn only_root_is_told_of_trusted_attributes() {
    on_subject(|dir| {
        bash(dir, "touch f; setfattr -n trusted.t f; setfattr -n user.u f").ok();
        let names = |mut user: std::process::Command| user.current_dir(dir).words("-m - f").ok();
        assert!(names(cmd!("getfattr")).contains("trusted.t"));
        assert_eq!(names(as_nobody("getfattr")), "# file: f\nuser.u\n\n");
    });
}

#[test]
fn a_time_set_after_a_store_outlasts_the_mapping() {
    with_subject(|rig, subject| {
        let path = subject.path().join("file");
        let mut mapper = Mapper::dirty(rig, &path, MIB, &[]);
        mapper.run("mwrite -S 0x61 0 8192\nutimes 1000 0 1000 0\nmunmap\nfsync");
        assert_eq!(path.metadata().unwrap().mtime(), 1000);
        mapper.run("mmap -rw 0 8192\nmwrite -S 0x62 0 8192\nmunmap\nfsync");
        assert!(path.metadata().unwrap().mtime() > 1000);
    });
}

#[test]
fn access_times_are_kept_when_asked_for() {
    with_fuse(|rig| {
        let mut pool = rig.pool(2, "");
        for (option, expected) in
            [("noatime", [false, false]), ("relatime", [true, false]), ("strictatime", [true, true])]
        {
            pool.remount(&format!("-o {option}"));
            bash(&pool.path, "rm -rf file dir link; echo x > file; mkdir dir; ln -s file link").ok();
            for (name, read) in [("file", "cat"), ("dir", "ls"), ("link", "readlink")] {
                let accessed = || pool.join(name).symlink_metadata().and_then(|found| found.accessed()).unwrap();
                let advances = |_| (accessed(), cmd!(read, pool.join(name)).ok()).0 < accessed();
                assert_eq!([0, 1].map(advances), expected, "{option}: {name}");
            }
        }
        let before = pool.join("file").metadata().unwrap().accessed().unwrap();
        let file = File::options().read(true).custom_flags(libc::O_NOATIME).open(pool.join("file"));
        file.unwrap().read_at(&mut [0], 0).unwrap();
        pool.remount("");
        assert_eq!(pool.join("file").metadata().unwrap().accessed().unwrap(), before);
    });
}

#[test]
fn df_after_rm_and_sync_shows_the_freed_space() {
    with_fuse(|rig| {
        let pool = rig.pool(2, "");
        let empty = available(&pool.path);
        write_synced(&pool.join("file"), &bytes(1, 32 * MIB)).unwrap();
        assert!(available(&pool.path) < empty - 24 * MIB as u64);
        fs::remove_file(pool.join("file")).unwrap();
        pool.run("sync").ok();
        assert!(available(&pool.path) > empty - 8 * MIB as u64);
    });
}

#[test]
fn immutable_and_append_only_inodes_are_guarded() {
    with_subject(|_, subject| {
        let script =
            "echo kept | tee i a other >/dev/null; mkdir di da; touch di/f da/f; chattr +i i di; chattr +a a da
            chown nobody other";
        bash(&subject.path(), script).ok();
        subject.remount();
        let script = r#"
            [[ $(lsattr -d i da) == ----i-*$'\n'-----a* ]]
            for f in i a; do
                for change in ": > $f" "echo x 1<> $f" "truncate -s 99 $f" "fallocate -p -l 2 $f" "rm -f $f" "mv $f x" \
                    "mv other $f" "ln $f x" "chmod 600 $f" "chown 1 $f" "touch -c -d yesterday $f" "setfattr -n user.x $f"
                do no "$change"; done
            done
            no 'echo x >> i'; no 'touch -c i'; no 'touch di/new'; no 'mv other di'; no 'ln other di'
            for d in di da; do no "rm $d/f"; no "mv $d/f x"; no "mv other $d/f"; no "mv $d x"; done
            no 'setpriv --reuid=nobody chattr +i other'
            echo more >> a; touch -c a; touch da/new; echo x > di/f
            [[ $(cat i a) == $'kept\nkept\nmore' ]]
            chattr -i i di; chattr -a a da; rm -r i a di da"#;
        bash(&subject.path(), &format!("{NO}\n{script}")).ok();
    });
}

#[test]
fn a_mapping_cannot_change_an_immutable_file() {
    with_root(|rig| {
        let pool = rig.pool(2, "");
        let mut mapper = Mapper::dirty(rig, &pool.join("file"), 4 * KIB, &[(0, 4 * KIB)]);
        cmd!("chattr", "+i", pool.join("file")).ok();
        mapper.run("mwrite -S 0x62 0 4096\nmunmap");
        wait_until("the store is undone", || fs::read(pool.join("file")).unwrap() == [b'a'; 4 * KIB]);
        assert_holds(&pool.join("file"), &[b'a'; 4 * KIB]);
    });
}

#[test]
fn an_idmapped_mount_shifts_owners() {
    with_subject(|rig, subject| {
        cmd!("cc", "-o", rig.root.join("idmap"), concat!(env!("CARGO_MANIFEST_DIR"), "/mount-tests/idmap.c")).ok();
        let script = r#"
            mkdir shifted
            unshare --user sleep 99 & holder=$!
            while [ /proc/$holder/ns/user -ef /proc/self/ns/user ]; do sleep 0.05; done
            echo 0 100000 65536 | tee /proc/$holder/uid_map > /proc/$holder/gid_map
            ./idmap /proc/$holder/ns/user "$0" shifted
            kill $holder
            setpriv --reuid=100000 --regid=100000 --clear-groups sh -c 'echo x > shifted/file'
            stat -c %u:%g shifted/file "$0/file"
            umount shifted"#;
        let mut shift = bash(&rig.root, script);
        match keelfs::io::kernel_version() >= Some((6, 12)) {
            true => assert_eq!(shift.arg(subject.path()).ok(), "100000:100000\n0:0\n"),
            false => drop(shift.arg(subject.path()).refused("Invalid argument")),
        }
    });
}
