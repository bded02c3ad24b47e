//! Wraps the small things that the daemon needs of the system: clocks, page sizes, descriptors and locks.

use std::os::fd::{AsFd, AsRawFd};
use std::sync::{Mutex, MutexGuard, PoisonError};

use rustix::time::{ClockId, clock_gettime};
use tracer_common::event::PAGE;

/// Returns the time on the clock that stamps events.
pub(crate) fn now_ns() -> u64 {
    let now = clock_gettime(ClockId::Monotonic);
    now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64
}

/// Returns the CPU time that this thread has used.
pub(crate) fn thread_seconds() -> f64 {
    let time = clock_gettime(ClockId::ThreadCPUTime);
    time.tv_sec as f64 + time.tv_nsec as f64 / 1e9
}

/// Returns the size of the kernel's pages, which on AArch64 is 4, 16 or 64 KiB.
pub(crate) fn page_bytes() -> u64 {
    if cfg!(target_arch = "x86_64") { PAGE as u64 } else { rustix::param::page_size() as u64 }
}

/// Returns how many [`PAGE`]s a kernel page holds. The rest of the daemon counts in units of 4 KiB.
pub(crate) fn subpages() -> u64 {
    page_bytes() / PAGE as u64
}

/// Returns a path under which this process can open a descriptor's file again.
pub(crate) fn fd_path(file: impl AsFd) -> String {
    format!("/proc/self/fd/{}", file.as_fd().as_raw_fd())
}

/// Locks a mutex, even if a thread has panicked while it held it.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
