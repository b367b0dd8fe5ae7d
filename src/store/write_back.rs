//! Taking a chunk's changes to all its copies.
//!
//! A block that the record lists changes on a disk only under a durable mark, and a mark is cleared only once every
//! listed copy is synced with its head. A copy that misses anything is delisted before the sync that it missed returns.

use super::chunk::{Chunk, Flushing};
use super::chunk_state::ChunkState;
use super::clocks::Clocks;
use super::context::Context;
use super::copy::{Copies, Copy};
use super::copy_io::CopyIo;
use super::delist::Delister;
use super::garbage::Garbage;
use super::marked::MarkedChunks;
use super::queue::WriteQueue;
use super::space::Space;
use super::stall::Stalls;
use crate::blocks::BlockSet;
use crate::disk::{Condition, Fault, Lane, Outcome, on_all};
use crate::ids::{ChunkKey, DiskId, Serial};
use crate::io::{BLOCK, Pieces};
use crate::meta::{MARKS, Stamp};
use crate::plan::Placing;
use futures_util::future::{join, join_all};
use std::ops::Range;
use std::sync::Arc;

/// A filesystem needs room of its own for a write, so the ballast is tapped this often for one.
const BALLAST_RELEASES: u32 = 6;
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Goal {
    Written,
    /// Synced, with a checksum on the disks for every block that no mark covers.
    Durable,
    /// Synced, with a checksum on the disks for every block.
    Sealed,
}

/// What one write-back does to each copy.
struct Flush {
    copies: Copies,
    wanted: u8,
    holes: Vec<Range<u64>>,
    extents: Vec<Range<u64>>,
    /// The part of `extents` that `fallocate` asked for.
    reservation: BlockSet,
    writes: Vec<(u64, Pieces)>,
    /// Of data, the head aside.
    bytes: usize,
    /// It holds data or a reservation, which are lost if no copy takes it.
    matters: bool,
    sync: bool,
    generation: Serial,
    lane: Lane,
}

impl Flush {
    /// Whether a copy that misses it is no longer a copy.
    fn binds(&self, copy: &Copy) -> bool {
        self.matters || !self.writes.is_empty() || (self.sync && copy.unsynced.is_some())
    }
}

pub struct ChunkWriter {
    cx: Arc<Context>,
    clocks: Arc<Clocks>,
    stalls: Arc<Stalls>,
    space: Arc<Space>,
    garbage: Arc<Garbage>,
    marked: Arc<MarkedChunks>,
    queue: Arc<WriteQueue>,
    delister: Arc<Delister>,
    copies: Arc<CopyIo>,
}

impl ChunkWriter {
    #[expect(clippy::too_many_arguments, reason = "they are the parts that it may call")]
    pub fn new(
        cx: &Arc<Context>,
        clocks: &Arc<Clocks>,
        stalls: &Arc<Stalls>,
        space: &Arc<Space>,
        garbage: &Arc<Garbage>,
        marked: &Arc<MarkedChunks>,
        queue: &Arc<WriteQueue>,
        delister: &Arc<Delister>,
        copies: &Arc<CopyIo>,
    ) -> Arc<Self> {
        Arc::new(Self {
            cx: cx.clone(),
            clocks: clocks.clone(),
            stalls: stalls.clone(),
            space: space.clone(),
            garbage: garbage.clone(),
            marked: marked.clone(),
            queue: queue.clone(),
            delister: delister.clone(),
            copies: copies.clone(),
        })
    }

    pub fn write_back_soon(self: &Arc<Self>, chunk: Arc<Chunk>, goal: Goal) {
        let this = self.clone();
        // A failure stays with the chunk, for its file's next sync to report.
        self.cx.workers.spawn(async move {
            let _ = this.write_back(&chunk, goal).await;
        });
    }

    pub async fn write_back(&self, chunk: &Arc<Chunk>, goal: Goal) -> Outcome {
        self.write_back_locked(&chunk.flushing().await, goal).await
    }

    /// Where it fails for a shortage, the chunk keeps all that it had to write.
    pub async fn write_back_locked(&self, chunk: &Flushing<'_>, goal: Goal) -> Outcome {
        self.write_back_in(chunk, goal, Lane::Foreground).await
    }

