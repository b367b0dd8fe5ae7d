//! Files that share chunks: the space that they take, and whom a shared chunk's troubles concern.

use crate::sim::{Machine, Part};
use crate::support::{CHUNK, Check, Copying, Edit, Rig, disk_name, pattern};
use keelfs::ids::Ino;
use keelfs::io::{BLOCK, Backend, Host, Workers};
use keelfs::meta::Kind;
use rustix::io::Errno;
use std::sync::Arc;

const SIZE: usize = 3 * CHUNK + 5000;

fn clone_into(rig: &Rig, source: Ino, directory: Ino, name: &str) -> Check<Ino> {
    let (target, len) = (rig.make(directory, name, Kind::File)?, rig.contents(source)?.len());
    Ok(rig.copy(source, target, Copying { from: 0, to: 0, len }).map(|()| target)?)
}

fn original_and_clone(machine: &Machine, copies: u8) -> Check<(Rig, Ino, Ino)> {
    let rig = Rig::create(machine, 3, copies)?;
    let original = rig.make_file("original", &pattern(1, SIZE))?;
    let clone = clone_into(&rig, original, Ino::ROOT, "clone")?;
    Ok((rig, original, clone))
}

/// Of data, over all copies, once all that is due has been freed.
fn stored_blocks(rig: &Rig) -> Check<usize> {
    rig.run(rig.pool.files.publisher.sync_all())?;
    rig.run(rig.pool.files.reclaimer.reclaim(None))?;
    rig.catch_up()?;
    rig.require_sound()?;
    Ok(rig.chunks()?.iter().map(|(_, record)| record.occupied().count() as usize * record.copies.len()).sum())
}

fn remove(rig: &Rig, directory: Ino, name: &str) -> Check {
    Ok(rig.run(rig.fs.remove(directory, name.as_bytes(), false))?)
}

#[test]
fn each_block_is_stored_once_and_goes_with_its_last_user() -> Check {
    let (rig, original, clone) = original_and_clone(&Machine::default(), 1)?;
    let whole = SIZE.div_ceil(BLOCK);
    assert_eq!(stored_blocks(&rig)?, whole);
    rig.write(clone, 100, b"changed")?;
    assert_eq!(stored_blocks(&rig)?, whole + 1);
    assert!(rig.contents(original)? == pattern(1, SIZE));
    rig.write(original, 200, b"changed")?;
    assert_eq!(stored_blocks(&rig)?, whole + 1);
    rig.edit(clone, Edit::Truncate(2 * BLOCK))?;
    remove(&rig, Ino::ROOT, "original")?;
    assert_eq!(stored_blocks(&rig)?, 2);
    remove(&rig, Ino::ROOT, "clone")?;
    assert_eq!(stored_blocks(&rig)?, 0);
    Ok(())
}

#[test]
fn a_file_whose_clone_is_gone_is_overwritten_in_place_again() -> Check {
    let (rig, original, _) = original_and_clone(&Machine::default(), 2)?;
    remove(&rig, Ino::ROOT, "clone")?;
    stored_blocks(&rig)?;
    rig.write(original, 100, b"changed")?;
    stored_blocks(&rig)?;
    assert_eq!(rig.chunks()?.len(), SIZE.div_ceil(CHUNK));
    Ok(())
}

#[test]
fn a_long_line_of_changed_clones_keeps_every_version() -> Check {
    let rig = Rig::create(&Machine::default(), 2, 2)?;
    let (mut bytes, mut versions) = (pattern(1, CHUNK), Vec::new());
    let ino = rig.make_file("image", &bytes)?;
    for tag in 0..14 {
        versions.push((clone_into(&rig, ino, Ino::ROOT, &format!("version {tag}"))?, bytes.clone()));
        let edit = Edit::Write { offset: tag as usize * BLOCK, len: 100, tag: 2 + tag };
        edit.apply(&mut bytes);
        rig.edit(ino, edit)?;
    }
    stored_blocks(&rig)?;
    assert!(versions.iter().all(|(ino, bytes)| rig.contents(*ino).as_ref() == Ok(bytes)));
    Ok(())
}

#[test]
fn a_shared_chunk_has_the_most_copies_that_any_user_asks_for() -> Check {
    let (rig, original, _) = original_and_clone(&Machine::default(), 2)?;
    let whole = SIZE.div_ceil(BLOCK);
    rig.set(original, "copies", "1")?;
    assert_eq!(stored_blocks(&rig)?, 2 * whole);
    remove(&rig, Ino::ROOT, "clone")?;
    assert_eq!(stored_blocks(&rig)?, whole);

    // Sharing would leave the copy with one, for all that its fsync has returned.
    let copy = clone_into(&rig, original, Ino::ROOT, "copy")?;
    let location = rig.run(rig.admin.inquiry.locate(copy))?;
    assert!(location.chunks.iter().all(|chunk| chunk.disks.len() == 2 && !chunk.shared));
    Ok(())
}

