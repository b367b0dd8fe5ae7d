//! Making changes durable: frames into the logs, and checkpoints into the stores.
//!
//! Every replica that the roster lists holds everything acknowledged. One that fails is therefore struck off the
//! roster before the commit that it missed returns. What no replica has room for stays in memory, and is tried again.

use super::replica::Replica;
use super::replica_set::ReplicaSet;
use super::state::Live;
use super::store::{Applied, Store};
use super::{Stamp, frame};
use crate::disk::{Fault, Lane, Members, Outcome, on_all};
use crate::io::{Bell, Buffer, Pieces, Priority, trim_heap};
use crate::units::{KIB, MIB};
use async_lock::MutexGuard;
use parking_lot::Mutex;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU64, AtomicUsize};

/// Bounds the overlay's memory and the time to replay.
const MOST_VOLUME: u64 = 16 * MIB;
const LEAST_VOLUME: u64 = 64 * KIB;
/// A checkpoint of this many frees megabytes, on other threads than those that took them.
const ROWS_WORTH_A_TRIM: usize = 10_000;

#[derive(Default)]
struct LogWriter {
    /// Counts checkpoints. Each turns to the other log.
    turn: u64,
    /// A frame that has been cut and is not yet durable, with its number.
    unwritten: Option<(u64, Pieces)>,
}

/// The store that is being built. Checkpoints go to it too.
#[derive(Default)]
pub(super) enum Successor {
    #[default]
    None,
    Growing(Arc<Store>),
    /// It could not take a checkpoint.
    Failed(Fault),
}

impl Successor {
    pub fn store(&self) -> Outcome<Arc<Store>> {
        match self {
            Successor::None => Err(Fault::Cancelled),
            Successor::Growing(store) => Ok(store.clone()),
            Successor::Failed(fault) => Err(*fault),
        }
    }
}

/// While it lives, no checkpoint is made and no frame is written.
pub(super) struct Paused<'a> {
    committer: &'a Committer,
    log: MutexGuard<'a, LogWriter>,
    pub successor: MutexGuard<'a, Successor>,
}

impl Paused<'_> {
    /// Makes the last frame that was cut durable.
    pub async fn finish_frame(&mut self) -> Outcome {
        self.committer.finish_frame(&mut self.log).await
    }
}

/// What one turn at checkpointing came to.
pub(super) enum Progress {
    NothingDue,
    Applied,
    /// A store has met a bad page, and needs a successor first.
    Stuck,
}

pub(super) struct Committer {
    members: Arc<Members>,
    live: Arc<Mutex<Live>>,
    replicas: Arc<ReplicaSet>,
    changed: Arc<Bell>,
    durable: AtomicU64,
    salt: u64,
    /// Held for a whole checkpoint.
    stores: async_lock::Mutex<Successor>,
    log: async_lock::Mutex<LogWriter>,
    checkpoint_volume: AtomicUsize,
}

impl Committer {
    pub fn new(
        members: &Arc<Members>,
        live: &Arc<Mutex<Live>>,
        replicas: &Arc<ReplicaSet>,
        changed: &Arc<Bell>,
    ) -> Arc<Self> {
        let committer = Self {
            members: members.clone(),
            live: live.clone(),
            replicas: replicas.clone(),
            changed: changed.clone(),
            durable: live.lock().frame.into(),
            salt: uuid::Uuid::new_v4().as_u64_pair().1,
            stores: Default::default(),
            log: Default::default(),
            checkpoint_volume: 0.into(),
        };
        committer.fit_checkpoints_to_room();
        Arc::new(committer)
    }

    /// What a store notes once it has every frame up to `frame`.
    pub fn applied(&self, frame: u64) -> Applied {
        Applied { frame, salt: self.salt }
    }

    /// The size of the overlay at which a checkpoint is due.
    pub fn checkpoint_volume(&self) -> usize {
        self.checkpoint_volume.load(Relaxed)
    }

