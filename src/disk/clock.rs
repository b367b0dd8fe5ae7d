//! A disk's clock: a small file that is rewritten soon after its chunks are, and whose value the metadata records.
//!
//! A disk that was put back from an older image shows an earlier time than the metadata has for it. Metadata that has
//! lost its latest frames ends before the frame that some clock names.

use super::requests::Requests;
use super::room::Room;
use super::{Lane, Outcome, Shared};
use crate::ids::Serial;
use crate::io::{Access, BLOCK, Buffer, Volume};
use crc_fast::crc32_iscsi;
use std::io::{IoSlice, Result};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

pub(super) const FILE: &str = "clock";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Clock {
    pub time: Serial,
    /// A frame of the metadata that was durable then.
    pub frame: u64,
}

impl Clock {
    /// Time, frame and their CRC32C, in 8 little-endian bytes each.
    fn encode(self) -> [[u8; 8]; 3] {
        let fields = [self.time.0, self.frame].map(u64::to_le_bytes);
        [fields[0], fields[1], u64::from(crc32_iscsi(fields.as_flattened())).to_le_bytes()]
    }

    /// One that is missing or damaged reads as the earliest time, which has its disk verified.
    pub(super) fn read(folder: &dyn Volume) -> Clock {
        let mut fields = [[0; 8]; 3];
        let read = folder.open(FILE, Access::default()).and_then(|file| file.read(fields.as_flattened_mut(), 0));
        let clock = Clock { time: Serial(u64::from_le_bytes(fields[0])), frame: u64::from_le_bytes(fields[1]) };
        if read.is_ok() && clock.encode() == fields { clock } else { Clock::default() }
    }

    fn write(self, folder: &dyn Volume) -> Result<()> {
        let file = folder.open(FILE, Access { write: true, create: true, direct: true })?;
        let is_new = file.size()? < BLOCK as u64;
        if is_new {
            folder.sync_dir(".")?;
        }
        file.write(&mut [IoSlice::new(&Buffer::copy_of(self.encode().as_flattened()))], 0)?;
        file.sync()
    }
}

pub(super) struct ClockWriter {
    shared: Arc<Shared>,
    requests: Arc<Requests>,
    room: Arc<Room>,
    is_due: AtomicBool,
}

impl ClockWriter {
    pub fn new(shared: &Arc<Shared>, requests: &Arc<Requests>, room: &Arc<Room>) -> Arc<Self> {
        Arc::new(Self { shared: shared.clone(), requests: requests.clone(), room: room.clone(), is_due: false.into() })
    }

    /// Has the clock written at the next chance.
    pub fn make_due(&self) {
        self.is_due.store(true, Ordering::SeqCst);
        self.shared.chunks_synced.ring();
    }

    /// Writes the clock if chunks have been synced since it was last written. Returns whether it did.
    pub async fn advance(&self, clock: Clock) -> Outcome<bool> {
        if !self.is_due.swap(false, Ordering::SeqCst) {
            return Ok(false);
        }
        let room = self.room.clone();
        let written =
            self.requests.commit(Lane::Foreground, move |folder| room.retry_on_shortage(|| clock.write(folder))).await;
        written.inspect_err(|_| self.is_due.store(true, Ordering::SeqCst)).map(|()| true)
    }
}
