//! The `simulate` command.

use super::error::Error;
use super::figures::{field, percent};
use super::output::Output;
use super::render;
use crate::plan::DiskSet;
use crate::plan::simulate::{self, DiskList, Layout, Outcome, Scenario};
use crate::units::{count, show_size};
use std::collections::BTreeMap;

#[derive(clap::Args)]
pub struct Simulate {
    /// The disks at first, such as 6x1T or 4x8T,2x16T; they are numbered from 0
    #[arg(long, value_name = "DISKS")]
    from: DiskList,
    /// The disks in the end; those of equal size stay, and new ones replace the rest or are added
    #[arg(long, value_name = "DISKS", required_unless_present = "remove")]
    to: Option<DiskList>,
    /// Which of the first disks go, such as 0,3; with --to, they may be replaced
    #[arg(long, value_name = "NUMBERS", value_delimiter = ',')]
    remove: Vec<usize>,
    /// Copies of each chunk
    #[arg(long, value_name = "N", default_value_t = 2)]
    copies: u8,
    /// Put disk i in isolation group i mod N, instead of in one of its own
    #[arg(long, value_name = "N")]
    groups: Option<u16>,
    /// Put disk i in subcluster i div N; 0 is a flat pool
    #[arg(long, value_name = "N", default_value_t = 0)]
    subcluster_size: u16,
    /// How many chunks there are, all of one size
    #[arg(long, value_name = "N", default_value_t = 10_000)]
    chunks: u64,
    /// How full the chunks make the first disks
    #[arg(long, value_name = "PERCENT", default_value_t = 30.0, value_parser = parse_percent)]
    fill: f64,
    /// Let each disk's moves finish before the next change
    #[arg(long)]
    one_at_a_time: bool,
    /// List each chunk's disks, before and after
    #[arg(long)]
    placements: bool,
}

fn parse_percent(text: &str) -> Result<f64, std::num::ParseFloatError> {
    text.trim_end_matches('%').trim().parse()
}

impl Simulate {
    pub fn run(self, output: Output) -> Result<(), Error> {
        let Simulate { from, to, remove, copies, groups, subcluster_size, chunks, fill, one_at_a_time, placements } =
            self;
        let to = to.unwrap_or_else(|| from.without(&remove));
        let scenario =
            Scenario { from, to, remove, copies, groups, subcluster_size, chunks, fill, one_at_a_time, placements };
        output.report(&simulate::run(&scenario)?, |outcome| {
            [placements_of(outcome), usage(outcome), comparison(outcome), moves(outcome)].concat()
        })
    }
}

fn placements_of(outcome: &Outcome) -> Vec<String> {
    let chunks = outcome.before.iter().flatten().zip(outcome.after.iter().flatten());
    let line = |(chunk, (before, after))| {
        let list = |disks: &DiskSet| disks.iter().map(ToString::to_string).collect::<Vec<_>>().join(" ");
        format!("chunk {chunk}: {} -> {}", list(before), list(after))
    };
    chunks.enumerate().map(line).collect()
}

fn usage(outcome: &Outcome) -> Vec<String> {
    let mut disks = BTreeMap::new();
    for (time, layout) in [&outcome.layout_before, &outcome.layout_after].into_iter().enumerate() {
        for disk in &layout.disks {
            disks.entry(disk.id).or_insert((disk.size, [None; 2])).1[time] = Some(disk.used);
        }
    }
    render::before_and_after(disks.into_iter().map(|(number, (size, used))| {
        let change = match used {
            [None, _] => " (added)",
            [_, None] => " (removed)",
            _ => "",
        };
        (format!("{number}{change}"), size, used.map(Option::unwrap_or_default))
    }))
}

fn comparison(outcome: &Outcome) -> Vec<String> {
    let row = |name: &str, before: &str, after: &str| format!("{name:40}{before:>10}{after:>10}");
    let compare =
        |name, show: fn(&Layout) -> String| row(name, &show(&outcome.layout_before), &show(&outcome.layout_after));
    vec![
        String::new(),
        row("", "BEFORE", "AFTER"),
        compare("skew, in chunks", |layout| layout.skew.to_string()),
        compare("skew, in points of usage", |layout| format!("{:.2}", layout.skew_points)),
        compare("other disks that one failure involves", |layout| layout.failure_involves.to_string()),
        compare("double failures that lose data", |layout| format!("{:.1}%", 100.0 * layout.double_failure_loss)),
        compare("chunks spanning subclusters", |layout| layout.chunks_spanning.to_string()),
        String::new(),
    ]
}

fn moves(outcome: &Outcome) -> Vec<String> {
    let (copies, bytes) = (count(outcome.moves, "copy"), show_size(outcome.moves.saturating_mul(outcome.chunk_size)));
    let excess = percent(outcome.moves.saturating_sub(outcome.least_moves), outcome.least_moves);
    let least = outcome.least_moves;
    let mut lines = field("moves", &format!("{copies} ({bytes}); the least possible is {least} (+{excess:.1}%)"));
    if outcome.batched {
        lines.extend(field(
            "note",
            "So many chunks are placed in batches, which makes the exposure to failures read low.",
        ));
    }
    lines.extend(outcome.limit.iter().flat_map(|limit| field("note", limit)));
    lines
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn doubling_the_disks_moves_half_of_the_copies() {
        let scenario = Scenario {
            from: "1x1T".parse().unwrap(),
            to: "2x1T".parse().unwrap(),
            remove: Vec::new(),
            copies: 1,
            groups: None,
            subcluster_size: 0,
            chunks: 64,
            fill: 50.0,
            one_at_a_time: false,
            placements: false,
        };
        let outcome = simulate::run(&scenario).unwrap();
        assert_eq!(usage(&outcome)[2], "[..........]   0.0%  [###.......]  25.0%    1.0 TiB 1 (added)");
        assert_eq!(moves(&outcome), ["moves   32 copies (256.0 GiB); the least possible is 32 (+0.0%)"]);
    }
}
