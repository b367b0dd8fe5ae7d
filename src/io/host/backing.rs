//! What lies underneath a directory: its filesystem, and the drives that hold that. Asks only /proc and /sys, so it
//! needs no root and wakes no drive.

use super::Backing;
use rustix::fs::{fstat, major, makedev, minor, stat};
use std::collections::BTreeSet;
use std::fs;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::path::{Path, PathBuf};

/// Block devices are never stacked this deep.
pub(super) const DEEPEST: u32 = 32;

/// A line of `/proc/self/mountinfo`.
struct Mount {
    device: u64,
    kind: String,
    source: String,
}

impl Backing {
    pub(super) fn of(directory: BorrowedFd<'_>) -> Backing {
        let Some(mount) = Mount::holding(directory) else { return Backing::default() };
        let root = fs::File::open("/").ok().and_then(|root| Mount::holding(root.as_fd()));
        Backing {
            filesystem: Some(mount.device),
            is_root: root.is_some_and(|root| root.device == mount.device),
            drives: Sysfs("/sys".into()).drives_of(&mount),
        }
    }
}

/// The directories in sysfs of the devices that a directory's filesystem was made on.
pub(super) fn devices_under(directory: BorrowedFd<'_>) -> Vec<PathBuf> {
    Mount::holding(directory).map(|mount| Sysfs("/sys".into()).devices_of(&mount)).unwrap_or_default()
}

pub(super) fn is_in_mount_table(directory: BorrowedFd<'_>) -> bool {
    Mount::listed(directory).is_some()
}

impl Mount {
    fn listed(directory: BorrowedFd<'_>) -> Option<Mount> {
        let info = fs::read_to_string(format!("/proc/self/fdinfo/{}", directory.as_raw_fd())).ok()?;
        let id = info.lines().find_map(|line| line.strip_prefix("mnt_id:"))?.trim();
        let table = fs::read("/proc/self/mountinfo").ok()?;
        String::from_utf8_lossy(&table).lines().find_map(|line| Mount::parse(line, id))
    }

    fn holding(directory: BorrowedFd<'_>) -> Option<Mount> {
        // In a chroot, the table lacks the mount that the root lies in.
        Mount::listed(directory)
            .or_else(|| Some(Mount { device: fstat(directory).ok()?.st_dev, kind: "".into(), source: "".into() }))
    }

    fn parse(line: &str, wanted: &str) -> Option<Mount> {
        let [id, _, device, .., "-", kind, source, _] = line.split(' ').collect::<Vec<_>>()[..] else { return None };
        let (major, minor) = device.split_once(':').filter(|_| id == wanted)?;
        Some(Mount {
            device: makedev(major.parse().ok()?, minor.parse().ok()?),
            kind: kind.into(),
            source: source.into(),
        })
    }
}

struct Sysfs(PathBuf);

pub(super) fn entries(directory: PathBuf) -> Vec<PathBuf> {
    fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path()).collect()
}

impl Sysfs {
    fn drives_of(&self, mount: &Mount) -> BTreeSet<String> {
        // ZFS tells only its own tools what a pool is made of, but its datasets surely share that.
        if mount.kind == "zfs" {
            return mount.source.split('/').take(1).map(|pool| format!("ZFS pool {pool}")).collect();
        }
        let mut drives = BTreeSet::new();
        self.devices_of(mount).iter().for_each(|device| descend(device, DEEPEST, &mut drives));
        drives
    }

    fn devices_of(&self, mount: &Mount) -> Vec<PathBuf> {
        if major(mount.device) != 0 {
            return vec![self.numbered(mount.device)];
        }
        // A filesystem that can span devices has a number of its own. bcachefs lists them all as its source.
        mount.source.split(':').filter_map(|node| self.named(node)).flat_map(|one| self.fellows(one)).collect()
    }

    fn numbered(&self, device: u64) -> PathBuf {
        self.0.join(format!("dev/block/{}:{}", major(device), minor(device)))
    }

    fn named(&self, node: &str) -> Option<PathBuf> {
        // A container may lack the device's node.
        let by_name = self.0.join("class/block").join(node.strip_prefix("/dev/")?);
        if by_name.exists() { Some(by_name) } else { Some(self.numbered(stat(node).ok()?.st_rdev)) }
    }

