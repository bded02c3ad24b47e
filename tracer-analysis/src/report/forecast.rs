//! Forecasts when memory runs out, and whether the job will have finished by then.

use serde::Serialize;
use tracer_model::{DeviceUse, Gpu, Headroom, Limit, Memory, Step};

use crate::constants::{MIN_EPOCHS, is_most};
use crate::series::boundaries::Boundaries;
use crate::stats::{self, Rate, TestOptions};
use crate::timeline::Point;
use crate::verdict::{Analysis, RawFinding, Verdict, total_rate};

/// The delay is an estimate, and must not take all of an epoch's time.
const MAX_SLOWDOWN: f64 = 50.0;

/// When the job meets its nearest limit at the current rate, counted from the last judged epoch.
#[derive(Debug, Serialize)]
pub struct Forecast {
    pub limit: Limit,
    /// The GPU, where that is the limit.
    pub device: Gpu,
    /// The machine, where the job has several.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node: Option<String>,
    pub limit_bytes: u64,
    /// What is left of the limit at an epoch's peak.
    pub headroom_bytes: u64,
    /// The time until the limit, in epochs.
    pub epochs: f64,
    /// That time at the two ends of the rate's 95% interval.
    pub epochs_interval: [f64; 2],
    /// That time in seconds.
    pub seconds: f64,
    /// That time in steps, if the job prints a counter.
    pub steps: Option<u64>,
    /// What the counter will show at the limit, if it never starts again.
    pub at_step: Option<u64>,
    /// What the counter counts up to, if the job prints that.
    pub last_step: Option<u64>,
    /// The epochs that the job has yet to run, if its log says so.
    pub epochs_to_run: Option<f64>,
    /// Whether the job will finish before it meets the limit. It is `None` if the interval allows either.
    pub finishes: Option<bool>,
}

/// How an epoch converts to time and to steps.
#[derive(Debug, Serialize)]
pub struct Pace {
    /// The usual length of an epoch, without the time by which tracing held the job up.
    pub seconds: f64,
    /// That length as the trace saw it.
    #[serde(skip)]
    pub traced_seconds: f64,
    /// The steps in an epoch, if the job prints a counter.
    pub steps: Option<f64>,
    /// The last reading of a counter that has not restarted.
    #[serde(skip)]
    reading: Option<Step>,
}

impl Pace {
    pub(super) fn of(boundaries: &Boundaries<'_>) -> Self {
        let length = |time: fn(&Point) -> f64| stats::rate(&Vec::from_iter(boundaries.at().map(time))).mean;
        let traced_seconds = length(|point| point.seconds);
        let last = boundaries.at().next_back().and_then(|point| point.step);
        let readings = boundaries.at().rev().map_while(|point| point.step);
        let alike = readings.take_while(|step| last.is_some_and(|last| last.counter == step.counter));
        let steps = stats::rate(&alike.map(|step| -(step.count as f64)).collect::<Vec<_>>()).mean;
        Self {
            seconds: length(|point| point.seconds - point.delay_seconds).max(traced_seconds / MAX_SLOWDOWN),
            traced_seconds,
            steps: (steps > 0.0).then_some(steps),
            reading: last.filter(|last| last.count == last.shown),
        }
    }

    /// Returns the epochs that the job's log says are still to come.
    fn epochs_to_run(&self, boundaries: &Boundaries<'_>) -> Option<f64> {
        // Without the job's own epochs, a counter's total may cover only the first epoch.
        let last = boundaries.at().next_back()?.epoch.as_ref().filter(|last| !last.clock.is_synthetic())?;
        let by_steps = || Some(self.reading?.total?.checked_sub(self.reading?.shown)? as f64 / self.steps?);
        let by_epochs = || Some(last.planned?.checked_sub(last.number()?)? as f64);
        by_epochs().or_else(by_steps)
    }
}

/// Returns the harmful growth of RAM, of all kinds together.
pub(super) fn ram_rate(analysis: &Analysis<'_>) -> Rate {
    let in_ram = analysis.rates.iter().filter(|(memory, _)| **memory != Memory::Device);
    in_ram.fold(Rate::default(), |sum, (_, rate)| sum.plus(*rate))
}

fn is_ongoing(finding: &RawFinding<'_>) -> bool {
    finding.trend.is_rising() && !finding.trend.is_released
}

