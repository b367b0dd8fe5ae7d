//! What a crash may leave: anything from the last acknowledged state to the latest.

use super::snapshots::{Snapshots, first_difference};
use crate::sim::SECTOR;
use crate::support::{CHUNK, Check, Copying, Edit, Files, Rig, during, require};
use keelfs::ids::Ino;
use keelfs::io::BLOCK;
use std::collections::BTreeMap;

/// Each name's file, and the oldest of its versions that may show under that name.
type Names = BTreeMap<String, (Ino, usize)>;

struct History {
    versions: Vec<Vec<u8>>,
    acknowledged: usize,
    grows_in_steps: bool,
}

pub struct Oracle {
    /// Every state of the directory since the acknowledged one.
    directories: Vec<Names>,
    files: BTreeMap<Ino, History>,
    pub snapshots: Snapshots,
    /// What the restore that is under way will leave.
    restoring: Option<Files>,
    /// The files that had lost writes when the pending snapshot was taken.
    failed: Vec<String>,
}

pub enum Acknowledged {
    Nothing,
    File(Ino),
    Names,
    Everything,
    Snapshot,
    Deletion,
    /// With what the pool then showed.
    Restore(Box<Oracle>),
}

impl Oracle {
    /// Allows only what the pool shows now.
    pub fn observe(rig: &Rig) -> Check<Oracle> {
        let (mut names, mut files) = (Names::new(), BTreeMap::new());
        for (name, ino) in rig.list(Ino::ROOT)? {
            let bytes = during(format_args!("reading {name}"), rig.contents(ino).map_err(Into::into))?;
            files.insert(ino, History { versions: vec![bytes], acknowledged: 0, grows_in_steps: false });
            names.insert(name, (ino, 0));
        }
        Ok(Oracle {
            directories: vec![names],
            files,
            snapshots: Snapshots::observe(rig)?,
            restoring: None,
            failed: Vec::new(),
        })
    }

    fn names(&self) -> &Names {
        &self.directories[self.directories.len() - 1]
    }

    pub fn find(&self, name: &str) -> Option<Ino> {
        self.names().get(name).map(|(ino, _)| *ino)
    }

    pub fn has(&self, ino: Ino) -> bool {
        self.files.contains_key(&ino)
    }

    pub fn latest(&self, ino: Ino) -> &[u8] {
        self.files[&ino].versions.last().expect("a file starts with a version")
    }

    fn latest_files(&self) -> Files {
        self.names().iter().map(|(name, (ino, _))| (name.clone(), self.latest(*ino).to_vec())).collect()
    }

    pub fn take_snapshot(&mut self, name: &str) {
        self.snapshots.take(Some(name), self.latest_files());
    }

    pub fn restore(&mut self, snapshot: &str, only: Option<&str>) {
        let (mut files, old) = (self.latest_files(), self.snapshots.files(snapshot));
        match only {
            Some(name) => _ = files.insert(name.into(), old[name].clone()),
            None => files = old.clone(),
        }
        self.restoring = Some(files);
        self.snapshots.take(None, self.latest_files());
    }

    pub fn excuse(&mut self, failed: &[Ino]) {
        let names = self.names().iter().filter(|(_, (ino, _))| failed.contains(ino));
        self.failed = names.map(|(name, _)| name.clone()).collect();
    }

    /// The command that was under way was refused, and so must have changed nothing.
    pub fn withdraw(&mut self) {
        self.snapshots.withdraw();
        self.restoring = None;
    }

    fn change_names(&mut self, change: impl FnOnce(&mut Names)) {
        let mut names = self.names().clone();
        change(&mut names);
        self.directories.push(names);
    }

    pub fn create(&mut self, name: &str, ino: Ino) {
        self.files.insert(ino, History { versions: vec![Vec::new()], acknowledged: 0, grows_in_steps: false });
        self.change_names(|names| _ = names.insert(name.into(), (ino, 0)));
    }

    pub fn unlink(&mut self, name: &str) {
        self.change_names(|names| _ = names.remove(name));
    }

    /// A file that replaces another must show whole.
    pub fn replace(&mut self, from: &str, to: &str) {
        let (ino, _) = self.names()[from];
        let whole = self.files[&ino].versions.len() - 1;
        self.change_names(|names| {
            names.remove(from);
            names.insert(to.into(), (ino, whole));
        });
    }

