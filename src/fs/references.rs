//! Which inodes the kernel still knows. A file without a name lives until it is forgotten.

use super::Fs;
use crate::ids::Ino;
use crate::meta::{Batch, ORPHANS};
use foldhash::{HashMap, HashSet};

/// Neighbouring inodes are mostly known together, so a page of counts takes a few bytes for each.
const PAGE: u64 = 16;

#[derive(Default)]
pub struct References {
    /// The kernel's counts may pass 32 bits. Wrapping keeps the difference right.
    pages: HashMap<u64, [u32; PAGE as usize]>,
    nameless: HashSet<Ino>,
    /// Those of them whose names a restore has taken.
    superseded: HashSet<Ino>,
}

impl References {
    fn count(&self, ino: Ino) -> u32 {
        self.pages.get(&(ino.0 / PAGE)).map_or(0, |page| page[(ino.0 % PAGE) as usize])
    }

    fn add(&mut self, ino: Ino, change: u32) {
        let page = self.pages.entry(ino.0 / PAGE).or_default();
        page[(ino.0 % PAGE) as usize] = page[(ino.0 % PAGE) as usize].wrapping_add(change);
        if *page == [0; PAGE as usize] {
            self.pages.remove(&(ino.0 / PAGE));
        }
    }
}

impl Fs {
    /// Counts one more reference, as every call that answers with an entry does.
    pub fn remember(&self, ino: Ino) {
        self.references.lock().add(ino, 1);
    }

    pub fn forget(&self, ino: Ino, times: u64) {
        let references = &mut *self.references.lock();
        references.add(ino, (times as u32).wrapping_neg());
        if references.count(ino) == 0 && references.nameless.remove(&ino) {
            references.superseded.remove(&ino);
            self.pool.files.reclaimer.reap_later(ino);
        }
    }

    pub fn is_remembered(&self, ino: Ino) -> bool {
        self.references.lock().count(ino) > 0
    }

    /// Every inode that the kernel knows.
    pub fn remembered(&self) -> Vec<Ino> {
        let references = self.references.lock();
        let all = references.pages.keys().flat_map(|page| (page * PAGE..(page + 1) * PAGE).map(Ino));
        all.filter(|ino| references.count(*ino) > 0).collect()
    }

    /// For when the mount has ended, since the kernel then sends no FORGET for each inode.
    pub fn forget_all(&self) {
        let references = std::mem::take(&mut *self.references.lock());
        references.nameless.into_iter().for_each(|ino| self.pool.files.reclaimer.reap_later(ino));
    }

    /// Counts a reference unless the inode is on its way to be freed.
    pub(super) fn remember_if(&self, ino: Ino, has_name: bool) -> bool {
        let references = &mut *self.references.lock();
        let lives = references.nameless.contains(&ino) || has_name;
        references.add(ino, lives.into());
        lives
    }

    /// The inode has lost its last name. The row makes sure that it is freed even after a crash.
    pub(super) fn orphan(&self, batch: &mut Batch<'_>, ino: Ino) {
        ORPHANS.put(batch, ino, &());
        self.pool.store.garbage.expect_freeing();
        let references = &mut *self.references.lock();
        if references.count(ino) == 0 {
            self.pool.files.reclaimer.reap_later(ino)
        } else {
            _ = references.nameless.insert(ino)
        }
    }

    /// A restore has taken a name of this inode. If that was its last, a change to it would be in neither the tree nor
    /// the snapshot that undoes the restore, so it must fail.
    pub(super) fn supersede(&self, ino: Ino) {
        let references = &mut *self.references.lock();
        if references.nameless.contains(&ino) {
            references.superseded.insert(ino);
        }
    }

    pub(super) fn is_any_superseded(&self, inodes: &[Ino]) -> bool {
        let references = self.references.lock();
        inodes.iter().any(|ino| references.superseded.contains(ino))
    }

    pub(super) fn adopt(&self, batch: &mut Batch<'_>, ino: Ino) {
        ORPHANS.delete(batch, ino);
        self.references.lock().nameless.remove(&ino);
    }
}
