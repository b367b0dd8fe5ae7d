//! The sizes that follow from a pool's chunk size.

use super::head;
use crate::blocks::Run;
use crate::io::BLOCK;
use crate::units::{KIB, MIB};
use serde::{Deserialize, Serialize};
use std::ops::Range;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "u64", into = "u64")]
pub struct Geometry {
    chunk_size: u64,
}

#[derive(Debug, thiserror::Error)]
#[error(
    "a chunk size of {0} bytes will not do: it must be a power of two from 64K to 64M, such as 8M; KB and MB are powers of 1000"
)]
pub struct BadChunkSize(u64);

impl TryFrom<u64> for Geometry {
    type Error = BadChunkSize;

    fn try_from(chunk_size: u64) -> Result<Geometry, BadChunkSize> {
        let fits = chunk_size.is_power_of_two() && (64 * KIB..=64 * MIB).contains(&chunk_size);
        fits.then_some(Geometry { chunk_size }).ok_or(BadChunkSize(chunk_size))
    }
}

impl From<Geometry> for u64 {
    fn from(geometry: Geometry) -> u64 {
        geometry.chunk_size
    }
}

impl Default for Geometry {
    fn default() -> Geometry {
        Geometry { chunk_size: 8 * MIB }
    }
}

impl Geometry {
    pub fn chunk_size(self) -> u64 {
        self.chunk_size
    }

    pub fn blocks(self) -> u32 {
        (self.chunk_size / BLOCK as u64) as u32
    }

    /// Bytes before the data in a chunk file.
    pub fn head_size(self) -> usize {
        head::size_for(self.blocks())
    }

    /// Where a block lies in a chunk file.
    pub fn position(self, block: u32) -> u64 {
        self.head_size() as u64 + u64::from(block) * BLOCK as u64
    }

    /// What a chunk file with this many blocks takes on its disk.
    pub fn footprint(self, blocks: u32) -> u64 {
        self.position(blocks)
    }

    /// The largest file that shares a chunk with others.
    pub fn small_file(self) -> usize {
        (self.chunk_size / 4).min(128 * KIB) as usize
    }

    /// A write this long is worth allocating in one piece, and worth the seek that its head costs.
    pub fn long_write(self) -> usize {
        (self.chunk_size / 2).min(MIB) as usize
    }

    /// Cuts a range of a file at chunk borders: each chunk's index, and the bytes within it.
    pub fn spans(self, range: Range<u64>) -> impl Iterator<Item = (u64, Range<usize>)> + Send {
        let size = self.chunk_size;
        let indexes = if range.is_empty() { 0..0 } else { range.start / size..range.end.div_ceil(size) };
        indexes.map(move |index| {
            let base = index * size;
            (index, range.start.saturating_sub(base) as usize..(range.end - base).min(size) as usize)
        })
    }

    /// The blocks that hold any of these bytes.
    pub fn covering(bytes: &Range<usize>) -> Run {
        (bytes.start / BLOCK) as u32..bytes.end.div_ceil(BLOCK) as u32
    }
}
