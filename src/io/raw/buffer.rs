//! Block-aligned buffers, cut from anonymous mappings.

use crate::io::{BLOCK, Pieces};
use bytes::Bytes;
use memmap2::{Advice, MmapMut, MmapRaw};
use parking_lot::Mutex;
use std::collections::BTreeMap;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

/// One huge page, which makes a buffer cheap to pin and contiguous for the device.
const ARENA: usize = 2 << 20;
const SIZES: usize = (ARENA / BLOCK).ilog2() as usize + 1;
/// Unused arenas kept mapped, since faulting one in costs more than filling it.
const SPARE_ARENAS: usize = 48;

struct Arena {
    map: MmapRaw,
    /// Where the first huge page starts in `map`.
    start: usize,
}

/// An arena cut into slots of one size, and the offsets of the free ones.
type Cut = (Arc<Arena>, Vec<usize>);

struct Stock {
    /// For each size, the arenas with a free slot, by address. Taking from the lowest lets the others drain.
    open: [BTreeMap<usize, Cut>; SIZES],
    spare: Vec<Arc<Arena>>,
}

static STOCK: Mutex<Stock> = Mutex::new(Stock { open: [const { BTreeMap::new() }; SIZES], spare: Vec::new() });

impl Arena {
    fn map() -> Arc<Arena> {
        let map = MmapRaw::from(MmapMut::map_anon(2 * ARENA).expect("memory for I/O buffers"));
        let start = map.as_ptr().align_offset(ARENA);
        let _ = map.advise_range(Advice::HugePage, start, ARENA);
        Arc::new(Arena { map, start })
    }

    fn address(&self) -> usize {
        self.map.as_ptr() as usize
    }
}

/// Memory fit for direct I/O. A new one holds whatever its last user left.
pub struct Buffer {
    arena: Arc<Arena>,
    offset: usize,
    len: usize,
}

fn size_class(len: usize) -> usize {
    len.div_ceil(BLOCK).next_power_of_two().ilog2() as usize
}

impl Buffer {
    pub const LARGEST: usize = ARENA;

    pub fn new(len: usize) -> Buffer {
        assert!(len <= Buffer::LARGEST, "a buffer of {len} bytes");
        let class = size_class(len);
        let Stock { open, spare } = &mut *STOCK.lock();
        if open[class].is_empty() {
            let arena = spare.pop().unwrap_or_else(Arena::map);
            open[class].insert(arena.address(), (arena, (0..ARENA).step_by(BLOCK << class).rev().collect()));
        }
        let mut lowest = open[class].first_entry().expect("just stocked");
        let offset = lowest.get_mut().1.pop().expect("an open arena has a free slot");
        let arena = if lowest.get().1.is_empty() { lowest.remove().0 } else { lowest.get().0.clone() };
        Buffer { arena, offset, len }
    }

    /// `bytes`, padded with zeros to whole blocks.
    pub fn copy_of(bytes: &[u8]) -> Buffer {
        let mut buffer = Buffer::new(bytes.len().next_multiple_of(BLOCK));
        buffer[..bytes.len()].copy_from_slice(bytes);
        buffer[bytes.len()..].fill(0);
        buffer
    }

    /// The same, in as many buffers as it takes.
    pub fn copies_of(bytes: &[u8]) -> Pieces {
        bytes.chunks(Buffer::LARGEST).map(|piece| Buffer::copy_of(piece).freeze()).collect()
    }

    /// The memory that it keeps from others.
    pub fn capacity(&self) -> usize {
        BLOCK << size_class(self.len)
    }

    pub fn freeze(self) -> Bytes {
        Bytes::from_owner(self)
    }

    fn start(&self) -> *mut u8 {
        self.arena.map.as_mut_ptr().wrapping_add(self.arena.start + self.offset)
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        let class = size_class(self.len);
        let Stock { open, spare } = &mut *STOCK.lock();
        let (_, free) = open[class].entry(self.arena.address()).or_insert_with(|| (self.arena.clone(), Vec::new()));
        free.push(self.offset);
        let unused = free.len() == ARENA / (BLOCK << class);
        if unused && open[class].len() > 1 {
            open[class].remove(&self.arena.address());
            if spare.len() < SPARE_ARENAS {
                spare.push(self.arena.clone());
            }
        }
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the slot lies inside the mapping, which `arena` keeps alive and the kernel initialised. It is off the
        // free list until this buffer drops, so no other buffer overlaps it.
        unsafe { std::slice::from_raw_parts(self.start(), self.len) }
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`, and `&mut self` makes this the only reference.
        unsafe { std::slice::from_raw_parts_mut(self.start(), self.len) }
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn live_buffers_are_aligned_and_never_overlap() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut live: Vec<(u8, Buffer)> = Vec::new();
        for round in 0..2000 {
            let mut buffer = Buffer::new(BLOCK * random.usize(1..=1 << (round % 10)));
            assert_eq!(buffer.as_ptr() as usize % BLOCK, 0);
            buffer.fill(round as u8);
            live.push((round as u8, buffer));
            if live.len() > 50 {
                let (filling, buffer) = live.swap_remove(random.usize(..live.len()));
                assert!(buffer.iter().step_by(512).all(|byte| *byte == filling));
            }
        }
    }
}
