//! Putting one flipped bit of a page right, which a CRC32C has the information to do.
//!
//! One page of garbage in 130,000 passes for a page with one flipped bit, so this is for when no replica has better.

use crate::disk::block_sum;
use crate::io::BLOCK;
use foldhash::HashMap;
use std::sync::LazyLock;

const POLYNOMIAL: u32 = 0x82f6_3b78;

/// The bit that changes a page's checksum by each amount. A CRC is linear, so that does not depend on the other bits.
static BITS: LazyLock<HashMap<u32, usize>> = LazyLock::new(|| {
    let one_bit_earlier = |change: &u32| Some(change >> 1 ^ if change & 1 == 1 { POLYNOMIAL } else { 0 });
    std::iter::successors(Some(POLYNOMIAL), one_bit_earlier).zip((0..8 * BLOCK).rev()).collect()
});

/// Returns whether the page is now right. The flipped bit may be one of `sum`'s.
pub fn correct(page: &mut [u8], sum: u32) -> bool {
    let change = block_sum(page) ^ sum;
    match BITS.get(&change).filter(|_| page.len() == BLOCK) {
        Some(bit) => page[bit / 8] ^= 1 << (bit % 8),
        None => return change.count_ones() <= 1,
    }
    true
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_one_bit_is_put_right_and_two_are_refused() {
        let mut page = [0; BLOCK];
        fastrand::Rng::with_seed(1).fill(&mut page);
        let sum = block_sum(&page);
        for bit in (0..8 * BLOCK).step_by(7) {
            let mut damaged = page;
            damaged[bit / 8] ^= 1 << (bit % 8);
            assert!(correct(&mut damaged, sum) && damaged == page);
            damaged[bit / 8] ^= 3;
            assert!(!correct(&mut damaged, sum));
        }
        assert!(correct(&mut page, sum ^ 1 << 20) && block_sum(&page) == sum);
    }
}
