//! Keeping a disk's ballast at the size that its ledger asks for, and spending it when the disk is full.

use super::flow::Kind;
use super::folder::Folder;
use super::health::Health;
use super::requests::Requests;
use super::{Fault, Lane, Ledger, Outcome};
use crate::units::KIB;
use parking_lot::Mutex;
use std::sync::Arc;
use std::time::Duration;

/// The ballast first released for a refused write. Each further release is twice the last.
const FIRST_RELEASE: u64 = 128 * KIB;
/// Descriptors are short only until other requests end.
pub(super) const DESCRIPTOR_TRIES: u32 = 12;

pub fn descriptor_rest(tries: u32) -> Duration {
    Duration::from_micros(250 << tries)
}

pub(super) struct Room {
    health: Arc<Health>,
    requests: Arc<Requests>,
    ledger: Arc<Mutex<Ledger>>,
}

impl Room {
    pub fn new(health: &Arc<Health>, requests: &Arc<Requests>, ledger: &Arc<Mutex<Ledger>>) -> Arc<Self> {
        Arc::new(Self { health: health.clone(), requests: requests.clone(), ledger: ledger.clone() })
    }

    /// Asks the filesystem how full it is, and with `adjusts`, brings the ballast to its size at rest.
    pub async fn sample(self: &Arc<Self>, adjusts: bool) -> Outcome {
        let room = self.clone();
        self.requests
            .perform(Kind::Call, Lane::Foreground, move |folder| {
                let (volume, mut ballast) = (&*folder.volume, folder.ballast.lock());
                let counted = room.ledger.lock().taken;
                let (size, space) = (ballast.size(volume)?, volume.space()?);
                let target = {
                    let ledger = &mut *room.ledger.lock();
                    ledger.record_sample(space, size, counted);
                    let target = if adjusts { ledger.ballast_at_rest().min(size + space.available) } else { size };
                    // Before it shrinks, so that no write is accepted on the strength of what is about to go.
                    ledger.ballast = size.min(target);
                    target
                };
                if target < size {
                    ballast.release(volume, size, target)?;
                } else if target > size {
                    let size = ballast.grow(volume, target, target)?;
                    room.ledger.lock().ballast = size;
                }
                Ok(())
            })
            .await
    }

    /// Grows the ballast until it can back `more` bytes of writes.
    pub async fn take_room(self: &Arc<Self>, more: u64) -> Outcome {
        let room = self.clone();
        let taken = self.requests.perform(Kind::Call, Lane::Foreground, move |folder| {
            let mut ballast = folder.ballast.lock();
            let (least, most) = match &*room.ledger.lock() {
                ledger if ledger.can_back(more) => return Ok(true),
                ledger => (ledger.ballast_needed(more), ledger.ballast_wanted(more)),
            };
            let size = ballast.grow(&*folder.volume, least, most)?;
            let ledger = &mut *room.ledger.lock();
            ledger.ballast = size;
            if size < least {
                ledger.note_full();
            }
            Ok(size >= least)
        });
        taken.await?.then_some(()).ok_or(Fault::NoSpace)
    }

    /// Frees ballast for accepted data that the disk has refused. Returns whether there was any.
    pub async fn spend_room(self: &Arc<Self>, bytes: u64) -> bool {
        let (room, floor) = (self.clone(), self.ledger.lock().floor_for_data());
        let spend = move |folder: &Folder| Ok(room.release_ballast(folder, bytes.max(FIRST_RELEASE), floor));
        self.requests.perform(Kind::Call, Lane::Foreground, spend).await == Ok(true)
    }

    fn release_for_metadata(&self, folder: &Folder, bytes: u64) -> bool {
        self.ledger.lock().overdraw(bytes);
        self.release_ballast(folder, bytes, 0)
    }

    fn release_ballast(&self, folder: &Folder, bytes: u64, floor: u64) -> bool {
        let mut ballast = folder.ballast.lock();
        let Ok((before, after)) = ballast.release(&*folder.volume, bytes, floor) else { return false };
        let ledger = &mut *self.ledger.lock();
        ledger.ballast = before;
        ledger.note_full();
        ledger.ballast = after;
        after < before
    }

    /// Repeats a blocking call on the metadata or the labels for as long as ballast or descriptors can be freed for it.
    pub fn retry_on_shortage<T>(&self, mut call: impl FnMut() -> std::io::Result<T>) -> std::io::Result<T> {
        let mut tries = 0;
        loop {
            let outcome = call();
            let (Err(error), Ok(folder)) = (&outcome, self.health.folder()) else { return outcome };
            match Fault::from(error) {
                Fault::NoSpace if self.release_for_metadata(&folder, FIRST_RELEASE << tries.min(20)) => {}
                fault if fault.is_process_limit() && tries < DESCRIPTOR_TRIES => {
                    folder.close_idle_files();
                    std::thread::sleep(descriptor_rest(tries));
                }
                _ => return outcome,
            }
            tries += 1;
        }
    }
}
