//! The file under a store, with a checksum for each page, since redb does not verify what it reads.
//!
//! Every 1024 pages follow one page of their checksums. redb never overwrites a page that its last commit needs, so a
//! torn write of that page leaves those checksums as they were. Page 0 is rewritten in place and has redb's own.
//!
//! After its backend has returned one error, redb refuses every later read of the disk. So a read that would wait, or
//! that finds damage, unwinds instead, to [`catch_read_errors`]. That relies on redb holding no lock across a read
//! which unwinding could poison, so its version is pinned.
//!
//! The alternative for reads that would wait is to hand every lookup to a thread, which makes one that is in the cache
//! about eight times slower. Damage would have to unwind even then.

use super::correction::correct;
use super::deferring::{Change, DeferringFile};
use crate::disk::{Disk, block_sum};
use crate::io::{self, BLOCK, Handle};
use bytes::Bytes;
use foldhash::HashMap;
use parking_lot::Mutex;
use redb::BackendError;
use std::cell::Cell;
use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::panic::resume_unwind;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

const PAGE: u64 = BLOCK as u64;
const GROUP: u64 = PAGE / 4;
/// Scattered writes between syncs. One sync of many more could pass for a hung disk.
const SEEKS_PER_SYNC: u32 = 512;
/// The same for pages of any kind, which are kept in memory until they are synced.
const PAGES_PER_SYNC: u32 = 512;
/// Even a read that must not wait can block on a full queue.
const SHORT_QUEUE: usize = 8;

thread_local!(static MAY_WAIT: Cell<bool> = const { Cell::new(true) });

/// Like [`catch_read_errors`], but it fails with `WouldBlock` rather than wait for the disk.
pub fn without_waiting<T>(work: impl FnOnce() -> Result<T, redb::Error>) -> std::io::Result<T> {
    MAY_WAIT.set(false);
    let outcome = catch_read_errors(work);
    MAY_WAIT.set(true);
    outcome
}

/// Runs a use of a store, and turns what a read unwinds with back into an error.
pub fn catch_read_errors<T>(work: impl FnOnce() -> Result<T, redb::Error>) -> std::io::Result<T> {
    match io::contain(work) {
        Ok(Ok(value)) => Ok(value),
        Ok(Err(redb::Error::Io(error))) => Err(error),
        Ok(Err(_)) => Err(ErrorKind::InvalidData.into()),
        Err(thrown) => Err(thrown.downcast().map_or_else(|_| ErrorKind::InvalidData.into(), |error| *error)),
    }
}

#[derive(Debug, thiserror::Error)]
#[error("page {0} fails its checksum")]
pub struct BadPage(u64);

impl BadPage {
    /// The number of the page that an error comes from.
    pub fn behind(error: &std::io::Error) -> Option<u64> {
        error.get_ref()?.downcast_ref().map(|BadPage(page)| *page)
    }
}

#[derive(Default)]
struct Sums {
    groups: HashMap<u64, Vec<u8>>,
    unwritten: BTreeSet<u64>,
    next_page: u64,
    seeks: u32,
    unsynced_pages: u32,
}

pub struct Pages {
    pub file: DeferringFile,
    disk: Arc<Disk>,
    len: AtomicU64,
    sums: Mutex<Sums>,
    written: AtomicU64,
    corrects: AtomicBool,
    retired: AtomicBool,
}

fn group_position(group: u64) -> u64 {
    group * (GROUP + 1) * PAGE
}

fn position(offset: u64) -> u64 {
    offset + (offset / PAGE / GROUP + 1) * PAGE
}

