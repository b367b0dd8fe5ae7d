//! Carrying out transfers: how many moves go at once, and when their syncs are batched.

use super::picker::{Pick, Picker, Quota};
use crate::disk::{Fault, Outcome};
use crate::ids::{ChunkKey, DiskId, SubclusterId};
use crate::io::{self, Latch};
use crate::jobs::Board;
use crate::plan::{Crossing, difference};
use crate::pool::Pool;
use crate::report::WorkKind;
use crate::settings::{Mode, Settings};
use crate::store::{Order, Staged};
use crate::units::MIB;
use futures_util::future::BoxFuture;
use futures_util::stream::{FuturesUnordered, StreamExt};
use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

/// A move holds its chunk in memory between the disks.
const MEMORY: u64 = 96 * MIB;
/// One sync of a disk covers the moves of this long, or this many.
const BATCH_TIME: Duration = Duration::from_secs(2);
const BATCH_SIZE: usize = 512;
/// A disk's moves go one after another. These many keep the next one ready.
const QUEUED_ON_SOURCE: usize = 2;
const QUEUED_ON_DESTINATION: usize = 6;
/// Classes that are being worked through at one time.
const OPEN_CLASSES: usize = 256;
const MOST_COPYING: usize = 128;
const CHECK_EVERY: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Resource {
    Pool,
    From(DiskId),
    To(DiskId),
    Disk(DiskId),
    OutOf(SubclusterId),
    Into(SubclusterId),
}

/// What a move occupies, each with the most moves that may share it. A repair does not read the disk that it
/// replaces, but other copies from all over the pool.
fn needs(
    order: &Order,
    crossing: Option<Crossing>,
    mode: Mode,
    settings: &Settings,
    reads_losses: bool,
) -> Vec<(Resource, usize)> {
    let gains = difference(&order.to, &order.from.disks);
    let losses = difference(&order.from.disks, &order.to).filter(|_| reads_losses);
    let mut needs: Vec<_> = match mode {
        Mode::Slow => vec![(Resource::Pool, 1)],
        Mode::Fast => gains.chain(losses).map(|disk| (Resource::Disk(disk), settings.limit.into())).collect(),
        Mode::Auto | Mode::Off => {
            let sources = losses.map(|disk| (Resource::From(disk), QUEUED_ON_SOURCE));
            gains.map(|disk| (Resource::To(disk), QUEUED_ON_DESTINATION)).chain(sources).collect()
        }
    };
    if let Some(Crossing { from, to, far, .. }) = crossing {
        let (out_of, into) =
            if far { (settings.far_out, settings.far_in) } else { (settings.near_out, settings.near_in) };
        needs.extend([(Resource::OutOf(from), out_of.into()), (Resource::Into(to), into.into())]);
    }
    needs
}

/// Slow mode rests so that moving takes only its share of the time.
fn rest_after(took: Duration, utilization: u8) -> Duration {
    took.mul_f64(100.0 / f64::from(utilization.max(1)) - 1.0)
}

enum Event {
    Staged {
        pick: Pick,
        order: Arc<Order>,
        needs: Vec<(Resource, usize)>,
        took: Duration,
        outcome: Outcome<Option<Box<Staged>>>,
    },
    Switched(Vec<(ChunkKey, Outcome)>),
}

/// One pass over the transfers of one urgency.
pub struct Run<'a> {
    pool: &'a Arc<Pool>,
    board: &'a Board,
    kind: WorkKind,
    mode: Mode,
    cancel: Arc<Latch>,
    pickers: VecDeque<Picker>,
    /// Chunks that could not be moved, which are not tried again in this situation.
    failed: &'a mut BTreeMap<ChunkKey, Fault>,
    running: FuturesUnordered<BoxFuture<'static, Event>>,
    taken: BTreeMap<Resource, usize>,
    copying: usize,
    memory: u64,
    not_before: Instant,
    staged: Vec<Staged>,
    staged_since: Instant,
    is_switching: bool,
    moved: u64,
}

