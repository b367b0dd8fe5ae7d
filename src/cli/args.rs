//! The commands and their arguments. The help, the man pages and the completions all come from here.

use super::events::Events;
use super::mount::Mount;
use super::record::Record;
use super::simulate::Simulate;
use crate::ids::MAX_COPIES;
use crate::report::Direction;
use crate::units::{DAY, parse_duration, parse_size};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Args, Parser, Subcommand, value_parser};
use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

/// The end of a command's help.
macro_rules! examples {
    ($($line:literal),+) => { concat!("Examples:" $(, "\n  keelfs ", $line)+) };
}

/// Pools mounted disks into one striped, checksummed, self-balancing filesystem
///
/// DISK is a directory on a mounted filesystem. SOURCE is DISK[:DISK...]; any one member names the pool. POOL is the
/// mountpoint.
#[derive(Parser)]
#[command(name = "keelfs", version, max_term_width = 100)]
#[command(after_help = examples!("create /mnt/d1 /mnt/d2 /mnt/d3", "mount /mnt/d1 /pool", "status /pool"))]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    /// Print the report as JSON
    #[arg(long, global = true, display_order = 100)]
    pub json: bool,
}

#[derive(Subcommand)]
pub enum Command {
    /// Make a pool of some disks
    #[command(after_help = examples!("create /mnt/d1 /mnt/d2 /mnt/d3", "create --size 2G a@left b@left c@right"))]
    Create(Create),
    /// Mount a pool, and return once it serves
    #[command(after_help = examples!("mount /mnt/d1 /pool", "mount -f -o ro,degraded /mnt/d1:/mnt/d2 /pool"))]
    Mount(Mount),
    /// Unmount a pool, and return once all is durable and the daemon is gone
    #[command(alias = "umount", after_help = examples!("unmount /pool"))]
    Unmount(At),
    /// Return once everything written so far is durable, on any kernel and for any user
    #[command(after_help = examples!("sync /pool"))]
    Sync(At),
    /// Show health, space, disks, work under way, and the next step
    #[command(after_help = examples!("status /pool", "status /pool --check", "status /pool --if-lost /mnt/d2"))]
    Status {
        #[command(flatten)]
        at: At,
        /// Exit non-zero unless the pool is healthy
        #[arg(long)]
        check: bool,
        /// Show instead what this disk's death would cost
        #[arg(long, value_name = "DISK", conflicts_with = "check")]
        if_lost: Option<PathBuf>,
    },
    /// Show what has happened to the pool, oldest first, across mounts
    #[command(after_help = examples!("events /pool --since 7d", "events /pool --follow --since 0 --json"))]
    Events(Events),
    /// Add, remove, replace and maintain disks
    #[command(subcommand, after_help = examples!("disk add /pool /mnt/d4 --wait", "disk offline /pool /mnt/d2"))]
    Disk(DiskCommand),
    /// Take, list, delete and restore read-only views of the whole pool
    ///
    /// Each is at POOL/.snapshots/NAME, a folder that can be entered but is not listed. The settings snapshot.hourly,
    /// snapshot.daily, snapshot.weekly and snapshot.monthly take them on a schedule.
    #[command(subcommand, after_help = examples!("snapshot create /pool monday", "snapshot restore /pool monday photos"))]
    Snapshot(SnapshotCommand),
    /// Stop all background work
    #[command(after_help = examples!("pause /pool"))]
    Pause(At),
    /// Restart background work
    #[command(after_help = examples!("resume /pool"))]
    Resume(At),
    /// Start levelling the disks now
    #[command(after_help = examples!("rebalance /pool --dry-run", "rebalance /pool --wait"))]
    Rebalance {
        #[command(flatten)]
        at: At,
        #[command(flatten)]
        manner: Manner,
    },
    /// Wait until no repair, removal, rebalance or cleanup is left; fail if it is stuck
    #[command(after_help = examples!("wait /pool && echo level"))]
    Wait(At),
    /// Change settings, at once and for good
    #[command(after_help = examples!("set /pool rebalance.mode=fast cache.write=1G", "set /pool/films copies=1 --dry-run"))]
    Set {
        /// The mountpoint or, for `copies`, any path inside the pool
        pool: PathBuf,
        /// The new values; `get` lists the keys
        #[arg(required = true, value_name = "KEY=VALUE", value_parser = parse_assignment)]
        values: Vec<(String, String)>,
        /// Print the space, time and risk, and change nothing
        #[arg(long)]
        dry_run: bool,
    },
    /// Show settings, with their defaults and meanings
    #[command(after_help = examples!("get /pool", "get /pool/films copies"))]
    Get {
        /// The mountpoint or, for `copies`, any path inside the pool
        pool: PathBuf,
        /// Show only this setting
        key: Option<String>,
    },
    /// Show which disks hold which chunks of a file
    #[command(after_help = examples!("locate /pool/big.iso"))]
    Locate {
        /// A file in a mounted pool
        file: PathBuf,
    },
    /// Verify and heal everything now; fail if any file is beyond repair
    #[command(after_help = examples!("scrub /pool"))]
    Scrub(At),
    /// Verify a pool that is not mounted
    #[command(after_help = examples!("check /mnt/d1", "check --repair /mnt/d1"))]
    Check {
        #[command(flatten)]
        source: Source,
        /// Mend what can be mended; without this, nothing is changed
        #[arg(long)]
        repair: bool,
    },
    /// Copy the files out of whatever disks survive, without mounting
    #[command(after_help = examples!("extract /mnt/d1:/mnt/d3 /srv/rescued", "extract /mnt/d1 /srv/old --snapshot monday"))]
    Extract {
        #[command(flatten)]
        source: Source,
        /// Where to put the files
        dir: PathBuf,
        /// Copy out this snapshot, and not the present files
        #[arg(long, value_name = "NAME")]
        snapshot: Option<OsString>,
    },
    /// Watch each disk's usage, throughput and latency; q quits
    #[command(after_help = examples!("top /pool", "top /pool --interval 5s"))]
    Top {
        #[command(flatten)]
        at: At,
        /// Time between updates
        #[arg(long, default_value = "1s", value_parser = parse_interval)]
        interval: Duration,
    },
    /// Print metrics as Prometheus text
    #[command(after_help = examples!("metrics /pool > keelfs.tmp && mv keelfs.tmp keelfs.prom"))]
    Metrics(At),
    /// Chart a pool while a command runs, or until Ctrl-C
    #[command(after_help = examples!(
        "record /pool --out grow.html -- keelfs disk add /pool /mnt/d4 --wait",
        "record /pool --csv night.csv --interval 10s"
    ))]
    Record(Record),
    /// Run the planner on imagined disks
    #[command(after_help = examples!(
        "simulate --from 4x8TB --to 4x8TB,2x16TB",
        "simulate --from 4x8TB --remove 1 --to 3x8TB,20TB",
        "simulate --from 6x1T --to 18x1T --copies 3 --groups 3 --subcluster-size 6 --chunks 128"
    ))]
    Simulate(Simulate),
    /// Write the man pages and shell completions, for packaging
    #[command(hide = true, after_help = examples!("manual /usr/local/share"))]
    Manual {
        /// The data directory to write under
        dir: PathBuf,
    },
}

