//! A filesystem in its plainest form.

use crate::support::{Copying, Edit};
use keelfs::file::Seek;
use keelfs::fs::{Allocation, Rename, Result};
use keelfs::ids::Ino;
use keelfs::io::BLOCK;
use rustix::io::Errno;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

pub type Name = (Ino, &'static str);
type Entries = BTreeMap<&'static str, Ino>;

#[derive(Clone, Default, PartialEq)]
pub struct File {
    pub bytes: Vec<u8>,
    written: BTreeSet<usize>,
    reserved: BTreeSet<usize>,
}

impl File {
    fn free(&mut self, blocks: Range<usize>) {
        self.written.retain(|block| !blocks.contains(block));
        self.reserved.retain(|block| !blocks.contains(block));
    }

    pub fn edit(&mut self, edit: Edit) {
        let covering = |offset: usize, len: usize| offset / BLOCK..(offset + len).div_ceil(BLOCK);
        match edit {
            Edit::Write { offset, len, .. } => self.written.extend(covering(offset, len)),
            Edit::Truncate(size) if size <= self.bytes.len() => self.free(size.div_ceil(BLOCK)..usize::MAX),
            Edit::Truncate(_) => {}
            Edit::Allocate { offset, len, how } => {
                if !matches!(how, Allocation::Reserve { .. }) {
                    self.free(offset.div_ceil(BLOCK)..(offset + len) / BLOCK);
                }
                if how != Allocation::Punch {
                    self.reserved.extend(covering(offset, len));
                }
            }
        }
        edit.apply(&mut self.bytes);
    }

    /// A copy may keep the source's holes or fill them, so `is_data` says which blocks of the range have data.
    pub fn copy(&mut self, source: &[u8], copying: Copying, is_data: impl Fn(usize) -> bool) {
        copying.apply(source, &mut self.bytes);
        for block in (copying.to / BLOCK..(copying.to + copying.len).div_ceil(BLOCK)).filter(|_| copying.len > 0) {
            if is_data(block) {
                self.written.insert(block);
            } else if self.written.remove(&block) {
                self.reserved.remove(&block);
            }
        }
    }

    pub fn drop_reservations(&mut self) {
        self.reserved.clear();
    }

    pub fn occupied(&self) -> u64 {
        (self.written.union(&self.reserved).count() * BLOCK) as u64
    }

    pub fn seek(&self, offset: usize, target: Seek) -> Result<u64> {
        let size = self.bytes.len();
        let mut starts = (offset / BLOCK..size.div_ceil(BLOCK)).map(|block| offset.max(block * BLOCK));
        let found = starts.find(|start| self.written.contains(&(start / BLOCK)) == (target == Seek::Data));
        let found = found.or((target == Seek::Hole).then_some(size));
        found.filter(|_| offset < size).map(|at| at as u64).ok_or(Errno::NXIO)
    }
}

/// What `chmod`, `chown` and `setfattr` change.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Traits {
    pub permissions: u16,
    pub owner: (u32, u32),
    pub xattrs: BTreeMap<Vec<u8>, Vec<u8>>,
}

#[derive(Clone, PartialEq)]
pub enum Node {
    File(File),
    Symlink(Vec<u8>),
    Directory(Entries),
}

impl Node {
    pub fn is_directory(&self) -> bool {
        matches!(self, Node::Directory(_))
    }

    pub fn entries(&self) -> Entries {
        if let Node::Directory(entries) = self { entries.clone() } else { Entries::new() }
    }

    fn children(&self) -> Vec<Ino> {
        if let Node::Directory(entries) = self { entries.values().copied().collect() } else { Vec::new() }
    }
}

#[derive(Clone)]
pub struct Tree {
    pub nodes: BTreeMap<Ino, Node>,
    pub traits: BTreeMap<Ino, Traits>,
}

impl Tree {
    pub fn new(root: Traits) -> Tree {
        Tree { nodes: [(Ino::ROOT, Node::Directory(Entries::new()))].into(), traits: [(Ino::ROOT, root)].into() }
    }

