//! The blocks of one chunk that are in memory because the disks may not have them.

use crate::blocks::{BlockSet, Run};
use crate::io::{BLOCK, Pieces};
use bytes::Bytes;
use std::collections::BTreeMap;

struct Extent {
    data: Bytes,
    /// A write-back has taken it, and will drop it unless it is replaced first.
    claimed: bool,
}

/// Extents by their first block. They never overlap.
#[derive(Default)]
pub struct Held {
    extents: BTreeMap<u32, Extent>,
    unclaimed: u32,
    total: u32,
}

fn blocks(data: &Bytes) -> u32 {
    (data.len() / BLOCK) as u32
}

fn part(data: &Bytes, first: u32, run: Run) -> Bytes {
    data.slice((run.start - first) as usize * BLOCK..(run.end - first) as usize * BLOCK)
}

impl Held {
    /// Blocks that no write-back has taken.
    pub fn unclaimed(&self) -> u32 {
        self.unclaimed
    }

    pub fn bytes(&self) -> u64 {
        u64::from(self.total) * BLOCK as u64
    }

    fn overlapping(&self, run: Run) -> impl Iterator<Item = (u32, &Extent)> {
        let before = self.extents.range(..run.start).next_back();
        let reaching = before.filter(|(first, extent)| **first + blocks(&extent.data) > run.start);
        reaching.into_iter().chain(self.extents.range(run)).map(|(first, extent)| (*first, extent))
    }

    /// What it has of `run`, in order.
    pub fn within(&self, run: Run) -> impl Iterator<Item = (Run, Bytes)> {
        self.overlapping(run.clone()).map(move |(first, extent)| {
            let shared = first.max(run.start)..(first + blocks(&extent.data)).min(run.end);
            (shared.clone(), part(&extent.data, first, shared))
        })
    }

    pub fn blocks(&self, run: Run) -> BlockSet {
        let mut set = BlockSet::default();
        self.within(run).for_each(|(run, _)| set.insert(run));
        set
    }

    fn put(&mut self, first: u32, extent: Extent) {
        self.unclaimed += if extent.claimed { 0 } else { blocks(&extent.data) };
        self.total += blocks(&extent.data);
        self.extents.insert(first, extent);
    }

    pub fn insert(&mut self, first: u32, data: Bytes) {
        self.remove(first..first + blocks(&data));
        self.put(first, Extent { data, claimed: false });
    }

    pub fn remove(&mut self, run: Run) {
        let firsts: Vec<u32> = self.overlapping(run.clone()).map(|(first, _)| first).collect();
        for first in firsts {
            let Some(Extent { data, claimed }) = self.extents.remove(&first) else { continue };
            self.unclaimed -= if claimed { 0 } else { blocks(&data) };
            self.total -= blocks(&data);
            for rest in [first..run.start, run.end..first + blocks(&data)].into_iter().filter(|rest| !rest.is_empty()) {
                self.put(rest.start, Extent { data: part(&data, first, rest), claimed });
            }
        }
    }

    /// Hands everything to a write-back, with neighbours joined: each run's first block, and its data.
    pub fn claim(&mut self) -> Vec<(u32, Pieces)> {
        /// The kernel takes 1024 pieces in one write.
        const MOST_PIECES: usize = 512;
        let (mut runs, mut end) = (Vec::<(u32, Pieces)>::new(), 0);
        for (first, extent) in &mut self.extents {
            extent.claimed = true;
            match runs.last_mut() {
                Some((_, run)) if end == *first && run.iter().len() < MOST_PIECES => run.append(extent.data.clone()),
                _ => runs.push((*first, extent.data.clone().into())),
            }
            end = first + blocks(&extent.data);
        }
        self.unclaimed = 0;
        runs
    }

    /// The write-back is done.
    pub fn release_claimed(&mut self) {
        self.extents.retain(|_, extent| !extent.claimed);
        self.total = self.unclaimed;
    }
}
