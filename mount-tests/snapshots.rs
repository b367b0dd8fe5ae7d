//! Snapshots, through the mount and the commands.

use crate::prelude::*;
use crate::space::fill;
use keelfs::events::{Event, Level};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

fn take(pool: &Pool, name: &str) -> PathBuf {
    pool.run("snapshot create").arg(name).json::<Snapshot>().path.to_path()
}

fn list(pool: &Pool) -> SnapshotList {
    pool.run("snapshot list").json()
}

fn names(pool: &Pool) -> Vec<String> {
    list(pool).snapshots.iter().map(|snapshot| snapshot.name.to_string()).collect()
}

fn entries(dir: &Path) -> String {
    bash(dir, "ls -A | xargs").ok().trim().into()
}

fn stored(pool: &Pool) -> u64 {
    pool.run("sync").ok();
    pool.wait_for_work().disks.iter().map(|disk| disk.chunk_bytes).sum()
}

/// All that a snapshot must keep of a tree, but for the contents.
fn describe(dir: &Path) -> String {
    bash(dir, r"find . -printf '%p %y %m %U %n %s %T@ %l\n' | sort; getfattr -d big sub").ok()
}

#[test]
fn what_was_deleted_can_be_read_copied_and_restored_and_that_undone() {
    with_fuse(|rig| {
        let mut pool = rig.pool(3, "");
        let work = pool.join("my work's");
        let sample = Sample::write(&work, 1);
        bash(&work, "ln odd sub/twin; ln -s big link; mkfifo pipe; setfattr -n user.a -v b big sub; chmod 750 sub")
            .ok();
        let (before, space) = (describe(&work), stored(&pool));
        let old = take(&pool, "monday").join("my work's");

        // The shell is left in the directory that it has deleted.
        let script = format!(r#"rm -rf "$PWD"; echo later > ../later; {KEELFS} snapshot restore "$0" monday . "$@""#);
        let plan: Restoration = bash(&work, &script).arg(&pool.path).words("--dry-run --json").outcome().report();
        assert_eq!((plan.path.to_path(), plan.undo, plan.removed, work.exists()), (work.clone(), None, 0, false));
        sample.verify(&old);
        assert_eq!(describe(&old), before);
        wait_until("the space counts as held", || pool.status().snapshot_bytes >= MIB as u64);

        let report = pool.run("snapshot restore").arg("monday").arg(&old).ok();
        sample.verify(&work);
        assert_eq!((describe(&work), pool.join("later").exists()), (before, true));
        cmd!("cp", "-a", old.join("big"), pool.join("copy")).ok();
        assert_holds(&pool.join("copy"), sample.big());
        assert!(stored(&pool) < space + 256 * KIB as u64);

        let undo = |report: &str| {
            let command = report.lines().find_map(|line| line.strip_prefix("undo ")).expect(report);
            bash(&rig.root, &format!(r#"keelfs() {{ {KEELFS} "$@"; }}; {command}"#)).ok();
        };
        fs::write(work.join("odd"), "edited").unwrap();
        let second = pool.run("snapshot restore").arg("monday").arg("my work's/odd").ok();
        sample.verify(&work);
        undo(&second);
        assert_holds(&work.join("odd"), b"edited");
        undo(&report);
        assert_eq!(entries(&pool.path), "copy later");
        pool.run("snapshot restore").arg("monday").ok();
        sample.verify(&work);
        assert!(!pool.join("later").exists());

        fs::remove_dir_all(&work).unwrap();
        let plan: Deletion = pool.run("snapshot delete").args(names(&pool)).arg("--dry-run").json();
        assert!(plan.bytes_freed >= Some(MIB as u64) && old.exists(), "{plan:?}");
        pool.run("snapshot delete").args(names(&pool)).ok();
        assert_eq!((stored(&pool), list(&pool).bytes_held), (0, 0));
        pool.assert_sound();
    });
}

#[test]
fn a_snapshot_refuses_every_change() {
    with_fuse(|rig| {
        let pool = rig.pool(2, "");
        bash(&pool.path, "mkdir dir; head -c 1M /dev/urandom > file; setfattr -n user.a -v b file").ok();
        let (old, contents) = (take(&pool, "s"), fs::read(pool.join("file")).unwrap());
        // The exit status of `xfs_io` tells nothing.
        for change in [
            "echo x | dd of=file conv=notrunc",
            "echo x > file",
            "truncate -s 1 file",
            "fallocate -l 2M file",
            "fallocate -p -l 4096 file",
            "xfs_io -c 'copy_range ../../file' file; false",
            "xfs_io -c 'mmap -w 0 4k' -c 'mwrite 0 4' -c 'msync -s 0 4k' file; false",
            "touch new",
            "touch file",
            "mkdir new",
            "mkfifo new",
            "ln -s file new",
            "ln file new",
            "ln ../../file new",
            "ln file ../../new",
            "mv file new",
            "mv ../../file new",
            "rm file",
            "rmdir dir",
            "chmod 600 file",
            "chown 0:0 file",
            "setfattr -n user.a -v c file",
            "setfattr -x user.a file",
            "mkdir ../new",
            "mv ../s ../new",
            "rmdir ../s",
        ] {
            bash(&old, change).refused("Read-only file system");
        }
        keelfs("set").arg(old.join("dir")).arg("copies=1").refused("in a snapshot");
        keelfs("set").arg(pool.join(".snapshots")).arg("copies=1").refused("in a snapshot");
        assert_holds(&old.join("file"), &contents);
        assert_eq!([entries(&old), entries(&pool.path)], ["dir file"; 2]);
        fs::remove_file(pool.join("file")).unwrap();
        assert_eq!(pool.locate(".snapshots/s/file").chunks.len(), MIB / CHUNK);
    });
}

#[test]
fn the_folder_is_unlisted_with_lasting_inode_numbers_and_makes_way_for_a_real_one() {
    with_fuse(|rig| {
        let mut pool = rig.pool(2, "");
        fs::write(pool.join("file"), "x").unwrap();
        let paths = [pool.path.clone(), take(&pool, "a"), take(&pool, "b")].map(|dir| [dir.join("file"), dir]);
        let numbers = || paths.as_flattened().iter().map(|path| path.metadata().unwrap().ino()).collect::<Vec<_>>();
        let before = numbers();
        assert_eq!(BTreeSet::from_iter(&before).len(), 6);
        assert_eq!(bash(&pool.path, "find").ok(), ".\n./file\n");
        pool.kill();
        pool.mount("");
        assert_eq!((numbers(), entries(&pool.join(".snapshots"))), (before, "a b".into()));
        pool.unmount();

        let pool = rig.pool_on_dirs(&[rig.dir("other")], "--copies 1");
        bash(&pool.path, "mkdir .snapshots; echo mine > .snapshots/a").ok();
        assert_eq!(take(&pool, "a"), pool.join(".keelfs-snapshots/a"));
        fs::remove_file(pool.join(".snapshots/a")).unwrap();
        pool.run("snapshot restore").words("a .snapshots/a").ok();
        assert_holds(&pool.join(".snapshots/a"), b"mine\n");
        assert_holds(&pool.join(".keelfs-snapshots/a/.snapshots/a"), b"mine\n");
    });
}

#[test]
fn the_kernels_caches_follow_create_delete_and_restore() {
    with_fuse(|rig| {
        let pool = rig.pool(2, "");
        let (file, folder, old) = (pool.join("dir/file"), pool.join(".snapshots"), pool.join(".snapshots/s"));
        let [first, mut second] = [1, 2].map(|seed| bytes(seed, 2 * CHUNK));
        bash(&pool.path, "mkdir dir; touch dir/gone").ok();
        fs::write(&file, &first).unwrap();
        assert!(!folder.exists());
        take(&pool, "start");
        assert!(!old.exists() && entries(&folder) == "start");
        take(&pool, "s");
        assert!(fs::read(old.join("dir/file")).unwrap() == first && entries(&folder) == "s start");

        let held = open(&file);
        held.write_all_at(&second, 0).unwrap();
        bash(&pool.path, "rm dir/gone; touch dir/new; chmod 700 dir; ls -l dir; cat dir/file; ! stat dir/gone").ok();
        pool.run("snapshot restore").arg("s").ok();
        assert!(fs::read(&file).unwrap() == first && pool.join("dir/gone").exists() && !pool.join("dir/new").exists());
        assert_eq!(entries(&pool.join("dir")), "file gone");
        assert_eq!(pool.join("dir").metadata().unwrap().mode(), old.join("dir").metadata().unwrap().mode());
        let mut seen = vec![0; second.len()];
        held.read_exact_at(&mut seen, 0).unwrap();
        assert!(seen == second, "an open file keeps its contents");
        assert_errno(held.write_all_at(b"in no tree", 0), libc::ESTALE);

        let reader = File::open(old.join("dir/file")).unwrap();
        pool.run("snapshot delete").arg("s").ok();
        assert!(!old.exists() && !entries(&folder).split(' ').any(|name| name == "s"));
        let outcome = reader.read_exact_at(&mut seen, 0);
        assert!(outcome.is_err() || seen == first);

        // The name is used again, while a page is dirty in a mapping.
        fs::write(&file, &second).unwrap();
        let (input, mut feed) = std::io::pipe().unwrap();
        let writer = cmd!("xfs_io", file).stdin(input).start();
        feed.write_all(b"mmap 0 8k\nmwrite -S 7 0 4k\n").unwrap();
        wait_until("the page is dirty", || fs::read(&file).unwrap()[..4 * KIB] == [7; 4 * KIB]);
        take(&pool, "s");
        drop(feed);
        writer.finish().ok();
        second[..4 * KIB].fill(7);
        assert!(fs::read(old.join("dir/file")).unwrap() == second);
    });
}

#[test]
fn what_is_done_by_name_during_a_restore_reaches_the_restored_files() {
    with_fuse(|rig| {
        let pool = rig.pool(2, "");
        bash(&pool.path, "echo old | tee moved > rewritten; mkdir many; cd many; seq 3000 | xargs touch").ok();
        take(&pool, "s");
        bash(&pool.path, "echo new | tee moved > rewritten; rm -r many").ok();
        let restore = pool.run("snapshot restore").arg("s").start();
        // From then on, changes wait with the names that the kernel had.
        wait_until("the restore has begun", || pool.status().snapshots == 2);
        bash(&pool.path, "mv moved away & echo later > rewritten; wait").ok();
        restore.finish().ok();
        wait_until("the kernel has the restored file", || fs::read(pool.join("away")).unwrap() == b"old\n");
        assert_holds(&pool.join("rewritten"), b"later\n");
    });
}

#[test]
fn bad_input_is_refused_and_odd_names_stay_text() {
    with_root(|rig| {
        let mut pool = rig.pool(2, "");
        bash(&pool.path, "mkdir dir; echo new > file").ok();
        let (odd, spelled) = (OsStr::from_bytes(b"a\n\x1b[2J\xff\\"), r"a\x0a\x1b[2J\xff\\");
        assert!(pool.run("snapshot create").arg(odd).ok().contains(spelled));
        assert!(pool.join(".snapshots").join(odd).join("file").exists());
        assert!(pool.run("snapshot list").ok().contains(spelled));
        pool.run("snapshot create").arg(odd).refused(spelled);
        take(&pool, "s");
        for name in ["", ".", "..", "a/b", &"x".repeat(256)] {
            pool.run("snapshot create").arg(name).refused("name");
        }
        pool.run("snapshot delete").words("s unknown").refused("unknown");
        pool.run("snapshot restore").arg("unknown").refused("unknown");
        pool.run("snapshot restore").words("s no/such").refused("no/such");
        pool.run("snapshot restore").words("s /etc/passwd").refused("outside the pool");
        pool.run("snapshot restore").words("s ../d0").refused("outside the pool");
        pool.run("snapshot restore").words("s .snapshots/t/file").refused("not inside the snapshot s");
        keelfs("snapshot restore").arg(pool.join("dir")).arg("s").refused("give it as PATH");
        pool.run("set").arg("snapshot.daily=-1").refused("from 0 to 1000");

        let (program, changes) = (rig.root.join("keelfs"), [("create", "t"), ("delete", "s"), ("restore", "s")]);
        fs::copy(KEELFS, &program).unwrap();
        for (verb, name) in changes {
            as_nobody(&program).args(["snapshot", verb]).arg(&pool.path).arg(name).refused("root");
        }
        let refuses_changes = |pool: &Pool| {
            for (verb, name) in changes {
                pool.run(&format!("snapshot {verb}")).arg(name).refused("read-only");
            }
            pool.run("snapshot delete").words("s --dry-run").ok();
            assert_eq!(names(pool), [spelled, "s"]);
        };
        cmd!("mount", "-i", "-o", "remount,ro", pool.path).ok();
        wait_until("the daemon knows", || pool.status().read_only);
        refuses_changes(&pool);
        pool.remount("-o ro");
        refuses_changes(&pool);
    });
}

#[test]
fn a_pool_that_snapshots_have_filled_says_so_and_can_delete_them() {
    with_fuse(|rig| {
        let mut pool = rig.pool_on(&rig.dirs(2), &format!("{SMALL_CHUNKS} --size 24M"));
        fs::write(pool.join("big"), bytes(1, 8 * MIB)).unwrap();
        take(&pool, "s");
        fs::remove_file(pool.join("big")).unwrap();
        wait_until("the space counts as held", || pool.status().snapshot_bytes >= 8 << 20);
        assert_eq!(pool.status().next, None);
        fill(&pool.join("filler"));
        let screen = pool.run("status").ok();
        assert!(screen.contains("1 snapshot, holding 8.0 MiB") && screen.contains("full, and snapshots"), "{screen}");
        assert!(screen.contains(&format!("next    keelfs snapshot delete {} NAME", pool.path.display())), "{screen}");
        let metrics = pool.run("metrics").ok();
        assert!(metrics.lines().any(|line| line.starts_with("keelfs_snapshots{") && line.ends_with(" 1")));

        pool.run("snapshot delete").arg("s").ok();
        assert_eq!(pool.wait_for_work().next, None);
        write_synced(&pool.join("again"), &bytes(2, 6 * MIB)).unwrap();
        pool.assert_sound();
    });
}

#[test]
fn the_schedule_takes_one_for_all_periods_and_only_of_a_pool_that_has_changed() {
    with_fuse(|rig| {
        let mut pool = rig.pool(2, "");
        let scheduled = |pool: &Pool| list(pool).snapshots.into_iter().filter(|one| one.made_by == Maker::Schedule);
        take(&pool, "@GMT-2001.01.01-00.00.00");
        pool.set("snapshot.hourly=1 snapshot.monthly=1");
        // The schedule is looked at when a setting changes, and at each mount.
        pool.remount("");
        assert_eq!(scheduled(&pool).count(), 0);

        fs::write(pool.join("file"), "x").unwrap();
        pool.set("snapshot.daily=1");
        wait_until("a snapshot is taken", || scheduled(&pool).count() > 0);
        let taken = scheduled(&pool).next().unwrap();
        assert!(taken.name.as_str().starts_with("@GMT-2") && taken.path.to_path().join("file").exists(), "{taken:?}");
        pool.set("snapshot.hourly=0 snapshot.daily=0 snapshot.monthly=0");
        pool.remount("");
        assert_eq!(names(&pool), ["@GMT-2001.01.01-00.00.00", taken.name.as_str()]);
        let events = pool.run("events --json").ok();
        assert!(events.lines().all(|line| serde_json::from_str::<Event>(line).unwrap().level != Level::Error));
    });
}

#[test]
fn data_that_only_a_snapshot_has_is_counted_moved_checked_and_extracted() {
    with_fuse(|rig| {
        let mut pool = rig.pool(3, "--copies 1");
        let sample = Sample::write(&pool.join("dir"), 2);
        cmd!("setfattr", "-n", "user.a", "-v", "b", pool.join("dir/big"), pool.join("dir/sub")).ok();
        let (before, old) = (describe(&pool.join("dir")), take(&pool, "s").join("dir"));
        bash(&pool.path, "rm -r dir; echo x > later").ok();
        let disk = holders(&pool.locate(".snapshots/s/dir/big").chunks[0]).remove(0);
        let loss: Loss = pool.run("status").arg("--if-lost").arg(&disk).json();
        assert!(loss.chunks_lost > 0 && loss.files.count > 0, "{loss:?}");
        pool.disk("remove", &disk).arg("--wait").ok();
        unplug(&disk);
        sample.verify(&old);
        pool.source = pool.disks.iter().find(|other| **other != disk).unwrap().clone();
        pool.assert_sound();

        let [now, then] = ["now", "then"].map(|name| rig.root.join(name));
        pool.offline("extract").arg(&then).words("--snapshot t").refused("no snapshot t; it has s");
        assert!(!then.exists());
        assert!(pool.offline("extract").arg(&now).ok().contains("--snapshot"));
        pool.offline("extract").arg(&then).words("--snapshot s").ok();
        assert_eq!([entries(&now), entries(&then)], ["later", "dir"]);
        sample.verify(&then.join("dir"));
        // A directory's size differs between filesystems.
        let files = |all: String| all.lines().filter(|line| !line.contains(" d ")).collect::<Vec<_>>().join("\n");
        assert_eq!(files(describe(&then.join("dir"))), files(before));
    });
}
