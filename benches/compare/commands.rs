//! How long keelfs's own commands take, on many files and on much data.

use crate::rig::Rig;
use crate::rig::command::{Run, bash};
use crate::rig::disk::Kind;
use crate::rig::pool::Pool;
use crate::table::figure;
use crate::{fio, scaled, seconds, systems};
use std::fs;
use std::path::Path;
use std::thread;

const PROBE_FILES: usize = 5000;
/// Threads that make the files of a large pool.
const FILLERS: usize = 4;
const DATA_MIB: usize = 1024;

pub fn for_each_file(dir: &Path, files: usize, act: impl Fn(&Path)) {
    for n in 0..files {
        let folder = dir.join((n / 1000).to_string());
        if n % 1000 == 0 {
            fs::create_dir_all(&folder).unwrap();
        }
        act(&folder.join(n.to_string()));
    }
}

fn create(path: &Path) {
    fs::write(path, [1; 100]).unwrap();
}

fn peak_memory_mib(pool: &Pool) -> f64 {
    let status = fs::read_to_string(pool.process().join("status")).unwrap();
    let kib = status.split_whitespace().skip_while(|word| *word != "VmHWM:").nth(1);
    kib.unwrap().parse::<f64>().unwrap() / 1024.0
}

fn time_mount_after_kill(pool: &mut Pool) {
    pool.kill();
    figure("mount after kill -9, ms", 1e3 * seconds(|| pool.mount("")));
}

pub fn measure_at_scale(rig: &Rig, files: usize) {
    // Room for the metadata, which is all that tiny files take.
    let disks = rig.disks(3, Kind::Ext4, 1024 + files / 500);
    let mut pool = systems::keelfs(rig, &disks);
    let fill = |part: usize| for_each_file(&pool.join(&part.to_string()), files / FILLERS, create);
    thread::scope(|scope| (0..FILLERS).for_each(|part| _ = scope.spawn(move || fill(part))));
    figure("daemon's peak memory, MiB", peak_memory_mib(&pool));
    bash(&pool.path, "sync .").ok();
    time_mount_after_kill(&mut pool);
    pool.unmount();
    figure("mount, ms", 1e3 * seconds(|| pool.mount("")));
    figure("status, ms", 1e3 * seconds(|| pool.status()));

    let rate = |act: fn(&Path)| PROBE_FILES as f64 / seconds(|| for_each_file(&pool.join("probe"), PROBE_FILES, act));
    figure("create, files/s", rate(create));
    figure("read, files/s", rate(|path| drop(fs::read(path).unwrap())));
    figure("delete, files/s", rate(|path| fs::remove_file(path).unwrap()));
}

pub fn measure_on_data(rig: &Rig) {
    let disks = systems::disks(rig, Kind::Ext4);
    let mut pool = systems::keelfs(rig, &disks);
    fio::write_data(&pool.path, scaled(DATA_MIB));
    time_mount_after_kill(&mut pool);
    let rate = |name: &str, mut command: std::process::Command| {
        figure(&format!("{name}, MiB of files/s"), scaled(DATA_MIB) as f64 / seconds(|| command.ok()));
    };
    let mut cp = bash(&pool.path, "cp data clone");
    figure("cp, which clones, ms", 1e3 * seconds(|| cp.ok()));
    fs::remove_file(pool.join("clone")).unwrap();
    rate("scrub", pool.run("scrub"));
    pool.unmount();
    rate("check", pool.offline("check"));
    let mut extract = pool.offline("extract");
    let destination = rig.disk("destination", Kind::Ext4, scaled(3 * DATA_MIB));
    extract.arg(destination.path.join("extracted"));
    rate("extract", extract);
    let write_as_much = format!("dd if=/dev/zero of=zeros bs=1M count={} conv=fsync", scaled(DATA_MIB));
    rate("dd to the same destination, for comparison", bash(&destination.path, &write_as_much));
    let read_all = "find d?/.keelfs/chunks -type f | xargs -P4 -I{} dd if={} of=/dev/null bs=8M iflag=direct";
    rate("dd of the chunk files, for comparison", bash(&rig.root, read_all));
}
