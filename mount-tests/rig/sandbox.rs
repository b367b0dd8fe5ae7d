//! Runs this program again in mount, process and network namespaces of its own.
//!
//! However that run ends, the kernel takes its processes, mounts and loop devices with it, so a daemon that hangs
//! costs one time limit and leaves nothing behind. Nor can one test's children inherit another's open files.

use super::command::{Run, cmd};
use super::{Rig, drive, holds_within};
use std::env;
use std::fs::{self, File, Permissions};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::process::{Command, Stdio};
use std::time::Duration;

const ROOT_VARIABLE: &str = "KEELFS_RIG_ROOT";
const TEST_LIMIT: Duration = Duration::from_secs(150);
const TRANSCRIPT_LINES: usize = 120;

/// Runs the calling test in a sandbox. Without root, a user namespace stands in.
pub fn with_fuse(body: impl FnOnce(&Rig)) {
    test(lacks_fuse, body);
}

/// The same, for a test that needs loop devices or other users.
pub fn with_root(body: impl FnOnce(&Rig)) {
    test(lacks_root, body);
}

fn test(lacks: fn() -> Option<&'static str>, body: impl FnOnce(&Rig)) {
    if let Some(rig) = inside() {
        return body(&rig);
    }
    let thread = std::thread::current();
    let name = thread.name().expect("the harness names each thread after its test");
    if let Some(need) = lacks() {
        assert!(env::var("CI").as_deref() != Ok("true"), "this test needs {need}, and CI may not skip");
        // Not `eprintln!`, which the harness hides when a test passes.
        return writeln!(std::io::stderr().lock(), "SKIPPED {name}: needs {need}").unwrap();
    }
    match run(&["--exact", name, "--nocapture"], TEST_LIMIT) {
        Ok(output) => assert!(output.contains("1 passed"), "the sandbox ran no test: {output}"),
        Err(transcript) => panic!("{transcript}"),
    }
}

fn lacks_fuse() -> Option<&'static str> {
    if File::options().read(true).write(true).open("/dev/fuse").is_err() {
        return Some("access to /dev/fuse");
    }
    let unshared = unshare().arg("true").stderr(Stdio::null()).status().is_ok_and(|status| status.success());
    (!unshared).then_some("the right to make namespaces")
}

pub fn lacks_root() -> Option<&'static str> {
    File::open("/dev/loop-control").err().map(|_| "root and loop devices").or_else(lacks_fuse)
}

fn unshare() -> Command {
    let mut unshare = cmd!("unshare", "--mount", "--net", "--pid", "--fork", "--kill-child", "--mount-proc");
    if !rustix::process::geteuid().is_root() {
        unshare.arg("--map-root-user");
    }
    unshare
}

/// The rig, if this process is the one that [`run`] started.
pub fn inside() -> Option<Rig> {
    drive::serve_if_asked();
    let root = env::var_os(ROOT_VARIABLE)?.into();
    cmd!("mount", "-t", "tmpfs", "-o", "mode=755", "run", "/run").ok();
    Some(Rig { root })
}

/// Returns the standard output, or on failure the end of the transcript: commands, daemons' logs and the panic.
pub fn run(arguments: &[&str], limit: Duration) -> Result<String, String> {
    // Not /tmp, which is often in memory.
    let scratch = tempfile::Builder::new().prefix("keelfs-").tempdir_in("/var/tmp").unwrap();
    let root = scratch.path().canonicalize().unwrap();
    fs::set_permissions(&root, Permissions::from_mode(0o755)).unwrap();
    fs::create_dir(root.join("state")).unwrap();
    let log = |name| File::options().create(true).append(true).open(root.join(name)).unwrap();
    let read = |name| String::from_utf8_lossy(&fs::read(root.join(name)).unwrap()).into_owned();

    // The shell is process 1: it reaps orphans, and can always be killed because it touches no scratch disk.
    let mut child = unshare()
        .args(["sh", "-c", r#""$@"; exit $?"#, "sandbox"])
        .arg(env::current_exe().unwrap())
        .args(arguments)
        .env(ROOT_VARIABLE, &root)
        .env("KEELFS_STATE_DIR", root.join("state"))
        .env("LC_ALL", "C")
        // A backtrace would push the story out of the transcript's end.
        .env_remove("RUST_BACKTRACE")
        .stdin(Stdio::null())
        .stdout(log("output"))
        .stderr(log("transcript"))
        .spawn()
        .unwrap();
    let ended = holds_within(limit, || child.try_wait().unwrap().is_some());
    child.kill().unwrap();
    if child.wait().unwrap().success() {
        return Ok(read("output"));
    }
    let transcript = read("transcript");
    let lines: Vec<_> = transcript.lines().collect();
    let tail = lines[lines.len().saturating_sub(TRANSCRIPT_LINES)..].join("\n");
    Err(if ended { tail } else { format!("{tail}\nstill running after {limit:?}") })
}
