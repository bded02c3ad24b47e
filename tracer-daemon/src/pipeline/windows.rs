//! Keeps the heap probes within the budget: on all the time while it lasts, and then in windows.

use rustc_hash::FxHashMap;
use tracer_core::aim::{Aim, Catch, Target};
use tracer_core::budget::{Allowance, Budget};
use tracer_host::process::cpu_seconds;
use tracer_model::{Notice, Overhead, Pid, SizeClass};

use super::Pipeline;
use super::unseen::caveat;
use crate::survey::News;

/// A window closes early once it has seen this many blocks kept. With half of that, a site is known.
const ENOUGH_BLOCKS: usize = 8;
const MIN_WINDOW_NS: u64 = 200_000_000;
/// A pile is looked for from this size up.
const MIN_PILE: u64 = 16 << 20;
/// Seconds of credit that are left for windows on tensors. Beyond that they have no use for it.
const MAX_TENSOR_RESERVE: f64 = 2.0;

struct Window {
    target: Target,
    opened_ns: u64,
    /// The same, by the ledger's clock.
    opened_ms: u32,
    /// It closes when the budget's spending reaches this.
    most_spent: f64,
}

#[derive(Default)]
pub(super) struct Windows {
    pub(super) budget: Budget,
    pub(super) aim: Aim,
    open: Option<Window>,
    count: u64,
    /// When a heap was first estimated, in seconds of the trace.
    estimated_since: Option<f64>,
    /// The job's CPU time within the trace, and each process's at the last look.
    cpu: (f64, FxHashMap<Pid, f64>),
    earned_ns: u64,
    /// The largest pile whose sites are known.
    named_pile: u64,
}

impl Windows {
    pub(super) fn new(allowance: Option<Allowance>) -> Self {
        Self { budget: Budget::new(allowance), ..Self::default() }
    }
}

impl Pipeline {
    pub(super) fn seconds(&self, now_ns: u64) -> f64 {
        now_ns.saturating_sub(self.started_ns) as f64 / 1e9
    }

    pub(super) fn overhead(&self) -> Option<Overhead> {
        let Windows { budget, count, estimated_since, .. } = &self.windows;
        (self.job.kernel.is_some() || self.sampler.is_some()).then_some(Overhead {
            added_seconds: budget.spent + self.steering.spent,
            running_seconds: budget.running,
            windows: *count,
            estimated_since: *estimated_since,
        })
    }

    /// Credits the budget with the time that the job has run.
    pub(super) fn earn(&mut self, now_ns: u64) {
        // Each process takes about 30 microseconds to look at.
        if now_ns < self.windows.earned_ns + 6_000_000 * self.windows.cpu.1.len() as u64 {
            return;
        }
        self.windows.earned_ns = now_ns;
        let (elapsed, (sum, last)) = (self.seconds(now_ns), &mut self.windows.cpu);
        let times = self.job.processes.keys().filter_map(|&pid| Some((pid, cpu_seconds(pid)?)));
        let before = std::mem::replace(last, times.collect());
        *sum += last
            .iter()
            .map(|(pid, now)| before.get(pid).map_or(0.0, |then| (now - then).max(0.0)))
            .sum::<f64>();
        self.windows.budget.advance(elapsed, *sum);
    }

    /// Charges the budget, and moves the probes as it requires.
    pub(super) fn spend(&mut self, now_ns: u64, is_beat: bool) {
        let Some(kernel) = &self.job.kernel else { return };
        let [spent, on_tensors] = kernel.controls.costs().map(|counts| kernel.prober.prices().of(counts));
        self.windows.budget.spent = spent;
        self.ledger.advance(now_ns.saturating_sub(self.started_ns));
        if !self.job.is_rationed && !self.windows.budget.allows_constant_probes(0.0) {
            self.job.ration();
        }
        self.spend_on_tensors(on_tensors, now_ns);
        if self.enter_estimates(now_ns) {
            // The counts from which changes are measured.
            self.tick(now_ns);
        }
        if is_beat && self.windows.budget.is_overdrawn() {
            let message = "The probes that never come off, on a GPU's driver, on mremap or on the epoch's function, cost more than the \
                 budget. End the trace if that is too much.";
            self.publisher.notify(Notice::remark("over_budget", message.into()));
        }
        match &self.windows.open {
            Some(window) if self.is_over(window, now_ns, is_beat) => self.close_window(now_ns),
            Some(_) => {}
            None if self.job.is_rationed => self.open_window(now_ns),
            None => {}
        }
    }

    /// Tells the ledger of the processes that have lost their heap probes. Says whether these are the first.
    pub(super) fn enter_estimates(&mut self, now_ns: u64) -> bool {
        let estimated = self.job.processes.iter().filter(|(_, process)| process.is_estimated);
        let is_first = estimated
            .map(|(&pid, process)| self.ledger.estimate(pid, process.glibc_data().is_some()))
            .count()
            > 0
            && self.windows.estimated_since.is_none();
        if is_first {
            self.windows.estimated_since = Some(self.seconds(now_ns));
        }
        is_first
    }

