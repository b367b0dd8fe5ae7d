//! The slots whose blocks lie in so many places that reading them has become slow, and what a merge would gain.

use super::slot::Slot;
use crate::blocks::BlockSet;
use crate::disk::Outcome;
use crate::ids::SlotId;
use crate::meta::{Batch, MERGES, Shares};
use crate::store::Context;
use parking_lot::Mutex;
use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// Each chunk of a slot costs a reader a head, and each piece a request.
const MOST_CHUNKS: usize = 4;
const MOST_PIECES: usize = 64;
/// A slot that has just been written is likely to be written again, so it is left alone for this long.
pub const COOLING: Duration = Duration::from_secs(60);

fn pieces(layers: &Shares) -> usize {
    layers.iter().map(|(_, blocks)| blocks.runs().count()).sum()
}

/// The blocks that are worth writing into one chunk: all, or if there are only too many chunks, all but the fullest.
pub(super) fn worth_merging(layers: &Shares) -> Option<BlockSet> {
    let all = layers.blocks();
    if pieces(layers) > all.runs().count() + MOST_PIECES {
        return Some(all);
    }
    let (_, fullest) = layers.iter().max_by_key(|(_, blocks)| blocks.count())?;
    (layers.iter().len() > MOST_CHUNKS).then(|| all.without(fullest))
}

/// Whether a slot has so many chunks that its merge must no longer give way to users.
pub(super) fn is_overdue(layers: &Shares) -> bool {
    layers.iter().len() > 4 * MOST_CHUNKS
}

#[derive(Default)]
struct State {
    slots: BTreeSet<SlotId>,
    due: Option<Instant>,
}

pub struct Scattered {
    cx: Arc<Context>,
    state: Mutex<State>,
}

impl Scattered {
    pub(super) async fn load(cx: &Arc<Context>) -> Outcome<Arc<Self>> {
        let slots = MERGES.scan(&cx.meta).surviving().all_keys().await?.into_iter().collect();
        let scattered = Self { cx: cx.clone(), state: Mutex::new(State { slots, due: None }) };
        scattered.look_again_in(COOLING);
        Ok(Arc::new(scattered))
    }

    /// A slot's row has changed. This is a cheap first look, which errs on the side of listing it.
    pub(super) fn note(&self, batch: &mut Batch<'_>, slot: &Slot) {
        let own = slot.own.blocks().runs().count();
        let chunks = slot.shares.iter().len() + usize::from(own > 0);
        let is_scattered = chunks > MOST_CHUNKS || (chunks > 1 && pieces(&slot.shares) + own > MOST_PIECES);
        if !is_scattered {
            self.remove(batch, slot.id);
        } else if self.state.lock().slots.insert(slot.id) {
            MERGES.put(batch, slot.id, &());
            self.look_again_in(COOLING);
        }
    }

    pub(super) fn remove(&self, batch: &mut Batch<'_>, id: SlotId) {
        if self.state.lock().slots.remove(&id) {
            MERGES.delete(batch, id);
        }
    }

    pub fn look_again_in(&self, delay: Duration) {
        let (state, then) = (&mut *self.state.lock(), Instant::now() + delay);
        if !state.slots.is_empty() && state.due.is_none_or(|due| then < due) {
            state.due = Some(then);
            self.cx.members.shared.news.ring();
        }
    }

    /// How long until the slots are to be looked at, if they are.
    pub fn due_in(&self) -> Option<Duration> {
        self.state.lock().due.map(|due| due.saturating_duration_since(Instant::now()))
    }

    /// Begins a look at them.
    pub(super) fn take_turn(&self) -> Vec<SlotId> {
        let state = &mut *self.state.lock();
        state.due = None;
        state.slots.iter().copied().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ids::{ChunkKey, Epoch};

    /// A full chunk under some overlays, each with this many blocks that touch no other.
    fn overwritten(overlays: u32, blocks: u32) -> Shares {
        let layer =
            |index: u32, set| Shares::of(ChunkKey { index: index.into(), ..ChunkKey::default() }, &set, Epoch(0));
        let overlay = |number| (0..blocks).map(|n| 2 * (number * blocks + n)).map(|at| at..at + 1).collect();
        (1..=overlays)
            .fold(layer(0, BlockSet::of(0..2048)), |below, number| below.under(&layer(number, overlay(number))))
    }

    #[test]
    fn a_few_overwrites_never_have_a_whole_chunk_written_again() {
        assert_eq!(worth_merging(&overwritten(3, 2)), None);
        assert_eq!(worth_merging(&overwritten(4, 2)).map(|blocks| blocks.count()), Some(8));
        assert_eq!(worth_merging(&overwritten(1, 33)), Some(BlockSet::of(0..2048)));
    }

    #[test]
    fn holes_are_no_reason_to_merge() {
        let sparse = (0..500).map(|n| 2 * n..2 * n + 1).collect();
        assert_eq!(worth_merging(&Shares::of(ChunkKey::default(), &sparse, Epoch(0))), None);
    }
}
