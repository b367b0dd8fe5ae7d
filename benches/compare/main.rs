//! `make bench` and `make experiment`: scratch pools on loop devices, beside a bare disk and the installed peers.
//!
//! | Variable | Meaning |
//! |---|---|
//! | `ONLY` | Comma-separated starts of names: `fio`, `fio/random/read`, `programs/git`, `rebalance`, `scale`, `commands`, `snapshots/image` |
//! | `SYSTEMS` | Some of `keelfs,ext4,mergerfs,mergerfs-cached,moosefs,btrfs`; by default, all that are installed, with btrfs only in `snapshots` |
//! | `COPIES` | Copies that keelfs keeps; 1 by default, as the peers do |
//! | `RUNS` | The columns take this many turns, and show their medians; 1 by default |
//! | `TIMES` | Multiplies the inputs of `fio`, `programs`, `commands` and `snapshots/image`; 1 by default |
//! | `FILES` | `scale` measures at this many files and at ten times as many, and `snapshots` at five times; 20000 by default |

#[allow(dead_code, reason = "the mount tests use the rest")]
#[path = "../../mount-tests/rig/mod.rs"]
mod rig;

mod commands;
mod fio;
mod programs;
mod rebalance;
mod snapshots;
mod systems;
mod table;

use rig::{Rig, sandbox};
use std::env;
use std::process::ExitCode;
use std::time::{Duration, Instant};
use table::Table;

const COLUMN_LIMIT: Duration = Duration::from_secs(4 * 3600);

fn main() -> ExitCode {
    let arguments: Vec<_> = env::args().skip(1).filter(|argument| argument != "--bench").collect();
    let arguments: Vec<_> = arguments.iter().map(String::as_str).collect();
    if let (Some(rig), [part, column]) = (sandbox::inside(), &arguments[..]) {
        measure(&rig, part, column);
        return ExitCode::SUCCESS;
    }
    let parts = match arguments[..] {
        ["tables"] => chosen_parts(),
        ["experiment"] => vec![("rebalance", ["auto", "slow", "fast", "off"].map(String::from).into())],
        // `cargo test --all-targets` comes here, and must not start minutes of work.
        _ => return ExitCode::SUCCESS,
    };
    if let Some(need) = sandbox::lacks_root() {
        eprintln!("The benchmarks need {need}.");
        return ExitCode::FAILURE;
    }
    let failures: usize = parts.iter().map(|(part, columns)| print_table(part, columns)).sum();
    if parts.iter().any(|(part, _)| *part == "rebalance") {
        println!("The recordings are in {}.", rebalance::PAGES);
    }
    ExitCode::from(u8::from(failures > 0))
}

/// Each part that `ONLY` selects, with its columns.
fn chosen_parts() -> Vec<(&'static str, Vec<String>)> {
    let files = number("FILES", 20_000);
    let mut parts = vec![
        ("fio", systems::chosen()),
        ("programs", systems::chosen()),
        ("rebalance", vec!["auto".into(), "fast".into()]),
        ("scale", [10 * files, files, 0].map(|count| count.to_string()).into()),
        ("commands", vec!["keelfs".into()]),
        ("snapshots", systems::chosen_for_snapshots()),
    ];
    parts.retain(|(part, _)| wanted(part));
    parts
}

/// Measures each column in a sandbox of its own, and returns how many failed.
fn print_table(part: &str, columns: &[String]) -> usize {
    let (mut table, mut failures) = (Table::default(), 0);
    for column in (0..number("RUNS", 1)).flat_map(|_| columns) {
        eprintln!("measuring {part}: {column}");
        match sandbox::run(&[part, column], COLUMN_LIMIT) {
            Ok(figures) => table.add_run(column, &figures),
            Err(transcript) => {
                eprintln!("{transcript}");
                failures += 1;
            }
        }
    }
    println!("\n## {part}\n\n{table}");
    failures
}

fn measure(rig: &Rig, part: &str, column: &str) {
    match part {
        "fio" => fio::measure(rig, &systems::start(rig, column)),
        "programs" => programs::measure(rig, &systems::start(rig, column)),
        "rebalance" => rebalance::measure(rig, column),
        "scale" => commands::measure_at_scale(rig, column.parse().unwrap()),
        "commands" => commands::measure_on_data(rig),
        "snapshots" => snapshots::measure(&mut systems::start(rig, column)),
        _ => unreachable!("there is no part {part}"),
    }
}

/// Whether `ONLY` selects `name`, or something within it.
fn wanted(name: &str) -> bool {
    env::var("ONLY")
        .unwrap_or_default()
        .split(',')
        .any(|only| name.starts_with(only) || only.starts_with(&format!("{name}/")))
}

fn number(variable: &str, default: usize) -> usize {
    env::var(variable).map_or(default, |text| text.parse().unwrap_or_else(|_| panic!("{variable} takes a number")))
}

/// An input's size, after `TIMES`.
fn scaled(size: usize) -> usize {
    size * number("TIMES", 1)
}

fn seconds<T>(work: impl FnOnce() -> T) -> f64 {
    let start = Instant::now();
    work();
    start.elapsed().as_secs_f64()
}
