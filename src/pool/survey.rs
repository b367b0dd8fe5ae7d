//! Reading every copy of a chunk: to settle it after a crash, and to verify it.

use super::Pool;
use super::chunk::{Chunk, Copies, Copy};
use super::damage::Damage;
use super::write_back::Goal;
use crate::blocks::{BlockSet, Run};
use crate::disk::{Fault, Head, Lane, Outcome, block_sum, on_all};
use crate::ids::{ChunkKey, Ino};
use crate::io::{BLOCK, Buffer};
use crate::units::unix_now;
use bytes::Bytes;
use futures_util::future::join_all;
use futures_util::stream::{self, StreamExt};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

const PIECE: u32 = 256;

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

fn block_of(data: &Outcome<Bytes>, number: usize) -> Option<&[u8]> {
    data.as_ref().ok().map(|data| &data[number * BLOCK..][..BLOCK])
}

/// A copy that this process could not even ask must not be taken for a bad one.
fn require_descriptors<T>(outcomes: &[Outcome<T>]) -> Outcome {
    outcomes
        .iter()
        .filter_map(|outcome| outcome.as_ref().err())
        .find(|it| it.is_process_limit())
        .map_or(Ok(()), |it| Err(*it))
}

impl Pool {
    async fn read_each(&self, key: ChunkKey, copies: &[Copy], run: &Run, lane: Lane) -> Vec<Outcome<Bytes>> {
        let reads = copies.iter().map(|copy| copy.disk.unless_hung(self.read_copy(key, copy, run, lane)));
        join_all(reads.collect::<Vec<_>>()).await
    }

    /// Makes the copies of a chunk that a crash left marked agree. The caller holds `flushing`.
    ///
    /// Every fsync reached all listed copies, so any copy's version of a block is a legal one. A version that matches a
    /// stored checksum is preferred, and then the one that most copies hold.
    pub(super) async fn reconcile(&self, chunk: &Arc<Chunk>) -> Outcome {
        let (key, lane) = (chunk.key, Lane::Foreground);
        let (mut listed, generation, blocks) = {
            let state = chunk.state.lock();
            (state.sources(None), state.synced_generation, state.blocks.clone())
        };
        // An older image has the blocks as they were before the overwrites, and its head vouches for them.
        match listed.iter().all(|copy| self.is_behind(copy.disk.id)) {
            true if key.ino != Ino::PACKS => self.record_damage(&mut self.meta.begin(), key.ino, Damage::Dropped),
            true => {}
            false => listed.retain(|copy| !self.is_behind(copy.disk.id)),
        }
        let head_of = async |copy: &Copy| {
            // What a killed daemon wrote may still be only in a cache, and after a failed sync, for good.
            if !self.is_read_only() {
                copy.disk.sync_chunk(copy.disk.open_chunk(copy.name(key), lane).await?, None, false, lane).await?;
                copy.disk.reopen_chunk(copy.name(key), lane).await?;
            }
            self.read_head(key, copy, generation, lane).await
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
            let mut pieces = vec![(run.clone(), self.read_each(key, &copies, &run, lane).await)];
            if pieces[0].1.iter().all(Result::is_err) {
                pieces.clear();
                for block in run {
                    pieces.push((block..block + 1, self.read_each(key, &copies, &(block..block + 1), lane).await));
                }
            }
            for (run, reads) in pieces {
                require_descriptors(&reads)?;
                if reads.iter().all(|read| matches!(read, Err(Fault::Hung | Fault::Absent))) {
                    return Err(Fault::Absent);
                }
                for (number, block) in run.enumerate() {
                    let versions: Vec<_> = reads
                        .iter()
                        .filter_map(|read| block_of(read, number))
                        .map(|bytes| (block_sum(bytes), bytes))
                        .collect();
                    let is_vouched = |sum: u32| heads.iter().any(|head| head.sums[block as usize] == sum);
                    let votes = |sum: u32| versions.iter().filter(|version| version.0 == sum).count();
                    let Some(&(sum, bytes)) = versions.iter().max_by_key(|(sum, _)| (is_vouched(*sum), votes(*sum)))
                    else {
                        // The copy that is away may have the block, and would be delisted below.
                        if !self.is_read_only() && listed.iter().any(|copy| !copy.disk.condition().is_reachable()) {
                            return Err(Fault::Absent);
                        }
                        continue;
                    };
                    best.sums[block as usize] = sum;
                    unverified += u64::from(!is_vouched(sum));
                    if votes(sum) < copies.len() {
                        disputed.push((block, Buffer::copies_of(bytes)));
                    }
                }
            }
        }
        self.unverified.fetch_add(unverified, Relaxed);

        if !self.is_read_only() {
            self.delist(&mut self.meta.begin(), chunk, |copy| copies.iter().all(|seen| seen.serial != copy.serial));
        }
        {
            let state = &mut *chunk.state.lock();
            if self.is_read_only() {
                state.copies = copies;
            }
            for (block, data) in disputed {
                data.iter().for_each(|data| state.held.insert(block, data.clone()));
            }
            state.length = best.header.map_or(self.geometry.chunk_size() as u32, |header| header.length);
            (state.sums, state.unsettled, state.head_due) = (Some(best.sums), false, true);
        }
        if self.is_read_only() {
            return Ok(());
        }
        self.pending.lock().unsettled.remove(&key);
        self.seal_later(chunk);
        // A disk that takes no writes may still be read; the failure stays with the chunk for its writers.
        let _ = self.write_back_locked(chunk, Goal::Sealed).await;
        Ok(())
    }

    /// The chunks that a crash left marked, and that nothing has touched since.
    pub fn unsettled_chunks(&self) -> Vec<ChunkKey> {
        self.pending.lock().unsettled.iter().copied().collect()
    }

