//! Comparing the chunk files that a disk has with those that the metadata lists for it.

use super::cache::ChunkCache;
use super::clocks::Clocks;
use super::context::Context;
use super::garbage::UNLINKS_PER_CALL;
use super::marked::MarkedChunks;
use super::owners::Owners;
use super::verify::{Findings, Verifier};
use crate::disk::{Disk, Fault, FileName, Lane, Outcome};
use crate::ids::{ChunkKey, DiskId, Serial};
use crate::meta::{CHUNKS, Damage};
use futures_util::future::join_all;
use futures_util::stream::{FuturesUnordered, StreamExt};
use parking_lot::Mutex;
use std::collections::BTreeMap;
use std::sync::Arc;

const VERIFIED_AT_ONCE: usize = 4;

pub struct Sweeper {
    cx: Arc<Context>,
    clocks: Arc<Clocks>,
    marked: Arc<MarkedChunks>,
    chunks: Arc<ChunkCache>,
    verifier: Arc<Verifier>,
    owners: Arc<dyn Owners>,
    /// The chunk files that each disk should have had at the mount, until they have been counted.
    uncounted: Mutex<BTreeMap<DiskId, u64>>,
    /// How often each disk has been found to lack unknown chunk files since it was last swept.
    searches: Mutex<BTreeMap<DiskId, u64>>,
}

impl Sweeper {
    pub fn new(
        cx: &Arc<Context>,
        clocks: &Arc<Clocks>,
        marked: &Arc<MarkedChunks>,
        chunks: &Arc<ChunkCache>,
        verifier: &Arc<Verifier>,
        owners: &Arc<dyn Owners>,
    ) -> Arc<Self> {
        Arc::new(Self {
            cx: cx.clone(),
            clocks: clocks.clone(),
            marked: marked.clone(),
            chunks: chunks.clone(),
            verifier: verifier.clone(),
            owners: owners.clone(),
            uncounted: Default::default(),
            searches: Default::default(),
        })
    }

    pub(super) fn expect_files(&self, disk: DiskId, count: u64) {
        *self.uncounted.lock().entry(disk).or_default() += count;
    }

    /// Calls `visit` with the chunk files in each directory of a disk.
    async fn for_files<F: Future<Output = Outcome>>(
        &self,
        disk: &Arc<Disk>,
        lane: Lane,
        mut visit: impl FnMut(Vec<FileName>) -> F,
    ) -> Outcome {
        for directory in disk.unless_hung(disk.chunk_directories(lane)).await? {
            if self.cx.stopping.is_set() {
                return Err(Fault::Stopping);
            }
            visit(disk.unless_hung(disk.chunks_in(directory, lane)).await?).await?;
        }
        Ok(())
    }

    /// Has a disk swept that lacks chunk files, without its being known which.
    pub(super) async fn search(&self, disk: DiskId) -> Outcome {
        if self.cx.is_read_only() {
            return Ok(());
        }
        *self.searches.lock().entry(disk).or_default() += 1;
        self.cx.members.change(|roster| roster.edit(disk, |member| member.unswept = true)).await
    }

    /// How many searches of a disk have been asked for. A sweep answers only those from before its start.
    pub fn searches(&self, disk: DiskId) -> u64 {
        self.searches.lock().get(&disk).copied().unwrap_or(0)
    }

    pub fn end_searches(&self, disk: DiskId, answered: u64) {
        self.searches.lock().retain(|id, asked| (*id, *asked) != (disk, answered));
    }

    pub fn has_uncounted_disks(&self) -> bool {
        !self.uncounted.lock().is_empty()
    }

