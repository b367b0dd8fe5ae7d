//! What snapshots hold, and when it comes back. The model test and the seeded runs mix them with everything else.

use crate::sim::Machine;
use crate::support::{
    CHUNK, Check, Edit, Files, Rig, during, for_seeds, is_soak, pattern, require, sample_files, store_sample,
};
use fastrand::Rng;
use keelfs::file::Seek;
use keelfs::fs::{Allocation, NewNode, XattrWrite};
use keelfs::ids::Ino;
use keelfs::io::BLOCK;
use keelfs::meta::{Kind, MAPS, Origin};
use keelfs::snapshots::MOST_SNAPSHOTS;
use rustix::io::Errno;
use std::collections::{BTreeMap, BTreeSet};

fn pool() -> Check<(Machine, Rig)> {
    let machine = Machine::default();
    Ok((machine.clone(), Rig::create(&machine, 2, 2)?))
}

fn files_of(rig: &Rig, snapshot: &str) -> Check<Files> {
    rig.files_in(rig.snapshot_root(snapshot)?)
}

fn remove(rig: &Rig, name: &str) -> Check {
    Ok(rig.run(rig.fs.remove(Ino::ROOT, name.as_bytes(), false))?)
}

/// What only snapshots hold, and all that is stored, in blocks.
fn blocks(rig: &Rig) -> Check<(usize, usize)> {
    Ok((rig.held()? as usize / BLOCK, rig.stored()? as usize / BLOCK))
}

#[test]
fn an_overwrite_of_one_block_holds_one_block() -> Check {
    let ((_, rig), whole) = (pool()?, 3 * CHUNK / BLOCK);
    let ino = rig.make_file("file", &pattern(1, 3 * CHUNK))?;
    rig.snapshot("before")?;
    assert_eq!(blocks(&rig)?, (0, whole));
    for tag in 2..5 {
        rig.write(ino, CHUNK + BLOCK, &pattern(tag, BLOCK))?;
        assert_eq!(blocks(&rig)?, (1, whole + 1));
    }
    assert!(files_of(&rig, "before")?["file"] == pattern(1, 3 * CHUNK));
    assert_eq!(rig.would_free(&["before"])?, BLOCK as u64);
    rig.delete_snapshots(&["before"])?;
    assert_eq!(blocks(&rig)?, (0, whole));
    Ok(())
}

#[test]
fn a_deleted_inline_file_counts_as_held() -> Check {
    let (_, rig) = pool()?;
    rig.make_file("inline", &pattern(1, 700))?;
    rig.snapshot("before")?;
    remove(&rig, "inline")?;
    assert_eq!((rig.held()?, rig.would_free(&["before"])?), (700, 700));
    rig.delete_snapshots(&["before"])?;
    assert_eq!((rig.held()?, rig.stored_inline()?), (0, 0));
    Ok(())
}

#[test]
fn a_file_that_was_deleted_while_open_is_not_held_by_a_later_snapshot() -> Check {
    for (len, crashes) in [(700, false), (5000, false), (2 * CHUNK, false), (5000, true), (2 * CHUNK, true)] {
        let (machine, mut rig) = pool()?;
        let ino = rig.make_file("open", &pattern(1, len))?;
        rig.fs.remember(ino);
        remove(&rig, "open")?;
        rig.snapshot("after")?;
        rig.write(ino, 0, &pattern(2, len))?;
        assert!(rig.contents(ino)? == pattern(2, len));
        assert_eq!(rig.held()?, 0);
        if crashes {
            rig = Rig::open(&Machine::new(machine.state()))?;
        } else {
            rig.fs.forget(ino, 1);
        }
        assert_eq!((blocks(&rig)?, files_of(&rig, "after")?), ((0, 0), Files::new()), "{len} bytes");
    }
    Ok(())
}

