//! Judges the RAM that grows beyond what the other findings account for.

use tracer_model::{Causes, Hint, Memory};

use super::Analyzer;
use super::caveats::Doubt;
use super::kinds::{Cause, Verdict};
use super::raw_finding::{RawFinding, total_rate};
use crate::constants::{LARGE_RATIO, MIN_EPOCHS, MIN_GROWTH, is_most};
use crate::series::sites::{self, GroupKind};
use crate::stats::{self, Shape, TestOptions, Trend, minus};
use crate::timeline::site::Site;

impl<'a> Analyzer<'a> {
    /// Judges the RAM in use that the findings so far do not account for.
    pub(super) fn check_unexplained(&mut self, in_use: &[f64]) {
        let unexplained = minus(in_use, &self.explained);
        // Subtracting the whole ledger also removes the noise that it shares with RAM.
        let mut unallocated = self.fit_both(&minus(in_use, &self.allocated), &unexplained);
        let mut limit = unallocated.detection_limit;
        // If the ledger covers the heap, the other pages are tested alone, free of the heap's blocks in
        // flight.
        if let Some(unsampled) = self.unsampled_rate().filter(|_| !self.has(|it| it <= Verdict::Inconclusive))
        {
            let (pages, allocated) = (&self.outside_heap, minus(&self.allocated, &self.in_heap));
            let outside = self.fit_both(&minus(pages, &allocated), pages);
            limit = limit.min(outside.detection_limit.max(unsampled));
            if outside.is_rising() && outside.is_large() && !unallocated.is_significant() {
                unallocated = outside;
            }
        }
        self.raise_limit(limit);
        let direct = self.fit(&unexplained, TestOptions::SETTLING);
        if !self.in_use.is_empty() {
            // No leak can be larger than the RAM that it would be in.
            self.result.detection_limit = self.result.detection_limit.min(direct.detection_limit);
        }
        let in_ledger = stats::net_change(direct.within(&minus(&self.allocated, &self.explained)));
        // A sample of many small blocks can fall far short of the RAM that they take, but a holder's growth confirms it.
        let is_held = LARGE_RATIO * in_ledger >= direct.bytes && self.has_unsettled_holder();
        let beside_leak = self.total_beside_leak();
        let is_confirmed = |total: &Trend| direct.is_rising() && is_most(direct.rate.mean, total.rate.mean);
        let is_in_ledger = (direct.is_significant() || beside_leak.as_ref().is_some_and(is_confirmed))
            && (is_most(in_ledger, direct.bytes) || is_held || self.is_sampling_error(&direct, 0.0));
        let counted = || beside_leak.and_then(|total| self.counted_part(&total));
        if let Some(trend) = is_in_ledger.then(|| direct.clone()).or_else(counted) {
            // The ledger has this growth too, but its samples or counts are too noisy to make it firm.
            let whole =
                self.finding(Verdict::Leak, Cause::Allocations, Trend { shape: Shape::Growing, ..trend });
            let shares = self.split_by_gain(&whole, &self.result.findings);
            return shares.into_iter().for_each(|share| self.add_finding(share));
        }
        let trend = if direct.is_significant() && !unallocated.grows() { direct } else { unallocated };
        // The last two or three walks can each catch more of a step than the one before.
        let is_trend = trend.is_rising() && trend.window.len() >= MIN_EPOCHS;
        let is_in_flight = !is_trend && trend.bytes <= self.max_in_flight(&trend);
        // Growth that is small beside a leak is only the overhead of the leak's blocks, such as malloc's
        // headers.
        let leaked: f64 =
            self.result.findings.iter().filter(|it| it.verdict == Verdict::Leak).map(RawFinding::rate).sum();
        if trend.is_large() && !is_in_flight && is_most(trend.rate.mean.max(0.0), leaked) {
            self.add_resident(self.finding(Verdict::Leak, Cause::Filling, trend));
        }
    }

    /// Returns the firm rise of the job's whole size beyond its leaks, if it has both. That size is steadier than
    /// the RAM in use, since a step's temporary blocks only fill the heap's holes.
    fn total_beside_leak(&self) -> Option<Trend> {
        let rest = minus(&self.boundaries.measured(|footprint| footprint.host_bytes), &self.explained);
        let rest =
            self.has(|verdict| verdict == Verdict::Leak).then(|| self.fit(&rest, TestOptions::SETTLING));
        rest.filter(Trend::is_significant)
    }

    /// Returns the part of a rise of the job's size that censuses have counted as blocks, if that is most of it.
    fn counted_part(&self, total: &Trend) -> Option<Trend> {
        let counted = self.boundaries.without_old_censuses(&minus(&self.allocated, &self.explained));
        let rate = stats::rate(total.within(&counted));
        let is_counted = self.boundaries.timeline.uses_census() && rate.low > 0.0;
        (is_counted && is_most(rate.mean, total.rate.mean))
            .then(|| total.scaled((rate.mean / total.rate.mean).min(1.0)))
    }

