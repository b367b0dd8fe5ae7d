//! `keelfs snapshot`: its requests and its reports.

use super::args::SnapshotCommand;
use super::error::Error;
use super::figures::{self, field};
use super::output::Output;
use super::pool::Pool;
use super::render::DRY_RUN;
use super::restore_path;
use crate::daemon::protocol::Request;
use crate::report::{Deletion, Restoration, Snapshot, SnapshotList};
use crate::text::Text;
use crate::units::{count, show_size, show_time};

pub fn run(command: SnapshotCommand, output: Output) -> Result<(), Error> {
    match command {
        SnapshotCommand::Create { at, name } => {
            let pool = Pool::at(&at.pool)?;
            let mut snapshot: Snapshot = pool.ask(Request::CreateSnapshot { name: name.map(Text::from_path) })?;
            snapshot.path = pool.path_to(&snapshot.path);
            output.report(&snapshot, |snapshot| vec![line("created", &snapshot.name), line("at", &snapshot.path)])
        }
        SnapshotCommand::List(at) => {
            let pool = Pool::at(&at.pool)?;
            let mut list: SnapshotList = pool.ask(Request::ListSnapshots)?;
            list.folder = pool.path_to(&list.folder);
            list.snapshots.iter_mut().for_each(|snapshot| snapshot.path = pool.path_to(&snapshot.path));
            output.report(&list, |list| listing(&pool.name(), list))
        }
        SnapshotCommand::Delete { at, names, dry_run } => {
            let (pool, names) = (Pool::at(&at.pool)?, names.into_iter().map(Text::from_path).collect());
            output.report(&pool.ask(Request::DeleteSnapshots { names, dry_run })?, |done| deletion(&pool.name(), done))
        }
        SnapshotCommand::Restore { at, name, path, dry_run } => {
            let pool = Pool::at(&at.pool)?;
            let path = Text::from_path(restore_path::resolve(&pool, &at.pool, path.as_deref())?);
            let mut done: Restoration = pool.ask(Request::Restore { name: Text::from_path(name), path, dry_run })?;
            done.path = pool.path_to(&done.path);
            done.created = done.created.map(|path| pool.path_to(&path));
            output.report(&done, |done| restoration(&pool.name(), done))
        }
    }
}

/// Never wrapped, so that it can be pasted.
fn line(label: &str, value: impl std::fmt::Display) -> String {
    format!("{label:7} {value}")
}

fn listing(pool: &Text, list: &SnapshotList) -> Vec<String> {
    let row = |time: &str, maker: &str, name: &str| format!("{time:20}  {maker:9}  {name}");
    let mut lines = vec![];
    if list.snapshots.is_empty() {
        lines.push(format!("no snapshots; `keelfs snapshot create {}` takes one", figures::quoted(pool)));
    } else {
        lines.push(row("TAKEN", "MADE BY", "NAME"));
        lines.extend(list.snapshots.iter().map(|snapshot| {
            let maker = format!("{}{}", snapshot.made_by, if snapshot.doubtful { "!" } else { "" });
            row(&show_time(snapshot.time), &maker, snapshot.name.as_str())
        }));
        lines.extend([String::new(), line("folder", &list.folder)]);
    }
    if list.freeing || !list.snapshots.is_empty() {
        let freeing = if list.freeing { "; deleted ones are still being freed" } else { "" };
        lines.extend(field("held", &format!("{} that only snapshots keep{freeing}", show_size(list.bytes_held))));
    }
    if list.snapshots.iter().any(|snapshot| snapshot.doubtful) {
        lines.extend(field("!", "doubtful: metadata was lost since, so files in it may be missing or newer"));
    }
    lines
}

fn deletion(pool: &Text, deletion: &Deletion) -> Vec<String> {
    let snapshots = count(deletion.names.len() as u64, "snapshot");
    match deletion.bytes_freed {
        Some(bytes) => vec![line("deletes", snapshots), line("frees", show_size(bytes)), DRY_RUN.into()],
        None => vec![
            line("deleted", snapshots),
            format!("the space comes back in the background; `keelfs wait {}` waits for it", figures::quoted(pool)),
        ],
    }
}

fn restoration(pool: &Text, restoration: &Restoration) -> Vec<String> {
    let Restoration { dry_run, snapshot, path, restored, removed, bytes, undo, created } = restoration;
    let mut lines = vec![
        line("path", path),
        line("as in", snapshot),
        line("back", format!("{}, with {}", count(*restored, "name"), show_size(*bytes))),
        line("gone", count(*removed, "name")),
    ];
    lines.extend(undo.iter().map(|undo| {
        let path = created.as_ref().unwrap_or(path);
        let words = [pool, undo].into_iter().chain((path != pool).then_some(path)).map(figures::quoted);
        line("undo", format!("keelfs snapshot restore {}", words.collect::<Vec<_>>().join(" ")))
    }));
    lines.extend(dry_run.then(|| DRY_RUN.into()));
    lines
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::report::Maker;

    #[test]
    fn a_list_has_one_line_for_each_snapshot_and_flags_the_doubtful() {
        let first = Snapshot { name: Text::from_bytes(b"a\n\xff"), doubtful: true, ..Snapshot::default() };
        let second = Snapshot { name: Text::from_path("b"), time: 60, made_by: Maker::Schedule, ..Snapshot::default() };
        let folder = Text::from_path("/pool/.snapshots");
        let list = SnapshotList { snapshots: vec![first, second], folder, bytes_held: 4096, freeing: false };
        let screen = r"TAKEN                 MADE BY    NAME
1970-01-01T00:00:00Z  person!    a\x0a\xff
1970-01-01T00:01:00Z  schedule   b

folder  /pool/.snapshots
held    4.0 KiB that only snapshots keep
!       doubtful: metadata was lost since, so files in it may be missing or
        newer";
        assert_eq!(listing(&Text::from_path("/pool"), &list).join("\n"), screen);
    }
}
