//! Joins the layers into one running pool, and hands each command to the one that answers it.

use super::mounts::{self, Table};
use super::protocol::{Request, Response};
use crate::admin::{self, Admin, Blueprint, Candidate, SnapshotControl};
use crate::disk::{DiscoveryError, Fault};
use crate::events::{Event, Kind};
use crate::fs::Fs;
use crate::fuse::{Mount, MountOptions};
use crate::io::{self, Backend, Host, RealHost, Workers};
use crate::jobs::Jobs;
use crate::pool::Pool;
use crate::report::{Extraction, IoMode, Status, Verdict};
use crate::rescue;
use crate::snapshots::{Scheduler, Snapshots};
use crate::store::{Access, OpenError};
use crate::text::Text;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

pub use crate::io::panic_is_contained;

/// How long a request for events may wait. Each one also has the disks looked at, and shows that the client lives.
const EVENT_WAIT: Duration = Duration::from_secs(2);
const SYNC_UNHEARD: &str = "`sync` and `umount` cannot wait for a pool that was mounted without root or without loop \
    devices, so it starts writing everything back within 100 ms of each pause; `keelfs sync POOL` waits.";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Open(#[from] OpenError),
    #[error(transparent)]
    Refused(#[from] admin::Error),
    #[error(transparent)]
    Rescue(#[from] rescue::Error),
    #[error("cannot mount on {0}: {1}; FUSE needs /dev/fuse, and fusermount3 for users other than root")]
    Mount(Text, std::io::Error),
    #[error("not everything could be made durable: {0}; run `keelfs check` once the disks are mended")]
    Close(Fault),
}

impl Error {
    /// Whether the pool could not be opened because another daemon has its disks.
    pub fn is_in_use(&self) -> bool {
        matches!(self, Error::Open(OpenError::Discovery(DiscoveryError::InUse(_))))
    }
}

pub struct MountPlan {
    pub source: Vec<PathBuf>,
    pub mountpoint: PathBuf,
    pub degraded: bool,
    pub io: IoMode,
    pub options: MountOptions,
}

fn start_io(io: IoMode) -> (Arc<Workers>, Arc<dyn Host>) {
    // A pool works within 1,024 open files, and a wide one works better with more.
    let files = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files });
    let mountpoints = || Table::read().map(|table| table.on_block_devices()).unwrap_or_default();
    (Workers::start(Backend::Threads(io)), Arc::new(RealHost::from_environment(mountpoints)))
}

/// Only the daemon knows the mount table, which is what tells a pool from a disk.
fn require_outside_pools(disks: &[Candidate]) -> Result<(), admin::Error> {
    let is_inside =
        |disk: &&Candidate| Table::read().is_ok_and(|table| table.pool_holding(&disk.path.to_path()).is_some());
    disks.iter().find(is_inside).map_or(Ok(()), |disk| Err(admin::Error::InsidePool(disk.path.clone())))
}

fn open(source: &[PathBuf], access: Access, io: IoMode) -> Result<Arc<Jobs>, OpenError> {
    let (workers, host) = start_io(io);
    Ok(Jobs::new(workers.block_on(Pool::open(workers.clone(), host, source, access))?))
}

fn close(jobs: &Jobs) -> Result<(), Error> {
    let closed = jobs.pool.workers.block_on(jobs.close());
    jobs.pool.workers.stop();
    closed.map_err(Error::Close)
}

pub fn create(blueprint: &Blueprint) -> Result<Status, Error> {
    require_outside_pools(&blueprint.disks)?;
    let (workers, host) = start_io(IoMode::Uring);
    let jobs = Jobs::new(workers.block_on(admin::create(workers.clone(), host, blueprint))?);
    let status = Status { work: Vec::new(), next: None, ..workers.block_on(Admin::new(&jobs).status.get()) };
    close(&jobs).map(|()| status)
}

pub fn check(source: &[PathBuf], repair: bool, progress: &(dyn Fn(u64, u64) + Sync)) -> Result<Verdict, Error> {
    let jobs = open(source, Access { read_only: !repair, degraded: !repair }, IoMode::Uring)?;
    let verdict = jobs.pool.workers.block_on(rescue::check(&jobs, progress));
    close(&jobs).and(verdict.map_err(Error::from))
}

