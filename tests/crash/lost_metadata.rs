//! Rows and frames that no replica has any more, and pools that went on from an older state.

use crate::sim::{Machine, Part, State, disk_path};
use crate::support::{
    CHUNK, Check, Copying, Edit, Files, Rig, candidate, disk_name, during, for_seeds, pattern, require,
};
use fastrand::Rng;
use keelfs::disk::DiscoveryError;
use keelfs::file::Mending;
use keelfs::ids::{DiskId, Ino};
use keelfs::io::{BLOCK, Backend, Host, Workers};
use keelfs::meta::{Body, INODES, Inode};
use keelfs::report::Health;
use keelfs::store::OpenError;
use std::cell::Cell;
use std::sync::Arc;

/// Files of every kind of body, each with a commit of its own.
fn commit_files(rig: &Rig, numbers: std::ops::Range<u32>) -> Check<Files> {
    let mut files = Files::new();
    for number in numbers {
        let (name, bytes) = (format!("file {number}"), pattern(number, [300, 5000, CHUNK + 9][number as usize % 3]));
        rig.run(rig.fs.sync(rig.make_file(&name, &bytes)?, false))?;
        files.insert(name, bytes);
    }
    Ok(files)
}

/// Returns how many files are gone or cannot be read. None may read wrong, and those that have a name must be listed.
fn count_lost(rig: &Rig, files: &Files) -> Check<usize> {
    let mut lost = 0;
    for (name, expected) in files {
        let Ok(ino) = rig.find(Ino::ROOT, name) else {
            lost += 1;
            continue;
        };
        let is_named = rig.pool.files.damage.files().contains(&ino);
        match rig.contents(ino) {
            Ok(bytes) if bytes == *expected => {}
            // One whose inode was lost keeps its chunks, and is as long as those.
            Ok(bytes) => require!(is_named && bytes.starts_with(expected), "{name} reads wrong"),
            Err(_) => require!(is_named, "{name} cannot be read, and is not listed as damaged"),
        }
        lost += usize::from(is_named);
    }
    Ok(lost)
}

/// What is written to the damaged files that had clones shows in no clone.
fn require_rewrites_stay_apart(rig: &Rig, files: &Files) -> Check {
    let (mut files, damaged) = (files.clone(), rig.pool.files.damage.files());
    for (name, bytes) in files.iter_mut().filter(|(name, _)| name.starts_with("file")) {
        if let Some(ino) = rig.find(Ino::ROOT, name).ok().filter(|ino| damaged.contains(ino)) {
            *bytes = pattern(5000, bytes.len());
            rig.edit(ino, Edit::Truncate(0)).and_then(|()| rig.write(ino, 0, bytes))?;
        }
    }
    rig.run(rig.pool.files.publisher.sync_all())?;
    count_lost(rig, &files).map(drop)
}

/// Everything can be deleted, after which nothing is left and the pool is sound.
fn require_fresh_start(rig: &Rig) -> Check {
    rig.make_file("new", &pattern(1, CHUNK))?;
    for (name, _) in rig.list(Ino::ROOT)? {
        rig.run(rig.fs.remove(Ino::ROOT, name.as_bytes(), false))?;
    }
    rig.run(rig.pool.files.reclaimer.reclaim(None))?;
    rig.member_disks().into_iter().try_for_each(|disk| rig.run(rig.admin.maintenance.clear(&disk_name(disk))))?;
    rig.run(rig.pool.files.reclaimer.reclaim(None))?;
    rig.catch_up()?;
    rig.require_sound()?;
    // Nothing tells a pack of the files in it that have lost their inodes.
    require!(rig.chunks()?.iter().all(|(key, _)| key.ino == Ino::PACKS), "chunks are left");
    require!(rig.health() == Health::Healthy, "{:?}", rig.run(rig.admin.status.get()).notes);
    Ok(())
}

