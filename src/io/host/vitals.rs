//! Whether a filesystem still works, from what the kernel has in memory. Nothing here reaches the drive, which may be
//! asleep.

use super::backing::{DEEPEST, devices_under, entries, is_in_mount_table};
use crate::io::Ailment;
use rustix::fs::{self, Mode, OFlags};
use rustix::io::Errno;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

/// What is remembered of one directory from one look to the next.
#[derive(Default)]
pub struct Vitals {
    /// Keeps the probed file's name and inode in the kernel's caches, so that opening it reads nothing.
    pinned: Option<OwnedFd>,
    /// As last seen in sysfs. In a container there may be no sysfs, and that proves nothing.
    devices: Vec<PathBuf>,
    /// The kernel's name for the directory at the first look.
    first_name: Option<PathBuf>,
}

impl Vitals {
    /// `directory` is expected at `path`, and holds `file`.
    pub fn check(&mut self, directory: BorrowedFd<'_>, path: &Path, file: &str, write: bool) -> Option<Ailment> {
        // A filesystem that has shut down refuses to open any file. After an error, ext4 refuses to open one for
        // writing, though it may not show as read-only.
        let open = |how| fs::openat(directory, file, how | OFlags::CLOEXEC | OFlags::NOFOLLOW, Mode::empty());
        let refusal = open(if write { OFlags::RDWR } else { OFlags::RDONLY }).err();
        self.pinned = open(OFlags::PATH).ok().or(self.pinned.take());

        let devices = devices_under(directory);
        if devices.iter().any(|device| device.join("size").exists()) {
            self.devices = devices;
        }
        let name = std::fs::read_link(format!("/proc/self/fd/{}", directory.as_raw_fd())).ok();
        let has_moved = name.is_some_and(|name| {
            let is_deleted = name.as_os_str().as_encoded_bytes().ends_with(b" (deleted)");
            !is_deleted && *self.first_name.get_or_insert_with(|| name.clone()) != name
        });
        match refusal {
            _ if all_are_gone(&self.devices, DEEPEST) => Some(Ailment::DeviceGone),
            // The last two are a network or FUSE filesystem whose server has gone.
            Some(Errno::IO | Errno::NODEV | Errno::NXIO | Errno::NOTCONN | Errno::STALE) => Some(Ailment::ShutDown),
            Some(Errno::ROFS) => Some(Ailment::ReadOnly),
            // A chroot does not list the mount that it lies in, and a filesystem may have been mounted again.
            _ if (has_moved || !is_in_mount_table(directory)) && !is_at(directory, path) => Some(Ailment::Unmounted),
            _ => None,
        }
    }
}

fn is_at(directory: BorrowedFd<'_>, path: &Path) -> bool {
    let identity = |stat: fs::Stat| (stat.st_dev, stat.st_ino);
    match fs::stat(path) {
        Ok(there) => fs::fstat(directory).map(identity) == Ok(identity(there)),
        // Being short of memory, say, proves nothing.
        Err(error) => !matches!(error, Errno::NOENT | Errno::NOTDIR),
    }
}

/// Before Linux 6.5, a filesystem is not told when its device is removed.
fn is_gone(device: &Path, depth: u32) -> bool {
    let reads = |name: &str, words: &[&str]| {
        std::fs::read_to_string(device.join(name)).is_ok_and(|text| words.contains(&text.trim()))
    };
    // A partition has its drive's state, and outlives the end of a network device.
    let drive = if device.join("partition").exists() { ".." } else { "." };
    matches!(device.join("size").try_exists(), Ok(false))
        || reads(&format!("{drive}/size"), &["0"])
        || reads(&format!("{drive}/device/state"), &["offline", "dead"])
        || (depth > 0 && all_are_gone(&entries(device.join(drive).join("slaves")), depth - 1))
}

/// Whether an array can do without some of its devices is its own affair.
fn all_are_gone(devices: &[PathBuf], depth: u32) -> bool {
    !devices.is_empty() && devices.iter().all(|device| is_gone(device, depth))
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::fs::{create_dir_all, remove_dir_all, write};
    use std::os::unix::fs::symlink;

    #[test]
    fn a_stack_of_devices_is_gone_with_its_last_drive() {
        let sysfs = tempfile::tempdir().unwrap();
        let at = |path: &str| sysfs.path().join(path);
        ["dm-0/slaves", "sda/sda1", "sda/device", "sdb"].iter().for_each(|path| create_dir_all(at(path)).unwrap());
        for file in ["dm-0/size", "sda/size", "sda/sda1/size", "sda/sda1/partition", "sdb/size"] {
            write(at(file), "1\n").unwrap();
        }
        symlink(at("sda/sda1"), at("dm-0/slaves/sda1")).unwrap();
        symlink(at("sdb"), at("dm-0/slaves/sdb")).unwrap();
        let gone = || ["dm-0/slaves/sda1", "sdb", "dm-0"].map(|device| is_gone(&at(device), DEEPEST));

        write(at("sda/device/state"), "running\n").unwrap();
        assert_eq!(gone(), [false, false, false]);
        remove_dir_all(at("sdb")).unwrap();
        assert_eq!(gone(), [false, true, false]);
        write(at("sda/device/state"), "offline\n").unwrap();
        assert_eq!(gone(), [true, true, true]);
    }
}
