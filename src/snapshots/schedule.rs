//! The calendar of scheduled snapshots: when one is due, and which have expired. Times are seconds since 1970.
//!
//! Retention counts snapshots in the order in which they were taken, and never looks at the present time. So a clock
//! that jumps, or a host that was off for a year, expires no more than one new snapshot does.

use crate::settings::Settings;
use crate::units::{DAY, show_time};
use std::collections::HashSet;

#[derive(Clone, Copy)]
enum Period {
    Hour,
    Day,
    Week,
    Month,
}

impl Period {
    /// Equal for all times in one such period, in UTC.
    fn around(self, time: u64) -> u64 {
        match self {
            Period::Hour => time / 3600,
            Period::Day => time / DAY,
            // Weeks start on Monday, and 1970 started on a Thursday.
            Period::Week => (time / DAY + 3) / 7,
            Period::Month => {
                let digits = show_time(time).into_bytes().into_iter().filter(u8::is_ascii_digit);
                digits.take("YYYYMM".len()).fold(0, |number, digit| 10 * number + u64::from(digit - b'0'))
            }
        }
    }
}

/// The periods that are in use, and how many of each to keep.
pub struct Schedule(Vec<(Period, usize)>);

impl Schedule {
    pub fn of(settings: &Settings) -> Schedule {
        let Settings { hourly, daily, weekly, monthly, .. } = *settings;
        let all = [(Period::Hour, hourly), (Period::Day, daily), (Period::Week, weekly), (Period::Month, monthly)];
        Schedule(all.into_iter().filter(|(_, keep)| *keep > 0).map(|(period, keep)| (period, keep.into())).collect())
    }

    pub fn is_off(&self) -> bool {
        self.0.is_empty()
    }

    /// `last` is the time of the scheduled snapshot that was taken last. It may lie in the future.
    pub fn is_due(&self, last: Option<u64>, now: u64) -> bool {
        self.0.iter().any(|(period, _)| last.is_none_or(|last| period.around(last) != period.around(now)))
    }

    /// The positions of those that no period keeps, given the times of all scheduled snapshots in the order of taking.
    ///
    /// A period is served by its first snapshot. The last of all stays too, or another would be due at once.
    pub fn expired(&self, times: &[u64]) -> Vec<usize> {
        let mut is_kept = vec![self.is_off(); times.len()];
        for &(period, keep) in &self.0 {
            let periods: Vec<_> = times.iter().map(|time| period.around(*time)).collect();
            // A period that a faulty clock enters again counts once.
            let mut served = HashSet::new();
            for at in (0..times.len()).rev().filter(|&at| at == 0 || periods[at - 1] != periods[at]) {
                served.insert(periods[at]);
                if served.len() > keep {
                    break;
                }
                is_kept[at] = true;
            }
        }
        (0..times.len().saturating_sub(1)).filter(|&at| !is_kept[at]).collect()
    }
}

