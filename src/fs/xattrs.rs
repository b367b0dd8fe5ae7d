//! Extended attributes.

use super::names::SETGID;
use super::protection::require_unprotected;
use super::{Fs, Result, acl};
use crate::file::Node;
use crate::ids::Ino;
use crate::io::begin_change;
use crate::meta::{Time, XATTRS};
use bytes::Bytes;
use rustix::io::Errno;

const LARGEST_VALUE: usize = 64 << 10;
/// A longer list of names could not be read back.
const LONGEST_LIST: u32 = 64 << 10;
const NAMESPACES: [&[u8]; 3] = [b"user.", b"trusted.", b"security."];

#[derive(Clone, Copy, Debug, Default)]
pub struct XattrWrite {
    pub must_be_new: bool,
    pub must_exist: bool,
    pub clear_setgid: bool,
}

impl Fs {
    pub(super) async fn xattr_of(&self, node: &Node, name: &[u8]) -> Result<Option<Bytes>> {
        Ok(self.pool.files.tree.xattr(node, name).await?)
    }

    pub async fn xattr(&self, ino: Ino, name: &[u8]) -> Result<Bytes> {
        self.xattr_of(&*self.node(ino).await?, name).await?.ok_or(Errno::NODATA)
    }

    /// Whether a user without privileges may read an inode.
    pub async fn may_read(&self, ino: Ino, uid: u32, groups: &[u32]) -> Result<bool> {
        let node = self.node(ino).await?;
        let acl = self.xattr_of(&node, acl::ACCESS).await?;
        Ok(node.read(|inode| acl::lets_read(inode, acl.as_deref(), uid, groups)))
    }

    /// The names, each ended by a zero. Only root is told of `trusted.` ones.
    pub async fn xattr_names(&self, ino: Ino, is_root: impl FnOnce() -> bool) -> Result<Vec<u8>> {
        let xattrs = self.pool.files.tree.xattrs(&*self.node(ino).await?).await?;
        let mut names: Vec<_> = xattrs.iter().map(|(name, _)| [name, &[0][..]].concat()).collect();
        let is_trusted = |name: &Vec<u8>| name.starts_with(b"trusted.");
        if names.iter().any(is_trusted) && !is_root() {
            names.retain(|name| !is_trusted(name));
        }
        Ok(names.concat())
    }

    /// Sets an attribute, or with no value, removes it.
    pub async fn set_xattr(&self, ino: Ino, name: &[u8], value: Option<&[u8]>, how: XattrWrite) -> Result {
        let _pass = self.pass(&[ino]).await?;
        require_unprotected(&*self.node(ino).await?)?;
        self.store_xattr(ino, name, value, how).await
    }

    pub(super) async fn store_xattr(&self, ino: Ino, name: &[u8], mut value: Option<&[u8]>, how: XattrWrite) -> Result {
        let is_acl = name == acl::ACCESS || name == acl::DEFAULT;
        match value {
            _ if !is_acl && !NAMESPACES.iter().any(|namespace| name.starts_with(namespace)) => {
                return Err(Errno::OPNOTSUPP);
            }
            Some(value) if value.len() > LARGEST_VALUE => return Err(Errno::TOOBIG),
            Some(_) => self.admit_growth().await?,
            None => self.pool.meta.admit().await?,
        }
        let node = self.node(ino).await?;
        let exists = self.xattr_of(&node, name).await?.is_some();
        match exists {
            true if how.must_be_new => return Err(Errno::EXIST),
            false if how.must_exist && !is_acl => return Err(Errno::NODATA),
            _ => {}
        }
        let (mut permissions, names) = node.read(|inode| (inode.permissions, inode.xattr_names));
        if let (acl::ACCESS, Some(acl)) = (name, value) {
            value = acl::to_permissions(acl, &mut permissions)?.then_some(acl);
            permissions &= if how.clear_setgid { !SETGID } else { u16::MAX };
        }
        let listed = |is_there: bool| u32::from(is_there) * (name.len() as u32 + 1);
        let names = (names + listed(value.is_some())).saturating_sub(listed(exists));
        if names > LONGEST_LIST {
            return Err(Errno::NOSPC);
        }
        self.admit_replacing(node.read(|inode| inode.epochs.xattrs)).await?;
        begin_change()?;
        self.pool.files.tree.save_xattrs(&node).await?;
        let (mut batch, key) = (self.pool.meta.begin(), (ino, name.into()));
        match value {
            Some(value) => XATTRS.put_slice(&mut batch, key, value),
            None => XATTRS.delete(&mut batch, key),
        }
        node.update(&mut batch, |inode| {
            (inode.permissions, inode.xattr_names, inode.changed) = (permissions, names, Time::now())
        });
        Ok(())
    }
}
