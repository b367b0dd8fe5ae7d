//! Other mount namespaces, such as containers', that keep a pool alive after it is unmounted here.

use super::mounts::{Mount, Table};
use crate::fuse::process_ids;
use crate::text::Text;
use std::collections::BTreeSet;
use std::{fmt, fs};

/// A mount of a pool in another namespace, and a process there.
#[derive(Debug)]
pub struct Holder {
    pid: u32,
    program: Text,
    pub mount: Mount,
}

impl fmt::Display for Holder {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let (Holder { pid, program, mount }, place) = (self, self.mount.name());
        write!(out, "process {pid} ({program}) has the pool {} mounted in another mount namespace; ", mount.source)?;
        write!(out, "stop that process or its container, or run `nsenter -t {pid} -m umount {place}`")
    }
}

/// One process of each other namespace, with its table.
fn other_tables(ours: &Table) -> Vec<(u32, Table)> {
    let mut seen = BTreeSet::from_iter(fs::read_link("/proc/self/ns/mnt"));
    // Only root can tell the namespaces of other users' processes apart without reading their tables.
    let pids =
        process_ids().filter(|pid| fs::read_link(format!("/proc/{pid}/ns/mnt")).map_or(true, |id| seen.insert(id)));
    pids.filter_map(|pid| Some((pid, Table::of(pid)?))).filter(|(_, table)| !table.overlaps(ours)).collect()
}

fn holder(pid: u32, mount: &Mount) -> Holder {
    let program = Text::from_bytes(fs::read(format!("/proc/{pid}/comm")).unwrap_or_default().trim_ascii_end());
    Holder { pid, program, mount: mount.clone() }
}

/// A mount of `device` that would outlast unmounting it here.
pub fn lasting(ours: &Table, device: &str) -> Option<Holder> {
    let others = other_tables(ours);
    let (index, mount) = first_lasting(ours, &others.iter().map(|(_, table)| table).collect::<Vec<_>>(), device)?;
    Some(holder(others[index].0, mount))
}

/// Mounts of the pools that are not mounted here.
pub fn mounted_only_elsewhere(ours: &Table) -> Vec<Holder> {
    let mut devices = BTreeSet::from_iter(ours.pools().map(|mount| mount.device.clone()));
    let others = other_tables(ours);
    let mounts = others.iter().flat_map(|(pid, table)| table.pools().map(move |mount| (*pid, mount)));
    mounts.filter(|(_, mount)| devices.insert(mount.device.clone())).map(|(pid, mount)| holder(pid, mount)).collect()
}

/// An unmount is repeated under every peer and slave of the mount's parent, as in a systemd service's sandbox.
fn first_lasting<'a>(ours: &Table, others: &[&'a Table], device: &str) -> Option<(usize, &'a Mount)> {
    let here = ours.pools().filter(|mount| mount.device == device);
    let mut reached: BTreeSet<u32> = here.filter_map(|mount| ours.parent_of(mount)?.peers).collect();
    let mut left: Vec<_> =
        others.iter().enumerate().flat_map(|(n, table)| table.pools().map(move |mount| (n, mount))).collect();
    left.retain(|(_, mount)| mount.device == device);
    loop {
        let before = left.len();
        left.retain(|(n, mount)| {
            let Some(parent) = others[*n].parent_of(mount) else { return true };
            let follows = [parent.peers, parent.master].iter().flatten().any(|group| reached.contains(group));
            reached.extend(parent.peers.filter(|_| follows));
            !follows
        });
        if left.len() == before {
            return left.first().copied();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_mounts_that_an_unmount_does_not_reach_hold_a_pool() {
        let table = |sharing: &str| {
            let text =
                format!("1 0 8:1 / / rw {sharing} - ext4 /dev/sda1 rw\n2 1 7:0 / /pool rw - fuseblk.keelfs /d1 rw\n");
            Table::parse(text.replace("  ", " ").as_bytes())
        };
        let [ours, peer, slave, slave_of_slave, private] =
            ["shared:1", "shared:1", "shared:2 master:1", "master:2", ""].map(table);
        let lasting = |others: &[&Table], device| first_lasting(&ours, others, device).map(|(index, _)| index);
        assert_eq!(lasting(&[&slave_of_slave, &peer, &slave], "7:0"), None);
        assert_eq!(lasting(&[&slave, &private], "7:0"), Some(1));
        assert_eq!(lasting(&[&private], "7:1"), None);
    }
}
