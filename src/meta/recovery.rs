//! Bringing the table up: from nothing, or from whatever replicas a shutdown or a crash left.

use super::Meta;
use super::frame::{self, FrameId};
use super::log::{LogContents, Logs};
use super::overlay::Changes;
use super::records::decode;
use super::replay::{self, Candidate};
use super::replica::Replica;
use super::state::Live;
use super::store::{self, Applied, Opening, Store};
use super::tables::{COUNTERS, GAPS, TALLIES};
use super::view::View;
use crate::disk::{Disk, Fault, Lane, Members, Outcome, on_all};
use crate::ids::DiskId;
use crate::io::Volume;
use crate::plan::Tally;
use bytes::Bytes;
use std::collections::BTreeMap;
use std::sync::Arc;

/// What the disks' labels and clocks say of the table.
#[derive(Default)]
pub struct Expected {
    /// Disks that are older images of themselves.
    pub behind: Vec<DiskId>,
    /// A frame that was durable.
    pub frame: u64,
    /// Goes on even if no disk can read all of its logs.
    pub is_forced: bool,
}

fn cache_size(members: &Members) -> usize {
    members.shared.settings().metadata_cache as usize / 9
}

pub(super) async fn open_store(
    members: &Members,
    disk: &Arc<Disk>,
    name: &'static str,
    opening: Opening,
    corrects: bool,
) -> Outcome<Arc<Store>> {
    let (cache, disk_there) = (cache_size(members), disk.clone());
    let open = move |folder: &dyn Volume| Store::open(folder, name, disk_there, opening, cache, corrects).map(Arc::new);
    disk.commit(Lane::Foreground, open).await
}

/// A replica, and how far its store has got, if it can tell.
type Opened = (Arc<Replica>, Option<Applied>);

async fn open_replica(members: &Members, disk: &Arc<Disk>, opening: Opening) -> Outcome<Opened> {
    let (cache, disk_there) = (cache_size(members), disk.clone());
    disk.commit(Lane::Foreground, move |folder| {
        let open = |corrects| Store::open(folder, store::FILE, disk_there.clone(), opening, cache, corrects);
        let store = match open(false) {
            Err(error) if error.kind() == std::io::ErrorKind::InvalidData => open(true)?,
            store => store?,
        };
        let logs =
            (opening != Opening::Read).then(|| disk_there.retry_on_shortage(|| Logs::open(folder))).transpose()?;
        let applied = store.read_applied()?;
        let is_tainted =
            store.pages.is_correcting() || store.is_diverting() || (applied.is_none() && opening != Opening::Create);
        let replica = Replica::new(disk_there, Arc::new(store), logs)?;
        replica.tainted.store(is_tainted, std::sync::atomic::Ordering::Relaxed);
        Ok((replica, applied))
    })
    .await
}

/// Does some work on each disk, and says in the log where it fails.
async fn on_each<'a, T, F: Future<Output = Outcome<T>>>(
    disks: &'a [Arc<Disk>],
    work: impl Fn(&'a Arc<Disk>) -> F,
) -> Outcome<BTreeMap<DiskId, T>> {
    let outcomes = on_all(disks.iter().map(|disk| (disk, work(disk))).collect()).await;
    let (mut done, mut failure) = (BTreeMap::new(), Fault::Absent);
    for (disk, outcome) in disks.iter().zip(outcomes) {
        match outcome {
            Ok(outcome) => drop(done.insert(disk.id, outcome)),
            Err(Fault::Absent) => {}
            // The replica is not at fault, so it must not be left out and then struck off the roster.
            Err(fault) if fault.is_process_limit() => return Err(fault),
            Err(fault) => {
                log::warn!("the metadata on {} cannot be opened: {fault}", disk.path());
                failure = fault;
            }
        }
    }
    if done.is_empty() { Err(failure) } else { Ok(done) }
}

pub(super) async fn create(members: Arc<Members>, disks: &[DiskId]) -> Outcome<Arc<Meta>> {
    let disks: Vec<_> = disks.iter().map(|disk| members.disk(*disk)).collect();
    let opened = on_each(&disks, |disk| open_replica(&members, disk, Opening::Create)).await?;
    let mut live = Live { replicas: opened.into_values().map(|(replica, _)| replica).collect(), ..Live::default() };
    live.overlay.freeze(0);
    let meta = Meta::new(members, live);
    meta.start_logging().await.map(|()| meta)
}

