//! Turns a run of statuses into samples and events, in bounded memory.

use crate::cli::figures::percent;
use crate::cli::rates::{Rates, rate};
use crate::ids::DiskId;
use crate::report::{Status, Traffic};
use crate::text::Text;
use serde::Serialize;
use std::collections::BTreeMap;

/// More than a chart has pixels.
const MOST_READINGS: usize = 2048;
const MOST_EVENTS: usize = 500;

#[derive(Serialize)]
pub struct Recording {
    pub mountpoint: Text,
    pub command: Text,
    /// Every disk that was ever a member.
    pub disks: BTreeMap<DiskId, Text>,
    pub samples: Vec<Sample>,
    pub events: Vec<Event>,
}

/// The rates, in bytes a second, and the latency are over the time since the sample before.
#[derive(Debug, PartialEq, Serialize)]
pub struct Sample {
    pub seconds: f64,
    pub read_rate: f64,
    pub write_rate: f64,
    pub p99: Option<f64>,
    pub move_rate: f64,
    /// In percent, for the members at the time.
    pub usage: BTreeMap<DiskId, f64>,
}

#[derive(Debug, PartialEq, Serialize)]
pub struct Event {
    pub seconds: f64,
    pub what: String,
}

/// Holds counters and not rates, so that dropping a reading widens the next one and loses no traffic.
struct Reading {
    seconds: f64,
    traffic: Traffic,
    moved: u64,
    usage: BTreeMap<DiskId, f64>,
}

pub struct Recorder {
    recording: Recording,
    readings: Vec<Reading>,
    /// One reading in `stride` is kept, and the latest.
    stride: u64,
    taken: u64,
    latest: Status,
    answering: bool,
}

impl Recorder {
    pub fn new(mountpoint: Text, command: Text, first: Status) -> Recorder {
        let recording = Recording { mountpoint, command, disks: BTreeMap::new(), samples: vec![], events: vec![] };
        let mut recorder =
            Recorder { recording, readings: vec![], stride: 1, taken: 0, latest: first.clone(), answering: true };
        recorder.add(0.0, first);
        recorder
    }

    pub fn add(&mut self, seconds: f64, status: Status) {
        if !std::mem::replace(&mut self.answering, true) {
            self.note(seconds, "pool back".into());
        }
        for what in changes(&self.latest, &status) {
            self.note(seconds, what);
        }
        self.recording.disks.extend(status.disks.iter().map(|disk| (disk.id, disk.path.clone())));
        let sized = status.disks.iter().filter(|disk| disk.size > 0);
        let usage = sized.map(|disk| (disk.id, percent(disk.used, disk.size))).collect();
        self.keep(Reading { seconds, traffic: status.traffic.clone(), moved: status.moved, usage });
        self.latest = status;
    }

    /// Notes that the pool gave no status.
    pub fn miss(&mut self, seconds: f64) {
        if std::mem::take(&mut self.answering) {
            self.note(seconds, "pool gone".into());
        }
    }

    fn note(&mut self, seconds: f64, what: String) {
        if self.recording.events.len() < MOST_EVENTS {
            self.recording.events.push(Event { seconds, what });
        }
    }

    fn keep(&mut self, reading: Reading) {
        if !self.taken.saturating_sub(1).is_multiple_of(self.stride) {
            self.readings.pop();
        }
        if self.readings.len() == MOST_READINGS {
            self.readings = std::mem::take(&mut self.readings).into_iter().step_by(2).collect();
            self.stride *= 2;
        }
        self.readings.push(reading);
        self.taken += 1;
    }

    pub fn finish(self) -> Recording {
        let before = self.readings.first().into_iter().chain(&self.readings);
        let samples = before.zip(&self.readings).map(|(earlier, later)| {
            let elapsed = later.seconds - earlier.seconds;
            let Rates { read, written, p99 } = Rates::between(&earlier.traffic, &later.traffic, elapsed);
            let (move_rate, usage) = (rate(earlier.moved, later.moved, elapsed), later.usage.clone());
            Sample { seconds: later.seconds, read_rate: read, write_rate: written, p99, move_rate, usage }
        });
        Recording { samples: samples.collect(), ..self.recording }
    }
}

fn changes(earlier: &Status, later: &Status) -> Vec<String> {
    let state = |status: &Status, id| status.disks.iter().find(|disk| disk.id == id).map(|disk| disk.state);
    let present = later.disks.iter().filter_map(|disk| match state(earlier, disk.id) {
        None => Some(format!("{} added", short_name(&disk.path))),
        Some(state) => (state != disk.state).then(|| format!("{} {}", short_name(&disk.path), disk.state)),
    });
    let gone = earlier.disks.iter().filter(|disk| state(later, disk.id).is_none());
    present.chain(gone.map(|disk| format!("{} removed", short_name(&disk.path)))).collect()
}

fn short_name(path: &Text) -> &str {
    path.as_str().rsplit_once('/').map_or(path.as_str(), |(_, name)| name)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::report::{DiskState, DiskStatus};

    #[test]
    fn a_long_recording_is_thinned_evenly_and_keeps_its_rates_and_its_end() {
        let mut recorder = Recorder::new(Text::default(), Text::default(), Status::default());
        for second in 1..=10_001 {
            recorder.add(second as f64, Status { moved: 7 * second, ..Status::default() });
        }
        let samples = recorder.finish().samples;
        let times: Vec<_> = samples.iter().map(|sample| sample.seconds as u64).collect();
        assert_eq!(times, (0..=10_000).step_by(8).chain([10_001]).collect::<Vec<_>>());
        assert!(samples[1..].iter().all(|sample| sample.move_rate == 7.0));
    }

    #[test]
    fn disks_that_come_and_go_are_marked() {
        let with = |state| {
            let disk = DiskStatus { path: Text::from_path("/mnt/d4"), state, ..DiskStatus::default() };
            Status { disks: vec![disk], ..Status::default() }
        };
        let mut recorder = Recorder::new(Text::default(), Text::default(), Status::default());
        for status in [with(DiskState::Healthy), with(DiskState::Healthy), with(DiskState::Leaving), Status::default()]
        {
            recorder.add(1.0, status);
        }
        let events: Vec<_> = recorder.finish().events.into_iter().map(|event| event.what).collect();
        assert_eq!(events, ["d4 added", "d4 leaving", "d4 removed"]);
    }
}
