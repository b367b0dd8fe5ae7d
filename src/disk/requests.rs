//! All of a disk's I/O passes through here, to be limited, paced and counted.

use super::flow::{Admission, Kind};
use super::folder::Folder;
use super::health::Health;
use super::{Condition, FOLDER, Fault, Lane, Ledger, Outcome, Pace, Shared, label};
use crate::io::{self, Access, BLOCK, Buffer, Handle, Payload, Pieces, Priority, Transfer, Volume, until};
use async_lock::{Semaphore, SemaphoreGuardArc};
use bytes::Bytes;
use event_listener::Event;
use futures_channel::oneshot;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use std::sync::Arc;

const TRANSFERS_AT_ONCE: usize = 48;
const CALLS_AT_ONCE: usize = 12;

/// Keeps a request counted and limited until it ends. It travels with the request, since the caller may stop waiting.
struct Ticket<T> {
    requests: Arc<Requests>,
    number: usize,
    reply: oneshot::Sender<Outcome<T>>,
    _permit: SemaphoreGuardArc,
}

impl<T> Ticket<T> {
    fn close(self, outcome: std::io::Result<T>) {
        let (requests, outcome) = (self.requests, outcome.map_err(Fault::from));
        requests.health.end_request(self.number);
        match outcome {
            Ok(_) => {}
            Err(Fault::NoSpace) => requests.ledger.lock().note_full(),
            Err(fault) => requests.health.blame(fault),
        }
        requests.ended.notify(usize::MAX);
        let _ = self.reply.send(outcome);
    }
}

pub(super) struct Requests {
    shared: Arc<Shared>,
    health: Arc<Health>,
    ledger: Arc<Mutex<Ledger>>,
    transfers: Arc<Semaphore>,
    calls: Arc<Semaphore>,
    /// Keeps background requests in order while they wait to be admitted.
    background_gate: async_lock::Mutex<()>,
    ended: Event,
}

impl Requests {
    pub fn new(shared: &Arc<Shared>, health: &Arc<Health>, ledger: &Arc<Mutex<Ledger>>) -> Arc<Self> {
        Arc::new(Self {
            shared: shared.clone(),
            health: health.clone(),
            ledger: ledger.clone(),
            transfers: Arc::new(Semaphore::new(TRANSFERS_AT_ONCE)),
            calls: Arc::new(Semaphore::new(CALLS_AT_ONCE)),
            background_gate: async_lock::Mutex::new(()),
            ended: Event::new(),
        })
    }

    /// Waits out a hang: a caller with another copy to turn to stops waiting instead.
    async fn issue<T>(self: &Arc<Self>, kind: Kind, lane: Lane, start: impl FnOnce(Priority, Ticket<T>)) -> Outcome<T> {
        let is_transfer = matches!(kind, Kind::Read(_) | Kind::Write(_));
        self.health.answers().await;
        let (gate, admitted) = match lane {
            Lane::Background(pace) if is_transfer => {
                (Some(self.background_gate.lock().await), Some(self.wait_for_admission(pace).await))
            }
            _ => (None, None),
        };
        let permit = if is_transfer { &self.transfers } else { &self.calls }.acquire_arc().await;
        let (priority, number) = self.health.begin_request(kind, lane, admitted)?;
        let (reply, mut answer) = oneshot::channel();
        start(priority, Ticket { requests: self.clone(), number, reply, _permit: permit });
        drop(gate);
        if let Ok(Some(outcome)) = answer.try_recv() {
            return outcome;
        }
        if self.health.claim_watch() {
            self.shared.workers.spawn(self.clone().watch());
        }
        // A request is dropped unanswered only when the workers stop.
        answer.await.unwrap_or(Err(Fault::Stopping))
    }

    async fn wait_for_admission(&self, pace: Pace) -> Priority {
        loop {
            let request_ends = self.ended.listen();
            match self.health.admit(pace) {
                Admission::Now(priority) => return priority,
                Admission::Later(rest) => io::within(rest, request_ends).await,
            };
        }
    }

    pub async fn perform<T: Send + 'static>(
        self: &Arc<Self>,
        kind: Kind,
        lane: Lane,
        work: impl FnOnce(&Folder) -> std::io::Result<T> + Send + 'static,
    ) -> Outcome<T> {
        let folder = self.health.folder()?;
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

    /// Like [`Requests::call`], for calls that end by making something durable.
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

    /// Asks the kernel whether the disk's filesystem still works, which lets a sleeping drive sleep.
    pub async fn inspect(self: &Arc<Self>) {
        if self.health.condition() != Condition::Good {
            return;
        }
        let (attachment, path, write) =
            (self.health.attachment(), self.health.path().to_path().join(FOLDER), !self.shared.read_only);
        let look = move |folder: &dyn Volume| Ok(folder.ailment(&path, label::FILES[0], write));
        let Ok(ailment) = self.call(Lane::Foreground, look).await else { return };
        self.health.note_ailment(attachment, ailment);
    }

    async fn watch(self: Arc<Self>) {
        self.health.watch(|| self.shared.workers.spawn(self.clone().probe_for_hang())).await;
    }

    /// An unanswered request in the idle class may be starved rather than hung. A foreground read tells which.
    fn probe_for_hang(self: Arc<Self>) -> BoxFuture<'static, ()> {
        let access = Access { direct: true, ..Access::default() };
        let read = move |folder: &dyn Volume| folder.open(label::FILES[0], access)?.read(&mut Buffer::new(BLOCK), 0);
        Box::pin(async move {
            let _ = self.commit(Lane::Foreground, read).await;
        })
    }

    /// Closes its files and gives up its lock.
    pub async fn detach(&self) {
        let Some(folder) = self.health.take_folder() else { return };
        folder.volume.unlock();
        let drained = until(&self.ended, || self.health.load() == 0);
        let closed = async {
            drained.await;
            self.shared.workers.compute(move || drop(folder)).await;
        };
        io::either(closed, self.health.stalls(true)).await;
    }
}
