//! Putting a file's new contents into its record, which happens only once the disks have them.
//!
//! Size, blocks and chunks go into one batch. So whichever commit carries it, no crash can show a file with bytes
//! that it was never given.

use super::damage::DamageList;
use super::map::ChunkMap;
use super::map_edit::{Edit, MapEditor};
use super::node::{Exclusive, Node, NodeState, Writing};
use super::packs::{Packer, TINY};

use super::small_bodies::SmallBodies;
use super::unpublished::Unpublished;
use crate::disk::{Fault, Outcome};
use crate::ids::Ino;
use crate::io::finish_all;
use crate::meta::{Batch, Body, Damage, Kind, Stamp};
use crate::store::{Chunk, Contents, Context, Goal, Store};
use futures_util::future::join;
use std::sync::Arc;
use std::time::Duration;

const CHUNKS_AT_ONCE: usize = 64;
const FILES_AT_ONCE: usize = 256;
/// This, the delay of a commit and the time that the disks take make the five seconds within which all is durable.
const PUBLISH_DELAY: Duration = Duration::from_secs(2);

/// A file in chunks as it was at one moment.
struct Version {
    size: u64,
    chunks: Vec<Contents>,
}

pub struct Publisher {
    cx: Arc<Context>,
    store: Arc<Store>,
    map: Arc<ChunkMap>,
    editor: Arc<MapEditor>,
    damage: Arc<DamageList>,
    unpublished: Arc<Unpublished>,
    bodies: Arc<SmallBodies>,
    packer: Arc<Packer>,
}

impl Publisher {
    #[expect(clippy::too_many_arguments, reason = "they are the parts that it may call")]
    pub fn new(
        cx: &Arc<Context>,
        store: &Arc<Store>,
        map: &Arc<ChunkMap>,
        editor: &Arc<MapEditor>,
        damage: &Arc<DamageList>,
        unpublished: &Arc<Unpublished>,
        bodies: &Arc<SmallBodies>,
        packer: &Arc<Packer>,
    ) -> Arc<Self> {
        Arc::new(Self {
            cx: cx.clone(),
            store: store.clone(),
            map: map.clone(),
            editor: editor.clone(),
            damage: damage.clone(),
            unpublished: unpublished.clone(),
            bodies: bodies.clone(),
            packer: packer.clone(),
        })
    }

    pub(super) fn start(self: &Arc<Self>) {
        let publish_large = |publisher: Arc<Self>| async move {
            // A task each, so that a file on a hung disk holds up no other.
            for node in publisher.unpublished.list(true) {
                if node.is_being_published() {
                    publisher.unpublished.large_due.ring();
                    continue;
                }
                let publisher_there = publisher.clone();
                publisher.cx.workers.spawn(async move { _ = publisher_there.publish_listed(&node).await });
            }
        };
        self.cx.repeat(self, |publisher| &publisher.unpublished.large_due, PUBLISH_DELAY, publish_large);
        let publish_small = |publisher: Arc<Self>| async move {
            if publisher.publish_small_files().await.is_err_and(Fault::is_shortage) {
                publisher.unpublished.small_due.ring();
            }
        };
        self.cx.repeat(self, |publisher| &publisher.unpublished.small_due, PUBLISH_DELAY, publish_small);
    }

    /// Makes a file durable: its contents, and unless `data_only`, its times too.
    pub async fn sync(self: &Arc<Self>, node: &Arc<Node>, data_only: bool) -> Outcome {
        if self.cx.is_read_only() {
            return Ok(());
        }
        self.cx.meta.admit().await?;
        let stamp = self.publish(node, data_only).await?;
        self.cx.meta.flush(stamp).await
    }

    /// Makes everything durable.
    pub async fn sync_all(self: &Arc<Self>) -> Outcome {
        if self.cx.is_read_only() {
            return Ok(());
        }
        let this = self.clone();
        let sync = async move {
            let published = this.publish_everything().await;
            this.cx.meta.flush_all().await.and(published)
        };
        self.store.stalls.unless_stalled(sync).await
    }

    /// Logs every file, and leaves the log to be synced. The caller may stop waiting.
    pub async fn publish_all(self: &Arc<Self>) -> Outcome {
        let this = self.clone();
        self.store.stalls.unless_stalled(async move { this.publish_everything().await }).await
    }

    async fn publish_everything(self: &Arc<Self>) -> Outcome {
        let (small, large) =
            join(self.publish_small_files(), async { self.publish_each(self.unpublished.list(true)).await }).await;
        small.and(large)
    }

    async fn publish_each(self: &Arc<Self>, files: Vec<Arc<Node>>) -> Outcome {
        finish_all(files.into_iter().map(|node| async move { self.publish_listed(&node).await }), FILES_AT_ONCE).await
    }

    /// Packing leaves nothing to publish, unless a file has changed meanwhile.
    pub(super) async fn publish_small_files(self: &Arc<Self>) -> Outcome {
        let files = self.unpublished.list(false);
        self.packer.pack_all().await.and(self.publish_each(files).await)
    }

