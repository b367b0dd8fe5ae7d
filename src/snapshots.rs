//! Taking, deleting and restoring snapshots of the whole pool, one command at a time. `file` keeps what they see.

mod error;
mod name;
mod schedule;
mod scheduler;

pub use error::Error;
pub use schedule::Schedule;
pub use scheduler::{Scheduler, expired};

use crate::disk::{Feature, Outcome};
use crate::events::{Event, Kind};
use crate::file::{SNAPSHOT_FOLDERS, would_free};
use crate::fs::{Closed, Fs, Restore, Stale, Totals};
use crate::ids::{Epoch, Ino};
use crate::meta::{Origin, Snapshot};
use crate::pool::Pool;
use crate::text::Text;
use bytes::Bytes;
use futures_util::future::BoxFuture;
use rustix::io::Errno;
use std::collections::BTreeSet;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime};

pub const MOST_SNAPSHOTS: usize = 4096;
const UNDO_PREFIX: &str = "before-restore-";

/// The kernel's cache of a mounted pool, which knows nothing of changes that do not come through it.
pub trait Kernel: Send + Sync {
    /// Returns once the pages that were dirtied through mappings have been written to the pool.
    fn write_back(&self) -> BoxFuture<'_, ()>;
    /// From now until the end of the next [`Kernel::forget`], a name that it has cached may mean another inode.
    fn doubt_names(&self);
    fn forget(&self, stale: Stale) -> BoxFuture<'_, ()>;
}

#[derive(Debug)]
pub struct Restored {
    /// The snapshot that was taken first. `None` in a dry run.
    pub undo: Option<Snapshot>,
    /// Names that were put back or replaced, and the sizes of their files.
    pub restored: u64,
    pub bytes: u64,
    pub removed: u64,
}

/// What to tell of a pool that was opened without [`Snapshots::resume`], if that has left something undone.
pub fn describe_unfinished_restore(pool: &Pool) -> Option<String> {
    let name = Text::from_bytes(&pool.files.snapshots.being_restored()?.name);
    Some(format!(
        "A restore from snapshot {name} was cut short, so some files are as it has them and some are not. The next \
         writable mount finishes it. The latest snapshot has the files as they were before."
    ))
}

pub struct Snapshots {
    fs: Arc<Fs>,
    pool: Arc<Pool>,
    kernel: OnceLock<Arc<dyn Kernel>>,
    /// Held for a whole command. It comes before the gate.
    changing: async_lock::Mutex<()>,
}

impl Snapshots {
    pub fn new(fs: Arc<Fs>) -> Arc<Snapshots> {
        Arc::new(Snapshots { pool: fs.pool.clone(), fs, kernel: OnceLock::new(), changing: Default::default() })
    }

    pub fn connect(&self, kernel: Arc<dyn Kernel>) {
        self.kernel.get_or_init(|| kernel);
    }

    /// With no name, it is named after the time. It is durable when this returns.
    pub async fn create(&self, name: Option<&[u8]>, origin: Origin) -> Result<Snapshot, Error> {
        let _changing = self.changing.lock().await;
        let name = name.map_or_else(|| self.name_by_time(""), <[u8]>::to_vec);
        let closed = self.prepare(&name).await?;
        let snapshot = self.pool.files.snapshots.add(&mut self.pool.meta.begin(), &name, origin);
        drop(closed);
        self.announce(&snapshot, Stale::default()).await?;
        Ok(snapshot)
    }

    fn name_by_time(&self, prefix: &str) -> Vec<u8> {
        name::by_time(prefix, SystemTime::now(), |name| self.pool.files.snapshots.named(name).is_some())
    }

