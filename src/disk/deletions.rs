//! Hearing that somebody else deletes from a disk's folder, and putting chunk files back from their descriptors.

use super::chunk_file::{CHUNKS, ChunkFiles};
use super::flow::Kind;
use super::folder::Folder;
use super::health::Health;
use super::losses::{Losses, PendingChecks};
use super::requests::Requests;
use super::{FOLDER, Fault, FileName, Lane, Outcome, Shared, clock, label};
use crate::ids::Serial;
use crate::io::{Access, Listener};
use std::io::ErrorKind;
use std::ops::Range;
use std::sync::Arc;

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

pub(super) struct Deletions {
    shared: Arc<Shared>,
    health: Arc<Health>,
    requests: Arc<Requests>,
    chunks: Arc<ChunkFiles>,
}

impl Deletions {
    pub fn new(
        shared: &Arc<Shared>,
        health: &Arc<Health>,
        requests: &Arc<Requests>,
        chunks: &Arc<ChunkFiles>,
    ) -> Arc<Self> {
        Arc::new(Self {
            shared: shared.clone(),
            health: health.clone(),
            requests: requests.clone(),
            chunks: chunks.clone(),
        })
    }

    fn with_losses<T: Default>(&self, look: impl FnOnce(&mut Losses) -> T) -> T {
        self.health.folder().map(|folder| look(&mut folder.losses.lock())).unwrap_or_default()
    }

    pub fn is_watched(&self) -> bool {
        self.health.folder().is_ok_and(|folder| folder.is_watched())
    }

    /// Hears of deletions from now on, for as long as the disk stays attached.
    pub async fn watch_for_deletions(&self) -> Outcome {
        let (folder, shared) = (self.health.folder()?, self.shared.clone());
        let folder_there = Arc::downgrade(&folder);
        let listener: Listener = Arc::new(move |deletion| {
            if folder_there.upgrade().is_some_and(|folder| folder.hear(deletion)) {
                shared.deletions.ring();
            }
        });
        folder.start_watching(listener, &self.health);
        drop(folder);
        self.requests
            .perform(Kind::Call, Lane::Foreground, |folder| Ok([".", CHUNKS].map(|name| folder.watch(name))))
            .await?;
        for directory in self.chunks.chunk_directories(Lane::Foreground).await? {
            let watch = move |folder: &Folder| {
                folder.watch(&directory);
                Ok(())
            };
            self.requests.perform(Kind::Call, Lane::Foreground, watch).await?;
        }
        Ok(())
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

    pub async fn has_chunk(&self, name: FileName) -> Outcome<bool> {
        match self
            .requests
            .call(Lane::Foreground, move |folder| folder.open(&name.path(), Access::default()).map(drop))
            .await
        {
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
    pub async fn list_folder(&self) -> Outcome<FolderListing> {
        let may_write = !self.shared.read_only;
        self.requests
            .perform(Kind::Call, Lane::Foreground, move |folder| {
                if may_write {
                    folder.volume.revive(FOLDER)?;
                    folder.watch(".");
                }
                folder.volume.list(".").map(FolderListing)
            })
            .await
    }

    /// For when deletions went unheard: finds those among the files that are open, before they are closed.
    pub async fn find_lost_open_files(&self) -> Outcome {
        self.requests
            .perform(Kind::Call, Lane::Foreground, |folder| {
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
    pub async fn rewrite_chunk(&self, name: FileName, draft: Serial, extents: Vec<Range<u64>>) -> Outcome {
        let (draft, keep) = (FileName { serial: draft, ..name }, self.chunks.files_to_keep());
        let rewrite = move |folder: &Folder| folder.rewrite(name, draft, &extents, keep);
        let rewritten = self.requests.perform(Kind::Sync, Lane::Foreground, rewrite).await;
        let removed = self.chunks.remove_chunks(vec![draft]).await;
        rewritten.and(removed)?;
        self.chunks.sync_removals().await?;
        if self.has_lost(name.serial) { Err(Fault::Vanished) } else { Ok(()) }
    }
}
