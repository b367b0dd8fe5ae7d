//! One replica's two logs. One takes new frames while a checkpoint empties the other. Every call here may block.

use super::frame::{self, FrameId};
use crate::disk::Disk;
use crate::io::{Access, BLOCK, Buffer, Handle, Pieces, Volume};
use crate::units::KIB;
use bytes::Bytes;
use parking_lot::Mutex;
use std::collections::BTreeMap;
use std::io::{ErrorKind, Result};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

pub const FILES: [&str; 2] = ["log.0", "log.1"];
/// A log grows by this much at least, in zeros, so that most syncs of it change no extent and cost one write.
const GROWTH: u64 = 256 * KIB;

/// The last frame that was appended.
struct Tail {
    turn: u64,
    number: u64,
    end: u64,
}

pub struct Logs {
    files: [(Arc<dyn Handle>, AtomicU64); 2],
    /// Held for a whole append.
    tail: Mutex<Option<Tail>>,
}

impl Logs {
    /// Makes them if they are missing. The next frame goes at the start of one.
    pub fn open(folder: &dyn Volume) -> Result<Logs> {
        let open = |name| -> Result<_> {
            let file = folder.open(name, Access { write: true, create: true, direct: true })?;
            Ok((file.clone(), AtomicU64::new(file.size()?)))
        };
        let logs = Logs { files: [open(FILES[0])?, open(FILES[1])?], tail: Mutex::default() };
        folder.sync_dir(".").map(|()| logs)
    }

    pub fn bytes(&self) -> u64 {
        self.files.iter().map(|(_, len)| len.load(Relaxed)).sum()
    }

    /// Writes a padded frame durably, unless it has it already. Each `turn` starts the other log afresh.
    pub fn append(&self, disk: &Disk, turn: u64, number: u64, frame: &Pieces) -> Result<()> {
        let (mut tail, (file, len)) = (self.tail.lock(), &self.files[turn as usize % 2]);
        let offset = match &*tail {
            Some(tail) if tail.number >= number => return Ok(()),
            Some(tail) if tail.turn == turn => tail.end,
            _ => 0,
        };
        let end = offset + frame.len() as u64;
        let growth = if end > len.load(Relaxed) { GROWTH } else { 0 };
        let zeros = Buffer::copies_of(&vec![0; growth as usize]);
        disk.retry_on_shortage(|| {
            file.write(&mut [frame.slices(), zeros.slices()].concat(), offset).and_then(|()| file.sync())
        })?;
        len.fetch_max(end + growth, Relaxed);
        *tail = Some(Tail { turn, number, end });
        Ok(())
    }
}

/// What a disk's logs hold.
#[derive(Default)]
pub struct LogContents {
    /// Each has passed its checksum.
    pub frames: BTreeMap<FrameId, Bytes>,
    /// The disk refused some part.
    pub is_incomplete: bool,
}

impl LogContents {
    /// The frames numbered above `after`. Unless it is `thorough`, each log is read up to the first block that starts
    /// none, which will do after a clean stop. `progress` is called after each read.
    pub fn read(folder: &dyn Volume, after: u64, thorough: bool, progress: impl Fn()) -> Result<LogContents> {
        let mut scan = LogContents::default();
        for name in FILES {
            let file = match folder.open(name, Access { direct: true, ..Access::default() }) {
                Err(error) if error.kind() == ErrorKind::NotFound => continue,
                file => file?,
            };
            let mut reader = Reader { len: file.size()?, file, offset: 0, ahead: Vec::new(), at: 0, has_failed: false };
            while reader.fill(BLOCK, &progress) {
                match reader.frame_above(after, &progress) {
                    Some((id, frame)) => drop(scan.frames.insert(id, frame)),
                    None if thorough => reader.at += BLOCK,
                    None => break,
                }
            }
            scan.is_incomplete |= reader.has_failed;
        }
        Ok(scan)
    }

    pub fn newest(&self) -> Option<FrameId> {
        self.frames.keys().copied().max_by_key(|id| id.number)
    }
}

struct Reader {
    file: Arc<dyn Handle>,
    len: u64,
    /// Of the end of `ahead`.
    offset: u64,
    ahead: Vec<u8>,
    /// How much of `ahead` has been dealt with.
    at: usize,
    has_failed: bool,
}

impl Reader {
    /// Returns whether the log has `len` more bytes. A block that cannot be read counts as zeros.
    fn fill(&mut self, len: usize, progress: &impl Fn()) -> bool {
        if (self.ahead.len() - self.at) as u64 + self.len.saturating_sub(self.offset) < len as u64 {
            return false;
        }
        while self.ahead.len() - self.at < len {
            self.ahead.drain(..std::mem::take(&mut self.at));
            let mut piece = Buffer::new((self.offset as usize).clamp(16 * BLOCK, Buffer::LARGEST));
            if self.file.read(&mut piece, self.offset).is_err() {
                for (offset, block) in (self.offset..).step_by(BLOCK).zip(piece.chunks_mut(BLOCK)) {
                    self.has_failed |= self.file.read(block, offset).inspect_err(|_| block.fill(0)).is_err();
                }
            }
            self.ahead.extend_from_slice(&piece);
            self.offset += piece.len() as u64;
            progress();
        }
        true
    }

    /// Takes the frame that starts here, if one does.
    fn frame_above(&mut self, after: u64, progress: &impl Fn()) -> Option<(FrameId, Bytes)> {
        let (id, len) = frame::peek(&self.ahead[self.at..]).filter(|(id, _)| id.number > after)?;
        let padded = frame::padded(len) as usize;
        let frame =
            self.fill(padded, progress).then(|| &self.ahead[self.at..][..len]).filter(|it| frame::is_whole(it))?;
        let frame = Bytes::copy_from_slice(frame);
        self.at += padded;
        Some((id, frame))
    }
}
