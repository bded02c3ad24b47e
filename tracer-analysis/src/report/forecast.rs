//! When memory runs out.

use serde::Serialize;
use tracer_model::{DeviceUse, Gpu, Headroom, Limit, Memory, Step};

use super::{Cause, Verdict};
use crate::boundaries::Boundaries;
use crate::trend::{self, MIN_GROWTH};
use crate::verdict::Judged;

/// When the job meets its nearest limit at the present rate, counted from the last judged epoch.
#[derive(Debug, Serialize)]
pub struct Forecast {
    /// The limit that it meets first.
    pub limit: Limit,
    /// The GPU, where that is the limit.
    pub device: Gpu,
    /// The machine, where the job has several.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node: Option<String>,
    /// Its size.
    pub limit_bytes: u64,
    /// What is left of it at an epoch's peak.
    pub headroom_bytes: u64,
    /// In epochs.
    pub epochs: f64,
    /// In seconds.
    pub seconds: f64,
    /// In steps, if the job prints a counter.
    pub steps: Option<u64>,
    /// What that counter will show, if it never starts again.
    pub at_step: Option<u64>,
    /// What it counts up to, if it says so.
    pub last_step: Option<u64>,
}

/// How an epoch converts to time and to steps.
#[derive(Debug, Serialize)]
pub struct Pace {
    /// Its usual length.
    pub seconds: f64,
    /// Its steps, if the job prints a counter.
    pub steps: Option<f64>,
    /// The last reading of a counter that has not restarted.
    #[serde(skip)]
    reading: Option<Step>,
}

impl Pace {
    pub(super) fn of(boundaries: &Boundaries<'_>) -> Self {
        let times: Vec<f64> = boundaries.at().map(|point| point.seconds).collect();
        let last = boundaries.at().next_back().and_then(|point| point.step);
        let readings = boundaries.at().rev().map_while(|point| point.step);
        let alike = readings.take_while(|step| last.is_some_and(|last| last.counter == step.counter));
        let steps = -trend::slope(&alike.map(|step| step.count as f64).collect::<Vec<_>>()).rate;
        Self {
            seconds: trend::slope(&times).rate,
            steps: (steps > 0.0).then_some(steps),
            reading: last.filter(|last| last.count == last.shown),
        }
    }
}

impl Forecast {
    pub(super) fn of(boundaries: &Boundaries<'_>, findings: &[Judged<'_>], pace: &Pace) -> Option<Self> {
        let growing = || {
            findings.iter().filter(|finding| {
                (finding.verdict.is_harmful() || finding.cause == Cause::Resident) && finding.rate() > 0.0
            })
        };
        growing().find(|finding| finding.memory != Memory::Device)?;
        let last = boundaries.at().rev().find(|point| point.footprint.headroom.is_some())?.footprint;
        let (host, peaks) = (boundaries.measured(|footprint| footprint.host_bytes), boundaries.peaks());
        let rate = trend::slope(&host).rate;
        // How far the peaks stand above the line on which the boundaries lie. The first may be warm-up.
        let above = |(index, peak): (usize, &f64)| {
            peak + rate * (peaks.len() - 1 - index) as f64 - last.host_bytes as f64
        };
        let excess = peaks.iter().enumerate().skip(peaks.len() / 3).map(above).fold(0.0, f64::max);
        let in_ram = last.headroom.map(|room| (room, room.free_bytes as f64 - excess, rate));
        let shared: f64 =
            growing().filter(|finding| finding.memory == Memory::Shared).map(Judged::rate).sum();
        let filling = -trend::slope(
            &boundaries.measured(|footprint| footprint.shared_headroom.map_or(0, |room| room.free_bytes)),
        )
        .rate;
        // Shared memory need not be in `/dev/shm`.
        let in_shm = last
            .shared_headroom
            .filter(|_| filling > shared / 2.0)
            .map(|room| (room, room.free_bytes as f64, shared));
        let is_firm = |&(_, _, rate): &(Headroom, f64, f64)| rate * boundaries.epochs() as f64 >= MIN_GROWTH;
        let ends = in_ram
            .into_iter()
            .chain(in_shm)
            .filter(is_firm)
            .map(|(room, left, rate)| (room, left.max(0.0), rate));
        let (room, left, rate) = ends.min_by(|a, b| (a.1 / a.2).total_cmp(&(b.1 / b.2)))?;
        Some(Self::after(room, left, rate, pace))
    }

    pub(super) fn on_devices(
        boundaries: &Boundaries<'_>,
        findings: &[Judged<'_>],
        pace: &Pace,
    ) -> Option<Self> {
        let has = |verdict| {
            findings.iter().any(|finding| finding.memory == Memory::Device && finding.verdict == verdict)
        };
        let leaks = has(Verdict::Leak);
        let last = boundaries.epochs().checked_sub(1).filter(|_| leaks || has(Verdict::Fragmentation))? + 1;
        let forecast = |used: DeviceUse| {
            // Tensors fill the cache first; but a cache that fragments cannot be used up.
            let taken = |used: &DeviceUse| {
                Some(used.outside_bytes.saturating_add(if leaks {
                    used.live_bytes
                } else {
                    used.reserved_bytes()
                }))
            };
            let rate = trend::slope(&boundaries.on_device(used.device, taken)).rate;
            let in_tensors =
                trend::slope(&boundaries.on_device(used.device, |used| Some(used.live_bytes))).rate;
            let spare = if leaks && in_tensors >= rate / 2.0 {
                used.reserved_bytes().saturating_sub(used.peak_bytes)
            } else {
                0
            };
            let room = Headroom {
                limit: Limit::Device,
                limit_bytes: used.capacity_bytes?,
                free_bytes: used.free_bytes?,
            };
            (rate * last as f64 >= MIN_GROWTH).then(|| Self {
                device: used.device,
                ..Self::after(room, room.free_bytes as f64 + spare as f64, rate, pace)
            })
        };
        boundaries
            .devices_in(last)
            .into_iter()
            .filter_map(forecast)
            .min_by(|a, b| a.epochs.total_cmp(&b.epochs))
    }

    fn after(room: Headroom, left: f64, rate: f64, pace: &Pace) -> Self {
        let steps = pace.steps.map(|steps| (steps * left / rate) as u64);
        Self {
            limit: room.limit,
            device: None,
            node: None,
            limit_bytes: room.limit_bytes,
            headroom_bytes: left as u64,
            epochs: left / rate,
            seconds: left / rate * pace.seconds,
            steps,
            at_step: pace.reading.zip(steps).map(|(reading, steps)| reading.shown.saturating_add(steps)),
            last_step: pace.reading.and_then(|reading| reading.total),
        }
    }
}
