//! Shared mappings of the pool's files. The kernel tells nothing of them, or of the pages that they have dirtied.

use super::process::process_ids;
use crate::ids::Ino;
use crate::io::{Workers, spawn_apart};
use foldhash::HashSet;

use parking_lot::Mutex;
use std::collections::VecDeque;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// Each takes a descriptor.
const PROCESSES_KEPT: usize = 8;
const MEMORY: Duration = Duration::from_secs(1);

/// A filesystem's major and minor number.
pub type Device = (u32, u32);

/// A writable shared mapping.
#[derive(Debug, PartialEq)]
struct Mapping {
    addresses: (u64, u64),
    ino: Ino,
    path: PathBuf,
}

impl Mapping {
    /// Reads a line of `/proc/PID/maps`.
    fn parse(line: &[u8], device: Device) -> Option<Mapping> {
        let mut fields = line.splitn(6, |byte| *byte == b' ');
        let mut next = || str::from_utf8(fields.next()?).ok();
        let pair = |text: &str, separator| {
            let (first, second) = text.split_once(separator)?;
            u64::from_str_radix(first, 16).ok().zip(u64::from_str_radix(second, 16).ok())
        };
        let (addresses, [_, b'w', _, b's']) = (next()?, next()?.as_bytes()) else { return None };
        let (_offset, filesystem, ino) = (next()?, pair(next()?, ':')?, Ino(next()?.parse().ok()?));
        let path = OsStr::from_bytes(fields.next()?.trim_ascii_start()).into();
        (filesystem == (device.0.into(), device.1.into())).then_some(Mapping {
            addresses: pair(addresses, '-')?,
            ino,
            path,
        })
    }

    fn of(pid: u32, device: Device) -> Vec<Mapping> {
        let maps = fs::read(format!("/proc/{pid}/maps")).unwrap_or_default();
        maps.split(|byte| *byte == b'\n').filter_map(|line| Mapping::parse(line, device)).collect()
    }

    /// Root can open the mapping itself. Anyone else goes by its name, which may lead elsewhere by now.
    fn open(&self, pid: u32, device: Device) -> Option<File> {
        let (start, end) = self.addresses;
        [format!("/proc/{pid}/map_files/{start:x}-{end:x}").into(), self.path.clone()].iter().find_map(|path| {
            let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path).ok()?;
            let flags = rustix::fs::AtFlags::EMPTY_PATH | rustix::fs::AtFlags::STATX_DONT_SYNC;
            let found = rustix::fs::statx(&file, "", flags, rustix::fs::StatxFlags::INO).ok()?;
            (((found.stx_dev_major, found.stx_dev_minor), Ino(found.stx_ino)) == (device, self.ino)).then_some(file)
        })
    }
}

/// Syncs every file that is mapped for writing, which leaves its pages in the cache. Returns those that it cannot open.
pub async fn sync_mapped_files(device: Device, workers: &Arc<Workers>) -> io::Result<Vec<Ino>> {
    let sync = move || {
        let (mut seen, mut closed, mut synced) = (HashSet::default(), Vec::new(), Ok(()));
        for pid in process_ids() {
            for mapping in Mapping::of(pid, device).into_iter().filter(|mapping| seen.insert(mapping.ino)) {
                match mapping.open(pid, device) {
                    Some(file) => synced = synced.and(file.sync_data()),
                    None => closed.push(mapping.ino),
                }
            }
        }
        synced.map(|()| closed)
    };
    workers.compute(move || spawn_apart("mappings", sync)?.join().expect("a panic aborts")).await
}

/// Processes that had no mapping when they were last looked at.
///
/// Reading a process's mappings costs more than a request, and `tar` sets a time for every file. So they are read again
/// only when its size has changed.
#[derive(Default)]
pub struct Mappers(Mutex<VecDeque<Unmapped>>);

struct Unmapped {
    pid: u32,
    statm: File,
    size: Size,
    since: Instant,
}

/// Pages of address space, and how many of them are private data.
type Size = (u64, u64);

fn size(statm: &File) -> Option<Size> {
    let mut text = [0; 160];
    let len = statm.read_at(&mut text, 0).ok()?;
    let mut numbers = str::from_utf8(&text[..len]).ok()?.split(' ').map(str::parse);
    Some((numbers.next()?.ok()?, numbers.nth(4)?.ok()?))
}

impl Mappers {
    /// The files that a process has mapped for writing.
    pub async fn mapped_by(&self, pid: u32, device: Device, workers: &Arc<Workers>) -> Vec<Ino> {
        let is_unchanged = |known: &Unmapped| known.since.elapsed() < MEMORY && size(&known.statm) == Some(known.size);
        if self.0.lock().iter().any(|known| known.pid == pid && is_unchanged(known)) {
            return Vec::new();
        }
        let Ok(statm) = File::open(format!("/proc/{pid}/statm")) else { return Vec::new() };
        let Some(size) = size(&statm) else { return Vec::new() };
        // It may wait for a thread of that process which waits for us.
        let mappings = Box::pin(workers.compute(move || Mapping::of(pid, device))).await;
        let mut known = self.0.lock();
        known.retain(|known| known.pid != pid);
        known.truncate(PROCESSES_KEPT - 1);
        if mappings.is_empty() {
            known.push_front(Unmapped { pid, statm, size, since: Instant::now() });
        }
        mappings.into_iter().map(|mapping| mapping.ino).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_writable_shared_mappings_of_one_filesystem_count() {
        let parse = |rights, device| {
            Mapping::parse(
                format!("00400000-00402000 {rights} 00001000 {device} 42      /pool/a b").as_bytes(),
                (7, 26),
            )
        };
        let mapping = Mapping { addresses: (0x400000, 0x402000), ino: Ino(42), path: "/pool/a b".into() };
        assert_eq!(parse("rw-s", "07:1a"), Some(mapping));
        assert_eq!([parse("rw-p", "07:1a"), parse("r--s", "07:1a"), parse("rw-s", "07:26")], [None, None, None]);
    }
}
