//! The store's one way to speak to the layer above.

use crate::blocks::BlockSet;
use crate::disk::Outcome;
use crate::ids::ChunkKey;
use crate::meta::Damage;
use futures_util::future::BoxFuture;

use std::collections::BTreeMap;

/// Whoever uses the chunks. The store cannot tell which files those are.
pub trait Owners: Send + Sync {
    /// These blocks are lost.
    fn tell<'a>(&'a self, lost: &'a BTreeMap<ChunkKey, BlockSet>, damage: Damage) -> BoxFuture<'a, Outcome>;
}
