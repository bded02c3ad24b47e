//! Adds up the time that a job's processes have had, for the budget.

use rustc_hash::FxHashMap;
use tracer_collect::overhead::budget::JobTimes;
use tracer_host::process::{cpu_seconds, schedule_seconds};
use tracer_model::Pid;

/// The times are read less often by this many seconds for each process, since one takes about 50 microseconds.
const PAUSE_PER_PROCESS: f64 = 0.01;

#[derive(Default)]
pub(super) struct JobClock {
    total: JobTimes,
    /// Each process's part of the [`JobTimes`] at the last reading, from `cpu` to `waited`.
    last: FxHashMap<Pid, [f64; 4]>,
}

impl JobClock {
    /// Returns the job's times, `elapsed` seconds into the trace, unless it is too soon to read them again.
    pub(super) fn read(&mut self, pids: impl Iterator<Item = Pid>, elapsed: f64) -> Option<JobTimes> {
        (elapsed >= self.total.elapsed + PAUSE_PER_PROCESS * self.last.len() as f64).then_some(())?;
        let read = |pid| {
            let ([user, system], [ran, waited]) =
                (cpu_seconds(pid)?, schedule_seconds(pid).unwrap_or_default());
            Some((pid, [user + system, user, ran, waited]))
        };
        let before = std::mem::replace(&mut self.last, pids.filter_map(read).collect());
        for (now, before) in self.last.iter().filter_map(|(pid, now)| Some((now, before.get(pid)?))) {
            let JobTimes { cpu, user, ran, waited, .. } = &mut self.total;
            (0..).zip([cpu, user, ran, waited]).for_each(|(at, sum)| *sum += (now[at] - before[at]).max(0.0));
        }
        self.total.elapsed = elapsed;
        Some(self.total)
    }
}
