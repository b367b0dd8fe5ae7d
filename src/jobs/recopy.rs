//! Passing a directory's number of copies down to everything below it. The mover then makes or drops the copies.

mod linked;

use super::job::{Again, Bells, Job};
use super::mover::Mover;
use crate::disk::{Fault, Lane, Outcome, Pace};
use crate::file::Node;
use crate::ids::Ino;
use crate::meta::{Inode, Kind, LISTINGS, Listing, RECOPY, RECOPY_LINKED};
use crate::pool::Pool;
use parking_lot::Mutex;
use std::sync::Arc;

const INODES_AT_ONCE: usize = 256;
const LANE: Lane = Lane::Background(Pace::Yielding);

pub struct Recopy {
    pool: Arc<Pool>,
    mover: Arc<Mover>,
    bells: Arc<Bells>,
    state: Mutex<State>,
}

struct State {
    /// A change to some directory's copies may not have reached every file.
    is_due: bool,
    /// Counts such changes, so that one is not missed if it comes during a search that finds nothing to do.
    changes: u64,
}

fn must_stop(pool: &Pool) -> bool {
    pool.stopping.is_set() || pool.members.roster().paused
}

impl Recopy {
    pub(super) fn new(pool: Arc<Pool>, mover: Arc<Mover>, bells: Arc<Bells>) -> Recopy {
        let state = Mutex::new(State { is_due: !pool.is_read_only(), changes: 0 });
        Recopy { pool, mover, bells, state }
    }

    pub(super) fn is_due(&self) -> bool {
        self.state.lock().is_due
    }

    /// Pins an inode's number of copies, and queues it to be passed down.
    pub async fn set_copies(&self, node: &Node, copies: u8) -> Outcome {
        self.pool.meta.admit().await?;
        {
            let mut batch = self.pool.meta.begin();
            node.update(&mut batch, |inode| (inode.copies, inode.copies_pinned) = (copies, true));
            RECOPY.put(&mut batch, node.ino, &());
            if batch.timeline().has_begun() {
                RECOPY_LINKED.put(&mut batch, Ino::SNAPSHOTS, &());
            }
            // Inside the batch, so that a pass which ends now cannot take that row for its own.
            self.note_new_copies();
        }
        self.pool.meta.flush_all().await
    }

    /// To be called after an inode has been given another number of copies and queued in the metadata.
    pub fn note_new_copies(&self) {
        let mut state = self.state.lock();
        (state.is_due, state.changes) = (true, state.changes + 1);
        drop(state);
        self.bells.ring(Job::Recopy);
    }

    pub(super) async fn step(&self) -> Again {
        let meta = &self.pool.meta;
        while self.is_due() {
            let changes = self.state.lock().changes;
            let mut queue = RECOPY.scan(meta).in_lane(LANE);
            let mut inodes = queue.take_keys(INODES_AT_ONCE).await?;
            let linked = RECOPY_LINKED.scan(meta).in_lane(LANE).next_key().await?;
            if inodes.is_empty() && linked.is_none() {
                let mut state = self.state.lock();
                state.is_due = state.changes != changes;
            } else if must_stop(&self.pool) {
                return Ok(None);
            } else if inodes.is_empty() && linked == Some(Ino::SNAPSHOTS) {
                self.pass_to_snapshots(changes).await?;
            } else if inodes.is_empty() {
                linked::lower_copies(&self.pool).await?;
            }
            while !inodes.is_empty() && !must_stop(&self.pool) {
                self.pass_down_all(inodes).await?;
                inodes = queue.take_keys(INODES_AT_ONCE).await?;
                self.mover.cancel_retry_delay();
                self.bells.ring(Job::Mover);
            }
        }
        Ok(None)
    }

    /// This comes last, since its row sorts after every inode's. It stays queued if there have been `changes` since.
    async fn pass_to_snapshots(&self, changes: u64) -> Outcome {
        self.pool.files.past_copies.apply().await?;
        {
            let mut batch = self.pool.meta.begin();
            if self.state.lock().changes == changes {
                RECOPY_LINKED.delete(&mut batch, Ino::SNAPSHOTS);
            }
        }
        self.mover.cancel_retry_delay();
        self.bells.ring(Job::Mover);
        Ok(())
    }

    /// Takes each inode off the queue, unless its number of copies has changed again meanwhile.
    async fn pass_down_all(&self, inodes: Vec<Ino>) -> Outcome {
        let mut passed = Vec::new();
        for ino in inodes {
            passed.push((ino, self.pass_down(ino).await?));
        }
        self.pool.files.packer.pack_all().await?;
        for (ino, copies) in passed {
            let node = self.pool.files.nodes.get(ino).await.ok();
            let mut batch = self.pool.meta.begin();
            if node.is_none_or(|node| Some(node.read(|inode| inode.copies)) == copies) {
                RECOPY.delete(&mut batch, ino);
            }
        }
        Ok(())
    }

    /// Returns the number that it passed down, unless the inode is gone.
    async fn pass_down(&self, ino: Ino) -> Outcome<Option<u8>> {
        let node = match self.pool.files.nodes.get(ino).await {
            Err(Fault::NoSuchInode) => return Ok(None),
            node => node?,
        };
        let (kind, copies) = node.read(|inode| (inode.kind, inode.copies));
        // A small file that cannot be read keeps the copies that it has.
        if kind == Kind::File && self.pool.files.shaper.apply_copies(&node).await.is_err() {
            self.pool.meta.admit().await?;
        }
        let mut entries = LISTINGS.scan_under(&self.pool.meta, ino);
        while kind == Kind::Directory
            && let Some((_, listing)) = entries.next().await?
        {
            let Listing { ino, kind: Kind::File | Kind::Directory, .. } = listing else { continue };
            let Ok(child) = self.pool.files.nodes.get(ino).await else { continue };
            self.pool.meta.admit().await?;
            let mut batch = self.pool.meta.begin();
            let asked = node.read(|inode| inode.copies);
            let Inode { kind, links, parent, copies, copies_pinned, .. } = child.read(Inode::clone);
            match kind {
                _ if copies_pinned => {}
                // It has moved since it was listed, and follows its new directory.
                Kind::Directory if parent != node.ino => {}
                Kind::File if copies == asked => {}
                Kind::File if copies > asked && (links > 1 || parent != node.ino) => {
                    RECOPY_LINKED.put(&mut batch, ino, &())
                }
                _ => {
                    child.update(&mut batch, |inode| inode.copies = asked);
                    RECOPY.put(&mut batch, ino, &());
                }
            }
        }
        Ok(Some(copies))
    }
}
