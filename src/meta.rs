//! Names, inodes and the chunk map: typed tables in one ordered key space, replicated on several disks.
//!
//! A change goes to an overlay in memory, from there to a log on every replica's disk, and at a checkpoint into the
//! store beside each log. Recovery is opening a store and replaying the log.
//!
//! The locks, in the order in which they are taken:
//!
//! | Lock | Held across |
//! |---|---|
//! | `Builder::building` | Building, reopening or deleting a store |
//! | `Committer::stores` | A checkpoint, or one step of copying rows to a successor |
//! | `Committer::log` | Writing a frame to every replica |
//! | `Members::changing` | Writing the labels |
//! | `Logs::tail` | One blocking append, on a worker thread |
//! | `live`, which all parts share | No wait and no I/O. An open [`Batch`] holds it |
//!
//! The other locks of [`crate::disk`] come after all of these. `Store::view`, `Store::applied`, `Pages::sums` and
//! `DeferringFile::unsynced` are held only to read or change their value, and nothing is taken inside them.

mod batch;
mod checkpoint;
mod commit;
mod correction;
mod deferring;
mod frame;
mod history;
mod key;
mod key_part;
mod log;
mod lost;
mod overlay;
mod pages;
mod read;
mod rebuild;
mod records;
mod recovery;
mod refill;
mod replay;
mod replica;
mod replica_set;
mod shares;
mod state;
mod step;
mod store;
mod table;
mod tables;
mod timeline;
mod view;

use crate::disk::{Disk, Fault, Geometry, Lane, Members, Outcome};
use crate::ids::DiskId;
use crate::io::{Bell, Latch, Volume};
use crate::plan::{Class, Tally};
use bytes::Bytes;
use checkpoint::Checkpointer;
use commit::Committer;
use key::Key;
use lost::Gap;
use parking_lot::Mutex;
use read::{Cursor, Reader};
use rebuild::Builder;
use replica_set::ReplicaSet;
use state::Live;
use std::sync::Arc;

pub use batch::{Batch, Stamp};
pub use history::{BodyId, Death, Origin, SavedXattrs, Snapshot, User, Versioned};
pub use key_part::{Compound, EndedName, KeyPart, Name};
pub use lost::Lost;
pub use records::{Body, ChunkRecord, Counters, Damage, Entry, Epochs, Inode, Kind, Listing, Mapping, Reference, Time};
pub use recovery::Expected;
pub use refill::Refill;
pub use replica::REPLICA_FILES;
pub use shares::Shares;
pub use table::{Scan, Table};
pub use tables::*;
pub use timeline::Timeline;

/// The table of an open pool. It wires the parts from the bottom up, and hands each call to the one whose job it is.
pub struct Meta {
    /// Rung when there is something to commit.
    pub changed: Arc<Bell>,
    members: Arc<Members>,
    geometry: Geometry,
    live: Arc<Mutex<Live>>,
    replicas: Arc<ReplicaSet>,
    reader: Arc<Reader>,
    committer: Arc<Committer>,
    builder: Arc<Builder>,
    checkpointer: Arc<Checkpointer>,
}

impl Meta {
    fn new(members: Arc<Members>, live: Live) -> Arc<Meta> {
        let (geometry, changed, live) = (members.roster().chunk_size, Arc::default(), Arc::new(Mutex::new(live)));
        let replicas = ReplicaSet::new(&members, &live);
        let reader = Reader::new(&members, &live, &replicas);
        let committer = Committer::new(&members, &live, &replicas, &changed);
        let builder = Builder::new(&members, &live, &replicas, &reader, &committer);
        let checkpointer = Checkpointer::new(&members, &live, &committer, &builder);
        Arc::new(Meta { changed, members, geometry, live, replicas, reader, committer, builder, checkpointer })
    }

    /// Makes an empty table on these disks.
    pub async fn create(members: Arc<Members>, disks: &[DiskId]) -> Outcome<Arc<Meta>> {
        recovery::create(members, disks).await
    }

    /// Reads the table, and changes nothing yet.
    pub async fn open(members: Arc<Members>, expected: &Expected) -> Outcome<Arc<Meta>> {
        recovery::open(members, expected).await
    }

    /// The latest frame in the logs of a disk that may have held a replica.
    pub fn last_logged(folder: &dyn Volume, after: u64) -> std::io::Result<u64> {
        recovery::last_logged(folder, after)
    }

