//! The kernel's table of mounts, which can be read however stuck a mount is.

use super::Error;
use super::timeout::unless_hung;
use crate::fuse::Flags;
use crate::text::Text;
use rustix::io::Errno;
use rustix::process::{Gid, Uid, geteuid};
use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

/// One line of `/proc/self/mountinfo`.
#[derive(Clone, Debug, PartialEq)]
pub struct Mount {
    id: u32,
    parent: u32,
    /// The group of mounts with which it shares mounting and unmounting below it, and the one that it only follows.
    pub peers: Option<u32>,
    pub master: Option<u32>,
    pub source: Text,
    pub flags: Flags,
    /// `major:minor`, which bind mounts of one filesystem share.
    pub device: String,
    pub mountpoint: PathBuf,
    /// False for a bind mount of a subdirectory.
    pub shows_root: bool,
    is_pool: bool,
    is_on_block_device: bool,
    /// The user and group that made a FUSE mount.
    pub owner: u32,
    group: u32,
}

/// Every mount that this process can see, oldest first.
pub(super) struct Table(Vec<Mount>);

/// Makes `path` absolute and free of links. Where it names a mountpoint, that filesystem is asked nothing.
pub fn resolve(path: &Path) -> Result<PathBuf, Error> {
    // A trailing slash or dot would make realpath(3) look inside the directory.
    std::path::absolute(path)
        .and_then(|absolute| absolute.components().collect::<PathBuf>().canonicalize())
        .map_err(Error::reaching(path))
}

impl Table {
    pub fn read() -> Result<Table, Error> {
        let text = std::fs::read("/proc/self/mountinfo").map_err(Error::system("read /proc/self/mountinfo"))?;
        Ok(Table::parse(&text))
    }

    /// The table that another process sees.
    pub fn of(pid: u32) -> Option<Table> {
        std::fs::read(format!("/proc/{pid}/mountinfo")).ok().map(|text| Table::parse(&text))
    }

    pub fn parse(text: &[u8]) -> Table {
        Table(text.split(|byte| *byte == b'\n').filter_map(Mount::parse).collect())
    }

    /// The pool that a resolved path lies in.
    pub fn pool_holding(&self, path: &Path) -> Option<&Mount> {
        let above = self.0.iter().filter(|mount| path.starts_with(&mount.mountpoint));
        // Of equals this picks the last, which covers the others.
        above.max_by_key(|mount| mount.mountpoint.as_os_str().len()).filter(|mount| mount.is_pool)
    }

    /// The pool that is uppermost on a resolved mountpoint.
    pub fn pool_at(&self, mountpoint: &Path) -> Option<&Mount> {
        self.pool_holding(mountpoint).filter(|mount| mount.mountpoint == mountpoint)
    }

    pub fn on_block_devices(self) -> Vec<PathBuf> {
        self.0.into_iter().filter(|mount| mount.is_on_block_device).map(|mount| mount.mountpoint).collect()
    }

    pub fn pools(&self) -> impl Iterator<Item = &Mount> {
        self.0.iter().filter(|mount| mount.is_pool)
    }

    pub fn parent_of(&self, mount: &Mount) -> Option<&Mount> {
        self.0.iter().find(|parent| parent.id == mount.parent)
    }

    /// Whether both show one namespace, since no mount is in two.
    pub fn overlaps(&self, other: &Table) -> bool {
        self.0.first().is_some_and(|first| other.0.iter().any(|mount| mount.id == first.id))
    }

    pub fn newest_of(&self, device: &str) -> Option<&Mount> {
        self.0.iter().rfind(|mount| mount.is_pool && mount.device == device)
    }
}

