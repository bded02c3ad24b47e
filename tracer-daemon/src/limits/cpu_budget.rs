//! Limits the CPU time of one kind of the daemon's work, with a token bucket.

use std::time::Instant;

use crate::system::thread_seconds;

pub(crate) struct CpuBudget {
    /// The work may take this share of one core. The burst is the largest balance, in seconds.
    share: f64,
    burst: f64,
    balance: f64,
    since: Instant,
}

impl CpuBudget {
    pub(crate) fn new() -> Self {
        Self::with(0.02, 2.0)
    }

    pub(crate) fn with(share: f64, burst: f64) -> Self {
        Self { share, burst, balance: burst, since: Instant::now() }
    }

    /// Whether the work may run now. Optional work runs only while the balance is over half of the burst.
    pub(crate) fn allows(&mut self, is_needed: bool) -> bool {
        let passed = std::mem::replace(&mut self.since, Instant::now()).elapsed();
        self.balance = (self.balance + passed.as_secs_f64() * self.share).min(self.burst);
        self.balance > if is_needed { 0.0 } else { self.burst / 2.0 }
    }

    pub(crate) fn spend<T>(&mut self, work: impl FnOnce() -> T) -> T {
        let (began, result) = (thread_seconds(), work());
        self.balance -= thread_seconds() - began;
        result
    }
}
