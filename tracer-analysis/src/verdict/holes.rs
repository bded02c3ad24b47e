//! Judges the holes in the heap.

use tracer_model::{Hint, Pool};

use super::Analyzer;
use super::kinds::{Cause, Verdict};
use super::raw_finding::RawFinding;
use crate::constants::{LARGE_RATIO, MIN_GROWTH, SETTLING_EPOCHS, is_most};
use crate::series::sites;
use crate::stats::{Shape, Trend, minus};

impl Analyzer<'_> {
    /// Attributes growing holes to the leaks in the heap, unless other sites are seen to cause most of them.
    pub(super) fn check_holes(&mut self, holes: &[f64], filled: &[f64]) {
        // The heap minus its blocks is steadier than the holes, which depend on the moment of the walk within
        // a step.
        let heap =
            minus(&self.boundaries.walked(|it| it.live_heap.saturating_add(it.allocator_slack)), filled);
        let beyond = minus(&heap, &self.in_heap);
        let blocks_fill =
            self.result.findings.iter().any(|it| it.cause == Cause::Filling && it.ceiling.is_none());
        let trend = self.fit_both(if blocks_fill { holes } else { &beyond }, holes);
        let all = self.finding(Verdict::Fragmentation, Cause::Holes, trend);
        if !all.trend.is_rising() || !all.trend.is_large() {
            return;
        }
        let hinted = sites::shares(self.groups, Hint::HeapHoles, &all.points);
        let is_seen = is_most(hinted.iter().map(|(group, _)| group.gain(&all.points)).sum(), all.trend.bytes);
        let in_heap = |it: &RawFinding<'_>| it.parts.iter().any(|part| part.pool == Pool::Heap);
        let weight = |it: &RawFinding<'_>| match it.verdict == Verdict::Leak && in_heap(it) {
            true if is_seen => {
                hinted.iter().find(|site| Some(site.0.site) == it.site()).map_or(0.0, |site| site.1)
            }
            true => it.rate(),
            false => 0.0,
        };
        let weights: f64 = self.result.findings.iter().map(weight).sum();
        // A site whose blocks gain next to nothing must not be blamed for the holes as a leak.
        let blamed = self.result.findings.iter().filter(|it| weight(it) > 0.0);
        if LARGE_RATIO * blamed.map(|it| it.trend.bytes).sum::<f64>() >= MIN_GROWTH {
            for it in &mut self.result.findings {
                it.holes = all.trend.scaled(weight(it) / weights).rate;
            }
        } else if all.trend.grows() && !self.check_settling(&all.trend) {
            // Only firm growth counts, because a healthy heap gains holes unevenly while it settles. Beside blocks
            // that may yet turn out to leak, the holes wait for that verdict.
            let may_leak = |it: &&RawFinding<'_>| in_heap(it) && it.trend.is_rising() && it.trend.is_large();
            let mut unsettled = self.result.findings.iter().filter(may_leak).map(|it| it.trend.shape);
            let shape = unsettled.find(|&shape| shape != Shape::Growing).unwrap_or(Shape::Growing);
            let holes = self.finding(Verdict::Fragmentation, Cause::Holes, Trend { shape, ..all.trend });
            self.add_by_hint(holes, Hint::HeapHoles);
        }
    }

    /// Handles a rise of the holes that may only be a heap that is settling, and returns whether it is one. Such
    /// a rise needs more epochs, unless malloc has already given it back to the kernel.
    ///
    /// A healthy heap takes a few times the room that the job's temporary blocks need, one block at a time. Its
    /// steps are then all alike, so a few of them in a row look like growth without any noise.
    pub(super) fn check_settling(&mut self, trend: &Trend) -> bool {
        let needed = SETTLING_EPOCHS.saturating_sub(trend.window.len());
        let may_settle = needed > 0 && trend.bytes < LARGE_RATIO * self.temporary_bytes(trend);
        if may_settle && !trend.is_released {
            let unsettled = Trend { shape: Shape::Unsettled { needed }, ..trend.clone() };
            self.add_by_hint(self.finding(Verdict::Fragmentation, Cause::Holes, unsettled), Hint::HeapHoles);
        }
        may_settle
    }
}
