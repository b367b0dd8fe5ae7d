//! Finding a pool's disks from any one of them, and telling whose roster is the latest.

use super::{Clock, Label, LabelError, Member, Roster, Shared};
use crate::ids::DiskId;
use crate::io::{self, Host, Volume};
use crate::text::Text;
use futures_util::future::join_all;
use std::collections::{BTreeMap, BTreeSet};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

/// The pool's folder on each disk.
pub const FOLDER: &str = ".keelfs";
/// A daemon that was just unmounted needs a moment to let go.
const LOCK_PATIENCE: Duration = Duration::from_secs(5);
const LOCK_RETRY: Duration = Duration::from_millis(20);

#[derive(Debug, thiserror::Error)]
pub enum DiscoveryError {
    #[error("{0} is not a keelfs disk: {1}; check that it is mounted, or name another disk of the pool")]
    NoPool(Text, String),
    #[error("cannot read {0}/{FOLDER}: permission denied; run this as the user who made the pool, or with sudo")]
    Forbidden(Text),
    #[error("cannot use {0}: {1}")]
    Newer(Text, LabelError),
    #[error("{0} and {1} belong to different pools; name the disks of one pool")]
    TwoPools(Text, Text),
    #[error("{older} and {newer} are copies of the same disk; unmount {older}, which is the older")]
    Twins { older: Text, newer: Text },
    #[error(
        "{0} and {1} were written apart, and keelfs never merges them; save what you need of one with \
         `keelfs extract`, unmount its disks, and mount the other with `-o degraded`"
    )]
    Split(Text, Text),
    #[error(
        "{newer} has newer data than {older}, which was mounted without it, and keelfs never merges them; save what \
         you need of {older} with `keelfs extract`, unmount it, and mount {newer} with `-o degraded`"
    )]
    Overtaken { older: Text, newer: Text },
    #[error("{0} is in use: its pool is mounted already, or being checked; `keelfs unmount` it first")]
    InUse(Text),
}

/// A directory with a label in it.
#[derive(Clone)]
pub struct Found {
    pub path: Text,
    pub folder: Arc<dyn Volume>,
    pub label: Label,
    pub clock: Clock,
    pub drives: BTreeSet<String>,
}

pub type Probe = Result<Found, LabelError>;

/// Looks for a label, and changes nothing.
pub async fn probe(shared: &Shared, host: &Arc<dyn Host>, path: &Path) -> Probe {
    let (host, path) = (host.clone(), path.to_owned());
    let look = shared.workers.compute(move || {
        let folder = host.attach(&path)?.enter(FOLDER)?;
        let (label, clock) = (Label::read(&*folder)?, Clock::read(&*folder));
        Ok(Found { path: Text::from_path(path), label, clock, drives: folder.backing().drives, folder })
    });
    let silence = || Err(std::io::Error::new(ErrorKind::TimedOut, "it does not answer").into());
    io::within_running(shared.settings().timeout, look).await.unwrap_or_else(silence)
}

impl Found {
    pub fn is(&self, member: &Member, roster: &Roster) -> bool {
        self.label.disk == member.uuid && roster.descends_from(&self.label.roster)
    }

    /// Of two copies of one disk, the one that was in use later is the greater.
    pub fn recency(&self) -> impl Ord + use<> {
        (self.clock, self.label.roster.recency())
    }

    pub async fn lock(&self) -> Result<(), DiscoveryError> {
        for _ in 0..LOCK_PATIENCE.div_duration_f64(LOCK_RETRY) as u32 {
            match self.folder.try_lock() {
                Ok(true) => return Ok(()),
                Ok(false) => io::sleep(LOCK_RETRY).await,
                Err(error) => return Err(DiscoveryError::NoPool(self.path.clone(), error.to_string())),
            }
        }
        Err(DiscoveryError::InUse(self.path.clone()))
    }
}

/// The members that were found, each locked.
pub struct Gathering {
    pub roster: Roster,
    pub present: BTreeMap<DiskId, Found>,
    /// Whether the host's witness says that no absent disk can be ahead of these.
    pub confirmed: bool,
}

impl Gathering {
    pub fn missing(&self) -> impl Iterator<Item = &Member> {
        self.roster.members.iter().filter(|member| !self.present.contains_key(&member.id))
    }
}

fn explain(path: &Path, error: LabelError) -> DiscoveryError {
    let path = Text::from_path(path);
    match error {
        LabelError::Newer(_) => DiscoveryError::Newer(path, error),
        LabelError::Unreadable(error) if error.kind() == ErrorKind::NotFound => {
            DiscoveryError::NoPool(path, format!("there is no {FOLDER} folder with a label there"))
        }
        LabelError::Unreadable(error) if error.kind() == ErrorKind::PermissionDenied => DiscoveryError::Forbidden(path),
        _ => DiscoveryError::NoPool(path, error.to_string()),
    }
}

