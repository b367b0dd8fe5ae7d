//! The command line: arguments in, reports out.

mod args;
mod commands;
mod error;
mod events;
mod figures;
mod helper;
mod manual;
mod metrics;
mod mount;
mod output;
mod paths;
mod pool;
mod progress;
mod rates;
mod record;
mod render;
mod restore_path;
mod simulate;
mod snapshots;
mod status;
mod top;

use crate::daemon::logging;
use args::{Cli, Command};
use clap::Parser;
use std::process::ExitCode;

/// Runs the program.
pub fn main() -> ExitCode {
    let Some(arguments) = helper::translate(std::env::args_os().collect()) else { return ExitCode::SUCCESS };
    let cli = Cli::parse_from(&arguments);
    logging::start(match &cli.command {
        Command::Mount(mount) => mount.role(),
        _ => logging::Role::Command,
    });
    commands::run(cli.command, output::Output { json: cli.json }).unwrap_or_else(|error| {
        error.to_string().lines().for_each(|line| log::error!("{line}"));
        ExitCode::FAILURE
    })
}
