//! A file as it reads, as it is on the platter, and the changes between the two.

use fastrand::Rng;
use keelfs::blocks::{BlockSet, Run};
use keelfs::io::BLOCK;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

pub const SECTOR: usize = 512;

/// Cuts a range at the multiples of `unit`.
fn split(range: Range<usize>, unit: usize) -> impl Iterator<Item = Range<usize>> {
    (range.start / unit..range.end.div_ceil(unit))
        .map(move |number| range.start.max(number * unit)..range.end.min((number + 1) * unit))
}

pub fn blocks_of(offset: usize, len: usize) -> Run {
    (offset / BLOCK) as u32..(offset + len).div_ceil(BLOCK) as u32
}

/// Sparse, with shared pages, so that a snapshot at every I/O is cheap.
#[derive(Clone, Default)]
pub struct Image {
    pub len: usize,
    pages: BTreeMap<usize, Arc<[u8; BLOCK]>>,
    /// The blocks that take room.
    pub allocated: BlockSet,
}

impl Image {
    pub fn read(&self, into: &mut [u8], offset: usize) {
        for part in split(offset..offset + into.len(), BLOCK) {
            let into = &mut into[part.start - offset..part.end - offset];
            match self.pages.get(&(part.start / BLOCK)) {
                Some(page) => into.copy_from_slice(&page[part.start % BLOCK..][..part.len()]),
                None => into.fill(0),
            }
        }
    }

    pub fn to_vec(&self) -> Vec<u8> {
        let mut bytes = vec![0; self.len];
        self.read(&mut bytes, 0);
        bytes
    }

    /// Leaves the length alone, which reaches a disk apart from the data.
    fn put(&mut self, bytes: &[u8], offset: usize) {
        for part in split(offset..offset + bytes.len(), BLOCK) {
            let (number, bytes) = (part.start / BLOCK, &bytes[part.start - offset..part.end - offset]);
            if self.pages.contains_key(&number) || *bytes != [0; BLOCK][..bytes.len()] {
                let page = self.pages.entry(number).or_insert_with(|| Arc::new([0; BLOCK]));
                Arc::make_mut(page)[part.start % BLOCK..][..bytes.len()].copy_from_slice(bytes);
            }
        }
    }

    fn resize(&mut self, len: usize) {
        self.pages.split_off(&len.div_ceil(BLOCK));
        self.put(&[0; BLOCK][..len.next_multiple_of(BLOCK) - len], len);
        self.allocated.remove(len.div_ceil(BLOCK) as u32..u32::MAX);
        self.len = len;
    }

    fn apply(&mut self, change: &Change) {
        match change {
            Change::Data(offset, bytes) => self.put(bytes, *offset),
            Change::Length(len) => self.resize(*len),
            Change::Allocate(run) => self.allocated.insert(run.clone()),
            Change::Free(run) => self.allocated.remove(run.clone()),
        }
    }
}

#[derive(Clone)]
enum Change {
    Data(usize, Arc<Vec<u8>>),
    Length(usize),
    Allocate(Run),
    Free(Run),
}

#[derive(Clone, Default)]
pub struct File {
    pub visible: Image,
    durable: Image,
    unsynced: Vec<Change>,
    /// Allocated, and not yet written.
    pub unwritten: BlockSet,
    /// Old blocks that a filesystem which copies on write keeps until the file is synced.
    pub superseded: u32,
}

impl File {
    fn change(&mut self, change: Change) {
        self.visible.apply(&change);
        self.unsynced.push(change);
    }

    pub fn resize(&mut self, len: usize) {
        self.change(Change::Length(len));
    }

    pub fn extend_to(&mut self, len: usize) {
        if len > self.visible.len {
            self.resize(len);
        }
    }

    pub fn write(&mut self, bytes: Vec<u8>, offset: usize) {
        self.extend_to(offset + bytes.len());
        self.change(Change::Data(offset, bytes.into()));
    }

    pub fn allocate(&mut self, run: Run) {
        if !self.visible.allocated.gaps(run.clone()).is_empty() {
            self.change(Change::Allocate(run));
        }
    }

    pub fn punch(&mut self, offset: usize, len: usize) {
        self.change(Change::Data(offset, vec![0; len].into()));
        self.change(Change::Free(blocks_of(offset, len)));
    }

    pub fn room_taken(&self) -> u64 {
        u64::from(self.visible.allocated.count() + self.superseded) * BLOCK as u64
    }

    pub fn sync(&mut self) {
        self.superseded = 0;
        self.unsynced.drain(..).for_each(|change| self.durable.apply(&change));
    }

    /// As on Linux, the data counts as written from then on, and stays readable for as long as it is cached.
    pub fn fail_sync(&mut self) {
        self.unsynced.retain(|change| !matches!(change, Change::Data(..)));
    }

    pub fn uncache(&mut self) {
        self.visible = self.durable.clone();
        self.unsynced.iter().for_each(|change| self.visible.apply(change));
    }

    /// Each unsynced sector and length lands or not, whatever the others do.
    pub fn after_power_cut(&self, rng: &mut Rng) -> File {
        let (mut image, share) = (self.durable.clone(), [0.0, 0.5, 0.9, 1.0][rng.usize(..4)]);
        for change in &self.unsynced {
            match change {
                Change::Data(offset, bytes) => {
                    for sector in split(*offset..offset + bytes.len(), SECTOR).filter(|_| rng.f64() < share) {
                        image.put(&bytes[sector.start - offset..sector.end - offset], sector.start);
                    }
                }
                Change::Length(len) if rng.bool() => image.resize(*len),
                Change::Length(_) => {}
                // A journal keeps these in step with the lengths.
                Change::Allocate(_) | Change::Free(_) => image.apply(change),
            }
        }
        image.resize(image.len);
        File { visible: image.clone(), durable: image, unwritten: self.unwritten.clone(), ..File::default() }
    }
}
