//! A pool in format 1, which every later version must open. It was left by a crash, so that it has every kind of row.

use crate::sim::Machine;
use crate::support::{CHUNK, Check, Edit, Rig, pattern, real_host, require, sample_files, store_sample};
use keelfs::fs::{Allocation, Changes, NewNode, XattrWrite};
use keelfs::ids::Ino;
use keelfs::io::BLOCK;
use keelfs::meta::{Body, Kind, Row, Time};
use keelfs::store::Access;
use std::path::Path;
use std::process::Command;

const ARCHIVE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/format-1.tar.gz");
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

fn tar(action: &str, directory: &Path, members: &[&str]) -> Check {
    let status =
        Command::new("tar").args([action, ARCHIVE, "--no-same-owner", "-C"]).arg(directory).args(members).status()?;
    require!(status.success(), "tar failed: {status}");
    Ok(())
}

fn populate(rig: &Rig) -> Check {
    let (fs, deleted) = (&rig.fs, rig.make_file("deleted", &pattern(22, 3000))?);
    let shrunk = rig.make_file("shrunk", &pattern(23, 3000))?;
    store_sample(rig)?;
    let (directory, inline) = (rig.make(Ino::ROOT, "directory", Kind::Directory)?, rig.find(Ino::ROOT, "inline")?);
    for (name, kind) in SPECIAL {
        let target = if kind == Kind::Symlink { "../inline".into() } else { Vec::new() };
        rig.run(fs.make(
            directory,
            Some(name.as_bytes()),
            NewNode { kind, target, device: DEVICE, ..Default::default() },
        ))?;
    }
    rig.run(fs.link(inline, directory, b"link"))?;
    rig.run(fs.set_xattr(inline, b"user.colour", Some(b"teal"), XattrWrite::default()))?;
    let (permissions, uid, gid, modified) = (Some(0o640), Some(1234), Some(5678), Some(MODIFIED));
    rig.run(fs.change(inline, Changes { permissions, uid, gid, modified, ..Changes::default() }))?;
    let sparse = rig.make_file("sparse", &[])?;
    SPARSE[..2].iter().try_for_each(|edit| rig.edit(sparse, *edit))?;
    rig.set(Ino::ROOT, "rebalance.limit", "7")?;
    rig.run(rig.pool.files.publisher.sync_all())?;
    rig.run(rig.pool.meta.checkpoint())?;

    SPARSE[2..].iter().try_for_each(|edit| rig.edit(sparse, *edit))?;
    rig.edit(shrunk, Edit::Truncate(0))?;
    rig.run(fs.remove(Ino::ROOT, b"deleted", false))?;
    rig.pool.files.damage.note(deleted);
    rig.set(directory, "copies", "1")?;
    Ok(rig.run(rig.pool.files.publisher.sync_all())?)
}

#[test]
#[ignore = "makes the fixture, which must never change once it is released"]
fn make_the_fixture() -> Check {
    require!(!Path::new(ARCHIVE).exists(), "{ARCHIVE} exists already");
    let (machine, directory) = (Machine::default(), tempfile::tempdir()?);
    populate(&Rig::create(&machine, DISKS.len(), 2)?)?;
    for (disk, drive) in DISKS.iter().zip(&machine.state().drives) {
        for (path, number) in drive.named_files() {
            let path = directory.path().join(disk).join(path);
            std::fs::create_dir_all(path.parent().ok_or("a file has a directory")?)?;
            std::fs::write(path, drive.file(number).visible.to_vec())?;
        }
    }
    tar("-czf", directory.path(), &DISKS)
}

fn assert_contents(rig: &Rig) -> Check {
    let mut sparse = Vec::new();
    SPARSE.iter().for_each(|edit| edit.apply(&mut sparse));
    for (name, bytes) in sample_files().into_iter().chain([("sparse", sparse), ("shrunk", Vec::new())]) {
        assert!(rig.contents(rig.find(Ino::ROOT, name)?)? == bytes, "{name} differs");
    }
    let stat = |directory, name| rig.find(directory, name).and_then(|ino| rig.run(rig.fs.attributes(ino)));
    let body = |name| stat(Ino::ROOT, name).map(|attributes| attributes.inode.body);
    assert_eq!((body("empty")?, body("inline")?), (Body::Empty, Body::Inline { len: 700 }));
    assert!(matches!(body("packed")?, Body::Packed { blocks: 2, len: 5000, .. }));
    assert_eq!(body("sparse")?, Body::Chunks { blocks: 5 });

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
    use Row::*;
    let directory = tempfile::tempdir()?;
    tar("-xzf", directory.path(), &[])?;
    let disks = DISKS.map(|disk| directory.path().join(disk));
    let open = |read_only| Rig::open_on(real_host(directory.path()), &disks, Access { read_only, degraded: false });

    let rig = open(true)?;
    let names: Vec<_> = rig.list(Ino::ROOT)?.into_iter().map(|(name, _)| name).collect();
    assert_eq!(names, ["shrunk", "empty", "inline", "packed", "neighbour", "chunked", "directory", "sparse"]);
    let of_files = [Inode, Data, Xattr, Name, Listing, Orphan, Damaged, Recopy];
    for row in of_files.into_iter().chain([Chunk, Classed, Tally, Mark, Trim, Freed, Counters, Applied]) {
        assert!(rig.run(rig.pool.meta.scan(row.key()).next())?.is_some(), "no row of kind {row:?}");
    }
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
