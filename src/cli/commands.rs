//! What each command does.

use super::args::{At, Command, Create, DiskCommand, Manner, Member};
use super::error::Error;
use super::output::Output;
use super::pool::Pool;
use super::{manual, metrics, paths, progress, render, snapshots, status, top};
use crate::admin::Blueprint;
use crate::daemon::protocol::Request;
use crate::daemon::{client, engine};
use crate::report::{Change, Health, Location, Verdict};
use crate::text::Text;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::ExitCode;

pub fn run(command: Command, output: Output) -> Result<ExitCode, Error> {
    match command {
        // These choose their own exit status.
        Command::Mount(mount) => return mount.run(),
        Command::Record(record) => return record.run(output),
        Command::Scrub(at) => return print_verdict(&progress::scrub(&Pool::at(&at.pool)?)?, output),
        Command::Check { source, repair } => {
            let source = paths::source(&source.disks)?;
            return print_verdict(&progress::offline("check", |show| engine::check(&source, repair, show))?, output);
        }
        Command::Extract { source, dir, snapshot } => {
            let source = paths::source(&source.disks)?;
            let snapshot = snapshot.as_deref().map(OsStrExt::as_bytes);
            let extraction = progress::offline("extract", |show| engine::extract(&source, snapshot, &dir, show))?;
            output.report(&extraction, render::extraction)?;
            return Ok(ExitCode::from(u8::from(extraction.incomplete.count + extraction.skipped.count > 0)));
        }

        Command::Create(arguments) => create(arguments, output),
        Command::Unmount(at) => client::stop(&at.pool).map_err(Error::from).and_then(|()| done(output)),
        Command::Sync(at) => client::sync(&at.pool).map_err(Error::from).and_then(|()| done(output)),
        Command::Status { at, if_lost: Some(disk), .. } => {
            output.report(&Pool::at(&at.pool)?.ask(Request::IfLost { disk: paths::member(&disk)? })?, render::loss)
        }
        Command::Status { at, check, if_lost: None } => show_status(&at, check, output),
        Command::Events(events) => events.run(output),
        Command::Disk(command) => run_on_disks(command, output),
        Command::Snapshot(command) => snapshots::run(command, output),
        Command::Pause(at) => send_request(&at, Request::Pause, output),
        Command::Resume(at) => send_request(&at, Request::Resume, output),
        Command::Rebalance { at, manner } => {
            change(&at, Request::Rebalance { dry_run: manner.dry_run }, manner, output)
        }
        Command::Wait(at) => {
            let pool = Pool::at(&at.pool)?;
            let status = progress::wait_for_work(&pool)?;
            output.report(&status, |_| vec![])?;
            progress::fail_if_stuck(&pool, &status)
        }
        Command::Set { pool, values, dry_run } => {
            let (pool, ino) = Pool::with_inode(&pool)?;
            let request = if dry_run { Request::TrySet { ino, values } } else { Request::Set { ino, values } };
            output.report(&pool.ask::<Vec<_>>(request)?, |values| render::assignments(values, dry_run))
        }
        Command::Get { pool, key } => {
            let (pool, ino) = Pool::with_inode(&pool)?;
            output.report(&pool.ask::<Vec<_>>(Request::Get { ino, key })?, |values| render::settings(values))
        }
        Command::Locate { file } => locate(&file, output),
        Command::Top { at, interval } if output.json => top::stream(&Pool::at(&at.pool)?, interval),
        Command::Top { at, interval } => top::watch(&Pool::at(&at.pool)?, interval),
        Command::Metrics(at) => {
            let pool = Pool::at(&at.pool)?;
            output.report(&pool.status()?, |status| metrics::render(&pool.name(), status))
        }
        Command::Simulate(simulate) => simulate.run(output),
        Command::Manual { dir } => manual::write(&dir).map_err(Error::writing(&dir)),
    }?;
    Ok(ExitCode::SUCCESS)
}