#[test]
fn a_file_that_is_deleted_while_open_stays_in_an_earlier_snapshot() -> Check {
    let (_, rig) = pool()?;
    let ino = rig.make_file("open", &pattern(1, CHUNK))?;
    rig.snapshot("before")?;
    rig.fs.remember(ino);
    remove(&rig, "open")?;
    rig.snapshot("after")?;
    rig.write(ino, 0, &pattern(2, CHUNK / 2))?;
    rig.fs.forget(ino, 1);
    assert_eq!(blocks(&rig)?, (CHUNK / BLOCK, CHUNK / BLOCK));
    assert!(files_of(&rig, "before")?["open"] == pattern(1, CHUNK));
    rig.delete_snapshots(&["before"])?;
    assert_eq!(blocks(&rig)?, (0, 0));
    Ok(())
}

#[test]
fn a_nameless_file_is_in_the_snapshots_that_follow_its_link() -> Check {
    for len in [700, 5000, 2 * CHUNK] {
        let (machine, rig) = pool()?;
        let ino = rig.run(rig.fs.make(Ino::ROOT, None, NewNode::default()))?.ino;
        rig.write(ino, 0, &pattern(1, len))?;
        rig.snapshot("nameless")?;
        rig.run(rig.fs.link(ino, Ino::ROOT, b"file"))?;
        rig.fs.forget(ino, 2);
        rig.snapshot("linked")?;
        rig.write(ino, 0, &pattern(2, len))?;
        remove(&rig, "file")?;
        rig.settle()?;
        assert_eq!(files_of(&rig, "nameless")?, Files::new());
        assert!(files_of(&rig, "linked")? == [("file".into(), pattern(1, len))].into());
        rig.require_sound()?;
        rig.require_nothing_left_once_emptied(&machine, &mut Rng::with_seed(len as u64))?;
    }
    Ok(())
}

#[test]
fn room_that_fallocate_set_aside_stays_with_the_live_file() -> Check {
    let ((machine, rig), len) = (pool()?, 2 * CHUNK);
    let ino = rig.make(Ino::ROOT, "file", Kind::File)?;
    rig.edit(ino, Edit::Allocate { offset: 0, len, how: Allocation::Reserve { keep_size: false } })?;
    rig.write(ino, 0, &pattern(1, BLOCK))?;
    let (before, old) = (rig.contents(ino)?, ino.in_snapshot(rig.snapshot("reserved")?.number));
    rig.write(ino, BLOCK, &pattern(2, BLOCK))?;
    rig.write(ino, CHUNK, &pattern(3, BLOCK))?;
    assert_eq!(blocks(&rig)?, (0, len / BLOCK));
    assert_eq!(rig.run(rig.fs.attributes(ino))?.occupied, len as u64);
    assert!(rig.contents(old)? == before);
    assert_eq!(rig.run(rig.fs.seek(old, BLOCK as u64, Seek::Data)), Err(Errno::NXIO));

    remove(&rig, "file")?;
    assert_eq!(blocks(&rig)?, (1, 1));
    rig.restore("reserved", &["file"])?;
    assert!(rig.files_in(Ino::ROOT)?["file"] == before);
    rig.require_sound()?;
    rig.require_nothing_left_once_emptied(&machine, &mut Rng::with_seed(0))
}

#[test]
fn an_open_file_keeps_its_contents_through_a_restore() -> Check {
    let (machine, rig) = pool()?;
    let ino = rig.make_file("file", &pattern(1, CHUNK))?;
    rig.snapshot("old")?;
    rig.fs.remember(ino);
    rig.write(ino, 0, &pattern(2, CHUNK))?;
    rig.restore("old", &[])?;
    rig.settle()?;
    assert!(rig.contents(ino)? == pattern(2, CHUNK));
    assert_eq!(rig.write(ino, 0, &pattern(3, CHUNK)), Err(Errno::STALE));
    assert!(rig.files_in(Ino::ROOT)?["file"] == pattern(1, CHUNK));
    rig.fs.forget(ino, 1);
    rig.require_nothing_left_once_emptied(&machine, &mut Rng::with_seed(0))
}

