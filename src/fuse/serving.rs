//! Running each request as a task.

use crate::fs::{self, Fs};
use crate::io::until;
use crate::report::Traffic;
use event_listener::Event;
use parking_lot::Mutex;
use rustix::io::Errno;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

pub struct Server {
    pub fs: Fs,
    pub traffic: Mutex<Traffic>,
    /// The session's descriptor, to see whether a request is waiting.
    pub device: OnceLock<OwnedFd>,
    running: AtomicUsize,
    refusing: AtomicBool,
    drained: Event,
}

impl Server {
    pub fn new(fs: Fs) -> Arc<Server> {
        let (traffic, device, running, refusing, drained) = Default::default();
        Arc::new(Server { fs, traffic, device, running, refusing, drained })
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
        let task = async move {
            answer(if server.refusing.load(SeqCst) { Err(Errno::NOTCONN) } else { work.await });
            if server.running.fetch_sub(1, SeqCst) == 1 && server.refusing.load(SeqCst) {
                server.drained.notify(usize::MAX);
            }
        };
        self.attend(|| self.fs.pool.workers.run(task));
    }

    /// Does a request's `work`, and lends the thread to the workers until the next request.
    pub fn attend(&self, work: impl FnOnce()) {
        match self.device.get() {
            Some(device) => self.fs.pool.workers.attend(device.as_fd(), work, || self.running.load(SeqCst) == 1),
            None => work(),
        }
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
