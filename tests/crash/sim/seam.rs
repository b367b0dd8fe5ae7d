//! The simulated machine as the engine sees it.

use super::drive::{Drive, parent};
use super::file::{File, blocks_of};
use super::machine::Filesystem;
use super::{Machine, Part, Touch};
use keelfs::io::{Access, BLOCK, Deletion, Handle, Host, Listener, Space, Volume};
use std::io::{ErrorKind, IoSlice, Result};
use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

/// What a filesystem that copies on write shows as free, and does not have.
const PHANTOM_ROOM: u64 = 12 << 20;

impl Host for Machine {
    fn attach(&self, directory: &Path) -> Result<Arc<dyn Volume>> {
        let disk = Machine::disk_paths().iter().position(|path| path == directory);
        let disk = disk.filter(|disk| !self.hardware().unplugged.contains(disk)).ok_or(ErrorKind::NotFound)?;
        Ok(Arc::new(Place { machine: self.clone(), disk, path: String::new() }))
    }

    fn mountpoints(&self) -> Vec<PathBuf> {
        Vec::new()
    }

    fn descriptor_limit(&self) -> u64 {
        self.hardware().state.descriptor_limit.unwrap_or(u64::MAX)
    }

    fn recall(&self, name: &str) -> Result<Vec<u8>> {
        self.hardware().state.notes.get(name).cloned().ok_or(ErrorKind::NotFound.into())
    }

    fn remember(&self, name: &str, note: &[u8]) -> Result<()> {
        let hardware = &mut *self.hardware();
        hardware.note_crash_point();
        let state = &mut hardware.state;
        state.notes.insert(name.into(), note.into());
        if state.never_synced != Some(Part::HostNote) {
            state.durable_notes = state.notes.clone();
        }
        Ok(())
    }
}

/// A path on one disk.
struct Place {
    machine: Machine,
    disk: usize,
    path: String,
}

impl Place {
    fn join(&self, name: &str) -> Place {
        let path = match name {
            "." => self.path.clone(),
            ".." => parent(&self.path).into(),
            _ => format!("{}/{name}", self.path).trim_start_matches('/').into(),
        };
        Place { machine: self.machine.clone(), disk: self.disk, path }
    }

    fn look<T>(&self, look: impl FnOnce(&Drive) -> Result<T>) -> Result<T> {
        let hardware = &mut *self.machine.hardware();
        hardware.admit(self.disk, false)?;
        look(&hardware.state.drives[self.disk])
    }

    fn change<T>(&self, change: impl FnOnce(&mut Drive) -> Result<T>) -> Result<T> {
        while self.machine.hardware().hung == Some(self.disk) {
            std::thread::sleep(Duration::from_millis(10));
        }
        let hardware = &mut *self.machine.hardware();
        hardware.note_crash_point();
        hardware.admit(self.disk, true)?;
        if hardware.is_neighbour_greedy {
            hardware.fill(self.disk);
        }
        change(&mut hardware.state.drives[self.disk])
    }

    fn tell_of_deletion(&self) {
        let watch = {
            let watches = &mut self.machine.hardware().watches;
            watches.remove(&(self.disk, self.path.clone()));
            watches.get(&(self.disk, parent(&self.path).into())).cloned()
        };
        if let (Some((directory, listener)), Some(name)) = (watch, self.path.rsplit('/').next()) {
            listener(Deletion::Of { directory: &directory, name });
        }
    }

    fn sync(&self, sync: impl FnOnce(&mut Drive)) -> Result<()> {
        let is_honest = self.machine.hardware().state.never_synced.is_none_or(|part| part != Part::at(&self.path));
        self.change(|drive| {
            if is_honest {
                sync(drive);
            }
            Ok(())
        })
    }
}

impl Volume for Place {
    fn enter(&self, name: &str) -> Result<Arc<dyn Volume>> {
        let place = self.join(name);
        self.look(|drive| drive.require_directory(&place.path))?;
        Ok(Arc::new(place))
    }

    fn open(&self, name: &str, access: Access) -> Result<Arc<dyn Handle>> {
        let (place, descriptor) = (self.join(name), self.machine.hardware().take_descriptor()?);
        let number = match self.look(|drive| drive.find(&place.path)) {
            Err(error) if access.create && error.kind() == ErrorKind::NotFound => {
                self.machine.hardware().note_touch(Touch::Create, &place.path);
                self.change(|drive| drive.create(&place.path))?
            }
            found => found?,
        };
        let direct = access.direct && !self.machine.hardware().state.buffered;
        Ok(Arc::new(OpenFile { place, number, access: Access { direct, ..access }, _descriptor: descriptor }))
    }

    fn make_dir(&self, name: &str) -> Result<()> {
        self.change(|drive| drive.make_dir(&self.join(name).path))
    }

    fn remove(&self, name: &str) -> Result<()> {
        self.change(|drive| drive.remove(&self.join(name).path)).map(|()| self.join(name).tell_of_deletion())
    }

    fn rename(&self, from: &str, to: &str) -> Result<()> {
        self.change(|drive| drive.rename(&self.join(from).path, &self.join(to).path))?;
        self.join(from).tell_of_deletion();
        Ok(())
    }

    fn remove_dir(&self, name: &str) -> Result<()> {
        self.remove(name)
    }

    fn sync_dir(&self, name: &str) -> Result<()> {
        let (place, _descriptor) = (self.join(name), self.machine.hardware().take_descriptor()?);
        self.look(|drive| drive.require_directory(&place.path))?;
        place.sync(|drive| drive.sync_dir(&place.path))
    }

    fn list(&self, name: &str) -> Result<Vec<String>> {
        self.look(|drive| drive.list(&self.join(name).path))
    }

