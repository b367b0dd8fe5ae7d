//! Getting good blocks out of copies that are bad in places.

use crate::blocks::Run;
use crate::disk::block_sum;
use crate::io::BLOCK;
use smallvec::SmallVec;

/// What a move writes in the place of a block that it gives up. It fails the block's checksum, and is no sign of rot.
pub(super) const GIVEN_UP: [u8; BLOCK] = [b'?'; BLOCK];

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
    let judge = |&(sum, bytes): &(u32, &'a [u8])| {
        let votes = versions.iter().filter(|(other, _)| *other == sum).count();
        Choice { bytes, sum, is_vouched: is_vouched(sum), votes }
    };
    versions.iter().map(judge).max_by_key(|choice| (choice.is_vouched, choice.votes))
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
