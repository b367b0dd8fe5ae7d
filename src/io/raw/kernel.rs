//! Which kernel this is.

/// The major and minor version.
pub fn kernel_version() -> Option<(u32, u32)> {
    // SAFETY: the structure is arrays of characters, for which zeros are valid, and `uname` writes only within it.
    let names = unsafe {
        let mut names: libc::utsname = std::mem::zeroed();
        libc::uname(&mut names);
        names
    };
    let release = names.release.map(|letter| letter as u8);
    let release = String::from_utf8_lossy(&release);
    let mut numbers = release.split(|letter: char| !letter.is_ascii_digit()).map(str::parse);
    Some((numbers.next()?.ok()?, numbers.next()?.ok()?))
}

pub fn page_size() -> usize {
    // SAFETY: the call takes an integer and touches none of our memory. With this name it cannot fail.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}
