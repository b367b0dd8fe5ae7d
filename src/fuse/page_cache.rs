//! The kernel's cache of the pool's files, which can be ahead of the pool.

use crate::ids::Ino;
use crate::io::{self, Workers, until};
use bytes::Bytes;
use event_listener::Event;
use fuser::{INodeNo, Notifier};
use futures_channel::oneshot;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use std::ffi::OsStr;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::{Duration, Instant};

pub const WHOLE: Range<u64> = 0..u64::MAX;
/// Long enough for the kernel to send the next write of a batch, and for a thread that has read one to count it.
const QUIET: Duration = Duration::from_millis(2);
/// A thread that takes longer to drop a few pages is waiting for a page's lock.
const UNLESS_LOCKED: Duration = Duration::from_millis(20);

pub struct PageCache {
    device: OwnedFd,
    notifier: Notifier,
    workers: Arc<Workers>,
    /// Counts of the requests that write dirty pages back.
    begun: AtomicU64,
    ended: AtomicU64,
    idle: Event,
    is_doubting_names: AtomicBool,
}

impl PageCache {
    pub fn new(device: OwnedFd, notifier: Notifier, workers: Arc<Workers>) -> PageCache {
        PageCache {
            device,
            notifier,
            workers,
            begun: 0.into(),
            ended: 0.into(),
            idle: Event::new(),
            is_doubting_names: false.into(),
        }
    }

    pub fn device(&self) -> BorrowedFd<'_> {
        self.device.as_fd()
    }

    pub fn workers(&self) -> &Arc<Workers> {
        &self.workers
    }

    pub fn begin_write_back(&self) {
        self.begun.fetch_add(1, SeqCst);
    }

    pub fn end_write_back(&self) {
        if self.ended.fetch_add(1, SeqCst) + 1 == self.begun.load(SeqCst) {
            self.idle.notify(usize::MAX);
        }
    }

    /// How many have ended.
    pub fn write_backs(&self) -> u64 {
        self.ended.load(SeqCst)
    }

    /// Has the kernel write back the dirty pages in these ranges, and forget all of them and the files' attributes.
    ///
    /// It must not be awaited for a request whose sender holds the lock of such a page, or is truncating.
    pub async fn evict(&self, ranges: Vec<(Ino, Range<u64>)>) {
        let notifier = self.notifier.clone();
        // It waits for requests, so it takes a thread that may block. It fails only once the mount is gone.
        self.workers
            .compute(move || _ = ranges.into_iter().try_for_each(|(ino, range)| evict(&notifier, ino, range)))
            .await;
    }

    /// It waits for the requests that are under way in these directories.
    pub async fn forget_names(&self, names: Vec<(Ino, Bytes)>) {
        let notifier = self.notifier.clone();
        self.workers.compute(move || forget_names(&notifier, &names)).await;
    }

    pub fn set_doubting_names(&self, is_doubting: bool) {
        self.is_doubting_names.store(is_doubting, SeqCst);
    }

    /// The kernel is about to give these names to the inodes that it believes to be renamed. During a restore that belief
    /// may be old, so it is made to forget them once it has its answer.
    pub fn note_renamed(&self, names: [(Ino, &[u8]); 2]) {
        if self.is_doubting_names.load(SeqCst) {
            let (notifier, names) =
                (self.notifier.clone(), names.map(|(ino, name)| (ino, Bytes::copy_from_slice(name))));
            // Not a worker, which may be the one that has yet to send that answer.
            let _ = std::thread::Builder::new().name("evict".into()).spawn(move || forget_names(&notifier, &names));
        }
    }

    /// It waits for nothing.
    pub fn forget_attributes(&self, ino: Ino) {
        let _ = self.notifier.inval_inode(INodeNo(ino.0), -1, 0);
    }

    /// The kernel copies a write into its cache before it asks, and may leave it there if the answer is no.
    pub async fn evict_refused(&self, ino: Ino, range: Range<u64>, file_size: u64, is_write_back: bool) {
        // The writer keeps a last, partial page locked until it is answered, if that page was not in the cache.
        let border = (range.end - range.end % io::page_size() as u64).max(range.start);
        let (whole, last, notifier) = (range.start..border, border..range.end, self.notifier.clone());
        let ((report_whole, whole_gone), (report_last, last_gone)) = (oneshot::channel(), oneshot::channel());
        // Not a worker, which would hold back the task that it wakes until it had finished.
        let _ = std::thread::Builder::new().name("evict".into()).spawn(move || {
            let _ = report_whole.send(evict(&notifier, ino, whole));
            let _ = report_last.send(evict(&notifier, ino, last));
        });
        // A failed write-back keeps all its pages until it is answered.
        if is_write_back {
            return;
        }
        io::within(100 * UNLESS_LOCKED, whole_gone).await;
        // Nobody can read a locked page, or past the end, so neither has to be outwaited.
        if border < file_size {
            io::within(UNLESS_LOCKED, last_gone).await;
        }
    }

    /// Waits for the writes that the kernel has queued. Older kernels count a page as clean from then on, and wait for
    /// it no more.
    pub async fn await_queued_writes(&self, limit: Duration) {
        let started = Instant::now();
        while !self.is_idle() && started.elapsed() < limit {
            io::within(limit, until(&self.idle, || self.ended.load(SeqCst) == self.begun.load(SeqCst))).await;
            io::sleep(QUIET / 4).await;
        }
    }

    /// The same, and for those that it is about to queue.
    pub async fn await_quiet(&self, limit: Duration) {
        let started = Instant::now();
        while let Some(left) = limit.checked_sub(started.elapsed()) {
            self.await_queued_writes(left).await;
            let begun = self.begun.load(SeqCst);
            io::sleep(QUIET).await;
            if self.begun.load(SeqCst) == begun && self.is_idle() {
                return;
            }
        }
    }

    fn is_idle(&self) -> bool {
        let mut device = [PollFd::new(&self.device, PollFlags::IN)];
        let _ = poll(&mut device, Some(&Timespec::default()));
        device[0].revents() != PollFlags::IN && self.ended.load(SeqCst) == self.begun.load(SeqCst)
    }
}

fn evict(notifier: &Notifier, ino: Ino, range: Range<u64>) -> std::io::Result<()> {
    // To the kernel, a length of 0 means all the rest.
    let len = if range.end > i64::MAX as u64 { 0 } else { range.end.saturating_sub(range.start) };
    if range.is_empty() { Ok(()) } else { notifier.inval_inode(INodeNo(ino.0), range.start as i64, len as i64) }
}

fn forget_names(notifier: &Notifier, names: &[(Ino, Bytes)]) {
    // It fails for a name that the kernel does not have.
    names.iter().for_each(|(directory, name)| _ = notifier.inval_entry(INodeNo(directory.0), OsStr::from_bytes(name)));
}