fn run_on_disks(command: DiskCommand, output: Output) -> Result<(), Error> {
    match command {
        DiskCommand::Add { at, disks, cap, manner } => {
            let disks = paths::new_disks(&disks)?;
            change(&at, Request::Add { disks, size: cap.size, dry_run: manner.dry_run }, manner, output)
        }
        DiskCommand::Remove { at, disks, force, manner } => {
            let disks = disks.iter().map(|disk| paths::member(disk)).collect::<Result<_, _>>()?;
            change(&at, Request::Remove { disks, force, dry_run: manner.dry_run }, manner, output)
        }
        DiskCommand::Replace { at, old, new, cap, force, manner } => {
            let (old, new) = (paths::member(&old)?, paths::new_disk(&new)?);
            change(&at, Request::Replace { old, new, size: cap.size, force, dry_run: manner.dry_run }, manner, output)
        }
        DiskCommand::Mark { member: Member { at, disk }, mark } => {
            send_request(&at, Request::Mark { disk: paths::member(&disk)?, mark }, output)
        }
        DiskCommand::Offline(Member { at, disk }) => {
            send_request(&at, Request::Offline { disk: paths::member(&disk)? }, output)
        }
        DiskCommand::Online(Member { at, disk }) => {
            send_request(&at, Request::Online { disk: paths::member(&disk)? }, output)
        }
        DiskCommand::Clear(Member { at, disk }) => {
            send_request(&at, Request::Clear { disk: paths::member(&disk)? }, output)
        }
        DiskCommand::Group { member: Member { at, disk }, group } => {
            send_request(&at, Request::Group { disk: paths::member(&disk)?, group: Text::from_path(group) }, output)
        }
    }
}

fn create(arguments: Create, output: Output) -> Result<(), Error> {
    let Create { disks, copies, chunk_size, cap, subcluster_size } = arguments;
    let disks = paths::new_disks(&disks)?;
    let status = engine::create(&Blueprint { disks, copies, chunk_size, size: cap.size, subcluster_size })?;
    output.report(&status, status::created)
}

fn show_status(at: &At, check: bool, output: Output) -> Result<(), Error> {
    let pool = Pool::at(&at.pool)?;
    let status = pool.status()?;
    output.report(&status, |status| status::render(&pool.name(), status))?;
    match status.health {
        health if check && health != Health::Healthy => Err(Error::Unhealthy { pool: pool.name(), health }),
        _ => Ok(()),
    }
}

fn locate(file: &Path, output: Output) -> Result<(), Error> {
    let (pool, ino) = Pool::with_inode(file)?;
    let location: Location = pool.ask(Request::Locate { ino })?;
    output.report(&location, |location| render::location(&Text::from_path(file), location))
}

/// Sends a request that has nothing to report.
fn send_request(at: &At, request: Request, output: Output) -> Result<(), Error> {
    Pool::at(&at.pool)?.ask::<()>(request)?;
    done(output)
}

fn done(output: Output) -> Result<(), Error> {
    output.report(&serde_json::Map::new(), |_| vec![])
}

/// Sends a request that sets chunks moving, and sees that through if asked to.
fn change(at: &At, request: Request, manner: Manner, output: Output) -> Result<(), Error> {
    let pool = Pool::at(&at.pool)?;
    let change: Change = pool.ask(request)?;
    output.report(&change, render::change)?;
    if manner.dry_run {
        return Ok(());
    }
    if !manner.wait {
        return output.remark(&format!("`keelfs wait {}` shows the progress", pool.name()));
    }
    let status = progress::wait_for_work(&pool)?;
    let leaving = change.disks.iter().filter(|disk| disk.leaving);
    let (kept, gone): (Vec<_>, Vec<_>) = leaving.partition(|disk| status.disks.iter().any(|left| left.id == disk.id));
    for disk in &gone {
        let path = &disk.path;
        output.remark(&match status.disks.iter().any(|heir| heir.path == *path) {
            true => format!("the old disk is out of the pool; {path} is now the new one, so keep it plugged in"),
            false => format!("{path} is out of the pool and safe to unplug"),
        })?;
    }
    progress::fail_if_stuck(&pool, &status)?;
    match kept.first() {
        Some(disk) => Err(Error::StillMember { pool: pool.name(), disk: disk.path.clone() }),
        None if gone.is_empty() => output.remark("done: nothing is left to move"),
        None => Ok(()),
    }
}

/// Prints a verdict, and fails if anything is still wrong.
fn print_verdict(verdict: &Verdict, output: Output) -> Result<ExitCode, Error> {
    output.report(verdict, render::verdict)?;
    Ok(ExitCode::from(u8::from(verdict.damaged_files.count > 0 || render::needs_mending(verdict))))
}
