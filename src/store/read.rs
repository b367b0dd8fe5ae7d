//! Reading a chunk's blocks, verified, from memory or from whichever copy is good, and healing those that are not.

use super::cache::ChunkCache;
use super::choice::{Verdict, judge_run, or_by_block};
use super::chunk::Chunk;
use super::context::Context;
use super::copy::{Copies, Copy};
use super::copy_io::CopyIo;
use super::delist::Delister;
use super::queue::WriteQueue;
use super::reconcile::Reconciler;
use super::write_back::{ChunkWriter, Goal};
use crate::blocks::Run;
use crate::disk::{Fault, Geometry, Head, Lane, Outcome, on_any};
use crate::ids::{ChunkKey, DiskId};
use crate::io::{BLOCK, Bell, Buffer, Pieces};
use bytes::Bytes;
use futures_util::future::try_join_all;
use parking_lot::Mutex;
use smallvec::SmallVec;
use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

type Sums = SmallVec<u32, 16>;

/// Blocks to fetch from a copy, and the checksums that they must have.
struct Fetch {
    run: Run,
    sums: Sums,
}

/// A reading of a chunk as of one moment.
struct Reading<'a> {
    chunk: &'a Arc<Chunk>,
    sources: Copies,
    edits: u64,
    lane: Lane,
}

pub struct ChunkReader {
    cx: Arc<Context>,
    chunks: Arc<ChunkCache>,
    queue: Arc<WriteQueue>,
    delister: Arc<Delister>,
    copies: Arc<CopyIo>,
    writer: Arc<ChunkWriter>,
    reconciler: Arc<Reconciler>,
    healed: AtomicU64,
    /// Chunks in which a read met damage that only verifying them whole can heal safely.
    suspects: Mutex<BTreeSet<ChunkKey>>,
    pub(super) verify_due: Bell,
}

impl ChunkReader {
    pub fn new(
        cx: &Arc<Context>,
        chunks: &Arc<ChunkCache>,
        queue: &Arc<WriteQueue>,
        delister: &Arc<Delister>,
        copies: &Arc<CopyIo>,
        writer: &Arc<ChunkWriter>,
        reconciler: &Arc<Reconciler>,
    ) -> Arc<Self> {
        Arc::new(Self {
            cx: cx.clone(),
            chunks: chunks.clone(),
            queue: queue.clone(),
            delister: delister.clone(),
            copies: copies.clone(),
            writer: writer.clone(),
            reconciler: reconciler.clone(),
            healed: Default::default(),
            suspects: Default::default(),
            verify_due: Default::default(),
        })
    }

    /// Makes sure that the chunk's checksums are in memory, and that its copies agree.
    pub async fn prepare(self: &Arc<Self>, chunk: &Arc<Chunk>, lane: Lane) -> Outcome {
        if chunk.state.lock().sums.is_some() { Ok(()) } else { Box::pin(self.load_sums(chunk, lane)).await }
    }

