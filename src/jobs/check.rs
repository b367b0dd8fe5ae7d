//! Verifying a pool that is not mounted.

use super::replicas::damaged_replica;
use super::status::is_out;
use super::{Error, Jobs};
use crate::disk::{Lane, Outcome, Pace};
use crate::ids::Ino;
use crate::meta::{Entry, Inode, Listing, Row, decode};
use crate::report::{Health, Verdict};
use std::sync::Arc;

const LANE: Lane = Lane::Background(Pace::Unyielding);
const FAULTS_TOLD: usize = 20;

impl Jobs {
    /// Mends what it can if the pool is open for writing.
    pub async fn check(self: &Arc<Self>, progress: &(dyn Fn(u64, u64) + Sync)) -> Result<Verdict, Error> {
        let mut verdict = self.scrub(progress).await?;
        let (before, opened) = (self.status().await, self.pool.meta.replicas());
        for disk in &before.disks {
            if is_out(disk) {
                verdict.faults.push(format!("{} is {}.", disk.path, disk.state));
            } else if disk.metadata && opened.iter().all(|(id, _)| *id != disk.id) {
                verdict.faults.push(damaged_replica(&disk.path));
            }
        }
        if before.chunks_at_risk > 0 {
            verdict.faults.push(format!("{} chunks lack a copy.", before.chunks_at_risk));
        }
        let broken_names = self.check_names().await?;
        if !self.pool.is_read_only() {
            self.catch_up().await?;
            let after = self.status().await;
            verdict.mended &=
                broken_names.is_empty() && (after.health != Health::Degraded || !self.lacks_redundancy(&after));
        }
        verdict.faults.extend(broken_names);
        Ok(verdict)
    }

    /// Checksums show that the rows are as they were written. This shows that they fit together.
    async fn check_names(&self) -> Outcome<Vec<String>> {
        let (meta, mut faults) = (&self.pool.meta, Vec::new());
        let mut listings = meta.scan(Row::Listing.key()).in_lane(LANE);
        while faults.len() < FAULTS_TOLD
            && let Some((key, listing)) = listings.next().await?
        {
            let (Listing { ino, kind, name }, [directory, position]) = (decode(&listing)?, key.tail()?);
            let entry = meta.get::<Entry>(Row::Name.of(Ino(directory)).bytes(&name)).await?;
            let inode = meta.get::<Inode>(Row::Inode.of(ino)).await?;
            if entry != Some(Entry { ino, position })
                || inode.is_none_or(|inode| inode.kind != kind || inode.links == 0)
            {
                faults.push(format!("Entry {position} of directory {directory} does not match inode {ino}."));
            }
        }
        Ok(faults)
    }
}
