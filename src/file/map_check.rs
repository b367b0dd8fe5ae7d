//! Checking that maps, references and counts say the same. The pool must not be in use.

use crate::disk::Outcome;
use crate::meta::{CHUNKS, INODES, MAPS, Meta, REFERENCES, RELEASED};

/// Up to about `most` faults, as sentences.
pub async fn check_maps(meta: &Meta, most: usize) -> Outcome<Vec<String>> {
    let (mut faults, mut unmatched) = (Vec::new(), 0_i64);
    let mut maps = MAPS.scan(meta);
    while faults.len() < most
        && let Some((id, mapping)) = maps.next().await?
    {
        let mut is_sound = INODES.get(meta, id.ino).await?.is_some_and(|inode| inode.is_mapped);
        for (key, blocks) in &mapping.shares {
            is_sound &= REFERENCES.get(meta, (*key, id)).await?.is_some_and(|reference| reference.blocks == *blocks);
            is_sound &=
                CHUNKS.get(meta, *key).await?.is_some_and(|it| it.references.is_some() && it.blocks.contains(blocks));
            unmatched += 1;
        }
        faults.extend((!is_sound).then(|| format!("Slot {} of inode {} does not match its chunks.", id.slot, id.ino)));
    }
    let mut chunks = CHUNKS.scan(meta);
    while faults.len() < most
        && let Some((key, record)) = chunks.next().await?
    {
        let Some(count) = record.references else { continue };
        let found = REFERENCES.scan_under(meta, key).all_keys().await?.len();
        unmatched -= i64::from(count);
        if found != count as usize || (count == 0 && RELEASED.get(meta, key).await?.is_none()) {
            faults.push(format!("Chunk {}-{} counts {count} references, and has {found}.", key.ino, key.index));
        }
    }
    if faults.is_empty() && unmatched != 0 {
        faults.push(format!("{} references to shared chunks belong to no file.", unmatched.abs()));
    }
    Ok(faults)
}
