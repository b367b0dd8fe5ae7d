//! Keeping the kernel's cache in step with snapshots and restores, which do not come through the mount.

use super::page_cache::WHOLE;
use super::serving::Server;
use super::syncing::take_dirty_pages;
use crate::fs::Stale;
use crate::meta::Kind;
use crate::snapshots::Kernel;
use futures_util::future::{BoxFuture, FutureExt};

impl Kernel for Server {
    fn write_back(&self) -> BoxFuture<'_, ()> {
        // A failure stays with its file, for that file's next sync to report.
        take_dirty_pages(self.cache(), self.device.get().copied(), self.timeout()).map(drop).boxed()
    }

    fn doubt_names(&self) {
        self.cache().set_doubting_names(true);
    }

    fn forget(&self, stale: Stale) -> BoxFuture<'_, ()> {
        let forget = async move {
            self.cache().forget_names(stale.names).await;
            self.cache().set_doubting_names(false);
            let mut directories = Vec::new();
            // A file's pages are still right, since its inode was replaced and not changed.
            for ino in stale.inodes {
                match self.fs.attributes(ino).await {
                    Ok(found) if found.inode.kind == Kind::Directory => directories.push((ino, WHOLE)),
                    _ => self.cache().forget_attributes(ino),
                }
            }
            self.cache().evict(directories).await;
        };
        forget.boxed()
    }
}
