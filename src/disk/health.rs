//! Telling when a disk is slow, hung or damaged.

use super::device::State;
use super::flow::Silence;
use super::{Disk, Fault, Lane, Outcome, label};
use crate::io::{self, Access, BLOCK, Buffer, Volume, until};
use futures_util::future::BoxFuture;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// After this long without an answer, reads try another copy too.
const SLOW: Duration = Duration::from_millis(600);
const WATCH_INTERVAL: Duration = Duration::from_millis(200);

/// How a disk is doing, best first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Condition {
    Good,
    /// Has not answered for a moment; it may be spinning up.
    Slow,
    Damaged,
    Hung,
    Absent,
}

impl Condition {
    /// Whether new data should go there.
    pub fn is_writable(self) -> bool {
        self <= Condition::Slow
    }

    /// Whether it is worth asking at all.
    pub fn is_reachable(self) -> bool {
        self <= Condition::Damaged
    }
}

impl Disk {
    pub fn condition(&self) -> Condition {
        match &*self.state.lock() {
            State { folder: None, .. } => Condition::Absent,
            State { hung: true, .. } => Condition::Hung,
            State { damaged: true, .. } => Condition::Damaged,
            State { slow: true, .. } => Condition::Slow,
            _ => Condition::Good,
        }
    }

    pub fn is_damaged(&self) -> bool {
        self.state.lock().damaged
    }

    /// How long it has been hung, or absent.
    pub fn out_for(&self) -> Duration {
        self.state.lock().out_since.elapsed()
    }

    pub fn io_errors(&self) -> u64 {
        self.state.lock().errors
    }

    /// Clears the record of a disk that is still attached.
    pub fn pardon(&self) {
        let mut state = self.state.lock();
        state.damaged = false;
        state.recent_errors.clear();
        self.announce();
    }

    /// Tells the watch that a long call has just had a sync answered by the device.
    pub fn note_synced(&self) {
        self.state.lock().flow.progress(true, Instant::now());
    }

    /// The same for a read, which says nothing of whether the disk takes writes.
    pub fn note_read(&self) {
        self.state.lock().flow.progress(false, Instant::now());
    }

    pub(super) fn announce(&self) {
        self.condition_changed.notify(usize::MAX);
        self.shared.news.ring();
    }

    pub(super) fn blame(&self, fault: Fault) {
        if fault == Fault::NoSpace {
            self.ledger.lock().note_full();
        }
        if !fault.blames_disk() {
            return;
        }
        let (settings, mut state) = (self.shared.settings(), self.state.lock());
        state.errors += 1;
        if !state.damaged {
            log::warn!("disk {}: {fault}", state.path);
            state.recent_errors.retain(|error| error.elapsed() < settings.error_window);
            state.recent_errors.push_back(Instant::now());
            if state.recent_errors.len() > settings.error_limit.into() {
                drop(state);
                self.condemn();
            }
        }
    }

    /// Marks it damaged. It is still read where no other copy is left.
    pub fn condemn(&self) {
        let mut state = self.state.lock();
        if !std::mem::replace(&mut state.damaged, true) {
            log::error!("disk {} is damaged; `keelfs status` says what to do", state.path);
            self.announce();
        }
    }

    /// Returns once the disk has gone without answering for a moment, or with `for_good`, for the whole timeout.
    pub async fn stalls(&self, for_good: bool) {
        until(&self.condition_changed, || {
            let state = self.state.lock();
            state.hung || (state.slow && !for_good)
        })
        .await;
    }

    pub async fn unless_hung<T>(&self, work: impl Future<Output = Outcome<T>>) -> Outcome<T> {
        io::either(work, self.stalls(true)).await.unwrap_or(Err(Fault::Hung))
    }

    pub(super) async fn watch(self: Arc<Self>) {
        loop {
            io::sleep(WATCH_INTERVAL).await;
            let (timeout, mut state) = (self.shared.settings().timeout, self.state.lock());
            let Silence { total, partial: stalled, with_idle } = state.flow.silence(Instant::now());
            if state.slow != (total > SLOW) {
                state.slow = !state.slow;
                self.condition_changed.notify(usize::MAX);
            }
            if stalled > timeout && !std::mem::replace(&mut state.hung, true) {
                log::error!("disk {} has not answered for {} s; going on without it", state.path, stalled.as_secs());
                state.out_since = Instant::now();
                self.announce();
            }
            if with_idle > timeout / 2 && stalled.is_zero() {
                self.shared.workers.spawn(self.clone().ask_for_a_sign_of_life());
            }
            if state.flow.load() == 0 {
                state.watched = false;
                return;
            }
        }
    }

    /// A request in the idle class may only be starved. One that cannot be tells that from a hang.
    fn ask_for_a_sign_of_life(self: Arc<Self>) -> BoxFuture<'static, ()> {
        let access = Access { direct: true, ..Access::default() };
        let read = move |folder: &dyn Volume| folder.open(label::FILES[0], access)?.read(&mut Buffer::new(BLOCK), 0);
        Box::pin(async move {
            let _ = self.commit(Lane::Foreground, read).await;
        })
    }
}
