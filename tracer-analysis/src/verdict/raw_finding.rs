//! Defines a cause of growth as the analysis holds it, before a report describes it.

use std::collections::BTreeMap;
use std::ops::Range;

use tracer_model::{
    Gpu, Holder, HolderSearch, Memory, Pattern, Pool, SearchResult, SizeClass, StackId, frame_rank,
};

use super::kinds::{Cause, Verdict};
use crate::constants::is_most;
use crate::series::sites::{self, SiteGroup, StackHistory};
use crate::stats::{Rate, Trend, plus};
use crate::timeline::site::Site;
use crate::timeline::{Names, Timeline};

/// A line may call several packages, so this many of its stacks are looked at.
const PACKAGE_STACKS: usize = 32;
/// A variable must keep this share of a finding to be its holder, as it must of the blocks in one search.
const HOLDER_SHARE: f64 = 1.0 / 3.0;

/// Whether two searches have the same answer. One call fills several of a library's caches, which count as one.
fn agree(a: &SearchResult, b: &SearchResult) -> bool {
    match (a, b) {
        (SearchResult::Held(a), SearchResult::Held(b)) => {
            let are_caches = [a, b].iter().all(|it| it.pattern == Pattern::LibraryCache);
            a.variable.path == b.variable.path
                || are_caches && a.variable.root_module() == b.variable.root_module()
        }
        (SearchResult::Lost(_), SearchResult::Lost(_)) => true,
        (SearchResult::Owned(a), SearchResult::Owned(b)) => a.kind == b.kind,
        _ => false,
    }
}

/// A cause of growth with its verdict.
#[derive(Clone, Default)]
pub(crate) struct RawFinding<'a> {
    pub(crate) group: Option<&'a SiteGroup<'a>>,
    /// The site's histories that the finding covers, in order of stack. Without a site, they are minor size classes.
    pub(crate) parts: Vec<StackHistory<'a>>,
    /// The points of the timeline at which it grew.
    pub(crate) points: Range<usize>,
    pub(crate) verdict: Verdict,
    /// Whether it would be a leak if a holder were seen to grow with it.
    pub(crate) needs_holder: bool,
    pub(crate) cause: Cause,
    pub(crate) memory: Memory,
    /// The GPU, for a finding that has no stack from which to tell.
    pub(crate) device: Gpu,
    /// For a peak, the trend is flat and its bytes are the peak's height.
    pub(crate) trend: Trend,
    /// For allocations, the bytes at each boundary.
    pub(crate) levels: Vec<f64>,
    /// The rate of the heap holes that the finding's blocks cause.
    pub(crate) holes: Rate,
    /// The size at which growth must stop, and the part of that size which is not yet in RAM.
    pub(crate) ceiling: Option<(u64, u64)>,
}

impl<'a> RawFinding<'a> {
    /// Returns the bytes per epoch, or 0 unless growth is firm.
    pub(crate) fn rate(&self) -> f64 {
        if self.trend.grows() { self.trend.rate.mean } else { 0.0 }
    }

