//! The mount-free API against a plain model, while the pool moves, scrubs, loses disks and restarts beneath it.

mod frozen;
mod history;
mod restored;
mod tree;
mod view;

use crate::sim::{Failure, Machine, State, disk_path};
use crate::support::{
    CHUNK, Check, Copying, Edit, Rig, candidate, disk_name, during, for_seeds, is_soak, pattern, require,
};
use fastrand::Rng;
use frozen::Frozen;
use keelfs::file::Seek;
use keelfs::fs::{Changes, NewNode, Rename, XattrWrite};
use keelfs::ids::Ino;
use keelfs::io::BLOCK;
use keelfs::meta::{Kind, Time};
use keelfs::store::Staged;
use rustix::io::Errno;
use std::fmt::Debug;
use std::time::Duration;
use tree::{Name, Node, Tree};
use view::{View, traits_of};

const STEPS: usize = 300;
const NAMES: [&str; 4] = ["a", "b", "c", "d"];

#[test]
fn the_api_behaves_as_the_model_does() {
    for_seeds(0..40, |seed| run(seed, false));
}

#[test]
fn snapshots_behave_as_frozen_models_do() {
    for_seeds(0..if is_soak() { 600 } else { 12 }, |seed| run(seed, true));
}

fn run(seed: u64, has_snapshots: bool) -> Check {
    fastrand::seed(seed);
    let machine = Machine::new(State { buffered: seed.is_multiple_of(3), ..State::default() });
    let copies = 1 + (seed % 2) as u8;
    let rig = Rig::create(&machine, 3, copies)?;
    let (rng, tree) = (Rng::with_seed(seed), Tree::new(traits_of(&rig, Ino::ROOT)?));
    let mut run = Run { rng, machine, rig, copies, tree, has_snapshots, frozen: Vec::new(), staged: Vec::new() };
    (0..STEPS).try_for_each(|step| during(format_args!("step {step}"), run.step()))?;
    run.compare_all()?;
    run.rig.require_sound()?;
    run.rig.switch(run.staged)?;
    run.rig.require_nothing_left_once_emptied(&run.machine, &mut run.rng)
}

fn agree<T: PartialEq + Debug>(what: impl Debug, real: T, model: T) -> Check {
    require!(real == model, "{what:?} gave {real:?}, and the model {model:?}");
    Ok(())
}

struct Run {
    rng: Rng,
    machine: Machine,
    rig: Rig,
    copies: u8,
    tree: Tree,
    has_snapshots: bool,
    /// Oldest first.
    frozen: Vec<Frozen>,
    staged: Vec<Staged>,
}

impl Run {
    fn step(&mut self) -> Check {
        match self.rng.u8(..if self.has_snapshots { 13 } else { 11 }) {
            0..=2 => self.change_names(),
            3..=6 => self.edit(),
            7 => self.copy(),
            8 => self.change_traits(),
            9 | 10 => self.disturb(),
            _ => self.use_snapshots(),
        }
    }

    /// Mostly of the kind asked for, so that most calls succeed.
    fn pick(&mut self, directory: bool) -> Ino {
        let any_kind = self.rng.u8(..12) == 0;
        let fits = self.tree.nodes.iter().filter(|(_, node)| any_kind || node.is_directory() == directory);
        self.rng.choice(fits.map(|(ino, _)| *ino).collect::<Vec<_>>()).unwrap_or(Ino::ROOT)
    }

    fn pick_name(&mut self) -> Name {
        (self.pick(true), NAMES[self.rng.usize(..4)])
    }

