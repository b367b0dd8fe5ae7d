//! Running out of room, where no crash is needed to lose something. The seeded runs mix the same with crashes.

use crate::sim::{Filesystem, Machine, State};
use crate::support::{CHUNK, Check, Edit, Files, Rig, during, for_seeds, is_soak, pattern, require};
use fastrand::Rng;
use keelfs::ids::Ino;
use keelfs::meta::Kind;
use keelfs::report::Health;
use rustix::io::Errno;

const MIB: usize = 1 << 20;

fn pool_on(filesystem: Filesystem, mib: u64, copies: u8) -> Check<(Machine, Rig)> {
    let machine = Machine::new(State { filesystem, capacity: Some(mib << 20), ..State::default() });
    Ok((machine.clone(), Rig::create_uncapped(&machine, 3, copies, CHUNK)?))
}

/// Writes a file until a write is refused. Returns what was accepted.
fn fill(rig: &Rig, name: &str) -> Check<Vec<u8>> {
    let (ino, mut bytes) = (rig.make(Ino::ROOT, name, Kind::File)?, Vec::new());
    loop {
        let more = pattern(bytes.len() as u32, CHUNK);
        match rig.write(ino, bytes.len(), &more) {
            Ok(()) => bytes.extend(more),
            Err(Errno::NOSPC) => return Ok(bytes),
            Err(other) => return Err(other.into()),
        }
    }
}

fn require_files(rig: &Rig, files: &Files) -> Check {
    for (name, bytes) in files {
        require!(rig.contents(rig.find(Ino::ROOT, name)?)? == *bytes, "{name} differs");
    }
    Ok(())
}

#[test]
fn a_pool_that_is_full_of_metadata_can_delete_mount_and_heal() {
    for_seeds(if is_soak() { 0..24 } else { 6..9 }, |seed| {
        let (machine, rig) = pool_on(Filesystem::ALL[seed as usize % 3], 30 + seed / 3 * 3, 2)?;
        let name = |number: u32| format!("small {number}");
        (0..4500).try_for_each(|number| rig.make_file(&name(number), &pattern(number, 900)).map(drop))?;
        let big = fill(&rig, "big")?;
        for number in (0..4500).step_by(3) {
            during(number, rig.run(rig.fs.remove(Ino::ROOT, name(number).as_bytes(), false)).map_err(Into::into))?;
        }
        during("closing", rig.close().map_err(Into::into))?;

        let mut state = machine.state();
        state.mangle(0, crate::sim::Part::Store, |bytes| bytes[MIB..2 * MIB].fill(9));
        let rig = Rig::open(&Machine::new(state))?;
        during("scrubbing", rig.scrub())?;
        during("healing", rig.catch_up().map_err(Into::into))?;
        let sound = || rig.pool.meta.replicas().iter().filter(|(_, is_tainted)| !is_tainted).count();
        require!(sound() >= 2 && rig.health() == Health::Healthy, "the replicas are {:?}", rig.pool.meta.replicas());
        require!(rig.list(Ino::ROOT)?.len() == 3001, "names are missing");
        require_files(&rig, &[("big".into(), big), (name(4499), pattern(4499, 900))].into())?;

        rig.run(rig.fs.remove(Ino::ROOT, b"big", false))?;
        rig.run(rig.pool.files.reclaimer.reclaim(None))?;
        during("with room", rig.catch_up().and(rig.catch_up()).map_err(Into::into))?;
        require!(sound() == 3, "with room, the replicas are {:?}", rig.pool.meta.replicas());
        rig.require_sound()
    });
}

#[test]
fn a_pool_that_snapshots_have_filled_can_delete_them() {
    for_seeds(0..3, |seed| {
        let (machine, rig) = pool_on(Filesystem::ALL[seed as usize], 32, 2)?;
        rig.make_file("kept", &pattern(1, CHUNK))?;
        rig.make_file("first", &pattern(2, 4 * MIB))?;
        rig.snapshot("one")?;
        rig.snapshot("two")?;
        rig.run(rig.fs.remove(Ino::ROOT, b"first", false))?;
        fill(&rig, "second")?;
        (0..3).for_each(|disk| machine.hardware().fill(disk));
        rig.delete_snapshots(&["two"])?;
        require!(rig.held()? == 4 * MIB as u64, "{} bytes are held", rig.held()?);
        let kept = rig.find(Ino::ROOT, "kept")?;
        require!(rig.write(kept, 0, &pattern(3, CHUNK)) == Err(Errno::NOSPC), "the pool is not full");
        require!(rig.contents(rig.find(rig.snapshot_root("one")?, "kept")?)? == pattern(1, CHUNK), "kept has changed");

        rig.delete_snapshots(&["one"])?;
        require!(rig.held()? == 0, "{} bytes are still held", rig.held()?);
        machine.hardware().dismiss_neighbour();
        let room = fill(&rig, "third")?.len();
        require!(room >= 2 * MIB, "only {room} bytes came back");
        rig.require_sound()
    });
}

