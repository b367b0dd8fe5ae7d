//! Names, directories, permissions and attributes behave as on ext4.

use crate::prelude::*;
use crate::subject::{on_subject, with_subject};
use rustix::fs::{AtFlags, CWD, RenameFlags, XattrFlags, linkat, renameat_with, setxattr};
use std::ffi::OsStr;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::time::{Duration, UNIX_EPOCH};

fn listing(dir: &Path) -> impl Iterator<Item = String> {
    fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap())
}

#[test]
fn rename_takes_noreplace_exchange_and_whiteout() {
    on_subject(|dir| {
        let [a, b, c] = ["a", "b", "c"].map(|name| dir.join(name));
        fs::write(&a, "a").unwrap();
        fs::create_dir(&b).unwrap();
        assert_errno(renameat_with(CWD, &a, CWD, &b, RenameFlags::NOREPLACE), libc::EEXIST);
        renameat_with(CWD, &a, CWD, &b, RenameFlags::EXCHANGE).unwrap();
        assert!(a.is_dir());
        renameat_with(CWD, &b, CWD, &c, RenameFlags::WHITEOUT).unwrap();
        assert_holds(&c, b"a");
        let whiteout = fs::metadata(&b).unwrap();
        assert!(whiteout.file_type().is_char_device() && whiteout.rdev() == 0);
    });
}

#[test]
fn a_temporary_file_can_be_given_a_name() {
    on_subject(|dir| {
        let mut file = File::options().write(true).custom_flags(libc::O_TMPFILE).open(dir).unwrap();
        file.write_all(&bytes(1, MIB)).unwrap();
        assert_eq!(file.metadata().unwrap().nlink(), 0);
        let link = format!("/proc/self/fd/{}", file.as_raw_fd());
        linkat(CWD, link, CWD, dir.join("named"), AtFlags::SYMLINK_FOLLOW).unwrap();
        drop(file);
        assert_holds(&dir.join("named"), &bytes(1, MIB));
    });
}

#[test]
fn names_are_any_bytes_and_limits_give_the_usual_errors() {
    on_subject(|dir| {
        let name: Vec<u8> = (1..=255).map(|byte| if byte == b'/' { b'_' } else { byte }).collect();
        let path = dir.join(OsStr::from_bytes(&name));
        open(&path);
        assert!(fs::read_dir(dir).unwrap().any(|entry| entry.unwrap().path() == path));
        assert_errno(File::create(dir.join("x".repeat(256))), libc::ENAMETOOLONG);
        assert_errno(setxattr(&path, "user.big", &[0; 65537], XattrFlags::empty()), libc::E2BIG);
        assert_errno(setxattr(&path, "user.absent", b"x", XattrFlags::REPLACE), libc::ENODATA);
    });
}

#[test]
fn a_file_takes_65000_links_and_no_more() {
    on_subject(|dir| {
        fs::write(dir.join("0"), "").unwrap();
        let link = |number: u32| fs::hard_link(dir.join("0"), dir.join(number.to_string()));
        (1..65_000).for_each(|number| link(number).unwrap());
        assert_errno(link(65_000), libc::EMLINK);
    });
}

#[test]
fn a_listing_shows_each_lasting_entry_once_while_others_come_and_go() {
    on_subject(|dir| {
        for n in 0..3000 {
            open(&dir.join(format!("stays{n}")));
            open(&dir.join(format!("goes{n}")));
        }
        let mut seen = Vec::new();
        for name in listing(dir).filter(|name| name.starts_with("stays")) {
            fs::rename(dir.join(format!("goes{}", seen.len())), dir.join(format!("new{}", seen.len()))).unwrap();
            seen.push(name);
        }
        assert_eq!((seen.len(), seen.iter().collect::<BTreeSet<_>>().len()), (3000, 3000));
    });
}

#[test]
fn a_pool_lists_in_creation_order() {
    with_fuse(|rig| {
        let mut pool = rig.pool(2, "");
        let mut names: Vec<_> = (0..500).map(|n| n.to_string()).collect();
        fastrand::shuffle(&mut names);
        names.iter().for_each(|name| drop(open(&pool.join(name))));
        assert!(listing(&pool.path).eq(names.clone()));
        pool.remount("");
        assert!(listing(&pool.path).eq(names));
    });
}

