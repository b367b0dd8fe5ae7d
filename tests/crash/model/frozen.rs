//! What one snapshot must show for as long as it exists.

use super::agree;
use super::tree::Tree;
use super::view::View;
use crate::support::{Check, Rig, during};
use fastrand::Rng;
use keelfs::ids::{Epoch, Ino};
use keelfs::meta::{Origin, Snapshot, Time};
use std::collections::BTreeMap;

/// What the model cannot foretell, and so takes from the pool just before the snapshot.
#[derive(Clone, Debug, PartialEq)]
pub struct Observed {
    pub modified: Time,
    other_times: [Time; 3],
    /// A directory's names, in the order of its listing.
    order: Vec<String>,
}

impl Observed {
    pub fn of(rig: &Rig, ino: Ino) -> Check<Observed> {
        let inode = rig.run(rig.fs.attributes(ino))?.inode;
        let listed = if inode.kind == keelfs::meta::Kind::Directory { rig.list(ino)? } else { Vec::new() };
        let order = listed.into_iter().map(|(name, _)| name).collect();
        Ok(Observed { modified: inode.modified, other_times: [inode.accessed, inode.changed, inode.born], order })
    }
}

pub struct Frozen {
    pub name: String,
    pub number: Epoch,
    pub origin: Origin,
    pub tree: Tree,
    pub observed: BTreeMap<Ino, Observed>,
}

impl Frozen {
    /// `take` takes the snapshot, of a pool that is like `tree`.
    pub fn by(rig: &Rig, tree: &Tree, take: impl FnOnce() -> Check<Snapshot>) -> Check<Frozen> {
        let observed = tree.nodes.keys().map(|ino| Ok((*ino, Observed::of(rig, *ino)?))).collect::<Check<_>>()?;
        let Snapshot { name, number, origin, .. } = take()?;
        Ok(Frozen { name: String::from_utf8(name.into())?, number, origin, tree: tree.clone(), observed })
    }

    pub fn compare_all(&self, rig: &Rig, rng: &mut Rng) -> Check {
        agree(&self.name, rig.snapshot_root(&self.name)?, Ino::ROOT.in_snapshot(self.number))?;
        self.tree.nodes.keys().try_for_each(|ino| self.compare(rig, *ino, rng))
    }

    pub fn compare(&self, rig: &Rig, ino: Ino, rng: &mut Rng) -> Check {
        let Some(observed) = self.observed.get(&ino) else { return Ok(()) };
        let outcome = View { rig, tree: &self.tree, snapshot: Some(self.number) }
            .compare(ino, rng)
            .and_then(|()| agree(ino, &Observed::of(rig, ino.in_snapshot(self.number))?, observed));
        during(format_args!("in snapshot {}", self.number), outcome)
    }
}
