//! One disk's copy of the metadata: a store and two logs. Every call here may block.

use super::overlay::{Changes, Slice};
use super::pages::{Backend, Pages, attempt};
use super::records::{decode, encode};
use super::{Key, Row, frame};
use crate::disk::Disk;
use crate::io::{self, Access, BLOCK, Buffer, Handle, Pieces, Volume};
use crate::units::{KIB, MIB};
use bytes::Bytes;
use parking_lot::{Mutex, RwLock};
use redb::{Database, ReadOnlyTable, ReadableDatabase, ReadableTable, TableDefinition};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::io::{ErrorKind, Result};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

const STORE: &str = "meta.redb";
/// One takes new frames while a checkpoint empties the other.
const LOGS: [&str; 2] = ["log.0", "log.1"];
const ROWS: TableDefinition<&[u8], &[u8]> = TableDefinition::new("rows");
/// A log grows by this much at least, in zeros, so that most syncs of it change no extent and cost one write.
const LOG_GROWTH: u64 = 256 * KIB;
const SLICE_BYTES: usize = 2 * MIB as usize;

/// A store as of one commit.
pub struct View(ReadOnlyTable<&'static [u8], &'static [u8]>);

impl View {
    pub fn get(&self, key: &Key) -> std::result::Result<Option<Bytes>, redb::Error> {
        Ok(self.0.get(key.as_slice())?.map(|value| Bytes::copy_from_slice(value.value())))
    }

    pub fn slice(&self, prefix: &Key, from: &Key, most: usize) -> std::result::Result<Slice, redb::Error> {
        let (mut rows, mut bytes) = (Vec::new(), 0);
        for row in self.0.range(from.as_slice()..)? {
            let (key, value) = row?;
            if !key.value().starts_with(prefix.as_slice()) {
                break;
            }
            bytes += value.value().len();
            rows.push((Key::default().bytes(key.value()), Some(Bytes::copy_from_slice(value.value()))));
            if rows.len() == most || bytes > SLICE_BYTES {
                return Ok(Slice { rows, cut_short: true });
            }
        }
        Ok(Slice { rows, cut_short: false })
    }
}

/// The last frame that a store holds, and the salt of those that follow it.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Applied {
    pub frame: u64,
    pub salt: u64,
}

/// Where a frame goes. It is the same on every replica.
#[derive(Clone, Copy, Default)]
pub struct LogPosition {
    pub file: usize,
    pub offset: u64,
}

struct Log {
    file: Arc<dyn Handle>,
    len: Mutex<u64>,
}

pub struct Replica {
    pub disk: Arc<Disk>,
    /// It failed a read. It still answers what it can, until a sound one takes its place.
    pub tainted: AtomicBool,
    view: RwLock<Option<Arc<View>>>,
    store: Option<Database>,
    pages: Arc<Pages>,
    logs: [Log; 2],
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Opening {
    Create,
    Write,
    Read,
}

impl Replica {
    pub fn open(folder: &dyn Volume, disk: Arc<Disk>, opening: Opening, cache: usize) -> Result<Replica> {
        if opening == Opening::Create {
            Replica::remove(folder)?;
        }
        let access = Access { write: opening != Opening::Read, create: opening == Opening::Create, direct: false };
        let file = folder.open(STORE, access)?;
        // A killed daemon's last commit may be only in the page cache, and the next one builds on it.
        if opening == Opening::Write {
            file.sync()?;
        }
        // The cache hides damage, and keeps pages whose sync has failed as if they were written.
        file.uncache();
        let pages = Pages::new(file, disk.clone(), opening == Opening::Read)?;
        if (pages.size() == 0) != (opening == Opening::Create) {
            return Err(ErrorKind::InvalidData.into());
        }
        let log = |name| -> Result<Log> {
            let file = folder.open(name, Access { direct: true, ..access })?;
            Ok(Log { len: Mutex::new(file.size()?), file })
        };
        let logs = [log(LOGS[0])?, log(LOGS[1])?];
        let backend = Backend(pages.clone());
        let store = attempt(true, || Ok(Database::builder().set_cache_size(cache).create_with_backend(backend)?))?;
        let replica = Replica { disk, tainted: false.into(), view: RwLock::new(None), store: Some(store), pages, logs };
        if opening == Opening::Create {
            replica.apply(&Changes::new(), Applied::default())?;
            folder.sync_dir(".")?;
        }
        replica.renew_view()?;
        Ok(replica)
    }

