//! A key as it is stored: its table's prefix, then its parts.

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

/// It appears in [`super::KeyPart`], but is not exported, so that no other module can make one.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Key(SmallVec<u8, 32>);

impl Key {
    pub(super) fn bytes(mut self, bytes: &[u8]) -> Key {
        self.0.extend(bytes);
        self
    }

    pub(super) fn as_slice(&self) -> &[u8] {
        &self.0
    }

    /// The least key above this one.
    pub(super) fn successor(self) -> Key {
        self.bytes(&[0])
    }
}
