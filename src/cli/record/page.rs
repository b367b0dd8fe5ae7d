//! A recording as a web page, an image or a table.

use super::chart::{self, Chart, Series};
use super::samples::{Recording, Sample};
use crate::cli::figures::roughly;
use crate::cli::rates::in_mib;
use crate::units::count;
use html_escape::encode_text;

pub fn svg(recording: &Recording) -> String {
    let series = |name: &str, value: &dyn Fn(&Sample) -> Option<f64>| Series {
        name: name.into(),
        values: recording.samples.iter().map(value).collect(),
    };
    // The first sample has nothing before it to give it a rate.
    let rate = |name, bytes: fn(&Sample) -> f64| series(name, &|at| (at.seconds > 0.0).then(|| in_mib(bytes(at))));
    let usage = recording.disks.iter().map(|(id, path)| series(path.as_str(), &|at| at.usage.get(id).copied()));
    let charts = [
        Chart { title: "Disk usage, %", series: usage.collect() },
        Chart {
            title: "Foreground throughput, MiB/s",
            series: vec![rate("read", |at| at.read_rate), rate("write", |at| at.write_rate)],
        },
        Chart { title: "Foreground p99 latency, ms", series: vec![series("", &|at| Some(at.p99? * 1e3))] },
        Chart { title: "Background moves, MiB/s", series: vec![rate("", |at| at.move_rate)] },
    ];
    let times: Vec<_> = recording.samples.iter().map(|sample| sample.seconds).collect();
    chart::draw(&times, &charts, &recording.events)
}

pub fn html(recording: &Recording) -> String {
    let [mountpoint, command] = [&recording.mountpoint, &recording.command].map(|text| encode_text(text.as_str()));
    let duration = roughly(recording.samples.last().map_or(0.0, |sample| sample.seconds).round() as u64);
    let (samples, charts) = (count(recording.samples.len() as u64, "sample"), svg(recording));
    let events = recording.events.iter();
    let events: String =
        events.map(|event| format!("<li>{:.1} s: {}</li>\n", event.seconds, encode_text(&event.what))).collect();
    format!(
        r#"<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>keelfs: {mountpoint}</title>
<style>
body {{ font-family: sans-serif; color: #222; background: white; max-width: 60rem; margin: 2rem auto; padding: 0 1rem }}
h1 {{ font-size: 1.4rem }}
h1, code {{ overflow-wrap: anywhere }}
</style>
<h1>keelfs: {mountpoint}</h1>
<p><code>{command}</code></p>
<p>{samples} over {duration}.</p>
{charts}<ul>
{events}</ul>
</html>
"#
    )
}

pub fn csv(recording: &Recording) -> String {
    let mut table = csv::Writer::from_writer(Vec::new());
    let mut write = |row: Vec<String>| table.write_record(row).expect("rows are of one length, and go to memory");
    // No cell starts with a name, which a spreadsheet could take for a formula.
    let disks = recording.disks.values().map(|path| format!("usage_percent {path}"));
    let columns =
        ["seconds", "read_bytes_per_second", "written_bytes_per_second", "p99_seconds", "moved_bytes_per_second"];
    write(columns.into_iter().map(String::from).chain(disks).collect());
    for sample in &recording.samples {
        let pool = [
            (Some(sample.seconds), 3),
            (Some(sample.read_rate), 0),
            (Some(sample.write_rate), 0),
            (sample.p99, 6),
            (Some(sample.move_rate), 0),
        ];
        let cells = pool.into_iter().chain(recording.disks.keys().map(|id| (sample.usage.get(id).copied(), 3)));
        write(
            cells
                .map(|(value, decimals)| value.map(|value| format!("{value:.decimals$}")).unwrap_or_default())
                .collect(),
        );
    }
    String::from_utf8_lossy(&table.into_inner().expect("rows go to memory")).into()
}

#[cfg(test)]
mod tests {
    use super::super::samples::Recorder;
    use super::*;
    use crate::report::{DiskStatus, Status};
    use crate::text::Text;

    fn hostile_recording() -> Recording {
        let name = Text::from_bytes(b"/<script>,\"\n");
        let disk = DiskStatus { path: name.clone(), size: 8, used: 1, ..DiskStatus::default() };
        let mut recorder = Recorder::new(name.clone(), name, Status::default());
        recorder.add(2.0, Status { disks: vec![disk], moved: 100, ..Status::default() });
        recorder.finish()
    }

    #[test]
    fn names_stay_text_in_the_page() {
        let page = html(&hostile_recording());
        assert!(!page.contains("<script"));
        assert!(page.contains(r#"<li>2.0 s: &lt;script&gt;,"\x0a added</li>"#));
    }

    #[test]
    fn the_table_has_a_column_for_each_disk() {
        let table = csv(&hostile_recording());
        let lines: Vec<_> = table.lines().collect();
        assert!(lines[0].ends_with(r#",moved_bytes_per_second,"usage_percent /<script>,""\x0a""#));
        assert_eq!(lines[1..], ["0.000,0,0,,0,", "2.000,0,0,,50,12.500"]);
    }
}