#[derive(Subcommand)]
pub enum DiskCommand {
    /// Add disks, and move old chunks to them until all are level
    #[command(after_help = examples!("disk add /pool /mnt/d4 --wait", "disk add /pool /mnt/d5@shelf2 --dry-run"))]
    Add {
        #[command(flatten)]
        at: At,
        /// The new disks; DISK@GROUP names an isolation group
        #[arg(required = true, value_name = "DISK")]
        disks: Vec<PathBuf>,
        #[command(flatten)]
        cap: Cap,
        #[command(flatten)]
        manner: Manner,
    },
    /// Empty disks and take them out of the pool
    ///
    /// The pool's files there are deleted, not erased: erase a drive before you sell or return it.
    #[command(after_help = examples!("disk remove /pool /mnt/d1 --wait"))]
    Remove {
        #[command(flatten)]
        at: At,
        /// The disks, which may be dead or missing
        #[arg(required = true, value_name = "DISK")]
        disks: Vec<PathBuf>,
        /// Go ahead even if that gives up the only copy of something
        #[arg(long)]
        force: bool,
        #[command(flatten)]
        manner: Manner,
    },
    /// Copy one disk's chunks straight to a new one, and take the old one out
    ///
    /// The pool's files on the old one are deleted, not erased: erase the drive before you sell or return it.
    #[command(after_help = examples!("disk replace /pool /mnt/d1 /mnt/d5 --wait"))]
    Replace {
        #[command(flatten)]
        at: At,
        /// The disk to take out, which may be dead or missing
        old: PathBuf,
        /// The disk to put in; DISK@GROUP names an isolation group
        new: PathBuf,
        #[command(flatten)]
        cap: Cap,
        /// Go ahead even if that gives up the only copy of something
        #[arg(long)]
        force: bool,
        #[command(flatten)]
        manner: Manner,
    },
    /// Force chunks off a disk or onto it
    #[command(after_help = examples!("disk mark /pool /mnt/d2 source", "disk mark /pool /mnt/d2 normal"))]
    Mark {
        #[command(flatten)]
        member: Member,
        /// `normal` also cancels a removal
        #[arg(value_parser = PossibleValuesParser::new(["source", "destination", "normal"])
            .try_map(|word| word.parse::<Direction>()))]
        mark: Direction,
    },
    /// Let go of a disk for maintenance, without starting a repair
    #[command(after_help = examples!("disk offline /pool /mnt/d2"))]
    Offline(Member),
    /// Take a disk back, and catch it up
    #[command(after_help = examples!("disk online /pool /mnt/d2"))]
    Online(Member),
    /// Forget a disk's errors, and take it back if they made it damaged
    #[command(after_help = examples!("disk clear /pool /mnt/d2"))]
    Clear(Member),
    /// Move a disk to another isolation group
    #[command(after_help = examples!("disk group /pool /mnt/d2 shelf2"))]
    Group {
        #[command(flatten)]
        member: Member,
        /// The group's name; no two copies of a chunk share a group
        group: OsString,
    },
}

