//! Coming back from one crash point, and all that must hold then.

use super::oracle::Oracle;
use crate::sim::{Machine, State, disk_path};
use crate::support::{Check, Rig, during, require};
use fastrand::Rng;

/// A power cut, or a third of the time `kill -9`, which keeps everything and syncs nothing.
pub fn crash(state: &State, rng: &mut Rng) -> Machine {
    Machine::new(if rng.u8(..3) == 0 { state.clone() } else { state.after_power_cut(rng) })
}

/// Returns the pool and what it shows.
pub fn reopen(machine: &Machine, oracle: &Oracle) -> Check<(Rig, Oracle)> {
    let rig = Rig::open(machine)?;
    let seen = Oracle::observe(&rig)?;
    oracle.allows(&seen)?;
    Ok((rig, seen))
}

/// `spare` are the disks that the pool must be able to do without. Returns the number of crash points tried.
pub fn check(state: &State, oracle: &Oracle, spare: &[usize], rng: &mut Rng) -> Check<usize> {
    let (machine, crashes_again) = (crash(state, rng), rng.u8(..5) == 0);
    let missing = rng.choice(spare).copied().filter(|_| rng.u8(..5) == 0);
    machine.hardware().unplugged.extend(missing);
    if crashes_again {
        machine.take_crash_points();
    }
    let seen = during(format_args!("missing {missing:?}"), recover(&machine, oracle))?;
    if oracle.snapshots.were_used() && rng.u8(..16) == 0 {
        require_clean_end(state, oracle, rng)?;
    }
    let Some(midway) = rng.choice(machine.take_crash_points()) else { return Ok(1) };
    during(format_args!("missing {missing:?}, crashed in recovery"), recover(&crash(&midway, rng), oracle))?;
    // What a recovery has shown must not be taken back.
    let later = Machine::new(machine.state().after_power_cut(rng));
    during(format_args!("missing {missing:?}, crashed after recovery"), reopen(&later, &seen))?;
    Ok(3)
}

/// After a last crash, everything can be deleted.
pub fn require_clean_end(state: &State, oracle: &Oracle, rng: &mut Rng) -> Check {
    let machine = crash(state, rng);
    let (rig, _) = reopen(&machine, oracle)?;
    machine.hardware().dismiss_neighbour();
    rig.require_nothing_left_once_emptied(&machine, rng)
}

fn recover(machine: &Machine, oracle: &Oracle) -> Check<Oracle> {
    let (rig, seen) = reopen(machine, oracle)?;
    machine.hardware().unplugged.clear();
    machine.hardware().dismiss_neighbour();
    rig.catch_up()?;
    rig.require_sound_but_for(machine.state().has_failed)?;
    rig.run(rig.pool.files.reclaimer.reclaim(None))?;
    during("after catching up", seen.allows(&Oracle::observe(&rig)?))?;
    require_no_orphans(machine, &rig, &seen).map(|()| seen)
}

fn require_no_orphans(machine: &Machine, rig: &Rig, seen: &Oracle) -> Check {
    let (state, chunks) = (machine.state(), rig.chunks()?);
    for (key, record) in &chunks {
        let is_used =
            record.references.map_or(key.ino == keelfs::ids::Ino::PACKS || seen.has(key.ino), |count| count > 0);
        require!(is_used, "{key:?} belongs to no file");
    }
    for (id, _) in rig.run(keelfs::meta::MAPS.scan(&rig.pool.meta).all())? {
        require!(seen.has(id.ino), "{id:?} belongs to no file");
    }
    for disk in rig.pool.members.disks().iter().filter(|disk| disk.condition().is_writable()) {
        let number = (0..state.drives.len()).find(|number| disk_path(*number) == disk.path().to_path());
        for name in state.chunk_files(number.ok_or("a member is no simulated disk")?) {
            let is_listed = chunks.iter().any(|(_, record)| record.copies.contains(&(disk.id, name.serial)));
            require!(is_listed, "{name:?} is left over on {}", disk.path());
        }
    }
    Ok(())
}