    /// Whether a variable was seen to grow with a site whose own figures are not yet firm.
    fn has_unsettled_holder(&self) -> bool {
        let mut unsettled = self.result.findings.iter().filter(|it| it.verdict == Verdict::Inconclusive);
        unsettled
            .any(|it| it.holder(self.boundaries.timeline).is_some_and(|holder| holder.kept_bytes.is_some()))
    }

    /// Returns how much a walk can catch in the middle of a step. That is what the job's peaks add and, if
    /// the rise is in the heap, what its temporary blocks take or what a step takes from the heap's holes.
    fn max_in_flight(&self, trend: &Trend) -> f64 {
        let mut holes = self.boundaries.walked(|causes| causes.allocator_slack);
        holes.retain(|level| !level.is_nan());
        let taken = stats::largest_drop(holes.array_windows().map(|[from, to]| to - from));
        let taken = taken.max(self.temporary_bytes(trend));
        let in_heap = self.live_heap_change(trend);
        self.boundaries.peak_excess(&trend.window) + if is_most(in_heap, trend.bytes) { taken } else { 0.0 }
    }

    /// Lists RAM that grows without allocations, under the kind of page that makes up most of it.
    fn add_resident(&mut self, mut it: RawFinding<'a>) {
        let is_mostly = |cause: fn(&Causes) -> u64| {
            is_most(stats::net_change(&self.boundaries.walked(cause)[..=it.trend.window.end]), it.trend.bytes)
        };
        // In an unreadable heap holes look like blocks, and the census of a large heap can lag behind it.
        let is_unknown = is_mostly(|causes| causes.opaque_heap.saturating_add(causes.unclassified))
            || self.boundaries.timeline.uses_census() && is_mostly(|causes| causes.live_heap);
        let (are_stacks, is_shared) =
            (is_mostly(|causes| causes.thread_stacks), is_mostly(|causes| causes.shared));
        let is_blind = self.boundaries.timeline.snapshot.is_proc_only();
        if it.trend.grows() && !is_blind && (is_unknown || self.ledger_incomplete) {
            return self.result.doubts.push(Doubt::UnexplainedGrowth(it.rate() as i64));
        }
        let otherwise = if is_blind { Cause::Resident } else { Cause::Filling };
        it.cause = if are_stacks { Cause::ThreadStacks } else { otherwise };
        it.memory = if is_shared { Memory::Shared } else { Memory::Host };
        it.verdict = if is_unknown { it.verdict.max(Verdict::Inconclusive) } else { it.verdict };
        let resident = sites::find(self.groups, GroupKind::Hint(Hint::Resident), Site::Unknown);
        self.add_by_hint(resident.map_or(it.clone(), |group| it.share(group, 1.0)), Hint::Touched);
    }

    /// Checks the job's whole size, which is known at every boundary, for growth that the findings have
    /// missed.
    pub(super) fn check_total(&mut self) {
        let total =
            self.fit(&self.boundaries.measured(|footprint| footprint.host_bytes), TestOptions::SETTLING);
        let rate = |wanted: fn(Verdict) -> bool| {
            total_rate(self.result.findings.iter().filter(|it| it.trend.is_rising() && wanted(it.verdict)))
                .mean
        };
        let (harmful, unsettled) =
            (rate(Verdict::is_harmful), rate(|verdict| verdict == Verdict::Inconclusive));
        let known = harmful + rate(|verdict| verdict == Verdict::Bounded);
        let rest = total.rate.map(|rate| rate - known);
        // The rest must matter by itself, since the kernel's figures are read a moment into the next epoch.
        if harmful > 0.0 && rest.low > 0.0 && rest.mean * total.window.len() as f64 >= MIN_GROWTH {
            self.result.rates.insert(Memory::Host, rest);
        }
        let unlisted = total.scaled((rest.mean - unsettled) / total.rate.mean);
        let is_new = self.result.doubts.is_empty() && self.boundaries.timeline.sees_blocks();
        let is_beyond_findings = rest.low > unsettled && unlisted.rate.mean > harmful + unsettled;
        if unlisted.is_significant() && is_beyond_findings && is_new {
            let holes = stats::net_change(total.within(&self.boundaries.walked(|it| it.allocator_slack)));
            let is_in_holes = is_most(holes, total.rate.mean * total.window.len() as f64);
            if !(is_in_holes && self.check_settling(&unlisted)) {
                self.result.doubts.push(Doubt::UnexplainedGrowth(unlisted.rate.mean as i64));
            }
        } else if self.in_use.is_empty() {
            self.raise_limit(total.detection_limit - known);
        }
    }
}
