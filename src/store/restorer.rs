//! Putting back what somebody else deletes from the pool's folders.
//!
//! Labels and metadata are written again from memory and from their open files, and so is a chunk file that was open.
//! Any other copy is delisted, so that repair makes a new one. The last copy of a chunk stays listed, in case it is put
//! back, and its files are named as damaged.

use super::cache::ChunkCache;
use super::clocks::Clocks;
use super::context::Context;
use super::copy::Copy;
use super::delist::Delister;
use super::owners::Owners;
use super::stall::Stalls;
use super::sweep::Sweeper;
use crate::blocks::BlockSet;
use crate::disk::{Disk, Fault, FileName, Outcome, PendingChecks};
use crate::events::{Kind, Level};
use crate::ids::DiskId;
use crate::io;
use crate::meta::{Damage, REPLICA_FILES};
use futures_util::future::join_all;
use futures_util::stream::{self, StreamExt};
use parking_lot::Mutex;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

/// Whoever deletes one file is about to delete more.
const GATHERING: Duration = Duration::from_millis(200);
const RETRY: Duration = Duration::from_secs(2);
const AT_ONCE: usize = 8;
/// After this many chunks, the labels and the metadata get another turn.
const CHUNKS_PER_ROUND: usize = 1024;

#[derive(Clone, Copy, Default, PartialEq)]
struct Lack {
    labels: bool,
    replica: bool,
}

/// What became of a deleted chunk file.
#[derive(Clone, Copy, PartialEq)]
enum Fate {
    /// Nothing referred to it.
    Unmissed,
    Rewritten,
    Delisted,
    /// It was the last copy.
    Lost,
    /// It can still be read, and must be looked at again.
    Waiting,
}

pub struct Restorer {
    cx: Arc<Context>,
    clocks: Arc<Clocks>,
    stalls: Arc<Stalls>,
    chunks: Arc<ChunkCache>,
    delister: Arc<Delister>,
    sweeper: Arc<Sweeper>,
    owners: Arc<dyn Owners>,
    rounds: async_lock::Mutex<()>,
    /// Rounds under way.
    busy: AtomicUsize,
    /// The disks that were last seen without a label, or without a file of their replica.
    lacking: Mutex<BTreeMap<DiskId, Lack>>,
}

impl Restorer {
    pub fn new(
        cx: &Arc<Context>,
        clocks: &Arc<Clocks>,
        stalls: &Arc<Stalls>,
        chunks: &Arc<ChunkCache>,
        delister: &Arc<Delister>,
        sweeper: &Arc<Sweeper>,
        owners: &Arc<dyn Owners>,
    ) -> Arc<Self> {
        Arc::new(Self {
            cx: cx.clone(),
            clocks: clocks.clone(),
            stalls: stalls.clone(),
            chunks: chunks.clone(),
            delister: delister.clone(),
            sweeper: sweeper.clone(),
            owners: owners.clone(),
            rounds: Default::default(),
            busy: Default::default(),
            lacking: Default::default(),
        })
    }

    /// Whether a disk is known to lack files that have yet to be put back.
    pub fn is_lacking(&self, disk: &Disk) -> bool {
        disk.has_lost_chunks() || self.lacking.lock().contains_key(&disk.id)
    }

    pub fn has_work(self: &Arc<Self>) -> bool {
        let is_due = |disk: &Arc<Disk>| disk.pending_checks() != PendingChecks::default() || self.is_lacking(disk);
        self.reachable_members().iter().filter(|disk| disk.condition().is_writable()).any(is_due)
            || self.busy.load(SeqCst) > 0
    }

    /// Watches every disk from now on.
    pub(super) fn start(self: &Arc<Self>) {
        let this = self.clone();
        self.cx.workers.spawn(async move {
            let bell = &this.cx.members.shared.deletions;
            loop {
                let is_done = this.round().await == Ok(true) || this.cx.is_read_only();
                let rest = async {
                    if is_done {
                        bell.heard().await
                    } else {
                        _ = io::within(RETRY, bell.heard()).await
                    }
                    io::sleep(GATHERING).await;
                };
                if this.cx.stopping.unless_set(rest).await.is_none() {
                    return;
                }
            }
        });
    }

    /// Deals with every deletion so far, and has the disks watched. Returns whether nothing has to be tried again.
    pub async fn round(self: &Arc<Self>) -> Outcome<bool> {
        let _turn = self.rounds.lock().await;
        self.busy.fetch_add(1, SeqCst);
        let outcome = self.restore_all().await;
        self.busy.fetch_sub(1, SeqCst);
        outcome
    }

