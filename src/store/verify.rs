//! Reading every copy of a chunk from its disk, and mending what another copy allows.

use super::cache::ChunkCache;
use super::choice::{Verdict, judge, or_by_block};
use super::chunk::Chunk;
use super::context::Context;
use super::copy::Copy;
use super::copy_io::{CopyIo, block_of, require_descriptors};
use super::queue::WriteQueue;
use super::read::ChunkReader;
use super::reconcile::PIECE;
use super::write_back::{ChunkWriter, Goal};
use crate::blocks::{BlockSet, Run};
use crate::disk::{Fault, Head, Lane, Outcome};
use crate::ids::ChunkKey;
use crate::io::BLOCK;
use crate::units::unix_now;
use futures_util::future::join_all;
use futures_util::stream::{self, StreamExt};
use std::sync::Arc;
use std::time::Duration;

/// What verifying one chunk showed.
#[derive(Debug, Default)]
pub struct Findings {
    /// Read, over all copies.
    pub bytes: u64,
    /// Blocks, and heads, that were bad on one copy and good on another.
    pub mendable: u64,
    /// Blocks that no copy at hand has.
    pub lost: BlockSet,
}

pub struct Verifier {
    cx: Arc<Context>,
    chunks: Arc<ChunkCache>,
    queue: Arc<WriteQueue>,
    copies: Arc<CopyIo>,
    writer: Arc<ChunkWriter>,
    reader: Arc<ChunkReader>,
}

impl Verifier {
    pub fn new(
        cx: &Arc<Context>,
        chunks: &Arc<ChunkCache>,
        queue: &Arc<WriteQueue>,
        copies: &Arc<CopyIo>,
        writer: &Arc<ChunkWriter>,
        reader: &Arc<ChunkReader>,
    ) -> Arc<Self> {
        Arc::new(Self {
            cx: cx.clone(),
            chunks: chunks.clone(),
            queue: queue.clone(),
            copies: copies.clone(),
            writer: writer.clone(),
            reader: reader.clone(),
        })
    }

    pub(super) fn start(self: &Arc<Self>) {
        let verify_suspects = |verifier: Arc<Self>| async move {
            while let Some(key) = verifier.reader.next_suspect().filter(|_| !verifier.cx.stopping.is_set()) {
                let _ = verifier.verify(key, Lane::Foreground).await;
                verifier.reader.clear_suspect(key);
            }
        };
        self.cx.repeat(self, |verifier| &verifier.reader.verify_due, Duration::ZERO, verify_suspects);
    }

    /// Reads every copy at hand from its disk, and mends what another copy allows.
    pub async fn verify(self: &Arc<Self>, key: ChunkKey, lane: Lane) -> Outcome<Findings> {
        let (chunk, mut findings) = (self.chunks.get(key).await?, Findings::default());
        let (mut copies, blocks) = {
            let state = chunk.state.lock();
            let Some(record) = &state.record else { return Ok(findings) };
            (state.sources(None), record.blocks.clone())
        };
        let listed = copies.len();
        copies.retain(|copy| copy.disk.condition().is_reachable());
        let all_at_hand = copies.len() == listed;
        // Before anything else reads the heads, since that would mend them unseen.
        let heads = self.read_heads(&chunk, &copies, lane).await;
        let bad_heads: Vec<_> =
            heads.iter().filter_map(|(copy, head)| Some((copy.clone(), *head.as_ref().err()?))).collect();
        match self.reader.prepare(&chunk, lane).await {
            Err(fault) if fault.is_process_limit() => return Err(fault),
            Err(_) => return Ok(Findings { lost: blocks, ..findings }),
            Ok(()) => {
                require_descriptors(&bad_heads.iter().map(|(_, fault)| Err::<(), _>(*fault)).collect::<Vec<_>>())?
            }
        }
        let is_stale = |(_, fault): &&(Copy, Fault)| *fault == Fault::Stale;
        for (copy, _) in bad_heads.iter().filter(is_stale) {
            self.cx.doubt(copy.disk.id).await?;
        }
        // Recovering it after a crash may have given up some.
        copies.retain(|copy| chunk.state.lock().owns(copy.serial));
        copies.retain(|copy| {
            !bad_heads.iter().any(|(bad, fault)| bad.serial == copy.serial && *fault == Fault::Vanished)
        });
        if !copies.is_empty() {
            self.reader.heal(&chunk, bad_heads.iter().map(|(copy, fault)| (copy, *fault)), None);
            findings.mendable = bad_heads.len() as u64;
        }

        copies.sort_by_key(|copy| copy.disk.id);
        let mut turns = Vec::new();
        for copy in copies.iter().filter(|_| lane != Lane::Foreground) {
            turns.push(copy.disk.background_stream.lock().await);
        }
        let piece = copies.iter().map(|copy| copy.disk.piece(lane)).min().unwrap_or(PIECE);
        let reads = blocks.pieces(piece).into_iter().map(|run| self.suspects(&chunk, &copies, run, lane));
        let suspects: Vec<_> = stream::iter(reads.collect::<Vec<_>>()).buffered(4).collect().await;
        drop(turns);
        findings.bytes = u64::from(blocks.count()) * (BLOCK * copies.len()) as u64;
        for run in suspects.iter().flat_map(BlockSet::runs).collect::<Vec<_>>() {
            let rewrite = |run: Run| async { (run.clone(), self.rewrite(&chunk, run, lane).await) };
            for (run, outcome) in or_by_block(run, rewrite, |(_, outcome)| outcome.is_err()).await {
                match outcome {
                    Ok(()) => findings.mendable += run.len() as u64,
                    Err(fault) if fault.is_process_limit() => return Err(fault),
                    Err(_) => findings.lost.insert(run),
                }
            }
        }
        // Only once the checksums in memory have proved right may they replace others.
        let has_odd_head = findings.lost.is_empty() && has_odd_head(&chunk, &heads, &blocks);
        findings.mendable += u64::from(has_odd_head);
        if !self.cx.is_read_only() {
            if findings.mendable > 0 {
                self.reader.count_healed(findings.mendable);
                chunk
                    .state
                    .lock()
                    .head
                    .require_if(has_odd_head || bad_heads.iter().any(|(_, fault)| *fault != Fault::Vanished));
                self.writer.write_back(&chunk, Goal::Durable).await?;
            }
            if findings.lost.is_empty() {
                copies.iter().for_each(|copy| copy.disk.note_whole_chunk(copy.name(key)));
            }
            self.cx.meta.admit().await?;
            if all_at_hand {
                let mut batch = self.cx.meta.begin();
                chunk.state.lock().amend(&mut batch, key, |record| record.verified = unix_now());
            }
        }
        Ok(findings)
    }