    /// Publishes a file from the list of those that need it.
    pub(super) async fn publish_listed(self: &Arc<Self>, node: &Arc<Node>) -> Outcome {
        let ticket = self.unpublished.ticket(node.ino);
        match self.publish(node, false).await {
            // What a deleted file has lost matters only to whoever still syncs it.
            Err(fault) if node.read(|inode| inode.links) > 0 => return Err(fault),
            _ => {}
        }
        // Listed until now, so that a sync of everything waits for this one too.
        self.unpublished.remove(node.ino, ticket);
        Ok(())
    }

    /// Logs the file as it is now, and returns what must be durable for it to be. Whatever is logged later is not
    /// durable before it.
    pub async fn publish(self: &Arc<Self>, node: &Arc<Node>, data_only: bool) -> Outcome<Stamp> {
        let _publishing = node.publishing().await;
        let version = self.take_version(&node.writing().await, data_only)?;
        self.record(node, version, data_only).await
    }

    /// Like [`Publisher::publish`], but no write can come between, so the records then have all of the file.
    pub(super) async fn publish_exclusively(&self, node: &Exclusive<'_>) -> Outcome {
        self.record(node, self.take_version(node, true)?, true).await.map(drop)
    }

    /// `None` for a small file, which has no chunks to sync and is logged at once.
    fn take_version(&self, node: &Writing<'_>, data_only: bool) -> Outcome<Option<Version>> {
        let mut batch = self.cx.meta.begin();
        let state = &mut *node.state.lock();
        state.failure.map_or(Ok(()), Err)?;
        if state.chunk_blocks.is_none() {
            self.publish_small(&mut batch, node.ino, state, data_only);
            return Ok(None);
        }
        state.is_publishing = !state.touched.is_empty();
        let chunks = std::mem::take(&mut state.touched).into_values().map(Chunk::contents).collect();
        Ok(Some(Version { size: state.size, chunks }))
    }

    /// Returns the slot of each chunk.
    async fn sync_chunks(&self, node: &Node, chunks: &[Contents]) -> Outcome<Vec<Edit>> {
        let syncs: Vec<_> = chunks.iter().map(|it| self.store.writer.write_back(&it.chunk, Goal::Durable)).collect();
        finish_all(syncs, CHUNKS_AT_ONCE).await?;
        let mut slots = Vec::new();
        for contents in chunks {
            let slot = self.map.slot(node, contents.chunk.key.slot()).await?;
            slots.push(self.editor.open(node, slot, &contents.blocks).await?);
        }
        Ok(slots)
    }

    async fn record(&self, node: &Arc<Node>, version: Option<Version>, data_only: bool) -> Outcome<Stamp> {
        let Some(Version { size, chunks }) = version else { return Ok(node.state.lock().stamp) };
        let synced = self.sync_chunks(node, &chunks).await;
        node.state.lock().is_publishing = false;
        let mut batch = self.cx.meta.begin();
        let state = &mut *node.state.lock();
        let slots = match synced {
            Ok(slots) => slots,
            Err(fault) => {
                state.failure = chunks.iter().find_map(|contents| contents.chunk.failure());
                // A write may have given a slot another chunk since, where the old one was blank.
                chunks.into_iter().for_each(|it| _ = state.touched.entry(it.chunk.key.slot()).or_insert(it.chunk));
                match state.failure {
                    Some(_) => self.damage.record(&mut batch, node.ino, Damage::Dropped),
                    None => {
                        self.damage.note_at_risk(&mut batch, node.ino, state);
                        self.unpublished.add(node);
                    }
                }
                return Err(fault);
            }
        };
        self.damage.note_stored(&mut batch, node.ino, state);
        let mut blocks = state.inode.body.chunk_blocks().unwrap_or(0);
        for (contents, mut edit) in chunks.iter().zip(slots).filter(|(contents, _)| !contents.is_empty()) {
            let [_, before] = edit.slot.count();
            contents.record(&mut batch);
            blocks = (blocks + edit.slot.count()[1]).saturating_sub(before);
            if !edit.slot.shares.only(&contents.blocks).is_empty() {
                self.editor.unshare(&mut batch, &mut edit, &contents.blocks, state.inode.copies);
            }
            state.stamp = state.stamp.max(contents.chunk.stamp());
        }
        let changed = (state.inode.size, state.inode.body) != (size, Body::Chunks { blocks });
        self.bodies.replace_body(&mut batch, node.ino, state, Body::Chunks { blocks });
        state.inode.size = size;
        // A restore tells by the times whether a file has changed since a snapshot, so no crash may keep the old ones.
        let is_first_in_epoch = state.times_logged_in < batch.timeline().now();
        if changed || (state.unlogged && (!data_only || is_first_in_epoch)) {
            state.log(&mut batch, node.ino);
        }
        Ok(state.stamp)
    }

    /// A small file goes into the log whole, so its sync is one write. Unless it is tiny, it is packed later.
    fn publish_small(&self, batch: &mut Batch<'_>, ino: Ino, state: &mut NodeState, data_only: bool) {
        if let Some(bytes) = state.small.as_ref().map(|small| small.bytes.clone())
            && state.stored_version < state.version
        {
            self.bodies.store_inline(batch, ino, state, &bytes);
            if bytes.len() <= TINY {
                state.small = None;
            }
        } else if state.inode.size != state.size && state.inode.kind == Kind::File {
            state.inode.size = state.size;
            state.log(batch, ino);
        } else if state.unlogged && !data_only {
            state.log(batch, ino);
        }
    }
}
