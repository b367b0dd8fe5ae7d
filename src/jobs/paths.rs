//! Finding the paths of inodes, to name them to the operator.

use crate::disk::{Lane, Outcome, Pace};
use crate::ids::Ino;
use crate::io;
use crate::meta::LISTINGS;
use crate::pool::Pool;
use crate::report::Files;
use crate::text::Text;
use bytes::Bytes;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

/// An inode's directory, and its name there.
type Name = (Ino, Bytes);

/// A file that has no name, or whose name cannot be read, goes by its number.
pub async fn name_files(pool: &Pool, files: &[Ino]) -> Files {
    let named = &files[..files.len().min(Files::MOST_PATHS)];
    let mut names = BTreeMap::new();
    let _ = find_names(pool, named, &mut names).await;
    let mut paths: Vec<_> = named.iter().map(|ino| path(*ino, &names).unwrap_or_else(|| by_number(*ino))).collect();
    paths.sort();
    Files { count: files.len() as u64, paths }
}

async fn find_names(pool: &Pool, files: &[Ino], names: &mut BTreeMap<Ino, Name>) -> Outcome {
    let mut wanted = files.to_vec();
    while !wanted.is_empty() {
        let mut unnamed = BTreeSet::new();
        while let Some(ino) = wanted.pop() {
            if ino == Ino::ROOT || names.contains_key(&ino) {
                continue;
            }
            if ino == Ino::SNAPSHOTS {
                names.insert(ino, (Ino::ROOT, pool.files.tree.snapshot_folder().await?.into()));
                continue;
            }
            let Ok(node) = pool.files.nodes.get(ino).await else { continue };
            let (parent, position, links) = node.read(|inode| (inode.parent, inode.position, inode.links));
            match pool.files.tree.listings(parent, position.saturating_sub(1), 1).await?.pop() {
                Some((_, listing)) if listing.ino == ino => {
                    names.insert(ino, (parent, listing.name));
                    wanted.push(parent);
                }
                _ if links > 0 && ino.snapshot().is_none() => drop(unnamed.insert(ino)),
                _ => {}
            }
        }
        // An inode remembers only its latest name. Where that is gone and others remain, they must be searched for.
        let mut listings = LISTINGS.scan(&pool.meta).in_lane(Lane::Background(Pace::Unyielding));
        while !unnamed.is_empty()
            && let Some(((parent, _), listing)) = listings.next().await?
        {
            if unnamed.remove(&listing.ino) {
                names.insert(listing.ino, (parent, listing.name));
                wanted.push(parent);
            }
        }
    }
    Ok(())
}

/// Like [`name_files`], but gives numbers if reading the names from the disks takes longer than `timeout`.
pub async fn name_files_within(pool: &Pool, files: &[Ino], timeout: Duration) -> Files {
    io::within(timeout, name_files(pool, files)).await.unwrap_or_else(|| Files {
        count: files.len() as u64,
        paths: files.iter().copied().take(Files::MOST_PATHS).map(by_number).collect(),
    })
}

fn by_number(ino: Ino) -> Text {
    format!("<inode {ino}>").into()
}

fn path(mut ino: Ino, names: &BTreeMap<Ino, Name>) -> Option<Text> {
    let mut parts = Vec::new();
    while ino != Ino::ROOT {
        let (parent, name) = names.get(&ino).filter(|_| parts.len() < 2 * names.len())?;
        parts.extend([&name[..], b"/"]);
        ino = *parent;
    }
    parts.reverse();
    Some(Text::from_bytes(&parts.concat()))
}
