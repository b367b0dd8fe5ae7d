//! What lies underneath a disk: a drive that it shares, the root filesystem, large sectors.

use crate::prelude::*;

/// Two subvolumes, `a` and `b`, of one btrfs.
fn subvolumes(rig: &Rig) -> (Disk, [PathBuf; 2]) {
    let drive = rig.disk("drive", Kind::Btrfs, 256);
    bash(&drive.path, "btrfs -q subvolume create a; btrfs -q subvolume create b").ok();
    let paths = ["a", "b"].map(|name| drive.path.join(name));
    (drive, paths)
}

/// A loop device that frees itself once the file is closed and nothing is mounted.
fn loop_device(rig: &Rig, mib: usize, options: &str) -> (String, File) {
    let image = rig.root.join("loop.img");
    File::create(&image).unwrap().set_len((mib * MIB) as u64).unwrap();
    let device = cmd!("losetup", "--find", "--show", image).words(options).ok().trim().to_owned();
    let open = File::open(&device).unwrap();
    cmd!("losetup", "--detach", device).ok();
    (device, open)
}

#[track_caller]
fn assert_each_chunk_has_a_copy_on(pool: &Pool, disk: &Disk) {
    for chunk in pool.locate("big").chunks {
        assert!(chunk.disks.len() == 2 && holders(&chunk).contains(&disk.path), "{chunk:?}");
    }
}

#[test]
fn partitions_of_one_drive_never_hold_both_copies() {
    with_root(|rig| {
        let ((device, _open), other) = (loop_device(rig, 130, "--partscan"), rig.disk("other", Kind::Ext4, 128));
        let partitions = [1, 2].map(|n| {
            let (path, start) = (rig.dir(&format!("p{n}")), 2048 + (n - 1) * 131_072);
            let script =
                format!("addpart {device} {n} {start} 131072; mkfs.ext4 -qF {device}p{n}; mount {device}p{n} p{n}");
            bash(&rig.root, &script).ok();
            path
        });
        let message = keelfs("create").args(&partitions).refused(&partitions[1]);
        assert!(message.contains(&format!("share a drive ({})", &device[5..])), "{message}");

        let pool = rig.pool_on(&[&partitions[0], &partitions[1], &other.path], SMALL_CHUNKS);
        Sample::write(&pool.path, 4);
        assert!(pool.wait_for_work().notes.concat().contains("share a drive"));
        assert_each_chunk_has_a_copy_on(&pool, &other);
        pool.disk("remove", &other).refused("share a drive");
    });
}

#[test]
fn subvolumes_share_their_drive_and_its_room_whatever_groups_they_are_given() {
    with_root(|rig| {
        let ((drive, [a, b]), other) = (subvolumes(rig), rig.disk("other", Kind::Ext4, 512));
        let named = [(&a, "left"), (&b, "right")].map(|(path, group)| format!("{}@{group}", path.display()));
        keelfs("create").args(&named).refused("share a drive");
        let pool = rig.pool_on(&[&a, &b, &other.path], SMALL_CHUNKS);
        Sample::write(&pool.path, 4);
        assert_each_chunk_has_a_copy_on(&pool, &other);
        assert!(pool.wait_for_work().available < 256 * MIB as u64 && available(&drive.path) > 0);
    });
}

