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
}

impl From<Fault> for Error {
    fn from(fault: Fault) -> Error {
        Error::Work(fault.into())
    }
}
