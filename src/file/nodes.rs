//! The inodes in memory.

use super::damage::DamageList;
use super::node::Node;
use crate::disk::{Fault, Outcome};
use crate::ids::Ino;
use crate::meta::{Batch, Body, DATA, Damage, INODES, Inode};
use crate::store::{Context, Registry};
use std::sync::Arc;

/// What a cached node takes, its place in the cache included.
const NODE_WEIGHT: u64 = 640;

pub struct Nodes {
    cx: Arc<Context>,
    damage: Arc<DamageList>,
    loaded: Registry<Ino, Node>,
}

impl Nodes {
    pub fn new(cx: &Arc<Context>, damage: &Arc<DamageList>) -> Arc<Self> {
        Arc::new(Self { cx: cx.clone(), damage: damage.clone(), loaded: Default::default() })
    }

    fn capacity(&self) -> usize {
        (self.cx.members.shared.settings().metadata_cache / 3 / NODE_WEIGHT) as usize
    }

    pub fn peek(&self, ino: Ino) -> Option<Arc<Node>> {
        self.loaded.peek(ino)
    }

    /// Fails with `NoSuchInode` if there is no such inode.
    pub async fn get(&self, ino: Ino) -> Outcome<Arc<Node>> {
        if let Some(node) = self.loaded.peek(ino) {
            return Ok(node);
        }
        let load = async {
            let inode = INODES.get(&self.cx.meta, ino).await?.ok_or(Fault::NoSuchInode)?;

            // Whatever last changed it may not be durable yet.
            let node = Node::new(ino, inode, self.cx.meta.begin().stamp());
            let has_lost_holes = self.damage.of(ino) == Some(Damage::Unmapped);
            node.state.lock().has_lost_holes = has_lost_holes;
            Ok(node)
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
        if !target.is_empty() {
            DATA.put_slice(batch, ino, target);
            (inode.size, inode.body) = (target.len() as u64, Body::Inline { len: target.len() as u32 });
        }
        self.put(batch, ino, inode)
    }

    pub(super) fn put(&self, batch: &mut Batch<'_>, ino: Ino, inode: Inode) -> Arc<Node> {
        INODES.put(batch, ino, &inode);
        self.loaded.insert(ino, self.capacity(), Node::new(ino, inode, batch.stamp()))
    }
}