/// As Samba's `shadow_copy2` expects by default.
pub fn name_at(time: u64) -> String {
    format!("@GMT-{}", show_time(time).trim_end_matches('Z').replace(['-', ':'], ".").replace('T', "-"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    const HOUR: u64 = 3600;

    fn at(time: &str) -> u64 {
        humantime::parse_rfc3339_weak(time).unwrap().duration_since(std::time::UNIX_EPOCH).unwrap().as_secs()
    }

    fn keeping([hourly, daily, weekly, monthly]: [u16; 4]) -> Schedule {
        Schedule::of(&Settings { hourly, daily, weekly, monthly, ..Settings::default() })
    }

    /// What is left of `times` once a pool that keeps changing has been looked at when the clock showed each of `looks`.
    fn run(schedule: &Schedule, mut times: Vec<u64>, looks: impl IntoIterator<Item = u64>) -> Vec<u64> {
        for now in looks {
            if schedule.is_due(times.last().copied(), now) {
                times.push(now);
            }
            schedule.expired(&times).into_iter().rev().for_each(|at| _ = times.remove(at));
        }
        times
    }

    fn hours(from: &str, count: u64) -> impl Iterator<Item = u64> {
        (0..count).map(move |hour| at(from) + hour * HOUR)
    }

    #[test]
    fn a_name_is_in_sambas_format() {
        assert_eq!(name_at(at("2027-01-08 09:05:03")), "@GMT-2027.01.08-09.05.03");
        assert_eq!(name_at(u64::MAX), "@GMT-9999.12.31-23.59.59");
    }

    #[test]
    fn each_period_ends_where_the_calendar_says() {
        for (keep, first, last) in [
            ([1, 0, 0, 0], "2027-01-08 09:00:00", "2027-01-08 09:59:59"),
            ([0, 1, 0, 0], "2027-01-08 00:00:00", "2027-01-08 23:59:59"),
            ([0, 0, 1, 0], "2026-12-28 00:00:00", "2027-01-03 23:59:59"),
            ([0, 0, 0, 1], "2028-02-01 00:00:00", "2028-02-29 23:59:59"),
        ] {
            let is_due = |now| keeping(keep).is_due(Some(at(first)), now);
            let around = [at(first) - 1, at(first), at(last), at(last) + 1, at(first) + 366 * DAY];
            assert_eq!(around.map(is_due), [true, false, false, true, true], "{first}");
        }
    }

    #[test]
    fn one_snapshot_serves_several_periods_and_each_keeps_its_latest() {
        let left = run(&keeping([3, 2, 2, 3]), vec![], hours("2027-01-01 00:00:00", (31 + 28 + 9) * 24 + 2));
        let expected = ["01-01 00", "02-01 00", "03-01 00", "03-08 00", "03-09 00", "03-09 23", "03-10 00", "03-10 01"];
        assert_eq!(left, expected.map(|hour| at(&format!("2027-{hour}:00:00"))));
    }

    #[test]
    fn a_schedule_that_is_off_takes_none_and_deletes_none() {
        let times: Vec<_> = hours("2027-01-01 00:00:00", 50).collect();
        assert_eq!(run(&keeping([0; 4]), times.clone(), [at("2030-01-01 00:00:00")]), times);
    }

    #[test]
    fn a_jump_either_way_costs_one_snapshot_and_the_schedule_goes_on() {
        let (schedule, times) = (keeping([5, 0, 0, 0]), hours("2027-01-01 00:00:00", 5).collect::<Vec<_>>());
        for wrong in [0, times[2] + 9, at("2090-01-01 00:00:00")] {
            let left = run(&schedule, times.clone(), [wrong, wrong + 1, wrong + 2]);
            assert!(left.ends_with(&[&times[1..], &[wrong]].concat()), "{left:?}");
            let later: Vec<_> = hours("2027-01-02 00:00:00", 5).collect();
            assert_eq!(run(&schedule, left, later.clone()), later);
        }
    }

    #[test]
    fn a_clock_that_flaps_pushes_out_one_period_only() {
        let times: Vec<_> = hours("2027-01-01 00:00:00", 5).collect();
        let left = run(&keeping([5, 0, 0, 0]), times.clone(), [0, times[4]].repeat(20));
        assert!(left.starts_with(&times[1..]), "{left:?}");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 64, ..ProptestConfig::default() })]

        #[test]
        fn whatever_the_clock_did_a_second_look_takes_nothing(
            keep in [0..4u16, 0..4, 0..4, 0..4],
            looks in prop::collection::vec(0..70 * DAY, 1..40),
        ) {
            let (schedule, now) = (keeping(keep), looks[looks.len() - 1]);
            let left = run(&schedule, vec![], looks);
            prop_assert!(!schedule.is_due(left.last().copied(), now));
            prop_assert_eq!(left.is_empty(), schedule.is_off());
        }
    }
}
