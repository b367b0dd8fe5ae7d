//! A pool's status in Prometheus's text format, as node_exporter's textfile collector reads it.

use super::rates::bucket_bound;
use crate::report::{DiskState, DiskStatus, Health, LATENCY_BUCKETS, Status, Traffic, Work, WorkKind};
use crate::text::Text;
use std::fmt::Display;

/// A metric's name, its help, and how to read it. A name that ends in `_total` is a counter's.
type Metric<T> = (&'static str, &'static str, fn(&T) -> u64);

const POOL: &[Metric<Status>] = &[
    ("size_bytes", "Room for files, each counted once", |pool| pool.size),
    ("available_bytes", "Room left for files", |pool| pool.available),
    ("files", "Files in the pool", |pool| pool.files),
    ("chunks", "Chunks in the pool", |pool| pool.chunks),
    ("chunks_at_risk", "Chunks short of copies", |pool| pool.chunks_at_risk),
    ("chunks_unavailable", "Chunks with no copy at hand", |pool| pool.chunks_unavailable),
    ("chunks_spanning", "Chunks in more than one subcluster", |pool| pool.chunks_spanning),
    ("damaged_files", "Files with ranges that cannot be read", |pool| pool.damaged_files.count),
    ("snapshots", "Snapshots of the pool", |pool| pool.snapshots),
    ("snapshots_doubtful", "Snapshots from before a loss of metadata", |pool| pool.snapshots_doubtful),
    ("snapshot_bytes", "Data that only snapshots keep, counted once", |pool| pool.snapshot_bytes),
    ("dirty_bytes", "Written, and not yet on the disks", |pool| pool.dirty),
    ("read_only", "Whether the mount is read-only", |pool| pool.read_only.into()),
    ("paused", "Whether background work is paused", |pool| pool.paused.into()),
    ("scrub_age_seconds", "Age of the data that was verified longest ago", |pool| pool.scrub_age),
    ("moved_bytes_total", "Copied by background work", |pool| pool.moved),
    ("blocks_healed_total", "Blocks rewritten from a good copy", |pool| pool.blocks_healed),
    ("blocks_unverified_total", "Blocks that a crash left without a checksum", |pool| pool.blocks_unverified),
];

const DISK: &[Metric<DiskStatus>] = &[
    ("size_bytes", "The disk's size", |disk| disk.size),
    ("used_bytes", "In use on the disk, other files included", |disk| disk.used),
    ("chunks", "Copies of chunks on the disk", |disk| disk.chunks),
    ("chunk_bytes", "The size of those copies", |disk| disk.chunk_bytes),
    ("metadata", "Whether the disk holds a replica of the metadata", |disk| disk.metadata.into()),
    ("io_errors_total", "I/O errors", |disk| disk.io_errors),
    ("checksum_errors_total", "Checksum errors", |disk| disk.checksum_errors),
];

const TRAFFIC: &[Metric<Traffic>] = &[
    ("reads_total", "Read requests", |traffic| traffic.reads),
    ("writes_total", "Write requests", |traffic| traffic.writes),
    ("read_bytes_total", "Bytes read", |traffic| traffic.read_bytes),
    ("written_bytes_total", "Bytes written", |traffic| traffic.written_bytes),
];

const WORK: &[Metric<Work>] = &[
    ("pending_bytes", "Left for background work to do", |work| work.total.saturating_sub(work.done)),
    ("stuck", "Whether the work needs the operator", |work| work.stuck.is_some().into()),
];

