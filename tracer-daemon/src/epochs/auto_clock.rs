//! Chooses a clock for a job whose user gave none, and which prints no line like `Epoch 3`.

use rustc_hash::FxHashMap;
use tracer_collect::epochs::cycle_detector::CycleDetector;
use tracer_model::{Clock, Step};

use super::calls::LoaderTracker;

/// The intended duration of a stride, the fixed number of steps that [`Clock::Steps`] makes an epoch.
const STRIDE_NS: u64 = 2_000_000_000;
/// A clock is given up once it has given no mark for ten of its periods, and for at least this long.
const MIN_SILENCE_NS: u64 = 20_000_000_000;
/// A loader with [`MAX_SHORT_RUN`] passes in a row shorter than this restarts at every step, not every epoch.
const MIN_LOADER_NS: u64 = 200_000_000;
const MAX_SHORT_RUN: u32 = 3;

/// A clock of higher rank takes over from one of lower rank.
pub(super) fn rank(clock: Clock) -> u8 {
    match clock {
        Clock::Interval => 0,
        Clock::Steps => 1,
        Clock::Curve => 2,
        Clock::Loader | Clock::Variable => 3,
        Clock::Restart => 4,
        Clock::Output | Clock::Buffer | Clock::Log | Clock::Call | Clock::Manual => 5,
    }
}

enum Stride {
    /// The counter's pace is being measured: its first reading, the time of that, and its latest count.
    Timing(Step, u64, u64),
    Set {
        counter: u32,
        length: u64,
        next: u64,
    },
}

#[derive(Default)]
pub(super) struct AutoClock {
    started_ns: u64,
    pub(super) curve: CycleDetector,
    pub(super) loaders: LoaderTracker,
    /// How many of the loader's passes in a row were too short. Once at [`MAX_SHORT_RUN`], it stays there.
    short_run: u32,
    stride: Option<Stride>,
    /// For each rank, when its clock last offered a mark, and how many of its marks were used.
    last_marks: FxHashMap<u8, (u64, u64)>,
    /// When the current clock is given up, unless it gives another mark first.
    pub(super) expires_ns: Option<u64>,
}

impl AutoClock {
    pub(super) fn new(now_ns: u64) -> Self {
        Self { started_ns: now_ns, ..Self::default() }
    }

    /// Offers a mark from `clock`. Returns the new epoch's number, unless the mark is not to be used.
    pub(super) fn try_mark(&mut self, clock: Clock, current: Clock, now_ns: u64) -> Option<u64> {
        let (last_ns, count) = self.last_marks.entry(rank(clock)).or_insert((self.started_ns, 0));
        let period_ns = now_ns.saturating_sub(std::mem::replace(last_ns, now_ns));
        if clock == Clock::Loader && self.short_run < MAX_SHORT_RUN {
            self.short_run = if period_ns < MIN_LOADER_NS { self.short_run + 1 } else { 0 };
        }
        // A loader in use must mark every restart or be given up, or one epoch would hold two passes.
        let is_too_fast = match self.short_run {
            _ if clock != Clock::Loader => false,
            MAX_SHORT_RUN => true,
            short_passes => short_passes > 0 && current != Clock::Loader,
        };
        if is_too_fast && current == Clock::Loader {
            self.expires_ns = Some(now_ns);
        }
        if rank(clock) < rank(current) || is_too_fast {
            return None;
        }
        *count += 1;
        self.expires_ns = Some(now_ns + MIN_SILENCE_NS.max(10 * period_ns));
        Some(*count)
    }

    /// Whether a reading of the step counter completes a stride.
    pub(super) fn ends_stride(&mut self, step: Step, now_ns: u64) -> bool {
        match &mut self.stride {
            Some(Stride::Set { counter, length, next }) if *counter == step.counter => {
                let is_due = step.count >= *next;
                *next += (step.count + *length).saturating_sub(*next) / *length * *length;
                is_due
            }
            Some(Stride::Timing(first, since_ns, latest)) if first.counter == step.counter => {
                let jump = step.count - std::mem::replace(latest, step.count);
                let elapsed_ns = now_ns.saturating_sub(*since_ns);
                if jump == 0 || elapsed_ns < STRIDE_NS {
                    return false;
                }
                let length =
                    stride((step.count - first.count) as f64 * STRIDE_NS as f64 / elapsed_ns as f64, jump);
                self.stride = Some(Stride::Set { counter: step.counter, length, next: step.count + length });
                true
            }
            _ => {
                self.stride = Some(Stride::Timing(step, now_ns, step.count));
                false
            }
        }
    }
}

/// A round number of steps near `wanted`, adjusted to suit a counter that advances by `jump` at a time.
fn stride(wanted: f64, jump: u64) -> u64 {
    let mut round = (0..15).flat_map(|power| [1, 2, 5].map(|digit| digit * 10u64.pow(power)));
    let length = round.find(|&length| length as f64 >= wanted * 0.7).unwrap_or(1);
    if jump * 8 > length { length.div_ceil(jump) * jump } else { length }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_loader_counts_at_every_restart_or_is_given_up() {
        let (mut auto, mut now_ns) = (AutoClock::new(0), 0);
        let passes = [210, 190, 190, 210, 190, 10, 10, 500].map(|milliseconds| {
            now_ns += milliseconds * 1_000_000;
            auto.try_mark(Clock::Loader, Clock::Loader, now_ns).unwrap_or(0)
        });
        assert_eq!((passes, auto.expires_ns), ([1, 2, 3, 4, 5, 6, 0, 0], Some(now_ns)));
    }

    #[test]
    fn strides_are_round_and_equal() {
        for (jump, tenths, expected) in [(3, 1, [66, 117, 168]), (100, 300, [200, 300, 400])] {
            let mut auto = AutoClock::new(0);
            let counts = (1..).map(|reading| (reading * jump, reading * tenths * 100_000_000));
            let marks =
                counts.filter(|&(count, now_ns)| auto.ends_stride(Step { count, ..Step::default() }, now_ns));
            let marks: Vec<_> = marks.take(3).map(|(count, _)| count).collect();
            assert!(marks.iter().zip(expected).all(|(&mark, near)| mark.abs_diff(near) <= 3), "{marks:?}");
        }
    }
}
