//! `disk add`, `remove`, `replace` and `group`, and `rebalance`: the commands that change where chunks belong.

mod draft;

use super::lookup::member_at;
use super::{Candidate, Error};
use crate::jobs::CommandLock;
use crate::jobs::planning::allows_levelling;
use crate::pool::Pool;
use crate::report::Change;
use crate::text::Text;
use draft::Draft;
use std::sync::Arc;

pub struct Layout {
    pool: Arc<Pool>,
    commanding: Arc<CommandLock>,
}

impl Layout {
    pub(super) fn new(pool: Arc<Pool>, commanding: Arc<CommandLock>) -> Layout {
        Layout { pool, commanding }
    }

    pub async fn add(&self, disks: &[Candidate], size: Option<u64>, dry_run: bool) -> Result<Change, Error> {
        let commanding = self.commanding.lock().await;
        let mut draft = Draft::new(&self.pool, &commanding, dry_run).await?;
        draft.add(disks, size, None).await?;
        draft.commit().await
    }

    pub async fn remove(&self, disks: &[Text], force: bool, dry_run: bool) -> Result<Change, Error> {
        let commanding = self.commanding.lock().await;
        let mut leaving = Vec::new();
        for disk in disks {
            match member_at(&self.pool.members, disk).await?.id {
                id if leaving.contains(&id) => return Err(Error::NamedTwice(disk.clone())),
                id => leaving.push(id),
            }
        }
        let mut draft = Draft::new(&self.pool, &commanding, dry_run).await?;
        draft.remove(leaving, force).await?;
        draft.commit().await
    }

    pub async fn replace(
        &self,
        old: &Text,
        new: Candidate,
        size: Option<u64>,
        force: bool,
        dry_run: bool,
    ) -> Result<Change, Error> {
        let commanding = self.commanding.lock().await;
        let old = member_at(&self.pool.members, old).await?;
        let mut draft = Draft::new(&self.pool, &commanding, dry_run).await?;
        let new = Candidate { group: new.group.or(old.group), ..new };
        draft.add(&[new], size, Some(old.id)).await?;
        draft.remove(vec![old.id], force).await?;
        draft.commit().await
    }

    pub async fn rebalance(&self, dry_run: bool) -> Result<Change, Error> {
        if !allows_levelling(&self.pool.members.shared.settings()) {
            return Err(Error::RebalancingOff);
        }
        let commanding = self.commanding.lock().await;
        Draft::new(&self.pool, &commanding, dry_run).await?.commit().await
    }

    pub async fn regroup(&self, disk: &Text, group: Text) -> Result<(), Error> {
        let commanding = self.commanding.lock().await;
        let member = member_at(&self.pool.members, disk).await?;
        let mut draft = Draft::new(&self.pool, &commanding, false).await?;
        draft.regroup(&member, group).await?;
        draft.commit().await.map(drop)
    }
}