#[test]
fn times_keep_their_nanoseconds_far_from_the_epoch() {
    with_subject(|_, subject| {
        let early = UNIX_EPOCH - Duration::new(1_000_000_000, 123_456_789);
        let late = UNIX_EPOCH + Duration::new(9_000_000_000, 987_654_321);
        let path = subject.path().join("file");
        let mut file = open(&path);
        file.write_all(&bytes(1, MIB)).unwrap();
        file.set_times(fs::FileTimes::new().set_accessed(early).set_modified(late)).unwrap();
        drop(file);
        subject.remount();
        let found = fs::metadata(&path).unwrap();
        assert_eq!((found.accessed().unwrap(), found.modified().unwrap()), (early, late));
    });
}

#[test]
fn delayed_writes_reads_moves_and_remounts_change_no_time_or_inode_number() {
    with_subject(|rig, subject| {
        let dir = subject.path();
        let stat = || bash(&dir, "stat -c '%n %i %s %x %y %z %w' file").ok();
        fs::write(dir.join("file"), bytes(1, 4 * MIB)).unwrap();
        let before = stat();
        assert!(!before.trim_end().ends_with('-'), "no birth time: {before}");
        sleep(0.05);
        assert_holds(&dir.join("file"), &bytes(1, 4 * MIB));
        subject.move_chunks(rig);
        subject.remount();
        assert_eq!(stat(), before);
    });
}

#[test]
fn acls_are_inherited_enforced_and_kept() {
    with_subject(|_, subject| {
        let dir = subject.path();
        let script = "umask 077; mkdir -m755 shared; setfacl -dm u:nobody:rX,o::- shared
            mkdir shared/sub; echo a > shared/sub/granted; echo b > private; setfattr -n user.k -v v private";
        bash(&dir, script).ok();
        subject.remount();
        assert_eq!(as_nobody("cat").arg(dir.join("shared/sub/granted")).ok(), "a\n");
        as_nobody("cat").arg(dir.join("private")).refused("Permission denied");
        as_nobody("touch").arg(dir.join("shared/sub/new")).refused("Permission denied");
        assert_eq!(bash(&dir, "getfattr --only-values -n user.k private").ok(), "v");
        bash(&dir, "chmod g= shared/sub/granted").ok();
        as_nobody("cat").arg(dir.join("shared/sub/granted")).refused("Permission denied");
    });
}

#[test]
fn setgid_is_inherited_and_a_write_clears_suid() {
    on_subject(|dir| {
        bash(dir, "umask 022; mkdir team; chgrp 34 team; chmod 2777 team; mkdir team/sub; : > tool; chmod 6777 tool")
            .ok();
        as_nobody("sh").current_dir(dir).args(["-c", "umask 022; : > team/file; echo x >> tool"]).ok();
        assert_eq!(bash(dir, "stat -c '%a %g' team/sub team/file tool").ok(), "2755 34\n644 34\n777 0\n");
    });
}

#[test]
fn file_handles_outlast_moves_and_remounts() {
    with_subject(|rig, subject| {
        let (tool, dir) = (rig.root.join("handle"), subject.path());
        cmd!("cc", "-o", tool, concat!(env!("CARGO_MANIFEST_DIR"), "/mount-tests/handle.c")).ok();
        let sample = Sample::write(&dir, 2);
        let [file, subdir, deleted] = ["big", "sub", "odd"].map(|name| {
            let saved = rig.root.join(format!("{name}.handle"));
            cmd!(tool, "save", saved, dir.join(name)).ok();
            saved
        });
        bash(&dir, "mkdir -p deep/er; mv big sub deep/er; rm odd").ok();
        subject.move_chunks(rig);
        subject.remount();
        let through = |saved: &Path, script: &str| cmd!(tool, "open", saved, dir, script);
        through(&file, &format!("cat > {}/copy", rig.root.display())).ok();
        assert_holds(&rig.root.join("copy"), sample.big());
        assert_eq!(Path::new(through(&subdir, "readlink /proc/self/fd/0").ok().trim()), dir.join("deep/er/sub"));
        through(&deleted, "true").refused("Stale file handle");
    });
}
