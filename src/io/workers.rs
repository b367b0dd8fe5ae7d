//! The one worker pool, for foreground and background alike.
//!
//! Work is written as tasks, which never block. A task starts on the thread that has the request, so a cache hit needs
//! no hand-over, and goes on wherever its I/O ends. Reads and writes go to workers that own a ring each. Calls that a
//! ring cannot make go to threads that come and go with demand; each disk limits how many of those it can hold.

use super::attend::{self, Attendance};
use super::raw::ring::Ring;
use super::{Priority, Transfer};
use crate::report::IoMode;
use async_task::Runnable;
use crossbeam_channel::{Receiver, Sender, unbounded};
use futures_channel::oneshot;
use rustix::event::{EventfdFlags, eventfd};
use std::cell::RefCell;
use std::collections::VecDeque;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicIsize, Ordering::SeqCst, fence};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

const CALLER_IDLE_LIMIT: Duration = Duration::from_secs(10);
/// Transfers that may queue behind a worker that is awake before another is woken.
const BACKLOG: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Backend {
    Threads(IoMode),
    /// No threads: I/O happens where it is asked for, and tasks run in [`Workers::block_on`], in a repeatable order.
    Inline,
}

type Call = Box<dyn FnOnce() + Send>;

struct Queue<T>(Sender<T>, Receiver<T>);

impl<T> Queue<T> {
    fn new() -> Queue<T> {
        let (sender, receiver) = unbounded();
        Queue(sender, receiver)
    }

    fn push(&self, item: T) {
        let _ = self.0.send(item);
    }
}

struct Sleeper {
    asleep: AtomicBool,
    /// Its ring has no room, so it takes nothing from the queues however long it is awake.
    full: AtomicBool,
    doorbell: OwnedFd,
}

pub struct Workers {
    inline: bool,
    foreground: Queue<Transfer>,
    background: Queue<Transfer>,
    calls: Queue<Call>,
    /// Threads waiting for a call, less the calls waiting for a thread.
    idle_callers: AtomicIsize,
    ring_workers: Vec<Sleeper>,
    stopped: AtomicBool,
    pub(super) attendance: Attendance,
}

thread_local! {
    /// Tasks woken on this thread, while it is one that runs them.
    static WOKEN: RefCell<Option<VecDeque<Runnable>>> = const { RefCell::new(None) };
}

/// Runs `work`, and then every task that it woke. They wait until then because the waker may hold a lock.
fn with_woken(work: impl FnOnce()) {
    if WOKEN.with_borrow_mut(|woken| woken.is_some() || woken.replace(VecDeque::new()).is_some()) {
        return work();
    }
    work();
    while let Some(task) = WOKEN.with_borrow_mut(|woken| woken.as_mut()?.pop_front()) {
        task.run();
    }
    WOKEN.take();
}

fn start_thread(name: &str, work: impl FnOnce() + Send + 'static) {
    std::thread::Builder::new().name(name.into()).spawn(work).expect("a worker thread");
}

impl Workers {
    /// Falls back to plain calls where io_uring is forbidden.
    pub fn start(backend: Backend) -> Arc<Workers> {
        let cores = std::thread::available_parallelism().map_or(2, usize::from);
        let count = if backend == Backend::Threads(IoMode::Uring) { cores.clamp(2, 8) } else { 0 };
        let equip = |_| Ok((Ring::new()?, eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?));
        let (rings, doorbells): (Vec<_>, Vec<_>) =
            (0..count).map(equip).collect::<std::io::Result<_>>().unwrap_or_else(|error| {
                log::warn!("io_uring is not available ({error}); using pread and pwrite");
                Default::default()
            });
        let workers = Arc::new(Workers {
            inline: backend == Backend::Inline,
            foreground: Queue::new(),
            background: Queue::new(),
            calls: Queue::new(),
            idle_callers: AtomicIsize::new(0),
            ring_workers: doorbells
                .into_iter()
                .map(|doorbell| Sleeper { asleep: false.into(), full: false.into(), doorbell })
                .collect(),
            stopped: AtomicBool::new(false),
            attendance: Attendance::default(),
        });
        workers.attendance.lock().ring = rings.first().and_then(|_| Ring::new().ok());
        for (number, ring) in rings.into_iter().enumerate() {
            let workers = workers.clone();
            start_thread("ring", move || workers.drive(ring, &workers.ring_workers[number]));
        }
        workers
    }

    pub fn mode(&self) -> IoMode {
        if self.ring_workers.is_empty() { IoMode::Sync } else { IoMode::Uring }
    }

    /// Lets the rings go. Any later transfer uses plain calls.
    pub fn stop(&self) {
        self.stopped.store(true, SeqCst);
        for worker in &self.ring_workers {
            worker.wake();
        }
    }

    /// Starts a task, and runs it here for as long as it has no need to wait.
    pub fn run(self: &Arc<Self>, task: impl Future<Output = ()> + Send + 'static) {
        with_woken(|| self.spawn(task));
    }

    pub fn spawn(self: &Arc<Self>, task: impl Future<Output = ()> + Send + 'static) {
        let workers = self.clone();
        let (runnable, task) = async_task::spawn(task, move |runnable| workers.schedule(runnable));
        task.detach();
        runnable.schedule();
    }

    /// Starts a task whose outcome can be waited for. It goes on even if nobody waits.
    pub fn launch<T, F>(self: &Arc<Self>, task: F) -> impl Future<Output = T> + Send + use<T, F>
    where
        T: Send + 'static,
        F: Future<Output = T> + Send + 'static,
    {
        let (sender, outcome) = oneshot::channel();
        self.spawn(async move { drop(sender.send(task.await)) });
        async { outcome.await.expect("tasks are never cancelled") }
    }

