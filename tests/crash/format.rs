//! Pools in format 1, which every later version must open. Commit ba7dcc0 wrote them, and they must never change.
//!
//! The first was left by a crash, so that it has every kind of row. The others hold the sample files and `large`, with
//! two copies, on simulated disks.

use crate::sim::{Machine, State};
use crate::support::{CHUNK, Check, Edit, Files, Rig, during, pattern, real_host, require, sample_files};
use fastrand::Rng;
use keelfs::fs::Allocation;
use keelfs::ids::Ino;
use keelfs::io::{BLOCK, Backend, Host, Workers};
use keelfs::meta::{self, Body, Kind, Time};
use keelfs::report::Health;
use keelfs::store::Access;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures");
const DISKS: [&str; 2] = ["first", "second"];
const MODIFIED: Time = Time { seconds: 1_000_000_000, nanos: 123_456_789 };
const SPECIAL: [(&str, Kind); 5] = [
    ("symlink", Kind::Symlink),
    ("fifo", Kind::Fifo),
    ("socket", Kind::Socket),
    ("character", Kind::CharDevice),
    ("block", Kind::BlockDevice),
];
const DEVICE: u32 = 0x0103;
/// The first two are checkpointed. The rest leave a trim and a mark, in the log alone.
const SPARSE: [Edit; 4] = [
    Edit::Write { offset: CHUNK, len: 5 * BLOCK, tag: 20 },
    Edit::Allocate { offset: 3 * CHUNK, len: BLOCK, how: Allocation::Reserve { keep_size: false } },
    Edit::Allocate { offset: CHUNK + BLOCK, len: BLOCK, how: Allocation::Punch },
    Edit::Write { offset: CHUNK + 100, len: 200, tag: 21 },
];

fn unpack(fixture: &str) -> Check<tempfile::TempDir> {
    let (archive, directory) = (format!("{FIXTURES}/{fixture}.tar.gz"), tempfile::tempdir()?);
    let status =
        Command::new("tar").args(["-xzf", &archive, "--no-same-owner", "-C"]).arg(directory.path()).status()?;
    require!(status.success(), "tar failed: {status}");
    Ok(directory)
}

/// The files below a directory, by their paths from there.
fn files_below(directory: &Path) -> Check<Files> {
    let mut files = Files::new();
    for entry in std::fs::read_dir(directory)? {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().into_owned();
        if entry.file_type()?.is_dir() {
            files
                .extend(files_below(&entry.path())?.into_iter().map(|(path, bytes)| (format!("{name}/{path}"), bytes)));
        } else if entry.file_type()?.is_file() {
            files.insert(name, std::fs::read(entry.path())?);
        }
    }
    Ok(files)
}

/// Puts a fixture on simulated disks. Its folder `host` has the host's state directory.
fn load(fixture: &str) -> Check<State> {
    let mut state = State::default();
    for (path, bytes) in files_below(unpack(fixture)?.path())? {
        let (folder, path) = path.split_once('/').ok_or("a file is in no folder")?;
        if folder == "host" {
            state.notes.insert(path.into(), bytes);
            continue;
        }
        let drive =
            &mut state.drives[DISKS.iter().position(|disk| *disk == folder).map_or_else(|| folder.parse(), Ok)?];
        path.match_indices('/').for_each(|(end, _)| _ = drive.make_dir(&path[..end]));
        let number = drive.create(path)?;
        let file = drive.file_mut(number);
        file.resize(bytes.len());
        file.write(bytes, 0);
        file.sync();
        *drive = drive.after_sync();
    }
    Ok(State { durable_notes: state.notes.clone(), ..state })
}

fn assert_contents(rig: &Rig) -> Check {
    let sparse = rig.run(rig.fs.attributes(rig.find(Ino::ROOT, "sparse")?))?;
    assert_eq!(sparse.inode.body, Body::Chunks { blocks: 5 });
    assert_contents_but_for_reservations(rig)
}

