//! Outside test suites and real programs, judged by their own means while chunks move.

use crate::prelude::*;
use crate::subject::while_chunks_move;
use rustix::fs::SeekFrom;
use rustix::io::Errno;

const TOOLS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/target/tools/bin");
const CONFIG: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/mount-tests/config");
const SOURCES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/mount-tests");

#[test]
fn pjdfstest() {
    while_chunks_move(|rig, dir| {
        let mut suite = cmd!(format!("{TOOLS}/pjdfstest"), "-c", format!("{CONFIG}/pjdfstest.toml"));
        let outcome = suite.arg("-p").arg(dir).arg("-s").arg(rig.dir("other")).outcome();
        let remarks: Vec<_> = outcome.stdout.lines().filter(|line| !line.ends_with(" ok")).collect();
        let passed = outcome.stdout.lines().count() - remarks.len();
        // Of ext4's 385 it skips the one on the most links, since the C library knows no such limit for FUSE.
        assert!(outcome.status.success() && passed >= 384, "{}\n{}", remarks.join("\n"), outcome.stderr);
    });
}

#[test]
fn fsx() {
    while_chunks_move(|rig, dir| {
        let (config, seed) = (format!("{CONFIG}/fsx.toml"), fastrand::u32(..).to_string());
        cmd!(format!("{TOOLS}/fsx"), "-N2500", "-S", seed, "-f", config, "-P", rig.root, dir.join("fsx")).ok();
    });
}

#[test]
fn fio_verifies_under_each_engine() {
    while_chunks_move(|_, dir| {
        for engine in ["psync", "psync --direct=1", "libaio --direct=1 --iodepth=16", "io_uring --iodepth=16", "mmap"] {
            fio_verify(dir, &format!("--numjobs=2 --ioengine={engine}"));
        }
    });
}

#[test]
fn git_clones_packs_and_checks() {
    let script = r#"
        export GIT_CONFIG_GLOBAL=/dev/null
        git init -q origin
        cp -r "$0" origin/sources
        for n in 1 2 3; do
            head -c 700K /dev/urandom > origin/blob
            git -C origin add .
            git -C origin -c user.name=test -c user.email=test@localhost commit -qm "$n"
        done
        git clone -q origin linked
        git clone -q --no-local origin packed
        for repository in origin linked packed; do
            git -C $repository gc -q
            git -C $repository fsck --strict
            git -C $repository status --porcelain
        done"#;
    while_chunks_move(|_, dir| assert_eq!(bash(dir, script).arg(SOURCES).ok(), ""));
}

#[test]
fn sqlite_commits_in_both_journal_modes() {
    let script = r#"
        sqlite3 $0.db "pragma journal_mode=$0; create table t(n integer primary key, b)"
        commits() { yes 'insert into t(b) values(randomblob(20000));' | sed 40q | sqlite3 -cmd '.timeout 60000' $0.db; }
        set +o pipefail
        commits & commits
        wait $!
        sqlite3 $0.db 'delete from t where n % 2; vacuum; pragma integrity_check; select count(*) from t'"#;
    while_chunks_move(|_, dir| {
        for mode in ["delete", "wal"] {
            assert_eq!(bash(dir, script).arg(mode).ok(), format!("{mode}\nok\n40\n"));
        }
    });
}

/// A tree with one of everything that an archiver must keep.
fn varied_tree(rig: &Rig) -> PathBuf {
    let tree = rig.dir("tree");
    Sample::write(&tree, 2);
    let script = r#"
        cp -r "$0" sources
        ln big sub/hard; ln -s ../odd sub/soft; mkfifo fifo; mknod null c 1 3
        truncate -s 9M sparse; echo end >> sparse
        touch $'new\nline\xff'; touch -d '1999-12-31 23:59:59.123456789' odd
        chown 12:34 odd; chmod 4751 odd
        setfattr -n user.colour -v teal big
        setfacl -m u:12:rw big; setfacl -dm g:34:rx sub"#;
    bash(&tree, script).arg(SOURCES).ok();
    tree
}

#[test]
fn rsync_finds_nothing_to_do_the_second_time() {
    let script = r#"rsync -aHAX "$0/" copy; rsync -aHAX --checksum --itemize-changes --delete "$0/" copy"#;
    while_chunks_move(|rig, dir| assert_eq!(bash(dir, script).arg(varied_tree(rig)).ok(), ""));
}

#[test]
fn tar_finds_no_difference_after_unpacking() {
    let script = r#"
        mkdir copy
        tar --acls --xattrs --sparse --format=posix -cf tree.tar -C "$0" .
        tar --acls --xattrs -xpf tree.tar -C copy
        tar --compare -f tree.tar -C copy"#;
    while_chunks_move(|rig, dir| assert_eq!(bash(dir, script).arg(varied_tree(rig)).ok(), ""));
}

#[test]
fn cargo_builds_a_program_that_runs() {
    let script = r#"cargo new -q --vcs none hello; cd hello; cargo run -q --offline --target-dir target"#;
    while_chunks_move(|_, dir| assert_eq!(bash(dir, script).ok(), "Hello, world!\n"));
}

#[test]
fn fsx_with_clones() {
    with_fuse(|rig| {
        let mut pool = rig.pool_on(&rig.dirs(3), &format!("--chunk-size 64K {CAPPED}"));
        fsx_seeking_holes(rig, &pool, || ());
        assert!(fs::read_to_string(pool.disks[0].join(".keelfs/label.0")).unwrap().contains("clones"));
        pool.assert_sound();
    });
}

#[test]
fn fsx_with_clones_and_snapshots() {
    with_fuse(|rig| {
        let (mut pool, mut taken) = (rig.pool_on(&rig.dirs(3), &format!("--chunk-size 64K {CAPPED}")), Vec::new());
        fsx_seeking_holes(rig, &pool, || {
            let path = pool.run("snapshot create").json::<Snapshot>().path.to_path().join("fsx");
            taken.push((fs::read(&path).unwrap(), path));
        });
        pool.unmount();
        pool.mount("");
        taken.iter().for_each(|(contents, path)| assert_holds(path, contents));
        pool.assert_sound();
    });
}

/// Runs fsx with clones, while this thread seeks holes and data in its file, and now and then does `also`.
fn fsx_seeking_holes(rig: &Rig, pool: &Pool, mut also: impl FnMut()) {
    let (config, seed) = (format!("{CONFIG}/fsx-clones.toml"), fastrand::u32(..).to_string());
    let file = File::create(pool.join("fsx")).unwrap();
    let mut fsx = cmd!(format!("{TOOLS}/fsx"), "-N2000", "-S", seed, "-f", config, "-P", rig.root, pool.join("fsx"));
    thread::scope(|scope| {
        let fsx = scope.spawn(|| fsx.ok());
        while !fsx.is_finished() {
            for offset in std::iter::repeat_with(|| fastrand::u64(..256 << 10)).take(20) {
                for place in [SeekFrom::Hole(offset), SeekFrom::Data(offset)] {
                    let found = rustix::fs::seek(&file, place);
                    assert!(found.map_or_else(|errno| errno == Errno::NXIO, |at| at >= offset), "{found:?}");
                }
                thread::sleep(std::time::Duration::from_millis(10));
            }
            also();
        }
    });
}
