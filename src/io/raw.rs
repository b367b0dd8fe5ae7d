//! All of the crate's `unsafe`, behind safe interfaces.

pub mod buffer;
pub mod extents;
pub mod priority;
pub mod ring;
