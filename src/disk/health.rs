//! Telling when a disk is slow, hung, damaged or failing.

use super::device::State;
use super::flow::Silence;
use super::{Disk, ErrorCounts, FOLDER, Fault, FileName, Lane, Outcome, label};
use crate::events::{Event, Kind, Level};
use crate::io::{self, Access, Ailment, BLOCK, Buffer, Stopwatch, Volume, until};
use futures_util::future::BoxFuture;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// After this long without an answer, reads try another copy too.
const SLOW: Duration = Duration::from_millis(600);
const WATCH_INTERVAL: Duration = Duration::from_millis(200);

/// How a disk is doing, best first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Condition {
    Good,
    /// Has not answered for a moment; it may be spinning up.
    Slow,
    Damaged,
    Hung,
    Absent,
}

impl Condition {
    /// Whether new data should go there.
    pub fn is_writable(self) -> bool {
        self <= Condition::Slow
    }

    /// Whether it is worth asking at all.
    pub fn is_reachable(self) -> bool {
        self <= Condition::Damaged
    }
}

impl Disk {
    pub fn condition(&self) -> Condition {
        match &*self.state.lock() {
            State { folder: None, .. } => Condition::Absent,
            State { hung: true, .. } => Condition::Hung,
            State { damaged: true, .. } => Condition::Damaged,
            State { slow: true, .. } => Condition::Slow,
            _ => Condition::Good,
        }
    }

    pub fn is_damaged(&self) -> bool {
        self.state.lock().damaged
    }

    /// Whether its filesystem is left only because the pool has it open.
    pub fn is_unmounted(&self) -> bool {
        let state = self.state.lock();
        state.unmounted && state.folder.is_some()
    }

    /// How long the daemon has run with it hung, or absent.
    pub fn out_for(&self) -> Duration {
        match &mut *self.state.lock() {
            State { folder: Some(_), hung: false, .. } => Duration::ZERO,
            state => state.out_since.get_or_insert_with(Stopwatch::start).elapsed(),
        }
    }

    /// Records an event that reads "disk PATH `what`".
    pub fn record(&self, level: Level, kind: Kind, what: &str) {
        self.tell(&self.state.lock(), level, kind, what);
    }

    pub(super) fn tell(&self, state: &State, level: Level, kind: Kind, what: &str) {
        self.shared
            .events
            .record(Event::new(level, kind, format!("disk {} {what}", state.path)).on(state.path.clone()));
    }

    pub fn errors(&self) -> ErrorCounts {
        self.state.lock().errors.counts()
    }

    pub fn add_errors(&self, errors: ErrorCounts) {
        self.state.lock().errors.add(errors);
    }

    pub fn clear_errors(&self) {
        self.state.lock().errors = Default::default();
    }

    /// Counts a read of a chunk file that ended in `fault`.
    pub fn note_bad_chunk(&self, name: FileName, fault: Fault) {
        let state = &mut *self.state.lock();
        if matches!(fault, Fault::Corrupt | Fault::Vanished) {
            state.errors.add(ErrorCounts { checksum: 1, ..ErrorCounts::default() });
            self.tell(state, Level::Warning, Kind::Fault, &format!("has a bad copy, {}: {fault}", name.path()));
        }
        // A missing file was deleted by somebody, which is no rot, and a burst of I/O errors has made the disk damaged already.
        let is_rot = fault == Fault::Corrupt || (fault.blames_disk() && !state.damaged);
        if is_rot && state.errors.note_bad(name.serial) {
            self.tell(state, Level::Error, Kind::Disk, "keeps spoiling data; `keelfs status` says what to do");
        }
    }

    /// If the file goes bad again, that counts anew.
    pub fn note_whole_chunk(&self, name: FileName) {
        self.state.lock().errors.note_whole(name.serial);
    }

    /// Asks the kernel whether the disk's filesystem still works, which lets a sleeping drive sleep.
    pub async fn inspect(self: &Arc<Self>) {
        if self.condition() != Condition::Good {
            return;
        }
        let (attachment, path, write) = (self.attachment(), self.path().to_path().join(FOLDER), !self.shared.read_only);
        let look = move |folder: &dyn Volume| Ok(folder.ailment(&path, label::FILES[0], write));
        let Ok(ailment) = self.call(Lane::Foreground, look).await else { return };
        let state = &mut *self.state.lock();
        let was_unmounted = state.unmounted;
        match ailment {
            _ if state.attachments != attachment => {}
            // It stays in use, since it may hold the only copy of something, or be about to.
            Some(Ailment::Unmounted) | None => {
                state.unmounted = ailment.is_some();
                match (was_unmounted, state.unmounted) {
                    (false, true) => self.tell(state, Level::Error, Kind::Disk, "is no longer mounted; mount it again"),
                    (true, false) => self.tell(state, Level::Info, Kind::Disk, "is mounted again"),
                    _ => {}
                }
            }
            Some(ailment) => self.mark_damaged(state, &format!(": {ailment}")),
        }
    }

