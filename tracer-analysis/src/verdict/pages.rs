//! Judges growth that no allocation accounts for: buffers that fill, copies, holes, and page cache.

use tracer_model::units::bytes;
use tracer_model::{Buffers, Causes, Memory, Pool};

use super::Judge;
use super::finding::{Judged, total_rate};
use super::kinds::{Cause, Verdict};
use super::resident::outside_heap;
use crate::constants::{DWARFS, FIRM, MIN_EPOCHS, MIN_GROWTH, THRASHING, is_most};
use crate::series::sites::{self, Kind, Site};
use crate::stats::{self, Test, Trend, minus};

impl<'a> Judge<'a> {
    pub(super) fn weigh_pages(&mut self) {
        if self.boundaries.at().filter(|point| point.footprint.causes.is_some()).count() > MIN_EPOCHS {
            let holes = self.boundaries.walked(|causes| causes.allocator_slack);
            let copies = self.boundaries.walked(|causes| causes.copy_on_write);
            let filled = self.weigh_buffers().unwrap_or_else(|| vec![0.0; holes.len()]);
            let in_use = minus(&minus(&self.boundaries.walked(Causes::host_bytes), &holes), &filled);
            self.weigh_resident(&minus(&in_use, &copies));
            // A worker that leaks into the heap that it inherited copies pages too, and those are the leak itself.
            let copied = self.fit_both(&copies, &minus(&in_use, &self.allocated));
            if copied.is_rising() && copied.matters() {
                self.list_by_clue(self.finding(Verdict::CopyOnWrite, Cause::Copies, copied), Pool::Copied);
            }
            self.weigh_holes(&holes, &filled);
        }
        self.weigh_total();
        self.weigh_files();
    }

    /// Buffers that were allocated once cannot pass their size, so they are harmless if that fits. Gives what they
    /// had gained at each boundary.
    fn weigh_buffers(&mut self) -> Option<Vec<f64>> {
        let footprints = || self.boundaries.at().map(|point| point.footprint);
        let (end, fullest) = footprints().enumerate().max_by_key(|(_, it)| it.buffers.filled_bytes)?;
        let Buffers { size_bytes, resident_bytes, filled_bytes } = fullest.buffers;
        // An array that is replaced by a larger one whenever it is full has no ceiling.
        let is_as_large = |it: &Judged<'_>| it.trend.rises > 1 && is_most(it.trend.bytes, size_bytes as f64);
        let is_regrown = self.answer.findings.iter().any(is_as_large);
        if filled_bytes == 0
            || is_regrown && footprints().any(|it| ![0, size_bytes].contains(&it.buffers.size_bytes))
        {
            return None;
        }
        let filled = Vec::from_iter(
            footprints().map(|it| it.causes.map_or(f64::NAN, |_| it.buffers.filled_bytes as f64)),
        );
        let trend = Trend { bytes: filled_bytes as f64, ..self.fit(&filled[..=end], Test::ALONE) };
        let unfilled = size_bytes.saturating_sub(resident_bytes);
        let needed = unfilled as f64 + self.boundaries.peak_excess(&trend.window);
        let mut finding = Judged {
            ceiling: Some((size_bytes, unfilled)),
            ..self.finding(Verdict::Leak, Cause::Filling, trend)
        };
        if fullest.headroom.is_some_and(|room| needed <= room.free_bytes as f64) {
            finding.verdict = Verdict::Bounded;
        }
        if finding.trend.bytes >= MIN_GROWTH {
            self.list_by_clue(finding, Pool::Touched);
        }
        Some(filled)
    }

    /// Whether the ledger cannot have missed growth that matters in the heap, so that only other pages can hide a leak.
    fn sees_whole_heap(&self) -> bool {
        let timeline = self.boundaries.timeline;
        let unsampled = -FIRM.ln() * timeline.counters.max_sample_bytes as f64;
        (1.0..MIN_GROWTH).contains(&unsampled)
            && !(self.in_use.is_empty()
                || self.ledger_incomplete
                || timeline.is_counted()
                || timeline.snapshot.is_blind())
    }