struct Search<'a> {
    shared: &'a Shared,
    host: &'a Arc<dyn Host>,
    tried: Vec<PathBuf>,
    found: Vec<Found>,
}

impl Search<'_> {
    async fn try_paths(&mut self, mut paths: Vec<PathBuf>) -> Vec<(PathBuf, Probe)> {
        paths.retain(|path| !self.tried.contains(path));
        self.tried.extend(paths.iter().cloned());
        let probes = join_all(paths.iter().map(|path| probe(self.shared, self.host, path))).await;
        paths.into_iter().zip(probes).collect()
    }

    /// Locks a disk and reads its label again, since the daemon that had it may have written until now.
    async fn take(&mut self, found: Found) -> Result<(), DiscoveryError> {
        if let Some(first) = self.found.iter().find(|other| other.label.disk == found.label.disk) {
            // The same folder under two names is locked already; a copy of it is not.
            let is_copy = found.folder.try_lock().unwrap_or(false);
            let [older, newer] = if found.recency() > first.recency() { [first, &found] } else { [&found, first] };
            let (older, newer) = (older.path.clone(), newer.path.clone());
            return if is_copy { Err(DiscoveryError::Twins { older, newer }) } else { Ok(()) };
        }
        found.lock().await?;
        let folder = found.folder.clone();
        let (label, clock) = self.shared.workers.compute(move || (Label::read(&*folder), Clock::read(&*folder))).await;
        let label = label.map_err(|error| explain(&found.path.to_path(), error))?;
        self.found.push(Found { label, clock, ..found });
        Ok(())
    }

    fn latest(&self) -> &Found {
        self.found.iter().max_by_key(|found| found.label.roster.recency()).expect("the search began with one")
    }

    /// Whether a disk could be an older copy of one that is mounted elsewhere: only a clean stop leaves them all alike.
    fn is_in_doubt(&self) -> bool {
        let latest = &self.latest().label.roster;
        !latest.clean || self.found.iter().any(|found| found.label.roster.recency() != latest.recency())
    }

    fn unseen(&self) -> Vec<Member> {
        let members = self.latest().label.roster.members.iter();
        members.filter(|member| self.found.iter().all(|found| found.label.disk != member.uuid)).cloned().collect()
    }
}

/// Finds and locks what there is of the pool that `source` names. With `one_half`, disks that were written apart from
/// those in `source` count as missing.
pub async fn gather(
    shared: &Shared,
    host: &Arc<dyn Host>,
    source: &[PathBuf],
    one_half: bool,
) -> Result<Gathering, DiscoveryError> {
    let mut search = Search { shared, host, tried: Vec::new(), found: Vec::new() };
    let mut complaint = None;
    for (path, probe) in search.try_paths(source.to_vec()).await {
        match (probe, search.found.first()) {
            (Ok(found), Some(first)) if first.label.roster.pool != found.label.roster.pool => {
                return Err(DiscoveryError::TwoPools(first.path.clone(), found.path));
            }
            (Ok(found), _) => search.take(found).await?,
            (Err(error @ LabelError::Newer(_)), _) => return Err(explain(&path, error)),
            (Err(error), _) => drop(complaint.get_or_insert(explain(&path, error))),
        }
    }
    if search.found.is_empty() {
        return Err(complaint.unwrap_or(DiscoveryError::NoPool(Text::default(), "no disk was named".into())));
    }

    let named = search.latest().label.roster.clone();
    loop {
        let unseen = search.unseen();
        let last_paths = search.latest().label.roster.members.iter().map(|member| member.path.to_path());
        let mut probes = search.try_paths(last_paths.collect()).await;
        if probes.is_empty() && (!unseen.is_empty() || search.is_in_doubt()) {
            probes = search.try_paths(host.mountpoints()).await;
        }
        if probes.is_empty() {
            break;
        }
        for (path, probe) in probes {
            match probe {
                Ok(found) if found.label.roster.pool == named.pool => {
                    let related = named.descends_from(&found.label.roster) || found.label.roster.descends_from(&named);
                    let is_new = search.found.iter().all(|other| other.label.disk != found.label.disk);
                    if !one_half || (related && is_new) {
                        search.take(found).await?;
                    }
                }
                Err(error @ LabelError::Newer(_)) if unseen.iter().any(|member| member.path.to_path() == path) => {
                    return Err(explain(&path, error));
                }
                _ => {}
            }
        }
    }

    let latest = search.latest();
    let roster = latest.label.roster.clone();
    let mut present = BTreeMap::new();
    for member in &roster.members {
        match search.found.iter().find(|found| found.label.disk == member.uuid) {
            Some(found) if found.is(member, &roster) => drop(present.insert(member.id, found.clone())),
            Some(found) => return Err(DiscoveryError::Split(latest.path.clone(), found.path.clone())),
            None => {}
        }
    }
    let confirmed = host.recall(&roster.pool.to_string()).is_ok_and(|witness| roster.is_confirmed_by(&witness));
    Ok(Gathering { roster, present, confirmed })
}
