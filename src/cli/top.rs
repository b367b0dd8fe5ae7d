//! The live view of a pool.

use super::error::Error;
use super::figures::{self, gauge};
use super::pool::Pool;
use super::rates::{Rates, in_mib};
use super::{output, status};
use crate::daemon;
use crate::report::{DiskState, DiskStatus, Status};
use crate::text::Text;
use crate::units::show_size;
use ratatui::crossterm::event::{self, Event, KeyCode, KeyModifiers};
use ratatui::layout::{Constraint, Layout};
use ratatui::style::Stylize;
use ratatui::text::Line;
use ratatui::widgets::Paragraph;
use ratatui::{DefaultTerminal, Frame};
use signal_hook::consts::{SIGINT, SIGTERM};
use std::io::{self, IsTerminal};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

/// The longest that a signal goes unnoticed.
const TICK: Duration = Duration::from_millis(250);
const PAGE: usize = 10;

/// Two readings, and how far the list of disks is scrolled.
struct View {
    mountpoint: Text,
    earlier: Status,
    later: Status,
    seconds: f64,
    scroll: usize,
}

/// Prints a line of JSON at each interval, for as long as anyone reads.
pub fn stream(pool: &Pool, interval: Duration) -> Result<(), Error> {
    while output::print((output::json(&pool.status()?) + "\n").as_bytes())? {
        std::thread::sleep(interval);
    }
    Ok(())
}

pub fn watch(pool: &Pool, interval: Duration) -> Result<(), Error> {
    let status = pool.status()?;
    if !io::stdout().is_terminal() {
        return Err(Error::NoTerminal);
    }
    // A signal has to leave the terminal as it was.
    let signalled = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM] {
        signal_hook::flag::register(signal, signalled.clone()).map_err(daemon::Error::system("catch signals"))?;
    }
    let view = View { mountpoint: pool.name(), earlier: status.clone(), later: status, seconds: 0.0, scroll: 0 };
    let terminal = ratatui::try_init().map_err(terminal_error);
    let result = terminal.and_then(|terminal| view.run(terminal, pool, interval, &signalled));
    ratatui::restore();
    result
}

fn terminal_error(cause: io::Error) -> Error {
    daemon::Error::System { action: "use the terminal", cause }.into()
}

impl View {
    fn run(
        mut self,
        mut terminal: DefaultTerminal,
        pool: &Pool,
        interval: Duration,
        stop: &AtomicBool,
    ) -> Result<(), Error> {
        let mut read_at = Instant::now();
        while !stop.load(Ordering::Relaxed) {
            if read_at.elapsed() >= interval {
                self.earlier = std::mem::replace(&mut self.later, pool.status()?);
                self.seconds = std::mem::replace(&mut read_at, Instant::now()).elapsed().as_secs_f64();
            }
            terminal.draw(|frame| self.draw(frame)).map_err(terminal_error)?;
            if event::poll(interval.saturating_sub(read_at.elapsed()).min(TICK)).map_err(terminal_error)?
                && let Event::Key(key) = event::read().map_err(terminal_error)?
            {
                match key.code {
                    KeyCode::Char('q') | KeyCode::Esc => break,
                    KeyCode::Char('c') if key.modifiers.contains(KeyModifiers::CONTROL) => break,
                    KeyCode::Down | KeyCode::Char('j') => self.scroll += 1,
                    KeyCode::Up | KeyCode::Char('k') => self.scroll = self.scroll.saturating_sub(1),
                    KeyCode::PageDown | KeyCode::Char(' ') => self.scroll += PAGE,
                    KeyCode::PageUp => self.scroll = self.scroll.saturating_sub(PAGE),
                    _ => {}
                }
            }
        }
        Ok(())
    }