fn assert_contents_but_for_reservations(rig: &Rig) -> Check {
    let mut sparse = Vec::new();
    SPARSE.iter().for_each(|edit| edit.apply(&mut sparse));
    for (name, bytes) in sample_files().into_iter().chain([("sparse", sparse), ("shrunk", Vec::new())]) {
        assert!(rig.contents(rig.find(Ino::ROOT, name)?)? == bytes, "{name} differs");
    }
    let stat = |directory, name| rig.find(directory, name).and_then(|ino| rig.run(rig.fs.attributes(ino)));
    let body = |name| stat(Ino::ROOT, name).map(|attributes| attributes.inode.body);
    assert_eq!((body("empty")?, body("inline")?), (Body::Empty, Body::Inline { len: 700 }));
    assert!(matches!(body("packed")?, Body::Packed { blocks: 2, len: 5000, .. }));

    let directory = stat(Ino::ROOT, "directory")?;
    assert_eq!((directory.inode.copies, directory.inode.copies_pinned, directory.inode.size), (1, true, 6));
    for (name, kind) in SPECIAL {
        let inode = stat(directory.ino, name)?.inode;
        assert_eq!((inode.kind, inode.device), (kind, DEVICE));
    }
    assert_eq!(rig.run(rig.fs.read_link(rig.find(directory.ino, "symlink")?))?.to_vec(), b"../inline");
    let link = stat(directory.ino, "link")?;
    let inode = link.inode;
    assert_eq!(
        (inode.links, inode.permissions, inode.uid, inode.gid, inode.modified),
        (2, 0o640, 1234, 5678, MODIFIED)
    );
    assert_eq!(rig.run(rig.fs.xattr(link.ino, b"user.colour"))?, "teal");
    assert_eq!(rig.pool.members.shared.settings().limit, 7);
    Ok(())
}

#[test]
fn format_1_opens_reads_and_takes_writes() -> Check {
    let directory = unpack("format-1")?;
    let disks = DISKS.map(|disk| directory.path().join(disk));
    let open = |read_only| Rig::open_on(real_host(directory.path()), &disks, Access { read_only, degraded: false });

    let rig = open(true)?;
    let names: Vec<_> = rig.list(Ino::ROOT)?.into_iter().map(|(name, _)| name).collect();
    assert_eq!(names, ["shrunk", "empty", "inline", "packed", "neighbour", "chunked", "directory", "sparse"]);
    macro_rules! assert_have_rows {
        ($($table:ident)*) => {
            $(assert!(!rig.run(meta::$table.scan(&rig.pool.meta).all())?.is_empty(), stringify!($table));)*
        };
    }
    assert_have_rows!(INODES DATA XATTRS NAMES LISTINGS ORPHANS DAMAGED RECOPY CHUNKS CLASS_INDEX MARKS TRIMS FREED);
    assert!(!rig.pool.meta.census().is_empty() && rig.pool.meta.counters().inodes > 0);
    assert_contents(&rig)?;
    rig.close()?;

    let rig = open(false)?;
    rig.run(rig.pool.files.reclaimer.reclaim(None))?;
    rig.catch_up()?;
    let bytes = pattern(30, CHUNK + 1);
    let new = rig.make_file("new", &bytes)?;
    rig.close()?;

    let rig = open(false)?;
    assert!(rig.contents(new)? == bytes);
    assert_contents(&rig)?;
    rig.require_sound()
}

/// A fixture, and what it holds beside the sample files.
struct Fixture {
    state: State,
    unplugged: Vec<usize>,
    /// The contents that `large` may have. Without any, there is no such file.
    large: Vec<Vec<u8>>,
}

/// `large`, after an overwrite at the start of its second chunk.
fn large_with(tag: u32, len: usize) -> Vec<u8> {
    let mut bytes = pattern(40, 6 * CHUNK);
    Edit::Write { offset: CHUNK, len, tag }.apply(&mut bytes);
    bytes
}

impl Fixture {
    fn machine(&self, state: State) -> Machine {
        let machine = Machine::new(state);
        machine.hardware().unplugged = self.unplugged.clone();
        machine
    }

    fn require_files(&self, read: impl Fn(&str) -> Check<Vec<u8>>) -> Check {
        sample_files().into_iter().try_for_each(|(name, bytes)| -> Check {
            require!(read(name)? == bytes, "{name} differs");
            Ok(())
        })?;
        require!(self.large.is_empty() || self.large.contains(&read("large")?), "large differs");
        Ok(())
    }

    fn require_files_in(&self, rig: &Rig) -> Check {
        self.require_files(|name| Ok(rig.contents(rig.find(Ino::ROOT, name)?)?))
    }

    /// A read-only mount, `check` and `extract` find every file, and change nothing.
    fn require_untouched_by_reading(&self) -> Check {
        let machine = self.machine(self.state.clone());
        machine.take_crash_points();
        let rig = Rig::look_at(&machine)?;
        during("read-only", self.require_files_in(&rig))?;
        let verdict = rig.run(keelfs::rescue::check(&rig.jobs, &|_, _| ()))?;
        require!(verdict.blocks_bad == 0, "the check found {verdict:?}");
        rig.close()?;

        let (host, into): (Arc<dyn Host>, _) = (Arc::new(machine.clone()), tempfile::tempdir()?);
        keelfs::rescue::extract(
            &Workers::start(Backend::Inline),
            &host,
            &Machine::disk_paths(),
            into.path(),
            &|_, _| (),
        )?;
        during("extracted", self.require_files(|name| Ok(std::fs::read(into.path().join(name))?)))?;
        require!(machine.take_crash_points().is_empty(), "a disk was changed");
        require!(machine.state().notes == self.state.notes, "the host's state was changed");
        Ok(())
    }

