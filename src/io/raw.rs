//! All of the crate's `unsafe`, behind safe interfaces.

pub mod buffer;
pub mod extents;
pub mod heap;
pub mod kernel;
pub mod loop_device;
pub mod priority;
pub mod ring;
pub mod threads;
