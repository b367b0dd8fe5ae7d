//! What a rescue had to leave out because the destination would not take it.

use crate::report::{Extraction, Files};
use crate::text::Text;
use std::collections::BTreeMap;
use std::io;

#[derive(Default)]
pub struct Skipped {
    files: Files,
    /// For each error, the first path that met it, and how many more did.
    causes: BTreeMap<String, (Text, u64)>,
}

impl Skipped {
    pub fn add(&mut self, path: Text, cause: &io::Error) {
        // The report lists only so many, and the operator needs them all.
        if self.files.paths.len() == Files::MOST_PATHS {
            log::warn!("skipped {path}: {cause}");
        }
        self.causes.entry(cause.to_string()).and_modify(|(_, more)| *more += 1).or_insert((path.clone(), 0));
        self.files.push(path);
    }

    pub fn add_to(self, report: &mut Extraction) {
        report.skipped = self.files;
        report.notes.extend(self.causes.into_iter().map(|(cause, (first, more))| {
            let others = if more > 0 { format!(" and {more} more") } else { String::new() };
            format!("The destination refused {first}{others}: {cause}.")
        }));
    }
}
