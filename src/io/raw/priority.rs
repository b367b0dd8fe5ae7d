//! I/O priorities, as the block layer knows them.

const WHO_THREAD: libc::c_int = 1;
const CLASS_SHIFT: u16 = 13;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Priority {
    Foreground,
    /// The lowest best-effort level: last in line, but never starved.
    Trickle,
    Idle,
}

impl Priority {
    pub fn encoded(self) -> u16 {
        match self {
            Priority::Foreground => 0,
            Priority::Trickle => 2 << CLASS_SHIFT | 7,
            Priority::Idle => 3 << CLASS_SHIFT,
        }
    }

    /// Runs `work` with the thread at this priority. BFQ, and calls other than read and write, look only there.
    pub fn during<T>(self, work: impl FnOnce() -> T) -> T {
        if self == Priority::Foreground {
            return work();
        }
        self.adopt();
        let outcome = work();
        Priority::Foreground.adopt();
        outcome
    }

    /// Sets the calling thread's priority. These classes need no privilege.
    pub fn adopt(self) {
        // SAFETY: ioprio_set takes three integers and touches no memory.
        unsafe { libc::syscall(libc::SYS_ioprio_set, WHO_THREAD, 0, libc::c_int::from(self.encoded())) };
    }
}
