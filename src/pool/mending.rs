//! Making the metadata fit together again after rows or frames were lost on every replica.
//!
//! What the surviving rows imply is put back: a name from its listing, a listing from its name, an index from its
//! record, a count by counting. A file whose own rows are gone is recorded as damaged, and never reads as zeros.
//!
//! It may run while the pool is in use. Each repair reads what it rests on anew, and holds only if the table has not
//! changed since. Nothing here removes a chunk file.

use super::damage::Damage;
use super::{Node, Pool};
use crate::disk::{Fault, Lane, Outcome, Pace, Roster};
use crate::events::{self, Event};
use crate::ids::{ChunkKey, Ino};
use crate::io::BLOCK;
use crate::meta::{Body, ChunkRecord, Cursor, Entry, Inode, Key, Kind, Listing, Meta, Row, Time, decode};
use crate::plan::{Class, Tally};
use bytes::Bytes;
use std::collections::BTreeMap;
use std::sync::Arc;

/// What a directory's listings add up to.
#[derive(Clone, Copy, Default)]
struct Contents {
    entries: u64,
    directories: u32,
    last_position: u64,
}

pub struct Mending<'a> {
    pool: &'a Arc<Pool>,
    meta: &'a Meta,
    /// While the pool is in use, the counts below hold only for inodes that have not changed since this.
    started: Option<Time>,
    /// An inode for each listing.
    named: Vec<Ino>,
    directories: BTreeMap<Ino, Contents>,
    census: BTreeMap<Class, Tally>,
    inodes: u64,
    last_ino: Ino,
}

impl<'a> Mending<'a> {
    /// Does nothing unless something is lost. With `is_alone`, nothing else uses the pool yet.
    pub async fn run(pool: &'a Arc<Pool>, is_alone: bool) -> Outcome {
        if pool.meta.lost().is_empty() {
            return Ok(());
        }
        let (named, directories, census, inodes, last_ino) = Default::default();
        let started = (!is_alone).then(Time::now);
        let mut mending = Mending { pool, meta: &pool.meta, started, named, directories, census, inodes, last_ino };
        // All gaps must be known before a row that is missing can be told from one that a disk fails to give.
        let mut everything = mending.scan(Key::default());
        while everything.next().await?.is_some() {}
        let lost = pool.meta.lost();
        if lost.has_frames() || lost.touches(&Row::Chunk.key(), &Row::Chunk.key(), None) {
            let keep = |roster: &mut Roster| roster.members.iter_mut().for_each(|it| it.keeps_unlisted = true);
            if pool.is_read_only() {
                pool.members.amend_before_session(keep)
            } else {
                pool.members.change(keep).await?
            }
        }
        mending.mend_all().await?;

        let Mending { census, inodes, last_ino, .. } = mending;
        {
            let mut transaction = pool.meta.begin();
            transaction.restate_census(is_alone.then_some(census));
            transaction.count(|counters| {
                counters.last_ino = counters.last_ino.max(last_ino);
                counters.inodes = if is_alone { inodes } else { counters.inodes };
            });
            pool.restate_damage(&mut transaction);
            transaction.forget_lost(&lost);
        }
        let what = match lost.has_frames() {
            true => "some commits are in no replica's log, so some changes before the last stop are lost",
            false => "some rows of the metadata are damaged in every replica; the rest has been made to fit",
        };
        pool.members.shared.events.record(Event::error(events::Kind::Metadata, what));
        if pool.is_read_only() { Ok(()) } else { pool.meta.flush_all().await }
    }

