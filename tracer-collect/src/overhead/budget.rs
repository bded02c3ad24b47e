//! Tracks how much time the probes have added to a job, and how much more they may add.
//!
//! Two limits apply. The balance limits the total, and a second limit keeps any few seconds from being much slower
//! than the rest, since one slow rank holds up a whole cluster.

use std::collections::VecDeque;

use tracer_model::budget::BudgetLimit;

/// The share of time that is set aside for the tracepoints, whose cost is not measured.
const TRACEPOINT_SHARE: f64 = 0.008;
/// The part of the burst that is kept for windows.
const RESERVE: f64 = 0.5;
/// The seconds that tensor probes may always take, so that each allocator is seen at least once.
const TENSOR_BURST: f64 = 0.02;
/// No stretch of this many seconds may be slowed by more than [`STRETCH_FACTOR`] times the budget's share.
const STRETCH_SECONDS: f64 = 5.0;
const STRETCH_FACTOR: f64 = 8.0;
/// The seconds that it may cost to learn that a job allocates too often for constant probes.
const TRIAL_SECONDS: f64 = 0.03;
/// A thread that mostly sleeps can wait for a core far longer than it runs, yet more work would not wait longer.
const MAX_CONTENTION: f64 = 4.0;
/// Traps disturb the caches so much that they can make a job's own code take this many times as long.
const MAX_USER_SLOWDOWN: f64 = 3.0;

/// Returns the part of a limit's share that probes may use, which is at least half.
fn probe_share(limit: BudgetLimit) -> f64 {
    (limit.share - TRACEPOINT_SHARE).max(limit.share / 2.0)
}

/// The time that a job has had since the trace began, in seconds.
#[derive(Clone, Copy, Debug, Default)]
pub struct JobTimes {
    pub elapsed: f64,
    /// The CPU time of all its threads, and the part of that outside the kernel.
    pub cpu: f64,
    pub user: f64,
    /// For how long its main threads have run, and for how long they have waited for a core.
    pub ran: f64,
    pub waited: f64,
}

#[derive(Debug, Default)]
pub struct Budget {
    /// `None` means that there is no limit.
    pub limit: Option<BudgetLimit>,
    /// The seconds of CPU time that probes have added.
    pub spent: f64,
    /// The elapsed seconds by which that has held the job up.
    pub delay: f64,
    /// The job's running time in seconds, without the time in probes.
    pub running: f64,
    /// What had been spent when the epoch began.
    spent_before: f64,
    /// The readings of the latest stretch, oldest first, each with what had been spent by then.
    recent: VecDeque<(JobTimes, f64)>,
}

impl Budget {
    pub fn new(limit: Option<BudgetLimit>) -> Self {
        Self { limit, recent: [Default::default()].into(), ..Self::default() }
    }

    pub fn advance(&mut self, now: JobTimes) {
        // Where probes take nearly all of the time, a small error in their prices would leave none for the job.
        let added = |(times, spent): (JobTimes, f64)| spent.min(times.cpu - times.user / MAX_USER_SLOWDOWN);
        let (added_before, added) =
            (self.recent.back().copied().map_or(0.0, added), added((now, self.spent)));
        self.recent.push_back((now, self.spent));
        while self.recent.get(1).is_some_and(|(then, _)| now.elapsed - then.elapsed >= STRETCH_SECONDS) {
            self.recent.pop_front();
        }
        // Threads hit probes in parallel, so the elapsed time loses only the probes' share of CPU time.
        let (stretch, own) = (self.stretch().0, (1.0 - added / now.cpu).max(0.0));
        self.delay += (added - added_before) * self.contention().min(stretch.elapsed / stretch.cpu);
        self.running = self.running.max(now.elapsed.min(now.cpu) * own);
    }

    /// Returns the job's time in the latest stretch, and what has been spent in it.
    fn stretch(&self) -> (JobTimes, f64) {
        let [(from, spent), (to, _)] =
            [self.recent.front(), self.recent.back()].map(|reading| reading.copied().unwrap_or_default());
        let times = JobTimes {
            elapsed: to.elapsed - from.elapsed,
            cpu: to.cpu - from.cpu,
            user: to.user - from.user,
            ran: to.ran - from.ran,
            waited: to.waited - from.waited,
        };
        (times, self.spent - spent)
    }

    /// Returns the elapsed seconds that a second of work takes, which is more than one where the job shares its cores.
    fn contention(&self) -> f64 {
        let times = self.stretch().0;
        if times.ran > 0.0 { (1.0 + times.waited / times.ran).min(MAX_CONTENTION) } else { 1.0 }
    }

    /// Returns what probes may cost within so many seconds. Whoever raises the burst accepts a slower stretch.
    fn most_within(&self, seconds: f64) -> f64 {
        self.limit.map_or(f64::INFINITY, |limit| {
            let added = STRETCH_FACTOR * limit.share;
            let raised = (limit.burst_seconds - BudgetLimit::default().burst_seconds).max(0.0);
            raised + seconds * added / (1.0 + added) / self.contention()
        })
    }

    /// Returns the most that one window can ever be allowed to cost.
    pub fn most_at_once(&self) -> f64 {
        self.most_within(STRETCH_SECONDS)
    }

    fn balance(&self) -> f64 {
        self.limit.map_or(f64::INFINITY, |limit| {
            limit.burst_seconds + probe_share(limit) * self.running - self.spent
        })
    }

    /// Returns the seconds that may be spent now, if `reserved` seconds are left for other probes.
    pub fn available(&self, reserved: f64) -> f64 {
        self.balance().min(self.most_at_once() - self.stretch().1) - reserved
    }

