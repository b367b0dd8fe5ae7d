//! Making changes durable: frames into the logs, and checkpoints into the stores.
//!
//! Every replica that the roster lists holds everything acknowledged. One that fails is therefore struck off the
//! roster before the commit that it missed returns. What no replica has room for stays in memory, and is tried again.

use super::rebuild::Successor;
use super::replica::Replica;
use super::store::Applied;
use super::{Meta, Stamp, frame};
use crate::disk::{Fault, Lane, Outcome, on_all};
use crate::ids::DiskId;
use crate::io::{Buffer, Pieces};
use crate::units::{KIB, MIB};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

/// Bounds the overlay's memory and the time to replay.
const MOST_VOLUME: u64 = 16 * MIB;
const LEAST_VOLUME: u64 = 64 * KIB;

#[derive(Default)]
pub(super) struct LogWriter {
    /// Counts checkpoints. Each turns to the other log.
    turn: u64,
    /// A frame that has been cut and is not yet durable, with its number.
    unwritten: Option<(u64, Pieces)>,
}

impl Meta {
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

    pub async fn flush_all(&self) -> Outcome {
        let stamp = self.begin().stamp();
        self.flush(stamp).await
    }

    /// Makes everything durable, and finishes a checkpoint that lacked room.
    pub async fn catch_up(&self) -> Outcome {
        let flushed = self.flush_all().await;
        if self.live.lock().stores_are_full { flushed.and(self.checkpoint_above(usize::MAX).await) } else { flushed }
    }

    /// Comes before any change that a user asks for. It keeps the overlay and the log within bounds.
    pub async fn admit(self: &Arc<Self>) -> Outcome {
        if self.members.shared.read_only {
            return Err(Fault::ReadOnly);
        }
        let (volume, limit) = {
            let live = self.live.lock();
            (live.broken.map_or(Ok(live.overlay.volume), Err)?, self.checkpoint_volume.load(Relaxed))
        };
        if volume > 2 * limit {
            return Box::pin(self.checkpoint_above(limit)).await;
        }
        if volume > limit && !self.live.lock().stores_are_full && !self.checkpoint_started.swap(true, SeqCst) {
            let meta = self.clone();
            self.members.shared.workers.spawn(async move {
                let _ = meta.checkpoint_above(limit).await;
                meta.checkpoint_started.store(false, SeqCst);
            });
        }
        Ok(())
    }

    /// Moves everything into the stores, which empties the overlay and the log.
    pub async fn checkpoint(&self) -> Outcome {
        self.checkpoint_above(0).await
    }

    /// Finishes the checkpoint before, if that failed, and then makes one if the overlay is larger than `volume`.
    pub(super) async fn checkpoint_above(&self, mut volume: usize) -> Outcome {
        loop {
            let mut successor = self.stores.lock().await;
            if self.live.lock().overlay.frozen_at.is_none() {
                if self.live.lock().overlay.volume <= std::mem::replace(&mut volume, usize::MAX) {
                    return Ok(());
                }
                self.freeze(&mut *self.log.lock().await).await?;
            }
            match self.apply_frozen(&mut successor).await {
                Err(Fault::Corrupt) if self.failure().is_none() => drop(successor),
                applied => {
                    applied?;
                    continue;
                }
            }
            Box::pin(self.unstick()).await?;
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
        let (changes, applied) = (frozen.clone(), Applied { frame, salt: self.salt });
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
        drop(applied);
        Ok(())
    }

    /// Twice the volume may be waiting, and takes three times its size in a log and a store. That must fit the
    /// ballast's floor, which is 3/8 of the reserve, and what a full disk has left.
    pub(super) fn fit_checkpoints_to_room(&self) {
        let replicas = self.live.lock().replicas.clone();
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
    pub(super) async fn finish_frame(&self, log: &mut LogWriter) -> Outcome {
        self.failure().map_or(Ok(()), Err)?;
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
        let replicas = self.live.lock().replicas.clone();
        let each = replicas.iter().map(|replica| {
            let (replica_there, work) = (replica.clone(), work.clone());
            (&replica.disk, replica.disk.commit(Lane::Foreground, move |_| work(&replica_there)))
        });
        let outcomes: Vec<_> = replicas.iter().zip(on_all(each.collect()).await).collect();
        let failed = || outcomes.iter().filter_map(|(replica, outcome)| Some((*replica, outcome.err()?)));
        if let Some((stuck, fault)) = failed().find(|(it, fault)| *fault == Fault::Corrupt && it.store.is_stuck()) {
            self.taint(stuck, fault);
            return Err(fault);
        }
        let has_sound = outcomes.iter().any(|(replica, outcome)| outcome.is_ok() && !replica.tainted.load(Relaxed));
        let outcome = match failed().find(|(_, fault)| fault.is_shortage()) {
            Some((_, shortage)) if !has_sound => Err(shortage),
            _ => {
                for (replica, fault) in failed() {
                    log::warn!("the metadata on {} missed a commit: {fault}", replica.disk.path());
                }
                let struck = self.strike(&failed().map(|(replica, _)| replica.disk.id).collect::<Vec<_>>()).await;
                struck.map_err(|fault| failed().next().filter(|_| !fault.is_shortage()).map_or(fault, |first| first.1))
            }
        };
        outcome.inspect_err(|fault| if fault.is_shortage() { self.changed.ring() } else { self.give_up(*fault) })
    }

    pub(super) fn give_up(&self, fault: Fault) {
        log::error!("no disk can take the metadata ({fault}); the pool accepts no more changes until it is remounted");
        self.live.lock().broken = Some(fault);
        self.members.shared.news.ring();
    }

    /// Takes replicas out of use and off the roster, unless none would be left.
    pub(super) async fn strike(&self, disks: &[DiskId]) -> Outcome {
        let struck = {
            let live = &mut *self.live.lock();
            let kept: Arc<[_]> =
                live.replicas.iter().filter(|replica| !disks.contains(&replica.disk.id)).cloned().collect();
            if kept.is_empty() {
                return Err(Fault::LastReplica);
            }
            std::mem::replace(&mut live.replicas, kept)
        };
        drop(struck);
        self.record_replicas().await
    }

    /// Makes the roster list the replicas in use. Another task may have struck one and not yet recorded that.
    pub(super) async fn record_replicas(&self) -> Outcome {
        let in_use = || self.live.lock().replicas.iter().map(|replica| replica.disk.id).collect::<Vec<_>>();
        if self.members.roster().replicas == in_use() {
            return Ok(());
        }
        Box::pin(self.members.change(|roster| roster.replicas = in_use())).await
    }
}
