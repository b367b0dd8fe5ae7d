//! Hearing that somebody else deletes from a disk's folder, and putting chunk files back from their descriptors.

use super::chunk_file::{CHUNKS, Folder};
use super::flow::Kind;
use super::losses::PendingChecks;
use super::{Disk, FOLDER, Fault, FileName, Lane, Outcome, clock, label};
use crate::events::{self, Level};
use crate::ids::Serial;
use crate::io::{Access, Buffer, Deletion, Listener};
use std::io::{self, ErrorKind, IoSlice};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};

/// Who is told of a folder's deletions.
pub(super) struct Watcher {
    listener: Listener,
    disk: Weak<Disk>,
    has_complained: AtomicBool,
}

/// What the top of a folder holds.
pub struct FolderListing(Vec<String>);

impl FolderListing {
    pub fn has_all(&self, names: &[&str]) -> bool {
        names.iter().all(|name| self.0.iter().any(|present| present == name))
    }

    pub fn has_labels(&self) -> bool {
        self.has_all(&label::FILES)
    }

    pub fn has_clock(&self) -> bool {
        self.has_all(&[clock::FILE])
    }
}

impl Folder {
    /// Does nothing until the disk is watched.
    pub(super) fn watch(&self, directory: &str) {
        let Some(watcher) = self.watcher.get() else { return };
        match self.volume.watch(directory, &watcher.listener) {
            Ok(()) => self.losses.lock().note_watched(directory),
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            Err(error) => {
                if let Some(disk) = watcher.disk.upgrade().filter(|_| !watcher.has_complained.swap(true, Relaxed)) {
                    let what = format!(
                        "cannot be watched for deletions: {error}; raise the limits in /proc/sys/fs/inotify, and mount again"
                    );
                    disk.record(Level::Warning, events::Kind::Disk, &what);
                }
            }
        }
    }

    /// Returns whether there is something to look into.
    fn hear(&self, deletion: Deletion<'_>) -> bool {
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

    fn rewrite(&self, name: FileName, draft: FileName, extents: &[Range<u64>], keep: usize) -> io::Result<()> {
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

impl Disk {
    fn with_losses<T: Default>(&self, look: impl FnOnce(&mut super::losses::Losses) -> T) -> T {
        self.folder().map(|folder| look(&mut folder.losses.lock())).unwrap_or_default()
    }

    pub fn is_watched(&self) -> bool {
        self.folder().is_ok_and(|folder| folder.watcher.get().is_some())
    }

    /// Hears of deletions from now on, for as long as the disk stays attached.
    pub async fn watch_for_deletions(self: &Arc<Self>) -> Outcome {
        let (folder, shared) = (self.folder()?, self.shared.clone());
        let folder_there = Arc::downgrade(&folder);
        let listener: Listener = Arc::new(move |deletion| {
            if folder_there.upgrade().is_some_and(|folder| folder.hear(deletion)) {
                shared.deletions.ring();
            }
        });
        folder.watcher.get_or_init(|| Watcher { listener, disk: Arc::downgrade(self), has_complained: false.into() });
        drop(folder);
        self.perform(Kind::Call, Lane::Foreground, |folder| Ok([".", CHUNKS].map(|name| folder.watch(name)))).await?;
        for directory in self.chunk_directories(Lane::Foreground).await? {
            let watch = move |folder: &Folder| {
                folder.watch(&directory);
                Ok(())
            };
            self.perform(Kind::Call, Lane::Foreground, watch).await?;
        }
        Ok(())
    }

    /// Returns once every deletion so far has been heard of. It reaches no drive.
    pub fn hear_deletions(&self) {
        if let Ok(folder) = self.folder() {
            folder.volume.hear_deletions();
        }
    }

    pub fn pending_checks(&self) -> PendingChecks {
        self.with_losses(|losses| losses.checks)
    }

    pub fn take_pending_checks(&self) -> PendingChecks {
        self.with_losses(|losses| std::mem::take(&mut losses.checks))
    }

    /// Has them looked into at the next chance.
    pub fn request_checks(&self, checks: PendingChecks) {
        self.with_losses(|losses| {
            losses.checks =
                PendingChecks { top: losses.checks.top | checks.top, chunks: losses.checks.chunks | checks.chunks }
        });
    }

    /// The deleted chunk files that have not been dealt with. They need not all be listed copies.
    pub fn lost_chunks(&self) -> Vec<FileName> {
        self.with_losses(|losses| losses.lost())
    }

    pub fn has_lost_chunks(&self) -> bool {
        self.with_losses(|losses| losses.has_lost_any())
    }

    pub fn has_lost(&self, copy: Serial) -> bool {
        self.with_losses(|losses| losses.is_lost(copy))
    }

    /// Whether a deleted chunk file can still be read and written.
    pub fn keeps_open(&self, copy: Serial) -> bool {
        self.with_losses(|losses| losses.kept_open(copy)).is_some()
    }

    pub async fn has_chunk(self: &Arc<Self>, name: FileName) -> Outcome<bool> {
        match self.call(Lane::Foreground, move |folder| folder.open(&name.path(), Access::default()).map(drop)).await {
            Err(Fault::Vanished) => Ok(false),
            opened => opened.map(|()| true),
        }
    }

    pub fn forget_loss(&self, copy: Serial) {
        if let Some(file) = self.with_losses(|losses| losses.forget(copy)) {
            self.shared.workers.call(crate::io::Priority::Foreground, move || drop(file));
        }
    }

    /// Lists the top of the folder, after making it again if it was deleted.
    pub async fn list_folder(self: &Arc<Self>) -> Outcome<FolderListing> {
        let may_write = !self.shared.read_only;
        self.perform(Kind::Call, Lane::Foreground, move |folder| {
            if may_write {
                folder.volume.revive(FOLDER)?;
                folder.watch(".");
            }
            folder.volume.list(".").map(FolderListing)
        })
        .await
    }

    /// For when deletions went unheard: finds those among the files that are open, before they are closed.
    pub async fn find_lost_open_files(self: &Arc<Self>) -> Outcome {
        self.perform(Kind::Call, Lane::Foreground, |folder| {
            for (name, file) in folder.open_files() {
                match folder.volume.open(&name.path(), Access::default()) {
                    Err(error) if error.kind() == ErrorKind::NotFound => {
                        folder.losses.lock().note_lost(name, Some(file))
                    }
                    other => drop(other?),
                }
            }
            Ok(())
        })
        .await
    }

    /// Gives a deleted chunk file its name back, durably, by copying `extents` from its descriptor. Nothing may write to
    /// it meanwhile. The copy is made under the unused serial `draft`, so a crash leaves only something to sweep.
    pub async fn rewrite_chunk(self: &Arc<Self>, name: FileName, draft: Serial, extents: Vec<Range<u64>>) -> Outcome {
        let (draft, keep) = (FileName { serial: draft, ..name }, self.files_to_keep());
        let rewrite = move |folder: &Folder| folder.rewrite(name, draft, &extents, keep);
        let rewritten = self.perform(Kind::Sync, Lane::Foreground, rewrite).await;
        let removed = self.remove_chunks(vec![draft]).await;
        rewritten.and(removed)?;
        self.sync_removals().await?;
        if self.has_lost(name.serial) { Err(Fault::Vanished) } else { Ok(()) }
    }
}
