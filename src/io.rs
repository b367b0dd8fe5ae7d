//! The worker pool, its rings, buffers and priorities, and the seam where tests put a simulated disk.

mod attend;
mod cancel;
mod host;
mod pieces;
#[allow(unsafe_code)]
mod raw;
mod signal;
mod stopwatch;
mod timer;
mod transfer;
mod unwind;
mod volume;
mod workers;

pub use cancel::{Cancellation, begin_change};
pub use host::RealHost;
pub use pieces::Pieces;
pub use raw::buffer::Buffer;
pub use raw::heap::trim_heap;
pub use raw::kernel::{kernel_version, page_size};
pub use raw::loop_device::LoopDevice;
pub use raw::priority::Priority;
pub use raw::threads::{spawn_apart, unshare_directories};
pub use signal::{Bell, Latch, either, finish_all, until};
pub use stopwatch::{Stopwatch, run_for, within_running};
pub use timer::{sleep, within};
pub use transfer::{Payload, Transfer};
pub use unwind::{contain, panic_is_contained};
pub use volume::{Access, Ailment, Deletion, Handle, Host, Listener, Space, Volume};
pub use workers::{Backend, Workers};

/// The unit of checksums and of direct I/O.
pub const BLOCK: usize = 4096;
