//! Real threads on real directories: writers, readers, truncation and moves, all on the same chunks at once.

mod snapshots;

use crate::support::{CHUNK, Check, Copying, Edit, Rig, pattern, real_host, require};
use fastrand::Rng;
use keelfs::file::Seek;
use keelfs::ids::{ChunkKey, Ino};
use keelfs::io::{BLOCK, Backend};
use keelfs::report::IoMode;
use keelfs::store::Access;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};

const BLOCKS: usize = 2 * CHUNK / BLOCK;
const WRITERS: usize = 2;
/// The run ends when the hot chunk has been moved this often while it was being written.
const HOT_MOVES: usize = 25;
const MOST_ROUNDS: usize = 40 * HOT_MOVES;

fn block_bytes(block: usize, version: u32) -> Vec<u8> {
    [&version.to_le_bytes()[..], &pattern(version * BLOCKS as u32 + block as u32, BLOCK - 4)].concat()
}

/// Each block must be whole, and no older than its floor.
fn check_blocks(bytes: &[u8], floors: [u32; BLOCKS]) -> Check {
    require!(bytes.len() == BLOCKS * BLOCK, "the hot file has {} bytes", bytes.len());
    for (block, (bytes, floor)) in bytes.chunks(BLOCK).zip(floors).enumerate() {
        let version = u32::from_le_bytes(bytes[..4].try_into()?);
        require!(version >= floor && bytes == block_bytes(block, version), "block {block} is old or torn");
    }
    Ok(())
}

struct Contest {
    rig: Rig,
    hot: Ino,
    /// For each block of the hot file, the last write that returned.
    versions: [AtomicU32; BLOCKS],
    is_over: AtomicBool,
}

impl Contest {
    /// The first thread to end, for whatever reason, ends them all.
    fn repeat(&self, seed: usize, mut goes_on: impl FnMut(&mut Rng) -> Check<bool>) -> Check {
        struct End<'a>(&'a AtomicBool);
        impl Drop for End<'_> {
            fn drop(&mut self) {
                self.0.store(true, SeqCst);
            }
        }
        let (_end, mut rng) = (End(&self.is_over), Rng::with_seed(seed as u64));
        while !self.is_over.load(SeqCst) && goes_on(&mut rng)? {
            std::thread::yield_now();
        }
        Ok(())
    }

    fn write(&self, writer: usize) -> Check {
        self.repeat(writer, |rng| {
            let block = rng.usize(..BLOCKS / WRITERS) * WRITERS + writer;
            self.rig.write(self.hot, block * BLOCK, &block_bytes(block, self.versions[block].load(SeqCst) + 1))?;
            self.versions[block].fetch_add(1, SeqCst);
            if rng.u8(..8) == 0 {
                self.rig.run(self.rig.fs.sync(self.hot, true))?;
            }
            Ok(true)
        })
    }

    fn floors(&self) -> [u32; BLOCKS] {
        self.versions.each_ref().map(|version| version.load(SeqCst))
    }

    fn check_hot_file(&self, rig: &Rig) -> Check {
        let floors = self.floors();
        check_blocks(&rig.contents(self.hot)?, floors)
    }

    /// Clones the hot file over and over. No later write may show in a clone, and it never has a hole.
    fn clone_hot_file(&self, target: Ino) -> Check {
        self.repeat(WRITERS + 1, |rng| {
            let floors = self.floors();
            self.rig.copy(self.hot, target, Copying { from: 0, to: 0, len: BLOCKS * BLOCK })?;
            let bytes = self.rig.contents(target)?;
            check_blocks(&bytes, floors)?;
            self.rig.run(self.rig.fs.sync(self.hot, rng.bool()))?;
            self.rig.run(self.rig.pool.files.reclaimer.reclaim(None))?;
            require!(self.rig.contents(target)? == bytes, "a clone has changed with its source");
            Ok(true)
        })
    }

    fn check_clone(&self, clone: Ino) -> Check<bool> {
        for ino in [self.hot, clone] {
            let hole = self.rig.run(self.rig.fs.seek(ino, 0, Seek::Hole))?;
            require!(hole == (BLOCKS * BLOCK) as u64, "inode {ino} has a hole at {hole}");
        }
        check_blocks(&self.rig.contents(clone)?, [0; BLOCKS]).map(|()| true)
    }

    fn reshape(&self, ino: Ino, bytes: &mut Vec<u8>) -> Check {
        self.repeat(WRITERS, |rng| {
            let edit = Edit::random(rng, bytes.len());
            edit.apply(bytes);
            self.rig.edit(ino, edit)?;
            if rng.bool() {
                self.rig.run(self.rig.fs.sync(ino, false))?;
            }
            require!(self.rig.contents(ino)? == *bytes, "the contents differ after {edit:?}");
            Ok(true)
        })
    }

    fn move_chunks(&self) -> Check {
        let (rig, hot) = (&self.rig, ChunkKey { ino: self.hot, index: 0 });
        let writes = || self.versions[..BLOCKS / 2].iter().map(|version| version.load(SeqCst)).sum::<u32>();
        let disks = || rig.chunks().map(|all| all.into_iter().find(|chunk| chunk.0 == hot).map(|hot| hot.1.class()));
        let (mut rounds, mut hot_moves) = (0, 0);
        self.repeat(0, |rng| {
            let (disks_before, mut staged) = (disks()?, Vec::new());
            for (key, record) in rig.chunks()? {
                staged.extend(rig.stage(rng, key, &record)?);
            }
            let writes_before = writes();
            rig.switch(staged)?;
            hot_moves += usize::from(writes() > writes_before && disks()? != disks_before);
            rounds += 1;
            require!(rounds < MOST_ROUNDS, "the hot chunk moved only {hot_moves} times in {rounds} rounds");
            Ok(hot_moves < HOT_MOVES)
        })
    }
}

