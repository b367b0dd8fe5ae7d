//! The file under a store, with a checksum for each page, since redb does not verify what it reads.
//!
//! Every 1024 pages follow one page of their checksums. redb never overwrites a page that its last commit needs, so a
//! torn write of that page leaves those checksums as they were. Page 0 is rewritten in place and has redb's own.
//!
//! An error returned to redb would stop it for good. So a read that would wait, or that finds damage, unwinds instead,
//! to [`attempt`]. redb holds no lock across a read that unwinding could poison, which is why its version is pinned.

use crate::disk::{Disk, block_sum};
use crate::io::{self, BLOCK, Handle};
use foldhash::HashMap;
use parking_lot::Mutex;
use redb::BackendError;
use std::cell::Cell;
use std::collections::BTreeSet;
use std::io::{ErrorKind, IoSlice};
use std::panic::resume_unwind;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

const PAGE: u64 = BLOCK as u64;
const GROUP: u64 = PAGE / 4;
/// Scattered writes between syncs. One sync of many more could pass for a hung disk.
const SEEKS_PER_SYNC: u32 = 512;
/// Even a read that must not wait can block on a full queue.
const SHORT_QUEUE: usize = 8;

thread_local!(static MAY_WAIT: Cell<bool> = const { Cell::new(true) });

/// Runs a use of a store. Without `may_wait`, it fails with `WouldBlock` rather than ask the disk.
pub fn attempt<T>(may_wait: bool, work: impl FnOnce() -> Result<T, redb::Error>) -> std::io::Result<T> {
    MAY_WAIT.set(may_wait);
    let outcome = io::contain(work);
    MAY_WAIT.set(true);
    match outcome {
        Ok(Ok(value)) => Ok(value),
        Ok(Err(redb::Error::Io(error))) => Err(error),
        Ok(Err(_)) => Err(ErrorKind::InvalidData.into()),
        Err(thrown) => Err(thrown.downcast().map_or_else(|_| ErrorKind::InvalidData.into(), |error| *error)),
    }
}

#[derive(Default)]
struct Sums {
    groups: HashMap<u64, Vec<u8>>,
    unwritten: BTreeSet<u64>,
    next_page: u64,
    seeks: u32,
}

pub struct Pages {
    file: Arc<dyn Handle>,
    disk: Arc<Disk>,
    len: AtomicU64,
    sums: Mutex<Sums>,
    /// Takes the writes of a store that must leave its disk alone: redb writes even to open one after a crash.
    scratch: Option<Mutex<HashMap<u64, Vec<u8>>>>,
    retired: AtomicBool,
}

fn group_position(group: u64) -> u64 {
    group * (GROUP + 1) * PAGE
}

fn position(offset: u64) -> u64 {
    offset + (offset / PAGE / GROUP + 1) * PAGE
}

fn slot(page: u64) -> std::ops::Range<usize> {
    let start = (page % GROUP * 4) as usize;
    start..start + 4
}

/// Cuts a request at page borders: each page's number, and where in the page and in the request its part lies.
fn pages_of(offset: u64, len: usize) -> impl Iterator<Item = (u64, usize, std::ops::Range<usize>)> {
    (offset / PAGE..(offset + len as u64).div_ceil(PAGE)).map(move |page| {
        let start = (page * PAGE).max(offset);
        (page, (start % PAGE) as usize, (start - offset) as usize..len.min(((page + 1) * PAGE - offset) as usize))
    })
}

impl Pages {
    pub fn new(file: Arc<dyn Handle>, disk: Arc<Disk>, read_only: bool) -> std::io::Result<Arc<Pages>> {
        let physical = file.size()? / PAGE;
        let len = AtomicU64::new((physical - physical.div_ceil(GROUP + 1)) * PAGE);
        let scratch = read_only.then(Mutex::default);
        Ok(Arc::new(Pages { file, disk, len, sums: Mutex::default(), scratch, retired: AtomicBool::new(false) }))
    }

    /// Makes every later use fail at once, so that dropping the store waits for no disk.
    pub fn retire(&self) {
        self.retired.store(true, Relaxed);
    }

    pub fn size(&self) -> u64 {
        self.len.load(Relaxed)
    }

    fn in_service(&self) -> std::io::Result<()> {
        if self.retired.load(Relaxed) { Err(ErrorKind::NotFound.into()) } else { Ok(()) }
    }

