//! An open pool with no mount, and blocking calls on it.

use super::{Check, Copying, Edit, pattern, require};
use crate::sim::{Machine, disk_path};
use fastrand::Rng;
use futures_util::FutureExt;
use keelfs::admin::{self, Admin, Blueprint, Candidate};
use keelfs::disk::{Lane, Outcome, Pace};
use keelfs::file::Incoming;
use keelfs::fs::{self, Changes, Fs, NewNode};
use keelfs::ids::{ChunkKey, Ino};
use keelfs::io::{Backend, Host, RealHost, Workers};
use keelfs::jobs::Jobs;
use keelfs::meta::{CHUNKS, ChunkRecord, Kind, Listing};
use keelfs::plan::DiskSet;
use keelfs::pool::Pool;
use keelfs::report::{Health, Verdict};
use keelfs::rescue;
use keelfs::snapshots::Snapshots;
use keelfs::store::{Access, OpenError, Order, Staged};
use keelfs::text::Text;
use rustix::io::Errno;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::task::Poll;

pub const CHUNK: usize = 64 << 10;

pub fn real_host(directory: &Path) -> Arc<dyn Host> {
    Arc::new(RealHost { state_dir: directory.join("state"), mountpoints: Vec::new })
}

/// A simulated disk as a command names it.
pub fn disk_name(disk: usize) -> Text {
    Text::from_path(disk_path(disk))
}

pub fn candidate(path: &Path) -> Candidate {
    Candidate { path: Text::from_path(path), group: None }
}

fn blueprint(disks: &[PathBuf], copies: u8, chunk_size: usize) -> Blueprint {
    let disks = disks.iter().map(|path| candidate(path)).collect();
    Blueprint { disks, copies, chunk_size: Some(chunk_size as u64), size: None, subcluster_size: 0 }
}

pub struct Rig {
    pub fs: Arc<Fs>,
    pub snapshots: Arc<Snapshots>,
    pub admin: Admin,
    pub jobs: Arc<Jobs>,
    pub pool: Arc<Pool>,
}

impl Rig {
    fn on(pool: Arc<Pool>) -> Rig {
        let (jobs, fs) = (Jobs::new(pool.clone()), Arc::new(Fs::new(pool.clone())));
        let rig = Rig { snapshots: Snapshots::new(fs.clone()), fs, admin: Admin::new(&jobs), jobs, pool };
        rig.run(rig.snapshots.resume());
        rig
    }

    pub fn create_on(host: Arc<dyn Host>, backend: Backend, disks: &[PathBuf], copies: u8) -> Check<Rig> {
        Rig::create_as(host, backend, &Blueprint { size: Some(64 << 20), ..blueprint(disks, copies, CHUNK) })
    }

    /// On disks that are as large as their filesystems.
    pub fn create_uncapped(machine: &Machine, disks: usize, copies: u8, chunk_size: usize) -> Check<Rig> {
        let blueprint = blueprint(&Machine::disk_paths()[..disks], copies, chunk_size);
        Rig::create_as(Arc::new(machine.clone()), Backend::Inline, &blueprint)
    }

    fn create_as(host: Arc<dyn Host>, backend: Backend, blueprint: &Blueprint) -> Check<Rig> {
        let workers = Workers::start(backend);
        Ok(Rig::on(workers.block_on(admin::create(workers.clone(), host, blueprint))?))
    }

    pub fn open_on(host: Arc<dyn Host>, disks: &[PathBuf], access: Access) -> Result<Rig, OpenError> {
        let workers = Workers::start(Backend::Inline);
        Ok(Rig::on(workers.block_on(Pool::open(workers.clone(), host, disks, access))?))
    }

    pub fn create(machine: &Machine, disks: usize, copies: u8) -> Check<Rig> {
        Rig::create_on(Arc::new(machine.clone()), Backend::Inline, &Machine::disk_paths()[..disks], copies)
    }

    pub fn open(machine: &Machine) -> Result<Rig, OpenError> {
        Rig::open_on(Arc::new(machine.clone()), &Machine::disk_paths(), Access::default())
    }

    pub fn open_degraded(machine: &Machine) -> Result<Rig, OpenError> {
        Rig::open_on(Arc::new(machine.clone()), &Machine::disk_paths(), Access { read_only: false, degraded: true })
    }