    pub async fn settle(self: &Arc<Self>, key: ChunkKey) -> Outcome {
        let chunk = self.chunk(key).await?;
        self.prepare(&chunk, Lane::Foreground).await?;
        chunk.state.lock().failure.map_or(Ok(()), Err)
    }

    pub(super) fn verify_soon(self: &Arc<Self>, key: ChunkKey) {
        if self.pending.lock().verifying.insert(key) {
            let pool = self.clone();
            self.workers.spawn(async move {
                let _ = pool.verify(key, Lane::Foreground).await;
                pool.pending.lock().verifying.remove(&key);
            });
        }
    }

    /// Reads every copy at hand from its disk, and mends what another copy allows.
    pub async fn verify(self: &Arc<Self>, key: ChunkKey, lane: Lane) -> Outcome<Findings> {
        let (chunk, mut findings) = (self.chunk(key).await?, Findings::default());
        let (mut copies, blocks) = {
            let state = chunk.state.lock();
            let Some(record) = &state.record else { return Ok(findings) };
            (state.sources(None), record.blocks.clone())
        };
        let listed = copies.len();
        copies.retain(|copy| copy.disk.condition().is_reachable());
        let all_at_hand = copies.len() == listed;
        // Before anything else reads the heads, since that would mend them unseen.
        let bad_heads = self.bad_heads(&chunk, &copies, lane).await;
        match self.prepare(&chunk, lane).await {
            Err(fault) if fault.is_process_limit() => return Err(fault),
            Err(_) => return Ok(Findings { lost: blocks, ..findings }),
            Ok(()) => {
                require_descriptors(&bad_heads.iter().map(|(_, fault)| Err::<(), _>(*fault)).collect::<Vec<_>>())?
            }
        }
        let is_stale = |(_, fault): &&(Copy, Fault)| *fault == Fault::Stale;
        for (copy, _) in bad_heads.iter().filter(is_stale) {
            self.doubt(copy.disk.id).await?;
        }
        // Settling it after a crash may have given up some.
        copies.retain(|copy| chunk.state.lock().owns(copy.serial));
        copies.retain(|copy| {
            !bad_heads.iter().any(|(bad, fault)| bad.serial == copy.serial && *fault == Fault::Vanished)
        });
        if !copies.is_empty() {
            self.heal(&chunk, bad_heads.iter().map(|(copy, fault)| (copy, *fault)), None);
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
            let whole = self.rewrite(&chunk, run.clone(), lane).await.is_ok();
            for block in run {
                match if whole { Ok(()) } else { self.rewrite(&chunk, block..block + 1, lane).await } {
                    Ok(()) => findings.mendable += 1,
                    Err(fault) if fault.is_process_limit() => return Err(fault),
                    Err(_) => findings.lost.insert(block..block + 1),
                }
            }
        }
        if !self.is_read_only() {
            if findings.mendable > 0 {
                self.healed.fetch_add(findings.mendable, Relaxed);
                chunk.state.lock().head_due |= bad_heads.iter().any(|(_, fault)| *fault != Fault::Vanished);
                self.write_back(&chunk, Goal::Durable).await?;
            }
            if findings.lost.is_empty() {
                copies.iter().for_each(|copy| copy.disk.note_whole_chunk(copy.name(key)));
            }
            self.meta.admit().await?;
            if all_at_hand {
                let mut transaction = self.meta.begin();
                chunk.state.lock().amend(&mut transaction, key, |record| record.verified = unix_now());
            }
        }
        Ok(findings)
    }

    /// Has a run written to every copy again, from whichever is good.
    pub(super) async fn rewrite(self: &Arc<Self>, chunk: &Arc<Chunk>, run: Run, lane: Lane) -> Outcome {
        let mut first = run.start;
        for data in self.read_blocks(chunk, run, lane, None).await?.iter() {
            if !self.is_read_only() {
                self.restore(chunk, first, data);
            }
            first += (data.len() / BLOCK) as u32;
        }
        Ok(())
    }

    async fn bad_heads(&self, chunk: &Chunk, copies: &[Copy], lane: Lane) -> Vec<(Copy, Fault)> {
        let (generation, edits) = {
            let state = chunk.state.lock();
            (state.synced_generation, state.edits)
        };
        let check = async |copy: &Copy| {
            copy.disk.reopen_chunk(copy.name(chunk.key), lane).await?;
            self.read_head(chunk.key, copy, generation, lane).await?.is_whole().then_some(()).ok_or(Fault::Corrupt)
        };
        let checks = join_all(copies.iter().map(|copy| copy.disk.unless_hung(check(copy))).collect::<Vec<_>>()).await;
        if chunk.state.lock().edits != edits {
            return Vec::new();
        }
        copies.iter().zip(checks).filter_map(|(copy, check)| Some((copy.clone(), check.err()?))).collect()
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
        let reads = self.read_each(chunk.key, copies, &run, lane).await;
        let (after, listed) = expected(run.clone());
        let mut suspects = if copies.is_empty() { BlockSet::of(run.clone()) } else { BlockSet::default() };
        for (copy, read) in copies.iter().zip(&reads).filter(|(copy, _)| listed.contains(&copy.serial)) {
            // A block that was written meanwhile proves nothing.
            let steady = run
                .clone()
                .enumerate()
                .filter(|(number, _)| before[*number].is_some() && before[*number] == after[*number]);
            let bad: Vec<_> =
                steady.filter(|(number, _)| block_of(read, *number).map(block_sum) != before[*number]).collect();
            if !bad.is_empty() && read.is_ok() {
                self.count_damage(chunk.key, copy, Fault::Corrupt);
            }
            bad.into_iter().for_each(|(_, block)| suspects.insert(block..block + 1));
        }
        suspects
    }
}
