//! How much space deleting some snapshots would give back. A block that a clone or another snapshot uses does not count.

use super::small_bodies::pack_user;
use crate::blocks::BlockSet;
use crate::disk::Outcome;
use crate::ids::{ChunkKey, Epoch};
use crate::io::BLOCK;
use crate::meta::{Body, DEATHS, Meta, REFERENCES, SAVED_SLOTS, User, Versioned};
use std::collections::BTreeMap;

/// In bytes, one copy counted. No snapshot may be named twice.
pub async fn would_free(meta: &Meta, snapshots: &[Epoch]) -> Outcome<u64> {
    let before = meta.begin().timeline().clone();
    let (after, mut bytes) = (before.without(snapshots), 0);
    // The blocks that each reference would be left with, where those are fewer.
    let mut shrunk = BTreeMap::<ChunkKey, BTreeMap<User, BlockSet>>::new();
    for &snapshot in snapshots {
        let (mut rows, next) =
            (DEATHS.scan(meta).starting_at((snapshot, Versioned::FIRST)), before.next_after(snapshot));
        while let Some(((died, what), death)) =
            rows.next().await?.filter(|((died, _), _)| next.is_none_or(|it| *died < it))
        {
            match what {
                Versioned::Slot(id) => {
                    let saved = SAVED_SLOTS.get(meta, (id, died)).await?.unwrap_or_default();
                    let kept = saved.seen_by(after.latest_by(died));
                    for (key, _) in saved.without(&kept.blocks()).iter() {
                        let left = kept.from_chunk(key).cloned().unwrap_or_default();
                        shrunk.entry(key).or_default().insert(User { id, died: Some(died) }, left);
                    }
                }
                Versioned::Body(ino) if !after.sees(death.born, died) => {
                    if let Some((pack, run)) = death.body.place_in_pack() {
                        shrunk.entry(pack).or_default().insert(pack_user(ino, &run, Some(died)), BlockSet::default());
                    } else if let Body::Inline { len } = death.body {
                        bytes += u64::from(len);
                    }
                }
                _ => {}
            }
        }
    }
    for (key, shrunk) in shrunk {
        let (mut rows, mut used, mut left) =
            (REFERENCES.scan_under(meta, key), BlockSet::default(), BlockSet::default());
        while let Some(((_, user), reference)) = rows.next().await? {
            left = left.with(shrunk.get(&user).unwrap_or(&reference.blocks));
            used = used.with(&reference.blocks);
        }
        bytes += u64::from(used.without(&left).count()) * BLOCK as u64;
    }
    Ok(bytes)
}
