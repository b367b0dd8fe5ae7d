//! Opening a pool, which is refused where it would not be safe, and closing it.

use super::damage::Damage;
use super::registry::Registry;
use super::sweep::BEHIND;
use super::{History, Mending, Pool, clocks};
use crate::disk::{self, Condition, DiscoveryError, Fault, Found, Member, Members, Outcome, Shared};
use crate::events::{Event, Kind, Level};
use crate::ids::{DiskId, Ino};
use crate::io::{self, Host, Workers};
use crate::meta::{Expected, Inode, Meta, Row};
use futures_util::future::join_all;
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// Deleting may go on this long at shutdown. What is left is done after the next mount.
const LAST_RECLAIM: Duration = Duration::from_secs(3);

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

fn name_all(members: &Members, disks: impl Iterator<Item = DiskId>) -> String {
    disks.map(|disk| members.disk(disk).path().to_string()).collect::<Vec<_>>().join(", ")
}

impl Pool {
    /// Finds the pool and recovers its metadata. Nothing is written unless it opens.
    pub async fn open(
        workers: Arc<Workers>,
        host: Arc<dyn Host>,
        source: &[PathBuf],
        access: Access,
    ) -> Result<Arc<Pool>, OpenError> {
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
        let no_metadata = |cause| OpenError::NoMetadata {
            disks: name_all(&members, members.roster().replicas.iter().copied()),
            cause,
        };
        let expected = Expected { is_forced: access.degraded, ..found.expected() };
        let meta = Meta::open(members.clone(), &expected).await.map_err(no_metadata)?;
        // The commits that the replicas at hand lack may be on one that is missing.
        let lacks_replica = members.roster().replicas.iter().any(|disk| missing.contains(disk));
        if meta.lost().has_frames() && lacks_replica && !access.degraded {
            return Err(OpenError::Unconfirmed(names));
        }
        let is_out_of_reach = |disks: &[DiskId]| !disks.is_empty() && disks.iter().all(|disk| missing.contains(disk));
        // A folder that was given one copy must not keep the rest of the pool from mounting.
        let root = meta.get::<Inode>(Row::Inode.of(Ino::ROOT)).await.ok().flatten();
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
        behind.iter().for_each(|disk| members.disk(*disk).record(Level::Warning, Kind::Disk, BEHIND));
        members.amend_before_session(|roster| {
            for member in &mut roster.members {
                member.behind |= behind.contains(&member.id);
                member.unswept |= member.behind;
                if members.disk(member.id).condition() == Condition::Absent {
                    member.left_at.get_or_insert(meta.durable_frame());
                }
            }
        });
        if !access.read_only {
            members.begin_session().await.map_err(OpenError::Unwritable)?;
            meta.start_logging().await.map_err(OpenError::Unwritable)?;
        }
        Pool::on(members.clone(), meta).await.map_err(no_metadata)
    }

    /// Takes a member back into use. It is refused if it has commits that the pool has not.
    pub async fn take_back(&self, member: &Member, found: Found) -> Outcome<bool> {
        let (disk, id) = (self.members.disk(member.id), member.id);
        if clocks::is_ahead(&self.workers, member, &found).await {
            disk.record(Level::Error, Kind::Disk, "has newer data than the mounted pool, and is left alone");
            return self.members.change(|roster| roster.edit(id, |member| member.ahead = true)).await.map(|()| false);
        }
        // Before any of its copies can be read.
        if clocks::recorded(&self.meta, id).await? > Some(found.clock.time) {
            self.doubt(id).await?;
        }
        disk.attach(found.path.clone(), found.folder);
        disk.record(Level::Info, Kind::Disk, "is back");
        let _ = disk.unless_hung(disk.measure()).await;
        let record = self.members.change(|roster| {
            roster.edit(id, |member| {
                (member.path, member.drives, member.offline, member.unswept) = (found.path, found.drives, false, true)
            })
        });
        record.await.map(|()| true)
    }

