//! Which files have data that cannot be read, and where files and their chunks are.

use super::{Node, Pool};
use crate::blocks::BlockSet;
use crate::disk::{Lane, Outcome, Pace};
use crate::ids::{ChunkKey, Ino};
use crate::meta::{Body, ChunkRecord, Inode, Row, Transaction, decode};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

impl Pool {
    pub fn damaged_files(&self) -> Vec<Ino> {
        self.pending.lock().damaged.iter().copied().collect()
    }

    pub fn note_damage(&self, ino: Ino) {
        let mut transaction = self.meta.begin();
        if self.pending.lock().damaged.insert(ino) {
            // The event is left to a layer that can name the file.
            self.members.shared.news.ring();
            if !self.is_read_only() {
                transaction.put(Row::Damaged.of(ino), &());
            }
        }
    }

    pub(super) fn clear_damage(&self, transaction: &mut Transaction<'_>, ino: Ino) {
        if self.pending.lock().damaged.remove(&ino) && !self.is_read_only() {
            transaction.delete(Row::Damaged.of(ino));
        }
    }

    /// Takes files off the list that can be read again, because a disk is back or they were overwritten.
    pub async fn recheck_damage(self: &Arc<Self>, lane: Lane) -> Outcome {
        for ino in self.damaged_files() {
            let Some(node) = self.node(ino).await.ok().filter(|node| !node.is_deleted()) else {
                self.clear_damage(&mut self.meta.begin(), ino);
                continue;
            };
            let mut is_whole = node.state.lock().failure.is_none();
            let body = node.read(|inode| inode.body);
            for (key, _) in self.chunks_of(&node).await? {
                is_whole = is_whole && !hurts(body, &self.verify(key, lane).await?.lost);
            }
            if is_whole {
                self.clear_damage(&mut self.meta.begin(), ino);
            }
        }
        Ok(())
    }

    /// The recorded chunks that hold a file's bytes.
    pub async fn chunks_of(&self, node: &Node) -> Outcome<Vec<(ChunkKey, ChunkRecord)>> {
        let prefix = match node.read(|inode| inode.body) {
            Body::Packed { pack, .. } => Row::Chunk.chunk(ChunkKey { ino: Ino::PACKS, index: pack }),
            _ => Row::Chunk.of(node.ino),
        };
        self.meta.scan(prefix).all(|key, record| Ok((key.last_chunk()?, decode(record)?))).await
    }

    /// The files that own these blocks. Finding those in packs takes a pass over all inodes.
    pub async fn owners(&self, lost: &BTreeMap<ChunkKey, BlockSet>) -> Outcome<BTreeSet<Ino>> {
        let mut owners: BTreeSet<_> = lost.keys().map(|key| key.ino).collect();
        if owners.remove(&Ino::PACKS) {
            let mut inodes = self.meta.scan(Row::Inode.key()).in_lane(Lane::Background(Pace::Unyielding));
            while let Some((key, inode)) = inodes.next().await? {
                if let body @ Body::Packed { pack, .. } = decode::<Inode>(&inode)?.body
                    && lost.get(&ChunkKey { ino: Ino::PACKS, index: pack }).is_some_and(|blocks| hurts(body, blocks))
                {
                    owners.insert(key.last_ino()?);
                }
            }
        }
        Ok(owners)
    }
}

fn hurts(body: Body, lost: &BlockSet) -> bool {
    match body {
        Body::Packed { first, blocks, .. } => lost.touches(first..first.saturating_add(blocks)),
        _ => !lost.is_empty(),
    }
}