    /// Notes that commits are missing. It must come before [`Meta::start_logging`].
    pub fn note_lost_frames(&self) {
        // With the replayed frames, so that no store has them without knowing of the loss.
        let live = &mut *self.live.lock();
        live.lost.add(Gap::Frames);
        Arc::make_mut(&mut live.overlay.frozen).extend(live.lost.rows());
    }

    /// Brings every replica to the same frame and gives them this mount's salt. It must come before any change.
    pub fn start_logging(&self) -> impl Future<Output = Outcome> {
        self.checkpointer.checkpoint_above(usize::MAX)
    }

    /// Lets go of every replica. Later reads and commits fail.
    pub fn close(&self) {
        self.replicas.close();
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
        self.replicas.failure()
    }

    fn get(&self, key: Key) -> impl Future<Output = Outcome<Option<Bytes>>> {
        self.reader.get(key)
    }

    fn scan(&self, prefix: Key) -> Cursor<'_> {
        self.reader.scan(prefix)
    }

    /// Reads every row of every table, so that [`Meta::lost`] has all gaps.
    pub async fn find_gaps(&self, lane: Lane) -> Outcome {
        let mut rows = self.scan(Key::default()).surviving().in_lane(lane);
        while rows.next().await?.is_some() {}
        Ok(())
    }

    pub fn begin(&self) -> Batch<'_> {
        Batch::begin(self)
    }

    /// Changes whenever the table does.
    pub fn version(&self) -> u64 {
        self.live.lock().overlay.version
    }

    /// Begins only if nothing has changed since `version`, so that what was read since then still holds.
    pub fn begin_at(&self, version: u64) -> Option<Batch<'_>> {
        Some(self.begin()).filter(|batch| batch.version() == version)
    }

    pub fn is_durable(&self, stamp: Stamp) -> bool {
        self.committer.is_durable(stamp)
    }

    pub fn durable_frame(&self) -> u64 {
        self.committer.durable_frame()
    }

    /// Returns once `stamp` is durable.
    pub fn flush(&self, stamp: Stamp) -> impl Future<Output = Outcome> {
        self.committer.flush(stamp)
    }

    pub async fn flush_all(&self) -> Outcome {
        let stamp = self.begin().stamp();
        self.flush(stamp).await
    }

    /// Makes everything durable, and finishes a checkpoint that lacked room.
    pub async fn catch_up(&self) -> Outcome {
        let flushed = self.flush_all().await;
        if self.live.lock().stores_are_full {
            flushed.and(self.checkpointer.checkpoint_above(usize::MAX).await)
        } else {
            flushed
        }
    }

    /// Comes before any change that a user asks for. It keeps the overlay and the log within bounds.
    pub fn admit(&self) -> impl Future<Output = Outcome> {
        self.checkpointer.admit()
    }

    /// Moves everything into the stores, which empties the overlay and the log.
    pub fn checkpoint(&self) -> impl Future<Output = Outcome> {
        self.checkpointer.checkpoint_above(0)
    }

    /// The disks with a replica in use, and for each whether it has failed a read.
    pub fn replicas(&self) -> Vec<(DiskId, bool)> {
        self.replicas.list()
    }

    pub fn add_replica(&self, disk: &Arc<Disk>, cancel: &Latch) -> impl Future<Output = Outcome> {
        self.builder.add_replica(disk, cancel)
    }

    pub fn rewrite_replica(&self, disk: &Arc<Disk>) -> impl Future<Output = Outcome> {
        self.builder.rewrite_replica(disk)
    }

    pub fn drop_replica(&self, id: DiskId) -> impl Future<Output = Outcome> {
        self.builder.drop_replica(id)
    }

    pub fn heal(&self) -> impl Future<Output = Outcome> {
        self.builder.heal()
    }

    pub fn verify(&self, lane: Lane) -> impl Future<Output = ()> {
        self.builder.verify(lane)
    }

    pub fn remove_leftovers(&self, disk: &Arc<Disk>) -> impl Future<Output = Outcome> {
        self.builder.remove_leftovers(disk)
    }

    pub async fn remove_files(disk: &Arc<Disk>) -> Outcome {
        rebuild::remove_files(disk).await
    }
}
