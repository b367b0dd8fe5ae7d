//! Deleting all that a pool has, which shows whatever has leaked.

use super::{Check, Rig, require};
use crate::sim::Machine;
use fastrand::Rng;
use keelfs::ids::Ino;
use keelfs::meta::{self, Kind};

impl Rig {
    pub fn remove_below(&self, directory: Ino) -> Check {
        for (name, ino) in self.list(directory)? {
            let is_directory = self.run(self.fs.attributes(ino))?.inode.kind == Kind::Directory;
            if is_directory {
                self.remove_below(ino)?;
            }
            self.run(self.fs.remove(directory, name.as_bytes(), is_directory))?;
        }
        Ok(())
    }

    /// Deletes the files and each snapshot, in any order.
    pub fn require_nothing_left_once_emptied(&self, machine: &Machine, rng: &mut Rng) -> Check {
        let mut turns: Vec<_> = self.snapshot_names().into_iter().map(Some).chain([None]).collect();
        rng.shuffle(&mut turns);
        for turn in turns {
            turn.map_or_else(|| self.remove_below(Ino::ROOT), |name| self.delete_snapshots(&[name]))?;
            if rng.bool() {
                self.run(self.pool.files.reclaimer.reclaim(None))?;
            }
        }
        self.require_nothing_left(machine)
    }

    pub fn require_nothing_left(&self, machine: &Machine) -> Check {
        self.require_no_rows_left()?;
        let state = machine.state();
        for disk in self.pool.members.disks().iter().filter(|disk| disk.condition().is_writable()) {
            let number = Machine::disk_paths().iter().position(|path| *path == disk.path().to_path());
            let files = state.chunk_files(number.ok_or("a member is no simulated disk")?);
            require!(files.is_empty(), "{files:?} are left on {}", disk.path());
        }
        Ok(())
    }

    pub fn require_no_rows_left(&self) -> Check {
        self.settle()?;
        self.catch_up()?;
        let held = self.held()?;
        require!(
            held == 0 && !self.pool.files.snapshots.is_freeing(),
            "no snapshot is left, and {held} bytes are held"
        );
        macro_rules! require_no_rows {
            ($($table:ident)*) => {$(
                let keys = self.run(meta::$table.scan(&self.pool.meta).all_keys())?;
                require!(keys.is_empty(), "{} still has {keys:?}", stringify!($table));
            )*};
        }
        require_no_rows!(CHUNKS CLASS_INDEX DAMAGED DATA FREED LISTINGS MAPS MARKS NAMES ORPHANS REFERENCES RELEASED);
        require_no_rows!(TRIMS RECOPY RECOPY_LINKED SNAPSHOTS DEATHS MERGES);
        require_no_rows!(SAVED_INODES SAVED_NAMES SAVED_LISTINGS SAVED_XATTRS SAVED_SLOTS);
        let inodes = self.run(meta::INODES.scan(&self.pool.meta).all_keys())?;
        require!(inodes == [Ino::ROOT] && self.pool.meta.counters().inodes == 1, "inodes are left: {inodes:?}");
        let xattrs = self.run(meta::XATTRS.scan(&self.pool.meta).all_keys())?;
        require!(xattrs.iter().all(|(ino, _)| *ino == Ino::ROOT), "XATTRS still has {xattrs:?}");
        Ok(())
    }
}
