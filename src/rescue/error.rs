//! Why a check or an extraction failed.

use crate::disk::Fault;
use crate::jobs;
use crate::store::OpenError;
use crate::text::Text;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Open(#[from] OpenError),
    #[error(transparent)]
    Work(#[from] jobs::Error),
    #[error("cannot extract into {0}: {1}; name a new or empty directory with enough room")]
    Destination(Text, std::io::Error),
    #[error("the pool has no snapshot {0}; {known}", known = name_snapshots(.1))]
    UnknownSnapshot(Text, Vec<Text>),
}

/// Names the latest few of a pool's snapshots, given oldest first.
pub(super) fn name_snapshots(names: &[Text]) -> String {
    const NAMED: usize = 10;
    let latest: Vec<_> = names.iter().rev().take(NAMED).map(Text::as_str).collect();
    match names.len() {
        0 => "it has none at all".into(),
        1..=NAMED => format!("it has {}", latest.join(", ")),
        all => format!("it has {} and {} older ones", latest.join(", "), all - NAMED),
    }
}

impl From<Fault> for Error {
    fn from(fault: Fault) -> Error {
        Error::Work(fault.into())
    }
}