#[test]
fn reports_name_the_files_that_use_a_block_and_no_others() -> Check {
    let machine = Machine::default();
    let (rig, original, clone) = original_and_clone(&machine, 1)?;
    let third = clone_into(&rig, clone, Ino::ROOT, "third")?;
    rig.write(original, 0, &pattern(2, SIZE))?;
    rig.write(third, BLOCK, &pattern(3, BLOCK))?;
    stored_blocks(&rig)?;
    let first = rig.run(rig.admin.inquiry.locate(clone))?.chunks.remove(0);
    let disk = (0..3).find(|disk| first.disks == [disk_name(*disk)]).ok_or("it is on no disk")?;
    let lost = rig.run(rig.admin.inquiry.if_lost(&disk_name(disk)))?.files.paths;
    assert!(
        first.shared && ["/clone", "/third"].iter().all(|name| lost.iter().any(|path| path.as_str() == *name)),
        "{lost:?}"
    );
    rig.close()?;

    let (mut state, block) = (machine.state(), &pattern(1, SIZE)[BLOCK..2 * BLOCK]);
    state.mangle(disk, Part::Chunk, |bytes| {
        bytes.chunks_mut(BLOCK).filter(|it| *it == block).for_each(|it| it[0] ^= 1);
    });
    let rig = Rig::open(&Machine::new(state))?;
    rig.scrub()?;
    assert_eq!(rig.pool.files.damage.files(), [clone]);
    let copy = rig.make(Ino::ROOT, "copy", Kind::File)?;
    assert_eq!(rig.copy(clone, copy, Copying { from: 0, to: 0, len: SIZE }), Err(Errno::IO));
    Ok(())
}

#[test]
fn check_finds_a_reference_that_is_missing_and_nothing_is_freed_for_it() -> Check {
    let (rig, original, clone) = original_and_clone(&Machine::default(), 1)?;
    let key = keelfs::ids::ChunkKey { ino: original, index: 0 };
    keelfs::meta::REFERENCES
        .delete(&mut rig.pool.meta.begin(), (key, keelfs::ids::SlotId { ino: clone, slot: 0 }.into()));
    remove(&rig, Ino::ROOT, "original")?;
    assert!(stored_blocks(&rig).is_err_and(|error| error.to_string().contains("counts 1 references, and has 0")));
    assert!(rig.contents(clone)? == pattern(1, SIZE));
    Ok(())
}

#[test]
fn a_crash_does_not_bring_back_a_clone_whose_source_has_been_written_in_place() -> Check {
    let machine = Machine::default();
    let rig = Rig::create(&machine, 2, 2)?;
    let original = rig.make_file("original", &pattern(1, CHUNK))?;
    let overwrite =
        |tag| rig.write(original, 0, &pattern(tag, CHUNK)).and_then(|()| rig.run(rig.fs.sync(original, true)));
    // The second leaves a dirty mark, so that the last needs no commit for one.
    overwrite(2).and_then(|()| overwrite(3))?;
    let clone = clone_into(&rig, original, Ino::ROOT, "clone")?;
    rig.run(rig.fs.sync(clone, false))?;
    rig.edit(clone, Edit::Truncate(0))?;
    machine.take_crash_points();
    overwrite(4)?;
    for state in machine.take_crash_points() {
        let bytes = Rig::open(&Machine::new(state))?.contents(clone)?;
        assert!(bytes.is_empty() || bytes == pattern(3, CHUNK));
    }
    Ok(())
}

#[test]
fn with_no_metadata_extract_saves_the_shared_contents_and_what_replaced_them() -> Check {
    let machine = Machine::default();
    let (rig, original, _) = original_and_clone(&machine, 1)?;
    rig.write(original, 0, &pattern(2, SIZE))?;
    rig.close()?;
    let (mut state, into) = (machine.state(), tempfile::tempdir()?);
    (0..3).for_each(|disk| state.mangle(disk, Part::Store, Vec::clear));
    let (workers, host): (_, Arc<dyn Host>) = (Workers::start(Backend::Inline), Arc::new(Machine::new(state)));
    keelfs::rescue::extract(&workers, &host, &Machine::disk_paths(), into.path(), &|_, _| ())?;
    assert!(std::fs::read(into.path().join(original.to_string()))? == pattern(1, SIZE));
    assert!(std::fs::read(into.path().join(format!("{original}.1")))? == pattern(2, SIZE));
    Ok(())
}
