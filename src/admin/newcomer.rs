//! Checking a directory that is to become a disk, and making the pool's folder there.

use super::Error;
use crate::disk::{FOLDER, Geometry, Label, LabelError, Ledger, Member, Members, Roster, Shared, Usage};
use crate::ids::DiskId;
use crate::io::{self, Host, Space, Volume};
use crate::plan::{DiskView, Standing};
use crate::text::Text;
use crate::units::MIB;
use std::io::ErrorKind;
use std::path::Path;
use std::sync::Arc;

const MOST_DISKS: usize = 1000;
/// The reserve, and as much again for the metadata.
const OVERHEAD: u64 = 16 * MIB;

/// A directory that the operator has named.
#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Candidate {
    pub path: Text,
    pub group: Option<Text>,
}

/// The most that the pool may use of each new disk.
#[derive(Clone, Copy)]
pub struct Cap {
    pub size: Option<u64>,
    /// It was taken from other disks, and the operator did not ask for it.
    pub is_inherited: bool,
}

/// A candidate that has passed, and is not yet changed in any way.
pub struct Newcomer {
    pub member: Member,
    pub usage: Usage,
    directory: Arc<dyn Volume>,
    device: u64,
}

fn unusable(path: &Text) -> impl Fn(std::io::Error) -> Error {
    move |error| Error::Unusable(path.clone(), error.to_string())
}

/// Refuses a directory that holds anything of a pool, other than what an interrupted `disk add` of ours left.
fn inspect(host: &dyn Host, path: &Text, roster: &Roster) -> Result<(Arc<dyn Volume>, Space), Error> {
    let directory = host.attach(&path.to_path()).map_err(unusable(path))?;
    let space = directory.space().map_err(unusable(path))?;
    let folder = match directory.enter(FOLDER) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok((directory, space)),
        folder => folder.map_err(unusable(path))?,
    };
    let is_bare = Label::is_alone(&*folder).map_err(unusable(path))?;
    match Label::read(&*folder) {
        Ok(label)
            if is_bare
                && label.roster.members.is_empty()
                && roster.members.iter().all(|member| member.uuid != label.disk) =>
        {
            Ok((directory, space))
        }
        Ok(label) if label.roster.pool != roster.pool => Err(Error::OtherPool(path.clone())),
        Ok(label) if roster.members.iter().any(|member| member.uuid == label.disk) => {
            Err(Error::AlreadyMember(path.clone()))
        }
        Err(error @ LabelError::Newer(_)) => Err(Error::Unusable(path.clone(), error.to_string())),
        _ if is_bare => Ok((directory, space)),
        Ok(_) => Err(Error::FormerMember(path.clone())),
        Err(_) => Err(Error::OtherPool(path.clone())),
    }
}

/// Two directories on one filesystem.
fn check_neighbours(new: &Member, other: &Member) -> Result<(), Error> {
    let lies_in = |inner: &Member, outer: &Member| inner.path.to_path().starts_with(outer.path.to_path());
    match [(new, other), (other, new)].into_iter().find(|(inner, outer)| lies_in(inner, outer)) {
        _ if new.path == other.path => Err(Error::NamedTwice(new.path.clone())),
        Some((inner, outer)) => Err(Error::Nested { inner: inner.path.clone(), outer: outer.path.clone() }),
        None if new.size.is_none() || other.size.is_none() => {
            Err(Error::SharedFilesystem(new.path.clone(), other.path.clone()))
        }
        None => Ok(()),
    }
}

