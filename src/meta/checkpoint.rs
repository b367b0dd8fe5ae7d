//! Deciding when a checkpoint is due, and seeing it through past stores that are damaged.

use super::commit::{Committer, Progress};
use super::rebuild::Builder;
use super::state::Live;
use crate::disk::{Fault, Members, Outcome};
use parking_lot::Mutex;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

pub(super) struct Checkpointer {
    members: Arc<Members>,
    live: Arc<Mutex<Live>>,
    committer: Arc<Committer>,
    builder: Arc<Builder>,
    /// One is under way in the background.
    has_started: AtomicBool,
}

impl Checkpointer {
    pub fn new(
        members: &Arc<Members>,
        live: &Arc<Mutex<Live>>,
        committer: &Arc<Committer>,
        builder: &Arc<Builder>,
    ) -> Arc<Self> {
        Arc::new(Self {
            members: members.clone(),
            live: live.clone(),
            committer: committer.clone(),
            builder: builder.clone(),
            has_started: false.into(),
        })
    }

    /// Starts a checkpoint if one is due, and waits for it if the overlay is twice that size.
    pub async fn admit(self: &Arc<Self>) -> Outcome {
        if self.members.shared.read_only {
            return Err(Fault::ReadOnly);
        }
        let (volume, limit) = {
            let live = self.live.lock();
            (live.broken.map_or(Ok(live.overlay.volume), Err)?, self.committer.checkpoint_volume())
        };
        if volume > 2 * limit {
            return Box::pin(self.checkpoint_above(limit)).await;
        }
        if volume > limit && !self.live.lock().stores_are_full && !self.has_started.swap(true, SeqCst) {
            let checkpointer = self.clone();
            self.members.shared.workers.spawn(async move {
                let _ = checkpointer.checkpoint_above(limit).await;
                checkpointer.has_started.store(false, SeqCst);
            });
        }
        Ok(())
    }

    /// Finishes the checkpoint before, if that failed, and then makes one if the overlay is larger than `volume`.
    pub async fn checkpoint_above(&self, mut volume: usize) -> Outcome {
        loop {
            match self.committer.try_checkpoint(&mut volume).await? {
                Progress::NothingDue => return Ok(()),
                Progress::Applied => {}
                Progress::Stuck => Box::pin(self.builder.unstick()).await?,
            }
        }
    }
}
