//! The holes that the kernel has in its cache, where a mapping may have filled them without telling the daemon.
//!
//! A page of a hole gets there only by being read. So `stat` need ask for no other pages back, and for most files none.

use crate::ids::Ino;
use crate::io::{BLOCK, Pieces};
use foldhash::HashMap;
use parking_lot::Mutex;
use std::ops::Range;
use std::sync::Arc;

/// Past this many in all, a file's ranges are merged into one. That costs its cache, and stays correct.
const MOST_RANGES: usize = 1 << 18;

#[derive(Default)]
struct File {
    ranges: Vec<Range<u64>>,
    /// Held while ranges are out to be flushed, so that a second `stat` waits for them too.
    flushing: Arc<async_lock::Mutex<()>>,
}

#[derive(Default)]
struct Files {
    by_inode: HashMap<Ino, File>,
    ranges: usize,
}

#[derive(Default)]
pub struct CachedHoles(Mutex<Files>);

impl CachedHoles {
    /// Takes note of what a read of a sparse file returned.
    pub fn note(&self, ino: Ino, offset: u64, data: &Pieces) {
        let Some(new) = zero_blocks(offset, data) else { return };
        let files = &mut *self.0.lock();
        let ranges = &mut files.by_inode.entry(ino).or_default().ranges;
        files.ranges -= ranges.len();
        match ranges.last_mut() {
            Some(last) if new.start <= last.end && last.start <= new.end => *last = hull(last.clone(), new),
            _ => ranges.push(new),
        }
        if files.ranges + ranges.len() > MOST_RANGES {
            *ranges = ranges.drain(..).reduce(hull).into_iter().collect();
        }
        files.ranges += ranges.len();
    }

    /// Hands a file's ranges to `evict`, if it has any.
    pub async fn flush<F: Future<Output = ()>>(&self, ino: Ino, evict: impl FnOnce(Vec<Range<u64>>) -> F) {
        let Some(flushing) = self.0.lock().by_inode.get(&ino).map(|file| file.flushing.clone()) else { return };
        let _flushing = flushing.lock().await;
        let ranges = {
            let files = &mut *self.0.lock();
            let ranges = files.by_inode.get_mut(&ino).map(|file| std::mem::take(&mut file.ranges)).unwrap_or_default();
            files.ranges -= ranges.len();
            ranges
        };
        if !ranges.is_empty() {
            evict(ranges).await;
        }
    }

    pub fn forget_if(&self, ino: Ino, is_gone: impl FnOnce() -> bool) {
        let files = &mut *self.0.lock();
        if files.by_inode.contains_key(&ino) && is_gone() {
            files.ranges -= files.by_inode.remove(&ino).map_or(0, |file| file.ranges.len());
        }
    }
}

fn hull(one: Range<u64>, other: Range<u64>) -> Range<u64> {
    one.start.min(other.start)..one.end.max(other.end)
}

/// From the first block of zeros to the last.
fn zero_blocks(mut offset: u64, data: &Pieces) -> Option<Range<u64>> {
    let blocks = data.iter().flat_map(|piece| piece.chunks(BLOCK));
    let zeros = blocks.filter_map(|block| {
        offset += block.len() as u64;
        (*block == [0; BLOCK][..block.len()]).then(|| offset - block.len() as u64..offset)
    });
    zeros.reduce(hull)
}

#[cfg(test)]
mod tests {
    use super::*;
    use futures_util::FutureExt;

    fn flushed(holes: &CachedHoles) -> Vec<Range<u64>> {
        let mut flushed = Vec::new();
        holes.flush(Ino(2), |ranges| async { flushed = ranges }).now_or_never().unwrap();
        flushed
    }

    #[test]
    fn zeros_that_were_read_are_flushed_once() {
        let (holes, mut data) = (CachedHoles::default(), Pieces::default());
        data.append(bytes::Bytes::from(vec![1; BLOCK]));
        holes.note(Ino(2), 1 << 30, &data);
        data.append(Pieces::zeros(BLOCK));
        holes.note(Ino(2), 0, &data);
        holes.note(Ino(2), 8192, &Pieces::zeros(BLOCK));
        holes.note(Ino(2), 65536, &Pieces::zeros(10));
        assert_eq!(flushed(&holes), [4096..12288, 65536..65546]);
        assert_eq!(flushed(&holes), []);
    }

    #[test]
    fn too_many_ranges_become_one_that_covers_them() {
        let holes = CachedHoles::default();
        (0..=MOST_RANGES as u64).for_each(|n| holes.note(Ino(2), 8192 * n, &Pieces::zeros(1)));
        assert_eq!(flushed(&holes), vec![0..8192 * MOST_RANGES as u64 + 1; 1]);
    }
}
