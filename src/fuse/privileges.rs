//! Deciding whether a change costs a file its set-id bits. The kernel leaves that to us, and says too little about the caller.

use super::Credentials;
use crate::fs::{Fs, Result, SETGID, SETUID};
use crate::ids::Ino;

/// Comes before process `pid` changes a file. Returns whether it lacks the right to keep set-id bits.
///
/// Setgid without group-execute grants nothing, so it stays for members of the group. For others it is cleared here.
pub async fn before_change(fs: &Fs, ino: Ino, pid: u32) -> Result<bool> {
    let inode = fs.attributes(ino).await?.inode;
    if inode.permissions & (SETUID | SETGID) == 0 {
        return Ok(false);
    }
    let caller = Credentials::of(pid);
    if caller.as_ref().is_some_and(Credentials::may_keep_set_ids) {
        return Ok(false);
    }
    if inode.permissions & SETGID != 0 && !caller.is_some_and(|caller| caller.groups.contains(&inode.gid)) {
        Box::pin(fs.clear_setgid(ino)).await?;
    }
    Ok(true)
}

/// A chown that names neither owner nor group arrives empty. Anyone may send one, so it counts only from those who
/// could have cleared the bits with chmod.
pub async fn may_clear(fs: &Fs, ino: Ino, pid: u32) -> Result<bool> {
    let owner = fs.attributes(ino).await?.inode.uid;
    Ok(Credentials::of(pid).is_some_and(|caller| [0, owner].contains(&caller.uid)))
}