/// A pool with a copy on each of its disks, as it is after making some files and unmounting.
fn closed_pool(disks: u8, make_files: impl Fn(&Rig) -> Check<Files>) -> Check<(State, Files)> {
    let machine = Machine::default();
    let rig = Rig::create(&machine, disks.into(), disks)?;
    let files = make_files(&rig)?;
    rig.close()?;
    Ok((machine.state(), files))
}

/// Runs `check` once for each leaf of disk 0's store, with that page spoilt on `disks`. Returns how often it gave `true`.
fn count_over_bad_leaves(mut state: State, disks: &[usize], check: impl Fn(u64, State) -> Check<bool>) -> usize {
    let (mut leaves, count) = (Vec::new(), Cell::new(0));
    // redb marks a leaf with a 1.
    state.mangle(0, Part::Store, |bytes| {
        leaves.extend((2..bytes.len() / BLOCK).filter(|page| bytes[page * BLOCK] == 1));
    });
    for_seeds(0..leaves.len() as u64, |seed| {
        let mut state = state.clone();
        for disk in disks {
            state.mangle(*disk, Part::Store, |bytes| bytes[leaves[seed as usize] * BLOCK..][99..199].fill(7));
        }
        check(seed, state).map(|counts| count.set(count.get() + usize::from(counts)))
    });
    count.get()
}

#[test]
fn a_gap_that_only_a_new_replica_knows_of_outlasts_a_crash() -> Check {
    let (state, files) = closed_pool(1, |rig| commit_files(rig, 0..300))?;
    let gaps = count_over_bad_leaves(state, &[0], |_, state| {
        let machine = Machine::new(state);
        let Ok(rig) = Rig::open(&machine) else { return Ok(false) };
        rig.run(rig.admin.layout.add(&[candidate(&disk_path(1))], None, false))?;
        rig.run(rig.pool.meta.add_replica(&rig.pool.members.disk(DiskId(1)), &rig.pool.stopping))?;
        let has_gap = !rig.pool.meta.lost().is_empty();
        let rig = Rig::open(&Machine::new(machine.state()))?;
        rig.catch_up()?;
        count_lost(&rig, &files).map(|_| has_gap)
    });
    assert!(gaps > 5, "the damage misses what matters");
    Ok(())
}

#[test]
fn an_inode_with_an_impossible_length_is_an_error() -> Check {
    let machine = Machine::default();
    let rig = Rig::create(&machine, 2, 2)?;
    let ino = rig.make_file("tiny", b"contents")?;
    rig.run(rig.pool.files.publisher.sync_all())?;
    let inode =
        Inode { body: Body::Inline { len: u32::MAX }, ..rig.run(rig.pool.files.nodes.get(ino))?.attributes().inode };
    INODES.put(&mut rig.pool.meta.begin(), ino, &inode);
    rig.close()?;
    assert_eq!(Rig::open(&machine)?.write(ino, 0, b"more"), Err(rustix::io::Errno::IO));
    Ok(())
}

#[test]
fn a_page_that_is_bad_on_every_replica_costs_only_its_own_files() -> Check {
    lose_each_page(|rig| commit_files(rig, 0..300))
}

#[test]
fn that_holds_for_clones_too() -> Check {
    lose_each_page(|rig| {
        let mut files = Files::new();
        for number in 0..100 {
            let original = pattern(number, CHUNK + 9);
            let source = rig.make_file(&format!("file {number}"), &original)?;
            let target = rig.make_file(&format!("clone {number}"), &[])?;
            rig.copy(source, target, Copying { from: 0, to: 0, len: original.len() })?;
            rig.write(source, 0, &pattern(1000 + number, 10))?;
            files.extend([(format!("file {number}"), rig.contents(source)?), (format!("clone {number}"), original)]);
        }
        Ok(files)
    })
}

