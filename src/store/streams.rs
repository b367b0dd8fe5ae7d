//! Telling streams apart among the reads of one file.

use crate::units::KIB;
use std::ops::Range;

const STREAMS_PER_FILE: usize = 16;
/// The kernel's requests for one stream arrive a little out of order.
pub(super) const LATE_REQUESTS: usize = 4;
/// Page faults come a page at a time, in whatever order `memcpy` likes.
pub(super) const LEAST_SLACK: u64 = 64 * KIB;

#[derive(Clone, Copy)]
pub(super) struct Stream {
    pub id: u32,
    /// Where its last read began and ended, and the furthest that any has reached.
    last: u64,
    pub next: u64,
    furthest: u64,
    /// Bytes read in order so far.
    pub run: u64,
    pub fetched_to: u64,
}

/// The places where one file is being read, latest last.
#[derive(Default)]
pub struct Streams(Vec<Stream>);

impl Streams {
    /// Notes a read, which continues a stream if it starts within `slack` of where that stands. `memcpy` may go through
    /// a mapping backwards, and then leap to the end of its next block.
    pub(super) fn follow(&mut self, read: &Range<u64>, slack: u64) -> &mut Stream {
        let is_near = |stream: &Stream| {
            [stream.last, stream.next, stream.furthest].iter().any(|place| place.abs_diff(read.start) <= slack)
        };
        let (last, next) = (read.start, read.end);
        let stream = match self.0.iter().rposition(is_near).map(|position| self.0.remove(position)) {
            Some(known) => {
                let run = known.run + (next - last).max(slack / 4);
                Stream { last, next, furthest: known.furthest.max(next), run, ..known }
            }
            None => Stream { id: fastrand::u32(..), last, next, furthest: next, run: 0, fetched_to: 0 },
        };
        if self.0.len() == STREAMS_PER_FILE {
            self.0.remove(0);
        }
        self.0.push_mut(stream)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::io::BLOCK;

    #[test]
    fn a_mapping_that_is_copied_backwards_a_block_at_a_time_is_one_stream() {
        let (mut streams, page) = (Streams::default(), BLOCK as u64);
        for end in (1..=8).map(|blocks| blocks * 256) {
            // The kernel reads ahead of the first fault. The others have only their own page to fetch.
            streams.follow(&((end - 1) * page..(end + 63) * page), 1 << 20);
            (end - 193..end - 1)
                .rev()
                .for_each(|fault| _ = streams.follow(&(fault * page..(fault + 1) * page), LEAST_SLACK));
        }
        assert_eq!(streams.0.len(), 1);
    }
}
