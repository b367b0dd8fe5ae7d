//! The head of a chunk file: a sector that says whose chunk it is, then a checksum for each block.
//!
//! Every sector carries a checksum of its own, so a head that a power cut tore is still valid sector by sector.

use super::Geometry;
use crate::ids::{ChunkKey, Serial};
use crate::io::{BLOCK, Buffer};
use bytes::Bytes;
use crc_fast::crc32_iscsi;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

const SECTOR: usize = 512;
const BODY: usize = SECTOR - 4;
const SUMS_PER_SECTOR: usize = BODY / 4;
const MAGIC: [u8; 8] = *b"keelchnk";
const VERSION: u32 = 1;

pub fn block_sum(block: &[u8]) -> u32 {
    crc32_iscsi(block)
}

pub(super) fn size_for(blocks: u32) -> usize {
    (SECTOR * (1 + (blocks as usize).div_ceil(SUMS_PER_SECTOR))).next_multiple_of(BLOCK)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Header {
    pub pool: Uuid,
    pub key: ChunkKey,
    /// Rises whenever the checksums change.
    pub generation: Serial,
    /// Bytes of the file in this chunk, for when no metadata is left to say.
    pub length: u32,
}

/// What could be read of one or more copies' heads.
#[derive(Clone, Debug)]
pub struct Head {
    pub header: Option<Header>,
    pub sums: Vec<u32>,
    /// For each sector of `sums`, whether it passed its own checksum.
    intact: Vec<bool>,
}

/// Ties a sector to its place, so that one from another chunk does not pass.
fn seal(key: ChunkKey, number: usize, body: &[u8]) -> [u8; 4] {
    let place = [key.ino.0, key.index, number as u64].map(u64::to_le_bytes);
    (crc32_iscsi(body) ^ crc32_iscsi(place.as_flattened())).to_le_bytes()
}

impl Head {
    pub fn encode(geometry: Geometry, header: &Header, sums: &[u32]) -> Bytes {
        let mut head = Buffer::new(geometry.head_size());
        head.fill(0);
        let (sectors, _) = head.as_chunks_mut::<SECTOR>();
        postcard::to_slice(&(MAGIC, VERSION, header), &mut sectors[0]).expect("a header is far smaller than a sector");
        for (sector, sums) in sectors[1..].iter_mut().zip(sums.chunks(SUMS_PER_SECTOR)) {
            sector.as_chunks_mut().0.iter_mut().zip(sums).for_each(|(slot, sum)| *slot = sum.to_le_bytes());
        }
        for (number, sector) in sectors.iter_mut().enumerate() {
            let seal = seal(header.key, number, &sector[..BODY]);
            sector[BODY..].copy_from_slice(&seal);
        }
        head.freeze()
    }

    pub fn decode(geometry: Geometry, key: ChunkKey, bytes: &[u8]) -> Head {
        let blocks = geometry.blocks() as usize;
        let sector = |number: usize| bytes.as_chunks::<SECTOR>().0.get(number).unwrap_or(&[0; SECTOR]);
        let passes = |number| sector(number)[BODY..] == seal(key, number, &sector(number)[..BODY]);
        let header = match postcard::from_bytes::<([u8; 8], u32, Header)>(sector(0)) {
            Ok((MAGIC, VERSION, header)) if passes(0) && header.key == key => Some(header),
            _ => None,
        };
        let table = 1..=blocks.div_ceil(SUMS_PER_SECTOR);
        let sums = table.clone().flat_map(|number| sector(number)[..BODY].as_chunks().0).take(blocks);
        Head { header, sums: sums.map(|sum| u32::from_le_bytes(*sum)).collect(), intact: table.map(passes).collect() }
    }

    pub fn is_whole(&self) -> bool {
        self.header.is_some() && self.intact.iter().all(|intact| *intact)
    }

    /// Takes from another copy's head what is damaged in this one.
    pub fn mend(&mut self, other: &Head) {
        self.header = self.header.or(other.header);
        let ours = self.sums.chunks_mut(SUMS_PER_SECTOR).zip(&mut self.intact);
        for ((sums, intact), (theirs, good)) in ours.zip(other.sums.chunks(SUMS_PER_SECTOR).zip(&other.intact)) {
            if !*intact && *good {
                sums.copy_from_slice(theirs);
                *intact = true;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ids::Ino;

    #[test]
    fn two_heads_damaged_in_different_sectors_make_a_whole_one() {
        let (geometry, key) = (Geometry::default(), ChunkKey { ino: Ino(9), index: 3 });
        let header = Header { pool: Uuid::max(), key, generation: Serial(5), length: 77 };
        let sums: Vec<u32> = (0..geometry.blocks()).map(|block| block * 31).collect();
        let damaged_at = |position: usize| {
            let mut bytes = Head::encode(geometry, &header, &sums).to_vec();
            bytes[position] ^= 1;
            Head::decode(geometry, key, &bytes)
        };
        let (mut first, second) = (damaged_at(1500), damaged_at(20));
        assert!(!first.is_whole() && !second.is_whole());
        first.mend(&second);
        assert!(first.is_whole());
        assert_eq!((first.header, first.sums), (Some(header), sums));
    }
}
