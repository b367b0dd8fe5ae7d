//! Prints the tables in `docs/placement.md`.

use keelfs::ids::{DiskId, GroupId};
use keelfs::plan::simulate::{self, Pool, Scenario};
use keelfs::plan::{Class, DiskSet, DiskView, Inventory, Round, Standing, Tally, arrange, plan};
use keelfs::units::{GIB, MIB};
use std::process::Command;

/// Names the large case that a child process is to run. Each has its own process, and so its own peak memory.
const LARGE_CASE: &str = "KEELFS_LARGE_CASE";
const TRIALS: u64 = 20;

fn main() {
    if let Ok(case) = std::env::var(LARGE_CASE) {
        return plan_large(&LARGE[case.parse::<usize>().unwrap()]);
    }
    compare_donors();
    compare_layouts();
    header(&["1,000 disks, 10 million chunks", "Classes", "Transfers", "CPU, s", "Peak memory, MiB"]);
    for case in 0..LARGE.len() {
        let child = Command::new(std::env::current_exe().unwrap()).env(LARGE_CASE, case.to_string()).status();
        assert!(child.unwrap().success());
    }
}

fn header(columns: &[&str]) {
    println!("\n| {} |\n|---|{}", columns.join(" | "), "--:|".repeat(columns.len() - 1));
}

/// One subcluster as a rule for donation sees it.
struct Donor {
    chunks: Vec<DiskSet>,
    /// By disk id.
    counts: Vec<u64>,
    disks: std::ops::Range<usize>,
}

impl Donor {
    fn of(inventory: &Inventory, subcluster: usize) -> Self {
        let size = usize::from(inventory.subcluster_size);
        let disks = subcluster * size..(subcluster + 1) * size;
        let held = inventory.classes.iter().filter(|(class, _)| disks.contains(&class.disks[0].0.into()));
        let chunks = held.flat_map(|(class, tally)| std::iter::repeat_n(class.disks.clone(), tally.chunks as usize));
        Self { chunks: chunks.collect(), counts: inventory.disks.iter().map(|disk| disk.chunks).collect(), disks }
    }

    fn skew_without(&self, chunk: &[DiskId]) -> u64 {
        let counts = self.disks.clone().map(|disk| self.counts[disk] - u64::from(chunk.contains(&DiskId(disk as u16))));
        counts.clone().max().unwrap() - counts.min().unwrap()
    }

    fn give(&mut self, chunk: usize) {
        self.chunks.swap_remove(chunk).iter().for_each(|disk| self.counts[usize::from(disk.0)] -= 1);
    }
}

/// Picks the next chunk to give from a shuffled donor.
type Rule = fn(&Donor) -> usize;

fn any(donor: &Donor) -> usize {
    donor.chunks.len() - 1
}

/// M3DB's rule, rescored after every pick.
fn least_skew(donor: &Donor) -> usize {
    (0..donor.chunks.len()).min_by_key(|&chunk| donor.skew_without(&donor.chunks[chunk])).unwrap()
}

/// Donors' worst skew, as a mean and a maximum over pools that differ in a few chunks.
fn compare_donors() {
    header(&[
        "Copies, subcluster size, disks, chunks",
        "Random",
        "Greedy",
        "keelfs",
        "keelfs moves / least",
        "One at a time",
    ]);
    for (copies, size, from, to, chunks) in [
        (3, 6, 6, 12, 400),
        (3, 6, 6, 18, 128),
        (3, 9, 9, 36, 128),
        (4, 8, 8, 24, 128),
        (2, 8, 8, 24, 128),
        (3, 9, 45, 54, 4096),
    ] {
        let mut skews = [const { Vec::new() }; 3];
        let mut ratios = [(0, 0); 2];
        for trial in 0..TRIALS {
            let scenario = Scenario::with_equal_disks(copies, size, chunks + trial, from, to);
            let mut pool = Pool::filled(&scenario).unwrap();
            let before = pool.inventory.clone();
            pool.change(&scenario.steps(), copies).unwrap();
            // Only donations, so that no corrective move flatters the result.
            let mut gifts = plan(&pool.inventory, Round::Exact).transfers;
            gifts.retain(|transfer| usize::from(transfer.to[0].0) >= from);
            pool.carry_out(&gifts);
            let donors =
                || (0..from / usize::from(size)).map(|at| (Donor::of(&before, at), Donor::of(&pool.inventory, at)));
            for (skews, rule) in skews.iter_mut().zip([any as Rule, least_skew]) {
                let donate = |(mut donor, ours): (Donor, Donor)| {
                    fastrand::Rng::with_seed(trial).shuffle(&mut donor.chunks);
                    while donor.chunks.len() > ours.chunks.len() {
                        donor.give(rule(&donor));
                    }
                    donor.skew_without(&[])
                };
                skews.extend(donors().map(donate).max());
            }
            skews[2].extend(donors().map(|(_, ours)| ours.skew_without(&[])).max());
            for (ratio, one_at_a_time) in ratios.iter_mut().zip([false, true]) {
                let outcome = simulate::run(&Scenario { one_at_a_time, ..scenario.clone() }).unwrap();
                *ratio = (ratio.0 + outcome.moves, ratio.1 + outcome.least_moves);
            }
        }
        let mean_and_worst = |skews: Vec<u64>| {
            format!("{:.1} ({})", skews.iter().sum::<u64>() as f64 / TRIALS as f64, skews.iter().max().unwrap())
        };
        let ratios = ratios.map(|(moves, least)| format!("{:.3}", moves as f64 / least as f64)).join(" | ");
        println!("| {copies}, {size}, {from}→{to}, {chunks} | {} | {ratios} |", skews.map(mean_and_worst).join(" | "));
    }
}

