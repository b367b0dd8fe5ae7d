//! Where log lines and panics go.

use super::engine;
use crate::text::Text;
use log::{Level, Log, Metadata, Record};
use parking_lot::Mutex;
use std::backtrace::{Backtrace, BacktraceStatus};
use std::io::Write;
use syslog::{Facility, Formatter3164, LoggerBackend};

/// Overrides the levels, in the syntax of `RUST_LOG`.
const FILTER_VARIABLE: &str = "KEELFS_LOG";

/// What this process is, which decides who reads its log.
#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    /// Warnings go to standard error.
    Command,
    /// Every event goes to standard error.
    Foreground,
    /// Every event goes to the system log. Warnings also go to standard error, which is read during start-up.
    Background,
}

struct Logger {
    role: Role,
    stderr_is_journal: bool,
    system_log: Mutex<Option<syslog::Logger<LoggerBackend, Formatter3164>>>,
}

/// Starts the log, and makes a panic on any thread end the process: with a thread gone, the mount would hang.
pub fn start(role: Role) {
    let levels = if role == Role::Command { "warn,fuser=off,redb=off" } else { "info,fuser=off,redb=off" };
    let overrides = std::env::var(FILTER_VARIABLE).unwrap_or_default();
    let filter = env_filter::Builder::new().parse(levels).parse(&overrides).build();
    log::set_max_level(filter.filter());
    let logger = Logger { role, stderr_is_journal: stderr_is_journal(), system_log: Mutex::new(None) };
    let logger = env_filter::FilteredLog::new(logger, filter);
    log::set_logger(Box::leak(Box::new(logger))).expect("the log is started once");

    std::panic::set_hook(Box::new(|panic| {
        let place = panic.location().map(ToString::to_string).unwrap_or_default();
        let message = panic.payload_as_str().unwrap_or("no message");
        if engine::panic_is_contained() {
            return log::debug!("contained a panic at {place}: {message}");
        }
        let thread = std::thread::current();
        log::error!("aborting: thread {} panicked at {place}: {message}", thread.name().unwrap_or("unnamed"));
        let backtrace = Backtrace::capture();
        if backtrace.status() == BacktraceStatus::Captured {
            backtrace.to_string().lines().for_each(|line| log::error!("{line}"));
        }
        std::process::abort();
    }));
}

/// systemd names the stream, since the variable is inherited further than the stream is.
fn stderr_is_journal() -> bool {
    let stream = rustix::fs::fstat(std::io::stderr()).map(|stat| format!("{}:{}", stat.st_dev, stat.st_ino));
    stream.is_ok_and(|stream| std::env::var("JOURNAL_STREAM") == Ok(stream))
}

impl Logger {
    /// The journal adds the program's name itself, and takes a syslog priority.
    fn prefix(&self, level: Level) -> &'static str {
        match (self.stderr_is_journal, level) {
            (true, Level::Error) => "<3>",
            (true, Level::Warn) => "<4>",
            (true, Level::Info) => "<6>",
            (true, Level::Debug | Level::Trace) => "<7>",
            (false, Level::Warn) => "keelfs: warning: ",
            (false, _) => "keelfs: ",
        }
    }

    /// Connects when it has to, because the system log may start after the pool, restart, or not exist.
    fn send_to_system_log(&self, level: Level, line: &Text) {
        let mut connection = self.system_log.lock();
        let connect = || {
            let (process, pid) = ("keelfs".into(), std::process::id());
            syslog::unix(Formatter3164 { facility: Facility::LOG_DAEMON, hostname: None, process, pid }).ok()
        };
        let Some(mut system_log) = connection.take().or_else(connect) else { return };
        let sent = match level {
            Level::Error => system_log.err(line),
            Level::Warn => system_log.warning(line),
            Level::Info => system_log.info(line),
            Level::Debug | Level::Trace => system_log.debug(line),
        };
        *connection = sent.is_ok().then_some(system_log);
    }
}

impl Log for Logger {
    fn enabled(&self, _: &Metadata) -> bool {
        true
    }

    fn log(&self, record: &Record) {
        let (level, line) = (record.level(), Text::from(record.args().to_string()));
        if self.role == Role::Background {
            self.send_to_system_log(level, &line);
        }
        if self.role != Role::Background || level <= Level::Warn {
            let _ = std::io::stderr().write_all(format!("{}{line}\n", self.prefix(level)).as_bytes());
        }
    }

    fn flush(&self) {}
}
