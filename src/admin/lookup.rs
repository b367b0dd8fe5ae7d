//! Finding what several commands start from.

use super::Error;
use crate::disk::{self, Member, Members, Outcome};
use crate::ids::Ino;
use crate::pool::Pool;
use crate::text::Text;

/// The member at a path: as recorded, or by its label if the disk is there under another name.
pub async fn member_at(members: &Members, path: &Text) -> Result<Member, Error> {
    let roster = members.roster();
    // A dead disk and its successor may have had the same path. The older is the one that needs commands.
    if let Some(member) = roster.members.iter().find(|member| member.path.to_path() == path.to_path()) {
        return Ok(member.clone());
    }
    let found = disk::probe(&members.shared, &members.host, &path.to_path()).await.ok();
    let member =
        roster.members.iter().find(|member| found.as_ref().is_some_and(|found| found.label.disk == member.uuid));
    member.cloned().ok_or_else(|| Error::NotMember(path.clone()))
}

/// The copies that the pool as a whole asks for.
pub async fn root_copies(pool: &Pool) -> Outcome<u8> {
    Ok(pool.files.nodes.get(Ino::ROOT).await?.read(|inode| inode.copies))
}
