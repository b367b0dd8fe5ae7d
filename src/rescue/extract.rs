//! Copying a pool's tree out of whatever disks survive, with no mount and no write to them.

use super::Error;
use super::error::name_snapshots;
use super::reassemble::{gather, reassemble, reassemble_unlisted};
use super::skipped::Skipped;
use crate::blocks::Run;
use crate::disk::{Fault, Outcome};
use crate::file::{Node, Seek};
use crate::ids::Ino;
use crate::io::{BLOCK, Host, Workers};
use crate::meta::{Inode, Kind, Listing};
use crate::pool::Pool;
use crate::report::Extraction;
use crate::snapshots::describe_unfinished_restore;
use crate::store::{Access, OpenError, or_by_block};
use crate::text::Text;
use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, Timespec, Timestamps, XattrFlags};
use std::collections::{HashMap, HashSet};
use std::ffi::OsStr;
use std::fs::File;
use std::io::ErrorKind;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::{ffi::OsStrExt, fs::FileExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

const STEP: u64 = 1 << 20;
/// Where the chunks go that have lost their records. The pool's own number keeps it apart from users' names.
const UNLISTED: &str = "unlisted-";
const DIRECTORY: OFlags = OFlags::DIRECTORY.union(OFlags::CLOEXEC);

type Written<T = ()> = std::io::Result<T>;

/// Blocks the calling thread. `progress` is told the bytes done and their total.
pub fn extract(
    workers: &Arc<Workers>,
    host: &Arc<dyn Host>,
    source: &[PathBuf],
    into: &Path,
    progress: &dyn Fn(u64, u64),
) -> Result<Extraction, Error> {
    extract_from(workers, host, source, None, into, progress)
}

/// The same, for the snapshot of this name, or else the present files.
pub fn extract_from(
    workers: &Arc<Workers>,
    host: &Arc<dyn Host>,
    source: &[PathBuf],
    snapshot: Option<&[u8]>,
    into: &Path,
    progress: &dyn Fn(u64, u64),
) -> Result<Extraction, Error> {
    let refuse = |error| Error::Destination(Text::from_path(into), error);
    if std::fs::read_dir(into).is_ok_and(|mut entries| entries.next().is_some()) {
        return Err(refuse(ErrorKind::DirectoryNotEmpty.into()));
    }
    // With this signal caught, a limit on file size fails one write instead of ending the process.
    let _ = signal_hook::flag::register(signal_hook::consts::SIGXFSZ, Arc::default());
    let pool = match workers.block_on(Pool::open(
        workers.clone(),
        host.clone(),
        source,
        Access { read_only: true, degraded: true },
    )) {
        Err(OpenError::NoMetadata { .. }) if snapshot.is_none() => {
            return reassemble(&*workers.block_on(gather(workers, host, source))?, into, progress);
        }
        pool => pool?,
    };
    let mut report = Extraction::default();
    let top = choose_tree(&pool, snapshot, &mut report).inspect_err(|_| _ = workers.block_on(pool.close()))?;
    let total = pool.meta.census().iter().map(|(_, tally)| tally.bytes).sum();
    let (skipped, linked) = Default::default();
    let mut copier = Copier { pool: &pool, report, skipped, linked, total, progress, unset: 0 };
    let copied =
        std::fs::create_dir_all(into).and_then(|()| copier.copy_tree(top, fs::open(into, DIRECTORY, Mode::empty())?));
    let Copier { mut report, skipped, unset, .. } = copier;
    skipped.add_to(&mut report);
    if unset > 0 {
        report.notes.push(format!("{unset} owners, modes or attributes could not be set here; root can set more."));
    }
    let roster = pool.members.roster();
    let has_unlisted = !pool.meta.lost().is_empty() || roster.members.iter().any(|member| member.keeps_unlisted);
    if has_unlisted && snapshot.is_none() {
        let folder = into.join(format!("{UNLISTED}{}", roster.pool));
        let (files, folder) = (reassemble_unlisted(&pool, &folder).map(|saved| saved.files), Text::from_path(folder));
        match files {
            Ok(0) => {}
            Ok(files) => report.notes.push(format!(
                "Some metadata is lost. What it no longer lists of {files} files is in {folder}, by inode number."
            )),
            Err(error) => {
                report.notes.push(format!("Chunks that the metadata no longer lists were not saved: {error}"))
            }
        }
    }
    workers.block_on(pool.close())?;
    copied.map(|()| report).map_err(refuse)
}

/// The directory to start from. Notes what that leaves out, or leaves in doubt.
fn choose_tree(pool: &Pool, snapshot: Option<&[u8]>, report: &mut Extraction) -> Result<Ino, Error> {
    let all = pool.files.snapshots.list();
    let others = all.iter().filter(|other| Some(&other.name[..]) != snapshot);
    report.snapshots = others.map(|other| Text::from_bytes(&other.name)).collect();
    let Some(name) = snapshot else {
        let known = name_snapshots(&report.snapshots);
        let note = format!("The pool's snapshots were not copied: {known}. `--snapshot NAME` copies one.");
        report.notes.extend(describe_unfinished_restore(pool).into_iter().chain((!all.is_empty()).then_some(note)));
        return Ok(Ino::ROOT);
    };
    let unknown = || Error::UnknownSnapshot(Text::from_bytes(name), report.snapshots.clone());
    let chosen = pool.files.snapshots.named(name).ok_or_else(unknown)?;
    if chosen.is_doubtful || !pool.meta.lost().is_empty() {
        report.notes.push("Metadata was lost since this snapshot was taken, so files may be missing or newer.".into());
    }
    Ok(Ino::ROOT.in_snapshot(chosen.number))
}

struct Copier<'a> {
    pool: &'a Arc<Pool>,
    report: Extraction,
    skipped: Skipped,
    /// Where each file with several names went first.
    linked: HashMap<Ino, PathBuf>,
    total: u64,
    progress: &'a dyn Fn(u64, u64),
    unset: u64,
}

