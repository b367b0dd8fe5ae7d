//! Changes to a chunk in memory. Write-back takes them to the disks.

use super::backing::{Backer, lacks_ballast};
use super::chunk::{Chunk, Flushing};
use super::chunk_state::ChunkState;
use super::context::Context;
use super::copy::Copy;
use super::delist::Delister;
use super::queue::WriteQueue;
use super::space::Space;
use super::trim::Trimmer;
use super::write_back::{ChunkWriter, Goal};
use crate::blocks::{BlockSet, Run};
use crate::disk::{Condition, Disk, Fault, Outcome, block_sum};
use crate::ids::DiskId;
use crate::io::BLOCK;
use crate::meta::Batch;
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

pub struct ChunkEditor {
    cx: Arc<Context>,
    space: Arc<Space>,
    queue: Arc<WriteQueue>,
    delister: Arc<Delister>,
    writer: Arc<ChunkWriter>,
    backer: Arc<Backer>,
    trimmer: Arc<Trimmer>,
}

impl ChunkEditor {
    pub fn new(
        cx: &Arc<Context>,
        space: &Arc<Space>,
        queue: &Arc<WriteQueue>,
        delister: &Arc<Delister>,
        writer: &Arc<ChunkWriter>,
        backer: &Arc<Backer>,
        trimmer: &Arc<Trimmer>,
    ) -> Arc<Self> {
        Arc::new(Self {
            cx: cx.clone(),
            space: space.clone(),
            queue: queue.clone(),
            delister: delister.clone(),
            writer: writer.clone(),
            backer: backer.clone(),
            trimmer: trimmer.clone(),
        })
    }

