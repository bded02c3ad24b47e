//! Keeps the probes on the frameworks' caching allocators within the budget.
//!
//! They stay on while half of the budget pays for them. After that they come on in windows. Most windows only read
//! the allocator's totals, and once the totals have grown, some windows take the tensors' stacks too.

use std::collections::BTreeMap;

use tracer_collect::overhead::budget::Budget;
use tracer_model::{NoticeCode, Pid};

use super::tracker::Tracker;

/// A window for totals may cost this many seconds, and so may the first window for stacks.
const TOTALS_COST: f64 = 0.03;
const STACKS_COST: f64 = 0.08;
/// A window for stacks may cost twice as much at every other try. After this many, the search pauses as if it had succeeded.
const MAX_TRIES: u32 = 9;
/// The longest that each kind of window lasts. The floor of the totals is taken over the first of these times.
const TOTALS_NS: u64 = 1_000_000_000;
const STACKS_NS: u64 = 4_000_000_000;
/// Sites are looked for once the tensors have grown by this much, and again whenever the growth has quadrupled.
const MIN_GAIN: u64 = 2 << 20;
const ENOUGH_TENSORS: usize = 4;
/// If a cache had to grow this recently, a leak is under way.
const RECENT_NS: u64 = 200_000_000;

struct TensorWindow {
    pid: Pid,
    has_stacks: bool,
    closes_ns: u64,
    spend_limit: f64,
}

/// The progress of the search for one process's sites.
#[derive(Default)]
struct SiteSearch {
    watched_ns: u64,
    explained_gain: u64,
    tries: u32,
}

#[derive(Default)]
pub(super) struct TensorWindows {
    /// The job's running time, and what these probes had cost, when the heap probes went off.
    start: Option<(f64, f64)>,
    spent: f64,
    open: Option<TensorWindow>,
    searches: BTreeMap<Pid, SiteSearch>,
    floor_ns: u64,
    /// The balance when the last window closed.
    balance_left: f64,
    /// How often the totals of all processes have been read, and when that was last done.
    rounds: u64,
    round_ns: u64,
}

/// Moves every estimated process to the floor of its totals, unless that was done too recently, at `floor_ns`.
/// Returns whether it did.
pub(super) fn apply_floors_if_due(floor_ns: &mut u64, tracker: &mut Tracker, now_ns: u64) -> bool {
    let is_due = now_ns >= *floor_ns + TOTALS_NS;
    if is_due {
        *floor_ns = now_ns;
        let windowed = tracker.job.processes.iter().filter(|(_, process)| process.gpus.is_windowed);
        windowed.for_each(|(&pid, _)| tracker.ledger.apply_tensor_floor(pid));
    }
    is_due
}

impl TensorWindows {
    pub(super) fn is_open_in(&self, pid: Pid) -> bool {
        self.open.as_ref().is_some_and(|window| window.pid == pid)
    }

    /// See [`tracer_model::Span::tensor_readings`].
    pub(super) fn readings(&self) -> u64 {
        if self.searches.is_empty() { 0 } else { self.rounds + 1 }
    }

    /// The seconds that these probes may still take. There is no limit until they have fired and the heap probes are off.
    pub(super) fn balance(&self, budget: &Budget) -> Option<f64> {
        let (since, before) = self.start.filter(|_| self.spent > 0.0)?;
        Some(budget.tensor_limit(since) - (self.spent - before))
    }

    /// Returns the seconds that the tensor probes which are on may still cost.
    pub(super) fn allowance(&self, budget: &Budget) -> f64 {
        let first = || budget.left_for_constant_probes(0.0).max(0.0) + budget.tensor_limit(budget.running);
        let in_window = self.open.as_ref().map_or(0.0, |window| window.spend_limit - self.spent);
        self.balance(budget).unwrap_or_else(first).max(in_window)
    }

    /// Takes the seconds that these probes have cost so far, and opens or closes a window to match.
    /// `were_removed` says that the broker has removed them all.
    pub(super) fn update(
        &mut self,
        spent: f64,
        were_removed: bool,
        budget: &Budget,
        tracker: &mut Tracker,
        now_ns: u64,
    ) {
        self.spent = spent;
        if were_removed {
            self.throttle(tracker);
            tracker.job.replace_tensor_probes();
        }
        if tracker.job.is_throttled || were_removed {
            self.start.get_or_insert((budget.running, spent));
        }
        // What was saved while the job made no tensors must not all be spent in one stretch.
        let most = budget.most_at_once() / 2.0;
        if let Some((since, before)) = &mut self.start {
            *before -= (budget.tensor_limit(*since) - (spent - *before) - most).max(0.0);
        }
        let Some(balance) = self.balance(budget) else { return };
        if balance < 0.0 {
            self.throttle(tracker);
        }
        let processes = &tracker.job.processes;
        self.searches.retain(|pid, _| processes.get(pid).is_some_and(|process| process.gpus.is_windowed));
        // Totals that are read from outside need no window, and a long window gives several floors.
        apply_floors_if_due(&mut self.floor_ns, tracker, now_ns);
        if let Some(window) =
            self.open.take_if(|it| were_removed || spent >= it.spend_limit || now_ns >= it.closes_ns)
        {
            self.balance_left = balance.max(0.0);
            self.close_window(&window, tracker, now_ns);
        } else if self.open.is_none() {
            self.open_window(balance, most, tracker, now_ns);
        }
        if self.searches.values().all(|search| search.watched_ns > self.round_ns) {
            (self.rounds, self.round_ns) = (self.rounds + 1, now_ns);
        }
    }

