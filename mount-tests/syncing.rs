//! The usual ways of making data safe: `sync`, `umount`, signals, and mount options.

use crate::prelude::*;
use std::os::unix::fs::OpenOptionsExt;
use std::process::{Child, Stdio};

/// A program that keeps a file mapped, with dirty pages, until it is dropped.
pub struct Mapper(Child, PathBuf);

impl Mapper {
    /// Makes a sparse file of `len` bytes, and stores the letter `a` in `ranges` of it.
    pub fn dirty(rig: &Rig, path: &Path, len: usize, ranges: &[(usize, usize)]) -> Mapper {
        open(path).set_len(len as u64).unwrap();
        let child = cmd!("xfs_io", path).stdin(Stdio::piped()).daemon();
        let mut mapper = Mapper(child, rig.root.join("done"));
        mapper.run(&format!("mmap -rw 0 {len}"));
        ranges.iter().for_each(|(offset, len)| mapper.run(&format!("mwrite -S 0x61 {offset} {len}")));
        mapper
    }

    pub fn run(&mut self, command: &str) {
        writeln!(self.0.stdin.as_ref().unwrap(), "{command}\nopen -f {}\nfile 0", self.1.display()).unwrap();
        wait_until("the command has run", || fs::remove_file(&self.1).is_ok());
    }
}

