//! Moving a chunk's copies while it is in use.
//!
//! The bulk is copied with no lock held, while writers note which blocks they change. If none did, the record simply
//! switches. Otherwise the new copy joins the chunk, so that it gets every later write, and the changed blocks are
//! written again to all. Either way the new copy is synced before it is listed, and the old one is unlinked only once
//! that is durable.

use super::cache::ChunkCache;
use super::choice::{GIVEN_UP, or_by_block};
use super::chunk::Chunk;
use super::chunk_state::{ChunkState, MoveLog};
use super::context::Context;
use super::copy::{Copies, Copy};
use super::copy_io::CopyIo;
use super::delist::Delister;
use super::garbage::Garbage;
use super::owners::Owners;
use super::read::ChunkReader;
use super::stall::Stalls;
use super::verify::Verifier;
use super::write_back::{ChunkWriter, Goal};
use crate::blocks::{BlockSet, Run};
use crate::disk::{Condition, Fault, Lane, Outcome};
use crate::ids::{ChunkKey, DiskId, Serial};
use crate::io::{self, Bell, Buffer, Handle, Latch, Pieces};
use crate::meta::{Batch, Damage};
use crate::plan::{Class, DiskSet};
use futures_util::future::{join, join_all};
use futures_util::stream::{self, FuturesOrdered, StreamExt};
use parking_lot::Mutex;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

/// A writer waits this long for the rest of a chunk, to lay it down in one go, before it writes what has come.
const GATHERING: Duration = Duration::from_millis(250);
const SYNCS_AT_ONCE: usize = 64;

/// Where the chunks of a class are to go.
#[derive(Clone, Debug)]
pub struct Order {
    pub from: Class,
    pub to: DiskSet,
    pub lane: Lane,
    /// Goes on without blocks that cannot be read. They stay unreadable.
    pub salvage: bool,
    /// Once set, copying gives up with [`Fault::Cancelled`].
    pub cancel: Arc<Latch>,
}

impl Order {
    /// Whether to go on without a block. Its fault must be damage, and every copy that stays must be on a disk that
    /// answers, since one that is away may have the block.
    fn gives_up(&self, chunk: &Chunk, fault: Fault) -> bool {
        let has_answered = |copy: &Copy| copy.disk.condition().is_reachable() || !self.to.contains(&copy.disk.id);
        let is_damage =
            matches!(fault, Fault::Corrupt | Fault::GivenUp | Fault::Vanished | Fault::Stale) || fault.blames_disk();
        self.salvage && is_damage && chunk.state.lock().complete().all(has_answered)
    }

    async fn unless_cancelled<T>(&self, work: impl Future<Output = Outcome<T>>) -> Outcome<T> {
        self.cancel.unless_set(work).await.unwrap_or(Err(Fault::Cancelled))
    }
}

/// A chunk whose new copies are written, and neither synced nor listed.
pub struct Staged {
    chunk: Arc<Chunk>,
    arrivals: Copies,
    to: DiskSet,
    lane: Lane,
    generation: Serial,
    /// The blocks that were given up.
    lost: BlockSet,
}

/// What has been read and not yet written to one new copy.
#[derive(Default)]
struct Pipe {
    queue: Mutex<(Vec<(u64, Pieces)>, bool)>,
    filled: Bell,
    ended: Bell,
}

impl Pipe {
    fn send(&self, offset: u64, data: Pieces) {
        let (runs, _) = &mut *self.queue.lock();
        match runs.last_mut() {
            Some((start, run)) if *start + run.len() as u64 == offset && run.iter().len() < 256 => run.append(data),
            _ => runs.push((offset, data)),
        }
        self.filled.ring();
    }

    fn end(&self) {
        self.queue.lock().1 = true;
        self.filled.ring();
        self.ended.ring();
    }
}

pub struct ChunkMover {
    cx: Arc<Context>,
    stalls: Arc<Stalls>,
    garbage: Arc<Garbage>,
    chunks: Arc<ChunkCache>,
    delister: Arc<Delister>,
    copies: Arc<CopyIo>,
    writer: Arc<ChunkWriter>,
    reader: Arc<ChunkReader>,
    verifier: Arc<Verifier>,
    owners: Arc<dyn Owners>,
}