    /// Frames are still written meanwhile.
    pub async fn pause_checkpoints(&self) -> MutexGuard<'_, Successor> {
        self.stores.lock().await
    }

    pub async fn pause(&self) -> Paused<'_> {
        let successor = self.stores.lock().await;
        Paused { committer: self, log: self.log.lock().await, successor }
    }

    pub fn is_durable(&self, stamp: Stamp) -> bool {
        self.durable.load(SeqCst) >= stamp.0
    }

    pub fn durable_frame(&self) -> u64 {
        self.durable.load(SeqCst)
    }

    /// Returns once `stamp` is durable. Callers that wait together share one frame.
    pub async fn flush(&self, stamp: Stamp) -> Outcome {
        if self.is_durable(stamp) {
            return Ok(());
        }
        let mut log = self.log.lock().await;
        if self.is_durable(stamp) { Ok(()) } else { Box::pin(self.write_frame(&mut log)).await }
    }

    /// Finishes the checkpoint before, if that failed. Otherwise it makes one if the overlay is larger than `volume`,
    /// and raises that so that the next turn makes none.
    pub async fn try_checkpoint(&self, volume: &mut usize) -> Outcome<Progress> {
        let mut successor = self.stores.lock().await;
        if self.live.lock().overlay.frozen_at.is_none() {
            if self.live.lock().overlay.volume <= std::mem::replace(volume, usize::MAX) {
                return Ok(Progress::NothingDue);
            }
            self.freeze(&mut *self.log.lock().await).await?;
        }
        match self.apply_frozen(&mut successor).await {
            Err(Fault::Corrupt) if self.replicas.failure().is_none() => Ok(Progress::Stuck),
            applied => applied.map(|()| Progress::Applied),
        }
    }

    /// Logs what is pending, sets all that is logged aside for the stores, and turns to the other log.
    async fn freeze(&self, log: &mut LogWriter) -> Outcome {
        self.write_frame(log).await?;
        self.live.lock().overlay.freeze(self.durable_frame());
        log.turn += 1;
        Ok(())
    }

    async fn apply_frozen(&self, successor: &mut Successor) -> Outcome {
        let (frozen, frame) = {
            let overlay = &self.live.lock().overlay;
            (overlay.frozen.clone(), overlay.frozen_at.unwrap_or_default())
        };
        let (changes, applied) = (frozen.clone(), self.applied(frame));
        let outcome = self.on_every_replica(move |replica| replica.apply(&changes, applied)).await;
        self.live.lock().stores_are_full = outcome.is_err_and(Fault::is_shortage);
        outcome?;
        if let Ok(store) = successor.store() {
            let disk = store.disk.clone();
            let applied = disk.commit(Lane::Foreground, move |_| store.apply(&frozen, None));
            if let Err(fault) = disk.unless_hung(applied).await {
                *successor = Successor::Failed(fault);
            }
        }
        // The stores have grown, which must show before the overlay stops counting.
        self.members.measure().await;
        self.fit_checkpoints_to_room();
        let applied = self.live.lock().overlay.thaw();
        if applied.len() >= ROWS_WORTH_A_TRIM {
            self.members.shared.workers.call(Priority::Foreground, move || {
                drop(applied);
                trim_heap();
            });
        }
        Ok(())
    }

    /// Twice the volume may be waiting, and takes three times its size in a log and a store. That must fit the
    /// ballast's floor, which is 3/8 of the reserve, and what a full disk has left.
    fn fit_checkpoints_to_room(&self) {
        let replicas = self.replicas.in_use();
        let usages = replicas.iter().map(|replica| replica.disk.ledger.lock().usage());
        let volume = usages.map(|usage| (usage.reserve / 16).min(usage.free / 10)).min().unwrap_or(0);
        self.checkpoint_volume.store(volume.clamp(LEAST_VOLUME, MOST_VOLUME) as usize, Relaxed);
    }

    async fn write_frame(&self, log: &mut LogWriter) -> Outcome {
        self.finish_frame(log).await?;
        let (number, bytes) = {
            let live = &mut *self.live.lock();
            let (number, salt) = (live.frame + 1, self.salt);
            let Some(bytes) = live.overlay.cut(|changes| frame::encode(salt, number, changes)) else { return Ok(()) };
            live.frame = number;
            (number, bytes)
        };
        log.unwritten = Some((number, Buffer::copies_of(&bytes)));
        self.fit_checkpoints_to_room();
        self.finish_frame(log).await
    }

    /// Makes the last frame that was cut durable.
    async fn finish_frame(&self, log: &mut LogWriter) -> Outcome {
        self.replicas.failure().map_or(Ok(()), Err)?;
        let (turn, Some((number, frame))) = (log.turn, log.unwritten.clone()) else { return Ok(()) };
        let outcome = self.on_every_replica(move |replica| replica.append(turn, number, &frame)).await;
        self.live.lock().logs_are_full = outcome.is_err_and(Fault::is_shortage);
        outcome?;
        log.unwritten = None;
        self.durable.store(number, SeqCst);
        Ok(())
    }

    /// Fails with a shortage if `work` is to be tried again later, and with `Corrupt` if a store needs a successor first.
    async fn on_every_replica(
        &self,
        work: impl Fn(&Replica) -> std::io::Result<()> + Clone + Send + 'static,
    ) -> Outcome {
        let replicas = self.replicas.in_use();
        let each = replicas.iter().map(|replica| {
            let (replica_there, work) = (replica.clone(), work.clone());
            (&replica.disk, replica.disk.commit(Lane::Foreground, move |_| work(&replica_there)))
        });
        let outcomes: Vec<_> = replicas.iter().zip(on_all(each.collect()).await).collect();
        let failed = || outcomes.iter().filter_map(|(replica, outcome)| Some((*replica, outcome.err()?)));
        if let Some((stuck, fault)) = failed().find(|(it, fault)| *fault == Fault::Corrupt && it.store.is_stuck()) {
            self.replicas.taint(stuck, fault);
            return Err(fault);
        }
        let has_sound = outcomes.iter().any(|(replica, outcome)| outcome.is_ok() && !replica.tainted.load(Relaxed));
        let outcome = match failed().find(|(_, fault)| fault.is_shortage()) {
            Some((_, shortage)) if !has_sound => Err(shortage),
            _ => {
                for (replica, fault) in failed() {
                    log::warn!("the metadata on {} missed a commit: {fault}", replica.disk.path());
                }
                let struck =
                    self.replicas.strike(&failed().map(|(replica, _)| replica.disk.id).collect::<Vec<_>>()).await;
                struck.map_err(|fault| failed().next().filter(|_| !fault.is_shortage()).map_or(fault, |first| first.1))
            }
        };
        outcome
            .inspect_err(|fault| if fault.is_shortage() { self.changed.ring() } else { self.replicas.give_up(*fault) })
    }
}
