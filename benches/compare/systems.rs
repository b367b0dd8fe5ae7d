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
    pub path: PathBuf,
    disks: Vec<Disk>,
}

impl System {
    pub fn sync(&self) {
        for path in [&self.path].into_iter().chain(self.disks.iter().map(|disk| &disk.path)) {
            rustix::fs::syncfs(File::open(path).unwrap()).unwrap();
        }
    }

    /// Drops the disks' files from the page cache, where mergerfs and MooseFS would find them.
    pub fn cool(&self) {
        self.sync();
        self.disks.iter().for_each(|disk| uncache(&disk.path));
    }
}

fn uncache(path: &Path) {
    if let Ok(entries) = fs::read_dir(path) {
        entries.flatten().for_each(|entry| uncache(&entry.path()));
    } else if let Ok(file) = File::open(path) {
        fadvise(file, 0, None, Advice::DontNeed).unwrap();
    }
}

pub fn chosen() -> Vec<String> {
    if let Ok(names) = env::var("SYSTEMS") {
        return names.split(',').map(String::from).collect();
    }
    let installed = |program| env::split_paths(&env::var_os("PATH").unwrap()).any(|dir| dir.join(program).exists());
    let moosefs = ["mfsmaster", "mfschunkserver", "mfsmount"].into_iter().all(installed);
    let mergerfs = installed("mergerfs");
    let systems =
        [("keelfs", true), ("ext4", true), ("mergerfs", mergerfs), ("mergerfs-cached", mergerfs), ("moosefs", moosefs)];
    systems.into_iter().filter(|system| system.1).map(|system| system.0.into()).collect()
}

pub fn disks(rig: &Rig, kind: Kind) -> Vec<Disk> {
    rig.disks(4, kind, crate::scaled(DISK_MIB))
}

/// A pool with default settings, but for the number of copies.
pub fn keelfs(rig: &Rig, disks: &[Disk]) -> Pool {
    rig.pool_on(disks, &format!("--copies {}", crate::number("COPIES", 1)))
}

pub fn start(rig: &Rig, name: &str) -> System {
    let disks = disks(rig, Kind::Ext4);
    let path = match name {
        "keelfs" => keelfs(rig, &disks).path,
        "ext4" => disks[0].path.clone(),
        "mergerfs" => mergerfs(rig, &disks, "off"),
        "mergerfs-cached" => mergerfs(rig, &disks, "auto-full"),
        "moosefs" => moosefs(rig, &disks),
        _ => panic!("SYSTEMS takes keelfs, ext4, mergerfs, mergerfs-cached and moosefs, not {name}"),
    };
    System { path, disks }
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
