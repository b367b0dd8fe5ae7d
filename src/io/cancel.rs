//! Calling off a request that has changed nothing yet.
//!
//! A task is never dropped halfway. One that was called off runs on to its [`begin_change`], and fails there.

use rustix::io::Errno;
use std::cell::Cell;
use std::pin::Pin;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

const WAITING: u8 = 0;
const CHANGING: u8 = 1;
const CANCELLED: u8 = 2;

// The stage of the work that this thread is polling. Other work cannot be called off.
thread_local!(static STAGE: Cell<u8> = const { Cell::new(CHANGING) });

/// Belongs to one task, which both runs the work and calls it off.
#[derive(Default)]
pub struct Cancellation(AtomicU8);

impl Cancellation {
    pub fn run<F: Future>(&self, mut work: Pin<&mut F>) -> impl Future<Output = F::Output> {
        std::future::poll_fn(move |context| {
            let outer = STAGE.replace(self.0.load(Relaxed));
            let progress = work.as_mut().poll(context);
            self.0.store(STAGE.replace(outer), Relaxed);
            progress
        })
    }

    /// Returns whether that was in time.
    pub fn cancel(&self) -> bool {
        self.0.compare_exchange(WAITING, CANCELLED, Relaxed, Relaxed) != Err(CHANGING)
    }
}

/// Comes after a request's waits and before its first effect.
pub fn begin_change() -> Result<(), Errno> {
    if STAGE.get() == CANCELLED {
        return Err(Errno::INTR);
    }
    STAGE.set(CHANGING);
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use futures_util::FutureExt;
    use std::pin::pin;

    #[test]
    fn of_cancelling_and_changing_the_first_wins() {
        let change = |cancellation: &Cancellation| cancellation.run(pin!(async { begin_change() })).now_or_never();
        let (early, late) = (Cancellation::default(), Cancellation::default());
        assert!(early.cancel());
        assert_eq!(change(&early), Some(Err(Errno::INTR)));
        assert_eq!(change(&late), Some(Ok(())));
        assert!(!late.cancel());
        assert_eq!(begin_change(), Ok(()));
    }
}