fn lose_each_page(make_files: impl Fn(&Rig) -> Check<Files>) -> Check {
    let (state, files) = closed_pool(2, make_files)?;
    let hurt = count_over_bad_leaves(state, &[0, 1], |_, state| {
        // Only the leaves that hold rows are meant: redb cannot open a store without its own.
        let Ok(rig) = Rig::look_at(&Machine::new(state.clone())).map(|_| Rig::open(&Machine::new(state))) else {
            return Ok(false);
        };
        let rig = rig?;
        // The first may stop at the bad page.
        let _ = rig.scrub();
        during("mending", rig.catch_up().map_err(Into::into))?;
        during("scrubbing", rig.scrub())?;
        let lost = count_lost(&rig, &files)?;
        require!(lost <= 110, "{lost} files are lost");
        during("rewriting", require_rewrites_stay_apart(&rig, &files))?;
        require_fresh_start(&rig).map(|()| lost > 0)
    });
    assert!(hurt > 5, "the damage misses what matters");
    Ok(())
}

#[test]
fn one_flipped_bit_in_the_same_row_of_every_replica_costs_nothing() -> Check {
    let (mut state, files) = closed_pool(2, |rig| commit_files(rig, 0..30))?;
    let row = &files["file 9"][..];
    for disk in 0..2 {
        state.mangle(disk, Part::Store, |bytes| {
            let at = bytes.windows(row.len()).position(|bytes| bytes == row).expect("a tiny file is in the store");
            bytes[at] ^= 4;
        });
    }
    let rig = Rig::open(&Machine::new(state))?;
    assert_eq!(count_lost(&rig, &files)?, 0);
    rig.catch_up()?;
    rig.require_sound()
}

fn spoil_frame(state: &mut State, disk: usize, position: usize) {
    state.mangle(disk, Part::Log, |bytes| {
        if let Some(first) = bytes.first_chunk::<BLOCK>().map(|first| first[8..16].to_vec()) {
            bytes.chunks_mut(BLOCK).filter(|block| block[8..16] == first).nth(position).expect("a frame")[30] ^= 1;
        }
    });
}

#[test]
fn frames_after_one_that_no_log_has_are_kept_and_nothing_is_swept() -> Check {
    let machine = Machine::default();
    let rig = Rig::create(&machine, 2, 2)?;
    let files = commit_files(&rig, 0..21)?;
    for_seeds(1..20, |position| {
        let mut state = machine.state();
        (0..2).for_each(|disk| spoil_frame(&mut state, disk, position as usize));
        let (before, machine) = (state.chunk_files(0), Machine::new(state));
        let rig = Rig::open(&machine)?;
        rig.catch_up()?;
        require!(count_lost(&rig, &files)? == 1, "more is lost than the frame's own file");
        rig.close()?;
        let rig = Rig::open(&machine)?;
        rig.catch_up()?;
        let (status, after) = (rig.run(rig.admin.status.get()), machine.state().chunk_files(0));
        require!(status.health != Health::Healthy && status.notes.concat().contains("metadata was lost"), "{status:?}");
        require!(before.iter().all(|name| after.contains(name)), "chunk files were swept");
        require_fresh_start(&rig)
    });
    Ok(())
}

#[test]
fn extract_saves_the_chunks_of_a_file_whose_frame_no_log_has() -> Check {
    let machine = Machine::default();
    let files = commit_files(&Rig::create(&machine, 2, 2)?, 0..6)?;
    let mut saved = Vec::new();
    for position in 1..5 {
        let (mut state, into) = (machine.state(), tempfile::tempdir()?);
        (0..2).for_each(|disk| spoil_frame(&mut state, disk, position));
        let (workers, host): (_, Arc<dyn Host>) = (Workers::start(Backend::Inline), Arc::new(Machine::new(state)));
        keelfs::rescue::extract(&workers, &host, &Machine::disk_paths(), into.path(), &|_, _| ())?;
        for folder in std::fs::read_dir(into.path())?.flatten().filter(|entry| entry.path().is_dir()) {
            saved.extend(std::fs::read_dir(folder.path())?.flatten().flat_map(|file| std::fs::read(file.path())));
        }
    }
    assert!(saved.contains(&files["file 2"]));
    Ok(())
}

