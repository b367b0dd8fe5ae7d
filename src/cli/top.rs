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
/// What is kept for the disks' names, unless they are shorter.
const NAME_WIDTH: usize = 12;

/// What a row shows before the disk's name.
#[derive(Clone, Copy, PartialEq)]
enum Detail {
    /// Each class of I/O has its rates and its latency.
    Full,
    Rates,
    /// The rates of both classes together.
    Totals,
    Usage,
}

impl Detail {
    /// The most that leaves the names their room.
    fn fitting(width: usize, names: usize) -> Detail {
        let fits = |detail: &Detail| detail.headings()[1].len() + names.min(NAME_WIDTH) <= width;
        [Detail::Full, Detail::Rates, Detail::Totals].into_iter().find(fits).unwrap_or(Detail::Usage)
    }

    fn headings(self) -> [String; 2] {
        let classes = |width| format!("{:>width$} {:>width$}", "foreground", "background");
        let [above, columns] = match self {
            Detail::Full => [format!("{:19} {:^19} {:^19}", "", "foreground", "background"), {
                format!("{:19} {1:>6}{2:>6}{3:>7} {1:>6}{2:>6}{3:>7}", "USAGE", "READ", "WRITE", "P99")
            }],
            Detail::Rates => [format!("{:7} {}", "", classes(12)), format!("{:7} {1} {1}", "USAGE", "  READ WRITE")],
            Detail::Totals => [String::new(), format!("{:7} {}", "USAGE", "  READ WRITE")],
            Detail::Usage => [String::new(), format!("{:7}", "USAGE")],
        };
        [above, columns + "  "]
    }
}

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

        let (names, width): (Vec<_>, _) = (disks.iter().map(figures::disk_name).collect(), usize::from(list.width));
        let detail = Detail::fitting(width, names.iter().map(String::len).max().unwrap_or(0));
        let [groups, columns] = detail.headings();
        let (_, names) = figures::fit_paths(&names, width.saturating_sub(columns.len()));
        let rows = disks.iter().zip(names).skip(self.scroll).map(|(disk, name)| self.row(disk, detail, &name));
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

    fn row(&self, disk: &DiskStatus, detail: Detail, name: &str) -> Line<'static> {
        let earlier = self.earlier.disks.iter().find(|earlier| earlier.id == disk.id).unwrap_or(disk);
        let [foreground, background] =
            [(&earlier.foreground, &disk.foreground), (&earlier.background, &disk.background)]
                .map(|(earlier, later)| Rates::between(earlier, later, self.seconds));
        let pair = |read, written| format!(" {:>6}{:>6}", brief(in_mib(read)), brief(in_mib(written)));
        let rates = |class: &Rates| pair(class.read, class.written);
        let with_latency = |class: &Rates| format!("{}{:>7}", rates(class), milliseconds(class.p99));
        let traffic = match detail {
            Detail::Full => with_latency(&foreground) + &with_latency(&background),
            Detail::Rates => rates(&foreground) + &rates(&background),
            Detail::Totals => pair(foreground.read + background.read, foreground.written + background.written),
            Detail::Usage => String::new(),
        };
        let percent = format!("{:5.1}%", figures::percent(disk.used, disk.size).min(100.0));
        let usage = match (detail, disk.state) {
            (Detail::Full, DiskState::Healthy) => gauge(disk.used, disk.size),
            (Detail::Full, state) => format!("[{state:^10}] {percent}"),
            (_, DiskState::Healthy) => percent,
            (_, state) => state.to_string(),
        };
        let line = Line::from(format!("{usage:7}{traffic}  {name}"));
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
    fn a_frame_shows_each_disks_rates_and_at_any_width_its_name() {
        let idle = DiskStatus { path: Text::from_path("/mnt/d1"), size: 10, used: 5, ..DiskStatus::default() };
        let background = Traffic { read_bytes: 170 << 20, ..Traffic::default() };
        let busy = DiskStatus { state: DiskState::Leaving, background, ..idle.clone() };
        let [earlier, later] = [idle, busy].map(|disk| Status { disks: vec![disk], ..Status::default() });
        let mut view = View { mountpoint: Text::from_path("/pool"), earlier, later, seconds: 2.0, scroll: 9 };
        let mut row = |width| {
            let mut terminal = Terminal::new(TestBackend::new(width, 10)).unwrap();
            terminal.draw(|frame| view.draw(frame)).unwrap();
            let row: String = (0..width).map(|column| terminal.backend().buffer()[(column, 6)].symbol()).collect();
            row.trim_end().to_owned()
        };
        assert_eq!(row(80), "[ leaving  ]  50.0%    0.0   0.0      -   85.0   0.0      -  /mnt/d1");
        assert_eq!(row(50), "leaving    0.0   0.0   85.0   0.0  /mnt/d1");
        assert_eq!(row(30), "leaving   85.0   0.0  /mnt/d1");
        (16..80).for_each(|width| assert!(row(width).ends_with("/mnt/d1"), "{width}"));
    }
}