    fn scan(&self, prefix: Key) -> Cursor<'a> {
        self.meta.scan(prefix).surviving().in_lane(Lane::Background(Pace::Unyielding))
    }

    /// The next row, once there is room for what mending it may change.
    async fn next(&self, rows: &mut Cursor<'_>) -> Outcome<Option<(Key, Bytes)>> {
        if !self.pool.is_read_only() {
            self.pool.meta.admit().await?;
        }
        if self.pool.stopping.is_set() { Err(Fault::Absent) } else { rows.next().await }
    }

    async fn mend_all(&mut self) -> Outcome {
        let mut rows = self.scan(Row::Classed.key());
        while let Some((key, _)) = self.next(&mut rows).await? {
            while !self.mend_index(&key).await? {}
        }
        let mut rows = self.scan(Row::Chunk.key());
        while let Some((key, _)) = self.next(&mut rows).await? {
            while !self.mend_chunk(key.last_chunk()?).await? {}
        }
        let mut rows = self.scan(Row::Name.key());
        while let Some((key, _)) = self.next(&mut rows).await? {
            while !self.mend_name(&key).await? {}
        }
        let mut rows = self.scan(Row::Listing.key());
        while let Some((key, _)) = self.next(&mut rows).await? {
            while !self.mend_listing(&key).await? {}
        }
        while self.inode_or_stand_in(Ino::ROOT, Kind::Directory, self.meta.version()).await?.is_none() {}
        self.named.sort_unstable();
        let (mut rows, mut nameless) = (self.scan(Row::Inode.key()), Vec::new());
        while let Some((key, _)) = self.next(&mut rows).await? {
            let Some(node) = self.inode(key.last_ino()?).await? else { continue };
            (self.inodes, self.last_ino) = (self.inodes + 1, node.ino);
            while !self.check_contents(node.ino).await? {}
            nameless.extend(self.recount(&node).then_some(node.ino));
        }
        for ino in nameless {
            while !self.give_name(ino).await? {}
        }
        Ok(())
    }

    async fn inode(&self, ino: Ino) -> Outcome<Option<Arc<Node>>> {
        if self.meta.get_surviving::<Inode>(Row::Inode.of(ino)).await?.is_some() {
            return self
                .pool
                .node(ino)
                .await
                .map(Some)
                .or_else(|it| if it == Fault::Vanished { Ok(None) } else { Err(it) });
        }
        let cached = self.pool.nodes.peek(ino).filter(|node| !node.is_deleted());
        Ok(cached.inspect(|node| node.update(&mut self.meta.begin(), |_| ())))
    }

    /// Makes an inode in the place of a lost one, unless the table has changed since `version`. It has the chunks that
    /// are left of the old one, and is its owner's alone, since nothing tells who else might read it.
    async fn inode_or_stand_in(&self, ino: Ino, kind: Kind, version: u64) -> Outcome<Option<Arc<Node>>> {
        if let Some(node) = self.inode(ino).await? {
            return Ok(Some(node));
        }
        let (blocks, end) = self.chunks_of(ino).await?;
        let (uid, gid) = (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw());
        let copies = self.meta.census().iter().map(|(class, _)| class.wanted).max().unwrap_or(1);
        let blank =
            Inode { kind, uid, gid, copies, links: 1, permissions: 0o600, parent: Ino::ROOT, ..Inode::default() };
        let inode = match kind {
            Kind::Directory => Inode { links: 2, permissions: 0o700, ..blank },
            Kind::File if blocks > 0 => Inode { body: Body::Chunks { blocks }, size: end, ..blank },
            // With no row for that byte, reading it fails.
            _ => Inode { kind: Kind::File, body: Body::Inline { len: 1 }, size: 1, ..blank },
        };
        let Some(mut transaction) = self.meta.begin_at(version) else { return Ok(None) };
        if kind != Kind::Directory {
            transaction.delete(Row::Data.of(ino));
            self.pool.record_damage(&mut transaction, ino, Damage::Dropped);
        }
        Ok(Some(self.pool.put_node(&mut transaction, ino, inode)))
    }

    /// The blocks that a file's chunks occupy, and where its data ends.
    async fn chunks_of(&self, ino: Ino) -> Outcome<(u64, u64)> {
        let (mut rows, mut blocks, mut end) = (self.meta.scan(Row::Chunk.of(ino)).surviving(), 0, 0);
        while let Some((key, record)) = rows.next().await? {
            let record: ChunkRecord = decode(&record)?;
            blocks += u64::from(record.occupied());
            let start = key.last_chunk()?.index.saturating_mul(self.pool.geometry.chunk_size());
            end = start.saturating_add(u64::from(record.blocks.end()) * BLOCK as u64);
        }
        Ok((blocks, end))
    }

    // Each of the following returns `false` if the table changed under it, and it is to be called again.

    /// A row of a class's index must have a record of that class.
    async fn mend_index(&self, row: &Key) -> Outcome<bool> {
        let (version, (class, key)) = (self.meta.version(), row.to_classed()?);
        let Some(bytes) = self.meta.get_surviving::<u64>(row.clone()).await? else { return Ok(true) };
        let record = self.meta.get_surviving::<ChunkRecord>(Row::Chunk.chunk(key)).await?;
        if record.as_ref().is_some_and(|record| record.class() == class) {
            return Ok(true);
        }
        let Some(mut transaction) = self.meta.begin_at(version) else { return Ok(false) };
        let cached = self.pool.chunks.peek(key).and_then(|chunk| chunk.state.lock().record.clone());
        match cached.filter(|_| record.is_none()) {
            Some(record) => transaction.put(Row::Chunk.chunk(key), &record),
            None => transaction.classify(key, &class, bytes, false),
        }
        Ok(true)
    }

    /// A record must be in its class's index, and have an owner that is in chunks.
    async fn mend_chunk(&mut self, key: ChunkKey) -> Outcome<bool> {
        let version = self.meta.version();
        let Some(record) = self.meta.get_surviving::<ChunkRecord>(Row::Chunk.chunk(key)).await? else {
            return Ok(true);
        };
        let (class, bytes) = (record.class(), record.footprint(self.pool.geometry));
        if key.ino != Ino::PACKS {
            let Some(owner) = self.inode_or_stand_in(key.ino, Kind::File, version).await? else { return Ok(false) };
            if owner.read(|inode| inode.body.chunk_blocks().is_none()) {
                let Some(mut transaction) = self.meta.begin_at(version) else { return Ok(false) };
                transaction.set_chunk(key, Some(&record), None);
                return Ok(true);
            }
        }
        if self.meta.get_surviving::<u64>(Key::classed(&class, key)).await? != Some(bytes) {
            let Some(mut transaction) = self.meta.begin_at(version) else { return Ok(false) };
            transaction.put(Key::classed(&class, key), &bytes);
        }
        *self.census.entry(class).or_default() += Tally { chunks: 1, bytes };
        Ok(true)
    }

    /// A name must have its listing. Where another name has taken that place since, this one was removed.
    async fn mend_name(&self, row: &Key) -> Outcome<bool> {
        let (version, directory) = (self.meta.version(), row.first_ino()?);
        let Some(Entry { ino, position }) = self.meta.get_surviving(row.clone()).await? else { return Ok(true) };
        let place = Row::Listing.of(directory).number(position);
        let listing = self.meta.get_surviving::<Listing>(place.clone()).await?;
        if listing.as_ref().is_some_and(|listing| listing.name == row.name()) {
            return Ok(true);
        }
        let has_entries = self.meta.scan(Row::Name.of(ino)).surviving().next().await?.is_some();
        let guess = if has_entries { Kind::Directory } else { Kind::File };
        let kind = self.inode(ino).await?.map_or(guess, |node| node.read(|inode| inode.kind));
        let Some(mut transaction) = self.meta.begin_at(version) else { return Ok(false) };
        match listing {
            Some(_) => transaction.delete(row.clone()),
            None => transaction.put(place, &Listing { ino, kind, name: Bytes::copy_from_slice(row.name()) }),
        }
        Ok(true)
    }

    /// A listing must have its name, its inode and its directory.
    async fn mend_listing(&mut self, row: &Key) -> Outcome<bool> {
        let (version, [directory, position]) = (self.meta.version(), row.tail()?);
        let Some(Listing { ino, kind, name }) = self.meta.get_surviving(row.clone()).await? else { return Ok(true) };
        let (directory, entry) = (Ino(directory), Entry { ino, position });
        let name = Row::Name.of(directory).bytes(&name);
        let named = self.meta.get_surviving::<Entry>(name.clone()).await?;
        let is_superseded = named.is_some_and(|named| named != entry) || self.has_moved(ino, row).await?;
        if is_superseded || named.is_none() {
            let Some(mut transaction) = self.meta.begin_at(version) else { return Ok(false) };
            match named {
                _ if !is_superseded => transaction.put(name, &entry),
                Some(named) if named == entry => [name, row.clone()].into_iter().for_each(|it| transaction.delete(it)),
                _ => transaction.delete(row.clone()),
            }
            return Ok(false);
        }
        for (ino, kind) in [(ino, kind), (directory, Kind::Directory)] {
            if self.inode_or_stand_in(ino, kind, version).await?.is_none() {
                return Ok(false);
            }
        }
        self.named.push(ino);
        let contents = self.directories.entry(directory).or_default();
        (contents.entries, contents.last_position) = (contents.entries + 1, position);
        contents.directories += u32::from(kind == Kind::Directory);
        Ok(true)
    }

    /// Whether a directory is listed at its latest place, and that is not `row`. It cannot have two names.
    async fn has_moved(&self, ino: Ino, row: &Key) -> Outcome<bool> {
        let inode = self.meta.get_surviving::<Inode>(Row::Inode.of(ino)).await?;
        let Some(Inode { kind: Kind::Directory, parent, position, .. }) = inode else { return Ok(false) };
        let place = Row::Listing.of(parent).number(position);
        Ok(place != *row && self.meta.get_surviving::<Listing>(place).await?.is_some_and(|it| it.ino == ino))
    }

    /// An inode must have the rows that hold its contents and its attributes.
    async fn check_contents(&self, ino: Ino) -> Outcome<bool> {
        let version = self.meta.version();
        let Some(inode) = self.meta.get_surviving::<Inode>(Row::Inode.of(ino)).await? else { return Ok(true) };
        let (mut damage, mut blocks) = (None, None);
        match inode.body {
            Body::Empty => {}
            Body::Inline { .. } if self.meta.get_surviving::<()>(Row::Data.of(ino)).await?.is_some() => {}
            Body::Inline { .. } => damage = Some(Damage::Dropped),
            Body::Packed { pack, first, blocks, .. } => {
                let row = Row::Chunk.chunk(ChunkKey { ino: Ino::PACKS, index: pack });
                let listed = self.meta.get_surviving::<ChunkRecord>(row).await?.unwrap_or_default().blocks;
                damage = (!listed.gaps(first..first.saturating_add(blocks)).is_empty()).then_some(Damage::Dropped);
            }
            Body::Chunks { blocks: expected } => {
                blocks = Some(self.chunks_of(ino).await?.0).filter(|found| *found != expected);
                damage = blocks.map(|_| Damage::Unmapped);
            }
        }
        let mut xattr_names = 0;
        if inode.xattr_names > 0 {
            let names = self.meta.scan(Row::Xattr.of(ino)).surviving().all(|key, _| Ok(key.name().len() as u32 + 1));
            xattr_names = names.await?.into_iter().sum();
        }
        let Some(damage) = damage.or((xattr_names != inode.xattr_names).then_some(Damage::Dropped)) else {
            return Ok(true);
        };
        let Some(node) = self.inode(ino).await? else { return Ok(true) };
        let Some(mut transaction) = self.meta.begin_at(version) else { return Ok(false) };
        node.update(&mut transaction, |inode| inode.xattr_names = xattr_names);
        node.state.lock().has_lost_holes |= blocks.is_some();
        self.pool.record_damage(&mut transaction, ino, damage);
        Ok(true)
    }

    /// Sets an inode's counts from the listings. Returns whether it should have a name, and has none.
    fn recount(&self, node: &Node) -> bool {
        let mut transaction = self.meta.begin();
        let old = node.read(Inode::clone);
        let is_steady = |started: Time| (old.changed.seconds, old.changed.nanos) < (started.seconds, started.nanos);
        if !self.started.is_none_or(is_steady) {
            return false;
        }
        let before = |ino| self.named.partition_point(|named| *named < ino);
        let names = (before(Ino(node.ino.0.saturating_add(1))) - before(node.ino)) as u32;
        let (mut new, contents) = (old.clone(), self.directories.get(&node.ino).copied().unwrap_or_default());
        if names == 0 && old.links == 0 && contents.entries == 0 {
            transaction.put(Row::Orphan.of(node.ino), &());
            return false;
        }
        new.links = names.max(1);
        if old.kind == Kind::Directory {
            (new.links, new.size) = (contents.directories.saturating_add(2), contents.entries);
            new.last_position = old.last_position.max(contents.last_position);
        }
        if new != old {
            transaction.delete(Row::Orphan.of(node.ino));
            node.update(&mut transaction, |inode| *inode = new);
        }
        names == 0 && node.ino != Ino::ROOT
    }

    /// Enters an inode in the directory that it was last in, or failing that in the root, as `lost+found.INODE`.
    async fn give_name(&self, ino: Ino) -> Outcome<bool> {
        let version = self.meta.version();
        let Some(node) = self.inode(ino).await? else { return Ok(true) };
        let (kind, last_parent) = node.read(|inode| (inode.kind, inode.parent));
        let is_fit =
            |parent: &Arc<Node>| parent.ino != ino && parent.read(|it| it.kind == Kind::Directory && it.links > 0);
        let parent = match self.inode(last_parent).await?.filter(is_fit) {
            Some(parent) => parent,
            None => self.pool.node(Ino::ROOT).await?,
        };
        let mut name = format!("lost+found.{ino}");
        while self.meta.get_surviving::<Entry>(Row::Name.of(parent.ino).bytes(name.as_bytes())).await?.is_some() {
            name.push('~');
        }
        let Some(mut transaction) = self.meta.begin_at(version) else { return Ok(false) };
        parent.attach(&mut transaction, name.as_bytes(), &node, None, Time::now());
        if kind != Kind::Directory {
            self.pool.record_damage(&mut transaction, ino, Damage::Dropped);
        }
        Ok(true)
    }
}
