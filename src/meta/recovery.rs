//! Bringing the table up: from nothing, or from whatever replicas a shutdown or a crash left.

use super::overlay::Changes;
use super::records::decode;
use super::replica::{Applied, Opening, Replica};
use super::table::Live;
use super::{Meta, Row};
use crate::disk::{Disk, Fault, Lane, Members, Outcome, on_all};
use crate::ids::DiskId;
use crate::plan::Tally;
use crate::units::MIB;
use std::collections::BTreeMap;
use std::sync::Arc;

/// Bounds the overlay's memory and the time to replay. Small disks get less, so that it fits their reserve.
const CHECKPOINT_VOLUME: u64 = 16 * MIB;

pub(super) async fn open_replica(members: &Members, disk: &Arc<Disk>, opening: Opening) -> Outcome<Replica> {
    let (cache, disk_there) = (members.shared.settings().metadata_cache as usize / 9, disk.clone());
    disk.commit(Lane::Foreground, move |folder| Replica::open(folder, disk_there, opening, cache)).await
}

/// A replica, how far its store has got, and the frames in its logs.
type Opened = (Arc<Replica>, Applied, BTreeMap<u64, Changes>);

async fn open_with_log(members: &Members, disk: &Arc<Disk>, opening: Opening) -> Outcome<Opened> {
    let replica = Arc::new(open_replica(members, disk, opening).await?);
    disk.call(Lane::Foreground, move |_| {
        let applied = replica.applied()?;
        let frames = replica.frames(applied);
        Ok((replica, applied, frames))
    })
    .await
}

impl Meta {
    /// Makes an empty table on these disks.
    pub async fn create(members: Arc<Members>, disks: &[DiskId]) -> Outcome<Arc<Meta>> {
        let meta = Meta::recover(members, disks, Opening::Create).await?;
        meta.start_logging().await?;
        Ok(meta)
    }

    /// Reads the table, and changes nothing yet.
    pub async fn open(members: Arc<Members>) -> Outcome<Arc<Meta>> {
        let opening = if members.shared.read_only { Opening::Read } else { Opening::Write };
        let listed = members.roster().replicas.clone();
        Meta::recover(members, &listed, opening).await
    }

    /// Brings every replica to the same frame and gives them this mount's salt. It must come before any change.
    pub async fn start_logging(&self) -> Outcome {
        let frame = self.live.lock().frame;
        self.apply_frozen(frame, &mut None).await
    }

    async fn recover(members: Arc<Members>, listed: &[DiskId], opening: Opening) -> Outcome<Arc<Meta>> {
        let disks: Vec<_> = listed.iter().map(|disk| members.disk(*disk)).collect();
        let outcomes = on_all(disks.iter().map(|disk| (disk, open_with_log(&members, disk, opening))).collect()).await;
        let (mut opened, mut frames, mut failure) = (Vec::new(), BTreeMap::new(), Fault::Absent);
        for (disk, outcome) in disks.iter().zip(outcomes) {
            match outcome {
                Ok((replica, applied, own_frames)) => {
                    frames.extend(own_frames);
                    opened.push((replica, applied.frame));
                }
                Err(Fault::Absent) => {}
                Err(fault) => {
                    log::warn!("the metadata on {} cannot be opened: {fault}", disk.path());
                    failure = fault;
                }
            }
        }

        // A frame that reached any log is as good as one that reached all, and covers for damage in the others.
        let reach = |applied: u64| (applied..u64::MAX).find(|frame| !frames.contains_key(&(frame + 1)));
        let last = opened.iter().filter_map(|(_, applied)| reach(*applied)).max().ok_or(failure)?;
        opened.retain(|(_, applied)| reach(*applied) == Some(last));
        let first = opened.iter().map(|(_, applied)| *applied).min().unwrap_or(last);
        let mut live = Live { frame: last, ..Live::default() };
        let replayed = frames.into_iter().filter(|(frame, _)| first < *frame && *frame <= last);
        live.overlay.frozen = Arc::new(replayed.flat_map(|(_, changes)| changes).collect());
        live.replicas = opened.into_iter().map(|(replica, _)| replica).collect();

        let roster = members.roster();
        let least_reserve = roster.members.iter().map(|member| members.usage(member).reserve).min().unwrap_or(0);
        let meta = Meta {
            changed: Default::default(),
            geometry: roster.chunk_size,
            members,
            live: live.into(),
            durable: last.into(),
            salt: uuid::Uuid::new_v4().as_u64_pair().1,
            stores: Default::default(),
            log: Default::default(),
            checkpoint_started: false.into(),
            checkpoint_volume: CHECKPOINT_VOLUME.min(least_reserve / 6) as usize,
        };
        let counters = meta.get(Row::Counters.key()).await?.unwrap_or_default();
        let census = meta.scan(Row::Tally.key()).all(|key, value| {
            let (chunks, bytes) = decode(value)?;
            Ok((key.to_class()?, Tally { chunks, bytes }))
        });
        let census = census.await?.into_iter().collect();
        {
            let live = &mut *meta.live.lock();
            (live.counters, live.census) = (counters, census);
        }
        Ok(Arc::new(meta))
    }
}
