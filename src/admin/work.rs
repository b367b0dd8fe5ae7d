//! `pause`, `resume` and `scrub`: the commands that steer background work.

use super::Error;
use crate::disk::Members;
use crate::jobs::{Mover, Scrub};
use crate::report::Verdict;
use std::sync::Arc;

pub struct WorkControl {
    members: Arc<Members>,
    mover: Arc<Mover>,
    scrub: Arc<Scrub>,
}

impl WorkControl {
    pub(super) fn new(members: Arc<Members>, mover: Arc<Mover>, scrub: Arc<Scrub>) -> WorkControl {
        WorkControl { members, mover, scrub }
    }

    /// Returns once the moves under way have stopped.
    pub async fn pause(&self) -> Result<(), Error> {
        self.members.change(|roster| roster.paused = true).await?;
        drop(self.mover.lock().await);
        Ok(())
    }

    pub async fn resume(&self) -> Result<(), Error> {
        Ok(self.members.change(|roster| roster.paused = false).await?)
    }

    /// Verifies everything now. The status shows its progress.
    pub async fn scrub(&self) -> Result<Verdict, Error> {
        Ok(self.scrub.verify_all(&|_, _| ()).await?)
    }
}