    pub async fn on(members: Arc<Members>, meta: Arc<Meta>) -> Outcome<Arc<Pool>> {
        let pool = Pool {
            history: History::load(members.clone(), meta.clone()).await,
            workers: members.shared.workers.clone(),
            geometry: members.roster().chunk_size,
            members,
            meta,
            restorer: Default::default(),
            unverified: 0.into(),
            healed: 0.into(),
            stopping: Default::default(),
            nodes: Registry::new(),
            chunks: Registry::new(),
            placement: Default::default(),
            memory: Default::default(),
            ahead: Default::default(),
            pending: Default::default(),
            chores: Default::default(),
            stalled_writes: 0.into(),
        };
        let pool = Arc::new(pool);
        let unsettled = pool.meta.scan(Row::Mark.key()).surviving().all(|key, _| key.last_chunk()).await?;
        let damaged = pool.meta.scan(Row::Damaged.key()).surviving();
        let damaged = damaged.all(|key, row| Ok((key.last_ino()?, Damage::from_row(row)))).await?;
        {
            let pending = &mut *pool.pending.lock();
            (pending.unsettled, pending.damaged) = (unsettled.into_iter().collect(), damaged.into_iter().collect());
        }
        if !pool.is_read_only() && !pool.meta.lost().is_empty() {
            // If that fails, the damaged stores serve on, and it is tried again in the background.
            let _ = pool.meta.heal().await;
        }
        Mending::run(&pool, true).await?;
        let mut files = BTreeMap::<DiskId, u64>::new();
        for (class, tally) in pool.meta.census() {
            for disk in &class.disks {
                pool.members.disk(*disk).ledger.lock().hold(tally.bytes);
                *files.entry(*disk).or_default() += tally.chunks;
            }
        }
        if !pool.is_read_only() {
            pool.pending.lock().uncounted = files;
            pool.resume_reclaiming().await?;
        }
        Ok(pool)
    }

    /// Makes everything durable and lets go of the disks. Nothing else may be using the pool.
    pub async fn close(self: &Arc<Self>) -> Outcome {
        self.stopping.set();
        let mut outcome = Ok(());
        if !self.is_read_only() {
            outcome = self.despite_hangs(self.sync_all()).await;
            outcome = outcome.and(self.despite_hangs(self.restorer.last_round(self)).await);
            self.history.save_all();
            self.record_unstored();
            // The rest only spares the next mount some work.
            if let Err(fault) = self.despite_hangs(self.tidy()).await {
                log::warn!("the next mount will finish tidying up: {fault}");
            }
            self.history.save_all();
            outcome = outcome.and(self.despite_hangs(self.meta.flush_all()).await);
        }
        self.meta.close();
        join_all(self.members.disks().iter().map(|disk| disk.detach()).collect::<Vec<_>>()).await;
        outcome
    }

    /// Whatever is still only in memory is about to be lost.
    fn record_unstored(&self) {
        for node in [true, false].into_iter().flat_map(|in_chunks| self.listed_files(in_chunks)) {
            if node.read(|inode| inode.links) > 0 && node.state.lock().has_unstored_data() {
                self.record_damage(&mut self.meta.begin(), node.ino, Damage::Dropped);
            }
        }
    }

    /// Work for a hung disk with the only copy would wait for ever.
    async fn despite_hangs(&self, work: impl Future<Output = Outcome>) -> Outcome {
        let stuck = async {
            let mut looks = 0;
            while looks < 2 {
                io::run_for(self.members.shared.settings().timeout).await;
                let is_hung = self.members.disks().iter().any(|disk| disk.condition() == Condition::Hung);
                looks = if is_hung { looks + 1 } else { 0 };
            }
        };
        io::either(work, stuck).await.unwrap_or(Err(Fault::Hung))
    }

    async fn tidy(self: &Arc<Self>) -> Outcome {
        let sealed = self.seal_idle(Duration::ZERO).await;
        self.reclaim(Some(Instant::now() + LAST_RECLAIM)).await?;
        let disks = self.members.disks();
        let writable = disks.iter().filter(|disk| disk.condition().is_writable());
        let removals = join_all(writable.map(|disk| disk.unless_hung(disk.sync_removals())).collect::<Vec<_>>()).await;
        let _ = self.advance_clocks().await;
        self.meta.checkpoint().await?;
        let (unswept, is_tidy): (Vec<_>, _) = {
            let pending = self.pending.lock();
            (pending.garbage.keys().copied().collect(), pending.files.is_empty() && removals.iter().all(Result::is_ok))
        };
        let record = self.members.change(|roster| {
            roster.clean = is_tidy;
            unswept.into_iter().for_each(|disk| roster.edit(disk, |member| member.unswept = true));
        });
        record.await.and(sealed)
    }
}
