//! `keelfs events`: a pool's history, one event to a line.

use super::args::At;
use super::error::Error;
use super::output::{self, Output};
use super::pool::Pool;
use crate::daemon::{self, protocol::Request};
use crate::events::Event;
use crate::units::{parse_duration, show_time, unix_now};
use clap::Args;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use std::time::Duration;

#[derive(Args)]
pub struct Events {
    #[command(flatten)]
    at: At,
    /// Go on printing events as they happen, until the pool is unmounted
    #[arg(long, short)]
    follow: bool,
    /// Leave out what is older than this, such as 12h; with 0, only what happens from now on
    #[arg(long, value_name = "AGE", value_parser = parse_duration)]
    since: Option<Duration>,
}

impl Events {
    pub fn run(self, output: Output) -> Result<(), Error> {
        let pool = Pool::at(&self.at.pool)?;
        let mut events: Vec<Event> = pool.ask(Request::Events { after: 0, wait: false })?;
        let mut after = events.last().map_or(0, |event| event.number);
        let is_recent = |event: &Event, age: Duration| unix_now().saturating_sub(event.time) < age.as_secs();
        events.retain(|event| self.since.is_none_or(|age| is_recent(event, age)));
        loop {
            let lines = events.iter().map(|event| if output.json { output::json(event) } else { line(event) } + "\n");
            if !output::print(lines.collect::<String>().as_bytes())? || !self.follow || reader_has_left() {
                return Ok(());
            }
            events = match pool.ask(Request::Events { after, wait: true }) {
                Ok(events) => events,
                // A daemon that exits hangs up, whether it was unmounted or has died. The mount table tells which.
                Err(error) => match pool.status() {
                    Err(Error::Daemon(daemon::Error::NotMounted(_))) => return Ok(()),
                    status => return status.and(Err(error)),
                },
            };
            after = events.last().map_or(after, |event| event.number);
        }
    }
}

/// A pipeline such as `| grep -m1 damaged` should end without waiting for one more event.
fn reader_has_left() -> bool {
    let stdout = std::io::stdout();
    let mut watched = [PollFd::new(&stdout, PollFlags::empty())];
    poll(&mut watched, Some(&Timespec::default())).is_ok()
        && watched[0].revents().intersects(PollFlags::ERR | PollFlags::HUP)
}

fn line(event: &Event) -> String {
    format!("{}  {:<7}  {:<8}  {}", show_time(event.time), event.level, event.kind, event.line())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::events::Kind;

    #[test]
    fn any_event_makes_one_line() {
        let event = Event { time: 86_400, skipped: 2, ..Event::warning(Kind::Fault, "a\nb") };
        assert_eq!(line(&event), r"1970-01-02T00:00:00Z  warning  fault     a\x0ab (and 2 more like it)");
        assert!(line(&Event { time: u64::MAX, ..event }).starts_with("9999-12-31T23:59:59Z"));
    }
}
