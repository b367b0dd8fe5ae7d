//! Watches long work, with a progress bar where standard error is a terminal.

use super::error::Error;
use super::figures;
use super::pool::Pool;
use crate::daemon::protocol::Request;
use crate::report::{Status, Verdict, Work, WorkKind};
use crossbeam_channel::RecvTimeoutError;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use std::time::Duration;

const POLL: Duration = Duration::from_millis(200);

fn new_bar(template: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(template).expect("the templates are fixed");
    ProgressBar::no_length().with_style(style).with_finish(ProgressFinish::AndClear)
}

/// The daemon knows the rate and the time left better than a bar could guess them.
fn new_work_bar() -> ProgressBar {
    new_bar("{wide_msg}")
}

/// The work that `wait` waits for. A background scrub is not part of it.
fn pending(status: &Status) -> impl Iterator<Item = &Work> {
    status.work.iter().filter(|work| work.kind != WorkKind::Scrub)
}

fn moving(status: &Status) -> Option<&Work> {
    pending(status).find(|work| work.stuck.is_none())
}

/// Returns the first status in which no pending work can go on.
pub fn wait_for_work(pool: &Pool) -> Result<Status, Error> {
    let bar = new_work_bar();
    loop {
        let status = pool.status()?;
        let Some(work) = moving(&status) else { return Ok(status) };
        bar.set_message(figures::work(work));
        std::thread::sleep(POLL);
    }
}

pub fn fail_if_stuck(pool: &Pool, status: &Status) -> Result<(), Error> {
    let stuck = pending(status).find_map(|work| Some((work.kind, work.stuck.clone()?)));
    stuck.map_or(Ok(()), |(kind, cause)| Err(Error::Stuck { pool: pool.name(), kind, cause }))
}

pub fn scrub(pool: &Pool) -> Result<Verdict, Error> {
    let (pending, answered) = crossbeam_channel::bounded::<()>(0);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let bar = new_work_bar();
            while !bar.is_hidden() && answered.recv_timeout(POLL) == Err(RecvTimeoutError::Timeout) {
                // If the daemon is in trouble, the scrub's own request says so.
                let work = pool.status().map(|status| status.work).unwrap_or_default();
                if let Some(scrub) = work.iter().find(|work| work.kind == WorkKind::Scrub) {
                    bar.set_message(figures::work(scrub));
                }
            }
        });
        let verdict = pool.ask(Request::Scrub);
        drop(pending);
        verdict
    })
}

/// Runs work in this process, giving it a function to call with the bytes done and the total.
pub fn offline<T>(name: &'static str, work: impl FnOnce(&(dyn Fn(u64, u64) + Sync)) -> T) -> T {
    let bar = new_bar("{prefix} {percent}% of {total_bytes}, {bytes_per_sec}, {eta} left").with_prefix(name);
    work(&|done, total| {
        bar.update(|state| {
            state.set_len(total);
            state.set_pos(done);
        })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn waiting_ends_when_only_scrubs_and_stuck_work_are_left() {
        let work = |kind, stuck: Option<&str>| Work { kind, stuck: stuck.map(String::from), ..Work::default() };
        let work = vec![work(WorkKind::Repair, Some("no room")), work(WorkKind::Scrub, None), Work::default()];
        let mut status = Status { work, ..Status::default() };
        assert_eq!(moving(&status).map(|work| work.kind), Some(WorkKind::Rebalance));
        status.work.pop();
        assert_eq!(moving(&status), None);
    }
}
