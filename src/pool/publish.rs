//! Putting a file's new contents into its record, which happens only once the disks have them.
//!
//! Size, blocks and chunks go into one transaction. So whichever commit carries it, no crash can show a file with bytes
//! that it was never given.

use super::chunk::Chunk;
use super::damage::Damage;
use super::node::NodeState;
use super::packs::TINY;
use super::write_back::Goal;
use super::{Node, Pool};
use crate::blocks::BlockSet;
use crate::disk::Outcome;
use crate::ids::Ino;
use crate::io::finish_all;
use crate::meta::{Body, ChunkRecord, Row, Stamp, Transaction};
use crate::units::unix_now;
use futures_util::future::join;
use std::sync::Arc;

const CHUNKS_AT_ONCE: usize = 64;
const FILES_AT_ONCE: usize = 256;

/// A chunk's blocks as of the moment that its file's size was taken.
struct Candidate {
    chunk: Arc<Chunk>,
    blocks: BlockSet,
    reserved: BlockSet,
}

impl Pool {
    /// Makes a file durable: its contents, and unless `data_only`, its times too.
    pub async fn sync(self: &Arc<Self>, node: &Arc<Node>, data_only: bool) -> Outcome {
        if self.is_read_only() {
            return Ok(());
        }
        self.meta.admit().await?;
        let stamp = self.publish(node, data_only).await?;
        self.meta.flush(stamp).await
    }

    /// Makes everything durable.
    pub async fn sync_all(self: &Arc<Self>) -> Outcome {
        if self.is_read_only() {
            return Ok(());
        }
        let pool = self.clone();
        let sync = async move {
            let (small, large) =
                join(pool.publish_small_files(), async { pool.publish_each(pool.listed_files(true)).await }).await;
            pool.meta.flush_all().await.and(small).and(large)
        };
        self.unless_stalled(sync).await
    }

    /// The files that need publishing: those in chunks, or the others.
    pub(super) fn listed_files(&self, in_chunks: bool) -> Vec<Arc<Node>> {
        let mut files: Vec<_> = self.pending.lock().files.values().map(|(node, _)| node.clone()).collect();
        files.retain(|node| node.state.lock().chunk_blocks.is_some() == in_chunks);
        files
    }

    async fn publish_each(self: &Arc<Self>, files: Vec<Arc<Node>>) -> Outcome {
        finish_all(files.into_iter().map(|node| async move { self.publish_listed(&node).await }), FILES_AT_ONCE).await
    }

    /// Packing leaves nothing to publish, unless a file has changed meanwhile.
    pub(super) async fn publish_small_files(self: &Arc<Self>) -> Outcome {
        let files = self.listed_files(false);
        self.pack_all().await.and(self.publish_each(files).await)
    }

    /// Publishes a file from the list of those that need it.
    pub(super) async fn publish_listed(self: &Arc<Self>, node: &Arc<Node>) -> Outcome {
        let ticket = self.pending.lock().files.get(&node.ino).map(|(_, ticket)| *ticket);
        match self.publish(node, false).await {
            // What a deleted file has lost matters only to whoever still syncs it.
            Err(fault) if node.read(|inode| inode.links) > 0 => return Err(fault),
            _ => {}
        }
        // Listed until now, so that a sync of everything waits for this one too.
        let pending = &mut *self.pending.lock();
        if pending.files.get(&node.ino).map(|(_, ticket)| *ticket) == ticket {
            pending.files.remove(&node.ino);
        }
        Ok(())
    }