    /// Judges the RAM in use that the findings so far do not account for.
    fn weigh_resident(&mut self, in_use: &[f64]) {
        let unexplained = minus(in_use, &self.explained);
        // Taking the whole ledger away also takes away the noise that it shares with RAM.
        let (direct, mut unallocated) = (
            self.fit(&unexplained, Test::SETTLING),
            self.fit_both(&minus(in_use, &self.allocated), &unexplained),
        );
        let mut limit = unallocated.detection_limit;
        if self.sees_whole_heap() && !self.has(|verdict| verdict <= Verdict::Inconclusive) {
            let (pages, in_heap) = (outside_heap(self.boundaries), self.boundaries.live(Pool::is_in_heap));
            let outside = self.fit_both(&minus(&pages, &minus(&self.allocated, &in_heap)), &pages);
            limit = limit.min(outside.detection_limit);
            if outside.is_rising() && outside.matters() && !unallocated.is_firm() {
                unallocated = outside;
            }
        }
        self.raise_limit(limit);
        if !self.in_use.is_empty() {
            // No leak can be larger than the RAM that it would be in.
            self.answer.detection_limit = self.answer.detection_limit.min(direct.detection_limit);
        }
        let in_ledger = stats::rise(direct.within(&minus(&self.allocated, &self.explained)));
        let is_allocated = !unallocated.grows() && is_most(in_ledger, direct.bytes);
        if direct.is_firm() && (is_allocated || !is_most(unallocated.rate.mean, direct.rate.mean)) {
            // The ledger has this growth too, but its samples or counts are too noisy to make it firm.
            let shares =
                self.by_gain(&self.finding(Verdict::Leak, Cause::Allocations, direct), &self.answer.findings);
            return shares.into_iter().for_each(|share| self.list(share));
        }
        let trend = if direct.is_firm() && !unallocated.grows() { direct } else { unallocated };
        let is_in_flight = !trend.is_rising() && trend.bytes <= self.boundaries.peak_excess(&trend.window);
        // A small part of a leak is what its blocks cost beyond their size, such as malloc's headers.
        let leaked: f64 =
            self.answer.findings.iter().filter(|it| it.verdict == Verdict::Leak).map(Judged::rate).sum();
        let beyond = trend.rate.mean.min(stats::rate(trend.within(in_use)).high - leaked);
        if trend.matters() && !is_in_flight && is_most(beyond.max(0.0), leaked) {
            self.list_resident(self.finding(Verdict::Leak, Cause::Filling, trend));
        }
    }

    /// Lists RAM that grows without allocations, under the kind of page that makes up most of it.
    fn list_resident(&mut self, mut it: Judged<'a>) {
        let is_mostly = |cause: fn(&Causes) -> u64| {
            is_most(stats::rise(&self.boundaries.walked(cause)[..=it.trend.window.end]), it.trend.bytes)
        };
        // In a heap that cannot be read, holes look like blocks; and counts of a large heap can fall behind it.
        let is_unknown = is_mostly(|causes| causes.opaque_heap.saturating_add(causes.unclassified))
            || self.boundaries.timeline.is_counted() && is_mostly(|causes| causes.live_heap);
        let (are_stacks, is_shared) =
            (is_mostly(|causes| causes.thread_stacks), is_mostly(|causes| causes.shared));
        let is_blind = self.boundaries.timeline.snapshot.is_blind();
        if it.trend.grows() && !is_blind && (is_unknown || self.ledger_incomplete) {
            return self.doubt_growth(it.rate());
        }
        it.cause = if are_stacks {
            Cause::ThreadStacks
        } else if is_blind {
            Cause::Resident
        } else {
            it.cause
        };
        it.memory = if is_shared { Memory::Shared } else { Memory::Host };
        it.verdict = if is_unknown { it.verdict.max(Verdict::Inconclusive) } else { it.verdict };
        let resident = sites::find(self.groups, Kind::Clue(Pool::Resident), Site::Unknown);
        self.list_by_clue(resident.map_or(it.clone(), |group| it.share(group, 1.0)), Pool::Touched);
    }

    fn doubt_growth(&mut self, rate: f64) {
        self.answer.doubts.push(format!(
            "The job's memory grows by {} per epoch beyond its live allocations, and the cause did not show. \
             Suspect an allocator that was not probed; if the job is very large, trace more epochs.",
            bytes(rate as i64)
        ));
    }

