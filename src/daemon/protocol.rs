//! The messages on the control socket: one request and one response, each a line of JSON.

use crate::admin::Candidate;
use crate::events::Event;
use crate::ids::Ino;
use crate::report::{
    Change, Deletion, Direction, Location, Loss, Restoration, SettingValue, Snapshot, SnapshotList, Status, Verdict,
};
use crate::text::Text;
use serde::{Deserialize, Serialize};

/// Paths are absolute, with links resolved where the path exists.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Request {
    Status,
    IfLost {
        disk: Text,
    },
    Add {
        disks: Vec<Candidate>,
        size: Option<u64>,
        dry_run: bool,
    },
    Remove {
        disks: Vec<Text>,
        force: bool,
        dry_run: bool,
    },
    Replace {
        old: Text,
        new: Candidate,
        size: Option<u64>,
        force: bool,
        dry_run: bool,
    },
    Mark {
        disk: Text,
        mark: Direction,
    },
    Offline {
        disk: Text,
    },
    Online {
        disk: Text,
    },
    Clear {
        disk: Text,
    },
    Group {
        disk: Text,
        group: Text,
    },
    Pause,
    Resume,
    Rebalance {
        dry_run: bool,
    },
    /// `ino` is the file or directory that was named. Only `copies` applies below the root.
    Set {
        ino: Ino,
        values: Vec<(String, String)>,
    },
    /// A dry run of `Set`. It is no flag there, which an older daemon would ignore.
    TrySet {
        ino: Ino,
        values: Vec<(String, String)>,
    },
    Get {
        ino: Ino,
        key: Option<String>,
    },
    Locate {
        ino: Ino,
    },
    CreateSnapshot {
        name: Option<Text>,
    },
    ListSnapshots,
    DeleteSnapshots {
        names: Vec<Text>,
        dry_run: bool,
    },
    /// `path` is from the pool's root, and empty for the whole pool.
    Restore {
        name: Text,
        path: Text,
        dry_run: bool,
    },
    /// The events after this number. With `wait`, the answer comes once there is one, or after a few seconds.
    Events {
        after: u64,
        wait: bool,
    },
    /// Answered when the scrub ends. `Status` shows its progress meanwhile.
    Scrub,
    /// Answered once everything written so far is durable.
    Sync,
    /// The mount's flags are about to change, or have changed.
    Remount {
        writable: bool,
    },
    /// Answered once the pool is unmounted and everything is durable, just before the daemon exits.
    Unmount,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Response {
    Done,
    Status(Box<Status>),
    Loss(Loss),
    /// Answers `Add`, `Remove`, `Replace` and `Rebalance`.
    Change(Change),
    /// Answers `Get`, and `Set` with the new values.
    Settings(Vec<SettingValue>),
    Location(Location),
    Verdict(Verdict),
    Events(Vec<Event>),
    Snapshot(Snapshot),
    Snapshots(SnapshotList),
    Deletion(Deletion),
    Restoration(Restoration),
    /// Names the thing, the cause and the next step.
    Refused(String),
}
