//! Judges memory that comes and goes within an epoch.

use std::ops::Range;

use tracer_model::{Memory, Pool};

use super::{Judge, Judged};
use crate::report::{Cause, Verdict};
use crate::sites::Kind;
use crate::timeline::Point;
use crate::trend::{self, Shape};

const MIN_HEIGHT: f64 = 16.0 * 1024.0 * 1024.0;
/// Every forked interpreter copies tens of MiB as it gets going.
const MIN_COPIED: i64 = 64 << 20;
/// A peak that leaves less than this share of a limit is near it.
const NEAR: f64 = 0.1;

fn in_ram(point: &Point) -> u64 {
    point.footprint.host_bytes
}

impl<'a> Judge<'a> {
    pub(super) fn weigh_peaks(&mut self) {
        let piles = self.recurring(in_ram, |points| {
            points.last().and_then(|end| end.epoch.as_ref()).map_or(0, |end| end.piled_bytes)
        });
        let peak = piles.map(|piles| (Cause::PileUp, piles)).or_else(|| Some((Cause::Spike, self.spike()?)));
        if let Some((cause, (height, epochs, points))) = peak {
            self.list_peak(Verdict::Peak, cause, height, epochs, points);
        }
        self.weigh_device_piles();
        let copies = self.recurring(in_ram, |points| {
            let most = points.iter().map(|point| point.footprint.peak_copied_bytes).max().unwrap_or(0);
            let least = points.iter().filter_map(|point| Some(point.footprint.causes?.copy_on_write)).min();
            most.saturating_sub(least.unwrap_or(most))
        });
        if let Some((height, epochs, points)) =
            copies.filter(|_| !self.has(|verdict| verdict == Verdict::CopyOnWrite))
        {
            let copied = self.groups.iter().filter(|group| group.kind == Kind::Clue(Pool::Copied));
            let mut histories = copied.flat_map(|group| group.histories());
            if histories.any(|history| history.change(&points).bytes >= MIN_COPIED) {
                self.list_peak(Verdict::CopyOnWrite, Cause::Copies, height, epochs, points);
            }
        }
        if !self.has(Verdict::is_harmful) {
            self.weigh_last_rise();
        }
    }

    fn weigh_device_piles(&mut self) {
        let live =
            |point: &Point| point.devices.iter().map(|used| used.live_bytes).fold(0, u64::saturating_add);
        let piled = |points: &[Point]| {
            points.last().and_then(|end| end.epoch.as_ref()).map_or(0, |end| end.device_piled_bytes)
        };
        if let Some((height, epochs, points)) = self.recurring(live, piled) {
            let whole = self.finding(Verdict::Peak, Cause::PileUp, &[], Shape::Flat);
            let whole = Judged { points, epochs, height, memory: Memory::Device, ..whole };
            self.findings.extend(self.by_clue(whole, Pool::AtDevicePeak));
        }
    }

    fn list_peak(
        &mut self,
        verdict: Verdict,
        cause: Cause,
        height: f64,
        epochs: usize,
        points: Range<usize>,
    ) {
        let whole = Judged { points, epochs, height, ..self.finding(verdict, cause, &[], Shape::Flat) };
        self.findings
            .extend(self.by_clue(whole, if cause == Cause::Copies { Pool::Copied } else { Pool::AtPeak }));
    }

    /// The usual height of what reaches a quarter of the job in two epochs or more, with their number and points.
    fn recurring(
        &self,
        size: fn(&Point) -> u64,
        height: impl Fn(&[Point]) -> u64,
    ) -> Option<(f64, usize, Range<usize>)> {
        let points = &self.boundaries.timeline.points;
        let heights = self
            .boundaries
            .timeline
            .true_epochs()
            .map(|epoch| (height(&points[epoch.clone()]) as f64, epoch));
        let is_large = |(height, epoch): &(f64, Range<usize>)| {
            let size = size(&points[epoch.end - 1]).min(size(&points[epoch.start - 1]));
            *height >= MIN_HEIGHT.max(size as f64 / 4.0)
        };
        let (heights, epochs): (Vec<_>, Vec<_>) = heights.filter(is_large).unzip();
        let [first, .., last] = &epochs[..] else { return None };
        Some((trend::median(heights), epochs.len(), first.start..last.end))
    }

    /// The highest spike that came near a limit and was released again.
    fn spike(&self) -> Option<(f64, usize, Range<usize>)> {
        let points = &self.boundaries.timeline.points[..self.boundaries.span().end];
        let (mut floor, mut best) = (f64::INFINITY, None::<(f64, usize)>);
        // The first point of a range has the peak of the epoch before.
        let shown = self.boundaries.timeline.shown_points().start;
        let (first, start) = (shown + usize::from(shown > 0), points.get(shown)?.footprint.host_bytes as f64);
        for (index, Point { footprint, .. }) in points.iter().enumerate().skip(first).rev() {
            let (peak, host) = (footprint.peak_bytes as f64, footprint.host_bytes as f64);
            floor = floor.min(host);
            let height = peak - floor.max(start);
            let is_near = footprint.headroom.is_some_and(|room| {
                let left = room.free_bytes as f64 + host - peak;
                left < NEAR * room.limit_bytes as f64 && height >= left.max(MIN_HEIGHT)
            });
            if is_near && best.is_none_or(|(highest, _)| height > highest) {
                best = Some((height, index));
            }
        }
        best.map(|(height, index)| (height, 1, self.boundaries.timeline.stretch(index)))
    }

    /// A job that was killed without a trend died of whatever it last allocated.
    fn weigh_last_rise(&mut self) {
        let timeline = self.boundaries.timeline;
        let Some(&(_, death)) = timeline
            .kills
            .first()
            .filter(|(_, death)| timeline.narrowed.is_none() || *death < timeline.judged_points())
        else {
            return;
        };
        let mut points = timeline.stretch(death);
        // A spike can span several arbitrary epochs.
        let is_rising = |index: usize| {
            let [before, after] =
                [timeline.stretch(index).start - 1, index].map(|index| &timeline.points[index]);
            let is_arbitrary = after.epoch.as_ref().is_some_and(|epoch| epoch.clock.is_arbitrary());
            is_arbitrary
                && after.footprint.host_bytes as f64 > before.footprint.host_bytes as f64 + MIN_HEIGHT
        };
        while points.start > 1 && is_rising(points.start - 1) {
            points.start = timeline.stretch(points.start - 1).start;
        }
        let at_peak = self.groups.iter().filter(|group| group.kind == Kind::Clue(Pool::AtPeak));
        let allocated: f64 = at_peak.map(|group| group.gain(&points)).sum();
        if allocated >= MIN_HEIGHT.max(NEAR * timeline.points[points.start - 1].footprint.host_bytes as f64) {
            self.list_peak(Verdict::Peak, Cause::Spike, allocated, 1, points);
        }
    }
}
