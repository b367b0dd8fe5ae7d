//! The requests on a file's contents that must take account of the kernel's cache.

use super::convert::is_sparse;
use super::page_cache::WHOLE;
use super::serving::Server;
use super::{atime, privileges};
use crate::file::{Attributes, Incoming, Seek};
use crate::fs::Result;
use crate::ids::Ino;
use crate::io::{self, Pieces};
use futures_util::future::select_all;
use rustix::io::Errno;
use smallvec::SmallVec;
use std::ops::Range;
use std::time::Duration;

/// The kernel does not tell whether the target of a copy was opened with `O_SYNC`. It honours that when it copies by
/// itself, so it is left the copies that are shorter than this and than a chunk. A longer one is committed.
const LEAST_COPY: u64 = 8 << 20;
/// Bounds the wait for queued writes while some mapping is dirtied without a pause.
const QUEUED_WRITES: Duration = Duration::from_secs(1);
/// A seek that takes longer is waiting for some disk.
const SEEK_PATIENCE: Duration = Duration::from_millis(100);

pub async fn read(server: &Server, ino: Ino, offset: u64, len: usize) -> Result<Pieces> {
    let may_meet_hole = is_sparse(&server.fs.attributes(ino).await?);
    let data = server.fs.read(ino, offset, len).await?;
    if may_meet_hole {
        server.holes.note(ino, offset, &data);
    }
    Ok(data)
}

/// `unprivileged` is the writer, unless it may keep set-id bits.
pub async fn write(
    server: &Server,
    ino: Ino,
    pieces: SmallVec<Incoming, 1>,
    unprivileged: Option<u32>,
    (offset, appends): (u64, bool),
) -> Result<usize> {
    server.fs.require_writable(ino, offset, appends).await?;
    if let Some(pid) = unprivileged {
        privileges::before_change(&server.fs, ino, pid).await?;
    }
    server.fs.write(ino, pieces, unprivileged.is_some()).await
}

/// Takes the refused part of a write out of the kernel's cache.
pub async fn retract(server: &Server, ino: Ino, refused: Range<u64>, is_write_back: bool) {
    let size = server.fs.attributes(ino).await.map_or(u64::MAX, |found| found.inode.size);
    server.cache().evict_refused(ino, refused, size, is_write_back).await;
}

/// Comes before process `pid` sets a file's time, which the writing back of its earlier stores would change again.
pub async fn take_stores_of(server: &Server, pid: u32, ino: Ino) {
    let Some(device) = server.device.get() else { return };
    if server.mappers.mapped_by(pid, *device, &server.fs.pool.workers).await.contains(&ino) {
        take_back(server, ino, vec![WHOLE]).await;
    }
}

/// Counts the blocks that mappings have filled.
pub async fn attributes(server: &Server, ino: Ino) -> Result<Attributes> {
    let found = server.fs.attributes(ino).await?;
    if !is_sparse(&found) {
        return Ok(found);
    }
    Box::pin(server.holes.flush(ino, |ranges| take_back(server, ino, ranges))).await;
    server.fs.attributes(ino).await
}

/// Rather than wait for a disk that does not answer, it calls the rest of the file data, which is always allowed.
pub async fn seek(server: &Server, ino: Ino, offset: u64, target: Seek) -> Result<u64> {
    let held_up = async {
        io::sleep(SEEK_PATIENCE).await;
        // A copy of a sparse file would lose its holes, so that is not done for a drive that may only be spinning up.
        let for_good = server.fs.attributes(ino).await.is_ok_and(|found| is_sparse(&found));
        let disks = server.fs.pool.members.disks();
        select_all(disks.iter().map(|disk| Box::pin(disk.stalls(for_good)))).await;
    };
    if let Some(found) = io::either(seek_exactly(server, ino, offset, target), held_up).await {
        return found;
    }
    match server.fs.attributes(ino).await?.inode.size {
        size if offset >= size => Err(Errno::NXIO),
        size if target == Seek::Hole => Ok(size),
        _ => Ok(offset),
    }
}

/// Reports a hole only after the kernel has written back its pages there.
async fn seek_exactly(server: &Server, ino: Ino, mut offset: u64, target: Seek) -> Result<u64> {
    let fs = &server.fs;
    loop {
        let start = if target == Seek::Hole { fs.seek(ino, offset, target).await? } else { offset };
        let size = fs.attributes(ino).await?.inode.size;
        let end = match fs.seek(ino, start, Seek::Data).await {
            Err(Errno::NXIO) => size,
            data => data?,
        };
        if start >= end {
            return if target == Seek::Data && start >= size { Err(Errno::NXIO) } else { Ok(start) };
        }
        take_back(server, ino, vec![start..end; 1]).await;
        match fs.seek(ino, start, target).await? {
            // The hole was filled to its end, and the next one has yet to be asked for.
            found if target == Seek::Hole && found >= end && found < size => offset = found,
            found => return Ok(found),
        }
    }
}

/// Has the kernel write back its dirty pages in these ranges.
pub async fn take_back(server: &Server, ino: Ino, ranges: Vec<Range<u64>>) {
    server.cache().evict(ranges.into_iter().map(|range| (ino, range)).collect()).await;
    server.cache().await_queued_writes(QUEUED_WRITES).await;
}

pub async fn copy(server: &Server, from: (Ino, u64), to: (Ino, u64), len: u64, pid: u32) -> Result<u64> {
    let least = LEAST_COPY.min(server.fs.pool.geometry.chunk_size());
    if len.min(server.fs.attributes(from.0).await?.inode.size.saturating_sub(from.1)) < least {
        return Err(Errno::OPNOTSUPP);
    }
    let clear_set_ids = privileges::before_change(&server.fs, to.0, pid).await?;
    atime::note_read(server, from.0, 0).await;
    let copied = server.fs.copy(from, to, len, clear_set_ids).await?;
    server.fs.sync(to.0, false).await.map(|()| copied)
}