    /// Has a run written to every copy again, from whichever is good.
    pub(super) async fn rewrite(self: &Arc<Self>, chunk: &Arc<Chunk>, run: Run, lane: Lane) -> Outcome {
        let mut first = run.start;
        for data in self.reader.read_blocks(chunk, run, lane, None).await?.iter() {
            if !self.cx.is_read_only() {
                self.queue.restore(chunk, first, data);
            }
            first += (data.len() / BLOCK) as u32;
        }
        Ok(())
    }

    /// Nothing if the chunk has changed meanwhile.
    async fn read_heads(&self, chunk: &Chunk, copies: &[Copy], lane: Lane) -> Vec<(Copy, Outcome<Head>)> {
        let (generation, edits) = {
            let state = chunk.state.lock();
            (state.head.synced(), state.edits)
        };
        let read = async |copy: &Copy| {
            copy.disk.reopen_chunk(copy.name(chunk.key), lane).await?;
            let head = self.copies.read_head(chunk.key, copy, generation, lane).await?;
            head.is_whole().then_some(head).ok_or(Fault::Corrupt)
        };
        let heads = join_all(copies.iter().map(|copy| copy.disk.unless_hung(read(copy))).collect::<Vec<_>>()).await;
        if chunk.state.lock().edits == edits { copies.iter().cloned().zip(heads).collect() } else { Vec::new() }
    }

    /// The blocks of `run` that some copy does not have right.
    async fn suspects(&self, chunk: &Chunk, copies: &[Copy], run: Run, lane: Lane) -> BlockSet {
        let expected = |run: Run| {
            let state = chunk.state.lock();
            let stored = state.blocks.within(run.clone()).without(&state.held.blocks(run.clone()));
            let sum = |block: u32| {
                state.sums.as_ref().filter(|_| stored.touches(block..block + 1)).map(|sums| sums[block as usize])
            };
            (run.map(sum).collect::<Vec<_>>(), state.copies.iter().map(|copy| copy.serial).collect::<Vec<_>>())
        };
        let (before, _) = expected(run.clone());
        let reads = self.copies.read_each(chunk.key, copies, &run, lane).await;
        let (after, listed) = expected(run.clone());
        // With no copy to read, every block that it still has is suspect. It may have been freed meanwhile.
        let unread = run.clone().zip(&after).filter(|(_, sum)| copies.is_empty() && sum.is_some());
        let mut suspects: BlockSet = unread.map(|(block, _)| block..block + 1).collect();
        for (copy, read) in copies.iter().zip(&reads).filter(|(copy, _)| listed.contains(&copy.serial)) {
            let mut is_corrupt = false;
            for (number, block) in run.clone().enumerate() {
                // A block that was written meanwhile proves nothing.
                let Some(sum) = before[number].filter(|_| before[number] == after[number]) else { continue };
                let verdict = block_of(read, number).map(|bytes| judge(bytes, sum));
                is_corrupt |= verdict == Some(Verdict::Corrupt);
                if verdict != Some(Verdict::Good) {
                    suspects.insert(block..block + 1);
                }
            }
            if is_corrupt {
                self.copies.count_damage(chunk.key, copy, Fault::Corrupt);
            }
        }
        suspects
    }
}

/// Whether some head is whole and of the chunk's latest generation, and still has other checksums.
fn has_odd_head(chunk: &Chunk, heads: &[(Copy, Outcome<Head>)], blocks: &BlockSet) -> bool {
    let state = chunk.state.lock();
    let Some(sums) = state.sums.as_ref().filter(|_| !state.head.is_stale() && !state.head.is_due()) else {
        return false;
    };
    let is_latest = |head: &&Head| head.header.is_some_and(|header| header.generation >= state.head.written());
    let differs = |head: &Head| blocks.runs().flatten().any(|block| head.sums[block as usize] != sums[block as usize]);
    heads.iter().filter_map(|(_, head)| head.as_ref().ok()).filter(is_latest).any(differs)
}
