//! The changes that the stores do not hold yet.

use super::Key;
use bytes::Bytes;
use std::collections::BTreeMap;
use std::sync::Arc;

/// `None` is a deletion.
pub type Changes = BTreeMap<Key, Option<Bytes>>;

/// What a row takes in memory, beside its bytes.
const ROW_OVERHEAD: usize = 96;

/// Three layers, newest first.
#[derive(Default)]
pub struct Overlay {
    pub unlogged: Changes,
    pub logged: Changes,
    /// On its way into the stores.
    pub frozen: Arc<Changes>,
    /// Memory and log space used since the last freeze.
    pub volume: usize,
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
        self.volume += weight(&value);
        self.volume -= self.unlogged.insert(key, value).as_ref().map_or(0, weight);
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

/// Merges slices, newest first, as far as all of them reach. Returns the live rows, and where to go on from.
pub fn merge(slices: Vec<Slice>) -> (Vec<(Key, Bytes)>, Option<Key>) {
    let horizon = slices.iter().filter(|slice| slice.cut_short).filter_map(|slice| slice.rows.last()).map(|row| &row.0);
    let horizon = horizon.min().cloned();
    let mut rows: Vec<_> = slices.into_iter().flat_map(|slice| slice.rows).collect();
    rows.retain(|(key, _)| horizon.as_ref().is_none_or(|horizon| key <= horizon));
    rows.sort_by(|left, right| left.0.cmp(&right.0));
    rows.dedup_by(|later, earlier| later.0 == earlier.0);
    (rows.into_iter().filter_map(|(key, value)| Some((key, value?))).collect(), horizon.map(Key::successor))
}
