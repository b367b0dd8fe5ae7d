//! Background work: one type for each job, and the scheduler that runs them.
//!
//! Each job has a step that looks at the pool as it is and does what is due. What is due follows from the roster and
//! the metadata alone, so work goes on after a restart with no state of its own.
//!
//! The locks that are held across a wait are taken in this order: `stepping`, `scrubbing`, `commanding`, `moving`,
//! `replicating`, and then any lock of the pool. Every other lock here guards one type's private state, is never held
//! across a wait, and has no other lock of this module taken under it.

// The jobs.
mod lookout;
mod merge;
mod mover;
mod recopy;
mod recovery;
mod removal;
mod replicas;
mod roster_keeper;
mod scrub;

// What they share.
mod board;
mod command_lock;
mod error;
mod job;
pub mod planning;
mod situation;
pub mod subclusters;

// Questions about the pool, which commands ask too.
mod backlog;
mod health;
pub mod holdings;
pub mod paths;

pub use backlog::Backlog;
pub use board::Board;
pub use command_lock::{CommandLock, Commanding};
pub use error::Error;
pub use health::{Assessment, ChunkCounts, HealthCheck, has_lost_files, is_out, metadata_failure};
pub use lookout::Lookout;
pub use mover::Mover;
pub use recopy::Recopy;
pub use replicas::{Replicas, describe_damaged_replica};
pub use scrub::Scrub;

use crate::disk::{Fault, Outcome};
use crate::io;
use crate::pool::Pool;
use async_lock::RwLock;
use job::{Again, Bells, Job};
use recovery::Recovery;
use removal::Removal;
use roster_keeper::RosterKeeper;
use situation::Situation;
use std::sync::Arc;
use std::time::Duration;

/// After a step fails, it is tried again this much later.
const RETRY: Duration = Duration::from_secs(5);

/// Connects the jobs of one pool, and decides when each takes a step.
pub struct Jobs {
    pub pool: Arc<Pool>,
    pub board: Arc<Board>,
    pub commanding: Arc<CommandLock>,
    pub backlog: Arc<Backlog>,
    pub health: Arc<HealthCheck>,
    pub replicas: Arc<Replicas>,
    pub recopy: Arc<Recopy>,
    pub mover: Arc<Mover>,
    pub scrub: Arc<Scrub>,
    pub lookout: Arc<Lookout>,
    keeper: RosterKeeper,
    recovery: Arc<Recovery>,
    /// Each job holds this for reading during a step, so that shutdown can wait for them all.
    stepping: Arc<RwLock<()>>,
    bells: Arc<Bells>,
}

impl Jobs {
    pub fn new(pool: Arc<Pool>) -> Arc<Jobs> {
        let (commanding, stepping, bells): (Arc<CommandLock>, Arc<RwLock<()>>, Arc<Bells>) = Default::default();
        let board = Arc::new(Board::new(pool.members.shared.events.clone()));
        let lookout = Arc::new(Lookout::new(pool.clone()));
        let replicas = Arc::new(Replicas::new(pool.clone()));
        let recovery = Arc::new(Recovery::new(pool.clone()));
        let removal = Arc::new(Removal::new(pool.clone(), commanding.clone()));
        let mover = Arc::new(Mover::new(pool.clone(), board.clone(), removal.clone()));
        let recopy = Arc::new(Recopy::new(pool.clone(), mover.clone(), bells.clone()));
        let scrub = Scrub::new(pool.clone(), board.clone(), replicas.clone(), lookout.clone(), stepping.clone());
        let backlog =
            Backlog::new(pool.clone(), board.clone(), recovery.clone(), replicas.clone(), recopy.clone(), removal);
        Arc::new(Jobs {
            keeper: RosterKeeper::new(pool.clone(), board.clone(), commanding.clone(), bells.clone()),
            health: Arc::new(HealthCheck::new(pool.clone(), replicas.clone(), lookout.clone())),
            backlog: Arc::new(backlog),
            scrub: Arc::new(scrub),
            pool,
            board,
            commanding,
            replicas,
            recopy,
            mover,
            lookout,
            recovery,
            stepping,
            bells,
        })
    }

    /// Has all work run by itself from now on.
    pub fn start(self: &Arc<Self>) {
        self.pool.start_upkeep();
        if self.pool.is_read_only() {
            return;
        }
        let (pool, bells) = (self.pool.clone(), self.bells.clone());
        self.pool.workers.spawn(async move {
            while pool.stopping.unless_set(pool.members.shared.news.heard()).await.is_some() {
                Job::ALL.into_iter().for_each(|job| bells.ring(job));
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
            let news = self.bells.heard(job);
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

    async fn step(&self, job: Job) -> Again {
        let again = match job {
            Job::Keeper => self.keeper.step().await,
            Job::Replicas => self.replicas.step().await,
            Job::Lookout => self.lookout.step().await,
            // Even when paused, it must find out whether it has work.
            Job::Recopy => self.recopy.step().await,
            _ if self.pool.members.roster().paused => Ok(None),
            Job::Recovery => self.recovery.step().await,
            Job::Mover => self.mover.step().await,
            Job::Merge => merge::step(&self.pool).await,
            Job::Scrub => self.scrub.step().await,
        };
        match again {
            // A disk that is out is no failure of the job: the grace period deals with it.
            Ok(_) | Err(Fault::Hung | Fault::Absent) => self.board.forget_failures(job),
            // Nor is being told to stop, or having to keep the last replica until another disk is there.
            Err(Fault::Cancelled | Fault::Stopping | Fault::LastReplica) => self.board.forget_failures(job),
            Err(fault) => self.board.note_failure(job, fault, Situation::of(&self.pool)),
        }
        again
    }

    /// For a pool whose jobs were not started: does all that is due, here and now. A job that fails stops no other.
    pub async fn catch_up(&self) -> Outcome {
        let mut outcome = Ok(());
        self.mover.cancel_retry_delay();
        for job in Job::ALL {
            outcome = outcome.and(self.step(job).await.map(drop));
        }
        outcome
    }

    /// Ends the jobs, and closes the pool.
    pub async fn close(&self) -> Outcome {
        self.pool.stopping.set();
        io::within_running(self.pool.members.shared.settings().timeout, self.stepping.write()).await;
        self.lookout.report_new_damage().await;
        self.pool.close().await
    }
}
