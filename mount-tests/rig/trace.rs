//! Watches the requests that reach block devices, through a trace buffer of its own.

use super::Rig;
use super::command::{Run, cmd};
use super::disk::Disk;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

const EVENT: &str = "events/block/block_rq_issue";

pub struct Trace {
    instance: PathBuf,
}

/// Bytes requested, by I/O priority class.
#[derive(Debug, Default)]
pub struct Requested {
    pub idle: u64,
    pub other: u64,
}

impl Trace {
    pub fn start(rig: &Rig, disks: &[Disk]) -> Trace {
        let tracefs = rig.dir("tracefs");
        cmd!("mount", "-t", "tracefs", "tracefs", tracefs).ok();
        let trace = Trace { instance: tracefs.join("instances").join(rig.root.file_name().unwrap()) };
        fs::create_dir(&trace.instance).unwrap();
        let event = trace.instance.join(EVENT);
        let format = fs::read_to_string(event.join("format")).unwrap();
        assert!(format.contains("ioprio"), "this kernel's block trace does not show priorities");
        let devices = disks.iter().map(|disk| {
            let device = fs::metadata(&disk.device).unwrap().rdev();
            format!("dev == {}", rustix::fs::major(device) << 20 | rustix::fs::minor(device))
        });
        fs::write(event.join("filter"), devices.collect::<Vec<_>>().join(" || ")).unwrap();
        fs::write(event.join("enable"), "1").unwrap();
        trace
    }

    /// Returns the reads and the writes of file data. The disks' own journals and metadata are left out.
    pub fn finish(self) -> [Requested; 2] {
        let mut totals = <[Requested; 2]>::default();
        for line in fs::read_to_string(self.instance.join("trace")).unwrap().lines() {
            // DEVICE FLAGS BYTES () SECTOR + SECTORS CLASS,HINT,LEVEL [PROGRAM]
            let Some((_, request)) = line.split_once("block_rq_issue: ") else { continue };
            let fields: Vec<_> = request.split_whitespace().collect();
            if !fields[1].contains('M') && fields[1].contains(['R', 'W']) {
                let total = &mut totals[usize::from(fields[1].contains('W'))];
                let idle = fields[7].starts_with("idle,") || fields[7].starts_with("0x3,");
                *(if idle { &mut total.idle } else { &mut total.other }) += fields[2].parse::<u64>().unwrap();
            }
        }
        totals
    }
}

/// The buffer is the one thing that the end of the sandbox does not free.
impl Drop for Trace {
    fn drop(&mut self) {
        let _ = fs::remove_dir(&self.instance);
    }
}
