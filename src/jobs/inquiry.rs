//! Questions about where data is.

use super::{Error, Jobs};
use crate::disk::{self, FOLDER, FileName, Member};
use crate::ids::{DiskId, Ino};
use crate::io::BLOCK;
use crate::meta::{Body, Kind};
use crate::report::{ChunkLocation, Location, Loss};
use crate::text::Text;

impl Jobs {
    /// The member at a path: as recorded, or by its label if the disk is there under another name.
    pub(super) async fn member_at(&self, path: &Text) -> Result<Member, Error> {
        let (members, roster) = (&self.pool.members, self.pool.members.roster());
        // A dead disk and its successor may have had the same path. The older is the one that needs commands.
        if let Some(member) = roster.members.iter().find(|member| member.path.to_path() == path.to_path()) {
            return Ok(member.clone());
        }
        let found = disk::probe(&members.shared, &members.host, &path.to_path()).await.ok();
        let member =
            roster.members.iter().find(|member| found.as_ref().is_some_and(|found| found.label.disk == member.uuid));
        member.cloned().ok_or_else(|| Error::NotMember(path.clone()))
    }

    pub async fn if_lost(&self, disk: &Text) -> Result<Loss, Error> {
        let member = self.member_at(disk).await?;
        let _ = self.pool.sync_all().await;
        let lost = self.classes_only_on(&[member.id]);
        let bytes_lost = lost.iter().map(|(_, tally)| tally.bytes).sum();
        let held: u64 = self.classes_on(member.id).iter().map(|(_, tally)| tally.bytes).sum();
        Ok(Loss {
            chunks_lost: lost.iter().map(|(_, tally)| tally.chunks).sum(),
            bytes_lost,
            files: self.name_files(&self.files_only_on(&[member.id]).await?).await,
            bytes_to_repair: held.saturating_sub(bytes_lost),
            metadata_replicas_left: self.pool.meta.replicas().iter().filter(|(disk, _)| *disk != member.id).count()
                as u64,
            disk: member.path,
        })
    }

    pub async fn locate(&self, ino: Ino) -> Result<Location, Error> {
        let (pool, node) = (&self.pool, self.pool.node(ino).await?);
        if node.read(|inode| inode.kind) != Kind::File {
            return Err(Error::NotAFile);
        }
        if !pool.is_read_only() {
            // Recent writes have no place until then. A file that cannot be synced is still somewhere.
            let _ = (pool.pack_all().await, pool.sync(&node, true).await);
        }
        let inode = node.attributes().inode;
        let path_of = |disk: DiskId| pool.members.disk(disk).path();
        let mut chunks = Vec::new();
        for (key, record) in pool.chunks_of(&node).await? {
            let (index, bytes) = match inode.body {
                Body::Packed { len, .. } => (0, len.into()),
                _ => (key.index, u64::from(record.occupied()) * BLOCK as u64),
            };
            let file = |&(disk, serial)| {
                Text::from_path(path_of(disk).to_path().join(FOLDER).join(FileName { key, serial }.path()))
            };
            let (disks, files) = record.copies.iter().map(|copy| (path_of(copy.0), file(copy))).unzip();
            chunks.push(ChunkLocation { index, offset: index * pool.geometry.chunk_size(), bytes, disks, files });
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
