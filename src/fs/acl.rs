//! POSIX ACLs, as the kernel passes them in extended attributes. It checks access; keeping the mode in step is ours.

use super::Result;
use rustix::io::Errno;

pub const ACCESS: &[u8] = b"system.posix_acl_access";
pub const DEFAULT: &[u8] = b"system.posix_acl_default";

const VERSION: [u8; 4] = 2u32.to_le_bytes();
const OWNER: u8 = 0x01;
const GROUP: u8 = 0x04;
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
