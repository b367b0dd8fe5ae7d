//! The pool remembers what happened to it, and a disk's errors, until it is told to forget them.

use crate::prelude::*;
use keelfs::events::{Event, Kind, Level};
use std::io::{BufRead, BufReader};
use std::process::Stdio;

pub fn events(pool: &Pool) -> Vec<Event> {
    pool.run("events --json").ok().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

pub fn has_event(pool: &Pool, level: Level, words: &str) -> bool {
    events(pool).iter().any(|event| event.level == level && event.message.as_str().contains(words))
}

/// Spoils the copy on `disk` of each chunk.
fn rot_all(chunks: &[ChunkLocation], disk: &Path) {
    for chunk in chunks {
        rot_block(chunk, holders(chunk).iter().position(|holder| holder == disk).unwrap(), 0);
    }
}

#[test]
fn the_history_outlasts_an_unmount_and_a_crash() {
    with_fuse(|rig| {
        let mut pool = rig.pool(2, "");
        Sample::write(&pool.path, 2);
        let newcomer = rig.dir("new\ncomer");
        pool.disk("replace --wait", &pool.disks[1]).arg(&newcomer).ok();
        pool.remount("");
        let chunk = &pool.locate("big").chunks[1];
        (0..2).for_each(|copy| rot_block(chunk, copy, 0));
        pool.run("scrub").refused("big");
        wait_until("the file is named", || has_event(&pool, Level::Error, "/big"));
        let before = events(&pool);
        // Any commit takes the events along.
        File::create(pool.join("synced")).unwrap().sync_all().unwrap();
        pool.kill();
        pool.mount("");

        let after = events(&pool);
        assert_eq!(after[..before.len()], before);
        assert!(after.is_sorted_by(|one, next| one.number < next.number));
        let joined = after.iter().find(|event| event.kind == Kind::Disk).unwrap();
        assert_eq!(joined.disk.as_ref().unwrap().to_path(), newcomer);
        let text = pool.run("events").ok();
        let mut lines = text.lines();
        for words in [r"new\x0acomer has joined", "safe to unplug", "unmounted", "checksum", "/big", "not unmounted"] {
            assert!(lines.any(|line| line.contains(words)), "no {words:?} in its place in\n{text}");
        }
        assert!(text.contains("removal is done") && text.contains("scrub is done"), "{text}");
        assert_eq!(text.matches("/big").count(), 1, "{text}");

        pool.remount("-o ro");
        assert_eq!(events(&pool)[..after.len()], after);
    });
}

#[test]
fn following_passes_on_what_happens_and_ends_with_the_mount() {
    with_fuse(|rig| {
        let mut pool = rig.pool(3, "");
        for crash in [false, true] {
            let mut follower = pool.run("events --follow").stdout(Stdio::piped()).spawn().unwrap();
            let mut lines = BufReader::new(follower.stdout.take().unwrap()).lines().map(Result::unwrap);
            assert!(lines.next().unwrap().contains("mounted"));
            let (verb, news) = if crash { ("online", "is back") } else { ("offline", "is offline") };
            pool.disk(verb, &pool.disks[2]).ok();
            assert!(lines.any(|line| line.contains(news)));
            assert_eq!(pool.run("events --since 0").ok(), "");
            assert!(pool.run("events --since 1h").ok().contains(news));
            if crash {
                pool.signal(Signal::KILL)
            } else {
                pool.remount("")
            }
            if crash {
                assert_eq!(follower.wait().unwrap().code(), Some(1));
            } else {
                assert!(follower.wait().unwrap().success());
            }
        }
    });
}

#[test]
fn a_disk_that_keeps_rotting_fails_the_check_until_it_is_cleared() {
    with_fuse(|rig| {
        let mut pool = rig.pool(2, "");
        let sample = Sample::write(&pool.path, 16);
        pool.remount("");
        let (chunks, bad) = (pool.locate("big").chunks, pool.disks[1].clone());
        rot_all(&chunks[..3], &bad);
        pool.run("scrub").ok();
        pool.run("status --check").ok();
        for _ in 0..2 {
            rot_all(&chunks[..3], &bad);
            pool.run("scrub").ok();
        }
        pool.run("status --check").refused(format!("keelfs disk replace {} {}", pool.path.display(), bad.display()));

        // A flood takes few lines, and still is counted.
        rot_all(&chunks, &bad);
        pool.run("scrub").ok();
        let counted = pool.member(&bad).unwrap().checksum_errors;
        assert!(counted > chunks.len() as u64);
        assert!(events(&pool).iter().filter(|event| event.kind == Kind::Fault).count() < chunks.len() / 2);
        pool.kill();
        for options in ["", "-o ro", ""] {
            pool.mount(options);
            let member = pool.member(&bad).unwrap();
            assert_eq!((member.state, member.checksum_errors), (DiskState::Failing, counted));
            pool.run("status --check").refused("keelfs disk clear");
            pool.unmount();
        }

        pool.mount("");
        assert!(has_event(&pool, Level::Error, "keeps spoiling"));
        assert_eq!(pool.member(&pool.disks[0]).unwrap().state, DiskState::Healthy);
        pool.disk("clear", rig.dir("stranger")).refused("stranger");
        pool.disk("clear", &bad).ok();
        pool.kill();
        pool.mount("");
        assert!(pool.wait_for_work().disks.iter().all(|disk| disk.checksum_errors == 0));
        sample.verify(&pool.path);
    });
}
