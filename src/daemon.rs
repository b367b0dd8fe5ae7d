//! The running program: start-up, signals, shutdown and the control socket.

pub mod background;
pub mod client;
mod control;
pub mod engine;
mod error;
pub mod logging;
pub mod mounts;
pub mod options;
pub mod patience;
pub mod protocol;
mod serve;
mod socket;
mod unmount;
mod wire;

pub use error::Error;
pub use serve::serve;
