//! The running program: start-up, signals, shutdown and the control socket.

pub mod protocol;
