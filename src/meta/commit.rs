//! Making changes durable: frames into the logs, and checkpoints into the stores.
//!
//! Every replica that the roster lists holds everything acknowledged. One that fails is therefore struck off the
//! roster before the commit that it missed returns.

use super::overlay::Changes;
use super::replica::{Applied, LogPosition, Replica};
use super::{Meta, Stamp, frame};
use crate::disk::{Fault, Lane, Outcome, on_all};
use crate::ids::DiskId;
use crate::io::{BLOCK, Buffer};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

#[derive(Default)]
pub(super) struct LogWriter {
    position: LogPosition,
}

impl Meta {
    pub fn is_durable(&self, stamp: Stamp) -> bool {
        self.durable.load(SeqCst) >= stamp.0
    }

    /// Returns once `stamp` is durable. Callers that wait together share one frame.
    pub async fn flush(&self, stamp: Stamp) -> Outcome {
        if self.is_durable(stamp) {
            return Ok(());
        }
        let mut log = self.log.lock().await;
        if self.is_durable(stamp) { Ok(()) } else { Box::pin(self.write_frame(&mut log, false)).await }
    }

    pub async fn flush_all(&self) -> Outcome {
        let stamp = self.begin().stamp();
        self.flush(stamp).await
    }

    /// Comes before any change that a user asks for. It keeps the overlay and the log within bounds.
    pub async fn admit(self: &Arc<Self>) -> Outcome {
        if self.members.shared.read_only {
            return Err(Fault::ReadOnly);
        }
        let volume = {
            let live = self.live.lock();
            live.broken.map_or(Ok(live.overlay.volume), Err)?
        };
        if volume > 2 * self.checkpoint_volume {
            return Box::pin(self.checkpoint_above(self.checkpoint_volume)).await;
        }
        if volume > self.checkpoint_volume && !self.checkpoint_started.swap(true, SeqCst) {
            let meta = self.clone();
            self.members.shared.workers.spawn(async move {
                let _ = meta.checkpoint_above(meta.checkpoint_volume).await;
                meta.checkpoint_started.store(false, SeqCst);
            });
        }
        Ok(())
    }

    /// Moves everything into the stores, which empties the overlay and the log.
    pub async fn checkpoint(&self) -> Outcome {
        self.checkpoint_above(0).await
    }

    async fn checkpoint_above(&self, volume: usize) -> Outcome {
        let mut rebuilding = self.stores.lock().await;
        if self.live.lock().overlay.volume <= volume {
            return Ok(());
        }
        let frame = self.freeze(&mut *self.log.lock().await).await?;
        self.apply_frozen(frame, &mut rebuilding).await
    }

    /// Logs what is pending, sets it all aside for the stores, and turns to the other log. Returns the last frame.
    pub(super) async fn freeze(&self, log: &mut LogWriter) -> Outcome<u64> {
        self.write_frame(log, true).await?;
        log.position = LogPosition { file: 1 - log.position.file, offset: 0 };
        Ok(self.durable.load(SeqCst))
    }

    pub(super) async fn apply_frozen(&self, frame: u64, rebuilding: &mut Option<Arc<Replica>>) -> Outcome {
        let (frozen, applied) = (self.live.lock().overlay.frozen.clone(), Applied { frame, salt: self.salt });
        let apply = move |replica: &Replica| replica.apply(&frozen, applied);
        self.on_every_replica(apply.clone()).await?;
        if let Some(replica) = rebuilding.clone() {
            let disk = replica.disk.clone();
            if disk.unless_hung(disk.commit(Lane::Foreground, move |_| apply(&replica))).await.is_err() {
                *rebuilding = None;
            }
        }
        let applied = std::mem::take(&mut self.live.lock().overlay.frozen);
        drop(applied);
        Ok(())
    }

    async fn write_frame(&self, log: &mut LogWriter, freeze: bool) -> Outcome {
        let (number, bytes) = {
            let live = &mut *self.live.lock();
            live.broken.map_or(Ok(()), Err)?;
            let changes: Changes = std::mem::take(&mut live.overlay.unlogged);
            live.frame += u64::from(!changes.is_empty());
            let bytes = (!changes.is_empty()).then(|| frame::encode(self.salt, live.frame, &changes));
            live.overlay.logged.extend(changes);
            live.overlay.volume += BLOCK;
            if freeze {
                live.overlay.frozen = Arc::new(std::mem::take(&mut live.overlay.logged));
                live.overlay.volume = 0;
            }
            (live.frame, bytes)
        };
        let Some(bytes) = bytes else { return Ok(()) };
        let (position, pieces) = (log.position, Buffer::copies_of(&bytes));
        log.position.offset += frame::padded(bytes.len());
        self.on_every_replica(move |replica| replica.append(position, &pieces)).await?;
        self.durable.store(number, SeqCst);
        Ok(())
    }

    async fn on_every_replica(
        &self,
        work: impl Fn(&Replica) -> std::io::Result<()> + Clone + Send + 'static,
    ) -> Outcome {
        let replicas = self.live.lock().replicas.clone();
        let each = replicas.iter().map(|replica| {
            let (replica_there, work) = (replica.clone(), work.clone());
            (&replica.disk, replica.disk.commit(Lane::Foreground, move |_| work(&replica_there)))
        });
        let outcomes = on_all(each.collect()).await;
        let failed: Vec<_> = replicas
            .iter()
            .zip(outcomes)
            .filter_map(|(replica, outcome)| Some((replica.disk.id, outcome.err()?)))
            .collect();
        for (disk, fault) in &failed {
            log::warn!("the metadata on {} missed a commit: {fault}", self.members.disk(*disk).path());
        }
        let struck = match failed.first() {
            None if !replicas.is_empty() => self.settle_roster().await,
            first => {
                let disks: Vec<_> = failed.iter().map(|(disk, _)| *disk).collect();
                self.strike(&disks).await.map_err(|fault| first.map_or(fault, |(_, first)| *first))
            }
        };
        struck.inspect_err(|fault| {
            log::error!(
                "no disk can take the metadata ({fault}); the pool accepts no more changes until it is remounted"
            );
            self.live.lock().broken = Some(*fault);
            self.members.shared.news.ring();
        })
    }

    /// Takes replicas out of use and off the roster, unless none would be left.
    pub(super) async fn strike(&self, disks: &[DiskId]) -> Outcome {
        let struck = {
            let live = &mut *self.live.lock();
            let kept: Arc<[_]> =
                live.replicas.iter().filter(|replica| !disks.contains(&replica.disk.id)).cloned().collect();
            if kept.is_empty() {
                return Err(Fault::Absent);
            }
            std::mem::replace(&mut live.replicas, kept)
        };
        drop(struck);
        self.settle_roster().await
    }

    /// Makes the roster list the replicas in use. Another task may have struck one and not yet recorded that.
    pub(super) async fn settle_roster(&self) -> Outcome {
        let in_use = || self.live.lock().replicas.iter().map(|replica| replica.disk.id).collect::<Vec<_>>();
        if self.members.roster().replicas == in_use() {
            return Ok(());
        }
        Box::pin(self.members.change(|roster| roster.replicas = in_use())).await
    }
}
