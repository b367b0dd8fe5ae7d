//! Runs each job of the files in `benches/fio` by itself, from a cold cache.

use crate::rig::command::{Run, cmd};
use crate::rig::data::{bytes, open};
use crate::rig::{MIB, Rig};
use crate::scaled;
use crate::systems::System;
use crate::table::figure;
use serde_json::Value;
use std::fs;
use std::io::Write;
use std::path::Path;

const JOB_FILES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/benches/fio");
/// Jobs with smaller blocks are counted in operations rather than bytes.
const LARGE_BLOCK: f64 = 32_768.0;

/// Writes `data`, which the jobs read, so that none of them meets a hole.
pub fn write_data(dir: &Path, mib: usize) {
    let (mut file, block) = (open(&dir.join("data")), bytes(1, MIB));
    (0..mib).for_each(|_| file.write_all(&block).unwrap());
    file.sync_all().unwrap();
}

/// The first job in a report, which warnings may precede.
pub fn job(report: &str) -> Value {
    serde_json::from_str::<Value>(&report[report.find('{').unwrap()..]).unwrap()["jobs"][0].take()
}

fn with_scaled_sizes(job_file: &str) -> String {
    let scale = |line: &str| match line.strip_prefix("size=").and_then(|size| size.strip_suffix('m')) {
        Some(mib) => format!("size={}m\n", scaled(mib.parse().unwrap())),
        None => format!("{line}\n"),
    };
    job_file.lines().map(scale).collect()
}

pub fn measure(rig: &Rig, system: &System) {
    write_data(&system.path, scaled(512));
    let mut files: Vec<_> = fs::read_dir(JOB_FILES).unwrap().map(|entry| entry.unwrap().path()).collect();
    files.sort();
    for file in files {
        let (text, jobs) = (fs::read_to_string(&file).unwrap(), rig.root.join("jobs.fio"));
        fs::write(&jobs, with_scaled_sizes(&text)).unwrap();
        let sections = text.lines().filter_map(|line| line.strip_prefix('[')?.strip_suffix(']'));
        for section in sections.filter(|section| *section != "global") {
            let name = format!("{}/{section}", file.file_stem().unwrap().display());
            if crate::wanted(&format!("fio/{name}")) {
                measure_job(system, &jobs, section, &name);
            }
        }
    }
}

/// A job that the filesystem cannot do, such as mmap on mergerfs, leaves its cell empty.
fn measure_job(system: &System, file: &Path, section: &str, name: &str) {
    system.cool();
    let mut fio = cmd!("fio", "--output-format=json", "--section", section, file);
    let outcome = fio.current_dir(&system.path).outcome();
    if outcome.status.success() {
        let job = job(&outcome.stdout);
        let total = |field: &str| job["read"][field].as_f64().unwrap() + job["write"][field].as_f64().unwrap();
        if total("io_bytes") / total("total_ios") < LARGE_BLOCK {
            figure(&format!("{name}, ops/s"), total("iops"));
        } else {
            figure(&format!("{name}, MiB/s"), total("bw_bytes") / MIB as f64);
        }
    }
}
