//! Whatever bytes the disks hold, there is no panic, no huge allocation and no wrong answer.

use crate::sim::{Machine, Part, State};
use crate::support::{Check, Rig, during, for_seeds, mangle, pattern, require, sample_files, store_sample};
use fastrand::Rng;
use keelfs::disk::{Fault, Geometry, Head, Header, Label, Outcome};
use keelfs::file::PackEntry;
use keelfs::ids::Ino;
use keelfs::meta::{CHUNKS, ChunkRecord, Counters, Entry, INODES, Inode, KeyPart, LISTINGS, Listing, NAMES, Table};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde::Serialize;
use serde::de::DeserializeOwned;

const DISKS: usize = 3;
const PARTS: [Part; 4] = [Part::Label, Part::Chunk, Part::Log, Part::Store];
const LOGGED: (&str, u32, usize) = ("only in the log", 99, 900);

/// A length of 32 bits that is taken on trust then aborts the test, where the kernel would have lent the memory.
fn limit_memory() {
    let limits = getrlimit(Resource::Data);
    setrlimit(Resource::Data, Rlimit { current: Some(2 << 30), ..limits }).expect("a limit can be lowered");
}

/// A pool with two copies that has lost power, with rows in its stores and a frame in its logs.
fn crashed_pool() -> Check<State> {
    limit_memory();
    let machine = Machine::default();
    let rig = Rig::create(&machine, DISKS, 2)?;
    store_sample(&rig)?;
    rig.run(rig.pool.meta.checkpoint())?;
    rig.make_file(LOGGED.0, &pattern(LOGGED.1, LOGGED.2))?;
    rig.run(rig.pool.files.publisher.sync_all())?;
    Ok(machine.state().after_power_cut(&mut Rng::with_seed(0)))
}

/// Returns how many files could not be read. Wrong bytes are a failure.
fn unreadable_files(rig: &Rig) -> Check<usize> {
    let mut unreadable = 0;
    for (name, expected) in sample_files().into_iter().chain([(LOGGED.0, pattern(LOGGED.1, LOGGED.2))]) {
        match rig.find(Ino::ROOT, name).and_then(|ino| rig.contents(ino)) {
            Ok(bytes) => require!(bytes == expected, "{name} reads wrong"),
            Err(_) => unreadable += 1,
        }
    }
    Ok(unreadable)
}

fn require_healing(state: State, mangled: usize, part: Part) -> Check {
    let machine = Machine::new(state);
    let rig = Rig::open(&machine)?;
    require!(unreadable_files(&rig)? == 0, "damage on one disk shows");
    rig.scrub()?;
    rig.catch_up()?;
    rig.require_sound()?;
    require!(rig.pool.meta.replicas().len() == DISKS, "the replicas are {:?}", rig.pool.meta.replicas());
    rig.close()?;
    // What was healed must now do alone.
    let mut state = machine.state();
    if matches!(part, Part::Log | Part::Store) {
        (0..DISKS).filter(|disk| *disk != mangled).for_each(|disk| state.mangle(disk, Part::Store, Vec::clear));
    }
    require!(unreadable_files(&Rig::open(&Machine::new(state))?)? == 0, "the healed disk lacks something");
    Ok(())
}

#[test]
fn damage_on_one_disk_is_hidden_and_healed() -> Check {
    let sound = crashed_pool()?;
    for_seeds(0..240, |seed| {
        let (mut state, mut rng, part) = (sound.clone(), Rng::with_seed(seed), PARTS[seed as usize % PARTS.len()]);
        let (disk, mut is_first) = (rng.usize(..DISKS), true);
        state.mangle(disk, part, |bytes| {
            // A disk that has lost both of its labels is a missing one.
            if std::mem::take(&mut is_first) || part != Part::Label {
                mangle(bytes, &mut rng);
            }
        });
        during(format_args!("{part:?}"), require_healing(state, disk, part))
    });
    Ok(())
}

