//! The `snapshot` commands.

use super::Error;
use crate::ids::{Epoch, Ino};
use crate::meta::{self, Origin};
use crate::pool::Pool;
use crate::report::{Deletion, Maker, Restoration, Snapshot, SnapshotList};
use crate::snapshots::Snapshots;
use crate::text::Text;
use bytes::Bytes;
use std::collections::BTreeSet;
use std::sync::Arc;

pub struct SnapshotControl {
    pool: Arc<Pool>,
    snapshots: Arc<Snapshots>,
}

impl SnapshotControl {
    pub fn new(pool: Arc<Pool>, snapshots: Arc<Snapshots>) -> SnapshotControl {
        SnapshotControl { pool, snapshots }
    }

    pub async fn create(&self, name: Option<&Text>) -> Result<Snapshot, Error> {
        let folder = self.folder().await?;
        let snapshot = self.snapshots.create(name.map(Text::to_bytes).as_deref(), Origin::Person).await?;
        Ok(describe(&snapshot, folder))
    }

    pub async fn list(&self) -> Result<SnapshotList, Error> {
        let (folder, all) = (self.folder().await?, &self.pool.files.snapshots);
        Ok(SnapshotList {
            snapshots: all.list().iter().map(|snapshot| describe(snapshot, folder)).collect(),
            folder: Text::from_path(folder),
            bytes_held: all.held(),
            freeing: all.is_freeing(),
        })
    }

    pub async fn delete(&self, mut names: Vec<Text>, dry_run: bool) -> Result<Deletion, Error> {
        let mut seen = BTreeSet::new();
        names.retain(|name| seen.insert(name.clone()));
        let raw: Vec<Bytes> = names.iter().map(|name| name.to_bytes().into()).collect();
        // Counting reads all that the snapshots saved, which a real deletion must not wait for.
        let bytes_freed = match dry_run {
            true => Some(self.snapshots.would_free(&raw).await?),
            false => self.snapshots.delete(&raw).await.map(|()| None)?,
        };
        Ok(Deletion { dry_run, names, bytes_freed })
    }

    /// `path` is from the pool's root. It may lead through the snapshot's own folder.
    pub async fn restore(&self, name: Text, path: &Text, dry_run: bool) -> Result<Restoration, Error> {
        let (folder, raw_name, raw_path) = (self.folder().await?, name.to_bytes(), path.to_bytes());
        let steps: Vec<_> = raw_path.split(|byte| *byte == b'/').filter(|step| !step.is_empty()).collect();
        let steps = match &steps[..] {
            [first, second, rest @ ..] if *first == folder.as_bytes() && *second == raw_name => rest,
            [first, ..] if *first == folder.as_bytes() => {
                return Err(Error::OtherSnapshot { path: path.clone(), name });
            }
            all => all,
        };
        let owned: Vec<_> = steps.iter().map(|step| Bytes::copy_from_slice(step)).collect();
        let outcome = self.snapshots.restore(&raw_name, &owned, dry_run).await?;
        let created = match &outcome.undo {
            Some(undo) => self.first_absent(undo.number, steps).await,
            None => None,
        };
        Ok(Restoration {
            dry_run,
            snapshot: name,
            path: Text::from_bytes(&steps.join(&b'/')),
            restored: outcome.restored,
            removed: outcome.removed,
            bytes: outcome.bytes,
            undo: outcome.undo.map(|undo| Text::from_bytes(&undo.name)),
            created,
        })
    }

    /// The shortest start of a path that a snapshot is known not to have.
    async fn first_absent(&self, snapshot: Epoch, steps: &[&[u8]]) -> Option<Text> {
        let mut ino = Ino::ROOT.in_snapshot(snapshot);
        for (depth, step) in steps.iter().enumerate() {
            match self.pool.files.tree.entry(ino, step).await.ok()? {
                Some(entry) => ino = entry.ino,
                None => return Some(Text::from_bytes(&steps[..=depth].join(&b'/'))),
            }
        }
        None
    }

    async fn folder(&self) -> Result<&'static str, Error> {
        Ok(self.pool.files.tree.snapshot_folder().await?)
    }
}

fn describe(snapshot: &meta::Snapshot, folder: &str) -> Snapshot {
    Snapshot {
        name: Text::from_bytes(&snapshot.name),
        path: Text::from_bytes(&[folder.as_bytes(), b"/", &snapshot.name].concat()),
        time: snapshot.taken.seconds.try_into().unwrap_or(0),
        made_by: match snapshot.origin {
            Origin::Person => Maker::Person,
            Origin::Schedule => Maker::Schedule,
            Origin::Restore => Maker::Restore,
        },
        doubtful: snapshot.is_doubtful,
    }
}
