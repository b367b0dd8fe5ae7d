//! Runs programs and judges how they end. The sandbox limits their time.

use parking_lot::Mutex;
use rustix::process::{Pid, Signal, kill_process};
use serde::de::DeserializeOwned;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{Read, Seek};
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};

macro_rules! cmd {
    ($program:expr $(, $argument:expr)* $(,)?) => {{
        let mut command = std::process::Command::new(&$program);
        command.stdin(std::process::Stdio::null())$(.arg(&$argument))*;
        command
    }};
}
pub(crate) use cmd;

/// A script that stops at its first failure.
pub fn bash(dir: &Path, script: &str) -> Command {
    let mut bash = cmd!("bash", "-euo", "pipefail", "-c", script);
    bash.current_dir(dir);
    bash
}

pub fn keelfs(words: &str) -> Command {
    let mut keelfs = cmd!(super::KEELFS);
    keelfs.words(words);
    keelfs
}

#[derive(Debug)]
pub struct Outcome {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

impl Outcome {
    #[track_caller]
    fn succeeded(self) -> Outcome {
        assert!(self.status.success(), "{}\n{}", self.status, self.text());
        self
    }

    #[track_caller]
    pub fn ok(self) -> String {
        self.succeeded().stdout
    }

    /// The command must have failed in good order: no panic, no signal.
    #[track_caller]
    pub fn failed(self) -> Outcome {
        assert!(!matches!(self.status.code(), None | Some(0 | 101)), "{}\n{}", self.status, self.text());
        self
    }

    pub fn text(&self) -> String {
        format!("{}{}", self.stdout, self.stderr)
    }

    #[track_caller]
    pub fn report<T: DeserializeOwned>(&self) -> T {
        serde_json::from_str(&self.stdout).unwrap_or_else(|error| panic!("{error}\n{}", self.text()))
    }
}

/// A program under way. Its output goes to files, since a daemon that it leaves would hold a pipe open for ever.
pub struct Job {
    pub child: Child,
    outputs: [File; 2],
}

impl Job {
    pub fn finish(mut self) -> Outcome {
        let status = self.child.wait().unwrap();
        let [stdout, stderr] = self.outputs.map(|mut file| {
            let mut bytes = Vec::new();
            file.rewind().and_then(|()| file.read_to_end(&mut bytes)).unwrap();
            String::from_utf8_lossy(&bytes).into_owned()
        });
        Outcome { status, stdout, stderr }
    }
}

pub fn signal(child: &Child, signal: Signal) {
    kill_process(Pid::from_child(child), signal).unwrap();
}

pub trait Run {
    /// Adds arguments that are separated by spaces.
    fn words(&mut self, words: &str) -> &mut Self;

    fn start(&mut self) -> Job;

    /// Starts a program whose log belongs in the transcript.
    fn daemon(&mut self) -> Child;

    fn outcome(&mut self) -> Outcome {
        self.start().finish()
    }

    #[track_caller]
    fn ok(&mut self) -> String {
        self.outcome().ok()
    }

    /// The command must fail, with a message that names `thing`.
    #[track_caller]
    fn refused(&mut self, thing: impl AsRef<OsStr>) -> String {
        let (message, thing) = (self.outcome().failed().text(), thing.as_ref().to_string_lossy());
        assert!(message.contains(&*thing), "{thing} is not named in: {message}");
        message
    }

    #[track_caller]
    fn json<T: DeserializeOwned>(&mut self) -> T {
        self.words("--json").outcome().succeeded().report()
    }
}

impl Run for Command {
    fn words(&mut self, words: &str) -> &mut Command {
        self.args(words.split_whitespace())
    }

    fn start(&mut self) -> Job {
        let outputs = [(); 2].map(|()| tempfile::tempfile().unwrap());
        self.stdout(outputs[0].try_clone().unwrap()).stderr(outputs[1].try_clone().unwrap());
        Job { child: spawn(self), outputs }
    }

    fn daemon(&mut self) -> Child {
        spawn(self.stdout(Stdio::null()))
    }
}

/// Notes the command in the transcript, unless it is a recent one that is being repeated.
fn spawn(command: &mut Command) -> Child {
    static RECENT: Mutex<[String; 2]> = Mutex::new([String::new(), String::new()]);
    let (line, mut recent) = (format!("{command:?}").replace('"', ""), RECENT.lock());
    if !recent.contains(&line) {
        eprintln!("$ {line}");
        recent.swap(0, 1);
        recent[0] = line;
    }
    drop(recent);
    command.spawn().unwrap_or_else(|error| panic!("{:?}: {error}; see `make tools`", command.get_program()))
}