    pub fn remove(folder: &dyn Volume) -> Result<()> {
        [LOGS[0], LOGS[1], STORE].into_iter().try_for_each(|name| match folder.remove(name) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            outcome => outcome,
        })
    }

    fn store(&self) -> &Database {
        self.store.as_ref().expect("taken only on drop")
    }

    pub fn view(&self) -> Arc<View> {
        self.view.read().clone().expect("made on opening")
    }

    fn renew_view(&self) -> Result<()> {
        let view = attempt(true, || Ok(View(self.store().begin_read()?.open_table(ROWS)?)))?;
        *self.view.write() = Some(Arc::new(view));
        self.count_bytes();
        Ok(())
    }

    fn count_bytes(&self) {
        let logs: u64 = self.logs.iter().map(|log| *log.len.lock()).sum();
        self.disk.ledger.lock().metadata_bytes = self.pages.size() + logs;
    }

    pub fn applied(&self) -> Result<Applied> {
        let row = attempt(true, || self.view().get(&Row::Applied.key()))?;
        row.and_then(|row| decode(&row).ok()).ok_or(ErrorKind::InvalidData.into())
    }

    /// Commits changes to the store, durably.
    pub fn apply(&self, changes: &Changes, applied: Applied) -> Result<()> {
        attempt(true, || {
            let mut transaction = self.store().begin_write()?;
            transaction.set_quick_repair(true);
            let mut rows = transaction.open_table(ROWS)?;
            for (key, value) in changes {
                match value {
                    Some(value) => rows.insert(key.as_slice(), &value[..])?,
                    None => rows.remove(key.as_slice())?,
                };
            }
            rows.insert(Row::Applied.key().as_slice(), &encode(&applied)[..])?;
            drop(rows);
            Ok(transaction.commit()?)
        })?;
        self.renew_view()
    }

    /// Writes a padded frame, durably.
    pub fn append(&self, at: LogPosition, frame: &Pieces) -> Result<()> {
        let log = &self.logs[at.file];
        let end = at.offset + frame.len() as u64;
        let grows = end > *log.len.lock();
        let zeros = if grows { Buffer::copies_of(&vec![0; LOG_GROWTH as usize]) } else { Pieces::default() };
        log.file.write(&mut [frame.slices(), zeros.slices()].concat(), at.offset)?;
        if grows {
            *log.len.lock() = end + LOG_GROWTH;
            self.count_bytes();
        }
        log.file.sync()
    }

    /// The frames in the logs that come after `applied`. Each log is read up to its first fault.
    pub fn frames(&self, applied: Applied) -> BTreeMap<u64, Changes> {
        let mut frames = BTreeMap::new();
        for log in &self.logs {
            let mut reader = LogReader { log, offset: 0, ahead: Vec::new(), step: 16 * BLOCK };
            while let Some((number, changes)) = reader.next(applied.salt).filter(|frame| frame.0 > applied.frame) {
                frames.insert(number, changes);
                self.disk.note_read();
            }
        }
        frames
    }
}

impl Drop for Replica {
    fn drop(&mut self) {
        self.pages.retire();
        let parts = (self.view.get_mut().take(), self.store.take());
        let _ = io::contain(|| drop(parts));
    }
}

struct LogReader<'a> {
    log: &'a Log,
    /// Of the end of `ahead`.
    offset: u64,
    ahead: Vec<u8>,
    step: usize,
}

impl LogReader<'_> {
    fn fill(&mut self, len: usize) -> Option<()> {
        while self.ahead.len() < len {
            let mut piece = Buffer::new(self.step);
            (self.offset < *self.log.len.lock()).then(|| self.log.file.read(&mut piece, self.offset).ok())??;
            self.ahead.extend_from_slice(&piece);
            self.offset += piece.len() as u64;
            self.step = (2 * self.step).min(LOG_GROWTH as usize);
        }
        Some(())
    }

    fn next(&mut self, salt: u64) -> Option<(u64, Changes)> {
        self.fill(BLOCK)?;
        let (number, len) = frame::peek(salt, &self.ahead)?;
        let padded = frame::padded(len) as usize;
        self.fill(padded)?;
        let changes = frame::verify(&self.ahead[..len])?;
        self.ahead.drain(..padded);
        Some((number, changes))
    }
}
