//! What an open pool keeps in memory of its metadata.

use super::commit::LogWriter;
use super::lost::Lost;
use super::overlay::Overlay;
use super::rebuild::{Building, Successor};
use super::records::Counters;
use super::replica::Replica;
use crate::disk::{ErrorCounts, Fault, Geometry, Members};
use crate::events::{Kind, Level};
use crate::ids::DiskId;
use crate::io::Bell;
use crate::plan::{Class, Tally};
use parking_lot::Mutex;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};

/// What one batch at a time may change.
#[derive(Default)]
pub(super) struct Live {
    pub overlay: Overlay,
    /// The number of the last frame that was cut.
    pub frame: u64,
    pub counters: Counters,
    pub timeline: Arc<super::Timeline>,
    pub census: BTreeMap<Class, Tally>,
    pub replicas: Arc<[Arc<Replica>]>,
    /// No replica could take a commit. Nothing more is accepted, since nothing more could be kept.
    pub broken: Option<Fault>,
    /// The last commit, or the last checkpoint, lacked room and is waiting for it.
    pub logs_are_full: bool,
    pub stores_are_full: bool,
    pub lost: Lost,
}

pub struct Meta {
    /// Rung when there is something to commit.
    pub changed: Bell,
    pub(super) members: Arc<Members>,
    pub(super) geometry: Geometry,
    pub(super) live: Mutex<Live>,
    pub(super) durable: AtomicU64,
    pub(super) salt: u64,
    pub(super) building: async_lock::Mutex<Building>,
    /// Held for a whole checkpoint.
    pub(super) stores: async_lock::Mutex<Successor>,
    pub(super) log: async_lock::Mutex<LogWriter>,
    pub(super) checkpoint_started: AtomicBool,
    pub(super) checkpoint_volume: AtomicUsize,
}

impl Meta {
    pub(super) fn new(members: Arc<Members>, live: Live) -> Arc<Meta> {
        let meta = Meta {
            changed: Bell::default(),
            geometry: members.roster().chunk_size,
            members,
            durable: live.frame.into(),
            live: live.into(),
            salt: uuid::Uuid::new_v4().as_u64_pair().1,
            building: Default::default(),
            stores: Default::default(),
            log: Default::default(),
            checkpoint_started: false.into(),
            checkpoint_volume: 0.into(),
        };
        meta.fit_checkpoints_to_room();
        Arc::new(meta)
    }

    /// Whether changes are waiting for room on the replicas' disks.
    pub fn is_waiting_for_room(&self) -> bool {
        let live = self.live.lock();
        live.logs_are_full || live.stores_are_full
    }

    /// Whether enough replicas have room for the table to grow: two, or the only one.
    pub fn can_grow(&self) -> bool {
        let live = self.live.lock();
        // Pages are left half full as they split.
        let pending = 2 * live.overlay.unstored() as u64;
        let roomy = live.replicas.iter().filter(|replica| replica.disk.ledger.lock().usage().metadata_room() > pending);
        !live.logs_are_full && !live.stores_are_full && roomy.count() >= live.replicas.len().min(2)
    }

    /// What no replica could supply, and the rest of the table has yet to be mended for.
    pub fn lost(&self) -> Lost {
        self.live.lock().lost.clone()
    }

    pub fn counters(&self) -> Counters {
        self.live.lock().counters
    }

    pub fn census(&self) -> Vec<(Class, Tally)> {
        self.live.lock().census.iter().map(|(class, tally)| (class.clone(), *tally)).collect()
    }

    pub fn failure(&self) -> Option<Fault> {
        self.live.lock().broken
    }

    /// The disks with a replica in use, and for each whether it has failed a read.
    pub fn replicas(&self) -> Vec<(DiskId, bool)> {
        self.live.lock().replicas.iter().map(|replica| (replica.disk.id, replica.tainted.load(Relaxed))).collect()
    }

    /// Marks a replica for replacement, if `fault` shows that it is damaged.
    pub(super) fn taint(&self, replica: &Replica, fault: Fault) {
        let is_damage = !fault.is_shortage() && !fault.is_interruption();
        if is_damage && !replica.tainted.swap(true, Relaxed) {
            replica.disk.add_errors(ErrorCounts { checksum: (fault == Fault::Corrupt).into(), ..Default::default() });
            replica.disk.record(Level::Warning, Kind::Metadata, &format!("has damaged metadata: {fault}"));
            self.members.shared.news.ring();
        }
    }
}