    async fn load_sums(self: &Arc<Self>, chunk: &Arc<Chunk>, lane: Lane) -> Outcome {
        // Background work may be kept waiting for long, so it takes no turn.
        let _turn = if lane == Lane::Foreground { Some(chunk.loading.lock().await) } else { None };
        if chunk.state.lock().mark.has_crashed() {
            let chunk = chunk.flushing().await;
            let (is_due, is_hole) = {
                let state = chunk.state.lock();
                (state.mark.has_crashed() && state.sums.is_none(), state.copies.is_empty() && state.record.is_none())
            };
            match (is_due, is_hole) {
                (true, false) => return self.reconciler.reconcile(&chunk).await,
                // A mark can be durable before the chunk's first record is.
                (true, true) if !self.cx.is_read_only() => self.delister.discard(&mut self.cx.meta.begin(), &chunk),
                _ => {}
            }
        }
        let mut trusts_all = false;
        loop {
            let (mut sources, generation, edits) = {
                let state = &mut *chunk.state.lock();
                if state.copies.is_empty() && state.record.is_none() {
                    state.sums.get_or_insert_with(|| vec![0; self.cx.geometry.blocks() as usize]);
                }
                if state.sums.is_some() {
                    return Ok(());
                }
                (state.sources(state.read_from), state.head.synced(), state.edits)
            };

            // An image can have a torn head, with a new generation and old checksums. So that is the last resort.
            let is_trusted = |copy: &Copy| trusts_all || !self.cx.is_behind(copy.disk.id);
            let has_last_resort = sources.iter().any(is_trusted) && !sources.iter().all(is_trusted);
            sources.retain(|copy| !has_last_resort || is_trusted(copy));
            let (mut failed, patchwork) = (Vec::new(), Mutex::new(None::<Head>));
            let ask = async |number: usize| {
                let head = self.copies.read_head(chunk.key, &sources[number], generation, lane).await?;
                if head.is_whole() {
                    return Ok(head);
                }
                patchwork.lock().get_or_insert_with(|| head.clone()).mend(&head);
                Err(Fault::Corrupt)
            };
            let disks: Vec<_> = sources.iter().map(|copy| &copy.disk).collect();
            let whole = on_any(&disks, ask, &mut failed).await;
            if whole.is_err() && has_last_resort {
                trusts_all = true;
                continue;
            }
            // A checksum from a damaged sector can only fail its block, so the best that there is will do. But it may
            // come to be written out, which must not happen while a copy that is out of reach has the right one.
            let have_all_answered = disks.iter().all(|disk| disk.condition().is_reachable())
                && failed.iter().all(|(_, fault)| !fault.is_process_limit());
            let is_the_best = self.cx.is_read_only() || have_all_answered;
            let head = whole.or_else(|fault| patchwork.into_inner().filter(|_| is_the_best).ok_or(fault));
            {
                let state = &mut *chunk.state.lock();
                if state.edits != edits || state.sums.is_some() {
                    continue;
                }
                let head = head?;
                state.length = head.header.map_or(self.cx.geometry.chunk_size() as u32, |header| header.length);
                if !head.is_whole() {
                    failed.clear();
                }
                state.sums = Some(head.sums);
            }
            self.heal(chunk, failed.iter().map(|(number, fault)| (&sources[*number], *fault)), None);
            return Ok(());
        }
    }

    /// Makes the copies agree, if a crash left the chunk marked.
    pub async fn recover(self: &Arc<Self>, key: ChunkKey) -> Outcome {
        let chunk = self.chunks.get(key).await?;
        self.prepare(&chunk, Lane::Foreground).await?;
        chunk.state.lock().failure.map_or(Ok(()), Err)
    }

    pub async fn read_bytes(self: &Arc<Self>, chunk: &Arc<Chunk>, bytes: Range<usize>) -> Outcome<Pieces> {
        let blocks = self.read_blocks(chunk, Geometry::covering(&bytes), Lane::Foreground, None).await?;
        Ok(blocks.slice(bytes.start % BLOCK..bytes.start % BLOCK + bytes.len()))
    }

    pub async fn read_blocks(
        self: &Arc<Self>,
        chunk: &Arc<Chunk>,
        run: Run,
        lane: Lane,
        prefer: Option<DiskId>,
    ) -> Outcome<Pieces> {
        loop {
            let Some((reading, mut parts, requests)) = plan(chunk, run.clone(), lane, prefer) else {
                self.prepare(chunk, lane).await?;
                continue;
            };
            let fetched = match &requests[..] {
                [only] => self.fetch(&reading, only).await.map(|data| parts.push((only.run.start, data))),
                _ => {
                    let all =
                        try_join_all(requests.iter().map(|request| self.fetch(&reading, request)).collect::<Vec<_>>());
                    all.await.map(|data| parts.extend(requests.iter().map(|request| request.run.start).zip(data)))
                }
            };
            match fetched {
                Ok(()) => return Ok(assemble(run, parts)),
                Err(fault) if chunk.state.lock().edits == reading.edits => return Err(fault),
                Err(_) => {}
            }
        }
    }

    async fn fetch(self: &Arc<Self>, reading: &Reading<'_>, request: &Fetch) -> Outcome<Pieces> {
        let read = |run: Run| async move {
            let sums = &request.sums[(run.start - request.run.start) as usize..][..run.len()];
            self.fetch_whole(reading, &run, sums).await
        };
        // Where no copy has it all, each block may still be good on one of them.
        let may_be_patched = |outcome: &Outcome<Bytes>| {
            matches!(outcome, Err(Fault::Corrupt | Fault::GivenUp | Fault::Vanished | Fault::System(_)))
                && reading.sources.len() > 1
                && reading.chunk.state.lock().edits == reading.edits
        };
        or_by_block(request.run.clone(), read, may_be_patched).await.into_iter().collect()
    }