    fn change_names(&mut self) -> Check {
        let (name, other, file) = (self.pick_name(), self.pick_name(), self.pick(false));
        let (rig, tree, rng) = (&self.rig, &mut self.tree, &mut self.rng);
        let bytes = |(directory, name): Name| (directory, name.as_bytes());
        match rng.u8(..10) {
            0 if rng.u8(..3) == 0 => {
                let target = pattern(rng.u32(..), rng.usize(1..2000));
                let new =
                    NewNode { kind: Kind::Symlink, permissions: 0o644, target: target.clone(), ..NewNode::default() };
                let made = rig.run(rig.fs.make(name.0, Some(name.1.as_bytes()), new)).map(|made| made.ino);
                made.iter().for_each(|ino| rig.fs.forget(*ino, 1));
                agree(
                    ("symlink", name),
                    made.map(drop),
                    tree.make(name, made.unwrap_or_default(), Node::Symlink(target)),
                )?;
            }
            0..=3 => {
                let (kind, node) = match rng.u8(..4) {
                    0 => (Kind::Directory, Node::Directory(Default::default())),
                    _ => (Kind::File, Node::File(Default::default())),
                };
                let made = rig.make(name.0, name.1, kind);
                agree(("make", name), made.map(drop), tree.make(name, made.unwrap_or_default(), node))?;
            }
            4 if tree.nodes[&name.0].is_directory() => {
                let linked = rig.run(rig.fs.link(file, name.0, name.1.as_bytes())).map(|_| rig.fs.forget(file, 1));
                agree(("link", file, name), linked, tree.link(file, name))?;
            }
            4..=6 => {
                let as_directory = rng.u8(..3) == 0;
                let removed = rig.run(rig.fs.remove(name.0, name.1.as_bytes(), as_directory));
                agree(("remove", name, as_directory), removed, tree.remove(name, as_directory))?;
            }
            // The kernel refuses these by itself.
            _ if tree.lies_below(other.0, name) || tree.lies_below(name.0, other) => {}
            _ => {
                let flags = rng.u8(..5);
                let how = Rename { no_replace: flags == 0, exchange: flags == 1, whiteout: None };
                let renamed = rig.run(rig.fs.rename(bytes(name), bytes(other), how));
                agree(("rename", name, other, how), renamed, tree.rename(name, other, how))?;
            }
        }
        [name.0, other.0, file].into_iter().try_for_each(|ino| self.compare(ino))
    }

    fn change_traits(&mut self) -> Check {
        let is_directory = self.rng.u8(..3) == 0;
        let ino = self.pick(is_directory);
        let (rig, rng, traits) = (&self.rig, &mut self.rng, self.tree.traits.get_mut(&ino).ok_or("it has no traits")?);
        let mut changes = Changes::default();
        match rng.u8(..6) {
            0 => {
                traits.permissions = rng.u16(..0o1000);
                changes.permissions = Some(traits.permissions);
            }
            1 => {
                traits.owner = (rng.u32(..), rng.u32(..));
                (changes.uid, changes.gid) = (Some(traits.owner.0), Some(traits.owner.1));
            }
            2 => changes.modified = Some(Time { seconds: rng.i64(..1 << 40), nanos: rng.u32(..1_000_000_000) }),
            _ => {
                let name = format!("user.{}", NAMES[rng.usize(..3)]).into_bytes();
                let value = (rng.u8(..3) > 0).then(|| pattern(rng.u32(..), rng.usize(..100)));
                rig.run(rig.fs.set_xattr(ino, &name, value.as_deref(), XattrWrite::default()))?;
                traits.xattrs.remove(&name);
                traits.xattrs.extend(value.map(|value| (name, value)));
                return self.compare(ino);
            }
        }
        rig.run(rig.fs.change(ino, changes))?;
        self.compare(ino)
    }

    fn edit(&mut self) -> Check {
        let ino = self.pick(false);
        let edit = Edit::random(&mut self.rng, self.tree.file(ino).map_or(0, |file| file.bytes.len()));
        agree((ino, edit), self.rig.edit(ino, edit), self.tree.file(ino).map(|file| file.edit(edit)))?;
        if self.rng.u8(..4) == 0 {
            self.rig.run(self.rig.fs.sync(ino, self.rng.bool()))?;
        }
        during(format_args!("after {edit:?}"), self.compare(ino))
    }

