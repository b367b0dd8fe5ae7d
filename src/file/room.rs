//! What a writer does that lacks memory or space. Data that a disk has refused comes first: until it has been written,
//! new writes are refused.

use super::map::ChunkMap;
use super::node::Node;
use super::publish::Publisher;
use super::reclaim::Reclaimer;
use crate::disk::{Condition, Fault, Lane, Outcome};

use crate::io::{self, until};
use crate::store::{Context, Order, Store};
use std::sync::Arc;
use std::time::Duration;

const LOOKS_FOR_FREED_SPACE: u32 = 4;
const RETRY_DELAY: Duration = Duration::from_millis(500);

pub struct Room {
    cx: Arc<Context>,
    store: Arc<Store>,
    map: Arc<ChunkMap>,
    publisher: Arc<Publisher>,
    reclaimer: Arc<Reclaimer>,
    retrying: async_lock::Mutex<()>,
    shedding: async_lock::Mutex<()>,
}

impl Room {
    pub fn new(
        cx: &Arc<Context>,
        store: &Arc<Store>,
        map: &Arc<ChunkMap>,
        publisher: &Arc<Publisher>,
        reclaimer: &Arc<Reclaimer>,
    ) -> Arc<Self> {
        Arc::new(Self {
            cx: cx.clone(),
            store: store.clone(),
            map: map.clone(),
            publisher: publisher.clone(),
            reclaimer: reclaimer.clone(),
            retrying: Default::default(),
            shedding: Default::default(),
        })
    }

    pub(super) fn start(self: &Arc<Self>) {
        let retry = |room: Arc<Self>| async move { room.retry_waiting().await };
        self.cx.repeat(self, |room| &room.store.queue.retry_due, RETRY_DELAY, retry);
    }

    /// Comes before any write. What was accepted earlier gets its chance first.
    pub(super) async fn refuse_while_starved(self: &Arc<Self>) -> Outcome {
        if self.store.queue.is_starved() {
            Box::pin(self.retry_waiting()).await;
        }
        if self.store.queue.is_starved() { Err(Fault::NoSpace) } else { Ok(()) }
    }

    async fn retry_waiting(self: &Arc<Self>) {
        let Some(_retrying) = self.retrying.try_lock() else { return self.store.queue.retry_due.ring() };
        let _ = self.reclaimer.reclaim(None).await;
        let _ = self.cx.meta.catch_up().await;
        self.store.flusher.retry_refused().await;
    }

    pub(super) async fn wait_for_memory(self: &Arc<Self>) -> Outcome {
        if self.store.chunks.is_overfull() {
            Box::pin(self.limit_written_chunks()).await;
        }
        let budget = self.cx.members.shared.settings().write_cache as usize;
        // What waits for a hung disk cannot be freed, and must not stop the writers of the others.
        let is_hung = || self.cx.members.disks().iter().any(|disk| disk.condition() == Condition::Hung);
        let has_room = || self.cx.memory.used() < budget || (self.cx.memory.used() < 2 * budget && is_hung());
        loop {
            if self.cx.memory.waiting() > budget / 2 || !has_room() {
                self.store.flusher.relieve(budget / 4);
            }
            let patience = Duration::from_millis(100);
            if has_room() || Box::pin(io::within(patience, until(self.cx.memory.freed(), has_room))).await.is_some() {
                return Ok(());
            }
            if self.store.queue.is_starved() {
                return Err(Fault::NoSpace);
            }
        }
    }

    /// A chunk keeps its checksums in memory from a write until it is sealed, however little was written.
    async fn limit_written_chunks(self: &Arc<Self>) {
        let _shedding = self.shedding.lock().await;
        if self.store.chunks.is_overfull() {
            let _ = self.publisher.sync_all().await;
            self.store.flusher.shrink_cache().await;
        }
    }

    /// Comes before new names and attributes, which may use part of the reserve.
    pub async fn require_metadata_room(self: &Arc<Self>) -> Outcome {
        if !self.cx.meta.can_grow() {
            Box::pin(self.reclaimer.reclaim(None)).await?;
        }
        // What the overlay will add to the stores is only an estimate until it has.
        if !self.cx.meta.can_grow() {
            Box::pin(self.cx.meta.checkpoint()).await?;
        }
        self.cx.meta.can_grow().then_some(()).ok_or(Fault::NoSpace)
    }

    pub(super) async fn making_room<F: Future<Output = Outcome>>(
        self: &Arc<Self>,
        node: &Arc<Node>,
        slot: Option<u64>,
        work: impl Fn() -> F,
    ) -> Outcome {
        let mut attempt = 0;
        loop {
            match work().await {
                Err(Fault::NoSpace) if self.make_room(node, slot, attempt).await => attempt += 1,
                outcome => return outcome,
            }
        }
    }

    /// Called when a write to a slot lacks room, with no lock held. Returns whether to try it again.
    pub(super) async fn make_room(self: &Arc<Self>, node: &Arc<Node>, slot: Option<u64>, attempt: u32) -> bool {
        let recently_freed = self.store.garbage.is_freeing();
        match attempt {
            0 => {}
            1 if self.relocate(node, slot).await.is_ok() => return true,
            1..=LOOKS_FOR_FREED_SPACE if recently_freed => io::sleep(Duration::from_millis(25) * attempt).await,
            _ => return false,
        }
        let _ = self.publisher.sync_all().await;
        self.reclaimer.reclaim(None).await.is_ok()
    }

    /// Takes a chunk that cannot grow where it is to disks where it can.
    async fn relocate(self: &Arc<Self>, node: &Arc<Node>, slot: Option<u64>) -> Outcome {
        let chunk = self.map.slot(node, slot.ok_or(Fault::NoSpace)?).await?.own;
        let from = chunk.record().ok_or(Fault::NoSpace)?.class();
        let to = self.store.space.choose_disks(&node.placing(self.cx.geometry), &[])?;
        let order = Order { from, to, lane: Lane::Foreground, salvage: false, cancel: Arc::default() };
        let staged = self.store.mover.stage(chunk.key, &order).await?.ok_or(Fault::NoSpace)?;
        self.store.mover.switch(vec![staged]).await.into_iter().try_for_each(|(_, outcome)| outcome)?;
        self.store.garbage.collect(None).await
    }
}
