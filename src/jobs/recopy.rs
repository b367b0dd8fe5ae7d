//! Passing a directory's number of copies down to everything below it. The mover then makes or drops the copies.

use super::{Again, Jobs};
use crate::disk::{Fault, Lane, Outcome, Pace};
use crate::ids::Ino;
use crate::meta::{Kind, Listing, Row, decode};
use crate::pool::Node;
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
            self.recopy_due.store(true, SeqCst);
        }
        self.pool.meta.flush_all().await
    }

    pub(super) async fn recopy(&self) -> Again {
        let meta = &self.pool.meta;
        while self.recopy_due.load(SeqCst) {
            let (mut rows, before) = (meta.scan(Row::Recopy.key()).in_lane(LANE), self.commanding.lock().await);
            let mut batch = rows.take(BATCH, |key, _| key.last_ino()).await?;
            self.recopy_due.store(!batch.is_empty(), SeqCst);
            drop(before);
            while !batch.is_empty() {
                if self.pool.stopping.is_set() || self.pool.members.roster().paused {
                    return Ok(None);
                }
                let mut passed = Vec::new();
                for ino in batch {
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
                batch = rows.take(BATCH, |key, _| key.last_ino()).await?;
                self.board.lock().retry_at = None;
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
            let Listing { ino, kind: kind @ (Kind::File | Kind::Directory), .. } = decode(&listing)? else { continue };
            let Ok(child) = self.pool.node(ino).await else { continue };
            if child.read(|inode| !inode.copies_pinned && (inode.copies != copies || kind == Kind::Directory)) {
                self.pool.meta.admit().await?;
                let mut transaction = self.pool.meta.begin();
                child.update(&mut transaction, |inode| inode.copies = copies);
                transaction.put(Row::Recopy.of(ino), &());
            }
        }
        Ok(Some(copies))
    }
}
