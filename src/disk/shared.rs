//! What all the disks of a pool have in common.

use crate::events::Recorder;
use crate::io::{Bell, Workers};
use crate::settings::Settings;
use parking_lot::RwLock;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize};

pub struct Shared {
    pub workers: Arc<Workers>,
    pub read_only: bool,
    /// For whatever the operator should be able to look up later.
    pub events: Arc<Recorder>,
    /// Rung when a disk's condition changes, or something else may call for background work.
    pub news: Bell,
    /// Rung when somebody else deletes from a disk, or a disk has yet to be watched for that.
    pub deletions: Bell,
    /// Rung when some disk's clock is due.
    pub chunks_synced: Bell,
    pub(super) descriptor_limit: AtomicU64,
    pub(super) settings: RwLock<Arc<Settings>>,
    pub(super) disk_count: AtomicUsize,
}

impl Shared {
    pub fn new(workers: Arc<Workers>, read_only: bool) -> Arc<Shared> {
        Arc::new(Shared {
            workers,
            read_only,
            events: Arc::default(),
            news: Bell::default(),
            deletions: Bell::default(),
            chunks_synced: Bell::default(),
            descriptor_limit: u64::MAX.into(),
            settings: Default::default(),
            disk_count: 1.into(),
        })
    }

    pub fn settings(&self) -> Arc<Settings> {
        self.settings.read().clone()
    }
}