pub fn render(mountpoint: &Text, status: &Status) -> Vec<String> {
    use {DiskState::*, WorkKind::*};
    let pool = format!("{},{}", label("pool", &status.pool), label("mountpoint", mountpoint));
    let labels = |disk: &DiskStatus| format!("{pool},{},{}", label("disk", &disk.path), label("id", disk.id));
    let disks: Vec<_> = status.disks.iter().map(|disk| (labels(disk), disk)).collect();
    let disk_traffic = disks.iter().flat_map(|(labels, disk)| {
        [("foreground", &disk.foreground), ("background", &disk.background)]
            .map(|(class, traffic)| (format!("{labels},{}", label("class", class)), traffic))
    });
    // Every kind is always there, so that an alert sees a zero and not a gap.
    let idle = Work::default();
    let work = [Recovery, Repair, Removal, Rebalance, Cleanup, Scrub].map(|kind| {
        (format!("{pool},{}", label("kind", kind)), status.work.iter().find(|work| work.kind == kind).unwrap_or(&idle))
    });

    let mut page = Page(Vec::new());
    page.declare("health", "gauge", "1 for the state that the pool is in");
    page.states("health", &pool, &[Health::Healthy, Health::Degraded, Health::Damaged], status.health);
    page.metrics("", POOL, &[(pool.clone(), status)]);
    page.traffic("", &[(pool.clone(), &status.traffic)]);
    page.metrics("work_", WORK, &work);
    page.declare("disk_state", "gauge", "1 for the state that the disk is in");
    for (labels, disk) in &disks {
        page.states("disk_state", labels, &[Healthy, Leaving, Offline, Missing, Hung, Damaged, Failing], disk.state);
    }
    page.metrics("disk_", DISK, &disks);
    page.traffic("disk_", &disk_traffic.collect::<Vec<_>>());
    page.0
}

fn label(name: &str, value: impl Display) -> String {
    let value = value.to_string().replace('\\', r"\\").replace('"', "\\\"").replace(char::is_control, " ");
    format!("{name}=\"{value}\"")
}

struct Page(Vec<String>);

impl Page {
    fn declare(&mut self, name: &str, kind: &str, help: &str) {
        self.0.extend([format!("# HELP keelfs_{name} {help}."), format!("# TYPE keelfs_{name} {kind}")]);
    }

    fn sample(&mut self, name: &str, labels: &str, value: impl Display) {
        self.0.push(format!("keelfs_{name}{{{labels}}} {value}"));
    }

    fn states<T: Display + PartialEq>(&mut self, name: &str, labels: &str, all: &[T], current: T) {
        for state in all {
            self.sample(name, &format!("{labels},{}", label("state", state)), u8::from(*state == current));
        }
    }

    fn metrics<T>(&mut self, prefix: &str, metrics: &[Metric<T>], subjects: &[(String, &T)]) {
        for (name, help, read) in metrics {
            let name = format!("{prefix}{name}");
            self.declare(&name, if name.ends_with("_total") { "counter" } else { "gauge" }, help);
            for (labels, subject) in subjects {
                self.sample(&name, labels, read(subject));
            }
        }
    }

    fn traffic(&mut self, prefix: &str, subjects: &[(String, &Traffic)]) {
        self.metrics(prefix, TRAFFIC, subjects);
        let name = format!("{prefix}latency_seconds");
        self.declare(&name, "histogram", "Time taken by reads and writes");
        for (labels, traffic) in subjects {
            let mut count = 0u64;
            for bucket in 0..LATENCY_BUCKETS {
                count = count.saturating_add(traffic.latency.get(bucket).copied().unwrap_or(0));
                let bound = if bucket + 1 < LATENCY_BUCKETS { bucket_bound(bucket).to_string() } else { "+Inf".into() };
                self.sample(&format!("{name}_bucket"), &format!("{labels},{}", label("le", bound)), count);
            }
            self.sample(&format!("{name}_sum"), labels, traffic.latency_sum_micros as f64 / 1e6);
            self.sample(&format!("{name}_count"), labels, count);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn labels_are_escaped_and_buckets_add_up() {
        let disk = DiskStatus { path: Text::from_bytes(b"/d\"\n"), io_errors: 3, ..DiskStatus::default() };
        let traffic = Traffic { latency: vec![1, 0, 4], latency_sum_micros: 15, ..Traffic::default() };
        let status = Status { pool: "u".into(), disks: vec![disk], traffic, ..Status::default() };
        let lines = render(&Text::from_path("/p"), &status);
        for line in [
            "# TYPE keelfs_disk_io_errors_total counter",
            r#"keelfs_disk_io_errors_total{pool="u",mountpoint="/p",disk="/d\"\\x0a",id="0"} 3"#,
            r#"keelfs_health{pool="u",mountpoint="/p",state="healthy"} 1"#,
            r#"keelfs_latency_seconds_bucket{pool="u",mountpoint="/p",le="0.000002"} 1"#,
            r#"keelfs_latency_seconds_bucket{pool="u",mountpoint="/p",le="+Inf"} 5"#,
            r#"keelfs_latency_seconds_sum{pool="u",mountpoint="/p"} 0.000015"#,
        ] {
            assert!(lines.contains(&line.into()), "{line}");
        }
    }
}