fn start(directory: &Path, mode: IoMode, copies: u8) -> Check<(Contest, [PathBuf; 3])> {
    let disks = ["a", "b", "c"].map(|name| directory.join(name));
    disks.iter().try_for_each(std::fs::create_dir)?;
    let rig = Rig::create_on(real_host(directory), Backend::Threads(mode), &disks, copies)?;
    rig.jobs.start();
    let hot = rig.make_file("hot", &(0..BLOCKS).flat_map(|block| block_bytes(block, 0)).collect::<Vec<_>>())?;
    rig.run(rig.pool.files.publisher.sync_all())?;
    Ok((Contest { rig, hot, versions: Default::default(), is_over: false.into() }, disks))
}

fn contend(mode: IoMode, copies: u8) -> Check {
    let directory = tempfile::tempdir()?;
    let (contest, disks) = &start(directory.path(), mode, copies)?;
    let (reshaped, mut bytes) = (contest.rig.make_file("reshaped", &[])?, Vec::new());
    std::thread::scope(|scope| {
        let mut threads: Vec<_> = (0..WRITERS).map(|writer| scope.spawn(move || contest.write(writer))).collect();
        threads.push(scope.spawn(|| contest.repeat(0, |_| contest.check_hot_file(&contest.rig).map(|()| true))));
        threads.push(scope.spawn(|| contest.repeat(0, |_| Ok(contest.rig.contents(reshaped).map(|_| true)?))));
        threads.push(scope.spawn(|| contest.reshape(reshaped, &mut bytes)));
        threads.push(scope.spawn(|| contest.move_chunks()));
        threads.into_iter().try_for_each(|thread| thread.join().expect("no thread panics"))
    })?;
    contest.rig.close()?;
    contest.rig.pool.workers.stop();
    let rig = Rig::open_on(real_host(directory.path()), disks, Access::default())?;
    rig.require_sound()?;
    require!(rig.contents(reshaped)? == bytes, "the reshaped file differs after a restart");
    contest.check_hot_file(&rig)
}

#[test]
fn hot_chunks_move_on_io_uring() -> Check {
    contend(IoMode::Uring, 1).and_then(|()| contend(IoMode::Uring, 2))
}

#[test]
fn hot_chunks_move_on_plain_calls() -> Check {
    contend(IoMode::Sync, 1).and_then(|()| contend(IoMode::Sync, 2))
}

#[test]
fn clones_race_with_writes_reads_seeks_and_moves() -> Check {
    let directory = tempfile::tempdir()?;
    let (contest, _) = &start(directory.path(), IoMode::Sync, 2)?;
    let (rig, mut rounds) = (&contest.rig, 0..300);
    let clone = rig.make_file("clone", &rig.contents(contest.hot)?)?;
    let move_some = |rng: &mut Rng| {
        let mut staged = Vec::new();
        rig.stage_some(rng, 2, &mut staged)?;
        rig.switch(staged)?;
        rig.run(rig.pool.meta.flush_all())?;
        std::thread::sleep(std::time::Duration::from_millis(10));
        Ok(rounds.next().is_some())
    };
    std::thread::scope(|scope| {
        let mut threads: Vec<_> = (0..WRITERS).map(|writer| scope.spawn(move || contest.write(writer))).collect();
        threads.push(scope.spawn(|| contest.repeat(0, |_| contest.check_hot_file(rig).map(|()| true))));
        threads.push(scope.spawn(|| contest.repeat(0, |_| contest.check_clone(clone))));
        threads.push(scope.spawn(|| contest.clone_hot_file(clone)));
        threads.push(scope.spawn(|| contest.repeat(0, move_some)));
        threads.into_iter().try_for_each(|thread| thread.join().expect("no thread panics"))
    })?;
    assert!(rig.chunks()?.iter().any(|(_, record)| record.references.is_some()));
    rig.run(rig.pool.files.publisher.sync_all())?;
    rig.run(rig.pool.files.reclaimer.reclaim(None))?;
    rig.require_sound()?;
    rig.close()?;
    rig.pool.workers.stop();
    Ok(())
}
