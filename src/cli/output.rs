//! Standard output, as text or JSON.

use super::error::Error;
use serde::Serialize;
use std::io::{self, Write};

#[derive(Clone, Copy)]
pub struct Output {
    pub json: bool,
}

impl Output {
    /// Prints `report` as JSON, or else the lines that `render` makes of it.
    pub fn report<T: Serialize>(self, report: &T, render: impl FnOnce(&T) -> Vec<String>) -> Result<(), Error> {
        let lines = if self.json { vec![json(report)] } else { render(report) };
        print(lines.iter().flat_map(|line| [line.trim_end(), "\n"]).collect::<String>().as_bytes()).map(drop)
    }

    /// Prints a line that follows a report. It goes to standard error where it would spoil the JSON.
    pub fn remark(self, line: &str) -> Result<(), Error> {
        let line = format!("{line}\n");
        if self.json {
            let _ = io::stderr().write_all(line.as_bytes());
            return Ok(());
        }
        print(line.as_bytes()).map(drop)
    }
}

pub fn json(report: &impl Serialize) -> String {
    serde_json::to_string(report).expect("reports are plain data")
}

/// Tells whether anyone is still reading. That nobody is, is no error, and leaves the exit status as it would be.
pub fn print(bytes: &[u8]) -> Result<bool, Error> {
    let mut stdout = io::stdout().lock();
    match stdout.write_all(bytes).and_then(|()| stdout.flush()) {
        Ok(()) => Ok(true),
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(false),
        Err(error) => Err(Error::writing("/dev/stdout".as_ref())(error)),
    }
}
