//! `disk mark`, `offline`, `online` and `clear`: changing how a disk is used, while it stays in the pool.

use super::Error;
use super::lookup::member_at;
use crate::disk::{self, Condition, Member};
use crate::events::{Kind, Level};
use crate::jobs::subclusters::end_removal;
use crate::jobs::{CommandLock, Mover, Replicas, holdings};
use crate::pool::Pool;
use crate::report::Direction;
use crate::text::Text;
use std::sync::Arc;

pub struct Maintenance {
    pool: Arc<Pool>,
    commanding: Arc<CommandLock>,
    mover: Arc<Mover>,
    replicas: Arc<Replicas>,
}

impl Maintenance {
    pub(super) fn new(
        pool: Arc<Pool>,
        commanding: Arc<CommandLock>,
        mover: Arc<Mover>,
        replicas: Arc<Replicas>,
    ) -> Maintenance {
        Maintenance { pool, commanding, mover, replicas }
    }

    /// `Normal` also cancels a removal.
    pub async fn mark(&self, disk: &Text, mark: Direction) -> Result<(), Error> {
        let _commanding = self.commanding.lock().await;
        let member = member_at(&self.pool.members, disk).await?;
        if member.leaving && mark != Direction::Normal {
            return Err(Error::Leaving(member.path));
        }
        let change = self.pool.members.change(|roster| {
            roster.edit(member.id, |member| (member.mark, member.leaving, member.forced) = (mark, false, false));
            let vacancy = roster.vacancies.iter().position(|subcluster| *subcluster == member.subcluster);
            if let Some(vacancy) =
                vacancy.filter(|_| member.leaving && !self.pool.members.disk(member.id).condition().is_writable())
            {
                roster.vacancies.remove(vacancy);
            }
            end_removal(roster, member.id);
        });
        Ok(change.await?)
    }

    pub async fn offline(&self, disk: &Text) -> Result<(), Error> {
        let _commanding = self.commanding.lock().await;
        let (pool, member) = (&self.pool, member_at(&self.pool.members, disk).await?);
        pool.meta.admit().await?;
        let disk = pool.members.disk(member.id);
        let set_offline =
            |offline| pool.members.change(move |roster| roster.edit(member.id, |member| member.offline = offline));
        // This keeps new chunks off the disk, so that the count below of what only it holds stays true.
        set_offline(true).await?;
        let _ = disk.unless_hung(pool.files.publisher.sync_all()).await;
        let (_moving, _replicating) = (self.mover.lock().await, self.replicas.lock().await);
        let chunks: u64 = holdings::classes_only_on(pool, &[member.id]).iter().map(|(_, tally)| tally.chunks).sum();
        let hidden = match pool.meta.replicas()[..] {
            _ if chunks > 0 && disk.condition().is_reachable() => Some(format!("{chunks} chunks")),
            [(only, _)] if only == member.id => Some("the metadata".into()),
            _ => None,
        };
        if let Some(hidden) = hidden {
            set_offline(member.offline).await?;
            return Err(Error::WouldHide(member.path, hidden));
        }
        // So that an older image cannot come back in its place unnoticed.
        let _ = pool.store.clocks.advance().await;
        pool.meta.flush_all().await?;
        pool.meta.drop_replica(member.id).await?;
        disk.detach().await;
        disk.record(Level::Info, Kind::Disk, "is offline");
        Ok(set_offline(true).await?)
    }

    /// Forgets a disk's errors, and takes it back if they have made it damaged.
    pub async fn clear(&self, path: &Text) -> Result<(), Error> {
        let (pool, member) = (&self.pool, member_at(&self.pool.members, path).await?);
        pool.meta.admit().await?;
        let disk = pool.members.disk(member.id);
        if disk.is_damaged() && !member.offline {
            self.online(path).await?;
        }
        pool.members.change(|roster| roster.edit(member.id, Member::clear)).await?;
        disk.clear_errors();
        disk.record(Level::Info, Kind::Disk, "has had its errors cleared");
        pool.history.save_all();
        Ok(pool.meta.flush_all().await?)
    }

    /// Takes back a disk that is offline, missing or damaged, at the path where it is now.
    pub async fn online(&self, path: &Text) -> Result<(), Error> {
        let _commanding = self.commanding.lock().await;
        let (members, member) = (&self.pool.members, member_at(&self.pool.members, path).await?);
        self.pool.meta.admit().await?;
        let (disk, refuse) = (members.disk(member.id), |cause: String| Error::CannotReturn(path.clone(), cause));
        match disk.condition() {
            Condition::Good | Condition::Slow if !member.offline && !disk.is_unmounted() => return Ok(()),
            _ if disk.load() > 0 && !disk.condition().is_reachable() => {
                return Err(refuse("it has yet to answer old requests".into()));
            }
            _ => {}
        }
        let found = disk::probe(&members.shared, &members.host, &path.to_path())
            .await
            .map_err(|error| refuse(error.to_string()))?;
        if !found.is(&member, &members.roster()) {
            return Err(refuse("what is there is another disk, or was written apart from this pool".into()));
        }
        let _replicating = self.replicas.lock().await;
        if self.pool.meta.replicas().iter().all(|(id, _)| *id == member.id) {
            // The only replica is in use, and must stay open.
            disk.clear_damaged();
            disk.record(Level::Info, Kind::Disk, "is back");
            return Ok(members.change(|_| ()).await?);
        }
        self.pool.meta.drop_replica(member.id).await?;
        disk.detach().await;
        found.lock().await.map_err(|error| refuse(error.to_string()))?;
        let is_back = self.pool.store.take_back(&member, found).await?;
        is_back.then_some(()).ok_or_else(|| refuse("it has newer data than the mounted pool".into()))
    }
}
