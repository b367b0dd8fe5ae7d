//! Throughput and latency between two readings of the counters.

use crate::report::Traffic;
use crate::units::MIB;

/// Bytes a second, and seconds.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Rates {
    pub read: f64,
    pub written: f64,
    /// None without any requests.
    pub p99: Option<f64>,
}

impl Rates {
    pub fn between(earlier: &Traffic, later: &Traffic, seconds: f64) -> Rates {
        let before = earlier.latency.iter().chain(std::iter::repeat(&0));
        let counts: Vec<_> =
            later.latency.iter().zip(before).map(|(now, before)| now.saturating_sub(*before)).collect();
        Rates {
            read: rate(earlier.read_bytes, later.read_bytes, seconds),
            written: rate(earlier.written_bytes, later.written_bytes, seconds),
            p99: p99(&counts),
        }
    }
}

/// A counter that has fallen belongs to a new mount, and gives 0.
pub fn rate(earlier: u64, later: u64, seconds: f64) -> f64 {
    if seconds > 0.0 { later.saturating_sub(earlier) as f64 / seconds } else { 0.0 }
}

pub fn in_mib(bytes: f64) -> f64 {
    bytes / MIB as f64
}

/// The upper bound of a latency bucket, in seconds.
pub fn bucket_bound(bucket: usize) -> f64 {
    2f64.powi(bucket as i32) / 1e6
}

/// Takes the requests in a bucket to be spread evenly over it.
fn p99(counts: &[u64]) -> Option<f64> {
    let mut rank = 0.99 * counts.iter().map(|count| *count as f64).sum::<f64>();
    for (bucket, count) in counts.iter().map(|count| *count as f64).enumerate() {
        if count > 0.0 && rank <= count {
            return Some(bucket_bound(bucket) * (1.0 + rank / count) / 2.0);
        }
        rank -= count;
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_happened_in_between_counts() {
        let earlier = Traffic { read_bytes: 100, latency: vec![0, 0, 0, 0, 50], ..Traffic::default() };
        let later = Traffic { read_bytes: 700, written_bytes: 8, latency: vec![98, 0, 0, 2, 50], ..Traffic::default() };
        assert_eq!(Rates::between(&earlier, &later, 2.0), Rates { read: 300.0, written: 4.0, p99: Some(6e-6) });
        assert_eq!(Rates::between(&later, &earlier, 2.0), Rates::default());
    }
}
