//! Storing small files together, in the order that they were made, in chunks that are written once.
//!
//! A pack starts with its own table of contents, for when no metadata is left. A file that leaves it becomes a hole.

use super::node::Node;
use super::small_bodies::SmallBodies;
use super::unpublished::Unpublished;
use crate::disk::{Fault, Lane, Outcome};
use crate::ids::{ChunkKey, Ino};
use crate::io::{BLOCK, Buffer};
use crate::meta::Body;
use crate::plan::Placing;
use crate::store::{Addition, Backing, Context, Goal, Store};
use futures_util::future::{join, join_all};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

/// A file up to this size stays in the metadata.
pub const TINY: usize = 1024;
/// The most that a line of the table of contents takes.
const LINE: usize = 16;

/// A line of a pack's table of contents. The files follow it in the same order, each from the start of a block.
#[derive(Debug, Serialize, Deserialize)]
pub struct PackEntry {
    pub ino: Ino,
    pub len: u32,
}

impl PackEntry {
    fn table_blocks(tenants: usize) -> usize {
        ((tenants + 1) * LINE).div_ceil(BLOCK)
    }

    /// The files in a pack's data, each with its first block.
    pub fn list(pack: &[u8]) -> Outcome<Vec<(PackEntry, usize)>> {
        let tenants: Vec<PackEntry> = postcard::from_bytes(pack).map_err(|_| Fault::Corrupt)?;
        let mut next = PackEntry::table_blocks(tenants.len());
        let place = |tenant: PackEntry| {
            let first = next;
            next += (tenant.len as usize).div_ceil(BLOCK);
            (tenant, first)
        };
        Ok(tenants.into_iter().map(place).collect())
    }
}

/// A small file as it was when it was picked for a pack.
struct Picked {
    node: Arc<Node>,
    bytes: Arc<Vec<u8>>,
    size: u64,
    version: u64,
    copies: u8,
}

impl Picked {
    fn blocks(&self) -> usize {
        self.bytes.len().div_ceil(BLOCK)
    }
}

pub struct Packer {
    cx: Arc<Context>,
    store: Arc<Store>,
    unpublished: Arc<Unpublished>,
    bodies: Arc<SmallBodies>,
    /// The small files that are only in memory.
    waiting: Mutex<BTreeMap<Ino, Arc<Node>>>,
    packing: async_lock::Mutex<()>,
    is_started: AtomicBool,
}

impl Packer {
    pub fn new(
        cx: &Arc<Context>,
        store: &Arc<Store>,
        unpublished: &Arc<Unpublished>,
        bodies: &Arc<SmallBodies>,
    ) -> Arc<Self> {
        Arc::new(Self {
            cx: cx.clone(),
            store: store.clone(),
            unpublished: unpublished.clone(),
            bodies: bodies.clone(),
            waiting: Default::default(),
            packing: Default::default(),
            is_started: Default::default(),
        })
    }

    pub(super) fn pack_later(self: &Arc<Self>, node: &Arc<Node>) {
        self.waiting.lock().entry(node.ino).or_insert_with(|| node.clone());
        self.unpublished.small_due.ring();
        if self.cx.memory.small() as u64
            >= self.cx.geometry.chunk_size() * self.cx.members.roster().members.len().min(4) as u64
        {
            self.pack_soon();
        }
    }

    pub(super) fn pack_soon(self: &Arc<Self>) {
        if !self.is_started.swap(true, SeqCst) {
            let this = self.clone();
            self.cx.workers.spawn(async move {
                let _ = this.pack_all().await;
                this.is_started.store(false, SeqCst);
            });
        }
    }

    /// Stores and logs every small file that is only in memory.
    pub async fn pack_all(self: &Arc<Self>) -> Outcome {
        let _packing = self.packing.lock().await;
        self.cx.meta.admit().await?;
        let nodes = std::mem::take(&mut *self.waiting.lock());
        let mut backings = Vec::new();
        let mut files: Vec<_> = nodes.into_values().filter_map(|node| self.pick(node, &mut backings)).collect();
        files.sort_by_key(|file| file.copies);
        let (mut packs, mut rest) = (Vec::new(), &files[..]);
        while let Some(first) = rest.first() {
            let mut blocks = 0;
            let fits = |(count, file): &(usize, &Picked)| {
                blocks += file.blocks();
                file.copies == first.copies
                    && blocks + PackEntry::table_blocks(count + 1) <= self.cx.geometry.blocks() as usize
            };
            let (pack, later) = rest.split_at(rest.iter().enumerate().take_while(fits).count().max(1));
            packs.push(self.pack(pack));
            rest = later;
        }
        // Tiny files keep their room until the overlay is no larger than the ballast's floor allows for.
        let admitted = async { (self.cx.meta.admit().await, drop(backings)) };
        join(join_all(packs), admitted).await.0.into_iter().collect()
    }

