//! Answering a request before its work is done: because its sender was told to stop, or because the daemon is stopping.

use super::process::is_told_to_stop;
use crate::io::{self, Cancellation, until};
use event_listener::Event;
use parking_lot::Mutex;
use rustix::io::Errno;
use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

/// A request that ends within this is never interrupted, since programs do not expect that of a disk.
const PATIENCE: Duration = Duration::from_millis(500);
/// For a sender whose signal cannot be seen, and may be no more than a timer's.
const PATIENCE_WITH_STRANGERS: Duration = Duration::from_secs(5);
/// Each needs to be kept only until its request's task has woken.
const REMEMBERED: usize = 1024;

#[derive(Default)]
pub struct Interrupts {
    requests: Mutex<VecDeque<u64>>,
    abandoned: AtomicBool,
    news: Event,
}

impl Interrupts {
    /// The sender of a request has got a signal. The kernel says so only once.
    pub fn interrupt(&self, request: u64) {
        let mut requests = self.requests.lock();
        requests.truncate(REMEMBERED);
        requests.push_front(request);
        drop(requests);
        self.news.notify(usize::MAX);
    }

    /// Ends every wait, now and later.
    pub fn abandon_all(&self) {
        self.abandoned.store(true, SeqCst);
        self.news.notify(usize::MAX);
    }

    /// Returns when a request is to be answered with an error, and no longer waited for.
    pub async fn ending(&self, request: u64, pid: u32, cancellation: &Cancellation) -> Errno {
        let is_abandoned = || self.abandoned.load(SeqCst);
        until(&self.news, || is_abandoned() || self.requests.lock().contains(&request)).await;
        let mut waited = Duration::ZERO;
        while Box::pin(io::within(PATIENCE, until(&self.news, is_abandoned))).await.is_none() {
            waited += PATIENCE;
            if is_told_to_stop(pid).unwrap_or(waited >= PATIENCE_WITH_STRANGERS) && cancellation.cancel() {
                return Errno::INTR;
            }
        }
        cancellation.cancel();
        Errno::NOTCONN
    }
}