    /// Turns the probes off in every process in which they still fire all the time.
    fn throttle(&mut self, Tracker { job, ledger, .. }: &mut Tracker) {
        let active = job.processes.iter().filter(|(_, it)| it.gpus.is_active && !it.gpus.is_windowed);
        let active = active.map(|(&pid, it)| (pid, it.gpus.allocators.values().all(|bfc| bfc.has_totals())));
        for (pid, has_totals) in Vec::from_iter(active) {
            job.close_tensor_window(pid);
            ledger.estimate_tensors(pid);
            self.searches.insert(pid, SiteSearch::default());
            let message = "To keep to the budget, tensors were followed by their allocator's totals, and probed only in \
                 windows. Raise --burst or --budget for exact figures.";
            job.notices.push(NoticeCode::TensorsEstimated.with(message));
            let message = "The totals of this TensorFlow's allocator cannot be read, so its tensors are not seen while the \
                 budget keeps their probes off. Use --exact.";
            job.notices.extend((!has_totals).then(|| NoticeCode::TensorsUnseen.with(message)));
        }
    }

    /// Opens a window in the process that has waited longest, if the balance allows. That never exceeds `most`.
    fn open_window(&mut self, balance: f64, most: f64, tracker: &mut Tracker, now_ns: u64) -> Option<()> {
        let (&pid, search) = self.searches.iter_mut().min_by_key(|(_, search)| search.watched_ns)?;
        let gpus = &tracker.job.processes.get(&pid)?.gpus;
        let wants_stacks =
            tracker.ledger.tensor_gain(pid) >= MIN_GAIN.max(search.explained_gain.saturating_mul(4));
        let stacks_cost = (STACKS_COST * f64::from(1 << (search.tries / 2))).min(most / 4.0);
        // Every other try waits a while for the cache to grow, in case the job leaks in only one of its phases.
        let waits = search.tries % 2 == 1 && now_ns > gpus.grew_ns + RECENT_NS;
        let has_stacks = wants_stacks && balance >= if waits { 3.0 * stacks_cost } else { stacks_cost };
        if !has_stacks && gpus.with_tensors.is_empty() && !gpus.allocators.is_empty() {
            search.watched_ns = now_ns;
            return None;
        }
        // While the balance is being saved for stacks, the windows for totals go on at half their pace.
        let needed = if wants_stacks { self.balance_left + 2.0 * TOTALS_COST } else { TOTALS_COST };
        (has_stacks || balance >= needed.min(most / 2.0)).then_some(())?;
        let (cost, length_ns) = if has_stacks { (stacks_cost, STACKS_NS) } else { (TOTALS_COST, TOTALS_NS) };
        let (closes_ns, spend_limit) = (now_ns + length_ns, self.spent + cost);
        (self.open, self.floor_ns) = (Some(TensorWindow { pid, has_stacks, closes_ns, spend_limit }), now_ns);
        tracing::debug!(balance, cost, has_stacks, "window on tensors opens");
        has_stacks.then(|| tracker.ledger.open_tensor_window(pid));
        tracker.job.open_tensor_window(pid, has_stacks)
    }

    fn close_window(
        &mut self,
        window: &TensorWindow,
        Tracker { job, ledger, .. }: &mut Tracker,
        now_ns: u64,
    ) {
        let Some(search) = self.searches.get_mut(&window.pid) else { return };
        search.watched_ns = now_ns;
        job.close_tensor_window(window.pid);
        ledger.apply_tensor_floor(window.pid);
        let found = window.has_stacks.then(|| ledger.close_tensor_window(window.pid));
        tracing::debug!(found, "window on tensors closes");
        if found.is_some_and(|found| found >= ENOUGH_TENSORS || search.tries == MAX_TRIES) {
            (search.explained_gain, search.tries) = (ledger.tensor_gain(window.pid), 0);
        } else {
            search.tries += u32::from(window.has_stacks);
        }
    }
}
