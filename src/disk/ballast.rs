//! A file that takes room on a disk so that nobody else can, and gives it up when the pool's own writes lack it.
//!
//! `statvfs` says what was free a moment ago, and on btrfs not even that. Room is promised only out of this file.

use crate::io::{Access, BLOCK, Buffer, Handle, Volume};
use crate::units::MIB;
use std::io::{ErrorKind, IoSlice, Result};
use std::sync::Arc;

pub(super) const FILE: &str = "ballast";

/// Every call may block.
#[derive(Default)]
pub(super) struct Ballast {
    /// The bytes that it takes, once it has been looked at.
    size: Option<u64>,
}

fn open(folder: &dyn Volume, create: bool) -> Result<Arc<dyn Handle>> {
    folder.open(FILE, Access { write: true, create, direct: true })
}

/// For filesystems that allocate nothing ahead of a write. Zeros would not do, since many of those compress.
fn write_noise(file: &dyn Handle, from: u64, to: u64) -> Result<()> {
    let (mut noise, mut random) = (Buffer::new(MIB as usize), fastrand::Rng::new());
    for offset in (from..to).step_by(noise.len()) {
        let noise = &mut noise[..MIB.min(to - offset) as usize];
        random.fill(noise);
        file.write(&mut [IoSlice::new(noise)], offset)?;
    }
    file.sync()
}

impl Ballast {
    /// Changes nothing. A file that is missing, or has holes, holds only what it has allocated.
    pub fn size(&mut self, folder: &dyn Volume) -> Result<u64> {
        let file = match folder.open(FILE, Access::default()) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(*self.size.insert(0)),
            file => file?,
        };
        let len = file.size()? / BLOCK as u64 * BLOCK as u64;
        if self.size != Some(len) {
            self.size = Some(if file.allocated()? >= len { len } else { 0 });
        }
        Ok(self.size.unwrap_or(0))
    }

    /// Grows to `most` bytes, or if the disk lacks room for that, to `least`. Returns its size, which may be neither.
    pub fn grow(&mut self, folder: &dyn Volume, least: u64, most: u64) -> Result<u64> {
        let size = self.size(folder)?;
        for target in [most, least].map(|target| target.next_multiple_of(BLOCK as u64)) {
            match self.extend(folder, size, target) {
                Err(error) if matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded) => {}
                grown => return grown,
            }
        }
        Ok(size)
    }

    fn extend(&mut self, folder: &dyn Volume, size: u64, target: u64) -> Result<u64> {
        if target <= size {
            return Ok(size);
        }
        let file = open(folder, true)?;
        let taken = match file.allocate(size, target - size) {
            Err(error) if error.kind() != ErrorKind::Unsupported => Err(error),
            Ok(()) if file.allocated()? >= target => Ok(()),
            _ => write_noise(&*file, size, target),
        };
        // What a failed attempt did get would be lost to the pool and its neighbours alike.
        taken.inspect_err(|_| _ = file.resize(size)).map(|()| *self.size.insert(target))
    }

    /// Gives up to `bytes` back to the filesystem, and keeps at least `floor`. Returns its size before and after.
    pub fn release(&mut self, folder: &dyn Volume, bytes: u64, floor: u64) -> Result<(u64, u64)> {
        let size = self.size(folder)?;
        let target = size.saturating_sub(bytes).max(floor).next_multiple_of(BLOCK as u64).min(size);
        if target < size {
            open(folder, false)?.resize(target)?;
            self.size = Some(target);
        }
        Ok((size, target))
    }
}
