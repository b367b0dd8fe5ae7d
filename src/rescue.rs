//! Offline tools for a pool that is not mounted: `check`, and `extract` with or without the metadata.

mod check;
mod error;
mod extract;
mod reassemble;
mod skipped;

pub use check::check;
pub use error::Error;
pub use extract::{extract, extract_from};