impl ChunkMover {
    #[expect(clippy::too_many_arguments, reason = "they are the parts that it may call")]
    pub fn new(
        cx: &Arc<Context>,
        stalls: &Arc<Stalls>,
        garbage: &Arc<Garbage>,
        chunks: &Arc<ChunkCache>,
        delister: &Arc<Delister>,
        copies: &Arc<CopyIo>,
        writer: &Arc<ChunkWriter>,
        reader: &Arc<ChunkReader>,
        verifier: &Arc<Verifier>,
        owners: &Arc<dyn Owners>,
    ) -> Arc<Self> {
        Arc::new(Self {
            cx: cx.clone(),
            owners: owners.clone(),
            stalls: stalls.clone(),
            garbage: garbage.clone(),
            chunks: chunks.clone(),
            delister: delister.clone(),
            copies: copies.clone(),
            writer: writer.clone(),
            reader: reader.clone(),
            verifier: verifier.clone(),
        })
    }

    /// Copies a chunk to the disks that `order` adds. `None` if it is no longer where the order says, or being moved.
    pub async fn stage(self: &Arc<Self>, key: ChunkKey, order: &Order) -> Outcome<Option<Staged>> {
        let chunk = self.chunks.get(key).await?;
        let adds = order.to.iter().filter(|disk| !order.from.disks.contains(disk));
        let mut arrivals: Copies =
            adds.map(|disk| Copy::new(self.cx.members.disk(*disk), self.cx.members.serial())).collect();
        if arrivals.is_empty() && !order.salvage && !self.verifier.verify(key, order.lane).await?.lost.is_empty() {
            // The copy that would be dropped may be the one that is not at hand, and good.
            return Err(Fault::Corrupt);
        }
        match self.reader.prepare(&chunk, order.lane).await {
            Err(fault) if order.gives_up(&chunk, fault) => {
                _ = chunk.state.lock().sums.get_or_insert_with(|| vec![0; self.cx.geometry.blocks() as usize])
            }
            prepared => prepared?,
        }
        let (head, blocks, occupied, generation) = {
            let state = &mut *chunk.state.lock();
            let is_as_ordered = state.record.as_ref().is_some_and(|record| record.class() == order.from);
            let (true, None, Some(sums)) = (is_as_ordered, &state.watch, &state.sums) else { return Ok(None) };
            let footprint = self.cx.geometry.footprint(state.occupied().count());
            if !arrivals.iter().all(|copy| copy.has_room_for(footprint, 0)) {
                return Err(Fault::NoSpace);
            }
            arrivals.iter_mut().for_each(|copy| copy.cover(footprint));
            let head = self.copies.encode_head(key, state.head.written(), state.length, sums);
            let changed = state.held.blocks(0..self.cx.geometry.blocks());
            state.watch = Some(MoveLog { targets: arrivals.iter().map(|copy| copy.serial).collect(), changed });
            (head, state.blocks.clone(), state.occupied(), state.head.written())
        };

        let pipes: Vec<Pipe> = arrivals.iter().map(|_| Pipe::default()).collect();
        let lost = Mutex::default();
        let reading = async {
            let read = order.unless_cancelled(self.read_into(&chunk, head.into(), blocks, order, &pipes, &lost));
            let read = if pipes.is_empty() { Ok(()) } else { read.await };
            pipes.iter().for_each(Pipe::end);
            read
        };
        let writes =
            arrivals.iter_mut().zip(&pipes).map(|(copy, pipe)| self.write_from(key, copy, &occupied, pipe, order));
        let (read, written) = join(reading, join_all(writes.collect::<Vec<_>>())).await;
        let staged =
            Staged { chunk, arrivals, to: order.to.clone(), lane: order.lane, generation, lost: lost.into_inner() };
        match read.and(written.into_iter().collect()) {
            Ok(()) => Ok(Some(staged)),
            Err(fault) => self.abandon(staged, fault).map(|()| None),
        }
    }

    async fn read_into(
        self: &Arc<Self>,
        chunk: &Arc<Chunk>,
        head: Pieces,
        mut blocks: BlockSet,
        order: &Order,
        pipes: &[Pipe],
        lost: &Mutex<BlockSet>,
    ) -> Outcome {
        // The copy that is going, which leaves the others' disks to their users.
        let source = {
            let state = chunk.state.lock();
            let rank = |copy: &&Copy| (copy.disk.condition(), order.to.contains(&copy.disk.id), copy.disk.load());
            state.complete().min_by_key(rank).ok_or(Fault::Absent)?.disk.clone()
        };
        let _turn = if order.lane == Lane::Foreground { None } else { Some(source.background_stream.lock().await) };
        let (mut reads, mut head) = (FuturesOrdered::new(), Some(head));
        loop {
            while reads.len() < 3
                && let Some(run) = { blocks.runs().next() }
            {
                let run = run.start..run.end.min(run.start + source.piece(order.lane));
                blocks.remove(run.clone());
                reads.push_back(self.read_for_move(chunk, run, order, source.id, lost));
            }
            let read = reads.next().await.transpose()?;
            for (offset, data) in head.take().map(|head| (0, head)).into_iter().chain(read.clone()) {
                pipes.iter().for_each(|pipe| pipe.send(offset, data.clone()));
            }
            if read.is_none() {
                return Ok(());
            }
        }
    }

