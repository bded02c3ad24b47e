//! Detects an out-of-memory kill of the job after the daemon has exited to leave it more memory.

use std::time::Duration;

use tokio::time::Instant;
use tracer_host::limits::MemoryLimits;
use tracer_host::process::PidFd;
use tracer_model::Pid;

/// A job that survives the daemon by this long is no longer waited for.
const MAX_WAIT: Duration = Duration::from_secs(60);
const POLL_INTERVAL: Duration = Duration::from_millis(20);

pub(crate) struct OomWait {
    pid: Pid,
    job: Option<PidFd>,
    limits: MemoryLimits,
    /// The kernel's count of OOM kills at the last time when the daemon would still have reported the job's.
    kills: u64,
    deadline: Option<Instant>,
}

impl OomWait {
    /// Unless `is_local`, the job may be on another machine, and [`Self::wait`] returns at once.
    pub(crate) fn new(pid: Pid, is_local: bool) -> Self {
        let limits = MemoryLimits::of(pid);
        let job = PidFd::open(pid).filter(|_| is_local);
        Self { pid, job, kills: limits.oom_kills().unwrap_or(0), limits, deadline: None }
    }

    pub(crate) fn refresh_kills(&mut self) {
        if self.job.as_ref().is_some_and(|job| !job.has_ended()) {
            self.kills = self.limits.oom_kills().unwrap_or(self.kills);
        }
    }

    pub(crate) fn cancel(&mut self) {
        self.deadline = Some(Instant::now());
    }

    /// Returns the job's PID if the job ends and the kernel has killed for memory meanwhile. If the daemon
    /// or its worker `has_died`, one kill is that one's own; if there was no such kill, memory was not the cause.
    pub(crate) async fn wait(&mut self, has_died: bool) -> Option<Pid> {
        let (until, mut kills) = (*self.deadline.get_or_insert(Instant::now() + MAX_WAIT), 0);
        loop {
            let has_ended = self.job.as_ref()?.has_ended();
            // A cgroup can be removed as soon as its job has ended.
            kills = self.limits.oom_kills().map_or(kills, |count| count.saturating_sub(self.kills));
            if has_ended || has_died && kills == 0 || Instant::now() >= until {
                return (has_ended && kills > u64::from(has_died)).then_some(self.pid);
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }
}
