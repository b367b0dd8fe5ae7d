//! A time limit for calls that a hung filesystem would never let return.

use std::time::Duration;

const LIMIT: Duration = Duration::from_secs(3);

/// Runs `call` on a thread of its own, and leaves it behind if it takes too long.
pub fn unless_hung<T: Send + 'static>(call: impl FnOnce() -> T + Send + 'static) -> Option<T> {
    let (sender, receiver) = crossbeam_channel::bounded(1);
    std::thread::spawn(move || sender.send(call()));
    receiver.recv_timeout(LIMIT).ok()
}
