//! The C library's heap.

/// Gives free pages back to the kernel. Each thread has a heap of its own, and keeps what others free of it, so a cache
/// that passes from thread to thread would otherwise come to take its size in each.
pub fn trim_heap() {
    #[cfg(target_env = "gnu")]
    // SAFETY: the call takes an integer, and touches only memory that is free.
    unsafe {
        libc::malloc_trim(0)
    };
}
