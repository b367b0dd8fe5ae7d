//! Snapshots that are taken, read, cloned from and deleted while the pool is busy.

use super::{BLOCKS, Contest, WRITERS, check_blocks, start};
use crate::support::{CHUNK, Check, Copying, Rig, during, is_soak, pattern, real_host, require};
use fastrand::Rng;
use keelfs::file::Seek;
use keelfs::fs::Rename;
use keelfs::ids::{Epoch, Ino};
use keelfs::io::BLOCK;
use keelfs::report::IoMode;
use keelfs::store::Access;
use parking_lot::Mutex;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

/// Files of every kind of body, which one writer brings to its next version in this order. The last is replaced.
const ORDERED: [(&str, usize); 5] =
    [("inline", 100), ("chunked", CHUNK), ("packed", 2 * BLOCK), ("tail", CHUNK + 100), ("replaced", 3000)];
const MOST_SNAPSHOTS: usize = 4;

/// Only the end changes, so that one write within one block does it.
fn tail(version: u32) -> Vec<u8> {
    [&pattern(version, 96)[..], &version.to_le_bytes()].concat()
}

fn ordered_bytes(len: usize, version: u32) -> Vec<u8> {
    [pattern(0, len - tail(0).len()), tail(version)].concat()
}

/// A snapshot, and what it showed at first.
#[derive(Clone)]
struct Taken {
    name: String,
    number: Epoch,
    hot: Vec<u8>,
    updates: u32,
}

struct Race<'a> {
    contest: &'a Contest,
    rig: &'a Rig,
    /// Of the ordered files, that have returned.
    updates: AtomicU32,
    /// A snapshot leaves this list before it is deleted.
    taken: Mutex<Vec<Taken>>,
}

/// How many updates of the ordered files a snapshot has. They must be the first so many.
fn count_updates(rig: &Rig, number: Epoch) -> Check<u32> {
    let mut versions = Vec::new();
    for (name, len) in ORDERED {
        let bytes = rig.contents(rig.find(Ino::ROOT.in_snapshot(number), name)?)?;
        let version = u32::from_le_bytes(*bytes.last_chunk().ok_or("a file is empty")?);
        require!(bytes == ordered_bytes(len, version), "{name} is torn");
        versions.push(version);
    }
    let is_prefix = versions.is_sorted_by(|a, b| a >= b) && versions[0] - versions[ORDERED.len() - 1] <= 1;
    require!(is_prefix, "the versions {versions:?} were never there together");
    Ok(versions.iter().sum())
}

impl Taken {
    fn require_unchanged(&self, rig: &Rig, hot: Ino) -> Check {
        let hot = hot.in_snapshot(self.number);
        require!(rig.contents(hot)? == self.hot, "the hot file has changed");
        let hole = rig.run(rig.fs.seek(hot, 0, Seek::Hole))?;
        require!(hole == self.hot.len() as u64, "the hot file has a hole at {hole}");
        require!(count_updates(rig, self.number)? == self.updates, "the ordered files have changed");
        Ok(())
    }
}

