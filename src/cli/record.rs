//! The `record` command: samples a pool while something happens to it.

mod chart;
mod page;
mod samples;

use super::args::{At, parse_interval};
use super::error::Error;
use super::output::{self, Output};
use super::pool::Pool;
use crate::daemon;
use crate::text::Text;
use crossbeam_channel::Receiver;
use rustix::process::{Pid, Signal, kill_process};
use samples::{Recorder, Recording};
use signal_hook::consts::{SIGCHLD, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use std::ffi::OsString;
use std::fs::File;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitCode, Stdio};
use std::time::{Duration, Instant};

#[derive(clap::Args)]
pub struct Record {
    #[command(flatten)]
    at: At,
    /// Write one self-contained HTML page
    #[arg(long, value_name = "FILE", required_unless_present_any = ["svg", "csv", "json"])]
    out: Option<PathBuf>,
    /// Write only the charts
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,
    /// Write the samples; without FILE, to standard output
    #[arg(long, value_name = "FILE", num_args = 0..=1, default_missing_value = STANDARD_OUTPUT)]
    csv: Option<PathBuf>,
    /// Time between samples; a long recording is thinned as it grows
    #[arg(long, default_value = "500ms", value_parser = parse_interval)]
    interval: Duration,
    /// The command to run, whose exit status is passed on
    #[arg(last = true)]
    command: Vec<OsString>,
}

const STANDARD_OUTPUT: &str = "-";

type Format = fn(&Recording) -> String;

impl Record {
    pub fn run(self, output: Output) -> Result<ExitCode, Error> {
        let pool = Pool::at(&self.at.pool)?;
        let command = Text::from_path(self.command.join(" ".as_ref()));
        let mut recorder = Recorder::new(pool.name(), command, pool.status()?);
        let formats: [(_, Format); 3] = [(&self.out, page::html), (&self.svg, page::svg), (&self.csv, page::csv)];
        let files: Vec<_> = formats.iter().filter_map(|(path, format)| Some((path.as_deref()?, format))).collect();
        // A bad path must show before the experiment, not after it.
        for (path, _) in files.iter().filter(|(path, _)| *path != STANDARD_OUTPUT) {
            File::options().create(true).append(true).open(path).map_err(Error::writing(path))?;
        }

        // What the command prints must not spoil a recording that goes to standard output.
        let is_printed = output.json || files.iter().any(|(path, _)| *path == STANDARD_OUTPUT);
        let command_output = if is_printed { std::io::stderr().into() } else { Stdio::inherit() };
        let exit = self.sample(&pool, &mut recorder, command_output)?;
        let recording = recorder.finish();
        for (path, format) in files {
            save(path, &format(&recording))?;
        }
        output.report(&recording, |_| vec![])?;
        Ok(exit)
    }

    /// Returns when the command ends or, without one, on a signal or when the pool goes away.
    fn sample(&self, pool: &Pool, recorder: &mut Recorder, command_output: Stdio) -> Result<ExitCode, Error> {
        let signals = catch_signals()?;
        let command = self.command.split_first();
        let mut child = command.map(|(program, arguments)| spawn(program, arguments, command_output)).transpose()?;
        let started = Instant::now();
        loop {
            let signal = signals.recv_timeout(self.interval).ok().filter(|signal| *signal != SIGCHLD);
            let exit = match &mut child {
                Some(child) => signal_and_poll(child, signal)?,
                None => signal.map(|_| ExitCode::SUCCESS),
            };
            match pool.status() {
                Ok(status) => recorder.add(started.elapsed().as_secs_f64(), status),
                // The command may be about to mount it again.
                Err(_) if child.is_some() => recorder.miss(started.elapsed().as_secs_f64()),
                Err(error) => {
                    log::error!("the recording ends early: {error}");
                    return Ok(ExitCode::FAILURE);
                }
            }
            if let Some(exit) = exit {
                return Ok(exit);
            }
        }
    }
}

fn catch_signals() -> Result<Receiver<i32>, Error> {
    let mut signals = Signals::new([SIGINT, SIGTERM, SIGCHLD]).map_err(daemon::Error::system("catch signals"))?;
    let (sender, receiver) = crossbeam_channel::bounded(0);
    std::thread::spawn(move || signals.forever().try_for_each(|signal| sender.send(signal)));
    Ok(receiver)
}

fn spawn(program: &OsString, arguments: &[OsString], output: Stdio) -> Result<Child, Error> {
    let child = Command::new(program).args(arguments).stdout(output).spawn();
    child.map_err(|cause| Error::Run { program: Text::from_path(program), cause })
}

/// Passes a signal on to the command, and returns its exit status, as a shell would give it, once it has one.
fn signal_and_poll(child: &mut Child, signal: Option<i32>) -> Result<Option<ExitCode>, Error> {
    // A terminal sends Ctrl-C to the command itself, and a second one makes some programs quit without their report.
    let from_terminal = signal == Some(SIGINT) && std::io::IsTerminal::is_terminal(&std::io::stdin());
    if let Some(signal) = signal.filter(|_| !from_terminal).and_then(Signal::from_named_raw) {
        let _ = kill_process(Pid::from_child(child), signal);
    }
    let status = child.try_wait().map_err(daemon::Error::system("wait for the command"))?;
    let code = status.and_then(|status| status.code().or(status.signal().map(|signal| 128 + signal)));
    Ok(code.map(|code| ExitCode::from(code as u8)))
}

fn save(path: &Path, text: &str) -> Result<(), Error> {
    match path == STANDARD_OUTPUT {
        true => output::print(text.as_bytes()).map(drop),
        false => std::fs::write(path, text).map_err(Error::writing(path)),
    }
}