    async fn read_for_move(
        self: &Arc<Self>,
        chunk: &Arc<Chunk>,
        run: Run,
        order: &Order,
        source: DiskId,
        lost: &Mutex<BlockSet>,
    ) -> Outcome<(u64, Pieces)> {
        let position = self.cx.geometry.position(run.start);
        let read = |run| self.reader.read_blocks(chunk, run, order.lane, Some(source));
        let is_lost = |read: &Outcome<Pieces>| read.as_ref().is_err_and(|fault| order.gives_up(chunk, *fault));
        let mut data = Pieces::default();
        for (block, read) in run.clone().zip(or_by_block(run, read, is_lost).await) {
            if is_lost(&read) {
                lost.lock().insert(block..block + 1);
                data.append(Buffer::copies_of(&GIVEN_UP));
            } else {
                data.append(read?);
            }
        }
        Ok((position, data))
    }

    async fn write_from(
        &self,
        key: ChunkKey,
        copy: &mut Copy,
        occupied: &BlockSet,
        pipe: &Pipe,
        order: &Order,
    ) -> Outcome {
        let (disk, name, lane) = (copy.disk.clone(), copy.name(key), order.lane);
        (copy.exists, copy.unsynced, copy.joining) = (true, Some(disk.attachment()), true);
        let from = |block| if block == 0 { 0 } else { self.cx.geometry.position(block) };
        let extents: Vec<_> = occupied.runs().map(|run| from(run.start)..self.cx.geometry.position(run.end)).collect();
        let writing = async {
            let mut file: Option<Arc<dyn Handle>> = None;
            loop {
                pipe.filled.heard().await;
                io::within(GATHERING, pipe.ended.heard()).await;
                let _turn = if lane == Lane::Foreground { None } else { Some(disk.background_stream.lock().await) };
                let (runs, ended) = {
                    let (runs, ended) = &mut *pipe.queue.lock();
                    (std::mem::take(runs), *ended)
                };
                if file.is_none() && !runs.is_empty() {
                    file = Some(disk.create_chunk(name, extents.clone(), lane).await?);
                }
                if let Some(file) = &file {
                    order.unless_cancelled(disk.write_runs(file, &runs, lane)).await?;
                    if ended && !file.is_direct() {
                        disk.sync_chunk(file.clone(), None, false, lane).await?;
                    }
                }
                if ended {
                    return Ok(());
                }
            }
        };
        let written = disk.unless_hung(writing).await;
        copy.end_promise(copy.promised);
        written
    }

    /// Ends a move that met `fault`. That is no failure if the chunk was discarded meanwhile, since its files, old and
    /// new, were then free to go.
    fn abandon(&self, staged: Staged, fault: Fault) -> Outcome {
        let state = &mut *staged.chunk.state.lock();
        let serials = || staged.arrivals.iter().map(|copy| copy.serial);
        let watch = state.watch.take_if(|watch| watch.targets.iter().copied().eq(serials()));
        self.garbage.throw_away(staged.chunk.key, staged.arrivals);
        watch.map_or(Ok(()), |_| Err(fault))
    }

    /// Syncs many staged chunks together and lists their new copies. The old ones are then garbage.
    pub async fn switch(self: &Arc<Self>, staged: Vec<Staged>) -> Vec<(ChunkKey, Outcome)> {
        // First, since nothing else would tell of the loss until somebody reads those blocks.
        let lost: BTreeMap<_, _> =
            staged.iter().filter(|it| !it.lost.is_empty()).map(|it| (it.chunk.key, it.lost.clone())).collect();
        if let Err(fault) = self.owners.tell(&lost, Damage::Unreadable).await {
            return staged.into_iter().map(|staged| (staged.chunk.key, self.abandon(staged, fault))).collect();
        }
        let each = stream::iter(staged).map(|staged| async move {
            let this = self.clone();
            (staged.chunk.key, self.stalls.unless_stalled(async move { this.switch_one(staged).await }).await)
        });
        each.buffer_unordered(SYNCS_AT_ONCE).collect().await
    }

