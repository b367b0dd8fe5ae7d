//! One member disk. All its I/O passes through here, to be limited, paced and counted.

use super::chunk_file::Folder;
use super::errors::ErrorRecord;
use super::flow::{Admission, Flow, Kind};
use super::ledger::Ledger;
use super::{Clock, Condition, Fault, Lane, Outcome, Pace, Shared};
use crate::events::{self, Level};
use crate::ids::DiskId;
use crate::io::{self, BLOCK, Buffer, Handle, Payload, Pieces, Priority, Stopwatch, Transfer, Volume, until};
use crate::report::Traffic;
use crate::text::Text;
use async_lock::{Semaphore, SemaphoreGuardArc};
use bytes::Bytes;
use event_listener::Event;
use futures_channel::oneshot;
use parking_lot::Mutex;
use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Instant;

const TRANSFERS_AT_ONCE: usize = 48;
const CALLS_AT_ONCE: usize = 12;
pub(super) struct State {
    pub path: Text,
    pub folder: Option<Arc<Folder>>,
    /// How often it has been attached. What was unsynced during one attachment may be gone in the next.
    pub attachments: u32,
    pub flow: Flow,
    pub watched: bool,
    pub slow: bool,
    pub hung: bool,
    pub damaged: bool,
    pub unmounted: bool,
    pub out_since: Option<Stopwatch>,
    pub recent_errors: VecDeque<Instant>,
    pub errors: ErrorRecord,
}

pub struct Disk {
    pub id: DiskId,
    pub ledger: Mutex<Ledger>,
    /// Bounds the chunk files that writers hold open at once.
    pub writers: Semaphore,
    /// Lets long writes go one after the other, which spares a drive seeks.
    pub streams: Semaphore,
    /// The same for whole chunks that are read ahead.
    pub read_stream: async_lock::Mutex<()>,
    /// The same for background copying.
    pub background_stream: async_lock::Mutex<()>,
    /// Segments that read-ahead has asked of it and not yet got.
    pub reading_ahead: AtomicUsize,
    pub(super) shared: Arc<Shared>,
    pub(super) state: Mutex<State>,
    clock_is_due: AtomicBool,
    transfers: Arc<Semaphore>,
    calls: Arc<Semaphore>,
    /// Keeps background requests in order while they wait to be admitted.
    background_gate: async_lock::Mutex<()>,
    request_ended: Event,
    pub(super) condition_changed: Event,
}

/// Keeps a request counted and limited until it ends. It travels with the request, since the caller may stop waiting.
struct Ticket<T> {
    disk: Arc<Disk>,
    number: usize,
    reply: oneshot::Sender<Outcome<T>>,
    _permit: SemaphoreGuardArc,
}

impl<T> Ticket<T> {
    fn close(self, outcome: std::io::Result<T>) {
        let (disk, outcome) = (self.disk, outcome.map_err(Fault::from));
        let mut state = disk.state.lock();
        state.flow.end(self.number, Instant::now());
        // Only once every old request has ended, or a late write could land on top of a newer one.
        if state.hung && state.flow.load() == 0 {
            disk.tell(&state, Level::Info, events::Kind::Disk, "answers again");
            (state.hung, state.slow, state.out_since) = (false, false, None);
            disk.announce();
        }
        drop(state);
        if let Err(fault) = outcome {
            disk.blame(fault);
        }
        disk.request_ended.notify(usize::MAX);
        let _ = self.reply.send(outcome);
    }
}

impl Disk {
    pub fn new(id: DiskId, path: Text, shared: Arc<Shared>) -> Arc<Disk> {
        let now = Instant::now();
        let state = State {
            path,
            folder: None,
            attachments: 0,
            flow: Flow::new(now),
            watched: false,
            slow: false,
            hung: false,
            damaged: false,
            unmounted: false,
            out_since: None,
            recent_errors: VecDeque::new(),
            errors: ErrorRecord::default(),
        };
        Arc::new(Disk {
            id,
            ledger: Mutex::default(),
            writers: Semaphore::new(8),
            streams: Semaphore::new(2),
            read_stream: async_lock::Mutex::new(()),
            background_stream: async_lock::Mutex::new(()),
            reading_ahead: AtomicUsize::new(0),
            shared,
            state: Mutex::new(state),
            clock_is_due: AtomicBool::new(false),
            transfers: Arc::new(Semaphore::new(TRANSFERS_AT_ONCE)),
            calls: Arc::new(Semaphore::new(CALLS_AT_ONCE)),
            background_gate: async_lock::Mutex::new(()),
            request_ended: Event::new(),
            condition_changed: Event::new(),
        })
    }