    /// Does all that can refuse a snapshot.
    async fn prepare(&self, name: &[u8]) -> Result<Closed<'_>, Error> {
        let (pool, catalog) = (&self.pool, &self.pool.files.snapshots);
        name::require_valid(name)?;
        pool.meta.admit().await?;
        match () {
            _ if catalog.named(name).is_some() => return Err(Error::Taken(Text::from_bytes(name))),
            _ if catalog.count() >= MOST_SNAPSHOTS => return Err(Error::TooMany),
            _ if pool.meta.begin().timeline().now() >= Epoch::LAST => return Err(Error::NoNumber),
            _ => pool.files.room.require_metadata_room().await?,
        }
        pool.members.start_using(&[Feature::Clones, Feature::Snapshots]).await?;
        if let Some(kernel) = self.kernel.get() {
            kernel.write_back().await;
        }
        Ok(self.fs.gate.close(pool).await?)
    }

    /// Makes a new snapshot durable and visible. The gate must be open, since the kernel waits for the requests behind it.
    async fn announce(&self, snapshot: &Snapshot, mut stale: Stale) -> Outcome {
        let flushed = self.pool.meta.flush_all().await;
        self.pool.files.scattered.look_again_in(Duration::ZERO);
        if snapshot.number == Epoch(1) {
            stale.names.extend(SNAPSHOT_FOLDERS.map(|folder| (Ino::ROOT, Bytes::from(folder))));
        }
        self.forget(std::slice::from_ref(snapshot), stale).await;
        flushed
    }

    async fn forget(&self, snapshots: &[Snapshot], mut stale: Stale) {
        stale.names.extend(snapshots.iter().map(|snapshot| (Ino::SNAPSHOTS, snapshot.name.clone())));
        stale.inodes.push(Ino::SNAPSHOTS);
        if let Some(kernel) = self.kernel.get() {
            kernel.forget(stale).await;
        }
    }

    fn named(&self, name: &[u8]) -> Result<Snapshot, Error> {
        self.pool.files.snapshots.named(name).ok_or_else(|| Error::Unknown(Text::from_bytes(name)))
    }

    /// Each once, however often it is named.
    fn all_named(&self, names: &[Bytes]) -> Result<(Vec<Snapshot>, Vec<Epoch>), Error> {
        let snapshots: Vec<_> =
            BTreeSet::from_iter(names).into_iter().map(|name| self.named(name)).collect::<Result<_, _>>()?;
        let numbers = snapshots.iter().map(|snapshot| snapshot.number).collect();
        Ok((snapshots, numbers))
    }

    /// Deletes all of them or none, durably. Their space comes back in the background.
    pub async fn delete(&self, names: &[Bytes]) -> Result<(), Error> {
        let _changing = self.changing.lock().await;
        if self.pool.is_read_only() {
            return Err(Error::ReadOnly);
        }
        let (snapshots, numbers) = self.all_named(names)?;
        self.pool.files.snapshots.delete(&numbers).await?;
        self.pool.store.garbage.expect_freeing();
        self.pool.store.garbage.due.ring();
        self.forget(&snapshots, Stale::default()).await;
        Ok(())
    }

    /// The bytes that deleting them would give back, one copy counted.
    pub async fn would_free(&self, names: &[Bytes]) -> Result<u64, Error> {
        let (_, numbers) = self.all_named(names)?;
        if !self.pool.is_read_only() {
            // Blocks pass to snapshots as the writes that replace them are published, and as deleted files are freed.
            let _ = (self.pool.files.publisher.publish_all().await, self.pool.files.reclaimer.reclaim(None).await);
        }
        Ok(would_free(&self.pool.meta, &numbers).await?)
    }

    /// Makes a path, given as names below the root, as a snapshot has it. All other changes wait meanwhile.
    pub async fn restore(&self, name: &[u8], path: &[Bytes], dry_run: bool) -> Result<Restored, Error> {
        let _changing = self.changing.lock().await;
        let snapshot = self.named(name)?;
        let (number, shown) = (snapshot.number, Text::from_bytes(&[&b"/"[..], &path.join(&b'/')].concat()));
        let refuse = |errno| match errno {
            Errno::NOENT | Errno::NAMETOOLONG => Error::UnknownPath(Text::from_bytes(name), shown.clone()),
            Errno::NOTDIR => Error::Blocked(shown.clone()),
            _ => Error::Fault(crate::disk::Fault::System(errno)),
        };
        Restore::require_path(&self.fs, &snapshot, path).await.map_err(refuse)?;
        let report = |undo, Totals { restored, bytes, removed }| Restored { undo, restored, bytes, removed };
        if dry_run {
            let mut restore = Restore::new(&self.fs, None);
            return restore.run(number, path).await.map(|()| report(None, restore.totals)).map_err(refuse);
        }

        let undo = self.name_by_time(UNDO_PREFIX);
        let closed = self.prepare(&undo).await?;
        let undo = {
            let (mut batch, catalog) = (self.pool.meta.begin(), &self.pool.files.snapshots);
            catalog.set_restoring(&mut batch, number, Some(path.to_vec()));
            catalog.add(&mut batch, &undo, Origin::Restore)
        };
        self.kernel.get().inspect(|kernel| kernel.doubt_names());
        let (outcome, stale) = self.carry_out(&closed, number, path).await;
        drop(closed);
        let (announced, undo_name) = (self.announce(&undo, stale).await, Text::from_bytes(&undo.name));
        let totals = outcome.map_err(|cause| match self.pool.stopping.is_set() {
            true => Error::Interrupted,
            false => Error::Unfinished { cause, undo: undo_name.clone() },
        })?;
        announced?;
        let message = format!("{shown} was restored from snapshot {}; {undo_name} undoes that", Text::from_bytes(name));
        self.pool.members.shared.events.record(Event::info(Kind::Pool, message));
        Ok(report(Some(undo), totals))
    }

    /// Unless the pool is closing, the restore is over afterwards. It must not resume once users have made changes.
    async fn carry_out(&self, closed: &Closed<'_>, number: Epoch, path: &[Bytes]) -> (Result<Totals, Errno>, Stale) {
        let mut restore = Restore::new(&self.fs, Some(closed));
        let outcome = restore.run(number, path).await;
        if outcome.is_ok() || !self.pool.stopping.is_set() {
            self.pool.files.snapshots.set_restoring(&mut self.pool.meta.begin(), number, None);
        }
        (outcome.map(|()| restore.totals), restore.stale)
    }

    /// Finishes a restore that a crash or an unmount cut short. It comes before the pool is used.
    pub async fn resume(&self) {
        let _changing = self.changing.lock().await;
        if let Some(snapshot) = self.pool.files.snapshots.being_restored().filter(|_| !self.pool.is_read_only()) {
            let path = snapshot.restoring.unwrap_or_default();
            let finish = async {
                let closed = self.fs.gate.close(&self.pool).await?;
                self.carry_out(&closed, snapshot.number, &path).await.0?;
                Ok::<_, Errno>(self.pool.meta.flush_all().await?)
            };
            let what = format!("the restore from snapshot {} was cut short", Text::from_bytes(&snapshot.name));
            self.pool.members.shared.events.record(match finish.await {
                Ok(()) => Event::info(Kind::Recovery, format!("{what}, and has been finished")),
                Err(cause) => {
                    self.pool.files.snapshots.set_restoring(&mut self.pool.meta.begin(), snapshot.number, None);
                    Event::error(Kind::Recovery, format!("{what}, and cannot be finished: {cause}; run it again"))
                }
            });
        }
    }
}
