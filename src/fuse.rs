//! Turns the kernel's requests into `fs` calls, and their results into replies. Nothing else knows fuser.

mod convert;
mod requests;
mod serving;
mod session;

pub use session::{Mount, MountOptions};
