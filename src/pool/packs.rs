//! Storing small files together, in the order that they were made, in chunks that are written once.
//!
//! A pack starts with its own table of contents, for when no metadata is left. A file that leaves it becomes a hole.

use super::chunk_change::Addition;
use super::shortage::Backing;
use super::write_back::Goal;
use super::{Node, Pool};
use crate::blocks::BlockSet;
use crate::disk::{Fault, Lane, Outcome};
use crate::ids::{ChunkKey, Ino};
use crate::io::{BLOCK, Buffer};
use crate::meta::{Body, ChunkRecord, decode};
use crate::plan::Placing;
use crate::units::unix_now;
use futures_util::future::{join, join_all};
use serde::{Deserialize, Serialize};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

/// A file up to this size stays in the metadata.
pub const TINY: usize = 1024;
/// The most that a line of the table of contents takes.
const LINE: usize = 16;

/// A line of a pack's table of contents. The files follow it in the same order, each from the start of a block.
#[derive(Debug, Serialize, Deserialize)]
pub struct Tenant {
    pub ino: Ino,
    pub len: u32,
}

impl Tenant {
    fn table_blocks(tenants: usize) -> usize {
        ((tenants + 1) * LINE).div_ceil(BLOCK)
    }

    /// The files in a pack's data, each with its first block.
    pub fn list(pack: &[u8]) -> Outcome<Vec<(Tenant, usize)>> {
        let tenants: Vec<Tenant> = decode(pack)?;
        let mut next = Tenant::table_blocks(tenants.len());
        let place = |tenant: Tenant| {
            let first = next;
            next += (tenant.len as usize).div_ceil(BLOCK);
            (tenant, first)
        };
        Ok(tenants.into_iter().map(place).collect())
    }
}

/// A small file as it was when it was picked for a pack.
struct Lodger {
    node: Arc<Node>,
    bytes: Arc<Vec<u8>>,
    size: u64,
    version: u64,
    copies: u8,
}

impl Lodger {
    fn blocks(&self) -> usize {
        self.bytes.len().div_ceil(BLOCK)
    }
}

impl Pool {
    pub(super) fn pack_later(self: &Arc<Self>, node: &Arc<Node>) {
        self.pending.lock().small.entry(node.ino).or_insert_with(|| node.clone());
        self.chores.pack.ring();
        if self.memory.small.load(SeqCst) as u64
            >= self.geometry.chunk_size() * self.members.roster().members.len().min(4) as u64
        {
            self.pack_soon();
        }
    }

    pub(super) fn pack_soon(self: &Arc<Self>) {
        if !self.chores.pack_started.swap(true, SeqCst) {
            let pool = self.clone();
            self.workers.spawn(async move {
                let _ = pool.pack_all().await;
                pool.chores.pack_started.store(false, SeqCst);
            });
        }
    }

    /// Stores and logs every small file that is only in memory.
    pub async fn pack_all(self: &Arc<Self>) -> Outcome {
        let _packing = self.chores.packing.lock().await;
        self.meta.admit().await?;
        let nodes = std::mem::take(&mut self.pending.lock().small);
        let mut backings = Vec::new();
        let mut lodgers: Vec<_> = nodes.into_values().filter_map(|node| self.pick(node, &mut backings)).collect();
        lodgers.sort_by_key(|lodger| lodger.copies);
        let (mut packs, mut rest) = (Vec::new(), &lodgers[..]);
        while let Some(first) = rest.first() {
            let mut blocks = 0;
            let fits = |(count, lodger): &(usize, &Lodger)| {
                blocks += lodger.blocks();
                lodger.copies == first.copies
                    && blocks + Tenant::table_blocks(count + 1) <= self.geometry.blocks() as usize
            };
            let (pack, later) = rest.split_at(rest.iter().enumerate().take_while(fits).count().max(1));
            packs.push(self.store(pack));
            rest = later;
        }
        // Tiny files keep their room until the overlay is no larger than the ballast's floor allows for.
        let admitted = async { (self.meta.admit().await, drop(backings)) };
        join(join_all(packs), admitted).await.0.into_iter().collect()
    }

