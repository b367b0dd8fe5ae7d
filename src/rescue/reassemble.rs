//! The last resort, with no metadata: putting files together from what their chunk files say of themselves.

use super::Error;
use super::skipped::Skipped;
use crate::disk::Feature;
use crate::disk::{self, Disk, FileName, Geometry, Head, Lane, Members, Outcome, Shared};
use crate::file::PackEntry;
use crate::ids::{ChunkKey, Ino};
use crate::io::{BLOCK, Buffer, Host, Workers};
use crate::meta::CHUNKS;
use crate::pool::Pool;
use crate::report::Extraction;
use crate::store::{OpenError, choose};
use crate::text::Text;
use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

const LANE: Lane = Lane::Foreground;

type Copies = Vec<(Arc<Disk>, FileName)>;

#[derive(Clone, Copy, PartialEq)]
enum Block {
    Good,
    Hole,
    Lost,
}

/// The best of a chunk's copies.
struct Salvage {
    bytes: Vec<u8>,
    blocks: Vec<Block>,
}

async fn read_copy(geometry: Geometry, disk: &Arc<Disk>, name: FileName) -> Outcome<(Head, Vec<u8>)> {
    let file = disk.open_chunk(name, LANE).await?;
    let head = Head::decode(geometry, name.key, &disk.read(&file, 0, geometry.head_size(), LANE).await?);
    let length = head.header.map_or(u64::MAX, |header| header.length.into()).min(geometry.chunk_size()) as usize;
    let mut bytes = vec![0; length.next_multiple_of(BLOCK)];
    for (number, piece) in bytes.chunks_mut(Buffer::LARGEST).enumerate() {
        if let Ok(read) =
            disk.read(&file, geometry.position((number * Buffer::LARGEST / BLOCK) as u32), piece.len(), LANE).await
        {
            piece.copy_from_slice(&read);
        }
    }
    Ok((head, bytes))
}

/// The newest head says what each block should be, and any copy may supply it.
async fn salvage(geometry: Geometry, copies: &Copies) -> Option<Salvage> {
    let mut read = Vec::new();
    for (disk, name) in copies {
        read.extend(disk.unless_hung(read_copy(geometry, disk, *name)).await);
    }
    read.sort_by_key(|(head, _)| std::cmp::Reverse(head.header.map(|header| header.generation)));
    let (mut head, mut bytes) = read.first()?.clone();
    read.iter().for_each(|(other, _)| head.mend(other));
    let judge = |(number, block): (usize, &mut [u8])| {
        let versions = read.iter().filter_map(|(_, bytes)| bytes.get(number * BLOCK..(number + 1) * BLOCK));
        match choose(versions, |sum| sum == head.sums[number]).filter(|choice| choice.is_vouched) {
            Some(good) => block.copy_from_slice(good.bytes),
            None if block.iter().all(|byte| *byte == 0) && head.sums[number] == 0 => return Block::Hole,
            None => return Block::Lost,
        }
        Block::Good
    };
    let blocks = bytes.chunks_mut(BLOCK).enumerate().map(judge).collect();
    bytes.truncate(head.header.map_or(usize::MAX, |header| header.length as usize));
    Some(Salvage { bytes, blocks })
}

async fn list_chunk_files(members: &Members) -> BTreeMap<ChunkKey, Copies> {
    let mut chunks: BTreeMap<ChunkKey, Copies> = BTreeMap::new();
    for disk in members.disks() {
        for directory in disk.unless_hung(disk.chunk_directories(LANE)).await.unwrap_or_default() {
            for name in disk.unless_hung(disk.chunks_in(directory, LANE)).await.unwrap_or_default() {
                chunks.entry(name.key).or_default().push((disk.clone(), name));
            }
        }
    }
    chunks
}

/// The directory that the files go to, each under its inode's number.
struct Destination<'a> {
    directory: &'a Path,
    files: BTreeMap<FileId, Rescued>,
}

/// An inode, and a generation of its chunks. Nothing tells which generation has a block's latest contents.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct FileId(Ino, u16);

impl std::fmt::Display for FileId {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            FileId(ino, 0) => write!(f, "{ino}"),
            FileId(ino, generation) => write!(f, "{ino}.{generation}"),
        }
    }
}

#[derive(Default)]
struct Rescued {
    /// `None` for a file that came out of a pack.
    last_chunk: Option<u64>,
    bytes: u64,
    is_incomplete: bool,
    /// Why the destination did not take it.
    refusal: Option<std::io::Error>,
}

