//! The chunk files of one disk: their names, and making, opening, syncing and removing them.

use super::clock::ClockWriter;
use super::flow::Kind;
use super::folder::{Folder, tolerate};
use super::health::Health;
use super::requests::Requests;
use super::room::{DESCRIPTOR_TRIES, Room, descriptor_rest};
use super::{Fault, Lane, Outcome, Shared};
use crate::ids::{ChunkKey, Ino, Serial};
use crate::io::{Access, BLOCK, Handle, Pieces};
use futures_util::stream::{FuturesUnordered, StreamExt};
use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;

pub(super) const CHUNKS: &str = "chunks";

/// Names one copy of a chunk. No two copies ever share a serial, so a late write or unlink cannot hit the wrong one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FileName {
    pub key: ChunkKey,
    pub serial: Serial,
}

impl FileName {
    /// Files made at about the same time share a directory, so that one sync covers them.
    pub fn directory(&self) -> String {
        format!("{CHUNKS}/{:03x}", (self.serial.0 >> 13) & 0xfff)
    }

    /// Within the pool's folder.
    pub fn path(&self) -> String {
        format!("{}/{}-{}-{:x}", self.directory(), self.key.ino, self.key.index, self.serial.0)
    }

    pub fn parse(name: &str) -> Option<FileName> {
        let [ino, index, serial] = name.split('-').collect::<Vec<_>>()[..] else { return None };
        let key = ChunkKey { ino: Ino(ino.parse().ok()?), index: index.parse().ok()? };
        Some(FileName { key, serial: Serial(u64::from_str_radix(serial, 16).ok()?) })
    }
}

fn allocate(file: &dyn Handle, extents: &[Range<u64>]) -> io::Result<()> {
    let allocated = extents.iter().try_for_each(|extent| file.allocate(extent.start, extent.end - extent.start));
    tolerate(ErrorKind::Unsupported, allocated)
}

pub(super) struct ChunkFiles {
    shared: Arc<Shared>,
    health: Arc<Health>,
    requests: Arc<Requests>,
    room: Arc<Room>,
    clock: Arc<ClockWriter>,
}

impl ChunkFiles {
    pub fn new(
        shared: &Arc<Shared>,
        health: &Arc<Health>,
        requests: &Arc<Requests>,
        room: &Arc<Room>,
        clock: &Arc<ClockWriter>,
    ) -> Arc<Self> {
        Arc::new(Self {
            shared: shared.clone(),
            health: health.clone(),
            requests: requests.clone(),
            room: room.clone(),
            clock: clock.clone(),
        })
    }

    pub fn files_to_keep(&self) -> usize {
        let disks = self.shared.disk_count.load(Ordering::Relaxed).max(1) as u64;
        // The other half is for the files in use, the metadata and the daemon's own.
        let allowed = (self.shared.descriptor_limit.load(Ordering::Relaxed) / 2).saturating_sub(disks);
        (allowed.min(self.shared.settings().open_files.into()) / disks).max(1) as usize
    }

    /// Opens a file, and waits a moment for a descriptor if there is none.
    async fn open_with_retries(
        &self,
        lane: Lane,
        open: impl Fn(&Folder) -> io::Result<Arc<dyn Handle>> + Clone + Send + 'static,
    ) -> Outcome<Arc<dyn Handle>> {
        for tries in 0..DESCRIPTOR_TRIES {
            let open = open.clone();
            let attempt = move |folder: &Folder| match open(folder) {
                Err(error) if Fault::from(&error).is_process_limit() => {
                    folder.close_idle_files();
                    open(folder)
                }
                outcome => outcome,
            };
            match self.requests.perform(Kind::Call, lane, attempt).await {
                Err(fault) if fault.is_process_limit() => crate::io::sleep(descriptor_rest(tries)).await,
                outcome => return outcome,
            }
        }
        self.requests.perform(Kind::Call, lane, open).await
    }

    pub async fn open_chunk(&self, name: FileName, lane: Lane) -> Outcome<Arc<dyn Handle>> {
        if let Some(file) = self.health.folder()?.opened(name.serial) {
            return Ok(file);
        }
        let access = Access { write: !self.shared.read_only, create: false, direct: true };
        let keep = self.files_to_keep();
        self.open_with_retries(lane, move |folder| match folder.open(name, access, keep) {
            // A filesystem that turned read-only on an error can still give up its data.
            Err(error) if error.kind() == ErrorKind::ReadOnlyFilesystem => {
                folder.volume.open(&name.path(), Access { write: false, ..access })
            }
            outcome => outcome,
        })
        .await
    }

    /// Makes a chunk file, with `extents` allocated where the filesystem can.
    pub async fn create_chunk(&self, name: FileName, extents: Vec<Range<u64>>, lane: Lane) -> Outcome<Arc<dyn Handle>> {
        let keep = self.files_to_keep();
        self.open_with_retries(lane, move |folder| {
            let file = folder.create(name, keep)?;
            allocate(&*file, &extents).map(|()| file)
        })
        .await
    }

