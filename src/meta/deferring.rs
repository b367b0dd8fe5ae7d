//! A file whose changes wait in memory, in order, while its disk is full.
//!
//! An error returned to redb would stop the store for good, reads included. Since the changes later reach the disk in
//! their order, with their syncs, a crash finds only states that it could have found anyway.

use crate::disk::{Disk, Fault};
use crate::io::Handle;
use bytes::Bytes;
use parking_lot::Mutex;
use std::io::{IoSlice, Result};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

#[derive(Clone)]
pub enum Change {
    Write(u64, Bytes),
    Resize(u64),
    Sync,
}

/// Any number of threads may read it, and one at a time change it. Every call may block.
pub struct DeferringFile {
    file: Arc<dyn Handle>,
    disk: Arc<Disk>,
    /// Everything since the last sync that succeeded, since one that fails may have dropped any of it.
    unsynced: Mutex<Vec<Change>>,
    is_deferring: AtomicBool,
}

impl DeferringFile {
    /// With `read_only` it defers from the start: redb writes even to open a store after a crash.
    pub fn new(file: Arc<dyn Handle>, disk: Arc<Disk>, read_only: bool) -> DeferringFile {
        DeferringFile { file, disk, unsynced: Mutex::default(), is_deferring: read_only.into() }
    }

    pub fn handle(&self) -> &dyn Handle {
        &*self.file
    }

    pub fn is_deferring(&self) -> bool {
        self.is_deferring.load(SeqCst)
    }

    /// Has `read` fill `into` from the file, and lays what is waiting over that.
    pub fn read(&self, into: &mut [u8], offset: u64, read: impl FnOnce(&mut [u8]) -> Result<()>) -> Result<()> {
        let end = offset + into.len() as u64;
        let overlapping = |change: &Change| match change {
            Change::Write(at, bytes) if *at < end && offset < at + bytes.len() as u64 => Some((*at, bytes.clone())),
            _ => None,
        };
        // Before the read, or a change that is written meanwhile would be in neither.
        let waiting: Vec<_> = if self.is_deferring() {
            self.unsynced.lock().iter().filter_map(overlapping).collect()
        } else {
            Vec::new()
        };
        read(into)?;
        for (at, bytes) in waiting {
            let (start, stop) = (at.max(offset), end.min(at + bytes.len() as u64));
            into[(start - offset) as usize..(stop - offset) as usize]
                .copy_from_slice(&bytes[(start - at) as usize..(stop - at) as usize]);
        }
        Ok(())
    }

    /// Never fails for lack of room.
    pub fn change(&self, change: Change) -> Result<()> {
        self.unsynced.lock().push(change.clone());
        if self.is_deferring() {
            return Ok(());
        }
        let is_full = |outcome: &Result<()>| outcome.as_ref().is_err_and(|error| Fault::from(error) == Fault::NoSpace);
        let mut outcome = self.perform(&change);
        if is_full(&outcome) {
            self.is_deferring.store(true, SeqCst);
            outcome = self.resume();
        } else if outcome.is_ok() && matches!(change, Change::Sync) {
            self.unsynced.lock().clear();
        }
        if is_full(&outcome) { Ok(()) } else { outcome }
    }

    /// Writes what is waiting, if there is room now.
    pub fn resume(&self) -> Result<()> {
        if self.is_deferring() {
            self.disk.retry_on_shortage(|| self.replay())?;
            self.is_deferring.store(false, SeqCst);
        }
        Ok(())
    }

    fn replay(&self) -> Result<()> {
        let waiting = self.unsynced.lock().clone();
        for changes in waiting.split_inclusive(|change| matches!(change, Change::Sync)) {
            changes.iter().try_for_each(|change| self.perform(change))?;
            if let Some(Change::Sync) = changes.last() {
                self.unsynced.lock().drain(..changes.len());
            }
        }
        Ok(())
    }

    fn perform(&self, change: &Change) -> Result<()> {
        match change {
            Change::Write(offset, bytes) => self.file.write(&mut [IoSlice::new(bytes)], *offset),
            Change::Resize(len) => self.file.resize(*len),
            Change::Sync => self.file.sync().inspect(|()| self.disk.note_synced()),
        }
    }
}