fn slot(sums: &mut [u8], page: u64) -> &mut [u8; 4] {
    &mut sums.as_chunks_mut().0[(page % GROUP) as usize]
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
        let (sums, written, corrects, retired) = Default::default();
        let file = DeferringFile::new(file, disk.clone(), read_only);
        Ok(Arc::new(Pages { file, disk, len, sums, written, corrects, retired }))
    }

    /// Has single flipped bits put right from now on.
    pub fn start_correcting(&self) {
        self.corrects.store(true, Relaxed);
    }

    pub fn is_correcting(&self) -> bool {
        self.corrects.load(Relaxed)
    }

    /// Bytes since it was opened.
    pub fn written(&self) -> u64 {
        self.written.load(Relaxed)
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
        self.file.read(into, position, |into| {
            // What the kernel has cached is no sign of life from the disk.
            if (MAY_WAIT.get() || self.disk.load() < SHORT_QUEUE) && self.file.handle().read_cached(into, position) {
                Ok(())
            } else if MAY_WAIT.get() {
                self.file.handle().read(into, position).inspect(|()| self.disk.note_read())
            } else {
                Err(ErrorKind::WouldBlock.into())
            }
        })
    }

    fn with_sums<T>(&self, page: u64, work: impl FnOnce(&mut [u8; 4]) -> T) -> std::io::Result<T> {
        let group = page / GROUP;
        if let Some(sums) = self.sums.lock().groups.get_mut(&group) {
            return Ok(work(slot(sums, page)));
        }
        let mut stored = vec![0; BLOCK];
        self.fetch(&mut stored, group_position(group))?;
        Ok(work(slot(self.sums.lock().groups.entry(group).or_insert(stored), page)))
    }

    fn read(&self, offset: u64, into: &mut [u8]) -> std::io::Result<()> {
        for (page, within, part) in pages_of(offset, into.len()) {
            let into = &mut into[part];
            self.fetch(into, position(page * PAGE) + within as u64)?;
            if page == 0 {
                continue;
            }
            let sum = self.with_sums(page, |sum| u32::from_le_bytes(*sum))?;
            if block_sum(into) != sum && !(self.is_correcting() && correct(into, sum)) {
                return Err(std::io::Error::new(ErrorKind::InvalidData, BadPage(page)));
            }
        }
        Ok(())
    }

    fn write(&self, offset: u64, data: &[u8]) -> std::io::Result<()> {
        self.written.fetch_add(data.len() as u64, Relaxed);
        for (page, within, part) in pages_of(offset, data.len()) {
            let data = &data[part];
            self.file.change(Change::Write(position(page * PAGE) + within as u64, Bytes::copy_from_slice(data)))?;
            if page > 0 {
                self.with_sums(page, |sum| *sum = block_sum(data).to_le_bytes())?;
                let mut sums = self.sums.lock();
                sums.unwritten.insert(page / GROUP);
                sums.seeks += u32::from(std::mem::replace(&mut sums.next_page, page + 1).abs_diff(page) > 16);
                sums.unsynced_pages += 1;
                if sums.seeks >= SEEKS_PER_SYNC || sums.unsynced_pages >= PAGES_PER_SYNC {
                    drop(sums);
                    self.sync()?;
                }
            }
        }
        Ok(())
    }

    fn sync(&self) -> std::io::Result<()> {
        let mut sums = self.sums.lock();
        (sums.seeks, sums.unsynced_pages) = (0, 0);
        let unwritten = std::mem::take(&mut sums.unwritten);
        let groups: Vec<_> = unwritten.into_iter().map(|group| (group, sums.groups[&group].clone())).collect();
        drop(sums);
        for (group, sums) in groups {
            self.file.change(Change::Write(group_position(group), sums.into()))?;
        }
        self.file.change(Change::Sync)
    }

    fn resize(&self, len: u64) -> std::io::Result<()> {
        self.file.change(Change::Resize(len + (len / PAGE).div_ceil(GROUP) * PAGE))?;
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
        match self.0.read(offset, into) {
            // To unwind from a destructor that an earlier unwinding runs would abort the daemon.
            Err(error) if !std::thread::panicking() => resume_unwind(Box::new(error)),
            read => Ok(read?),
        }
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
