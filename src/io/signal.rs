//! Small ways for tasks to wait on each other.

use event_listener::Event;
use futures_util::future::{Either, select};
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
