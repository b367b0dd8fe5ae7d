//! Somebody deletes inside the pool's folders while it is open, and the power may fail while they are put back.

use crate::sim::{Machine, disk_path};
use crate::support::{Check, Rig, during, for_seeds, require, sample_files, store_sample};
use fastrand::Rng;
use keelfs::disk::FOLDER;
use keelfs::ids::Ino;
use keelfs::io::{Host, Volume};
use keelfs::report::Health;
use keelfs::store::Access;
use std::sync::Arc;

const DISKS: usize = 3;

/// Deletes each file with the given chance, and each directory that this empties, durably.
fn delete_in(parent: &dyn Volume, name: &str, chance: f64, rng: &mut Rng) -> Check {
    let goes = match parent.enter(name) {
        Ok(directory) => {
            directory.list(".")?.iter().try_for_each(|name| delete_in(&*directory, name, chance, rng))?;
            directory.list(".")?.is_empty()
        }
        Err(_) => rng.f64() < chance,
    };
    if goes {
        parent.remove(name)?;
    }
    Ok(parent.sync_dir(".")?)
}

fn delete_on(machine: &Machine, disk: usize, rng: &mut Rng) -> Check {
    delete_in(&*machine.attach(&disk_path(disk))?, FOLDER, [0.3, 0.7, 1.0][rng.usize(..3)], rng)
}

fn restore(rig: &Rig) -> Check {
    require!(rig.run(rig.pool.store.restorer.round())?, "something was not put back");
    Ok(())
}

/// With its disks watched. Its chunk files are open unless it was `reopened`.
fn watched_pool(machine: &Machine, reopened: bool) -> Check<Rig> {
    let mut rig = Rig::create(machine, DISKS, 2)?;
    store_sample(&rig)?;
    if reopened {
        rig.close()?;
        rig = Rig::open(machine)?;
    }
    rig.catch_up()?;
    restore(&rig).map(|()| rig)
}

fn require_sample(rig: &Rig) -> Check {
    for (name, expected) in sample_files() {
        require!(rig.contents(rig.find(Ino::ROOT, name)?)? == expected, "{name} reads wrong");
    }
    Ok(())
}

/// Every copy is there, with no repair needed.
fn require_whole_after_power_cut(machine: &Machine, rng: &mut Rng) -> Check {
    let rig = Rig::open(&Machine::new(machine.state().after_power_cut(rng)))?;
    require!(rig.pool.meta.replicas().len() == DISKS, "a replica is gone");
    rig.require_sound()?;
    require_sample(&rig)
}

#[test]
fn what_was_open_is_put_back_on_every_disk_at_once() {
    for_seeds(0..30, |seed| {
        let (machine, rng) = (Machine::default(), &mut Rng::with_seed(seed));
        let rig = watched_pool(&machine, false)?;
        (0..DISKS).try_for_each(|disk| delete_on(&machine, disk, rng))?;
        if seed % 2 == 0 {
            restore(&rig)?
        } else {
            rig.close()?
        }
        require_whole_after_power_cut(&machine, rng)
    });
}

#[test]
fn one_disks_files_come_back_and_a_crash_meanwhile_costs_nothing() {
    for_seeds(0..12, |seed| {
        let (machine, rng) = (Machine::default(), &mut Rng::with_seed(seed));
        let (rig, disk) = (watched_pool(&machine, seed % 2 == 0)?, rng.usize(..DISKS));
        let before = machine.state().chunk_files(disk);
        delete_on(&machine, disk, rng)?;
        let has_lost_chunks = machine.state().chunk_files(disk) != before;
        require!(
            !has_lost_chunks || rig.run(rig.admin.status.get()).health == Health::Degraded,
            "the loss does not show"
        );

        machine.take_crash_points();
        restore(&rig)?;
        rig.catch_up()?;
        rig.run(rig.pool.meta.flush_all())?;
        for (number, point) in machine.take_crash_points().iter().enumerate() {
            let host = Arc::new(Machine::new(point.after_power_cut(rng)));
            let reopened = Rig::open_on(host, &Machine::disk_paths(), Access::default()).map_err(Into::into);
            during(format!("crash point {number}"), reopened.and_then(|rig| require_sample(&rig)))?;
        }
        require!(rig.run(rig.admin.status.get()).health == Health::Healthy, "the pool has not healed");
        require_whole_after_power_cut(&machine, rng)
    });
}
