//! Everyday programs. Each time includes the flush of what the program left dirty.

use crate::rig::Rig;
use crate::rig::command::{Run, bash};
use crate::rig::data::bytes;
use crate::scaled;
use crate::systems::System;
use crate::table::figure;
use std::fs;
use std::path::{Path, PathBuf};

const TREE_FILES: usize = 4000;

/// Two scripts, and how many `unit`s the timed one gets through. They find a source tree at `$0` and that amount in `$1`.
struct Workload {
    name: &'static str,
    prepare: &'static str,
    timed: &'static str,
    amount: usize,
    unit: &'static str,
}

const WORKLOADS: &[Workload] = &[
    Workload {
        name: "big-copy",
        prepare: "head -c $1M /dev/zero | tr '\\0' x > big; sync big",
        timed: "cp --reflink=never big copy; sync copy",
        amount: 512,
        unit: "MiB/s",
    },
    Workload { name: "untar", prepare: "", timed: "tar -xf $0.tar", amount: TREE_FILES, unit: "files/s" },
    Workload { name: "delete", prepare: "cp -r $0 tree", timed: "rm -r tree", amount: TREE_FILES, unit: "files/s" },
    Workload {
        name: "rsync-unchanged",
        prepare: "rsync -a $0/ tree",
        timed: "rsync -a $0/ tree",
        amount: TREE_FILES,
        unit: "files/s",
    },
    Workload {
        name: "git",
        prepare: "tar -xf $0.tar; git init -q; git config user.name bench; git config user.email bench@localhost",
        timed: "git add .; git commit -qm all; git status --short",
        amount: TREE_FILES,
        unit: "files/s",
    },
    Workload {
        name: "sqlite",
        prepare: "sqlite3 db 'create table t(b)'",
        timed: "printf 'insert into t values(randomblob(%d));' $(seq $1) | sqlite3 db",
        amount: 300,
        unit: "commits/s",
    },
    Workload {
        name: "cargo",
        prepare: "cargo init -q --vcs none --name hello",
        timed: "for n in $(seq $1); do cargo build -q --offline --target-dir target$n; done",
        amount: 3,
        unit: "builds/s",
    },
    Workload {
        name: "create-and-fsync",
        prepare: "",
        timed: "fio --name=f --nrfiles=$1 --filesize=4k --rw=write --openfiles=1 --create_on_open=1 \
                --fallocate=none --fsync_on_close=1",
        amount: 1000,
        unit: "files/s",
    },
    Workload {
        name: "huge-directory",
        prepare: "",
        timed: "seq $1 | xargs touch; ls -l > /dev/null",
        amount: 20_000,
        unit: "files/s",
    },
];

/// Shaped like source code: a median of 3 KiB and a long tail. An archive of it lies beside it.
fn source_tree(rig: &Rig) -> PathBuf {
    let mut rng = fastrand::Rng::with_seed(1);
    for n in 0..scaled(TREE_FILES) {
        let len = 2f64.powf(5.5 + (0..3).map(|_| 4.0 * rng.f64()).sum::<f64>());
        fs::write(rig.dir(&format!("tree/{}", n / 50)).join(format!("{n}.c")), bytes(n as u64, len as usize)).unwrap();
    }
    bash(&rig.root, "tar -cf tree.tar tree").ok();
    rig.root.join("tree")
}

pub fn measure(rig: &Rig, system: &System) {
    let tree = source_tree(rig);
    for workload in WORKLOADS.iter().filter(|workload| crate::wanted(&format!("programs/{}", workload.name))) {
        let dir = system.path.join(workload.name);
        fs::create_dir(&dir).unwrap();
        figure(&format!("{}, {}", workload.name, workload.unit), rate(workload, system, &dir, &tree));
    }
}

fn rate(workload: &Workload, system: &System, dir: &Path, tree: &Path) -> f64 {
    let amount = scaled(workload.amount);
    let run = |script| bash(dir, script).arg(tree).arg(amount.to_string()).ok();
    run(workload.prepare);
    system.cool();
    let seconds = crate::seconds(|| {
        run(workload.timed);
        system.sync();
    });
    amount as f64 / seconds
}
