//! The filesystems under comparison, each on fresh loop disks.

use crate::rig::command::{Run, cmd};
use crate::rig::disk::{Disk, Kind, available, is_mounted};
use crate::rig::pool::Pool;
use crate::rig::{Rig, sleep, wait_until};
use rustix::fs::{Advice, fadvise};
use std::env;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

const DISK_MIB: usize = 4096;
/// MooseFS's master refuses chunkservers at a loopback address. This one exists only in the sandbox's network.
const MOOSEFS_HOST: &str = "192.0.2.1";

pub struct System {
    pub name: String,
    pub path: PathBuf,
    disks: Vec<Disk>,
    pool: Option<Pool>,
}

impl System {
    pub fn sync(&self) {
        for path in
            [&self.path].into_iter().chain(self.disks.iter().map(|disk| &disk.path)).filter(|path| is_mounted(path))
        {
            rustix::fs::syncfs(File::open(path).unwrap()).unwrap();
        }
    }

    /// Drops the disks' files from the page cache, where mergerfs and MooseFS would find them.
    pub fn cool(&self) {
        self.sync();
        self.disks.iter().for_each(|disk| uncache(&disk.path));
    }

    /// Also empties the caches that keelfs and btrfs keep of their metadata. MooseFS always has all of its own in memory.
    pub fn restart(&mut self) {
        if let Some(pool) = &mut self.pool {
            pool.remount("");
        } else if self.name == "btrfs" {
            cmd!("umount", self.path).ok();
            mount_btrfs(&self.disks, &self.path);
        }
        self.cool();
    }
}

fn uncache(path: &Path) {
    if let Ok(entries) = fs::read_dir(path) {
        entries.flatten().for_each(|entry| uncache(&entry.path()));
    } else if let Ok(file) = File::open(path) {
        fadvise(file, 0, None, Advice::DontNeed).unwrap();
    }
}

fn installed(program: &str) -> bool {
    env::split_paths(&env::var_os("PATH").unwrap()).any(|dir| dir.join(program).exists())
}

pub fn chosen() -> Vec<String> {
    if let Ok(names) = env::var("SYSTEMS") {
        return names.split(',').map(String::from).collect();
    }
    let moosefs = ["mfsmaster", "mfschunkserver", "mfsmount"].into_iter().all(installed);
    let mergerfs = installed("mergerfs");
    let systems =
        [("keelfs", true), ("ext4", true), ("mergerfs", mergerfs), ("mergerfs-cached", mergerfs), ("moosefs", moosefs)];
    systems.into_iter().filter(|system| system.1).map(|system| system.0.into()).collect()
}

pub fn chosen_for_snapshots() -> Vec<String> {
    let mut names = chosen();
    names.retain(|name| ["keelfs", "moosefs", "btrfs"].contains(&name.as_str()));
    names.extend((env::var("SYSTEMS").is_err() && installed("mkfs.btrfs")).then(|| "btrfs".into()));
    names
}

pub fn disks(rig: &Rig, kind: Kind) -> Vec<Disk> {
    rig.disks(4, kind, crate::scaled(DISK_MIB))
}

/// A pool with default settings, but for the number of copies.
pub fn keelfs(rig: &Rig, disks: &[Disk]) -> Pool {
    rig.pool_on(disks, &format!("--copies {}", crate::number("COPIES", 1)))
}

pub fn start(rig: &Rig, name: &str) -> System {
    let (disks, mut pool) = (disks(rig, Kind::Ext4), None);
    let path = match name {
        "keelfs" => pool.insert(keelfs(rig, &disks)).path.clone(),
        "ext4" => disks[0].path.clone(),
        "mergerfs" => mergerfs(rig, &disks, "off"),
        "mergerfs-cached" => mergerfs(rig, &disks, "auto-full"),
        "moosefs" => moosefs(rig, &disks),
        "btrfs" => btrfs(rig, &disks),
        _ => panic!("SYSTEMS takes keelfs, ext4, mergerfs, mergerfs-cached, moosefs and btrfs, not {name}"),
    };
    System { name: name.into(), path, disks, pool }
}

#[expect(clippy::zombie_processes, reason = "it runs until the sandbox ends")]
fn serve(mut daemon: Command) {
    daemon.daemon();
}

fn joined(disks: &[Disk], separator: &str) -> String {
    disks.iter().map(|disk| disk.path.to_str().unwrap()).collect::<Vec<_>>().join(separator)
}

/// With the options of its quick start. It suggests the page cache only for programs that need `mmap`.
fn mergerfs(rig: &Rig, disks: &[Disk], page_cache: &str) -> PathBuf {
    let options = format!("cache.files={page_cache},func.getattr=newest,category.create=pfrd,minfreespace=64M");
    let path = rig.dir("pool");
    serve(cmd!("mergerfs", "-f", "-o", options, joined(disks, ":"), path));
    wait_until("mergerfs is mounted", || is_mounted(&path));
    path
}

/// One copy of the data, striped over the bare devices.
fn btrfs(rig: &Rig, disks: &[Disk]) -> PathBuf {
    disks.iter().for_each(Disk::unmount);
    cmd!("mkfs.btrfs", "-qfK", "-m", "raid1", "-d", "raid0").args(disks.iter().map(|disk| &disk.device)).ok();
    let path = rig.dir("pool");
    mount_btrfs(disks, &path);
    path
}

fn mount_btrfs(disks: &[Disk], path: &Path) {
    let devices: String = disks.iter().map(|disk| format!(",device={}", disk.device.display())).collect();
    cmd!("mount", "-o", format!("noatime,nodiscard{devices}"), disks[0].device, path).ok();
}

/// A master, a client and one chunkserver, which makes one copy.
fn moosefs(rig: &Rig, disks: &[Disk]) -> PathBuf {
    cmd!("ip", "address", "add", MOOSEFS_HOST, "dev", "lo").ok();
    cmd!("ip", "link", "set", "lo", "up").ok();
    let (path, home) = (rig.dir("pool"), rig.dir("moosefs"));
    fs::write(home.join("metadata.mfs"), "MFSM NEW").unwrap();
    fs::write(home.join("exports"), "* / rw,alldirs,admin,maproot=0:0\n").unwrap();
    fs::write(home.join("disks"), joined(disks, "\n") + "\n").unwrap();
    let settings = format!(
        "WORKING_USER = root\nWORKING_GROUP = root\nDATA_PATH = {0}\nEXPORTS_FILENAME = {0}/exports\n\
         HDD_CONF_FILENAME = {0}/disks\nHDD_TEST_SPEED = 0\nMASTER_HOST = {MOOSEFS_HOST}\n",
        home.display()
    );
    fs::write(home.join("settings"), settings).unwrap();
    for program in ["mfsmaster", "mfschunkserver"] {
        serve(cmd!(program, "-f", "-c", home.join("settings")));
        sleep(1.0);
    }
    serve(cmd!("mfsmount", path, "-f", "-H", MOOSEFS_HOST));
    wait_until("MooseFS has its disks", || is_mounted(&path) && available(&path) > (2 * DISK_MIB as u64) << 20);
    cmd!("mfssettrashtime", "0", path).ok();
    path
}
