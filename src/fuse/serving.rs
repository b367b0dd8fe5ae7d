//! Running each request as a task.

use super::Flags;
use super::commit::{CommitPolicy, Effect};
use super::holes::CachedHoles;
use super::interrupts::Interrupts;
use super::listing::Fills;
use super::mappings::{Device, Mappers};
use super::page_cache::{PageCache, WHOLE};
use super::syncing::{Pauses, sync_everything};
use crate::disk::Outcome;
use crate::fs::{self, Fs};
use crate::io::{self, Cancellation, until};
use crate::report::Traffic;
use event_listener::Event;
use futures_util::future::{Either, select};
use parking_lot::Mutex;
use rustix::io::Errno;
use rustix::mount::MountFlags;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

const SERVING: u8 = 0;
/// Only dirty pages are still taken.
const DRAINING: u8 = 1;
const STOPPED: u8 = 2;
/// How long `df` waits for deleted files to be freed.
const FREEING: Duration = Duration::from_secs(2);

/// A request, as far as serving it is concerned.
#[derive(Clone, Copy)]
pub struct Call {
    pub id: u64,
    pub pid: u32,
    pub effect: Effect,
}

pub struct Server {
    pub fs: Arc<Fs>,
    pub traffic: Mutex<Traffic>,
    pub interrupts: Interrupts,
    pub holes: CachedHoles,
    pub fills: Fills,
    pub mappers: Mappers,
    /// Known once the mount is in the kernel's table.
    pub device: OnceLock<Device>,
    cache: OnceLock<PageCache>,
    /// Only where `sync` cannot be heard.
    pauses: OnceLock<Pauses>,
    commits: CommitPolicy,
    flags: AtomicU32,
    has_synced: AtomicBool,
    running: AtomicUsize,
    phase: AtomicU8,
    drained: Event,
}

impl Server {
    pub fn new(fs: Arc<Fs>, flags: Flags) -> Arc<Server> {
        Arc::new(Server {
            fs,
            traffic: Mutex::default(),
            interrupts: Interrupts::default(),
            holes: CachedHoles::default(),
            fills: Fills::default(),
            mappers: Mappers::default(),
            device: OnceLock::new(),
            cache: OnceLock::new(),
            pauses: OnceLock::new(),
            commits: CommitPolicy::default(),
            flags: flags.0.bits().into(),
            has_synced: false.into(),
            running: 0.into(),
            phase: SERVING.into(),
            drained: Event::new(),
        })
    }

    /// Comes before the first request.
    pub fn connect(&self, cache: PageCache) {
        self.cache.get_or_init(|| cache);
    }

    pub fn cache(&self) -> &PageCache {
        self.cache.get().expect("connected before the first request")
    }

    pub fn flags(&self) -> Flags {
        Flags(MountFlags::from_bits_retain(self.flags.load(SeqCst)))
    }

    pub fn set_flags(&self, flags: Flags) {
        self.flags.store(flags.0.bits(), SeqCst);
    }

    pub fn timeout(&self) -> Duration {
        self.fs.pool.members.shared.settings().timeout
    }

    /// Starts `work` here, and has `answer` called wherever it ends.
    pub fn serve<T: Send, F>(
        self: &Arc<Self>,
        call: Call,
        work: impl FnOnce(Arc<Server>) -> F,
        answer: impl FnOnce(fs::Result<T>) + Send + 'static,
    ) where
        F: Future<Output = fs::Result<T>> + Send + 'static,
    {
        self.begin(call.effect);
        // Boxed, since it takes kilobytes, and the task is moved several times on its way to being run.
        let (server, mut work) = (self.clone(), Box::pin(work(self.clone())));
        let task = async move {
            if server.phase.load(SeqCst) > if call.effect == Effect::WriteBack { DRAINING } else { SERVING } {
                answer(Err(Errno::NOTCONN));
                return server.end(call.effect);
            }
            let (cancellation, work) = (Cancellation::default(), work.as_mut());
            let (work, ending) =
                (pin!(cancellation.run(work)), pin!(server.interrupts.ending(call.id, call.pid, &cancellation)));
            match select(work, ending).await {
                Either::Left((Ok(value), _)) if server.commits.is_due(call.effect, server.flags(), call.pid) => {
                    answer(Box::pin(server.commit(call.effect)).await.map(|()| value));
                    server.end(call.effect);
                }
                Either::Left((outcome, _)) => {
                    answer(outcome);
                    server.end(call.effect);
                }
                Either::Right((errno, work)) => {
                    answer(Err(errno));
                    server.end(call.effect);
                    drop(work.await);
                }
            }
        };
        self.attend(|| self.fs.pool.workers.run(task));
    }