    pub fn file(&mut self, ino: Ino) -> Result<&mut File> {
        match self.nodes.get_mut(&ino) {
            Some(Node::File(file)) => Ok(file),
            Some(Node::Symlink(_)) => Err(Errno::INVAL),
            _ => Err(Errno::ISDIR),
        }
    }

    pub fn at(&self, path: &[&str]) -> Option<Ino> {
        path.iter().try_fold(Ino::ROOT, |ino, name| self.nodes[&ino].entries().get(name).copied())
    }

    fn entries(&mut self, ino: Ino) -> Result<&mut Entries> {
        if let Some(Node::Directory(entries)) = self.nodes.get_mut(&ino) { Ok(entries) } else { Err(Errno::NOTDIR) }
    }

    fn find(&mut self, (directory, name): Name) -> Result<Option<Ino>> {
        Ok(self.entries(directory)?.get(name).copied())
    }

    pub fn links(&self, ino: Ino) -> usize {
        match &self.nodes[&ino] {
            Node::Directory(entries) => 2 + entries.values().filter(|child| self.nodes[child].is_directory()).count(),
            _ => self.nodes.values().flat_map(Node::children).filter(|child| *child == ino).count(),
        }
    }

    fn holds(&self, top: Ino, ino: Ino) -> bool {
        top == ino || self.nodes[&top].children().into_iter().any(|child| self.holds(child, ino))
    }

    pub fn lies_below(&mut self, ino: Ino, top: Name) -> bool {
        self.find(top).ok().flatten().is_some_and(|top| self.holds(top, ino))
    }

    fn add_name(&mut self, name: Name, ino: Ino) -> Result {
        self.find(name)?.map_or(Ok(()), |_| Err(Errno::EXIST))?;
        self.entries(name.0)?.insert(name.1, ino);
        Ok(())
    }

    pub fn make(&mut self, name: Name, ino: Ino, node: Node) -> Result {
        self.add_name(name, ino)?;
        assert!(self.nodes.insert(ino, node).is_none(), "inode {ino} was handed out twice");
        self.traits.insert(ino, Traits { permissions: 0o644, ..Traits::default() });
        Ok(())
    }

    pub fn link(&mut self, ino: Ino, name: Name) -> Result {
        if self.nodes[&ino].is_directory() { Err(Errno::PERM) } else { self.add_name(name, ino) }
    }

    pub fn remove(&mut self, name: Name, as_directory: bool) -> Result {
        let ino = self.find(name)?.ok_or(Errno::NOENT)?;
        match (&self.nodes[&ino], as_directory) {
            (Node::File(_) | Node::Symlink(_), true) => return Err(Errno::NOTDIR),
            (Node::Directory(_), false) => return Err(Errno::ISDIR),
            (Node::Directory(entries), true) if !entries.is_empty() => return Err(Errno::NOTEMPTY),
            _ => self.entries(name.0)?.remove(name.1),
        };
        if as_directory || self.links(ino) == 0 {
            self.nodes.remove(&ino);
            self.traits.remove(&ino);
        }
        Ok(())
    }

    pub fn rename(&mut self, from: Name, to: Name, how: Rename) -> Result {
        let (source, target) = (self.find(from)?, self.find(to)?);
        let ino = source.ok_or(Errno::NOENT)?;
        match target {
            None if how.exchange => return Err(Errno::NOENT),
            None => {}
            Some(_) if how.no_replace => return Err(Errno::EXIST),
            Some(other) if other == ino => return Ok(()),
            Some(_) if how.exchange => {}
            Some(_) => self.remove(to, self.nodes[&ino].is_directory())?,
        }
        match target.filter(|_| how.exchange) {
            Some(other) => self.entries(from.0)?.insert(from.1, other),
            None => self.entries(from.0)?.remove(from.1),
        };
        self.entries(to.0)?.insert(to.1, ino);
        Ok(())
    }
}
