//! The host as a test steers it: its crash points, its failures, and what was done to its files.

use super::drive::Drive;
use fastrand::Rng;
use keelfs::disk::{FOLDER, FileName};
use keelfs::io::Listener;
use parking_lot::{Mutex, MutexGuard};
use rustix::io::Errno;
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

pub const DISKS: usize = 5;

pub fn disk_path(disk: usize) -> PathBuf {
    format!("/simulated/{disk}").into()
}

/// The kinds of thing that a pool stores, and syncs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    Chunk,
    ChunkDirectory,
    ChunkTree,
    Log,
    Store,
    Label,
    Clock,
    Ballast,
    Folder,
    DiskRoot,
    HostNote,
}

impl Part {
    pub fn at(path: &str) -> Part {
        match path.split('/').collect::<Vec<_>>()[..] {
            [""] => Part::DiskRoot,
            [FOLDER] => Part::Folder,
            [FOLDER, "chunks"] => Part::ChunkTree,
            [FOLDER, "chunks", _] => Part::ChunkDirectory,
            [FOLDER, "chunks", _, _] => Part::Chunk,
            [FOLDER, "log.0" | "log.1"] => Part::Log,
            [FOLDER, "meta.redb" | "meta.new" | "meta.kept"] => Part::Store,
            [FOLDER, "clock"] => Part::Clock,
            [FOLDER, "ballast"] => Part::Ballast,
            [FOLDER, "label.0" | "label.1"] => Part::Label,
            _ => panic!("{path} is no known part of a pool"),
        }
    }
}

/// How the disks' filesystems spend their room.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Filesystem {
    /// As ext4 and XFS.
    #[default]
    InPlace,
    /// As btrfs: an overwrite needs room, and `statvfs` shows more than there is.
    CopyOnWrite,
    /// As ZFS: it copies on write too, zeros take no room, and `fallocate` sets nothing aside.
    Compressing,
}

impl Filesystem {
    pub const ALL: [Filesystem; 3] = [Filesystem::InPlace, Filesystem::CopyOnWrite, Filesystem::Compressing];
}

/// All that outlives the daemon. A machine started on it as it stands is the one that `kill -9` leaves.
#[derive(Clone, Default)]
pub struct State {
    pub drives: [Drive; DISKS],
    pub notes: BTreeMap<String, Vec<u8>>,
    pub durable_notes: BTreeMap<String, Vec<u8>>,
    pub filesystem: Filesystem,
    /// Of each disk, where it is not 64 MiB.
    pub capacity: Option<u64>,
    pub descriptor_limit: Option<u64>,
    /// Some call was made to fail.
    pub has_failed: bool,
    /// The filesystems refuse O_DIRECT.
    pub buffered: bool,
    /// Syncs of this part report success and do nothing.
    pub never_synced: Option<Part>,
}

impl State {
    pub fn after_power_cut(&self, rng: &mut Rng) -> State {
        let drives = self.drives.each_ref().map(|drive| drive.after_power_cut(rng));
        State { drives, notes: self.durable_notes.clone(), ..self.clone() }
    }

    pub fn capacity(&self) -> u64 {
        self.capacity.unwrap_or(64 << 20)
    }

    pub fn chunk_files(&self, disk: usize) -> Vec<FileName> {
        self.drives[disk].named_files().filter_map(|(path, _)| chunk_name(path)).collect()
    }

    /// Rewrites, durably, each file of one kind on a disk.
    pub fn mangle(&mut self, disk: usize, part: Part, mut mangle: impl FnMut(&mut Vec<u8>)) {
        let drive = &mut self.drives[disk];
        let chosen = drive.named_files().filter(|(path, _)| Part::at(path) == part);
        for number in chosen.map(|(_, number)| number).collect::<Vec<_>>() {
            let file = drive.file_mut(number);
            let mut bytes = file.visible.to_vec();
            mangle(&mut bytes);
            file.resize(bytes.len());
            file.write(bytes, 0);
            file.sync();
        }
    }
}

fn chunk_name(path: &str) -> Option<FileName> {
    FileName::parse(path.rsplit('/').next()?)
}

