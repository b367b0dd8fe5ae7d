//! Running each request as a task, and keeping the thread ready for the next.

use crate::fs::{self, Fs};
use crate::io::until;
use crate::report::Traffic;
use event_listener::Event;
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

/// Waking a sleeping thread is most of a round trip, and a busy program's next request comes within this.
const LINGER: Duration = Duration::from_micros(60);

pub struct Server {
    pub fs: Fs,
    pub traffic: Mutex<Traffic>,
    /// The session's descriptor, to see whether a request is waiting.
    pub device: OnceLock<OwnedFd>,
    running: AtomicUsize,
    refusing: AtomicBool,
    drained: Event,
    lingering: AtomicBool,
}

impl Server {
    pub fn new(fs: Fs) -> Arc<Server> {
        let (traffic, device, running, refusing, drained, lingering) = Default::default();
        Arc::new(Server { fs, traffic, device, running, refusing, drained, lingering })
    }

    /// Starts `work` here, and has `answer` called wherever it ends.
    pub fn serve<T, F>(
        self: &Arc<Self>,
        work: impl FnOnce(Arc<Server>) -> F,
        answer: impl FnOnce(fs::Result<T>) + Send + 'static,
    ) where
        F: Future<Output = fs::Result<T>> + Send + 'static,
    {
        self.running.fetch_add(1, SeqCst);
        let (server, work) = (self.clone(), work(self.clone()));
        self.fs.pool.workers.run(async move {
            answer(if server.refusing.load(SeqCst) { Err(Errno::NOTCONN) } else { work.await });
            if server.running.fetch_sub(1, SeqCst) == 1 && server.refusing.load(SeqCst) {
                server.drained.notify(usize::MAX);
            }
        });
        self.linger();
    }

    /// Watches for the next request for a moment instead of going to sleep. An idle mount costs nothing.
    pub fn linger(&self) {
        let Some(device) = self.device.get() else { return };
        if self.lingering.swap(true, SeqCst) {
            return;
        }
        let start = Instant::now();
        while poll(&mut [PollFd::new(device, PollFlags::IN)], Some(&Timespec::default())) == Ok(0)
            && start.elapsed() < LINGER
        {
            std::thread::yield_now();
        }
        self.lingering.store(false, SeqCst);
    }

    pub fn count(&self, is_write: bool, bytes: usize, started: Instant) {
        self.traffic.lock().record(is_write, bytes, started.elapsed());
    }

    /// Refuses new requests, and waits for those under way.
    pub async fn drain(&self) {
        self.refusing.store(true, SeqCst);
        until(&self.drained, || self.running.load(SeqCst) == 0).await;
    }
}
