//! Giving what only snapshots hold the number of copies that is asked for today: by its file, or if that is gone, by
//! the nearest directory above it that is not.

use super::nodes::Nodes;
use super::prune::Pruner;
use crate::disk::{Fault, Lane, Outcome, Pace};
use crate::ids::{ChunkKey, Epoch, Ino, SlotId};
use crate::meta::{DEATHS, REFERENCES, Reference, SAVED_INODES, SAVED_SLOTS, User, Versioned};
use crate::store::{Context, Store};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

/// Old versions of directories are from different times, so their parents can form a loop.
const MOST_ANCESTORS: usize = 256;

pub struct PastCopies {
    cx: Arc<Context>,
    store: Arc<Store>,
    nodes: Arc<Nodes>,
    pruner: Arc<Pruner>,
}

impl PastCopies {
    pub(super) fn new(cx: &Arc<Context>, store: &Arc<Store>, nodes: &Arc<Nodes>, pruner: &Arc<Pruner>) -> Arc<Self> {
        Arc::new(Self { cx: cx.clone(), store: store.clone(), nodes: nodes.clone(), pruner: pruner.clone() })
    }

    /// Records the wishes for the planner. It comes after every live inode has its number.
    pub async fn apply(&self) -> Outcome {
        // For each pack, the most copies that a saved file in it asks for, and how many those files are.
        let mut packs = BTreeMap::<ChunkKey, (u8, usize)>::new();
        let mut deaths = DEATHS.scan(&self.cx.meta).in_lane(Lane::Background(Pace::Yielding));
        while let Some(((died, what), death)) = deaths.next().await? {
            if self.cx.stopping.is_set() || self.cx.members.roster().paused {
                return Err(Fault::Cancelled);
            }
            match (what, death.body.place_in_pack()) {
                (Versioned::Slot(id), _) => self.apply_to_slot(id, died).await?,
                (Versioned::Body(ino), Some((pack, _))) => {
                    let copies = self.asked_for(ino).await?;
                    let (most, files) = packs.entry(pack).or_default();
                    (*most, *files) = (copies.max(*most), *files + 1);
                }
                _ => {}
            }
        }
        for (key, (copies, files)) in packs {
            self.cx.meta.admit().await?;
            let pack = self.store.chunks.get(key).await?;
            // Before the references, so that a run which goes meanwhile counts as a live file's.
            let Some(record) = pack.record() else { continue };
            let users = REFERENCES.scan_under(&self.cx.meta, key).all_keys().await?;
            let saved: BTreeSet<_> = users.iter().map(|(_, user)| user.id.slot).collect();
            // Any other file in it, live or saved since the scan, asks for what it has.
            let is_all_known = record.tenants as usize <= saved.len()
                && users.len() <= files
                && users.iter().all(|(_, user)| user.died.is_some());
            pack.set_wanted(&mut self.cx.meta.begin(), if is_all_known { copies } else { copies.max(record.wanted) });
        }
        Ok(())
    }

    async fn apply_to_slot(&self, id: SlotId, died: Epoch) -> Outcome {
        self.cx.meta.admit().await?;
        let (copies, node) = (self.asked_for(id.ino).await?, self.nodes.get_if_any(id.ino).await?);
        let _held = self.pruner.hold_saved_rows(node.as_ref()).await;
        for (key, blocks) in SAVED_SLOTS.get(&self.cx.meta, (id, died)).await?.unwrap_or_default().iter() {
            let (chunk, reference) = (self.store.chunks.get(key).await?, Reference { blocks: blocks.clone(), copies });
            let user = User { id, died: Some(died) };
            self.store.sharing.refer(&mut self.cx.meta.begin(), &chunk, user, Some(blocks), Some(&reference));
        }
        Ok(())
    }

    async fn asked_for(&self, mut ino: Ino) -> Outcome<u8> {
        for _ in 0..MOST_ANCESTORS {
            let live = self.nodes.get_if_any(ino).await?.map(|node| node.attributes().inode);
            if let Some(live) = live.filter(|live| live.links > 0) {
                return Ok(live.copies);
            }
            match SAVED_INODES.scan_under(&self.cx.meta, ino).all().await?.pop() {
                Some((_, last)) if last.copies_pinned => return Ok(last.copies),
                Some((_, last)) => ino = last.parent,
                None => break,
            }
        }
        Ok(self.nodes.get(Ino::ROOT).await?.read(|root| root.copies))
    }
}