    /// Takes the pool's folder on this disk, already locked, into use. Past errors do not keep it damaged.
    pub fn attach(&self, path: Text, volume: Arc<dyn Volume>) {
        let mut state = self.state.lock();
        (state.path, state.folder, state.damaged) = (path, Some(Arc::new(Folder::new(volume))), false);
        (state.unmounted, state.out_since) = (false, None);
        state.attachments += 1;
        self.shared.deletions.ring();
        state.recent_errors.clear();
        self.announce();
    }

    /// Closes its files and gives up its lock.
    pub async fn detach(&self) {
        let folder = self.state.lock().folder.take();
        self.announce();
        let Some(folder) = folder else { return };
        folder.volume.unlock();
        let drained = until(&self.request_ended, || self.load() == 0);
        let closed = async {
            drained.await;
            self.shared.workers.compute(move || drop(folder)).await;
        };
        io::either(closed, until(&self.condition_changed, || self.state.lock().hung)).await;
    }

    pub fn path(&self) -> Text {
        self.state.lock().path.clone()
    }

    /// Changes whenever the disk is attached anew, which may have dropped writes that were not synced.
    pub fn attachment(&self) -> u32 {
        self.state.lock().attachments
    }

    /// Requests that it has not yet answered.
    pub fn load(&self) -> usize {
        self.state.lock().flow.load()
    }

    /// Foreground and background.
    pub fn traffic(&self) -> (Traffic, Traffic) {
        let flow = &self.state.lock().flow;
        (flow.foreground.clone(), flow.background.clone())
    }

    /// Seconds that a write would take, by what the disk has shown.
    pub fn cost(&self, bytes: usize, seeks: bool) -> f64 {
        self.state.lock().flow.cost(bytes, seeks)
    }

    /// Blocks to put in the next request of a long read or write.
    pub fn piece(&self, lane: Lane) -> u32 {
        let bytes = match lane {
            Lane::Foreground => Buffer::LARGEST,
            Lane::Background(pace) => self.state.lock().flow.piece(pace, Instant::now()),
        };
        (bytes / BLOCK) as u32
    }

    pub(super) fn folder(&self) -> Outcome<Arc<Folder>> {
        self.state.lock().folder.clone().ok_or(Fault::Absent)
    }

    /// Waits out a hang: a caller with another copy to turn to stops waiting instead.
    async fn issue<T>(self: &Arc<Self>, kind: Kind, lane: Lane, start: impl FnOnce(Priority, Ticket<T>)) -> Outcome<T> {
        let is_transfer = matches!(kind, Kind::Read(_) | Kind::Write(_));
        until(&self.condition_changed, || self.condition() != Condition::Hung).await;
        let (gate, admitted) = match lane {
            Lane::Background(pace) if is_transfer => {
                (Some(self.background_gate.lock().await), Some(self.wait_for_admission(pace).await))
            }
            _ => (None, None),
        };
        let permit = if is_transfer { &self.transfers } else { &self.calls }.acquire_arc().await;
        let (priority, number) = {
            let (now, mut state) = (Instant::now(), self.state.lock());
            state.folder.as_ref().ok_or(Fault::Absent)?;
            let priority = admitted.unwrap_or_else(|| state.flow.priority(lane, now));
            (priority, state.flow.begin(kind, lane, priority, now))
        };
        let (reply, mut answer) = oneshot::channel();
        start(priority, Ticket { disk: self.clone(), number, reply, _permit: permit });
        drop(gate);
        if let Ok(Some(outcome)) = answer.try_recv() {
            return outcome;
        }
        if !std::mem::replace(&mut self.state.lock().watched, true) {
            self.shared.workers.spawn(self.clone().watch());
        }
        // A request is dropped unanswered only when the workers stop.
        answer.await.unwrap_or(Err(Fault::Stopping))
    }