#[derive(Clone, Copy, Debug)]
pub struct Failure {
    pub disk: usize,
    pub errno: Errno,
    /// Counted in that disk's calls from now. `u32::MAX` of them is a dead disk.
    pub after: u32,
    pub calls: u32,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Touch {
    Read,
    Create,
}

#[derive(Default)]
pub struct Hardware {
    pub state: State,
    pub unplugged: Vec<usize>,
    pub failure: Option<Failure>,
    /// Changes to this disk wait for as long as it is named, which takes a pool with threads.
    pub hung: Option<usize>,
    /// The neighbour takes room as soon as there is any.
    pub is_neighbour_greedy: bool,
    /// While there is a list, it gets the state before each change to a disk.
    pub crash_points: Option<Vec<State>>,
    /// Only this many of the latest are kept, since those of large files take much memory.
    pub most_crash_points: Option<usize>,
    /// Each open file holds a reference.
    pub(super) descriptors: Arc<()>,
    /// The disk and path of each watched directory, the name that it was given, and who listens.
    pub(super) watches: BTreeMap<(usize, String), (String, Listener)>,
    touches: Vec<(Touch, FileName)>,
}

impl Hardware {
    pub(super) fn note_crash_point(&mut self) {
        if let Some(points) = &mut self.crash_points {
            points.push(self.state.clone());
            points.drain(..self.most_crash_points.map_or(0, |most| points.len().saturating_sub(most)));
        }
    }

    pub(super) fn note_touch(&mut self, touch: Touch, path: &str) {
        self.touches.extend(chunk_name(path).map(|name| (touch, name)));
    }

    /// Has the neighbour take all that is free on a disk.
    pub fn fill(&mut self, disk: usize) {
        self.state.drives[disk].neighbour += self.state.capacity().saturating_sub(self.state.drives[disk].used());
    }

    pub fn dismiss_neighbour(&mut self) {
        self.is_neighbour_greedy = false;
        self.state.drives.iter_mut().for_each(|drive| drive.neighbour = 0);
    }

    pub(super) fn take_descriptor(&self) -> std::io::Result<Arc<()>> {
        match self.state.descriptor_limit {
            Some(limit) if Arc::strong_count(&self.descriptors) as u64 > limit => Err(Errno::MFILE.into()),
            _ => Ok(self.descriptors.clone()),
        }
    }

    /// Fails a call if a failure is due. A full disk can still be read.
    pub(super) fn admit(&mut self, disk: usize, writes: bool) -> std::io::Result<()> {
        match self.failure.as_mut().filter(|failure| failure.disk == disk && (writes || failure.errno == Errno::IO)) {
            Some(Failure { after: after @ 1.., .. }) => *after -= 1,
            Some(Failure { calls: calls @ 1.., errno, .. }) => {
                (*calls, self.state.has_failed) = (*calls - 1, true);
                return Err((*errno).into());
            }
            _ => {}
        }
        Ok(())
    }
}

#[derive(Clone, Default)]
pub struct Machine(Arc<Mutex<Hardware>>);

impl Machine {
    pub fn new(state: State) -> Machine {
        Machine(Arc::new(Mutex::new(Hardware { state, ..Hardware::default() })))
    }

    pub fn disk_paths() -> Vec<PathBuf> {
        (0..DISKS).map(disk_path).collect()
    }

    pub fn hardware(&self) -> MutexGuard<'_, Hardware> {
        self.0.lock()
    }

    pub(super) fn filesystems(&self) -> (u64, Filesystem) {
        let state = &self.hardware().state;
        (state.capacity(), state.filesystem)
    }

    pub fn state(&self) -> State {
        self.hardware().state.clone()
    }

    /// Returns the crash points so far, and collects from now on.
    pub fn take_crash_points(&self) -> Vec<State> {
        self.hardware().crash_points.replace(Vec::new()).unwrap_or_default()
    }

    /// The chunk files that were touched in this way, in order.
    pub fn touched(&self, how: Touch) -> Vec<FileName> {
        self.hardware().touches.iter().filter(|(touch, _)| *touch == how).map(|(_, name)| *name).collect()
    }
}