impl Race<'_> {
    fn update_in_order(&self, rng: &mut Rng) -> Check<bool> {
        let (rig, updates) = (self.rig, self.updates.load(SeqCst) as usize);
        let ((name, len), version) = (ORDERED[updates % ORDERED.len()], (updates / ORDERED.len()) as u32 + 1);
        if name == "replaced" {
            rig.make_file("draft", &ordered_bytes(len, version))?;
            rig.run(rig.fs.rename((Ino::ROOT, b"draft"), (Ino::ROOT, name.as_bytes()), Rename::default()))?;
        } else {
            rig.write(rig.find(Ino::ROOT, name)?, len - tail(0).len(), &tail(version))?;
        }
        self.updates.fetch_add(1, SeqCst);
        if rng.u8(..8) == 0 {
            rig.run(rig.fs.sync(rig.find(Ino::ROOT, name)?, rng.bool()))?;
        }
        Ok(true)
    }

    fn take(&self, name: String) -> Check {
        let (rig, floors, before) = (self.rig, self.contest.floors(), self.updates.load(SeqCst));
        let number = rig.snapshot(&name)?.number;
        // One more may have landed and not yet returned.
        let possible = before..=self.updates.load(SeqCst) + 1;
        let (hot, updates) = (rig.contents(self.contest.hot.in_snapshot(number))?, count_updates(rig, number)?);
        check_blocks(&hot, floors)?;
        require!(possible.contains(&updates), "it has {updates} updates, and not {possible:?}");
        self.taken.lock().push(Taken { name, number, hot, updates });
        Ok(())
    }

    fn delete_surplus(&self, rng: &mut Rng) -> Check<bool> {
        let surplus = {
            let taken = &mut *self.taken.lock();
            (taken.len() > MOST_SNAPSHOTS).then(|| taken.remove(rng.usize(..taken.len())))
        };
        surplus.map_or(Ok(()), |taken| self.rig.delete_snapshots(&[taken.name]))?;
        self.rig.run(self.rig.pool.files.reclaimer.reclaim(None))?;
        rest()
    }

    /// A snapshot that is deleted meanwhile may fail, but never show anything else.
    fn with_any(&self, rng: &mut Rng, check: impl FnOnce(&Taken) -> Check) -> Check<bool> {
        let Some(taken) = rng.choice(self.taken.lock().iter()).cloned() else { return rest() };
        let is_gone = || self.taken.lock().iter().all(|other| other.number != taken.number);
        match check(&taken) {
            Err(error) if error.is::<rustix::io::Errno>() && is_gone() => Ok(true),
            outcome => during(&taken.name, outcome).map(|()| true),
        }
    }

    fn clone_out(&self, taken: &Taken, target: Ino) -> Check {
        let copying = Copying { from: 0, to: 0, len: BLOCKS * BLOCK };
        self.rig.copy(self.contest.hot.in_snapshot(taken.number), target, copying)?;
        require!(self.rig.contents(target)? == taken.hot, "a clone differs from its snapshot");
        Ok(())
    }

    fn merge_and_move(&self, rng: &mut Rng) -> Check<bool> {
        let mut staged = Vec::new();
        self.rig.stage_some(rng, 2, &mut staged)?;
        self.rig.merge()?;
        self.rig.switch(staged)?;
        rest()
    }
}

/// For a thread that would otherwise spin, and starve the others.
fn rest() -> Check<bool> {
    std::thread::sleep(std::time::Duration::from_millis(2));
    Ok(true)
}

#[test]
fn a_snapshot_is_one_instant_whatever_races_with_it() -> Check {
    let directory = tempfile::tempdir()?;
    let (contest, disks) = &start(directory.path(), IoMode::Sync, 2)?;
    let (rig, mut rounds) = (&contest.rig, 0..if is_soak() { 1000 } else { 40 });
    let clone = rig.make_file("clone", &rig.contents(contest.hot)?)?;
    let copy = rig.make_file("copy", &[])?;
    ORDERED.into_iter().try_for_each(|(name, len)| rig.make_file(name, &ordered_bytes(len, 0)).map(drop))?;
    let race = &Race { contest, rig, updates: 0.into(), taken: Mutex::default() };
    let take = |_: &mut Rng| {
        let Some(round) = rounds.next() else { return Ok(false) };
        let updates = race.updates.load(SeqCst);
        during(round, race.take(format!("round {round}")))?;
        // So that no two are alike, however the threads are scheduled.
        while race.updates.load(SeqCst) == updates && !contest.is_over.load(SeqCst) {
            rest()?;
        }
        Ok(true)
    };
    let read = |rng: &mut Rng| race.with_any(rng, |taken| taken.require_unchanged(rig, contest.hot));
    std::thread::scope(|scope| {
        let mut threads: Vec<_> = (0..WRITERS).map(|writer| scope.spawn(move || contest.write(writer))).collect();
        threads.push(scope.spawn(|| contest.repeat(0, |rng| race.update_in_order(rng))));
        threads
            .push(scope.spawn(|| contest.repeat(0, |_| contest.check_hot_file(rig).and(contest.check_clone(clone)))));
        threads.push(scope.spawn(|| contest.clone_hot_file(clone)));
        threads.push(scope.spawn(|| contest.repeat(1, read)));
        threads.push(scope.spawn(|| contest.repeat(2, |rng| race.with_any(rng, |it| race.clone_out(it, copy)))));
        threads.push(scope.spawn(|| contest.repeat(3, |rng| race.merge_and_move(rng))));
        threads.push(scope.spawn(|| contest.repeat(4, |rng| race.delete_surplus(rng))));
        threads.push(scope.spawn(|| contest.repeat(0, take)));
        threads.into_iter().try_for_each(|thread| thread.join().expect("no thread panics"))
    })?;
    rig.close()?;
    rig.pool.workers.stop();

    let rig = Rig::open_on(real_host(directory.path()), disks, Access::default())?;
    contest.check_hot_file(&rig)?;
    race.taken.lock().iter().try_for_each(|taken| during(&taken.name, taken.require_unchanged(&rig, contest.hot)))?;
    rig.require_sound()?;
    rig.delete_snapshots(&rig.snapshot_names())?;
    rig.remove_below(Ino::ROOT)?;
    rig.require_no_rows_left()
}