    /// Has a disk swept if it has fewer chunk files than it had at the last stop. This reads only its directories.
    pub async fn count_files(&self, lane: Lane) {
        let (first, expected) = (self.cx.members.first_serial(), self.uncounted.lock().clone());
        let count = async |(id, expected): (DiskId, u64)| {
            let (disk, mut count) = (self.cx.members.disk(id), 0);
            if self.cx.members.roster().member(id).is_some_and(|member| !member.unswept) {
                let visit = |names: Vec<FileName>| {
                    count += names.iter().filter(|name| name.serial < first).count() as u64;
                    async { Ok(()) }
                };
                let counted = self.for_files(&disk, lane, visit).await;
                if (counted.is_err() || count < expected) && !self.cx.stopping.is_set() {
                    self.search(id).await.ok()?;
                }
            }
            self.uncounted.lock().remove(&id)
        };
        join_all(expected.into_iter().map(count).collect::<Vec<_>>()).await;
    }

    /// Removes the chunk files that nothing lists: those that a crash left, or that the disk missed the deletion of.
    /// Then verifies the chunks whose file is missing, or if the disk is behind, all of them.
    pub async fn sweep(self: &Arc<Self>, disk: &Arc<Disk>, lane: Lane) -> Outcome {
        let (is_behind, mut present) = (self.cx.is_behind(disk.id), Vec::new());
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
            self.clocks.advance().await?;
        }
        self.cx.meta.flush_all().await?;
        disk.unless_hung(disk.measure()).await
    }

    /// Whether the disk has a copy of a marked chunk whose other copy is away. Only that one can show overwrites that
    /// an older image lacks, so the disk must stay doubtful until then.
    async fn awaits_another_copy(&self, disk: DiskId) -> Outcome<bool> {
        for key in self.marked.crashed() {
            let copies = self.chunks.get(key).await?.state.lock().sources(None);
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
            if !self.chunks.get(name.key).await?.state.lock().owns(name.serial) {
                unlisted.push(name);
            }
        }
        // After the lookups, since the table may have lost rows during them.
        if !self.cx.meta.lost().is_empty() {
            return Err(Fault::Corrupt);
        }
        if self.cx.members.roster().member(disk.id).is_none_or(|member| member.keeps_unlisted) {
            return Ok(());
        }
        self.cx.meta.flush_all().await?;
        for names in unlisted.chunks(UNLINKS_PER_CALL) {
            disk.unless_hung(disk.remove_chunks(names.to_vec())).await?;
        }
        Ok(())
    }

    /// Verifies the chunks that have a copy on a disk, unless that is among `present`. A chunk that cannot be vouched
    /// for makes its files count as damaged, which has it verified again whenever a disk returns.
    async fn verify_all_but(self: &Arc<Self>, disk: DiskId, present: &[Serial], lane: Lane) -> Outcome {
        let (mut running, mut lost) = (FuturesUnordered::new(), BTreeMap::new());
        let mut note = |(key, findings): (ChunkKey, Outcome<Findings>)| {
            findings.map(|findings| lost.extend((!findings.lost.is_empty()).then_some((key, findings.lost))))
        };
        // By the records, since the index of classes would miss a chunk that changes its class meanwhile.
        let mut records = CHUNKS.scan(&self.cx.meta).in_lane(lane);
        while let Some((key, record)) = records.next().await? {
            if self.cx.stopping.is_set() {
                return Err(Fault::Stopping);
            }
            if !self.cx.members.disk(disk).condition().is_reachable() {
                return Err(Fault::Absent);
            }
            if record.copies.iter().any(|(on, serial)| *on == disk && present.binary_search(serial).is_err()) {
                let this = self.clone();
                running.push(self.cx.workers.launch(async move { (key, this.verifier.verify(key, lane).await) }));
            }
            if running.len() >= VERIFIED_AT_ONCE {
                running.next().await.map_or(Ok(()), &mut note)?;
            }
        }
        while let Some(verified) = running.next().await {
            note(verified)?;
        }
        self.owners.tell(&lost, Damage::Unreadable).await?;
        self.cx.members.disk(disk).condition().is_reachable().then_some(()).ok_or(Fault::Absent)
    }
}
