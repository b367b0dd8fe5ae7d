//! The classic experiment: fill three simulated hard drives, start a reader, add a fourth and remove the first.

use crate::rig::command::Run;
use crate::rig::disk::{Disk, Kind};
use crate::rig::{KEELFS, MIB, Rig};
use crate::table::figure;
use crate::{fio, systems};
use keelfs::report::Status;
use std::fs;
use std::path::PathBuf;

pub const PAGES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/target/experiment");
const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/benches/add-and-remove.sh");

/// A loop device keeps its scheduler for its next user, so this puts the old one back.
struct Scheduler {
    setting: PathBuf,
    was: String,
}

impl Scheduler {
    /// Gives `disk` the scheduler that Linux picks for a hard drive.
    fn for_hard_drive(disk: &Disk) -> Scheduler {
        let setting = disk.sysfs().join("queue/scheduler");
        let was = fs::read_to_string(&setting).unwrap().split(['[', ']']).nth(1).unwrap_or("none").into();
        fs::write(&setting, "mq-deadline").unwrap();
        Scheduler { setting, was }
    }
}

impl Drop for Scheduler {
    fn drop(&mut self) {
        let _ = fs::write(&self.setting, &self.was);
    }
}

pub fn measure(rig: &Rig, mode: &str) {
    let disks = systems::disks(rig, Kind::Simulated);
    let _schedulers: Vec<_> = disks.iter().map(Scheduler::for_hard_drive).collect();
    let mut pool = systems::keelfs(rig, &disks[..3]);
    pool.set(&format!("rebalance.mode={mode}"));
    fio::write_data(&pool.path, 1536);
    pool.remount("");
    disks.iter().for_each(|disk| disk.tell("speed 100 6"));

    let written = || disks.iter().map(|disk| disk.traffic()[1]).sum::<u64>();
    let written_before = written();
    fs::create_dir_all(PAGES).unwrap();
    let mut record = pool.run("record");
    record.current_dir(&rig.root).args(["--out", &format!("{PAGES}/{mode}.html"), "--", SCRIPT, KEELFS]);
    record.args([&pool.path, &disks[3].path, &disks[0].path]).ok();

    let mut moved = 0;
    for step in ["quiet", "add", "remove"] {
        let left = |kind| fs::read_to_string(rig.root.join(step).with_extension(kind)).unwrap();
        let status: Status = serde_json::from_str(&left("status")).unwrap();
        if status.moved > moved {
            let seconds = left("nanoseconds").trim().parse::<f64>().unwrap() / 1e9;
            figure(&format!("{step}: moves, MiB/s"), (status.moved - moved) as f64 / MIB as f64 / seconds);
        }
        moved = status.moved;
        let p99 = fio::job(&left("fio"))["read"]["clat_ns"]["percentile"]["99.000000"].as_f64();
        figure(&format!("{step}: reader's p99, ms"), p99.unwrap_or(f64::NAN) / 1e6);
    }
    figure("bytes written / bytes moved", (written() - written_before) as f64 / moved as f64);
}
