//! Cuts the kernel's connection to a daemon that has been killed, but cannot exit.
//!
//! A thread that waits for a hung disk, or for the pool's own pages, keeps `/dev/fuse` open after a kill. Every use of
//! the pool, and with it the host's `sync`, would then wait for an answer that never comes.

use crate::io::spawn_apart;
use rustix::fs::{Mode, OFlags, openat};
use rustix::mount::{FsMountFlags, FsOpenFlags, MountAttrFlags, fsconfig_create, fsmount, fsopen};
use std::fs::File;
use std::io;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

/// Starts a process that waits for the end of a pipe. Only a thread that can always be killed has the other end.
pub fn start(device: (u32, u32)) -> io::Result<()> {
    let (report, outcome) = crossbeam_channel::bounded(1);
    spawn_apart("guard", move || {
        let guard = abort_file(device).and_then(|abort| {
            let mut shell = Command::new("/bin/sh");
            shell.args(["-c", "read -r end; echo abort", "keelfs-guard"]).process_group(0);
            shell.stdin(Stdio::piped()).stdout(abort).stderr(Stdio::null()).spawn()
        });
        match guard {
            Ok(mut guard) => {
                let _pipe = guard.stdin.take();
                let _ = (report.send(Ok(())), guard.wait());
            }
            Err(error) => _ = report.send(Err(error)),
        }
    })?;
    outcome.recv().map_err(io::Error::other)?
}

/// Opened at the start, since a later mount may get the same connection number.
fn abort_file((major, minor): (u32, u32)) -> io::Result<File> {
    let name = format!("{}/abort", major << 20 | minor);
    // Root does not depend on the host's mount of the control filesystem, nor keep it busy.
    let privately = || {
        let control = fsopen("fusectl", FsOpenFlags::FSOPEN_CLOEXEC)?;
        fsconfig_create(&control)?;
        let control = fsmount(&control, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::empty())?;
        openat(control, &name, OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty())
    };
    privately()
        .map(File::from)
        .or_else(|_| File::options().write(true).open(format!("/sys/fs/fuse/connections/{name}")))
}