    /// Logs the file as it is now, and returns what must be durable for it to be. Whatever is logged later is not
    /// durable before it.
    pub async fn publish(self: &Arc<Self>, node: &Arc<Node>, data_only: bool) -> Outcome<Stamp> {
        let _publishing = node.publishing.lock().await;
        let writing = node.writing.lock().await;
        let (size, candidates) = {
            let mut transaction = self.meta.begin();
            let state = &mut *node.state.lock();
            state.failure.map_or(Ok(()), Err)?;
            if state.chunk_blocks.is_none() {
                self.publish_small(&mut transaction, node.ino, state, data_only);
                return Ok(state.stamp);
            }
            state.is_publishing = !state.touched.is_empty();
            (state.size, std::mem::take(&mut state.touched).into_values().map(nominate).collect::<Vec<_>>())
        };
        drop(writing);

        let syncs: Vec<_> =
            candidates.iter().map(|candidate| self.write_back(&candidate.chunk, Goal::Durable)).collect();
        let synced = finish_all(syncs, CHUNKS_AT_ONCE).await;
        node.state.lock().is_publishing = false;
        if let Err(fault) = synced {
            {
                let mut transaction = self.meta.begin();
                let state = &mut *node.state.lock();
                state.failure = candidates.iter().find_map(|candidate| candidate.chunk.state.lock().failure);
                state.touched.extend(candidates.into_iter().map(|it| (it.chunk.key.index, it.chunk)));
                match state.failure {
                    Some(_) => self.record_damage(&mut transaction, node.ino, Damage::Dropped),
                    None => self.note_at_risk(&mut transaction, node, state),
                }
            }
            return Err(fault);
        }

        let mut transaction = self.meta.begin();
        let state = &mut *node.state.lock();
        self.note_stored(&mut transaction, node.ino, state);
        let mut blocks = state.inode.body.chunk_blocks().unwrap_or(0);
        for Candidate { chunk, blocks: listed, reserved } in candidates {
            let chunk_state = &mut *chunk.state.lock();
            if listed.is_empty() && reserved.is_empty() {
                continue;
            }
            let old = chunk_state
                .record
                .clone()
                .unwrap_or_else(|| ChunkRecord { verified: unix_now(), ..ChunkRecord::default() });
            blocks = blocks.saturating_sub(old.occupied().into());
            let record = ChunkRecord { blocks: listed, reserved, ..old };
            blocks += u64::from(record.occupied());
            chunk_state.log(&mut transaction, chunk.key, record);
            state.stamp = state.stamp.max(chunk_state.stamp);
        }
        let changed = (state.inode.size, state.inode.body) != (size, Body::Chunks { blocks });
        self.replace_body(&mut transaction, node.ino, state, Body::Chunks { blocks });
        state.inode.size = size;
        if changed || (state.unlogged && !data_only) {
            state.log(&mut transaction, node.ino);
        }
        Ok(state.stamp)
    }

    /// A small file goes into the log whole, so its sync is one write. Unless it is tiny, it is packed later.
    fn publish_small(&self, transaction: &mut Transaction<'_>, ino: Ino, state: &mut NodeState, data_only: bool) {
        if let Some(bytes) = state.small.as_ref().map(|small| small.bytes.clone())
            && state.stored_version < state.version
        {
            self.store_inline(transaction, ino, state, &bytes);
            if bytes.len() <= TINY {
                state.small = None;
            }
        } else if state.inode.size != state.size && state.inode.kind == crate::meta::Kind::File {
            state.inode.size = state.size;
            state.log(transaction, ino);
        } else if state.unlogged && !data_only {
            state.log(transaction, ino);
        }
    }

    /// `bytes` are the file's present contents.
    pub(super) fn store_inline(
        &self,
        transaction: &mut Transaction<'_>,
        ino: Ino,
        state: &mut NodeState,
        bytes: &[u8],
    ) {
        self.replace_body(transaction, ino, state, Body::Inline { len: bytes.len() as u32 });
        transaction.put_bytes(Row::Data.of(ino), bytes);
        (state.inode.size, state.stored_version) = (state.size, state.version);
        state.log(transaction, ino);
    }

    /// Gives up the place of a small file's old body, in the transaction that names the new one.
    pub(super) fn replace_body(&self, transaction: &mut Transaction<'_>, ino: Ino, state: &mut NodeState, body: Body) {
        match std::mem::replace(&mut state.inode.body, body) {
            Body::Inline { .. } => transaction.delete(Row::Data.of(ino)),
            Body::Packed { pack, first, blocks, .. } => self.vacate_later(transaction, pack, first..first + blocks),
            Body::Empty | Body::Chunks { .. } => {}
        }
    }
}

/// From here on these blocks count as listed: the record is about to vouch for what the coming sync finds in them.
fn nominate(chunk: Arc<Chunk>) -> Candidate {
    let (blocks, reserved) = {
        let state = &mut *chunk.state.lock();
        state.guarded = state.blocks.clone();
        (state.blocks.clone(), state.reserved.clone())
    };
    Candidate { chunk, blocks, reserved }
}