pub(super) async fn open(members: Arc<Members>, expected: &Expected) -> Outcome<Arc<Meta>> {
    let (roster, opening) = (members.roster(), if members.shared.read_only { Opening::Read } else { Opening::Write });
    let disks: Vec<_> = roster.replicas.iter().map(|disk| members.disk(*disk)).collect();
    let mut opened = on_each(&disks, |disk| open_replica(&members, disk, opening)).await?;

    // A log counts even where the store beside it does not open.
    let oldest = opened.values().map(|(_, applied)| applied.map_or(0, |applied| applied.frame)).min().unwrap_or(0);
    let thorough = !roster.clean || opened.values().any(|(_, applied)| applied.is_none());
    let scans = on_each(&disks, |disk| {
        let disk_there = disk.clone();
        disk.call(Lane::Foreground, move |folder| {
            LogContents::read(folder, oldest, thorough, || disk_there.note_read())
        })
    });
    let scans = scans.await?;
    let is_unread = thorough && scans.values().all(|scan| scan.is_incomplete);
    if is_unread && !expected.is_forced {
        return Err(Fault::System(rustix::io::Errno::IO));
    }
    let opened: Vec<_> = roster.replicas.iter().filter_map(|disk| opened.remove(disk)).collect();
    let candidate = |(replica, applied): &Opened| Candidate {
        applied: *applied,
        newest: scans.get(&replica.disk.id).and_then(LogContents::newest),
        is_behind: expected.behind.contains(&replica.disk.id),
    };
    let candidates: Vec<_> = opened.iter().map(candidate).collect();
    let logged: BTreeMap<FrameId, Bytes> = scans.into_values().flat_map(|scan| scan.frames).collect();
    let replay = replay::plan(&candidates, &logged.keys().copied().collect()).ok_or(Fault::Corrupt)?;

    let mut live = Live { frame: replay.last.max(expected.frame), ..Live::default() };
    live.replicas = replay.stores.iter().map(|number| opened[*number].0.clone()).collect();
    for id in &replay.frames {
        live.overlay.logged.extend::<Changes>(frame::changes(&logged[id])?);
    }
    live.overlay.freeze(live.frame);
    let meta = Meta::new(members, live);
    read_totals(&meta).await?;
    if is_unread || replay.missing > 0 || expected.frame > replay.last {
        meta.note_lost_frames();
    }
    Ok(meta)
}

pub(super) fn last_logged(folder: &dyn Volume, after: u64) -> std::io::Result<u64> {
    Ok(LogContents::read(folder, after, true, || ())?.newest().map_or(after, |id| id.number))
}

/// Loads what is kept in memory throughout. Where some of it is lost, mending the table counts it again.
async fn read_totals(meta: &Meta) -> Outcome {
    for (_, gap) in GAPS.scan(meta).surviving().all().await? {
        meta.live.lock().lost.add(gap);
    }
    // A store that was built across a gap may be the only one that knows of it.
    let replicas = meta.live.lock().replicas.clone();
    for alone in replicas.chunks(1) {
        let gaps = |view: &View| view.slice(&GAPS.prefix(), &GAPS.prefix(), usize::MAX);
        for (key, gap) in
            meta.reader.read_stores(alone, Lane::Foreground, gaps).await.map_or(Vec::new(), |slice| slice.rows)
        {
            let live = &mut *meta.live.lock();
            if let (None, Some(gap)) = (live.overlay.get(&key), gap) {
                live.lost.add(decode(&gap)?);
            }
        }
    }
    let counters = COUNTERS.scan(meta).surviving().next().await?;
    let census = TALLIES.scan(meta).surviving().all().await?;
    let census = census.into_iter().map(|(class, (chunks, bytes))| (class, Tally { chunks, bytes })).collect();
    let live = &mut *meta.live.lock();
    (live.counters, live.census) = (counters.map(|((), counters)| counters).unwrap_or_default(), census);
    Ok(())
}
