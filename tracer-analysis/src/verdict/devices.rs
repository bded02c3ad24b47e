//! Judges GPU memory that grows while the live allocations on it do not.

use tracer_model::{DeviceUse, Ending, Memory};

use super::{Judge, Judged};
use crate::report::{Cause, Verdict};
use crate::trend::{self, MIN_GROWTH, Shape};

/// A cache settles in a few steps. Below this share of it, they mean nothing.
const SHARE_OF_CACHE: f64 = 0.05;
/// A job that ends within this many seconds of a refusal has died of it.
const DYING_SECONDS: f64 = 30.0;

impl<'a> Judge<'a> {
    /// The rate at which the frameworks' own counts of their tensors grow, over all GPUs.
    pub(super) fn counted_on_devices(&self) -> f64 {
        let live =
            |device| trend::slope(&self.boundaries.on_device(device, |used| Some(used.live_bytes))).rate;
        self.boundaries.devices().into_iter().map(live).sum()
    }

    pub(super) fn weigh_devices(&mut self) {
        for device in self.boundaries.devices() {
            let of = |figure: fn(&DeviceUse) -> Option<u64>| self.boundaries.on_device(device, figure);
            let (cached, reserved) =
                (of(|used| Some(used.cached_bytes)), of(|used| Some(used.reserved_bytes())));
            let unseen = of(|used| {
                Some(used.job_bytes?.saturating_sub(used.reserved_bytes()).saturating_sub(used.outside_bytes))
            });
            let peak = |epoch| {
                self.boundaries
                    .devices_in(epoch)
                    .iter()
                    .find(|used| used.device == device)
                    .map(|used| used.peak_bytes.saturating_sub(used.live_bytes) as f64)
            };
            let peaks: Vec<f64> = (1..=self.boundaries.epochs()).filter_map(peak).collect();
            let mut cache = self.cache(&cached, &reserved);
            if let Some(cache) = cache.as_mut().filter(|cache| {
                cache.verdict == Verdict::Fragmentation && trend::slope(&peaks).rate >= cache.rate() / 2.0
            }) {
                cache.verdict = Verdict::Inconclusive;
                let doubt = "Each epoch needs more GPU memory at its peak than the last, and the cache follows that. Look for \
                     inputs that get longer, or for a growing list that is emptied before the epoch ends.";
                self.doubts.push(doubt.into());
            }
            let found = [cache, self.unseen(&unseen, &of(|used| used.job_bytes))];
            let on_device = |finding| Judged { memory: Memory::Device, device, ..finding };
            self.findings.extend(found.into_iter().flatten().map(on_device));
        }
    }

    /// What is reserved does not depend on the moment within a step, so it gives the shape.
    fn cache(&self, cached: &[f64], reserved: &[f64]) -> Option<Judged<'a>> {
        let rise = |levels: &[f64]| Some(levels.last()? - levels.get(1)?);
        let (idle, all) = (rise(cached)?, rise(reserved)?);
        // Beside a leak, a cache runs a segment or so ahead.
        if idle < MIN_GROWTH.max(all / 2.0).max(SHARE_OF_CACHE * reserved[1]) || all < idle / 2.0 {
            return None;
        }
        let shape = trend::classify(reserved).scaled((idle / all).min(1.0));
        let verdict = match shape {
            Shape::Flat => return None,
            Shape::Growing(_) => Verdict::Fragmentation,
            Shape::Filled { .. } => Verdict::Bounded,
            Shape::Unsettled { .. } => Verdict::Inconclusive,
        };
        Some(self.finding(verdict, Cause::Cache, reserved, shape))
    }

    /// Contexts, loaded kernels and graphs take memory through no call that is probed.
    fn unseen(&self, unseen: &[f64], all: &[f64]) -> Option<Judged<'a>> {
        let [Shape::Growing(growth), Shape::Growing(whole)] = [unseen, all].map(trend::classify) else {
            return None;
        };
        (growth.total >= MIN_GROWTH.max(whole.total / 2.0))
            .then(|| self.finding(Verdict::Inconclusive, Cause::Resident, unseen, Shape::Growing(growth)))
    }

    /// Whether the job seems to have died for lack of GPU memory.
    pub(super) fn died_of_refusal(&self) -> bool {
        let timeline = self.boundaries.timeline;
        let since = timeline.refusals.last().zip(timeline.points.last());
        timeline.ending == Some(Ending::JobEnded)
            && since.is_some_and(|(&(_, point), end)| {
                end.seconds < timeline.points[point].seconds + DYING_SECONDS
            })
    }
}
