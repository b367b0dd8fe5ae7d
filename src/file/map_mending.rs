//! The part of mending that concerns shared chunks. A share is stored twice, in a map and as a reference, so either puts
//! the other back. Where both have survived and differ, the map is right.
//!
//! Each function returns `false` if the table changed under it, and it is to be called again.

use super::Files;
use super::versions::note_death;
use crate::blocks::BlockSet;
use crate::disk::Outcome;
use crate::ids::{ChunkKey, Epoch, Ino, SlotId};
use crate::meta::{
    Batch, CHUNKS, Damage, INODES, Inode, MAPS, Meta, REFERENCES, Reference, SAVED_SLOTS, Shares, User, Versioned,
};
use std::collections::BTreeMap;
use std::sync::Arc;

/// What a user of frozen chunks has of them, by its own row.
async fn shares_of(meta: &Meta, User { id, died }: User) -> Outcome<(u16, Shares)> {
    Ok(match died {
        None => MAPS.get_surviving(meta, id).await?.map(|row| (row.generation, row.shares)).unwrap_or_default(),
        Some(died) => (0, SAVED_SLOTS.get_surviving(meta, (id, died)).await?.unwrap_or_default()),
    })
}

/// Nothing tells how old the blocks are, so no snapshot that there is may take them for its own.
fn add_share(
    files: &Files,
    batch: &mut Batch<'_>,
    id: SlotId,
    (generation, shares): (u16, Shares),
    share: (ChunkKey, &BlockSet),
) {
    let share = Shares::of(share.0, share.1, batch.timeline().now());
    files.rows.set(batch, id, Some((generation, Arc::new(shares.under(&share)))));
}

/// A reference must be in its user's row. If that was a slot's map and was lost, it is made again.
pub async fn mend_reference(files: &Files, meta: &Meta, (key, user): (ChunkKey, User)) -> Outcome<bool> {
    let version = meta.version();
    let Some(reference) = REFERENCES.get_surviving(meta, (key, user)).await? else { return Ok(true) };
    let row = shares_of(meta, user).await?;
    if key.ino == Ino::PACKS || row.1.from_chunk(key).is_some() {
        return Ok(true);
    }
    let was_lost = user.died.is_none() && MAPS.has_lost_row(&meta.lost(), user.id);
    let Some(mut batch) = meta.begin_at(version) else { return Ok(false) };
    if was_lost {
        add_share(files, &mut batch, user.id, row, (key, &reference.blocks));
    } else {
        REFERENCES.delete(&mut batch, (key, user));
    }
    Ok(true)
}

/// Each share of a map or a saved row must have its reference. One whose chunk is gone stays, so that reading it fails.
pub async fn mend_map(files: &Files, meta: &Meta, user: User, copies: u8) -> Outcome<bool> {
    let version = meta.version();
    let (mut missing, mut unrecorded, mut is_whole) = (Vec::new(), Vec::new(), true);
    for (key, blocks) in shares_of(meta, user).await?.1.iter() {
        let record = CHUNKS.get_surviving(meta, key).await?;
        unrecorded.extend(record.is_none().then_some(key));
        is_whole &= record.as_ref().is_some_and(|record| record.blocks.contains(blocks));
        if REFERENCES.get_surviving(meta, (key, user)).await?.is_none_or(|reference| reference.blocks != *blocks) {
            missing.push((key, Reference { blocks: blocks.clone(), copies }));
        }
    }
    let Some(mut batch) = meta.begin_at(version) else { return Ok(false) };
    missing.iter().for_each(|(key, reference)| REFERENCES.put(&mut batch, (*key, user), reference));
    unrecorded.into_iter().for_each(|key| files.store.sharing.keep_name(&mut batch, key));
    match user.died {
        Some(died) => note_death(&mut batch, Versioned::Slot(user.id), Epoch(0), died),
        None if !is_whole => files.damage.record(&mut batch, user.id.ino, Damage::Dropped),
        None => {}
    }
    Ok(true)
}

/// A chunk must count its references. One that is not frozen and has none must be its slot's own.
pub async fn mend_count(files: &Files, meta: &Meta, key: ChunkKey) -> Outcome<bool> {
    let version = meta.version();
    let Some(record) = CHUNKS.get_surviving(meta, key).await? else { return Ok(true) };
    let id = SlotId { ino: key.ino, slot: key.slot() };
    let count = REFERENCES.scan_under(meta, key).surviving().all_keys().await?.len() as u32;
    if count > 0 || record.references.is_some() {
        let chunk = files.store.chunks.get(key).await?;
        // An inode that is not mapped has lost the commit that first cloned it, and still reads this chunk.
        let owner = INODES.get_surviving(meta, key.ino).await?;
        let owner =
            owner.filter(|inode| !inode.is_mapped && inode.body.chunk_blocks().is_some() && key.generation() == 0);
        let has_row = MAPS.get_surviving(meta, id).await?.is_some();
        let Some(mut batch) = meta.begin_at(version) else { return Ok(false) };
        if let Some(Inode { copies, .. }) = owner.filter(|_| !has_row) {
            add_share(files, &mut batch, id, Default::default(), (key, &record.blocks));
            REFERENCES.put(&mut batch, (key, id.into()), &Reference { blocks: record.blocks, copies });
            return Ok(false);
        }
        files.store.sharing.recount(&mut batch, &chunk, count);
        return Ok(true);
    }

    let mapping = MAPS.get_surviving(meta, id).await?.unwrap_or_default();
    if mapping.generation != key.generation() {
        let named = CHUNKS.get_surviving(meta, ChunkKey::in_generation(id.ino, id.slot, mapping.generation)).await?;
        let Some(mut batch) = meta.begin_at(version) else { return Ok(false) };
        if named.is_some_and(|named| named.references.is_none()) {
            // Its files stay, as all do that nothing lists after such a loss.
            batch.set_chunk(key, Some(&record), None);
        } else {
            files.rows.set(&mut batch, id, Some((key.generation(), Arc::new(mapping.shares))));
        }
    }
    Ok(true)
}

/// The blocks that a file's slots occupy, and the number of the block after its last data. `blocks` are in a chunk.
pub async fn measure(meta: &Meta, ino: Ino, blocks: u32) -> Outcome<(u64, u64)> {
    let mut slots = BTreeMap::<u64, [BlockSet; 2]>::new();
    let mut add = |slot, data: &BlockSet, reserved: &BlockSet| {
        let [all_data, occupied] = slots.remove(&slot).unwrap_or_default();
        slots.insert(slot, [all_data.with(data), occupied.with(data).with(reserved)]);
    };
    let mut chunks = CHUNKS.scan_under(meta, ino).surviving();
    while let Some((key, record)) = chunks.next().await? {
        record.references.is_none().then(|| add(key.slot(), &record.blocks, &record.reserved));
    }
    let mut maps = MAPS.scan_under(meta, ino).surviving();
    while let Some((id, mapping)) = maps.next().await? {
        mapping.shares.iter().for_each(|(_, shared)| add(id.slot, shared, shared));
    }
    let end = slots
        .last_key_value()
        .map(|(slot, [data, _])| slot.saturating_mul(blocks.into()).saturating_add(data.end().into()));
    Ok((slots.values().map(|[_, occupied]| u64::from(occupied.count())).sum(), end.unwrap_or(0)))
}
