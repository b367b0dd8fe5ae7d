//! One member disk. All its I/O passes through here, to be limited, paced, counted and watched.

use super::chunk_file::Folder;
use super::flow::{Admission, Flow, Kind, Silence};
use super::label;
use super::ledger::Ledger;
use super::{Fault, Lane, Outcome, Pace};
use crate::ids::DiskId;
use crate::io::{
    self, Access, BLOCK, Bell, Buffer, Handle, Payload, Pieces, Priority, Transfer, Volume, Workers, until,
};
use crate::report::Traffic;
use crate::settings::Settings;
use crate::text::Text;
use async_lock::{Semaphore, SemaphoreGuardArc};
use bytes::Bytes;
use event_listener::Event;
use futures_channel::oneshot;
use futures_util::future::BoxFuture;
use parking_lot::{Mutex, RwLock};
use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::{Duration, Instant};

const TRANSFERS_AT_ONCE: usize = 48;
const CALLS_AT_ONCE: usize = 12;
/// After this long without an answer, reads try another copy too.
const SLOW: Duration = Duration::from_millis(600);
const WATCH_INTERVAL: Duration = Duration::from_millis(200);

/// What all the disks of a pool have in common.
pub struct Shared {
    pub workers: Arc<Workers>,
    pub read_only: bool,
    /// Rung when a disk's condition changes, or something else may call for background work.
    pub news: Bell,
    pub(super) settings: RwLock<Arc<Settings>>,
    pub(super) disk_count: AtomicUsize,
}

impl Shared {
    pub fn new(workers: Arc<Workers>, read_only: bool) -> Arc<Shared> {
        Arc::new(Shared {
            workers,
            read_only,
            news: Bell::default(),
            settings: Default::default(),
            disk_count: 1.into(),
        })
    }

    pub fn settings(&self) -> Arc<Settings> {
        self.settings.read().clone()
    }
}

/// How a disk is doing, best first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Condition {
    Good,
    /// Has not answered for a moment; it may be spinning up.
    Slow,
    Damaged,
    Hung,
    Absent,
}

impl Condition {
    /// Whether new data should go there.
    pub fn is_writable(self) -> bool {
        self <= Condition::Slow
    }

    /// Whether it is worth asking at all.
    pub fn is_reachable(self) -> bool {
        self <= Condition::Damaged
    }
}

struct State {
    path: Text,
    folder: Option<Arc<Folder>>,
    /// Counts attachments. What was unsynced in one may be gone in the next.
    tenure: u32,
    flow: Flow,
    watched: bool,
    slow: bool,
    hung: bool,
    damaged: bool,
    out_since: Instant,
    recent_errors: VecDeque<Instant>,
    errors: u64,
}

pub struct Disk {
    pub id: DiskId,
    pub ledger: Mutex<Ledger>,
    pub checksum_errors: AtomicU64,
    /// Bounds the chunk files that writers hold open at once.
    pub writers: Semaphore,
    /// Lets long writes go one after the other, which spares a drive's arm.
    pub streams: Semaphore,
    /// The same for background copying.
    pub background_stream: async_lock::Mutex<()>,
    /// Bytes that read-ahead has asked of it and not yet got.
    pub reading_ahead: AtomicUsize,
    pub(super) shared: Arc<Shared>,
    state: Mutex<State>,
    transfers: Arc<Semaphore>,
    calls: Arc<Semaphore>,
    /// Keeps background requests in order while they wait for their moment.
    background_gate: async_lock::Mutex<()>,
    request_ended: Event,
    condition_changed: Event,
}

