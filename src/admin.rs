//! The operator's commands and reports for an open pool, with one type for each group of them.

// Commands and reports.
mod create;
mod events;
mod inquiry;
mod layout;
mod maintenance;
mod settings;
mod snapshots;
mod status;
mod work;

// What they share.
mod drives;
mod error;
mod forecast;
mod grouping;
mod lookup;
mod newcomer;

pub use create::{Blueprint, create};
pub use error::Error;
pub use events::EventFeed;
pub use inquiry::Inquiry;
pub use layout::Layout;
pub use maintenance::Maintenance;
pub use newcomer::Candidate;
pub use settings::Configuration;
pub use snapshots::SnapshotControl;
pub use status::StatusReport;
pub use work::WorkControl;

use crate::jobs::Jobs;

/// Gives each group of commands the jobs that it needs.
pub struct Admin {
    pub status: StatusReport,
    pub events: EventFeed,
    pub inquiry: Inquiry,
    pub layout: Layout,
    pub maintenance: Maintenance,
    pub settings: Configuration,
    pub work: WorkControl,
}

impl Admin {
    pub fn new(jobs: &Jobs) -> Admin {
        let Jobs { pool, board, commanding, backlog, health, replicas, recopy, mover, scrub, lookout, .. } = jobs;
        Admin {
            status: StatusReport::new(pool.clone(), board.clone(), backlog.clone(), health.clone()),
            events: EventFeed::new(pool.clone(), lookout.clone()),
            inquiry: Inquiry::new(pool.clone()),
            layout: Layout::new(pool.clone(), commanding.clone()),
            maintenance: Maintenance::new(pool.clone(), commanding.clone(), mover.clone(), replicas.clone()),
            settings: Configuration::new(pool.clone(), commanding.clone(), recopy.clone()),
            work: WorkControl::new(pool.members.clone(), mover.clone(), scrub.clone()),
        }
    }
}
