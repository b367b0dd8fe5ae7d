//! The budget for data that applications have written and the disks do not have yet.

use crate::io::Buffer;
use bytes::Bytes;
use event_listener::Event;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

#[derive(Default)]
pub struct Memory {
    used: AtomicUsize,
    /// The part of `used` that is on its way to the disks.
    pub leaving: AtomicUsize,
    /// The part of `used` that small files hold. No disk has been asked for room for it.
    pub small: AtomicUsize,
    pub freed: Event,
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