/// What a crash would leave now, with one disk put back to `image`.
fn with_older_disk(machine: &Machine, disk: usize, image: &State) -> Machine {
    let mut state = machine.state();
    state.drives[disk] = image.drives[disk].clone();
    Machine::new(state)
}

/// Disk 0 goes back to `image`, and is mounted once without disk 1, which has everything.
fn mount_older_image_alone(machine: &Machine, image: &State) -> Check<(Machine, Rig)> {
    let machine = with_older_disk(machine, 0, image);
    machine.hardware().unplugged = vec![1];
    let rig = Rig::open_degraded(&machine)?;
    rig.catch_up()?;
    Ok((machine, rig))
}

#[test]
fn an_older_image_that_was_mounted_alone_never_wins() -> Check {
    for_seeds(0..4, |seed| {
        let (is_image_clean, is_stop_clean, machine) = (seed & 1 == 1, seed & 2 == 2, Machine::default());
        let mut rig = Rig::create(&machine, 2, 2)?;
        let mut files = commit_files(&rig, 0..5)?;
        if is_image_clean {
            rig.close()?;
        }
        let image = machine.state().after_power_cut(&mut Rng::with_seed(seed));
        if is_image_clean {
            rig = Rig::open(&machine)?;
        }
        files.extend(commit_files(&rig, 5..25)?);
        if is_stop_clean {
            rig.close()?;
        }

        let (machine, rig) = mount_older_image_alone(&machine, &image)?;
        machine.hardware().unplugged.clear();
        rig.catch_up()?;
        require!(
            rig.run(rig.admin.status.get()).notes.concat().contains("has newer data"),
            "the good disk is not named"
        );
        require!(rig.run(rig.admin.maintenance.online(&disk_name(1))).is_err(), "the good disk was taken in");
        rig.close()?;
        let both = Rig::open(&machine).map(drop);
        require!(matches!(both, Err(OpenError::Discovery(DiscoveryError::Overtaken { .. }))), "both give {both:?}");
        machine.hardware().unplugged = vec![0];
        let lost = during("the good disk alone", count_lost(&Rig::open_degraded(&machine)?, &files))?;
        require!(lost == 0, "{lost} files are lost");
        Ok(())
    });
    Ok(())
}

/// Overwrites a file's first block and syncs it, which leaves its chunk unsealed.
fn overwrite(rig: &Rig, ino: Ino, tag: u32) -> Check {
    rig.write(ino, 0, &pattern(tag, BLOCK))?;
    Ok(rig.run(rig.fs.sync(ino, true))?)
}

/// A pool with two copies of one file, and an image from before an overwrite that the disks' clocks have since passed.
fn overwritten_since_image(machine: &Machine, disks: usize) -> Check<(Rig, Ino, State)> {
    let rig = Rig::create(machine, disks, 2)?;
    let ino = rig.make_file("database", &pattern(1, CHUNK))?;
    rig.run(rig.pool.files.publisher.sync_all())?;
    rig.let_time_pass()?;
    let image = machine.state();
    overwrite(&rig, ino, 2)?;
    rig.let_time_pass()?;
    Ok((rig, ino, image))
}

#[test]
fn an_older_image_does_not_undo_overwrites_that_a_crash_left_unsealed() -> Check {
    let machine = Machine::default();
    let (_running, ino, image) = overwritten_since_image(&machine, 2)?;
    let rig = Rig::open(&with_older_disk(&machine, 0, &image))?;
    assert_eq!(rig.health(), Health::Degraded);
    assert_eq!(rig.run(rig.admin.inquiry.if_lost(&disk_name(1)))?.files.count, 1);
    assert!(rig.read(ino, 0, BLOCK)? == pattern(2, BLOCK));
    rig.catch_up()?;
    assert_eq!(rig.health(), Health::Healthy);
    Ok(())
}

