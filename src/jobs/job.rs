//! The names of the scheduled jobs, and how one is woken.

use crate::disk::Outcome;
use crate::io::Bell;
use std::time::Duration;

/// What a step returns: how soon to take the next even if nothing wakes the job. `None` waits until something does.
pub type Again = Outcome<Option<Duration>>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Job {
    Keeper,
    Replicas,
    Recovery,
    Recopy,
    Mover,
    Merge,
    Scrub,
    Lookout,
}

impl Job {
    pub const ALL: [Job; 8] =
        [Job::Keeper, Job::Replicas, Job::Recovery, Job::Recopy, Job::Mover, Job::Merge, Job::Scrub, Job::Lookout];
}

/// A bell for each job. Ringing it has the job take a step.
#[derive(Default)]
pub struct Bells([Bell; Job::ALL.len()]);

impl Bells {
    pub fn ring(&self, job: Job) {
        self.0[job as usize].ring();
    }

    pub async fn heard(&self, job: Job) {
        self.0[job as usize].heard().await;
    }
}
