//! Which files have data that cannot be read, or have lost some.

use super::node::NodeState;
use crate::blocks::BlockSet;
use crate::disk::{Feature, Lane, Outcome, Pace};
use crate::ids::{ChunkKey, Ino};
use crate::meta::{Batch, Body, CHUNKS, DAMAGED, Damage, INODES, REFERENCES, User};
use crate::store::{Context, Owners};
use futures_util::future::{BoxFuture, FutureExt};
use parking_lot::Mutex;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

pub struct DamageList {
    cx: Arc<Context>,
    files: Mutex<BTreeMap<Ino, Damage>>,
    cleared: AtomicU64,
}

impl DamageList {
    pub fn new(cx: &Arc<Context>) -> Arc<Self> {
        Arc::new(Self { cx: cx.clone(), files: Default::default(), cleared: Default::default() })
    }

    pub async fn load(&self) -> Outcome {
        let files = DAMAGED.scan(&self.cx.meta).surviving().all().await?;
        self.files.lock().extend(files);
        Ok(())
    }

    pub fn has(&self, ino: Ino) -> bool {
        self.of(ino).is_some()
    }

    pub(super) fn of(&self, ino: Ino) -> Option<Damage> {
        self.files.lock().get(&ino).copied()
    }

    pub fn files(&self) -> Vec<Ino> {
        self.files.lock().keys().copied().collect()
    }

    pub fn note(&self, ino: Ino) {
        self.record(&mut self.cx.meta.begin(), ino, Damage::Unreadable);
    }

    pub fn record(&self, batch: &mut Batch<'_>, ino: Ino, damage: Damage) {
        let files = &mut *self.files.lock();
        if files.get(&ino) < Some(&damage) {
            files.insert(ino, damage);
            // The event is left to a layer that can name the file.
            self.cx.members.shared.news.ring();
            if !self.cx.is_read_only() {
                DAMAGED.put(batch, ino, &damage);
            }
        }
    }

    /// Writes the list again, from memory.
    pub(super) fn restate(&self, batch: &mut Batch<'_>) {
        self.files.lock().iter().for_each(|(ino, damage)| DAMAGED.put(batch, *ino, damage));
    }

    /// A file's written data has to wait. If this mount ends first, the next one will have the file as damaged.
    pub(super) fn note_at_risk(&self, batch: &mut Batch<'_>, ino: Ino, state: &mut NodeState) {
        let known = self.of(ino);
        if !std::mem::replace(&mut state.is_at_risk, true) {
            DAMAGED.put(batch, ino, &known.unwrap_or_default().max(Damage::Dropped));
        }
    }

    /// Undoes [`Self::note_at_risk`].
    pub(super) fn note_stored(&self, batch: &mut Batch<'_>, ino: Ino, state: &mut NodeState) {
        if std::mem::take(&mut state.is_at_risk) {
            match self.of(ino) {
                Some(damage) => DAMAGED.put(batch, ino, &damage),
                None => DAMAGED.delete(batch, ino),
            }
        }
    }

    pub(super) fn clear(&self, batch: &mut Batch<'_>, ino: Ino) {
        if self.files.lock().remove(&ino).is_some() && !self.cx.is_read_only() {
            self.cleared.fetch_add(1, Relaxed);
            DAMAGED.delete(batch, ino);
        }
    }

    /// How many files have left the list in this mount.
    pub fn cleared(&self) -> u64 {
        self.cleared.load(Relaxed)
    }

    /// The files that use some blocks of one chunk. [`Ino::PACKS`] stands for the live files in a pack. What only snapshots
    /// use counts for the file in the latest of them.
    pub async fn users(&self, key: ChunkKey, blocks: &BlockSet) -> Outcome<Vec<Ino>> {
        let meta = &*self.cx.meta;
        if !self.cx.members.roster().uses(Feature::Clones) {
            return Ok(vec![key.ino]);
        }
        let is_frozen = CHUNKS.get_surviving(meta, key).await?.is_some_and(|record| record.references.is_some());
        let references = REFERENCES.scan_under(meta, key).surviving().all().await?;
        let timeline = meta.begin().timeline().clone();
        let hurt = references.into_iter().filter(|(_, reference)| !reference.blocks.and(blocks).is_empty());
        let users = hurt.filter_map(|((_, User { id, died }), _)| match died {
            None => Some(id.ino),
            Some(died) => timeline.latest_by(died).map(|snapshot| id.ino.in_snapshot(snapshot)),
        });
        Ok(users.chain((!is_frozen).then_some(key.ino)).collect())
    }

    /// The files that own these blocks. Finding those in packs takes a pass over all inodes.
    pub async fn owners(&self, lost: &BTreeMap<ChunkKey, BlockSet>) -> Outcome<BTreeSet<Ino>> {
        let mut owners = BTreeSet::new();
        for (key, blocks) in lost {
            owners.extend(self.users(*key, blocks).await?);
        }
        if owners.remove(&Ino::PACKS) {
            let mut inodes = INODES.scan(&self.cx.meta).in_lane(Lane::Background(Pace::Unyielding));
            while let Some((ino, inode)) = inodes.next_or_invalid().await? {
                if let Ok(Body::Packed { pack, first, blocks, .. }) = inode.map(|inode| inode.body)
                    && lost
                        .get(&ChunkKey { ino: Ino::PACKS, index: pack })
                        .is_some_and(|lost| lost.touches(first..first + blocks))
                {
                    owners.insert(ino);
                }
            }
        }
        Ok(owners)
    }
}

impl Owners for DamageList {
    fn tell<'a>(&'a self, lost: &'a BTreeMap<ChunkKey, BlockSet>, damage: Damage) -> BoxFuture<'a, Outcome> {
        let tell = async move {
            self.owners(lost).await?.into_iter().for_each(|ino| self.record(&mut self.cx.meta.begin(), ino, damage));
            Ok(())
        };
        tell.boxed()
    }
}
