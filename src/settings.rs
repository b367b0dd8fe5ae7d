//! The pool's settings: names, meanings, defaults and limits.

use crate::units::{self, DAY, GIB, MIB, UnitError};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::time::Duration;

/// How a rebalance shares the disks with their users.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, strum::Display, strum::EnumString)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
pub enum Mode {
    #[default]
    Auto,
    Slow,
    Fast,
    Off,
}

/// A setting that was refused.
#[derive(Debug, thiserror::Error)]
pub enum SettingError {
    #[error("there is no setting {0:?}; `keelfs get POOL` lists them")]
    Unknown(String),
    #[error("{key} cannot be {value:?}: it takes {takes}; `keelfs get POOL {key}` says what it means")]
    Invalid { key: &'static str, value: String, takes: String },
}

/// One setting's name and documentation, and how to read and change it.
pub struct Setting {
    pub key: &'static str,
    pub meaning: &'static str,
    pub show: fn(&Settings) -> String,
    /// The value as the roster keeps it.
    pub store: fn(&Settings) -> String,
    parse: fn(&mut Settings, &str) -> Result<(), String>,
    respell: fn(&str) -> String,
}

/// A type of value, with its limits. `parse` fails with what it would take.
trait Form<T> {
    fn parse(&self, text: &str) -> Result<T, String>;
    fn show(&self, value: T) -> String;

    /// Exact, and spelled so that every version of keelfs reads it alike.
    fn store(&self, value: T) -> String {
        self.show(value)
    }

    /// Turns what the roster keeps into what would be typed today. Version 0.1 kept values as they were typed.
    fn respell(&self, stored: &str) -> String {
        stored.into()
    }
}

struct Number<T>(RangeInclusive<T>);
struct Size(RangeInclusive<u64>);
struct Seconds(RangeInclusive<u64>);
struct Modes;

impl<T: std::str::FromStr + PartialOrd + std::fmt::Display> Form<T> for Number<T> {
    fn parse(&self, text: &str) -> Result<T, String> {
        let number = text.trim_end_matches('%').trim().parse().ok().filter(|number| self.0.contains(number));
        number.ok_or_else(|| format!("a number from {} to {}", self.0.start(), self.0.end()))
    }

    fn show(&self, value: T) -> String {
        value.to_string()
    }
}

impl Form<u64> for Size {
    fn parse(&self, text: &str) -> Result<u64, String> {
        let size = units::parse_size(text).ok().filter(|size| self.0.contains(size));
        size.ok_or_else(|| format!("a size from {} to {}", self.show(*self.0.start()), self.show(*self.0.end())))
    }

    fn show(&self, value: u64) -> String {
        units::show_size(value)
    }

    fn store(&self, value: u64) -> String {
        value.to_string()
    }

    /// In the roster, `GB` is a power of 1024.
    fn respell(&self, stored: &str) -> String {
        stored.trim().trim_end_matches(['b', 'B']).into()
    }
}

impl Form<Duration> for Seconds {
    fn parse(&self, text: &str) -> Result<Duration, String> {
        let [least, most] = [self.0.start(), self.0.end()].map(|seconds| Duration::from_secs(*seconds));
        match units::parse_duration(text) {
            Ok(duration) if (least..=most).contains(&duration) => Ok(duration),
            Err(UnitError::NoUnit(number)) => {
                Err(format!("a unit, as in {number}s, {number}m, {number}h or {number}d"))
            }
            _ => Err(format!("a duration from {} to {}", self.show(least), self.show(most))),
        }
    }

    fn show(&self, value: Duration) -> String {
        units::show_duration(value)
    }

    /// In the roster, a bare number is seconds.
    fn respell(&self, stored: &str) -> String {
        stored.trim().parse::<u64>().map_or_else(|_| stored.into(), |seconds| format!("{seconds}s"))
    }
}

impl Form<Mode> for Modes {
    fn parse(&self, text: &str) -> Result<Mode, String> {
        text.parse().map_err(|_| "auto, slow, fast or off".into())
    }

