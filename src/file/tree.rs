//! Reading directories and extended attributes, live or as a snapshot has them.

use super::catalog::Catalog;
use super::node::Node;
use super::nodes::Nodes;
use super::past_inodes::entry_of;
use super::versions::{note_death, saved};
use crate::disk::{Fault, Outcome};
use crate::ids::{Epoch, Ino};
use crate::meta::{
    EndedName, Entry, Kind, LISTINGS, Listing, NAMES, SAVED_LISTINGS, SAVED_NAMES, SAVED_XATTRS, SavedXattrs,
    Versioned, XATTRS,
};
use crate::store::Context;
use bytes::Bytes;
use std::collections::BTreeMap;
use std::sync::Arc;

/// The folder of snapshots has the first of these names in the root, unless a real entry has.
pub const SNAPSHOT_FOLDERS: [&str; 2] = [".snapshots", ".keelfs-snapshots"];

pub struct Tree {
    cx: Arc<Context>,
    catalog: Arc<Catalog>,
    nodes: Arc<Nodes>,
}

impl Tree {
    pub(super) fn new(cx: &Arc<Context>, catalog: &Arc<Catalog>, nodes: &Arc<Nodes>) -> Arc<Self> {
        Arc::new(Self { cx: cx.clone(), catalog: catalog.clone(), nodes: nodes.clone() })
    }

