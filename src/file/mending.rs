//! Making the metadata fit together again after rows or frames were lost on every replica.
//!
//! What the surviving rows imply is put back: a name from its listing, a listing from its name, an index from its
//! record, a count by counting. A file whose own rows are gone is recorded as damaged, and never reads as zeros.
//!
//! It may run while the pool is in use. Each repair reads what it rests on anew, and holds only if the table has not
//! changed since. Nothing here removes a chunk file.

use super::node::Node;
use crate::disk::{Fault, Feature, Lane, Member, Outcome, Pace};
use crate::events::Event;
use crate::ids::{ChunkKey, Epoch, Ino};
use crate::io::BLOCK;
use crate::meta::{
    Body, BodyId, CHUNKS, CLASS_INDEX, DATA, Damage, Epochs, INODES, Inode, KeyPart, Kind, LISTINGS, Listing, MAPS,
    Meta, NAMES, Name, ORPHANS, REFERENCES, Refill, SAVED_INODES, SAVED_SLOTS, SNAPSHOTS, Scan, Table, Time, User,
    XATTRS,
};
use crate::plan::Class;
use crate::store::Context;
use crate::text::Text;

use std::collections::BTreeMap;
use std::sync::Arc;

use super::{Files, map_mending};
use crate::plan::Tally;

const LANE: Lane = Lane::Background(Pace::Unyielding);

/// What a directory's listings add up to.
#[derive(Clone, Copy, Default)]
struct Contents {
    entries: u64,
    directories: u32,
    last_position: u64,
}

pub struct Mending<'a> {
    files: &'a Files,
    cx: &'a Context,
    meta: &'a Meta,
    /// While the pool is in use, the counts below hold only for inodes that have not changed since this.
    started: Option<Time>,
    /// An inode for each listing.
    named: Vec<Ino>,
    directories: BTreeMap<Ino, Contents>,
    census: BTreeMap<Class, Tally>,
    inodes: u64,
    /// The highest that any row names, in case the pool's counters were lost.
    last_ino: Ino,
    last_epoch: Epoch,
}

impl<'a> Mending<'a> {
    /// A disk that is away, and may have the rows that are lost. Mending gives those up, so it waits for that disk.
    pub fn awaited_disk(cx: &Context) -> Option<Text> {
        let (lost, roster) = (cx.meta.lost(), cx.members.roster());
        let may_return = |member: &&Member| {
            !member.leaving && !member.damaged && !cx.members.disk(member.id).condition().is_reachable()
        };
        let member = roster.members.iter().find(may_return)?;
        (!lost.is_empty() && lost.can_wait() && !cx.is_read_only()).then(|| member.path.clone())
    }

    /// Does nothing unless something is lost. With `is_alone`, nothing else uses the pool yet.
    pub async fn run(files: &'a Files, is_alone: bool) -> Outcome {
        let cx = &*files.store.cx;
        if cx.meta.lost().is_empty() || Mending::awaited_disk(cx).is_some() {
            return Ok(());
        }
        let (named, directories, census, inodes, last_ino, last_epoch) = Default::default();
        let started = (!is_alone).then(Time::now);
        let mut mending =
            Mending { files, cx, meta: &cx.meta, started, named, directories, census, inodes, last_ino, last_epoch };
        // All gaps must be known before a row that is missing can be told from one that a disk fails to give.
        cx.meta.find_gaps(LANE).await?;
        let lost = cx.meta.lost();
        let has_lost_maps = MAPS.may_have_lost_rows(&lost)
            || SAVED_SLOTS.may_have_lost_rows(&lost)
            || SNAPSHOTS.may_have_lost_rows(&lost);
        if CHUNKS.may_have_lost_rows(&lost) || (mending.has_clones() && has_lost_maps) {
            cx.members.keep_unlisted_files().await?;
        }
        let is_refilled = Refill::run(&cx.meta, &|batch, ino| files.damage.record(batch, ino, Damage::Dropped)).await?;
        mending.mend_all().await?;

        let Mending { census, inodes, last_ino, last_epoch, .. } = mending;
        {
            let mut batch = cx.meta.begin();
            batch.restate_census(is_alone.then_some(census));
            batch.count(|counters| {
                counters.last_ino = counters.last_ino.max(last_ino);
                counters.inodes = if is_alone { inodes } else { counters.inodes };
            });
            files.damage.restate(&mut batch);
            files.snapshots.doubt_all(&mut batch, last_epoch);
            batch.forget_lost(&lost);
        }
        let what = match lost.has_frames() {
            true => "some commits are in no replica's log, so some changes before the last stop are lost",
            false if is_refilled => "some rows of the metadata were damaged, and have been taken from an older replica",
            false => "some rows of the metadata are damaged in every replica; the rest has been made to fit",
        };
        cx.members.shared.events.record(Event::error(crate::events::Kind::Metadata, what));
        if cx.is_read_only() { Ok(()) } else { cx.meta.flush_all().await }
    }

