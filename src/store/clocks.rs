//! Telling, by their clocks, which disks are older or newer than the metadata takes them to be.

use super::context::Context;
use super::copy::Copy;
use crate::disk::{Clock, DiscoveryError, Disk, Fault, Found, Gathering, Member, Members, Outcome};
use crate::ids::{DiskId, Serial};
use crate::io::Workers;
use crate::meta::{CLOCKS, Expected, Meta};
use futures_util::future::join_all;
use parking_lot::Mutex;
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// A clock is advanced this long after a sync of its disk's chunks, so that one write of it covers many.
const DELAY: Duration = Duration::from_secs(5);

pub struct Clocks {
    cx: Arc<Context>,
    advanced: Mutex<BTreeMap<DiskId, Instant>>,
    /// Two writes of one clock must not pass each other, or it could end up earlier than its record.
    writing: Mutex<BTreeMap<DiskId, Arc<async_lock::Mutex<()>>>>,
}

impl Clocks {
    pub fn new(cx: &Arc<Context>) -> Arc<Self> {
        Arc::new(Self { cx: cx.clone(), advanced: Mutex::default(), writing: Mutex::default() })
    }

    pub(super) fn start(self: &Arc<Self>) {
        let advance = |clocks: Arc<Self>| async move { _ = clocks.advance().await };
        self.cx.repeat(self, |clocks| &clocks.cx.members.shared.chunks_synced, DELAY, advance);
    }

    /// Writes the clock of each disk whose chunks have changed, and then records it. A crash between the two leaves a
    /// clock that is later than its record, which means nothing.
    pub async fn advance(&self) -> Outcome {
        self.advance_on(self.cx.members.disks()).await
    }

    /// Comes between the sync of a change and its acknowledgement. The first change after a pause cannot wait for
    /// [`DELAY`]: after a crash, any image from the whole of that pause would pass for the disk.
    pub(super) async fn advance_if_old(&self, copies: &[Copy]) -> bool {
        let is_old = |copy: &&Copy| self.advanced.lock().get(&copy.disk.id).is_none_or(|at| at.elapsed() > 2 * DELAY);
        let old: Vec<_> = copies.iter().filter(is_old).map(|copy| copy.disk.clone()).collect();
        // A failure has been counted against its disk, and the change itself is durable.
        !old.is_empty() && Box::pin(self.advance_on(old)).await.is_ok()
    }

    async fn advance_on(&self, disks: Vec<Arc<Disk>>) -> Outcome {
        let meta = &self.cx.meta;
        let advance = async |disk: &Arc<Disk>| {
            let turn = self.writing.lock().entry(disk.id).or_default().clone();
            let _turn = turn.lock().await;
            // A later frame would pass for a sign that it is ahead, until the roster says that it is back.
            let left_at = self.cx.members.roster().member(disk.id).and_then(|member| member.left_at);
            let clock = Clock { time: self.cx.members.serial(), frame: left_at.unwrap_or(meta.durable_frame()) };
            if disk.condition().is_writable() && disk.unless_hung(disk.advance_clock(clock)).await? {
                CLOCKS.put(&mut meta.begin(), disk.id, &clock.time);
                self.advanced.lock().insert(disk.id, Instant::now());
            }
            Ok(())
        };
        join_all(disks.iter().map(advance).collect::<Vec<_>>()).await.into_iter().collect()
    }
}

/// The time that a disk's clock must have reached. `None` if it has never been written.
pub async fn recorded(meta: &Meta, disk: DiskId) -> Outcome<Option<Serial>> {
    match CLOCKS.get(meta, disk).await {
        Err(Fault::Corrupt) => Ok(Some(Serial(u64::MAX))),
        time => time,
    }
}

/// What the disks showed when they were found.
pub struct Readings {
    clocks: Vec<(DiskId, Clock)>,
    /// Those that have missed more changes to the roster than one crash explains.
    old_labels: Vec<DiskId>,
}

impl Readings {
    pub fn of(Gathering { roster, present, .. }: &Gathering) -> Readings {
        let is_old = |member: &&Member| {
            !member.away
                && present.get(&member.id).is_some_and(|it| it.label.roster.epoch.saturating_add(1) < roster.epoch)
        };
        Readings {
            clocks: present.iter().map(|(id, found)| (*id, found.clock)).collect(),
            old_labels: roster.members.iter().filter(is_old).map(|member| member.id).collect(),
        }
    }

    pub fn expected(&self) -> Expected {
        let frame = self.clocks.iter().map(|(_, clock)| clock.frame).max().unwrap_or(0);
        Expected { behind: self.old_labels.clone(), frame, is_forced: false }
    }

    /// The disks that have gone back in time. One that has never had a clock is judged by its label, and gets one.
    pub async fn behind(&self, members: &Members, meta: &Meta) -> Outcome<Vec<DiskId>> {
        let mut behind = Vec::new();
        for (disk, clock) in &self.clocks {
            let is_behind = match recorded(meta, *disk).await? {
                Some(time) => clock.time < time,
                None if meta.census().iter().any(|(class, _)| class.disks.contains(disk)) => {
                    members.disk(*disk).make_clock_due();
                    members.roster().clean && self.old_labels.contains(disk)
                }
                None => false,
            };
            behind.extend(is_behind.then_some(*disk));
        }
        Ok(behind)
    }
}

/// Whether a disk that the pool was mounted without has seen commits that the pool has not. After a crash, one frame more
/// proves nothing, since it may have been stopped on its way to the other replicas.
pub async fn is_ahead(workers: &Arc<Workers>, member: &Member, found: &Found) -> bool {
    let (Some(left_at), folder) = (member.left_at, found.folder.clone()) else { return false };
    let logged = workers.compute(move || Meta::last_logged(&*folder, left_at)).await;
    found.clock.frame > left_at || logged.is_ok_and(|frame| frame > left_at + u64::from(!member.left_clean))
}

/// Refuses disks of which one is ahead. With `one_half` it keeps those on the side that `source` names instead.
pub async fn require_one_history(
    workers: &Arc<Workers>,
    gathering: &mut Gathering,
    source: &[PathBuf],
    one_half: bool,
) -> Result<(), DiscoveryError> {
    let (mut ahead, mut others) = (Vec::new(), Vec::new());
    for member in &gathering.roster.members {
        let Some(found) = gathering.present.get(&member.id) else { continue };
        if is_ahead(workers, member, found).await { &mut ahead } else { &mut others }.push((member.id, found.clone()));
    }
    let (Some((_, newer)), Some((_, older))) = (ahead.first(), others.first()) else { return Ok(()) };
    if !one_half {
        return Err(DiscoveryError::Overtaken { older: older.path.clone(), newer: newer.path.clone() });
    }
    if others.iter().all(|(_, found)| !source.contains(&found.path.to_path())) {
        (gathering.roster, others) = (newer.label.roster.clone(), ahead);
    }
    gathering.present = others.into_iter().collect();
    Ok(())
}
