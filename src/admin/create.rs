//! Making a pool.

use super::newcomer::{self, Candidate, Cap};
use super::{Error, drives, grouping};
use crate::disk::{Gathering, Geometry, Members, Outcome, Roster, Shared};
use crate::ids::{DiskId, Ino, MAX_COPIES};
use crate::io::{Host, Workers};
use crate::meta::{Inode, Kind, Meta};
use crate::plan::{self, ReplicaStep};
use crate::pool::Pool;
use crate::settings::{Setting, Settings};
use crate::units::unix_now;
use std::sync::Arc;

pub struct Blueprint {
    pub disks: Vec<Candidate>,
    pub copies: u8,
    pub chunk_size: Option<u64>,
    pub size: Option<u64>,
    pub subcluster_size: u16,
}

/// Returns the new pool, open. A refusal leaves every disk as it was.
pub async fn create(workers: Arc<Workers>, host: Arc<dyn Host>, blueprint: &Blueprint) -> Result<Arc<Pool>, Error> {
    if !(1..=MAX_COPIES).contains(&blueprint.copies) {
        return Err(Error::Copies(blueprint.copies.to_string()));
    }
    let chunk_size = blueprint.chunk_size.map_or(Ok(Geometry::default()), Geometry::try_from)?;
    let mut roster = Roster { pool: uuid::Uuid::new_v4(), chunk_size, clean: true, ..Roster::default() };
    if blueprint.subcluster_size > 0 {
        let (setting, value) = (Setting::named("subcluster_size")?, blueprint.subcluster_size.to_string());
        setting.apply(&mut Settings::default(), &value)?;
        roster.settings.insert(setting.key.into(), value);
    }
    let shared = Shared::new(workers, false);
    let cap = Cap { size: blueprint.size, is_inherited: false };
    let newcomers = newcomer::vet(&shared, &host, &roster, &[], &blueprint.disks, cap).await?;
    let empty = Gathering { roster: roster.clone(), present: Default::default(), confirmed: true };
    let members = Members::assemble(shared, host, empty).await;

    roster.members = newcomers.iter().map(|newcomer| newcomer.member.clone()).collect();
    roster.next_disk = DiskId(newcomers.len() as u16);
    let mut views = crate::store::views(&members, &roster);
    newcomer::fill_in_views(&mut views, &newcomers);
    plan::arrange(&mut views, blueprint.subcluster_size, blueprint.copies)
        .map_err(|error| drives::explain(&members, &roster, error))?;
    grouping::assign_subclusters(&mut roster, &views);
    let mut replicas = Vec::new();
    while let Some(ReplicaStep::Add(disk)) = plan::next_replica_step(&views, &replicas, 0, blueprint.copies) {
        replicas.push((disk, false));
    }
    roster.replicas = replicas.into_iter().map(|(disk, _)| disk).collect();

    newcomer::register(&members, &newcomers, &roster).await?;
    match initialize(&members, roster, blueprint.copies).await {
        Ok(pool) => Ok(pool),
        Err(fault) => {
            for disk in members.disks() {
                let _ = Meta::remove_files(&disk).await;
            }
            newcomer::withdraw(&members, &newcomers).await;
            Err(fault.into())
        }
    }
}

/// Writes the roster, and metadata with an empty root directory.
async fn initialize(members: &Arc<Members>, roster: Roster, copies: u8) -> Outcome<Arc<Pool>> {
    let replicas = roster.replicas.clone();
    members.change(|empty| *empty = roster).await?;
    members.begin_session().await?;
    let pool =
        Pool::on(&crate::store::Context::new(members.clone(), Meta::create(members.clone(), &replicas).await?)).await?;
    let (uid, gid) = (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw());
    let (kind, parent) = (Kind::Directory, Ino::ROOT);
    let root = Inode { kind, permissions: 0o755, links: 2, uid, gid, parent, copies, ..Inode::born_now() };
    {
        let mut batch = pool.meta.begin();
        pool.files.nodes.create(&mut batch, root, &[]);
        batch.count(|counters| counters.oldest_verified = unix_now());
    }
    pool.meta.flush_all().await?;
    Ok(pool)
}
