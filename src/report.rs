//! What the daemon and the offline commands tell. With `--json`, these are printed as they are.
//!
//! Sizes are bytes, rates are bytes a second, and times are seconds, unless a name says otherwise.

use crate::ids::{DiskId, Ino, SubclusterId};
use crate::settings::Mode;
use crate::text::Text;
use serde::{Deserialize, Serialize};

macro_rules! reports {
    ($($item:item)*) => { $(#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)] $item)* };
}

macro_rules! words {
    ($($item:item)*) => { $(
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[derive(strum::Display, strum::EnumString)]
        #[serde(rename_all = "lowercase")]
        #[strum(serialize_all = "lowercase", ascii_case_insensitive)]
        $item
    )* };
}

words! {
    pub enum Health {
        #[default]
        Healthy,
        /// Everything can be read, but a disk is out or failing, or copies are lacking.
        Degraded,
        /// Something cannot be read.
        Damaged,
    }

    pub enum DiskState {
        #[default]
        Healthy,
        Leaving,
        Offline,
        Missing,
        Hung,
        Damaged,
        /// In use, but it keeps spoiling data.
        Failing,
    }

    /// What `disk mark` sets: whether chunks are forced off a disk or onto it, whatever its usage.
    pub enum Direction {
        #[default]
        Normal,
        Source,
        Destination,
    }

    /// Background work, most urgent first.
    pub enum WorkKind {
        /// Making copies agree after a crash, or catching up a disk that came back.
        Recovery,
        Repair,
        Removal,
        #[default]
        Rebalance,
        /// Freeing what deleted snapshots held, and merging the files that snapshots have scattered.
 Cleanup,
 Scrub,
    }

    /// What took a snapshot.
    pub enum Maker {
        #[default]
        Person,
        Schedule,
        /// A restore, so that it can be undone.
        Restore,
    }

    /// How reads and writes reach the disks.
    pub enum IoMode {
        #[default]
        Uring,
        Sync,
    }
}

/// Upper bounds of the latency buckets in [`Traffic`] are `1 << n` microseconds, for `n` below this. The last is open.
pub const LATENCY_BUCKETS: usize = 26;

reports! {
    pub struct Status {
        /// The pool's UUID.
        pub pool: String,
        pub health: Health,
        pub read_only: bool,
        pub io: IoMode,
        /// Copies that the root directory asks for.
        pub copies: u8,
        pub chunk_size: u64,
        pub subcluster_size: u16,
        /// As `df` shows them: bytes of files, each counted once.
        pub size: u64,
        pub available: u64,
        pub files: u64,
        pub chunks: u64,
        /// Chunks with fewer copies at hand than they ask for, but at least one.
        pub chunks_at_risk: u64,
        /// Chunks with no copy at hand.
        pub chunks_unavailable: u64,
        /// Chunks with copies in more than one subcluster.
        pub chunks_spanning: u64,
        /// Blocks that a crash left with no checksum to compare with, since this mount.
        pub blocks_unverified: u64,
        /// Blocks rewritten from a good copy, since this mount.
        pub blocks_healed: u64,
        /// A daemon from before snapshots leaves these three out.
        #[serde(default)]
        pub snapshots: u64,
        #[serde(default)]
        pub snapshots_doubtful: u64,
        /// Data that only snapshots keep, counted once.
        #[serde(default)]
        pub snapshot_bytes: u64,
        /// Written, and not yet on the disks.
        pub dirty: u64,
        /// Files with ranges that no copy can supply.
        pub damaged_files: Files,
        pub disks: Vec<DiskStatus>,
        pub mode: Mode,
        pub paused: bool,
        /// Under way or waiting. Empty when there is nothing to do.
        pub work: Vec<Work>,
        /// Bytes that background work has copied, since this mount.
        pub moved: u64,
        /// Age of the data that was verified longest ago, as of the last scrub.
        pub scrub_age: u64,
        /// Requests from applications, since this mount.
        pub traffic: Traffic,
        /// Things to know, most serious first. One sentence each.
        pub notes: Vec<String>,
        /// The command to run next, if one is needed.
        pub next: Option<String>,
    }

    pub struct DiskStatus {
        pub id: DiskId,
        pub path: Text,
        pub state: DiskState,
        /// Its isolation group, unless it is a group of its own.
        pub group: Option<Text>,
        pub subcluster: SubclusterId,
        pub mark: Direction,
        /// Whether it holds a replica of the metadata.
        pub metadata: bool,
        /// Usage is `used` over `size`, other files included.
        pub size: u64,
        pub used: u64,
        /// Copies of chunks on it, and their bytes.
        pub chunks: u64,
        pub chunk_bytes: u64,
        /// Since the last `disk clear`.
        pub io_errors: u64,
        pub checksum_errors: u64,
        pub foreground: Traffic,
        pub background: Traffic,
    }

    /// Counters that only rise during a mount.
    pub struct Traffic {
        pub reads: u64,
        pub writes: u64,
        pub read_bytes: u64,
        pub written_bytes: u64,
        /// Reads and writes by latency; see [`LATENCY_BUCKETS`].
        pub latency: Vec<u64>,
        pub latency_sum_micros: u64,
    }

    pub struct Work {
        pub kind: WorkKind,
        /// `done` never passes `total`. Both are 0 where the work has no size.
        pub done: u64,
        pub total: u64,
        pub rate: u64,
        pub eta: Option<u64>,
        /// Why it cannot go on without the operator, and what to do.
        pub stuck: Option<String>,
    }

    /// Paths from the pool's root. `paths` holds the first thousand of `count`.
    pub struct Files {
        pub count: u64,
        pub paths: Vec<Text>,
    }

    /// What a change to the disks sets in motion, or would.
    pub struct Change {
        pub dry_run: bool,
        pub disks: Vec<DiskChange>,
        pub bytes_to_move: u64,
        pub estimated_seconds: u64,
        pub notes: Vec<String>,
    }

    pub struct DiskChange {
        pub id: DiskId,
        pub path: Text,
        /// Whether the change takes it out of the pool. It is safe to unplug once `status` no longer lists it.
        pub leaving: bool,
        pub size: u64,
        pub used_before: u64,
        pub used_after: u64,
    }

    /// What one disk's death would cost.
    pub struct Loss {
        pub disk: Text,
        /// Chunks whose last copy at hand is there.
        pub chunks_lost: u64,
        pub bytes_lost: u64,
        pub files: Files,
        /// Bytes that would have to be copied again.
        pub bytes_to_repair: u64,
        pub metadata_replicas_left: u64,
    }

    pub struct SettingValue {
        pub key: String,
        pub value: String,
        pub default: String,
        pub meaning: String,
        /// Only from `set`, for a setting that moves data.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        pub cost: Option<Cost>,
    }

    /// What a new value sets in motion, or would.
    pub struct Cost {
        /// Files whose number of copies changes.
        pub files: u64,
        pub bytes_to_copy: u64,
        pub bytes_freed: u64,
        pub estimated_seconds: u64,
        /// Not every file was counted, so the figures are the least that it costs.
        pub partial: bool,
        pub notes: Vec<String>,
    }

    pub struct Location {
        pub ino: Ino,
        pub size: u64,
        pub copies: u8,
        /// A tiny file lives in the metadata, and `chunks` then names the replicas.
        pub in_metadata: bool,
        /// Whether its one chunk is shared with other small files.
        pub packed: bool,
        pub chunks: Vec<ChunkLocation>,
    }

    pub struct ChunkLocation {
        pub index: u64,
        /// Where in the file it starts.
        pub offset: u64,
        pub bytes: u64,
        /// A clone uses it too.
        pub shared: bool,
        pub disks: Vec<Text>,
        /// The chunk file on each of `disks`.
        pub files: Vec<Text>,
    }

    /// In the reports on snapshots, the daemon gives paths from the pool's root, and the command makes them absolute.
    pub struct Snapshot {
        pub name: Text,
        pub path: Text,
        /// Since 1970.
        pub time: u64,
        pub made_by: Maker,
        /// Metadata was lost since it was taken.
        pub doubtful: bool,
    }

    pub struct SnapshotList {
        /// Oldest first.
        pub snapshots: Vec<Snapshot>,
        pub folder: Text,
        /// Data that only snapshots keep, counted once.
        pub bytes_held: u64,
        /// Deleted snapshots have yet to give all their space back.
        pub freeing: bool,
    }

    /// What `snapshot delete` did, or would.
    pub struct Deletion {
        pub dry_run: bool,
        pub names: Vec<Text>,
        /// Only a dry run counts.
        pub bytes_freed: Option<u64>,
    }

    /// What `snapshot restore` did, or would.
    pub struct Restoration {
        pub dry_run: bool,
        pub snapshot: Text,
        pub path: Text,
        /// Names that were put back, and names that were taken away.
        pub restored: u64,
        pub removed: u64,
        /// The size of the files that were put back.
        pub bytes: u64,
        /// The snapshot that was taken first.
        pub undo: Option<Text>,
        /// The path, or the first folder on the way, if it was not there before. Deleting it undoes the restore.
        pub created: Option<Text>,
    }

    /// The outcome of `scrub` and `check`.
    pub struct Verdict {
        pub chunks: u64,
        /// Over all copies.
        pub bytes: u64,
        /// Blocks that were bad on some copy and good on another.
        pub blocks_bad: u64,
        /// Whether those, and `faults`, were mended.
        pub mended: bool,
        /// Beyond repair.
        pub damaged_files: Files,
        /// Anything else that is wrong: a missing disk, a bad metadata replica. One sentence each.
        pub faults: Vec<String>,
    }

    pub struct Extraction {
        pub files: u64,
        pub bytes: u64,
        /// Copied with holes where data is lost.
        pub incomplete: Files,
        /// Left out because the destination would not take them. A directory ends in a slash.
        pub skipped: Files,
        /// No metadata survived, so files are named by inode number.
        pub by_inode: bool,
        /// The snapshots that were not copied.
        pub snapshots: Vec<Text>,
        pub notes: Vec<String>,
    }
}

impl Files {
    pub const MOST_PATHS: usize = 1000;

    pub fn push(&mut self, path: Text) {
        self.count += 1;
        if self.paths.len() < Self::MOST_PATHS {
            self.paths.push(path);
        }
    }
}

impl Traffic {
    pub fn record(&mut self, write: bool, bytes: usize, latency: std::time::Duration) {
        let (count, total) = match write {
            true => (&mut self.writes, &mut self.written_bytes),
            false => (&mut self.reads, &mut self.read_bytes),
        };
        *count += 1;
        *total += bytes as u64;
        let micros = latency.as_micros() as u64;
        self.latency.resize(LATENCY_BUCKETS, 0);
        self.latency[(micros.next_power_of_two().ilog2() as usize).min(LATENCY_BUCKETS - 1)] += 1;
        self.latency_sum_micros += micros;
    }
}
