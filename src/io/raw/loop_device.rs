//! Loop devices.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::path::PathBuf;

const LOOP_CONFIGURE: libc::Ioctl = 0x4C0A;
const LOOP_CTL_GET_FREE: libc::Ioctl = 0x4C82;
const LO_FLAGS_AUTOCLEAR: u32 = 4;
/// Another program may take a free device before it is configured.
const ATTEMPTS: usize = 64;

/// The kernel's `struct loop_config`, with the fields that stay zero run together.
#[repr(C, align(8))]
struct Config {
    fd: u32,
    before_flags: [u32; 14],
    flags: u32,
    after_flags: [u32; 60],
}

const _: () = assert!(size_of::<Config>() == 304 && std::mem::offset_of!(Config, flags) == 60);

/// It frees itself once it is neither open nor mounted, so a crash leaves none behind.
pub struct LoopDevice {
    pub path: PathBuf,
    pub file: File,
}

impl LoopDevice {
    pub fn attach(backing: BorrowedFd<'_>) -> io::Result<LoopDevice> {
        let control = File::open("/dev/loop-control")?;
        let fd = backing.as_raw_fd() as u32;
        let config = Config { fd, before_flags: [0; _], flags: LO_FLAGS_AUTOCLEAR, after_flags: [0; _] };
        for _ in 0..ATTEMPTS {
            // SAFETY: the descriptor is open, and this request takes no argument.
            let number = checked(unsafe { libc::ioctl(control.as_raw_fd(), LOOP_CTL_GET_FREE, 0) })?;
            let path = PathBuf::from(format!("/dev/loop{number}"));
            let file = File::options().read(true).write(true).open(&path)?;
            // SAFETY: both descriptors are open, and the kernel only reads `config`, which has the size that it expects.
            match checked(unsafe { libc::ioctl(file.as_raw_fd(), LOOP_CONFIGURE, &raw const config) }) {
                Err(error) if error.kind() == io::ErrorKind::ResourceBusy => {}
                configured => return configured.map(|_| LoopDevice { path, file }),
            }
        }
        Err(io::ErrorKind::ResourceBusy.into())
    }
}

fn checked(result: libc::c_int) -> io::Result<libc::c_int> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}
