//! Real threads on real directories: writers, readers, truncation and moves, all on the same chunks at once.

use crate::support::{CHUNK, Check, Edit, Rig, pattern, real_host, require};
use fastrand::Rng;
use keelfs::ids::{ChunkKey, Ino};
use keelfs::io::{BLOCK, Backend};
use keelfs::report::IoMode;
use keelfs::store::Access;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};

const BLOCKS: usize = 2 * CHUNK / BLOCK;
const WRITERS: usize = 2;
/// The run ends when the hot chunk has been moved this often while it was being written.
const HOT_MOVES: usize = 25;
const MOST_ROUNDS: usize = 40 * HOT_MOVES;

fn block_bytes(block: usize, version: u32) -> Vec<u8> {
    [&version.to_le_bytes()[..], &pattern(version * BLOCKS as u32 + block as u32, BLOCK - 4)].concat()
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

    fn check_hot_file(&self, rig: &Rig) -> Check {
        let floors = self.versions.each_ref().map(|version| version.load(SeqCst));
        let bytes = rig.contents(self.hot)?;
        require!(bytes.len() == BLOCKS * BLOCK, "the hot file has {} bytes", bytes.len());
        for (block, (bytes, floor)) in bytes.chunks(BLOCK).zip(floors).enumerate() {
            let version = u32::from_le_bytes(bytes[..4].try_into()?);
            require!(version >= floor && bytes == block_bytes(block, version), "block {block} is old or torn");
        }
        Ok(())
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

fn contend(mode: IoMode, copies: u8) -> Check {
    let directory = tempfile::tempdir()?;
    let disks = ["a", "b", "c"].map(|name| directory.path().join(name));
    disks.iter().try_for_each(std::fs::create_dir)?;
    let rig = Rig::create_on(real_host(directory.path()), Backend::Threads(mode), &disks, copies)?;
    rig.jobs.start();
    let hot = rig.make_file("hot", &(0..BLOCKS).flat_map(|block| block_bytes(block, 0)).collect::<Vec<_>>())?;
    let (reshaped, mut bytes) = (rig.make_file("reshaped", &[])?, Vec::new());
    rig.run(rig.pool.files.publisher.sync_all())?;
    let contest = &Contest { rig, hot, versions: Default::default(), is_over: false.into() };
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
    let rig = Rig::open_on(real_host(directory.path()), &disks, Access::default())?;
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
