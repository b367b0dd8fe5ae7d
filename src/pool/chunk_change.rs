//! Changes to a chunk in memory. None of them waits; write-back takes them to the disks.

use super::Pool;
use super::chunk::{Chunk, ChunkState, Copies, Copy};
use super::pressure::LONG_RUN;
use super::shortage::lacks_ballast;
use super::write_back::Goal;
use crate::blocks::{BlockSet, Run};
use crate::disk::{Condition, Disk, Fault, Outcome, block_sum};
use crate::ids::DiskId;
use crate::io::BLOCK;
use crate::meta::{Row, Transaction};
use crate::plan::Placing;
use bytes::Bytes;
use smallvec::SmallVec;
use std::sync::Arc;
use std::time::Instant;

/// Blocks that are to be written to a chunk, or set aside in it.
pub struct Addition<'a> {
    pub run: Run,
    pub placing: &'a Placing,
    /// Room that must be left on each disk.
    pub margin: u64,
    /// Ballast that it needs on each disk.
    pub ballast: u64,
}

impl Pool {
    /// Makes sure that the chunk has copies, and that their disks have room. Returns the blocks that it would gain.
    fn make_way(&self, state: &mut ChunkState, addition: &Addition, refusers: &[DiskId]) -> Outcome<u32> {
        state.failure.map_or(Ok(()), Err)?;
        let Addition { run, placing, margin, .. } = addition;
        let added = state.blocks.gaps(run.clone()).without(&state.reserved.within(run.clone())).count();
        let footprint = if added == 0 { 0 } else { self.geometry.footprint(state.occupied().count() + added) };
        let has_room = |copy: &Copy| copy.has_room_for(footprint, *margin) && !refusers.contains(&copy.disk.id);
        let will_do = |copy: &Copy| has_room(copy) && copy.disk.condition().is_writable();
        if state.is_blank() && (state.copies.is_empty() || !state.copies.iter().all(will_do)) {
            let exact = Placing { bytes: footprint + margin, ..Placing::clone(placing) };
            let roomy = Placing { bytes: placing.bytes.max(exact.bytes), ..Placing::clone(placing) };
            state.copies = self.place(&roomy, refusers).or_else(|_| self.place(&exact, refusers))?;
            (state.wanted, state.head_due) = (placing.copies, true);
        } else if !state.has_copy_in(Condition::Hung) {
            return Err(Fault::Absent);
        } else if !state.complete().all(has_room) {
            return Err(Fault::NoSpace);
        }
        Ok(added)
    }

    /// Waits until the chunk's disks hold room for an addition, and then has `add` make it. Returns the blocks gained.
    async fn with_room(
        self: &Arc<Self>,
        chunk: &Chunk,
        addition: Addition<'_>,
        add: impl FnOnce(&mut ChunkState),
    ) -> Outcome<u32> {
        let (mut refusers, mut excused) = (Vec::new(), Vec::new());
        loop {
            let short = {
                let state = &mut *chunk.state.lock();
                state.sums.as_ref().ok_or(Fault::Corrupt)?;
                let added = self.make_way(state, &addition, &refusers)?;
                let is_short = |disk: &&Arc<Disk>| lacks_ballast(disk, addition.ballast) && !excused.contains(&disk.id);
                let short = state.complete().map(|copy| &copy.disk).find(is_short).filter(|_| addition.ballast > 0);
                match short.cloned() {
                    Some(short) => short,
                    None => {
                        add(state);
                        let footprint = self.geometry.footprint(state.occupied().count());
                        state.copies.iter_mut().for_each(|copy| copy.cover(footprint));
                        return Ok(added);
                    }
                }
            };
            match Box::pin(self.take_room(&short, addition.ballast)).await {
                Ok(true) => {}
                Ok(false) => excused.push(short.id),
                Err(Fault::NoSpace) => refusers.push(short.id),
                Err(fault) => return Err(fault),
            }
        }
    }