    /// Opens what there is, and changes nothing.
    pub fn look_at(machine: &Machine) -> Result<Rig, OpenError> {
        Rig::open_on(Arc::new(machine.clone()), &Machine::disk_paths(), Access { read_only: true, degraded: true })
    }

    pub fn health(&self) -> Health {
        self.run(self.admin.status.get()).health
    }

    /// Does what a running pool does within a few seconds of syncing its chunks.
    pub fn let_time_pass(&self) -> Outcome {
        self.run(self.pool.meta.flush_all())?;
        self.run(self.pool.store.clocks.advance())?;
        self.run(self.pool.meta.flush_all())
    }

    pub fn run<T>(&self, work: impl Future<Output = T>) -> T {
        self.pool.workers.block_on(work)
    }

    /// Polls `work` at most this often, so that a test can act at each point where it waits.
    pub fn run_for<T>(&self, polls: usize, work: &mut (impl Future<Output = T> + Unpin)) -> Option<T> {
        let mut polls = 0..polls;
        self.run(std::future::poll_fn(|context| match polls.next() {
            Some(_) => work.poll_unpin(context).map(Some),
            None => Poll::Ready(None),
        }))
    }

    /// Gives the tasks that the engine has started by itself a turn.
    pub fn run_tasks(&self) {
        self.run(self.pool.workers.launch(async {}));
    }

    /// Does all background work that is due.
    pub fn catch_up(&self) -> Outcome {
        self.run(self.jobs.catch_up())
    }

    pub fn close(&self) -> Outcome {
        self.fs.forget_all();
        self.run(self.jobs.close())
    }

    pub fn set(&self, ino: Ino, key: &str, value: &str) -> Check {
        Ok(self.run(self.admin.settings.set(ino, &[(key.into(), value.into())])).map(drop)?)
    }

    /// The kernel's reference is dropped at once, so the inode goes with its last name.
    pub fn make(&self, directory: Ino, name: &str, kind: Kind) -> fs::Result<Ino> {
        let new = NewNode { kind, permissions: 0o644, ..NewNode::default() };
        let ino = self.run(self.fs.make(directory, Some(name.as_bytes()), new))?.ino;
        self.fs.forget(ino, 1);
        Ok(ino)
    }

    pub fn make_file(&self, name: &str, bytes: &[u8]) -> fs::Result<Ino> {
        let ino = self.make(Ino::ROOT, name, Kind::File)?;
        self.write(ino, 0, bytes).map(|()| ino)
    }

    pub fn find(&self, directory: Ino, name: &str) -> fs::Result<Ino> {
        let ino = self.run(self.fs.lookup(directory, name.as_bytes()))?.ok_or(Errno::NOENT)?.ino;
        self.fs.forget(ino, 1);
        Ok(ino)
    }

    /// Without the dots. It is read in small steps, to use the positions too.
    pub fn list(&self, directory: Ino) -> fs::Result<Vec<(String, Ino)>> {
        let (mut names, mut after) = (Vec::new(), 2);
        while let entries @ [.., (last, _)] = &self.run(self.fs.list(directory, after, 3))?[..] {
            let named = |(_, entry): &(u64, Listing)| (String::from_utf8_lossy(&entry.name).into(), entry.ino);
            names.extend(entries.iter().map(named));
            after = *last;
        }
        Ok(names)
    }

    /// Goes on after a short write, as programs do.
    pub fn write(&self, ino: Ino, offset: usize, bytes: &[u8]) -> fs::Result {
        let written = self.run(self.fs.write(ino, Incoming::split(self.pool.geometry, offset as u64, bytes), false))?;
        if written == bytes.len() { Ok(()) } else { self.write(ino, offset + written, &bytes[written..]) }
    }

    pub fn edit(&self, ino: Ino, edit: Edit) -> fs::Result {
        match edit {
            Edit::Write { offset, len, tag } => self.write(ino, offset, &pattern(tag, len)),
            Edit::Truncate(size) => {
                self.run(self.fs.change(ino, Changes { size: Some(size as u64), ..Changes::default() })).map(drop)
            }
            Edit::Allocate { offset, len, how } => {
                self.run(self.fs.allocate(ino, offset as u64, len as u64, how, false))
            }
        }
    }

