//! Scratch disks and pools, for the mount tests and the benchmarks.

pub mod command;
pub mod data;
pub mod disk;
mod drive;
pub mod pool;
pub mod sandbox;
pub mod trace;

use std::fs;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

pub const KEELFS: &str = env!("CARGO_BIN_EXE_keelfs");
pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;

/// The scratch folder of a sandbox. What is made, mounted or started there ends with the sandbox.
pub struct Rig {
    pub root: PathBuf,
}

impl Rig {
    pub fn dir(&self, name: &str) -> PathBuf {
        let path = self.root.join(name);
        fs::create_dir_all(&path).unwrap();
        path
    }

    /// Directories `d0`, `d1` and so on, to serve as disks.
    pub fn dirs(&self, count: usize) -> Vec<PathBuf> {
        (0..count).map(|n| self.dir(&format!("d{n}"))).collect()
    }

    /// Makes the host forget every pool, as if the disks had been carried to another machine.
    pub fn forget_pools(&self) {
        fs::remove_dir_all(self.dir("state")).unwrap();
        self.dir("state");
    }
}

/// Polls until `holds` does, and says whether it did in time.
pub fn holds_within(limit: Duration, mut holds: impl FnMut() -> bool) -> bool {
    let start = Instant::now();
    while !holds() {
        if start.elapsed() > limit {
            return false;
        }
        thread::sleep((start.elapsed() / 8).clamp(Duration::from_millis(1), Duration::from_millis(200)));
    }
    true
}

#[track_caller]
pub fn wait_until(what: &str, holds: impl FnMut() -> bool) {
    assert!(holds_within(Duration::from_secs(45), holds), "gave up waiting until {what}");
}

pub fn sleep(seconds: f64) {
    thread::sleep(Duration::from_secs_f64(seconds));
}

/// Repeats `load` on another thread, at least once, for as long as `body` runs.
pub fn under_load<T>(mut load: impl FnMut() + Send, body: impl FnOnce() -> T) -> T {
    struct Stop<'a>(&'a AtomicBool);
    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Ordering::Relaxed);
        }
    }

    let stopped = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            load();
            while !stopped.load(Ordering::Relaxed) {
                load();
            }
        });
        let _stop = Stop(&stopped);
        body()
    })
}