impl<'a> Run<'a> {
    pub fn new(
        pool: &'a Arc<Pool>,
        board: &'a Board,
        kind: WorkKind,
        mode: Mode,
        cancel: Arc<Latch>,
        pickers: Vec<Picker>,
        failed: &'a mut BTreeMap<ChunkKey, Fault>,
    ) -> Run<'a> {
        let (running, taken, staged, now) = (FuturesUnordered::new(), BTreeMap::new(), Vec::new(), Instant::now());
        let pickers = pickers.into();
        Run {
            pool,
            board,
            kind,
            mode,
            cancel,
            pickers,
            failed,
            running,
            taken,
            copying: 0,
            memory: 0,
            not_before: now,
            staged,
            staged_since: now,
            is_switching: false,
            moved: 0,
        }
    }

    /// Returns how many chunks it moved. It ends early once `is_outdated` says that a new plan is needed.
    pub async fn go(mut self, is_outdated: impl Fn() -> bool) -> Outcome<u64> {
        let (mut looked, mut outcome) = (Instant::now(), Ok(()));
        loop {
            if looked.elapsed() >= CHECK_EVERY {
                looked = Instant::now();
                if is_outdated() {
                    self.cancel.set();
                }
            }
            if self.cancel.is_set() || self.pool.stopping.is_set() || outcome.is_err() {
                self.cancel.set();
                self.pickers.clear();
            }
            outcome = outcome.and(self.start_moves().await);
            self.start_switch();
            if self.running.is_empty() && self.pickers.is_empty() {
                self.pool.store.space.set_busy(Default::default());
                return outcome.map(|()| self.moved);
            }
            let timeout = self
                .not_before
                .checked_duration_since(Instant::now())
                .map_or(CHECK_EVERY, |rest| rest.min(CHECK_EVERY));
            if self.running.is_empty() {
                io::sleep(timeout).await;
            } else if let Some(Some(event)) = io::within(timeout, self.running.next()).await {
                self.handle(event);
            }
        }
    }

    /// Goes round the open classes for as long as one of them can start a move.
    async fn start_moves(&mut self) -> Outcome {
        let (settings, mut refusals) = (self.pool.members.shared.settings(), 0);
        while refusals < self.pickers.len().min(OPEN_CLASSES)
            && self.staged.len() < 2 * BATCH_SIZE
            && Instant::now() >= self.not_before
            && let Some(mut picker) = self.pickers.pop_front()
        {
            picker.refill(&self.pool.meta, |key| self.failed.contains_key(&key)).await?;
            let Some(&pick) = picker.ready.front() else { continue };
            if self.try_start(pick, &picker.quotas[pick.quota], &settings) {
                picker.ready.pop_front();
                refusals = 0;
            } else {
                refusals += 1;
            }
            self.pickers.insert(self.pickers.len().min(OPEN_CLASSES - 1), picker);
        }
        Ok(())
    }

    fn try_start(&mut self, pick: Pick, quota: &Quota, settings: &Settings) -> bool {
        let needs = needs(&quota.order, quota.crossing, self.mode, settings, self.kind != WorkKind::Repair);
        let is_free = |(resource, most): &(Resource, usize)| self.taken.get(resource).is_none_or(|taken| taken < most);
        if !needs.iter().all(is_free)
            || (self.copying > 0 && self.memory + pick.bytes > MEMORY)
            || self.copying >= MOST_COPYING
        {
            return false;
        }
        needs.iter().for_each(|(resource, _)| *self.taken.entry(*resource).or_default() += 1);
        (self.copying, self.memory) = (self.copying + 1, self.memory + pick.bytes);
        self.not_before = Instant::now() + quota.crossing.map_or(Duration::ZERO, |crossing| crossing.rest);
        if self.mode == Mode::Fast {
            let disks = self
                .taken
                .keys()
                .filter_map(|resource| if let Resource::Disk(disk) = resource { Some(*disk) } else { None });
            self.pool.store.space.set_busy(disks.collect());
        }
        let (pool, order, started) = (self.pool.clone(), quota.order.clone(), Instant::now());
        self.running.push(Box::pin(self.pool.workers.launch(async move {
            let outcome = pool.store.mover.stage(pick.key, &order).await.map(|staged| staged.map(Box::new));
            Event::Staged { pick, order, needs, took: started.elapsed(), outcome }
        })));
        true
    }

    fn start_switch(&mut self) {
        let is_last = self.copying == 0 && self.pickers.is_empty();
        let is_due = is_last || self.staged.len() >= BATCH_SIZE || self.staged_since.elapsed() >= BATCH_TIME;
        if self.staged.is_empty() || self.is_switching || !is_due {
            return;
        }
        self.is_switching = true;
        let (pool, staged) = (self.pool.clone(), std::mem::take(&mut self.staged));
        self.running.push(Box::pin(self.pool.workers.launch(async move {
            let switched = pool.store.mover.switch(staged).await;
            // A failure here is the metadata's, which the next step meets too.
            let _ = pool.store.garbage.collect(None).await;
            Event::Switched(switched)
        })));
    }

    fn handle(&mut self, event: Event) {
        match event {
            Event::Staged { pick, order, needs, took, outcome } => {
                for (resource, _) in needs {
                    self.taken.entry(resource).and_modify(|taken| *taken -= 1);
                }
                self.taken.retain(|_, taken| *taken > 0);
                (self.copying, self.memory) = (self.copying - 1, self.memory - pick.bytes);
                if self.mode == Mode::Slow {
                    self.not_before =
                        Instant::now() + rest_after(took, self.pool.members.shared.settings().utilization);
                }
                match outcome {
                    Ok(Some(staged)) => {
                        let copies = difference(&order.to, &order.from.disks).count() as u64;
                        self.keep(*staged, pick.bytes * copies);
                    }
                    Ok(None) | Err(Fault::Cancelled) => {}
                    Err(fault) => {
                        self.failed.insert(pick.key, fault);
                        // The plan is out of date.
                        if fault == Fault::NoSpace {
                            self.cancel.set();
                        }
                    }
                }
            }
            Event::Switched(outcomes) => {
                self.is_switching = false;
                for (key, outcome) in outcomes {
                    match outcome {
                        Ok(()) => self.moved += 1,
                        Err(fault) => drop(self.failed.insert(key, fault)),
                    }
                }
            }
        }
    }

    fn keep(&mut self, staged: Staged, bytes: u64) {
        if self.staged.is_empty() {
            self.staged_since = Instant::now();
        }
        self.staged.push(staged);
        self.board.note_moved(self.kind, bytes);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::disk::Lane;
    use crate::plan::Class;

    fn needs_of(mode: Mode, crossing: Option<Crossing>) -> Vec<(Resource, usize)> {
        let from = Class { disks: [DiskId(0), DiskId(1)].into_iter().collect(), wanted: 2 };
        let to = [DiskId(1), DiskId(2)].into_iter().collect();
        let order = Order { from, to, lane: Lane::Foreground, salvage: false, cancel: Arc::default() };
        needs(&order, crossing, mode, &Settings::default(), true)
    }

    #[test]
    fn slow_mode_moves_one_chunk_and_then_rests_to_its_utilization() {
        assert_eq!(needs_of(Mode::Slow, None), [(Resource::Pool, 1)]);
        let rests = [20, 50, 100].map(|utilization| rest_after(Duration::from_secs(1), utilization).as_secs());
        assert_eq!(rests, [4, 1, 0]);
    }

    #[test]
    fn fast_mode_limits_source_and_destination_alike() {
        assert_eq!(needs_of(Mode::Fast, None), [(Resource::Disk(DiskId(2)), 4), (Resource::Disk(DiskId(0)), 4)]);
    }

    #[test]
    fn subclusters_have_separate_limits_in_and_out_for_far_and_near_pairs() {
        let (from, to) = (SubclusterId(0), SubclusterId(1));
        let limits = |far| needs_of(Mode::Slow, Some(Crossing { from, to, far, rest: Duration::ZERO })).split_off(1);
        assert_eq!(limits(true), [(Resource::OutOf(from), 5), (Resource::Into(to), 4)]);
        assert_eq!(limits(false), [(Resource::OutOf(from), 2), (Resource::Into(to), 1)]);
    }
}
