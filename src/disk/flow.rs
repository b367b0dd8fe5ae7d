//! What one disk is seen to do, and from that, when background I/O may use it.

use crate::io::{BLOCK, Priority};
use crate::report::Traffic;
use crate::units::{KIB, MIB};
use slab::Slab;
use std::time::{Duration, Instant};

/// How far back "busy" looks.
const MEMORY: Duration = Duration::from_millis(400);
/// Above this share of time with foreground requests waiting, the gaps are too short to use.
const SATURATED: f64 = 0.5;
/// After this long without a foreground request, nobody is there to keep waiting.
const DESERTED: Duration = Duration::from_secs(2);
/// A request up to this size takes about the time of getting there.
const SMALL_REQUEST: usize = 32 * KIB as usize;
const LARGEST_PIECE: usize = MIB as usize;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lane {
    Foreground,
    Background(Pace),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pace {
    /// Uses the gaps between foreground requests, and a trickle where there are none.
    Yielding,
    /// The same with a larger trickle, for data that is down to its last copy.
    Urgent,
    /// Does not wait for the foreground.
    Unyielding,
}

impl Lane {
    /// Requests that one long read or write keeps going.
    pub fn depth(self) -> usize {
        if self == Lane::Foreground { 32 } else { 4 }
    }
}

impl Pace {
    /// The share of a saturated disk's time that it takes.
    fn share(self) -> f64 {
        if self == Pace::Urgent { 0.15 } else { 0.035 }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Read(usize),
    Write(usize),
    Sync,
    /// May be served from the kernel's caches, so its end proves nothing about the device.
    Call,
}

struct Request {
    kind: Kind,
    lane: Lane,
    priority: Priority,
    started: Instant,
}

/// How long requests have waited in vain.
#[derive(Clone, Copy, Debug, Default)]
pub struct Silence {
    /// With no answer to any request.
    pub total: Duration,
    /// With none to a request of their own kind.
    pub partial: Duration,
    /// Like `total`, but counting requests in the idle class, which the scheduler may starve.
    pub with_idle: Duration,
}

impl Silence {
    /// The silence that counts against the disk, once the daemon has run for `ran` more and the clock shows `seen`.
    pub fn go_on(self, ran: Duration, seen: Silence) -> Silence {
        Silence {
            total: seen.total.min(self.total + ran),
            partial: seen.partial.min(self.partial + ran),
            with_idle: seen.with_idle.min(self.with_idle + ran),
        }
    }
}

pub enum Admission {
    Now(Priority),
    /// Ask again after this long, or when a request ends.
    Later(Duration),
}

pub struct Flow {
    requests: Slab<Request>,
    foreground_requests: usize,
    background_transfers: usize,
    /// The share of recent time with foreground requests waiting, as of `busy_as_of`.
    busy: f64,
    busy_as_of: Instant,
    last_foreground: Option<Instant>,
    last_progress: Instant,
    /// The same for writes and syncs alone. A frozen filesystem still serves reads.
    last_change: Instant,
    next_trickle: Instant,
    /// Seconds that a small request takes, and that each byte of a large one does.
    access_time: Option<f64>,
    byte_time: Option<f64>,
    pub foreground: Traffic,
    pub background: Traffic,
}

fn blend(average: &mut Option<f64>, sample: f64) {
    *average = Some(average.map_or(sample, |average| average + (sample - average) / 16.0));
}

impl Flow {
    pub fn new(now: Instant) -> Flow {
        Flow {
            requests: Slab::new(),
            foreground_requests: 0,
            background_transfers: 0,
            busy: 0.0,
            busy_as_of: now,
            last_foreground: None,
            last_progress: now,
            last_change: now,
            next_trickle: now,
            access_time: None,
            byte_time: None,
            foreground: Traffic::default(),
            background: Traffic::default(),
        }
    }

    fn busy(&self, now: Instant) -> f64 {
        let level = if self.foreground_requests > 0 { 1.0 } else { 0.0 };
        level + (self.busy - level) * (-(now - self.busy_as_of).div_duration_f64(MEMORY)).exp()
    }

    fn count(&mut self, request: &Request, change: isize, now: Instant) {
        match (request.lane, request.kind) {
            (_, Kind::Call) | (Lane::Background(_), Kind::Sync) => {}
            (Lane::Background(_), _) => self.background_transfers = self.background_transfers.strict_add_signed(change),
            (Lane::Foreground, kind) => {
                (self.busy, self.busy_as_of) = (self.busy(now), now);
                self.foreground_requests = self.foreground_requests.strict_add_signed(change);
                // A lone sync is usually the pool's own record of a move.
                if kind != Kind::Sync {
                    self.last_foreground = Some(now);
                }
            }
        }
    }

    pub fn begin(&mut self, kind: Kind, lane: Lane, priority: Priority, now: Instant) -> usize {
        let request = Request { kind, lane, priority, started: now };
        self.count(&request, 1, now);
        self.requests.insert(request)
    }

    pub fn end(&mut self, number: usize, now: Instant) {
        let request = self.requests.remove(number);
        self.count(&request, -1, now);
        // With a queue, the time since the previous answer is what this one cost.
        let service = now - self.last_progress.max(request.started);
        if request.kind != Kind::Call {
            self.progress(!matches!(request.kind, Kind::Read(_)), now);
        }
        let (Kind::Read(bytes) | Kind::Write(bytes)) = request.kind else { return };
        match bytes {
            ..=SMALL_REQUEST => blend(&mut self.access_time, service.as_secs_f64()),
            _ => blend(&mut self.byte_time, service.as_secs_f64() / bytes as f64),
        }
        let traffic = match request.lane {
            Lane::Foreground => &mut self.foreground,
            Lane::Background(pace) => {
                self.next_trickle = request.started + service.div_f64(pace.share()).min(DESERTED);
                &mut self.background
            }
        };
        traffic.record(matches!(request.kind, Kind::Write(_)), bytes, now - request.started);
    }

    pub fn progress(&mut self, is_change: bool, now: Instant) {
        self.last_progress = now;
        if is_change {
            self.last_change = now;
        }
    }

    pub fn load(&self) -> usize {
        self.requests.len()
    }

    pub fn silence(&self, now: Instant) -> Silence {
        let mut silence = Silence::default();
        for (_, request) in &self.requests {
            let since = |progress: Instant| now - request.started.max(progress);
            silence.with_idle = silence.with_idle.max(since(self.last_progress));
            if request.priority != Priority::Idle {
                let own_kind =
                    if matches!(request.kind, Kind::Read(_)) { self.last_progress } else { self.last_change };
                silence.total = silence.total.max(since(self.last_progress));
                silence.partial = silence.partial.max(since(own_kind));
            }
        }
        silence
    }

    /// The idle class can starve behind a saturating load, so there a request goes in the lowest class that cannot.
    pub fn priority(&self, lane: Lane, now: Instant) -> Priority {
        match lane {
            Lane::Foreground => Priority::Foreground,
            Lane::Background(_) if self.busy(now) >= SATURATED => Priority::Trickle,
            Lane::Background(_) => Priority::Idle,
        }
    }

    fn is_deserted(&self, now: Instant) -> bool {
        self.last_foreground.is_none_or(|last| now - last > DESERTED)
    }

    pub fn admit(&self, pace: Pace, now: Instant) -> Admission {
        let priority = self.priority(Lane::Background(pace), now);
        let go = match priority {
            _ if pace == Pace::Unyielding => true,
            Priority::Trickle => self.background_transfers == 0 && now >= self.next_trickle,
            // A second request keeps the disk going while the first is answered.
            _ => self.foreground_requests == 0 && self.background_transfers < if self.is_deserted(now) { 4 } else { 2 },
        };
        match self.next_trickle.checked_duration_since(now) {
            _ if go => Admission::Now(priority),
            Some(rest) => Admission::Later(rest.min(MEMORY / 4)),
            None => Admission::Later(MEMORY / 4),
        }
    }

    /// The size for a background request. Where a user may land behind two of them, both together take less than the
    /// user's own access. Otherwise they are large, so that little of their time goes on seeking.
    pub fn piece(&self, pace: Pace, now: Instant) -> usize {
        match self.access_time.zip(self.byte_time) {
            _ if pace == Pace::Unyielding || self.is_deserted(now) || self.busy(now) >= SATURATED => LARGEST_PIECE,
            Some((access, byte)) => ((0.4 * access / byte) as usize).clamp(2 * SMALL_REQUEST, LARGEST_PIECE),
            None => LARGEST_PIECE / 4,
        }
        .next_multiple_of(BLOCK)
    }

    /// Seconds that a write would take. Until the disk has shown otherwise, it is taken for a hard drive.
    pub fn cost(&self, bytes: usize, seeks: bool) -> f64 {
        let access = if seeks { self.access_time.unwrap_or(0.005) } else { 0.0 };
        access + bytes as f64 * self.byte_time.unwrap_or(1.0 / (100 * MIB) as f64)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const YIELDING: Lane = Lane::Background(Pace::Yielding);

    /// Serves one request, and returns the time after it.
    fn serve(flow: &mut Flow, kind: Kind, lane: Lane, now: Instant, millis: u64) -> Instant {
        let request = flow.begin(kind, lane, flow.priority(lane, now), now);
        flow.end(request, now + Duration::from_millis(millis));
        now + Duration::from_millis(millis)
    }

    #[test]
    fn background_waits_for_a_foreground_request_and_then_goes_idle() {
        let now = Instant::now();
        let mut flow = Flow::new(now);
        let request = flow.begin(Kind::Read(BLOCK), Lane::Foreground, Priority::Foreground, now);
        assert!(matches!(flow.admit(Pace::Yielding, now), Admission::Later(_)));
        assert!(matches!(flow.admit(Pace::Unyielding, now), Admission::Now(Priority::Idle)));
        flow.end(request, now);
        assert!(matches!(flow.admit(Pace::Yielding, now), Admission::Now(Priority::Idle)));
    }

    #[test]
    fn a_saturated_disk_gives_the_trickle_its_share_at_any_speed() {
        for piece_millis in [4, 16, 60] {
            let start = Instant::now();
            let (mut flow, mut now, mut taken) = (Flow::new(start), start + MEMORY * 10, 0);
            flow.begin(Kind::Sync, Lane::Foreground, Priority::Foreground, start);
            for _ in 0..50_000 {
                now = match flow.admit(Pace::Yielding, now) {
                    Admission::Now(priority) => {
                        assert_eq!(priority, Priority::Trickle);
                        taken += piece_millis;
                        serve(&mut flow, Kind::Read(LARGEST_PIECE), YIELDING, now, piece_millis)
                    }
                    Admission::Later(_) => serve(&mut flow, Kind::Read(BLOCK), Lane::Foreground, now, 2),
                };
            }
            let share = Duration::from_millis(taken).div_duration_f64(now - start);
            assert!((0.03..0.04).contains(&share), "{share}");
        }
    }

    #[test]
    fn reads_that_go_on_do_not_hide_a_stuck_write() {
        let start = Instant::now();
        let mut flow = Flow::new(start);
        flow.begin(Kind::Write(BLOCK), Lane::Foreground, Priority::Foreground, start);
        let now = serve(&mut flow, Kind::Read(BLOCK), Lane::Foreground, start, 30_000);
        assert_eq!((flow.silence(now).total.as_secs(), flow.silence(now).partial.as_secs()), (0, 30));
    }

    #[test]
    fn silence_grows_only_while_the_daemon_runs_and_ends_with_an_answer() {
        let (start, second) = (Instant::now(), Duration::from_secs(1));
        let mut flow = Flow::new(start);
        flow.begin(Kind::Write(BLOCK), Lane::Foreground, Priority::Foreground, start);
        let after_stop = Silence::default().go_on(second, flow.silence(start + 60 * second));
        let later = after_stop.go_on(second, flow.silence(start + 61 * second));
        flow.progress(true, start + 62 * second);
        let answered = later.go_on(second, flow.silence(start + 62 * second));
        assert_eq!([after_stop, later, answered].map(|silence| silence.partial.as_secs()), [1, 2, 0]);
    }

    #[test]
    fn pieces_follow_the_disk_while_users_are_about() {
        let piece_beside = |access_millis| {
            let mut flow = Flow::new(Instant::now());
            let now = serve(&mut flow, Kind::Read(LARGEST_PIECE), YIELDING, Instant::now(), 10);
            let now = serve(&mut flow, Kind::Read(BLOCK), Lane::Foreground, now, access_millis);
            assert_eq!(flow.piece(Pace::Yielding, now + 2 * DESERTED), LARGEST_PIECE);
            flow.piece(Pace::Yielding, now) / 1024
        };
        assert_eq!([piece_beside(5), piece_beside(15)], [208, 616]);
    }
}