pub fn extract(
    source: &[PathBuf],
    snapshot: Option<&[u8]>,
    into: &Path,
    progress: &(dyn Fn(u64, u64) + Sync),
) -> Result<Extraction, Error> {
    let (workers, host) = start_io(IoMode::Uring);
    Ok(rescue::extract_from(&workers, &host, source, snapshot, into, progress)?)
}

pub struct Engine {
    jobs: Arc<Jobs>,
    admin: Admin,
    snapshots: SnapshotControl,
    scheduler: Arc<Scheduler>,
    mount: Arc<Mount>,
}

impl Engine {
    /// Returns once the mount serves.
    pub fn mount(plan: &MountPlan) -> Result<Engine, Error> {
        let access = Access { read_only: plan.options.flags.is_read_only(), degraded: plan.degraded };
        let jobs = open(&plan.source, access, plan.io)?;
        let message = format!("the pool is being mounted at {}", Text::from_path(&plan.mountpoint));
        jobs.pool.members.shared.events.record(Event::info(Kind::Pool, message));
        jobs.start();
        let recopy = jobs.recopy.clone();
        let fs = Arc::new(Fs::new(jobs.pool.clone()).on_new_copies(move || recopy.note_new_copies()));
        let snapshots = Snapshots::new(fs.clone());
        jobs.pool.workers.block_on(snapshots.resume());
        match Mount::new(fs, &plan.mountpoint, &plan.options) {
            Ok(mount) => {
                snapshots.connect(mount.kernel());
                let (mount, scheduler) = (Arc::new(mount), Scheduler::new(jobs.pool.clone(), snapshots.clone()));
                let (watched, running) = (mount.clone(), scheduler.clone());
                jobs.pool.workers.spawn(async move { running.run(|| watched.flags().is_read_only()).await });
                let snapshots = SnapshotControl::new(jobs.pool.clone(), snapshots);
                Ok(Engine { admin: Admin::new(&jobs), jobs, snapshots, scheduler, mount })
            }
            Err(error) => close(&jobs).and(Err(Error::Mount(Text::from_path(&plan.mountpoint), error))),
        }
    }

    pub fn answer(&self, request: Request) -> Response {
        self.jobs
            .pool
            .workers
            .block_on(self.carry_out(request))
            .unwrap_or_else(|error| Response::Refused(error.to_string()))
    }

