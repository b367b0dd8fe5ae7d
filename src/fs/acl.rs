//! POSIX ACLs, as the kernel passes them in extended attributes. It checks access; keeping the mode in step is ours.

use super::Result;
use crate::meta::Inode;
use rustix::io::Errno;

pub const ACCESS: &[u8] = b"system.posix_acl_access";
pub const DEFAULT: &[u8] = b"system.posix_acl_default";

const VERSION: [u8; 4] = 2u32.to_le_bytes();
const OWNER: u8 = 0x01;
const NAMED_USER: u8 = 0x02;
const GROUP: u8 = 0x04;
const NAMED_GROUP: u8 = 0x08;
const MASK: u8 = 0x10;
const OTHER: u8 = 0x20;

/// Calls `visit` with the rights of the three entries that the mode mirrors, and the shift of each within the mode.
/// Returns whether the ACL says more than a mode can.
fn visit_classes(acl: &mut [u8], mut visit: impl FnMut(&mut u8, u16)) -> Result<bool> {
    let Some((&mut VERSION, entries)) = acl.split_first_chunk_mut() else { return Err(Errno::INVAL) };
    let (entries, []) = entries.as_chunks_mut::<8>() else { return Err(Errno::INVAL) };
    let has_mask = entries.iter().any(|entry| entry[0] == MASK);
    for (tag, shift) in [(OWNER, 6), (if has_mask { MASK } else { GROUP }, 3), (OTHER, 0)] {
        visit(&mut entries.iter_mut().find(|entry| entry[0] == tag).ok_or(Errno::INVAL)?[2], shift);
    }
    Ok(entries.len() > 3)
}

fn set_bits(permissions: &mut u16, rights: u8, shift: u16) {
    *permissions = *permissions & !(7 << shift) | u16::from(rights & 7) << shift;
}

/// Narrows a new inode's permissions by its directory's default ACL. Returns its own ACL, if it needs one.
pub fn inherit(default: &[u8], permissions: &mut u16) -> Result<Option<Vec<u8>>> {
    let mut acl = default.to_vec();
    let is_extended = visit_classes(&mut acl, |rights, shift| {
        *rights &= (*permissions >> shift) as u8 & 7;
        set_bits(permissions, *rights, shift);
    })?;
    Ok(is_extended.then_some(acl))
}

/// Sets permissions from an ACL. Returns whether the ACL must be kept too.
pub fn to_permissions(acl: &[u8], permissions: &mut u16) -> Result<bool> {
    visit_classes(&mut acl.to_vec(), |rights, shift| set_bits(permissions, *rights, shift))
}

pub fn with_permissions(acl: &[u8], permissions: u16) -> Result<Vec<u8>> {
    let mut acl = acl.to_vec();
    visit_classes(&mut acl, |rights, shift| *rights = (permissions >> shift) as u8 & 7)?;
    Ok(acl)
}

/// The kernel's own check, for a question that does not come through it.
pub fn lets_read(inode: &Inode, acl: Option<&[u8]>, uid: u32, groups: &[u32]) -> bool {
    const READ: u8 = 4;
    // With an ACL, the group's bits are its mask.
    let [owner, mask, other] = [6, 3, 0].map(|shift| (inode.permissions >> shift) as u8 & READ != 0);
    let plain = [[GROUP, 0, READ, 0, 0, 0, 0, 0]];
    let entries = acl.and_then(|acl| acl.get(VERSION.len()..)).map_or(&plain[..], |entries| entries.as_chunks().0);
    let id = |entry: &[u8; 8]| u32::from_le_bytes([entry[4], entry[5], entry[6], entry[7]]);
    let as_user = entries.iter().find(|entry| entry[0] == NAMED_USER && id(entry) == uid);
    let as_member = entries.iter().filter(|entry| match entry[0] {
        GROUP => groups.contains(&inode.gid),
        tag => tag == NAMED_GROUP && groups.contains(&id(entry)),
    });
    let granted = as_user.map(|entry| entry[2] & READ).or(as_member.map(|entry| entry[2] & READ).max());
    if uid == inode.uid { owner } else { granted.map_or(other, |granted| granted != 0 && mask) }
}
