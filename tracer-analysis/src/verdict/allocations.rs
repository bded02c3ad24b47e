//! Judges live allocations: each stack, then what is left of each site, then what is left of all.
//!
//! A leak is taken out before the rest is summed, so it cannot hide behind a noisy neighbour. The sums catch
//! a leak that is spread too thinly to show in any one stack.

use std::borrow::Cow;
use std::cmp::Reverse;

use rustc_hash::FxHashSet;

use tracer_model::{Amount, Hint, Memory};

use super::Analyzer;
use super::caveats::{Doubt, Remark};
use super::kinds::{Cause, Verdict};
use super::raw_finding::{RawFinding, total_levels, total_rate};
use super::resident::{cap_to, site_rate};
use crate::constants::{LARGE_RATIO, MAX_LEVELS, MAX_SERIES, MIN_EPOCHS, MIN_GROWTH, is_most};
use crate::series::sites::{self, GroupKind, SiteGroup, StackHistory};
use crate::stats::{self, TestOptions, Trend, minus, plus};
use crate::timeline::site::Site;

fn is_leak(finding: &RawFinding<'_>) -> bool {
    finding.trend.grows() && finding.site() != Some(Site::Preexisting)
}

fn has_filled(finding: &RawFinding<'_>) -> bool {
    finding.trend.is_slowing && finding.trend.is_large() && !finding.trend.is_rising()
}

/// Returns the size classes among some sites, if they have most of the sites' gains. A leak of objects with many
/// parts, such as compiled programs, is spread over classes that are each too minor to list.
fn counted_parts<'a>(gains: &[(&'a SiteGroup<'a>, f64)]) -> Vec<StackHistory<'a>> {
    let counted = || gains.iter().filter(|(group, _)| group.is_heap_class());
    let is_counted = is_most(counted().map(|it| it.1).sum(), gains.iter().map(|it| it.1).sum());
    let mut parts = Vec::from_iter(counted().filter(|_| is_counted).flat_map(|it| &it.0.parts).copied());
    parts.sort_by_key(StackHistory::key);
    parts
}

impl<'a> Analyzer<'a> {
    /// Judges the sites of one kind of memory.
    pub(super) fn check_allocations(&mut self, memory: Memory) {
        let groups = self.groups.iter().filter(move |group| group.kind == GroupKind::Allocated(memory));
        let stacks =
            groups.clone().flat_map(|group| group.stacks().map(move |parts| (group, parts.to_vec())));
        let stacks = self.fit_each(memory, stacks);
        let leaking = stacks.iter().filter(|it| is_leak(it)).flat_map(|it| &it.parts);
        let taken = FxHashSet::from_iter(leaking.map(StackHistory::key));
        let rest = |group: &SiteGroup<'a>| {
            Vec::from_iter(group.parts.iter().copied().filter(|it| !taken.contains(&it.key())))
        };
        let sites = groups.filter(|group| group.stacks().nth(1).is_some()).map(|group| (group, rest(group)));
        let sites = self.fit_each(memory, sites);

        // A cache that has filled is taken out, so that it cannot pass for growth in the noise of the sum.
        let count = self.boundaries.points.len();
        let mut caches = vec![0.0; count];
        for it in stacks.iter().filter(|it| has_filled(it) && !self.may_be_unsampled(it)) {
            (0..).zip(&mut caches).for_each(|(at, sum)| *sum += it.levels[it.trend.window.start.min(at)]);
        }
        let shrinking =
            total_levels(stacks.iter().filter(|it| it.trend.rate.high < 0.0 && !has_filled(it)), count);
        let (mut leaks, mut rises): (Vec<_>, Vec<_>) = sites.into_iter().chain(stacks).partition(is_leak);
        let leaked = total_levels(&leaks, count);
        let others =
            minus(&self.boundaries.live(|pool| GroupKind::of(pool) == GroupKind::Allocated(memory)), &leaked);
        let others_gain = stats::net_change(&others);
        let others = self.fit_sum(memory, minus(&others, &caches), true, TestOptions::SETTLING);
        let noisy = rises.iter().chain([&others]).filter(|it| !it.trend.grows());
        self.raise_limit(noisy.map(|it| it.trend.detection_limit).fold(0.0, f64::max));
        self.check_sawtooth(&rises);
        let mut scattered = self.split_by_gain(&others, &leaks);
        let firm = leaks.iter_mut().chain(&mut scattered).filter(|it| it.trend.grows());
        self.scale_to_heap(firm.collect(), &plus(&caches, &shrinking));