    /// Makes a chunk file durable, and with `is_new` its name too. A short `last` write goes first, on the same thread.
    pub async fn sync_chunk(
        self: &Arc<Self>,
        file: Arc<dyn Handle>,
        last: Option<(u64, Pieces)>,
        is_new: bool,
        lane: Lane,
    ) -> Outcome {
        let kind = last.as_ref().map_or(Kind::Sync, |(_, pieces)| Kind::Write(pieces.len()));
        let chunks = self.clone();
        let name_lost = self.requests.perform(kind, lane, move |folder| {
            last.map_or(Ok(()), |(offset, pieces)| file.write(&mut pieces.slices(), offset))?;
            file.sync()?;
            chunks.clock.make_due();
            if !is_new {
                return Ok(None);
            }
            let mut synced = folder.sync_names();
            if synced.as_ref().is_err_and(|error| Fault::from(error).is_process_limit()) {
                synced = chunks.room.retry_on_shortage(|| folder.sync_names());
            }
            let failure = folder.naming_failure();
            if failure.is_some() { Ok(failure) } else { synced.map(|()| None) }
        });
        name_lost.await?.map_or(Ok(()), |fault| {
            self.health.set_damaged();
            Err(fault)
        })
    }

    /// Returns once every deletion so far has been heard of. It reaches no drive.
    pub fn hear_deletions(&self) {
        if let Ok(folder) = self.health.folder() {
            folder.volume.hear_deletions();
        }
    }

    /// Drops a chunk file from the open ones, so that its next use shows whether it still has its name.
    pub async fn reopen_chunk(&self, name: FileName, lane: Lane) -> Outcome<Arc<dyn Handle>> {
        self.hear_deletions();
        let stale = self.health.folder()?.take_opened(name.serial);
        if let Some(stale) = stale {
            self.requests
                .call(lane, move |_| {
                    stale.uncache();
                    Ok(())
                })
                .await?;
        }
        self.open_chunk(name, lane).await
    }

    pub async fn remove_chunks(&self, names: Vec<FileName>) -> Outcome {
        self.requests
            .perform(Kind::Call, Lane::Foreground, move |folder| names.iter().try_for_each(|name| folder.remove(*name)))
            .await
    }

    pub async fn chunk_directories(&self, lane: Lane) -> Outcome<Vec<String>> {
        match self.requests.call(lane, |volume| volume.list(CHUNKS)).await {
            Err(Fault::Vanished) => Ok(Vec::new()),
            names => Ok(names?.iter().filter(|name| name.len() == 3).map(|name| format!("{CHUNKS}/{name}")).collect()),
        }
    }

    pub async fn chunks_in(&self, directory: String, lane: Lane) -> Outcome<Vec<FileName>> {
        let names = self.requests.call(lane, move |volume| volume.list(&directory)).await?;
        Ok(names.iter().filter_map(|name| FileName::parse(name)).collect())
    }

    /// Makes the removals so far durable.
    pub async fn sync_removals(&self) -> Outcome {
        self.requests.perform(Kind::Sync, Lane::Foreground, Folder::sync_names).await
    }

    /// Punches `holes` in a chunk file and then allocates `extents`, as far as the filesystem can do either.
    pub async fn shape_chunk(
        &self,
        file: &Arc<dyn Handle>,
        holes: Vec<Range<u64>>,
        extents: Vec<Range<u64>>,
        lane: Lane,
    ) -> Outcome {
        if holes.is_empty() && extents.is_empty() {
            return Ok(());
        }
        let file = file.clone();
        self.requests
            .call(lane, move |_| {
                let punched = holes.iter().try_for_each(|hole| file.punch(hole.start, hole.end - hole.start));
                tolerate(ErrorKind::Unsupported, punched)?;
                allocate(&*file, &extents)
            })
            .await
    }

    /// Writes runs of pieces, each at its offset, in requests of the size that suits the lane at the time.
    pub async fn write_runs(&self, file: &Arc<dyn Handle>, runs: &[(u64, Pieces)], lane: Lane) -> Outcome {
        let mut rest: VecDeque<_> = runs.iter().cloned().collect();
        let mut writes = FuturesUnordered::new();
        while let Some((offset, mut pieces)) = rest.pop_front() {
            let request = pieces.take_front(self.health.piece(lane) as usize * BLOCK);
            if !pieces.is_empty() {
                rest.push_front((offset + request.len() as u64, pieces));
            }
            writes.push(self.requests.write(file, offset, request, lane));
            if writes.len() >= lane.depth() {
                writes.next().await.transpose()?;
            }
        }
        while writes.next().await.transpose()?.is_some() {}
        Ok(())
    }

    /// Removes every chunk file, and each of their directories in which nobody has left a file of their own.
    pub async fn remove_all_chunks(&self) -> Outcome {
        let remove_if_empty = |directory: String| {
            self.requests.call(Lane::Foreground, move |volume| {
                tolerate(ErrorKind::NotFound, tolerate(ErrorKind::DirectoryNotEmpty, volume.remove_dir(&directory)))
            })
        };
        for directory in self.chunk_directories(Lane::Foreground).await? {
            for names in self.chunks_in(directory.clone(), Lane::Foreground).await?.chunks(64) {
                self.remove_chunks(names.to_vec()).await?;
            }
            remove_if_empty(directory).await?;
        }
        self.health.folder()?.forget_directories();
        remove_if_empty(CHUNKS.into()).await
    }
}
