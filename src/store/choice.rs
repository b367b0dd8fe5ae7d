//! Getting good blocks out of copies that are bad in places.

use crate::blocks::Run;
use crate::disk::block_sum;
use crate::io::BLOCK;
use smallvec::SmallVec;

/// What a move writes in the place of a block that it gives up. It fails the block's checksum, and is no sign of rot.
pub(super) const GIVEN_UP: [u8; BLOCK] = [b'?'; BLOCK];

/// What a copy's block is worth, best first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Verdict {
    Good,
    GivenUp,
    Corrupt,
}

/// Compares a block with the checksum that it must have.
pub(super) fn judge(block: &[u8], sum: u32) -> Verdict {
    if block_sum(block) == sum {
        Verdict::Good
    } else if block == GIVEN_UP {
        Verdict::GivenUp
    } else {
        Verdict::Corrupt
    }
}

/// The verdict on the worst block of `data`.
pub(super) fn judge_run(data: &[u8], sums: &[u32]) -> Verdict {
    data.chunks(BLOCK).zip(sums).map(|(block, sum)| judge(block, *sum)).max().unwrap_or(Verdict::Good)
}

/// The best version of a block.
#[derive(Debug, PartialEq)]
pub struct Choice<'a> {
    pub bytes: &'a [u8],
    pub sum: u32,
    /// Some stored checksum matches it.
    pub is_vouched: bool,
    /// How many copies hold it.
    pub votes: usize,
}

/// Prefers a version whose checksum `is_vouched` for, and then the one that most copies hold.
pub fn choose<'a>(versions: impl Iterator<Item = &'a [u8]>, is_vouched: impl Fn(u32) -> bool) -> Option<Choice<'a>> {
    let versions: SmallVec<_, 3> = versions.map(|bytes| (block_sum(bytes), bytes)).collect();
    let weigh = |&(sum, bytes): &(u32, &'a [u8])| {
        let votes = versions.iter().filter(|(other, _)| *other == sum).count();
        Choice { bytes, sum, is_vouched: is_vouched(sum), votes }
    };
    versions.iter().map(weigh).max_by_key(|choice| (choice.is_vouched, choice.votes))
}

/// Does `work` on a whole run. If that `has_failed`, does it on each block instead, so that a bad one spoils no other.
pub async fn or_by_block<T, F: Future<Output = T>>(
    run: Run,
    work: impl Fn(Run) -> F,
    has_failed: impl Fn(&T) -> bool,
) -> SmallVec<T, 1> {
    let whole = work(run.clone()).await;
    if run.len() == 1 || !has_failed(&whole) {
        return SmallVec::from([whole]);
    }
    let mut blocks = SmallVec::new();
    for block in run {
        blocks.push(Box::pin(work(block..block + 1)).await);
    }
    blocks
}

#[cfg(test)]
mod tests {
    use super::*;
    use futures_util::FutureExt;

    #[test]
    fn a_block_that_was_given_up_is_neither_good_nor_corrupt() {
        let (written, rotten) = ([1; BLOCK], [2; BLOCK]);
        let verdicts = [written, GIVEN_UP, rotten].map(|block| judge(&block, block_sum(&written)));
        assert_eq!(verdicts, [Verdict::Good, Verdict::GivenUp, Verdict::Corrupt]);
    }

    #[test]
    fn a_user_may_write_the_bytes_that_stand_for_giving_up() {
        assert_eq!(judge(&GIVEN_UP, block_sum(&GIVEN_UP)), Verdict::Good);
    }

    #[test]
    fn a_run_is_as_bad_as_its_worst_block() {
        let (written, rotten) = ([1; BLOCK], [2; BLOCK]);
        let verdict = |blocks: [[u8; BLOCK]; 2]| judge_run(blocks.as_flattened(), &[block_sum(&written); 2]);
        assert_eq!(verdict([written, written]), Verdict::Good);
        assert_eq!(verdict([written, GIVEN_UP]), Verdict::GivenUp);
        assert_eq!(verdict([rotten, GIVEN_UP]), Verdict::Corrupt);
        assert_eq!(verdict([GIVEN_UP, rotten]), Verdict::Corrupt);
    }

    #[test]
    fn a_checksum_outweighs_a_majority() {
        let versions = || [&b"old"[..], b"new", b"new"].into_iter();
        let chosen = |stored: &[u8]| {
            choose(versions(), |sum| sum == block_sum(stored)).map(|it| (it.bytes, it.is_vouched, it.votes))
        };
        assert_eq!(chosen(b"old"), Some((&b"old"[..], true, 1)));
        assert_eq!(chosen(b"neither"), Some((&b"new"[..], false, 2)));
        assert_eq!(choose([].into_iter(), |_| true), None);
    }

    #[test]
    fn only_a_run_that_fails_is_split() {
        let read = |run: Run| async move { (!run.contains(&5)).then_some(run.len()) };
        let outcomes = |run| or_by_block(run, read, Option::is_none).now_or_never().unwrap().to_vec();
        assert_eq!(outcomes(0..4), [Some(4)]);
        assert_eq!(outcomes(4..7), [Some(1), None, Some(1)]);
    }
}