impl Forecast {
    pub(super) fn of(boundaries: &Boundaries<'_>, analysis: &Analysis<'_>, pace: &Pace) -> Option<Self> {
        let in_ram = || analysis.findings.iter().filter(|it| it.memory != Memory::Device && is_ongoing(it));
        let leading = in_ram()
            .find(|it| it.verdict <= Verdict::Inconclusive)
            .filter(|_| boundaries.epochs() >= MIN_EPOCHS)?;
        let unsettled = in_ram().filter(|it| it.verdict == Verdict::Inconclusive);
        let rate = if leading.verdict.is_harmful() { ram_rate(analysis) } else { total_rate(unsettled) };
        let last = boundaries.at().rev().find(|point| point.footprint.headroom.is_some())?.footprint;
        // A buffer that fits goes on taking room until it is full.
        let buffers = || in_ram().filter(|it| it.verdict == Verdict::Bounded);
        let (filling, unfilled) =
            (total_rate(buffers()).mean, buffers().find_map(|it| it.ceiling).map_or(0, |it| it.1));
        let in_ram = last.headroom.map(|room| {
            let left = (room.free_bytes as f64 - boundaries.peak_excess(&leading.trend.window)).max(0.0);
            Self::from_rate(boundaries, pace, room, left, rate, |rate| {
                (left / (rate + filling)).max((left - unfilled as f64) / rate)
            })
        });
        // Shared memory need not be in `/dev/shm`.
        let free =
            boundaries.measured(|footprint| footprint.shared_headroom.map_or(0, |room| room.free_bytes));
        let is_in_shm = |rate: &&Rate| is_most(-stats::rate(leading.trend.within(&free)).mean, rate.mean);
        let shared = analysis.rates.get(&Memory::Shared).filter(is_in_shm);
        let in_shm = last.shared_headroom.zip(shared).map(|(room, &rate)| {
            let left = room.free_bytes as f64;
            Self::from_rate(boundaries, pace, room, left, rate, |rate| left / rate)
        });
        in_ram.into_iter().chain(in_shm).min_by(|a, b| a.epochs.total_cmp(&b.epochs))
    }

    pub(super) fn on_devices(
        boundaries: &Boundaries<'_>,
        findings: &[RawFinding<'_>],
        pace: &Pace,
    ) -> Option<Self> {
        let has = |verdict| {
            findings.iter().any(|it| it.memory == Memory::Device && it.verdict == verdict && is_ongoing(it))
        };
        // A job that has run out may have met a limit of its own, which NVML does not know.
        (!boundaries.timeline.died_of_device_oom()).then_some(())?;
        let leaks = has(Verdict::Leak);
        let last = Some(boundaries.epochs()).filter(|_| leaks || has(Verdict::Fragmentation))?;
        let forecast = |used: DeviceUse| {
            let trend = |figure: &dyn Fn(&DeviceUse) -> u64| {
                let levels = boundaries.on_device(used.device, |used| Some(figure(used)));
                stats::fit(&boundaries.without_old_readings(&levels), &[], TestOptions::SINGLE)
            };
            // Leaked tensors fill the framework's cache first, but a fragmented cache cannot be used up.
            let taken = trend(&|used| {
                used.outside_bytes.saturating_add(if leaks { used.live_bytes } else { used.reserved_bytes() })
            });
            let is_in_tensors = leaks && is_most(trend(&|used| used.live_bytes).rate.mean, taken.rate.mean);
            let spare = if is_in_tensors { used.reserved_bytes().saturating_sub(used.peak_bytes) } else { 0 };
            let (limit_bytes, free_bytes) = used.capacity_bytes.zip(used.free_bytes)?;
            let room = Headroom { limit: Limit::Device, limit_bytes, free_bytes };
            let left = room.free_bytes as f64 + spare as f64;
            (taken.is_rising() && taken.is_large()).then(|| Self {
                device: used.device,
                ..Self::from_rate(boundaries, pace, room, left, taken.rate, |rate| left / rate)
            })
        };
        let forecasts = boundaries.devices_in(last).into_iter().filter_map(forecast);
        forecasts.min_by(|a, b| a.epochs.total_cmp(&b.epochs))
    }

    /// Builds a forecast. `lasts` returns the number of epochs for which `left` bytes last at a given rate.
    fn from_rate(
        boundaries: &Boundaries<'_>,
        pace: &Pace,
        room: Headroom,
        left: f64,
        rate: Rate,
        lasts: impl Fn(f64) -> f64,
    ) -> Self {
        let [earliest, epochs, latest] = [rate.high, rate.mean, rate.low].map(|rate| lasts(rate.max(1.0)));
        let (steps, to_run) =
            (pace.steps.map(|steps| (steps * epochs) as u64), pace.epochs_to_run(boundaries));
        let finishes = |to_run: f64| match () {
            () if to_run > latest => Some(false),
            // Nothing says how many more runs are to follow this one.
            () => (to_run < earliest && boundaries.runs().is_empty()).then_some(true),
        };
        Self {
            limit: room.limit,
            device: None,
            node: None,
            limit_bytes: room.limit_bytes,
            headroom_bytes: left as u64,
            epochs,
            epochs_interval: [earliest, latest],
            seconds: epochs * pace.seconds,
            steps,
            at_step: pace.reading.zip(steps).map(|(reading, steps)| reading.shown.saturating_add(steps)),
            last_step: pace.reading.and_then(|reading| reading.total),
            epochs_to_run: to_run,
            finishes: to_run.and_then(finishes),
        }
    }
}
