//! A mounted pool, as the commands talk to it.

use super::error::Error;
use crate::daemon::protocol::{Request, Response};
use crate::daemon::{self, client, mounts};
use crate::events::Event;
use crate::ids::Ino;
use crate::report::{
    Change, Deletion, Location, Loss, Restoration, SettingValue, Snapshot, SnapshotList, Status, Verdict,
};
use crate::text::Text;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

pub struct Pool(mounts::Mount);

/// What one kind of response carries.
pub trait Answer: Sized {
    fn within(response: Response) -> Option<Self>;
}

macro_rules! answers {
    ($($type:ty: $pattern:pat => $value:expr,)*) => { $(
        impl Answer for $type {
            fn within(response: Response) -> Option<Self> {
                if let $pattern = response { Some($value) } else { None }
            }
        }
    )* };
}

answers! {
    (): Response::Done => (),
    Status: Response::Status(status) => *status,
    Loss: Response::Loss(loss) => loss,
    Change: Response::Change(change) => change,
    Vec<SettingValue>: Response::Settings(values) => values,
    Location: Response::Location(location) => location,
    Vec<Event>: Response::Events(events) => events,
    Verdict: Response::Verdict(verdict) => verdict,
    Snapshot: Response::Snapshot(snapshot) => snapshot,
    SnapshotList: Response::Snapshots(list) => list,
    Deletion: Response::Deletion(deletion) => deletion,
    Restoration: Response::Restoration(restoration) => restoration,
}

impl Pool {
    /// The pool that is mounted at `path`, or above it.
    pub fn at(path: &Path) -> Result<Pool, Error> {
        Ok(Pool(client::find(path)?))
    }

    /// The same, with the inode that `path` names.
    pub fn with_inode(path: &Path) -> Result<(Pool, Ino), Error> {
        let pool = Pool::at(path)?;
        // Settings must be within reach when the mount is stuck, or closed to this user.
        if pool.0.shows_root && mounts::resolve(path)? == pool.0.mountpoint {
            return Ok((pool, Ino::ROOT));
        }
        let metadata = path.metadata().map_err(daemon::Error::reaching(path))?;
        Ok((pool, Ino(metadata.ino())))
    }

    pub fn name(&self) -> Text {
        self.0.name()
    }

    /// Where the pool's root is, unless this mount shows only a folder.
    pub fn root(&self) -> Option<&Path> {
        self.0.shows_root.then_some(&self.0.mountpoint)
    }

    /// Makes a path from the pool's root absolute, where this mount can.
    pub fn path_to(&self, path: &Text) -> Text {
        let whole = self.root().unwrap_or("".as_ref()).join(path.to_path());
        Text::from_path(whole.components().as_path())
    }

    pub fn ask<T: Answer>(&self, request: Request) -> Result<T, Error> {
        T::within(client::ask(&self.0.mountpoint, &request)?).ok_or_else(|| Error::Misunderstood(self.name()))
    }

    pub fn status(&self) -> Result<Status, Error> {
        self.ask(Request::Status)
    }
}