    /// A background lane is for a chunk that no user can be waiting for.
    pub async fn write_back_in(&self, chunk: &Flushing<'_>, goal: Goal, lane: Lane) -> Outcome {
        let mut full_disks = Vec::new();
        loop {
            let flush = match self.claim(chunk, goal, lane)? {
                Ok(flush) => flush,
                Err(fence) => {
                    let flushed = self.cx.meta.flush(fence).await;
                    flushed.inspect_err(|fault| self.keep_or_fail(chunk, &mut chunk.state.lock(), *fault))?;
                    continue;
                }
            };
            let outcomes = self.cx.memory.while_leaving(flush.bytes, self.write_copies(chunk.key, &flush)).await;
            let Err(fault) = self.conclude(chunk, &flush, &outcomes) else {
                self.date(chunk, &flush).await;
                return Ok(());
            };

            let state = &mut *chunk.state.lock();
            full_disks
                .extend(flush.copies.iter().zip(outcomes).filter(|(_, it)| it.is_err()).map(|(it, _)| it.disk.id));
            if !fault.is_process_limit() && self.place_again(chunk.key, state, &full_disks) {
                continue;
            }
            state.head.require_if(!flush.writes.is_empty());
            state.to_allocate = std::mem::take(&mut state.to_allocate).with(&flush.reservation);
            if flush.matters || flush.copies.iter().any(|copy| copy.unsynced.is_some()) {
                self.keep_or_fail(chunk, state, fault);
            }
            return Err(fault);
        }
    }

    /// Has the copies' disks show that they have taken a change, in case one of them goes back to an older image.
    async fn date(&self, chunk: &Chunk, flush: &Flush) {
        let has_synced = flush.sync && flush.copies.iter().any(|copy| flush.binds(copy));
        // New blocks are followed by a commit of their own. An overwrite is not.
        if has_synced && self.clocks.advance_if_old(&flush.copies).await && chunk.state.lock().mark.is_logged() {
            let _ = self.cx.meta.flush_all().await;
        }
    }

    fn keep_or_fail(&self, chunk: &Arc<Chunk>, state: &mut ChunkState, fault: Fault) {
        if fault.is_shortage() { self.queue.wait_for_room(chunk, fault) } else { self.fail(chunk, state, fault) }
    }

    /// Takes what is to be written, or names what must be durable first.
    fn claim(&self, chunk: &Arc<Chunk>, goal: Goal, lane: Lane) -> Outcome<Result<Flush, Stamp>> {
        let mut batch = self.cx.meta.begin();
        let state = &mut *chunk.state.lock();
        state.failure.map_or(Ok(()), Err)?;
        if state.mark.start_write_back() {
            MARKS.put(&mut batch, chunk.key, &());
            state.fence = batch.stamp();
            self.marked.seal_later(chunk);
        }
        drop(batch);
        if !self.cx.meta.is_durable(state.fence) {
            return Ok(Err(state.fence));
        }

        debug_assert!(state.mark.allows_writing(), "listed blocks must not change on a disk without a mark");
        self.queue.remove(chunk.key);
        let runs = state.held.claim();
        let bytes: usize = runs.iter().map(|(_, data)| data.len()).sum();
        let place = |blocks: BlockSet| -> Vec<_> {
            blocks.runs().map(|run| self.cx.geometry.position(run.start)..self.cx.geometry.position(run.end)).collect()
        };
        let holes = place(std::mem::take(&mut state.to_punch).without(&state.occupied()));
        let reservation = std::mem::take(&mut state.to_allocate);
        let (mut extents, long_write) = (place(reservation.clone()), self.cx.geometry.long_write());
        let matters = bytes > 0 || !extents.is_empty();
        let mut writes: Vec<_> =
            runs.into_iter().map(|(first, data)| (self.cx.geometry.position(first), data)).collect();

        let is_new = state.copies.iter().any(|copy| !copy.exists);
        let head_wanted = match goal {
            Goal::Written => is_new && bytes >= long_write,
            Goal::Durable => state.head.is_due() || (state.head.is_stale() && bytes >= long_write),
            Goal::Sealed => state.head.is_due() || state.head.is_stale(),
        };
        if head_wanted && let Some(sums) = &state.sums {
            let generation = state.head.rewrite(self.cx.members.serial());
            let mut head = Pieces::from(self.copies.encode_head(chunk.key, generation, state.length, sums));
            if writes.first().is_some_and(|(offset, _)| *offset == head.len() as u64) {
                head.append(writes.remove(0).1);
            }
            writes.insert(0, (0, head));
        }
        if state.head.is_due() || is_new {
            let long = writes.iter().filter(|(_, data)| data.len() >= long_write);
            extents.extend(long.map(|(offset, data)| *offset..offset + data.len() as u64));
        }
        let (sync, generation) = (goal > Goal::Written, state.head.written());
        Ok(Ok(Flush {
            copies: state.copies.clone(),
            wanted: state.wanted,
            holes,
            extents,
            reservation,
            writes,
            bytes,
            matters,
            sync,
            generation,
            lane,
        }))
    }