/// Checks candidates for the pool that `roster` describes. `present` has the filesystem of each member that is there.
pub async fn vet(
    shared: &Shared,
    host: &Arc<dyn Host>,
    roster: &Roster,
    present: &[(&Member, u64)],
    candidates: &[Candidate],
    Cap { size, is_inherited }: Cap,
) -> Result<Vec<Newcomer>, Error> {
    if roster.members.len() + candidates.len() > MOST_DISKS
        || usize::from(roster.next_disk.0) + candidates.len() > u16::MAX.into()
    {
        return Err(Error::TooManyDisks(MOST_DISKS));
    }
    let mut newcomers: Vec<Newcomer> = Vec::new();
    for (id, Candidate { path, group }) in (roster.next_disk.0..).zip(candidates) {
        if let Some(outer) = path.to_path().ancestors().find(|above| above.ends_with(FOLDER)).and_then(Path::parent) {
            return Err(Error::Nested { inner: path.clone(), outer: Text::from_path(outer) });
        }
        let (host, path_there, roster_there) = (host.clone(), path.clone(), roster.clone());
        let look = shared.workers.compute(move || {
            inspect(&*host, &path_there, &roster_there)
                .map(|(directory, space)| (directory.backing(), directory, space))
        });
        let silence = || Err(Error::Unusable(path.clone(), "it does not answer".into()));
        let (backing, directory, space) =
            io::within_running(shared.settings().timeout, look).await.unwrap_or_else(silence)?;

        // Most likely it is a mountpoint with nothing mounted, unless the whole pool is directories like it.
        let is_like_the_rest = present.iter().all(|(_, device)| *device == space.device);
        if backing.is_root && (size.is_none() || (is_inherited && !is_like_the_rest)) {
            return Err(Error::RootFilesystem(path.clone()));
        }
        let usage = Ledger::new(size, space).usage();
        let least = least_size(roster.chunk_size);
        if usage.capacity < least {
            return Err(Error::TooSmall(path.clone(), usage.capacity, least));
        }
        let (id, uuid) = (DiskId(id), uuid::Uuid::new_v4());
        let member = Member {
            id,
            uuid,
            path: path.clone(),
            group: group.clone(),
            drives: backing.drives,
            size,
            capacity: usage.capacity,
            ..Member::default()
        };
        let others = present.iter().copied().chain(newcomers.iter().map(|other| (&other.member, other.device)));
        others
            .filter(|(_, device)| *device == space.device)
            .try_for_each(|(other, _)| check_neighbours(&member, other))?;
        newcomers.push(Newcomer { member, usage, directory, device: space.device });
    }
    Ok(newcomers)
}

fn least_size(geometry: Geometry) -> u64 {
    OVERHEAD + geometry.chunk_size()
}

/// Completes the last of `views`, which are those of `newcomers`. Until they are enrolled they would look missing.
pub fn fill_in_views(views: &mut [DiskView], newcomers: &[Newcomer]) {
    for (view, Newcomer { usage, .. }) in views.iter_mut().rev().zip(newcomers.iter().rev()) {
        (view.standing, view.capacity, view.used, view.room) =
            (Standing::Active, usage.capacity, usage.used, usage.room());
    }
}

/// Makes, locks and labels the folders, and enrols the disks. If one fails, none is left.
pub async fn register(members: &Members, newcomers: &[Newcomer], roster: &Roster) -> Result<(), Error> {
    for (done, newcomer) in newcomers.iter().enumerate() {
        let directory = newcomer.directory.clone();
        // Writing a label tests that the disk takes writes. This one lists no members, so if a crash leaves it behind,
        // it is not taken for a pool and the disk can be added again.
        let label = Label { disk: newcomer.member.uuid, roster: Roster { pool: roster.pool, ..Roster::default() } };
        let make = move || {
            directory
                .make_dir(FOLDER)
                .or_else(|error| if error.kind() == ErrorKind::AlreadyExists { Ok(()) } else { Err(error) })?;
            directory.sync_dir(".")?;
            let folder = directory.enter(FOLDER)?;
            if !folder.try_lock()? {
                return Err(ErrorKind::ResourceBusy.into());
            }
            label
                .write(&*folder)
                .inspect_err(|_| _ = Label::remove(&*folder).and(directory.remove_dir(FOLDER)))
                .map(|()| folder)
        };
        match members.shared.workers.compute(make).await {
            Ok(folder) => drop(members.register(&newcomer.member, Some(folder))),
            Err(error) => {
                withdraw(members, &newcomers[..done]).await;
                return Err(unusable(&newcomer.member.path)(error));
            }
        }
    }
    members.measure().await;
    Ok(())
}

pub async fn withdraw(members: &Members, newcomers: &[Newcomer]) {
    for newcomer in newcomers {
        members.wipe_and_forget(&members.disk(newcomer.member.id)).await;
    }
}
