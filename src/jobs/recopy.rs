//! Passing a directory's number of copies down to everything below it. The mover then makes or drops the copies.

mod linked;

use super::{Again, Job, Jobs};
use crate::disk::{Fault, Lane, Outcome, Pace};
use crate::ids::Ino;
use crate::meta::{Inode, Key, Kind, Listing, Row, decode};
use crate::pool::Node;
use bytes::Bytes;
use std::sync::atomic::Ordering::SeqCst;

const BATCH: usize = 256;
const LANE: Lane = Lane::Background(Pace::Yielding);

impl Jobs {
    pub(super) async fn set_copies(&self, node: &Node, copies: u8) -> Outcome {
        self.pool.meta.admit().await?;
        {
            let mut transaction = self.pool.meta.begin();
            node.update(&mut transaction, |inode| (inode.copies, inode.copies_pinned) = (copies, true));
            transaction.put(Row::Recopy.of(node.ino), &());
        }
        self.note_new_copies();
        self.pool.meta.flush_all().await
    }

    /// Comes after an inode has been given another number, and a row that says so.
    pub fn note_new_copies(&self) {
        let mut board = self.board.lock();
        board.copies_changed += 1;
        self.recopy_due.store(true, SeqCst);
        drop(board);
        self.bells[Job::Recopy as usize].ring();
    }

    fn recopy_must_rest(&self) -> bool {
        self.pool.stopping.is_set() || self.pool.members.roster().paused
    }

    pub(super) async fn recopy(&self) -> Again {
        let meta = &self.pool.meta;
        let unless_aside = |key: &Key, _: &Bytes| (!linked::is_aside(key)).then(|| key.last_ino()).transpose();
        while self.recopy_due.load(SeqCst) {
            let changes = self.board.lock().copies_changed;
            let mut rows = meta.scan(Row::Recopy.key()).in_lane(LANE);
            let mut batch = rows.take(BATCH, unless_aside).await?;
            if batch.is_empty() {
                let board = self.board.lock();
                self.recopy_due.store(board.copies_changed != changes, SeqCst);
            } else if self.recopy_must_rest() {
                return Ok(None);
            } else if batch[0].is_none() {
                self.lower_linked_files().await?;
            }
            while batch.first().is_some_and(Option::is_some) && !self.recopy_must_rest() {
                let mut passed = Vec::new();
                for ino in batch.into_iter().flatten() {
                    passed.push((ino, self.pass_down(ino).await?));
                }
                self.pool.pack_all().await?;
                for (ino, copies) in passed {
                    let node = self.pool.node(ino).await.ok();
                    let mut transaction = meta.begin();
                    if node.is_none_or(|node| Some(node.read(|inode| inode.copies)) == copies) {
                        transaction.delete(Row::Recopy.of(ino));
                    }
                }
                batch = rows.take(BATCH, unless_aside).await?;
                self.board.lock().retry_at = None;
                self.bells[Job::Mover as usize].ring();
            }
        }
        Ok(None)
    }

    /// Returns the number that it passed down, unless the inode is gone.
    async fn pass_down(&self, ino: Ino) -> Outcome<Option<u8>> {
        let node = match self.pool.node(ino).await {
            Err(Fault::Vanished) => return Ok(None),
            node => node?,
        };
        let (kind, copies) = node.read(|inode| (inode.kind, inode.copies));
        // A small file that cannot be read keeps the copies that it has.
        if kind == Kind::File && self.pool.apply_copies(&node).await.is_err() {
            self.pool.meta.admit().await?;
        }
        let mut entries = self.pool.meta.scan(Row::Listing.of(ino));
        while kind == Kind::Directory
            && let Some((_, listing)) = entries.next().await?
        {
            let Listing { ino, kind: Kind::File | Kind::Directory, .. } = decode(&listing)? else { continue };
            let Ok(child) = self.pool.node(ino).await else { continue };
            self.pool.meta.admit().await?;
            let mut transaction = self.pool.meta.begin();
            let asked = node.read(|inode| inode.copies);
            let Inode { kind, links, parent, copies, copies_pinned, .. } = child.read(Inode::clone);
            match kind {
                _ if copies_pinned => {}
                // It has moved since it was listed, and follows its new directory.
                Kind::Directory if parent != node.ino => {}
                Kind::File if copies == asked => {}
                Kind::File if copies > asked && (links > 1 || parent != node.ino) => {
                    linked::put_aside(&mut transaction, ino)
                }
                _ => {
                    child.update(&mut transaction, |inode| inode.copies = asked);
                    transaction.put(Row::Recopy.of(ino), &());
                }
            }
        }
        Ok(Some(copies))
    }
}
