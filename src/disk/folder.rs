//! The pool's folder on an attached disk: its directories, the files kept open, and which names have gone.

use super::ballast::Ballast;
use super::chunk_file::CHUNKS;
use super::health::Health;
use super::losses::Losses;
use super::{FOLDER, Fault, FileName};
use crate::events::{self, Level};
use crate::ids::Serial;
use crate::io::{Access, Buffer, Deletion, Handle, Listener, Priority, Volume};
use lru::LruCache;
use parking_lot::Mutex;
use std::collections::{BTreeSet, HashSet};
use std::io::{self, ErrorKind, IoSlice};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};

/// A directory may be deleted again between being made and being used.
const CREATE_TRIES: usize = 8;

/// Who is told of a folder's deletions.
struct Watcher {
    listener: Listener,
    health: Weak<Health>,
    has_complained: AtomicBool,
}

#[derive(Default)]
struct Directories {
    known: HashSet<String>,
    unsynced: BTreeSet<String>,
    /// A failed sync may have lost any name made before it, and a retry would not tell.
    failure: Option<Fault>,
}

type OpenChunk = (FileName, Arc<dyn Handle>);

pub(super) struct Folder {
    pub volume: Arc<dyn Volume>,
    /// Held for the whole of a change to the ballast, and taken before the ledger.
    pub ballast: Mutex<Ballast>,
    watcher: OnceLock<Watcher>,
    /// Taken before `open`.
    pub losses: Mutex<Losses>,
    open: Mutex<LruCache<Serial, OpenChunk>>,
    directories: Mutex<Directories>,
    /// Held for the whole of a sync of directories, so that nobody takes one under way for done.
    syncing: Mutex<()>,
}

pub(super) fn tolerate(expected: ErrorKind, outcome: io::Result<()>) -> io::Result<()> {
    outcome.or_else(|error| if error.kind() == expected { Ok(()) } else { Err(error) })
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

    pub fn open(&self, name: FileName, access: Access, keep: usize) -> io::Result<Arc<dyn Handle>> {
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
    fn keep_open(&self, name: FileName, file: Arc<dyn Handle>, keep: usize) -> Vec<OpenChunk> {
        let mut open = self.open.lock();
        let replaced = open.put(name.serial, (name, file));
        (keep..open.len()).filter_map(|_| Some(open.pop_lru()?.1)).chain(replaced).collect()
    }

    pub fn opened(&self, serial: Serial) -> Option<Arc<dyn Handle>> {
        self.open.lock().get(&serial).map(|(_, file)| file.clone())
    }

    pub fn take_opened(&self, serial: Serial) -> Option<Arc<dyn Handle>> {
        self.open.lock().pop(&serial).map(|(_, file)| file)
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

    fn rename(&self, from: FileName, to: FileName) -> io::Result<()> {
        self.add_name(to.directory(), || self.remove_name(from, || self.volume.rename(&from.path(), &to.path())))
    }

    /// Does something that takes a file's name away, so that the watcher does not report it as somebody else's deletion.
    fn remove_name(&self, name: FileName, remove: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
        self.losses.lock().expect(name);
        remove().inspect_err(|_| _ = self.losses.lock().was_expected(name))
    }

    pub fn sync_names(&self) -> io::Result<()> {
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
                    if self.is_watched() {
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

    /// A failed sync of directories, after which no name made before it can be relied on.
    pub fn naming_failure(&self) -> Option<Fault> {
        self.directories.lock().failure
    }

    /// For when they have been removed.
    pub fn forget_directories(&self) {
        *self.directories.lock() = Directories::default();
    }

    /// Succeeds if there is no such file.
    pub fn remove(&self, name: FileName) -> io::Result<()> {
        let file = self.take_opened(name.serial);
        let kept = self.losses.lock().forget(name.serial);
        drop((file, kept));
        // A copy that was given up before its first write has no file, and maybe no directory.
        let removed = self.remove_name(name, || self.volume.remove(&name.path()));
        tolerate(ErrorKind::NotFound, removed.map(|()| _ = self.directories.lock().unsynced.insert(name.directory())))
    }

    pub fn is_watched(&self) -> bool {
        self.watcher.get().is_some()
    }

    /// `health` is told if a directory cannot be watched.
    pub fn start_watching(&self, listener: Listener, health: &Arc<Health>) {
        self.watcher.get_or_init(|| Watcher { listener, health: Arc::downgrade(health), has_complained: false.into() });
    }

    /// Does nothing until the disk is watched.
    pub fn watch(&self, directory: &str) {
        let Some(watcher) = self.watcher.get() else { return };
        match self.volume.watch(directory, &watcher.listener) {
            Ok(()) => self.losses.lock().note_watched(directory),
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            Err(error) => {
                if let Some(health) = watcher.health.upgrade().filter(|_| !watcher.has_complained.swap(true, Relaxed)) {
                    let what = format!(
                        "cannot be watched for deletions: {error}; raise the limits in /proc/sys/fs/inotify, and mount again"
                    );
                    health.record(Level::Warning, events::Kind::Disk, &what);
                }
            }
        }
    }

    /// Returns whether there is something to look into.
    pub fn hear(&self, deletion: Deletion<'_>) -> bool {
        let losses = &mut *self.losses.lock();
        match deletion {
            Deletion::Untold => losses.note_overflow(),
            Deletion::Of { directory: "." | CHUNKS, .. } => losses.checks.top = true,
            Deletion::Of { name, .. } => match FileName::parse(name) {
                Some(name) if !losses.was_expected(name) => losses.note_lost(name, self.opened(name.serial)),
                _ => return false,
            },
        }
        true
    }

    pub fn rewrite(&self, name: FileName, draft: FileName, extents: &[Range<u64>], keep: usize) -> io::Result<()> {
        let old = self.losses.lock().kept_open(name.serial).ok_or(ErrorKind::NotFound)?;
        let new = self.create(draft, keep)?;
        for extent in extents {
            for offset in extent.clone().step_by(Buffer::LARGEST) {
                let mut buffer = Buffer::new(Buffer::LARGEST.min((extent.end - offset) as usize));
                old.read(&mut buffer, offset)?;
                new.write(&mut [IoSlice::new(&buffer)], offset)?;
            }
        }
        new.sync()?;
        self.rename(draft, name)?;
        // From here on a deletion is one of the new file, and must find its descriptor.
        let _old = {
            let mut losses = self.losses.lock();
            (self.keep_open(name, new, keep), losses.forget(name.serial))
        };
        // A deletion of the new file may have been reported already, and mistaken for that of the old one.
        if self.volume.open(&name.path(), Access::default()).is_err_and(|error| error.kind() == ErrorKind::NotFound) {
            self.losses.lock().note_lost(name, self.opened(name.serial));
        }
        Ok(())
    }
}
