//! A run of bytes that lies in several buffers, so that it can be cut and joined without copying.

use super::Buffer;
use bytes::Bytes;
use memmap2::MmapMut;
use smallvec::SmallVec;
use std::io::IoSlice;
use std::ops::Range;
use std::sync::LazyLock;

/// Pages that are never written, so they cost no memory.
static ZEROS: LazyLock<MmapMut> = LazyLock::new(|| MmapMut::map_anon(Buffer::LARGEST).expect("address space"));

#[derive(Clone, Debug, Default)]
pub struct Pieces(SmallVec<Bytes, 1>);

impl Pieces {
    pub fn zeros(len: usize) -> Pieces {
        let zeros: &'static [u8] = &ZEROS;
        (0..len).step_by(zeros.len()).map(|done| Bytes::from_static(&zeros[..zeros.len().min(len - done)])).collect()
    }

    pub fn len(&self) -> usize {
        self.iter().map(Bytes::len).sum()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn iter(&self) -> std::slice::Iter<'_, Bytes> {
        self.0.iter()
    }

    pub fn append(&mut self, more: impl Into<Pieces>) {
        self.0.extend(more.into().0);
    }

    /// The part of `range` that it has.
    pub fn slice(&self, range: Range<usize>) -> Pieces {
        let mut passed = 0;
        let part = |piece: &Bytes| {
            let [start, end] = [range.start, range.end].map(|at| at.saturating_sub(passed).min(piece.len()));
            passed += piece.len();
            piece.slice(start.min(end)..end)
        };
        self.iter().map(part).collect()
    }

    pub fn take_front(&mut self, len: usize) -> Pieces {
        let front = self.slice(0..len);
        *self = self.slice(len..usize::MAX);
        front
    }

    pub fn slices(&self) -> Vec<IoSlice<'_>> {
        self.iter().map(|piece| IoSlice::new(piece)).collect()
    }

    pub fn to_vec(&self) -> Vec<u8> {
        self.0.concat()
    }
}

impl FromIterator<Bytes> for Pieces {
    fn from_iter<I: IntoIterator<Item = Bytes>>(pieces: I) -> Pieces {
        Pieces(pieces.into_iter().filter(|piece| !piece.is_empty()).collect())
    }
}

impl From<Bytes> for Pieces {
    fn from(piece: Bytes) -> Pieces {
        Pieces::from_iter([piece])
    }
}