    /// Makes sure that the chunk has copies, and that their disks have room. Returns the blocks that it would gain.
    fn find_disks(&self, state: &mut ChunkState, addition: &Addition, full_disks: &[DiskId]) -> Outcome<u32> {
        state.failure.map_or(Ok(()), Err)?;
        // Only maps that do not fit their chunks can lead here.
        if state.is_frozen() {
            return Err(Fault::Corrupt);
        }
        let Addition { run, placing, margin, .. } = addition;
        let added = state.blocks.gaps(run.clone()).without(&state.reserved.within(run.clone())).count();
        let footprint = if added == 0 { 0 } else { self.cx.geometry.footprint(state.occupied().count() + added) };
        let has_room = |copy: &Copy| copy.has_room_for(footprint, *margin) && !full_disks.contains(&copy.disk.id);
        let will_do = |copy: &Copy| has_room(copy) && copy.disk.condition().is_writable();
        if state.is_blank() && (state.copies.is_empty() || !state.copies.iter().all(will_do)) {
            let exact = Placing { bytes: footprint + margin, ..Placing::clone(placing) };
            let roomy = Placing { bytes: placing.bytes.max(exact.bytes), ..Placing::clone(placing) };
            state.copies = self.space.place(&roomy, full_disks).or_else(|_| self.space.place(&exact, full_disks))?;
            state.wanted = placing.copies;
            state.head.require_if(true);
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
        let (mut full_disks, mut silent_disks) = (Vec::new(), Vec::new());
        loop {
            let short = {
                let state = &mut *chunk.state.lock();
                state.sums.as_ref().ok_or(Fault::Corrupt)?;
                let added = self.find_disks(state, &addition, &full_disks)?;
                let is_short =
                    |disk: &&Arc<Disk>| lacks_ballast(disk, addition.ballast) && !silent_disks.contains(&disk.id);
                let short = state.complete().map(|copy| &copy.disk).find(is_short).filter(|_| addition.ballast > 0);
                match short.cloned() {
                    Some(short) => short,
                    None => {
                        add(state);
                        let footprint = self.cx.geometry.footprint(state.occupied().count());
                        state.copies.iter_mut().for_each(|copy| copy.cover(footprint));
                        return Ok(added);
                    }
                }
            };
            match Box::pin(self.backer.take_room(&short, addition.ballast)).await {
                Ok(true) => {}
                Ok(false) => silent_disks.push(short.id),
                Err(Fault::NoSpace) => full_disks.push(short.id),
                Err(fault) => return Err(fault),
            }
        }
    }

    /// What writing `data` at a block of one of a file's own chunks takes.
    pub fn addition<'a>(&self, first: u32, data: &Bytes, placing: &'a Placing) -> Addition<'a> {
        let (run, ballast) = (first..first + (data.len() / BLOCK) as u32, data.len() + self.cx.geometry.head_size());
        Addition { run, placing, margin: self.space.unplaced_bytes(), ballast: ballast as u64 }
    }

    /// Takes whole blocks into a prepared chunk; the file's bytes in them end at `end`. Returns the blocks it gains.
    pub async fn accept(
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
            state.head.note_write(state.mark.note_write(run.clone()));
            state.last_write = Some(Instant::now());
            state.length = state.length.max(end as u32);
            state.blocks.insert(run.clone());
            state.note_change(run.clone());
            self.queue.hold(chunk, state, run.start, data);
        };
        self.with_room(chunk, addition, add).await
    }

    /// Has the disks set blocks of a prepared chunk aside, now. Returns the blocks it gains.
    pub async fn reserve(self: &Arc<Self>, chunk: &Arc<Chunk>, blocks: &BlockSet, placing: &Placing) -> Outcome<u32> {
        let (chunk, mut new, mut accepted) = (&chunk.flushing().await, BlockSet::default(), Ok(0));
        for run in blocks.runs() {
            let Ok(added) = accepted else { break };
            let addition = Addition { run: run.clone(), placing, margin: self.space.unplaced_bytes(), ballast: 0 };
            let add = |state: &mut ChunkState| {
                new = std::mem::take(&mut new).with(&state.occupied().gaps(run.clone()));
                let unwritten = state.blocks.gaps(run.clone());
                state.to_allocate = std::mem::take(&mut state.to_allocate).with(&unwritten);
                state.reserved = std::mem::take(&mut state.reserved).with(&unwritten);
                state.note_change(run);
            };
            accepted = self.with_room(chunk, addition, add).await.map(|more| added + more);
        }
        let fault = match accepted {
            Err(fault) if new.is_empty() => return Err(fault),
            Err(fault) => fault,
            Ok(added) => match self.writer.write_back_locked(chunk, Goal::Written).await {
                Err(fault) if fault.is_shortage() => fault,
                // Any other failure stays with the chunk, for its file's next sync to report.
                _ => return Ok(added),
            },
        };
        self.cut(&mut self.cx.meta.begin(), chunk, &new);
        Err(fault)
    }

    /// Turns blocks into a hole.
    ///
    /// The files keep the blocks until this batch is durable, so a crash finds either state whole.
    pub fn cut(&self, batch: &mut Batch<'_>, chunk: &Flushing<'_>, holes: &BlockSet) {
        if chunk.state.lock().occupied().without(holes).is_empty() {
            self.delister.discard(batch, chunk);
            return;
        }
        let state = &mut *chunk.state.lock();
        for run in holes.runs() {
            state.to_punch = std::mem::take(&mut state.to_punch)
                .with(&state.blocks.within(run.clone()))
                .with(&state.reserved.within(run.clone()));
            for set in [&mut state.blocks, &mut state.reserved, &mut state.to_allocate] {
                set.remove(run.clone());
            }
            state.mark.unlist(run.clone());
            state.held.remove(run.clone());
            state.note_change(run);
        }
        state.amend(batch, chunk.key, |record| {
            record.blocks = std::mem::take(&mut record.blocks).without(holes);
            record.reserved = std::mem::take(&mut record.reserved).without(holes);
        });
        state.back_held(self.cx.geometry);
        self.trimmer.trim_later(batch, chunk);
        state.fence = batch.stamp();
    }

    /// Frees the blocks of files that have left a pack, one run for each, and the pack with its last file.
    pub fn vacate(&self, batch: &mut Batch<'_>, pack: &Flushing<'_>, runs: &[Run]) {
        let is_used = {
            let state = &mut *pack.state.lock();
            // Lost commits can bring back a file that had left, and it must not be counted out twice.
            let leaving = runs.iter().filter(|run| state.blocks.touches(Run::clone(run))).count() as u32;
            state.amend(batch, pack.key, |record| record.tenants = record.tenants.saturating_sub(leaving));
            state.record.as_ref().is_some_and(|record| record.tenants > 0)
        };
        if is_used {
            self.cut(batch, pack, &runs.iter().cloned().collect());
        } else {
            self.delister.discard(batch, pack);
        }
    }
}
