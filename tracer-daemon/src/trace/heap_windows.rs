//! Keeps the heap probes within the budget. They stay on while they are cheap, and otherwise come on only in windows.

use tracer_collect::overhead::budget::Budget;
use tracer_collect::overhead::probe_schedule::{ProbeSchedule, ProbeSet, WindowPlan, WindowResult};
use tracer_model::budget::BudgetLimit;
use tracer_model::{NoticeCode, Overhead, Pid};

use super::job_clock::JobClock;
use super::tracker::Tracker;
use crate::job::table::Job;
use crate::measure::MeasureEvent;

/// A window closes early once it has seen this many blocks kept. Half as many are enough to name a site.
const ENOUGH_BLOCKS: usize = 8;
const MIN_WINDOW_NS: u64 = 200_000_000;
/// The sites of a pile-up are looked for only if it has at least this many bytes.
const MIN_PILE_UP: u64 = 16 << 20;
/// At most this many seconds of the balance are left for the windows on tensors, which cannot use more.
const MAX_TENSOR_RESERVE: f64 = 2.0;
/// The slow removal of probes can explain that the budget is exceeded by this many seconds.
const MAX_OVERDRAFT: f64 = 2.0;
/// The traps on aligned blocks alone are so far apart that each finds the caches cold, and costs this much more.
const SPARSE_FACTOR: f64 = 1.6;

struct HeapWindow {
    plan: WindowPlan,
    opened_ns: u64,
    /// The same moment by the ledger's clock.
    opened_ms: u32,
    /// The window closes when the budget's spending reaches this.
    spend_limit: f64,
}

#[derive(Default)]
pub(super) struct HeapWindows {
    pub(super) budget: Budget,
    /// What the probes have cost at the prices of frequent traps.
    counted: f64,
    clock: JobClock,
    schedule: ProbeSchedule,
    open: Option<HeapWindow>,
    count: u64,
    /// When the first heap lost its probes, in seconds of the trace.
    estimated_since: Option<f64>,
    /// The size of the largest pile-up whose sites are known.
    explained_pile_up: u64,
}

impl HeapWindows {
    pub(super) fn new(limit: Option<BudgetLimit>) -> Self {
        Self { budget: Budget::new(limit), ..Self::default() }
    }

    /// Returns what tracing has cost the job so far, given the seconds that sampling has added.
    pub(super) fn overhead(&self, sampling_seconds: f64) -> Overhead {
        Overhead {
            added_seconds: self.budget.spent + sampling_seconds,
            running_seconds: self.budget.running,
            delay_seconds: self.budget.delay.max(0.0),
            windows: self.count,
            estimated_since: self.estimated_since,
        }
    }

    /// Raises the budget by its share of the time for which the job has run.
    pub(super) fn accrue(&mut self, tracker: &Tracker, now_ns: u64) {
        let times = self.clock.read(tracker.job.processes.keys().copied(), tracker.seconds(now_ns));
        times.into_iter().for_each(|times| self.budget.advance(times));
    }

    /// Takes the seconds that all probes have cost so far, and turns the heap probes off if that is too much.
    /// `were_removed` says that the broker has done so already.
    pub(super) fn charge(&mut self, spent: f64, were_removed: bool, tracker: &mut Tracker, now_ns: u64) {
        self.budget.spent += (spent - std::mem::replace(&mut self.counted, spent)) * self.price_factor();
        if !tracker.job.is_throttled && (were_removed || !self.budget.allows_constant_probes(0.0)) {
            tracker.job.throttle();
        } else if were_removed {
            self.close_window(tracker, now_ns);
        }
    }

    fn price_factor(&self) -> f64 {
        let is_sparse = self.open.as_ref().is_some_and(|window| window.plan.probe_set == ProbeSet::Aligned);
        if is_sparse { SPARSE_FACTOR } else { 1.0 }
    }

    /// Whether the heap probes are off.
    pub(super) fn is_idle(&self, job: &Job) -> bool {
        job.is_throttled && self.open.is_none()
    }

    /// Returns the seconds that the heap probes which are on may still cost.
    pub(super) fn allowance(&self, job: &Job) -> f64 {
        match &self.open {
            Some(window) => (window.spend_limit - self.budget.spent) / self.price_factor(),
            None if job.is_throttled => 0.0,
            None => self.budget.left_for_constant_probes(0.0),
        }
    }

    /// Turns the heap probes off as an epoch ends, if the budget cannot pay for another like it. That is the best
    /// moment to stop, because the same blocks are in flight as at the other ends of epochs.
    pub(super) fn plan_next_epoch(&mut self, tracker: &mut Tracker, now_ns: u64) {
        let cost = self.budget.end_epoch();
        if tracker.job.kernel.is_some()
            && !tracker.job.is_throttled
            && !self.budget.allows_constant_probes(cost)
        {
            tracker.job.throttle();
            self.start_estimates(tracker, now_ns);
        }
    }

    /// Tells the ledger which processes have lost their heap probes. Returns true for the first that have.
    pub(super) fn start_estimates(&mut self, tracker: &mut Tracker, now_ns: u64) -> bool {
        let (was_exact, seconds) = (self.estimated_since.is_none(), tracker.seconds(now_ns));
        for (&pid, process) in tracker.job.processes.iter().filter(|(_, process)| process.is_estimated) {
            tracker.ledger.estimate_heap(pid, process.glibc_data().is_some());
            self.estimated_since.get_or_insert(seconds);
        }
        was_exact && self.estimated_since.is_some()
    }