/// Each file's number of links and contents, by its path.
fn files_below(rig: &Rig, directory: Ino) -> Check<BTreeMap<String, (u32, Vec<u8>)>> {
    let mut files = BTreeMap::new();
    for (name, ino) in rig.list(directory)? {
        let inode = rig.run(rig.fs.attributes(ino))?.inode;
        if inode.kind == Kind::Directory {
            files.extend(files_below(rig, ino)?.into_iter().map(|(path, file)| (format!("{name}/{path}"), file)));
        } else {
            files.insert(name, (inode.links, rig.contents(ino)?));
        }
    }
    Ok(files)
}

#[test]
fn a_restore_that_a_crash_cuts_short_is_finished() -> Check {
    let machine = Machine::default();
    let rig = Rig::create_uncapped(&machine, 1, 1, CHUNK)?;
    store_sample(&rig)?;
    let directory = rig.make(Ino::ROOT, "directory", Kind::Directory)?;
    for (name, bytes) in sample_files() {
        rig.write(rig.make(directory, name, Kind::File)?, 0, &bytes)?;
        rig.run(rig.fs.link(rig.find(Ino::ROOT, name)?, directory, format!("link to {name}").as_bytes()))?;
    }
    // Copying these fills the overlay, so that the restore makes checkpoints on its way. Otherwise it is one frame.
    for (_, ino) in rig.list(directory)? {
        for name in (0..6).map(|number| format!("user.{number}")) {
            rig.run(rig.fs.set_xattr(ino, name.as_bytes(), Some(&[7; 64 << 10]), XattrWrite::default()))?;
        }
    }
    rig.snapshot("old")?;
    let old = files_below(&rig, Ino::ROOT)?;
    rig.remove_below(directory)?;
    rig.run(rig.fs.remove(Ino::ROOT, b"directory", true))?;
    rig.make_file("directory", b"a file now")?;
    rig.make_file("new", &pattern(9, CHUNK))?;
    rig.write(rig.find(Ino::ROOT, "chunked")?, 100, b"changed")?;
    let new = files_below(&rig, Ino::ROOT)?;
    rig.close()?;

    let rig = Rig::open(&machine)?;
    machine.take_crash_points();
    rig.restore("old", &[])?;
    let (mut rng, mut midway) = (Rng::with_seed(0), 0);
    let points = machine.take_crash_points();
    let stride = if is_soak() { 1 } else { points.len().div_ceil(16) };
    for (number, point) in points.into_iter().enumerate().step_by(stride) {
        let machine = Machine::new(point.after_power_cut(&mut rng));
        let looking = Rig::look_at(&machine)?;
        let left = files_below(&looking, Ino::ROOT)?;
        if left != old && left != new {
            let notes = looking.run(looking.admin.status.get()).notes;
            assert!(notes.iter().any(|note| note.contains("was cut short")), "at point {number}: {notes:?}");
            midway += 1;
        }
        drop(looking);
        let rig = Rig::open(&machine)?;
        let undo = rig.snapshot_names().into_iter().nth(1);
        assert!(files_below(&rig, Ino::ROOT)? == *if undo.is_some() { &old } else { &new }, "at point {number}");
        if let Some(undo) = undo {
            assert!(files_below(&rig, rig.snapshot_root(&undo)?)? == new, "at point {number}");
        }
        during(number, rig.require_sound().and_then(|()| rig.require_nothing_left_once_emptied(&machine, &mut rng)))?;
    }
    assert!(midway > 0, "no crash left a part of the restore");
    Ok(())
}

