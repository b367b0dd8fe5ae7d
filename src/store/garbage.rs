//! Unlinking chunk files once the record that no longer lists them is durable.

use super::context::Context;
use super::copy::Copies;
use crate::disk::{Condition, FileName, Outcome};
use crate::ids::{ChunkKey, DiskId};
use crate::io::Bell;
use futures_util::future::join_all;
use parking_lot::Mutex;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub(super) const UNLINKS_PER_CALL: usize = 32;
/// Some filesystems show freed space only a moment after the unlink, and the kernel tells of a last close late.
const FREEING_TAKES: Duration = Duration::from_secs(3);

/// A chunk file that nothing refers to, and the bytes that its disk counts for it.
struct Unlisted {
    name: FileName,
    charged: u64,
}

pub struct Garbage {
    cx: Arc<Context>,
    files: Mutex<BTreeMap<DiskId, Vec<Unlisted>>>,
    last_freed: Mutex<Option<Instant>>,
    collecting: async_lock::Mutex<()>,
    /// Rung for anything that waits to be freed, here or above.
    pub due: Bell,
}

impl Garbage {
    pub fn new(cx: &Arc<Context>) -> Arc<Self> {
        Arc::new(Self {
            cx: cx.clone(),
            files: Default::default(),
            last_freed: Default::default(),
            collecting: Default::default(),
            due: Default::default(),
        })
    }

    /// Must be called within the batch that delists them, if they were listed.
    pub(super) fn throw_away(&self, key: ChunkKey, copies: Copies) {
        for mut copy in copies {
            copy.end_promise(copy.promised);
            copy.back(0);
            let garbage = Unlisted { name: copy.name(key), charged: copy.charged };
            self.files.lock().entry(copy.disk.id).or_default().push(garbage);
            self.due.ring();
        }
    }

    /// Tells that space is about to be freed, so that a write which lacks it waits a moment.
    pub fn expect_freeing(&self) {
        *self.last_freed.lock() = Some(Instant::now());
    }

    pub fn is_freeing(&self) -> bool {
        self.last_freed.lock().is_some_and(|when| when.elapsed() < FREEING_TAKES)
    }

    /// The disks that still have files to unlink.
    pub fn disks(&self) -> Vec<DiskId> {
        self.files.lock().keys().copied().collect()
    }

    /// Unlinks the chunk files that nothing refers to any more.
    pub async fn collect(&self, deadline: Option<Instant>) -> Outcome {
        let _collecting = self.collecting.lock().await;
        let garbage = std::mem::take(&mut *self.files.lock());
        if !garbage.is_empty() {
            self.expect_freeing();
            if let Err(fault) = self.cx.meta.flush_all().await {
                let files = &mut *self.files.lock();
                garbage.into_iter().for_each(|(disk, garbage)| files.entry(disk).or_default().extend(garbage));
                if fault.is_shortage() {
                    self.due.ring();
                }
                return Err(fault);
            }
            join_all(
                garbage.into_iter().map(|(disk, garbage)| self.unlink(disk, garbage, deadline)).collect::<Vec<_>>(),
            )
            .await;
        }
        self.cx.members.measure().await;
        Ok(())
    }

    async fn unlink(&self, id: DiskId, mut garbage: Vec<Unlisted>, deadline: Option<Instant>) {
        let disk = self.cx.members.disk(id);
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
            self.files.lock().entry(id).or_default().append(&mut garbage);
            self.due.ring();
        }
    }
}
