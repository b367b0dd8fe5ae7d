//! A simulated drive: serves an image as `DIR/disk`, with the timing of one actuator and faults on demand.
//!
//! `DIR/control` takes `speed MIB_PER_S SEEK_MS` (`speed 0 0`, the start, is unthrottled), `fail`, `hang` and `heal`.

use super::command::{Run, cmd};
use super::wait_until;
use fuser::*;
use parking_lot::{Condvar, Mutex};
use std::collections::VecDeque;
use std::env;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant, UNIX_EPOCH};

const IMAGE_VARIABLE: &str = "KEELFS_RIG_DRIVE";
const TTL: Duration = Duration::from_secs(3600);
const DISK: u64 = 2;
const CONTROL: u64 = 3;
/// Queued requests the drive may reorder among, as with SATA command queueing.
const REORDER_WINDOW: usize = 32;
/// Bytes one sequential stream may take before the oldest request gets its turn.
const LONGEST_RUN: u64 = 8 << 20;

enum Op {
    Read(ReplyData),
    Write(Vec<u8>, ReplyWrite),
}

struct Io {
    offset: u64,
    len: u64,
    arrived: Instant,
    op: Op,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Health {
    #[default]
    Good,
    Failed,
    Hung,
}

#[derive(Clone, Copy, Default)]
struct Model {
    bytes_per_s: f64,
    seek_s: f64,
    health: Health,
}

impl Model {
    /// A short hop forward costs what reading through the gap would; anything else, a seek.
    fn service_time(&self, head: u64, io: &Io) -> Duration {
        if self.bytes_per_s == 0.0 {
            return Duration::ZERO;
        }
        let travel = match io.offset.checked_sub(head) {
            Some(gap) => self.seek_s.min(gap as f64 / self.bytes_per_s),
            None => self.seek_s,
        };
        Duration::from_secs_f64(travel + io.len as f64 / self.bytes_per_s)
    }
}

struct Drive {
    image: File,
    size: u64,
    state: Mutex<(Model, VecDeque<Io>)>,
    changed: Condvar,
}

impl Drive {
    fn submit(&self, offset: u64, len: u64, op: Op) {
        let arrived = Instant::now();
        self.state.lock().1.push_back(Io { offset, len, arrived, op });
        self.changed.notify_one();
    }

    fn command(&self, line: &str) -> Option<()> {
        let model = &mut self.state.lock().0;
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            ["fail"] => model.health = Health::Failed,
            ["hang"] => model.health = Health::Hung,
            ["heal"] => model.health = Health::Good,
            ["speed", mib_per_s, seek_ms] => {
                model.bytes_per_s = mib_per_s.parse::<f64>().ok()? * 1048576.0;
                model.seek_s = seek_ms.parse::<f64>().ok()? / 1000.0;
            }
            _ => return None,
        }
        self.changed.notify_one();
        Some(())
    }

    fn next(&self, continue_at: Option<u64>) -> (Model, Io) {
        let mut state = self.state.lock();
        while state.1.is_empty() || state.0.health == Health::Hung {
            self.changed.wait(&mut state);
        }
        let (model, queue) = &mut *state;
        let mut window = queue.iter().take(REORDER_WINDOW);
        let pick = window.position(|io| Some(io.offset) == continue_at);
        (*model, queue.remove(pick.unwrap_or(0)).expect("queue is not empty"))
    }

    /// Serves requests one at a time. Deadlines chain, so a late wake-up costs no throughput.
    fn spin(&self) {
        let (mut head, mut run, mut free_at) = (0, 0, Instant::now());
        loop {
            let (model, io) = self.next((run < LONGEST_RUN).then_some(head));
            free_at = free_at.max(io.arrived) + model.service_time(head, &io);
            run = if io.offset == head && run < LONGEST_RUN { run + io.len } else { 0 };
            head = io.offset + io.len;
            let works = model.health == Health::Good;
            let wait = || std::thread::sleep(free_at.saturating_duration_since(Instant::now()));
            match io.op {
                Op::Read(reply) => {
                    let mut data = vec![0; io.len as usize];
                    let done = works && self.image.read_exact_at(&mut data, io.offset).is_ok();
                    wait();
                    if done { reply.data(&data) } else { reply.error(Errno::EIO) }
                }
                Op::Write(data, reply) => {
                    let done = works && self.image.write_all_at(&data, io.offset).is_ok();
                    wait();
                    if done { reply.written(io.len as u32) } else { reply.error(Errno::EIO) }
                }
            }
        }
    }
}

