//! `status --if-lost` and `locate`: questions about where data is.

use super::Error;
use super::lookup::member_at;
use crate::disk::{FOLDER, FileName};
use crate::file::FileChunk;
use crate::ids::{DiskId, Ino};
use crate::io::BLOCK;
use crate::jobs::{holdings, paths};
use crate::meta::{Body, Kind};
use crate::pool::Pool;
use crate::report::{ChunkLocation, Location, Loss};
use crate::text::Text;
use std::sync::Arc;

pub struct Inquiry {
    pool: Arc<Pool>,
}

impl Inquiry {
    pub(super) fn new(pool: Arc<Pool>) -> Inquiry {
        Inquiry { pool }
    }

    pub async fn if_lost(&self, disk: &Text) -> Result<Loss, Error> {
        let member = member_at(&self.pool.members, disk).await?;
        let _ = self.pool.files.publisher.sync_all().await;
        let lost = holdings::classes_only_on(&self.pool, &[member.id]);
        let bytes_lost = lost.iter().map(|(_, tally)| tally.bytes).sum();
        let held: u64 = holdings::classes_on(&self.pool, member.id).iter().map(|(_, tally)| tally.bytes).sum();
        Ok(Loss {
            chunks_lost: lost.iter().map(|(_, tally)| tally.chunks).sum(),
            bytes_lost,
            files: paths::name_files(&self.pool, &holdings::files_only_on(&self.pool, &[member.id]).await?).await,
            bytes_to_repair: held.saturating_sub(bytes_lost),
            metadata_replicas_left: self.pool.meta.replicas().iter().filter(|(disk, _)| *disk != member.id).count()
                as u64,
            disk: member.path,
        })
    }

    pub async fn locate(&self, ino: Ino) -> Result<Location, Error> {
        let (pool, node) = (&self.pool, self.pool.files.nodes.get(ino).await?);
        if node.read(|inode| inode.kind) != Kind::File {
            return Err(Error::NotAFile);
        }
        if !pool.is_read_only() {
            // Recent writes are on no disk until they are synced. If that fails, the older data is still reported.
            let _ = (pool.files.packer.pack_all().await, pool.files.publisher.sync(&node, true).await);
        }
        let inode = node.attributes().inode;
        let path_of = |disk: DiskId| pool.members.disk(disk).path();
        let mut chunks = Vec::new();
        for FileChunk { slot: index, key, record, blocks } in pool.files.map.chunks_of(&node).await? {
            let bytes = match inode.body {
                Body::Packed { len, .. } => len.into(),
                _ => u64::from(blocks.count()) * BLOCK as u64,
            };
            let shared = record.references > Some(1);
            let file = |&(disk, serial)| {
                Text::from_path(path_of(disk).to_path().join(FOLDER).join(FileName { key, serial }.path()))
            };
            let (disks, files) = record.copies.iter().map(|copy| (path_of(copy.0), file(copy))).unzip();
            chunks.push(ChunkLocation {
                index,
                offset: index * pool.geometry.chunk_size(),
                bytes,
                shared,
                disks,
                files,
            });
        }
        if let Body::Inline { len } = inode.body {
            let disks = pool.meta.replicas().into_iter().map(|(disk, _)| path_of(disk)).collect();
            chunks.push(ChunkLocation { bytes: len.into(), disks, ..ChunkLocation::default() });
        }
        let (in_metadata, packed) =
            (matches!(inode.body, Body::Inline { .. }), matches!(inode.body, Body::Packed { .. }));
        Ok(Location { ino, size: inode.size, copies: inode.copies, in_metadata, packed, chunks })
    }
}
