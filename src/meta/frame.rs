//! A frame of the log: one commit, which a crash keeps whole or not at all.
//!
//! Checksum (4 bytes), length of the changes (4), salt (8) and number (8), all little-endian; then the changes; then
//! zeros to the next block. The salt is new at each mount, so that nothing older in the file can pass for a frame.

use super::overlay::Changes;
use super::records::decode;
use crate::disk::{Fault, Outcome};
use crate::io::BLOCK;
use crc_fast::crc32_iscsi;

pub const PREAMBLE: usize = 24;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct FrameId {
    pub salt: u64,
    pub number: u64,
}

pub fn encode(salt: u64, number: u64, changes: &Changes) -> Vec<u8> {
    let mut frame = vec![0; PREAMBLE];
    postcard::to_extend(changes, &mut frame).expect("changes always encode");
    let len = (frame.len() - PREAMBLE) as u32;
    frame[4..8].copy_from_slice(&len.to_le_bytes());
    frame[8..16].copy_from_slice(&salt.to_le_bytes());
    frame[16..24].copy_from_slice(&number.to_le_bytes());
    let sum = crc32_iscsi(&frame[4..]);
    frame[..4].copy_from_slice(&sum.to_le_bytes());
    frame
}

/// The frame that starts these bytes, and its unpadded length. Nothing is verified.
pub fn peek(bytes: &[u8]) -> Option<(FrameId, usize)> {
    let [first, salt, number] = bytes.as_chunks().0.first_chunk()?.map(u64::from_le_bytes);
    // No pool lives to cut this many, so the inside of a frame seldom costs a checksum.
    (number < 1 << 48).then_some((FrameId { salt, number }, PREAMBLE + (first >> 32) as usize))
}

pub fn is_whole(frame: &[u8]) -> bool {
    frame.split_first_chunk().is_some_and(|(sum, rest)| u32::from_le_bytes(*sum) == crc32_iscsi(rest))
}

pub fn changes(frame: &[u8]) -> Outcome<Changes> {
    decode(frame.get(PREAMBLE..).ok_or(Fault::Corrupt)?)
}

pub fn padded(len: usize) -> u64 {
    len.next_multiple_of(BLOCK) as u64
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::meta::{INODES, MARKS};

    #[test]
    fn a_frame_with_any_byte_changed_or_missing_is_refused() {
        let changes = Changes::from([(INODES.prefix(), Some("value".into())), (MARKS.prefix(), None)]);
        let frame = encode(7, 3, &changes);
        assert_eq!(peek(&frame), Some((FrameId { salt: 7, number: 3 }, frame.len())));
        assert!(is_whole(&frame) && super::changes(&frame) == Ok(changes));
        for position in 0..frame.len() {
            let mut changed = frame.clone();
            changed[position] ^= 0x10;
            assert!(!is_whole(&changed) && !is_whole(&frame[..position]));
        }
    }
}
