//! Changes to a chunk in memory. None of them waits; write-back takes them to the disks.

use super::Pool;
use super::chunk::{Chunk, ChunkState, Copies, Copy};
use super::pressure::LONG_RUN;
use crate::blocks::{BlockSet, Run};
use crate::disk::{Condition, Fault, Outcome, block_sum};
use crate::io::BLOCK;
use crate::meta::{Row, Transaction};
use crate::plan::Placing;
use bytes::Bytes;
use smallvec::SmallVec;
use std::sync::Arc;
use std::time::Instant;

impl Pool {
    /// Makes sure that the chunk has copies, and that their disks have room for `run`. Returns the blocks that it adds.
    fn make_way(&self, state: &mut ChunkState, run: Run, placing: &Placing, margin: u64) -> Outcome<u32> {
        state.failure.map_or(Ok(()), Err)?;
        let added = state.blocks.gaps(run.clone()).without(&state.reserved.within(run)).count();
        let footprint = if added == 0 { 0 } else { self.geometry.footprint(state.occupied().count() + added) };
        if state.copies.is_empty() && state.record.is_none() {
            let exact = Placing { bytes: footprint + margin, ..placing.clone() };
            let roomy = Placing { bytes: placing.bytes.max(exact.bytes), ..placing.clone() };
            state.copies = self.place(&roomy, &[]).or_else(|_| self.place(&exact, &[]))?;
            (state.wanted, state.head_due) = (placing.copies, true);
        } else if !state.has_copy_in(Condition::Hung) {
            return Err(Fault::Absent);
        } else if !state.complete().all(|copy| copy.has_room_for(footprint, margin)) {
            return Err(Fault::NoSpace);
        }
        state.copies.iter_mut().for_each(|copy| copy.cover(footprint));
        Ok(added)
    }

    /// Takes whole blocks into a prepared chunk; the file's bytes in them end at `end`. Returns the blocks it gains.
    /// `margin` is room that must be left on each disk.
    pub(super) fn accept(
        &self,
        chunk: &Arc<Chunk>,
        first: u32,
        data: Bytes,
        end: usize,
        placing: &Placing,
        margin: u64,
    ) -> Outcome<u32> {
        let sums: SmallVec<u32, 16> = data.chunks(BLOCK).map(block_sum).collect();
        let run = first..first + sums.len() as u32;
        let state = &mut *chunk.state.lock();
        let added = self.make_way(state, run.clone(), placing, margin)?;
        state.sums.as_mut().ok_or(Fault::Corrupt)?[run.start as usize..run.end as usize].copy_from_slice(&sums);
        state.needs_mark |= state.guarded.touches(run.clone());
        state.head_due |= !state.guarded.gaps(run.clone()).is_empty();
        (state.head_stale, state.last_write, state.length) = (true, Some(Instant::now()), state.length.max(end as u32));
        state.blocks.insert(run.clone());
        state.note_change(run);
        self.hold(chunk, state, first, data);
        Ok(added)
    }

    fn hold(&self, chunk: &Arc<Chunk>, state: &mut ChunkState, first: u32, data: Bytes) {
        if state.held.unclaimed() == 0 && !self.is_read_only() {
            self.pending.lock().dirty_chunks.insert(chunk.key, chunk.clone());
        }
        state.held.insert(first, data);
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

    /// Sets blocks of a prepared chunk aside. Returns the blocks it gains.
    pub(super) fn reserve(&self, chunk: &Chunk, run: Run, placing: &Placing) -> Outcome<u32> {
        let state = &mut *chunk.state.lock();
        let added = self.make_way(state, run.clone(), placing, self.unplaced_bytes())?;
        let unwritten = state.blocks.gaps(run.clone());
        state.to_allocate = std::mem::take(&mut state.to_allocate).with(&unwritten);
        state.reserved = std::mem::take(&mut state.reserved).with(&unwritten);
        state.note_change(run);
        Ok(added)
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
