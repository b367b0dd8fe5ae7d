//! What every part of the store, and of the files above it, works with.

use super::memory::Memory;
use crate::disk::{Geometry, Members, Outcome};
use crate::events::{Kind, Level};
use crate::ids::DiskId;
use crate::io::{self, Bell, Latch, Workers};
use crate::meta::Meta;
use std::sync::Arc;
use std::time::Duration;

pub const BEHIND: &str = "lacks writes that it had taken, as an older image does; its copies are being verified";

pub struct Context {
    pub members: Arc<Members>,
    pub meta: Arc<Meta>,
    pub workers: Arc<Workers>,
    pub geometry: Geometry,
    pub memory: Arc<Memory>,
    /// Tells the chores and the jobs to end at their next chance.
    pub stopping: Arc<Latch>,
}

impl Context {
    pub fn new(members: Arc<Members>, meta: Arc<Meta>) -> Arc<Context> {
        let (workers, geometry) = (members.shared.workers.clone(), members.roster().chunk_size);
        Arc::new(Context { members, meta, workers, geometry, memory: Arc::default(), stopping: Arc::default() })
    }

    pub fn is_read_only(&self) -> bool {
        self.members.shared.read_only
    }

    /// Whether a disk's copies are doubtful, because it may be an older image of itself.
    pub fn is_behind(&self, disk: DiskId) -> bool {
        self.members.roster().member(disk).is_some_and(|member| member.behind)
    }

    /// Records that a disk is behind, which has all its copies verified.
    pub async fn doubt(&self, id: DiskId) -> Outcome {
        if self.is_behind(id) || self.is_read_only() {
            return Ok(());
        }
        self.members.disk(id).record(Level::Warning, Kind::Disk, BEHIND);
        self.members.change(|roster| roster.edit(id, |member| (member.behind, member.unswept) = (true, true))).await
    }

    pub(super) fn doubt_soon(self: &Arc<Self>, disk: DiskId) {
        let this = self.clone();
        self.workers.spawn(async move { _ = this.doubt(disk).await });
    }

    /// Does a chore of `owner`'s, `delay` after each ring of its bell. A failure is recorded where it happens.
    pub fn repeat<T: Send + Sync + 'static, F: Future<Output = ()> + Send>(
        &self,
        owner: &Arc<T>,
        bell: fn(&T) -> &Bell,
        delay: Duration,
        chore: impl Fn(Arc<T>) -> F + Send + 'static,
    ) {
        let (owner, stopping) = (owner.clone(), self.stopping.clone());
        self.workers.spawn(async move {
            while stopping.unless_set(async { (bell(&owner).heard().await, io::sleep(delay).await) }).await.is_some() {
                chore(owner.clone()).await;
            }
        });
    }
}