    /// Goes on after a short copy, as programs do.
    pub fn copy(&self, source: Ino, target: Ino, Copying { from, to, len }: Copying) -> fs::Result {
        let done = self.run(self.fs.copy((source, from as u64), (target, to as u64), len as u64, false))? as usize;
        assert!(done > 0 || len == 0, "a copy made no progress");
        if done == len {
            Ok(())
        } else {
            self.copy(source, target, Copying { from: from + done, to: to + done, len: len - done })
        }
    }

    pub fn read(&self, ino: Ino, offset: usize, len: usize) -> fs::Result<Vec<u8>> {
        Ok(self.run(self.fs.read(ino, offset as u64, len))?.to_vec())
    }

    pub fn contents(&self, ino: Ino) -> fs::Result<Vec<u8>> {
        self.read(ino, 0, 2048 * CHUNK)
    }

    pub fn chunks(&self) -> Outcome<Vec<(ChunkKey, ChunkRecord)>> {
        self.run(CHUNKS.scan(&self.pool.meta).all())
    }

    /// The simulated disks that are in the pool.
    pub fn member_disks(&self) -> Vec<usize> {
        let roster = self.pool.members.roster();
        let is_member = |disk: &usize| roster.members.iter().any(|member| member.path.to_path() == disk_path(*disk));
        (0..Machine::disk_paths().len()).filter(is_member).collect()
    }

    pub fn spare_disk(&self) -> Check<usize> {
        let members = self.member_disks();
        Ok((0..Machine::disk_paths().len()).find(|disk| !members.contains(disk)).ok_or("no disk is spare")?)
    }

    /// Starts to move up to `most` chunks, chosen at random, and adds them to `staged`.
    pub fn stage_some(&self, rng: &mut Rng, most: usize, staged: &mut Vec<Staged>) -> Outcome {
        for (key, record) in rng.choose_multiple(self.chunks()?, most) {
            staged.extend(self.stage(rng, key, &record)?);
        }
        Ok(())
    }

    /// Starts to move one copy to another disk, if there is one. A chunk that lacks copies is left to repair.
    pub fn stage(&self, rng: &mut Rng, key: ChunkKey, record: &ChunkRecord) -> Outcome<Option<Staged>> {
        let (from, mut others) = (record.class(), self.pool.members.disks());
        others.retain(|disk| disk.condition().is_writable() && !from.disks.contains(&disk.id));
        let Some(target) = rng.choice(others).filter(|_| from.disks.len() == usize::from(from.wanted)) else {
            return Ok(None);
        };
        let mut to: DiskSet = from.disks.clone();
        to[rng.usize(..from.disks.len())] = target.id;
        to.sort();
        let order =
            Order { from, to, lane: Lane::Background(Pace::Unyielding), salvage: false, cancel: Arc::default() };
        self.run(self.pool.store.mover.stage(key, &order))
    }

    pub fn switch(&self, staged: Vec<Staged>) -> Outcome {
        self.run(self.pool.store.mover.switch(staged)).into_iter().try_for_each(|(_, outcome)| outcome)
    }

    pub fn scrub(&self) -> Check<Verdict> {
        Ok(self.run(self.admin.work.scrub())?)
    }

    /// Every copy matches the one set of checksums, and the metadata is sound and fits together.
    pub fn require_sound(&self) -> Check {
        self.require_sound_but_for(false)
    }

    /// With `dropped_writes`, files may be listed as damaged though all that they hold can be read.
    pub fn require_sound_but_for(&self, dropped_writes: bool) -> Check {
        let mut verdict = self.run(rescue::check(&self.jobs, &|_, _| ()))?;
        if dropped_writes && self.pool.files.damage.files().into_iter().all(|ino| self.contents(ino).is_ok()) {
            verdict.damaged_files.count = 0;
        }
        // A disk that a test has failed stays marked, and may leave too few for all copies.
        let has_bad_disk = self.pool.members.disks().iter().any(|disk| !disk.condition().is_writable());
        let is_clean = verdict.blocks_bad + verdict.damaged_files.count == 0;
        require!(is_clean && (verdict.faults.is_empty() || has_bad_disk), "the check found {verdict:?}");
        Ok(())
    }
}

impl Drop for Rig {
    /// A queued task holds the pool, which holds the queue.
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.pool.stopping.set();
            (0..3).for_each(|_| self.run_tasks());
        }
    }
}
