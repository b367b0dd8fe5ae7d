//! Making a new inode that is what a snapshot has of an old one, sharing all its data.

use super::clone::{Cloner, Span, Terms};
use super::damage::DamageList;
use super::node::Node;
use super::nodes::Nodes;
use super::small_bodies::SmallBodies;
use super::tree::Tree;
use crate::disk::{Fault, Outcome};
use crate::meta::{Body, BodyId, DATA, Damage, Inode, Kind, ORPHANS, RECOPY, XATTRS};
use crate::store::{Context, Store};
use std::sync::Arc;

pub struct Reviver {
    cx: Arc<Context>,
    store: Arc<Store>,
    damage: Arc<DamageList>,
    nodes: Arc<Nodes>,
    tree: Arc<Tree>,
    bodies: Arc<SmallBodies>,
    cloner: Arc<Cloner>,
}

impl Reviver {
    pub(super) fn new(
        cx: &Arc<Context>,
        store: &Arc<Store>,
        damage: &Arc<DamageList>,
        nodes: &Arc<Nodes>,
        tree: &Arc<Tree>,
        bodies: &Arc<SmallBodies>,
        cloner: &Arc<Cloner>,
    ) -> Arc<Self> {
        let (cx, store, damage, nodes) = (cx.clone(), store.clone(), damage.clone(), nodes.clone());
        Arc::new(Self { cx, store, damage, nodes, tree: tree.clone(), bodies: bodies.clone(), cloner: cloner.clone() })
    }

    /// An orphan with the attributes of `past`, and its contents if it is small. A directory is empty. Unless it had its
    /// own number of copies, it asks for `copies`. The snapshot must stay until it is filled.
    pub async fn create(&self, past: &Node, copies: u8) -> Outcome<Arc<Node>> {
        let (old, meta) = (past.attributes().inode, &*self.cx.meta);
        let copies = if old.copies_pinned { old.copies } else { copies };
        let (xattrs, origin) = (self.tree.xattrs(past).await?, self.nodes.get_if_any(past.ino.origin()).await?);
        let (mut inline, mut is_underpacked) = (None, false);
        if let Body::Inline { len } = old.body {
            let id = BodyId { ino: past.ino.origin(), born: old.epochs.body };
            inline = DATA.get(meta, id).await?.map(|bytes| bytes.slice(..bytes.len().min(len as usize)));
        } else if let Some((pack, _)) = old.body.place_in_pack() {
            is_underpacked = self.store.chunks.get(pack).await?.record().is_some_and(|pack| pack.wanted < copies);
        }

        let mut batch = meta.begin();
        let blank = Inode { links: 0, size: 0, body: Body::Empty, last_position: 0, is_mapped: false, copies, ..old };
        let node = self.nodes.create(&mut batch, blank, &[]);
        ORPHANS.put(&mut batch, node.ino, &());
        xattrs.iter().for_each(|(name, value)| XATTRS.put(&mut batch, (node.ino, name[..].into()), value));
        self.bodies.share(&mut batch, old.body, origin.as_deref(), &node);
        if is_underpacked {
            RECOPY.put(&mut batch, node.ino, &());
        }
        let state = &mut *node.state.lock();
        if old.kind != Kind::Directory && old.body.chunk_blocks().is_none() {
            (state.size, state.inode.size) = (old.size, old.size);
        }
        match (inline, old.body) {
            (Some(bytes), _) => self.bodies.store_inline(&mut batch, node.ino, state, &bytes),
            // Its row was lost. With none here either, reading it fails.
            (None, Body::Inline { .. }) => {
                state.inode.body = old.body;
                self.damage.record(&mut batch, node.ino, Damage::Dropped);
            }
            _ => {}
        }
        state.log(&mut batch, node.ino);
        Ok(node.clone())
    }

    /// Gives a file from [`Reviver::create`] its chunks, if it has any.
    pub async fn fill(&self, past: &Node, node: &Arc<Node>) -> Outcome {
        let (old, mut done) = (past.attributes().inode, 0);
        while old.body.chunk_blocks().is_some() && done < old.size {
            let rest = Span { from: done, to: done, len: old.size - done };
            done += Some(self.cloner.clone_on_terms(past, node, rest, Terms::All).await?)
                .filter(|len| *len > 0)
                .ok_or(Fault::Corrupt)?;
        }
        let mut batch = self.cx.meta.begin();
        node.update(&mut batch, |inode| inode.modified = old.modified);
        if old.has_lost_holes {
            self.damage.record(&mut batch, node.ino, Damage::Unmapped);
        } else if let Some(damage) = self.damage.of(past.ino) {
            self.damage.record(&mut batch, node.ino, damage);
        }
        Ok(())
    }
}
