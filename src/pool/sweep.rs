//! Comparing the chunk files that a disk has with those that the metadata lists for it.

use super::Pool;
use super::reclaim::UNLINKS_PER_CALL;
use crate::disk::{Disk, Fault, FileName, Lane, Outcome};
use crate::events::{Kind, Level};
use crate::ids::{ChunkKey, DiskId, Serial};
use crate::meta::{ChunkRecord, Row, decode};
use futures_util::future::join_all;
use futures_util::stream::{FuturesUnordered, StreamExt};
use std::collections::BTreeMap;
use std::sync::Arc;

const VERIFIED_AT_ONCE: usize = 4;
pub const BEHIND: &str = "lacks writes that it had taken, as an older image does; its copies are being verified";

impl Pool {
    /// Whether a disk's copies are doubtful, because it may be an older image of itself.
    pub fn is_behind(&self, disk: DiskId) -> bool {
        self.members.roster().member(disk).is_some_and(|member| member.behind)
    }

    /// Records that a disk is behind, which has all its copies verified.
    pub async fn doubt(&self, id: DiskId) -> Outcome {
        if self.is_behind(id) || self.is_read_only() {
            return Ok(());
        }
        self.members.disk(id).record(Level::Warning, Kind::Disk, BEHIND);
        self.members.change(|roster| roster.edit(id, |member| (member.behind, member.unswept) = (true, true))).await
    }

    pub(super) fn doubt_soon(self: &Arc<Self>, disk: DiskId) {
        let pool = self.clone();
        self.workers.spawn(async move { _ = pool.doubt(disk).await });
    }

    /// Calls `visit` with the chunk files in each directory of a disk.
    async fn for_files<F: Future<Output = Outcome>>(
        &self,
        disk: &Arc<Disk>,
        lane: Lane,
        mut visit: impl FnMut(Vec<FileName>) -> F,
    ) -> Outcome {
        for directory in disk.unless_hung(disk.chunk_directories(lane)).await? {
            if self.stopping.is_set() {
                return Err(Fault::Absent);
            }
            visit(disk.unless_hung(disk.chunks_in(directory, lane)).await?).await?;
        }
        Ok(())
    }

    /// Has a disk swept that lacks chunk files, without its being known which.
    pub(super) async fn search(&self, disk: DiskId) -> Outcome {
        if self.is_read_only() {
            return Ok(());
        }
        *self.pending.lock().searches.entry(disk).or_default() += 1;
        self.members.change(|roster| roster.edit(disk, |member| member.unswept = true)).await
    }

    /// How many searches of a disk have been asked for. A sweep answers only those from before its start.
    pub fn searches(&self, disk: DiskId) -> u64 {
        self.pending.lock().searches.get(&disk).copied().unwrap_or(0)
    }

    pub fn end_searches(&self, disk: DiskId, answered: u64) {
        self.pending.lock().searches.retain(|id, asked| (*id, *asked) != (disk, answered));
    }

    pub fn has_uncounted_disks(&self) -> bool {
        !self.pending.lock().uncounted.is_empty()
    }

    /// Has a disk swept if it has fewer chunk files than it had at the last stop. This reads only its directories.
    pub async fn count_files(&self, lane: Lane) {
        let (first, expected) = (self.members.first_serial(), self.pending.lock().uncounted.clone());
        let count = async |(id, expected): (DiskId, u64)| {
            let (disk, mut count) = (self.members.disk(id), 0);
            if self.members.roster().member(id).is_some_and(|member| !member.unswept) {
                let visit = |names: Vec<FileName>| {
                    count += names.iter().filter(|name| name.serial < first).count() as u64;
                    async { Ok(()) }
                };
                let counted = self.for_files(&disk, lane, visit).await;
                if (counted.is_err() || count < expected) && !self.stopping.is_set() {
                    self.search(id).await.ok()?;
                }
            }
            self.pending.lock().uncounted.remove(&id)
        };
        join_all(expected.into_iter().map(count).collect::<Vec<_>>()).await;
    }

