//! Having the disks' ballast hold the room for a write, before that is accepted.

use super::context::Context;
use super::flusher::Flusher;
use super::queue::WriteQueue;
use crate::disk::{Condition, Disk, Fault, Outcome};
use crate::io::{self, either};
use smallvec::SmallVec;
use std::sync::Arc;
use std::time::Duration;

/// A small file that no pack can take goes into a log and a store, whose pages are partly empty.
const SMALL_FILE_FACTOR: u64 = 3;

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

pub struct Backer {
    cx: Arc<Context>,
    queue: Arc<WriteQueue>,
    flusher: Arc<Flusher>,
}

impl Backer {
    pub fn new(cx: &Arc<Context>, queue: &Arc<WriteQueue>, flusher: &Arc<Flusher>) -> Arc<Self> {
        Arc::new(Self { cx: cx.clone(), queue: queue.clone(), flusher: flusher.clone() })
    }

    /// Returns once a disk's ballast can back `bytes` more, or with `false` if the disk failed to say.
    pub(super) async fn take_room(self: &Arc<Self>, disk: &Arc<Disk>, bytes: u64) -> Outcome<bool> {
        loop {
            let freed = self.cx.memory.freed().listen();
            let is_backing = disk.ledger.lock().is_backing();
            match either(disk.take_room(bytes), disk.stalls(false)).await {
                Some(Ok(())) => return Ok(true),
                // Overwrites give their ballast back once they are written.
                Some(Err(Fault::NoSpace)) if is_backing && !self.queue.is_starved() => {
                    self.flusher.write_everything_soon();
                    io::within(Duration::from_millis(2), freed).await;
                }
                Some(Err(fault)) if fault.is_shortage() => return Err(fault),
                _ => return Ok(false),
            }
        }
    }

    /// Needs two of the metadata's disks, or the only one.
    pub async fn back_small_file(self: &Arc<Self>, len: usize) -> Outcome<Backing> {
        let (roster, bytes) = (self.cx.members.roster(), len as u64 * SMALL_FILE_FACTOR);
        let (mut backing, mut short) = (Backing { disks: SmallVec::new(), bytes }, Vec::new());
        let mut back = |disk: Arc<Disk>| {
            disk.ledger.lock().back(0, bytes);
            backing.disks.push(disk);
            backing.disks.len()
        };
        let mut backed = 0;
        for disk in roster.replicas.iter().map(|disk| self.cx.members.disk(*disk)) {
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
}