    /// Returns the seconds that tensor probes may have cost since the heap probes went off, `since` seconds
    /// into the job's running time. They get half of the budget from then on.
    pub fn tensor_limit(&self, since: f64) -> f64 {
        self.limit.map_or(f64::INFINITY, |limit| {
            TENSOR_BURST + (limit.burst_seconds * RESERVE + probe_share(limit) * (self.running - since)) / 2.0
        })
    }

    /// Returns the seconds that constant heap probes may still cost, beyond the `planned` ones.
    pub fn left_for_constant_probes(&self, planned: f64) -> f64 {
        let (times, spent) = self.stretch();
        let in_all = self.balance() - planned - self.limit.map_or(0.0, |limit| limit.burst_seconds * RESERVE);
        in_all.min(TRIAL_SECONDS + self.most_within(times.elapsed.min(STRETCH_SECONDS)) - spent)
    }

    /// Whether the heap probes may stay on, if they will cost `more` seconds.
    pub fn allows_constant_probes(&self, more: f64) -> bool {
        self.left_for_constant_probes(more) > 0.0
    }

    /// Returns the seconds by which the budget is exceeded, which are negative if it is not.
    pub fn overdraft(&self) -> f64 {
        self.limit.map_or(0.0, |limit| self.spent - limit.burst_seconds - limit.share * self.running)
    }

    /// Starts a new epoch, and returns the seconds that were spent in the last.
    pub fn end_epoch(&mut self) -> f64 {
        self.spent - std::mem::replace(&mut self.spent_before, self.spent)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_burst(burst_seconds: f64) -> Budget {
        Budget::new(Some(BudgetLimit { burst_seconds, ..BudgetLimit::default() }))
    }

    /// The times of a job with one thread that gets `share` of a core.
    fn busy(elapsed: f64, share: f64) -> JobTimes {
        JobTimes {
            elapsed,
            cpu: elapsed * share,
            user: 0.0,
            ran: elapsed * share,
            waited: elapsed * (1.0 - share),
        }
    }

    #[test]
    fn the_balance_grows_with_the_lesser_of_cpu_and_elapsed_time() {
        for (cpu, running) in [(0.0, 0.0), (40.0, 40.0), (800.0, 100.0)] {
            let mut budget = Budget::new(Some(BudgetLimit { burst_seconds: 0.0, share: 0.108 }));
            budget.advance(JobTimes { elapsed: 100.0, cpu, ..JobTimes::default() });
            assert!((budget.balance() - running / 10.0).abs() < 1e-9, "{budget:?}");
        }
    }

    #[test]
    fn time_in_probes_adds_no_balance_and_half_of_a_raised_burst_is_kept() {
        let mut budget = with_burst(30.0);
        budget.spent = 10.0;
        budget.advance(busy(10.0, 1.0));
        assert_eq!(budget.balance(), 20.0);
        assert_eq!([4.0, 6.0].map(|more| budget.allows_constant_probes(more)), [true, false]);
    }

    #[test]
    fn constant_probes_end_after_a_brief_trial_unless_they_are_cheap() {
        let spent_by_the_end = |share: f64| {
            let mut budget = Budget::new(Some(BudgetLimit::default()));
            let ends = |&step: &u32| {
                budget.spent += share / 100.0;
                budget.advance(busy(f64::from(step) / 100.0, 1.0));
                !budget.allows_constant_probes(0.0)
            };
            (1..360_000).find(ends).map(|_| budget.spent)
        };
        assert!(spent_by_the_end(0.85).unwrap() < 0.05);
        assert_eq!(spent_by_the_end(0.01), None);
    }

    #[test]
    fn spending_all_that_is_available_keeps_to_the_limits_for_a_minute_and_for_each_stretch() {
        // After an hour without windows, the balance would pay for most of a minute.
        for (share, idle_steps) in [(1.0, 0), (0.5, 0), (1.0, 36_000), (0.5, 36_000)] {
            let (mut budget, mut spent) = (Budget::new(Some(BudgetLimit::default())), vec![0.0]);
            for step in 1..=idle_steps + 600 {
                if step > idle_steps {
                    budget.spent += budget.available(0.0).clamp(0.0, 0.08 * share);
                    spent.push(budget.spent);
                }
                budget.advance(busy(f64::from(step) / 10.0, share));
            }
            let slowdown = |added: f64, seconds: f64| seconds * share / (seconds * share - added);
            let worst = spent.windows(51).map(|it| slowdown(it[50] - it[0], 5.0)).fold(0.0, f64::max);
            assert!((1.1..1.2).contains(&worst), "{worst} with {share} of a core");
            assert!(idle_steps > 0 || slowdown(budget.spent, 60.0) + TRACEPOINT_SHARE < 1.05, "{budget:?}");
        }
    }

    #[test]
    fn overpriced_probes_leave_the_job_a_part_of_its_user_time() {
        let mut budget = Budget::new(None);
        budget.spent = 9.0;
        budget.advance(JobTimes { user: 1.5, ..busy(8.0, 1.0) });
        assert_eq!((budget.running, budget.delay), (0.5, 7.5));
    }

    #[test]
    fn the_delay_allows_for_parallel_threads_for_shared_cores_and_for_sleep() {
        let delay = |times| {
            let mut budget = Budget::new(None);
            budget.spent = 1.0;
            budget.advance(times);
            budget.delay
        };
        let parallel = JobTimes { cpu: 16.0, ..busy(4.0, 1.0) };
        let sleepy = JobTimes { elapsed: 4.0, cpu: 1.5, ran: 1.5, ..JobTimes::default() };
        assert_eq!([busy(4.0, 1.0), parallel, busy(4.0, 0.5), sleepy].map(delay), [1.0, 0.25, 2.0, 1.0]);
    }
}
