//! A file's bytes: its map to chunks, small files and packs, and when each change reaches its record.
//!
//! Each part below owns its state, and holds just the parts that it calls. [`Files::open`] lists them from the bottom up.

mod clone;
mod cut;
mod damage;
mod map;
mod map_check;
mod map_mending;
mod mending;
mod node;
mod nodes;
mod packs;
mod publish;
mod read;
mod recheck;
mod reclaim;
mod room;
mod seek;
mod shape;
mod slot;
mod small;
mod small_bodies;
mod unpublished;
mod write;

pub use clone::Span;
pub use map::FileChunk;
pub use map_check::check_maps;
pub use mending::Mending;
pub use node::{Attributes, Node};
pub use packs::PackEntry;
pub use seek::Seek;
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
}

impl Files {
    pub async fn open(cx: &Arc<Context>) -> Outcome<Files> {
        let damage = damage::DamageList::new(cx);
        damage.load().await?;
        let store = Store::new(cx, &(damage.clone() as Arc<dyn Owners>)).await?;
        let nodes = nodes::Nodes::new(cx, &damage);
        let unpublished = unpublished::Unpublished::new();
        let bodies = small_bodies::SmallBodies::new(cx, &store);
        let map = map::ChunkMap::new(cx, &store);
        let reader = read::FileReader::new(cx, &store, &map, &damage);
        let seeker = seek::Seeker::new(cx, &map);
        let recheck = recheck::DamageCheck::new(cx, &store, &map, &damage, &nodes, &reader);
        let packer = packs::Packer::new(cx, &store, &unpublished, &bodies);
        let publisher = publish::Publisher::new(cx, &store, &map, &damage, &unpublished, &bodies, &packer);
        let cutter = cut::Cutter::new(cx, &store, &damage, &bodies, &map);
        let reclaimer = reclaim::Reclaimer::new(cx, &store, &nodes, &bodies, &cutter);
        let room = room::Room::new(cx, &store, &map, &publisher, &reclaimer);
        let small = small::SmallFiles::new(cx, &store, &map, &unpublished, &reader, &packer);
        let writer = write::FileWriter::new(cx, &store, &map, &reader, &unpublished, &room, &small);
        let shaper = shape::Shaper::new(cx, &store, &unpublished, &map, &publisher, &cutter, &room, &small, &writer);
        let cloner = clone::Cloner::new(cx, &store, &map, &publisher, &room, &small, &writer);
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
