//! Background work, and the commands that start it, steer it and report on it.
//!
//! Each job is a step that looks at the pool as it is and does what is due. What is due follows from the roster and
//! the metadata alone, so work goes on after a restart with no state of its own.

mod advice;
mod backlog;
mod board;
mod check;
mod create;
mod drives;
mod error;
mod extract;
mod forecast;
mod headroom;
mod holdings;
mod inquiry;
mod keeper;
mod layout;
mod lookout;
mod maintenance;
mod mover;
mod newcomer;
mod paths;
mod picker;
mod reassemble;
mod recopy;
mod recovery;
mod removal;
mod replicas;
mod run;
mod scrub;
mod seating;
mod settings;
mod status;

pub use create::{Blueprint, create};
pub use error::Error;
pub use extract::extract;
pub use newcomer::Candidate;

use crate::disk::{Fault, Outcome};
use crate::io::{self, Bell};
use crate::pool::Pool;
use parking_lot::Mutex;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

/// After a step fails, it is tried again this much later.
const RETRY: Duration = Duration::from_secs(5);

/// When to take the step again without news.
type Again = Outcome<Option<Duration>>;

pub struct Jobs {
    pub pool: Arc<Pool>,
    board: Mutex<board::Board>,
    lookout: Mutex<lookout::Lookout>,
    /// Held by a command that changes the set of disks, from its checks to its record.
    commanding: async_lock::Mutex<()>,
    /// Held for any change to the set of metadata replicas.
    replicating: async_lock::Mutex<()>,
    /// Held while chunks are being moved.
    moving: async_lock::Mutex<()>,
    scrubbing: async_lock::Mutex<()>,
    /// Scrubs that the operator is waiting for. The background one gives way to them.
    scrubs_asked: AtomicUsize,
    /// Each job holds this for reading during a step, so that shutdown can wait for them all.
    stepping: async_lock::RwLock<()>,
    /// A change to some directory's copies may not have reached every file.
    recopy_due: AtomicBool,
    bells: [Bell; Job::ALL.len()],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Job {
    Keeper,
    Replicas,
    Recovery,
    Recopy,
    Mover,
    Scrub,
    Lookout,
}

impl Job {
    const ALL: [Job; 7] =
        [Job::Keeper, Job::Replicas, Job::Recovery, Job::Recopy, Job::Mover, Job::Scrub, Job::Lookout];
}

impl Jobs {
    pub fn new(pool: Arc<Pool>) -> Arc<Jobs> {
        let (commanding, replicating, moving, scrubbing, scrubs_asked, stepping, bells) = Default::default();
        let recopy_due = AtomicBool::new(!pool.is_read_only());
        Arc::new(Jobs {
            board: Mutex::new(board::Board::new(pool.members.shared.events.clone())),
            lookout: Mutex::new(lookout::Lookout::new(pool.damaged_files())),
            pool,
            commanding,
            replicating,
            moving,
            scrubbing,
            scrubs_asked,
            stepping,
            recopy_due,
            bells,
        })
    }

    /// Has all work run by itself from now on.
    pub fn start(self: &Arc<Self>) {
        self.pool.start_upkeep();
        if self.pool.is_read_only() {
            return;
        }
        let jobs = self.clone();
        self.pool.workers.spawn(async move {
            while jobs.pool.stopping.unless_set(jobs.pool.members.shared.news.heard()).await.is_some() {
                jobs.bells.iter().for_each(Bell::ring);
            }
        });
        for job in Job::ALL {
            self.pool.workers.spawn(self.clone().repeat(job));
        }
    }

    async fn repeat(self: Arc<Self>, job: Job) {
        loop {
            let stepping = self.stepping.read().await;
            if self.pool.stopping.is_set() {
                return;
            }
            let again = self.step(job).await;
            drop(stepping);
            let news = self.bells[job as usize].heard();
            let wait = async {
                match again {
                    Ok(None) => news.await,
                    Ok(Some(rest)) => drop(io::within(rest, news).await),
                    Err(fault) => {
                        log::debug!("{job:?} failed, and will be tried again: {fault}");
                        io::sleep(RETRY).await;
                    }
                }
            };
            self.pool.stopping.unless_set(wait).await;
        }
    }

    async fn step(self: &Arc<Self>, job: Job) -> Again {
        let again = match job {
            Job::Keeper => self.keep_roster().await,
            Job::Replicas => self.keep_replicas().await,
            Job::Lookout => self.look_out().await,
            // Even when paused, it must find out whether it has work.
            Job::Recopy => self.recopy().await,
            _ if self.pool.members.roster().paused => Ok(None),
            Job::Recovery => self.recover().await,
            Job::Mover => self.move_chunks().await,
            Job::Scrub => self.scrub_what_is_due().await,
        };
        match again {
            // A disk that is out is no failure of the job: the grace period deals with it.
            Ok(_) | Err(Fault::Hung | Fault::Absent) => self.board.lock().forget_failures(job),
            Err(fault) => {
                let situation = self.situation();
                self.board.lock().note_failure(job, fault, situation);
            }
        }
        again
    }

    /// For a pool whose jobs were not started: does all that is due, here and now. A job that fails stops no other.
    pub async fn catch_up(self: &Arc<Self>) -> Outcome {
        let mut outcome = Ok(());
        self.board.lock().retry_at = None;
        for job in Job::ALL {
            outcome = outcome.and(self.step(job).await.map(drop));
        }
        outcome
    }

    /// Ends the jobs, and closes the pool.
    pub async fn close(&self) -> Outcome {
        self.pool.stopping.set();
        io::within_running(self.pool.members.shared.settings().timeout, self.stepping.write()).await;
        self.tell_of_damage().await;
        self.pool.close().await
    }
}
