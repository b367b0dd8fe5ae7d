//! The shorter reports, as lines of text.

use super::figures::{self, WIDTH, field, gauge, harmless};
use crate::report::{Change, Cost, Extraction, Files, Location, Loss, SettingValue, Verdict};
use crate::text::Text;
use crate::units::{count, show_size};

pub const DRY_RUN: &str = "dry run: nothing was changed";

/// Each disk's usage before and after, from its name, its size, and the bytes used at each time.
pub fn before_and_after(disks: impl Iterator<Item = (String, u64, [u64; 2])>) -> Vec<String> {
    let row = |before: &str, after: &str, size: &str| format!("{before:19}  {after:19} {size:>10} ");
    let (names, rows): (Vec<_>, Vec<_>) = disks
        .map(|(name, size, [before, after])| (name, row(&gauge(before, size), &gauge(after, size), &show_size(size))))
        .unzip();
    let heading = row("BEFORE", "AFTER", "SIZE");
    let (parent, names) = figures::fit_paths(&names, WIDTH - heading.len());
    let mut lines = parent.map(|parent| field("under", parent)).unwrap_or_default();
    lines.push(heading + "DISK");
    lines.extend(rows.into_iter().zip(names).map(|(row, name)| row + &name));
    lines
}

pub fn change(change: &Change) -> Vec<String> {
    let disks = change.disks.iter().map(|disk| (disk.path.to_string(), disk.size, [disk.used_before, disk.used_after]));
    let mut lines = before_and_after(disks);
    lines.extend(change.disks.iter().filter(|disk| disk.leaving).map(|disk| format!("leaving {}", disk.path)));
    let (bytes, time) = (show_size(change.bytes_to_move), figures::roughly(change.estimated_seconds.max(1)));
    lines.extend(match change.bytes_to_move {
        0 => field("to move", "nothing"),
        _ => field("to move", &format!("{bytes}, in about {time}")),
    });
    lines.extend(figures::notes(&change.notes));
    lines.extend(change.dry_run.then(|| DRY_RUN.into()));
    lines
}

pub fn loss(loss: &Loss) -> Vec<String> {
    let (chunks, files) = (count(loss.chunks_lost, "chunk"), count(loss.files.count, "file"));
    let lost = match (loss.chunks_lost, loss.files.count) {
        (0, 0) => "no data".into(),
        _ => format!("{} in {chunks}, which damages {files}:", show_size(loss.bytes_lost)),
    };
    [
        field("without", loss.disk.as_str()),
        field("lost", &lost),
        figures::files(&loss.files, Files::MOST_PATHS),
        field("repair", &format!("{} to copy again", show_size(loss.bytes_to_repair))),
        field("left", &format!("{} of the metadata", count(loss.metadata_replicas_left, "replica"))),
    ]
    .concat()
}

pub fn assignments(values: &[SettingValue], dry_run: bool) -> Vec<String> {
    let mut lines: Vec<_> = values.iter().map(assignment).collect();
    lines.extend(values.iter().flat_map(|setting| setting.cost.iter().flat_map(cost)));
    lines.extend(dry_run.then(|| DRY_RUN.into()));
    lines
}

fn cost(cost: &Cost) -> Vec<String> {
    let least = if cost.partial { "at least " } else { "" };
    let time = figures::roughly(cost.estimated_seconds.max(1));
    let amounts = [
        ("changes", cost.files, count(cost.files, "file")),
        ("to copy", cost.bytes_to_copy, format!("{}, in about {time}", show_size(cost.bytes_to_copy))),
        ("frees", cost.bytes_freed, show_size(cost.bytes_freed)),
    ];
    let present = amounts.into_iter().filter(|(_, number, _)| *number > 0);
    let lines = present.flat_map(|(label, _, amount)| field(label, &format!("{least}{amount}")));
    lines.chain(figures::notes(&cost.notes)).collect()
}

fn assignment(setting: &SettingValue) -> String {
    harmless(&format!("{} = {}", setting.key, setting.value))
}

pub fn settings(values: &[SettingValue]) -> Vec<String> {
    let describe = |setting| {
        let heading = format!("{:44} (default {})", assignment(setting), harmless(&setting.default));
        [vec![heading], figures::wrap("    ", "    ", &setting.meaning)].concat()
    };
    values.iter().flat_map(describe).collect()
}