impl Destination<'_> {
    /// Adds a chunk to a file, or with none, replaces it. `write` returns the bytes that it wrote.
    fn put(
        &mut self,
        id: FileId,
        chunk: Option<u64>,
        has_gaps: bool,
        write: impl FnOnce(&File) -> std::io::Result<u64>,
    ) {
        let (rescued, path) = (self.files.entry(id).or_default(), self.directory.join(id.to_string()));
        let is_fresh = rescued.last_chunk.is_none();
        if is_fresh {
            *rescued = Rescued::default();
        }
        let previous = std::mem::replace(&mut rescued.last_chunk, chunk);
        rescued.is_incomplete |= has_gaps || previous != chunk.and_then(|index| index.checked_sub(1));
        if rescued.refusal.is_some() {
            return;
        }
        let file = File::options().write(true).create(true).truncate(is_fresh).mode(0o600).open(&path);
        match file.and_then(|file| write(&file)) {
            Ok(bytes) => rescued.bytes += bytes,
            Err(cause) => {
                // A partial file could be mistaken for a whole one, and would take room from the files that follow.
                let _ = std::fs::remove_file(path);
                rescued.refusal = Some(cause);
            }
        }
    }

    fn put_tenants(&mut self, pack: &Salvage) {
        for (PackEntry { ino, len }, first) in PackEntry::list(&pack.bytes).unwrap_or_default() {
            // A file that has left the pack fails its checksums.
            let mut blocks = pack.blocks.iter().skip(first).take((len as usize).div_ceil(BLOCK));
            let is_there = blocks.all(|block| *block == Block::Good);
            if let Some(contents) = pack.bytes.get(first * BLOCK..first * BLOCK + len as usize).filter(|_| is_there) {
                self.put(FileId(ino, 0), None, false, |file| file.write_all_at(contents, 0).map(|()| len.into()));
            }
        }
    }

    fn report(self) -> Extraction {
        let (mut report, mut skipped) = (Extraction { by_inode: true, ..Extraction::default() }, Skipped::default());
        for (id, rescued) in self.files {
            let path = Text::from(format!("/{id}"));
            if let Some(cause) = &rescued.refusal {
                skipped.add(path, cause);
                continue;
            }
            (report.files, report.bytes) = (report.files + 1, report.bytes + rescued.bytes);
            if rescued.is_incomplete {
                report.incomplete.push(path);
            }
        }
        skipped.add_to(&mut report);
        report
    }
}

/// Writes each run of good blocks with one call, and returns the bytes written.
fn write_good(file: &File, base: u64, salvage: &Salvage) -> std::io::Result<u64> {
    let (mut start, mut written) = (0, 0);
    for run in salvage.blocks.chunk_by(PartialEq::eq) {
        let end = salvage.bytes.len().min(start + run.len() * BLOCK);
        if run[0] == Block::Good {
            file.write_all_at(&salvage.bytes[start..end], base + start as u64)?;
            written += (end - start) as u64;
        }
        start = end;
    }
    Ok(written)
}

/// The disks, opened for reading with no regard to the metadata.
pub async fn gather(
    workers: &Arc<Workers>,
    host: &Arc<dyn Host>,
    source: &[PathBuf],
) -> Result<Arc<Members>, OpenError> {
    let shared = Shared::new(workers.clone(), true);
    let gathering = disk::gather(&shared, host, source, true).await?;
    Ok(Members::assemble(shared, host.clone(), gathering).await)
}

pub fn reassemble(members: &Members, into: &Path, progress: &dyn Fn(u64, u64)) -> Result<Extraction, Error> {
    let mut report = write_out(members, members.shared.workers.block_on(list_chunk_files(members)), into, progress)?;
    report.notes.push(
        "Names, and files of up to 1 KiB, were in the metadata and are lost. A missing last chunk cannot be noticed."
            .into(),
    );
    if members.roster().uses(Feature::Clones) {
        report.notes.push(
            "What clones shared comes out once, under the inode that it was first written to. What was written \
             there later is in INODE.1 and so on, at the same offsets."
                .into(),
        );
    }
    Ok(report)
}

/// For a pool that has lost some of its metadata: puts together the chunks that no record lists.
pub fn reassemble_unlisted(pool: &Pool, into: &Path) -> Result<Extraction, Error> {
    let mut chunks = pool.workers.block_on(list_chunk_files(&pool.members));
    let is_listed = |key: ChunkKey| pool.workers.block_on(CHUNKS.get(&pool.meta, key));
    chunks.retain(|key, _| !matches!(is_listed(*key), Ok(Some(record)) if !record.copies.is_empty()));
    if chunks.is_empty() { Ok(Extraction::default()) } else { write_out(&pool.members, chunks, into, &|_, _| ()) }
}

fn write_out(
    members: &Members,
    chunks: BTreeMap<ChunkKey, Copies>,
    into: &Path,
    progress: &dyn Fn(u64, u64),
) -> Result<Extraction, Error> {
    let (workers, geometry) = (&members.shared.workers, members.roster().chunk_size);
    let refuse = |error| Error::Destination(Text::from_path(into), error);
    std::fs::create_dir_all(into).map_err(refuse)?;
    let mut destination = Destination { directory: into, files: BTreeMap::new() };
    // Packs sort first, oldest first, so that whatever a file became later replaces what it was.
    for (done, (key, copies)) in (0..).zip(&chunks) {
        progress(done * geometry.chunk_size(), chunks.len() as u64 * geometry.chunk_size());
        let salvage = workers
            .block_on(salvage(geometry, copies))
            .unwrap_or(Salvage { bytes: Vec::new(), blocks: vec![Block::Lost] });
        if key.ino == Ino::PACKS {
            destination.put_tenants(&salvage);
        } else if let Some(base) = key.slot().checked_mul(geometry.chunk_size()) {
            destination.put(
                FileId(key.ino, key.generation()),
                Some(key.slot()),
                salvage.blocks.contains(&Block::Lost),
                |file| {
                    file.set_len(base.saturating_add(salvage.bytes.len() as u64))?;
                    write_good(file, base, &salvage)
                },
            );
        }
    }
    File::open(into).and_then(|directory| Ok(rustix::fs::syncfs(directory)?)).map_err(refuse)?;
    Ok(destination.report())
}
