//! Giving space back. Nothing leaves a disk before the commit that stopped referring to it is durable.

use super::Pool;
use super::chunk::{Chunk, Copies};
use super::write_back::Goal;
use crate::blocks::{BlockSet, Run};
use crate::disk::{Condition, FileName, Outcome};
use crate::ids::{ChunkKey, DiskId, Ino};
use crate::meta::{Row, Transaction};
use futures_util::future::{FutureExt, join_all};
use futures_util::stream::{self, StreamExt};
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

const ORPHANS_PER_ROUND: usize = 8192;
pub(super) const UNLINKS_PER_CALL: usize = 32;
const AT_ONCE: usize = 16;

/// A chunk file that nothing refers to, and the bytes that its disk counts for it.
pub struct Garbage {
    name: FileName,
    charged: u64,
}

impl Pool {
    /// Frees an inode that has no name and no user left.
    pub fn reap_later(&self, ino: Ino) {
        self.pending.lock().orphans.push(ino);
        self.chores.reclaim.ring();
    }

    pub(super) fn vacate_later(&self, transaction: &mut Transaction<'_>, pack: u64, run: Run) {
        transaction.put(Row::Freed.key().number(pack).number(run.start.into()), &(run.end - run.start));
        self.pending.lock().vacated.entry(pack).or_default().push(run);
        self.chores.reclaim.ring();
    }

    /// Also keeps the chunk in memory until its fence is durable.
    pub(super) fn trim_later(&self, transaction: &mut Transaction<'_>, chunk: &Arc<Chunk>) {
        transaction.put(Row::Trim.chunk(chunk.key), &());
        self.pending.lock().trims.insert(chunk.key, chunk.clone());
        self.chores.reclaim.ring();
    }

    /// Must be called within the transaction that delists them, if they were listed.
    pub(super) fn throw_away(&self, key: ChunkKey, copies: Copies) {
        for mut copy in copies {
            copy.settle(copy.promised);
            copy.back(0);
            let garbage = Garbage { name: copy.name(key), charged: copy.charged };
            self.pending.lock().garbage.entry(copy.disk.id).or_default().push(garbage);
            self.chores.reclaim.ring();
        }
    }

    /// Queues what a crash or a shutdown left undone.
    pub(super) async fn resume_reclaiming(&self) -> Outcome {
        let orphans = self.meta.scan(Row::Orphan.key()).surviving().all(|key, _| key.last_ino()).await?;
        let vacated = self
            .meta
            .scan(Row::Freed.key())
            .surviving()
            .all(|key, count| Ok((key.tail()?, crate::meta::decode::<u32>(count)?)))
            .await?;
        let mut trims = BTreeMap::new();
        for key in self.meta.scan(Row::Trim.key()).surviving().all(|key, _| key.last_chunk()).await? {
            let Ok(chunk) = self.chunk(key).await else { continue };
            chunk.state.lock().to_punch = BlockSet::of(0..self.geometry.blocks());
            trims.insert(key, chunk);
        }
        let pending = &mut *self.pending.lock();
        for ([pack, first], count) in vacated {
            pending.vacated.entry(pack).or_default().push(first as u32..count.saturating_add(first as u32));
        }
        (pending.orphans, pending.trims) = (orphans, trims);
        self.chores.reclaim.ring();
        Ok(())
    }

    /// Frees all that is due, or as much as there is time for.
    pub async fn reclaim(self: &Arc<Self>, deadline: Option<Instant>) -> Outcome {
        let _reclaiming = self.chores.reclaiming.lock().await;
        loop {
            let orphans = {
                let orphans = &mut self.pending.lock().orphans;
                orphans.split_off(orphans.len().saturating_sub(ORPHANS_PER_ROUND))
            };
            let orphans = self.each(orphans, |pool, ino| async move { pool.reap(ino).await }).await;
            let vacated = std::mem::take(&mut self.pending.lock().vacated).into_iter().collect();
            let vacated = self.each(vacated, |pool, (pack, runs)| async move { pool.vacate(pack, runs).await }).await;
            let trims = std::mem::take(&mut self.pending.lock().trims).into_values().collect();
            let trims = self.each(trims, |pool, chunk| async move { pool.trim(chunk).await }).await;
            let is_short = !orphans.is_empty() || !vacated.is_empty() || !trims.is_empty();
            if is_short {
                let pending = &mut *self.pending.lock();
                pending.orphans.extend(orphans);
                vacated.into_iter().for_each(|(pack, runs)| pending.vacated.entry(pack).or_default().extend(runs));
                pending.trims.extend(trims.into_iter().map(|chunk| (chunk.key, chunk)));
                self.chores.reclaim.ring();
            }
            self.collect_garbage(deadline).await?;
            if is_short {
                return Ok(());
            }
            if self.pending.lock().orphans.is_empty() || deadline.is_some_and(|deadline| Instant::now() > deadline) {
                return Ok(());
            }
        }
    }