    /// For a pool that is closing: looks at every disk, heard of or not, and fails if the next mount would miss
    /// something that is still open now.
    pub async fn last_round(self: &Arc<Self>) -> Outcome {
        for _ in 0..3 {
            self.reachable_members()
                .iter()
                .for_each(|disk| disk.request_checks(PendingChecks { top: true, chunks: false }));
            if self.round().await == Ok(true) {
                break;
            }
        }
        let is_lacking = |disk: &DiskId| self.lacking.lock().get(disk).is_some_and(|lack| lack.replica);
        let replicas = self.cx.meta.replicas();
        if !replicas.is_empty() && replicas.iter().all(|(disk, _)| is_lacking(disk)) {
            return Err(Fault::Vanished);
        }
        for name in self.reachable_members().iter().flat_map(|disk| disk.lost_chunks()) {
            let chunk = self.chunks.get(name.key).await?;
            let copies: Vec<_> = chunk.state.lock().complete().cloned().collect();
            if !copies.is_empty() && copies.iter().all(|copy| copy.disk.has_lost(copy.serial)) {
                return Err(Fault::Vanished);
            }
        }
        Ok(())
    }

    async fn restore_all(self: &Arc<Self>) -> Outcome<bool> {
        let mut put_off = BTreeSet::new();
        loop {
            let disks = self.reachable_members();
            let tops = self.restore_tops(&disks).await;
            if self.cx.is_read_only() {
                return tops.map(|()| true);
            }
            let each = disks.iter().map(|disk| {
                let mut names = disk.lost_chunks();
                names.retain(|name| !put_off.contains(&name.serial));
                names.truncate(CHUNKS_PER_ROUND);
                self.restore_chunks(disk, names)
            });
            let fates = join_all(each.collect::<Vec<_>>()).await.into_iter().collect::<Outcome<Vec<_>>>()?.concat();
            if fates.is_empty() {
                return tops.map(|()| put_off.is_empty());
            }
            put_off.extend(fates.iter().filter(|(_, fate)| *fate == Fate::Waiting).map(|(name, _)| name.serial));
            self.cx.members.shared.news.ring();
        }
    }

    async fn restore_tops(self: &Arc<Self>, disks: &[Arc<Disk>]) -> Outcome {
        self.lacking.lock().retain(|id, _| disks.iter().any(|disk| disk.id == *id));
        let looks = join_all(disks.iter().map(|disk| self.look(disk)).collect::<Vec<_>>()).await;
        let mut outcome: Outcome = looks.into_iter().collect();
        let lacking = self.lacking.lock().clone();
        if lacking.is_empty() || self.cx.is_read_only() {
            return outcome;
        }
        let needy = || disks.iter().filter(|disk| lacking.contains_key(&disk.id) && disk.condition().is_writable());
        // The metadata first: labels without it are of no use.
        for disk in needy().filter(|disk| lacking[&disk.id].replica) {
            outcome = outcome.and(self.cx.meta.rewrite_replica(disk).await);
        }
        if needy().any(|disk| lacking[&disk.id].labels) {
            outcome = outcome.and(self.cx.members.change(|_| ()).await);
        }
        for disk in needy() {
            outcome = outcome.and(self.look(disk).await);
            if self.lacking.lock().contains_key(&disk.id) {
                outcome = outcome.and(Err(Fault::Vanished));
            } else {
                disk.record(Level::Info, Kind::Recovery, "has its labels and metadata again");
            }
        }
        outcome
    }

    /// Does the checks that are pending on a disk.
    async fn look(self: &Arc<Self>, disk: &Arc<Disk>) -> Outcome {
        disk.hear_deletions();
        let mut checks = disk.take_pending_checks();
        let is_new = !disk.is_watched() && !self.cx.stopping.is_set();
        checks.top |= is_new || self.lacking.lock().contains_key(&disk.id);
        let look = async {
            if is_new || checks.chunks {
                disk.watch_for_deletions().await?;
            }
            if checks.chunks {
                disk.find_lost_open_files().await?;
            }
            if checks.top {
                self.look_at_top(disk).await?;
            }
            if checks.chunks {
                disk.record(Level::Warning, Kind::Recovery, "may have lost chunk files, and is searched");
                self.sweeper.search(disk.id).await?;
            }
            Ok(())
        };
        match disk.unless_hung(look).await {
            // It is being emptied, and to ask it again and again would keep the others awake.
            Err(_) if disk.is_damaged() => Ok(()),
            outcome => outcome.inspect_err(|_| disk.request_checks(checks)),
        }
    }