    fn space(&self) -> Result<Space> {
        let (capacity, filesystem) = self.machine.filesystems();
        self.look(|drive| {
            let used =
                drive.used().saturating_sub(if filesystem == Filesystem::CopyOnWrite { PHANTOM_ROOM } else { 0 });
            Ok(Space { used, available: capacity.saturating_sub(used), device: self.disk as u64, ..Space::default() })
        })
    }

    fn watch(&self, directory: &str, listener: &Listener) -> Result<()> {
        let (path, hardware) = (self.join(directory).path, &mut *self.machine.hardware());
        hardware.state.drives[self.disk].require_directory(&path)?;
        hardware.watches.insert((self.disk, path), (directory.into(), listener.clone()));
        Ok(())
    }

    /// Each is told as it happens.
    fn hear_deletions(&self) {}

    fn revive(&self, name: &str) -> Result<()> {
        if self.machine.hardware().state.drives[self.disk].require_directory(&self.path).is_ok() {
            return Ok(());
        }
        let parent = self.join("..");
        parent.make_dir(name).and_then(|()| parent.sync_dir("."))
    }

    /// A machine runs one daemon at a time.
    fn try_lock(&self) -> Result<bool> {
        Ok(true)
    }

    fn unlock(&self) {}
}

struct OpenFile {
    place: Place,
    number: usize,
    access: Access,
    _descriptor: Arc<()>,
}

impl OpenFile {
    fn change(&self, change: impl FnOnce(&mut File)) -> Result<()> {
        self.take_room(|_| 0, change)
    }

    /// Makes a change for which the filesystem must find some blocks.
    fn take_room(&self, blocks: impl FnOnce(&File) -> u32, change: impl FnOnce(&mut File)) -> Result<()> {
        assert!(self.access.write, "{} was opened for reading", self.place.path);
        let (capacity, _) = self.place.machine.filesystems();
        self.place.change(|drive| {
            let bytes = u64::from(blocks(drive.file(self.number))) * BLOCK as u64;
            if bytes > 0 && drive.used() + bytes > capacity {
                return Err(rustix::io::Errno::NOSPC.into());
            }
            change(drive.file_mut(self.number));
            Ok(())
        })
    }

    fn change_cache(&self, change: fn(&mut File)) {
        change(self.place.machine.hardware().state.drives[self.place.disk].file_mut(self.number));
    }

    fn require_alignment(&self, offset: u64, len: usize) {
        assert!(!self.access.direct || (offset as usize | len).is_multiple_of(BLOCK), "unaligned direct I/O");
    }
}

impl Handle for OpenFile {
    fn read(&self, into: &mut [u8], offset: u64) -> Result<()> {
        self.require_alignment(offset, into.len());
        self.place.machine.hardware().note_touch(Touch::Read, &self.place.path);
        self.place.look(|drive| {
            drive.file(self.number).visible.read(into, offset as usize);
            Ok(())
        })
    }

    /// Half of the pages count as cached, so that both ways of reading are used.
    fn read_cached(&self, into: &mut [u8], offset: u64) -> bool {
        (offset as usize / BLOCK).is_multiple_of(2) && self.read(into, offset).is_ok()
    }

    fn write(&self, pieces: &mut [IoSlice<'_>], offset: u64) -> Result<()> {
        let bytes = pieces.iter().map(|piece| &piece[..]).collect::<Vec<_>>().concat();
        self.require_alignment(offset, bytes.len());
        let (run, (_, filesystem)) = (blocks_of(offset as usize, bytes.len()), self.place.machine.filesystems());
        if filesystem == Filesystem::Compressing && bytes.iter().all(|byte| *byte == 0) {
            return self.change(|file| file.write(bytes, offset as usize));
        }
        let superseded = |file: &File| match filesystem {
            Filesystem::InPlace => 0,
            _ => file.visible.allocated.within(run.clone()).without(&file.unwritten).count(),
        };
        self.take_room(
            |file| file.visible.allocated.gaps(run.clone()).count() + superseded(file),
            |file| {
                file.superseded += superseded(file);
                file.unwritten.remove(run.clone());
                file.write(bytes, offset as usize);
                file.allocate(run.clone());
            },
        )
    }

    fn sync(&self) -> Result<()> {
        self.place.sync(|drive| drive.file_mut(self.number).sync()).inspect_err(|_| {
            self.change_cache(File::fail_sync);
            if self.access.direct {
                self.uncache();
            }
        })
    }

    fn size(&self) -> Result<u64> {
        self.place.look(|drive| Ok(drive.file(self.number).visible.len as u64))
    }

    fn allocated(&self) -> Result<u64> {
        self.place.look(|drive| Ok(drive.file(self.number).room_taken()))
    }

    fn resize(&self, size: u64) -> Result<()> {
        self.change(|file| file.resize(size as usize))
    }

    fn allocate(&self, offset: u64, len: u64) -> Result<()> {
        let run = match self.place.machine.filesystems() {
            (_, Filesystem::Compressing) => 0..0,
            _ => blocks_of(offset as usize, len as usize),
        };
        let new = |file: &File| file.visible.allocated.gaps(run.clone());
        self.take_room(
            |file| new(file).count(),
            |file| {
                file.unwritten = new(file).with(&file.unwritten);
                file.extend_to((offset + len) as usize);
                file.allocate(run.clone());
            },
        )
    }

    fn punch(&self, offset: u64, len: u64) -> Result<()> {
        self.change(|file| file.punch(offset as usize, len as usize))
    }

    fn uncache(&self) {
        self.change_cache(File::uncache);
    }

    fn is_direct(&self) -> bool {
        self.access.direct
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        None
    }
}
