//! Making the copies of a chunk agree that a crash left with a dirty mark.

use super::choice::{choose, or_by_block};
use super::chunk::Flushing;
use super::context::Context;
use super::copy::{Copies, Copy};
use super::copy_io::{CopyIo, block_of, require_descriptors};
use super::delist::Delister;
use super::marked::MarkedChunks;
use super::owners::Owners;
use super::write_back::{ChunkWriter, Goal};
use crate::blocks::Run;
use crate::disk::{Fault, Head, Lane, Outcome, on_all};
use crate::io::Buffer;
use crate::meta::Damage;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

pub(super) const PIECE: u32 = 256;

pub struct Reconciler {
    cx: Arc<Context>,
    marked: Arc<MarkedChunks>,
    delister: Arc<Delister>,
    copies: Arc<CopyIo>,
    writer: Arc<ChunkWriter>,
    owners: Arc<dyn Owners>,
    /// Blocks that a crash left with no checksum to compare with.
    unverified: AtomicU64,
}

impl Reconciler {
    pub fn new(
        cx: &Arc<Context>,
        marked: &Arc<MarkedChunks>,
        delister: &Arc<Delister>,
        copies: &Arc<CopyIo>,
        writer: &Arc<ChunkWriter>,
        owners: &Arc<dyn Owners>,
    ) -> Arc<Self> {
        Arc::new(Self {
            cx: cx.clone(),
            marked: marked.clone(),
            delister: delister.clone(),
            copies: copies.clone(),
            writer: writer.clone(),
            owners: owners.clone(),
            unverified: Default::default(),
        })
    }

    pub fn unverified(&self) -> u64 {
        self.unverified.load(Relaxed)
    }

    /// Every fsync reached all listed copies, so any copy's version of a block is a legal one. A version that matches a
    /// stored checksum is preferred, and then the one that most copies hold.
    pub(super) async fn reconcile(&self, chunk: &Flushing<'_>) -> Outcome {
        let (key, lane) = (chunk.key, Lane::Foreground);
        let (mut listed, generation, blocks) = {
            let state = chunk.state.lock();
            (state.sources(None), state.head.synced(), state.blocks.clone())
        };
        // An older image has the blocks as they were before the overwrites, and its head vouches for them.
        match listed.iter().all(|copy| self.cx.is_behind(copy.disk.id)) {
            true => self.owners.tell(&[(key, blocks.clone())].into(), Damage::Dropped).await?,
            false => listed.retain(|copy| !self.cx.is_behind(copy.disk.id)),
        }
        let head_of = async |copy: &Copy| {
            // What a killed daemon wrote may still be only in a cache, and after a failed sync, for good.
            if !self.cx.is_read_only() {
                copy.disk.sync_chunk(copy.disk.open_chunk(copy.name(key), lane).await?, None, false, lane).await?;
                copy.disk.reopen_chunk(copy.name(key), lane).await?;
            }
            self.copies.read_head(key, copy, generation, lane).await
        };
        let heads = on_all(listed.iter().map(|copy| (&copy.disk, head_of(copy))).collect()).await;
        require_descriptors(&heads)?;
        let failure = heads.iter().find_map(|head| head.as_ref().err().copied()).unwrap_or(Fault::Absent);
        let (copies, heads): (Copies, Vec<Head>) =
            listed.iter().zip(heads).filter_map(|(copy, head)| Some((copy.clone(), head.ok()?))).unzip();
        let mut best = heads.first().ok_or(failure)?.clone();
        heads.iter().for_each(|head| best.mend(head));

        let (mut disputed, mut unverified) = (Vec::new(), 0);
        for run in blocks.pieces(PIECE) {
            let read = |run: Run| async { (run.clone(), self.copies.read_each(key, &copies, &{ run }, lane).await) };
            for (run, reads) in or_by_block(run, read, |(_, reads)| reads.iter().all(Result::is_err)).await {
                require_descriptors(&reads)?;
                if reads.iter().all(|read| read.as_ref().is_err_and(|fault| fault.is_interruption())) {
                    return Err(Fault::Absent);
                }
                for (number, block) in run.enumerate() {
                    let versions = reads.iter().filter_map(|read| block_of(read, number));
                    let Some(choice) =
                        choose(versions, |sum| heads.iter().any(|head| head.sums[block as usize] == sum))
                    else {
                        // The copy that is away may have the block, and would be delisted below.
                        if !self.cx.is_read_only() && listed.iter().any(|copy| !copy.disk.condition().is_reachable()) {
                            return Err(Fault::Absent);
                        }
                        continue;
                    };
                    best.sums[block as usize] = choice.sum;
                    unverified += u64::from(!choice.is_vouched);
                    if choice.votes < copies.len() {
                        disputed.push((block, Buffer::copies_of(choice.bytes)));
                    }
                }
            }
        }
        self.unverified.fetch_add(unverified, Relaxed);

        if !self.cx.is_read_only() {
            self.delister
                .delist(&mut self.cx.meta.begin(), chunk, |copy| copies.iter().all(|seen| seen.serial != copy.serial));
        }
        {
            let state = &mut *chunk.state.lock();
            if self.cx.is_read_only() {
                state.copies = copies;
            }
            for (block, data) in disputed {
                data.iter().for_each(|data| state.held.insert(block, data.clone()));
            }
            state.length = best.header.map_or(self.cx.geometry.chunk_size() as u32, |header| header.length);
            state.sums = Some(best.sums);
            state.mark.note_reconciled();
            state.head.require_if(true);
        }
        if self.cx.is_read_only() {
            return Ok(());
        }
        self.marked.seal_later(chunk);
        // A disk that takes no writes may still be read; the failure stays with the chunk for its writers.
        let _ = self.writer.write_back_locked(chunk, Goal::Sealed).await;
        Ok(())
    }
}
