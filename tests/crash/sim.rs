//! A simulated host and its disks, which know what a power cut could take from them.

mod drive;
mod file;
mod machine;
mod seam;

pub use file::SECTOR;
pub use machine::{DISKS, Failure, Filesystem, Machine, Part, State, Touch, disk_path};
