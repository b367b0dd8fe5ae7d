//! Lets code that may panic on damaged input run without taking the daemon down.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};

thread_local!(static CONTAINED: Cell<bool> = const { Cell::new(false) });

pub fn contain<T>(work: impl FnOnce() -> T) -> std::thread::Result<T> {
    let outer = CONTAINED.replace(true);
    let outcome = catch_unwind(AssertUnwindSafe(work));
    CONTAINED.set(outer);
    outcome
}

/// Whether a panic on this thread is about to be caught by [`contain`].
pub fn panic_is_contained() -> bool {
    CONTAINED.get()
}
