//! Keeping pool-wide work going while a hung disk has the only copy of something.
//!
//! A write to such a chunk waits for the disk, since giving up would lose it. Whoever waits for many things must not
//! wait for that one.

use super::context::Context;
use super::copy::Copy;
use crate::disk::{Condition, Fault, Outcome};
use crate::io::{self, either};
use futures_util::future::{FutureExt, join_all};
use futures_util::stream::{self, StreamExt};
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

const AT_ONCE: usize = 16;
const LOOK_AGAIN: Duration = Duration::from_millis(500);
async fn until_seen(holds: impl Fn() -> bool) {
    io::sleep(LOOK_AGAIN).await;
    while !holds() {
        io::sleep(LOOK_AGAIN).await;
    }
}

pub struct Stalls {
    cx: Arc<Context>,
    /// Writes that wait for a hung disk because no other has their chunk.
    stalled_writes: AtomicU64,
}

impl Stalls {
    pub fn new(cx: &Arc<Context>) -> Arc<Self> {
        Arc::new(Self { cx: cx.clone(), stalled_writes: Default::default() })
    }

    /// Runs `work` as a task, and waits for it unless some write is stalled. The task always runs to its end, so the
    /// caller may stop waiting too.
    pub async fn unless_stalled(&self, work: impl Future<Output = Outcome> + Send + 'static) -> Outcome {
        either(self.cx.workers.launch(work), until_seen(|| self.stalled_writes.load(SeqCst) > 0))
            .await
            .unwrap_or(Err(Fault::Hung))
    }

    /// Waits for a write to `copies`. If all of them hang, it gives up only where `has_way_out`, or once they have
    /// been taken out of the pool.
    pub(super) async fn wait_for_write<T>(
        &self,
        copies: &[Copy],
        write: impl Future<Output = T>,
        has_way_out: impl FnOnce() -> bool,
    ) -> Option<T> {
        let mut write = pin!(write);
        let all_hang =
            async { drop(join_all(copies.iter().map(|copy| copy.disk.stalls(true)).collect::<Vec<_>>()).await) };
        match either(&mut write, all_hang).await {
            None if !has_way_out() => {}
            outcome => return outcome,
        }
        self.stalled_writes.fetch_add(1, SeqCst);
        let outcome =
            either(write, until_seen(|| copies.iter().all(|copy| copy.disk.condition() == Condition::Absent))).await;
        self.stalled_writes.fetch_sub(1, SeqCst);
        outcome
    }

    /// Frees many things at once. Returns those that met a shortage. Whatever else fails keeps its row, and is tried
    /// again at the next mount.
    pub async fn free_each<T: Clone, F: Future<Output = Outcome> + Send + 'static>(
        &self,
        items: Vec<T>,
        free: impl Fn(T) -> F,
    ) -> Vec<T> {
        let attempt = |item: T| self.unless_stalled(free(item.clone())).map(|outcome| (item, outcome));
        let (mut outcomes, mut again) = (stream::iter(items).map(attempt).buffer_unordered(AT_ONCE), Vec::new());
        while let Some((item, outcome)) = outcomes.next().await {
            match outcome {
                Err(fault) if fault.is_shortage() => again.push(item),
                outcome => outcome.unwrap_or_else(|fault| log::debug!("space was not freed: {fault}")),
            }
        }
        again
    }
}