    fn scan<K: KeyPart, V>(&self, table: &'a Table<K, V>) -> Scan<'a, K, V> {
        table.scan(self.meta).surviving().in_lane(LANE)
    }

    /// The next key, once there is room for what mending it may change.
    async fn next<K: KeyPart, V>(&self, rows: &mut Scan<'_, K, V>) -> Outcome<Option<K>> {
        if !self.cx.is_read_only() {
            self.cx.meta.admit().await?;
        }
        if self.cx.stopping.is_set() { Err(Fault::Stopping) } else { rows.next_key().await }
    }

    async fn mend_all(&mut self) -> Outcome {
        let mut rows = self.scan(&CLASS_INDEX);
        while let Some(key) = self.next(&mut rows).await? {
            while !self.mend_index(&key).await? {}
        }
        if self.has_clones() {
            self.mend_shares().await?;
        }
        let mut rows = self.scan(&CHUNKS);
        while let Some(key) = self.next(&mut rows).await? {
            while !self.mend_chunk(key).await? {}
        }
        let mut rows = self.scan(&NAMES);
        while let Some(key) = self.next(&mut rows).await? {
            while !self.mend_name(&key).await? {}
        }
        let mut rows = self.scan(&LISTINGS);
        while let Some(key) = self.next(&mut rows).await? {
            while !self.mend_listing(key).await? {}
        }
        while self.inode_or_stand_in(Ino::ROOT, Kind::Directory, self.meta.version()).await?.is_none() {}
        self.named.sort_unstable();
        let (mut rows, mut nameless) = (self.scan(&INODES), Vec::new());
        while let Some(key) = self.next(&mut rows).await? {
            let Some(node) = self.inode(key).await? else { continue };
            self.inodes += 1;
            self.note_use(node.ino, node.read(|inode| inode.epochs.inode));
            while !self.check_contents(node.ino).await? {}
            nameless.extend(self.recount(&node).then_some(node.ino));
        }
        for ino in nameless {
            while !self.give_name(ino).await? {}
        }
        let mut rows = self.scan(&SAVED_INODES);
        while let Some((ino, died)) = self.next(&mut rows).await? {
            self.note_use(ino, died);
        }
        Ok(())
    }

    fn note_use(&mut self, ino: Ino, epoch: Epoch) {
        (self.last_ino, self.last_epoch) = (self.last_ino.max(ino), self.last_epoch.max(epoch));
    }

    fn has_clones(&self) -> bool {
        self.cx.members.roster().uses(Feature::Clones)
    }

    async fn mend_shares(&self) -> Outcome {
        let mut rows = self.scan(&REFERENCES);
        while let Some(key) = self.next(&mut rows).await? {
            while !map_mending::mend_reference(self.files, self.meta, key).await? {}
        }
        let mut rows = self.scan(&MAPS);
        while let Some(id) = self.next(&mut rows).await? {
            let copies = self.inode(id.ino).await?.map_or(self.most_copies(), |node| node.read(|inode| inode.copies));
            while !map_mending::mend_map(self.files, self.meta, id.into(), copies).await? {}
        }
        let (mut rows, copies) = (self.scan(&SAVED_SLOTS), self.most_copies());
        while let Some((id, died)) = self.next(&mut rows).await? {
            while !map_mending::mend_map(self.files, self.meta, User { id, died: Some(died) }, copies).await? {}
        }
        let mut rows = self.scan(&CHUNKS);
        while let Some(key) = self.next(&mut rows).await? {
            while key.ino != Ino::PACKS && !map_mending::mend_count(self.files, self.meta, key).await? {}
        }
        // Only now can a file that has lost its inode be measured.
        let mut rows = self.scan(&MAPS);
        while let Some(id) = self.next(&mut rows).await? {
            let node = loop {
                if let Some(node) = self.inode_or_stand_in(id.ino, Kind::File, self.meta.version()).await? {
                    break node;
                }
            };
            if !node.read(|inode| inode.is_mapped) {
                node.update(&mut self.meta.begin(), |inode| inode.is_mapped = true);
            }
        }
        Ok(())
    }

    fn most_copies(&self) -> u8 {
        self.meta.census().iter().map(|(class, _)| class.wanted).max().unwrap_or(1)
    }

    async fn inode(&self, ino: Ino) -> Outcome<Option<Arc<Node>>> {
        if INODES.get_surviving(self.meta, ino).await?.is_some() {
            return self.files.nodes.get_if_any(ino).await;
        }
        let cached = self.files.nodes.peek(ino).filter(|node| !node.is_deleted());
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
        let (copies, is_mapped) = (self.most_copies(), self.has_clones());
        let blank = Inode {
            kind,
            uid,
            gid,
            copies,
            is_mapped,
            links: 1,
            permissions: 0o600,
            parent: Ino::ROOT,
            ..Inode::default()
        };
        let inode = match kind {
            Kind::Directory => Inode { links: 2, permissions: 0o700, ..blank },
            Kind::File if blocks > 0 => Inode { body: Body::Chunks { blocks }, size: end, ..blank },
            // With no row for that byte, reading it fails.
            _ => Inode { kind: Kind::File, body: Body::Inline { len: 1 }, size: 1, ..blank },
        };
        let Some(mut batch) = self.meta.begin_at(version) else { return Ok(None) };
        // Snapshots keep whatever saved version they have.
        let now = batch.timeline().now();
        let inode = Inode { epochs: Epochs { inode: now, body: now, xattrs: now }, ..inode };
        if kind != Kind::Directory {
            DATA.delete(&mut batch, BodyId { ino, born: now });
            self.files.damage.record(&mut batch, ino, Damage::Dropped);
        }
        Ok(Some(self.files.nodes.put(&mut batch, ino, inode)))
    }

    /// The blocks that a file's chunks occupy, and where its data ends.
    async fn chunks_of(&self, ino: Ino) -> Outcome<(u64, u64)> {
        let (blocks, end) = map_mending::measure(self.meta, ino, self.cx.geometry.blocks()).await?;
        Ok((blocks, end.saturating_mul(BLOCK as u64).min(i64::MAX as u64)))
    }

    // Each of the following returns `false` if the table changed under it, and it is to be called again.

    /// A row of a class's index must have a record of that class.
    async fn mend_index(&self, row: &(Class, ChunkKey)) -> Outcome<bool> {
        let (version, (class, key)) = (self.meta.version(), row.clone());
        let Some(bytes) = CLASS_INDEX.get_surviving(self.meta, row.clone()).await? else { return Ok(true) };
        let record = CHUNKS.get_surviving(self.meta, key).await?;
        if record.as_ref().is_some_and(|record| record.class() == class) {
            return Ok(true);
        }
        let Some(mut batch) = self.meta.begin_at(version) else { return Ok(false) };
        let cached = self.files.store.chunks.peek(key).and_then(|chunk| chunk.record());
        match cached.filter(|_| record.is_none()) {
            Some(record) => CHUNKS.put(&mut batch, key, &record),
            None => batch.classify(key, &class, bytes, false),
        }
        Ok(true)
    }

    /// A record must be in its class's index, and unless it is shared, have an owner that is in chunks.
    async fn mend_chunk(&mut self, key: ChunkKey) -> Outcome<bool> {
        let version = self.meta.version();
        let Some(record) = CHUNKS.get_surviving(self.meta, key).await? else {
            return Ok(true);
        };
        self.note_use(key.ino, record.born);
        let (class, bytes) = (record.class(), record.footprint(self.cx.geometry));
        let row = (class.clone(), key);
        let indexed = CLASS_INDEX.get_surviving(self.meta, row.clone()).await?;
        if indexed != Some(bytes) {
            // A record from an older store may be one that the census no longer counts.
            let is_counted = indexed.is_some() || CLASS_INDEX.has_lost_row(&self.meta.lost(), row.clone());
            let Some(mut batch) = self.meta.begin_at(version) else { return Ok(false) };
            match is_counted {
                true => CLASS_INDEX.put(&mut batch, row, &bytes),
                false => batch.classify(key, &class, bytes, true),
            }
            return Ok(false);
        }
        if key.ino != Ino::PACKS && record.references.is_none() {
            let Some(owner) = self.inode_or_stand_in(key.ino, Kind::File, version).await? else { return Ok(false) };
            if owner.read(|inode| inode.body.chunk_blocks().is_none()) {
                let Some(mut batch) = self.meta.begin_at(version) else { return Ok(false) };
                batch.set_chunk(key, Some(&record), None);
                return Ok(true);
            }
        }
        *self.census.entry(class).or_default() += Tally { chunks: 1, bytes };
        Ok(true)
    }

    /// A name must have its listing. Where another name has taken that place since, this one was removed.
    async fn mend_name(&self, row: &(Ino, Name)) -> Outcome<bool> {
        let (version, (directory, name)) = (self.meta.version(), row);
        let Some(entry) = NAMES.get_surviving(self.meta, row.clone()).await? else { return Ok(true) };
        let (ino, place) = (entry.ino, (*directory, entry.position));
        let listing = LISTINGS.get_surviving(self.meta, place).await?;
        if listing.as_ref().is_some_and(|listing| listing.name == **name) {
            return Ok(true);
        }
        let has_entries = NAMES.scan_under(self.meta, ino).surviving().next_key().await?.is_some();
        let guess = if has_entries { Kind::Directory } else { Kind::File };
        let kind = self.inode(ino).await?.map_or(guess, |node| node.read(|inode| inode.kind));
        let Some(mut batch) = self.meta.begin_at(version) else { return Ok(false) };
        match listing {
            Some(_) => NAMES.delete(&mut batch, row.clone()),
            None => LISTINGS.put(&mut batch, place, &Listing::of(entry, kind, name)),
        }
        Ok(true)
    }

    /// A listing must have its name, its inode and its directory.
    async fn mend_listing(&mut self, row: (Ino, u64)) -> Outcome<bool> {
        let (version, (directory, position)) = (self.meta.version(), row);
        let Some(listing) = LISTINGS.get_surviving(self.meta, row).await? else { return Ok(true) };
        let (name, entry, Listing { ino, kind, .. }) =
            ((directory, Name::from(&listing.name[..])), listing.entry(position), listing);
        let named = NAMES.get_surviving(self.meta, name.clone()).await?;
        let is_superseded = named.is_some_and(|named| named != entry) || self.has_moved(ino, row).await?;
        if is_superseded || named.is_none() {
            let Some(mut batch) = self.meta.begin_at(version) else { return Ok(false) };
            match named {
                _ if !is_superseded => NAMES.put(&mut batch, name, &entry),
                Some(named) if named == entry => {
                    NAMES.delete(&mut batch, name);
                    LISTINGS.delete(&mut batch, row);
                }
                _ => LISTINGS.delete(&mut batch, row),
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
    async fn has_moved(&self, ino: Ino, row: (Ino, u64)) -> Outcome<bool> {
        let inode = INODES.get_surviving(self.meta, ino).await?;
        let Some(Inode { kind: Kind::Directory, parent, position, .. }) = inode else { return Ok(false) };
        let place = (parent, position);
        Ok(place != row && LISTINGS.get_surviving(self.meta, place).await?.is_some_and(|it| it.ino == ino))
    }

    /// An inode must have the rows that hold its contents and its attributes.
    async fn check_contents(&self, ino: Ino) -> Outcome<bool> {
        let version = self.meta.version();
        let Some(inode) = INODES.get_surviving(self.meta, ino).await? else { return Ok(true) };
        let (mut damage, mut blocks) = (None, None);
        match inode.body {
            Body::Empty => {}
            Body::Inline { .. }
                if DATA.get_surviving(self.meta, BodyId { ino, born: inode.epochs.body }).await?.is_some() => {}
            Body::Inline { .. } => damage = Some(Damage::Dropped),
            Body::Packed { pack, first, blocks, .. } => {
                let row = ChunkKey { ino: Ino::PACKS, index: pack };
                let listed = CHUNKS.get_surviving(self.meta, row).await?.unwrap_or_default().blocks;
                damage = (!listed.has_all(first..first.saturating_add(blocks))).then_some(Damage::Dropped);
            }
            Body::Chunks { blocks: expected } => {
                blocks = Some(self.chunks_of(ino).await?.0).filter(|found| *found != expected);
                damage = blocks.map(|_| Damage::Unmapped);
            }
        }
        let mut xattr_names = 0;
        if inode.xattr_names > 0 {
            let keys = XATTRS.scan_under(self.meta, ino).surviving().all_keys().await?;
            xattr_names = keys.iter().map(|(_, name)| name.len() as u32 + 1).sum();
        }
        let Some(damage) = damage.or((xattr_names != inode.xattr_names).then_some(Damage::Dropped)) else {
            return Ok(true);
        };
        let Some(node) = self.inode(ino).await? else { return Ok(true) };
        let Some(mut batch) = self.meta.begin_at(version) else { return Ok(false) };
        node.update(&mut batch, |inode| {
            (inode.xattr_names, inode.has_lost_holes) = (xattr_names, inode.has_lost_holes || blocks.is_some())
        });
        self.files.damage.record(&mut batch, ino, damage);
        Ok(true)
    }

    /// Sets an inode's counts from the listings. Returns whether it should have a name, and has none.
    fn recount(&self, node: &Node) -> bool {
        let mut batch = self.meta.begin();
        let old = node.read(Inode::clone);
        let is_steady = |started: Time| (old.changed.seconds, old.changed.nanos) < (started.seconds, started.nanos);
        if !self.started.is_none_or(is_steady) {
            return false;
        }
        let before = |ino| self.named.partition_point(|named| *named < ino);
        let names = (before(Ino(node.ino.0.saturating_add(1))) - before(node.ino)) as u32;
        let (mut new, contents) = (old.clone(), self.directories.get(&node.ino).copied().unwrap_or_default());
        if names == 0 && old.links == 0 && contents.entries == 0 {
            ORPHANS.put(&mut batch, node.ino, &());
            return false;
        }
        new.links = names.max(1);
        if old.kind == Kind::Directory {
            (new.links, new.size) = (contents.directories.saturating_add(2), contents.entries);
            new.last_position = old.last_position.max(contents.last_position);
        }
        if new != old {
            ORPHANS.delete(&mut batch, node.ino);
            node.update(&mut batch, |inode| *inode = new);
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
            None => self.files.nodes.get(Ino::ROOT).await?,
        };
        let mut name = format!("lost+found.{ino}");
        while NAMES.get_surviving(self.meta, (parent.ino, name.as_bytes().into())).await?.is_some() {
            name.push('~');
        }
        let Some(mut batch) = self.meta.begin_at(version) else { return Ok(false) };
        parent.attach(&mut batch, name.as_bytes(), &node, None, Time::now());
        if kind != Kind::Directory {
            self.files.damage.record(&mut batch, ino, Damage::Dropped);
        }
        Ok(true)
    }
}
