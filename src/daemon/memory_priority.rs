//! Tells the kernel that memory is freed through this process.

/// Comes before any thread is started, since threads inherit it. Both steps need `CAP_SYS_RESOURCE`.
pub fn claim() {
    // Its allocations must not wait for the writing of dirty pages that only it can write.
    if let Err(error) = rustix::process::configure_io_flusher_behavior(true) {
        log::debug!("cannot become an I/O flusher: {error}");
    }
    // Killing it would lose accepted writes, and free little.
    if let Err(error) = std::fs::write("/proc/self/oom_score_adj", "-1000") {
        log::debug!("cannot escape the OOM killer: {error}");
    }
}