    /// For each copy in the flush, [`Disk::attachment`](crate::disk::Disk::attachment) if it is left unsynced.
    async fn write_copies(&self, key: ChunkKey, flush: &Flush) -> Vec<Outcome<Option<u32>>> {
        // A damaged disk is written to only for a chunk that has nowhere else.
        let is_better = |copy: &Copy| !copy.joining && copy.disk.condition().is_writable();
        let has_better = || flush.copies.iter().any(|copy| is_better(copy) && !self.cx.is_behind(copy.disk.id));
        let write = async |copy: &Copy| match copy.disk.condition() {
            _ if !flush.binds(copy) && flush.holes.is_empty() => Ok(copy.unsynced),
            Condition::Damaged | Condition::Hung if copy.joining || has_better() => Err(Fault::Absent),
            _ => self.write_copy_with_ballast(key, copy, flush).await,
        };
        let (complete, joining) = flush.copies.split_at(flush.copies.iter().filter(|copy| !copy.joining).count());
        let writes = on_all(complete.iter().map(|copy| (&copy.disk, write(copy))).collect());
        // A chunk that no disk has yet can go to others.
        let has_way_out = || {
            complete.iter().all(|copy| {
                !copy.exists && self.space.capacity(flush.wanted).available >= self.cx.geometry.chunk_size()
            })
        };
        let complete = async {
            self.stalls
                .wait_for_write(complete, writes, has_way_out)
                .await
                .unwrap_or_else(|| vec![Err(Fault::Hung); complete.len()])
        };
        let joining = join_all(joining.iter().map(|copy| copy.disk.unless_hung(write(copy))).collect::<Vec<_>>());
        let (complete, joining) = join(complete, joining).await;
        [complete, joining].concat()
    }

    async fn write_copy_with_ballast(&self, key: ChunkKey, copy: &Copy, flush: &Flush) -> Outcome<Option<u32>> {
        for releases in 0..BALLAST_RELEASES {
            let bytes = (flush.bytes + self.cx.geometry.head_size()) as u64
                + u64::from(flush.reservation.count()) * BLOCK as u64;
            match self.write_copy(key, copy, flush).await {
                Err(Fault::NoSpace) if Box::pin(copy.disk.spend_room(bytes << releases.saturating_sub(2))).await => {}
                outcome => return outcome,
            }
        }
        self.write_copy(key, copy, flush).await
    }

    async fn write_copy(&self, key: ChunkKey, copy: &Copy, flush: &Flush) -> Outcome<Option<u32>> {
        let (disk, name, lane) = (&copy.disk, copy.name(key), flush.lane);
        // Paced work must not hold what users wait for.
        let is_urgent = lane == Lane::Foreground;
        let _writer = if is_urgent { Some(disk.writers.acquire().await) } else { None };
        let _turn = if is_urgent { None } else { Some(disk.background_stream.lock().await) };
        let attachment = disk.attachment();
        if copy.unsynced.is_some_and(|written_in| written_in != attachment) {
            return Err(Fault::Absent);
        }
        let stream = if is_urgent && flush.bytes >= self.cx.geometry.long_write() {
            Some(disk.streams.acquire().await)
        } else {
            None
        };
        let file = if copy.exists {
            let file = disk.open_chunk(name, lane).await?;
            disk.shape_chunk(&file, flush.holes.clone(), flush.extents.clone(), lane).await?;
            file
        } else {
            disk.create_chunk(name, flush.extents.clone(), lane).await?
        };
        // The page cache reports a failed write only to a descriptor that is still open, and this one may soon not be.
        let sync = flush.sync || !file.is_direct();
        let last = match &flush.writes[..] {
            [only] if sync && copy.unsynced.is_none() && only.1.len() <= 16 * BLOCK => Some(only.clone()),
            writes => disk.write_runs(&file, writes, lane).await.map(|()| None)?,
        };
        drop(stream);
        if sync {
            match disk.sync_chunk(file, last, !copy.name_is_durable, lane).await {
                // It may have dropped earlier writes, which are no longer in memory to be written again.
                Err(Fault::NoSpace) if copy.unsynced.is_some() => return Err(Fault::System(rustix::io::Errno::IO)),
                synced => synced?,
            }
        }
        if disk.attachment() == attachment { Ok((!sync).then_some(attachment)) } else { Err(Fault::Absent) }
    }