    fn fetch(&self, into: &mut [u8], position: u64) -> std::io::Result<()> {
        // What the kernel has cached is no sign of life from the disk.
        if (MAY_WAIT.get() || self.disk.load() < SHORT_QUEUE) && self.file.read_cached(into, position) {
            Ok(())
        } else if MAY_WAIT.get() {
            self.file.read(into, position).inspect(|()| self.disk.note_read())
        } else {
            Err(ErrorKind::WouldBlock.into())
        }
    }

    fn with_sums<T>(&self, page: u64, work: impl FnOnce(&mut [u8]) -> T) -> std::io::Result<T> {
        let group = page / GROUP;
        if let Some(sums) = self.sums.lock().groups.get_mut(&group) {
            return Ok(work(&mut sums[slot(page)]));
        }
        let mut stored = vec![0; BLOCK];
        self.fetch(&mut stored, group_position(group))?;
        Ok(work(&mut self.sums.lock().groups.entry(group).or_insert(stored)[slot(page)]))
    }

    fn read(&self, offset: u64, into: &mut [u8]) -> std::io::Result<()> {
        for (page, within, part) in pages_of(offset, into.len()) {
            let into = &mut into[part];
            if let Some(scratch) = &self.scratch
                && let Some(held) = scratch.lock().get(&page)
            {
                into.copy_from_slice(&held[within..][..into.len()]);
                continue;
            }
            self.fetch(into, position(page * PAGE) + within as u64)?;
            if page > 0 && !self.with_sums(page, |sum| *sum == block_sum(into).to_le_bytes())? {
                return Err(ErrorKind::InvalidData.into());
            }
        }
        Ok(())
    }

    fn write(&self, offset: u64, data: &[u8]) -> std::io::Result<()> {
        for (page, within, part) in pages_of(offset, data.len()) {
            let data = &data[part];
            if let Some(scratch) = &self.scratch {
                scratch.lock().entry(page).or_insert_with(|| vec![0; BLOCK])[within..][..data.len()]
                    .copy_from_slice(data);
                continue;
            }
            self.file.write(&mut [IoSlice::new(data)], position(page * PAGE) + within as u64)?;
            if page > 0 {
                self.with_sums(page, |sum| sum.copy_from_slice(&block_sum(data).to_le_bytes()))?;
                let mut sums = self.sums.lock();
                sums.unwritten.insert(page / GROUP);
                sums.seeks += u32::from(std::mem::replace(&mut sums.next_page, page + 1).abs_diff(page) > 16);
                if sums.seeks >= SEEKS_PER_SYNC {
                    drop(sums);
                    self.sync()?;
                }
            }
        }
        Ok(())
    }

    fn sync(&self) -> std::io::Result<()> {
        if self.scratch.is_some() {
            return Ok(());
        }
        let mut sums = self.sums.lock();
        sums.seeks = 0;
        let unwritten = std::mem::take(&mut sums.unwritten);
        let groups: Vec<_> = unwritten.into_iter().map(|group| (group, sums.groups[&group].clone())).collect();
        drop(sums);
        for (group, sums) in groups {
            self.file.write(&mut [IoSlice::new(&sums)], group_position(group))?;
        }
        self.file.sync().inspect(|()| self.disk.note_synced())
    }

    fn resize(&self, len: u64) -> std::io::Result<()> {
        if self.scratch.is_none() {
            self.file.resize(len + (len / PAGE).div_ceil(GROUP) * PAGE)?;
        }
        self.len.store(len, Relaxed);
        Ok(())
    }
}

pub struct Backend(pub Arc<Pages>);

impl std::fmt::Debug for Backend {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "the metadata on {}", self.0.disk.path())
    }
}

impl redb::StorageBackend for Backend {
    fn len(&self) -> Result<u64, BackendError> {
        Ok(self.0.size())
    }

    fn read(&self, offset: u64, into: &mut [u8]) -> Result<(), BackendError> {
        self.0.in_service()?;
        self.0.read(offset, into).map_err(|error| resume_unwind(Box::new(error)))
    }

    fn write(&self, offset: u64, data: &[u8]) -> Result<(), BackendError> {
        Ok(self.0.in_service().and_then(|()| self.0.write(offset, data))?)
    }

    fn sync_data(&self) -> Result<(), BackendError> {
        Ok(self.0.in_service().and_then(|()| self.0.sync())?)
    }

    fn set_len(&self, len: u64) -> Result<(), BackendError> {
        Ok(self.0.in_service().and_then(|()| self.0.resize(len))?)
    }
}
