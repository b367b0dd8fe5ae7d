//! One disk's filesystem. A name is durable only once its own directory is synced.

use super::file::File;
use fastrand::Rng;
use std::collections::{BTreeMap, BTreeSet};
use std::io::{ErrorKind, Result};
use std::sync::Arc;

#[derive(Clone, Copy, PartialEq)]
enum Entry {
    Directory,
    File(usize),
}

/// By whole path. The root is the empty one.
type Names = BTreeMap<String, Entry>;

#[derive(Clone, Default)]
pub struct Drive {
    visible: Arc<Names>,
    durable: Arc<Names>,
    files: Vec<Arc<File>>,
    /// What another program keeps there.
    pub neighbour: u64,
}

pub fn parent(path: &str) -> &str {
    path.rsplit_once('/').map_or("", |(parent, _)| parent)
}

fn has_directory(names: &Names, path: &str) -> bool {
    path.is_empty() || names.get(path) == Some(&Entry::Directory)
}

impl Drive {
    pub fn require_directory(&self, path: &str) -> Result<()> {
        has_directory(&self.visible, path).then_some(()).ok_or(ErrorKind::NotFound.into())
    }

    fn add(&mut self, path: &str, entry: Entry) -> Result<()> {
        self.require_directory(parent(path))?;
        if self.visible.contains_key(path) {
            return Err(ErrorKind::AlreadyExists.into());
        }
        Arc::make_mut(&mut self.visible).insert(path.into(), entry);
        Ok(())
    }

    pub fn make_dir(&mut self, path: &str) -> Result<()> {
        self.add(path, Entry::Directory)
    }

    pub fn create(&mut self, path: &str) -> Result<usize> {
        self.add(path, Entry::File(self.files.len()))?;
        self.files.push(Arc::default());
        Ok(self.files.len() - 1)
    }

    pub fn find(&self, path: &str) -> Result<usize> {
        match self.visible.get(path) {
            Some(Entry::File(number)) => Ok(*number),
            _ => Err(ErrorKind::NotFound.into()),
        }
    }

    pub fn remove(&mut self, path: &str) -> Result<()> {
        if self.list(path).is_ok_and(|names| !names.is_empty()) {
            return Err(rustix::io::Errno::NOTEMPTY.into());
        }
        Arc::make_mut(&mut self.visible).remove(path).map(drop).ok_or(ErrorKind::NotFound.into())
    }

    pub fn rename(&mut self, from: &str, to: &str) -> Result<()> {
        let entry = Entry::File(self.find(from)?);
        let names = Arc::make_mut(&mut self.visible);
        names.remove(from);
        names.insert(to.into(), entry);
        Ok(())
    }

    pub fn used(&self) -> u64 {
        self.neighbour + self.named_files().map(|(_, number)| self.files[number].room_taken()).sum::<u64>()
    }

    pub fn list(&self, directory: &str) -> Result<Vec<String>> {
        self.require_directory(directory)?;
        let children = self.visible.keys().filter(|path| parent(path) == directory);
        Ok(children.map(|path| path[directory.len()..].trim_start_matches('/').into()).collect())
    }

    pub fn sync_dir(&mut self, directory: &str) {
        let durable = Arc::make_mut(&mut self.durable);
        durable.retain(|path, _| parent(path) != directory);
        let children = self.visible.iter().filter(|(path, _)| parent(path) == directory);
        durable.extend(children.map(|(path, entry)| (path.clone(), *entry)));
    }

    pub fn file(&self, number: usize) -> &File {
        &self.files[number]
    }

    pub fn file_mut(&mut self, number: usize) -> &mut File {
        Arc::make_mut(&mut self.files[number])
    }

    /// Every file that has a name, with its number.
    pub fn named_files(&self) -> impl Iterator<Item = (&str, usize)> {
        self.visible.iter().filter_map(|(path, entry)| match entry {
            Entry::File(number) => Some((path.as_str(), *number)),
            Entry::Directory => None,
        })
    }

    /// With its names as they stand made durable.
    pub fn after_sync(&self) -> Drive {
        Drive { durable: self.visible.clone(), ..self.clone() }
    }

    pub fn after_power_cut(&self, rng: &mut Rng) -> Drive {
        let (mut names, mut files) = (Names::new(), Vec::new());
        for path in self.visible.keys().chain(self.durable.keys()).collect::<BTreeSet<_>>() {
            let side = if rng.bool() { &self.visible } else { &self.durable };
            let entry = match side.get(path).filter(|_| has_directory(&names, parent(path))) {
                None => continue,
                Some(Entry::Directory) => Entry::Directory,
                Some(Entry::File(number)) => {
                    files.push(Arc::new(self.files[*number].after_power_cut(rng)));
                    Entry::File(files.len() - 1)
                }
            };
            names.insert(path.clone(), entry);
        }
        let names = Arc::new(names);
        Drive { visible: names.clone(), durable: names, files, neighbour: self.neighbour }
    }
}
