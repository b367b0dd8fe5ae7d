//! Adding, dropping and verifying replicas while the table is in use.

use super::overlay::Slice;
use super::pages::attempt;
use super::recovery::open_replica;
use super::replica::{Applied, Opening, Replica};
use super::{Key, Meta};
use crate::disk::{Disk, Fault, Lane, Outcome};
use crate::ids::DiskId;
use crate::io::{Latch, Volume};
use std::sync::Arc;

const ROWS_PER_STEP: usize = 20_000;

fn continuation(slice: &Slice) -> Option<Key> {
    slice.rows.last().filter(|_| slice.cut_short).map(|(key, _)| key.clone().successor())
}

impl Meta {
    /// Builds a replica on a disk that has none in use, and lists it. Only one may be built at a time.
    ///
    /// It is copied in steps between checkpoints, and takes part in those, so that writers are never held up for long.
    pub async fn add_replica(&self, disk: &Arc<Disk>, cancel: &Latch) -> Outcome {
        self.settle_roster().await?;
        let replica = Arc::new(disk.unless_hung(open_replica(&self.members, disk, Opening::Create)).await?);
        *self.stores.lock().await = Some(replica.clone());
        let copied = self.copy_rows(&replica, cancel).await;

        let mut rebuilding = self.stores.lock().await;
        let mut newcomer = rebuilding.take();
        copied?;
        // With the log held too, no frame falls between its store and its joining.
        let mut log = self.log.lock().await;
        let frame = self.freeze(&mut log).await?;
        self.apply_frozen(frame, &mut newcomer).await?;
        let newcomer = newcomer.ok_or(Fault::Absent)?;
        {
            let live = &mut *self.live.lock();
            live.replicas = live.replicas.iter().cloned().chain([newcomer]).collect();
        }
        self.settle_roster().await
    }

    async fn copy_rows(&self, replica: &Arc<Replica>, cancel: &Latch) -> Outcome {
        let mut next = Some(Key::default());
        while let Some(from) = next {
            let rebuilding = self.stores.lock().await;
            rebuilding.as_ref().filter(|_| !cancel.is_set()).ok_or(Fault::Absent)?;
            let replicas = self.live.lock().replicas.clone();
            let slice =
                self.ask(&replicas, Lane::Foreground, move |view| view.slice(&Key::default(), &from, ROWS_PER_STEP));
            let slice = slice.await?;
            next = continuation(&slice);
            let (disk, replica) = (&replica.disk, replica.clone());
            let write = move |_: &dyn Volume| replica.apply(&slice.rows.into_iter().collect(), Applied::default());
            disk.unless_hung(disk.commit(Lane::Foreground, write)).await?;
        }
        Ok(())
    }

    /// Takes a disk's replica out of use, unless it is the last.
    pub async fn drop_replica(&self, disk: DiskId) -> Outcome {
        let (_stores, _log) = (self.stores.lock().await, self.log.lock().await);
        self.strike(&[disk]).await
    }

    /// Deletes what is left on a disk of a replica that is not in use.
    pub async fn remove_leftovers(&self, disk: &Arc<Disk>) -> Outcome {
        self.settle_roster().await?;
        if self.members.roster().replicas.contains(&disk.id) {
            return Ok(());
        }
        Meta::remove_files(disk).await
    }

    pub async fn remove_files(disk: &Arc<Disk>) -> Outcome {
        disk.ledger.lock().metadata_bytes = 0;
        disk.unless_hung(disk.commit(Lane::Foreground, Replica::remove)).await
    }

    /// Reads every replica from its disk, and taints those that fail.
    pub async fn verify(&self, lane: Lane) {
        let replicas = self.live.lock().replicas.clone();
        let each = replicas.iter().map(|replica| async move {
            match replica.disk.unless_hung(self.read_through(replica, lane)).await {
                Ok(()) | Err(Fault::Hung | Fault::Absent) => {}
                Err(fault) => self.taint(replica, fault),
            }
        });
        futures_util::future::join_all(each.collect::<Vec<_>>()).await;
    }

    async fn read_through(&self, replica: &Replica, lane: Lane) -> Outcome {
        // A second opening has no cache to hide damage. The first one's view keeps the pages from being reused.
        let stores = self.stores.lock().await;
        let (_pinned, twin) =
            (replica.view(), Arc::new(open_replica(&self.members, &replica.disk, Opening::Read).await?));
        drop(stores);
        let mut next = Some(Key::default());
        while let Some(from) = next {
            let twin = twin.clone();
            let read = move |_: &dyn Volume| attempt(true, || twin.view().slice(&Key::default(), &from, ROWS_PER_STEP));
            next = continuation(&replica.disk.call(lane, read).await?);
        }
        Ok(())
    }

    /// Lets go of every replica. Later reads and commits fail.
    pub fn close(&self) {
        let replicas = {
            let live = &mut *self.live.lock();
            live.broken.get_or_insert(Fault::Absent);
            std::mem::take(&mut live.replicas)
        };
        drop(replicas);
    }
}
