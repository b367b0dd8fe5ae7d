//! The pieces that reports are made of: bars, counts, times and fitted text.

use crate::report::{DiskStatus, Files, Work};
use crate::text::Text;
use crate::units::{show_duration, show_size};
use std::time::Duration;
use textwrap::core::display_width;

/// The columns that a report keeps within.
pub const WIDTH: usize = 80;
const LABEL_WIDTH: usize = 8;

pub fn percent(part: u64, whole: u64) -> f64 {
    if whole == 0 { 0.0 } else { 100.0 * part as f64 / whole as f64 }
}

/// Such as `[###.......]  31.4%`, in 19 columns.
pub fn gauge(part: u64, whole: u64) -> String {
    let percent = percent(part, whole).min(100.0);
    format!("[{:.<10}] {percent:5.1}%", "#".repeat((percent / 10.0).round() as usize))
}

/// The two largest units of a time, such as `3h 20m`.
pub fn roughly(seconds: u64) -> String {
    show_duration(Duration::from_secs(seconds)).split(' ').take(2).collect::<Vec<_>>().join(" ")
}

/// One line on how far some work has come.
pub fn work(work: &Work) -> String {
    let mut line = work.kind.to_string();
    if work.total > 0 {
        line += &format!(" {} of {}", gauge(work.done, work.total), show_size(work.total));
    }
    if work.stuck.is_some() {
        return line + ", stuck";
    }
    line.extend((work.rate > 0).then(|| format!(", {}/s", show_size(work.rate))));
    line.extend(work.eta.map(|eta| format!(", {} left", roughly(eta))));
    line
}

/// A sentence from the daemon, which may quote a name as it was.
pub fn harmless(sentence: &str) -> String {
    Text::from(sentence.to_owned()).to_string()
}

/// A name as one word for a shell.
pub fn quoted(name: &Text) -> String {
    match name.as_str() {
        plain if plain.chars().all(|letter| letter.is_alphanumeric() || "/._-@".contains(letter)) => plain.into(),
        // These quotes read the escapes of a `Text`.
        spelled if spelled.contains(['\\', '\'']) => format!("$'{}'", spelled.replace('\'', r"\'")),
        other => format!("'{other}'"),
    }
}

/// Wraps at blanks only, so that paths stay whole.
pub fn wrap(first: &str, rest: &str, sentence: &str) -> Vec<String> {
    let options = textwrap::Options::new(WIDTH).initial_indent(first).subsequent_indent(rest);
    let options = options.break_words(false).word_splitter(textwrap::WordSplitter::NoHyphenation);
    textwrap::wrap(&harmless(sentence), options).into_iter().map(String::from).collect()
}

/// A sentence with a label in the margin.
pub fn field(label: &str, sentence: &str) -> Vec<String> {
    wrap(&format!("{label:LABEL_WIDTH$}"), &" ".repeat(LABEL_WIDTH), sentence)
}

pub fn notes(notes: &[String]) -> impl Iterator<Item = String> {
    notes.iter().flat_map(|note| field("note", note))
}

/// Up to `most` paths, a line each.
pub fn files(files: &Files, most: usize) -> Vec<String> {
    let mut lines: Vec<_> = files.paths.iter().take(most).map(|path| format!("{:LABEL_WIDTH$}{path}", "")).collect();
    let hidden = files.count.saturating_sub(lines.len() as u64);
    lines.extend((hidden > 0).then(|| format!("{:LABEL_WIDTH$}and {hidden} more", "")));
    lines
}

/// `DISK` or `DISK@GROUP`, as it would be typed.
pub fn disk_name(disk: &DiskStatus) -> String {
    disk.group.as_ref().map_or_else(|| disk.path.to_string(), |group| format!("{}@{group}", disk.path))
}

/// Fits paths into `width` columns: whole if they can be, else without the directory that they share, which is
/// returned too, and as a last resort without their middles.
pub fn fit_paths(paths: &[String], width: usize) -> (Option<&str>, Vec<String>) {
    let shared = paths.first().filter(|_| paths.iter().any(|path| display_width(path) > width)).and_then(|first| {
        let mut parents = first.rmatch_indices('/').map(|(slash, _)| &first[..=slash]);
        parents.find(|parent| parent.len() > 1 && paths.iter().all(|path| path.starts_with(parent)))
    });
    (shared, paths.iter().map(|path| shorten(&path[shared.map_or(0, str::len)..], width)).collect())
}

fn shorten(text: &str, width: usize) -> String {
    let mut letters: Vec<char> = text.chars().collect();
    let mut short = text.to_owned();
    while display_width(&short) > width && !letters.is_empty() {
        letters.remove(letters.len() / 2);
        let (head, tail) = letters.split_at(letters.len() / 2);
        short = head.iter().chain(&['.'; 3]).chain(tail).collect();
    }
    short
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gauges_stay_within_their_ends() {
        assert_eq!(gauge(314, 1000), "[###.......]  31.4%");
        assert_eq!(gauge(5, 0), "[..........]   0.0%");
        assert_eq!(gauge(7, 5), "[##########] 100.0%");
    }

    #[test]
    fn work_reads_as_one_line() {
        let rebalance = Work { done: 1 << 30, total: 4 << 30, rate: 85 << 20, eta: Some(12_345), ..Work::default() };
        assert_eq!(work(&rebalance), "rebalance [###.......]  25.0% of 4.0 GiB, 85.0 MiB/s, 3h 25m left");
    }

    #[test]
    fn long_paths_lose_what_they_share_before_anything_else() {
        let paths = ["/srv/disks/a1", "/srv/disks/abcdefghijklm"].map(String::from);
        assert_eq!(fit_paths(&paths, 30), (None, paths.to_vec()));
        assert_eq!(fit_paths(&paths, 9), (Some("/srv/disks/"), vec!["a1".into(), "abc...klm".into()]));
    }
}