    fn pick(&self, node: Arc<Node>, backings: &mut Vec<Backing>) -> Option<Picked> {
        let mut batch = self.cx.meta.begin();
        let state = &mut *node.state.lock();
        let bytes = state.small.as_ref()?.bytes.clone();
        if bytes.len() > TINY {
            return Some(Picked {
                node: node.clone(),
                bytes,
                size: state.size,
                version: state.version,
                copies: state.inode.copies,
            });
        }
        self.bodies.store_inline(&mut batch, node.ino, state, &bytes);
        backings.extend(state.small.take().map(|small| small.backing));
        None
    }

    /// Files that no disk will take in a pack go into the metadata, so that what was accepted is never lost.
    async fn pack(self: &Arc<Self>, files: &[Picked]) -> Outcome {
        match self.write_pack(files).await {
            Ok(()) => return Ok(()),
            Err(Fault::NoSpace) if files.len() > 1 => {
                let (first, second) = files.split_at(files.len() / 2);
                return Box::pin(self.pack(first)).await.and(Box::pin(self.pack(second)).await);
            }
            Err(_) => {}
        }
        for file in files {
            self.cx.meta.admit().await.inspect_err(|_| files.iter().for_each(|it| self.pack_later(&it.node)))?;
            let mut batch = self.cx.meta.begin();
            let state = &mut *file.node.state.lock();
            if let Some(small) = state.small.take() {
                self.bodies.store_inline(&mut batch, file.node.ino, state, &small.bytes);
            }
        }
        Ok(())
    }

    async fn write_pack(self: &Arc<Self>, files: &[Picked]) -> Outcome {
        let tenants: Vec<_> =
            files.iter().map(|file| PackEntry { ino: file.node.ino, len: file.bytes.len() as u32 }).collect();
        let table_blocks = PackEntry::table_blocks(tenants.len());
        let blocks = table_blocks + files.iter().map(Picked::blocks).sum::<usize>();
        let mut image = Vec::with_capacity(blocks * BLOCK);
        postcard::to_extend(&tenants, &mut image).expect("numbers always encode");
        image.resize(table_blocks * BLOCK, 0);
        for file in files {
            image.extend_from_slice(&file.bytes);
            image.resize(image.len().next_multiple_of(BLOCK), 0);
        }

        let chunk = self.store.chunks.get(ChunkKey { ino: Ino::PACKS, index: self.cx.members.serial().0 }).await?;
        self.store.reader.prepare(&chunk, Lane::Foreground).await?;
        let chunk = chunk.flushing().await;
        let placing = Placing {
            copies: files[0].copies,
            bytes: self.cx.geometry.footprint(blocks as u32),
            previous: Default::default(),
        };
        let (len, pieces) = (image.len(), Buffer::copies_of(&image));
        drop(image);
        let written = async {
            let mut next = 0;
            for piece in pieces.iter() {
                // Its files have their ballast already.
                let addition = Addition { ballast: 0, margin: 0, ..self.store.editor.addition(next, piece, &placing) };
                next += self.store.editor.accept(&chunk, addition, piece.clone(), len).await?;
            }
            self.store.writer.write_back_locked(&chunk, Goal::Durable).await
        };
        let written = written.await;

        let mut batch = self.cx.meta.begin();
        if written.is_err() {
            self.store.delister.discard(&mut batch, &chunk);
            return written;
        }
        chunk.record_pack(&mut batch, files.len() as u32);
        let (pack, mut first) = (chunk.key.index, table_blocks as u32);
        for file in files {
            let (ino, state, blocks) = (file.node.ino, &mut *file.node.state.lock(), file.blocks() as u32);
            if file.version >= state.stored_version {
                let body = Body::Packed { pack, first, blocks, len: file.bytes.len() as u32 };
                self.bodies.replace_body(&mut batch, ino, state, body);
                (state.inode.size, state.stored_version) = (file.size.max(state.inode.size), file.version);
                state.small.take_if(|_| state.version == file.version);
                state.log(&mut batch, ino);
            } else {
                self.bodies.vacate_later(&mut batch, pack, first..first + blocks);
            }
            if state.small.is_some() || state.inode.size != state.size {
                self.pack_later(&file.node);
                self.unpublished.add(&file.node);
            }
            first += blocks;
        }
        Ok(())
    }
}