    /// An epoch is ending. If the next cannot be afforded, this is the best place to stop: the same
    /// blocks are in flight as at the other boundaries.
    pub(super) fn plan_next_epoch(&mut self, now_ns: u64) {
        let cost = self.windows.budget.cut();
        if !self.job.is_rationed && !self.windows.budget.allows_constant_probes(cost) {
            self.job.ration();
            self.enter_estimates(now_ns);
        }
    }

    /// An epoch has ended that piled up `bytes`, in `riser` if its sites were not seen.
    pub(super) fn note_pile(&mut self, bytes: u64, riser: Option<Pid>, middle_of_next_ns: u64) {
        match riser {
            Some(pid) if bytes >= MIN_PILE.max(2 * self.windows.named_pile) => {
                self.windows.aim.expect_pile(pid, middle_of_next_ns)
            }
            Some(_) => {}
            None => self.windows.named_pile = self.windows.named_pile.max(bytes),
        }
    }

    fn open_window(&mut self, now_ns: u64) {
        let credit =
            self.windows.budget.credit() - self.tensor_credit().unwrap_or(0.0).clamp(0.0, MAX_TENSOR_RESERVE);
        let Windows { budget, aim, .. } = &mut self.windows;
        let Some(target) = aim.target(credit, now_ns) else { return };
        if self.job.open_window(&target).is_none() {
            return aim.forget(target.pid);
        }
        tracing::debug!(credit, "window opens: {target:?}");
        let most_spent = budget.spent + target.stake.max(credit / 2.0);
        let opened_ms = self.ledger.open_window(target.pid);
        self.windows.open = Some(Window { target, opened_ns: now_ns, opened_ms, most_spent });
        self.windows.count += 1;
    }

    fn is_over(&self, window: &Window, now_ns: u64, is_beat: bool) -> bool {
        let (Target { pid, class, length_ns, .. }, age) = (window.target, now_ns - window.opened_ns);
        // Where any size will do, the first blocks to be kept need not be the ones that matter.
        let enough = if class.octave().is_some() { ENOUGH_BLOCKS } else { 4 * ENOUGH_BLOCKS };
        self.windows.budget.spent >= window.most_spent
            || age >= length_ns
            || !self.job.processes.get(&pid).is_some_and(|process| process.is_estimated)
            || is_beat && age >= MIN_WINDOW_NS && self.ledger.found(pid, class, window.opened_ms).0 >= enough
    }

    fn close_window(&mut self, now_ns: u64) {
        let Some(Window { target, opened_ms, opened_ns, .. }) = self.windows.open.take() else { return };
        self.job.close_window(target.pid);
        self.ledger.close_window(target.pid);
        let found = |class: SizeClass| self.ledger.found(target.pid, class, opened_ms);
        tracing::debug!(spent = self.windows.budget.spent, "window closes: {:?}", found(target.class));
        self.windows.aim.closed(&target, opened_ns..now_ns, |class| match found(class) {
            (0, _) => Catch::Nothing,
            (_, all) if all < ENOUGH_BLOCKS / 2 => Catch::Some,
            _ => Catch::Enough,
        });
    }

    /// A process has ended or replaced its program.
    pub(super) fn forget_aim(&mut self, pid: Pid) {
        self.windows.aim.forget(pid);
        if self.windows.open.take_if(|window| window.target.pid == pid).is_some() {
            self.job.close_window(pid);
        }
    }

    /// Takes in what the surveyor has seen.
    pub(super) fn hear(&mut self, news: News, now_ns: u64) {
        match news {
            News::Holes(pid, holes) => self.ledger.pin(pid, &holes),
            News::Gone(pid, claims) => self.ledger.disprove(pid, &claims),
            News::Live(levels) => {
                for (pid, live, resident) in
                    levels.into_iter().filter(|(pid, ..)| self.job.processes.contains_key(pid))
                {
                    self.ledger.sense(pid, live);
                    self.windows.aim.sense(pid, resident, now_ns);
                }
            }
            News::Uncountable => {
                let message = "A heap could not be counted by size, because it is in swap, too large or too busy. Only its \
                     total is followed while the heap probes are off. Raise --burst or --budget, or use `leakline run`.";
                self.publisher.notify(caveat("heap_uncounted", message.into()));
            }
            News::Counted(censuses) => {
                let program = |pid| self.job.processes.get(&pid).map(|process| process.started_ns);
                let current = censuses.iter().filter(|census| program(census.pid) == Some(census.program));
                current.for_each(|census| self.windows.aim.feed(census, now_ns));
            }
        }
    }
}
