//! Turns the kernel's requests into `fs` calls, and their results into replies. Nothing else knows fuser.

mod atime;
mod attach;
mod chattr;
mod commit;
mod contents;
mod convert;
mod flags;
mod holes;
mod interrupts;
mod kernel;
mod listing;
mod mappings;
mod page_cache;
mod privileges;
mod process;
mod requests;
mod sentinel;
mod serving;
mod session;
mod syncing;

pub use flags::Flags;
pub use process::{Credentials, process_ids};
pub use session::{Mount, MountOptions};
pub use syncing::SYNC_XATTR;
