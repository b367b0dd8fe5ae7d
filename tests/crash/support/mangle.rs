//! Damage of the kinds that disks do.

use fastrand::Rng;
use keelfs::io::BLOCK;

/// Aims at bytes that are in use, and at the start, where the headers are.
pub fn mangle(bytes: &mut Vec<u8>, rng: &mut Rng) {
    let reach = [16, 400, usize::MAX][rng.usize(..3)];
    let used: Vec<_> = (0..bytes.len()).filter(|at| !matches!(bytes[*at], 0 | b' ')).take(reach).collect();
    let Some(at) = rng.choice(used) else { return };
    let end = bytes.len().min(at + [4, 64, BLOCK][rng.usize(..3)]);
    match rng.u8(..8) {
        0..=2 => bytes[at] ^= 1 << rng.u8(..8),
        3 => rng.fill(&mut bytes[at..end]),
        4 => bytes[at..end].fill(0),
        5 => bytes[at..end].fill(0xff),
        6 => bytes.truncate(at),
        _ => {
            let to = rng.usize(..=bytes.len() - (end - at));
            bytes.copy_within(at..end, to);
        }
    }
}
