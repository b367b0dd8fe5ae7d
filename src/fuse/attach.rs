//! Making the mount itself.
//!
//! The kernel has `umount` and `syncfs` wait only for a FUSE filesystem on a block device. So where it may, a pool is
//! mounted as `fuseblk`, on a loop device that is never read or written.

use super::MountOptions;
use crate::io::{BLOCK, LoopDevice, unshare_directories};
use fuser::MountOption;
use rustix::fs::{CWD, FileType, MemfdFlags, Mode, OFlags, memfd_create, mknodat};
use rustix::mount::{FsMountFlags, FsOpenFlags, MountAttrFlags, MountFlags, fsconfig_create, fsmount, fsopen};
use rustix::process::{chroot, fchdir, getgid, getuid};
use std::ffi::CString;
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

pub struct Attached {
    pub device: OwnedFd,
    pub is_on_block_device: bool,
}

pub fn open_device() -> io::Result<OwnedFd> {
    Ok(File::options().read(true).write(true).open("/dev/fuse")?.into())
}

/// `None` if this process may not mount by itself.
pub fn directly(mountpoint: &Path, options: &MountOptions) -> io::Result<Option<Attached>> {
    let device = open_device()?;
    let mut data = format!("fd={},rootmode=40000,user_id={},group_id={}", device.as_raw_fd(), getuid(), getgid());
    data.push_str(if options.allow_other { ",default_permissions,allow_other" } else { ",default_permissions" });
    data.extend(options.security.iter().map(|option| format!(",{option}")));
    let (data, flags) = (CString::new(data)?, options.flags.0);
    let mount =
        |source: &Path, target: &Path, kind: &str| Ok(rustix::mount::mount(source, target, kind, flags, &*data)?);
    let name = Path::new(&options.name);
    let on_block_device = placeholder().and_then(|placeholder| {
        let mount = |source: &Path, target: &Path| mount(source, target, "fuseblk.keelfs");
        under_name(&placeholder, name, mountpoint, mount).or_else(|_| mount(&placeholder.path, mountpoint))
    });
    match on_block_device {
        Ok(()) => return Ok(Some(Attached { device, is_on_block_device: true })),
        Err(error) => log::debug!("cannot mount on a loop device: {error}"),
    }
    match mount(name, mountpoint, "fuse.keelfs") {
        Err(error) if error.raw_os_error() == Some(libc::EPERM) => Ok(None),
        mounted => mounted.map(|()| Some(Attached { device, is_on_block_device: false })),
    }
}

fn placeholder() -> io::Result<LoopDevice> {
    let backing = File::from(memfd_create("keelfs", MemfdFlags::CLOEXEC)?);
    backing.set_len(BLOCK as u64)?;
    LoopDevice::attach(backing.as_fd())
}

/// Calls `mount` with a source that is spelled `name` and leads to `device`.
///
/// The table of mounts keeps that spelling, and `mount -a`, `df` and `findmnt` know a pool by it. The path exists only
/// in a scratch filesystem that nothing but one thread ever sees.
fn under_name(
    device: &LoopDevice,
    name: &Path,
    mountpoint: &Path,
    mount: impl FnOnce(&Path, &Path) -> io::Result<()> + Send,
) -> io::Result<()> {
    let work = || {
        let scratch = fsopen("tmpfs", FsOpenFlags::FSOPEN_CLOEXEC)?;
        fsconfig_create(&scratch)?;
        let scratch = fsmount(&scratch, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::empty())?;
        let [root, target] = [Path::new("/"), mountpoint]
            .map(|path| rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()));
        unshare_directories()?;
        fchdir(&scratch)?;
        chroot(".")?;
        name.parent().map_or(Ok(()), fs::create_dir_all)?;
        mknodat(CWD, name, FileType::BlockDevice, Mode::RUSR | Mode::WUSR, device.file.metadata()?.rdev())?;
        // Whichever of the root and the working directory the name does not need leads to the mountpoint.
        if name.is_absolute() {
            fchdir(target?)?;
            return mount(name, Path::new("."));
        }
        fchdir(root?)?;
        chroot(".")?;
        fchdir(&scratch)?;
        mount(name, mountpoint)
    };
    std::thread::scope(|scope| {
        std::thread::Builder::new().spawn_scoped(scope, work)?.join().expect("a panic ends the process")
    })
}

/// The options as fusermount3 takes them. It refuses words that it does not know, so none is given without need.
pub fn for_fusermount(options: &MountOptions) -> Vec<MountOption> {
    let differences = [
        (MountFlags::RDONLY, true, MountOption::RO),
        (MountFlags::NOSUID, false, MountOption::Suid),
        (MountFlags::NODEV, false, MountOption::Dev),
        (MountFlags::NOEXEC, true, MountOption::NoExec),
        (MountFlags::SYNCHRONOUS, true, MountOption::Sync),
        (MountFlags::DIRSYNC, true, MountOption::DirSync),
        (MountFlags::NOATIME, true, MountOption::NoAtime),
        (MountFlags::NOSYMFOLLOW, true, MountOption::CUSTOM("nosymfollow".into())),
    ];
    let always = [
        MountOption::FSName(options.name.clone()),
        MountOption::Subtype("keelfs".into()),
        MountOption::DefaultPermissions,
    ];
    let asked = differences.into_iter().filter(|(flag, is_set, _)| options.flags.has(*flag) == *is_set);
    let security = options.security.iter().cloned().map(MountOption::CUSTOM);
    always.into_iter().chain(asked.map(|(.., option)| option)).chain(security).collect()
}
