//! Blocking calls on a pool's snapshots.

use super::{Check, Files, Rig};
use bytes::Bytes;
use keelfs::ids::Ino;
use keelfs::io::BLOCK;
use keelfs::meta::{DATA, Origin, Snapshot};
use keelfs::snapshots::Restored;
use std::time::Duration;

fn as_bytes(names: &[impl AsRef<str>]) -> Vec<Bytes> {
    names.iter().map(|name| Bytes::copy_from_slice(name.as_ref().as_bytes())).collect()
}

impl Rig {
    pub fn snapshot(&self, name: &str) -> Check<Snapshot> {
        Ok(self.run(self.snapshots.create(Some(name.as_bytes()), Origin::Person))?)
    }

    pub fn delete_snapshots(&self, names: &[impl AsRef<str>]) -> Check {
        Ok(self.run(self.snapshots.delete(&as_bytes(names)))?)
    }

    pub fn would_free(&self, names: &[impl AsRef<str>]) -> Check<u64> {
        Ok(self.run(self.snapshots.would_free(&as_bytes(names)))?)
    }

    pub fn restore(&self, name: &str, path: &[&str]) -> Check<Restored> {
        Ok(self.run(self.snapshots.restore(name.as_bytes(), &as_bytes(path), false))?)
    }

    pub fn merge(&self) -> Check {
        Ok(self.run(self.pool.files.merger.merge_all(Duration::ZERO))?)
    }

    /// Oldest first.
    pub fn snapshot_names(&self) -> Vec<String> {
        self.pool.files.snapshots.list().iter().map(|it| String::from_utf8_lossy(&it.name).into()).collect()
    }

    pub fn snapshot_root(&self, name: &str) -> Check<Ino> {
        Ok(self.find(self.find(Ino::ROOT, ".snapshots")?, name)?)
    }

    /// Of a directory that has only files.
    pub fn files_in(&self, directory: Ino) -> Check<Files> {
        self.list(directory)?.into_iter().map(|(name, ino)| Ok((name, self.contents(ino)?))).collect()
    }

    /// Makes all changes durable, and frees all that is due.
    pub fn settle(&self) -> Check {
        self.run(self.pool.files.publisher.sync_all())?;
        Ok(self.run(self.pool.files.reclaimer.reclaim(None))?)
    }

    /// The bytes that only snapshots keep, once the pool has settled.
    pub fn held(&self) -> Check<u64> {
        self.settle().map(|()| self.pool.files.snapshots.held())
    }

    /// The bytes of one copy of all chunks, once the pool has settled. The list that starts a pack does not count.
    pub fn stored(&self) -> Check<u64> {
        self.settle()?;
        let blocks =
            self.chunks()?.into_iter().map(|(key, it)| it.occupied().count() - u32::from(key.ino == Ino::PACKS));
        Ok(u64::from(blocks.sum::<u32>()) * BLOCK as u64)
    }

    /// The bytes of files and links that are in the metadata.
    pub fn stored_inline(&self) -> Check<u64> {
        Ok(self.run(DATA.scan(&self.pool.meta).all())?.iter().map(|(_, bytes)| bytes.len() as u64).sum())
    }
}
