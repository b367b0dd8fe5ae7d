//! Puts a daemon in the background by running the program again, which needs no `fork`.
//!
//! The daemon's standard error is a pipe to the command that started it. The command passes on what comes through,
//! until a zero byte says that the pool serves, or the end of the pipe says that the daemon gave up.

use super::Error;
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::RawFd;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode, Stdio};

const READY: u8 = 0;

/// Runs this program with `arguments`. Succeeds once it calls [`release_caller`], or else ends as it did.
pub fn launch(arguments: &[OsString]) -> Result<ExitCode, Error> {
    let start = || {
        let (reader, writer) = io::pipe()?;
        let mut command = Command::new(std::env::current_exe()?);
        command.arg0("keelfs").args(arguments).stdin(Stdio::null()).stdout(Stdio::null()).stderr(writer);
        io::Result::Ok((command.spawn()?, reader))
    };
    let (mut daemon, reader) = start().map_err(Error::system("start the daemon"))?;
    let mut said = Vec::new();
    BufReader::new(reader).read_until(READY, &mut said).map_err(Error::system("hear from the daemon"))?;
    let serving = said.pop_if(|last| *last == READY).is_some();
    let _ = io::stderr().write_all(&said);
    if serving {
        return Ok(ExitCode::SUCCESS);
    }
    let status = daemon.wait().map_err(Error::system("wait for the daemon"))?;
    status.code().filter(|code| *code != 0).map(|code| ExitCode::from(code as u8)).ok_or(Error::DiedStarting(status))
}

/// Cuts a launched daemon off from the caller's terminal, signals and open files. It must have opened nothing yet.
pub fn leave_session() -> Result<(), Error> {
    let open = std::fs::read_dir("/proc/self/fd").map_err(Error::system("list inherited files"))?;
    let open: Vec<RawFd> = open.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok()).collect();
    for inherited in open.into_iter().filter(|fd| *fd > libc::STDERR_FILENO) {
        // One of them was the listing's own, and is closed already.
        let _ = nix::unistd::close(inherited);
    }
    rustix::process::setsid().map(drop).map_err(Error::system("start a session"))
}

/// Lets [`launch`] return.
pub fn release_caller() {
    // The caller may have been interrupted, and the pool serves all the same.
    let _ = io::stderr().write_all(&[READY]);
    if let Ok(null) = File::options().write(true).open("/dev/null") {
        let _ = rustix::stdio::dup2_stderr(null);
    }
}