    fn copy(&mut self) -> Check {
        let (source, target) = (self.pick(false), self.pick(false));
        let Ok(bytes) = self.tree.file(source).map(|file| file.bytes.clone()) else { return Ok(()) };
        self.copy_from(source, &bytes, target).and_then(|()| self.compare(source))
    }

    fn copy_from(&mut self, source: Ino, bytes: &[u8], target: Ino) -> Check {
        let copying = Copying::random(&mut self.rng, CHUNK, bytes.len());
        let (rig, Ok(file)) = (&self.rig, self.tree.file(target)) else { return Ok(()) };
        if source != target || !copying.overlaps() {
            rig.copy(source, target, copying)?;
            let is_data =
                |block| rig.run(rig.fs.seek(target, (block * BLOCK) as u64, Seek::Data)) == Ok((block * BLOCK) as u64);
            file.copy(bytes, copying, is_data);
        }
        during(format_args!("after {copying:?}"), self.compare(target))
    }

    /// Nothing here may show in any file.
    fn disturb(&mut self) -> Check {
        let (rig, pool) = (&self.rig, &self.rig.pool);
        match self.rng.u8(..if self.has_snapshots { 19 } else { 16 }) {
            0 | 1 => rig.run(pool.files.packer.pack_all())?,
            2 => rig.run(pool.store.flusher.seal_idle(Duration::ZERO))?,
            3 | 4 => rig.run(pool.files.reclaimer.reclaim(None))?,
            5 => rig.run(pool.meta.checkpoint())?,
            6..=8 => rig.stage_some(&mut self.rng, 4, &mut self.staged)?,
            9 | 10 => rig.switch(std::mem::take(&mut self.staged))?,
            11 => rig.require_sound()?,
            12 => {
                rig.switch(std::mem::take(&mut self.staged))?;
                rig.close()?;
                self.restart(self.machine.state())?;
            }
            13 => {
                rig.run(pool.files.publisher.sync_all())?;
                let state = self.machine.state().after_power_cut(&mut self.rng);
                self.restart(state)?;
            }
            14 => self.replace_disk()?,
            15 => rig.run_tasks(),
            _ => rig.merge()?,
        }
        self.compare_all()
    }

    fn restart(&mut self, state: State) -> Check {
        self.staged.clear();
        self.machine = Machine::new(state);
        self.rig = Rig::open(&self.machine)?;
        Ok(())
    }

    /// With a second copy, the old disk dies first.
    fn replace_disk(&mut self) -> Check {
        self.rig.switch(std::mem::take(&mut self.staged))?;
        self.rig.catch_up()?;
        let (old, new) = (self.rig.member_disks()[self.rng.usize(..3)], self.rig.spare_disk()?);
        if self.copies == 2 {
            self.machine.hardware().failure = Some(Failure { disk: old, errno: Errno::IO, after: 0, calls: u32::MAX });
            (0..10).try_for_each(|_| self.edit())?;
            self.rig.scrub()?;
        }
        let (rig, path) = (&self.rig, disk_name(old));
        rig.run(rig.admin.layout.replace(&path, candidate(&disk_path(new)), None, false, false))?;
        rig.catch_up()?;
        require!(!rig.member_disks().contains(&old), "disk {old} stays: {:?}", rig.run(rig.admin.status.get()).work);
        let hardware = &mut *self.machine.hardware();
        (hardware.failure, hardware.state.drives[old]) = Default::default();
        Ok(())
    }

    fn compare_all(&mut self) -> Check {
        View { rig: &self.rig, tree: &self.tree, snapshot: None }.compare_all(&mut self.rng)?;
        self.compare_snapshots()
    }

    /// A change is likeliest to leak into the same inode of a snapshot.
    fn compare(&mut self, ino: Ino) -> Check {
        View { rig: &self.rig, tree: &self.tree, snapshot: None }.compare(ino, &mut self.rng)?;
        self.frozen.iter().try_for_each(|frozen| frozen.compare(&self.rig, ino, &mut self.rng))
    }
}
