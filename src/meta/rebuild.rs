//! Adding, replacing, dropping and verifying replicas while the table is in use.
//!
//! A new store is copied from all the others together, each row from whichever has it, and is read back before it
//! counts. No store that can still be read goes before one that is whole has taken over.

use super::Key;
use super::commit::{Committer, Successor};
use super::log::Logs;
use super::overlay::Changes;
use super::pages::catch_read_errors;
use super::read::Reader;
use super::recovery::open_store;
use super::replica::{Replica, remove_file};
use super::replica_set::ReplicaSet;
use super::state::Live;
use super::store::{self, Opening, Store};
use crate::disk::{Disk, Fault, Feature, Lane, Members, Outcome};
use crate::events::{Kind, Level};
use crate::ids::DiskId;
use crate::io::{Latch, Volume};
use async_lock::MutexGuard;
use parking_lot::Mutex;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

const ROWS_PER_STEP: usize = 20_000;

/// The value of [`Builder::building`]. A function that takes a reference to it needs that lock held.
#[derive(Default)]
pub(super) struct Building(());

async fn commit_on<T: Send + 'static>(
    disk: &Arc<Disk>,
    work: impl FnOnce(&dyn Volume) -> std::io::Result<T> + Send + 'static,
) -> Outcome<T> {
    disk.unless_hung(disk.commit(Lane::Foreground, work)).await
}

pub(super) async fn remove_files(disk: &Arc<Disk>) -> Outcome {
    disk.ledger.lock().metadata_bytes = 0;
    commit_on(disk, Replica::remove).await
}

pub(super) struct Builder {
    members: Arc<Members>,
    live: Arc<Mutex<Live>>,
    replicas: Arc<ReplicaSet>,
    reader: Arc<Reader>,
    committer: Arc<Committer>,
    building: async_lock::Mutex<Building>,
}

impl Builder {
    pub fn new(
        members: &Arc<Members>,
        live: &Arc<Mutex<Live>>,
        replicas: &Arc<ReplicaSet>,
        reader: &Arc<Reader>,
        committer: &Arc<Committer>,
    ) -> Arc<Self> {
        Arc::new(Self {
            members: members.clone(),
            live: live.clone(),
            replicas: replicas.clone(),
            reader: reader.clone(),
            committer: committer.clone(),
            building: Default::default(),
        })
    }

