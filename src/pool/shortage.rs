//! What happens when room runs out. A write is accepted only out of room that the ballast holds. Data that a disk
//! refuses all the same waits in memory and is tried again, and new writes are refused meanwhile.

use super::Pool;
use super::chunk::Chunk;
use super::write_back::Goal;
use crate::disk::{Condition, Disk, Fault, Outcome};
use crate::events::{Event, Kind};
use crate::io::{self, either, finish_all};
use smallvec::SmallVec;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

/// A small file that no pack can take goes into a log and a store, whose pages are partly empty.
const SMALL_FILE_FACTOR: u64 = 3;
const RETRIES_AT_ONCE: usize = 16;

/// Ballast on the metadata's disks for a small file in memory. It is given back on drop.
#[derive(Default)]
pub struct Backing {
    disks: SmallVec<Arc<Disk>, 3>,
    bytes: u64,
}

impl Drop for Backing {
    fn drop(&mut self) {
        self.disks.iter().for_each(|disk| disk.ledger.lock().back(self.bytes, 0));
    }
}

/// Whether a write must wait for more ballast there. A disk in trouble is not asked, since it would hold up writes that
/// can do without it.
pub fn lacks_ballast(disk: &Disk, bytes: u64) -> bool {
    !disk.ledger.lock().can_back(bytes) && disk.condition() == Condition::Good
}

impl Pool {
    /// Returns once a disk's ballast can back `bytes` more, or with `false` if the disk failed to say.
    pub(super) async fn take_room(self: &Arc<Self>, disk: &Arc<Disk>, bytes: u64) -> Outcome<bool> {
        loop {
            let freed = self.memory.freed.listen();
            let is_backing = disk.ledger.lock().is_backing();
            match either(disk.take_room(bytes), disk.stalls(false)).await {
                Some(Ok(())) => return Ok(true),
                // Overwrites give their ballast back once they are written.
                Some(Err(Fault::NoSpace)) if is_backing && !self.is_starved() => {
                    self.write_everything_soon();
                    io::within(Duration::from_millis(2), freed).await;
                }
                Some(Err(fault)) if fault.is_shortage() => return Err(fault),
                _ => return Ok(false),
            }
        }
    }

    /// Needs two of the metadata's disks, or the only one.
    pub(super) async fn back_small_file(self: &Arc<Self>, len: usize) -> Outcome<Backing> {
        let (roster, bytes) = (self.members.roster(), len as u64 * SMALL_FILE_FACTOR);
        let (mut backing, mut short) = (Backing { disks: SmallVec::new(), bytes }, Vec::new());
        let mut back = |disk: Arc<Disk>| {
            disk.ledger.lock().back(0, bytes);
            backing.disks.push(disk);
            backing.disks.len()
        };
        let mut backed = 0;
        for disk in roster.replicas.iter().map(|disk| self.members.disk(*disk)) {
            if lacks_ballast(&disk, bytes) { short.push(disk) } else { backed = back(disk) }
        }
        // A full disk is not asked again for every file while the others will do.
        short.retain(|disk| backed < 2 || disk.ledger.lock().usage().room() > 0);
        for disk in short {
            if Box::pin(self.take_room(&disk, bytes)).await.is_ok() {
                backed = back(disk);
            }
        }
        if backed >= roster.replicas.len().min(2) { Ok(backing) } else { Err(Fault::NoSpace) }
    }

    /// Whether accepted changes are waiting for room or descriptors.
    pub fn is_starved(&self) -> bool {
        self.chores.has_waiting.load(SeqCst) || self.meta.is_waiting_for_room()
    }

    /// Comes before any write. What was accepted earlier gets its chance first.
    pub(super) async fn refuse_while_starved(self: &Arc<Self>) -> Outcome {
        if self.is_starved() {
            Box::pin(self.retry_waiting()).await;
        }
        if self.is_starved() { Err(Fault::NoSpace) } else { Ok(()) }
    }

    pub(super) fn wait_for_room(&self, chunk: &Arc<Chunk>, fault: Fault) {
        let pending = &mut *self.pending.lock();
        pending.waiting.insert(chunk.key, chunk.clone());
        self.chores.retry.ring();
        if !self.chores.has_waiting.swap(true, SeqCst) {
            let what = format!("written data is waiting in memory, and new writes are refused: {fault}");
            self.members.shared.events.record(Event::error(Kind::Pool, what));
        }
    }

    pub(super) fn stop_waiting(&self, chunk: &Chunk) {
        if self.chores.has_waiting.load(SeqCst) {
            let pending = &mut *self.pending.lock();
            if pending.waiting.remove(&chunk.key).is_some() && pending.waiting.is_empty() {
                self.chores.has_waiting.store(false, SeqCst);
                self.members.shared.events.record(Event::info(Kind::Pool, "no written data is waiting any more"));
            }
        }
    }

    pub async fn retry_waiting(self: &Arc<Self>) {
        let Some(_retrying) = self.chores.retrying.try_lock() else { return self.chores.retry.ring() };
        let _ = self.reclaim(None).await;
        let _ = self.meta.catch_up().await;
        let waiting: Vec<_> = self.pending.lock().waiting.values().cloned().collect();
        let retries = waiting.into_iter().map(|chunk| {
            let pool = self.clone();
            self.unless_stalled(async move { pool.write_back(&chunk, Goal::Durable).await })
        });
        let _ = finish_all(retries, RETRIES_AT_ONCE).await;
    }
}
