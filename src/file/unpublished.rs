//! The files whose contents or times are ahead of their records. Being here keeps a node in memory.

use super::node::{Node, NodeState};
use crate::ids::Ino;
use crate::io::Bell;
use crate::store::Chunk;
use parking_lot::Mutex;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

pub struct Unpublished {
    /// Each with a ticket, which changes whenever the file needs publishing anew.
    files: Mutex<BTreeMap<Ino, (Arc<Node>, u64)>>,
    tickets: AtomicU64,
    pub(super) large_due: Bell,
    pub(super) small_due: Bell,
}

impl Unpublished {
    pub fn new() -> Arc<Self> {
        Arc::new(Self {
            files: Default::default(),
            tickets: Default::default(),
            large_due: Default::default(),
            small_due: Default::default(),
        })
    }

    pub(super) fn add(&self, node: &Arc<Node>) {
        self.files.lock().insert(node.ino, (node.clone(), self.tickets.fetch_add(1, Relaxed)));
        self.large_due.ring();
        self.small_due.ring();
    }

    /// A chunk of the file has been written or reserved, and has gained `added` blocks.
    pub(super) fn add_chunk(&self, node: &Arc<Node>, state: &mut NodeState, chunk: &Arc<Chunk>, added: u32) {
        state.chunk_blocks = Some(state.chunk_blocks.unwrap_or(0) + u64::from(added));
        if state.touched.insert(chunk.key.slot(), chunk.clone()).is_none() {
            state.last_placed = chunk.disks();
            self.add(node);
        }
    }

    /// The files that need publishing: those in chunks, or the others.
    pub fn list(&self, in_chunks: bool) -> Vec<Arc<Node>> {
        let mut files: Vec<_> = self.files.lock().values().map(|(node, _)| node.clone()).collect();
        files.retain(|node| node.state.lock().chunk_blocks.is_some() == in_chunks);
        files
    }

    /// Whether the records have all that was written, but to files that have failed for good.
    pub fn is_all_published(&self) -> bool {
        let files: Vec<_> = self.files.lock().values().map(|(node, _)| node.clone()).collect();
        files
            .iter()
            .map(|node| node.state.lock())
            .all(|it| it.failure.is_some() || !(it.has_unstored_data() || (it.unlogged && !it.deleted)))
    }

    pub fn is_empty(&self) -> bool {
        self.files.lock().is_empty()
    }

    pub(super) fn ticket(&self, ino: Ino) -> Option<u64> {
        self.files.lock().get(&ino).map(|(_, ticket)| *ticket)
    }

    /// Takes a file off the list, unless it has changed since it had this ticket.
    pub(super) fn remove(&self, ino: Ino, ticket: Option<u64>) {
        let files = &mut *self.files.lock();
        if files.get(&ino).map(|(_, ticket)| *ticket) == ticket {
            files.remove(&ino);
        }
    }
}
