//! One disk's copy of the metadata: a store and two logs. Every call here may block.

use super::log::{self, Logs};
use super::overlay::Changes;
use super::store::{self, Applied, Store};
use crate::disk::Disk;
use crate::io::{Pieces, Volume};
use std::io::{ErrorKind, Result};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

/// What a replica is made of.
pub const REPLICA_FILES: [&str; 3] = [store::FILE, log::FILES[0], log::FILES[1]];

pub struct Replica {
    pub disk: Arc<Disk>,
    pub store: Arc<Store>,
    /// It failed a read. It still answers what it can, until a sound one takes its place.
    pub tainted: AtomicBool,
    /// `None` in a read-only pool.
    logs: Option<Arc<Logs>>,
    store_bytes: AtomicU64,
}

impl Replica {
    pub fn new(disk: Arc<Disk>, store: Arc<Store>, logs: Option<Logs>) -> Result<Arc<Replica>> {
        let replica = Replica { disk, store, tainted: false.into(), logs: logs.map(Arc::new), store_bytes: 0.into() };
        replica.measure_store().map(|()| Arc::new(replica))
    }

    /// The same replica, with its damaged store opened anew.
    pub fn with_store(&self, store: Arc<Store>) -> Arc<Replica> {
        let (disk, logs, store_bytes) = (self.disk.clone(), self.logs.clone(), self.store_bytes.load(Relaxed).into());
        Arc::new(Replica { disk, store, tainted: true.into(), logs, store_bytes })
    }

    pub fn remove(folder: &dyn Volume) -> Result<()> {
        [store::SUCCESSOR].into_iter().chain(REPLICA_FILES).try_for_each(|name| remove_file(folder, name))
    }

    fn measure_store(&self) -> Result<()> {
        self.store_bytes.store(self.store.pages.file.handle().allocated()?, Relaxed);
        self.count_bytes();
        Ok(())
    }

    fn count_bytes(&self) {
        self.disk.ledger.lock().metadata_bytes =
            self.store_bytes.load(Relaxed) + self.logs.as_deref().map_or(0, Logs::bytes);
    }

    pub fn apply(&self, changes: &Changes, applied: Applied) -> Result<()> {
        self.store.apply(changes, Some(applied)).and_then(|()| self.measure_store())
    }

    pub fn append(&self, turn: u64, number: u64, frame: &Pieces) -> Result<()> {
        self.logs.as_ref().ok_or(ErrorKind::ReadOnlyFilesystem)?.append(&self.disk, turn, number, frame)?;
        self.count_bytes();
        Ok(())
    }
}

/// Succeeds if there is no such file.
pub fn remove_file(folder: &dyn Volume, name: &str) -> Result<()> {
    folder.remove(name).or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })
}