    fn pick(&self, node: Arc<Node>, backings: &mut Vec<Backing>) -> Option<Lodger> {
        let mut transaction = self.meta.begin();
        let state = &mut *node.state.lock();
        let bytes = state.small.as_ref()?.bytes.clone();
        if bytes.len() > TINY {
            return Some(Lodger {
                node: node.clone(),
                bytes,
                size: state.size,
                version: state.version,
                copies: state.inode.copies,
            });
        }
        self.store_inline(&mut transaction, node.ino, state, &bytes);
        backings.extend(state.small.take().map(|small| small.backing));
        None
    }

    /// Files that no disk will take in a pack go into the metadata, so that what was accepted is never lost.
    async fn store(self: &Arc<Self>, lodgers: &[Lodger]) -> Outcome {
        match self.write_pack(lodgers).await {
            Ok(()) => return Ok(()),
            Err(Fault::NoSpace) if lodgers.len() > 1 => {
                let (first, second) = lodgers.split_at(lodgers.len() / 2);
                return Box::pin(self.store(first)).await.and(Box::pin(self.store(second)).await);
            }
            Err(_) => {}
        }
        for lodger in lodgers {
            self.meta.admit().await.inspect_err(|_| lodgers.iter().for_each(|it| self.pack_later(&it.node)))?;
            let mut transaction = self.meta.begin();
            let state = &mut *lodger.node.state.lock();
            if let Some(small) = state.small.take() {
                self.store_inline(&mut transaction, lodger.node.ino, state, &small.bytes);
            }
        }
        Ok(())
    }

    async fn write_pack(self: &Arc<Self>, lodgers: &[Lodger]) -> Outcome {
        let tenants: Vec<_> =
            lodgers.iter().map(|lodger| Tenant { ino: lodger.node.ino, len: lodger.bytes.len() as u32 }).collect();
        let table_blocks = Tenant::table_blocks(tenants.len());
        let blocks = table_blocks + lodgers.iter().map(Lodger::blocks).sum::<usize>();
        let mut image =
            postcard::to_extend(&tenants, Vec::with_capacity(blocks * BLOCK)).expect("numbers always encode");
        image.resize(table_blocks * BLOCK, 0);
        for lodger in lodgers {
            image.extend_from_slice(&lodger.bytes);
            image.resize(image.len().next_multiple_of(BLOCK), 0);
        }

        let chunk = self.chunk(ChunkKey { ino: Ino::PACKS, index: self.members.serial().0 }).await?;
        self.prepare(&chunk, Lane::Foreground).await?;
        let _flushing = chunk.flushing.lock().await;
        let placing = Placing {
            copies: lodgers[0].copies,
            bytes: self.geometry.footprint(blocks as u32),
            previous: Default::default(),
        };
        let (len, pieces) = (image.len(), Buffer::copies_of(&image));
        drop(image);
        let written = async {
            let mut next = 0;
            for piece in pieces.iter() {
                // Its files have their ballast already.
                let addition = Addition { ballast: 0, ..self.addition(next, piece, &placing, 0) };
                next += self.accept(&chunk, addition, piece.clone(), len).await?;
            }
            self.write_back_locked(&chunk, Goal::Durable).await
        };
        let written = written.await;

        let mut transaction = self.meta.begin();
        if written.is_err() {
            self.discard(&mut transaction, &chunk, &mut chunk.state.lock());
            return written;
        }
        let record = ChunkRecord {
            blocks: BlockSet::of(0..blocks as u32),
            verified: unix_now(),
            tenants: lodgers.len() as u32,
            ..ChunkRecord::default()
        };
        chunk.state.lock().log(&mut transaction, chunk.key, record);
        let (pack, mut first) = (chunk.key.index, table_blocks as u32);
        for lodger in lodgers {
            let (ino, state, blocks) = (lodger.node.ino, &mut *lodger.node.state.lock(), lodger.blocks() as u32);
            if lodger.version >= state.stored_version {
                let body = Body::Packed { pack, first, blocks, len: lodger.bytes.len() as u32 };
                self.replace_body(&mut transaction, ino, state, body);
                (state.inode.size, state.stored_version) = (lodger.size.max(state.inode.size), lodger.version);
                state.small.take_if(|_| state.version == lodger.version);
                state.log(&mut transaction, ino);
            } else {
                self.vacate_later(&mut transaction, pack, first..first + blocks);
            }
            if state.small.is_some() || state.inode.size != state.size {
                self.pack_later(&lodger.node);
                self.publish_later(&lodger.node);
            }
            first += blocks;
        }
        Ok(())
    }
}