/// A request's place in its disk's books. It goes with the request, since the caller may stop waiting.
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
            log::info!("disk {} answers again", state.path);
            (state.hung, state.slow) = (false, false);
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
            tenure: 0,
            flow: Flow::new(now),
            watched: false,
            slow: false,
            hung: false,
            damaged: false,
            out_since: now,
            recent_errors: VecDeque::new(),
            errors: 0,
        };
        Arc::new(Disk {
            id,
            ledger: Mutex::default(),
            checksum_errors: AtomicU64::new(0),
            writers: Semaphore::new(8),
            streams: Semaphore::new(2),
            background_stream: async_lock::Mutex::new(()),
            reading_ahead: AtomicUsize::new(0),
            shared,
            state: Mutex::new(state),
            transfers: Arc::new(Semaphore::new(TRANSFERS_AT_ONCE)),
            calls: Arc::new(Semaphore::new(CALLS_AT_ONCE)),
            background_gate: async_lock::Mutex::new(()),
            request_ended: Event::new(),
            condition_changed: Event::new(),
        })
    }

    /// Takes the pool's folder on this disk, already locked, into use with a clean record.
    pub fn attach(&self, path: Text, volume: Arc<dyn Volume>) {
        let mut state = self.state.lock();
        (state.path, state.folder, state.damaged) = (path, Some(Arc::new(Folder::new(volume))), false);
        state.tenure += 1;
        state.recent_errors.clear();
        self.announce();
    }

    /// Clears the record of a disk that is still attached.
    pub fn pardon(&self) {
        let mut state = self.state.lock();
        state.damaged = false;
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

    pub fn tenure(&self) -> u32 {
        self.state.lock().tenure
    }

    pub fn condition(&self) -> Condition {
        match &*self.state.lock() {
            State { folder: None, .. } => Condition::Absent,
            State { hung: true, .. } => Condition::Hung,
            State { damaged: true, .. } => Condition::Damaged,
            State { slow: true, .. } => Condition::Slow,
            _ => Condition::Good,
        }
    }

    pub fn is_damaged(&self) -> bool {
        self.state.lock().damaged
    }

    /// How long it has been hung, or absent.
    pub fn out_for(&self) -> Duration {
        self.state.lock().out_since.elapsed()
    }

    /// Requests that it has not yet answered.
    pub fn load(&self) -> usize {
        self.state.lock().flow.load()
    }

    pub fn io_errors(&self) -> u64 {
        self.state.lock().errors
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

    /// Tells the watch that a long call has just had an answer from the device.
    pub fn note_progress(&self) {
        self.state.lock().flow.progress(true, Instant::now());
    }

    /// The same for a read.
    pub fn note_read(&self) {
        self.state.lock().flow.progress(false, Instant::now());
    }

    fn announce(&self) {
        self.condition_changed.notify(usize::MAX);
        self.shared.news.ring();
    }

    fn blame(&self, fault: Fault) {
        if fault == Fault::NoSpace {
            let ledger = &mut *self.ledger.lock();
            ledger.taken = ledger.taken.max(ledger.sample.available);
        }
        if !fault.blames_disk() {
            return;
        }
        let (settings, mut state) = (self.shared.settings(), self.state.lock());
        state.errors += 1;
        if !state.damaged {
            log::warn!("disk {}: {fault}", state.path);
            state.recent_errors.retain(|error| error.elapsed() < settings.error_window);
            state.recent_errors.push_back(Instant::now());
            if state.recent_errors.len() > settings.error_limit.into() {
                drop(state);
                self.condemn();
            }
        }
    }

    /// Marks it damaged. It is still read where no other copy is left.
    pub fn condemn(&self) {
        let mut state = self.state.lock();
        if !std::mem::replace(&mut state.damaged, true) {
            log::error!("disk {} is damaged; `keelfs status` says what to do", state.path);
            self.announce();
        }
    }

    /// Returns once the disk has gone without answering for a moment, or with `for_good`, for the whole timeout.
    pub async fn stalls(&self, for_good: bool) {
        until(&self.condition_changed, || {
            let state = self.state.lock();
            state.hung || (state.slow && !for_good)
        })
        .await;
    }

    pub async fn unless_hung<T>(&self, work: impl Future<Output = Outcome<T>>) -> Outcome<T> {
        io::either(work, self.stalls(true)).await.unwrap_or(Err(Fault::Hung))
    }

    async fn watch(self: Arc<Self>) {
        loop {
            io::sleep(WATCH_INTERVAL).await;
            let (timeout, mut state) = (self.shared.settings().timeout, self.state.lock());
            let Silence { total, partial: stalled, with_idle } = state.flow.silence(Instant::now());
            if state.slow != (total > SLOW) {
                state.slow = !state.slow;
                self.condition_changed.notify(usize::MAX);
            }
            if stalled > timeout && !std::mem::replace(&mut state.hung, true) {
                log::error!("disk {} has not answered for {} s; going on without it", state.path, stalled.as_secs());
                state.out_since = Instant::now();
                self.announce();
            }
            if with_idle > timeout / 2 && stalled.is_zero() {
                self.shared.workers.spawn(self.clone().ask_for_a_sign_of_life());
            }
            if state.flow.load() == 0 {
                state.watched = false;
                return;
            }
        }
    }

    /// A request in the idle class may only be starved. One that cannot be tells that from a hang.
    fn ask_for_a_sign_of_life(self: Arc<Self>) -> BoxFuture<'static, ()> {
        let access = Access { direct: true, ..Access::default() };
        let read = move |folder: &dyn Volume| folder.open(label::FILES[0], access)?.read(&mut Buffer::new(BLOCK), 0);
        Box::pin(async move {
            let _ = self.commit(Lane::Foreground, read).await;
        })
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
                (Some(self.background_gate.lock().await), Some(self.moment_for(pace).await))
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
        answer.await.unwrap_or(Err(Fault::Absent))
    }

    async fn moment_for(&self, pace: Pace) -> Priority {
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
        let counted = self.ledger.lock().taken;
        let sample = self.call(Lane::Foreground, |volume| volume.space()).await?;
        let ledger = &mut *self.ledger.lock();
        (ledger.sample, ledger.taken) = (sample, ledger.taken.saturating_sub(counted));
        Ok(())
    }
}