    pub(super) fn site(&self) -> Option<Site<'a>> {
        self.group.map(|group| group.site)
    }

    pub(crate) fn is_sampled(&self) -> bool {
        self.parts.iter().any(|part| part.history.sampled)
    }

    /// Returns whether this is the sum of size classes that are each too minor to list.
    pub(crate) fn is_of_minor_classes(&self) -> bool {
        self.group.is_none() && !self.parts.is_empty()
    }

    /// Returns the site's latest search. One that gave up does not undo the answer for another of the finding's stacks.
    pub(crate) fn search<'t>(&self, timeline: &'t Timeline) -> Option<&'t HolderSearch> {
        let searches = Vec::from_iter(self.group.iter().flat_map(|group| group.searches(timeline)));
        let is_answer = |it: &HolderSearch| !matches!(it.result, SearchResult::Unknown(_));
        let is_own = |it: &HolderSearch| self.parts.iter().any(|part| part.stack == it.stack);
        let latest = searches.first().copied();
        let earlier = || searches.iter().copied().find(|it| is_answer(it) && is_own(it));
        latest
            .filter(|it| is_answer(it))
            .or_else(earlier)
            .or_else(|| self.search_by_class(timeline))
            .or(latest)
    }

    /// Returns the size classes that the finding has nearly to itself, each with its share of the finding's counted
    /// growth, largest first.
    pub(crate) fn own_classes(&self) -> Vec<(SizeClass, f64)> {
        let mut gains = BTreeMap::<SizeClass, f64>::new();
        for &(gain, class) in self.parts.iter().flat_map(|part| &part.history.own_classes) {
            *gains.entry(class).or_default() += gain as f64;
        }
        let all = self.parts.iter().map(|part| part.history.change(&(0..usize::MAX)).bytes.max(0) as f64);
        let all = all.sum::<f64>().max(1.0);
        let mut shares = Vec::from_iter(gains.into_iter().map(|(class, gain)| (class, gain / all)));
        shares.sort_by(|a, b| b.1.total_cmp(&a.1));
        shares
    }

    /// Returns the answer that the finding's size classes have got, if those that agree on it have enough of its
    /// growth. Classes are searched before a window shows their line, and where a finding is spread over many.
    fn search_by_class<'t>(&self, timeline: &'t Timeline) -> Option<&'t HolderSearch> {
        let search = |(class, share)| {
            Some((timeline.searches.iter().rfind(|it| it.stack == StackId::for_class(class))?, share))
        };
        let searches = Vec::from_iter(self.own_classes().into_iter().filter_map(search));
        let support = |own: &HolderSearch| -> f64 {
            searches.iter().filter(|(other, _)| agree(&own.result, &other.result)).map(|it| it.1).sum()
        };
        let mut all = searches.iter().map(|&(search, _)| search);
        // To say that no variable has the blocks takes more than to name one that has some.
        let answer = all.clone().find(|it| match it.result {
            SearchResult::Held(_) => support(it) >= HOLDER_SHARE,
            _ => is_most(support(it), 1.0),
        });
        // Without a site, only a class's search can give the reason why there is no answer.
        answer
            .or_else(|| all.find(|it| self.group.is_none() && matches!(it.result, SearchResult::Unknown(_))))
    }

    /// Returns the variable that a search has named as the site's holder.
    pub(crate) fn holder<'t>(&self, timeline: &'t Timeline) -> Option<&'t Holder> {
        let SearchResult::Held(holder) = &self.search(timeline)?.result else { return None };
        Some(holder)
    }

    pub(super) fn scaled(&self, factor: f64) -> Self {
        let levels = self.levels.iter().map(|level| level * factor).collect();
        Self { trend: self.trend.scaled(factor), levels, ..self.clone() }
    }

    /// Returns the share of this finding that is due to one site.
    pub(super) fn share(&self, group: &'a SiteGroup<'a>, share: f64) -> Self {
        Self { group: Some(group), parts: group.parts.clone(), ..self.scaled(share) }
    }

    /// Adds more growth at the same site. The larger of the two gives the shape.
    pub(super) fn merge(&mut self, mut other: Self) {
        if other.trend.bytes > self.trend.bytes {
            std::mem::swap(self, &mut other);
        }
        self.trend.rate = self.trend.rate.plus(other.trend.rate);
        self.trend.bytes += other.trend.bytes;
        self.parts.extend(other.parts);
        self.parts.sort_by_key(StackHistory::key);
        self.parts.dedup_by_key(|part| part.key());
    }

    /// Returns the stack and pool of the history that gained most.
    pub(crate) fn heaviest(&self) -> Option<(StackId, Pool)> {
        sites::heaviest(&self.parts, &self.points)
    }

    /// Returns the installed packages inside which the largest stacks allocate. The one that the largest calls is first.
    pub(crate) fn packages(&self, names: &Names) -> Vec<String> {
        let mut parts = Vec::from_iter(&self.parts);
        parts.sort_by_cached_key(|part| std::cmp::Reverse(part.history.change(&self.points).growth()));
        let mut packages = Vec::<String>::new();
        for part in parts.into_iter().take(PACKAGE_STACKS) {
            for package in frame_rank::packages(&names.frames(part.stack)) {
                packages.extend(packages.iter().all(|it| it != package).then(|| package.into()));
            }
        }
        packages
    }
}

/// Returns the total rate of some findings, including the holes that they cause.
pub(crate) fn total_rate<'a: 'b, 'b>(findings: impl IntoIterator<Item = &'b RawFinding<'a>>) -> Rate {
    findings.into_iter().map(|it| it.trend.rate.plus(it.holes)).fold(Rate::default(), Rate::plus)
}

/// Returns the total level of some findings at each of `count` boundaries.
pub(super) fn total_levels<'a: 'b, 'b>(
    findings: impl IntoIterator<Item = &'b RawFinding<'a>>,
    count: usize,
) -> Vec<f64> {
    findings.into_iter().fold(vec![0.0; count], |sum, it| plus(&sum, &it.levels))
}