    /// Notes an epoch that piled up `bytes`. If their sites were not seen, plans a window in the process that rose.
    pub(super) fn on_pile_up(&mut self, bytes: u64, rising_pid: Option<Pid>, window_ns: u64) {
        match rising_pid {
            Some(pid) if bytes >= MIN_PILE_UP.max(2 * self.explained_pile_up) => {
                self.schedule.expect_pile(pid, window_ns)
            }
            Some(_) => {}
            None => self.explained_pile_up = self.explained_pile_up.max(bytes),
        }
    }

    /// Closes the open window if it is over, or opens one if the schedule and the budget allow.
    pub(super) fn update(
        &mut self,
        tracker: &mut Tracker,
        tensor_balance: Option<f64>,
        now_ns: u64,
        is_slow_poll: bool,
    ) {
        if is_slow_poll && self.budget.overdraft() > MAX_OVERDRAFT / 2.0 {
            tracker.job.stop_pinned_probes();
            tracker.job.stop_loader_probes();
        }
        if is_slow_poll && self.budget.overdraft() > MAX_OVERDRAFT {
            let message = "The probes that never come off, on a GPU's driver, on mremap or on the epoch's function, cost more than the \
                 budget. End the trace if that is too much.";
            tracker.job.notices.push(NoticeCode::OverBudget.with(message));
        }
        let Some(HeapWindow { plan, opened_ns, opened_ms, spend_limit }) = self.open else {
            let most = self.budget.most_at_once().min(2.0 * MAX_TENSOR_RESERVE);
            let balance = self.budget.available(tensor_balance.unwrap_or(0.0).clamp(0.0, most / 2.0));
            return if tracker.job.is_throttled {
                self.open_window(tracker, balance, now_ns)
            };
        };
        // In a window for all sizes, the first blocks to be kept need not be the ones that matter.
        let enough = if plan.class.log2().is_some() { ENOUGH_BLOCKS } else { 4 * ENOUGH_BLOCKS };
        let has_enough = || tracker.ledger.count_kept(plan.pid, plan.class, opened_ms).0 >= enough;
        let is_over = self.budget.spent >= spend_limit
            || now_ns - opened_ns >= plan.length_ns
            || !tracker.job.processes.get(&plan.pid).is_some_and(|process| process.is_estimated)
            || is_slow_poll && now_ns - opened_ns >= MIN_WINDOW_NS && has_enough();
        if is_over {
            self.close_window(tracker, now_ns);
        }
    }

    fn open_window(&mut self, tracker: &mut Tracker, balance: f64, now_ns: u64) {
        let Some(plan) = self.schedule.next_window(balance, self.budget.most_at_once() / 3.0, now_ns) else {
            return;
        };
        if tracker.job.open_window(&plan).is_none() {
            return self.schedule.forget(plan.pid);
        }
        tracing::debug!(balance, "window opens: {plan:?}");
        let spend_limit = self.budget.spent + plan.min_balance.max(balance / 2.0);
        let opened_ms = tracker.ledger.open_window(plan.pid);
        self.open = Some(HeapWindow { plan, opened_ns: now_ns, opened_ms, spend_limit });
        self.count += 1;
    }

    fn close_window(&mut self, tracker: &mut Tracker, now_ns: u64) {
        let Some(HeapWindow { plan, opened_ms, opened_ns, .. }) = self.open.take() else { return };
        tracker.job.close_window(plan.pid);
        tracker.ledger.close_window(plan.pid);
        let kept = |class| tracker.ledger.count_kept(plan.pid, class, opened_ms);
        tracing::debug!(spent = self.budget.spent, "window closes: {:?}", kept(plan.class));
        self.schedule.window_closed(&plan, opened_ns..now_ns, |class| match kept(class) {
            (0, _) => WindowResult::Nothing,
            (_, all) if all < ENOUGH_BLOCKS / 2 => WindowResult::TooFew,
            _ => WindowResult::Enough,
        });
    }

    /// Forgets a process that has ended or replaced its program.
    pub(super) fn forget(&mut self, pid: Pid, job: &mut Job) {
        self.schedule.forget(pid);
        if self.open.take_if(|window| window.plan.pid == pid).is_some() {
            job.close_window(pid);
        }
    }

    /// Passes what the measuring thread has seen on to the ledger and the schedule.
    pub(super) fn on_measurement(&mut self, event: MeasureEvent, tracker: &mut Tracker, now_ns: u64) {
        let Tracker { job, ledger, .. } = tracker;
        match event {
            MeasureEvent::Holes(pid, holes) => ledger.set_holes(pid, &holes),
            MeasureEvent::Checked(pid, blocks) => ledger.mark_checked(pid, &blocks),
            MeasureEvent::Sampled(pid, blocks) => ledger.set_counted(pid, blocks),
            MeasureEvent::Live(levels) => {
                for (pid, live, resident) in levels.into_iter().filter(|it| job.processes.contains_key(&it.0))
                {
                    ledger.set_measured(pid, live);
                    self.schedule.feed_rss(pid, resident, now_ns);
                }
            }
            MeasureEvent::Uncountable => {
                let message = "A heap could not be counted by size, because it is in swap, too large or too busy. Only its \
                     total is followed while it has no probes. Use `leakline run`, or as root raise --burst.";
                job.notices.push(NoticeCode::HeapUncounted.with(message));
            }
            MeasureEvent::Counted(censuses) => {
                let exec_id = |pid| job.processes.get(&pid).map(|process| process.started_ns);
                let current = censuses.iter().filter(|census| exec_id(census.pid) == Some(census.exec_id));
                current.for_each(|census| self.schedule.feed_census(census, now_ns));
            }
        }
    }
}
