//! What was acknowledged survives power cuts and kills, and nothing else appears.

use crate::prelude::*;
use std::io;

const SIZES: [usize; 5] = [200, 9000, CHUNK - 1, 3 * CHUNK + 5, 70 * KIB];
const REPLACED_LEN: usize = CHUNK + 999;

/// Writes in rounds until it fails, and remembers what it was promised.
#[derive(Default)]
struct Writer {
    /// The round under way.
    round: u8,
    /// Rounds whose own file was synced.
    synced_files: Vec<u8>,
    /// The last round whose overwrite was synced.
    synced_overwrite: u8,
}

impl Writer {
    fn new(dir: &Path) -> Writer {
        write_synced(&dir.join("overwritten"), &vec![0; 3 * CHUNK]).unwrap();
        write_synced(&dir.join("replaced"), &vec![0; REPLACED_LEN]).unwrap();
        Writer::default()
    }

    fn contents(round: u8) -> Vec<u8> {
        bytes(round.into(), SIZES[usize::from(round) % SIZES.len()])
    }

    fn write_round(&mut self, dir: &Path) -> io::Result<()> {
        self.round += 1;
        write_synced(&dir.join(format!("file{}", self.round)), &Writer::contents(self.round))?;
        self.synced_files.push(self.round);

        fs::write(dir.join("draft"), vec![self.round; REPLACED_LEN])?;
        fs::rename(dir.join("draft"), dir.join("replaced"))?;

        let file = File::options().write(true).open(dir.join("overwritten"))?;
        file.write_all_at(&vec![self.round; 3 * CHUNK], 0)?;
        if self.round.is_multiple_of(3) {
            file.sync_data()?;
            self.synced_overwrite = self.round;
        }
        Ok(())
    }

    /// Calls `crash` at a random point of the next few rounds.
    fn write_until(&mut self, dir: &Path, crash: impl FnOnce() + Send) {
        for _ in 0..fastrand::u8(1..6) {
            self.write_round(dir).unwrap();
        }
        thread::scope(|scope| {
            scope.spawn(|| {
                sleep(fastrand::f64() * 0.05);
                crash();
            });
            let last = self.round + 25;
            while self.round < last && self.write_round(dir).is_ok() {}
        });
    }

    fn verify(&self, dir: &Path) {
        for round in 1..=self.round {
            let (path, written) = (dir.join(format!("file{round}")), Writer::contents(round));
            if self.synced_files.contains(&round) {
                assert_holds(&path, &written);
            } else if path.exists() {
                let found = read_cold(&path).unwrap();
                let own = found.iter().zip(&written).all(|(found, written)| found == written || *found == 0);
                assert!(own && found.len() <= written.len(), "file{round} shows foreign bytes");
            }
        }
        let replaced = read_cold(&dir.join("replaced")).unwrap();
        assert!(replaced.first().is_some_and(|round| replaced == vec![*round; REPLACED_LEN]), "a torn replacement");
        let overwritten = read_cold(&dir.join("overwritten")).unwrap();
        assert_eq!(overwritten.len(), 3 * CHUNK);
        assert_eq!(overwritten.iter().find(|byte| !(self.synced_overwrite..=self.round).contains(byte)), None);
    }
}

/// The daemon dies first, so that it cannot take the cuts for disks that fail one by one.
fn cut_power(pool: &Pool, disks: &[Disk]) {
    pool.signal(Signal::KILL);
    disks.iter().for_each(Disk::cut_power);
}

fn restart(pool: &mut Pool, disks: &[Disk]) {
    pool.kill();
    disks.iter().for_each(Disk::remount);
    pool.mount("");
}

/// Crashes with writes in flight, and every other time with a disk coming or going.
fn crash_again_and_again(rig: &Rig, mut pool: Pool, spare: &Path, disks: &[Disk], crashes: usize) {
    let (sample, mut writer) = (Sample::write(&rig.dir("pool/sample"), 16), Writer::new(&pool.path));
    for crash in 0..crashes {
        match crash % 4 {
            1 => drop(pool.disk("add", spare).words(CAPPED).ok()),
            3 => drop(pool.disk("remove", spare).ok()),
            _ => {}
        }
        writer.write_until(&pool.path, || cut_power(&pool, disks));
        restart(&mut pool, disks);
        writer.verify(&pool.path);
        let status = pool.wait_for_work();
        assert_eq!(status.disks.len(), pool.disks.len() + usize::from(matches!(crash % 4, 1 | 2)));
        assert!(status.disks.iter().all(|disk| disk.checksum_errors == 0), "{status:#?}");
    }
    sample.verify(&pool.join("sample"));
    pool.assert_sound();
}

fn power_cuts(rig: &Rig, kind: Kind, options: &str) {
    let disks = rig.disks(4, kind, 400);
    let pool = rig.pool_on(&disks[..3], &format!("{SMALL_CHUNKS} {options}"));
    crash_again_and_again(rig, pool, &disks[3].path, &disks, 4);
}

#[test]
fn power_cuts_on_ext4() {
    with_root(|rig| power_cuts(rig, Kind::Ext4, ""));
}

#[test]
fn power_cuts_on_ext4_with_one_copy() {
    with_root(|rig| power_cuts(rig, Kind::Ext4, "--copies 1"));
}

#[test]
fn power_cuts_on_xfs() {
    with_root(|rig| power_cuts(rig, Kind::Xfs, ""));
}

#[test]
fn the_writers_expectations_hold_on_a_bare_disk() {
    with_root(|rig| {
        let disk = rig.disk("disk", Kind::Ext4, 128);
        let mut writer = Writer::new(&disk.path);
        for _ in 0..4 {
            writer.write_until(&disk.path, || disk.cut_power());
            disk.remount();
            writer.verify(&disk.path);
        }
    });
}

#[test]
fn kills() {
    with_fuse(|rig| crash_again_and_again(rig, rig.pool(3, ""), &rig.dir("spare"), &[], 8));
}

#[test]
fn a_setting_is_durable_at_once_and_unsynced_data_within_seconds() {
    with_root(|rig| {
        let disks = rig.disks(2, Kind::Ext4, 128);
        let mut pool = rig.pool_on(&disks, SMALL_CHUNKS);
        pool.set("rebalance.mode=slow");
        cut_power(&pool, &disks);
        restart(&mut pool, &disks);
        assert_eq!(pool.get("rebalance.mode"), "slow");

        let still_open = SIZES.map(|len| open(&pool.join(&len.to_string())));
        for (mut file, len) in still_open.iter().zip(SIZES) {
            file.write_all(&bytes(1, len)).unwrap();
        }
        sleep(9.0);
        cut_power(&pool, &disks);
        restart(&mut pool, &disks);
        for len in SIZES {
            assert_holds(&pool.join(&len.to_string()), &bytes(1, len));
        }
    });
}

#[test]
fn what_unmount_acknowledged_survives_a_power_cut() {
    with_root(|rig| {
        let disks = rig.disks(2, Kind::Ext4, 128);
        let mut pool = rig.pool_on(&disks, SMALL_CHUNKS);
        fs::write(pool.join("file"), bytes(1, 3 * MIB)).unwrap();
        pool.unmount();
        disks.iter().for_each(Disk::cut_power);
        disks.iter().for_each(Disk::remount);
        pool.mount("");
        assert_holds(&pool.join("file"), &bytes(1, 3 * MIB));
    });
}
