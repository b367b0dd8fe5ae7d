//! Telling when a disk is absent, slow, hung, damaged or failing.

use super::errors::ErrorRecord;
use super::flow::{self, Admission, Flow, Silence};
use super::folder::Folder;
use super::{ErrorCounts, Fault, FileName, Lane, Outcome, Pace, Shared};
use crate::events::{self, Kind, Level};
use crate::io::{self, Ailment, BLOCK, Buffer, Priority, Stopwatch, Volume, until};
use crate::report::Traffic;
use crate::text::Text;
use event_listener::Event;
use parking_lot::Mutex;
use std::collections::VecDeque;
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

struct State {
    path: Text,
    folder: Option<Arc<Folder>>,
    /// How often it has been attached. What was unsynced during one attachment may be gone in the next.
    attachments: u32,
    flow: Flow,
    watched: bool,
    slow: bool,
    hung: bool,
    damaged: bool,
    unmounted: bool,
    out_since: Option<Stopwatch>,
    recent_errors: VecDeque<Instant>,
    errors: ErrorRecord,
}

/// One lock covers the attachment, the open requests and the verdict, so that a request that ends can lift a hang.
pub(super) struct Health {
    shared: Arc<Shared>,
    state: Mutex<State>,
    condition_changed: Event,
}

impl Health {
    pub fn new(shared: &Arc<Shared>, path: Text) -> Arc<Self> {
        let now = Instant::now();
        let state = State {
            path,
            folder: None,
            attachments: 0,
            flow: Flow::new(now),
            watched: false,
            slow: false,
            hung: false,
            damaged: false,
            unmounted: false,
            out_since: None,
            recent_errors: VecDeque::new(),
            errors: ErrorRecord::default(),
        };
        Arc::new(Self { shared: shared.clone(), state: Mutex::new(state), condition_changed: Event::new() })
    }

    /// Takes the pool's folder on this disk, already locked, into use. Past errors do not keep it damaged.
    pub fn attach(&self, path: Text, volume: Arc<dyn Volume>) {
        let mut state = self.state.lock();
        (state.path, state.folder, state.damaged) = (path, Some(Arc::new(Folder::new(volume))), false);
        (state.unmounted, state.out_since) = (false, None);
        state.attachments += 1;
        self.shared.deletions.ring();
        state.recent_errors.clear();
        self.announce();
    }

    pub fn path(&self) -> Text {
        self.state.lock().path.clone()
    }

    /// Changes whenever the disk is attached anew, which may have dropped writes that were not synced.
    pub fn attachment(&self) -> u32 {
        self.state.lock().attachments
    }

    /// Requests that it has not yet answered.
    pub fn load(&self) -> usize {
        self.state.lock().flow.load()
    }

    /// Foreground and background.
    pub fn traffic(&self) -> (Traffic, Traffic) {
        let flow = &self.state.lock().flow;
        (flow.foreground.clone(), flow.background.clone())
    }

    /// Seconds that a write would take, by what the disk has shown.
    pub fn cost(&self, bytes: usize, seeks: bool) -> f64 {
        self.state.lock().flow.cost(bytes, seeks)
    }

    /// Blocks to put in the next request of a long read or write.
    pub fn piece(&self, lane: Lane) -> u32 {
        let bytes = match lane {
            Lane::Foreground => Buffer::LARGEST,
            Lane::Background(pace) => self.state.lock().flow.piece(pace, Instant::now()),
        };
        (bytes / BLOCK) as u32
    }

    pub fn folder(&self) -> Outcome<Arc<Folder>> {
        self.state.lock().folder.clone().ok_or(Fault::Absent)
    }

    /// Makes the disk absent, and returns the folder that it had.
    pub fn take_folder(&self) -> Option<Arc<Folder>> {
        let folder = self.state.lock().folder.take();
        self.announce();
        folder
    }

    pub fn admit(&self, pace: Pace) -> Admission {
        self.state.lock().flow.admit(pace, Instant::now())
    }

    /// Returns the request's priority, and the number to end it by.
    pub fn begin_request(
        &self,
        kind: flow::Kind,
        lane: Lane,
        admitted: Option<Priority>,
    ) -> Outcome<(Priority, usize)> {
        let (now, mut state) = (Instant::now(), self.state.lock());
        state.folder.as_ref().ok_or(Fault::Absent)?;
        let priority = admitted.unwrap_or_else(|| state.flow.priority(lane, now));
        Ok((priority, state.flow.begin(kind, lane, priority, now)))
    }

    pub fn end_request(&self, number: usize) {
        let mut state = self.state.lock();
        state.flow.end(number, Instant::now());
        // Only once every old request has ended, or a late write could land on top of a newer one.
        if state.hung && state.flow.load() == 0 {
            self.tell(&state, Level::Info, Kind::Disk, "answers again");
            (state.hung, state.slow, state.out_since) = (false, false, None);
            self.announce();
        }
    }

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

    fn tell(&self, state: &State, level: Level, kind: Kind, what: &str) {
        self.shared
            .events
            .record(events::Event::new(level, kind, format!("disk {} {what}", state.path)).on(state.path.clone()));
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

    /// Takes in what the kernel said of the filesystem, unless the disk has been attached anew since `attachment`.
    pub fn note_ailment(&self, attachment: u32, ailment: Option<Ailment>) {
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

    fn announce(&self) {
        self.condition_changed.notify(usize::MAX);
        self.shared.news.ring();
    }

    pub fn blame(&self, fault: Fault) {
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

    /// Returns once it is not hung.
    pub async fn answers(&self) {
        until(&self.condition_changed, || self.condition() != Condition::Hung).await;
    }

    /// Returns whether the caller is to start [`Health::watch`], since nobody else has.
    pub fn claim_watch(&self) -> bool {
        !std::mem::replace(&mut self.state.lock().watched, true)
    }

    /// Times the open requests until none is left. `probe` starts a foreground request, and must not wait for it.
    pub async fn watch(&self, probe: impl Fn()) {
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
                probe();
            }
            if state.flow.load() == 0 {
                state.watched = false;
                return;
            }
        }
    }
}
