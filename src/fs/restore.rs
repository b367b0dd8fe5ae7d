//! Making a part of the live tree as a snapshot has it.
//!
//! A file that differs is replaced by a new inode, as a rename would replace it, so whoever has the old one open goes on
//! seeing all of the old one, but cannot change it. Directories stay, and get their entries and attributes back. Each step
//! leaves a sound tree, and doing all of them again from the start ends with the same one, which is how a restore resumes.

use super::{Closed, Fs, Result};
use crate::file::Node;
use crate::ids::{Epoch, Ino};
use crate::meta::{Entry, Inode, Kind, Listing, Origin, Snapshot, Time, XATTRS};
use bytes::Bytes;
use foldhash::HashMap;
use rustix::io::Errno;
use std::sync::Arc;

const ENTRIES_AT_ONCE: usize = 1024;

/// What the kernel may have cached, and is no longer so.
#[derive(Debug, Default)]
pub struct Stale {
    pub names: Vec<(Ino, Bytes)>,
    /// Their attributes, and a directory's listing.
    pub inodes: Vec<Ino>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Totals {
    /// Names that were put back or replaced, and the sizes of their files.
    pub restored: u64,
    pub bytes: u64,
    /// Names that the snapshot does not have.
    pub removed: u64,
}

/// In a dry run, a directory that would be made is `None`.
type Directory = Option<Arc<Node>>;

/// A stack of these takes the place of recursion, since a tree can be of any depth.
enum Step {
    /// Removes the entries after a position that the snapshot's directory lacks. With none, all.
    Weed {
        live: Arc<Node>,
        past: Option<Ino>,
        after: u64,
    },
    /// Places the entries that the snapshot has after a position.
    Fill {
        live: Directory,
        past: Ino,
        after: u64,
    },
    Place {
        parent: Directory,
        name: Bytes,
        past: Ino,
    },
    /// Removes a directory that has been emptied.
    Unlink {
        parent: Arc<Node>,
        name: Bytes,
    },
    /// Puts a directory's attributes back, once its entries have stopped changing its times.
    Finish {
        live: Arc<Node>,
        past: Ino,
    },
}

pub struct Restore<'a> {
    fs: &'a Fs,
    is_dry_run: bool,
    /// The live inode that each of the snapshot's with several names has become.
    linked: HashMap<Ino, Ino>,
    steps: Vec<Step>,
    pub totals: Totals,
    pub stale: Stale,
}