#[test]
fn damage_on_every_disk_is_refused_or_harmless() -> Check {
    let (sound, noticed) = (crashed_pool()?, std::cell::RefCell::new(Vec::new()));
    for_seeds(0..400, |seed| {
        let (mut state, part) = (sound.clone(), PARTS[seed as usize % PARTS.len()]);
        for disk in 0..DISKS {
            let mut rng = Rng::with_seed(seed);
            state.mangle(disk, part, |bytes| mangle(bytes, &mut rng));
        }
        let mut is_noticed = true;
        if let Ok(rig) = Rig::open(&Machine::new(state)) {
            unreadable_files(&rig)?;
            let is_scrubbed = rig.scrub().is_ok();
            is_noticed = unreadable_files(&rig)? > 0 || !is_scrubbed;
        }
        noticed.borrow_mut().extend(is_noticed.then_some(part));
        Ok(())
    });
    assert!(PARTS.iter().all(|part| noticed.borrow().contains(part)), "the mangling misses what matters");
    Ok(())
}

#[test]
fn labels_and_heads_decode_as_written_or_not_at_all() -> Check {
    let rig = Rig::open(&Machine::new(crashed_pool()?))?;
    let label = Label { disk: Default::default(), roster: (*rig.pool.members.roster()).clone() };
    let (geometry, key) = (Geometry::default(), rig.chunks()?[0].0);
    let header = Header { pool: label.roster.pool, key, generation: Default::default(), length: 1 };
    let sums: Vec<u32> = (0..geometry.blocks()).collect();
    for_seeds(0..3000, |seed| {
        let mut encoded = [label.encode(), Head::encode(geometry, &header, &sums).to_vec()];
        encoded.iter_mut().for_each(|bytes| mangle(bytes, &mut Rng::with_seed(seed)));
        require!(Label::decode(&encoded[0]).ok().is_none_or(|decoded| decoded == label), "a wrong label passes");
        let head = Head::decode(geometry, key, &encoded[1]);
        require!(head.header.is_none_or(|decoded| decoded == header), "a wrong header passes");
        require!(!head.is_whole() || head.sums == sums, "wrong checksums pass");
        Ok(())
    });
    Ok(())
}

fn encoded<K: KeyPart, V: Serialize>(rig: &Rig, table: &Table<K, V>) -> Check<Vec<Vec<u8>>> {
    rig.run(table.scan(&rig.pool.meta).all())?.iter().map(|(_, value)| Ok(postcard::to_vec(value)?)).collect()
}

fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Outcome<T> {
    postcard::from_bytes(bytes).map_err(|_| Fault::Corrupt)
}

/// These lie behind checksums, so they need not notice damage, only survive it.
#[test]
fn records_and_pack_tables_survive_garbage() -> Check {
    let rig = Rig::open(&Machine::new(crashed_pool()?))?;
    let mut samples = vec![postcard::to_vec(&vec![(Ino(7), 5000u32), (Ino(8), 9000)])?];
    samples.push(postcard::to_vec(&rig.pool.meta.counters())?);
    for values in [encoded(&rig, &CHUNKS), encoded(&rig, &INODES), encoded(&rig, &LISTINGS), encoded(&rig, &NAMES)] {
        samples.extend(values?);
    }
    for_seeds(0..20_000, |seed| {
        let mut bytes = samples[seed as usize % samples.len()].clone();
        mangle(&mut bytes, &mut Rng::with_seed(seed));
        let _ = (decode::<Inode>(&bytes), decode::<Entry>(&bytes), decode::<Counters>(&bytes));
        let lengths = [
            PackEntry::list(&bytes).map(|tenants| tenants.len()),
            decode::<Listing>(&bytes).map(|listing| listing.name.len()),
            decode::<ChunkRecord>(&bytes).map(|record| (record.occupied(), record.class()).1.disks.len()),
        ];
        require!(lengths.iter().flatten().all(|len| *len <= bytes.len()), "more came out than went in");
        Ok(())
    });
    Ok(())
}
