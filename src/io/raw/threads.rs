//! Threads that do not share all of the process's state.

use std::cell::Cell;
use std::io;
use std::thread::{Builder, JoinHandle};

thread_local!(static IS_APART: Cell<bool> = const { Cell::new(false) });

/// Runs `work` on a thread that holds none of the process's descriptors but the standard three.
///
/// This is how a daemon may wait on its own mount. If it is killed meanwhile, its other threads take `/dev/fuse` with
/// them, and that ends the wait. An ordinary thread would keep the device open, and wait for ever.
///
/// `work` has to open what it needs and close it again. It must not log, capture a descriptor or return one. Nor may it
/// wake a task, since a worker that is started for that would lack the descriptors too.
pub fn spawn_apart<T: Send + 'static>(
    name: &str,
    work: impl FnOnce() -> T + Send + 'static,
) -> io::Result<JoinHandle<T>> {
    Builder::new().name(name.into()).spawn(move || {
        // SAFETY: the call takes three integers. It closes only this new thread's copies of the descriptors, so every
        // owner elsewhere keeps a valid one, and `work` uses none of them. If it is refused, nothing is closed.
        unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_UNSHARE) };
        IS_APART.set(true);
        work()
    })
}

/// Whether this is a thread from [`spawn_apart`].
pub fn is_apart() -> bool {
    IS_APART.get()
}

/// Gives the calling thread a root and a working directory of its own.
pub fn unshare_directories() -> io::Result<()> {
    // SAFETY: only sharing of descriptors could invalidate anything that Rust owns, and that stays as it is.
    Ok(unsafe { rustix::thread::unshare_unsafe(rustix::thread::UnshareFlags::FS) }?)
}
