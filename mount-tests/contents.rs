//! Reading, writing, holes and locks behave as on ext4.

use crate::prelude::*;
use crate::subject::{on_subject, with_subject};
use rustix::fs::{FallocateFlags, FlockOperation, SeekFrom, copy_file_range, fallocate, flock, seek};
use std::os::unix::fs::OpenOptionsExt;

fn allocated(file: &File) -> usize {
    file.sync_all().unwrap();
    file.metadata().unwrap().blocks() as usize * 512
}

#[test]
fn a_file_keeps_its_bytes_as_it_grows_and_shrinks_through_every_form() {
    with_subject(|_, subject| {
        let (path, mut model) = (subject.path().join("file"), Vec::new());
        for len in [10, KIB, KIB + 1, 64 * KIB, 64 * KIB + 1, CHUNK + 1, 3 * CHUNK, 5000, 7, MIB, 0] {
            let (file, tail) = (open(&path), bytes(len as u64, len / 3));
            file.set_len(len as u64).unwrap();
            file.write_all_at(&tail, (len - tail.len()) as u64).unwrap();
            drop(file);
            model.resize(len - tail.len(), 0);
            model.extend(tail);
            assert_holds(&path, &model);
            subject.remount();
            assert_holds(&path, &model);
        }
    });
}

#[test]
fn an_unlinked_file_lives_while_it_is_open() {
    with_subject(|rig, subject| {
        let path = subject.path().join("file");
        let (file, mut found) = (open(&path), vec![0; 2 * MIB]);
        fs::remove_file(&path).unwrap();
        file.write_all_at(&bytes(1, 2 * MIB), 0).and_then(|()| file.sync_all()).unwrap();
        subject.move_chunks(rig);
        rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::DontNeed).unwrap();
        file.read_exact_at(&mut found, 0).unwrap();
        assert!(found == bytes(1, 2 * MIB));
    });
}

#[test]
fn appends_from_several_writers_never_overlap() {
    on_subject(|dir| {
        let path = &dir.join("log");
        thread::scope(|scope| {
            for (letter, flags) in [(b'a', 0), (b'b', 0), (b'c', libc::O_SYNC)] {
                let mut file = File::options().create(true).append(true).custom_flags(flags).open(path).unwrap();
                scope.spawn(move || (0..100).for_each(|_| file.write_all(&[letter; 1001]).unwrap()));
            }
        });
        let log = read_cold(path).unwrap();
        assert_eq!(log.len(), 300 * 1001);
        assert!(log.chunks(1001).all(|record| record[0] != 0 && record == [record[0]; 1001]));
    });
}

#[test]
fn locks_exclude_other_openers() {
    on_subject(|dir| {
        let [first, second] = [(); 2].map(|()| open(&dir.join("file")));
        flock(&first, FlockOperation::LockExclusive).unwrap();
        assert_errno(flock(&second, FlockOperation::NonBlockingLockShared), libc::EWOULDBLOCK);
        drop(first);
        flock(&second, FlockOperation::LockShared).unwrap();

        // Record locks belong to a process, so the rival must be another one.
        let rival = || cmd!("sqlite3", dir.join("file"), "begin exclusive");
        rustix::fs::fcntl_lock(&second, FlockOperation::LockExclusive).unwrap();
        rival().refused("locked");
        drop(second);
        rival().ok();
    });
}

#[test]
fn holes_take_no_space_and_can_be_found() {
    on_subject(|dir| {
        let (file, far) = (open(&dir.join("sparse")), 1 << 40);
        file.write_all_at(&bytes(1, MIB), 0).and_then(|()| file.write_all_at(&bytes(2, MIB), far)).unwrap();
        assert!((2 * MIB..3 * MIB).contains(&allocated(&file)));
        assert_eq!(seek(&file, SeekFrom::Hole(0)), Ok(MIB as u64));
        assert_eq!(seek(&file, SeekFrom::Data(MIB as u64)), Ok(far));
        assert_errno(seek(&file, SeekFrom::Data(far + MIB as u64)), libc::ENXIO);
    });
}

#[test]
fn a_sparse_file_in_a_pool_can_pass_a_pebibyte() {
    with_fuse(|rig| {
        let mut pool = rig.pool(2, "");
        open(&pool.join("vast")).write_all_at(b"end", 1 << 50).unwrap();
        pool.remount("");
        let mut found = [1; 5];
        open(&pool.join("vast")).read_exact_at(&mut found, (1 << 50) - 2).unwrap();
        assert_eq!(&found, b"\0\0end");
    });
}

#[test]
fn fallocate_reserves_punches_and_zeroes() {
    on_subject(|dir| {
        let (path, mut model) = (dir.join("file"), bytes(1, 4 * MIB));
        let file = open(&path);
        let apply = |flags, at: usize, len: usize| fallocate(&file, flags, at as u64, len as u64).unwrap();
        file.write_all_at(&model, 0).unwrap();
        apply(FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, 1000, 2 * MIB);
        model[1000..][..2 * MIB].fill(0);
        let punched = allocated(&file);
        assert!(punched < 3 * MIB, "{punched}");
        apply(FallocateFlags::ZERO_RANGE, 3 * MIB + 5, 70_000);
        model[3 * MIB + 5..][..70_000].fill(0);
        apply(FallocateFlags::KEEP_SIZE, 4 * MIB, 4 * MIB);
        assert!(allocated(&file) > punched + 3 * MIB);
        assert_holds(&path, &model);
        apply(FallocateFlags::empty(), 0, 9 * MIB);
        model.resize(9 * MIB, 0);
        assert_holds(&path, &model);
    });
}

#[test]
fn copy_file_range_copies_between_odd_offsets() {
    on_subject(|dir| {
        let source = bytes(1, 3 * MIB);
        fs::write(dir.join("from"), &source).unwrap();
        let (from, to) = (open(&dir.join("from")), open(&dir.join("to")));
        let (mut read_at, mut write_at) = (77, 5);
        while copy_file_range(&from, Some(&mut read_at), &to, Some(&mut write_at), 4 * MIB).unwrap() > 0 {}
        assert_holds(&dir.join("to"), &[&[0; 5], &source[77..]].concat());
    });
}