    fn schedule(self: &Arc<Self>, task: Runnable) {
        let homeless = WOKEN.with_borrow_mut(|woken| match woken {
            Some(woken) => {
                woken.push_back(task);
                None
            }
            None => Some(task),
        });
        if let Some(task) = homeless {
            self.enqueue(Box::new(|| {
                task.run();
            }));
        }
    }

    /// Waits for `work` on a thread that is not the pool's.
    pub fn block_on<T>(&self, work: impl Future<Output = T>) -> T {
        struct Unpark(std::thread::Thread);
        impl Wake for Unpark {
            fn wake(self: Arc<Self>) {
                self.0.unpark();
            }
        }
        let waker = Waker::from(Arc::new(Unpark(std::thread::current())));
        let mut work = std::pin::pin!(work);
        loop {
            if let Poll::Ready(outcome) = work.as_mut().poll(&mut Context::from_waker(&waker)) {
                return outcome;
            }
            if !self.inline {
                std::thread::park();
            } else if let Ok(call) = self.calls.1.recv_timeout(Duration::from_millis(1)) {
                call();
            }
        }
    }

    /// Has a pool thread do something that may block.
    pub fn call(self: &Arc<Self>, priority: Priority, work: impl FnOnce() + Send + 'static) {
        if self.inline { work() } else { self.enqueue(Box::new(move || priority.during(work))) }
    }

    /// Like [`Workers::call`], for work with an outcome that belongs to no one disk.
    pub async fn compute<T: Send + 'static>(self: &Arc<Self>, work: impl FnOnce() -> T + Send + 'static) -> T {
        let (sender, outcome) = oneshot::channel();
        self.call(Priority::Foreground, move || drop(sender.send(work())));
        outcome.await.expect("every call is run")
    }

    fn enqueue(self: &Arc<Self>, call: Call) {
        debug_assert!(!super::raw::threads::is_apart(), "a worker started from here would have no descriptors");
        self.calls.push(call);
        if !self.inline && self.idle_callers.fetch_sub(1, SeqCst) <= 0 {
            self.idle_callers.fetch_add(1, SeqCst);
            let workers = self.clone();
            start_thread("worker", move || workers.take_calls());
        }
    }

    fn take_calls(&self) {
        loop {
            if let Ok(call) = self.calls.1.recv_timeout(CALLER_IDLE_LIMIT) {
                with_woken(call);
                self.idle_callers.fetch_add(1, SeqCst);
            } else if self.idle_callers.try_update(SeqCst, SeqCst, |idle| (idle > 0).then(|| idle - 1)).is_ok() {
                return;
            }
        }
    }

    pub fn transfer(self: &Arc<Self>, transfer: Transfer) {
        if self.ring_workers.is_empty() || transfer.handle.descriptor().is_none() || self.stopped.load(SeqCst) {
            return self.call(transfer.priority, || transfer.perform());
        }
        if let Some(transfer) = attend::offer(transfer) {
            self.queue(transfer);
        }
    }

    pub(super) fn queue(&self, transfer: Transfer) {
        let queue = if transfer.priority == Priority::Foreground { &self.foreground } else { &self.background };
        queue.push(transfer);
        fence(SeqCst);
        let attended = self.ring_workers.iter().any(|worker| !worker.asleep.load(SeqCst) && !worker.full.load(SeqCst));
        if !attended || queue.1.len() > BACKLOG {
            self.wake_one();
        }
    }

    pub(super) fn finish(self: &Arc<Self>, transfer: Transfer, moved: std::io::Result<usize>) {
        with_woken(|| match moved {
            // Plain calls know how to go on after a short transfer, and what the end of a file means.
            Ok(moved) if moved < transfer.payload.bytes() => self.call(transfer.priority, || transfer.perform()),
            moved => transfer.finish(moved.map(drop)),
        });
    }

    fn wake_one(&self) {
        if let Some(worker) = self.ring_workers.iter().find(|worker| worker.asleep.swap(false, SeqCst)) {
            worker.wake();
        }
    }

    fn drive(self: &Arc<Self>, mut ring: Ring, sleeper: &Sleeper) {
        // Gives the thread an I/O context now, which the kernel's helpers for this ring then share.
        Priority::Foreground.adopt();
        let doorbell = sleeper.doorbell.as_fd();
        loop {
            while ring.has_room()
                && let Ok(transfer) = self.foreground.1.try_recv().or_else(|_| self.background.1.try_recv())
            {
                ring.push(transfer);
            }
            ring.submit();
            if let Some((transfer, moved)) = ring.reap(Some(doorbell)) {
                self.finish(transfer, moved);
                continue;
            }
            sleeper.full.store(!ring.has_room(), SeqCst);
            sleeper.asleep.store(ring.has_room(), SeqCst);
            fence(SeqCst);
            let nothing_queued = self.foreground.1.is_empty() && self.background.1.is_empty();
            if nothing_queued && ring.is_idle() && self.stopped.load(SeqCst) {
                return;
            }
            if !ring.has_room() && !nothing_queued {
                self.wake_one();
            }
            if nothing_queued || !ring.has_room() {
                ring.wait(doorbell);
            }
            sleeper.asleep.store(false, SeqCst);
            sleeper.full.store(false, SeqCst);
        }
    }
}

impl Sleeper {
    fn wake(&self) {
        let _ = rustix::io::write(&self.doorbell, &1u64.to_ne_bytes());
    }
}
