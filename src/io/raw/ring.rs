//! One worker's io_uring. It owns each transfer for as long as the kernel may touch its memory.

use super::priority::Priority;
use crate::io::{Payload, Transfer};
use io_uring::{IoUring, opcode, squeue, types::Fd};
use slab::Slab;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

const ENTRIES: u32 = 256;
const DOORBELL: u64 = u64::MAX;

struct Flight {
    transfer: Transfer,
    /// Points into `transfer`'s pieces.
    _vectors: Vec<libc::iovec>,
}

// SAFETY: the pointers lead into buffers that the same `Flight` owns, and those may move between threads.
unsafe impl Send for Flight {}

pub struct Ring {
    ring: IoUring,
    flights: Slab<Flight>,
    doorbell_armed: bool,
}

impl Ring {
    pub fn new() -> io::Result<Ring> {
        // Cooperative completions spare the worker an interrupt each. They came with Linux 5.19.
        let cooperative = IoUring::builder().setup_coop_taskrun().setup_taskrun_flag().build(ENTRIES);
        let ring = cooperative.or_else(|_| IoUring::new(ENTRIES))?;
        // The kernel's default is four helpers a core, which one hung disk could hold.
        let _ = ring.submitter().register_iowq_max_workers(&mut [ENTRIES, 0]);
        Ok(Ring { ring, flights: Slab::new(), doorbell_armed: false })
    }

    pub fn has_room(&self) -> bool {
        self.flights.len() < ENTRIES as usize - 1
    }

    pub fn is_idle(&self) -> bool {
        self.flights.is_empty()
    }

    /// Queues a transfer, which must have a descriptor. The ring must have room.
    pub fn push(&mut self, mut transfer: Transfer) {
        let file = Fd(transfer.handle.descriptor().expect("checked by the sender").as_raw_fd());
        let (offset, priority) = (transfer.offset, transfer.priority);
        let mut vectors = Vec::new();
        let entry = match &mut transfer.payload {
            Payload::Read(buffer) => opcode::Read::new(file, buffer.as_mut_ptr(), buffer.len() as u32)
                .offset(offset)
                .ioprio(priority.encoded())
                .build(),
            Payload::Write(pieces) => {
                let vector = |piece: &[u8]| libc::iovec { iov_base: piece.as_ptr() as *mut _, iov_len: piece.len() };
                vectors.extend(pieces.iter().map(|piece| vector(piece)));
                // A write may wait for the filesystem's journal even when told not to, so it goes to a kernel helper.
                opcode::Writev::new(file, vectors.as_ptr(), vectors.len() as u32)
                    .offset(offset)
                    .ioprio(priority.encoded())
                    .build()
                    .flags(squeue::Flags::ASYNC)
            }
        };
        let entry = entry.user_data(self.flights.insert(Flight { transfer, _vectors: vectors }) as u64);
        let foreground = priority == Priority::Foreground;
        if !foreground {
            self.submit();
        }
        // SAFETY: the descriptor, the buffers and the vectors live on the heap or in an arena, owned by `flights`, which
        // gives them up only once their completion arrives, and leaks them if the ring drops first.
        unsafe { self.ring.submission().push(&entry) }.expect("the queue has a place for every flight");
        if !foreground {
            priority.during(|| self.submit());
        }
    }

    /// A refusal leaves the entries queued for the next call.
    pub fn submit(&mut self) {
        let queue = self.ring.submission();
        let needed = !queue.is_empty() || queue.taskrun();
        drop(queue);
        if needed {
            let _ = self.ring.submit();
        }
    }

    pub fn submit_if(&mut self, queued: usize) {
        if self.ring.submission().len() >= queued {
            self.submit();
        }
    }

    /// Sleeps until a transfer ends or `doorbell` becomes readable.
    pub fn wait(&mut self, doorbell: BorrowedFd<'_>) {
        if !std::mem::replace(&mut self.doorbell_armed, true) {
            let entry = opcode::PollAdd::new(Fd(doorbell.as_raw_fd()), libc::POLLIN as u32).build().user_data(DOORBELL);
            // SAFETY: a poll refers to no memory.
            unsafe { self.ring.submission().push(&entry) }.expect("one place is kept for the doorbell");
        }
        let _ = self.ring.submit_and_wait(1);
    }

    /// The next transfer that has ended, with the bytes that it moved.
    pub fn reap(&mut self, doorbell: Option<BorrowedFd<'_>>) -> Option<(Transfer, io::Result<usize>)> {
        loop {
            let completion = self.ring.completion().next()?;
            if completion.user_data() == DOORBELL {
                self.doorbell_armed = false;
                doorbell.map(|doorbell| rustix::io::read(doorbell, &mut [0; 8]));
                continue;
            }
            let moved = usize::try_from(completion.result());
            let flight = self.flights.remove(completion.user_data() as usize);
            return Some((flight.transfer, moved.map_err(|_| io::Error::from_raw_os_error(-completion.result()))));
        }
    }
}

/// Readable when a transfer has ended.
impl AsFd for Ring {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the ring owns the descriptor, and the borrow does not outlive the ring.
        unsafe { BorrowedFd::borrow_raw(self.ring.as_raw_fd()) }
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        self.flights.drain().for_each(std::mem::forget);
    }
}
