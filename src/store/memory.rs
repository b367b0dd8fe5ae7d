//! The budget for data that applications have written and the disks do not have yet.

use crate::io::Buffer;
use bytes::Bytes;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock};

#[derive(Default)]
pub struct Memory {
    used: AtomicUsize,
    /// The part of `used` that is on its way to the disks.
    leaving: AtomicUsize,
    /// The part of `used` that small files hold. No disk has been asked for room for it.
    small: AtomicUsize,
    freed: event_listener::Event,
    /// Has small files stored, which only the layer above can do.
    spill_small: OnceLock<Box<dyn Fn() + Send + Sync>>,
}

/// A share of the budget, given back on drop.
pub struct Charge {
    memory: Arc<Memory>,
    bytes: usize,
    is_small: bool,
}

impl Memory {
    pub fn used(&self) -> usize {
        self.used.load(SeqCst)
    }

    pub fn small(&self) -> usize {
        self.small.load(SeqCst)
    }

    /// Fires whenever memory is given back.
    pub fn freed(&self) -> &event_listener::Event {
        &self.freed
    }

    pub fn spill_small_with(&self, spill: impl Fn() + Send + Sync + 'static) {
        self.spill_small.get_or_init(|| Box::new(spill));
    }

    pub(super) fn spill_small(&self) {
        self.spill_small.get().inspect(|spill| spill());
    }

    /// Counts `bytes` as on their way to the disks for as long as `write` runs.
    pub(super) async fn while_leaving<T>(&self, bytes: usize, write: impl Future<Output = T>) -> T {
        self.leaving.fetch_add(bytes, SeqCst);
        let outcome = write.await;
        self.leaving.fetch_sub(bytes, SeqCst);
        outcome
    }

    /// What nothing is writing out yet.
    pub fn waiting(&self) -> usize {
        self.used().saturating_sub(self.leaving.load(SeqCst))
    }

    pub fn charge(self: &Arc<Self>, bytes: usize, is_small: bool) -> Charge {
        self.used.fetch_add(bytes, SeqCst);
        self.small.fetch_add(if is_small { bytes } else { 0 }, SeqCst);
        Charge { memory: self.clone(), bytes, is_small }
    }

    /// Charges for a buffer until the last slice of it drops.
    pub fn hold(self: &Arc<Self>, buffer: Buffer, bytes: usize) -> Bytes {
        struct Charged(Buffer, #[expect(dead_code, reason = "kept for its drop")] Charge);
        impl AsRef<[u8]> for Charged {
            fn as_ref(&self) -> &[u8] {
                &self.0
            }
        }
        Bytes::from_owner(Charged(buffer, self.charge(bytes, false)))
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.memory.used.fetch_sub(self.bytes, SeqCst);
        self.memory.small.fetch_sub(if self.is_small { self.bytes } else { 0 }, SeqCst);
        self.memory.freed.notify(usize::MAX);
    }
}
