//! The changes that the stores do not hold yet.

use super::Key;
use crate::io::BLOCK;
use bytes::Bytes;
use std::collections::BTreeMap;
use std::sync::Arc;

/// `None` is a deletion.
pub type Changes = BTreeMap<Key, Option<Bytes>>;

/// What a row takes in memory, beside its bytes.
const ROW_OVERHEAD: usize = 96;

/// No key starts with this.
pub const BEYOND_ALL_KEYS: u8 = 0xff;
/// Every row's key is shorter.
pub const LONGEST_KEY: usize = 300;

/// The least key above this one that a row could have.
pub fn key_after(key: Key) -> Key {
    match key.as_slice().iter().rposition(|byte| *byte < u8::MAX) {
        Some(last) if key.as_slice().len() >= LONGEST_KEY => {
            Key::default().bytes(&key.as_slice()[..last]).bytes(&[key.as_slice()[last] + 1])
        }
        _ => key.successor(),
    }
}

/// Three layers, newest first.
#[derive(Default)]
pub struct Overlay {
    pub unlogged: Changes,
    pub logged: Changes,
    /// On its way into the stores.
    pub frozen: Arc<Changes>,
    /// The last frame in `frozen`, for as long as some store may lack it.
    pub frozen_at: Option<u64>,
    /// Memory and log space used since the last freeze.
    pub volume: usize,
    /// The part of `volume` that `logged` has, and what `frozen` had.
    logged_volume: usize,
    frozen_volume: usize,
    /// Counts changes.
    pub version: u64,
}

/// A sorted run of rows from one source, and whether the source has more after it.
pub struct Slice {
    pub rows: Vec<(Key, Option<Bytes>)>,
    pub cut_short: bool,
}

impl Overlay {
    fn layers(&self) -> [&Changes; 3] {
        [&self.unlogged, &self.logged, &self.frozen]
    }

    pub fn set(&mut self, key: Key, value: Option<Bytes>) {
        let key_len = key.as_slice().len();
        let weight = |value: &Option<Bytes>| ROW_OVERHEAD + key_len + value.as_ref().map_or(0, Bytes::len);
        self.version += 1;
        self.volume += weight(&value);
        self.volume -= self.unlogged.insert(key, value).as_ref().map_or(0, weight);
    }

    /// Has `encode` make a frame of what is unlogged, if anything is, which then counts as logged.
    pub fn cut<T>(&mut self, encode: impl FnOnce(&Changes) -> T) -> Option<T> {
        let frame = (!self.unlogged.is_empty()).then(|| encode(&self.unlogged))?;
        self.logged.extend(std::mem::take(&mut self.unlogged));
        self.volume += BLOCK;
        self.logged_volume = self.volume;
        Some(frame)
    }

    /// Sets what is logged aside for the stores. `frame` is the last of it.
    pub fn freeze(&mut self, frame: u64) {
        (self.frozen, self.frozen_at) = (Arc::new(std::mem::take(&mut self.logged)), Some(frame));
        self.frozen_volume = std::mem::take(&mut self.logged_volume);
        self.volume -= self.frozen_volume;
    }

    /// Every store has what was frozen. It is returned, to be dropped without the table's lock.
    pub fn thaw(&mut self) -> Arc<Changes> {
        (self.frozen_at, self.frozen_volume) = (None, 0);
        std::mem::take(&mut self.frozen)
    }

    /// The volume that the stores have yet to take.
    pub fn unstored(&self) -> usize {
        self.volume + self.frozen_volume
    }

    /// What the logs have and the stores may not, oldest first.
    pub fn durable(&self) -> impl Iterator<Item = (Key, Option<Bytes>)> {
        self.frozen.iter().chain(&self.logged).map(|(key, value)| (key.clone(), value.clone()))
    }

    /// `None` if only the stores can tell.
    pub fn get(&self, key: &Key) -> Option<Option<Bytes>> {
        self.layers().into_iter().find_map(|layer| layer.get(key)).cloned()
    }

    pub fn slices(&self, prefix: &Key, from: &Key, most: usize) -> [Slice; 3] {
        self.layers().map(|layer| {
            let within = layer.range(from..).take_while(|(key, _)| key.as_slice().starts_with(prefix.as_slice()));
            let rows: Vec<_> = within.take(most).map(|(key, value)| (key.clone(), value.clone())).collect();
            Slice { cut_short: rows.len() == most, rows }
        })
    }
}

impl Slice {
    /// Merges slices, newest first, as far as all of them reach. Deletions stay in it.
    pub fn layered(slices: Vec<Slice>) -> Slice {
        let ends = slices.iter().filter(|slice| slice.cut_short).filter_map(|slice| slice.rows.last());
        let horizon = ends.map(|(key, _)| key).min().cloned();
        let mut rows: Vec<_> = slices.into_iter().flat_map(|slice| slice.rows).collect();
        rows.retain(|(key, _)| horizon.as_ref().is_none_or(|horizon| key <= horizon));
        rows.sort_by(|left, right| left.0.cmp(&right.0));
        rows.dedup_by(|later, earlier| later.0 == earlier.0);
        Slice { rows, cut_short: horizon.is_some() }
    }

    /// Where the next slice starts, if there is one.
    pub fn next_key(&self) -> Option<Key> {
        self.rows.last().filter(|_| self.cut_short).map(|(key, _)| key_after(key.clone()))
    }

    pub fn into_live_rows(self) -> Vec<(Key, Bytes)> {
        self.rows.into_iter().filter_map(|(key, value)| Some((key, value?))).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn key(byte: u8) -> Key {
        Key::default().bytes(&[byte])
    }

    fn slice(rows: &[(u8, Option<&'static str>)], cut_short: bool) -> Slice {
        Slice { rows: rows.iter().map(|(byte, value)| (key(*byte), value.map(Bytes::from))).collect(), cut_short }
    }

    #[test]
    fn the_newest_layer_wins_as_far_as_the_shortest_reaches() {
        let newer = slice(&[(1, Some("new")), (3, None)], true);
        let older = slice(&[(1, Some("old")), (2, Some("kept")), (3, Some("deleted")), (4, Some("unsure"))], false);
        let merged = Slice::layered(vec![newer, older]);
        assert_eq!(merged.next_key(), Some(key(3).successor()));
        assert_eq!(merged.into_live_rows(), [(key(1), "new".into()), (key(2), "kept".into())]);
    }
}
