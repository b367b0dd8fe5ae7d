//! The calls on a file's contents, with their limits.

use super::protection::{require_extensible, require_unprotected};
use super::{Fs, LARGEST_FILE, LONGEST_TARGET, Result};
use crate::disk::Fault;
use crate::file::{Incoming, Node, Seek, Span};
use crate::ids::{Epoch, Ino};
use crate::io::{Pieces, begin_change};
use crate::meta::Kind;
use crate::store::Capacity;
use rustix::io::Errno;
use std::ops::Range;
use std::sync::Arc;

const COPY_STEP: u64 = 1 << 20;
/// One call copies no more, since the kernel cannot interrupt it. Callers go on from a short count.
const LONGEST_COPY: u64 = 256 << 20;
/// About what an inode and its name take in the metadata.
const INODE_BYTES: u64 = 512;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Allocation {
    Reserve { keep_size: bool },
    Zero { keep_size: bool },
    Punch,
}

#[derive(Clone, Copy, Debug)]
pub struct Statistics {
    pub capacity: Capacity,
    pub inodes: u64,
    pub free_inodes: u64,
}

fn range(offset: u64, len: u64) -> Result<Range<u64>> {
    Ok(offset..offset.checked_add(len).filter(|end| *end <= LARGEST_FILE).ok_or(Errno::FBIG)?)
}

impl Fs {
    pub(super) async fn file(&self, ino: Ino) -> Result<Arc<Node>> {
        let node = self.node(ino).await?;
        match node.read(|inode| inode.kind) {
            Kind::File => Ok(node),
            Kind::Directory => Err(Errno::ISDIR),
            _ => Err(Errno::INVAL),
        }
    }

    pub async fn read(&self, ino: Ino, offset: u64, len: usize) -> Result<Pieces> {
        Ok(self.pool.files.reader.read(&*self.file(ino).await?, offset, len).await?)
    }

    pub async fn read_link(&self, ino: Ino) -> Result<Pieces> {
        let node = self.node(ino).await?;
        if node.read(|inode| inode.kind) == Kind::Symlink {
            Ok(self.pool.files.reader.read(&node, 0, LONGEST_TARGET).await?)
        } else {
            Err(Errno::INVAL)
        }
    }

    pub async fn write(
        &self,
        ino: Ino,
        pieces: impl AsRef<[Incoming]> + IntoIterator<Item = Incoming>,
        clear_set_ids: bool,
    ) -> Result<usize> {
        range(0, pieces.as_ref().last().map_or(0, Incoming::end))?;
        self.gate.slow_down().await;
        let _pass = self.pass(&[ino]).await?;
        let node = self.file(ino).await?;
        begin_change()?;
        self.drop_privileges(&node, clear_set_ids).await?;
        Ok(self.pool.files.writer.write(&node, pieces).await?)
    }

    /// A directory's sync covers every change to any name.
    pub async fn sync(&self, ino: Ino, data_only: bool) -> Result {
        let node = self.node(ino).await?;
        match node.read(|inode| inode.kind) {
            _ if ino.snapshot().is_some() => Ok(()),
            Kind::File => Ok(self.pool.files.publisher.sync(&node, data_only).await?),
            _ => Ok(self.pool.meta.flush_all().await?),
        }
    }

    pub async fn allocate(&self, ino: Ino, offset: u64, len: u64, how: Allocation, clear_set_ids: bool) -> Result {
        let pass = self.pass(&[ino]).await?;
        let (node, range) = (self.file(ino).await?, range(offset, len)?);
        if matches!(how, Allocation::Reserve { .. }) { require_extensible(&node) } else { require_unprotected(&node) }?;
        begin_change()?;
        self.drop_privileges(&node, clear_set_ids).await?;
        if matches!(how, Allocation::Punch | Allocation::Zero { .. }) {
            self.admit_replacing(Epoch(0)).await?;
            self.pool.files.shaper.punch(&node, range.clone()).await?;
        }
        let (Allocation::Reserve { keep_size } | Allocation::Zero { keep_size }) = how else { return Ok(()) };
        let (shaper, mut done) = (&self.pool.files.shaper, range.start);
        shaper.require_room(&node, &range).await?;
        drop(pass);
        // A pass for each step, or a snapshot that waits for all of them would keep other writers waiting too.
        while done < range.end {
            let _pass = self.pass(&[ino]).await?;
            done = shaper.reserve_some(&node, done..range.end).await?;
        }
        let _pass = self.pass(&[ino]).await?;
        Ok(shaper.finish_reserving(&node, if keep_size { 0 } else { range.end }).await?)
    }