    fn show(&self, value: Mode) -> String {
        value.to_string()
    }
}

macro_rules! settings {
    ($($key:literal $field:ident: $type:ty = $default:expr, $form:expr, $meaning:literal;)*) => {
        /// The value of every setting.
        #[derive(Clone, Debug, PartialEq)]
        pub struct Settings {
            $(#[doc = $meaning] pub $field: $type,)*
        }

        impl Default for Settings {
            fn default() -> Settings {
                Settings { $($field: $default,)* }
            }
        }

        pub const SETTINGS: &[Setting] = &[$(Setting {
            key: $key,
            meaning: $meaning,
            show: |settings| $form.show(settings.$field),
            store: |settings| $form.store(settings.$field),
            parse: |settings, text| $form.parse(text).map(|value| settings.$field = value),
            respell: |stored| $form.respell(stored),
        },)*];
    };
}

const YEAR: u64 = 366 * DAY;

settings! {
    "subcluster_size" subcluster_size: u16 = 0, Number(0..=1000),
        "Disks in each subcluster; 0 is a flat pool";
    "rebalance.mode" mode: Mode = Mode::Auto, Modes,
        "auto yields to users, slow rests between moves, fast does not yield, off only repairs and removes";
    "rebalance.utilization" utilization: u8 = 20, Number(0..=100),
        "Percent of the time that slow mode spends moving; 0 is off";
    "rebalance.limit" limit: u8 = 4, Number(1..=10),
        "Moves that fast mode keeps running on each disk";
    "rebalance.acceptable_difference" acceptable_difference: f64 = 1.0, Number(0.1..=10.0),
        "Gap between subclusters, in points of usage, below which levelling slows down";
    "rebalance.far_in" far_in: u8 = 4, Number(1..=100),
        "Transfers at once into a subcluster, across a gap over 1.5 times the acceptable difference";
    "rebalance.far_out" far_out: u8 = 5, Number(1..=100),
        "Transfers at once out of a subcluster, across such a gap";
    "rebalance.near_in" near_in: u8 = 1, Number(1..=100),
        "Transfers at once into a subcluster, across a smaller gap";
    "rebalance.near_out" near_out: u8 = 2, Number(1..=100),
        "Transfers at once out of a subcluster, across a smaller gap";
    "repair.grace" grace: Duration = Duration::from_secs(600), Seconds(0..=YEAR),
        "How long a disk may be missing or hung before its copies are made again elsewhere";
    "disk.error_limit" error_limit: u8 = 2, Number(0..=100),
        "I/O errors within the window that a disk may have before it is marked damaged";
    "disk.error_window" error_window: Duration = Duration::from_secs(600), Seconds(1..=DAY),
        "How long an I/O error counts against a disk";
    "disk.timeout" timeout: Duration = Duration::from_secs(20), Seconds(1..=3600),
        "How long a disk may answer nothing before writes go on without it";
    "scrub.interval" scrub_interval: Duration = Duration::from_secs(30 * DAY), Seconds(0..=YEAR),
        "Data is verified again after this long; 0 turns the background scrub off";
    "snapshot.hourly" hourly: u16 = 0, Number(0..=1000),
        "Takes a snapshot in each hour in which the pool changes, and keeps the latest this many";
    "snapshot.daily" daily: u16 = 0, Number(0..=1000),
        "Takes a snapshot on each day (UTC) on which the pool changes, and keeps the latest this many";
    "snapshot.weekly" weekly: u16 = 0, Number(0..=1000),
        "Takes a snapshot in each week, from Monday, in which the pool changes, and keeps the latest this many";
    "snapshot.monthly" monthly: u16 = 0, Number(0..=1000),
        "Takes a snapshot in each month in which the pool changes, and keeps the latest this many";
    "cache.write" write_cache: u64 = 128 * MIB, Size(MIB..=64 * GIB),
        "Memory for data that is not yet on the disks";
    "cache.read_ahead" read_ahead: u64 = 128 * MIB, Size(0..=64 * GIB),
        "Memory for data read ahead of streams";
    "cache.metadata" metadata_cache: u64 = 96 * MIB, Size(MIB..=64 * GIB),
        "Memory for names, inodes and checksums; the store's third of it changes at the next mount";
    "cache.open_files" open_files: u32 = 512, Number(16..=1_000_000),
        "Chunk files kept open, over all disks";
}

impl Setting {
    /// A key as it is listed, however it was typed.
    pub fn normal_key(key: &str) -> String {
        key.trim().to_lowercase().replace('-', "_")
    }

    pub fn named(key: &str) -> Result<&'static Setting, SettingError> {
        let wanted = Setting::normal_key(key);
        SETTINGS.iter().find(|setting| setting.key == wanted).ok_or_else(|| SettingError::Unknown(key.into()))
    }

    pub fn apply(&self, settings: &mut Settings, value: &str) -> Result<(), SettingError> {
        (self.parse)(settings, value.trim()).map_err(|takes| SettingError::Invalid {
            key: self.key,
            value: value.into(),
            takes,
        })
    }
}

impl Settings {
    /// The defaults, changed by what the operator has set. A stored value that no longer parses keeps its default.
    pub fn with(stored: &BTreeMap<String, String>) -> Settings {
        let mut settings = Settings::default();
        for (key, value) in stored {
            let restore = |setting: &Setting| setting.apply(&mut settings, &(setting.respell)(value));
            if let Err(error) = Setting::named(key).and_then(restore) {
                log::warn!("ignoring a stored setting: {error}");
            }
        }
        settings
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_default_reads_back_as_itself() {
        let mut settings = Settings::default();
        for setting in SETTINGS {
            setting.apply(&mut settings, &(setting.show)(&Settings::default())).unwrap();
        }
        assert_eq!(settings, Settings::default());
    }

    #[test]
    fn what_the_first_release_stored_keeps_its_meaning() {
        let stored = [("scrub.interval", "30"), ("cache.write", "1GB"), ("cache.metadata", "64 mib")];
        let settings = Settings::with(&stored.into_iter().map(|(key, value)| (key.into(), value.into())).collect());
        assert_eq!(settings.scrub_interval, Duration::from_secs(30));
        assert_eq!((settings.write_cache, settings.metadata_cache), (GIB, 64 * MIB));
    }

    #[test]
    fn what_is_typed_today_is_stored_exactly() {
        let mut settings = Settings::default();
        Setting::named("cache.write").unwrap().apply(&mut settings, "1GB").unwrap();
        Setting::named("repair.grace").unwrap().apply(&mut settings, "40d 1.5s").unwrap();
        assert_eq!(settings.write_cache, 1_000_000_000);
        let stored = SETTINGS.iter().map(|setting| (setting.key.into(), (setting.store)(&settings))).collect();
        assert_eq!(Settings::with(&stored), settings);
    }

    #[test]
    fn a_refusal_says_what_would_do() {
        let error = Setting::named("rebalance.limit").unwrap().apply(&mut Settings::default(), "11").unwrap_err();
        assert!(error.to_string().contains("a number from 1 to 10"), "{error}");
        let error = Setting::named("scrub.interval").unwrap().apply(&mut Settings::default(), "30").unwrap_err();
        assert!(error.to_string().contains("a unit, as in 30s, 30m, 30h or 30d"), "{error}");
    }
}