    /// While the guard lives, no store is built, reopened or deleted.
    pub async fn pause(&self) -> MutexGuard<'_, Building> {
        self.building.lock().await
    }

    /// Builds a replica on a disk that has none in use, and lists it.
    pub async fn add_replica(&self, disk: &Arc<Disk>, cancel: &Latch) -> Outcome {
        self.keep_unless_superseded(disk).await?;
        self.remove_leftovers(disk).await?;
        self.build(&*self.building.lock().await, disk, cancel).await
    }

    /// A store that is out of use may have the last good copy of rows that are damaged in the others.
    async fn keep_unless_superseded(&self, disk: &Arc<Disk>) -> Outcome {
        let _building = self.building.lock().await;
        if self.members.roster().replicas.contains(&disk.id) || !disk.list_folder().await?.has_all(&[store::FILE]) {
            return Ok(());
        }
        let others = self.replicas.in_use();
        // A store that was built across a gap reads well, and lacks rows all the same.
        for other in others.iter() {
            if self.verify_replica(other, Lane::Foreground).await.is_ok() && self.live.lock().lost.is_empty() {
                return Ok(());
            }
        }
        commit_on(disk, |folder| folder.rename(store::FILE, store::KEPT).and_then(|()| folder.sync_dir("."))).await?;
        let what = format!("keeps its old metadata as .keelfs/{}, since no replica is sound", store::KEPT);
        disk.record(Level::Warning, Kind::Metadata, &what);
        Ok(())
    }

    /// Writes a disk's store and logs anew, under their usual names. Until then the open files serve, even if deleted.
    pub async fn rewrite_replica(&self, disk: &Arc<Disk>) -> Outcome {
        let building = self.building.lock().await;
        let holds_one = self.replicas.list().iter().any(|(id, _)| *id == disk.id);
        if holds_one { self.build(&building, disk, &Latch::default()).await } else { Ok(()) }
    }

    /// Gives each tainted replica a sound store, or where its disk cannot hold two, drops it for a sound one elsewhere.
    pub async fn heal(&self) -> Outcome {
        self.heal_those(|replica| replica.tainted.load(Relaxed)).await
    }

    async fn heal_those(&self, is_chosen: impl Fn(&Replica) -> bool) -> Outcome {
        let building = self.building.lock().await;
        let (mut chosen, mut unhealed) = (self.replicas.in_use().to_vec(), Vec::new());
        chosen.retain(|replica| is_chosen(replica));
        for disk in chosen.into_iter().map(|replica| replica.disk.clone()).collect::<Vec<_>>() {
            let size = disk.ledger.lock().metadata_bytes;
            let has_room = disk.condition().is_writable() && disk.ledger.lock().usage().metadata_room() > size;
            // With little room, a successor is the last resort.
            if !has_room && self.strike_for_a_sound_one(&disk).await.is_ok() {
                // A new replica needs the room that these files take.
                let _ = remove_files(&disk).await;
                continue;
            }
            match self.build(&building, &disk, &Latch::default()).await {
                Ok(()) => log::info!("the metadata on {} is healed", disk.path()),
                Err(fault) => unhealed.push((disk, fault)),
            }
        }
        for (disk, fault) in unhealed {
            self.strike_for_a_sound_one(&disk).await.map_err(|_| fault)?;
        }
        Ok(())
    }

    /// Lets checkpoints go on past stores that have met a bad page.
    ///
    /// A damaged store may have the only good copy of other rows, so it stays until it has a successor. Where none can
    /// be built, it is opened anew to divert its changes, and if it sticks again, to correct flipped bits too.
    pub async fn unstick(&self) -> Outcome {
        let Err(fault) = self.heal_those(|replica| replica.store.is_stuck()).await else { return Ok(()) };
        let (_building, _stores) = (self.building.lock().await, self.committer.pause_checkpoints().await);
        let replicas = self.replicas.in_use();
        for stuck in replicas.iter().filter(|replica| replica.store.is_stuck()) {
            let (was_diverting, was_correcting) = (stuck.store.is_diverting(), stuck.store.pages.is_correcting());
            if was_diverting && was_correcting {
                return Err(fault);
            }
            self.members.start_using(&[Feature::DivertedChanges]).await?;
            let corrects = was_diverting || was_correcting;
            let store = open_store(&self.members, &stuck.disk, store::FILE, Opening::Write, corrects);
            let store = stuck.disk.unless_hung(store).await?;
            store.start_diverting();
            self.replicas.replace(stuck, stuck.with_store(store));
            stuck.disk.record(Level::Warning, Kind::Metadata, "keeps its damaged metadata until a new copy fits");
        }
        Ok(())
    }

    /// Takes a disk's replica out of use, unless it is the last. If the others are damaged, it heals them first.
    pub async fn drop_replica(&self, id: DiskId) -> Outcome {
        let disk = self.members.disk(id);
        if !disk.condition().is_reachable() || self.replicas.list().iter().all(|(other, _)| *other != id) {
            let _paused = self.committer.pause().await;
            return self.replicas.strike(&[id]).await;
        }
        if self.strike_for_a_sound_one(&disk).await.is_ok() {
            return Ok(());
        }
        self.heal_those(|replica| replica.disk.id != id && replica.tainted.load(Relaxed)).await?;
        self.strike_for_a_sound_one(&disk).await
    }

    /// Strikes a disk's replica once another has been read from end to end.
    async fn strike_for_a_sound_one(&self, disk: &Disk) -> Outcome {
        let others = self.replicas.in_use();
        let mut failure = Fault::LastReplica;
        for other in others.iter().filter(|other| other.disk.id != disk.id && !other.tainted.load(Relaxed)) {
            match self.verify_replica(other, Lane::Foreground).await {
                Ok(()) => {
                    let _paused = self.committer.pause().await;
                    if self.replicas.list().contains(&(other.disk.id, false)) {
                        return self.replicas.strike(&[disk.id]).await;
                    }
                }
                // That replica may be sound, and serve another time.
                Err(fault) if fault.is_interruption() || fault.is_shortage() => failure = fault,
                Err(_) => {}
            }
        }
        Err(failure)
    }

    /// Makes a store beside whatever the disk has, and puts it in use.
    ///
    /// It is copied in steps between checkpoints, and takes part in those, so that writers are never held up for long.
    async fn build(&self, _: &Building, disk: &Arc<Disk>, cancel: &Latch) -> Outcome {
        let remove_successor = || commit_on(disk, |folder| remove_file(folder, store::SUCCESSOR));
        remove_successor().await?;
        let built = async {
            let store =
                disk.unless_hung(open_store(&self.members, disk, store::SUCCESSOR, Opening::Create, false)).await?;
            *self.committer.pause_checkpoints().await = Successor::Growing(store.clone());
            self.copy_rows(&store, cancel).await?;
            disk.unless_hung(self.read_through(&store, store::SUCCESSOR, Lane::Foreground)).await?;
            self.install(store).await
        };
        let built = built.await;
        if built.is_err() {
            *self.committer.pause_checkpoints().await = Successor::None;
            let _ = remove_successor().await;
        }
        self.members.measure().await;
        built
    }

    async fn copy_rows(&self, store: &Arc<Store>, cancel: &Latch) -> Outcome {
        let mut next = Some(Key::default());
        while let Some(from) = next {
            let successor = self.committer.pause_checkpoints().await;
            successor.store()?;
            if cancel.is_set() {
                return Err(Fault::Cancelled);
            }
            let replicas = self.replicas.in_use();
            let slice = self.reader.salvage(&replicas, Lane::Foreground, Key::default(), from, ROWS_PER_STEP).await?;
            next = slice.next_key();
            let (rows, store_there) = (slice.rows.into_iter().filter(|(_, value)| value.is_some()), store.clone());
            commit_on(&store.disk, move |_| store_there.apply(&rows.collect(), None)).await?;
        }
        Ok(())
    }

    /// Brings a copied store up to the last frame, gives it the store's name, and lists it.
    async fn install(&self, store: Arc<Store>) -> Outcome {
        // With the log held too, no frame is written between its last rows and its being listed.
        let mut paused = self.committer.pause().await;
        std::mem::take(&mut *paused.successor).store()?;
        paused.finish_frame().await?;
        let (changes, applied): (Changes, _) = {
            let live = self.live.lock();
            (live.overlay.durable().chain(live.lost.rows()).collect(), self.committer.applied(live.frame))
        };
        let (disk, disk_there) = (store.disk.clone(), store.disk.clone());
        let replica = commit_on(&disk, move |folder| {
            store.apply(&changes, Some(applied))?;
            Replica::new(disk_there.clone(), store, Some(disk_there.retry_on_shortage(|| Logs::open(folder))?))
        });
        let (replica, disk_there) = (replica.await?, disk.clone());
        let renamed = commit_on(&disk, move |folder| {
            disk_there.retry_on_shortage(|| folder.rename(store::SUCCESSOR, store::FILE))?;
            Ok(disk_there.retry_on_shortage(|| folder.sync_dir(".")).map_err(Fault::from))
        });
        match renamed.await {
            Ok(Ok(())) => {}
            Err(fault) if fault.is_shortage() => return Err(fault),
            // Either store may have the name after a crash, so neither can be kept up to date.
            Err(fault) | Ok(Err(fault)) => {
                self.replicas.strike(&[disk.id]).await.inspect_err(|_| self.replicas.give_up(fault))?;
                return Err(fault);
            }
        }
        self.replicas.put(replica);
        self.replicas.record().await
    }

    /// Deletes what is left on a disk of a replica that is not in use.
    pub async fn remove_leftovers(&self, disk: &Arc<Disk>) -> Outcome {
        let _building = self.building.lock().await;
        self.replicas.record().await?;
        if self.members.roster().replicas.contains(&disk.id) {
            return commit_on(disk, |folder| remove_file(folder, store::SUCCESSOR)).await;
        }
        if self.members.roster().member(disk.id).is_none_or(|member| member.leaving) {
            commit_on(disk, |folder| remove_file(folder, store::KEPT)).await?;
        }
        remove_files(disk).await
    }

    /// Reads every replica from its disk, and taints those that fail.
    pub async fn verify(&self, lane: Lane) {
        let replicas = self.replicas.in_use();
        futures_util::future::join_all(replicas.iter().map(|it| self.verify_replica(it, lane)).collect::<Vec<_>>())
            .await;
    }

    async fn verify_replica(&self, replica: &Replica, lane: Lane) -> Outcome {
        let read = replica.disk.unless_hung(self.read_through(&replica.store, store::FILE, lane)).await;
        read.inspect_err(|fault| self.replicas.taint(replica, *fault))
    }

    async fn read_through(&self, store: &Store, name: &'static str, lane: Lane) -> Outcome {
        // A second opening has no cache to hide damage. The first one's view keeps the pages from being reused.
        let stores = self.committer.pause_checkpoints().await;
        if !self.members.shared.read_only && store.pages.file.is_deferring() {
            return Err(Fault::NoSpace);
        }
        let (_pinned, twin) = (store.view(), open_store(&self.members, &store.disk, name, Opening::Read, false).await?);
        drop(stores);
        let mut next = Some(Key::default());
        while let Some(from) = next {
            let twin = twin.clone();
            let read =
                move |_: &dyn Volume| catch_read_errors(|| twin.view().slice(&Key::default(), &from, ROWS_PER_STEP));
            let slice = store.disk.call(lane, read).await?;
            next = slice.next_key();
        }
        Ok(())
    }
}
