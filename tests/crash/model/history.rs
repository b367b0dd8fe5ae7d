//! The steps that take, delete, restore and read snapshots.

use super::frozen::Frozen;
use super::restored::restored;
use super::tree::Node;
use super::{NAMES, Run, agree};
use crate::support::{Check, Edit, during, require};
use keelfs::ids::Ino;
use keelfs::meta::{Kind, Origin};
use keelfs::snapshots::Error;
use rustix::io::Errno;

const MOST_SNAPSHOTS: usize = 6;

impl Run {
    pub(super) fn use_snapshots(&mut self) -> Check {
        match self.rng.u8(..12) {
            _ if self.frozen.is_empty() => self.take_snapshot(),
            _ if self.frozen.len() >= MOST_SNAPSHOTS => self.delete_snapshots(),
            0..=3 => self.take_snapshot(),
            4 | 5 => self.delete_snapshots(),
            6 | 7 => self.restore(),
            8 => self.try_to_change_a_snapshot(),
            _ => self.copy_out(),
        }
    }

    pub(super) fn compare_snapshots(&mut self) -> Check {
        let names: Vec<_> = self.frozen.iter().map(|frozen| frozen.name.clone()).collect();
        agree("the snapshots", &self.rig.snapshot_names(), &names)?;
        if !names.is_empty() {
            let listed = self.rig.list(Ino::SNAPSHOTS)?.into_iter().map(|(name, _)| name).collect();
            agree("the folder", listed, names)?;
        }
        self.frozen.iter().try_for_each(|frozen| frozen.compare_all(&self.rig, &mut self.rng))
    }

    /// The first name that is free, so that those of deleted snapshots are used again.
    fn take_snapshot(&mut self) -> Check {
        let mut names = (0..).map(|number| format!("snapshot {number}"));
        let name = names.find(|name| self.frozen.iter().all(|frozen| frozen.name != *name)).ok_or("no name is free")?;
        self.frozen.push(Frozen::by(&self.rig, &self.tree, || self.rig.snapshot(&name))?);
        // Reading it would load what the next change must otherwise find by itself.
        if self.rng.bool() { self.compare_all() } else { Ok(()) }
    }

    fn delete_snapshots(&mut self) -> Check {
        let count = [1, 1, 1, 2, 3, MOST_SNAPSHOTS][self.rng.usize(..6)].min(self.frozen.len());
        let deleted: Vec<_> = (0..count).map(|_| self.frozen.remove(self.rng.usize(..self.frozen.len()))).collect();
        let (rig, names) = (&self.rig, deleted.iter().map(|frozen| &frozen.name).collect::<Vec<_>>());
        // Otherwise the freeing is left to meet later steps.
        if self.rng.bool() {
            let (held, stored, foretold) = (rig.held()?, rig.stored()?, rig.would_free(&names)?);
            let inline = rig.stored_inline()?;
            rig.delete_snapshots(&names)?;
            agree("the drop in what is held", held - rig.held()?, foretold)?;
            // The row of an inline file that was truncated is longer than what counts as held.
            let freed = stored - rig.stored()?;
            let freed = freed..=freed + inline - rig.stored_inline()?;
            require!(freed.contains(&foretold), "{foretold} bytes were foretold, and {freed:?} freed");
        } else {
            rig.delete_snapshots(&names)?;
        }
        for frozen in &deleted {
            let root = rig.run(rig.fs.attributes(Ino::ROOT.in_snapshot(frozen.number)));
            agree("a deleted snapshot", root.map(drop), Err(Errno::STALE))?;
        }
        self.compare_all()
    }

    fn restore(&mut self) -> Check {
        let (rig, frozen) = (&self.rig, &self.frozen[self.rng.usize(..self.frozen.len())]);
        let mut path = Vec::new();
        while let Some(ino) = frozen.tree.at(&path).filter(|_| self.rng.u8(..3) > 0)
            && let Some(name) = self.rng.choice(frozen.tree.nodes[&ino].entries().into_keys())
        {
            path.push(if self.rng.u8(..4) == 0 { NAMES[self.rng.usize(..NAMES.len())] } else { name });
        }
        let is_no_directory = |len| self.tree.at(&path[..len]).is_some_and(|it| !self.tree.nodes[&it].is_directory());
        // A snapshot that undoes a restore may lack the last name, which then goes.
        let has_parent = path.split_last().is_some_and(|(_, above)| frozen.tree.at(above).is_some());
        let removes = frozen.origin == Origin::Restore && has_parent && self.tree.at(&path).is_some();
        let (is_unknown, is_blocked) =
            (frozen.tree.at(&path).is_none() && !removes, (0..path.len()).any(is_no_directory));
        if is_unknown || is_blocked {
            let error = rig.restore(&frozen.name, &path).err();
            match error.as_ref().and_then(|error| error.downcast_ref()) {
                Some(Error::UnknownPath(..)) if is_unknown => {}
                Some(Error::Blocked(_)) if is_blocked => {}
                _ => return Err(format!("restoring {path:?}, which cannot be done, gave {error:?}").into()),
            }
            return self.compare_all();
        }
        let what = format!("restoring {path:?} from snapshot {}", frozen.number);
        let undo =
            Frozen::by(rig, &self.tree, || Ok(rig.restore(&frozen.name, &path)?.undo.ok_or("it has no undo")?));
        let undo = during(&what, undo)?;
        self.tree = during(&what, restored(rig, &self.tree, frozen, &path))?;
        self.frozen.push(undo);
        during(&what, self.compare_all())
    }

    /// Half the time into the file itself, if that is still there.
    fn copy_out(&mut self) -> Check {
        let frozen = &self.frozen[self.rng.usize(..self.frozen.len())];
        let files = frozen.tree.nodes.iter().filter(|(_, node)| matches!(node, Node::File(_)));
        let Some((&ino, Node::File(file))) = self.rng.choice(files.collect::<Vec<_>>()) else { return Ok(()) };
        let (source, bytes) = (ino.in_snapshot(frozen.number), file.bytes.clone());
        let target = if self.tree.nodes.contains_key(&ino) && self.rng.bool() { ino } else { self.pick(false) };
        self.copy_from(source, &bytes, target).and_then(|()| self.compare(ino))
    }

    fn try_to_change_a_snapshot(&mut self) -> Check {
        let (rig, frozen) = (&self.rig, &self.frozen[self.rng.usize(..self.frozen.len())]);
        let (&ino, node) = self.rng.choice(&frozen.tree.nodes).ok_or("it has no root")?;
        let real = ino.in_snapshot(frozen.number);
        let mut outcomes = vec![rig.run(rig.fs.set_xattr(real, b"user.a", Some(b"new"), Default::default()))];
        match node {
            Node::File(file) => {
                outcomes.push(rig.edit(real, Edit::random(&mut self.rng, file.bytes.len())));
                outcomes.push(rig.run(rig.fs.link(real, Ino::ROOT, b"new")).map(drop));
            }
            Node::Directory(entries) => {
                outcomes.push(rig.make(real, "new", Kind::File).map(drop));
                for name in entries.keys().map(|name| name.as_bytes()) {
                    outcomes.push(rig.run(rig.fs.remove(real, name, false)));
                    outcomes.push(rig.run(rig.fs.rename((real, name), (Ino::ROOT, b"new"), Default::default())));
                }
            }
            Node::Symlink(_) => {}
        }
        require!(outcomes.iter().all(|it| *it == Err(Errno::ROFS)), "changing inode {ino} gave {outcomes:?}");
        self.compare(ino)
    }
}
