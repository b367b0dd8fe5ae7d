//! Filling the gaps of the table from stores that are out of use, such as that of a disk which was away.
//!
//! Such a store is older than the table, so a row from it may be too. That is still better than no row.

use super::Meta;
use super::key::Key;

use super::pages::catch_read_errors;
use super::recovery::open_store;
use super::store::{self, Opening, Store};
use super::tables::{APPLIED, CLASS_INDEX, COUNTERS, DATA, GAPS, INODES, TALLIES};
use crate::disk::{Fault, Lane, Outcome};
use crate::ids::Ino;
use crate::io::Volume;
use std::collections::BTreeSet;
use std::sync::Arc;

const ROWS_PER_STEP: usize = 1000;

#[derive(Default)]
pub struct Refilled {
    pub rows: u64,
    /// The inodes whose own row or inline bytes are among them. Nothing can tell whether those are current.
    pub inodes: BTreeSet<Ino>,
}

pub async fn refill(meta: &Arc<Meta>) -> Outcome<Refilled> {
    // Or the file could be deleted to make way for a new replica.
    let _building = meta.building.lock().await;
    let (lost, mut refilled) = (meta.lost(), Refilled::default());
    for name in [store::FILE, store::KEPT] {
        for disk in meta.members.disks().iter().filter(|disk| disk.condition().is_reachable()) {
            if name == store::FILE && meta.replicas().iter().any(|(id, _)| *id == disk.id) {
                continue;
            }
            let Ok(old) = disk.unless_hung(open_store(&meta.members, disk, name, Opening::Read, false)).await else {
                continue;
            };
            for (first, last) in lost.ranges() {
                fill_gap(meta, &old, first, last, &mut refilled).await?;
            }
        }
    }
    Ok(refilled)
}

/// Rows that are counted anew, or that belong to one store alone.
fn is_derived(key: &Key) -> bool {
    let prefixes = [APPLIED.prefix(), COUNTERS.prefix(), TALLIES.prefix(), GAPS.prefix(), CLASS_INDEX.prefix()];
    prefixes.iter().any(|prefix| key.as_slice().starts_with(prefix.as_slice()))
}

async fn fill_gap(meta: &Arc<Meta>, old: &Arc<Store>, first: &Key, last: &Key, refilled: &mut Refilled) -> Outcome {
    let mut next = Some(first.clone());
    while let Some(from) = next.filter(|from| from <= last) {
        let store = old.clone();
        let read =
            move |_: &dyn Volume| catch_read_errors(|| store.view().slice(&Key::default(), &from, ROWS_PER_STEP));
        let Ok(slice) = old.disk.unless_hung(old.disk.call(Lane::Foreground, read)).await else { break };
        next = slice.next_key();
        for (key, value) in slice.rows.into_iter().filter(|(key, _)| key <= last && !is_derived(key)) {
            // A row that has been written or deleted since reads as that.
            while let (version, Err(Fault::Corrupt), Some(value)) =
                (meta.version(), meta.get(key.clone()).await, &value)
            {
                let Some(mut batch) = meta.begin_at(version) else { continue };
                batch.set(key.clone(), Some(value.clone()));
                refilled.rows += 1;
                let is_in = |prefix: Key| key.as_slice().starts_with(prefix.as_slice());
                if is_in(INODES.prefix()) || is_in(DATA.prefix()) {
                    refilled.inodes.extend(if is_in(DATA.prefix()) {
                        DATA.parse_key(&key)
                    } else {
                        INODES.parse_key(&key)
                    });
                }
            }
        }
    }
    Ok(())
}
