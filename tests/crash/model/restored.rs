//! The tree that a restore must leave. Only its inode numbers come from the pool.

use super::agree;
use super::frozen::{Frozen, Observed};
use super::tree::{Node, Tree};
use crate::support::{Check, Rig, require};
use keelfs::ids::Ino;
use std::collections::BTreeMap;

/// An inode of one of the two trees.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Source {
    Live(Ino),
    Snapshot(Ino),
}

struct Graft<'a> {
    rig: &'a Rig,
    live: &'a Tree,
    frozen: &'a Frozen,
    numbers: BTreeMap<Source, Ino>,
    tree: Tree,
}

/// `live`, with what `frozen` has at `path`.
pub fn restored(rig: &Rig, live: &Tree, frozen: &Frozen, path: &[&'static str]) -> Check<Tree> {
    let tree = Tree { nodes: BTreeMap::new(), traits: BTreeMap::new() };
    let mut graft = Graft { rig, live, frozen, numbers: BTreeMap::new(), tree };
    graft.descend(Ino::ROOT, Some(Ino::ROOT), Ino::ROOT, path)?;
    Ok(graft.tree)
}

impl Graft<'_> {
    /// Follows `path` from an inode that is `real` in the pool, and `live` and `old` in the two trees.
    fn descend(&mut self, real: Ino, live: Option<Ino>, old: Ino, path: &[&'static str]) -> Check {
        let [name, rest @ ..] = path else { return self.add(real, Source::Snapshot(old)) };
        let siblings = live.map(|live| self.live.nodes[&live].entries()).unwrap_or_default();
        let mut entries = BTreeMap::new();
        for (sibling, ino) in siblings.iter().filter(|(sibling, _)| *sibling != name) {
            entries.insert(*sibling, *ino);
            self.add(*ino, Source::Live(*ino))?;
        }
        let old_child = self.frozen.tree.nodes[&old].entries().get(name).copied();
        let child = old_child.map(|_| self.rig.find(real, name)).transpose()?;
        entries.extend(child.map(|child| (*name, child)));
        // A directory on the way that is gone comes back as it was, but with nothing else in it.
        let traits = live.map_or(&self.frozen.tree.traits[&old], |live| &self.live.traits[&live]);
        self.tree.traits.insert(real, traits.clone());
        self.tree.nodes.insert(real, Node::Directory(entries));
        child.zip(old_child).map_or(Ok(()), |(child, old)| self.descend(child, siblings.get(name).copied(), old, rest))
    }

    fn add(&mut self, real: Ino, source: Source) -> Check {
        if let Some(earlier) = self.numbers.insert(source, real) {
            return agree(("another name of", source), real, earlier);
        }
        let (tree, ino) = match source {
            Source::Live(ino) => (self.live, ino),
            Source::Snapshot(ino) => (&self.frozen.tree, ino),
        };
        let mut node = tree.nodes[&ino].clone();
        if let Source::Snapshot(_) = source {
            let modified = Observed::of(self.rig, real)?.modified;
            agree(("modified", source), modified, self.frozen.observed[&ino].modified)?;
        }
        // A snapshot keeps no room that `fallocate` set aside.
        if let Node::File(file) = &mut node
            && real != ino
        {
            file.drop_reservations();
        }
        if let Node::Directory(entries) = &mut node {
            for (name, child) in entries {
                let (real_child, child_source) = match source {
                    Source::Live(_) => (*child, Source::Live(*child)),
                    Source::Snapshot(_) => (self.rig.find(real, name)?, Source::Snapshot(*child)),
                };
                self.add(real_child, child_source)?;
                *child = real_child;
            }
        }
        // A file that has not changed may keep its inode, and so its names outside the path.
        let traits = &tree.traits[&ino];
        if let Some(other) = self.tree.nodes.get(&real) {
            let is_unchanged = real == ino && *other == node && self.tree.traits[&real] == *traits;
            require!(is_unchanged, "{source:?} shares inode {real} with another file");
        }
        self.tree.traits.insert(real, traits.clone());
        self.tree.nodes.insert(real, node);
        Ok(())
    }
}
