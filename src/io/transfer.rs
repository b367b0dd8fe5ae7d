//! One read or write, on its way through the worker pool.

use super::{Buffer, Handle, Pieces, Priority};
use std::io;
use std::sync::Arc;

pub enum Payload {
    Read(Buffer),
    /// Block-aligned pieces, written back to back.
    Write(Pieces),
}

impl Payload {
    pub fn bytes(&self) -> usize {
        match self {
            Payload::Read(buffer) => buffer.len(),
            Payload::Write(pieces) => pieces.len(),
        }
    }
}

pub struct Transfer {
    pub handle: Arc<dyn Handle>,
    pub offset: u64,
    pub payload: Payload,
    pub priority: Priority,
    /// Called once, on a pool thread. It must not block.
    pub done: Box<dyn FnOnce(io::Result<Payload>) + Send>,
}

impl Transfer {
    /// Does it with plain calls, on this thread.
    pub(super) fn perform(mut self) {
        let outcome = match &mut self.payload {
            Payload::Read(buffer) => self.handle.read(buffer, self.offset),
            Payload::Write(pieces) => self.handle.write(&mut pieces.slices(), self.offset),
        };
        self.finish(outcome);
    }

    pub(super) fn finish(self, outcome: io::Result<()>) {
        (self.done)(outcome.map(|()| self.payload));
    }
}
