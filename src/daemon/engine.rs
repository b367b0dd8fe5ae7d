//! A stand-in for the storage engine: an empty mount and made-up reports.

use super::protocol::{NewDisk, Request, Response};
use crate::ids::DiskId;
use crate::report::*;
use crate::text::Text;
use parking_lot::Mutex;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, UNIX_EPOCH};

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(String);

pub struct Blueprint {
    pub disks: Vec<NewDisk>,
    pub copies: u8,
    pub chunk_size: Option<u64>,
    pub size: Option<u64>,
    pub subcluster_size: u16,
}
pub struct MountPlan {
    pub source: Vec<PathBuf>,
    pub source_name: String,
    pub mountpoint: PathBuf,
    pub read_only: bool,
    pub degraded: bool,
    pub io: IoMode,
    pub allow_other: bool,
    pub kernel_flags: Vec<String>,
}

pub fn panic_is_contained() -> bool {
    false
}
pub fn create(blueprint: &Blueprint) -> Result<Status, Error> {
    Ok(made_up(&blueprint.disks.iter().map(|disk| disk.path.to_path()).collect::<Vec<_>>(), 0.0))
}
pub fn check(_: &[PathBuf], mended: bool, progress: &(dyn Fn(u64, u64) + Sync)) -> Result<Verdict, Error> {
    progress(1, 2);
    Ok(Verdict { blocks_bad: 1, mended, ..Default::default() })
}
pub fn extract(_: &[PathBuf], _: &Path, _: &(dyn Fn(u64, u64) + Sync)) -> Result<Extraction, Error> {
    Ok(Extraction::default())
}

fn made_up(disks: &[PathBuf], t: f64) -> Status {
    let n = ((t - t.cos() + 1.0) * 100.0) as u64;
    let mut latency = vec![0; LATENCY_BUCKETS];
    (latency[9], latency[12]) = (n, (t * 1.2) as u64);
    let traffic = Traffic { reads: n, read_bytes: n << 20, written_bytes: n << 18, latency, ..Default::default() };
    let disk = |(i, path): (usize, &PathBuf)| DiskStatus {
        id: DiskId(i as u16),
        path: Text::from_path(path),
        size: 1 << 36,
        used: (((i as u64 % 5 + 1) << 33) + (n << 22)).min(1 << 36),
        metadata: i < 3,
        foreground: traffic.clone(),
        ..Default::default()
    };
    Status {
        pool: uuid::Uuid::nil().to_string(),
        copies: 2,
        chunk_size: 1 << 24,
        size: 1 << 37,
        available: 1 << 36,
        disks: disks.iter().enumerate().map(disk).collect(),
        moved: n << 19,
        traffic,
        ..Default::default()
    }
}

struct Empty;
impl fuser::Filesystem for Empty {
    fn getattr(&self, _: &fuser::Request, ino: fuser::INodeNo, _: Option<fuser::FileHandle>, reply: fuser::ReplyAttr) {
        let t = UNIX_EPOCH;
        reply.attr(
            &Duration::ZERO,
            &fuser::FileAttr {
                ino,
                size: 0,
                blocks: 0,
                atime: t,
                mtime: t,
                ctime: t,
                crtime: t,
                kind: fuser::FileType::Directory,
                perm: 0o755,
                nlink: 2,
                uid: 0,
                gid: 0,
                rdev: 0,
                blksize: 4096,
                flags: 0,
            },
        );
    }
}

pub struct Engine {
    session: Mutex<Option<fuser::BackgroundSession>>,
    disks: Vec<PathBuf>,
    started: Instant,
    removal: Mutex<Option<Instant>>,
}
impl Engine {
    pub fn mount(plan: &MountPlan) -> Result<Engine, Error> {
        plan.source[0].metadata().map_err(|error| Error(format!("{}: {error}", plan.source_name)))?;
        let mut config = fuser::Config::default();
        config.mount_options = vec![
            fuser::MountOption::FSName(plan.source_name.clone()),
            fuser::MountOption::CUSTOM("subtype=keelfs".into()),
        ];
        if plan.allow_other {
            config.acl = fuser::SessionACL::All;
        }
        let session = fuser::spawn_mount(Empty, &plan.mountpoint, &config).map_err(|error| Error(error.to_string()))?;
        Ok(Engine {
            session: Mutex::new(Some(session)),
            disks: plan.source.clone(),
            started: Instant::now(),
            removal: Mutex::new(None),
        })
    }
    pub fn answer(&self, request: Request) -> Response {
        let mut status = made_up(&self.disks, self.started.elapsed().as_secs_f64());
        match request {
            Request::Status => {
                match self.removal.lock().map(|since| since.elapsed().as_millis() as u64) {
                    Some(done @ ..3000) => {
                        status.disks[0].state = DiskState::Leaving;
                        status.work.push(Work {
                            kind: WorkKind::Removal,
                            done: done << 20,
                            total: 3000 << 20,
                            rate: 1 << 30,
                            eta: Some(3),
                            stuck: None,
                        });
                    }
                    Some(_) => drop(status.disks.remove(0)),
                    None => {}
                }
                Response::Status(Box::new(status))
            }
            Request::Remove { dry_run, .. } => {
                *self.removal.lock() = Some(Instant::now());
                let disks = status
                    .disks
                    .into_iter()
                    .map(|disk| DiskChange {
                        id: disk.id,
                        path: disk.path,
                        leaving: disk.id.0 == 0,
                        size: disk.size,
                        used_before: disk.used,
                        used_after: 0,
                    })
                    .collect();
                Response::Change(Change { dry_run, disks, bytes_to_move: 3 << 30, estimated_seconds: 3, notes: vec![] })
            }
            Request::Resume => panic!("made up"),
            other => Response::Refused(format!("{other:?}")),
        }
    }
    pub fn wait(&self) {
        let session = self.session.lock().take();
        let _ = session.map(fuser::BackgroundSession::join);
    }
    pub fn close(&self) -> Result<(), Error> {
        Ok(())
    }
}