impl<'a> Restore<'a> {
    /// With the gate open, it only counts.
    pub fn new(fs: &'a Fs, closed: Option<&'a Closed<'_>>) -> Restore<'a> {
        let (linked, steps, totals, stale) = Default::default();
        Restore { fs, is_dry_run: closed.is_none(), linked, steps, totals, stale }
    }

    /// Fails with `NOENT` if the snapshot has no such path, and with `NOTDIR` if something in the pool is in the way. A
    /// snapshot that undoes a restore may lack it, since that restore may have made it.
    pub async fn require_path(fs: &Fs, snapshot: &Snapshot, path: &[Bytes]) -> Result {
        let (past, live) =
            (follow(fs, Ino::ROOT.in_snapshot(snapshot.number), path).await?, follow(fs, Ino::ROOT, path).await?);
        let is_undone = snapshot.origin == Origin::Restore && live.len() > path.len();
        if past.len() <= path.len() && !is_undone {
            return Err(Errno::NOENT);
        }
        for ino in live.into_iter().take(path.len()) {
            fs.directory(ino).await?;
        }
        Ok(())
    }

    /// The path must have passed [`Restore::require_path`].
    pub async fn run(&mut self, snapshot: Epoch, path: &[Bytes]) -> Result {
        let (past, root) =
            (follow(self.fs, Ino::ROOT.in_snapshot(snapshot), path).await?, self.fs.node(Ino::ROOT).await?);
        match path.split_last() {
            None => self.enter(Some(root), past[0]),
            Some((name, _)) if past.len() <= path.len() => {
                if let Some([parent, _]) = follow(self.fs, Ino::ROOT, path).await?.get(path.len() - 1..) {
                    self.remove(&self.fs.node(*parent).await?, name.clone()).await?;
                }
            }
            Some((name, above)) => {
                let mut parent = Some(root);
                for (name, past) in above.iter().zip(&past[1..]) {
                    parent = match self.child(&parent, name).await? {
                        Some((entry, _)) => Some(self.fs.directory(entry.ino).await?),
                        None => self.make_on_the_way(&parent, name, *past).await?,
                    };
                }
                self.steps.push(Step::Place { parent, name: name.clone(), past: past[path.len()] });
            }
        }
        while let Some(step) = self.steps.pop() {
            if self.fs.pool.stopping.is_set() {
                return Err(Errno::NOTCONN);
            }
            self.take(step).await?;
        }
        (self.fs.tell_of_new_copies)();
        Ok(())
    }

    async fn make_on_the_way(&mut self, parent: &Directory, name: &Bytes, past: Ino) -> Result<Directory> {
        let made = self.put(parent, name, &*self.fs.node(past).await?, None).await?;
        self.steps.extend(made.clone().map(|live| Step::Finish { live, past }));
        Ok(made)
    }

    fn enter(&mut self, live: Directory, past: Ino) {
        self.steps.extend(live.clone().map(|live| Step::Finish { live, past }));
        self.steps.push(Step::Fill { live: live.clone(), past, after: 0 });
        self.steps.extend(live.map(|live| Step::Weed { live, past: Some(past), after: 0 }));
    }

    async fn child(&self, parent: &Directory, name: &[u8]) -> Result<Option<(Entry, Arc<Node>)>> {
        if let Some(parent) = parent { self.fs.child(parent.ino, name).await } else { Ok(None) }
    }

    async fn take(&mut self, step: Step) -> Result {
        let tree = &self.fs.pool.files.tree;
        match step {
            Step::Weed { live, past, after } => {
                let entries = tree.listings(live.ino, after, ENTRIES_AT_ONCE).await?;
                let rest = entries.get(ENTRIES_AT_ONCE - 1).map(|(after, _)| *after);
                self.steps.extend(rest.map(|after| Step::Weed { live: live.clone(), past, after }));
                for (_, entry) in entries {
                    let stays = match past {
                        Some(past) if past.origin() == live.ino && Some(entry.born) < past.snapshot() => true,
                        Some(past) => tree.entry(past, &entry.name).await?.is_some(),
                        None => false,
                    };
                    if !stays {
                        self.remove(&live, entry.name).await?;
                    }
                }
            }
            Step::Fill { live, past, after } => {
                let entries = tree.listings(past, after, ENTRIES_AT_ONCE).await?;
                let rest = entries.get(ENTRIES_AT_ONCE - 1).map(|(after, _)| *after);
                self.steps.extend(rest.map(|after| Step::Fill { live: live.clone(), past, after }));
                let place =
                    |(_, entry): (_, Listing)| Step::Place { parent: live.clone(), name: entry.name, past: entry.ino };
                self.steps.extend(entries.into_iter().rev().map(place));
            }
            Step::Place { parent, name, past } => self.place(parent, name, past).await?,
            Step::Unlink { parent, name } => self.unlink(&parent, name).await?,
            Step::Finish { live, past } => self.finish(&live, past).await?,
        }
        Ok(())
    }

    async fn remove(&mut self, parent: &Arc<Node>, name: Bytes) -> Result {
        let (_, node) = self.fs.child(parent.ino, &name).await?.ok_or(Errno::NOENT)?;
        if !is_directory(&node) {
            return self.unlink(parent, name).await;
        }
        self.steps
            .extend([Step::Unlink { parent: parent.clone(), name }, Step::Weed { live: node, past: None, after: 0 }]);
        Ok(())
    }

    async fn unlink(&mut self, parent: &Node, name: Bytes) -> Result {
        self.totals.removed += 1;
        if self.is_dry_run {
            return Ok(());
        }
        self.fs.admit_growth().await?;
        let (entry, node) = self.fs.child(parent.ino, &name).await?.ok_or(Errno::NOENT)?;
        let (mut batch, now) = (self.fs.pool.meta.begin(), Time::now());
        parent.detach(&mut batch, &name, entry, &node, now);
        self.fs.drop_link(&mut batch, &node, now);
        self.fs.supersede(node.ino);
        self.note_stale(parent, name, [node.ino]);
        Ok(())
    }

    async fn place(&mut self, parent: Directory, name: Bytes, ino: Ino) -> Result {
        let (past, live) = (self.fs.node(ino).await?, self.child(&parent, &name).await?);
        match (live, &parent) {
            (Some((_, live)), _) if is_directory(&live) && is_directory(&past) => self.enter(Some(live), ino),
            (Some((_, live)), Some(directory)) if is_directory(&live) => {
                // In a dry run it stays, and must not be met again.
                let parent = parent.clone().filter(|_| !self.is_dry_run);
                self.steps.push(Step::Place { parent, name: name.clone(), past: ino });
                self.remove(directory, name).await?;
            }
            (Some((_, live)), _)
                if self.linked.get(&ino).map_or_else(|| is_same(&live, &past), |it| *it == live.ino) =>
            {
                self.note_links(&past, &live);
            }
            (live, _) => {
                let made = self.put(&parent, &name, &past, live).await?;
                if is_directory(&past) {
                    self.enter(made, ino);
                }
            }
        }
        Ok(())
    }

    /// Gives a name what the snapshot has, in the place of `old`, which is no directory.
    async fn put(
        &mut self,
        parent: &Directory,
        name: &Bytes,
        past: &Node,
        old: Option<(Entry, Arc<Node>)>,
    ) -> Result<Directory> {
        self.totals.restored += 1;
        self.totals.bytes += past.read(|inode| if inode.kind == Kind::File { inode.size } else { 0 });
        let Some(parent) = parent.as_ref().filter(|_| !self.is_dry_run) else { return Ok(None) };
        self.fs.admit_growth().await?;
        let node = match self.linked.get(&past.ino) {
            Some(ino) => self.fs.node(*ino).await?,
            None => self.revive(past, parent.read(|inode| inode.copies)).await?,
        };
        self.note_links(past, &node);
        let (mut batch, now) = (self.fs.pool.meta.begin(), Time::now());
        if let Some((entry, old)) = &old {
            parent.detach(&mut batch, name, *entry, old, now);
            self.fs.drop_link(&mut batch, old, now);
            self.fs.supersede(old.ino);
        }
        let is_new = node.update(&mut batch, |inode| {
            let links = if inode.kind == Kind::Directory { 2 } else { inode.links + 1 };
            std::mem::replace(&mut inode.links, links) == 0
        });
        if is_new {
            self.fs.adopt(&mut batch, node.ino);
        }
        parent.attach(&mut batch, name, &node, old.as_ref().map(|(entry, _)| entry.position), now);
        self.note_stale(parent, name.clone(), old.iter().map(|(entry, _)| entry.ino).chain([node.ino]));
        Ok(Some(node))
    }

    async fn revive(&self, past: &Node, copies: u8) -> Result<Arc<Node>> {
        let files = &self.fs.pool.files;
        let node = files.reviver.create(past, copies).await?;
        files.reviver.fill(past, &node).await.inspect_err(|_| files.reclaimer.reap_later(node.ino))?;
        Ok(node)
    }

    async fn finish(&mut self, live: &Node, past: Ino) -> Result {
        let (tree, past) = (&self.fs.pool.files.tree, self.fs.node(past).await?);
        if self.is_dry_run || is_same(live, &past) {
            return Ok(());
        }
        self.fs.admit_growth().await?;
        let (old, new, was) = (tree.xattrs(live).await?, tree.xattrs(&past).await?, past.attributes().inode);
        if old != new {
            tree.save_xattrs(live).await?;
        }
        let mut batch = self.fs.pool.meta.begin();
        if old != new {
            old.iter().for_each(|(name, _)| XATTRS.delete(&mut batch, (live.ino, name[..].into())));
            new.iter().for_each(|(name, value)| XATTRS.put(&mut batch, (live.ino, name[..].into()), value));
        }
        let Inode { permissions, uid, gid, accessed, modified, flags, xattr_names, .. } = was;
        live.update(&mut batch, |inode| {
            *inode = Inode {
                permissions,
                uid,
                gid,
                accessed,
                modified,
                flags,
                xattr_names,
                changed: Time::now(),
                ..inode.clone()
            }
        });
        self.note_stale_inode(live.ino);
        Ok(())
    }

    fn note_links(&mut self, past: &Node, live: &Node) {
        if past.read(|inode| inode.kind != Kind::Directory && inode.links > 1) {
            self.linked.insert(past.ino, live.ino);
        }
    }

    /// Comes after the change, so that what the kernel learns of later is up to date.
    fn note_stale(&mut self, parent: &Node, name: Bytes, inodes: impl IntoIterator<Item = Ino>) {
        inodes.into_iter().for_each(|ino| self.note_stale_inode(ino));
        if self.is_known(parent.ino) {
            self.stale.names.push((parent.ino, name));
            self.note_stale_inode(parent.ino);
        }
    }

    fn note_stale_inode(&mut self, ino: Ino) {
        if self.is_known(ino) && self.stale.inodes.last() != Some(&ino) {
            self.stale.inodes.push(ino);
        }
    }

    fn is_known(&self, ino: Ino) -> bool {
        ino == Ino::ROOT || self.fs.is_remembered(ino)
    }
}

/// The inodes along a path, `root` first, as far as it exists.
async fn follow(fs: &Fs, root: Ino, path: &[Bytes]) -> Result<Vec<Ino>> {
    let mut inodes = vec![root];
    for name in path {
        let Some(entry) = fs.entry(inodes[inodes.len() - 1], name).await? else { break };
        inodes.push(entry.ino);
    }
    Ok(inodes)
}

fn is_directory(node: &Node) -> bool {
    node.read(|inode| inode.kind == Kind::Directory)
}

/// Whether a live inode is unchanged since a snapshot. Whatever a user does to one sets its time of change.
fn is_same(live: &Node, past: &Node) -> bool {
    let signs = |inode: &Inode| (inode.changed, inode.modified, inode.size, inode.permissions, inode.body);
    live.ino == past.ino.origin() && live.read(signs) == past.read(signs)
}
