//! A pool's status as one screen of text.

use super::figures::{self, WIDTH, field, gauge};
use crate::report::{Direction, DiskStatus, IoMode, Status};
use crate::text::Text;
use crate::units::{count, show_size};

const DAMAGED_FILES_SHOWN: usize = 10;

pub fn render(mountpoint: &Text, status: &Status) -> Vec<String> {
    let access = if status.read_only { ", read-only" } else { "" };
    let io = match status.io {
        IoMode::Uring => "io_uring",
        IoMode::Sync => "pread and pwrite (io=sync)",
    };
    let used = status.size.saturating_sub(status.available);
    let (size, available) = (show_size(status.size), show_size(status.available));
    let (files, chunks) = (count(status.files, "file"), count(status.chunks, "chunk"));
    let mut lines = [
        field("pool", &format!("{mountpoint} ({})", status.pool)),
        field("health", &format!("{}{access}", status.health)),
        field("space", &format!("{} of {size}, {available} available", gauge(used, status.size))),
        field("holds", &format!("{files} in {chunks}")),
        snapshots(status),
        field("layout", &format!("{}; {io}", layout(status))),
        vec![String::new()],
        disks(status),
        vec![String::new()],
        risks(status),
        work(status),
    ]
    .concat();
    lines.extend(figures::notes(&status.notes));
    // Never wrapped, so that it can be pasted.
    lines.extend(status.next.iter().map(|next| format!("next    {}", figures::harmless(&aimed(next, mountpoint)))));
    lines
}

fn snapshots(status: &Status) -> Vec<String> {
    match (status.snapshots, status.snapshot_bytes) {
        (0, 0) => vec![],
        (number, bytes) => field("history", &format!("{}, holding {}", count(number, "snapshot"), show_size(bytes))),
    }
}

/// Puts the mountpoint in the place of `POOL`, unless a shell would need it quoted.
fn aimed(command: &str, mountpoint: &Text) -> String {
    let is_plain = mountpoint.as_str().chars().all(|letter| letter.is_alphanumeric() || "/._-".contains(letter));
    if is_plain { command.replacen(" POOL", &format!(" {mountpoint}"), 1) } else { command.into() }
}

/// What `create` says.
pub fn created(status: &Status) -> Vec<String> {
    let mut lines = [
        field("created", &format!("pool {}, with room for {}", status.pool, show_size(status.available))),
        field("layout", &layout(status)),
    ]
    .concat();
    lines.extend(figures::notes(&status.notes));
    lines.extend(status.disks.first().map(|disk| format!("next    keelfs mount {} POOL", disk.path)));
    lines
}

fn layout(status: &Status) -> String {
    let subclusters = match status.subcluster_size {
        0 => String::new(),
        size => format!(" in subclusters of {size}"),
    };
    let (disks, copies) = (count(status.disks.len() as u64, "disk"), count(status.copies.into(), "copy"));
    format!("{disks}{subclusters}, {copies}, {} chunks", show_size(status.chunk_size))
}

fn disks(status: &Status) -> Vec<String> {
    let mut disks: Vec<_> = status.disks.iter().collect();
    disks.sort_by_key(|disk| (disk.subcluster, disk.id));
    let errors = |disk: &DiskStatus| format!("{}/{}", disk.io_errors, disk.checksum_errors);
    let errors_width = disks.iter().map(|disk| errors(disk).len()).fold("ERRORS".len(), usize::max);
    let row = |[state, usage, size, errors, roles]: [&str; 5]| {
        format!("{state:7} {usage:19} {size:>10} {errors:>errors_width$} {roles:4} ")
    };
    let heading = row(["STATE", "USAGE", "SIZE", "ERRORS", "ROLE"]);
    let names: Vec<_> = disks.iter().map(|disk| figures::disk_name(disk)).collect();
    let (parent, names) = figures::fit_paths(&names, WIDTH.saturating_sub(heading.len()));

    let mut lines = parent.map(|parent| field("under", parent)).unwrap_or_default();
    lines.push(heading + "DISK");
    let mut subcluster = None;
    for (disk, name) in disks.into_iter().zip(names) {
        if status.subcluster_size > 0 && subcluster.replace(disk.subcluster) != Some(disk.subcluster) {
            lines.push(format!("-- subcluster {}", disk.subcluster));
        }
        let (state, usage, size) = (disk.state.to_string(), gauge(disk.used, disk.size), show_size(disk.size));
        lines.push(row([&state, &usage, &size, &errors(disk), &roles(disk)]) + &name);
    }
    let marked = status.disks.iter().any(|disk| disk.mark != Direction::Normal);
    let marks = if marked { ", S source, D destination" } else { "" };
    lines.push(format!("(errors: I/O / checksum; roles: M metadata{marks})"));
    lines
}