    /// Takes the mark of damage off a disk that is still attached.
    pub fn clear_damaged(&self) {
        let mut state = self.state.lock();
        state.damaged = false;
        state.recent_errors.clear();
        self.announce();
    }

    /// Tells the hang detector that a long call has just had a sync answered by the device.
    pub fn note_synced(&self) {
        self.state.lock().flow.progress(true, Instant::now());
    }

    /// The same for a read, which says nothing of whether the disk takes writes.
    pub fn note_read(&self) {
        self.state.lock().flow.progress(false, Instant::now());
    }

    pub(super) fn announce(&self) {
        self.condition_changed.notify(usize::MAX);
        self.shared.news.ring();
    }

    pub(super) fn blame(&self, fault: Fault) {
        if fault == Fault::NoSpace {
            self.ledger.lock().note_full();
        }
        if !fault.blames_disk() {
            return;
        }
        let (settings, mut state) = (self.shared.settings(), self.state.lock());
        state.errors.add(ErrorCounts { io: 1, ..ErrorCounts::default() });
        if !state.damaged {
            self.tell(&state, Level::Warning, Kind::Fault, &format!("failed a request: {fault}"));
            state.recent_errors.retain(|error| error.elapsed() < settings.error_window);
            state.recent_errors.push_back(Instant::now());
            if state.recent_errors.len() > settings.error_limit.into() {
                drop(state);
                self.set_damaged();
            }
        }
    }

    /// Marks it damaged. It is still read where no other copy is left.
    pub fn set_damaged(&self) {
        self.mark_damaged(&mut self.state.lock(), "");
    }

    fn mark_damaged(&self, state: &mut State, cause: &str) {
        if !std::mem::replace(&mut state.damaged, true) {
            self.tell(state, Level::Error, Kind::Disk, &format!("is damaged{cause}; `keelfs status` says what to do"));
            self.announce();
        }
    }

    /// Returns once the disk has gone without answering for a moment, or with `for_good`, for the whole timeout.
    pub async fn stalls(&self, for_good: bool) {
        until(&self.condition_changed, || {
            let state = self.state.lock();
            state.hung || (state.slow && !for_good)
        })
        .await;
    }

    pub async fn unless_hung<T>(&self, work: impl Future<Output = Outcome<T>>) -> Outcome<T> {
        io::either(work, self.stalls(true)).await.unwrap_or(Err(Fault::Hung))
    }

    pub(super) async fn watch(self: Arc<Self>) {
        let (mut stopwatch, mut silence) = (Stopwatch::start(), Silence::default());
        loop {
            io::sleep(WATCH_INTERVAL).await;
            let (timeout, mut state) = (self.shared.settings().timeout, self.state.lock());
            silence = silence.go_on(stopwatch.lap(), state.flow.silence(Instant::now()));
            let Silence { total, partial: stalled, with_idle } = silence;
            if state.slow != (total > SLOW) {
                state.slow = !state.slow;
                self.condition_changed.notify(usize::MAX);
            }
            if stalled > timeout && !std::mem::replace(&mut state.hung, true) {
                let what = format!("has not answered for {} s; going on without it", stalled.as_secs());
                self.tell(&state, Level::Error, Kind::Disk, &what);
                state.out_since = Some(Stopwatch::start());
                self.announce();
            }
            if with_idle > timeout / 2 && stalled.is_zero() {
                self.shared.workers.spawn(self.clone().probe_for_hang());
            }
            if state.flow.load() == 0 {
                state.watched = false;
                return;
            }
        }
    }

    /// An unanswered request in the idle class may be starved rather than hung. A foreground read tells which.
    fn probe_for_hang(self: Arc<Self>) -> BoxFuture<'static, ()> {
        let access = Access { direct: true, ..Access::default() };
        let read = move |folder: &dyn Volume| folder.open(label::FILES[0], access)?.read(&mut Buffer::new(BLOCK), 0);
        Box::pin(async move {
            let _ = self.commit(Lane::Foreground, read).await;
        })
    }
}