    /// Opens it for writing, with a power cut at every step of that, and does the work that is due.
    fn upgrade(&self) -> Check<(Machine, Rig)> {
        self.require_untouched_by_reading()?;
        let machine = self.machine(self.state.clone());
        machine.take_crash_points();
        let rig = Rig::open(&machine)?;
        for (step, state) in (0..).zip(machine.take_crash_points()) {
            let machine = self.machine(state.after_power_cut(&mut Rng::with_seed(step)));
            let reopened = Rig::open(&machine).map_err(Into::into).and_then(|rig| self.require_files_in(&rig));
            during(format!("after a power cut at step {step}"), reopened)?;
        }
        self.require_files_in(&rig)?;
        rig.catch_up()?;
        self.require_files_in(&rig).map(|()| (machine, rig))
    }
}

#[test]
fn format_1_with_an_unreplayed_log_opens_whole() -> Check {
    Fixture { state: load("format-1")?, unplugged: Vec::new(), large: Vec::new() }.upgrade().map(drop)
}

/// The daemon was killed when an overwrite had reached one of two copies.
#[test]
fn format_1_with_copies_that_differ_opens_whole() -> Check {
    let large = vec![pattern(40, 6 * CHUNK), large_with(42, BLOCK)];
    let (_, rig) = Fixture { state: load("format-1-torn")?, unplugged: Vec::new(), large }.upgrade()?;
    rig.require_sound()
}

/// The last of three disks was away while `large` was overwritten.
#[test]
fn format_1_opens_degraded_and_takes_its_disk_back() -> Check {
    let large = vec![large_with(41, 3 * CHUNK)];
    let fixture = Fixture { state: load("format-1-degraded")?, unplugged: vec![2], large };
    let (machine, rig) = fixture.upgrade()?;
    assert_eq!(rig.health(), Health::Degraded);
    machine.hardware().unplugged.clear();
    rig.catch_up().and(rig.catch_up())?;
    let fixture = Fixture { unplugged: Vec::new(), ..fixture };
    for rig in [rig, fixture.upgrade()?.1] {
        fixture.require_files_in(&rig)?;
        rig.require_sound()?;
        assert_eq!(rig.health(), Health::Healthy);
    }
    Ok(())
}

/// The daemon was killed while it emptied the first of three disks, with new copies written and not yet listed.
#[test]
fn format_1_finishes_a_removal() -> Check {
    let large = vec![pattern(40, 6 * CHUNK)];
    let (machine, rig) = Fixture { state: load("format-1-removal")?, unplugged: Vec::new(), large }.upgrade()?;
    rig.catch_up()?;
    assert_eq!(rig.member_disks(), [1, 2]);
    assert_eq!([0, 1, 2].map(|disk| machine.state().chunk_files(disk).len()), [0, 10, 10]);
    rig.require_sound()
}

#[test]
fn format_1_takes_snapshots_and_restores_them() -> Check {
    let large = [Vec::new(), vec![pattern(40, 6 * CHUNK), large_with(42, BLOCK)], vec![pattern(40, 6 * CHUNK)]];
    for (name, large) in ["format-1", "format-1-torn", "format-1-removal"].into_iter().zip(large) {
        let fixture = Fixture { state: load(name)?, unplugged: Vec::new(), large };
        during(name, snapshot_and_restore(&fixture, name == "format-1"))?;
    }
    Ok(())
}

/// The snapshot comes first, while all that the old daemon left undone is still due.
fn snapshot_and_restore(fixture: &Fixture, has_every_row: bool) -> Check {
    let machine = fixture.machine(fixture.state.clone());
    let rig = Rig::open(&machine)?;
    rig.snapshot("old")?;
    rig.remove_below(Ino::ROOT)?;
    rig.settle()?;
    rig.catch_up()?;
    rig.close()?;

    let rig = Rig::open(&machine)?;
    let root = rig.snapshot_root("old")?;
    fixture.require_files(|name| Ok(rig.contents(rig.find(root, name)?)?))?;
    rig.restore("old", &[])?;
    fixture.require_files_in(&rig)?;
    if has_every_row {
        assert_contents_but_for_reservations(&rig)?;
    }
    rig.require_sound_but_for(true)?;
    rig.require_nothing_left_once_emptied(&machine, &mut Rng::with_seed(0))
}