    fn draw(&mut self, frame: &mut Frame) {
        let summary = self.summary();
        let heights = [Constraint::Length(summary.len() as u16 + 1), Constraint::Fill(1), Constraint::Length(1)];
        let [top, middle, bottom] = Layout::vertical(heights).areas(frame.area());
        let [heading, list] = Layout::vertical([Constraint::Length(2), Constraint::Fill(1)]).areas(middle);
        let disks = &self.later.disks;
        self.scroll = self.scroll.min(disks.len().saturating_sub(list.height.into()));

        let groups = format!("{:19} {:^19} {:^19}", "", "foreground", "background");
        let columns = format!("{:19} {1:>6}{2:>6}{3:>7} {1:>6}{2:>6}{3:>7}  ", "USAGE", "READ", "WRITE", "P99");
        let names: Vec<_> = disks.iter().map(figures::disk_name).collect();
        let (_, names) = figures::fit_paths(&names, usize::from(list.width).saturating_sub(columns.len()));
        let rows = disks.iter().zip(names).skip(self.scroll).map(|(disk, name)| self.row(disk, &name));
        let shown = format!(
            "disks {}-{} of {}",
            self.scroll + 1,
            disks.len().min(self.scroll + usize::from(list.height)),
            disks.len()
        );

        frame.render_widget(Paragraph::new(summary.join("\n")), top);
        frame.render_widget(Paragraph::new(format!("{groups}\n{columns}DISK")).bold(), heading);
        frame.render_widget(Paragraph::new(rows.collect::<Vec<_>>()), list);
        frame.render_widget(Line::from(format!("{shown}; MiB/s and ms; arrows scroll, q quits")).dim(), bottom);
    }

    fn summary(&self) -> Vec<String> {
        let status = &self.later;
        let rates = Rates::between(&self.earlier.traffic, &status.traffic, self.seconds);
        let (read, written, p99) = (in_mib(rates.read), in_mib(rates.written), milliseconds(rates.p99));
        let (available, dirty) = (show_size(status.available), show_size(status.dirty));
        [
            figures::field("pool", &format!("{}: {}, {available} available", self.mountpoint, status.health)),
            figures::field(
                "users",
                &format!("read {read:.1} MiB/s, write {written:.1} MiB/s, p99 {p99} ms, {dirty} dirty"),
            ),
            status::work(status),
        ]
        .concat()
    }

    fn row(&self, disk: &DiskStatus, name: &str) -> Line<'static> {
        let earlier = self.earlier.disks.iter().find(|earlier| earlier.id == disk.id).unwrap_or(disk);
        let [foreground, background] =
            [(&earlier.foreground, &disk.foreground), (&earlier.background, &disk.background)].map(
                |(earlier, later)| {
                    let rates = Rates::between(earlier, later, self.seconds);
                    let [read, written] = [rates.read, rates.written].map(|rate| brief(in_mib(rate)));
                    format!("{read:>6}{written:>6}{:>7}", milliseconds(rates.p99))
                },
            );
        let mut usage = gauge(disk.used, disk.size);
        if disk.state != DiskState::Healthy {
            usage.replace_range(1..11, &format!("{:^10}", disk.state));
        }
        let line = Line::from(format!("{usage} {foreground} {background}  {name}"));
        if disk.state == DiskState::Healthy { line } else { line.bold() }
    }
}

fn brief(number: f64) -> String {
    format!("{number:.*}", usize::from(number < 100.0))
}

fn milliseconds(seconds: Option<f64>) -> String {
    match seconds.map(|seconds| seconds * 1e3) {
        Some(milliseconds @ ..1.0) => format!("{milliseconds:.2}"),
        Some(milliseconds) => brief(milliseconds),
        None => "-".into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::report::Traffic;
    use ratatui::{Terminal, backend::TestBackend};

    #[test]
    fn a_frame_shows_each_disks_rates() {
        let idle = DiskStatus { path: Text::from_path("/mnt/d1"), size: 10, used: 5, ..DiskStatus::default() };
        let background = Traffic { read_bytes: 170 << 20, ..Traffic::default() };
        let busy = DiskStatus { state: DiskState::Leaving, background, ..idle.clone() };
        let [earlier, later] = [idle, busy].map(|disk| Status { disks: vec![disk], ..Status::default() });
        let mut view = View { mountpoint: Text::from_path("/pool"), earlier, later, seconds: 2.0, scroll: 9 };
        let mut terminal = Terminal::new(TestBackend::new(80, 10)).unwrap();
        terminal.draw(|frame| view.draw(frame)).unwrap();
        let row: String = (0..80).map(|column| terminal.backend().buffer()[(column, 6)].symbol()).collect();
        assert_eq!(row.trim_end(), "[ leaving  ]  50.0%    0.0   0.0      -   85.0   0.0      -  /mnt/d1");
    }
}