struct DriveFiles(Arc<Drive>);

impl DriveFiles {
    fn attr(&self, ino: u64) -> FileAttr {
        let size = if ino == DISK { self.0.size } else { 0 };
        FileAttr {
            ino: INodeNo(ino),
            size,
            blocks: size.div_ceil(512),
            atime: UNIX_EPOCH,
            mtime: UNIX_EPOCH,
            ctime: UNIX_EPOCH,
            crtime: UNIX_EPOCH,
            kind: if matches!(ino, DISK | CONTROL) { FileType::RegularFile } else { FileType::Directory },
            perm: 0o755,
            nlink: 1,
            uid: 0,
            gid: 0,
            rdev: 0,
            blksize: 4096,
            flags: 0,
        }
    }
}

impl Filesystem for DriveFiles {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> std::io::Result<()> {
        config.set_max_background(256).expect("a valid queue depth");
        config.add_capabilities(InitFlags::FUSE_ATOMIC_O_TRUNC).expect("offered since Linux 2.6");
        Ok(())
    }

    fn lookup(&self, _: &Request, _: INodeNo, name: &OsStr, reply: ReplyEntry) {
        match name.to_str() {
            Some("disk") => reply.entry(&TTL, &self.attr(DISK), Generation(0)),
            Some("control") => reply.entry(&TTL, &self.attr(CONTROL), Generation(0)),
            _ => reply.error(Errno::ENOENT),
        }
    }

    fn getattr(&self, _: &Request, ino: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        reply.attr(&TTL, &self.attr(ino.0));
    }

    fn open(&self, _: &Request, _: INodeNo, _: OpenFlags, _: bool, reply: ReplyOpen) {
        reply.opened(FileHandle(0), FopenFlags::FOPEN_DIRECT_IO | FopenFlags::FOPEN_PARALLEL_DIRECT_WRITES);
    }

    fn read(
        &self,
        _: &Request,
        ino: INodeNo,
        _: FileHandle,
        offset: u64,
        size: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        match ino.0 {
            DISK => self.0.submit(offset, size.into(), Op::Read(reply)),
            _ => reply.data(&[]),
        }
    }

    fn write(
        &self,
        _: &Request,
        ino: INodeNo,
        _: FileHandle,
        offset: u64,
        data: &[u8],
        _: WriteFlags,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyWrite,
    ) {
        if ino.0 == DISK {
            return self.0.submit(offset, data.len() as u64, Op::Write(data.to_vec(), reply));
        }
        match self.0.command(&String::from_utf8_lossy(data)) {
            Some(()) => reply.written(data.len() as u32),
            None => reply.error(Errno::EINVAL),
        }
    }

    /// The drive has no write cache: a write is on the platter when it is answered.
    fn fsync(&self, _: &Request, _: INodeNo, _: FileHandle, _: bool, reply: ReplyEmpty) {
        reply.ok();
    }
}

fn dir_for(image: &Path) -> PathBuf {
    image.with_extension("drive")
}

/// Starts a drive on `image` and returns its directory.
///
/// It gets a process of its own: one that waited for its own drive could never be killed.
#[expect(clippy::zombie_processes, reason = "it runs until the sandbox ends")]
pub fn start(image: &Path) -> PathBuf {
    let dir = dir_for(image);
    fs::create_dir(&dir).unwrap();
    cmd!(env::current_exe().unwrap()).args(env::args_os().skip(1)).env(IMAGE_VARIABLE, image).daemon();
    wait_until("the drive is ready", || dir.join("disk").exists());
    dir
}

/// Becomes the drive, if this is the process that [`start`] made.
pub fn serve_if_asked() {
    let Some(path) = env::var_os(IMAGE_VARIABLE) else { return };
    let image = File::options().read(true).write(true).open(&path).unwrap();
    let size = image.metadata().unwrap().len();
    let drive = Arc::new(Drive { image, size, state: Mutex::default(), changed: Condvar::new() });
    let actuator = Arc::clone(&drive);
    std::thread::spawn(move || actuator.spin());
    fuser::mount(DriveFiles(drive), dir_for(path.as_ref()), &Config::default()).unwrap();
    std::process::exit(0);
}
