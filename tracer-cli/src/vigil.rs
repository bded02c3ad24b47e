//! Sees the job's death when the daemon has gone first, to leave it its memory.

use std::time::Duration;

use tokio::time::Instant;
use tracer_host::limits::Limits;
use tracer_host::process::Handle;
use tracer_model::Pid;

/// A job that outlives the daemon by this long is left to it.
const LONGEST: Duration = Duration::from_secs(60);
const PAUSE: Duration = Duration::from_millis(20);

pub(crate) struct Vigil {
    pid: Pid,
    job: Option<Handle>,
    limits: Limits,
    /// The kernel's count of kills while the daemon would still have told of the job's.
    kills: u64,
    until: Option<Instant>,
}

impl Vigil {
    /// It does nothing for a job that may be on another machine.
    pub(crate) fn new(pid: Pid, is_here: bool) -> Self {
        let limits = Limits::of(pid);
        Self {
            pid,
            job: Handle::open(pid).filter(|_| is_here),
            kills: limits.kills().unwrap_or(0),
            limits,
            until: None,
        }
    }

    pub(crate) fn all_is_well(&mut self) {
        if self.job.as_ref().is_some_and(|job| !job.has_ended()) {
            self.kills = self.limits.kills().unwrap_or(self.kills);
        }
    }

    pub(crate) fn call_off(&mut self) {
        self.until = Some(Instant::now());
    }

    /// Gives the job's PID if it ends, and the kernel has killed for memory meanwhile. A daemon that
    /// `has_died` is one kill; without that one, memory was not the matter.
    pub(crate) async fn keep(&mut self, has_died: bool) -> Option<Pid> {
        let (until, mut kills) = (*self.until.get_or_insert(Instant::now() + LONGEST), 0);
        loop {
            let has_ended = self.job.as_ref()?.has_ended();
            // A cgroup can be removed as soon as its job has ended.
            kills = self.limits.kills().map_or(kills, |count| count.saturating_sub(self.kills));
            if has_ended || has_died && kills == 0 || Instant::now() >= until {
                return (has_ended && kills > u64::from(has_died)).then_some(self.pid);
            }
            tokio::time::sleep(PAUSE).await;
        }
    }
}
