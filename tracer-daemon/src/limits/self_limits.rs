//! Keeps the daemon's own memory from pushing a job over a limit that they share.

use std::time::{Duration, Instant};

use rustix::process::{Resource, Rlimit, setrlimit};
use tracer_host::limits::MemoryLimits;
use tracer_model::Pid;
use tracer_model::budget::BudgetLimit;
use tracer_model::units::bytes;

use crate::error::RequestError;

/// A trace gives its memory back once less than this is free under the shared limits.
const RESERVE: u64 = 24 << 20;
/// Starting a trace takes about this much memory.
const MIN_TO_START: u64 = 32 << 20;
const RAISED_NICENESS: i32 = -10;

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub(crate) struct TableSizes {
    pub(crate) ring_bytes: u64,
    /// The number of blocks in the ledger, at about 50 bytes each.
    pub(crate) blocks: usize,
    pub(crate) mappings: usize,
    /// The number of frames in all stacks, at 4 bytes each. Importing PyTorch takes 7 million.
    pub(crate) stack_frames: usize,
    /// The number of files whose page cache is counted, at about 80 bytes each.
    pub(crate) files: u32,
    /// A larger file's symbols and lines are not read.
    pub(crate) symbol_file_bytes: u64,
}

impl TableSizes {
    /// Sizes a trace's tables by the memory that is free under the limits that the daemon shares with `pid`,
    /// and by the `most` that its worker may take.
    pub(crate) fn choose(pid: Pid, limit: Option<BudgetLimit>, most: u64) -> Result<Self, RequestError> {
        let free = shared_headroom(pid);
        if free < RESERVE + MIN_TO_START {
            return Err(RequestError::Busy(format!(
                "only {} of memory is left, and tracing would take it from the job. Run leakline outside the \
                 job's cgroup or container, or attach earlier next time",
                bytes(free as i64)
            )));
        }
        Ok(Self::within(free.min(most), limit))
    }

    fn within(free: u64, limit: Option<BudgetLimit>) -> Self {
        let usual = BudgetLimit::default();
        // The budget limits how fast events can come.
        let (ring_bytes, blocks) = match limit {
            None => (256 << 20, 7_000_000),
            Some(it) if it.burst_seconds > usual.burst_seconds || it.share > usual.share => {
                (64 << 20, 1_800_000)
            }
            Some(_) => (8 << 20, 1_800_000),
        };
        let part = free / 16;
        Self {
            ring_bytes: 1 << part.clamp(4 << 20, ring_bytes).ilog2(),
            blocks: (part / 50).min(blocks) as usize,
            mappings: (part / 100).min(500_000) as usize,
            stack_frames: (part / 4).min(16_000_000) as usize,
            files: (part / 160).min(tracer_common::config::MAX_CACHED_FILES.into()) as u32,
            symbol_file_bytes: free / 2,
        }
    }
}

/// Returns the bytes that are free under the limits that the daemon shares with a process.
fn shared_headroom(pid: Pid) -> u64 {
    MemoryLimits::of(pid).shared_with_self().headroom().map_or(u64::MAX, |room| room.free_bytes)
}

/// Returns how many nodes, of about 64 bytes each, a holder search of a process may have now.
pub(crate) fn max_search_nodes(pid: Pid) -> usize {
    (shared_headroom(pid) / 8 / 64).min(6_000_000) as usize
}

/// Asks the kernel to kill this process, rather than any other, when memory runs out.
pub(crate) fn raise_oom_score() {
    if let Err(error) = std::fs::write("/proc/self/oom_score_adj", "1000") {
        tracing::warn!(
            "cannot raise oom_score_adj, so the kernel may kill a job before this daemon: {error}"
        );
    }
}

/// Raises the calling thread's priority, if it may.
pub(crate) fn raise_priority() {
    let _ = rustix::process::setpriority_process(Some(rustix::thread::gettid()), RAISED_NICENESS);
}

/// Puts the calling thread before all ordinary ones, and beyond the reach of a cgroup's limit on CPU time. Where
/// real-time priority is not allowed, it gets what [`raise_priority`] gives.
pub(crate) fn use_real_time() {
    raise_priority();
    // SAFETY: the parameters are valid for the call, and 0 means the calling thread.
    if unsafe { libc::sched_setscheduler(0, libc::SCHED_FIFO, &libc::sched_param { sched_priority: 1 }) } != 0
    {
        tracing::info!("no real-time priority: {}", std::io::Error::last_os_error());
    }
}

/// Lets [`raise_priority`] work after this process has given up its capabilities.
pub(crate) fn allow_raised_priority() {
    let ceiling = Some((20 - RAISED_NICENESS) as u64);
    let _ = setrlimit(Resource::Nice, Rlimit { current: ceiling, maximum: ceiling });
}

/// Makes outgrown tables return to the kernel. By default, glibc learns to keep freed blocks of up to 32 MiB.
pub(crate) fn set_mmap_threshold() {
    // SAFETY: it takes no pointer, and glibc allows the call at any time.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 1 << 20)
    };
}

/// Watches the limits that the daemon shares with a job. Where the kernel kills a whole cgroup at once, as
/// under Kubernetes, [`raise_oom_score`] alone would not save the job.
pub(crate) struct HeadroomMonitor {
    limits: MemoryLimits,
    next: Instant,
}

impl HeadroomMonitor {
    pub(crate) fn new(pid: Pid) -> Self {
        Self { limits: MemoryLimits::of(pid).shared_with_self(), next: Instant::now() }
    }

    pub(crate) fn is_low(&mut self) -> bool {
        if Instant::now() < self.next {
            return false;
        }
        let free = self.limits.headroom().map_or(u64::MAX, |room| room.free_bytes);
        // Check again before the rest can be used up. Few jobs touch more than 2 GiB a second.
        self.next = Instant::now() + Duration::from_millis((free >> 21).min(1000));
        free < RESERVE
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn full_tables_take_under_a_third_of_what_is_left() {
        for free in [RESERVE + MIN_TO_START, 200 << 20, 4 << 30] {
            let sizes = TableSizes::within(free, None);
            let tables =
                sizes.blocks * 50 + sizes.mappings * 100 + sizes.stack_frames * 4 + sizes.files as usize * 80;
            assert!(sizes.ring_bytes + tables as u64 <= free / 3, "{sizes:?}");
        }
    }
}
