//! Reading damaged files again, to see whether they have come right.

use super::damage::DamageList;
use super::map::ChunkMap;
use crate::meta::Damage;

use super::nodes::Nodes;
use super::read::FileReader;
use crate::disk::{Fault, Lane, Outcome};

use crate::store::{Context, Store};
use std::sync::Arc;

pub struct DamageCheck {
    cx: Arc<Context>,
    store: Arc<Store>,
    map: Arc<ChunkMap>,
    damage: Arc<DamageList>,
    nodes: Arc<Nodes>,
    reader: Arc<FileReader>,
}

impl DamageCheck {
    pub fn new(
        cx: &Arc<Context>,
        store: &Arc<Store>,
        map: &Arc<ChunkMap>,
        damage: &Arc<DamageList>,
        nodes: &Arc<Nodes>,
        reader: &Arc<FileReader>,
    ) -> Arc<Self> {
        Arc::new(Self {
            cx: cx.clone(),
            store: store.clone(),
            map: map.clone(),
            damage: damage.clone(),
            nodes: nodes.clone(),
            reader: reader.clone(),
        })
    }

    /// Takes files off the list that can be read again, because a disk is back or they were overwritten.
    pub async fn run(self: &Arc<Self>, lane: Lane) -> Outcome {
        for ino in self.damage.files() {
            let node = match self.nodes.get(ino).await {
                Ok(node) if !node.is_deleted() => node,
                Ok(_) | Err(Fault::NoSuchInode) => {
                    self.damage.clear(&mut self.cx.meta.begin(), ino);
                    continue;
                }
                Err(_) => continue,
            };
            let mut is_whole = node.state.lock().failure.is_none();
            let body = node.read(|inode| inode.body);
            for chunk in self.map.chunks_of(&node).await? {
                is_whole &= self.store.verifier.verify(chunk.key, lane).await?.lost.and(&chunk.blocks).is_empty();
            }
            if body.is_small() {
                is_whole = is_whole && self.reader.read_small(&node, body, &(0..u64::MAX)).await.is_ok();
            }
            let mut batch = self.cx.meta.begin();
            if is_whole && self.damage.of(ino) == Some(Damage::Unreadable) {
                self.damage.clear(&mut batch, ino);
            }
        }
        Ok(())
    }
}
