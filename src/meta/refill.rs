//! Filling the gaps of the table from stores that are out of use, such as that of a disk which was away.
//!
//! Such a store is older than the table, so a row from it may be too. One is taken only where mending could not work it
//! out from the rows that survive, and where those do not show it to be old.

use super::key::Key;
use super::pages::catch_read_errors;
use super::records::{Kind, decode};
use super::recovery::open_store;
use super::store::{self, Opening, Store};
use super::tables::{CHUNKS, CLASS_INDEX, DAMAGED, DATA, INODES, LISTINGS, MAPS, NAMES, REFERENCES, XATTRS};
use super::{Batch, ChunkRecord, Entry, Inode, Listing, Lost, Meta};
use crate::disk::{Fault, Lane, Outcome};
use crate::ids::Ino;
use crate::io::Volume;
use std::sync::Arc;

const ROWS_PER_STEP: usize = 1000;

/// Whether an older store could have something for these gaps.
pub(super) fn could_refill(lost: &Lost) -> bool {
    let tables = [
        CHUNKS.prefix(),
        DATA.prefix(),
        INODES.prefix(),
        LISTINGS.prefix(),
        MAPS.prefix(),
        NAMES.prefix(),
        XATTRS.prefix(),
    ];
    tables.iter().any(|prefix| lost.touches(prefix, prefix, None))
}

enum Verdict {
    Leave,
    Take,
    /// Nothing can tell whether it is current, so this file may be older than it was.
    TakeInDoubt(Ino),
}

/// `None` if the store has nothing to give. Trouble that may pass must not be taken for that.
fn unless_unusable<T>(outcome: Outcome<T>) -> Outcome<Option<T>> {
    match outcome {
        Err(fault) if fault.is_shortage() || fault.is_interruption() => Err(fault),
        outcome => Ok(outcome.ok()),
    }
}

pub struct Refill<'a> {
    meta: &'a Arc<Meta>,
    lost: Lost,
    doubt: &'a (dyn Fn(&mut Batch<'_>, Ino) + Sync),
    has_taken: bool,
}

impl<'a> Refill<'a> {
    /// Returns whether it has taken any row. `doubt` is told of each file that may be old, in the batch of its row.
    pub async fn run(meta: &'a Arc<Meta>, doubt: &'a (dyn Fn(&mut Batch<'_>, Ino) + Sync)) -> Outcome<bool> {
        // Or the file could be deleted to make way for a new replica.
        let _building = meta.builder.pause().await;
        let mut refill = Refill { meta, lost: meta.lost(), doubt, has_taken: false };
        for name in [store::FILE, store::KEPT] {
            for disk in meta.members.disks().iter().filter(|disk| disk.condition().is_reachable()) {
                if name == store::FILE && meta.replicas().iter().any(|(id, _)| *id == disk.id) {
                    continue;
                }
                let opened = disk.unless_hung(open_store(&meta.members, disk, name, Opening::Read, false)).await;
                let Some(old) = unless_unusable(opened)? else { continue };
                for (first, last) in refill.lost.clone().ranges() {
                    refill.fill_gap(&old, first, last).await?;
                }
            }
        }
        Ok(refill.has_taken)
    }

    async fn fill_gap(&mut self, old: &Arc<Store>, first: &Key, last: &Key) -> Outcome {
        let mut next = Some(first.clone());
        while let Some(from) = next.filter(|from| from <= last) {
            let store = old.clone();
            let read =
                move |_: &dyn Volume| catch_read_errors(|| store.view().slice(&Key::default(), &from, ROWS_PER_STEP));
            let read = old.disk.unless_hung(old.disk.call(Lane::Foreground, read)).await;
            let Some(slice) = unless_unusable(read)? else { break };
            next = slice.next_key();
            for (key, value) in slice.rows.into_iter().filter(|(key, _)| key <= last) {
                let Some(value) = value else { continue };
                while !self.offer(old, &key, &value).await? {}
            }
        }
        Ok(())
    }

    /// Returns `false` if the table changed under it, and it is to be called again.
    async fn offer(&mut self, old: &Store, key: &Key, value: &bytes::Bytes) -> Outcome<bool> {
        let version = self.meta.version();
        match self.meta.get(key.clone()).await {
            Err(Fault::Corrupt) => {}
            // It has been written or deleted since.
            found => return found.map(|_| true),
        }
        let verdict = unless_unusable(self.judge(old, key, value).await)?.unwrap_or(Verdict::Leave);
        if matches!(verdict, Verdict::Leave) {
            return Ok(true);
        }
        // Before any old row is durable, since mending drops the records that do not fit one.
        self.meta.members.keep_unlisted_files().await?;
        let Some(mut batch) = self.meta.begin_at(version) else { return Ok(false) };
        batch.set(key.clone(), Some(value.clone()));
        if let Verdict::TakeInDoubt(ino) = verdict {
            (self.doubt)(&mut batch, ino);
        }
        self.has_taken = true;
        Ok(true)
    }

    async fn judge(&self, old: &Store, key: &Key, value: &[u8]) -> Outcome<Verdict> {
        let is_in = |prefix: Key| key.as_slice().starts_with(prefix.as_slice());
        let take_if = |is_needed| if is_needed { Verdict::Take } else { Verdict::Leave };
        Ok(match () {
            _ if is_in(INODES.prefix()) && decode::<Inode>(value)?.kind == Kind::File => {
                Verdict::TakeInDoubt(INODES.parse_key(key)?)
            }
            _ if is_in(DATA.prefix()) => Verdict::TakeInDoubt(DATA.parse_key(key)?.ino),
            _ if is_in(MAPS.prefix()) && REFERENCES.may_have_lost_rows(&self.lost) => {
                Verdict::TakeInDoubt(MAPS.parse_key(key)?.ino)
            }
            _ if is_in(NAMES.prefix()) => {
                let place = (NAMES.parse_key(key)?.0, decode::<Entry>(value)?.position);
                take_if(LISTINGS.has_lost_row(&self.lost, place))
            }
            _ if is_in(LISTINGS.prefix()) => {
                let name = (LISTINGS.parse_key(key)?.0, decode::<Listing>(value)?.name[..].into());
                take_if(NAMES.has_lost_row(&self.lost, name))
            }
            _ if is_in(CHUNKS.prefix()) => {
                let (chunk, record): (_, ChunkRecord) = (CHUNKS.parse_key(key)?, decode(value)?);
                let indexed = CLASS_INDEX.get_surviving(self.meta, (record.class(), chunk)).await?;
                // A write would have delisted the copy on the disk that was away, and a cut shows in the size.
                match indexed == Some(record.footprint(self.meta.geometry)) {
                    true if chunk.ino == Ino::PACKS || record.class().disks.contains(&old.disk.id) => Verdict::Take,
                    true => Verdict::TakeInDoubt(chunk.ino),
                    false => Verdict::Leave,
                }
            }
            _ => take_if([INODES.prefix(), XATTRS.prefix(), DAMAGED.prefix()].into_iter().any(is_in)),
        })
    }
}