    pub async fn seek(&self, ino: Ino, offset: u64, target: Seek) -> Result<u64> {
        self.pool.files.seeker.seek(&*self.file(ino).await?, offset, target).await?.ok_or(Errno::NXIO)
    }

    /// Returns the bytes copied. Whole chunks are shared, and a hole that lands past the target's end stays a hole.
    pub async fn copy(&self, from: (Ino, u64), to: (Ino, u64), len: u64, clear_set_ids: bool) -> Result<u64> {
        let pass = self.pass(&[to.0]).await?;
        let (source, target) = (self.file(from.0).await?, self.file(to.0).await?);
        let len = len.min(source.attributes().inode.size.saturating_sub(from.1));
        range(to.1, len)?;
        require_unprotected(&target)?;
        begin_change()?;
        self.drop_privileges(&target, clear_set_ids).await?;
        drop(pass);
        let (mut done, mut moved) = (0, 0);
        while done < len && moved < LONGEST_COPY {
            self.gate.slow_down().await;
            let step = async {
                let _pass = self.pass(&[to.0]).await?;
                self.copy_step(&source, from.1 + done, &target, to.1 + done, len - done).await
            };
            match step.await {
                Ok(0) => break,
                Ok(step) => (done, moved) = (done + step, moved + step.min(COPY_STEP)),
                Err(errno) if done == 0 => return Err(errno),
                Err(_) => break,
            }
        }
        Ok(done)
    }

    async fn copy_step(&self, source: &Arc<Node>, from: u64, target: &Arc<Node>, to: u64, len: u64) -> Result<u64> {
        // A damaged file is read, so that the copy meets the error.
        if !self.pool.files.damage.has(source.ino) {
            match self.pool.files.cloner.clone_some(source, target, Span { from, to, len }).await {
                Ok(0) | Err(Fault::NoSpace) => {}
                cloned => return Ok(cloned?),
            }
        }
        let attributes = source.attributes();
        let mut len = len.min(if attributes.occupied < attributes.inode.size { u64::MAX } else { COPY_STEP });
        if attributes.occupied < attributes.inode.size && to >= target.attributes().inode.size {
            let hole =
                self.pool.files.seeker.seek(source, from, Seek::Data).await?.map_or(len, |data| len.min(data - from));
            if hole > 0 {
                self.pool.files.shaper.truncate(target, to + hole).await?;
                return Ok(hole);
            }
            len = self.pool.files.seeker.seek(source, from, Seek::Hole).await?.map_or(len, |hole| len.min(hole - from));
        }
        // The next slot may be shared again.
        let to_border = self.pool.geometry.chunk_size() - from % self.pool.geometry.chunk_size();
        let data = self.pool.files.reader.read(source, from, len.min(COPY_STEP).min(to_border) as usize).await?;
        let mut done = 0;
        for piece in data.iter() {
            let written =
                self.pool.files.writer.write(target, Incoming::split(self.pool.geometry, to + done, piece)).await?;
            done += written as u64;
            if written < piece.len() {
                break;
            }
        }
        Ok(done)
    }

    /// Space depends on the number of copies, so it is told for the directory or file that asks.
    pub async fn statistics(&self, ino: Ino) -> Result<Statistics> {
        let capacity = self.pool.store.space.capacity(self.node(ino).await?.read(|inode| inode.copies));
        Ok(Statistics { capacity, inodes: self.pool.meta.counters().inodes, free_inodes: capacity.free / INODE_BYTES })
    }
}