impl Drop for Mapper {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

/// Whatever is only in the daemon's memory is lost, as in a power cut.
fn crash(pool: &mut Pool) {
    pool.kill();
    pool.mount("");
}

/// Writes without syncing, runs `secure`, cuts the power, and finds everything.
fn survives_a_power_cut(rig: &Rig, secure: impl FnOnce(&Pool)) {
    let disks = rig.disks(2, Kind::Ext4, 64);
    let mut pool = rig.pool_on(&disks, SMALL_CHUNKS);
    let files = [("tiny", 100), ("packed", 20 * KIB), ("big", 3 * MIB)];
    files.iter().for_each(|(name, len)| fs::write(pool.join(name), bytes(1, *len)).unwrap());
    secure(&pool);
    pool.signal(Signal::KILL);
    disks.iter().for_each(Disk::cut_power);
    pool.reap();
    disks.iter().for_each(Disk::remount);
    pool.mounting("").ok();
    files.iter().for_each(|(name, len)| assert_holds(&pool.join(name), &bytes(1, *len)));
}

fn hears_syncfs() -> bool {
    keelfs::io::kernel_version() >= Some((6, 18))
}

#[test]
fn sync_waits_for_the_pool() {
    with_root(|rig| survives_a_power_cut(rig, |_| rustix::fs::sync()));
}

#[test]
fn umount_waits_for_the_pool() {
    with_root(|rig| {
        survives_a_power_cut(rig, |pool| {
            rustix::mount::unmount(&pool.path, rustix::mount::UnmountFlags::empty()).unwrap()
        })
    });
}

#[test]
fn any_user_can_sync_from_any_namespace() {
    with_root(|rig| {
        fs::copy(KEELFS, rig.root.join("keelfs")).unwrap();
        let script = "unshare --net setpriv --reuid=nobody --regid=nogroup --clear-groups ./keelfs sync pool";
        survives_a_power_cut(rig, |_| drop(bash(&rig.root, script).ok()));
    });
}

#[test]
fn syncs_take_the_dirty_pages_of_mappings() {
    with_root(|rig| {
        let mut pool = rig.pool(2, "");
        for (name, mut sync) in [("command", pool.run("sync")), ("syncfs", cmd!("sync", "-f", pool.path))] {
            if name == "command" || hears_syncfs() {
                let _mapper = Mapper::dirty(rig, &pool.join(name), 8 * MIB, &[(0, 8 * MIB)]);
                sync.ok();
                crash(&mut pool);
                assert_holds(&pool.join(name), &vec![b'a'; 8 * MIB]);
            }
        }
    });
}

/// This kernel may tell the pool of `sync` by itself, so the flush that an older one relies on is sent alone.
#[test]
fn an_old_kernel_gets_a_device_whose_flush_syncs_the_pool() {
    with_root(|rig| {
        let pool = rig.create(&rig.dirs(2), CAPPED);
        let mut daemon = cmd!("setarch", "--uname-2.6", KEELFS, "mount", "-f", pool.source, pool.path).daemon();
        wait_until("the pool answers", || pool.run("status").outcome().status.success());
        let script = "task=$(grep -lx sentinel /proc/$0/task/*/comm); stat -Lc %Hd:%Ld ${task%comm}fd/* | tail -1";
        let number = bash(&rig.root, script).arg(daemon.id().to_string()).ok();
        let name = fs::read_link(format!("/sys/dev/block/{}", number.trim())).unwrap();
        assert!(Path::new("/sys/fs/ext4").join(name.file_name().unwrap()).exists());
        fs::write(pool.join("file"), bytes(1, 9000)).unwrap();
        File::open(Path::new("/dev").join(name.file_name().unwrap())).unwrap().sync_all().unwrap();
        daemon.kill().and_then(|()| daemon.wait()).unwrap();
        pool.mounting("").ok();
        assert_holds(&pool.join("file"), &bytes(1, 9000));
    });
}

#[test]
fn a_hung_disk_does_not_hold_a_sync_for_ever() {
    with_root(|rig| {
        let disks = [rig.disk("d0", Kind::Simulated, 64)];
        let pool = rig.pool_on(&disks, &format!("{SMALL_CHUNKS} --copies 1"));
        pool.set("disk.timeout=1s");
        let file = open(&pool.join("file"));
        file.write_all_at(&bytes(1, MIB), 0).and_then(|()| file.sync_all()).unwrap();
        disks[0].tell("hang");
        file.write_all_at(&bytes(2, 4 * KIB), 0).unwrap();
        pool.run("sync").refused(&pool.path);
        disks[0].tell("heal");
    });
}

#[test]
fn without_a_loop_device_a_pause_starts_the_writing_and_status_says_so() {
    with_root(|rig| {
        let mut pool = rig.pool(2, "");
        let says_so = |pool: &Pool| pool.status().notes.iter().any(|note| note.contains("keelfs sync"));
        assert!(!says_so(&pool));
        cmd!("mount", "--bind", "/dev/null", "/dev/loop-control").ok();
        pool.remount("");
        assert!(says_so(&pool));
        // By itself, a small file is stored only after two seconds. A busy machine may need a few tries to beat that.
        let is_stored_early = |n| {
            fs::write(pool.join(&format!("file{n}")), bytes(n, 9000)).unwrap();
            sleep(1.0);
            crash(&mut pool);
            fs::read(pool.join(&format!("file{n}"))).is_ok_and(|found| found == bytes(n, 9000))
        };
        assert!((0..10).any(is_stored_early));
    });
}

#[test]
fn sigterm_takes_the_dirty_pages_of_mappings() {
    with_fuse(|rig| {
        let mut pool = rig.pool(2, "");
        let _mapper = Mapper::dirty(rig, &pool.join("file"), 16 * MIB, &[(0, 16 * MIB)]);
        pool.signal(Signal::TERM);
        assert!(pool.reap().success());
        pool.mount("");
        assert_holds(&pool.join("file"), &vec![b'a'; 16 * MIB]);
    });
}

#[test]
fn another_namespace_keeps_the_pool_and_is_named() {
    with_root(|rig| {
        let mut pool = rig.pool(2, "");
        let script = "touch ready; read -r; echo kept > pool/file";
        let mut guest = cmd!("unshare", "--mount", "bash", "-c", script);
        let mut guest = guest.current_dir(&rig.root).stdin(Stdio::piped()).daemon();
        wait_until("the guest runs", || rig.root.join("ready").exists());
        let holder = format!("process {}", guest.id());
        pool.run("unmount").refused(&holder);
        cmd!("umount", pool.path).ok();
        pool.run("unmount").refused(&holder);
        pool.mounting("").refused(&holder);
        drop(guest.stdin.take());
        assert!(guest.wait().unwrap().success() && pool.reap().success());
        pool.mount("");
        assert_holds(&pool.join("file"), b"kept\n");

        // A service's sandbox follows the host's unmounts, and holds nothing.
        pool.unmount();
        bash(&rig.root, "mount --bind pool pool; mount --make-shared pool; mkdir pool/inner").ok();
        pool.path.push("inner");
        pool.mount("");
        let mut service = cmd!("unshare", "--mount", "--propagation=slave", "sh", "-c", "rm ready; sleep 999");
        let mut service = service.current_dir(&rig.root).daemon();
        wait_until("the service runs", || !rig.root.join("ready").exists());
        pool.unmount();
        service.kill().and_then(|()| service.wait()).unwrap();
    });
}

#[test]
fn a_killed_daemon_ends_even_as_the_last_of_its_namespace() {
    with_root(|rig| {
        let pool = rig.create(&rig.dirs(2), CAPPED);
        let mut daemon = cmd!("unshare", "--mount", KEELFS, "mount", "-f", pool.source, pool.path).daemon();
        let table = format!("/proc/{}/mounts", daemon.id());
        wait_until("the pool is mounted", || fs::read_to_string(&table).unwrap().contains("fuseblk.keelfs"));
        daemon.kill().unwrap();
        wait_until("the daemon has ended", || daemon.try_wait().unwrap().is_some());
    });
}

#[test]
fn holes_and_blocks_count_the_dirty_pages_of_mappings() {
    with_fuse(|rig| {
        let (pool, stores) = (rig.pool(2, ""), [(0, 8 * KIB), (2 * MIB, 4 * KIB)]);
        let _counted = Mapper::dirty(rig, &pool.join("counted"), 4 * MIB, &stores);
        assert_eq!(fs::metadata(pool.join("counted")).unwrap().blocks() * 512, 12 * KIB as u64);

        use rustix::fs::SeekFrom::{Data, Hole};
        for (n, (from, to)) in [(Data(8 << 10), 2 << 20), (Hole(0), 8 << 10)].into_iter().enumerate() {
            let path = pool.join(&format!("sought{n}"));
            let (file, _mapper) = (open(&path), Mapper::dirty(rig, &path, 4 * MIB, &stores));
            assert_eq!(rustix::fs::seek(&file, from), Ok(to));
            assert_errno(rustix::fs::seek(&file, Data(3 << 20)), libc::ENXIO);
        }
    });
}

#[test]
fn synchronous_mounts_commit_names_and_attributes() {
    with_fuse(|rig| {
        let mut pool = rig.pool(2, "");
        for (options, script, check) in [
            ("dirsync", "mkdir a; touch a/b; mv a/b c", "test -e c -a ! -e a/b"),
            ("sync", "rm c; ln -s a d", "test ! -e c -a -L d"),
            ("sync", "truncate -s 5M e; chmod 604 e", "test $(stat -c %s,%a e) = 5242880,604"),
        ] {
            pool.remount(&format!("-o {options}"));
            bash(&pool.path, script).ok();
            crash(&mut pool);
            bash(&pool.path, check).ok();
        }
    });
}

#[test]
fn what_the_nfs_server_changes_is_committed() {
    with_fuse(|rig| {
        let mut pool = rig.pool(2, "");
        let path = pool.join("made");
        thread::Builder::new().name("nfsd".into()).spawn(|| fs::create_dir(path).unwrap()).unwrap().join().unwrap();
        crash(&mut pool);
        assert!(pool.join("made").is_dir());
    });
}

#[test]
fn a_copy_to_a_synchronous_descriptor_is_durable() {
    with_fuse(|rig| {
        let mut pool = rig.pool(2, "");
        for len in [20 * KIB, 9 * MIB] {
            write_synced(&pool.join("source"), &bytes(1, len)).unwrap();
            let source = open(&pool.join("source"));
            let target =
                File::options().write(true).create_new(true).custom_flags(libc::O_SYNC).open(pool.join("copy"));
            assert_eq!(rustix::fs::copy_file_range(source, None, target.unwrap(), None, len), Ok(len));
            crash(&mut pool);
            assert_holds(&pool.join("copy"), &bytes(1, len));
            fs::remove_file(pool.join("copy")).unwrap();
        }
    });
}

#[test]
fn a_refused_write_is_not_read_back() {
    with_fuse(|rig| {
        let pool = rig.pool_on(&rig.dirs(2), &format!("{SMALL_CHUNKS} --size 20M"));
        let file = open(&pool.join("small"));
        file.write_all_at(&bytes(1, 9000), 0).and_then(|()| file.sync_all()).unwrap();
        for len in [MIB, 8 * KIB] {
            (0..).find(|n| write_synced(&pool.join(&format!("filler{len}-{n}")), &bytes(2, len)).is_err());
        }
        for (offset, len) in [(100, 10), (0, 4 * KIB), (8000, 40 * KIB)] {
            let before = fs::read(pool.join("small")).unwrap();
            let taken = file.write_at(&bytes(3, len), offset).unwrap_or(0);
            assert!(taken < len || len < 40 * KIB, "the pool is not full");
            let cached = fs::read(pool.join("small")).unwrap();
            assert!(taken > 0 || cached == before);
            assert_holds(&pool.join("small"), &cached);
        }
    });
}

#[test]
fn the_daemon_is_an_io_flusher_and_safe_from_the_oom_killer() {
    with_root(|rig| {
        const PF_MEMALLOC_NOIO: u64 = 0x80000;
        let pool = rig.pool(2, "");
        let may =
            rustix::thread::capabilities(None).unwrap().effective.contains(rustix::thread::CapabilitySet::SYS_RESOURCE);
        assert_eq!(fs::read_to_string(pool.process().join("oom_score_adj")).unwrap() == "-1000\n", may);
        for thread in fs::read_dir(pool.process().join("task")).unwrap() {
            let Ok(stat) = fs::read_to_string(thread.unwrap().path().join("stat")) else { continue };
            let flags: u64 = stat.rsplit(") ").next().unwrap().split(' ').nth(6).unwrap().parse().unwrap();
            assert_eq!(flags & PF_MEMALLOC_NOIO != 0, may, "{stat}");
        }
    });
}