#[derive(Subcommand)]
pub enum SnapshotCommand {
    /// Capture the pool as it is, and return once that is durable
    #[command(after_help = examples!("snapshot create /pool", "snapshot create /pool before-upgrade"))]
    Create {
        #[command(flatten)]
        at: At,
        /// What to call it; by default, the present time in UTC
        name: Option<OsString>,
    },
    /// Show the snapshots, oldest first, and the space that they hold
    #[command(after_help = examples!("snapshot list /pool"))]
    List(At),
    /// Delete snapshots; their space comes back in the background
    #[command(after_help = examples!("snapshot delete /pool monday tuesday --dry-run", "snapshot delete /pool monday"))]
    Delete {
        #[command(flatten)]
        at: At,
        /// The snapshots; if one is unknown, none is deleted
        #[arg(required = true, value_name = "NAME")]
        names: Vec<OsString>,
        /// Print the space that would come back, and change nothing
        #[arg(long)]
        dry_run: bool,
    },
    /// Make the pool, or one path in it, as it was in a snapshot
    ///
    /// What was made there since is removed. Another snapshot is taken first, so that the restore can be undone.
    #[command(after_help = examples!("snapshot restore /pool monday /pool/photos", "snapshot restore /pool monday --dry-run"))]
    Restore {
        #[command(flatten)]
        at: At,
        /// The snapshot
        name: OsString,
        /// Absolute; or from the current directory if that is in the pool, and else from the pool's root
        path: Option<PathBuf>,
        /// Print how much would change, and change nothing
        #[arg(long)]
        dry_run: bool,
    },
}

#[derive(Args)]
pub struct Create {
    /// The disks; DISK@GROUP names an isolation group
    #[arg(required = true, value_name = "DISK")]
    pub disks: Vec<PathBuf>,
    /// Copies of each chunk; with 1, a dead disk damages every large file
    #[arg(long, value_name = "N", default_value_t = 2, value_parser = value_parser!(u8).range(1..=MAX_COPIES.into()))]
    pub copies: u8,
    /// The size of the pieces that files are striped in
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    pub chunk_size: Option<u64>,
    #[command(flatten)]
    pub cap: Cap,
    /// Keep all copies of a chunk within a set of this many disks; 0 is a flat pool
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub subcluster_size: u16,
}

#[derive(Args)]
pub struct At {
    /// The pool's mountpoint
    pub pool: PathBuf,
}

#[derive(Args)]
pub struct Member {
    #[command(flatten)]
    pub at: At,
    /// One of its disks
    pub disk: PathBuf,
}

#[derive(Args)]
pub struct Source {
    /// DISK[:DISK...]; any one member names the pool
    #[arg(value_name = "SOURCE")]
    pub disks: PathBuf,
}

#[derive(Args)]
pub struct Cap {
    /// Use at most this much of each new disk, such as 500G; needed on the root filesystem, or on a shared one
    #[arg(long, value_parser = parse_size)]
    pub size: Option<u64>,
}

#[derive(Args, Clone, Copy)]
pub struct Manner {
    /// Show progress until the work is done; Ctrl-C stops the watching, not the work
    #[arg(long)]
    pub wait: bool,
    /// Print the plan and change nothing
    #[arg(long)]
    pub dry_run: bool,
}

fn parse_assignment(text: &str) -> Result<(String, String), &'static str> {
    let (key, value) = text.split_once('=').ok_or("write KEY=VALUE; `keelfs get POOL` lists the keys")?;
    Ok((key.into(), value.into()))
}

pub fn parse_interval(text: &str) -> Result<Duration, String> {
    let interval = parse_duration(text).map_err(|error| error.to_string())?;
    let allowed = Duration::from_millis(10)..=Duration::from_secs(DAY);
    allowed.contains(&interval).then_some(interval).ok_or_else(|| "it takes a duration from 10ms to 1d".into())
}

#[cfg(test)]
mod tests {
    use super::*;
    use clap::CommandFactory;

    fn check_examples(command: &clap::Command) {
        let help = command.get_after_help().unwrap_or_else(|| panic!("{command} has no example")).to_string();
        for example in help.lines().skip(1) {
            let words: Vec<_> = example.split_whitespace().take_while(|word| !["&&", ">"].contains(word)).collect();
            assert!(words.contains(&command.get_name()), "{example}");
            assert_eq!(Cli::try_parse_from(words).err().map(|error| error.to_string()), None, "{example}");
        }
        command.get_subcommands().for_each(check_examples);
    }

    #[test]
    fn every_command_has_examples_that_parse() {
        check_examples(&Cli::command());
    }
}
