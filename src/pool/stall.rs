//! Keeping pool-wide work going while a hung disk has the only copy of something.
//!
//! A write to such a chunk waits for the disk, since giving up would lose it. Whoever waits for many things must not
//! wait for that one.

use super::Pool;
use super::chunk::Copy;
use crate::disk::{Condition, Fault, Outcome};
use crate::io::{self, either};
use futures_util::future::join_all;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

const LOOK_AGAIN: Duration = Duration::from_millis(500);

async fn until_seen(holds: impl Fn() -> bool) {
    io::sleep(LOOK_AGAIN).await;
    while !holds() {
        io::sleep(LOOK_AGAIN).await;
    }
}

impl Pool {
    /// Runs `work` as a task, and waits for it unless some write is stalled. The task always runs to its end, so the
    /// caller may stop waiting too.
    pub(super) async fn unless_stalled(
        self: &Arc<Self>,
        work: impl Future<Output = Outcome> + Send + 'static,
    ) -> Outcome {
        either(self.workers.launch(work), until_seen(|| self.stalled_writes.load(SeqCst) > 0))
            .await
            .unwrap_or(Err(Fault::Hung))
    }

    /// Waits for a write to `copies`. If all of them hang, it gives up only where `has_way_out`, or once they have
    /// been taken out of the pool.
    pub(super) async fn outwait<T>(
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
}
