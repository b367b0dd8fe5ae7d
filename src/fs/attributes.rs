//! Changing an inode's mode, owner, size and times.

use super::names::{GROUP_EXECUTE, SETGID, SETUID};
use super::protection::{IMMUTABLE, require_extensible, require_unprotected};
use super::{Fs, LARGEST_FILE, Result, XattrWrite, acl};
use crate::file::{Attributes, Node};
use crate::ids::Ino;
use crate::io::begin_change;
use crate::meta::{Inode, Kind, Time, XATTRS};
use rustix::io::Errno;

const CAPABILITIES: &[u8] = b"security.capability";

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Changes {
    pub permissions: Option<u16>,
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    pub size: Option<u64>,
    pub accessed: Option<Time>,
    pub modified: Option<Time>,
    /// Both times are merely set to the present.
    pub is_touch: bool,
    pub clear_set_ids: bool,
}

impl Fs {
    pub async fn change(&self, ino: Ino, changes: Changes) -> Result<Attributes> {
        let _pass = self.pass(&[ino]).await?;
        self.pool.meta.admit().await?;
        let node = self.node(ino).await?;
        self.admit_replacing(node.read(|inode| inode.epochs.inode)).await?;
        let Changes { permissions, uid, gid, size, accessed, modified, is_touch, .. } = changes;
        let is_harmless =
            (permissions, uid, gid, size) == Default::default() && (is_touch || accessed.or(modified).is_none());
        if is_harmless { require_extensible(&node) } else { require_unprotected(&node) }?;
        begin_change()?;
        match changes.size {
            Some(size) if size > LARGEST_FILE => return Err(Errno::FBIG),
            Some(size) => Box::pin(self.pool.files.shaper.truncate(&self.file(ino).await?, size)).await?,
            None => {}
        }
        if changes.clear_set_ids || changes.size.is_some() {
            self.drop_privileges(&node, changes.clear_set_ids).await?;
        }
        let acl = match changes.permissions {
            Some(permissions) => {
                self.xattr_of(&node, acl::ACCESS).await?.map(|acl| acl::with_permissions(&acl, permissions))
            }
            None => None,
        };
        if acl.is_some() {
            self.pool.files.tree.save_xattrs(&node).await?;
        }
        let mut batch = self.pool.meta.begin();
        if let Some(acl) = acl.transpose()? {
            XATTRS.put_slice(&mut batch, (ino, acl::ACCESS.into()), &acl);
        }
        node.update(&mut batch, |inode| {
            inode.permissions = changes.permissions.unwrap_or(inode.permissions);
            (inode.uid, inode.gid) = (changes.uid.unwrap_or(inode.uid), changes.gid.unwrap_or(inode.gid));
            inode.accessed = changes.accessed.unwrap_or(inode.accessed);
            inode.modified = changes.modified.unwrap_or(inode.modified);
            inode.changed = Time::now();
        });
        Ok(node.attributes())
    }

    /// Sets the access time, and no other, if `is_due` says so of the inode and the present.
    pub async fn note_access(&self, ino: Ino, is_due: impl FnOnce(&Inode, Time) -> bool) -> Result {
        let (node, now) = (self.node(ino).await?, Time::now());
        if ino.snapshot().is_none() && node.read(|inode| inode.flags & IMMUTABLE == 0 && is_due(inode, now)) {
            self.pool.meta.admit().await?;
            self.admit_replacing(node.read(|inode| inode.epochs.inode)).await?;
            node.update(&mut self.pool.meta.begin(), |inode| inode.accessed = now);
        }
        Ok(())
    }

    /// A directory keeps the bit, which means something else there.
    pub async fn clear_setgid(&self, ino: Ino) -> Result {
        let _pass = self.pass(&[ino]).await?;
        self.pool.meta.admit().await?;
        let node = self.node(ino).await?;
        if node.read(|inode| inode.kind) != Kind::Directory {
            require_extensible(&node)?;
            begin_change()?;
            node.update(&mut self.pool.meta.begin(), |inode| inode.permissions &= !SETGID);
        }
        Ok(())
    }

    /// A file that changes loses its capabilities, and with `set_ids` its right to run as its owner or group.
    pub(super) async fn drop_privileges(&self, node: &Node, set_ids: bool) -> Result {
        let (kind, permissions) = node.read(|inode| (inode.kind, inode.permissions));
        if kind == Kind::Directory {
            return Ok(());
        }
        let privileges = if permissions & GROUP_EXECUTE == 0 { SETUID } else { SETUID | SETGID };
        if set_ids && permissions & privileges != 0 {
            self.pool.meta.admit().await?;
            node.update(&mut self.pool.meta.begin(), |inode| inode.permissions &= !privileges);
        }
        if self.xattr_of(node, CAPABILITIES).await?.is_some() {
            Box::pin(self.store_xattr(node.ino, CAPABILITIES, None, XattrWrite::default())).await?;
        }
        Ok(())
    }
}
