//! A sync that fails leaves pages in the cache that the disk never got, and the next daemon finds them there.

use super::oracle::Oracle;
use super::recovery::reopen;
use crate::sim::{Failure, Machine, State};
use crate::support::{Check, Rig, during, for_seeds, pattern, store_sample};
use fastrand::Rng;
use keelfs::ids::Ino;
use rustix::io::Errno;

/// Syncs a chunk, the log, the store and the labels. Any of that may fail.
fn overwrite_and_close(rig: &Rig) -> Check {
    let ino = rig.find(Ino::ROOT, "chunked")?;
    rig.write(ino, 100, &pattern(50, 9000))?;
    rig.run(rig.fs.sync(ino, false))?;
    Ok(rig.close()?)
}

/// The daemon is killed in `state`. What the next one shows must outlast a power cut at any time.
fn restart_and_cut_power(state: State, rng: &mut Rng) -> Check {
    let machine = Machine::new(state);
    machine.take_crash_points();
    let rig = Rig::open(&machine)?;
    for point in machine.take_crash_points() {
        Rig::open(&Machine::new(point.after_power_cut(rng)))?;
    }
    let seen = Oracle::observe(&rig)?;
    rig.close()?;
    reopen(&Machine::new(machine.state().after_power_cut(rng)), &seen)?.0.require_sound_but_for(true)
}

#[test]
fn recovery_trusts_nothing_that_a_failed_sync_left_in_the_cache() -> Check {
    const MOST_CALLS: u64 = 70;
    let machine = Machine::new(State { buffered: true, ..State::default() });
    let rig = Rig::create(&machine, 1, 1)?;
    store_sample(&rig)?;
    rig.close()?;
    for_seeds(0..4 * MOST_CALLS, |seed| {
        let (machine, after) = (Machine::new(machine.state()), (seed % MOST_CALLS) as u32);
        let rig = Rig::open(&machine)?;
        machine.hardware().failure = Some(Failure { disk: 0, errno: Errno::IO, after, calls: u32::MAX });
        let outcome = overwrite_and_close(&rig);
        assert!(outcome.is_ok() || u64::from(after) < MOST_CALLS - 1, "some calls are never made to fail");
        during(format_args!("{outcome:?}"), restart_and_cut_power(machine.state(), &mut Rng::with_seed(seed)))
    });
    Ok(())
}
