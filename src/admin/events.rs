//! `events`: the pool's history.

use crate::events::Event;
use crate::jobs::Lookout;
use crate::pool::Pool;
use std::sync::Arc;
use std::time::Duration;

pub struct EventFeed {
    pool: Arc<Pool>,
    lookout: Arc<Lookout>,
}

impl EventFeed {
    pub(super) fn new(pool: Arc<Pool>, lookout: Arc<Lookout>) -> EventFeed {
        EventFeed { pool, lookout }
    }

    /// The events after number `after`. If there are none, it waits up to `timeout` for one.
    pub async fn after(&self, after: u64, timeout: Duration) -> Vec<Event> {
        self.lookout.inspect_disks().await;
        self.lookout.report_new_damage().await;
        self.pool.history.after(after, timeout).await
    }
}