    /// Records what each copy did. Fails, and changes nothing, if no complete copy took the flush, or if one had better
    /// be tried again than given up.
    fn conclude(&self, chunk: &Chunk, flush: &Flush, outcomes: &[Outcome<Option<u32>>]) -> Outcome {
        let results = || flush.copies.iter().zip(outcomes);
        let missed = |copy: &Copy| {
            results()
                .find_map(|(sent, outcome)| outcome.err().filter(|_| sent.serial == copy.serial && flush.binds(sent)))
        };
        let has_failed = outcomes.iter().any(Result::is_err);
        // A full disk's copy goes only where a repair could make another.
        let can_repair =
            has_failed && flush.matters && self.space.capacity(flush.wanted).available >= self.cx.geometry.chunk_size();
        let mut batch = has_failed.then(|| self.cx.meta.begin());
        let state = &mut *chunk.state.lock();
        if flush.matters && state.complete().next().is_none() {
            return Err(Fault::Absent);
        }
        if let Some(batch) = &mut batch {
            let all_missed = state.complete().map(missed).reduce(Option::and).flatten();
            let can_wait = |fault: &Fault| {
                fault.is_process_limit() || (fault.is_shortage() && (all_missed.is_some() || !can_repair))
            };
            if let Some(fault) = state.complete().filter_map(missed).find(can_wait).or(all_missed) {
                return Err(fault);
            }
            self.delister.drop_copies(batch, chunk, state, |copy| missed(copy).is_some());
            self.cx.members.shared.news.ring();
        }
        for (sent, outcome) in results() {
            let (Some(copy), Ok(unsynced)) = (state.copies.iter_mut().find(|copy| copy.serial == sent.serial), outcome)
            else {
                continue;
            };
            if flush.binds(sent) {
                (copy.exists, copy.unsynced) = (true, *unsynced);
                copy.name_is_durable |= unsynced.is_none();
            }
            copy.end_promise(sent.promised);
        }
        if flush.sync {
            state.head.note_synced(flush.generation);
        }
        state.held.release_claimed();
        state.back_held(self.cx.geometry);
        self.queue.stop_waiting(chunk);
        Ok(())
    }

    /// Gives a chunk that is still all in memory to other disks than those that refused it.
    fn place_again(&self, key: ChunkKey, state: &mut ChunkState, full_disks: &[DiskId]) -> bool {
        let footprint = self.cx.geometry.footprint(state.occupied().count());
        let placing = Placing { copies: state.wanted, bytes: footprint, previous: Default::default() };
        let untouched = state.record.is_none() && state.copies.iter().all(|copy| !copy.exists);
        let Some(mut copies) = untouched.then(|| self.space.place(&placing, full_disks).ok()).flatten() else {
            return false;
        };
        copies.iter_mut().for_each(|copy| copy.cover(footprint));
        self.garbage.throw_away(key, std::mem::replace(&mut state.copies, copies));
        state.head.require_if(true);
        state.to_allocate = state.reserved.clone();
        state.back_held(self.cx.geometry);
        true
    }

    fn fail(&self, chunk: &Chunk, state: &mut ChunkState, fault: Fault) {
        log::error!("written data of chunk {}-{} reached no disk: {fault}", chunk.key.ino, chunk.key.index);
        (state.failure, state.held) = (Some(fault), Default::default());
        state.back_held(self.cx.geometry);
        self.queue.stop_waiting(chunk);
        self.queue.remove(chunk.key);
        self.marked.note_failed(chunk.key);
    }

    /// Syncs the chunk with its head, and clears its mark unless it has been written again meanwhile.
    pub(super) async fn seal(&self, chunk: &Arc<Chunk>) -> Outcome {
        let chunk = chunk.flushing().await;
        self.write_back_locked(&chunk, Goal::Sealed).await?;
        let mut batch = self.cx.meta.begin();
        let state = &mut *chunk.state.lock();
        if state.mark.seal() {
            debug_assert!(state.copies.iter().all(|copy| copy.unsynced.is_none()), "a sealed chunk must be durable");
            state.amend(&mut batch, chunk.key, |_| ());
            self.marked.remove(&mut batch, chunk.key);
        }
        Ok(())
    }
}
