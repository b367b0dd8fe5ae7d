//! Chunks: their copies, moves, healing and collection, and all ordering for durability. It knows nothing of inodes: a
//! chunk's key is only a name.
//!
//! Each part below owns its state, and holds just the parts that it calls. [`Store::new`] lists them from the bottom up.

mod backing;
mod cache;
mod choice;
mod chunk;
mod chunk_state;
mod clocks;
mod context;
mod copy;
mod copy_io;
mod delist;
mod dirty_mark;
mod edit;
mod flusher;
mod garbage;
mod head_state;
mod held;
mod history;
mod marked;
mod memory;
mod moves;
mod open;
mod owners;
mod queue;
mod read;
mod read_ahead;
mod reconcile;
mod registry;
mod restorer;
mod sharing;
mod space;
mod stall;
mod streams;
mod sweep;
mod trim;
mod verify;
mod write_back;

pub use backing::Backing;
pub use choice::{choose, or_by_block};
pub use chunk::{Chunk, Contents, Flushing};
pub use context::Context;
pub use edit::Addition;
pub use history::History;
pub use memory::Charge;
pub use moves::{Order, Staged};
pub use open::{Access, OpenError, open};
pub use owners::Owners;
pub use registry::Registry;
pub use sharing::Usage;
pub use space::{Capacity, isolating_drives, views};
pub use streams::Streams;
pub use verify::Findings;
pub use write_back::Goal;

use crate::disk::{Found, Member, Outcome};
use std::sync::Arc;
use std::time::Duration;

const COMMIT_DELAY: Duration = Duration::from_secs(1);

pub struct Store {
    pub cx: Arc<Context>,
    pub clocks: Arc<clocks::Clocks>,
    pub stalls: Arc<stall::Stalls>,
    pub space: Arc<space::Space>,
    pub garbage: Arc<garbage::Garbage>,
    pub marked: Arc<marked::MarkedChunks>,
    pub chunks: Arc<cache::ChunkCache>,
    pub queue: Arc<queue::WriteQueue>,
    pub delister: Arc<delist::Delister>,
    pub writer: Arc<write_back::ChunkWriter>,
    pub flusher: Arc<flusher::Flusher>,
    pub backer: Arc<backing::Backer>,
    pub trimmer: Arc<trim::Trimmer>,
    pub editor: Arc<edit::ChunkEditor>,
    pub sharing: Arc<sharing::Sharing>,
    pub reconciler: Arc<reconcile::Reconciler>,
    pub reader: Arc<read::ChunkReader>,
    pub verifier: Arc<verify::Verifier>,
    pub mover: Arc<moves::ChunkMover>,
    pub sweeper: Arc<sweep::Sweeper>,
    pub restorer: Arc<restorer::Restorer>,
    pub read_ahead: Arc<read_ahead::ReadAhead>,
}

impl Store {
    pub async fn new(cx: &Arc<Context>, owners: &Arc<dyn Owners>) -> Outcome<Arc<Store>> {
        let clocks = clocks::Clocks::new(cx);
        let stalls = stall::Stalls::new(cx);
        let space = space::Space::new(cx);
        let garbage = garbage::Garbage::new(cx);
        let marked = marked::MarkedChunks::new(cx);
        let chunks = cache::ChunkCache::new(cx, &marked);
        let queue = queue::WriteQueue::new(cx);
        let delister = delist::Delister::new(cx, &garbage, &marked, &chunks, &queue);
        let copies = copy_io::CopyIo::new(cx);
        let writer =
            write_back::ChunkWriter::new(cx, &clocks, &stalls, &space, &garbage, &marked, &queue, &delister, &copies);
        let flusher = flusher::Flusher::new(cx, &stalls, &marked, &chunks, &queue, &writer);
        let backer = backing::Backer::new(cx, &queue, &flusher);
        let trimmer = trim::Trimmer::new(cx, &stalls, &garbage, &chunks, &writer);
        let editor = edit::ChunkEditor::new(cx, &space, &queue, &delister, &writer, &backer, &trimmer);
        let sharing = sharing::Sharing::new(cx, &stalls, &garbage, &chunks, &editor);
        let reconciler = reconcile::Reconciler::new(cx, &marked, &delister, &copies, &writer, owners);
        let reader = read::ChunkReader::new(cx, &chunks, &queue, &delister, &copies, &writer, &reconciler);
        let verifier = verify::Verifier::new(cx, &chunks, &queue, &copies, &writer, &reader);
        let mover = moves::ChunkMover::new(
            cx, &stalls, &garbage, &chunks, &delister, &copies, &writer, &reader, &verifier, owners,
        );
        let sweeper = sweep::Sweeper::new(cx, &clocks, &marked, &chunks, &verifier, owners);
        let restorer = restorer::Restorer::new(cx, &clocks, &stalls, &chunks, &delister, &sweeper, owners);
        let read_ahead = read_ahead::ReadAhead::new(cx, &chunks, &reader);
        marked.load().await?;
        Ok(Arc::new(Store {
            cx: cx.clone(),
            clocks,
            stalls,
            space,
            garbage,
            marked,
            chunks,
            queue,
            delister,
            writer,
            flusher,
            backer,
            trimmer,
            editor,
            sharing,
            reconciler,
            reader,
            verifier,
            mover,
            sweeper,
            restorer,
            read_ahead,
        }))
    }

    /// Tells each disk what it holds. The metadata must fit together by then.
    pub fn count_chunks(&self) {
        for (class, tally) in self.cx.meta.census() {
            for disk in &class.disks {
                self.cx.members.disk(*disk).ledger.lock().hold(tally.bytes);
                if !self.cx.is_read_only() {
                    self.sweeper.expect_files(*disk, tally.chunks);
                }
            }
        }
    }

    /// Has the work that follows a read or a write run by itself. With none, nothing runs.
    pub fn start(&self) {
        self.restorer.start();
        self.read_ahead.start();
        if self.cx.is_read_only() {
            return;
        }
        self.flusher.start();
        self.verifier.start();
        let commit = |cx: Arc<Context>| async move {
            let _ = cx.meta.catch_up().await;
            cx.members.measure().await;
            cx.members.shared.news.ring();
        };
        self.cx.repeat(&self.cx, |cx| &cx.meta.changed, COMMIT_DELAY, commit);
        self.clocks.start();
    }

    /// Takes a member back into use. It is refused if it has commits that the pool has not.
    pub async fn take_back(&self, member: &Member, found: Found) -> Outcome<bool> {
        open::take_back(&self.cx, member, found).await
    }
}
