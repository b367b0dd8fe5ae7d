//! Bringing disks into use, at the mount or later, unless that would not be safe.

use super::clocks;
use super::context::{BEHIND, Context};

use crate::disk::{self, Condition, DiscoveryError, Fault, Found, Member, Members, Outcome, Shared};
use crate::events::{Event, Kind, Level};
use crate::ids::{DiskId, Ino};
use crate::io::{Host, Workers};
use crate::meta::{Expected, INODES, Meta};
use crate::plan::{self, CopyState, Risk};
use std::path::PathBuf;
use std::sync::Arc;

#[derive(Clone, Copy, Debug, Default)]
pub struct Access {
    pub read_only: bool,
    /// Serves what is there, even if that may be old or incomplete.
    pub degraded: bool,
}

#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    #[error(transparent)]
    Discovery(#[from] DiscoveryError),
    #[error(
        "missing: {0}. This host cannot confirm that the disks at hand are the latest; mount what is missing, or use \
         `-o degraded` to go on with what is there"
    )]
    Unconfirmed(String),
    #[error(
        "missing: {missing}. {chunks} chunks have no other copy; mount what is missing, or use `-o degraded` to serve \
         what survives"
    )]
    OnlyCopy { missing: String, chunks: u64 },
    #[error(
        "none of the metadata replicas ({disks}) can be read: {cause}; mount one of those disks, or save the files' \
         contents with `keelfs extract`"
    )]
    NoMetadata { disks: String, cause: Fault },
    #[error("the pool's disks cannot be written: {0}; make room or mend them, or mount with `-o ro`")]
    Unwritable(Fault),
}

impl OpenError {
    pub fn no_metadata(members: &Members, cause: Fault) -> OpenError {
        OpenError::NoMetadata { disks: name_all(members, members.roster().replicas.iter().copied()), cause }
    }
}

fn name_all(members: &Members, disks: impl Iterator<Item = DiskId>) -> String {
    disks.map(|disk| members.disk(disk).path().to_string()).collect::<Vec<_>>().join(", ")
}

/// Finds the pool and recovers its metadata. Nothing is written unless it opens.
pub async fn open(
    workers: Arc<Workers>,
    host: Arc<dyn Host>,
    source: &[PathBuf],
    access: Access,
) -> Result<Arc<Context>, OpenError> {
    let shared = Shared::new(workers, access.read_only);
    let one_half = access.degraded && access.read_only;
    let mut gathering = disk::gather(&shared, &host, source, one_half).await?;
    clocks::require_one_history(&shared.workers, &mut gathering, source, one_half).await?;
    let found = clocks::Readings::of(&gathering);
    let (missing, confirmed): (Vec<_>, _) =
        (gathering.missing().map(|member| member.id).collect(), gathering.confirmed);
    let members = Members::assemble(shared, host, gathering).await;
    let names = name_all(&members, missing.iter().copied());
    if !missing.is_empty() && !confirmed && !access.degraded {
        return Err(OpenError::Unconfirmed(names));
    }
    let no_metadata = |cause| OpenError::no_metadata(&members, cause);
    let expected = Expected { is_forced: access.degraded, ..found.expected() };
    let meta = Meta::open(members.clone(), &expected).await.map_err(no_metadata)?;
    // The commits that the replicas at hand lack may be on one that is missing.
    let lacks_replica = members.roster().replicas.iter().any(|disk| missing.contains(disk));
    if meta.lost().has_frames() && lacks_replica && !access.degraded {
        return Err(OpenError::Unconfirmed(names));
    }
    let state = |disk| if missing.contains(&disk) { CopyState::Unreadable } else { CopyState::Readable };
    // A chunk with no copy at all was given up, and no disk would bring it back.
    let is_out_of_reach = |disks: &[DiskId]| !disks.is_empty() && plan::risk(disks, 1, state) == Risk::Lost;
    // A folder that was given one copy must not keep the rest of the pool from mounting.
    let root = INODES.get(&meta, Ino::ROOT).await.ok().flatten();
    let least_copies = if root.is_some_and(|root| root.copies > 1) { 2 } else { 1 };
    let chunks = meta
        .census()
        .iter()
        .filter(|(class, _)| class.wanted >= least_copies && is_out_of_reach(&class.disks))
        .map(|(_, tally)| tally.chunks)
        .sum();
    if chunks > 0 && !access.degraded {
        return Err(OpenError::OnlyCopy { missing: names, chunks });
    }
    if !missing.is_empty() {
        members.shared.events.record(Event::error(Kind::Pool, format!("the pool is degraded; missing: {names}")));
    }
    let behind = found.behind(&members, &meta).await.map_err(no_metadata)?;
    // Every replica that could be used is an older image, so what came after may be only in one that could not.
    let in_use = meta.replicas();
    if in_use.len() < members.roster().replicas.len() && in_use.iter().all(|(disk, _)| behind.contains(disk)) {
        meta.note_lost_frames();
    }
    behind.iter().for_each(|disk| members.disk(*disk).record(Level::Warning, Kind::Disk, BEHIND));
    members.amend_before_session(|roster| {
        for member in &mut roster.members {
            member.behind |= behind.contains(&member.id);
            member.unswept |= member.behind;
            if members.disk(member.id).condition() == Condition::Absent && member.left_at.is_none() {
                (member.left_at, member.left_clean) = (Some(meta.durable_frame()), roster.clean);
            }
        }
    });
    if !access.read_only {
        members.begin_session().await.map_err(OpenError::Unwritable)?;
        meta.start_logging().await.map_err(OpenError::Unwritable)?;
    }
    Ok(Context::new(members, meta))
}

pub(super) async fn take_back(cx: &Context, member: &Member, found: Found) -> Outcome<bool> {
    let (disk, id) = (cx.members.disk(member.id), member.id);
    if clocks::is_ahead(&cx.workers, member, &found).await {
        disk.record(Level::Error, Kind::Disk, "has newer data than the mounted pool, and is left alone");
        return cx.members.change(|roster| roster.edit(id, |member| member.ahead = true)).await.map(|()| false);
    }
    // Before any of its copies can be read.
    if clocks::recorded(&cx.meta, id).await? > Some(found.clock.time) {
        cx.doubt(id).await?;
    }
    disk.attach(found.path.clone(), found.folder);
    disk.record(Level::Info, Kind::Disk, "is back");
    let _ = disk.unless_hung(disk.measure()).await;
    let record = cx.members.change(|roster| {
        roster.edit(id, |member| {
            (member.path, member.drives, member.offline, member.unswept) = (found.path, found.drives, false, true)
        })
    });
    record.await.map(|()| true)
}