fn roles(disk: &DiskStatus) -> String {
    let roles =
        [(disk.metadata, 'M'), (disk.mark == Direction::Source, 'S'), (disk.mark == Direction::Destination, 'D')];
    roles.into_iter().filter_map(|(has, letter)| has.then_some(letter)).collect()
}

fn risks(status: &Status) -> Vec<String> {
    let tallies = [
        ("lost", status.chunks_unavailable, "chunk", "with no copy at hand"),
        ("at risk", status.chunks_at_risk, "chunk", "short of copies"),
        ("spread", status.chunks_spanning, "chunk", "spanning subclusters"),
        ("healed", status.blocks_healed, "block", "since the mount"),
        ("crash", status.blocks_unverified, "block", "left with no checksum to verify"),
        ("damaged", status.damaged_files.count, "file", "with data that is lost or in doubt:"),
    ];
    let present = tallies.into_iter().filter(|(_, number, ..)| *number > 0);
    let lines =
        present.flat_map(|(label, number, noun, rest)| field(label, &format!("{} {rest}", count(number, noun))));
    lines.chain(figures::files(&status.damaged_files, DAMAGED_FILES_SHOWN)).collect()
}

/// The background work, with the cause of whatever is stuck.
pub fn work(status: &Status) -> Vec<String> {
    let activity = match (status.paused, status.work.is_empty()) {
        (true, _) => "paused",
        (_, true) => "none",
        _ => "under way",
    };
    let mut lines = field("work", &format!("{activity}; rebalance mode {}", status.mode));
    for work in &status.work {
        lines.extend(field("", &figures::work(work)));
        lines.extend(work.stuck.iter().flat_map(|cause| field("", cause)));
    }
    lines
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ids::{DiskId, SubclusterId};
    use crate::report::{DiskState, Health, Work, WorkKind};

    fn disk(number: u16, path: &str) -> DiskStatus {
        let (id, subcluster, path) = (DiskId(number), SubclusterId(number / 6), Text::from_path(path));
        DiskStatus { id, subcluster, path, size: 1000 << 30, used: 420 << 30, ..DiskStatus::default() }
    }

    #[test]
    fn a_degraded_pool_shows_what_is_wrong_and_what_to_do() {
        let first = DiskStatus { metadata: true, group: Some(Text::from_path("left")), ..disk(0, "/mnt/d1") };
        let second = DiskStatus { state: DiskState::Damaged, io_errors: 3, ..disk(1, "/mnt/\x1b[2J") };
        let status = Status {
            pool: "7d1f".into(),
            health: Health::Degraded,
            copies: 2,
            chunk_size: 16 << 20,
            size: 1000 << 30,
            available: 580 << 30,
            files: 1,
            chunks: 9,
            chunks_at_risk: 9,
            disks: vec![first, second],
            work: vec![Work { kind: WorkKind::Repair, stuck: Some("no room\x07".into()), ..Work::default() }],
            next: Some("keelfs disk add POOL DISK".into()),
            ..Status::default()
        };
        let screen = r"pool    /pool (7d1f)
health  degraded
space   [####......]  42.0% of 1000.0 GiB, 580.0 GiB available
holds   1 file in 9 chunks
layout  2 disks, 2 copies, 16.0 MiB chunks; io_uring

STATE   USAGE                     SIZE ERRORS ROLE DISK
healthy [####......]  42.0% 1000.0 GiB    0/0 M    /mnt/d1@left
damaged [####......]  42.0% 1000.0 GiB    3/0      /mnt/\x1b[2J
(errors: I/O / checksum; roles: M metadata)

at risk 9 chunks short of copies
work    under way; rebalance mode auto
        repair, stuck
        no room\x07
next    keelfs disk add /pool DISK";
        assert_eq!(render(&Text::from_path("/pool"), &status).join("\n"), screen);
    }

    #[test]
    fn a_mountpoint_that_a_shell_would_split_stays_out_of_the_next_command() {
        assert_eq!(aimed("keelfs wait POOL", &Text::from_path("/my pool")), "keelfs wait POOL");
    }

    #[test]
    fn sixty_disks_with_long_names_fit_eighty_columns() {
        let disks = (0..60).map(|n| disk(n, &format!("/srv/enclosures/front/by-serial/WDC-WD80EFAX-{n:02}"))).collect();
        let status = Status { disks, subcluster_size: 6, notes: vec!["word ".repeat(50)], ..Status::default() };
        let lines = render(&Text::from_path("/pool"), &status);
        assert_eq!(lines.iter().find(|line| line.len() > WIDTH), None);
        assert_eq!(lines.iter().filter(|line| line.contains(" WDC-WD80EFAX-")).count(), 60);
        assert_eq!(lines.iter().filter(|line| line.starts_with("-- subcluster")).count(), 10);
    }
}
