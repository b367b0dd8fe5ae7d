//! Renaming, in all its forms. Each is one batch.

use super::names::{inherit, require_removable};
use super::protection::{require_extensible, require_unprotected};
use super::{Caller, Fs, NewNode, Result, copies};
use crate::ids::Ino;
use crate::io::begin_change;
use crate::meta::{Inode, Kind, Time};
use rustix::io::Errno;

#[derive(Clone, Copy, Debug, Default)]
pub struct Rename {
    pub no_replace: bool,
    pub exchange: bool,
    /// Leaves a whiteout, owned by this caller, under the old name.
    pub whiteout: Option<Caller>,
}

impl Fs {
    pub async fn rename(&self, from: (Ino, &[u8]), to: (Ino, &[u8]), how: Rename) -> Result {
        self.rename_noting_moves(from, to, how).await.map(drop)
    }

    /// Returns the directories that have another parent now.
    pub async fn rename_noting_moves(&self, from: (Ino, &[u8]), to: (Ino, &[u8]), how: Rename) -> Result<Vec<Ino>> {
        let _pass = self.pass(&[from.0, to.0]).await?;
        self.pool.meta.admit().await?;
        let (old_parent, new_parent) = (self.directory(from.0).await?, self.directory(to.0).await?);
        let (entry, node) = self.child_to_change(from.0, from.1).await?.ok_or(Errno::NOENT)?;
        let target = self.child_to_change(to.0, to.1).await?;
        require_extensible(&new_parent).and(require_unprotected(&old_parent)).and(require_unprotected(&node))?;
        if let Some((_, other)) = &target {
            require_unprotected(&new_parent).and(require_unprotected(other))?;
        }
        match &target {
            None if how.exchange => return Err(Errno::NOENT),
            None => {}
            Some(_) if how.no_replace => return Err(Errno::EXIST),
            Some((other, _)) if other.ino == entry.ino => return Ok(Vec::new()),
            Some((_, other)) => {
                match how.exchange {
                    true => drop(self.pool.files.publisher.publish(other, false).await?),
                    false => require_removable(other, node.read(|inode| inode.kind == Kind::Directory))?,
                }
                // The old file must not be given up for contents that a crash could lose.
                self.pool.files.publisher.publish(&node, false).await?;
            }
        }

        begin_change()?;
        let (mut batch, now) = (self.pool.meta.begin(), Time::now());
        old_parent.detach(&mut batch, from.1, entry, &node, now);
        if let Some((other_entry, other)) = &target {
            new_parent.detach(&mut batch, to.1, *other_entry, other, now);
            match how.exchange {
                true => old_parent.attach(&mut batch, from.1, other, Some(entry.position), now),
                false => self.drop_link(&mut batch, other, now),
            }
        }
        // Within its directory a file keeps its place, so that a listing under way shows it once.
        let position = target.as_ref().map(|(other, _)| other.position).or((from.0 == to.0).then_some(entry.position));
        new_parent.attach(&mut batch, to.1, &node, position, now);
        if let Some(caller) = how.whiteout {
            let inode = inherit(&old_parent, &NewNode { kind: Kind::CharDevice, caller, ..NewNode::default() });
            let whiteout = self.pool.files.nodes.create(&mut batch, Inode { links: 1, ..inode }, &[]);
            let vacated = Some(entry.position).filter(|old| from.0 != to.0 || position != Some(*old));
            old_parent.attach(&mut batch, from.1, &whiteout, vacated, now);
        }
        let mut has_new_copies = copies::follow(&mut batch, &new_parent, &node);
        if let Some((_, other)) = target.as_ref().filter(|_| how.exchange) {
            has_new_copies |= copies::follow(&mut batch, &old_parent, other);
        }
        drop(batch);
        if has_new_copies {
            (self.tell_of_new_copies)();
        }
        let moved = [Some(node), target.filter(|_| how.exchange).map(|(_, other)| other)].into_iter().flatten();
        Ok(moved
            .filter(|node| from.0 != to.0 && node.read(|inode| inode.kind == Kind::Directory))
            .map(|node| node.ino)
            .collect())
    }
}
