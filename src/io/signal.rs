//! Small ways for tasks to wait on each other.

use event_listener::Event;
use futures_util::future::{Either, select};
use futures_util::stream::{self, StreamExt};
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};

/// Tells one task that there may be work. Rings that it has not yet heard count as one.
#[derive(Default)]
pub struct Bell {
    rung: AtomicBool,
    event: Event,
}

impl Bell {
    pub fn ring(&self) {
        if !self.rung.swap(true, Ordering::SeqCst) {
            self.event.notify(usize::MAX);
        }
    }

    pub async fn heard(&self) {
        until(&self.event, || self.rung.swap(false, Ordering::SeqCst)).await;
    }
}

/// A flag that is set once, and that any number of tasks can wait for.
#[derive(Debug, Default)]
pub struct Latch {
    is_set: AtomicBool,
    event: Event,
}

impl Latch {
    pub fn set(&self) {
        self.is_set.store(true, Ordering::SeqCst);
        self.event.notify(usize::MAX);
    }

    pub fn is_set(&self) -> bool {
        self.is_set.load(Ordering::SeqCst)
    }

    /// The outcome of `work`, unless the latch is set first.
    pub async fn unless_set<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        if self.is_set() { None } else { either(work, until(&self.event, || self.is_set())).await }
    }
}

/// Returns once `holds` is true, asking again whenever `event` fires.
pub async fn until(event: &Event, mut holds: impl FnMut() -> bool) {
    while !holds() {
        let listener = event.listen();
        if holds() {
            return;
        }
        listener.await;
    }
}

/// The outcome of `work`, or `None` if `interruption` ends first.
pub async fn either<T>(work: impl Future<Output = T>, interruption: impl Future<Output = ()>) -> Option<T> {
    match select(pin!(work), pin!(interruption)).await {
        Either::Left((outcome, _)) => Some(outcome),
        Either::Right(_) => None,
    }
}

/// Runs every task to its end, `at_once` at a time, and gives the first failure.
pub async fn finish_all<E>(
    tasks: impl IntoIterator<Item: Future<Output = Result<(), E>>>,
    at_once: usize,
) -> Result<(), E> {
    stream::iter(tasks).buffer_unordered(at_once).fold(Ok(()), |all, one| async move { all.and(one) }).await
}
