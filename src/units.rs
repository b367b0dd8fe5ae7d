//! Sizes and durations as people type and read them.

use std::time::Duration;

pub const KIB: u64 = 1 << 10;
pub const MIB: u64 = 1 << 20;
pub const GIB: u64 = 1 << 30;
/// In seconds.
pub const DAY: u64 = 86_400;

/// Text that is no size or duration.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum UnitError {
    #[error("{0:?} is not a size; write it like 512M, 4G or 1.5TiB")]
    Size(String),
    #[error("{0:?} is not a duration; write it like 90s, 10m or 30d")]
    Duration(String),
    #[error("{0} has no unit, and could mean seconds as well as days; write it like {0}s, {0}m, {0}h or {0}d")]
    NoUnit(String),
}

/// Reads `4G` and `4GiB` as powers of 1024, as `df -h` does, and `4GB` as powers of 1000, as a drive's label does.
pub fn parse_size(text: &str) -> Result<u64, UnitError> {
    let lower = text.trim().to_lowercase();
    let (number, unit) = lower.split_at(lower.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(lower.len()));
    let factor = |(prefix, power): (&str, i32)| match unit.trim_start().strip_prefix(prefix)? {
        "" | "i" | "ib" => Some(1024f64.powi(power)),
        "b" => Some(1000f64.powi(power)),
        _ => None,
    };
    match (number.parse::<f64>(), ["", "k", "m", "g", "t", "p"].into_iter().zip(0..).find_map(factor)) {
        (Ok(number), Some(factor)) if number * factor < 2f64.powi(63) => Ok((number * factor).round() as u64),
        _ => Err(UnitError::Size(text.into())),
    }
}

/// Reads `90s`, `10 min` or `1h 30m`. Only 0 needs no unit.
pub fn parse_duration(text: &str) -> Result<Duration, UnitError> {
    let lower = text.trim().to_lowercase();
    match lower.parse::<f64>() {
        Ok(0.0) => Ok(Duration::ZERO),
        Ok(number) if number.is_normal() && number > 0.0 => Err(UnitError::NoUnit(lower)),
        _ => humantime::parse_duration(&lower).map_err(|_| UnitError::Duration(text.into())),
    }
}

/// Such as `1.5 GiB`.
pub fn show_size(bytes: u64) -> String {
    bytesize::ByteSize(bytes).display().iec().to_string()
}

/// Such as `1m 30s` or `60d`. Days are the largest unit, since a month is no whole number of them.
pub fn show_duration(duration: Duration) -> String {
    let days = duration.as_secs() / DAY;
    match (days, humantime::format_duration(duration - Duration::from_secs(days * DAY))) {
        (0, rest) => rest.to_string(),
        (_, rest) if rest.get_ref().is_zero() => format!("{days}d"),
        (_, rest) => format!("{days}d {rest}"),
    }
}

/// Seconds since 1970, such as `2027-01-08T12:00:00Z`.
pub fn show_time(time: u64) -> String {
    /// The last second that RFC 3339 can spell.
    const END_OF_TIME: u64 = 253_402_300_799;
    humantime::format_rfc3339_seconds(std::time::UNIX_EPOCH + Duration::from_secs(time.min(END_OF_TIME))).to_string()
}

/// Seconds since 1970.
pub fn unix_now() -> u64 {
    std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

/// A number with its noun, such as `1 copy` or `2 copies`.
pub fn count(number: u64, noun: &str) -> String {
    match (number, noun.strip_suffix('y')) {
        (1, _) => format!("1 {noun}"),
        (_, Some(stem)) => format!("{number} {stem}ies"),
        (_, None) => format!("{number} {noun}s"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_a_size_means_the_same() {
        for text in ["4G", "4GiB", "4 gib", "4294967296B", " 4g ", "4096M", "4294967296", "4.0 Gi"] {
            assert_eq!(parse_size(text), Ok(4 * GIB), "{text}");
        }
        for text in ["", "G", "-4G", "4,5G", "4X", "99999999P", "1e3"] {
            assert_eq!(parse_size(text), Err(UnitError::Size(text.into())));
        }
    }

    #[test]
    fn every_spelling_of_a_duration_means_the_same() {
        for text in ["90s", "1m 30s", "90 S", "1.5m", "90 seconds"] {
            assert_eq!(parse_duration(text), Ok(Duration::from_secs(90)), "{text}");
        }
        assert!(parse_duration("soon").is_err());
    }

    #[test]
    fn a_size_that_ends_in_a_plain_b_is_decimal() {
        assert_eq!(["8TB", "8 tb", "8000GB"].map(|text| parse_size(text).unwrap()), [8_000_000_000_000; 3]);
        assert_eq!(["8T", "8TiB"].map(|text| parse_size(text).unwrap()), [8 << 40; 2]);
    }

    #[test]
    fn only_zero_is_a_duration_without_a_unit() {
        assert_eq!(parse_duration("0"), Ok(Duration::ZERO));
        for text in ["30", "0.5"] {
            assert_eq!(parse_duration(text), Err(UnitError::NoUnit(text.into())));
        }
    }

    #[test]
    fn a_duration_is_shown_as_it_was_typed() {
        for text in ["0s", "1m 30s", "60d", "1d 12h"] {
            assert_eq!(show_duration(parse_duration(text).unwrap()), text);
        }
    }
}
