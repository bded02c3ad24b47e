//! Judges memory that comes and goes within an epoch.

use std::collections::BTreeMap;
use std::ops::Range;

use rustc_hash::{FxHashMap, FxHashSet};
use tracer_model::{Hint, Language, Memory, Pid};

use super::Analyzer;
use super::kinds::{Cause, Verdict};
use super::raw_finding::RawFinding;
use crate::constants::{LARGE_RATIO, MIN_COPIED, MIN_PEAK, PEAK_SHARE};
use crate::series::sites::{self, GroupKind};
use crate::stats::{self, Trend};
use crate::timeline::site::Site;
use crate::timeline::{EpochEnd, Point};

/// A peak's height, the number of epochs that reached it, and the points of those epochs.
type Peak = (f64, usize, Range<usize>);

fn in_ram(point: &Point) -> u64 {
    point.footprint.host_bytes
}

fn epoch_of(points: &[Point]) -> Option<&EpochEnd> {
    points.last()?.epoch.as_ref()
}

impl<'a> Analyzer<'a> {
    pub(super) fn check_peaks(&mut self) {
        let (points, helpers) = (&self.boundaries.timeline.points, self.helper_bytes());
        let piled = |epoch: Range<usize>| {
            let in_helpers =
                helpers.range(epoch.clone()).map(|(_, bytes)| *bytes).fold(0, u64::saturating_add);
            epoch_of(&points[epoch]).map_or(0, |it| it.piled_bytes).saturating_sub(in_helpers)
        };
        if let Some(pile) = self.recurring_peak(in_ram, piled) {
            self.add_peak(Cause::PileUp, Hint::AtPeak, pile);
        } else if let Some(spike) = self.spike() {
            self.add_peak(Cause::Spike, Hint::AtPeak, spike);
        }
        let on_devices =
            |point: &Point| point.devices.iter().map(|used| used.live_bytes).fold(0, u64::saturating_add);
        let piled = |epoch| epoch_of(&points[epoch]).map_or(0, |it| it.device_piled_bytes);
        if let Some(pile) = self.recurring_peak(on_devices, piled) {
            self.add_peak(Cause::PileUp, Hint::AtDevicePeak, pile);
        }
        let copies = self.recurring_peak(in_ram, |epoch| {
            let points = &points[epoch];
            let most = points.iter().map(|point| point.footprint.peak_copied_bytes).max().unwrap_or(0);
            let least = points.iter().filter_map(|point| Some(point.footprint.causes?.copy_on_write)).min();
            most.saturating_sub(least.unwrap_or(most))
        });
        if let Some(copies) = copies.filter(|_| !self.has(|verdict| verdict == Verdict::CopyOnWrite)) {
            let copied = self.groups.iter().filter(|group| group.kind == GroupKind::Hint(Hint::Copied));
            let mut histories = copied.flat_map(|group| group.histories());
            if histories.any(|history| history.change(&copies.2).bytes as f64 >= MIN_COPIED) {
                self.add_peak(Cause::Copies, Hint::Copied, copies);
            }
        }
        if !self.has(Verdict::is_harmful) {
            self.check_last_rise();
        }
    }

    /// Returns, by point, what brief runs of other programs had at an epoch's peak. A Python job that calls a video
    /// encoder or a compiler in each epoch piles nothing up, however gradually that program starts.
    fn helper_bytes(&self) -> BTreeMap<usize, u64> {
        let timeline = self.boundaries.timeline;
        let mut sightings = FxHashMap::<Pid, usize>::default();
        for (pid, _) in timeline.points.iter().flat_map(|point| &point.processes) {
            *sightings.entry(*pid).or_default() += 1;
        }
        let at_peak = self.groups.iter().filter(|group| group.kind == GroupKind::Hint(Hint::AtPeak));
        // What has no stack was measured for the whole job, and says nothing of one process.
        let parts = at_peak.filter(|group| group.site != Site::Unknown).flat_map(|group| &group.parts);
        let in_python = |stack| timeline.names.frames(stack).iter().any(|it| it.language == Language::Python);
        let pythons = FxHashSet::from_iter(parts.clone().filter(|it| in_python(it.stack)).map(|it| it.pid));
        // The job's own process may have gained nothing by the time of the peak.
        let has_python = timeline.names.has_python();
        let is_helper = |pid| {
            has_python
                && pid != timeline.snapshot.pid
                && !pythons.contains(&pid)
                && sightings.get(&pid) <= Some(&1)
        };
        let mut bytes = BTreeMap::<usize, u64>::new();
        for (point, amount) in parts.filter(|it| is_helper(it.pid)).flat_map(|it| &it.history.changes) {
            let sum = bytes.entry(*point as usize).or_default();
            *sum = sum.saturating_add(amount.bytes.max(0) as u64);
        }
        bytes
    }

    /// Returns what the job's blocks gain from the start of an epoch to its peak, on average over a trend's window.
    pub(super) fn temporary_bytes(&self, trend: &Trend) -> f64 {
        let [start, end] = [trend.window.start, trend.window.end].map(|at| self.point_after(at));
        sites::hinted_bytes(self.groups, Hint::AtPeak, &(start..end)) / trend.window.len().max(1) as f64
    }

