//! One member disk. It wires its parts from the bottom up, and hands each call to the one whose job it is.
//!
//! The parts document the calls. Their futures are returned as they are, since an `async fn` around one would hold its
//! arguments a second time.

use super::chunk_file::ChunkFiles;
use super::clock::ClockWriter;
use super::deletions::Deletions;
use super::health::Health;
use super::requests::Requests;
use super::room::Room;
use super::{
    Clock, Condition, ErrorCounts, Fault, FileName, FolderListing, Lane, Ledger, Outcome, PendingChecks, Shared,
};
use crate::events::{Kind, Level};
use crate::ids::{DiskId, Serial};
use crate::io::{Handle, Pieces, Volume};
use crate::report::Traffic;
use crate::text::Text;
use async_lock::Semaphore;
use bytes::Bytes;
use parking_lot::Mutex;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::time::Duration;

pub struct Disk {
    pub id: DiskId,
    pub ledger: Arc<Mutex<Ledger>>,
    /// Bounds the chunk files that writers hold open at once.
    pub writers: Semaphore,
    /// Lets long writes go one after the other, which spares a drive seeks.
    pub streams: Semaphore,
    /// The same for whole chunks that are read ahead.
    pub read_stream: async_lock::Mutex<()>,
    /// The same for background copying.
    pub background_stream: async_lock::Mutex<()>,
    /// Segments that read-ahead has asked of it and not yet got.
    pub reading_ahead: AtomicUsize,
    health: Arc<Health>,
    requests: Arc<Requests>,
    room: Arc<Room>,
    clock: Arc<ClockWriter>,
    chunks: Arc<ChunkFiles>,
    deletions: Arc<Deletions>,
}

impl Disk {
    pub fn new(id: DiskId, path: Text, shared: Arc<Shared>) -> Arc<Disk> {
        let (ledger, health) = (Arc::default(), Health::new(&shared, path));
        let requests = Requests::new(&shared, &health, &ledger);
        let room = Room::new(&health, &requests, &ledger);
        let clock = ClockWriter::new(&shared, &requests, &room);
        let chunks = ChunkFiles::new(&shared, &health, &requests, &room, &clock);
        let deletions = Deletions::new(&shared, &health, &requests, &chunks);
        Arc::new(Disk {
            id,
            ledger,
            writers: Semaphore::new(8),
            streams: Semaphore::new(2),
            read_stream: async_lock::Mutex::new(()),
            background_stream: async_lock::Mutex::new(()),
            reading_ahead: AtomicUsize::new(0),
            health,
            requests,
            room,
            clock,
            chunks,
            deletions,
        })
    }

    pub fn attach(&self, path: Text, volume: Arc<dyn Volume>) {
        self.health.attach(path, volume);
    }

    pub fn path(&self) -> Text {
        self.health.path()
    }

    pub fn attachment(&self) -> u32 {
        self.health.attachment()
    }

    pub fn load(&self) -> usize {
        self.health.load()
    }

    pub fn traffic(&self) -> (Traffic, Traffic) {
        self.health.traffic()
    }

    pub fn cost(&self, bytes: usize, seeks: bool) -> f64 {
        self.health.cost(bytes, seeks)
    }

    pub fn piece(&self, lane: Lane) -> u32 {
        self.health.piece(lane)
    }

    pub fn condition(&self) -> Condition {
        self.health.condition()
    }

    pub fn is_damaged(&self) -> bool {
        self.health.is_damaged()
    }

    pub fn is_unmounted(&self) -> bool {
        self.health.is_unmounted()
    }

    pub fn out_for(&self) -> Duration {
        self.health.out_for()
    }

    pub fn record(&self, level: Level, kind: Kind, what: &str) {
        self.health.record(level, kind, what);
    }

    pub fn errors(&self) -> ErrorCounts {
        self.health.errors()
    }

    pub fn add_errors(&self, errors: ErrorCounts) {
        self.health.add_errors(errors);
    }

    pub fn clear_errors(&self) {
        self.health.clear_errors();
    }

    pub fn note_bad_chunk(&self, name: FileName, fault: Fault) {
        self.health.note_bad_chunk(name, fault);
    }

    pub fn note_whole_chunk(&self, name: FileName) {
        self.health.note_whole_chunk(name);
    }

    pub fn clear_damaged(&self) {
        self.health.clear_damaged();
    }

    pub fn note_synced(&self) {
        self.health.note_synced();
    }

    pub fn note_read(&self) {
        self.health.note_read();
    }

    pub fn set_damaged(&self) {
        self.health.set_damaged();
    }

    pub fn stalls(&self, for_good: bool) -> impl Future<Output = ()> {
        self.health.stalls(for_good)
    }

    pub fn unless_hung<T>(&self, work: impl Future<Output = Outcome<T>>) -> impl Future<Output = Outcome<T>> {
        self.health.unless_hung(work)
    }

    pub fn detach(&self) -> impl Future<Output = ()> {
        self.requests.detach()
    }

    pub fn inspect(&self) -> impl Future<Output = ()> {
        self.requests.inspect()
    }

