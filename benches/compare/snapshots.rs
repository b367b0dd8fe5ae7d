//! What snapshots cost: taking and deleting them, and using a VM's image while they pile up.

use crate::rig::command::{Run, bash, cmd, keelfs};
use crate::rig::data::{bytes, open};
use crate::rig::{KIB, MIB};
use crate::systems::System;
use crate::table::figure;
use crate::{commands, fio, number, scaled, seconds};
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

/// MooseFS copies all of it in each round, so over a hundred of these must fit the disks.
const IMAGE_MIB: usize = 128;
const ROUNDS: [usize; 3] = [0, 10, 100];
/// A hundred rounds of this many rewrite three quarters of the image.
const WRITES_IN_A_ROUND: usize = 500;
const BLOCK: usize = 4 * KIB;
/// What takes one moment to measure is the median of this many.
const TRIES: usize = 3;

/// A directory, and its system's way of taking snapshots of it. keelfs takes the rest of the pool too.
struct Volume<'a> {
    system: &'a mut System,
    path: PathBuf,
}

impl Volume<'_> {
    fn new<'a>(system: &'a mut System, name: &str) -> Volume<'a> {
        let path = system.path.join(name);
        match system.name.as_str() {
            "btrfs" => _ = cmd!("btrfs", "subvolume", "create", path).ok(),
            _ => fs::create_dir(&path).unwrap(),
        }
        Volume { system, path }
    }

    fn take(&self, name: &str) {
        let copy = self.system.path.join(name);
        match self.system.name.as_str() {
            "btrfs" => cmd!("btrfs", "subvolume", "snapshot", "-r", self.path, copy).ok(),
            "moosefs" => cmd!("mfsmakesnapshot", self.path, copy).ok(),
            _ => keelfs("snapshot create").arg(&self.path).arg(name).ok(),
        };
    }

    /// keelfs and btrfs return once that is durable, and free the space later.
    fn delete(&self, name: &str) {
        let copy = self.system.path.join(name);
        match self.system.name.as_str() {
            "btrfs" => cmd!("btrfs", "subvolume", "delete", "--commit-after", copy).ok(),
            "moosefs" => cmd!("mfsrmsnapshot", copy).ok(),
            _ => keelfs("snapshot delete").arg(&self.path).arg(name).ok(),
        };
    }

    /// Bytes on the disks, apart from metadata and reserves.
    fn stored(&self) -> f64 {
        self.system.sync();
        let script = match self.system.name.as_str() {
            "btrfs" => "btrfs filesystem df --raw pool | sed -n 's/^Data.*used=//p'",
            "moosefs" => "du -scB1 d? | tail -1 | cut -f1",
            _ => "du -scB1 d?/.keelfs/chunks | tail -1 | cut -f1",
        };
        bash(self.system.path.parent().unwrap(), script).ok().lines().map(|line| line.parse::<f64>().unwrap()).sum()
    }
}

fn median(measure: impl FnMut(usize) -> f64) -> f64 {
    let mut tries: Vec<_> = (0..TRIES).map(measure).collect();
    tries.sort_by(f64::total_cmp);
    tries[TRIES / 2]
}

pub fn measure(system: &mut System) {
    if crate::wanted("snapshots/commands") {
        time_commands(&Volume::new(system, "tree"));
    }
    if crate::wanted("snapshots/image") {
        age_an_image(Volume::new(system, "vm"));
    }
}

fn time_commands(volume: &Volume) {
    let mut made = 0;
    for files in [1000, (5 * number("FILES", 20_000)).max(2000)] {
        let create = |path: &Path| drop(File::create(path).unwrap());
        commands::for_each_file(&volume.path.join(files.to_string()), files - made, create);
        made = files;
        volume.system.sync();
        let name = |attempt| format!("{files}-{attempt}");
        figure(&format!("create at {files} files, ms"), 1e3 * median(|n| seconds(|| volume.take(&name(n)))));
        figure(&format!("delete at {files} files, ms"), 1e3 * median(|n| seconds(|| volume.delete(&name(n)))));
    }
}

fn age_an_image(mut volume: Volume) {
    fio::write_data(&volume.path, scaled(IMAGE_MIB));
    let (image, mut rng) = (volume.path.join("data"), fastrand::Rng::with_seed(1));
    let mut scatter = |writes: usize| {
        let (file, block) = (open(&image), bytes(rng.u64(..), BLOCK));
        for _ in 0..writes {
            file.write_all_at(&block, (rng.usize(..scaled(IMAGE_MIB) * MIB / BLOCK) * BLOCK) as u64).unwrap();
        }
        file.sync_all().unwrap();
    };
    time_reads(&mut volume, 0);

    let growth = median(|attempt| {
        volume.take(&format!("overwrite{attempt}"));
        let before = volume.stored();
        scatter(1);
        volume.stored() - before
    });
    figure("stored for one overwrite of 4 KiB, KiB", growth / KIB as f64);

    let (writes, mut spent) = (scaled(WRITES_IN_A_ROUND), 0.0);
    for round in 1..=ROUNDS[2] {
        volume.take(&format!("round{round}"));
        spent += seconds(|| scatter(writes));
        if ROUNDS.contains(&round) {
            time_reads(&mut volume, round);
        }
    }
    figure("random 4 KiB writes after a snapshot, ops/s", (ROUNDS[2] * writes) as f64 / spent);
    figure("stored after 100 rounds, MiB", volume.stored() / MIB as f64);
}

fn time_reads(volume: &mut Volume, rounds: usize) {
    let mut read = |options: &str, field: &str| {
        median(|_| {
            volume.system.restart();
            let mut fio = cmd!("fio", "--output-format=json", "--name=image", "--filename", volume.path.join("data"));
            fio::job(&fio.words(options).ok())["read"][field].as_f64().unwrap()
        })
    };
    figure(&format!("after {rounds} rounds: read, MiB/s"), read("--rw=read --bs=1m", "bw_bytes") / MIB as f64);
    let random = read("--rw=randread --bs=4k --number_ios=2000", "iops");
    figure(&format!("after {rounds} rounds: random 4 KiB reads, ops/s"), random);
}
