//! Directories: finding, listing, making and removing names.

use super::protection::{require_extensible, require_unprotected};
use super::{Fs, LONGEST_NAME, LONGEST_TARGET, MOST_LINKS, Result, acl, copies};
use crate::file::{Attributes, Node, SNAPSHOT_FOLDERS};
use crate::ids::Ino;
use crate::io::begin_change;
use crate::meta::{Batch, Entry, Inode, Kind, Listing, Time, XATTRS};
use bytes::Bytes;
use rustix::io::Errno;
use std::sync::Arc;

pub const SETUID: u16 = 0o4000;
pub const SETGID: u16 = 0o2000;
pub const GROUP_EXECUTE: u16 = 0o010;

#[derive(Clone, Copy, Debug, Default)]
pub struct Caller {
    pub uid: u32,
    pub gid: u32,
    /// The directory's group, if the caller is in it by another way than `gid`.
    pub other_gid: Option<u32>,
}

#[derive(Clone, Debug, Default)]
pub struct NewNode {
    pub kind: Kind,
    pub permissions: u16,
    pub umask: u16,
    pub device: u32,
    /// Of a symbolic link.
    pub target: Vec<u8>,
    pub caller: Caller,
}

impl Fs {
    pub(super) async fn directory(&self, ino: Ino) -> Result<Arc<Node>> {
        let node = self.node(ino).await?;
        match node.read(|inode| (inode.kind, inode.links)) {
            (Kind::Directory, 0) => Err(Errno::NOENT),
            (Kind::Directory, _) => Ok(node),
            _ => Err(Errno::NOTDIR),
        }
    }

    pub(super) async fn entry(&self, directory: Ino, name: &[u8]) -> Result<Option<Entry>> {
        if name.len() > LONGEST_NAME {
            return Err(Errno::NAMETOOLONG);
        }
        Ok(self.pool.files.tree.entry(directory, name).await?)
    }