/// A directory being copied.
struct Level {
    ino: Ino,
    path: PathBuf,
    directory: OwnedFd,
    /// Of the last entry that was taken.
    position: u64,
    entries: std::vec::IntoIter<(u64, Listing)>,
}

fn from_root(path: &Path) -> Text {
    Text::from_path(Path::new("/").join(path))
}

fn make_directory(parent: &OwnedFd, name: &OsStr) -> Written<OwnedFd> {
    fs::mkdirat(parent, name, Mode::RWXU)?;
    Ok(fs::openat(parent, name, DIRECTORY | OFlags::NOFOLLOW, Mode::empty())?)
}

impl Copier<'_> {
    fn wait<T>(&self, work: impl Future<Output = T>) -> T {
        self.pool.workers.block_on(work)
    }

    fn lose(&mut self, path: &Path) {
        self.report.incomplete.push(from_root(path));
    }

    fn next_entry(&self, level: &mut Level) -> Outcome<Option<Listing>> {
        if level.entries.len() == 0 {
            level.entries = self.wait(self.pool.files.tree.listings(level.ino, level.position, 1024))?.into_iter();
        }
        Ok(level.entries.next().map(|(position, listing)| {
            level.position = position;
            listing
        }))
    }

    fn copy_tree(&mut self, top: Ino, root: OwnedFd) -> Written {
        let level = |ino, path, directory| Level { ino, path, directory, position: 0, entries: Vec::new().into_iter() };
        let (mut levels, mut entered) = (vec![level(top, PathBuf::new(), root.try_clone()?)], HashSet::from([top]));
        while let Some(mut here) = levels.pop() {
            let entry = self.next_entry(&mut here).inspect_err(|_| self.lose(&here.path));
            let Ok(Some(Listing { ino, name, .. })) = entry else {
                if let Ok(node) = self.wait(self.pool.files.nodes.get(here.ino)) {
                    self.copy_attributes(&node, &here.directory, OsStr::new("."));
                }
                continue;
            };
            // A name that was read from a disk must not lead out of the destination.
            let is_plain = !matches!(&name[..], b"" | b"." | b"..") && !name.contains(&b'/') && !name.contains(&0);
            let (name, node) = (OsStr::from_bytes(&name), self.wait(self.pool.files.nodes.get(ino)));
            let (path, mut below) = (here.path.join(name), None);
            match node.ok().filter(|_| is_plain) {
                Some(node) if node.read(|inode| inode.kind) != Kind::Directory => {
                    if let Err(cause) = self.copy_leaf(&node, &root, &here.directory, &path) {
                        self.skipped.add(from_root(&path), &cause);
                    }
                }
                Some(_) if entered.insert(ino) => match make_directory(&here.directory, name) {
                    Ok(directory) => below = Some(level(ino, path, directory)),
                    // The slash at its end stands for everything below it.
                    Err(cause) => self.skipped.add(from_root(&path.join("")), &cause),
                },
                _ => self.lose(&path),
            }
            levels.extend([Some(here), below].into_iter().flatten());
        }
        Ok(fs::syncfs(root)?)
    }

    /// Fails if the destination does not take it.
    fn copy_leaf(&mut self, node: &Node, root: &OwnedFd, directory: &OwnedFd, path: &Path) -> Written {
        let (Inode { kind, links, device, .. }, name) = (node.attributes().inode, path.file_name().unwrap_or_default());
        let link = |first: &PathBuf| fs::linkat(root, first, directory, name, AtFlags::empty()).is_ok();
        if self.linked.get(&node.ino).is_some_and(link) {
            self.report.files += 1;
            return Ok(());
        }
        let special = |file_type| fs::mknodat(directory, name, file_type, Mode::RUSR, device.into());
        match kind {
            Kind::File | Kind::Directory => self.copy_file(node, directory, name, path)?,
            Kind::Symlink => match self.wait(self.pool.files.reader.read(node, 0, BLOCK)) {
                Ok(target) => fs::symlinkat(OsStr::from_bytes(&target.to_vec()), directory, name)?,
                Err(_) => {
                    self.lose(path);
                    return Ok(());
                }
            },
            Kind::Fifo => special(FileType::Fifo)?,
            Kind::Socket => special(FileType::Socket)?,
            Kind::CharDevice => special(FileType::CharacterDevice)?,
            Kind::BlockDevice => special(FileType::BlockDevice)?,
        }
        self.report.files += 1;
        self.copy_attributes(node, directory, name);
        if links > 1 {
            self.linked.insert(node.ino, path.into());
        }
        Ok(())
    }

    fn copy_file(&mut self, node: &Node, directory: &OwnedFd, name: &OsStr, path: &Path) -> Written {
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let (file, bytes_before) = (fs::openat(directory, name, flags, Mode::RUSR | Mode::WUSR)?, self.report.bytes);
        let is_whole = self.copy_contents(node, &file.into()).inspect_err(|_| {
            // A partial file could be mistaken for a whole one, and would take room from the files that follow.
            let _ = fs::unlinkat(directory, name, AtFlags::empty());
            self.report.bytes = bytes_before;
        })?;
        if !is_whole {
            self.lose(path);
        }
        Ok(())
    }

    /// Holes stay holes, and lost blocks become holes. Returns whether no block was lost.
    fn copy_contents(&mut self, node: &Node, file: &File) -> Written<bool> {
        let (mut offset, mut is_whole) = (0, true);
        file.set_len(node.attributes().inode.size)?;
        loop {
            let data = self.wait(async {
                let Some(start) = self.pool.files.seeker.seek(node, offset, Seek::Data).await? else { return Ok(None) };
                Ok::<_, Fault>(self.pool.files.seeker.seek(node, start, Seek::Hole).await?.map(|end| start..end))
            });
            let Ok(Some(data)) = data else { return Ok(is_whole && data.is_ok()) };
            for start in data.clone().step_by(STEP as usize) {
                is_whole &= self.copy_range(node, file, start..data.end.min(start + STEP))?;
            }
            offset = data.end;
        }
    }

    /// Copies every block that can be read, and returns whether all could.
    fn copy_range(&mut self, node: &Node, file: &File, range: Range<u64>) -> Written<bool> {
        let reader = &self.pool.files.reader;
        let position = |block: u32| range.end.min(range.start + u64::from(block) * BLOCK as u64);
        let read = |run: Run| {
            let (start, end) = (position(run.start), position(run.end));
            async move { (start..end, reader.read(node, start, (end - start) as usize).await) }
        };
        let blocks = (range.end - range.start).div_ceil(BLOCK as u64) as u32;
        let reads = self.wait(or_by_block(0..blocks, read, |(_, data)| data.is_err()));
        for (part, data) in &reads {
            let Ok(data) = data else { continue };
            let mut offset = part.start;
            for piece in data.iter() {
                file.write_all_at(piece, offset)?;
                offset += piece.len() as u64;
            }
            self.report.bytes += part.end - part.start;
            (self.progress)(self.report.bytes, self.total.max(self.report.bytes));
        }
        Ok(reads.iter().all(|(_, data)| data.is_ok()))
    }

    fn copy_attributes(&mut self, node: &Node, directory: &OwnedFd, name: &OsStr) {
        let inode = node.attributes().inode;
        let (uid, gid) = (fs::Uid::from_raw_unchecked(inode.uid), fs::Gid::from_raw_unchecked(inode.gid));
        let is_owned = fs::chownat(directory, name, Some(uid), Some(gid), AtFlags::SYMLINK_NOFOLLOW).is_ok();
        self.unset += u64::from(!is_owned);
        if inode.xattr_names > 0 {
            let path = Path::new("/proc/self/fd").join(directory.as_fd().as_raw_fd().to_string()).join(name);
            let xattrs = self.wait(self.pool.files.tree.xattrs(node));
            let set = |(name, value): &(bytes::Bytes, bytes::Bytes)| {
                fs::lsetxattr(&path, &name[..], value, XattrFlags::empty())
            };
            self.unset += xattrs.map_or(1, |xattrs| xattrs.iter().map(set).filter(Result::is_err).count() as u64);
        }
        let [last_access, last_modification] =
            [inode.accessed, inode.modified].map(|time| Timespec { tv_sec: time.seconds, tv_nsec: time.nanos.into() });
        let _ =
            fs::utimensat(directory, name, &Timestamps { last_access, last_modification }, AtFlags::SYMLINK_NOFOLLOW);
        if inode.kind != Kind::Symlink {
            // A file must not come to run as whoever extracted it.
            let permissions = if is_owned { inode.permissions } else { inode.permissions & 0o1777 };
            self.unset += u64::from(
                fs::chmodat(directory, name, Mode::from_raw_mode(permissions.into()), AtFlags::empty()).is_err(),
            );
        }
    }
}