    async fn carry_out(&self, request: Request) -> Result<Response, admin::Error> {
        let (admin, done) = (&self.admin, |()| Response::Done);
        match request {
            // The layers below know only how the pool was opened.
            Request::CreateSnapshot { .. }
            | Request::DeleteSnapshots { dry_run: false, .. }
            | Request::Restore { dry_run: false, .. }
                if self.mount.flags().is_read_only() && !self.was_opened_read_only() =>
            {
                Err(admin::Error::RemountedReadOnly)
            }
            Request::CreateSnapshot { name } => self.snapshots.create(name.as_ref()).await.map(Response::Snapshot),
            Request::ListSnapshots => self.snapshots.list().await.map(Response::Snapshots),
            Request::DeleteSnapshots { names, dry_run } => {
                self.snapshots.delete(names, dry_run).await.map(Response::Deletion)
            }
            Request::Restore { name, path, dry_run } => {
                self.snapshots.restore(name, &path, dry_run).await.map(Response::Restoration)
            }
            Request::Status => Ok(Response::Status(Box::new(self.status().await))),
            Request::IfLost { disk } => admin.inquiry.if_lost(&disk).await.map(Response::Loss),
            Request::Add { disks, size, dry_run } => {
                require_outside_pools(&disks)?;
                admin.layout.add(&disks, size, dry_run).await.map(Response::Change)
            }
            Request::Remove { disks, force, dry_run } => {
                admin.layout.remove(&disks, force, dry_run).await.map(Response::Change)
            }
            Request::Replace { old, new, size, force, dry_run } => {
                require_outside_pools(std::slice::from_ref(&new))?;
                admin.layout.replace(&old, new, size, force, dry_run).await.map(Response::Change)
            }
            Request::Mark { disk, mark } => admin.maintenance.mark(&disk, mark).await.map(done),
            Request::Offline { disk } => admin.maintenance.offline(&disk).await.map(done),
            Request::Online { disk } => admin.maintenance.online(&disk).await.map(done),
            Request::Clear { disk } => admin.maintenance.clear(&disk).await.map(done),
            Request::Group { disk, group } => admin.layout.regroup(&disk, group).await.map(done),
            Request::Pause => admin.work.pause().await.map(done),
            Request::Resume => admin.work.resume().await.map(done),
            Request::Rebalance { dry_run } => admin.layout.rebalance(dry_run).await.map(Response::Change),
            Request::Set { ino, values } => {
                let values = admin.settings.set(ino, &values).await?;
                self.scheduler.note_new_settings();
                Ok(Response::Settings(values))
            }
            Request::TrySet { ino, values } => admin.settings.try_set(ino, &values).await.map(Response::Settings),
            Request::Get { ino, key } => admin.settings.get(ino, key.as_deref()).await.map(Response::Settings),
            Request::Locate { ino } => admin.inquiry.locate(ino).await.map(Response::Location),
            Request::Events { after, wait } => {
                Ok(Response::Events(admin.events.after(after, if wait { EVENT_WAIT } else { Duration::ZERO }).await))
            }
            Request::Scrub => admin.work.scrub().await.map(Response::Verdict),
            Request::Sync | Request::Remount { .. } | Request::Unmount => unreachable!("these are about the mount"),
        }
    }

    async fn status(&self) -> Status {
        let mut status = Status { traffic: self.mount.traffic(), ..self.admin.status.get().await };
        status.read_only |= self.mount.flags().is_read_only();
        status.notes.extend(self.scheduler.failure().map(|cause| format!("Scheduled snapshots are failing: {cause}.")));
        status.notes.extend((!self.mount.hears_sync()).then(|| SYNC_UNHEARD.into()));
        status
    }

    /// The status without any file's name, if this user may read the pool's root.
    pub fn status_for(&self, uid: u32, groups: &[u32]) -> Option<Status> {
        self.jobs.pool.workers.block_on(async {
            self.mount.may_read_root(uid, groups).await.then_some(())?;
            let mut status = self.status().await;
            status.damaged_files.paths.clear();
            Some(status)
        })
    }

    /// Takes what the kernel's table says of the mount.
    pub fn observe(&self, mount: &mounts::Mount, is_remounted: bool) {
        mount.device_numbers().inspect(|device| self.mount.observe(*device, is_remounted.then_some(mount.flags)));
    }

    pub fn was_opened_read_only(&self) -> bool {
        self.jobs.pool.is_read_only()
    }

    pub fn sync(&self) -> Result<(), Fault> {
        self.jobs.pool.workers.block_on(self.mount.sync())
    }

    /// Syncs, and returns whether data that was accepted is left waiting for room.
    pub fn awaits_room(&self) -> bool {
        self.jobs.pool.workers.block_on(self.jobs.pool.files.publisher.sync_all()) == Err(Fault::NoSpace)
    }

    /// Runs the daemon's own `unmount`.
    pub fn unmounting<T>(&self, unmount: impl FnOnce() -> T) -> T {
        self.mount.unmounting(unmount)
    }

    /// Returns when the kernel ends the session, or else false at the `limit`.
    pub fn wait(&self, limit: Option<Duration>) -> bool {
        let limit =
            async { if let Some(limit) = limit { io::sleep(limit).await } else { std::future::pending().await } };
        self.jobs.pool.workers.block_on(io::either(self.mount.ended(), limit)).is_some()
    }

    /// Makes everything durable and lets go of the disks.
    pub fn close(&self) -> Result<(), Error> {
        self.jobs.pool.workers.block_on(self.scheduler.stop());
        self.mount.stop_serving();
        self.jobs.pool.members.shared.events.record(Event::info(Kind::Pool, "the pool is being unmounted"));
        close(&self.jobs)
    }
}