    pub async fn snapshot_folder(&self) -> Result<&'static str> {
        Ok(self.pool.files.tree.snapshot_folder().await?)
    }

    /// The folder is there from the first snapshot on, so that a pool without any can take a tree that has its name.
    async fn is_snapshot_folder(&self, directory: Ino, name: &[u8]) -> Result<bool> {
        Ok(directory == Ino::ROOT
            && SNAPSHOT_FOLDERS.iter().any(|folder| folder.as_bytes() == name)
            && { self.pool.meta.begin().timeline().has_begun() }
            && Box::pin(self.snapshot_folder()).await?.as_bytes() == name
            && self.entry(directory, name).await?.is_none())
    }

    /// For a name that is to be removed, moved or replaced.
    pub(super) async fn child_to_change(&self, directory: Ino, name: &[u8]) -> Result<Option<(Entry, Arc<Node>)>> {
        let Some((entry, node)) = self.child(directory, name).await? else {
            return if self.is_snapshot_folder(directory, name).await? { Err(Errno::ROFS) } else { Ok(None) };
        };
        self.admit_replacing(entry.born).await?;
        Ok(Some((entry, node)))
    }

    pub(super) async fn child(&self, directory: Ino, name: &[u8]) -> Result<Option<(Entry, Arc<Node>)>> {
        let Some(entry) = self.entry(directory, name).await? else { return Ok(None) };
        Ok(Some((entry, self.node(entry.ino).await?)))
    }

    /// `.` finds any inode by its number, which is how a file handle is opened.
    pub async fn lookup(&self, directory: Ino, name: &[u8]) -> Result<Option<Attributes>> {
        let ino = match name {
            b"." => directory,
            b".." => self.node(directory).await?.read(|inode| inode.parent),
            _ => match self.entry(directory, name).await? {
                Some(entry) => entry.ino,
                None if self.is_snapshot_folder(directory, name).await? => Ino::SNAPSHOTS,
                None => return Ok(None),
            },
        };
        let attributes = self.attributes(ino).await?;
        begin_change()?;
        if self.remember_if(ino, attributes.inode.links > 0) { Ok(Some(attributes)) } else { Err(Errno::STALE) }
    }

    /// Up to `most` entries after a position, in the order that they were made, each with its own position.
    pub async fn list(&self, directory: Ino, after: u64, most: usize) -> Result<Vec<(u64, Listing)>> {
        let (parent, last) = self.node(directory).await?.read(|inode| (inode.parent, inode.last_position));
        let dots = [(1, directory, "."), (2, parent, "..")].into_iter().filter(|(position, ..)| *position > after);
        let mut entries: Vec<_> = dots
            .map(|(position, ino, name)| {
                (position, Listing { ino, kind: Kind::Directory, name: name.into(), born: Default::default() })
            })
            .collect();
        if after < last {
            entries.extend(self.pool.files.tree.listings(directory, after, most).await?);
        }
        Ok(entries)
    }

    /// Makes an inode. Without a name, it lasts only until it is forgotten or linked.
    pub async fn make(&self, directory: Ino, name: Option<&[u8]>, new: NewNode) -> Result<Attributes> {
        let _pass = self.pass(&[directory]).await?;
        self.admit_growth().await?;
        if new.target.len() > LONGEST_TARGET {
            return Err(Errno::NAMETOOLONG);
        }
        let parent = self.directory(directory).await?;
        if let Some(name) = name
            && self.entry(directory, name).await?.is_some()
        {
            return Err(Errno::EXIST);
        }
        require_extensible(&parent)?;
        let default_acl = if new.kind == Kind::Symlink { None } else { self.xattr_of(&parent, acl::DEFAULT).await? };
        let mut inode = inherit(&parent, &new);
        let mut xattrs = Vec::new();
        match default_acl {
            None => inode.permissions &= !new.umask,
            Some(default_acl) => {
                xattrs.extend(
                    acl::inherit(&default_acl, &mut inode.permissions)?
                        .map(|access| (acl::ACCESS, Bytes::from(access))),
                );
                xattrs.extend((new.kind == Kind::Directory).then_some((acl::DEFAULT, default_acl)));
            }
        }
        inode.xattr_names = xattrs.iter().map(|(name, _)| name.len() as u32 + 1).sum();
        inode.links = if new.kind == Kind::Directory { 2 } else { name.is_some().into() };

        begin_change()?;
        let mut batch = self.pool.meta.begin();
        if batch.counters().last_ino >= Ino::LAST {
            return Err(Errno::NOSPC);
        }
        // The directory's number may have changed, and been passed down, since it was read above.
        inode.copies = parent.read(|parent| parent.copies);
        let node = self.pool.files.nodes.create(&mut batch, inode, &new.target);
        for (name, value) in xattrs {
            XATTRS.put(&mut batch, (node.ino, name.into()), &value);
        }
        self.remember(node.ino);
        match name {
            Some(name) => parent.attach(&mut batch, name, &node, None, node.read(|inode| inode.born)),
            None => self.orphan(&mut batch, node.ino),
        }
        Ok(node.attributes())
    }

    pub async fn link(&self, ino: Ino, directory: Ino, name: &[u8]) -> Result<Attributes> {
        let _pass = self.pass(&[ino, directory]).await?;
        self.admit_growth().await?;
        let (node, parent) = (self.node(ino).await?, self.directory(directory).await?);
        require_unprotected(&node).and(require_extensible(&parent))?;
        match node.read(|inode| (inode.kind, inode.links)) {
            (Kind::Directory, _) => return Err(Errno::PERM),
            (_, MOST_LINKS..) => return Err(Errno::MLINK),
            _ if self.entry(directory, name).await?.is_some() => return Err(Errno::EXIST),
            // A file is made without a name so that it can appear whole.
            (_, 0) => drop(self.pool.files.publisher.publish(&node, false).await?),
            _ => {}
        }
        begin_change()?;
        let mut batch = self.pool.meta.begin();
        node.update(&mut batch, |inode| inode.links += 1);
        if node.read(|inode| inode.links) == 1 {
            self.adopt(&mut batch, ino);
        }
        parent.attach(&mut batch, name, &node, None, Time::now());
        self.remember(ino);
        if copies::follow(&mut batch, &parent, &node) {
            drop(batch);
            (self.tell_of_new_copies)();
        }
        Ok(node.attributes())
    }

    /// `unlink`, or with `is_directory`, `rmdir`.
    pub async fn remove(&self, directory: Ino, name: &[u8], is_directory: bool) -> Result {
        let _pass = self.pass(&[directory]).await?;
        self.pool.meta.admit().await?;
        let parent = self.directory(directory).await?;
        let (entry, node) = self.child_to_change(directory, name).await?.ok_or(Errno::NOENT)?;
        require_unprotected(&parent).and(require_unprotected(&node))?;
        require_removable(&node, is_directory)?;
        begin_change()?;
        let (mut batch, now) = (self.pool.meta.begin(), Time::now());
        parent.detach(&mut batch, name, entry, &node, now);
        self.drop_link(&mut batch, &node, now);
        Ok(())
    }

    pub(super) fn drop_link(&self, batch: &mut Batch<'_>, node: &Node, now: Time) {
        let links = node.update(batch, |inode| {
            inode.links = if inode.kind == Kind::Directory { 0 } else { inode.links.saturating_sub(1) };
            inode.changed = now;
            inode.links
        });
        if links == 0 {
            self.orphan(batch, node.ino);
        }
    }
}

/// What a new inode takes from its maker and its directory.
pub(super) fn inherit(parent: &Node, new: &NewNode) -> Inode {
    let Caller { uid, gid, other_gid } = new.caller;
    let (shared_group, copies) =
        parent.read(|parent| ((parent.permissions & SETGID != 0).then_some(parent.gid), parent.copies));
    let mut permissions = new.permissions;
    match shared_group {
        Some(_) if new.kind == Kind::Directory => permissions |= SETGID,
        Some(group) if permissions & GROUP_EXECUTE != 0 && uid != 0 && gid != group && other_gid != Some(group) => {
            permissions &= !SETGID
        }
        _ => {}
    }
    let gid = shared_group.unwrap_or(gid);
    Inode { kind: new.kind, permissions, uid, gid, device: new.device, copies, ..Inode::born_now() }
}

pub(super) fn require_removable(node: &Node, as_directory: bool) -> Result {
    match (node.read(|inode| (inode.kind == Kind::Directory, inode.size)), as_directory) {
        ((true, _), false) => Err(Errno::ISDIR),
        ((false, _), true) => Err(Errno::NOTDIR),
        ((true, 1..), true) => Err(Errno::NOTEMPTY),
        _ => Ok(()),
    }
}
