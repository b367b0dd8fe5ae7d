//! Lets the thread that takes requests be a worker between them.
//!
//! Waking a thread costs as much as a fast disk takes for a small read. So that thread drives a ring of its own for
//! such reads, and watches for the next request for a moment before it sleeps. An idle pool still costs nothing.

use super::raw::ring::Ring;
use super::{Payload, Priority, Transfer, Workers, sleep};
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use std::cell::RefCell;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

/// Longer reads go to the workers, so that their checksums are computed beside the next request.
const SMALL_READ: usize = 64 << 10;
/// A busy program's next request comes within this of its answer.
const AFTER_ANSWER: Duration = Duration::from_micros(60);
/// A fast disk answers within this.
const FOR_ANSWER: Duration = Duration::from_micros(400);
/// Reads that may wait in the ring while further requests are taken, to be submitted together.
const BATCH: usize = 8;
/// The thread may not come back, if another takes the request that it left for. The ring is then driven this often.
const NEGLECT: Duration = Duration::from_millis(3);

thread_local!(static OFFERED: RefCell<Option<Vec<Transfer>>> = const { RefCell::new(None) });

#[derive(Default)]
pub(super) struct SharedRing {
    pub ring: Option<Ring>,
    /// `Some` while a task looks after the ring, with whether a thread has been here since it last looked.
    visited: Option<bool>,
}

pub(super) type Attendance = Mutex<SharedRing>;

/// Gives a transfer back unless this thread will drive it.
pub(super) fn offer(transfer: Transfer) -> Option<Transfer> {
    let suits = matches!(&transfer.payload, Payload::Read(buffer) if buffer.len() <= SMALL_READ)
        && transfer.priority == Priority::Foreground;
    OFFERED.with_borrow_mut(|offered| match offered {
        Some(offered) if suits => {
            offered.push(transfer);
            None
        }
        _ => Some(transfer),
    })
}

impl Workers {
    /// Runs `work`, and returns when `requests` is readable or nothing is left to wait for. `is_awaited` tells whether
    /// a lone request is being served elsewhere, whose sender will soon have another.
    pub fn attend(self: &Arc<Self>, requests: BorrowedFd<'_>, work: impl FnOnce(), is_awaited: impl Fn() -> bool) {
        let shared = self.attendance.try_lock();
        OFFERED.set(shared.as_ref().and_then(|shared| shared.ring.as_ref()).map(|_| Vec::new()));
        work();
        // One watching thread is enough. A second would take a core from the programs that they serve.
        let Some(mut shared) = shared.or_else(|| self.attendance.try_lock()) else { return };
        let (started, mut last_answer) = (Instant::now(), Instant::now());
        loop {
            let (answered, mut ring) =
                (self.turn(shared.ring.as_mut()), shared.ring.as_mut().filter(|ring| !ring.is_idle()));
            if poll(&mut [PollFd::new(&requests, PollFlags::IN)], Some(&Timespec::default())) != Ok(0) {
                ring.iter_mut().for_each(|ring| ring.submit_if(BATCH));
                break;
            }
            let now = Instant::now();
            if answered || (now - started < FOR_ANSWER && (ring.is_some() || is_awaited())) {
                last_answer = now;
            }
            ring.iter_mut().for_each(|ring| ring.submit());
            match ring {
                _ if now - last_answer < AFTER_ANSWER => std::thread::yield_now(),
                Some(ring) => {
                    _ = poll(&mut [requests, ring.as_fd()].each_ref().map(|fd| PollFd::new(fd, PollFlags::IN)), None)
                }
                None => break,
            }
        }
        OFFERED.take();
        if shared.ring.as_ref().is_some_and(|ring| !ring.is_idle()) && shared.visited.replace(true).is_none() {
            self.spawn(self.clone().drive_neglected_ring());
        }
    }

    /// Finishes the reads that have ended, and queues those that were offered. Returns whether any had ended.
    fn turn(self: &Arc<Self>, ring: Option<&mut Ring>) -> bool {
        let Some(ring) = ring else { return false };
        let mut answered = false;
        while let Some((transfer, moved)) = ring.reap(None) {
            self.finish(transfer, moved);
            answered = true;
        }
        for transfer in OFFERED.with_borrow_mut(|offered| offered.as_mut().map(std::mem::take)).unwrap_or_default() {
            if ring.has_room() { ring.push(transfer) } else { self.queue(transfer) }
        }
        answered
    }

    async fn drive_neglected_ring(self: Arc<Self>) {
        loop {
            sleep(NEGLECT).await;
            let Some(mut shared) = self.attendance.try_lock() else { continue };
            if shared.visited.replace(false) == Some(false) {
                shared.ring.iter_mut().for_each(Ring::submit);
                self.turn(shared.ring.as_mut());
                if shared.ring.as_ref().is_none_or(Ring::is_idle) {
                    shared.visited = None;
                    return;
                }
            }
        }
    }
}