        // A cache that one stack filled and another refills has not made the job larger.
        let net = plus(&total_levels(&leaks, count), &shrinking);
        let replaced = cap_to(&mut leaks, &self.current(memory, &net));
        self.result.remarks.extend(site_rate(&replaced).map(Remark::Replacement));
        if others.trend.grows() { &mut leaks } else { &mut rises }.extend(scattered);
        if matches!(memory, Memory::Host | Memory::Shared) {
            self.explained = plus(&self.explained, &caches);
            self.settle_by_ram(&mut rises);
            rises.extend(self.cap_to_ram(&mut leaks));
        }
        self.add_leaks(memory, leaks);
        self.add_rises(rises, &others, others_gain);
    }

    fn levels(&self, parts: &[StackHistory<'_>]) -> Vec<f64> {
        self.boundaries.levels(parts.iter().map(|part| part.history), Amount::growth)
    }

    /// Leaves out the old readings, which only GPU memory has.
    fn current<'l>(&self, memory: Memory, levels: &'l [f64]) -> Cow<'l, [f64]> {
        if memory == Memory::Device {
            self.boundaries.without_old_readings(levels).into()
        } else {
            levels.into()
        }
    }

    /// Fits a sum of histories. `has_counts` says that some of them may rest on heap censuses.
    fn fit_sum(
        &self,
        memory: Memory,
        levels: Vec<f64>,
        has_counts: bool,
        test: TestOptions,
    ) -> RawFinding<'a> {
        let trend = match memory == Memory::Host && has_counts {
            true => self.fit(&self.boundaries.without_old_censuses(&levels), test),
            false => self.fit(&self.current(memory, &levels), test),
        };
        let finding = self.finding(Verdict::Leak, Cause::Allocations, trend);
        RawFinding { memory, levels, ..finding }
    }

    /// Fits each series that moves enough to count, up to the limits on their number.
    fn fit_each(
        &mut self,
        memory: Memory,
        all: impl Iterator<Item = (&'a SiteGroup<'a>, Vec<StackHistory<'a>>)>,
    ) -> Vec<RawFinding<'a>> {
        let span = self.boundaries.span();
        // With a sign of 1 this gives the largest fall of some histories, and with -1 their largest rise.
        let largest_move = |parts: &[StackHistory<'_>], sign: f64| {
            let changes = parts.iter().map(|part| part.history.within(&span).iter());
            changes.map(|each| stats::largest_drop(each.map(|it| sign * it.1.growth() as f64))).sum::<f64>()
        };
        let all =
            all.map(|(group, parts)| (largest_move(&parts, -1.0), largest_move(&parts, 1.0), group, parts));
        let moving = all.filter(|(rise, fall, ..)| LARGE_RATIO * LARGE_RATIO * rise.max(*fall) >= MIN_GROWTH);
        let mut moving = Vec::from_iter(moving);
        // A series that only rises comes first, so that busy ones cannot crowd out a small leak.
        moving.sort_by_key(|&(rise, fall, ..)| {
            Reverse((LARGE_RATIO * (rise - fall) >= MIN_GROWTH, rise as u64))
        });
        let most = (MAX_LEVELS / (self.explained.len() + 1)).min(MAX_SERIES) + 1;
        let remark = Remark::TooManyStacks(most);
        if moving.len() > most && !self.result.remarks.contains(&remark) {
            self.result.remarks.push(remark);
        }
        moving.truncate(most);
        // Only noisy series can raise false alarms, and a smaller one counts in proportion to its size.
        let noisy = Vec::from_iter(moving.iter().filter(|(_, fall, ..)| *fall > 0.0).map(|(rise, ..)| *rise));
        let fit = |(rise, _, group, parts): (f64, _, _, Vec<_>)| {
            let comparisons: f64 = noisy.iter().map(|other| (other / rise.max(MIN_GROWTH)).min(1.0)).sum();
            let test = TestOptions { series: comparisons.max(1.0), ..TestOptions::SINGLE };
            let has_counts = parts.iter().any(|part: &StackHistory<'_>| part.history.is_estimated);
            let sum = self.fit_sum(memory, self.levels(&parts), has_counts, test);
            RawFinding { group: Some(group), parts, ..sum }
        };
        moving.into_iter().map(fit).collect()
    }

    /// Shares out a rise that shows only in a sum, by what each site has gained beyond its `known` leaks.
    pub(super) fn split_by_gain(
        &self,
        whole: &RawFinding<'a>,
        known: &[RawFinding<'a>],
    ) -> Vec<RawFinding<'a>> {
        let gain = |group: &'a SiteGroup<'a>| {
            let own = known.iter().filter(|it| it.group.is_some_and(|own| std::ptr::eq(own, group)));
            group.gain(&whole.points)
                - own.map(RawFinding::rate).sum::<f64>() * whole.trend.window.len() as f64
        };
        let is_alike = |it: &&SiteGroup<'_>| {
            it.kind == GroupKind::Allocated(whole.memory) && it.site != Site::Preexisting
        };
        let is_gaining = |it: &&SiteGroup<'_>| whole.trend.is_rising() && it.gain(&whole.points) > 0.0;
        let groups = self.groups.iter().filter(is_alike).filter(is_gaining);
        let mut gains = Vec::from_iter(groups.map(|group| (group, gain(group))));
        let mut shares = sites::top_shares(gains.iter().copied());
        // The largest site is listed even if it is minor, but a size class would tell the reader nothing.
        shares.retain(|(group, share)| !group.is_heap_class() || LARGE_RATIO * share >= 1.0);
        let rest = 1.0 - shares.iter().map(|(_, share)| share).sum::<f64>();
        gains.retain(|&(group, gain)| gain > 0.0 && !shares.iter().any(|it| std::ptr::eq(it.0, group)));
        let unnamed = (whole.trend.is_rising() && LARGE_RATIO * LARGE_RATIO * rest > 1.0)
            .then(|| RawFinding { parts: counted_parts(&gains), ..whole.scaled(rest) });
        shares.into_iter().map(|(group, share)| whole.share(group, share)).chain(unnamed).collect()
    }

    /// Lists leaks that are large enough together. If the ledger may have missed frees, measured memory must
    /// agree.
    fn add_leaks(&mut self, memory: Memory, mut leaks: Vec<RawFinding<'a>>) {
        let (rate, gained) = (total_rate(&leaks), leaks.iter().map(|leak| leak.trend.bytes).sum::<f64>());
        let Some(largest) = leaks.iter().max_by_key(|leak| leak.trend.bytes as i64) else { return };
        let whole = self.boundaries.at().map(|point| match memory {
            Memory::Device => point.devices.iter().map(|used| used.live_bytes as f64).sum(),
            _ => point.footprint.host_bytes as f64,
        });
        let measured = stats::rate(largest.trend.within(&self.current(memory, &Vec::from_iter(whole))));
        if gained < MIN_GROWTH {
            self.raise_limit(rate.high.max(MIN_GROWTH * rate.mean / gained));
            return self.result.remarks.extend(site_rate(&leaks).map(Remark::Creep));
        } else if self.ledger_incomplete && !is_most(measured.mean, rate.mean) {
            leaks.iter_mut().for_each(|leak| leak.verdict = Verdict::Inconclusive);
            self.result.doubts.push(Doubt::UnconfirmedLeak(rate.mean as i64));
        } else if !is_most(measured.high, rate.mean) && memory != Memory::Device {
            self.result.remarks.push(Remark::FillsHoles);
        }
        // What is a one-off jump in each of many leaks can be steady growth in their sum.
        let together = (leaks.len() >= MIN_EPOCHS)
            .then(|| self.fit(&total_levels(&leaks, self.explained.len()), TestOptions::SINGLE));
        let factor =
            together.filter(Trend::is_rising).map_or(1.0, |sum| (sum.rate.mean / rate.mean).max(1.0));
        leaks
            .into_iter()
            .for_each(|leak| self.add_finding(RawFinding { trend: leak.trend.scaled(factor), ..leak }));
    }

    /// Lists the sites that have stopped or may yet stop. `others_gain` is the total rise of everything but the
    /// leaks.
    fn add_rises(&mut self, mut rises: Vec<RawFinding<'a>>, others: &RawFinding<'a>, mut others_gain: f64) {
        if matches!(others.memory, Memory::Host | Memory::Shared) && !self.in_use.is_empty() {
            others_gain = others_gain.min(stats::net_change(&self.in_use));
        }
        rises.retain(|it| it.trend.is_large() && it.site() != Some(Site::Preexisting));
        rises.sort_by_key(|it| it.verdict);
        let mut listed = FxHashSet::default();
        for it in rises {
            let is_unsure = it.verdict == Verdict::Inconclusive && !has_filled(&it);
            let is_in_flight =
                is_unsure && (others.verdict == Verdict::Bounded || it.trend.bytes <= self.in_flight(&it));
            let fits = is_most(others_gain, it.trend.bytes) && !is_in_flight;
            if (it.trend.is_rising() || fits) && listed.insert(it.site()) {
                let share = if it.trend.is_rising() { 1.0 } else { (others_gain / it.trend.bytes).min(1.0) };
                self.add_finding(it.scaled(share));
                others_gain -= it.trend.bytes;
            }
        }
    }

    /// Returns how much a site may hold in the middle of a step, which is as much as it is seen to give back.
    fn in_flight(&self, it: &RawFinding<'_>) -> f64 {
        let fall = |part: &StackHistory<'_>| {
            stats::largest_drop(part.history.within(&it.points).iter().map(|it| it.1.bytes as f64))
        };
        let at_peak =
            it.site().and_then(|site| sites::find(self.groups, GroupKind::Hint(Hint::AtPeak), site));
        let given_back = minus(&self.levels(at_peak.map_or(&[], |group| &group.parts)), &it.levels);
        stats::median(given_back.array_windows().map(|[from, to]| to - from).collect())
            .max(it.parts.iter().map(fall).sum())
    }

    /// Lists a site once, however many of its series grow. Arenas go to the lines that first wrote to their
    /// pages.
    pub(super) fn add_finding(&mut self, mut new: RawFinding<'a>) {
        if new.trend.grows() && !new.levels.is_empty() {
            self.explained = plus(&self.explained, &new.levels);
        }
        // These intervals stand in for a few long epochs, so a release may be just the end of such an epoch.
        let has_epochs = || self.boundaries.timeline.job_epochs().next().is_some();
        if new.trend.is_released && self.boundaries.is_fallback && has_epochs() {
            new.verdict = Verdict::Inconclusive;
        }
        let is_twin = |it: &&mut RawFinding<'_>| {
            (it.site(), it.cause, it.memory) == (new.site(), new.cause, new.memory)
        };
        match self.result.findings.iter_mut().filter(|it| it.verdict <= Verdict::Inconclusive).find(is_twin) {
            _ if new.site() == Some(Site::Arenas) => {
                self.add_by_hint(RawFinding { cause: Cause::PythonObjects, ..new }, Hint::ObjectPages)
            }
            Some(twin) if twin.verdict > new.verdict => *twin = new,
            Some(twin) if twin.verdict == new.verdict => twin.merge(new),
            _ => self.result.findings.push(new),
        }
    }
}