    async fn look_at_top(self: &Arc<Self>, disk: &Arc<Disk>) -> Outcome {
        let is_replica = || self.cx.meta.replicas().iter().any(|(id, _)| *id == disk.id);
        let was_replica = is_replica();
        let top = match disk.list_folder().await {
            Err(Fault::Vanished) => None,
            top => Some(top?),
        };
        let lack = Lack {
            labels: top.as_ref().is_none_or(|top| !top.has_labels()),
            replica: was_replica && is_replica() && top.as_ref().is_none_or(|top| !top.has_all(&REPLICA_FILES)),
        };
        if lack == Lack::default() || self.cx.members.roster().member(disk.id).is_none() {
            self.lacking.lock().remove(&disk.id);
        } else if self.lacking.lock().insert(disk.id, lack).is_none() {
            let what = "has had labels or metadata deleted from its .keelfs folder; stop whatever deletes there";
            disk.record(Level::Error, Kind::Fault, what);
        }
        match top {
            _ if self.cx.is_read_only() => {}
            // The directory that serves as the disk is gone too.
            None => disk.set_damaged(),
            Some(top) if !top.has_clock() => {
                disk.make_clock_due();
                self.clocks.advance().await?;
            }
            Some(_) => {}
        }
        Ok(())
    }

    fn reachable_members(self: &Arc<Self>) -> Vec<Arc<Disk>> {
        let (roster, mut disks) = (self.cx.members.roster(), self.cx.members.disks());
        disks.retain(|disk| disk.condition().is_reachable() && roster.member(disk.id).is_some());
        disks
    }

    async fn restore_chunks(
        self: &Arc<Self>,
        disk: &Arc<Disk>,
        names: Vec<FileName>,
    ) -> Outcome<Vec<(FileName, Fate)>> {
        let each = names.into_iter().map(|name| async move {
            let (fate, this_there, disk) = (Arc::new(Mutex::new(Fate::Waiting)), self.clone(), disk.clone());
            let fate_there = fate.clone();
            let restore = async move { this_there.restore_chunk(&disk, name).await.map(|it| *fate_there.lock() = it) };
            if let Err(fault) = self.stalls.unless_stalled(restore).await {
                log::debug!("{} was not put back: {fault}", name.path());
            }
            (name, *fate.lock())
        });
        let fates: Vec<_> = stream::iter(each.collect::<Vec<_>>()).buffer_unordered(AT_ONCE).collect().await;
        let with = |fate: Fate| fates.iter().filter(move |(_, other)| *other == fate).map(|(name, _)| name);
        let lost = with(Fate::Lost).map(|name| (name.key, BlockSet::of(0..self.cx.geometry.blocks()))).collect();
        self.owners.tell(&lost, Damage::Unreadable).await?;
        with(Fate::Lost).for_each(|name| disk.forget_loss(name.serial));

        let [rewritten, delisted, lost] = [Fate::Rewritten, Fate::Delisted, Fate::Lost].map(|fate| with(fate).count());
        if let all @ 1.. = rewritten + delisted + lost {
            let what = format!(
                "has had {all} chunk files deleted: {rewritten} were written again, {delisted} are left to repair, and \
                 {lost} were last copies; stop whatever deletes in its .keelfs folder"
            );
            disk.record(Level::Error, Kind::Fault, &what);
        }
        Ok(fates)
    }

    async fn restore_chunk(self: &Arc<Self>, disk: &Arc<Disk>, name: FileName) -> Outcome<Fate> {
        // Putting back what was there must not wait for room in the metadata.
        let _ = self.cx.meta.admit().await;
        let chunk = self.chunks.get(name.key).await?;
        let chunk = chunk.flushing().await;
        let is_it = |copy: &Copy| copy.serial == name.serial && copy.disk.id == disk.id;
        let (is_copy, is_arriving, blocks) = {
            let state = chunk.state.lock();
            let is_copy = state.copies.iter().any(|copy| is_it(copy) && copy.exists);
            let listed = state.record.as_ref().map(|record| record.blocks.clone()).unwrap_or_default();
            (is_copy, state.is_watched_for(name.serial), state.occupied().with(&listed))
        };
        let fate = match (is_copy, disk.keeps_open(name.serial)) {
            // A move writes to its target without the lock.
            (false, _) if is_arriving => return Ok(Fate::Waiting),
            (false, _) => Fate::Unmissed,
            // Repair reads it through its descriptor.
            (true, true) if !disk.condition().is_writable() => return Ok(Fate::Waiting),
            (true, true) => {
                // Blocks that were just unlisted are left out, so that must be durable first.
                self.cx.meta.flush_all().await?;
                let data =
                    blocks.runs().map(|run| self.cx.geometry.position(run.start)..self.cx.geometry.position(run.end));
                let extents = std::iter::once(0..self.cx.geometry.position(0)).chain(data).collect();
                return disk.rewrite_chunk(name, self.cx.members.serial(), extents).await.map(|()| Fate::Rewritten);
            }
            (true, false) => match disk.has_chunk(name).await? {
                // Somebody has put it back.
                true => Fate::Unmissed,
                false => {
                    self.delister.delist(&mut self.cx.meta.begin(), &chunk, is_it);
                    if chunk.state.lock().copies.iter().any(is_it) {
                        return Ok(Fate::Lost);
                    }
                    Fate::Delisted
                }
            },
        };
        disk.forget_loss(name.serial);
        Ok(fate)
    }
}
