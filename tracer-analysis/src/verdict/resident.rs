//! Checks the ledger's leaks against measured memory, since an allocation takes no RAM until it is written
//! to.

use tracer_model::{Pool, frame_rank};

use super::Analyzer;
use super::caveats::{Remark, SiteRate};
use super::kinds::Verdict;
use super::raw_finding::{RawFinding, total_levels, total_rate};
use crate::constants::{CLEAR_RATIO, LARGE_RATIO, MIN_GROWTH, is_most};
use crate::stats::{self, Shape, TestOptions, Trend, minus, plus};
use crate::timeline::site::Site;

/// Returns the total rate of some findings and the site of the fastest, if they are worth a remark.
pub(super) fn site_rate(findings: &[RawFinding<'_>]) -> Option<SiteRate> {
    let site = findings.iter().max_by_key(|it| it.rate() as i64)?.site();
    let line = if let Some(Site::Line(file, line)) = site { Some((file.into(), line)) } else { None };
    let bytes_per_epoch = total_rate(findings).mean as i64;
    let is_notable = LARGE_RATIO * findings.iter().map(|it| it.trend.bytes).sum::<f64>() >= MIN_GROWTH;
    is_notable.then_some(SiteRate { bytes_per_epoch, line, in_python_objects: site == Some(Site::Arenas) })
}

/// Cuts leaks down to a second measure of the memory that they are in. Returns the parts that were cut off,
/// which have stopped if that measure has stopped.
pub(super) fn cap_to<'a>(leaks: &mut Vec<RawFinding<'a>>, measure: &[f64]) -> Vec<RawFinding<'a>> {
    let Some(largest) = leaks.iter().max_by_key(|leak| leak.trend.bytes as i64) else { return Vec::new() };
    let fit = |levels: &[f64]| stats::fit(largest.trend.within(levels), &[], TestOptions::SINGLE);
    // Fitting the difference removes the noise that both series share.
    let (measured, beyond) = (fit(measure), fit(&minus(&total_levels(&*leaks, measure.len()), measure)));
    // A measure that is flat for now may be waiting for the leak's next step.
    let changes = largest.levels.array_windows().map(|[from, to]| to - from);
    let steps = changes.filter(|&it| LARGE_RATIO * it > largest.rate());
    let (all, next_step) = (total_rate(&*leaks).mean, CLEAR_RATIO * stats::median(steps.collect()));
    // Two or three walks can make nothing firm, but they can show that most of a leak is not there.
    let most = measured.detectable_rate.min(CLEAR_RATIO * measured.rate.high);
    // A walk may come before or after the writes at an epoch's start, so a measure can keep up in a few jumps.
    let keeps_up = matches!(measured.shape, Shape::Unsettled { .. })
        && is_most(measured.bytes, all * largest.trend.window.len() as f64);
    let (mut excess, error) = match () {
        () if beyond.grows() && !beyond.is_released => {
            (beyond.rate.mean, beyond.detectable_rate - beyond.rate.mean)
        }
        () if keeps_up => return Vec::new(),
        () if measured.grows() && all > most => (all - measured.rate.mean, 0.0),
        () if !measured.grows() && all > most + next_step / measured.window.len() as f64 => (all, 0.0),
        () => return Vec::new(),
    };
    // The excess most likely is a whole leak of that size, or else a part of the leak with the largest
    // blocks.
    leaks.sort_by_cached_key(|leak| {
        let blocks = leak.parts.iter().map(|it| it.history.change(&leak.points).blocks);
        let block_size = leak.trend.bytes as i64 / blocks.fold(0, i64::saturating_add).max(1);
        (LARGE_RATIO * ((leak.rate() - excess).abs() - error) > excess, block_size.saturating_neg())
    });
    let shape = if let Shape::Stopped { .. } = measured.shape { measured.shape } else { Shape::Growing };
    let mut cut = Vec::new();
    for leak in leaks.iter_mut() {
        if LARGE_RATIO * excess >= leak.rate() {
            let left = if leak.rate() - excess > error { 1.0 - excess / leak.rate() } else { 0.0 };
            let (part, trend) = (leak.scaled(1.0 - left), Trend { shape, ..leak.trend.scaled(1.0 - left) });
            cut.push(RawFinding { verdict: Verdict::Bounded, trend, ..part });
            (excess, *leak) = (excess - leak.rate(), leak.scaled(left));
        }
    }
    leaks.retain(|leak| leak.rate() > 0.0);
    cut
}

impl<'a> Analyzer<'a> {
    /// Cuts leaks down to the RAM that they take. Returns those that have stopped because RAM has stopped.
    pub(super) fn cap_to_ram(&mut self, leaks: &mut Vec<RawFinding<'a>>) -> Vec<RawFinding<'a>> {
        let names = &self.boundaries.timeline.names;
        let pool = |leak: &RawFinding<'_>| match leak.heaviest() {
            Some((stack, Pool::Mapping)) if frame_rank::is_allocator_growth(&names.frames(stack)) => {
                Pool::Heap
            }
            other => other.map_or(Pool::Heap, |(_, pool)| pool),
        };
        let mut measured = Vec::from_iter(leaks.extract_if(.., |it| !pool(it).is_in_heap()));
        // A walk tells the pages of Python's objects from other mappings, so each kind is held to its own.
        let mut objects = Vec::from_iter(measured.extract_if(.., |it| pool(it) == Pool::Arena));
        let in_objects = self.boundaries.walked(|causes| causes.python_objects);
        let mut cut = cap_to(&mut measured, &minus(&self.outside_heap, &in_objects));
        cut.extend(cap_to(&mut objects, &plus(&in_objects, &self.boundaries.walked(|causes| causes.swap))));
        measured.extend(objects);
        // Other leaks are not cut: they may be filling room that a pool, or an unreadable heap, already had
        // in RAM.
        let is_readable = !self.in_use.is_empty() && !self.ledger_incomplete;
        measured.extend(leaks.extract_if(.., |it| is_readable && pool(it) == Pool::Heap));
        let total = self.boundaries.measured(|footprint| footprint.host_bytes);
        cut.extend(cap_to(&mut measured, if self.in_use.is_empty() { &total } else { &self.in_use }));
        leaks.extend(measured);
        let unused = Vec::from_iter(cut.extract_if(.., |it| it.trend.grows()));
        self.allocated = minus(&self.allocated, &total_levels(&unused, total.len()));
        self.result.remarks.extend(site_rate(&unused).map(Remark::Unwritten));
        cut
    }
}
