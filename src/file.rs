//! A file's bytes: its map to chunks, small files and packs, its past in snapshots, and when each change
//! reaches its record.
//!
//! Each part below owns its state, and holds just the parts that it calls. [`Files::open`] lists them from the bottom up.

mod catalog;
mod clone;
mod cut;
mod damage;
mod map;
mod map_check;
mod map_edit;
mod map_mending;
mod map_rows;
mod mending;
mod merge;
mod node;
mod nodes;
mod packs;
mod past_copies;
mod past_inodes;
mod prune;
mod prune_estimate;
mod publish;
mod read;
mod recheck;
mod reclaim;
mod revive;
mod room;
mod scattered;
mod seek;
mod shape;
mod slot;
mod small;
mod small_bodies;
mod tree;
mod unpublished;
mod versions;
mod write;

pub use clone::Span;
pub use map::FileChunk;
pub use map_check::check_maps;
pub use mending::Mending;
pub use node::{Attributes, Node};
pub use packs::PackEntry;
pub use prune_estimate::would_free;
pub use scattered::COOLING;
pub use seek::Seek;
pub use tree::SNAPSHOT_FOLDERS;
pub use write::Incoming;

use crate::disk::Outcome;
use crate::store::{Context, Owners, Store};
use std::sync::Arc;

pub struct Files {
    pub store: Arc<Store>,
    pub damage: Arc<damage::DamageList>,
    pub nodes: Arc<nodes::Nodes>,
    pub unpublished: Arc<unpublished::Unpublished>,
    pub map: Arc<map::ChunkMap>,
    pub reader: Arc<read::FileReader>,
    pub seeker: Arc<seek::Seeker>,
    pub recheck: Arc<recheck::DamageCheck>,
    pub packer: Arc<packs::Packer>,
    pub publisher: Arc<publish::Publisher>,
    pub reclaimer: Arc<reclaim::Reclaimer>,
    pub room: Arc<room::Room>,
    pub writer: Arc<write::FileWriter>,
    pub shaper: Arc<shape::Shaper>,
    pub cloner: Arc<clone::Cloner>,
    pub snapshots: Arc<catalog::Catalog>,
    pub tree: Arc<tree::Tree>,
    pub scattered: Arc<scattered::Scattered>,
    pub merger: Arc<merge::Merger>,
    pub reviver: Arc<revive::Reviver>,
    pub past_copies: Arc<past_copies::PastCopies>,
    rows: Arc<map_rows::MapRows>,
}

impl Files {
    pub async fn open(cx: &Arc<Context>) -> Outcome<Files> {
        let damage = damage::DamageList::new(cx);
        damage.load().await?;
        let store = Store::new(cx, &(damage.clone() as Arc<dyn Owners>)).await?;
        let unpublished = unpublished::Unpublished::new();
        let snapshots = catalog::Catalog::load(cx, &damage, &unpublished).await?;
        let scattered = scattered::Scattered::load(cx).await?;
        let bodies = small_bodies::SmallBodies::new(cx, &store);
        let rows = map_rows::MapRows::new(cx, &store);
        let map = map::ChunkMap::new(cx, &store, &rows);
        let editor = map_edit::MapEditor::new(cx, &store, &rows, &map, &scattered, &unpublished);
        let nodes = nodes::Nodes::new(cx, &snapshots, &map);
        let tree = tree::Tree::new(cx, &snapshots, &nodes);
        let reader = read::FileReader::new(cx, &store, &map, &damage);
        let seeker = seek::Seeker::new(cx, &map);
        let recheck = recheck::DamageCheck::new(cx, &store, &map, &damage, &nodes, &reader);
        let packer = packs::Packer::new(cx, &store, &unpublished, &bodies);
        let publisher = publish::Publisher::new(cx, &store, &map, &editor, &damage, &unpublished, &bodies, &packer);
        let cutter = cut::Cutter::new(cx, &store, &damage, &bodies, &map, &editor);
        let pruner = prune::Pruner::new(cx, &store, &snapshots, &nodes, &editor, &bodies, &scattered);
        let reclaimer = reclaim::Reclaimer::new(cx, &store, &nodes, &bodies, &cutter, &tree, &pruner);
        let room = room::Room::new(cx, &store, &map, &publisher, &reclaimer);
        let small = small::SmallFiles::new(cx, &store, &editor, &unpublished, &reader, &packer);
        let writer = write::FileWriter::new(cx, &store, &map, &editor, &reader, &unpublished, &room, &small);
        let shaper =
            shape::Shaper::new(cx, &store, &unpublished, &map, &editor, &publisher, &cutter, &room, &small, &writer);
        let cloner = clone::Cloner::new(cx, &store, &nodes, &map, &editor, &publisher, &room, &small, &writer);
        let merger = merge::Merger::new(cx, &store, &nodes, &map, &editor, &publisher, &scattered);
        let reviver = revive::Reviver::new(cx, &store, &damage, &nodes, &tree, &bodies, &cloner);
        let past_copies = past_copies::PastCopies::new(cx, &store, &nodes, &pruner);
        let weak_packer = Arc::downgrade(&packer);
        cx.memory.spill_small_with(move || _ = weak_packer.upgrade().inspect(packs::Packer::pack_soon));
        Ok(Files {
            store,
            damage,
            nodes,
            unpublished,
            map,
            reader,
            seeker,
            recheck,
            packer,
            publisher,
            reclaimer,
            room,
            writer,
            shaper,
            cloner,
            snapshots,
            tree,
            scattered,
            merger,
            reviver,
            past_copies,
            rows,
        })
    }

    /// Has the work that follows a write run by itself. With none, nothing runs.
    pub fn start(&self) {
        self.store.start();
        if !self.store.cx.is_read_only() {
            self.publisher.start();
            self.reclaimer.start();
            self.room.start();
        }
    }
}
