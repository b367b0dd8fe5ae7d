//! The running program: start-up, signals, shutdown and the control socket.

pub mod background;
pub mod client;
mod control;
pub mod engine;
mod error;
mod guard;
mod holders;
pub mod logging;
mod memory_priority;
pub mod mounts;
pub mod options;
pub mod protocol;
mod remount;
mod serve;
mod socket;
pub mod timeout;
mod unmount;
mod wire;

pub use error::Error;
pub use remount::remount;
pub use serve::serve;
