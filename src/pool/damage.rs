//! Which files have data that cannot be read, and where files and their chunks are.

use super::node::NodeState;
use super::{Node, Pool};
use crate::blocks::BlockSet;
use crate::disk::{Fault, Lane, Outcome, Pace};
use crate::ids::{ChunkKey, Ino};
use crate::meta::{Body, ChunkRecord, Inode, Row, Transaction, decode};
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

/// How a file is damaged, least first. All but the first last until it is deleted or rewritten from the start.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Damage {
    /// No copy at hand could supply some range. One may turn up.
    #[default]
    Unreadable,
    /// Something that was accepted is gone, though what is left may read well.
    Dropped,
    /// Records of its chunks are gone, so its holes may have been data.
    Unmapped,
}

impl Damage {
    /// Format 1 knew only the first kind, and left the row empty.
    pub(super) fn from_row(row: &[u8]) -> Damage {
        decode(row).unwrap_or_default()
    }
}

impl Pool {
    pub fn damaged_files(&self) -> Vec<Ino> {
        self.pending.lock().damaged.keys().copied().collect()
    }

    pub fn note_damage(&self, ino: Ino) {
        self.record_damage(&mut self.meta.begin(), ino, Damage::Unreadable);
    }

    pub(super) fn record_damage(&self, transaction: &mut Transaction<'_>, ino: Ino, damage: Damage) {
        let pending = &mut *self.pending.lock();
        if pending.damaged.get(&ino) < Some(&damage) {
            pending.damaged.insert(ino, damage);
            // The event is left to a layer that can name the file.
            self.members.shared.news.ring();
            if !self.is_read_only() {
                transaction.put(Row::Damaged.of(ino), &damage);
            }
        }
    }

    /// Writes the list again, from memory.
    pub(super) fn restate_damage(&self, transaction: &mut Transaction<'_>) {
        self.pending.lock().damaged.iter().for_each(|(ino, damage)| transaction.put(Row::Damaged.of(*ino), damage));
    }

    /// A file's written data has to wait. If this mount ends first, the next one will have the file as damaged.
    pub(super) fn note_at_risk(&self, transaction: &mut Transaction<'_>, node: &Arc<Node>, state: &mut NodeState) {
        let known = self.pending.lock().damaged.get(&node.ino).copied();
        if !std::mem::replace(&mut state.is_at_risk, true) {
            transaction.put(Row::Damaged.of(node.ino), &known.unwrap_or_default().max(Damage::Dropped));
        }
        self.publish_later(node);
    }

    /// Undoes [`Pool::note_at_risk`].
    pub(super) fn note_stored(&self, transaction: &mut Transaction<'_>, ino: Ino, state: &mut NodeState) {
        if std::mem::take(&mut state.is_at_risk) {
            match self.pending.lock().damaged.get(&ino) {
                Some(damage) => transaction.put(Row::Damaged.of(ino), damage),
                None => transaction.delete(Row::Damaged.of(ino)),
            }
        }
    }

    pub(super) fn clear_damage(&self, transaction: &mut Transaction<'_>, ino: Ino) {
        let pending = &mut *self.pending.lock();
        if pending.damaged.remove(&ino).is_some() && !self.is_read_only() {
            pending.damage_cleared += 1;
            transaction.delete(Row::Damaged.of(ino));
        }
    }

    /// How many files have left the list in this mount.
    pub fn damage_cleared(&self) -> u64 {
        self.pending.lock().damage_cleared
    }

    /// Takes files off the list that can be read again, because a disk is back or they were overwritten.
    pub async fn recheck_damage(self: &Arc<Self>, lane: Lane) -> Outcome {
        for ino in self.damaged_files() {
            let node = match self.node(ino).await {
                Ok(node) if !node.is_deleted() => node,
                Ok(_) | Err(Fault::Vanished) => {
                    self.clear_damage(&mut self.meta.begin(), ino);
                    continue;
                }
                Err(_) => continue,
            };
            let mut is_whole = node.state.lock().failure.is_none();
            let body = node.read(|inode| inode.body);
            for (key, _) in self.chunks_of(&node).await? {
                is_whole &= !hurts(body, &self.verify(key, lane).await?.lost);
            }
            if let Body::Inline { .. } | Body::Packed { .. } = body {
                is_whole = is_whole && self.read_small(ino, body, &(0..u64::MAX)).await.is_ok();
            }
            let mut transaction = self.meta.begin();
            if is_whole && self.pending.lock().damaged.get(&ino) == Some(&Damage::Unreadable) {
                self.clear_damage(&mut transaction, ino);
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
