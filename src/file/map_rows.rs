//! The slots' rows, decoded, and what snapshots see of them. Every change to a row goes through here.

use crate::disk::{Fault, Outcome};
use crate::ids::{ChunkKey, Epoch, SlotId};
use crate::meta::{Batch, MAPS, Mapping, SAVED_SLOTS, Shares};
use crate::store::{Context, Registry, Store};
use crate::units::KIB;
use parking_lot::Mutex;
use std::sync::Arc;

/// A slot that is scattered throughout takes about this much.
const SLOT_WEIGHT: u64 = 48 * KIB;

/// A [`Mapping`] that is cheap to hand out.
pub(super) type Row = (u16, Arc<Shares>);

#[derive(Default)]
struct Known {
    /// Counts changes, so that a reader can tell whether what it has put together is of one moment.
    changes: u64,
    live: Option<Option<Row>>,
    /// For the snapshot that last asked.
    past: Option<(Epoch, Arc<Shares>)>,
}

pub struct MapRows {
    cx: Arc<Context>,
    store: Arc<Store>,
    known: Registry<SlotId, Mutex<Known>>,
}

impl MapRows {
    pub(super) fn new(cx: &Arc<Context>, store: &Arc<Store>) -> Arc<Self> {
        Arc::new(Self { cx: cx.clone(), store: store.clone(), known: Default::default() })
    }

    /// It waits for the table's lock, so that no batch that an earlier call saw a part of is still open.
    async fn known(&self, id: SlotId) -> Outcome<Arc<Mutex<Known>>> {
        // Mending puts such a row back a part at a time.
        if MAPS.has_lost_row(&self.cx.meta.lost(), id) {
            return Err(Fault::Corrupt);
        }
        if let Some(known) = self.known.peek(id) {
            return Ok(known);
        }
        let capacity = self.cx.members.shared.settings().metadata_cache / SLOT_WEIGHT;
        self.known.load(id, capacity as usize, async { Ok(Mutex::default()) }).await
    }

    pub(super) async fn get(&self, id: SlotId) -> Outcome<Option<Row>> {
        let known = self.known(id).await?;
        let changes = match &*known.lock() {
            Known { live: Some(row), .. } => return Ok(row.clone()),
            known => known.changes,
        };
        let row = MAPS.get(&self.cx.meta, id).await?.map(|row| (row.generation, Arc::new(row.shares)));
        let known = &mut *known.lock();
        if known.changes == changes {
            known.live = Some(row.clone());
        }
        Ok(row)
    }

    /// Where the blocks are that a snapshot has in a slot. A merge may move them later.
    pub(super) async fn seen_by(&self, snapshot: Epoch, id: SlotId) -> Outcome<Arc<Shares>> {
        let known = self.known(id).await?;
        loop {
            let (changes, past) = {
                let known = known.lock();
                (known.changes, known.past.clone().filter(|(asked, _)| *asked == snapshot))
            };
            let shares = match past {
                Some((_, shares)) => shares,
                None => Arc::new(Box::pin(self.gather(snapshot, id)).await?),
            };
            let batch = self.cx.meta.begin();
            let known = &mut *known.lock();
            if !batch.timeline().has(snapshot) {
                return Err(Fault::NoSuchInode);
            }
            if known.changes == changes {
                known.past = Some((snapshot, shares.clone()));
                return Ok(shares);
            }
        }
    }

    async fn gather(&self, snapshot: Epoch, id: SlotId) -> Outcome<Shares> {
        let (generation, live) = self.get(id).await?.unwrap_or_default();
        let own = self.store.chunks.get(ChunkKey::in_generation(id.ino, id.slot, generation)).await?;
        let mut seen = live.seen_by(Some(snapshot));
        if let Some(record) = own.record().filter(|record| record.references.is_none() && record.born < snapshot) {
            seen = seen.under(&Shares::of(own.key, &record.blocks, record.born));
        }
        let mut saved = SAVED_SLOTS.scan_under(&self.cx.meta, id).starting_at((id, snapshot));
        while let Some((_, shares)) = saved.next().await? {
            // The births are of no more use, and would only slow each step.
            seen = seen.under(&shares.seen_by(Some(snapshot)).born_in(Epoch(0)));
        }
        Ok(seen.born_in(Epoch(0)))
    }

    /// With no row, deletes it.
    pub(super) fn set(&self, batch: &mut Batch<'_>, id: SlotId, row: Option<Row>) {
        let mapping =
            row.as_ref().map(|(generation, shares)| Mapping { generation: *generation, shares: Shares::clone(shares) });
        MAPS.set(batch, id, mapping.as_ref());
        if let Some(known) = self.known.peek(id) {
            let known = &mut *known.lock();
            *known = Known { changes: known.changes + 1, live: Some(row), past: None };
        }
    }
}
