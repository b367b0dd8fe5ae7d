//! Making everything durable, the kernel's dirty pages included.

use super::mappings::{Device, sync_mapped_files};
use super::page_cache::{PageCache, WHOLE};
use crate::disk::{Condition, Fault, Outcome};
use crate::io::{self, Bell};
use crate::pool::Pool;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

/// Reading this attribute of any file syncs the pool. That needs no right to the file, and works from any namespace.
pub const SYNC_XATTR: &str = "system.keelfs.sync";

const LOOK_AGAIN: Duration = Duration::from_millis(250);
/// For the other disks to finish, once one has been given up as hung.
const GRACE: Duration = Duration::from_secs(1);
/// A pause is noticed after one to two of these.
const PAUSE: Duration = Duration::from_millis(30);

/// Fails with `Hung` once a hung disk has held it up for the disks' timeout. Slow disks may take as long as they need.
pub async fn sync_everything(pool: &Arc<Pool>, cache: &PageCache, device: Option<Device>) -> Outcome {
    if pool.is_read_only() {
        return Ok(());
    }
    let timeout = pool.members.shared.settings().timeout;
    let sync = async {
        let mapped = take_dirty_pages(cache, device, timeout).await;
        loop {
            match pool.files.publisher.sync_all().await {
                // The other disks may be far from done, and this one may yet answer.
                Err(Fault::Hung) if has_hung_disk(pool) => io::sleep(GRACE).await,
                outcome => return outcome.and(mapped),
            }
        }
    };
    io::either(sync, held_up(pool, timeout)).await.unwrap_or(Err(Fault::Hung))
}

/// Has the kernel write to the pool what was stored through mappings.
pub async fn take_dirty_pages(cache: &PageCache, device: Option<Device>, timeout: Duration) -> Outcome {
    let mapped = io::within(timeout, sync_mappings(cache, device)).await.unwrap_or(Ok(()));
    // For mappings that have just gone, or that belong to processes out of sight. One may be dirtied without end.
    cache.await_quiet(timeout / 4).await;
    mapped
}

async fn sync_mappings(cache: &PageCache, device: Option<Device>) -> Outcome {
    let Some(device) = device else { return Ok(()) };
    let closed = sync_mapped_files(device, cache.workers()).await?;
    cache.evict(closed.into_iter().map(|ino| (ino, WHOLE)).collect()).await;
    Ok(())
}

fn has_hung_disk(pool: &Pool) -> bool {
    pool.members.disks().iter().any(|disk| disk.condition() == Condition::Hung)
}

/// Returns once `timeout` has passed, a disk hangs, and the others take no more data.
async fn held_up(pool: &Pool, timeout: Duration) {
    let (started, mut last_hope, mut least) = (Instant::now(), Instant::now(), u64::MAX);
    while started.elapsed() < timeout || last_hope.elapsed() < GRACE {
        io::sleep(LOOK_AGAIN).await;
        if pool.dirty_bytes() < least || !has_hung_disk(pool) {
            (last_hope, least) = (Instant::now(), pool.dirty_bytes());
        }
    }
}

/// Stands in for a `sync` that cannot be heard: whoever calls that has stopped writing.
#[derive(Default)]
pub struct Pauses {
    changed: AtomicBool,
    bell: Bell,
}

impl Pauses {
    pub fn note_change(&self) {
        self.changed.store(true, SeqCst);
        self.bell.ring();
    }

    /// Returns when changes have been made, and have stopped.
    pub async fn next(&self) {
        while !self.changed.load(SeqCst) {
            self.bell.heard().await;
        }
        while self.changed.swap(false, SeqCst) {
            io::sleep(PAUSE).await;
        }
    }
}