/// The snapshot, the two that the restores took, and the live files each go in their turn.
#[test]
fn files_that_were_restored_twice_can_be_deleted_in_every_order() -> Check {
    let (machine, rig) = pool()?;
    store_sample(&rig)?;
    let (sample, stored) = (rig.files_in(Ino::ROOT)?, rig.stored()?);
    rig.snapshot("first")?;
    for _ in 0..2 {
        sample_files().into_iter().try_for_each(|(name, _)| remove(&rig, name))?;
        rig.settle()?;
        rig.restore("first", &["packed"])?;
        rig.delete_snapshots(&rig.snapshot_names().last_chunk::<1>().ok_or("it took no snapshot")?[..])?;
        rig.restore("first", &[])?;
        rig.snapshot(&format!("restored {}", rig.snapshot_names().len()))?;
        rig.delete_snapshots(&[&rig.snapshot_names()[rig.snapshot_names().len() - 2]])?;
    }
    assert_eq!(blocks(&rig)?, (0, stored as usize / BLOCK));
    let users: Vec<_> = rig.snapshot_names().into_iter().map(Some).chain([None]).collect();
    rig.close()?;
    for_seeds(0..24, |order| {
        let (machine, mut users) = (Machine::new(machine.state()), users.clone());
        let (rig, mut order) = (Rig::open(&machine)?, order as usize);
        while !users.is_empty() {
            for user in &users {
                let files = user.as_ref().map_or_else(|| rig.files_in(Ino::ROOT), |name| files_of(&rig, name))?;
                require!(files == sample, "the files of {user:?} differ, with {users:?} left");
            }
            let count = users.len();
            users
                .remove(order % count)
                .map_or_else(|| rig.remove_below(Ino::ROOT), |it| rig.delete_snapshots(&[it]))?;
            order /= count;
            rig.settle()?;
            during(format_args!("with {users:?} left"), rig.require_sound())?;
        }
        rig.require_nothing_left(&machine)
    });
    Ok(())
}

#[test]
fn an_image_under_random_writes_stays_in_few_chunks_and_holds_what_changed() -> Check {
    const SLOTS: usize = 2;
    const MOST_CHUNKS_IN_A_SLOT: usize = 6;
    let (machine, mut rng, chunk) = (Machine::default(), Rng::with_seed(0), 4 * CHUNK);
    let (rig, mut bytes) = (Rig::create_uncapped(&machine, 1, 1, chunk)?, pattern(0, SLOTS * chunk));
    let ino = rig.make_file("image", &bytes)?;
    let (mut versions, mut changed) = (Vec::new(), 0);
    for hour in 0..50 {
        versions.push((rig.snapshot(&format!("hour {hour}"))?.number, bytes.clone()));
        let written: BTreeSet<_> = (0..6).map(|_| rng.usize(..bytes.len() / BLOCK)).collect();
        for block in &written {
            let edit = Edit::Write { offset: block * BLOCK, len: BLOCK, tag: rng.u32(..) };
            edit.apply(&mut bytes);
            rig.edit(ino, edit)?;
        }
        changed += written.len();
        rig.settle()?;
        rig.merge()?;
        for (id, mapping) in rig.run(MAPS.scan(&rig.pool.meta).all())? {
            assert!(mapping.shares.iter().len() < MOST_CHUNKS_IN_A_SLOT, "{id:?} is {mapping:?} in hour {hour}");
        }
    }
    assert_eq!(blocks(&rig)?, (changed, changed + bytes.len() / BLOCK));
    assert!(rig.contents(ino)? == bytes);
    assert!(versions.iter().all(|(number, bytes)| rig.contents(ino.in_snapshot(*number)).as_ref() == Ok(bytes)));
    rig.require_sound()?;
    rig.delete_snapshots(&rig.snapshot_names())?;
    assert_eq!(blocks(&rig)?, (0, bytes.len() / BLOCK));
    Ok(())
}