    /// All devices of the btrfs that `device` is in, or else itself.
    fn fellows(&self, device: PathBuf) -> Vec<PathBuf> {
        let real = device.canonicalize().ok();
        let mut filesystems = entries(self.0.join("fs/btrfs")).into_iter().map(|btrfs| entries(btrfs.join("devices")));
        let has_it = |devices: &Vec<PathBuf>| devices.iter().any(|other| other.canonicalize().ok() == real);
        filesystems.find(has_it).unwrap_or(vec![device])
    }
}

/// Follows partitions, device-mapper and md down to the drives. A loop device counts as one.
fn descend(device: &Path, depth: u32, drives: &mut BTreeSet<String>) {
    let (Ok(mut device), Some(depth)) = (device.canonicalize(), depth.checked_sub(1)) else { return };
    if device.join("partition").exists() {
        device.pop();
    }
    let mut below = entries(device.join("slaves"));
    // Many drives may share one cache, whose death loses nothing unless it holds writes back.
    if fs::read_to_string(device.join("bcache/cache_mode")).is_ok_and(|mode| !mode.contains("[writeback]")) {
        below.retain(|slave| !slave.join("bcache/set").exists());
    }
    if below.is_empty() {
        drives.extend(device.file_name().map(|name| name.to_string_lossy().into_owned()));
    }
    below.iter().for_each(|slave| descend(slave, depth, drives));
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::os::unix::fs::symlink;

    #[test]
    fn every_kind_of_stack_leads_to_its_drives() {
        let scratch = tempfile::tempdir().unwrap();
        let at = |path: &str| {
            let path = scratch.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            path
        };
        let link = |from: &str, device: &str| {
            fs::create_dir_all(at(&format!("devices/{device}"))).unwrap();
            symlink(at(&format!("devices/{device}")), at(from)).unwrap();
        };
        for partition in ["sda/sda1", "sdb/sdb1", "md0/md0p1"] {
            fs::write(at(&format!("devices/{partition}/partition")), "1").unwrap();
        }
        fs::write(at("devices/bcache0/bcache/cache_mode"), "[writethrough] writeback").unwrap();
        fs::write(at("devices/ssd/bcache/set"), "").unwrap();
        let links = [
            ("dev/block/8:1", "sda/sda1"),
            ("dev/block/7:0", "loop0"),
            ("dev/block/253:0", "dm-0"),
            ("devices/dm-0/slaves/md0p1", "md0/md0p1"),
            ("devices/md0/slaves/sda1", "sda/sda1"),
            ("devices/md0/slaves/sdb1", "sdb/sdb1"),
            ("class/block/sdc", "sdc"),
            ("fs/btrfs/uuid/devices/sdc", "sdc"),
            ("fs/btrfs/uuid/devices/sdb1", "sdb/sdb1"),
            ("dev/block/252:0", "bcache0"),
            ("devices/bcache0/slaves/sdd", "sdd"),
            ("devices/bcache0/slaves/ssd", "ssd"),
        ];
        links.into_iter().for_each(|(from, device)| link(from, device));

        let drives = |device: &str, kind_and_source: &str| {
            let mount = Mount::parse(&format!("9 1 {device} / /mnt rw shared:1 - {kind_and_source} rw"), "9").unwrap();
            Vec::from_iter(Sysfs(scratch.path().into()).drives_of(&mount)).join(" ")
        };
        assert_eq!(drives("8:1", "ext4 /dev/sda1"), "sda");
        assert_eq!(drives("7:0", "xfs /dev/loop0"), "loop0");
        assert_eq!(drives("253:0", "ext4 /dev/mapper/crypt"), "sda sdb");
        assert_eq!(drives("0:40", "btrfs /dev/sdc"), "sdb sdc");
        assert_eq!(drives("252:0", "ext4 /dev/bcache0"), "sdd");
        assert_eq!(drives("0:41", "zfs tank/a"), "ZFS pool tank");
        assert_eq!(drives("0:42", "nfs4 host:/export"), "");
    }
}
