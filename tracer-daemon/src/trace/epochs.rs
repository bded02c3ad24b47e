//! Keeps the state of the epoch that is under way, and counts the whole epochs before it.

use tracer_model::{Clock, Delta, Epoch, merge};

use crate::epochs::Mark;

/// The time between ticks is a thirtieth of the epoch so far, within these bounds.
const MIN_TICK_NS: u64 = 1_000_000_000;
const MAX_TICK_NS: u64 = 30_000_000_000;
/// For this long, a trace that has not found the job's epochs ticks twice as often. A job that is about to end or
/// to be killed then still leaves enough points to judge.
const DENSE_NS: u64 = 8_000_000_000;

#[derive(Default)]
pub(super) struct OpenEpoch {
    label: String,
    clock: Clock,
    started_ns: u64,
    /// Whether the trace saw this epoch start.
    is_whole: bool,
    /// The number of whole epochs that have ended on this clock.
    pub(super) count: u64,
    ticked_ns: u64,
    /// The sum of the deltas that this epoch's ticks have published.
    tick_deltas: Vec<Delta>,
    /// The trace ends after this many whole epochs.
    limit: Option<u64>,
    /// Whether only the job's own epochs count towards the limit, because another node may have them.
    needs_own_epochs: bool,
}

impl OpenEpoch {
    pub(super) fn first(limit: Option<u64>, needs_own_epochs: bool, clock: Clock, now_ns: u64) -> Self {
        let is_whole = clock == Clock::Interval;
        Self {
            clock,
            is_whole,
            started_ns: now_ns,
            ticked_ns: now_ns,
            limit,
            needs_own_epochs,
            ..Self::default()
        }
    }

    /// The index that this epoch has if `mark` ends it. Whole epochs count from 1, and a partial one has 0.
    pub(super) fn index_at(&self, mark: &Mark) -> u64 {
        if self.is_whole && mark.clock == self.clock && mark.ends_whole_epoch { self.count + 1 } else { 0 }
    }

    /// Starts the next epoch. A change of clock starts the count again.
    pub(super) fn restart(&mut self, mark: Mark) {
        self.count = if mark.clock == self.clock { self.count.max(self.index_at(&mark)) } else { 0 };
        (self.label, self.clock, self.is_whole) = (mark.label, mark.clock, true);
        (self.started_ns, self.tick_deltas) = (self.ticked_ns, Vec::new());
    }

    pub(super) fn has_enough(&self) -> bool {
        self.limit == Some(self.count) && !(self.needs_own_epochs && self.clock.is_synthetic())
    }

    pub(super) fn is_tick_due(&self, now_ns: u64, trace_started_ns: u64) -> bool {
        let is_dense = self.clock == Clock::Interval && now_ns < trace_started_ns + DENSE_NS;
        let least = if is_dense { MIN_TICK_NS / 2 } else { MIN_TICK_NS };
        now_ns >= self.ticked_ns + ((self.ticked_ns - self.started_ns) / 30).clamp(least, MAX_TICK_NS)
    }

    /// Returns the end of a new span. It never goes back, though events from different CPUs can be out of order.
    pub(super) fn advance(&mut self, time_ns: u64) -> u64 {
        self.ticked_ns = time_ns.max(self.ticked_ns);
        self.ticked_ns
    }

    /// Takes the changes since the epoch began, and returns the part that no tick has published.
    pub(super) fn since_last_tick(&mut self, deltas: Vec<Delta>) -> Vec<Delta> {
        let published = std::mem::replace(&mut self.tick_deltas, deltas.clone());
        merge(deltas.into_iter().chain(published.into_iter().map(Delta::negated)))
    }

    /// The middle of the next epoch, if this one ends at `end_ns` and the next is equally long.
    pub(super) fn middle_of_next(&self, end_ns: u64) -> u64 {
        end_ns + end_ns.saturating_sub(self.started_ns) / 2
    }

    /// The label, the clock and the length of this epoch so far.
    pub(super) fn describe(&self) -> Epoch {
        let seconds = (self.ticked_ns - self.started_ns) as f64 / 1e9;
        Epoch { label: self.label.clone(), clock: self.clock, seconds, ..Epoch::default() }
    }
}
