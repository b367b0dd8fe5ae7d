//! The chunk files of one disk: their names, their directories, and the ones kept open.

use super::ballast::Ballast;
use super::deletions::Watcher;
use super::flow::Kind;
use super::losses::Losses;
use super::room::{DESCRIPTOR_TRIES, descriptor_rest};
use super::{Disk, FOLDER, Fault, Lane, Outcome};
use crate::ids::{ChunkKey, Ino, Serial};
use crate::io::{Access, BLOCK, Handle, Pieces, Priority, Volume};
use futures_util::stream::{FuturesUnordered, StreamExt};
use lru::LruCache;
use parking_lot::Mutex;
use std::collections::{BTreeSet, HashSet, VecDeque};
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock};

/// A directory may be deleted again between being made and being used.
const CREATE_TRIES: usize = 8;
pub(super) const CHUNKS: &str = "chunks";

/// Names one copy of a chunk. No two copies ever share a serial, so a late write or unlink cannot hit the wrong one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FileName {
    pub key: ChunkKey,
    pub serial: Serial,
}

impl FileName {
    /// Files made at about the same time share a directory, so that one sync covers them.
    pub(super) fn directory(&self) -> String {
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

#[derive(Default)]
struct Directories {
    known: HashSet<String>,
    unsynced: BTreeSet<String>,
    /// A failed sync may have lost any name made before it, and a retry would not tell.
    failure: Option<Fault>,
}

type OpenChunk = (FileName, Arc<dyn Handle>);

/// The pool's folder on an attached disk.
pub(super) struct Folder {
    pub volume: Arc<dyn Volume>,
    /// Held for the whole of a change to the ballast, and taken before the ledger.
    pub ballast: Mutex<Ballast>,
    pub watcher: OnceLock<Watcher>,
    /// Taken before `open`.
    pub losses: Mutex<Losses>,
    open: Mutex<LruCache<Serial, OpenChunk>>,
    directories: Mutex<Directories>,
    /// Held for the whole of a sync of directories, so that nobody takes one under way for done.
    syncing: Mutex<()>,
}

fn tolerate(expected: ErrorKind, outcome: io::Result<()>) -> io::Result<()> {
    outcome.or_else(|error| if error.kind() == expected { Ok(()) } else { Err(error) })
}

fn allocate(file: &dyn Handle, extents: &[Range<u64>]) -> io::Result<()> {
    let allocated = extents.iter().try_for_each(|extent| file.allocate(extent.start, extent.end - extent.start));
    tolerate(ErrorKind::Unsupported, allocated)
}

impl Folder {
    pub fn new(volume: Arc<dyn Volume>) -> Folder {
        Folder {
            volume,
            ballast: Mutex::default(),
            watcher: OnceLock::new(),
            losses: Mutex::default(),
            open: Mutex::new(LruCache::unbounded()),
            directories: Mutex::default(),
            syncing: Mutex::new(()),
        }
    }

    /// Closes the chunk files that are open only in case they are wanted again.
    pub fn close_idle_files(&self) {
        let idle = std::mem::replace(&mut *self.open.lock(), LruCache::unbounded());
        drop(idle);
    }

    fn open(&self, name: FileName, access: Access, keep: usize) -> io::Result<Arc<dyn Handle>> {
        let file = match self.volume.open(&name.path(), access) {
            Err(error) if error.kind() == ErrorKind::NotFound && !access.create => {
                return self.losses.lock().kept_open(name.serial).ok_or(error);
            }
            file => file?,
        };
        drop(self.keep_open(name, file.clone(), keep));
        Ok(file)
    }

    /// Returns the files that make way, to be closed with no lock held.
    pub fn keep_open(&self, name: FileName, file: Arc<dyn Handle>, keep: usize) -> Vec<OpenChunk> {
        let mut open = self.open.lock();
        let replaced = open.put(name.serial, (name, file));
        (keep..open.len()).filter_map(|_| Some(open.pop_lru()?.1)).chain(replaced).collect()
    }

    pub fn opened(&self, serial: Serial) -> Option<Arc<dyn Handle>> {
        self.open.lock().get(&serial).map(|(_, file)| file.clone())
    }

    pub fn open_files(&self) -> Vec<OpenChunk> {
        self.open.lock().iter().map(|(_, open)| open.clone()).collect()
    }

    /// Does something that puts a name into `directory`, which is made first if it is new or was deleted.
    fn add_name<T>(&self, directory: String, add: impl Fn() -> io::Result<T>) -> io::Result<T> {
        let mut outcome = Err(ErrorKind::NotFound.into());
        for tries in 0..CREATE_TRIES {
            if tries > 0 {
                self.volume.revive(FOLDER)?;
                self.watch(".");
            }
            let is_there = tries == 0 && self.directories.lock().known.contains(&directory);
            outcome = if is_there { Ok(()) } else { self.make_directory(&directory) }.and_then(|()| add());
            if !outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::NotFound) {
                break;
            }
        }
        outcome.inspect(|_| _ = self.directories.lock().unsynced.insert(directory))
    }

    fn make_directory(&self, directory: &str) -> io::Result<()> {
        for name in [CHUNKS, directory] {
            tolerate(ErrorKind::AlreadyExists, self.volume.make_dir(name))?;
            self.watch(name);
        }
        let directories = &mut *self.directories.lock();
        directories.unsynced.extend([".".into(), CHUNKS.into()]);
        directories.known.insert(directory.into());
        Ok(())
    }

    pub fn create(&self, name: FileName, keep: usize) -> io::Result<Arc<dyn Handle>> {
        self.add_name(name.directory(), || self.open(name, Access { write: true, create: true, direct: true }, keep))
    }

    pub fn rename(&self, from: FileName, to: FileName) -> io::Result<()> {
        self.add_name(to.directory(), || self.remove_name(from, || self.volume.rename(&from.path(), &to.path())))
    }

    /// Does something that takes a file's name away, so that the watcher does not report it as somebody else's deletion.
    fn remove_name(&self, name: FileName, remove: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
        self.losses.lock().expect(name);
        remove().inspect_err(|_| _ = self.losses.lock().was_expected(name))
    }

    fn sync_names(&self) -> io::Result<()> {
        // The foreground may wait behind this lock, so its holder must not be starved.
        Priority::Foreground.adopt();
        let _syncing = self.syncing.lock();
        let mut unsynced = std::mem::take(&mut self.directories.lock().unsynced);
        while let Some(directory) = unsynced.first() {
            if let Err(error) = self.volume.sync_dir(directory) {
                let (fault, directories) = (Fault::from(&error), &mut *self.directories.lock());
                // Short of descriptors or memory, the sync was never tried, and can be.
                if fault.blames_disk() || fault == Fault::NoSpace {
                    directories.failure = Some(fault);
                } else if fault == Fault::Vanished {
                    directories.known.remove(directory);
                    unsynced.pop_first();
                    // Its files' deletion has been heard of, and they are put back. To fail would drop their data.
                    if self.watcher.get().is_some() {
                        continue;
                    }
                }
                directories.unsynced.append(&mut unsynced);
                return Err(error);
            }
            unsynced.pop_first();
        }
        Ok(())
    }
}

impl Disk {
    pub(super) fn files_to_keep(&self) -> usize {
        let disks = self.shared.disk_count.load(Ordering::Relaxed).max(1) as u64;
        // The other half is for the files in use, the metadata and the daemon's own.
        let allowed = (self.shared.descriptor_limit.load(Ordering::Relaxed) / 2).saturating_sub(disks);
        (allowed.min(self.shared.settings().open_files.into()) / disks).max(1) as usize
    }