    /// Holes go to the leaks in the heap, unless other sites are seen to pin most of them.
    fn weigh_holes(&mut self, holes: &[f64], filled: &[f64]) {
        // The heap beyond its blocks is steadier than the holes, which a walk meets at some point of a step.
        let heap =
            minus(&self.boundaries.walked(|it| it.live_heap.saturating_add(it.allocator_slack)), filled);
        let beyond = minus(&heap, &self.boundaries.live(Pool::is_in_heap));
        let blocks_fill =
            self.answer.findings.iter().any(|it| it.cause == Cause::Filling && it.ceiling.is_none());
        let all = self.finding(
            Verdict::Fragmentation,
            Cause::Holes,
            self.fit_both(if blocks_fill { holes } else { &beyond }, holes),
        );
        if !all.trend.is_rising() || !all.trend.matters() {
            return;
        }
        let pins = sites::shares(self.groups, Pool::Pinned, &all.points);
        let is_seen = is_most(pins.iter().map(|(group, _)| group.gain(&all.points)).sum(), all.trend.bytes);
        let weight = |it: &Judged<'_>| match it.verdict == Verdict::Leak
            && it.parts.iter().any(|it| it.pool == Pool::Heap)
        {
            true if is_seen => pins.iter().find(|pin| Some(pin.0.site) == it.site()).map_or(0.0, |pin| pin.1),
            true => it.rate(),
            false => 0.0,
        };
        let weights: f64 = self.answer.findings.iter().map(weight).sum();
        // Blocks that gain next to nothing are no leak just because another line has one.
        let pinning = self.answer.findings.iter().filter(|it| weight(it) > 0.0);
        if DWARFS * pinning.map(|it| it.trend.bytes).sum::<f64>() >= MIN_GROWTH {
            self.answer
                .findings
                .iter_mut()
                .for_each(|it| it.holes = all.trend.scaled(weight(it) / weights).rate);
        } else if all.trend.grows() {
            // Holes that are only likely to grow are how a healthy heap settles.
            self.list_by_clue(all, Pool::Pinned);
        }
    }

    /// The job's whole size is known at every boundary, so growth that the findings have missed shows in it.
    fn weigh_total(&mut self) {
        let total = self.fit(&self.boundaries.measured(|footprint| footprint.host_bytes), Test::SETTLING);
        let rate = |wanted: fn(Verdict) -> bool| {
            total_rate(self.answer.findings.iter().filter(|it| it.trend.is_rising() && wanted(it.verdict)))
                .mean
        };
        let (harmful, unsettled) =
            (rate(Verdict::is_harmful), rate(|verdict| verdict == Verdict::Inconclusive));
        let known = harmful + rate(|verdict| verdict == Verdict::Bounded);
        let rest = total.rate.map(|rate| rate - known);
        // A cache that has stopped may have gained the rest in the same epochs.
        let stopped =
            self.answer.findings.iter().filter(|it| !it.trend.is_rising() && it.memory != Memory::Device);
        let gained = stopped.map(|it| stats::rise(total.within(&it.levels))).fold(0.0, f64::max);
        // The rest must matter by itself, since the kernel's figures are read a moment into the next epoch.
        let beyond = rest.mean * total.window.len() as f64;
        if harmful > 0.0 && rest.low > 0.0 && beyond >= MIN_GROWTH && !is_most(gained, beyond) {
            self.answer.rates.insert(Memory::Host, rest);
        }
        let unlisted = total.scaled((rest.mean - unsettled) / total.rate.mean);
        let is_new = self.answer.doubts.is_empty() && !self.boundaries.timeline.snapshot.is_blind();
        if unlisted.is_firm() && rest.low > unsettled && unlisted.rate.mean > harmful + unsettled && is_new {
            self.doubt_growth(unlisted.rate.mean);
        } else if self.in_use.is_empty() {
            self.raise_limit(total.detection_limit - known);
        }
    }

    fn weigh_files(&mut self) {
        let cache =
            self.fit(&self.boundaries.measured(|footprint| footprint.page_cache_bytes), Test::SETTLING);
        self.answer
            .findings
            .extend(cache.is_firm().then(|| self.finding(Verdict::PageCache, Cause::PageCache, cache)));
        let refaults = stats::rate(&self.boundaries.measured(|footprint| footprint.refault_bytes)).mean;
        let stalled =
            stats::rise(&Vec::from_iter(self.boundaries.at().map(|point| point.footprint.stalled_seconds)));
        if refaults >= MIN_GROWTH && stalled >= THRASHING * self.boundaries.seconds() {
            self.answer.remarks.push(format!(
                "The page cache is thrashing: {} per epoch is read again after its eviction, and {:.0}% of the time is \
                 spent waiting for memory. Give the job more, or read less.",
                bytes(refaults as i64),
                100.0 * stalled / self.boundaries.seconds()
            ));
        }
        // Files in `/dev/shm` take RAM though nothing maps them. They may be another job's.
        let used = self
            .boundaries
            .measured(|it| it.shared_headroom.map_or(0, |it| it.limit_bytes.saturating_sub(it.free_bytes)));
        let unmapped =
            self.fit_both(&minus(&used, &self.boundaries.live(|pool| pool == Pool::Shared)), &used);
        if unmapped.is_firm() {
            self.answer.remarks.push(format!(
                "/dev/shm gains {} per epoch in files that the job has not mapped. They take RAM until they are removed: \
                 list them, to see whether the job leaves them behind.",
                bytes(unmapped.rate.mean as i64)
            ));
        }
    }
}
