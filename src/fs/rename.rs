//! Renaming, in all its forms. Each is one transaction.

use super::names::{attach, detach, inherit, require_removable};
use super::{Caller, Fs, NewNode, Result};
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
        self.pool.meta.admit().await?;
        let (old_parent, new_parent) = (self.directory(from.0).await?, self.directory(to.0).await?);
        let (entry, node) = self.child(from.0, from.1).await?.ok_or(Errno::NOENT)?;
        let target = self.child(to.0, to.1).await?;
        match &target {
            None if how.exchange => return Err(Errno::NOENT),
            None => {}
            Some(_) if how.no_replace => return Err(Errno::EXIST),
            Some((other, _)) if other.ino == entry.ino => return Ok(()),
            Some((_, other)) => {
                match how.exchange {
                    true => drop(self.pool.publish(other, false).await?),
                    false => require_removable(other, node.read(|inode| inode.kind == Kind::Directory))?,
                }
                // The old file must not be given up for contents that a crash could lose.
                self.pool.publish(&node, false).await?;
            }
        }

        begin_change()?;
        let (mut transaction, now) = (self.pool.meta.begin(), Time::now());
        detach(&mut transaction, &old_parent, from.1, &node, entry.position, now);
        if let Some((other_entry, other)) = &target {
            detach(&mut transaction, &new_parent, to.1, other, other_entry.position, now);
            match how.exchange {
                true => attach(&mut transaction, &old_parent, from.1, other, Some(entry.position), now),
                false => self.drop_link(&mut transaction, other, now),
            }
        }
        attach(&mut transaction, &new_parent, to.1, &node, target.map(|(other, _)| other.position), now);
        if let Some(caller) = how.whiteout {
            let inode = inherit(&old_parent, &NewNode { kind: Kind::CharDevice, caller, ..NewNode::default() });
            let whiteout = self.pool.create_node(&mut transaction, Inode { links: 1, ..inode }, &[]);
            attach(&mut transaction, &old_parent, from.1, &whiteout, Some(entry.position), now);
        }
        Ok(())
    }
}
