//! The lock that lets only one command or job at a time change the pool's disks or settings.

use async_lock::{Mutex, MutexGuard};

/// Held from the checks of a change until it is recorded, so that the checks stay true.
#[derive(Default)]
pub struct CommandLock(Mutex<()>);

/// Shows that the [`CommandLock`] is held.
pub struct Commanding<'a> {
    _guard: MutexGuard<'a, ()>,
}

impl CommandLock {
    pub async fn lock(&self) -> Commanding<'_> {
        Commanding { _guard: self.0.lock().await }
    }
}