pub fn location(file: &Text, location: &Location) -> Vec<String> {
    let place = match (location.in_metadata, location.packed) {
        (true, _) => ", kept in the metadata",
        (_, true) => ", packed with other small files",
        _ => "",
    };
    let (size, copies) = (show_size(location.size), count(location.copies.into(), "copy"));
    let row =
        |index: &str, offset: &str, size: &str, disks: &str| format!("{index:>7} {offset:>10} {size:>10}  {disks}");
    let mut lines = vec![format!("{file}: inode {}, {size}, {copies}{place}", location.ino)];
    lines.extend((!location.chunks.is_empty()).then(|| row("CHUNK", "OFFSET", "SIZE", "DISKS")));
    lines.extend(location.chunks.iter().map(|chunk| {
        let disks = chunk.disks.iter().map(Text::as_str).collect::<Vec<_>>().join(" ")
            + if chunk.shared { " (shared)" } else { "" };
        row(&chunk.index.to_string(), &show_size(chunk.offset), &show_size(chunk.bytes), &disks)
    }));
    lines
}

pub fn needs_mending(verdict: &Verdict) -> bool {
    !verdict.mended && (verdict.blocks_bad > 0 || !verdict.faults.is_empty())
}

pub fn verdict(verdict: &Verdict) -> Vec<String> {
    let mut lines = field("checked", &format!("{} in {}", show_size(verdict.bytes), count(verdict.chunks, "chunk")));
    if verdict.blocks_bad > 0 {
        let label = if verdict.mended { "healed" } else { "found" };
        lines.extend(field(label, &format!("{} with a good copy elsewhere", count(verdict.blocks_bad, "bad block"))));
    }
    lines.extend(verdict.faults.iter().flat_map(|fault| field("fault", fault)));
    if verdict.damaged_files.count > 0 {
        let files = count(verdict.damaged_files.count, "file");
        lines.extend(field("damaged", &format!("{files} beyond repair, to restore from a backup or delete:")));
        lines.extend(figures::files(&verdict.damaged_files, Files::MOST_PATHS));
    }
    if needs_mending(verdict) {
        lines.extend(field("next", "keelfs check --repair SOURCE, with the pool unmounted"));
    } else if verdict.damaged_files.count == 0 {
        lines.extend(field("result", "no file is damaged"));
    }
    lines
}

pub fn extraction(extraction: &Extraction) -> Vec<String> {
    let mut lines = field("copied", &format!("{} in {}", show_size(extraction.bytes), count(extraction.files, "file")));
    if extraction.by_inode {
        lines.extend(field("names", "no metadata survived, so files are named by inode number"));
    }
    if extraction.incomplete.count > 0 {
        let files = count(extraction.incomplete.count, "incomplete file");
        lines.extend(field("damaged", &format!("{files}, with holes where data is lost:")));
        lines.extend(figures::files(&extraction.incomplete, Files::MOST_PATHS));
    }
    if extraction.skipped.count > 0 {
        let files = count(extraction.skipped.count, "file");
        lines.extend(field("skipped", &format!("{files} that the destination cannot hold; extract again elsewhere:")));
        lines.extend(figures::files(&extraction.skipped, Files::MOST_PATHS));
    }
    lines.extend(figures::notes(&extraction.notes));
    lines
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::report::DiskChange;

    #[test]
    fn a_dry_run_shows_the_plan() {
        let path = Text::from_path("/mnt/d1");
        let disks = vec![DiskChange { path, leaving: true, size: 4 << 30, used_before: 2 << 30, ..Default::default() }];
        let plan = Change { dry_run: true, disks, bytes_to_move: 2 << 30, estimated_seconds: 90, notes: vec![] };
        let lines = [
            "BEFORE               AFTER                     SIZE DISK",
            "[#####.....]  50.0%  [..........]   0.0%    4.0 GiB /mnt/d1",
            "leaving /mnt/d1",
            "to move 2.0 GiB, in about 1m 30s",
            "dry run: nothing was changed",
        ];
        assert_eq!(change(&plan), lines);
    }

    #[test]
    fn a_verdict_names_damaged_files_and_counts_the_rest() {
        let damaged_files = Files { count: 3, paths: vec![Text::from_bytes(b"a\nb")] };
        let found = Verdict { chunks: 1, bytes: 4096, blocks_bad: 2, mended: true, damaged_files, faults: vec![] };
        let lines = [
            "checked 4.0 KiB in 1 chunk",
            "healed  2 bad blocks with a good copy elsewhere",
            "damaged 3 files beyond repair, to restore from a backup or delete:",
            r"        a\x0ab",
            "        and 2 more",
        ];
        assert_eq!(verdict(&found), lines);
    }
}