    pub fn call<T: Send + 'static>(
        &self,
        lane: Lane,
        work: impl FnOnce(&dyn Volume) -> std::io::Result<T> + Send + 'static,
    ) -> impl Future<Output = Outcome<T>> {
        self.requests.call(lane, work)
    }

    pub fn commit<T: Send + 'static>(
        &self,
        lane: Lane,
        work: impl FnOnce(&dyn Volume) -> std::io::Result<T> + Send + 'static,
    ) -> impl Future<Output = Outcome<T>> {
        self.requests.commit(lane, work)
    }

    pub fn read(
        &self,
        file: &Arc<dyn Handle>,
        offset: u64,
        len: usize,
        lane: Lane,
    ) -> impl Future<Output = Outcome<Bytes>> {
        self.requests.read(file, offset, len, lane)
    }

    pub fn write(
        &self,
        file: &Arc<dyn Handle>,
        offset: u64,
        pieces: Pieces,
        lane: Lane,
    ) -> impl Future<Output = Outcome> {
        self.requests.write(file, offset, pieces, lane)
    }

    /// Asks the filesystem how full it is.
    pub async fn measure(&self) -> Outcome {
        self.sample(false).await
    }

    pub(super) fn sample(&self, adjusts: bool) -> impl Future<Output = Outcome> {
        self.room.sample(adjusts)
    }

    pub fn take_room(&self, more: u64) -> impl Future<Output = Outcome> {
        self.room.take_room(more)
    }

    pub fn spend_room(&self, bytes: u64) -> impl Future<Output = bool> {
        self.room.spend_room(bytes)
    }

    pub fn retry_on_shortage<T>(&self, call: impl FnMut() -> std::io::Result<T>) -> std::io::Result<T> {
        self.room.retry_on_shortage(call)
    }

    pub fn make_clock_due(&self) {
        self.clock.make_due();
    }

    pub fn advance_clock(&self, clock: Clock) -> impl Future<Output = Outcome<bool>> {
        self.clock.advance(clock)
    }

    pub fn open_chunk(&self, name: FileName, lane: Lane) -> impl Future<Output = Outcome<Arc<dyn Handle>>> {
        self.chunks.open_chunk(name, lane)
    }

    pub fn create_chunk(
        &self,
        name: FileName,
        extents: Vec<Range<u64>>,
        lane: Lane,
    ) -> impl Future<Output = Outcome<Arc<dyn Handle>>> {
        self.chunks.create_chunk(name, extents, lane)
    }

    pub fn sync_chunk(
        &self,
        file: Arc<dyn Handle>,
        last: Option<(u64, Pieces)>,
        is_new: bool,
        lane: Lane,
    ) -> impl Future<Output = Outcome> {
        self.chunks.sync_chunk(file, last, is_new, lane)
    }

    pub fn reopen_chunk(&self, name: FileName, lane: Lane) -> impl Future<Output = Outcome<Arc<dyn Handle>>> {
        self.chunks.reopen_chunk(name, lane)
    }

    pub fn remove_chunks(&self, names: Vec<FileName>) -> impl Future<Output = Outcome> {
        self.chunks.remove_chunks(names)
    }

    pub fn chunk_directories(&self, lane: Lane) -> impl Future<Output = Outcome<Vec<String>>> {
        self.chunks.chunk_directories(lane)
    }

    pub fn chunks_in(&self, directory: String, lane: Lane) -> impl Future<Output = Outcome<Vec<FileName>>> {
        self.chunks.chunks_in(directory, lane)
    }

    pub fn sync_removals(&self) -> impl Future<Output = Outcome> {
        self.chunks.sync_removals()
    }

    pub fn shape_chunk(
        &self,
        file: &Arc<dyn Handle>,
        holes: Vec<Range<u64>>,
        extents: Vec<Range<u64>>,
        lane: Lane,
    ) -> impl Future<Output = Outcome> {
        self.chunks.shape_chunk(file, holes, extents, lane)
    }

    pub fn write_runs(
        &self,
        file: &Arc<dyn Handle>,
        runs: &[(u64, Pieces)],
        lane: Lane,
    ) -> impl Future<Output = Outcome> {
        self.chunks.write_runs(file, runs, lane)
    }

    pub fn remove_all_chunks(&self) -> impl Future<Output = Outcome> {
        self.chunks.remove_all_chunks()
    }

    pub fn hear_deletions(&self) {
        self.chunks.hear_deletions();
    }

    pub fn is_watched(&self) -> bool {
        self.deletions.is_watched()
    }

    pub fn watch_for_deletions(&self) -> impl Future<Output = Outcome> {
        self.deletions.watch_for_deletions()
    }

    pub fn pending_checks(&self) -> PendingChecks {
        self.deletions.pending_checks()
    }

    pub fn take_pending_checks(&self) -> PendingChecks {
        self.deletions.take_pending_checks()
    }

    pub fn request_checks(&self, checks: PendingChecks) {
        self.deletions.request_checks(checks);
    }

    pub fn lost_chunks(&self) -> Vec<FileName> {
        self.deletions.lost_chunks()
    }

    pub fn has_lost_chunks(&self) -> bool {
        self.deletions.has_lost_chunks()
    }

    pub fn has_lost(&self, copy: Serial) -> bool {
        self.deletions.has_lost(copy)
    }

    pub fn keeps_open(&self, copy: Serial) -> bool {
        self.deletions.keeps_open(copy)
    }

    pub fn has_chunk(&self, name: FileName) -> impl Future<Output = Outcome<bool>> {
        self.deletions.has_chunk(name)
    }

    pub fn forget_loss(&self, copy: Serial) {
        self.deletions.forget_loss(copy);
    }

    pub fn list_folder(&self) -> impl Future<Output = Outcome<FolderListing>> {
        self.deletions.list_folder()
    }

    pub fn find_lost_open_files(&self) -> impl Future<Output = Outcome> {
        self.deletions.find_lost_open_files()
    }

    pub fn rewrite_chunk(
        &self,
        name: FileName,
        draft: Serial,
        extents: Vec<Range<u64>>,
    ) -> impl Future<Output = Outcome> {
        self.deletions.rewrite_chunk(name, draft, extents)
    }
}