#[test]
fn a_restore_notices_a_change_that_a_crash_left_only_just_durable() -> Check {
    for punches in [false, true] {
        let (machine, rig) = pool()?;
        let ino = rig.make_file("file", &pattern(1, 2 * CHUNK))?;
        rig.snapshot("before")?;
        if punches {
            rig.run(rig.fs.allocate(ino, 0, BLOCK as u64, Allocation::Punch, false))?;
            rig.run(rig.pool.meta.flush_all())?;
        } else {
            rig.write(ino, 0, &pattern(2, BLOCK))?;
            rig.run(rig.fs.sync(ino, true))?;
        }
        let rig = Rig::open(&Machine::new(machine.state()))?;
        assert!(rig.contents(ino)? != pattern(1, 2 * CHUNK));
        rig.restore("before", &[])?;
        assert!(rig.files_in(Ino::ROOT)?["file"] == pattern(1, 2 * CHUNK));
    }
    Ok(())
}

#[test]
fn what_only_snapshots_hold_follows_the_copies_of_its_directory() -> Check {
    let (_, rig) = pool()?;
    let directory = rig.make(Ino::ROOT, "directory", Kind::Directory)?;
    for (name, len) in [("packed", 5000), ("chunked", 2 * CHUNK)] {
        rig.write(rig.make(directory, name, Kind::File)?, 0, &pattern(1, len))?;
    }
    rig.snapshot("before")?;
    for name in ["packed", "chunked"] {
        rig.run(rig.fs.remove(directory, name.as_bytes(), false))?;
    }
    rig.run(rig.fs.remove(Ino::ROOT, b"directory", true))?;
    for copies in [1, 2] {
        rig.settle()?;
        rig.set(Ino::ROOT, "copies", &copies.to_string())?;
        // Fewer copies are asked for once the references have been read again.
        for _ in 0..2 {
            rig.catch_up()?;
            rig.settle()?;
        }
        assert_eq!(Vec::from_iter(rig.chunks()?.iter().map(|(_, record)| record.copies.len())), [copies; 3]);
    }
    rig.require_sound()
}

#[test]
fn a_live_file_keeps_its_copies_in_a_pack_whose_other_files_ask_for_fewer() -> Check {
    let (_, rig) = pool()?;
    let directory = rig.make(Ino::ROOT, "scratch", Kind::Directory)?;
    rig.write(rig.make(directory, "file", Kind::File)?, 0, &pattern(1, 5000))?;
    let live = rig.make_file("live", &pattern(2, 5000))?;
    rig.snapshot("first")?;
    rig.run(rig.fs.remove(directory, b"file", false))?;
    rig.settle()?;
    // The pack then has two saved versions in one run, and as many runs as versions.
    rig.restore("first", &["scratch", "file"])?;
    rig.snapshot("second")?;
    rig.set(directory, "copies", "1")?;
    rig.catch_up()?;
    rig.settle()?;
    rig.catch_up()?;
    assert_eq!(rig.run(rig.admin.inquiry.locate(live))?.chunks[0].disks.len(), 2);
    Ok(())
}

#[test]
fn a_restore_is_undone_by_its_own_path_though_it_made_the_directories_above() -> Check {
    let (_, rig) = pool()?;
    let directory = rig.make(Ino::ROOT, "directory", Kind::Directory)?;
    rig.make(directory, "file", Kind::File)?;
    rig.snapshot("before")?;
    rig.remove_below(Ino::ROOT)?;
    rig.restore("before", &["directory", "file"])?;
    assert!(rig.restore("before", &["directory", "other"]).is_err());
    assert_eq!(rig.restore(&rig.snapshot_names()[1], &["directory", "file"])?.removed, 1);
    assert_eq!(rig.list(rig.find(Ino::ROOT, "directory")?)?, []);
    Ok(())
}

#[test]
fn a_snapshot_past_the_limit_is_refused_until_one_is_deleted() -> Check {
    let (_, rig) = pool()?;
    rig.snapshot("first")?;
    for number in 1..MOST_SNAPSHOTS {
        rig.pool.files.snapshots.add(&mut rig.pool.meta.begin(), number.to_string().as_bytes(), Origin::Person);
    }
    assert!(rig.snapshot("more").is_err_and(|error| error.to_string().contains("4096 snapshots")));
    rig.delete_snapshots(&["first"])?;
    rig.snapshot("more").map(drop)
}