    fn begin(&self, effect: Effect) {
        self.running.fetch_add(1, SeqCst);
        if effect == Effect::WriteBack {
            self.cache().begin_write_back();
        }
    }

    fn end(&self, effect: Effect) {
        if effect == Effect::WriteBack {
            self.cache().end_write_back();
        }
        if let Some(pauses) = self.pauses.get().filter(|_| effect != Effect::Nothing) {
            pauses.note_change();
        }
        if self.running.fetch_sub(1, SeqCst) == 1 && self.phase.load(SeqCst) != SERVING {
            self.drained.notify(usize::MAX);
        }
    }

    async fn commit(&self, effect: Effect) -> fs::Result {
        match effect {
            Effect::Inode(ino) => self.fs.sync(ino, false).await,
            _ => Ok(self.fs.pool.meta.flush_all().await?),
        }
    }

    /// Does a request's `work`, and lends the thread to the workers until the next request.
    pub fn attend(&self, work: impl FnOnce()) {
        self.fs.pool.workers.attend(self.cache().device(), work, || self.running.load(SeqCst) == 1);
    }

    pub fn count(&self, is_write: bool, bytes: usize, started: Instant) {
        self.traffic.lock().record(is_write, bytes, started.elapsed());
    }

    pub async fn sync(&self) -> Outcome {
        if self.phase.load(SeqCst) == STOPPED {
            return Err(crate::disk::Fault::System(Errno::NOTCONN));
        }
        self.has_synced.store(true, SeqCst);
        sync_everything(&self.fs.pool, self.cache(), self.device.get().copied()).await
    }

    /// From now on, starts writing everything back whenever the writers pause.
    pub fn sync_at_pauses(self: &Arc<Self>) {
        self.pauses.get_or_init(Pauses::default);
        let server = self.clone();
        self.fs.pool.workers.spawn(async move {
            let (pool, pauses) = (&server.fs.pool, server.pauses.get_or_init(Pauses::default));
            while pool.stopping.unless_set(pauses.next()).await.is_some() {
                // A failure stays with its file, for that file's next sync to report.
                let _ = pool.files.publisher.sync_all().await;
            }
        });
    }

    pub fn hears_sync(&self) -> bool {
        self.pauses.get().is_none()
    }

    /// After a `sync`, free space has to count what was deleted before it. Waiting here keeps that out of `sync`.
    pub async fn await_freeing(&self) {
        if (self.has_synced.swap(false, SeqCst) || !self.hears_sync()) && !self.fs.pool.is_read_only() {
            let pool = self.fs.pool.clone();
            let free = async move {
                let _ = pool.files.reclaimer.reclaim(Some(Instant::now() + FREEING)).await;
                pool.members.measure().await;
            };
            io::within(FREEING, self.fs.pool.workers.launch(free)).await;
        }
    }

    /// Refuses new requests, takes what the kernel has yet to write, and waits for the requests under way.
    pub async fn drain(&self, is_mounted: bool) {
        // With reads refused, a page that is evicted cannot be dirtied again: the store faults instead.
        self.phase.store(DRAINING, SeqCst);
        let idle = || until(&self.drained, || self.running.load(SeqCst) == 0);
        let take_pages = async {
            if is_mounted {
                self.cache().evict(self.fs.remembered().into_iter().map(|ino| (ino, WHOLE)).collect()).await;
                self.cache().await_quiet(self.timeout()).await;
            }
            idle().await;
        };
        let stuck = async {
            let mut written = None;
            while written.replace(self.cache().write_backs()) != Some(self.cache().write_backs()) {
                io::sleep(self.timeout()).await;
            }
        };
        io::either(take_pages, stuck).await;
        self.phase.store(STOPPED, SeqCst);
        // A thread that is evicting waits for these, and the process could not exit before it.
        self.interrupts.abandon_all();
    }
}
