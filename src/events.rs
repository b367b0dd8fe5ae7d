//! What has happened to a pool: a bounded history that any layer can add to with one call.
//!
//! Events that agree in kind, level and disk come from one *source*. A flood from one source is thinned out as it comes,
//! and makes room at its own expense, so it neither keeps the disks busy nor pushes out the rest.

use crate::text::Text;
use crate::units::unix_now;
use event_listener::EventListener;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

/// The most events that a pool keeps.
pub const CAPACITY: usize = 1000;
/// A source may record this many events at once, and then one in each `SPACING`.
const BURST: u32 = 20;
const SPACING: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Level {
    Info,
    /// Something went wrong, and the pool deals with it.
    Warning,
    /// The operator is needed.
    Error,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Kind {
    /// The pool as a whole, such as a mount.
    Pool,
    /// A disk's state or membership.
    Disk,
    /// A request that a disk failed, or bytes that it got wrong.
    Fault,
    /// Data that was lost.
    File,
    Metadata,
    /// Putting things right after a crash or a deletion.
    Recovery,
    /// Background work.
    Work,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Event {
    /// Rises with each event.
    pub number: u64,
    /// Seconds since 1970.
    pub time: u64,
    pub level: Level,
    pub kind: Kind,
    pub disk: Option<Text>,
    pub message: Text,
    /// How many events from the same source were left out just before this one.
    pub skipped: u64,
}

type Source = (Kind, Level, Option<Text>);

impl Event {
    /// Names in `message` must be spelled as [`Text`] already.
    pub fn new(level: Level, kind: Kind, message: impl Into<String>) -> Event {
        Event { number: 0, time: unix_now(), level, kind, disk: None, message: message.into().into(), skipped: 0 }
    }

    pub fn info(kind: Kind, message: impl Into<String>) -> Event {
        Event::new(Level::Info, kind, message)
    }

    pub fn warning(kind: Kind, message: impl Into<String>) -> Event {
        Event::new(Level::Warning, kind, message)
    }

    pub fn error(kind: Kind, message: impl Into<String>) -> Event {
        Event::new(Level::Error, kind, message)
    }

    /// Says which disk it concerns. The message must still name it.
    pub fn on(self, disk: Text) -> Event {
        Event { disk: Some(disk), ..self }
    }

    /// The message, and how many more there were.
    pub fn line(&self) -> String {
        match self.skipped {
            0 => self.message.to_string(),
            skipped => format!("{} (and {skipped} more like it)", self.message),
        }
    }

    fn source(&self) -> Source {
        (self.kind, self.level, self.disk.clone())
    }

    fn log(&self) {
        let level = match self.level {
            Level::Info => log::Level::Info,
            Level::Warning => log::Level::Warn,
            Level::Error => log::Level::Error,
        };
        log::log!(level, "{}", self.line());
    }
}

/// One source's rate limit.
struct Throttle {
    /// When the source will have its whole burst again.
    rested_at: Instant,
    /// The latest event that came too soon. It stands for the others, so the last word is never lost.
    held: Option<Event>,
}

impl Throttle {
    fn wait(&self, now: Instant) -> Duration {
        self.rested_at.saturating_duration_since(now).saturating_sub(SPACING * (BURST - 1))
    }

    fn release(&mut self, now: Instant) -> Option<Event> {
        let event = self.held.take()?;
        self.rested_at = self.rested_at.max(now) + SPACING;
        Some(event)
    }

    fn offer(&mut self, event: Event, now: Instant) -> Option<Event> {
        let skipped = self.held.as_ref().map_or(0, |held| held.skipped + 1);
        self.held = Some(Event { skipped, ..event });
        if self.wait(now).is_zero() { self.release(now) } else { None }
    }
}

#[derive(Default)]
struct Inbox {
    throttles: BTreeMap<Source, Throttle>,
    events: Vec<Event>,
}

/// Where events are recorded. They wait here until the layer that stores them takes them.
#[derive(Default)]
pub struct Recorder {
    inbox: Mutex<Inbox>,
    recorded: event_listener::Event,
}

impl Recorder {
    /// Adds an event to the history, and logs it. It waits for nothing, so any lock may be held.
    pub fn record(&self, event: Event) {
        self.record_at(event, Instant::now());
    }

    fn record_at(&self, event: Event, now: Instant) {
        let mut inbox = self.inbox.lock();
        let throttle = inbox.throttles.entry(event.source()).or_insert(Throttle { rested_at: now, held: None });
        let (was_holding, admitted) = (throttle.held.is_some(), throttle.offer(event, now));
        if let Some(event) = &admitted {
            inbox.events.push(event.clone());
            trim(&mut inbox.events);
        }
        drop(inbox);
        if admitted.inspect(Event::log).is_some() || !was_holding {
            self.recorded.notify(usize::MAX);
        }
    }

    /// Ends once there is something new to take, now or later.
    pub fn listen(&self) -> EventListener {
        self.recorded.listen()
    }

    /// The events so far, and how long until one that is held back is due. With `all`, none is held back.
    pub fn take(&self, now: Instant, all: bool) -> (Vec<Event>, Option<Duration>) {
        let mut inbox = self.inbox.lock();
        let due = inbox.throttles.values_mut().filter(|throttle| all || throttle.wait(now).is_zero());
        let released: Vec<_> = due.filter_map(|throttle| throttle.release(now)).collect();
        let holding = inbox.throttles.values().filter(|throttle| throttle.held.is_some());
        let (wait, mut events) = (holding.map(|throttle| throttle.wait(now)).min(), std::mem::take(&mut inbox.events));
        drop(inbox);
        events.extend(released.into_iter().inspect(Event::log));
        (events, wait)
    }
}

/// Cuts a history down to [`CAPACITY`], each time by the oldest event of the source with the most. Returns what went.
pub fn trim(events: &mut Vec<Event>) -> Vec<Event> {
    let mut gone = Vec::new();
    while events.len() > CAPACITY {
        let mut sources = BTreeMap::new();
        for (position, event) in events.iter().enumerate() {
            sources.entry((event.kind, event.level, &event.disk)).or_insert((0, position)).0 += 1;
        }
        let fullest = sources.into_values().max_by_key(|(count, oldest)| (*count, std::cmp::Reverse(*oldest)));
        gone.push(events.remove(fullest.map_or(0, |(_, oldest)| oldest)));
    }
    gone
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fault(disk: &str, number: usize) -> Event {
        Event::warning(Kind::Fault, format!("fault {number}")).on(disk.to_string().into())
    }

    #[test]
    fn a_flood_is_thinned_out_and_counted_and_holds_up_no_other_source() {
        let (recorder, start) = (Recorder::default(), Instant::now());
        (0..5000).for_each(|number| recorder.record_at(fault("a", number), start));
        recorder.record_at(fault("b", 0), start);
        let (events, wait) = recorder.take(start, false);
        assert_eq!((events.len(), wait), (BURST as usize + 1, Some(SPACING)));
        assert_eq!(events[BURST as usize].source(), fault("b", 0).source());

        assert_eq!(recorder.take(start + SPACING / 2, false), (vec![], Some(SPACING / 2)));
        let (events, wait) = recorder.take(start + SPACING, false);
        assert_eq!((events[0].line().as_str(), events.len(), wait), ("fault 4999 (and 4979 more like it)", 1, None));
    }

    #[test]
    fn what_is_held_back_can_be_had_at_once() {
        let (recorder, start) = (Recorder::default(), Instant::now());
        (0..100).for_each(|number| recorder.record_at(fault("a", number), start));
        let (events, wait) = recorder.take(start, true);
        assert_eq!((events.iter().map(|event| 1 + event.skipped).sum::<u64>(), wait), (100, None));
    }

    #[test]
    fn a_full_history_loses_the_oldest_of_its_busiest_source() {
        let rare = [Event::error(Kind::Disk, "damaged"), fault("b", 0)];
        let mut events: Vec<_> = rare.iter().cloned().chain((0..CAPACITY).map(|number| fault("a", number))).collect();
        let gone: Vec<_> = trim(&mut events).iter().map(Event::line).collect();
        assert_eq!(gone, ["fault 0", "fault 1"]);
        assert_eq!((&events[..2], events.len()), (&rare[..], CAPACITY));
    }

    #[test]
    fn a_spelled_name_in_a_message_is_not_spelled_again() {
        let name = Text::from_bytes(b"a\\b\n");
        assert_eq!(Event::info(Kind::File, format!("{name} is lost")).line(), format!("{name} is lost"));
    }
}
