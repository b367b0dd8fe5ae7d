//! Freeing deleted files and snapshots, and then all other space that is due.

use super::cut::Cutter;
use super::nodes::Nodes;
use super::prune::Pruner;
use super::small_bodies::SmallBodies;
use super::tree::Tree;
use crate::disk::Outcome;
use crate::ids::Ino;
use crate::meta::{INODES, ORPHANS, XATTRS};
use crate::store::{Context, Store};
use parking_lot::Mutex;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

const ORPHANS_PER_ROUND: usize = 8192;
const RECLAIM_DELAY: Duration = Duration::from_millis(500);

pub struct Reclaimer {
    cx: Arc<Context>,
    store: Arc<Store>,
    nodes: Arc<Nodes>,
    bodies: Arc<SmallBodies>,
    cutter: Arc<Cutter>,
    tree: Arc<Tree>,
    pruner: Arc<Pruner>,
    orphans: Mutex<Vec<Ino>>,
    reclaiming: async_lock::Mutex<()>,
    /// From the start of a round that prunes until its chunk files are gone.
    is_pruning: AtomicBool,
}

impl Reclaimer {
    pub fn new(
        cx: &Arc<Context>,
        store: &Arc<Store>,
        nodes: &Arc<Nodes>,
        bodies: &Arc<SmallBodies>,
        cutter: &Arc<Cutter>,
        tree: &Arc<Tree>,
        pruner: &Arc<Pruner>,
    ) -> Arc<Self> {
        Arc::new(Self {
            cx: cx.clone(),
            store: store.clone(),
            nodes: nodes.clone(),
            bodies: bodies.clone(),
            cutter: cutter.clone(),
            tree: tree.clone(),
            pruner: pruner.clone(),
            orphans: Default::default(),
            reclaiming: Default::default(),
            is_pruning: Default::default(),
        })
    }

    /// Frees an inode that has no name and no user left.
    pub fn reap_later(&self, ino: Ino) {
        self.orphans.lock().push(ino);
        self.store.garbage.due.ring();
    }

    /// Queues what a crash or a shutdown left undone.
    pub async fn resume(&self) -> Outcome {
        let orphans = ORPHANS.scan(&self.cx.meta).surviving().all_keys().await?;
        *self.orphans.lock() = orphans;
        self.bodies.resume().await?;
        self.store.sharing.resume().await?;
        self.store.trimmer.resume().await?;
        self.store.garbage.due.ring();
        Ok(())
    }

    pub(super) fn start(self: &Arc<Self>) {
        let reclaim = |reclaimer: Arc<Self>| async move { _ = reclaimer.reclaim(None).await };
        self.cx.repeat(self, |reclaimer| &reclaimer.store.garbage.due, RECLAIM_DELAY, reclaim);
    }

    /// Whether the space of a deleted snapshot has yet to come back.
    pub fn is_freeing_snapshots(&self) -> bool {
        self.pruner.has_work() || self.is_pruning.load(SeqCst)
    }

    /// Frees all that is due, or as much as there is time for.
    pub async fn reclaim(self: &Arc<Self>, deadline: Option<Instant>) -> Outcome {
        let _reclaiming = self.reclaiming.lock().await;
        loop {
            self.is_pruning.store(self.pruner.has_work(), SeqCst);
            let is_done = [
                self.reap_some().await,
                self.pruner.prune_some().await,
                self.bodies.vacate_all().await,
                self.store.sharing.free_unused().await,
                self.store.trimmer.trim_all().await,
            ];
            let is_short = is_done.contains(&false);
            if is_short {
                self.store.garbage.due.ring();
            }
            let collected = self.store.garbage.collect(deadline).await;
            self.is_pruning.store(false, SeqCst);
            collected?;
            let has_more = !self.orphans.lock().is_empty() || self.pruner.has_work();
            if is_short || !has_more || deadline.is_some_and(|deadline| Instant::now() > deadline) {
                return Ok(());
            }
        }
    }

    /// Returns whether none met a shortage. Those that did stay queued.
    async fn reap_some(self: &Arc<Self>) -> bool {
        let due = {
            let orphans = &mut *self.orphans.lock();
            orphans.split_off(orphans.len().saturating_sub(ORPHANS_PER_ROUND))
        };
        due.first().inspect(|_| self.store.garbage.expect_freeing());
        let left = self.store.stalls.free_each(due, |ino| self.clone().reap(ino)).await;
        self.orphans.lock().extend(&left);
        left.is_empty()
    }

    async fn reap(self: Arc<Self>, ino: Ino) -> Outcome {
        self.cx.meta.admit().await?;
        let node = self.nodes.get(ino).await?;
        let node = node.exclusive().await;
        if node.is_deleted() || node.read(|inode| inode.links) > 0 {
            return Ok(());
        }
        self.cutter.shrink(&node, 0).await?;
        let has_xattrs = node.read(|inode| inode.xattr_names) > 0;
        if has_xattrs {
            self.tree.save_xattrs(&node).await?;
        }
        let xattrs = if has_xattrs { XATTRS.scan_under(&self.cx.meta, ino).all_keys().await? } else { Vec::new() };
        let mut batch = self.cx.meta.begin();
        xattrs.into_iter().for_each(|key| XATTRS.delete(&mut batch, key));
        INODES.delete(&mut batch, ino);
        ORPHANS.delete(&mut batch, ino);
        batch.count(|counters| counters.inodes = counters.inodes.saturating_sub(1));
        node.state.lock().deleted = true;
        Ok(())
    }
}