    /// Opens a file, and waits a moment for a descriptor if there is none.
    async fn open_with_retries(
        self: &Arc<Self>,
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
            match self.perform(Kind::Call, lane, attempt).await {
                Err(fault) if fault.is_process_limit() => crate::io::sleep(descriptor_rest(tries)).await,
                outcome => return outcome,
            }
        }
        self.perform(Kind::Call, lane, open).await
    }

    pub async fn open_chunk(self: &Arc<Self>, name: FileName, lane: Lane) -> Outcome<Arc<dyn Handle>> {
        if let Some(file) = self.folder()?.opened(name.serial) {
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
    pub async fn create_chunk(
        self: &Arc<Self>,
        name: FileName,
        extents: Vec<Range<u64>>,
        lane: Lane,
    ) -> Outcome<Arc<dyn Handle>> {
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
        let disk = self.clone();
        let name_lost = self.perform(kind, lane, move |folder| {
            last.map_or(Ok(()), |(offset, pieces)| file.write(&mut pieces.slices(), offset))?;
            file.sync()?;
            disk.make_clock_due();
            if !is_new {
                return Ok(None);
            }
            let mut synced = folder.sync_names();
            if synced.as_ref().is_err_and(|error| Fault::from(error).is_process_limit()) {
                synced = disk.retry_on_shortage(|| folder.sync_names());
            }
            let failure = folder.directories.lock().failure;
            if failure.is_some() { Ok(failure) } else { synced.map(|()| None) }
        });
        name_lost.await?.map_or(Ok(()), |fault| {
            self.set_damaged();
            Err(fault)
        })
    }

    /// Drops a chunk file from the open ones, so that its next use shows whether it still has its name.
    pub async fn reopen_chunk(self: &Arc<Self>, name: FileName, lane: Lane) -> Outcome<Arc<dyn Handle>> {
        self.hear_deletions();
        let stale = self.folder()?.open.lock().pop(&name.serial);
        if let Some((_, stale)) = stale {
            self.call(lane, move |_| {
                stale.uncache();
                Ok(())
            })
            .await?;
        }
        self.open_chunk(name, lane).await
    }

    pub async fn remove_chunks(self: &Arc<Self>, names: Vec<FileName>) -> Outcome {
        self.perform(Kind::Call, Lane::Foreground, move |folder| {
            names.iter().try_for_each(|name| {
                let file = folder.open.lock().pop(&name.serial);
                let kept = folder.losses.lock().forget(name.serial);
                drop((file, kept));
                // A copy that was given up before its first write has no file, and maybe no directory.
                let removed = folder.remove_name(*name, || folder.volume.remove(&name.path()));
                tolerate(
                    ErrorKind::NotFound,
                    removed.map(|()| _ = folder.directories.lock().unsynced.insert(name.directory())),
                )
            })
        })
        .await
    }

    pub async fn chunk_directories(self: &Arc<Self>, lane: Lane) -> Outcome<Vec<String>> {
        match self.call(lane, |volume| volume.list(CHUNKS)).await {
            Err(Fault::Vanished) => Ok(Vec::new()),
            names => Ok(names?.iter().filter(|name| name.len() == 3).map(|name| format!("{CHUNKS}/{name}")).collect()),
        }
    }

    pub async fn chunks_in(self: &Arc<Self>, directory: String, lane: Lane) -> Outcome<Vec<FileName>> {
        let names = self.call(lane, move |volume| volume.list(&directory)).await?;
        Ok(names.iter().filter_map(|name| FileName::parse(name)).collect())
    }

    /// Makes the removals so far durable.
    pub async fn sync_removals(self: &Arc<Self>) -> Outcome {
        self.perform(Kind::Sync, Lane::Foreground, Folder::sync_names).await
    }

    /// Punches `holes` in a chunk file and then allocates `extents`, as far as the filesystem can do either.
    pub async fn shape_chunk(
        self: &Arc<Self>,
        file: &Arc<dyn Handle>,
        holes: Vec<Range<u64>>,
        extents: Vec<Range<u64>>,
        lane: Lane,
    ) -> Outcome {
        if holes.is_empty() && extents.is_empty() {
            return Ok(());
        }
        let file = file.clone();
        self.call(lane, move |_| {
            let punched = holes.iter().try_for_each(|hole| file.punch(hole.start, hole.end - hole.start));
            tolerate(ErrorKind::Unsupported, punched)?;
            allocate(&*file, &extents)
        })
        .await
    }

    /// Writes runs of pieces, each at its offset, in requests of the size that suits the lane at the time.
    pub async fn write_runs(self: &Arc<Self>, file: &Arc<dyn Handle>, runs: &[(u64, Pieces)], lane: Lane) -> Outcome {
        let mut rest: VecDeque<_> = runs.iter().cloned().collect();
        let mut writes = FuturesUnordered::new();
        while let Some((offset, mut pieces)) = rest.pop_front() {
            let request = pieces.take_front(self.piece(lane) as usize * BLOCK);
            if !pieces.is_empty() {
                rest.push_front((offset + request.len() as u64, pieces));
            }
            writes.push(self.write(file, offset, request, lane));
            if writes.len() >= lane.depth() {
                writes.next().await.transpose()?;
            }
        }
        while writes.next().await.transpose()?.is_some() {}
        Ok(())
    }

    /// Removes every chunk file, and each of their directories in which nobody has left a file of their own.
    pub async fn remove_all_chunks(self: &Arc<Self>) -> Outcome {
        let remove_if_empty = |directory: String| {
            self.call(Lane::Foreground, move |volume| {
                tolerate(ErrorKind::NotFound, tolerate(ErrorKind::DirectoryNotEmpty, volume.remove_dir(&directory)))
            })
        };
        for directory in self.chunk_directories(Lane::Foreground).await? {
            for names in self.chunks_in(directory.clone(), Lane::Foreground).await?.chunks(64) {
                self.remove_chunks(names.to_vec()).await?;
            }
            remove_if_empty(directory).await?;
        }
        *self.folder()?.directories.lock() = Directories::default();
        remove_if_empty(CHUNKS.into()).await
    }
}
