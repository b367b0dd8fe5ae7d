//! Changes to a file's contents, and what they do to plain bytes.

use super::CHUNK;
use fastrand::Rng;
use keelfs::fs::Allocation;
use keelfs::io::BLOCK;

/// Never zero, and different for each tag and place. Runs of equal bytes keep the fixture small.
pub fn pattern(tag: u32, len: usize) -> Vec<u8> {
    let run = |number: usize| {
        let mixed = (u64::from(tag) << 32 | number as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        [1 + ((mixed ^ mixed >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 40) as u8 % 255; 61]
    };
    let mut bytes = (0..len.div_ceil(61)).map(run).collect::<Vec<_>>().into_flattened();
    bytes.truncate(len);
    bytes
}

#[derive(Clone, Copy, Debug)]
pub enum Edit {
    Write { offset: usize, len: usize, tag: u32 },
    Truncate(usize),
    Allocate { offset: usize, len: usize, how: Allocation },
}

/// Inline, packed and chunked sizes are all likely, and so are the borders of blocks and chunks.
fn length(rng: &mut Rng) -> usize {
    match rng.u8(..8) {
        0 | 1 => rng.usize(1..=1024),
        2..=4 => rng.usize(1..=CHUNK / 4),
        5 => rng.usize(1..=4) * BLOCK,
        6 => CHUNK,
        _ => rng.usize(1..=2 * CHUNK),
    }
}

impl Edit {
    pub fn fill(rng: &mut Rng) -> Edit {
        Edit::Write { offset: 0, len: length(rng), tag: rng.u32(..) }
    }

    pub fn random(rng: &mut Rng, size: usize) -> Edit {
        let offset = match rng.u8(..6) {
            0 | 1 if size < 3 * CHUNK => size,
            2 if size < 3 * CHUNK => size + length(rng),
            3 => rng.usize(..=size) / BLOCK * BLOCK,
            _ => rng.usize(..=size),
        };
        let (len, keep_size) = (length(rng), rng.bool());
        match rng.u8(..16) {
            0..=8 => Edit::Write { offset, len, tag: rng.u32(..) },
            9 | 10 => Edit::Truncate(offset),
            11 => Edit::Truncate(if keep_size { 0 } else { len }),
            12 | 13 => Edit::Allocate { offset, len, how: Allocation::Punch },
            14 => Edit::Allocate { offset, len, how: Allocation::Reserve { keep_size } },
            _ => Edit::Allocate { offset, len, how: Allocation::Zero { keep_size } },
        }
    }

    pub fn scaled(self, scale: usize) -> Edit {
        match self {
            Edit::Write { offset, len, tag } => Edit::Write { offset: offset * scale, len: len * scale, tag },
            Edit::Truncate(size) => Edit::Truncate(size * scale),
            Edit::Allocate { offset, len, how } => Edit::Allocate { offset: offset * scale, len: len * scale, how },
        }
    }

    pub fn apply(self, bytes: &mut Vec<u8>) {
        let size = bytes.len();
        match self {
            Edit::Write { offset, len, tag } => {
                bytes.resize(size.max(offset + len), 0);
                bytes[offset..offset + len].copy_from_slice(&pattern(tag, len));
            }
            Edit::Truncate(size) => bytes.resize(size, 0),
            Edit::Allocate { offset, len, how } => {
                if !matches!(how, Allocation::Reserve { .. }) {
                    bytes[offset.min(size)..size.min(offset + len)].fill(0);
                }
                if let Allocation::Reserve { keep_size: false } | Allocation::Zero { keep_size: false } = how {
                    bytes.resize(size.max(offset + len), 0);
                }
            }
        }
    }
}

/// A `copy_file_range`.
#[derive(Clone, Copy, Debug)]
pub struct Copying {
    pub from: usize,
    pub to: usize,
    pub len: usize,
}

impl Copying {
    /// Mostly from and to the borders of chunks, where they can be shared.
    pub fn random(rng: &mut Rng, chunk: usize, source_size: usize) -> Copying {
        let shift = [0, 0, 0, 0, 0, 0, BLOCK, 77][rng.usize(..8)];
        let from = (rng.usize(..=source_size / chunk) * usize::from(rng.bool()) * chunk + shift).min(source_size);
        let len = if rng.bool() { source_size } else { rng.usize(1..=2) * chunk };
        Copying { from, to: rng.usize(..3) * chunk + shift, len: len.min(source_size - from) }
    }

    /// The kernel refuses such a copy within one file.
    pub fn overlaps(self) -> bool {
        self.from.abs_diff(self.to) < self.len
    }

    pub fn apply(self, source: &[u8], target: &mut Vec<u8>) {
        if self.len > 0 {
            target.resize(target.len().max(self.to + self.len), 0);
            target[self.to..][..self.len].copy_from_slice(&source[self.from..][..self.len]);
        }
    }
}