#[test]
fn an_older_image_stays_doubtful_while_the_other_copy_of_an_unsealed_chunk_is_away() -> Check {
    let machine = Machine::default();
    let (rig, ino, image) = overwritten_since_image(&machine, 3)?;
    let [older, away] = [0, 1].map(|copy| usize::from(rig.chunks().expect("a record")[0].1.copies[copy].0.0));
    let machine = with_older_disk(&machine, older, &image);
    machine.hardware().unplugged = vec![away];
    let rig = Rig::open_degraded(&machine)?;
    let _ = rig.catch_up();
    machine.hardware().unplugged.clear();
    rig.catch_up().and(rig.catch_up())?;
    assert!(rig.read(ino, 0, BLOCK)? == pattern(2, BLOCK));
    assert_eq!(rig.health(), Health::Healthy);
    Ok(())
}

/// A pool with one file, mounted again, and an image of disk 0 from before that.
fn remounted_with_image(machine: &Machine) -> Check<(Rig, Ino, State)> {
    let rig = Rig::create(machine, 2, 2)?;
    let ino = rig.make_file("database", &pattern(1, CHUNK))?;
    rig.close()?;
    let image = machine.state();
    Ok((Rig::open(machine)?, ino, image))
}

#[test]
fn an_older_image_is_noticed_though_the_crash_came_right_after_the_first_overwrite() -> Check {
    let machine = Machine::default();
    let (rig, ino, image) = remounted_with_image(&machine)?;
    overwrite(&rig, ino, 2)?;
    assert!(Rig::open(&with_older_disk(&machine, 0, &image))?.read(ino, 0, BLOCK)? == pattern(2, BLOCK));
    Ok(())
}

#[test]
fn an_image_from_just_before_a_disk_went_offline_is_noticed() -> Check {
    let machine = Machine::default();
    let (rig, ino, _) = remounted_with_image(&machine)?;
    overwrite(&rig, ino, 2)?;
    let image = machine.state().drives[0].clone();
    overwrite(&rig, ino, 3)?;
    rig.run(rig.admin.maintenance.offline(&disk_name(0)))?;
    machine.hardware().state.drives[0] = image;
    rig.run(rig.admin.maintenance.online(&disk_name(0)))?;
    assert!(rig.pool.store.cx.is_behind(DiskId(0)));
    Ok(())
}

#[test]
fn one_commit_more_than_a_cleanly_unmounted_image_has_is_enough_to_refuse_it() -> Check {
    let machine = Machine::default();
    let (rig, _, image) = remounted_with_image(&machine)?;
    rig.run(rig.fs.sync(rig.make_file("tiny", b"acknowledged")?, false))?;
    let (machine, rig) = mount_older_image_alone(&machine, &image)?;
    rig.close()?;
    machine.hardware().unplugged.clear();
    assert!(matches!(Rig::open(&machine).map(drop), Err(OpenError::Discovery(DiscoveryError::Overtaken { .. }))));
    Ok(())
}

#[test]
fn rows_that_go_bad_while_a_disk_is_away_come_back_with_it() -> Check {
    let (state, files) = closed_pool(2, |rig| commit_files(rig, 0..300))?;
    let waits = count_over_bad_leaves(state, &[0], |seed, state| {
        let machine = Machine::new(state);
        machine.hardware().unplugged = vec![1];
        let Ok(mut rig) = Rig::open(&machine) else { return Ok(false) };
        let _ = (rig.scrub(), rig.catch_up());
        if Mending::awaited_disk(&rig.pool.store.cx).is_none() {
            return Ok(false);
        }
        machine.hardware().unplugged.clear();
        if seed % 2 == 0 {
            rig.close()?;
            rig = Rig::open(&machine)?;
        }
        let _ = rig.catch_up();
        rig.catch_up()?;
        for (name, bytes) in &files {
            require!(
                rig.find(Ino::ROOT, name).and_then(|ino| rig.contents(ino)).as_ref() == Ok(bytes),
                "{name} is lost"
            );
        }
        require!(rig.list(Ino::ROOT)?.len() == files.len(), "there are more names than files");
        require_fresh_start(&rig).map(|()| true)
    });
    assert!(waits > 15, "mending waited only {waits} times");
    Ok(())
}
