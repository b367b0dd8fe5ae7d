//! Comparing the pool, or one of its snapshots, with a tree.

use super::agree;
use super::tree::{File, Node, Traits, Tree};
use crate::support::{Check, Rig, require};
use fastrand::Rng;
use keelfs::file::Seek;
use keelfs::ids::{Epoch, Ino};
use rustix::io::Errno;

pub fn traits_of(rig: &Rig, ino: Ino) -> Check<Traits> {
    let (inode, names) = (rig.run(rig.fs.attributes(ino))?.inode, rig.run(rig.fs.xattr_names(ino, || true))?);
    let mut traits = Traits { permissions: inode.permissions, owner: (inode.uid, inode.gid), ..Traits::default() };
    for name in names.split(|byte| *byte == 0).filter(|name| !name.is_empty()) {
        let value = rig.run(rig.fs.xattr(ino, name))?;
        require!(traits.xattrs.insert(name.into(), value.into()).is_none(), "inode {ino} lists an xattr twice");
    }
    Ok(traits)
}

pub struct View<'a> {
    pub rig: &'a Rig,
    pub tree: &'a Tree,
    pub snapshot: Option<Epoch>,
}

impl View<'_> {
    /// The number that the pool has for one of the tree's inodes.
    fn real(&self, ino: Ino) -> Ino {
        self.snapshot.map_or(ino, |number| ino.in_snapshot(number))
    }

    pub fn compare_all(&self, rng: &mut Rng) -> Check {
        self.tree.nodes.keys().try_for_each(|ino| self.compare(*ino, rng))
    }

    pub fn compare(&self, ino: Ino, rng: &mut Rng) -> Check {
        let (rig, real, Some(node)) = (self.rig, self.real(ino), self.tree.nodes.get(&ino)) else { return Ok(()) };
        agree(("links", ino), rig.run(rig.fs.attributes(real))?.inode.links as usize, self.tree.links(ino))?;
        let traits = &self.tree.traits[&ino];
        agree(("traits", ino), &traits_of(rig, real)?, traits)?;
        if !traits.xattrs.contains_key(&b"user.a"[..]) {
            agree(("absent xattr", ino), rig.run(rig.fs.xattr(real, b"user.a")), Err(Errno::NODATA))?;
        }
        match node {
            Node::File(file) => self.compare_file(ino, file, rng),
            Node::Symlink(target) => agree(("target", ino), &rig.run(rig.fs.read_link(real))?.to_vec(), target),
            Node::Directory(entries) => {
                let mut listed = rig.list(real)?;
                listed.sort();
                let expected = entries.iter().map(|(name, child)| (name.to_string(), self.real(*child)));
                agree(("list", ino), listed, expected.collect())?;
                for child in entries.values().filter(|child| self.tree.nodes[child].is_directory()) {
                    agree(("parent", child), rig.find(self.real(*child), ".."), Ok(real))?;
                }
                super::NAMES.into_iter().try_for_each(|name| {
                    let child = entries.get(name).map(|child| self.real(*child));
                    agree((ino, name), rig.find(real, name), child.ok_or(Errno::NOENT))
                })
            }
        }
    }

    fn compare_file(&self, ino: Ino, file: &File, rng: &mut Rng) -> Check {
        let (rig, real, size) = (self.rig, self.real(ino), file.bytes.len());
        let attributes = rig.run(rig.fs.attributes(real))?;
        agree(("size", ino), attributes.inode.size, size as u64)?;
        agree(("occupied", ino), attributes.occupied, file.occupied())?;
        require!(rig.contents(real)? == file.bytes, "the contents of inode {ino} differ");
        let (offset, len) = (rng.usize(..=size), rng.usize(..10_000));
        let part = &file.bytes[offset..size.min(offset + len)];
        require!(rig.read(real, offset, len)? == part, "{len} bytes at {offset} of inode {ino} differ");
        let seek = |offset: usize, target| {
            let found = file.seek(offset, target);
            agree((target, ino, offset), rig.run(rig.fs.seek(real, offset as u64, target)), found).map(|()| found)
        };
        _ = (seek(offset, Seek::Data)?, seek(offset, Seek::Hole)?);
        let mut border = 0;
        while let Ok(data) = seek(border, Seek::Data)? {
            border = seek(data as usize, Seek::Hole)?? as usize;
        }
        Ok(())
    }
}