#[test]
fn a_pool_that_turns_out_to_be_on_one_drive_says_so_and_is_put_right_by_a_new_disk() {
    with_root(|rig| {
        let ((_drive, [a, b]), disks) = (subvolumes(rig), rig.disks(2, Kind::Ext4, 128));
        let mut pool = rig.pool_on(&disks, SMALL_CHUNKS);
        Sample::write(&pool.path, 2);
        pool.unmount();
        for (disk, subvolume) in disks.iter().zip([&a, &b]) {
            cmd!("mv", disk.path.join(".keelfs"), subvolume).ok();
        }
        pool.source = format!("{}:{}", a.display(), b.display()).into();
        pool.mount("");
        let sample = Sample::write(&pool.path, 4);
        pool.run("wait").refused("isolation groups");
        let status = pool.status();
        assert_eq!((status.health, status.chunks_at_risk), (Health::Degraded, status.chunks));
        assert!(status.notes.concat().contains("share a drive") && status.next.unwrap().contains("disk add"));
        // Two copies on one drive are still better than one.
        assert!(pool.locate("big").chunks.iter().all(|chunk| chunk.disks.len() == 2));

        pool.disk("add --wait", &disks[0]).ok();
        pool.wait_for_work();
        assert_each_chunk_has_a_copy_on(&pool, &disks[0]);
        sample.verify(&pool.path);
    });
}

#[test]
fn a_bare_mountpoint_on_the_root_filesystem_needs_a_size_of_its_own() {
    with_root(|rig| {
        let (disks, bare) = (rig.disks(2, Kind::Ext4, 128), rig.dir("bare"));
        let is_on_root = fs::metadata(&bare).unwrap().dev() == fs::metadata("/").unwrap().dev();
        let on_root = tempfile::tempdir_in(if is_on_root { &rig.root } else { Path::new("/") }).unwrap();
        cmd!("mount", "--bind", on_root.path(), bare).ok();
        keelfs("create").args([&disks[0].path, &bare]).refused("root filesystem");
        let pool = rig.pool_on(&disks, "--size 100M");
        pool.disk("add", &bare).refused("root filesystem");
        assert!(pool.disk("replace", &disks[0]).arg(&bare).refused(&bare).contains("--size"));
        assert!(!bare.join(".keelfs").exists());
        pool.disk("add --size 100M --dry-run", &bare).ok();
    });
}

#[test]
fn a_disk_with_sectors_larger_than_a_block_serves() {
    with_root(|rig| {
        // Linux allows sectors larger than a page from 6.15.
        let size = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap();
        let version: Vec<u32> = size.split(['.', '-']).take(2).map(|part| part.parse().unwrap()).collect();
        let sector = if version >= vec![6, 15] { 16_384 } else { 4096 };
        let ((device, _open), large) = (loop_device(rig, 320, &format!("--sector-size {sector}")), rig.dir("large"));
        bash(&rig.root, &format!("mkfs.xfs -qfK -b size={sector} {device}; mount {device} large")).ok();
        let mut pool = rig.pool_on(&[large], "--chunk-size 256K --copies 1");
        let sample = Sample::write(&pool.path, 2);
        pool.remount("");
        sample.verify(&pool.path);
        pool.assert_sound();
    });
}

#[test]
fn a_disk_that_cannot_be_had_is_refused_with_safe_advice() {
    with_root(|rig| {
        let pool = rig.create(&rig.dirs(2), CAPPED);
        let message = keelfs("create").words(CAPPED).args(&pool.disks).refused(&pool.disks[0]);
        assert!(message.contains("keelfs disk remove") && !message.contains("delete"), "{message}");
        let program = rig.root.join("keelfs");
        fs::copy(KEELFS, &program).unwrap();
        let message = as_nobody(program).arg("check").arg(&pool.source).refused("permission denied");
        assert!(message.contains("sudo") && !message.contains("not a keelfs disk"), "{message}");
    });
}

#[test]
fn a_replacement_at_the_same_path_is_not_called_safe_to_unplug() {
    with_fuse(|rig| {
        let mut pool = rig.pool(3, "");
        Sample::write(&pool.path, 1);
        pool.unmount();
        unplug(&pool.disks[2]);
        pool.mount("");
        let said = pool.disk("replace --wait", &pool.disks[2]).arg(&pool.disks[2]).ok();
        assert!(said.ends_with("keep it plugged in\n") && !said.contains("safe to unplug"), "{said}");

        let removal: Change = pool.disk("remove --dry-run", &pool.disks[0]).json();
        assert!(removal.notes.concat().contains("not erased"), "{removal:#?}");
    });
}
