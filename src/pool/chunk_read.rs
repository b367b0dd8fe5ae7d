//! Reading a chunk's blocks, verified, from memory or from whichever copy is good, and healing those that are not.

use super::Pool;
use super::chunk::{Chunk, Copies, Copy};
use super::write_back::Goal;
use crate::blocks::Run;
use crate::disk::{Fault, Geometry, Lane, Outcome, block_sum, on_any};
use crate::ids::{ChunkKey, DiskId};
use crate::io::{BLOCK, Buffer, Pieces};
use bytes::Bytes;
use futures_util::future::try_join_all;
use smallvec::SmallVec;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

type Sums = SmallVec<u32, 8>;

/// One read from the disks: the blocks, and the checksums that they had when it was planned.
struct Errand {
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

pub fn bytes_in(run: &Run) -> usize {
    run.len() * BLOCK
}

impl Pool {
    pub(super) async fn read_bytes(self: &Arc<Self>, chunk: &Arc<Chunk>, bytes: Range<usize>) -> Outcome<Pieces> {
        let blocks = self.read_blocks(chunk, Geometry::covering(&bytes), Lane::Foreground, None).await?;
        Ok(blocks.slice(bytes.start % BLOCK..bytes.start % BLOCK + bytes.len()))
    }

    pub(super) async fn read_blocks(
        self: &Arc<Self>,
        chunk: &Arc<Chunk>,
        run: Run,
        lane: Lane,
        prefer: Option<DiskId>,
    ) -> Outcome<Pieces> {
        loop {
            let Some((reading, mut parts, errands)) = plan(chunk, run.clone(), lane, prefer) else {
                self.prepare(chunk, lane).await?;
                continue;
            };
            let fetched = match &errands[..] {
                [only] => self.fetch(&reading, only).await.map(|data| parts.push((only.run.start, data))),
                _ => {
                    let all =
                        try_join_all(errands.iter().map(|errand| self.fetch(&reading, errand)).collect::<Vec<_>>());
                    all.await.map(|data| parts.extend(errands.iter().map(|errand| errand.run.start).zip(data)))
                }
            };
            match fetched {
                Ok(()) => return Ok(assemble(run, parts)),
                Err(fault) if chunk.state.lock().edits == reading.edits => return Err(fault),
                Err(_) => {}
            }
        }
    }

    async fn fetch(self: &Arc<Self>, reading: &Reading<'_>, errand: &Errand) -> Outcome<Pieces> {
        let outcome = self.fetch_whole(reading, errand).await;
        let local = matches!(outcome, Err(Fault::Corrupt | Fault::Vanished | Fault::System(_)));
        if !local
            || errand.run.len() == 1
            || reading.sources.len() == 1
            || reading.chunk.state.lock().edits != reading.edits
        {
            return outcome.map(Pieces::from);
        }
        // No copy has it all, but each block may be good on one of them.
        let mut patchwork = Pieces::default();
        for (block, sum) in errand.run.clone().zip(&errand.sums) {
            let single = Errand { run: block..block + 1, sums: Sums::from([*sum]) };
            patchwork.append(Box::pin(self.fetch_whole(reading, &single)).await?);
        }
        Ok(patchwork)
    }

    async fn fetch_whole(self: &Arc<Self>, reading: &Reading<'_>, errand: &Errand) -> Outcome<Bytes> {
        let Reading { chunk, sources, edits, lane } = reading;
        let verified = async |number: usize| {
            let data = self.read_copy(chunk.key, &sources[number], &errand.run, *lane).await?;
            data.chunks(BLOCK).map(block_sum).eq(errand.sums.iter().copied()).then_some(data).ok_or(Fault::Corrupt)
        };
        let disks: SmallVec<_, 2> = sources.iter().map(|copy| &copy.disk).collect();
        let mut failed = Vec::new();
        let outcome = on_any(&disks, verified, &mut failed).await;
        if !failed.is_empty() && chunk.state.lock().edits == *edits {
            let culprits = failed.iter().map(|(number, fault)| (&sources[*number], *fault));
            match &outcome {
                Ok(data) => self.heal(chunk, culprits, Some((errand.run.start, data))),
                Err(_) => culprits.for_each(|(copy, fault)| self.count_damage(chunk.key, copy, fault)),
            }
        }
        // A copy that could not be asked may be good.
        outcome
            .map_err(|first| failed.iter().map(|(_, fault)| *fault).find(|it| it.is_process_limit()).unwrap_or(first))
    }

    /// Unverified.
    pub(super) async fn read_copy(&self, key: ChunkKey, copy: &Copy, run: &Run, lane: Lane) -> Outcome<Bytes> {
        let file = copy.disk.open_chunk(copy.name(key), lane).await?;
        copy.disk.read(&file, self.geometry.position(run.start), bytes_in(run), lane).await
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
            self.count_damage(chunk.key, copy, fault);
            match fault {
                _ if self.is_read_only() => {}
                // A new head would hide that the copy's blocks are old too.
                Fault::Stale => self.doubt_soon(copy.disk.id),
                _ if fault.is_process_limit() => {}
                Fault::Vanished => self.delist(&mut self.meta.begin(), chunk, |other| other.serial == copy.serial),
                _ => rewrite |= copy.disk.condition().is_writable(),
            }
        }
        if rewrite && !chunk.state.lock().complete().all(|copy| copy.disk.condition().is_writable()) {
            // A copy that cannot take the write would be delisted, and may have the only good version of other blocks.
            self.verify_soon(chunk.key);
        } else if rewrite {
            match good {
                Some((first, data)) => drop(self.healed.fetch_add(self.restore(chunk, first, data).into(), Relaxed)),
                None => chunk.state.lock().head_due = true,
            }
            self.write_back_soon(chunk.clone(), Goal::Durable);
        }
    }

    /// An older image is expected to differ, which says nothing against its drive.
    pub(super) fn count_damage(&self, key: ChunkKey, copy: &Copy, fault: Fault) {
        if !self.is_behind(copy.disk.id) {
            copy.disk.note_bad_chunk(copy.name(key), fault);
        }
    }
}

type Parts = SmallVec<(u32, Pieces), 1>;

/// What is in memory, and what must be fetched. `None` if that takes checksums that are not loaded.
fn plan(
    chunk: &Arc<Chunk>,
    run: Run,
    lane: Lane,
    prefer: Option<DiskId>,
) -> Option<(Reading<'_>, Parts, SmallVec<Errand, 1>)> {
    let state = chunk.state.lock();
    let (mut stored, mut parts) = (state.blocks.within(run.clone()), Parts::new());
    for (held, data) in state.held.within(run) {
        parts.push((held.start, data.into()));
        stored.remove(held);
    }
    let errand =
        |run: Run| Some(Errand { sums: Sums::from(&state.sums.as_ref()?[run.start as usize..run.end as usize]), run });
    let errands = stored.pieces((Buffer::LARGEST / BLOCK) as u32).into_iter().map(errand).collect::<Option<_>>()?;
    Some((Reading { chunk, sources: state.sources(prefer), edits: state.edits, lane }, parts, errands))
}

/// Puts the parts in order, with zeros between them.
fn assemble(run: Run, mut parts: Parts) -> Pieces {
    parts.sort_by_key(|(first, _)| *first);
    let (mut whole, mut next) = (Pieces::default(), run.start);
    for (first, data) in parts {
        whole.append(Pieces::zeros(bytes_in(&(next..first))));
        next = first + (data.len() / BLOCK) as u32;
        whole.append(data);
    }
    whole.append(Pieces::zeros(bytes_in(&(next..run.end))));
    whole
}