    /// Removes the chunk files that nothing lists: those that a crash left, or that the disk missed the deletion of.
    /// Then verifies the chunks whose file is missing, or if the disk is behind, all of them.
    pub async fn sweep(self: &Arc<Self>, disk: &Arc<Disk>, lane: Lane) -> Outcome {
        let (is_behind, mut present) = (self.is_behind(disk.id), Vec::new());
        if is_behind && self.awaits_another_copy(disk.id).await? {
            return Err(Fault::Absent);
        }
        let visit = |names: Vec<FileName>| {
            present.extend(names.iter().map(|name| name.serial).filter(|_| !is_behind));
            self.remove_unlisted(disk, names)
        };
        self.for_files(disk, lane, visit).await?;
        disk.unless_hung(disk.sync_removals()).await?;
        present.sort_unstable();
        self.verify_all_but(disk.id, &present, lane).await?;
        if is_behind {
            disk.make_clock_due();
            self.advance_clocks().await?;
        }
        self.meta.flush_all().await?;
        disk.unless_hung(disk.measure()).await
    }

    /// Whether the disk has a copy of a marked chunk whose other copy is away. Only that one can show overwrites that
    /// an older image lacks, so the disk must stay doubtful until then.
    async fn awaits_another_copy(&self, disk: DiskId) -> Outcome<bool> {
        for key in self.unsettled_chunks() {
            let copies = self.chunk(key).await?.state.lock().sources(None);
            if copies.iter().any(|it| it.disk.id == disk) && copies.iter().any(|it| !it.disk.condition().is_reachable())
            {
                return Ok(true);
            }
        }
        Ok(false)
    }

    async fn remove_unlisted(&self, disk: &Arc<Disk>, names: Vec<FileName>) -> Outcome {
        let mut unlisted = Vec::new();
        for name in names {
            if !self.chunk(name.key).await?.state.lock().owns(name.serial) {
                unlisted.push(name);
            }
        }
        // After the lookups, since the table may have lost rows during them.
        if !self.meta.lost().is_empty() {
            return Err(Fault::Corrupt);
        }
        if self.members.roster().member(disk.id).is_none_or(|member| member.keeps_unlisted) {
            return Ok(());
        }
        self.meta.flush_all().await?;
        for names in unlisted.chunks(UNLINKS_PER_CALL) {
            disk.unless_hung(disk.remove_chunks(names.to_vec())).await?;
        }
        Ok(())
    }

    /// Verifies the chunks that have a copy on a disk, unless that is among `present`. A chunk that cannot be vouched
    /// for makes its files count as damaged, which has it verified again whenever a disk returns.
    async fn verify_all_but(self: &Arc<Self>, disk: DiskId, present: &[Serial], lane: Lane) -> Outcome {
        let (mut running, mut lost) = (FuturesUnordered::new(), BTreeMap::new());
        let mut note = |(key, findings): (ChunkKey, Outcome<super::Findings>)| {
            findings.map(|findings| lost.extend((!findings.lost.is_empty()).then_some((key, findings.lost))))
        };
        // By the records, since the index of classes would miss a chunk that changes its class meanwhile.
        let mut records = self.meta.scan(Row::Chunk.key()).in_lane(lane);
        while let Some((key, record)) = records.next().await? {
            let (key, record) = (key.last_chunk()?, decode::<ChunkRecord>(&record)?);
            if self.stopping.is_set() || !self.members.disk(disk).condition().is_reachable() {
                return Err(Fault::Absent);
            }
            if record.copies.iter().any(|(on, serial)| *on == disk && present.binary_search(serial).is_err()) {
                let pool = self.clone();
                running.push(self.workers.launch(async move { (key, pool.verify(key, lane).await) }));
            }
            if running.len() >= VERIFIED_AT_ONCE {
                running.next().await.map_or(Ok(()), &mut note)?;
            }
        }
        while let Some(verified) = running.next().await {
            note(verified)?;
        }
        self.owners(&lost).await?.into_iter().for_each(|ino| self.note_damage(ino));
        self.members.disk(disk).condition().is_reachable().then_some(()).ok_or(Fault::Absent)
    }
}