fn compare_layouts() {
    header(&[
        "60 disks, 2 copies",
        "A failure involves",
        "Double failures that lose data",
        "Disks that a repair writes to",
        "Moves / least, 48→60",
    ]);
    for (name, groups, size) in [
        ("Flat", None, 0),
        ("Flat, 3 groups", Some(3), 0),
        ("Subclusters of 12, 3 groups", Some(3), 12),
        ("Subclusters of 6, 3 groups", Some(3), 6),
    ] {
        let growing_from = |disks| Scenario { groups, ..Scenario::with_equal_disks(2, size, 100_000, disks, 60) };
        let outcome = simulate::run(&growing_from(48)).unwrap();
        let mut pool = Pool::filled(&growing_from(60)).unwrap();
        let layout = pool.layout();
        pool.inventory.disks[0].standing = Standing::Lost;
        let after = plan(&pool.inventory, Round::None).used_after;
        let written = pool.inventory.disks.iter().zip(after).filter(|(disk, after)| *after > disk.used).count();
        let (involved, loss) = (layout.failure_involves, 100.0 * layout.double_failure_loss);
        let ratio = outcome.moves as f64 / outcome.least_moves as f64;
        println!("| {name} | {involved} disks | {loss:.1}% | {written} | {ratio:.3} |");
    }
}

struct Large {
    name: &'static str,
    copies: u8,
    subcluster_size: u16,
    /// The disks beyond these are new.
    filled: u16,
    leaving: usize,
}

const LARGE: [Large; 7] = [
    Large { name: "Flat, 2 copies, 100 added", copies: 2, subcluster_size: 0, filled: 900, leaving: 0 },
    Large { name: "Flat, 3 copies, 100 added", copies: 3, subcluster_size: 0, filled: 900, leaving: 0 },
    Large { name: "Flat, 3 copies, 100 removed", copies: 3, subcluster_size: 0, filled: 1000, leaving: 100 },
    Large { name: "Flat, 3 copies, 500 added", copies: 3, subcluster_size: 0, filled: 500, leaving: 0 },
    Large { name: "Subclusters of 10, 3 copies, 100 added", copies: 3, subcluster_size: 10, filled: 900, leaving: 0 },
    Large { name: "Subclusters of 10, 3 copies, 500 added", copies: 3, subcluster_size: 10, filled: 500, leaving: 0 },
    Large {
        name: "Subclusters of 10, 3 copies, 100 removed",
        copies: 3,
        subcluster_size: 10,
        filled: 1000,
        leaving: 100,
    },
];

/// Scatters every chunk at random, which makes the most classes, and so the most work.
fn scattered(case: &Large) -> Inventory {
    const CHUNK: u64 = 16 * MIB;
    let mut disks: Vec<_> = (0..1000).map(|id| DiskView::empty(DiskId(id), GroupId(id % 5), 2048 * GIB)).collect();
    arrange(&mut disks, case.subcluster_size, case.copies).unwrap();
    let width = if case.subcluster_size == 0 { case.filled } else { case.subcluster_size };
    let mut random = fastrand::Rng::with_seed(0);
    let scatter = |_| {
        let (first, mut chosen) = (random.u16(..case.filled / width) * width, DiskSet::new());
        while chosen.len() < usize::from(case.copies) {
            let disk = first + random.u16(..width);
            if chosen.iter().all(|other| other.0 % 5 != disk % 5) {
                chosen.push(DiskId(disk));
            }
        }
        chosen.sort_unstable();
        for id in &chosen {
            let disk = &mut disks[usize::from(id.0)];
            (disk.used, disk.room, disk.chunks) = (disk.used + CHUNK, disk.room - CHUNK, disk.chunks + 1);
        }
        (Class { disks: chosen, wanted: case.copies }, Tally { chunks: 1, bytes: CHUNK })
    };
    let mut classes: Vec<_> = (0..10_000_000).map(scatter).collect();
    simulate::merge_classes(&mut classes);
    classes.shrink_to_fit();
    let leaving = &mut disks[1000 - case.leaving..];
    leaving.iter_mut().for_each(|disk| disk.standing = Standing::Leaving);
    let dissolving = leaving.iter().map(|disk| disk.subcluster).collect();
    Inventory { disks, classes, subcluster_size: case.subcluster_size, vacancies: Vec::new(), dissolving }
}

fn plan_large(case: &Large) {
    let inventory = scattered(case);
    // Resets the peak, so that it covers the inventory and the planner but not the scattering.
    std::fs::write("/proc/self/clear_refs", "5").unwrap();
    let cpu_seconds = || number_after("/proc/self/schedstat", "") / 1e9;
    let start = cpu_seconds();
    let plan = plan(&inventory, Round::Exact);
    let (seconds, peak) = (cpu_seconds() - start, number_after("/proc/self/status", "VmHWM:") / 1024.0);
    assert_eq!(plan.obstacles, []);
    println!("| {} | {} | {} | {seconds:.2} | {peak:.0} |", case.name, inventory.classes.len(), plan.transfers.len());
}

fn number_after(path: &str, label: &str) -> f64 {
    let text = std::fs::read_to_string(path).unwrap();
    text.split_once(label).unwrap().1.split_whitespace().next().unwrap().parse().unwrap()
}