    fn add_peak(&mut self, cause: Cause, hint: Hint, (bytes, rises, points): Peak) {
        let verdict = if cause == Cause::Copies { Verdict::CopyOnWrite } else { Verdict::Peak };
        let memory = if hint == Hint::AtDevicePeak { Memory::Device } else { Memory::Host };
        let trend = Trend { bytes, rises, ..Trend::default() };
        let whole = RawFinding { verdict, cause, memory, points, trend, ..RawFinding::default() };
        let unnamed = sites::find(self.groups, GroupKind::Hint(hint), Site::Unknown);
        self.add_by_hint(unnamed.map_or(whole.clone(), |group| whole.share(group, 1.0)), hint);
    }

    /// Lists a stack that repeatedly grows and is freed as a peak, when the job's own epochs are not known.
    pub(super) fn check_sawtooth(&mut self, stacks: &[RawFinding<'a>]) {
        let size = self.boundaries.at().map(in_ram).min().unwrap_or(0) as f64;
        let is_high = |it: &&RawFinding<'_>| it.trend.sawtooth >= MIN_PEAK.max(PEAK_SHARE * size);
        let is_arbitrary = self.boundaries.clock.is_synthetic() && !self.boundaries.is_fallback;
        let highest = stacks.iter().filter(is_high).max_by_key(|it| it.trend.sawtooth as u64);
        let Some(it) = highest.filter(|_| is_arbitrary).cloned() else { return };
        let top = it.levels.iter().zip(&self.boundaries.points).max_by_key(|(level, _)| **level as i64);
        let points = 0..top.map_or(0, |(_, point)| point + 1);
        let trend = Trend { bytes: it.trend.sawtooth, ..Trend::default() };
        let peak = RawFinding { verdict: Verdict::Peak, cause: Cause::PileUp, trend, points, ..it };
        self.result.findings.push(peak);
    }

    /// Returns the usual height of a peak that reaches `PEAK_SHARE` of the job in two epochs or more.
    fn recurring_peak(&self, size: fn(&Point) -> u64, height: impl Fn(Range<usize>) -> u64) -> Option<Peak> {
        let points = &self.boundaries.timeline.points;
        let epochs = self.boundaries.timeline.job_epochs();
        let heights = epochs.map(|epoch| (height(epoch.clone()) as f64, epoch));
        let is_large = |(height, epoch): &(f64, Range<usize>)| {
            let size = size(&points[epoch.end - 1]).min(size(&points[epoch.start - 1]));
            *height >= MIN_PEAK.max(PEAK_SHARE * size as f64)
        };
        let (heights, epochs): (Vec<_>, Vec<_>) = heights.filter(is_large).unzip();
        let [first, .., last] = &epochs[..] else { return None };
        Some((stats::median(heights), epochs.len(), first.start..last.end))
    }

    /// Returns the highest spike that came near a limit and was released again.
    fn spike(&self) -> Option<Peak> {
        let points = &self.boundaries.timeline.points[..self.boundaries.span().end];
        let (mut floor, mut best) = (f64::INFINITY, None::<(f64, usize)>);
        // The first point of a range of epochs holds the peak of the epoch before it.
        let shown = self.boundaries.timeline.shown_points().start;
        let (first, start) = (shown + usize::from(shown > 0), points.get(shown)?.footprint.host_bytes as f64);
        for (index, Point { footprint, .. }) in points.iter().enumerate().skip(first).rev() {
            let (peak, host) = (footprint.peak_bytes as f64, footprint.host_bytes as f64);
            floor = floor.min(host);
            let height = peak - floor.max(start);
            let is_near = footprint.headroom.is_some_and(|room| {
                let left = room.free_bytes as f64 + host - peak;
                LARGE_RATIO * left < room.limit_bytes as f64 && height >= left.max(MIN_PEAK)
            });
            if is_near && best.is_none_or(|(highest, _)| height > highest) {
                best = Some((height, index));
            }
        }
        best.map(|(height, index)| (height, 1, self.boundaries.timeline.epoch_points(index)))
    }

    /// Blames the last allocations for the death of a job that was killed without any trend.
    fn check_last_rise(&mut self) {
        let timeline = self.boundaries.timeline;
        let is_judged = |&death: &usize| timeline.selected.is_none() || death < timeline.judged_points();
        let Some(death) = timeline.kills.first().map(|kill| kill.1).filter(is_judged) else { return };
        let mut points = timeline.epoch_points(death);
        // A spike can span several epochs that are not the job's own.
        let is_rising = |index: usize| {
            let [before, after] =
                [timeline.epoch_points(index).start - 1, index].map(|index| &timeline.points[index]);
            let is_arbitrary = after.epoch.as_ref().is_some_and(|epoch| epoch.clock.is_synthetic());
            is_arbitrary && after.footprint.host_bytes as f64 > before.footprint.host_bytes as f64 + MIN_PEAK
        };
        while points.start > 1 && is_rising(points.start - 1) {
            points.start = timeline.epoch_points(points.start - 1).start;
        }
        let allocated = sites::hinted_bytes(self.groups, Hint::AtPeak, &points);
        let size_before = timeline.points[points.start - 1].footprint.host_bytes as f64;
        if allocated >= MIN_PEAK.max(size_before / LARGE_RATIO) {
            self.add_peak(Cause::Spike, Hint::AtPeak, (allocated, 1, points));
        }
    }
}
