//! A bounded cache that never holds two objects for one key, and never forgets one that is in use.

use crate::disk::Outcome;
use async_lock::OnceCell;
use foldhash::HashMap;
use parking_lot::Mutex;
use std::collections::VecDeque;
use std::hash::Hash;
use std::sync::Arc;

/// Entries that one insertion looks at. More than one, so that the cache shrinks once they are out of use.
const EVICTION_TRIES: usize = 4;

struct Slot<V> {
    /// Whoever loads it holds this, which keeps a slow load from outliving a newer one.
    cell: Arc<OnceCell<Arc<V>>>,
    wanted_again: bool,
}

struct Slots<K, V> {
    by_key: HashMap<K, Slot<V>>,
    by_age: VecDeque<K>,
}

pub struct Registry<K, V>(Mutex<Slots<K, V>>);

impl<K, V> Default for Registry<K, V> {
    fn default() -> Self {
        Registry(Mutex::new(Slots { by_key: HashMap::default(), by_age: VecDeque::new() }))
    }
}

impl<K: Copy + Eq + Hash, V> Registry<K, V> {
    pub fn peek(&self, key: K) -> Option<Arc<V>> {
        let slots = &mut *self.0.lock();
        let slot = slots.by_key.get_mut(&key)?;
        slot.wanted_again = true;
        slot.cell.get().cloned()
    }

    pub async fn load(&self, key: K, capacity: usize, load: impl Future<Output = Outcome<V>>) -> Outcome<Arc<V>> {
        let cell = self.cell(key, capacity);
        cell.get_or_try_init(|| async { load.await.map(Arc::new) }).await.cloned()
    }

    /// For an object that did not exist before.
    pub fn insert(&self, key: K, capacity: usize, value: V) -> Arc<V> {
        let (value, slots) = (Arc::new(value), &mut *self.0.lock());
        slots.evict(capacity);
        if slots.by_key.insert(key, Slot { cell: Arc::new(value.clone().into()), wanted_again: false }).is_none() {
            slots.by_age.push_back(key);
        }
        value
    }

    pub(super) fn len(&self) -> usize {
        self.0.lock().by_key.len()
    }

    /// Forgets all that it can beyond `capacity`.
    pub fn shrink(&self, capacity: usize) {
        let slots = &mut *self.0.lock();
        // Twice round, since the first time spares what was wanted again.
        (0..2 * slots.by_age.len() / EVICTION_TRIES + 1).for_each(|_| slots.evict(capacity));
    }

    fn cell(&self, key: K, capacity: usize) -> Arc<OnceCell<Arc<V>>> {
        let slots = &mut *self.0.lock();
        slots.evict(capacity);
        let new = || {
            slots.by_age.push_back(key);
            Slot { cell: Arc::default(), wanted_again: false }
        };
        slots.by_key.entry(key).or_insert_with(new).cell.clone()
    }
}

impl<K: Copy + Eq + Hash, V> Slots<K, V> {
    fn evict(&mut self, capacity: usize) {
        for _ in 0..EVICTION_TRIES {
            if self.by_key.len() < capacity {
                return;
            }
            let Some(key) = self.by_age.pop_front() else { return };
            let Some(slot) = self.by_key.get_mut(&key) else { continue };
            let in_use =
                Arc::strong_count(&slot.cell) > 1 || slot.cell.get().is_some_and(|value| Arc::strong_count(value) > 1);
            if std::mem::take(&mut slot.wanted_again) || in_use {
                self.by_age.push_back(key);
            } else {
                self.by_key.remove(&key);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stays_bounded_and_keeps_what_is_in_use() {
        let registry = Registry::default();
        let held = registry.insert(0, 10, "held");
        (1..1000).for_each(|key| drop(registry.insert(key, 10, "loose")));
        assert_eq!(registry.0.lock().by_key.len(), 10);
        assert!(registry.peek(0).is_some_and(|found| Arc::ptr_eq(&found, &held)));
    }
}
