//! A pool, driven through the command line alone.

use super::command::{Run, cmd, keelfs, signal};
use super::data::rot;
use super::disk::is_mounted;
use super::{KIB, Rig, wait_until};
use keelfs::report::{ChunkLocation, DiskStatus, Files, Health, Location, SettingValue, Status, Verdict};
use rustix::process::Signal;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus};

/// Small, so that little data makes many chunks.
pub const CHUNK: usize = 256 * KIB;
pub const SMALL_CHUNKS: &str = "--chunk-size 256K";
/// What a directory that serves as a disk may hold.
pub const CAPPED: &str = "--size 256M";
/// Where the data starts in a small chunk's file.
const CHUNK_HEAD: usize = 4 * KIB;

pub struct Pool {
    pub path: PathBuf,
    /// The disks that it was created on.
    pub disks: Vec<PathBuf>,
    /// The disk that names it.
    pub source: PathBuf,
    daemon: Option<Child>,
}

impl Rig {
    /// A mounted pool of small chunks, on directories.
    pub fn pool(&self, disks: usize, options: &str) -> Pool {
        self.pool_on_dirs(&self.dirs(disks), options)
    }

    pub fn pool_on_dirs(&self, dirs: &[PathBuf], options: &str) -> Pool {
        self.pool_on(dirs, &format!("{SMALL_CHUNKS} {CAPPED} {options}"))
    }

    pub fn pool_on(&self, disks: &[impl AsRef<Path>], options: &str) -> Pool {
        let mut pool = self.create(disks, options);
        pool.mount("");
        pool
    }

    /// A pool that is not mounted yet. A disk may end in `@GROUP`.
    pub fn create(&self, disks: &[impl AsRef<Path>], options: &str) -> Pool {
        keelfs("create").words(options).args(disks.iter().map(AsRef::as_ref)).ok();
        let ungrouped = |disk: &Path| PathBuf::from(disk.to_str().unwrap().split('@').next().unwrap());
        let disks: Vec<_> = disks.iter().map(|disk| ungrouped(disk.as_ref())).collect();
        Pool { path: self.dir("pool"), source: disks[0].clone(), disks, daemon: None }
    }
}

impl Pool {
    pub fn join(&self, name: &str) -> PathBuf {
        self.path.join(name)
    }

    /// `keelfs WORDS POOL`
    pub fn run(&self, words: &str) -> Command {
        let mut command = keelfs(words);
        command.arg(&self.path);
        command
    }

    /// `keelfs WORDS SOURCE`
    pub fn offline(&self, words: &str) -> Command {
        let mut command = keelfs(words);
        command.arg(&self.source);
        command
    }

    /// `keelfs disk VERB POOL DISK`
    pub fn disk(&self, verb: &str, disk: impl AsRef<Path>) -> Command {
        let mut command = self.run(&format!("disk {verb}"));
        command.arg(disk.as_ref());
        command
    }

    /// `keelfs mount OPTIONS SOURCE POOL`
    pub fn mounting(&self, options: &str) -> Command {
        let mut command = self.offline(&format!("mount {options}"));
        command.arg(&self.path);
        command
    }

    /// Mounts in the foreground, so that the daemon's log reaches the transcript.
    #[track_caller]
    pub fn mount(&mut self, options: &str) {
        let daemon = self.daemon.insert(self.mounting(&format!("-f {options}")).daemon());
        wait_until("the pool is mounted", || {
            assert_eq!(daemon.try_wait().unwrap(), None, "the daemon exited");
            is_mounted(&self.path)
        });
        wait_until("the pool answers", || self.run("status").outcome().status.success());
    }

    #[track_caller]
    pub fn unmount(&mut self) {
        self.run("unmount").ok();
        assert!(self.reap().success());
    }

    #[track_caller]
    pub fn remount(&mut self, options: &str) {
        self.unmount();
        self.mount(options);
    }

    pub fn signal(&self, which: Signal) {
        signal(self.daemon.as_ref().expect("a daemon"), which);
    }

    /// Waits for the daemon to end.
    pub fn reap(&mut self) -> ExitStatus {
        self.daemon.take().expect("a daemon").wait().unwrap()
    }

    /// Kills the daemon and clears its dead mount away.
    pub fn kill(&mut self) {
        self.signal(Signal::KILL);
        self.reap();
        cmd!("umount", "--lazy", self.path).ok();
    }

    /// The daemon's entry in /proc.
    pub fn process(&self) -> PathBuf {
        format!("/proc/{}", self.daemon.as_ref().expect("a daemon").id()).into()
    }

    #[track_caller]
    pub fn set(&self, settings: &str) {
        self.run("set").words(settings).ok();
    }

    #[track_caller]
    pub fn get(&self, key: &str) -> String {
        self.run("get").arg(key).json::<Vec<SettingValue>>().remove(0).value
    }

    #[track_caller]
    pub fn status(&self) -> Status {
        self.run("status").json()
    }

    pub fn member(&self, disk: impl AsRef<Path>) -> Option<DiskStatus> {
        self.status().disks.into_iter().find(|member| member.path.to_path() == disk.as_ref())
    }

    #[track_caller]
    pub fn locate(&self, name: &str) -> Location {
        keelfs("locate").arg(self.join(name)).json()
    }

    /// Waits for background work, which must leave the pool healthy.
    #[track_caller]
    pub fn wait_for_work(&self) -> Status {
        self.run("wait").ok();
        let status = self.status();
        assert_eq!((status.health, status.chunks_at_risk), (Health::Healthy, 0), "{status:#?}");
        status
    }

    /// Unmounts, and has `check` find nothing wrong.
    #[track_caller]
    pub fn assert_sound(&mut self) {
        self.unmount();
        let verdict: Verdict = self.offline("check").json();
        assert!(verdict.blocks_bad + verdict.damaged_files.count == 0 && verdict.faults.is_empty(), "{verdict:#?}");
    }
}

/// The disks with a copy of `chunk`.
pub fn holders(chunk: &ChunkLocation) -> Vec<PathBuf> {
    chunk.disks.iter().map(|disk| disk.to_path()).collect()
}

/// Spoils one 4 KiB block in one copy of a small chunk.
pub fn rot_block(chunk: &ChunkLocation, copy: usize, block: usize) {
    rot(&chunk.files[copy].to_path(), CHUNK_HEAD + block * 4 * KIB + 99, 1);
}

pub fn lists(files: &Files, name: &str) -> bool {
    files.paths.iter().any(|path| path.to_path().ends_with(name))
}

/// The disks' usage must lie within `points` percentage points.
#[track_caller]
pub fn assert_level(status: &Status, points: f64) {
    let mut usage: Vec<_> = status.disks.iter().map(|disk| 100.0 * disk.used as f64 / disk.size as f64).collect();
    usage.sort_by(f64::total_cmp);
    assert!(usage[usage.len() - 1] - usage[0] <= points, "usage: {usage:?}");
}
