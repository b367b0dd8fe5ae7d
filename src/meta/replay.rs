//! Choosing which stores to go on with after a stop, and which frames to replay on them.

use super::frame::FrameId;
use super::store::Applied;
use std::collections::BTreeSet;

/// What is known of one store that has opened.
#[derive(Clone, Copy, Debug, Default)]
pub struct Candidate {
    /// `None` if that row cannot be read.
    pub applied: Option<Applied>,
    /// The latest frame in the logs beside it.
    pub newest: Option<FrameId>,
    /// Its disk's label shows that it is an older image.
    pub is_behind: bool,
}

#[derive(Debug, PartialEq)]
pub struct Replay {
    /// Positions of the stores that `frames` bring up to `last`.
    pub stores: Vec<usize>,
    /// In the order in which they are to be applied.
    pub frames: Vec<FrameId>,
    pub last: u64,
    /// Frames that no log has, though a later one shows that they were durable.
    pub missing: u64,
}

impl Candidate {
    /// A store is never further behind than its logs reach, and a frame does no harm by being applied twice.
    fn start(&self, logged: &BTreeSet<FrameId>) -> Option<Applied> {
        self.applied.or_else(|| {
            let FrameId { salt, number } = self.newest?;
            let frame = (0..number).rev().find(|number| !logged.contains(&FrameId { salt, number: *number }))?;
            Some(Applied { frame, salt })
        })
    }
}

/// `logged` are the frames of all logs: one that reached any is as good as one that reached all.
pub fn plan(candidates: &[Candidate], logged: &BTreeSet<FrameId>) -> Option<Replay> {
    let following = |Applied { frame, salt }| {
        logged.range(FrameId { salt, number: frame.saturating_add(1) }..=FrameId { salt, number: u64::MAX }).copied()
    };
    let reach = |start: Applied| following(start).next_back().map_or(start.frame, |id| id.number);
    let missing = |start: Applied| reach(start) - start.frame - following(start).count() as u64;
    let starts = candidates.iter().enumerate().filter_map(|(number, store)| Some((number, store.start(logged)?)));
    let starts: Vec<_> = starts.collect();
    let (_, best) = *starts.iter().max_by_key(|(number, it)| (!candidates[*number].is_behind, reach(*it), it.frame))?;
    // Another salt is another mount's. Its frames lead to the same table only if no frame has followed that mount.
    let agrees = |start: Applied| start.salt == best.salt || best.frame == reach(best);
    let (stores, starts): (Vec<_>, Vec<_>) = starts
        .into_iter()
        .filter(|(_, start)| reach(*start) == reach(best) && missing(*start) == missing(best) && agrees(*start))
        .unzip();
    let mut frames: Vec<_> = starts.into_iter().flat_map(following).collect();
    frames.sort_by_key(|id| (id.number, id.salt));
    frames.dedup();
    Some(Replay { stores, frames, last: reach(best), missing: missing(best) })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(frame: u64, salt: u64) -> Candidate {
        Candidate { applied: Some(Applied { frame, salt }), ..Candidate::default() }
    }

    /// The stores, the numbers of the frames, and how many are missing.
    fn planned(stores: &[Candidate], logged: &[(u64, u64)]) -> (Vec<usize>, Vec<u64>, u64) {
        let replay = plan(stores, &logged.iter().map(|&(number, salt)| FrameId { salt, number }).collect()).unwrap();
        (replay.stores, replay.frames.iter().map(|id| id.number).collect(), replay.missing)
    }

    #[test]
    fn frames_after_a_lost_one_are_replayed_and_the_loss_is_told() {
        assert_eq!(planned(&[at(1, 7), at(1, 7)], &[(2, 7), (4, 7), (9, 8)]), (vec![0, 1], vec![2, 4], 1));
    }

    #[test]
    fn a_store_that_the_logs_cannot_bring_up_is_left_out_and_is_no_loss() {
        assert_eq!(planned(&[at(1, 7), at(5, 7)], &[(2, 7), (5, 7), (6, 7)]), (vec![1], vec![6], 0));
    }

    #[test]
    fn a_crash_between_two_stores_getting_their_salt_costs_neither() {
        assert_eq!(planned(&[at(1, 7), at(3, 8)], &[(2, 7), (3, 7)]), (vec![0, 1], vec![2, 3], 0));
    }

    #[test]
    fn frames_that_only_an_older_image_has_never_count() {
        let (old, logged) = (Candidate { is_behind: true, ..at(1, 7) }, [(2, 7), (3, 7), (2, 8)]);
        assert_eq!(planned(&[old, at(1, 8)], &logged), (vec![1], vec![2], 0));
    }

    #[test]
    fn a_store_that_cannot_tell_how_far_it_is_gets_all_that_the_logs_have() {
        let unsure = Candidate { newest: Some(FrameId { salt: 7, number: 6 }), ..Candidate::default() };
        assert_eq!(planned(&[unsure, at(5, 7)], &[(2, 7), (4, 7), (5, 7), (6, 7)]), (vec![0, 1], vec![4, 5, 6], 0));
    }
}