impl Mount {
    fn parse(line: &[u8]) -> Option<Mount> {
        let fields: Vec<&[u8]> = line.split(|byte| *byte == b' ').collect();
        let [id, parent, device, root, mountpoint, flags, ref sharing @ .., b"-", kind, source, options] = fields[..]
        else {
            return None;
        };
        let [id, parent, flags, options] = [id, parent, flags, options].map(String::from_utf8_lossy);
        let number = |key| options.split(',').find_map(|option| option.strip_prefix(key)?.parse().ok()).unwrap_or(0);
        let group = |key| sharing.iter().find_map(|tag| str::from_utf8(tag).ok()?.strip_prefix(key)?.parse().ok());
        Some(Mount {
            id: id.parse().ok()?,
            parent: parent.parse().ok()?,
            peers: group("shared:"),
            master: group("master:"),
            source: Text::from_path(unescape(source)),
            flags: Flags::shown(flags.split(',').chain(options.split(','))),
            device: String::from_utf8_lossy(device).into(),
            mountpoint: unescape(mountpoint),
            shows_root: root == b"/",
            is_pool: matches!(kind, b"fuse.keelfs" | b"fuseblk.keelfs"),
            is_on_block_device: source.starts_with(b"/dev/") && !kind.starts_with(b"fuse"),
            owner: number("user_id="),
            group: number("group_id="),
        })
    }

    pub fn device_numbers(&self) -> Option<(u32, u32)> {
        let (major, minor) = self.device.split_once(':')?;
        major.parse().ok().zip(minor.parse().ok())
    }

    pub fn name(&self) -> Text {
        Text::from_path(&self.mountpoint)
    }

    /// Whether the kernel has lost the daemon. A mount that is merely stuck is not dead.
    pub(super) fn is_dead(&self) -> bool {
        let Mount { mountpoint, owner, group, .. } = self.clone();
        let probe = unless_hung(move || {
            // FUSE makes up an answer for anyone but the owner, even root. Only this thread changes its identity.
            if geteuid().is_root() && owner != 0 {
                let (owner, group) = (Uid::from_raw(owner), Gid::from_raw(group));
                rustix::thread::set_thread_res_gid(group, group, group)?;
                rustix::thread::set_thread_res_uid(owner, owner, owner)?;
            }
            rustix::fs::statfs(&mountpoint).map(drop)
        });
        matches!(probe, Some(Err(Errno::NOTCONN | Errno::CONNABORTED)))
    }
}

/// The kernel writes blanks and backslashes as three octal digits.
fn unescape(field: &[u8]) -> PathBuf {
    let (mut rest, mut bytes) = (field, Vec::new());
    while let [first, tail @ ..] = rest {
        let (byte, tail) = match rest {
            [b'\\', high @ b'0'..=b'3', middle @ b'0'..=b'7', low @ b'0'..=b'7', tail @ ..] => {
                ((high - b'0') * 64 + (middle - b'0') * 8 + (low - b'0'), tail)
            }
            _ => (*first, tail),
        };
        bytes.push(byte);
        rest = tail;
    }
    OsString::from_vec(bytes).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    const TABLE: &[u8] = b"\
        20 1 8:1 / / rw shared:1 - ext4 /dev/sda1 rw\n\
        30 20 0:50 / /my\\040pool\xff rw,nosuid shared:7 master:2 - fuse.keelfs /d1:/d2 rw,user_id=1000,group_id=100\n\
        31 20 0:51 / /pool rw - fuse.keelfs /d3 rw,user_id=0,group_id=0\n\
        32 31 0:52 / /pool/tmp rw - tmpfs  rw\n\
        33 20 0:51 /photos /srv rw - fuse.keelfs /d3 rw,user_id=0,group_id=0\n\
        34 20 0:53 / /covered rw - fuse.keelfs /d4 rw,user_id=0,group_id=0\n\
        35 34 0:54 / /covered rw - tmpfs tmpfs rw\n";

    #[test]
    fn odd_mountpoints_and_their_owners_are_read() {
        let table = Table::parse(TABLE);
        let mount = table.pool_at(&Text::from_bytes(b"/my pool\xff").to_path()).unwrap();
        assert_eq!((mount.device.as_str(), mount.owner, mount.group), ("0:50", 1000, 100));
    }

    #[test]
    fn a_path_belongs_to_the_nearest_and_uppermost_mount() {
        let table = Table::parse(TABLE);
        let device = |path: &str| table.pool_holding(path.as_ref()).map(|mount| mount.device.as_str());
        assert_eq!(device("/pool/a/b"), Some("0:51"));
        assert_eq!([device("/pool2"), device("/pool/tmp/a"), device("/covered")], [None; 3]);
        assert_eq!(table.pool_at("/pool/a".as_ref()), None);
        assert!(!table.newest_of("0:51").unwrap().shows_root);
    }
}
