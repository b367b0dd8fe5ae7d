//! Merging the slots that snapshots have scattered.

use super::job::Again;
use crate::file::COOLING;
use crate::pool::Pool;
use std::time::Duration;

pub(super) async fn step(pool: &Pool) -> Again {
    if pool.files.scattered.due_in() == Some(Duration::ZERO)
        && let Err(fault) = pool.files.merger.merge_all(COOLING).await
    {
        // Nothing is at risk, so it waits for the next snapshot and lets the drives rest.
        log::debug!("some slots were not merged: {fault}");
    }
    Ok(pool.files.scattered.due_in())
}