    async fn wait_for_admission(&self, pace: Pace) -> Priority {
        loop {
            let request_ends = self.request_ended.listen();
            let admission = self.state.lock().flow.admit(pace, Instant::now());
            match admission {
                Admission::Now(priority) => return priority,
                Admission::Later(rest) => io::within(rest, request_ends).await,
            };
        }
    }

    pub(super) async fn perform<T: Send + 'static>(
        self: &Arc<Self>,
        kind: Kind,
        lane: Lane,
        work: impl FnOnce(&Folder) -> std::io::Result<T> + Send + 'static,
    ) -> Outcome<T> {
        let folder = self.folder()?;
        self.issue(kind, lane, |priority, ticket| {
            self.shared.workers.call(priority, move || {
                let outcome = work(&folder);
                drop(folder);
                ticket.close(outcome);
            });
        })
        .await
    }

    /// Runs blocking calls on the pool's folder.
    pub async fn call<T: Send + 'static>(
        self: &Arc<Self>,
        lane: Lane,
        work: impl FnOnce(&dyn Volume) -> std::io::Result<T> + Send + 'static,
    ) -> Outcome<T> {
        self.perform(Kind::Call, lane, |folder| work(&*folder.volume)).await
    }

    /// Like [`Disk::call`], for calls that end by making something durable.
    pub async fn commit<T: Send + 'static>(
        self: &Arc<Self>,
        lane: Lane,
        work: impl FnOnce(&dyn Volume) -> std::io::Result<T> + Send + 'static,
    ) -> Outcome<T> {
        self.perform(Kind::Sync, lane, |folder| work(&*folder.volume)).await
    }

    async fn transfer(
        self: &Arc<Self>,
        file: &Arc<dyn Handle>,
        offset: u64,
        payload: Payload,
        lane: Lane,
    ) -> Outcome<Payload> {
        let kind = match payload {
            Payload::Read(_) => Kind::Read(payload.bytes()),
            Payload::Write(_) => Kind::Write(payload.bytes()),
        };
        self.issue(kind, lane, |priority, ticket| {
            let done = Box::new(|outcome| ticket.close(outcome));
            self.shared.workers.transfer(Transfer { handle: file.clone(), offset, payload, priority, done });
        })
        .await
    }

    pub async fn read(self: &Arc<Self>, file: &Arc<dyn Handle>, offset: u64, len: usize, lane: Lane) -> Outcome<Bytes> {
        match self.transfer(file, offset, Payload::Read(Buffer::new(len)), lane).await? {
            Payload::Read(buffer) => Ok(buffer.freeze()),
            Payload::Write(_) => unreachable!("a transfer returns its own payload"),
        }
    }

    pub async fn write(self: &Arc<Self>, file: &Arc<dyn Handle>, offset: u64, pieces: Pieces, lane: Lane) -> Outcome {
        self.transfer(file, offset, Payload::Write(pieces), lane).await.map(drop)
    }

    /// Asks the filesystem how full it is.
    pub async fn measure(self: &Arc<Self>) -> Outcome {
        self.sample(false).await
    }

    /// Has the clock written at the next chance.
    pub fn make_clock_due(&self) {
        self.clock_is_due.store(true, Ordering::SeqCst);
        self.shared.chunks_synced.ring();
    }

    /// Writes the clock if chunks have been synced since it was last written. Returns whether it did.
    pub async fn advance_clock(self: &Arc<Self>, clock: Clock) -> Outcome<bool> {
        if !self.clock_is_due.swap(false, Ordering::SeqCst) {
            return Ok(false);
        }
        let disk = self.clone();
        let written = self.commit(Lane::Foreground, move |folder| disk.retry_on_shortage(|| clock.write(folder))).await;
        written.inspect_err(|_| self.clock_is_due.store(true, Ordering::SeqCst)).map(|()| true)
    }
}