    pub async fn snapshot_folder(&self) -> Outcome<&'static str> {
        let is_taken = self.entry(Ino::ROOT, SNAPSHOT_FOLDERS[0].as_bytes()).await?.is_some();
        Ok(SNAPSHOT_FOLDERS[usize::from(is_taken)])
    }

    pub async fn entry(&self, directory: Ino, name: &[u8]) -> Outcome<Option<Entry>> {
        if directory == Ino::SNAPSHOTS {
            return Ok(self.catalog.named(name).map(|snapshot| entry_of(snapshot.number)));
        }
        let live = NAMES.get(&self.cx.meta, (directory.origin(), name.into())).await?;
        let Some(snapshot) = directory.snapshot() else { return Ok(live) };
        let entry = match live.filter(|live| live.born < snapshot) {
            None => {
                let key = (directory.origin(), EndedName(name.into()));
                Box::pin(saved(&SAVED_NAMES, &self.cx.meta, key, snapshot, |entry| entry.born)).await?
            }
            live => live,
        };
        self.still_there(directory).await?;
        Ok(entry.map(|entry| Entry { ino: entry.ino.in_snapshot(snapshot), ..entry }))
    }

    /// Up to `most` of a directory's entries after a position, each with its own.
    pub async fn listings(&self, directory: Ino, after: u64, most: usize) -> Outcome<Vec<(u64, Listing)>> {
        match directory.snapshot() {
            None => {
                let rows =
                    LISTINGS.scan_under(&self.cx.meta, directory).starting_after((directory, after)).take(most).await?;
                Ok(rows.into_iter().map(|((_, position), listing)| (position, listing)).collect())
            }
            Some(_) if directory == Ino::SNAPSHOTS => {
                let all = self.catalog.list().into_iter().map(|snapshot| (entry_of(snapshot.number), snapshot.name));
                let rest = all.filter(|(entry, _)| entry.position > after).take(most);
                Ok(rest.map(|(entry, name)| (entry.position, Listing::of(entry, Kind::Directory, &name))).collect())
            }
            Some(snapshot) => Box::pin(self.past_listings(directory, snapshot, after, most)).await,
        }
    }

    async fn past_listings(
        &self,
        directory: Ino,
        snapshot: Epoch,
        after: u64,
        most: usize,
    ) -> Outcome<Vec<(u64, Listing)>> {
        let (meta, origin, mut seen) = (&*self.cx.meta, directory.origin(), BTreeMap::new());
        let (last, mut after) = (self.nodes.get(directory).await?.read(|inode| inode.last_position), after);
        let mut live = LISTINGS.scan_under(meta, origin).starting_after((origin, after));
        // A window at a time, or a page of replaced entries would take a pass over all the live ones behind it.
        while seen.len() < most && after < last {
            let window = live.take(most).await?;
            let end = window.get(most - 1).map_or(last, |((_, position), _)| last.min(*position));
            let is_seen =
                |((_, position), listing): &((Ino, u64), Listing)| *position <= end && listing.born < snapshot;
            seen.extend(window.into_iter().filter(is_seen).map(|((_, position), listing)| (position, listing)));
            let (mut saved, mut found) =
                (SAVED_LISTINGS.scan_under(meta, origin).starting_at((origin, (after + 1, snapshot))), 0);
            while let Some(((_, (position, died)), listing)) =
                saved.next().await?.filter(|((_, (at, _)), _)| *at <= end && found < most)
            {
                if listing.born < snapshot && snapshot <= died {
                    seen.insert(position, listing);
                    found += 1;
                }
            }
            after = end;
        }
        self.still_there(directory).await?;
        let in_snapshot = |(position, listing): (u64, Listing)| {
            (position, Listing { ino: listing.ino.in_snapshot(snapshot), ..listing })
        };
        Ok(seen.into_iter().take(most).map(in_snapshot).collect())
    }

    /// What was read from a snapshot that is being deleted may be a part of what it had.
    async fn still_there(&self, ino: Ino) -> Outcome {
        self.nodes.get(ino).await.map(drop)
    }

    pub async fn xattr(&self, node: &Node, name: &[u8]) -> Outcome<Option<Bytes>> {
        if node.read(|inode| inode.xattr_names) == 0 {
            return Ok(None);
        }
        let live = XATTRS.get(&self.cx.meta, (node.ino.origin(), name.into())).await?;
        let find = |all: Vec<(Bytes, Bytes)>| all.into_iter().find(|(known, _)| known == name).map(|(_, value)| value);
        Ok(Box::pin(self.saved_xattrs(node.ino)).await?.map_or(live, find))
    }

    /// Names and values, in the order of the names.
    pub async fn xattrs(&self, node: &Node) -> Outcome<Vec<(Bytes, Bytes)>> {
        if node.read(|inode| inode.xattr_names) == 0 {
            return Ok(Vec::new());
        }
        let live = XATTRS.scan_under(&self.cx.meta, node.ino.origin()).all().await?;
        let live = live.into_iter().map(|((_, name), value)| (Bytes::copy_from_slice(&name), value));
        Ok(self.saved_xattrs(node.ino).await?.unwrap_or_else(|| live.collect()))
    }

    async fn saved_xattrs(&self, ino: Ino) -> Outcome<Option<Vec<(Bytes, Bytes)>>> {
        let Some(snapshot) = ino.snapshot() else { return Ok(None) };
        let origin = self.nodes.get_if_any(ino.origin()).await?;
        let is_replaced = origin.is_none_or(|live| live.read(|inode| inode.epochs.xattrs >= snapshot));
        let found = saved(&SAVED_XATTRS, &self.cx.meta, ino.origin(), snapshot, |saved| saved.born).await?;
        self.still_there(ino).await?;
        // The saved row was lost, and today's attributes must not pass for it.
        if is_replaced && found.is_none() {
            return Err(Fault::Corrupt);
        }
        Ok(found.map(|saved| saved.all))
    }

    /// Comes before any change to a live inode's extended attributes. If it has a name, no snapshot may come between.
    pub async fn save_xattrs(&self, node: &Node) -> Outcome {
        let (timeline, born) = (self.cx.meta.begin().timeline().clone(), node.read(|inode| inode.epochs.xattrs));
        if born >= timeline.now() {
            return Ok(());
        }
        let died = node.state.lock().inode.death(timeline.now());
        let all = if timeline.sees(born, died) { self.xattrs(node).await? } else { Vec::new() };
        let mut batch = self.cx.meta.begin();
        let is_first =
            node.update(&mut batch, |inode| std::mem::replace(&mut inode.epochs.xattrs, timeline.now())) == born;
        if is_first && !all.is_empty() && batch.timeline().sees(born, died) {
            SAVED_XATTRS.put(&mut batch, (node.ino, died), &SavedXattrs { born, all });
            note_death(&mut batch, Versioned::Xattrs(node.ino), born, died);
        }
        Ok(())
    }
}