    pub fn edit(&mut self, ino: Ino, edit: Edit) {
        let mut bytes = self.latest(ino).to_vec();
        edit.apply(&mut bytes);
        self.files.entry(ino).and_modify(|file| file.versions.push(bytes));
    }

    pub fn copy(&mut self, source: Ino, target: Ino, copying: Copying) {
        let mut bytes = self.latest(target).to_vec();
        copying.apply(self.latest(source), &mut bytes);
        let file = self.files.get_mut(&target).expect("it has a latest version");
        // A copy goes in steps, each of which may be the last that a crash keeps.
        file.grows_in_steps = true;
        file.versions.push(bytes);
    }

    /// The last edit was refused, and `bytes` is what it left: anything between the two latest versions.
    pub fn refuse(&mut self, ino: Ino, bytes: Vec<u8>) -> Check {
        let History { versions, grows_in_steps, .. } = self.files.get_mut(&ino).ok_or("no such file")?;
        is_made_of(&bytes, &versions[versions.len() - 2..], *grows_in_steps)?;
        *versions.last_mut().ok_or("no version")? = bytes;
        Ok(())
    }

    pub fn acknowledge(&mut self, what: Acknowledged) -> Check {
        let what = match what {
            Acknowledged::Restore(seen) => {
                require!(self.restoring == Some(seen.latest_files()), "the restore left other files");
                self.allows(&seen)?;
                *self = *seen;
                return Ok(());
            }
            Acknowledged::Deletion => {
                self.snapshots.acknowledge();
                return Ok(());
            }
            Acknowledged::Snapshot => {
                self.snapshots.acknowledge();
                Acknowledged::Everything
            }
            what => what,
        };
        for (ino, file) in &mut self.files {
            if matches!(what, Acknowledged::Everything) || matches!(what, Acknowledged::File(synced) if synced == *ino)
            {
                file.acknowledged = file.versions.len() - 1;
            }
        }
        let oldest = match what {
            Acknowledged::Nothing => 0,
            Acknowledged::File(synced) => {
                let names_it = |names: &Names| names.values().any(|(ino, _)| *ino == synced);
                self.directories.iter().position(names_it).expect("a synced file has a name")
            }
            _ => self.directories.len() - 1,
        };
        self.directories.drain(..oldest);
        Ok(())
    }

    pub fn allows(&self, seen: &Oracle) -> Check {
        if self.snapshots.allows(&seen.snapshots, &self.failed)? {
            // A snapshot makes durable all that came before it, and a restore changes nothing until it has taken one.
            let files = seen.latest_files();
            let is_like = |other: &Files| first_difference(&files, other, &self.failed).is_none();
            let is_whole = is_like(&self.latest_files()) || self.restoring.as_ref().is_some_and(is_like);
            require!(is_whole, "with the new snapshot there, the files are neither the latest nor the restored ones");
            return Ok(());
        }
        let entries = |names: &Names| names.iter().map(|(name, (ino, _))| (name.clone(), *ino)).collect::<Vec<_>>();
        let shown = entries(seen.names());
        let names = self.directories.iter().find(|names| entries(names) == shown);
        for (name, (ino, oldest)) in names.ok_or_else(|| format!("{shown:?} is none of {:?}", self.directories))? {
            let file = &self.files[ino];
            during(
                name,
                is_made_of(seen.latest(*ino), &file.versions[file.acknowledged.max(*oldest)..], file.grows_in_steps),
            )?;
        }
        Ok(())
    }
}

fn is_made_of(bytes: &[u8], versions: &[Vec<u8>], grows_in_steps: bool) -> Check {
    let (size, sizes) = (bytes.len(), versions.iter().map(Vec::len).collect::<Vec<_>>());
    // A long write grows its file a chunk at a time.
    let is_midway = size.is_multiple_of(if grows_in_steps { BLOCK } else { CHUNK })
        && sizes.windows(2).any(|step| (step[0]..step[1]).contains(&size));
    require!(sizes.contains(&size) || is_midway, "its size {size} is none of {sizes:?}");
    for (start, sector) in (0..).step_by(SECTOR).zip(bytes.chunks(SECTOR)) {
        let was_written = versions.iter().any(|version| version.get(start..start + sector.len()) == Some(sector));
        require!(was_written, "the sector at {start} of {size} is from no allowed version (sizes {sizes:?})");
    }
    Ok(())
}