#[test]
fn overwriting_a_full_pool_loses_nothing_and_in_place_is_never_refused() {
    for_seeds(0..3, |seed| {
        let filesystem = Filesystem::ALL[seed as usize];
        let ((machine, rig), mut rng) = (pool_on(filesystem, 32, 2)?, Rng::with_seed(seed));
        let (mut image, ino) = (fill(&rig, "image")?, rig.find(Ino::ROOT, "image")?);
        for tag in 0..150 {
            let edit = Edit::Write { offset: rng.usize(..image.len() / CHUNK) * CHUNK, len: CHUNK / 2, tag };
            match rig.edit(ino, edit) {
                Ok(()) => edit.apply(&mut image),
                Err(errno) => require!(errno == Errno::NOSPC && filesystem != Filesystem::InPlace, "{errno}"),
            }
        }
        rig.close()?;
        let rig = Rig::open(&machine)?;
        require_files(&rig, &[("image".into(), image)].into())?;
        Ok(rig.run(rig.fs.remove(Ino::ROOT, b"image", false))?)
    });
}

/// Accepts files of every size from a pool whose neighbour then takes whatever the ballast gives up.
fn starve(seed: u64) -> Check<(Machine, Rig, Files)> {
    let (machine, rig) = pool_on(Filesystem::ALL[seed as usize % 3], 32, 1 + (seed % 2) as u8)?;
    let files: Files = [700, 9000, CHUNK / 2].map(|len| (format!("{len} bytes"), pattern(len as u32, len))).into();
    files.iter().try_for_each(|(name, bytes)| rig.make_file(name, bytes).map(drop))?;
    machine.hardware().is_neighbour_greedy = true;
    require!(rig.run(rig.pool.files.publisher.sync_all()).is_err(), "the neighbour left room");
    Ok((machine, rig, files))
}

#[test]
fn data_that_meets_a_full_disk_waits_and_new_writes_are_refused() {
    for_seeds(0..6, |seed| {
        let (machine, rig, files) = starve(seed)?;
        let ino = rig.find(Ino::ROOT, "700 bytes")?;
        require!(rig.write(ino, 0, b"refused") == Err(Errno::NOSPC), "a write was accepted");
        require!(rig.health() == Health::Degraded, "the pool is {}", rig.health());
        require_files(&rig, &files)?;

        machine.hardware().dismiss_neighbour();
        rig.run(rig.pool.files.publisher.sync_all())?;
        rig.make_file("more", &pattern(1, CHUNK))?;
        rig.run(rig.pool.files.publisher.sync_all())?;
        let rig = Rig::open(&Machine::new(machine.state().after_power_cut(&mut Rng::with_seed(seed))))?;
        require_files(&rig, &files)?;
        rig.catch_up()?;
        rig.require_sound()
    });
}

#[test]
fn a_file_whose_data_never_found_room_stays_damaged_until_it_is_rewritten() -> Check {
    let (machine, rig, _) = starve(0)?;
    let ino = rig.find(Ino::ROOT, &format!("{} bytes", CHUNK / 2))?;
    assert!(rig.close().is_err());
    machine.hardware().dismiss_neighbour();
    for _ in 0..2 {
        let rig = Rig::open(&machine)?;
        rig.catch_up()?;
        rig.scrub()?;
        assert_eq!((rig.pool.files.damage.files(), rig.health()), (vec![ino], Health::Damaged));
        rig.close()?;
    }
    let rig = Rig::open(&machine)?;
    rig.edit(ino, Edit::Truncate(0))?;
    assert_eq!(rig.health(), Health::Healthy);
    Ok(())
}

#[test]
fn a_repair_that_cannot_finish_leaves_room_to_work_in_and_status_foretells_it() -> Check {
    let (machine, rig) = pool_on(Filesystem::InPlace, 64, 2)?;
    let foretells = |rig: &Rig| rig.run(rig.admin.status.get()).notes.concat().contains("the other disks would lack");
    let ino = rig.make_file("big", &pattern(1, 40 * MIB))?;
    rig.run(rig.pool.files.publisher.sync_all())?;
    assert!(!foretells(&rig));
    rig.write(ino, 40 * MIB, &pattern(2, 20 * MIB))?;
    rig.run(rig.pool.files.publisher.sync_all())?;
    assert!(foretells(&rig));
    rig.set(Ino::ROOT, "repair.grace", "0s")?;
    rig.close()?;

    machine.hardware().unplugged = vec![2];
    let rig = Rig::open(&machine)?;
    let at_risk = rig.run(rig.admin.status.get()).chunks_at_risk;
    rig.catch_up()?;
    assert!((1..at_risk).contains(&rig.run(rig.admin.status.get()).chunks_at_risk));
    assert!(fill(&rig, "more")?.len() > 2 * MIB);
    Ok(())
}