    async fn fetch_whole(self: &Arc<Self>, reading: &Reading<'_>, run: &Run, sums: &[u32]) -> Outcome<Bytes> {
        let Reading { chunk, sources, edits, lane } = reading;
        let verified = async |number: usize| {
            let data = self.copies.read_copy(chunk.key, &sources[number], run, *lane).await?;
            match judge_run(&data, sums) {
                Verdict::Good => Ok(data),
                Verdict::GivenUp => Err(Fault::GivenUp),
                Verdict::Corrupt => Err(Fault::Corrupt),
            }
        };
        let disks: SmallVec<_, 2> = sources.iter().map(|copy| &copy.disk).collect();
        let mut failed = Vec::new();
        let outcome = on_any(&disks, verified, &mut failed).await;
        if !failed.is_empty() && chunk.state.lock().edits == *edits {
            let culprits = failed.iter().map(|(number, fault)| (&sources[*number], *fault));
            match &outcome {
                Ok(data) => self.heal(chunk, culprits, Some((run.start, data))),
                Err(_) => culprits.for_each(|(copy, fault)| self.copies.count_damage(chunk.key, copy, fault)),
            }
        }
        // A copy that could not be asked may be good.
        outcome
            .map_err(|first| failed.iter().map(|(_, fault)| *fault).find(|it| it.is_process_limit()).unwrap_or(first))
    }

    /// Mends copies that failed where another did not: `good` blocks, or without them, the head.
    pub(super) fn heal<'a>(
        self: &Arc<Self>,
        chunk: &Arc<Chunk>,
        culprits: impl Iterator<Item = (&'a Copy, Fault)>,
        good: Option<(u32, &Bytes)>,
    ) {
        let mut rewrite = false;
        for (copy, fault) in culprits {
            self.copies.count_damage(chunk.key, copy, fault);
            match fault {
                _ if self.cx.is_read_only() => {}
                // A new head would hide that the copy's blocks are old too.
                Fault::Stale => self.cx.doubt_soon(copy.disk.id),
                _ if fault.is_process_limit() => {}
                Fault::Vanished => {
                    self.delister.delist(&mut self.cx.meta.begin(), chunk, |other| other.serial == copy.serial)
                }
                _ => rewrite |= copy.disk.condition().is_writable(),
            }
        }
        if rewrite && !chunk.state.lock().complete().all(|copy| copy.disk.condition().is_writable()) {
            // A copy that cannot take the write would be delisted, and may have the only good version of other blocks.
            if self.suspects.lock().insert(chunk.key) {
                self.verify_due.ring();
            }
        } else if rewrite {
            match good {
                Some((first, data)) => self.count_healed(self.queue.restore(chunk, first, data).into()),
                None => chunk.state.lock().head.require_if(true),
            }
            self.writer.write_back_soon(chunk.clone(), Goal::Durable);
        }
    }

    /// Blocks that were bad on a copy and have been written again, in this mount.
    pub fn healed(&self) -> u64 {
        self.healed.load(Relaxed)
    }

    pub(super) fn count_healed(&self, blocks: u64) {
        self.healed.fetch_add(blocks, Relaxed);
    }

    pub(super) fn next_suspect(&self) -> Option<ChunkKey> {
        self.suspects.lock().first().copied()
    }

    pub(super) fn clear_suspect(&self, key: ChunkKey) {
        self.suspects.lock().remove(&key);
    }
}

type Parts = SmallVec<(u32, Pieces), 1>;

/// What is in memory, and what must be fetched. `None` if that takes checksums that are not loaded.
fn plan(
    chunk: &Arc<Chunk>,
    run: Run,
    lane: Lane,
    prefer: Option<DiskId>,
) -> Option<(Reading<'_>, Parts, SmallVec<Fetch, 1>)> {
    let state = chunk.state.lock();
    let (mut stored, mut parts) = (state.blocks.within(run.clone()), Parts::new());
    for (held, data) in state.held.within(run) {
        parts.push((held.start, data.into()));
        stored.remove(held);
    }
    let request =
        |run: Run| Some(Fetch { sums: Sums::from(&state.sums.as_ref()?[run.start as usize..run.end as usize]), run });
    let requests = stored.pieces((Buffer::LARGEST / BLOCK) as u32).into_iter().map(request).collect::<Option<_>>()?;
    Some((Reading { chunk, sources: state.sources(prefer), edits: state.edits, lane }, parts, requests))
}

/// Puts the parts in order, with zeros between them.
fn assemble(run: Run, mut parts: Parts) -> Pieces {
    parts.sort_by_key(|(first, _)| *first);
    let (mut whole, mut next) = (Pieces::default(), run.start);
    for (first, data) in parts {
        whole.append(Pieces::zeros((next..first).len() * BLOCK));
        next = first + (data.len() / BLOCK) as u32;
        whole.append(data);
    }
    whole.append(Pieces::zeros((next..run.end).len() * BLOCK));
    whole
}
