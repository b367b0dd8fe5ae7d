//! Holding back all changes for a moment, so that a snapshot is of one instant and a restore has the tree to itself.
//!
//! The gate stays closed while what was written reaches the disks. To keep that short, it is first done with the gate
//! open, in rounds, while writers are slowed more and more. No single write then waits long.

use crate::disk::{Fault, Outcome};
use crate::io;
use crate::pool::Pool;
use async_lock::{RwLock, RwLockReadGuard, RwLockWriteGuard};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

/// Added to each write in successive rounds, in milliseconds.
const DELAYS: [u64; 4] = [0, 4, 16, 48];
/// After a round as short as this, so little is left that the gate may close.
const SHORT_ROUND: Duration = Duration::from_millis(25);
/// An attempt that takes longer opens the gate again.
const LEAST_PATIENCE: Duration = Duration::from_millis(80);
/// After this, the disks are too slow for that, and each attempt may take a quarter longer than the last.
const BRIEF_ATTEMPTS_FOR: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Gate {
    changes: RwLock<()>,
    delay: AtomicU64,
}

/// Held for the whole of one change.
pub(super) type Pass<'a> = RwLockReadGuard<'a, ()>;

/// Shows that no change is under way, and that the records have all that was written.
pub struct Closed<'a> {
    _guard: RwLockWriteGuard<'a, ()>,
}

impl Gate {
    /// Whoever has a pass must not ask for another.
    pub(super) async fn pass(&self) -> Pass<'_> {
        match self.changes.try_read() {
            Some(pass) => pass,
            None => Box::pin(self.changes.read()).await,
        }
    }

    /// Comes before a write asks for its pass.
    pub(super) async fn slow_down(&self) {
        if let delay @ 1.. = self.delay.load(Relaxed) {
            Box::pin(io::sleep(Duration::from_millis(delay))).await;
        }
    }

    /// Only one call at a time.
    pub async fn close(&self, pool: &Pool) -> Outcome<Closed<'_>> {
        let closed = self.close_slowing_writers(pool).await;
        self.delay.store(0, Relaxed);
        closed
    }

    async fn close_slowing_writers(&self, pool: &Pool) -> Outcome<Closed<'_>> {
        let (mut delays, mut patience, first) = (DELAYS.into_iter(), LEAST_PATIENCE, Instant::now());
        while patience < pool.members.shared.settings().timeout {
            delays.next().inspect(|delay| self.delay.store(*delay, Relaxed));
            let started = Instant::now();
            publish(pool).await?;
            if started.elapsed() > SHORT_ROUND && delays.len() > 0 {
                continue;
            }
            let attempt = async {
                let closed = Closed { _guard: self.changes.write().await };
                publish(pool).await.map(|()| pool.files.unpublished.is_all_published().then_some(closed))
            };
            if let Some(closed) = io::within(patience, attempt).await.transpose()?.flatten() {
                return Ok(closed);
            }
            io::sleep(LEAST_PATIENCE).await;
            if first.elapsed() > BRIEF_ATTEMPTS_FOR {
                patience += patience / 4;
            }
        }
        Err(Fault::Hung)
    }
}

/// A file that has failed for good is listed as damaged, and must not keep the others from being saved.
async fn publish(pool: &Pool) -> Outcome {
    match pool.files.publisher.publish_all().await {
        _ if pool.stopping.is_set() => Err(Fault::Stopping),
        Err(fault) if (fault.is_shortage() || fault == Fault::Hung) && !pool.files.unpublished.is_all_published() => {
            Err(fault)
        }
        _ => pool.meta.failure().map_or(Ok(()), Err),
    }
}
