//! Real filesystems on loop devices, and the ways in which they fail.

use super::command::{Run, cmd};
use super::{MIB, Rig, drive, wait_until};
use std::fs::{self, File};
use std::path::{Path, PathBuf};

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Ext4,
    Xfs,
    Btrfs,
    /// ext4 on a simulated drive, which takes [`Disk::tell`].
    Simulated,
}

pub struct Disk {
    pub path: PathBuf,
    pub device: PathBuf,
    control: Option<PathBuf>,
    /// The loop device frees itself once it is neither open nor mounted.
    _open: File,
}

impl AsRef<Path> for Disk {
    fn as_ref(&self) -> &Path {
        &self.path
    }
}

impl Rig {
    /// Mounted disks `d0`, `d1` and so on.
    pub fn disks(&self, count: usize, kind: Kind, mib: usize) -> Vec<Disk> {
        (0..count).map(|n| self.disk(&format!("d{n}"), kind, mib)).collect()
    }

    pub fn disk(&self, name: &str, kind: Kind, mib: usize) -> Disk {
        let image = self.root.join(format!("{name}.img"));
        File::create(&image).unwrap().set_len((mib * MIB) as u64).unwrap();
        let drive = (kind == Kind::Simulated).then(|| drive::start(&image));
        let backing = drive.as_ref().map_or(image, |drive| drive.join("disk"));
        let device = PathBuf::from(cmd!("losetup", "--find", "--show", "--direct-io=on", backing).ok().trim());
        let open = File::open(&device).unwrap();
        cmd!("losetup", "--detach", device).ok();
        let mut mkfs = match kind {
            Kind::Xfs => cmd!("mkfs.xfs", "-qfK", device),
            Kind::Btrfs => cmd!("mkfs.btrfs", "-qfK", device),
            _ => cmd!("mkfs.ext4", "-qFm0", "-b4096", "-Elazy_itable_init=0,lazy_journal_init=0,nodiscard", device),
        };
        mkfs.ok();
        let disk = Disk { path: self.dir(name), device, control: drive.map(|dir| dir.join("control")), _open: open };
        disk.mount();
        disk
    }
}

impl Disk {
    pub fn mount(&self) {
        cmd!("mount", "-o", "noatime", self.device, self.path).ok();
    }

    /// Waits out what a killed process still has in flight.
    pub fn unmount(&self) {
        wait_until("the disk is let go", || cmd!("umount", self.path).outcome().status.success());
    }

    pub fn remount(&self) {
        self.unmount();
        self.mount();
    }

    /// Kills the filesystem at once: whatever was not synced is lost, and every later call fails.
    pub fn cut_power(&self) {
        cmd!("xfs_io", "-x", "-c", "shutdown", self.path).ok();
    }

    /// Sends `fail`, `hang`, `heal` or `speed MIB_PER_S SEEK_MS` to a simulated drive.
    pub fn tell(&self, command: &str) {
        eprintln!("{}: {command}", self.path.display());
        fs::write(self.control.as_ref().expect("a simulated drive"), command).unwrap();
    }

    /// The device's directory in sysfs.
    pub fn sysfs(&self) -> PathBuf {
        Path::new("/sys/block").join(self.device.file_name().unwrap())
    }

    /// Bytes that the device has read and written.
    pub fn traffic(&self) -> [u64; 2] {
        let stat = fs::read_to_string(self.sysfs().join("stat")).unwrap();
        [2, 6].map(|field| stat.split_whitespace().nth(field).unwrap().parse::<u64>().unwrap() * 512)
    }
}

/// Leaves an empty mountpoint where a directory that serves as a disk was. Returns where its contents went.
pub fn unplug(dir: &Path) -> PathBuf {
    let away = dir.with_extension("away");
    fs::rename(dir, &away).unwrap();
    fs::create_dir(dir).unwrap();
    away
}

/// Undoes [`unplug`]. Fails if anything was written to the empty mountpoint.
pub fn plug(dir: &Path) {
    fs::rename(dir.with_extension("away"), dir).expect("the bare mountpoint is still empty");
}

pub fn is_mounted(path: &Path) -> bool {
    fs::read_to_string("/proc/self/mounts").unwrap().contains(&format!(" {} ", path.display()))
}

/// Bytes that `df` shows as available.
pub fn available(path: &Path) -> u64 {
    let space = rustix::fs::statvfs(path).unwrap();
    space.f_bavail * space.f_frsize
}