    /// Returns the items that met a shortage. Whatever else fails keeps its row, and is tried again at the next mount.
    async fn each<T: Clone, F: Future<Output = Outcome> + Send + 'static>(
        self: &Arc<Self>,
        items: Vec<T>,
        work: impl Fn(Arc<Pool>, T) -> F,
    ) -> Vec<T> {
        if !items.is_empty() {
            self.pending.lock().last_freed = Some(Instant::now());
        }
        let attempt = |item: T| self.unless_stalled(work(self.clone(), item.clone())).map(|outcome| (item, outcome));
        let (mut outcomes, mut again) = (stream::iter(items).map(attempt).buffer_unordered(AT_ONCE), Vec::new());
        while let Some((item, outcome)) = outcomes.next().await {
            match outcome {
                Err(fault) if fault.is_shortage() => again.push(item),
                outcome => outcome.unwrap_or_else(|fault| log::debug!("space was not freed: {fault}")),
            }
        }
        again
    }

    async fn reap(self: &Arc<Self>, ino: Ino) -> Outcome {
        self.meta.admit().await?;
        let node = self.node(ino).await?;
        let (_publishing, _writing) = (node.publishing.lock().await, node.writing.lock().await);
        if node.is_deleted() || node.read(|inode| inode.links) > 0 {
            return Ok(());
        }
        self.resize(&node, 0).await?;
        let has_xattrs = node.read(|inode| inode.xattr_names) > 0;
        let xattrs = if has_xattrs {
            self.meta.scan(Row::Xattr.of(ino)).all(|key, _| Ok(key.clone())).await?
        } else {
            Vec::new()
        };
        let mut transaction = self.meta.begin();
        xattrs.into_iter().chain([Row::Inode.of(ino), Row::Orphan.of(ino)]).for_each(|key| transaction.delete(key));
        transaction.count(|counters| counters.inodes = counters.inodes.saturating_sub(1));
        node.state.lock().deleted = true;
        Ok(())
    }

    async fn vacate(self: &Arc<Self>, pack: u64, runs: Vec<Run>) -> Outcome {
        self.meta.admit().await?;
        let chunk = self.chunk(ChunkKey { ino: Ino::PACKS, index: pack }).await?;
        let _flushing = chunk.flushing.lock().await;
        let mut transaction = self.meta.begin();
        let mut holes = BlockSet::default();
        for run in &runs {
            transaction.delete(Row::Freed.key().number(pack).number(run.start.into()));
            holes.insert(run.clone());
        }
        {
            let state = &mut *chunk.state.lock();
            // Lost commits can bring back a file that had left, and it must not be counted out twice.
            let leaving = runs.iter().filter(|run| state.blocks.touches(Run::clone(run))).count();
            if state.record.as_ref().is_none_or(|record| record.tenants as usize <= leaving) {
                self.discard(&mut transaction, &chunk, state);
                return Ok(());
            }
            state.amend(&mut transaction, chunk.key, |record| record.tenants -= leaving as u32);
        }
        self.cut(&mut transaction, &chunk, &holes);
        Ok(())
    }

    async fn trim(self: &Arc<Self>, chunk: Arc<Chunk>) -> Outcome {
        let _flushing = chunk.flushing.lock().await;
        self.write_back_locked(&chunk, Goal::Durable).await?;
        let mut transaction = self.meta.begin();
        let state = &mut *chunk.state.lock();
        let footprint = self.geometry.footprint(state.occupied().count());
        state.copies.iter_mut().for_each(|copy| copy.shrink(footprint));
        transaction.delete(Row::Trim.chunk(chunk.key));
        Ok(())
    }

    /// Unlinks the chunk files that nothing refers to any more.
    pub async fn collect_garbage(&self, deadline: Option<Instant>) -> Outcome {
        let _collecting = self.chores.collecting.lock().await;
        let garbage = std::mem::take(&mut self.pending.lock().garbage);
        if !garbage.is_empty() {
            self.pending.lock().last_freed = Some(Instant::now());
            if let Err(fault) = self.meta.flush_all().await {
                let pending = &mut *self.pending.lock();
                garbage
                    .into_iter()
                    .for_each(|(disk, garbage)| pending.garbage.entry(disk).or_default().extend(garbage));
                if fault.is_shortage() {
                    self.chores.reclaim.ring();
                }
                return Err(fault);
            }
            join_all(
                garbage.into_iter().map(|(disk, garbage)| self.unlink(disk, garbage, deadline)).collect::<Vec<_>>(),
            )
            .await;
        }
        self.members.measure().await;
        Ok(())
    }

    async fn unlink(&self, id: DiskId, mut garbage: Vec<Garbage>, deadline: Option<Instant>) {
        let disk = self.members.disk(id);
        while !garbage.is_empty() && deadline.is_none_or(|deadline| Instant::now() < deadline) {
            let from = garbage.len().saturating_sub(UNLINKS_PER_CALL);
            let names = garbage[from..].iter().map(|garbage| garbage.name).collect();
            // A disk that is out is swept when it returns.
            let removed =
                if disk.condition().is_writable() { disk.unless_hung(disk.remove_chunks(names)).await } else { Ok(()) };
            if disk.condition() == Condition::Hung || removed.is_err_and(|it| it.blames_disk() || it.is_shortage()) {
                break;
            }
            disk.ledger.lock().release(garbage.drain(from..).map(|garbage| garbage.charged).sum());
        }
        if !garbage.is_empty() {
            self.pending.lock().garbage.entry(id).or_default().append(&mut garbage);
            self.chores.reclaim.ring();
        }
    }
}
