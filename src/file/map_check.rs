//! Checking that maps, saved rows, references and counts say the same. The pool must not be in use.

use super::small_bodies::pack_user;
use crate::blocks::BlockSet;
use crate::disk::Outcome;
use crate::ids::Ino;
use crate::io::BLOCK;
use crate::meta::{
    Body, BodyId, CHUNKS, DATA, DEATHS, Death, INODES, MAPS, Meta, REFERENCES, RELEASED, SAVED_SLOTS, Shares, User,
    Versioned,
};
use crate::store::Usage;

struct Check<'a> {
    meta: &'a Meta,
    most: usize,
    faults: Vec<String>,
    /// Shares, less the references that the chunks count.
    unmatched: i64,
    /// The bytes that the rows say only snapshots use.
    held: u64,
}

/// Up to about `most` faults, as sentences.
pub async fn check_maps(meta: &Meta, most: usize) -> Outcome<Vec<String>> {
    let mut check = Check { meta, most, faults: Vec::new(), unmatched: 0, held: 0 };
    check.slots().await?;
    check.saved_bodies().await?;
    check.chunks().await?;
    let (Check { mut faults, unmatched, held, .. }, counted) = (check, meta.counters().history.held);
    if faults.is_empty() && unmatched != 0 {
        faults.push(format!("{} references to shared chunks belong to no file.", unmatched.abs()));
    }
    if faults.is_empty() && held != counted {
        faults.push(format!("Snapshots are counted as holding {counted} bytes, and hold {held}."));
    }
    Ok(faults)
}

impl Check<'_> {
    fn is_full(&self) -> bool {
        self.faults.len() >= self.most
    }

    async fn slots(&mut self) -> Outcome {
        let mut maps = MAPS.scan(self.meta);
        while let Some((id, mapping)) = maps.next().await?.filter(|_| !self.is_full()) {
            let is_mapped = INODES.get(self.meta, id.ino).await?.is_some_and(|inode| inode.is_mapped);
            self.shares(id.into(), &mapping.shares, is_mapped).await?;
        }
        let mut saved = SAVED_SLOTS.scan(self.meta);
        while let Some(((id, died), shares)) = saved.next().await?.filter(|_| !self.is_full()) {
            let is_listed = DEATHS.get(self.meta, (died, Versioned::Slot(id))).await?.is_some();
            self.shares(User { id, died: Some(died) }, &shares, is_listed).await?;
        }
        Ok(())
    }

    async fn shares(&mut self, user: User, shares: &Shares, mut is_sound: bool) -> Outcome {
        for (key, blocks) in shares.iter() {
            is_sound &=
                REFERENCES.get(self.meta, (key, user)).await?.is_some_and(|reference| reference.blocks == *blocks);
            is_sound &= CHUNKS
                .get(self.meta, key)
                .await?
                .is_some_and(|it| it.references.is_some() && it.blocks.contains(blocks));
            self.unmatched += 1;
        }
        if !is_sound {
            let (id, when) = (user.id, if user.died.is_some() { ", as snapshots have it," } else { "" });
            self.faults.push(format!("Slot {} of inode {}{when} does not match its chunks.", id.slot, id.ino));
        }
        Ok(())
    }

    async fn saved_bodies(&mut self) -> Outcome {
        let mut deaths = DEATHS.scan(self.meta);
        while let Some(((died, what), Death { born, body })) = deaths.next().await?.filter(|_| !self.is_full()) {
            let Versioned::Body(ino) = what else { continue };
            let is_there = match (body, body.place_in_pack()) {
                (_, Some((pack, run))) => {
                    let reference = REFERENCES.get(self.meta, (pack, pack_user(ino, &run, Some(died)))).await?;
                    CHUNKS.get(self.meta, pack).await?.is_some_and(|pack| pack.blocks.has_all(run.clone()))
                        && reference.is_some_and(|reference| reference.blocks == BlockSet::of(run))
                }
                (Body::Inline { len }, _) => {
                    self.held += u64::from(len);
                    DATA.get(self.meta, BodyId { ino, born }).await?.is_some()
                }
                _ => false,
            };
            self.faults.extend((!is_there).then(|| format!("What snapshots have of inode {ino} is not all there.")));
        }
        Ok(())
    }

    async fn chunks(&mut self) -> Outcome {
        let mut chunks = CHUNKS.scan(self.meta);
        while let Some((key, record)) = chunks.next().await?.filter(|_| !self.is_full()) {
            self.held += u64::from(record.held) * BLOCK as u64;
            let Some(count) = record.references.filter(|_| key.ino != Ino::PACKS) else { continue };
            let usage = Usage::of(self.meta, key).await?;
            let (found, is_tidy) = (usage.references, count > 0 && usage.held() == record.held);
            self.unmatched -= i64::from(count);
            if found != count || (!is_tidy && RELEASED.get(self.meta, key).await?.is_none()) {
                self.faults
                    .push(format!("Chunk {}-{} counts {count} references, and has {found}.", key.ino, key.index));
            }
        }
        Ok(())
    }
}
