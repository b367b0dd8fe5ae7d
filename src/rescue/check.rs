//! Verifying a pool that is not mounted.

use super::Error;
use crate::disk::{Lane, Outcome, Pace};
use crate::file::check_maps;
use crate::ids::Ino;
use crate::jobs::{Assessment, Jobs, describe_damaged_replica, is_out};
use crate::meta::{INODES, LISTINGS, Listing, Meta, NAMES};
use crate::report::{Health, Verdict};
use crate::snapshots::describe_unfinished_restore;

const LANE: Lane = Lane::Background(Pace::Unyielding);
const FAULTS_TOLD: usize = 20;

/// Mends what it can if the pool is open for writing.
pub async fn check(jobs: &Jobs, progress: &(dyn Fn(u64, u64) + Sync)) -> Result<Verdict, Error> {
    let mut verdict = jobs.scrub.verify_all(progress).await?;
    let (before, opened) = (assess(jobs).await, jobs.pool.meta.replicas());
    for disk in &before.disks {
        if is_out(disk) {
            verdict.faults.push(format!("{} is {}.", disk.path, disk.state));
        } else if disk.metadata && opened.iter().all(|(id, _)| *id != disk.id) {
            verdict.faults.push(describe_damaged_replica(&disk.path));
        }
    }
    if before.chunks.at_risk > 0 {
        verdict.faults.push(format!("{} chunks lack a copy.", before.chunks.at_risk));
    }
    let meta = &jobs.pool.meta;
    let mut mismatches = [check_names(meta).await?, check_maps(meta, FAULTS_TOLD).await?].concat();
    mismatches.extend(describe_unfinished_restore(&jobs.pool));
    if !jobs.pool.is_read_only() {
        jobs.catch_up().await?;
        let after = assess(jobs).await;
        verdict.mended &= mismatches.is_empty() && (after.health != Health::Degraded || !after.lacks_redundancy);
    }
    verdict.faults.extend(mismatches);
    Ok(verdict)
}

async fn assess(jobs: &Jobs) -> Assessment {
    jobs.health.refresh_disks().await;
    // The copies that the root asks for count toward the replicas wanted only once it is loaded.
    let _root = jobs.pool.files.nodes.get(Ino::ROOT).await;
    jobs.health.assess(jobs.pool.files.damage.files().len() as u64)
}

/// Checksums show that the rows are as they were written. This shows that they fit together.
async fn check_names(meta: &Meta) -> Outcome<Vec<String>> {
    let mut faults = Vec::new();
    let mut listings = LISTINGS.scan(meta).in_lane(LANE);
    while faults.len() < FAULTS_TOLD
        && let Some(((directory, position), listing)) = listings.next().await?
    {
        let Listing { ino, kind, .. } = listing;
        let entry = NAMES.get(meta, (directory, listing.name[..].into())).await?;
        let inode = INODES.get(meta, ino).await?;
        if entry != Some(listing.entry(position)) || inode.is_none_or(|inode| inode.kind != kind || inode.links == 0) {
            faults.push(format!("Entry {position} of directory {directory} does not match inode {ino}."));
        }
    }
    Ok(faults)
}