    /// What writing `data` at a block of one of a file's own chunks takes.
    pub(super) fn addition<'a>(&self, first: u32, data: &Bytes, placing: &'a Placing, margin: u64) -> Addition<'a> {
        let (run, ballast) = (first..first + (data.len() / BLOCK) as u32, data.len() + self.geometry.head_size());
        Addition { run, placing, margin, ballast: ballast as u64 }
    }

    /// Takes whole blocks into a prepared chunk; the file's bytes in them end at `end`. Returns the blocks it gains.
    pub(super) async fn accept(
        self: &Arc<Self>,
        chunk: &Arc<Chunk>,
        addition: Addition<'_>,
        data: Bytes,
        end: usize,
    ) -> Outcome<u32> {
        let (run, new_sums): (_, SmallVec<u32, 16>) =
            (addition.run.clone(), data.chunks(BLOCK).map(block_sum).collect());
        let add = |state: &mut ChunkState| {
            if let Some(sums) = &mut state.sums {
                sums[run.start as usize..run.end as usize].copy_from_slice(&new_sums);
            }
            state.needs_mark |= state.guarded.touches(run.clone());
            state.head_due |= !state.guarded.gaps(run.clone()).is_empty();
            (state.head_stale, state.last_write) = (true, Some(Instant::now()));
            state.length = state.length.max(end as u32);
            state.blocks.insert(run.clone());
            state.note_change(run.clone());
            self.hold(chunk, state, run.start, data);
        };
        self.with_room(chunk, addition, add).await
    }

    fn hold(&self, chunk: &Arc<Chunk>, state: &mut ChunkState, first: u32, data: Bytes) {
        if state.held.unclaimed() == 0 && !self.is_read_only() {
            self.pending.lock().dirty_chunks.insert(chunk.key, chunk.clone());
        }
        state.held.insert(first, data);
        state.back_held(self.geometry);
        if state.held.unclaimed() >= LONG_RUN {
            self.chores.write_behind.ring();
        }
    }

    /// Has blocks written to every copy again, where `data` is still what they hold. Since the bytes do not change on
    /// a good copy, a crash meanwhile can harm none, and no mark is needed. Returns how many.
    pub(super) fn restore(&self, chunk: &Arc<Chunk>, first: u32, data: &Bytes) -> u32 {
        let state = &mut *chunk.state.lock();
        let mut current = BlockSet::default();
        for (block, bytes) in (first..).zip(data.chunks(BLOCK)) {
            if state.blocks.touches(block..block + 1)
                && state.sums.as_ref().is_some_and(|sums| sums[block as usize] == block_sum(bytes))
            {
                current.insert(block..block + 1);
            }
        }
        for run in current.runs() {
            let part = data.slice((run.start - first) as usize * BLOCK..(run.end - first) as usize * BLOCK);
            self.hold(chunk, state, run.start, part);
        }
        current.count()
    }

    /// Has the disks set blocks of a prepared chunk aside, now. Returns the blocks it gains.
    pub(super) async fn reserve(self: &Arc<Self>, chunk: &Arc<Chunk>, run: Run, placing: &Placing) -> Outcome<u32> {
        let (_flushing, mut new) = (chunk.flushing.lock().await, BlockSet::default());
        let addition = Addition { run: run.clone(), placing, margin: self.unplaced_bytes(), ballast: 0 };
        let add = |state: &mut ChunkState| {
            new = state.occupied().gaps(run.clone());
            let unwritten = state.blocks.gaps(run.clone());
            state.to_allocate = std::mem::take(&mut state.to_allocate).with(&unwritten);
            state.reserved = std::mem::take(&mut state.reserved).with(&unwritten);
            state.note_change(run);
        };
        let added = self.with_room(chunk, addition, add).await?;
        match self.write_back_locked(chunk, Goal::Written).await {
            Err(fault) if fault.is_shortage() => {
                self.cut(&mut self.meta.begin(), chunk, &new);
                Err(fault)
            }
            // Any other failure stays with the chunk, for its file's next sync to report.
            _ => Ok(added),
        }
    }

    /// Turns blocks into a hole. The caller holds `flushing`. Returns how many were occupied: now, and in the record.
    ///
    /// The files keep the blocks until this transaction is durable, so a crash finds either state whole.
    pub(super) fn cut(&self, transaction: &mut Transaction<'_>, chunk: &Arc<Chunk>, holes: &BlockSet) -> (u32, u32) {
        let state = &mut *chunk.state.lock();
        let occupied = |state: &ChunkState| {
            (state.occupied().count(), state.record.as_ref().map_or(0, |record| record.occupied()))
        };
        let before = occupied(state);
        if state.occupied().without(holes).is_empty() {
            self.discard(transaction, chunk, state);
            return before;
        }
        for run in holes.runs() {
            state.to_punch = std::mem::take(&mut state.to_punch)
                .with(&state.blocks.within(run.clone()))
                .with(&state.reserved.within(run.clone()));
            for set in [&mut state.blocks, &mut state.reserved, &mut state.guarded, &mut state.to_allocate] {
                set.remove(run.clone());
            }
            state.held.remove(run.clone());
            state.note_change(run);
        }
        state.amend(transaction, chunk.key, |record| {
            record.blocks = std::mem::take(&mut record.blocks).without(holes);
            record.reserved = std::mem::take(&mut record.reserved).without(holes);
        });
        state.back_held(self.geometry);
        self.trim_later(transaction, chunk);
        state.fence = transaction.stamp();
        let after = occupied(state);
        (before.0 - after.0, before.1 - after.1)
    }

    /// Turns the whole chunk into a hole. The caller holds `flushing`.
    pub(super) fn discard(&self, transaction: &mut Transaction<'_>, chunk: &Chunk, state: &mut ChunkState) {
        let old = std::mem::replace(state, ChunkState { edits: state.edits + 1, ..ChunkState::default() });
        if old.record.is_some() {
            transaction.set_chunk(chunk.key, old.record.as_ref(), None);
        }
        if old.marked {
            transaction.delete(Row::Mark.chunk(chunk.key));
        }
        {
            let pending = &mut *self.pending.lock();
            pending.unsettled.remove(&chunk.key);
            pending.marked.remove(&chunk.key);
            pending.dirty_chunks.remove(&chunk.key);
        }
        self.stop_waiting(chunk);
        self.throw_away(chunk.key, old.copies);
    }

    /// Takes copies off the chunk, unless they are all that it has.
    pub(super) fn delist(&self, transaction: &mut Transaction<'_>, chunk: &Chunk, is_bad: impl Fn(&Copy) -> bool) {
        let state = &mut *chunk.state.lock();
        if state.copies.iter().any(&is_bad) && !state.complete().all(&is_bad) {
            self.drop_copies(transaction, chunk, state, is_bad);
            self.members.shared.news.ring();
        }
    }

    pub(super) fn drop_copies(
        &self,
        transaction: &mut Transaction<'_>,
        chunk: &Chunk,
        state: &mut ChunkState,
        goes: impl Fn(&Copy) -> bool,
    ) {
        let (gone, kept): (Copies, Copies) = std::mem::take(&mut state.copies).into_iter().partition(goes);
        state.copies = kept;
        state.edits += 1;
        state.amend(transaction, chunk.key, |_| ());
        self.throw_away(chunk.key, gone);
    }
}
