//! The inodes in memory.

use super::catalog::Catalog;

use super::map::ChunkMap;
use super::node::Node;
use super::past_inodes;
use crate::disk::{Fault, Outcome};
use crate::ids::{Epoch, Ino};
use crate::meta::{Batch, Body, BodyId, DATA, Epochs, INODES, Inode, Stamp};
use crate::store::{Context, Registry};
use std::sync::Arc;

/// What a cached node takes, its place in the cache included.
const NODE_WEIGHT: u64 = 704;

pub struct Nodes {
    cx: Arc<Context>,

    catalog: Arc<Catalog>,
    map: Arc<ChunkMap>,
    loaded: Registry<Ino, Node>,
}

impl Nodes {
    pub fn new(cx: &Arc<Context>, catalog: &Arc<Catalog>, map: &Arc<ChunkMap>) -> Arc<Self> {
        Arc::new(Self { cx: cx.clone(), catalog: catalog.clone(), map: map.clone(), loaded: Default::default() })
    }

    fn capacity(&self) -> usize {
        (self.cx.members.shared.settings().metadata_cache / 3 / NODE_WEIGHT) as usize
    }

    pub fn peek(&self, ino: Ino) -> Option<Arc<Node>> {
        self.loaded.peek(ino)
    }

    /// Fails with `NoSuchInode` if there is no such inode.
    pub async fn get(&self, ino: Ino) -> Outcome<Arc<Node>> {
        match ino.snapshot() {
            None => self.get_live(ino).await,
            Some(snapshot) => Box::pin(self.get_past(ino, snapshot)).await,
        }
    }

    /// Like [`Nodes::get`], but an inode that has been freed is no failure.
    pub(super) async fn get_if_any(&self, ino: Ino) -> Outcome<Option<Arc<Node>>> {
        match self.get(ino).await {
            Err(Fault::NoSuchInode) => Ok(None),
            node => node.map(Some),
        }
    }

    async fn get_past(&self, ino: Ino, snapshot: Epoch) -> Outcome<Arc<Node>> {
        if ino == Ino::SNAPSHOTS {
            let root = self.get_live(Ino::ROOT).await?.attributes().inode;
            return Ok(Arc::new(Node::new(ino, past_inodes::folder(&self.catalog, &root), Stamp::default())));
        }
        let is_doubtful = self.catalog.get(snapshot).ok_or(Fault::NoSuchInode)?.is_doubtful;
        let load =
            async { Ok(Node::new(ino, past_inodes::load(&self.cx.meta, ino, snapshot).await?, Stamp::default())) };
        let node = self.loaded.load(ino, self.capacity(), load).await?;
        // Rows that were lost look like holes.
        let unchecked = is_doubtful && !node.state.lock().is_checked;
        if let Some(expected) = node.read(|inode| inode.body.chunk_blocks()).filter(|_| unchecked) {
            let found = self.map.count_blocks(&node).await?;
            let state = &mut *node.state.lock();
            state.inode.has_lost_holes |= found != expected;
            state.is_checked = true;
        }
        Ok(node)
    }

    async fn get_live(&self, ino: Ino) -> Outcome<Arc<Node>> {
        if let Some(node) = self.loaded.peek(ino) {
            return Ok(node);
        }
        let load = async {
            let inode = INODES.get(&self.cx.meta, ino).await?.ok_or(Fault::NoSuchInode)?;

            // Whatever last changed it may not be durable yet.
            Ok(Node::new(ino, inode, self.cx.meta.begin().stamp()))
        };
        Box::pin(self.loaded.load(ino, self.capacity(), load)).await
    }

    /// Makes an inode. `target` is what a symbolic link points to.
    pub fn create(&self, batch: &mut Batch<'_>, mut inode: Inode, target: &[u8]) -> Arc<Node> {
        let ino = batch.count(|counters| {
            counters.inodes += 1;
            counters.last_ino.0 += 1;
            counters.last_ino
        });
        let now = batch.timeline().now();
        inode.epochs = Epochs { inode: now, body: now, xattrs: now };
        if !target.is_empty() {
            DATA.put_slice(batch, BodyId { ino, born: now }, target);
            (inode.size, inode.body) = (target.len() as u64, Body::Inline { len: target.len() as u32 });
        }
        self.put(batch, ino, inode)
    }

    pub(super) fn put(&self, batch: &mut Batch<'_>, ino: Ino, inode: Inode) -> Arc<Node> {
        INODES.put(batch, ino, &inode);
        self.loaded.insert(ino, self.capacity(), Node::new(ino, inode, batch.stamp()))
    }
}