    async fn switch_one(self: &Arc<Self>, mut staged: Staged) -> Outcome {
        let (chunk, lane) = (staged.chunk.clone(), staged.lane);
        let sync = async |copy: &mut Copy| {
            let (disk, name) = (copy.disk.clone(), copy.name(chunk.key));
            disk.unless_hung(async { disk.sync_chunk(disk.open_chunk(name, lane).await?, None, true, lane).await })
                .await?;
            copy.name_is_durable = true;
            let is_sound = copy.unsynced.take() == Some(disk.attachment()) && disk.condition().is_writable();
            is_sound.then_some(()).ok_or(Fault::Absent)
        };
        let synced: Outcome =
            join_all(staged.arrivals.iter_mut().map(sync).collect::<Vec<_>>()).await.into_iter().collect();
        if let Err(fault) = synced.and(self.cx.meta.admit().await) {
            return self.abandon(staged, fault);
        }

        let serials: Vec<Serial> = staged.arrivals.iter().map(|copy| copy.serial).collect();
        let changed = {
            let is_quiet = chunk.try_flushing();
            let mut batch = self.cx.meta.begin();
            let state = &mut *chunk.state.lock();
            let Some(watch) = state.watch.as_mut().filter(|watch| watch.targets == serials) else {
                self.garbage.throw_away(chunk.key, staged.arrivals);
                return Ok(());
            };
            let changed = std::mem::take(&mut watch.changed);
            state.copies.extend(staged.arrivals);
            if is_quiet.is_some() && changed.is_empty() && state.head.written() == staged.generation {
                self.promote(&mut batch, &chunk, state, &staged.to);
                return Ok(());
            }
            let footprint = self.cx.geometry.footprint(state.occupied().count());
            state.copies.iter_mut().for_each(|copy| copy.cover(footprint));
            changed.with(&state.held.blocks(0..self.cx.geometry.blocks()))
        };
        self.catch_up(&chunk, changed, &staged.to).await
    }

    /// This is the writers' own I/O over again, so it goes in their lane.
    async fn catch_up(self: &Arc<Self>, chunk: &Arc<Chunk>, changed: BlockSet, to: &DiskSet) -> Outcome {
        let mut rewritten = Ok(());
        for run in changed.pieces(256) {
            rewritten = rewritten.and(self.verifier.rewrite(chunk, run, Lane::Foreground).await);
        }
        let chunk = &chunk.flushing().await;
        {
            let state = &mut *chunk.state.lock();
            state.to_allocate = state.reserved.clone().without(&state.blocks);
            state.to_punch = std::mem::take(&mut state.to_punch).with(&changed);
            state.head.require_if(!state.copies.is_empty());
        }
        let caught_up = rewritten.and(self.writer.write_back_locked(chunk, Goal::Durable).await);
        let mut batch = self.cx.meta.begin();
        let state = &mut *chunk.state.lock();
        if caught_up.is_ok() && state.watch.is_some() {
            self.promote(&mut batch, chunk, state, to);
        }
        state.watch = None;
        self.delister.drop_copies(&mut batch, chunk, state, |copy| copy.joining);
        caught_up
    }

    /// Lists the joining copies. One that is not in `to` goes only for as long as enough others remain, since a copy
    /// may have failed while the move was under way.
    fn promote(&self, batch: &mut Batch<'_>, chunk: &Chunk, state: &mut ChunkState, to: &DiskSet) {
        state.watch = None;
        state.copies.iter_mut().for_each(|copy| copy.joining = false);
        let mut leaving: Vec<_> = state.copies.iter().filter(|copy| !to.contains(&copy.disk.id)).collect();
        leaving.sort_by_key(|copy| std::cmp::Reverse(copy.disk.condition()));
        let surplus = state.copies.len().saturating_sub(to.len());
        let mut leaving: Vec<_> = leaving.into_iter().take(surplus).map(|copy| copy.serial).collect();
        if !state.copies.iter().any(|copy| !leaving.contains(&copy.serial) && copy.disk.condition() <= Condition::Slow)
        {
            leaving.clear();
        }
        self.delister.drop_copies(batch, chunk, state, |copy| leaving.contains(&copy.serial));
    }
}
