//! Groups the stacks that share a site, over all processes.

use std::ops::Range;

use rustc_hash::FxHashMap;
use tracer_model::{Hint, HolderSearch, Memory, Pid, Pool, StackId};

use crate::constants::LARGE_RATIO;
use crate::timeline::site::Site;
use crate::timeline::{History, Timeline};

/// One stack's history in one process.
#[derive(Clone, Copy)]
pub(crate) struct StackHistory<'a> {
    pub(crate) stack: StackId,
    pub(crate) pool: Pool,
    pub(crate) pid: Pid,
    pub(crate) history: &'a History,
}

impl StackHistory<'_> {
    pub(crate) fn key(&self) -> (StackId, Pool, Pid) {
        (self.stack, self.pool, self.pid)
    }
}

/// Returns the stack and pool of the part that gained most over a range of points.
pub(crate) fn heaviest(parts: &[StackHistory<'_>], points: &Range<usize>) -> Option<(StackId, Pool)> {
    parts.iter().max_by_key(|part| part.history.change(points).growth()).map(|part| (part.stack, part.pool))
}

/// Returns the growth of some parts over a range of points.
pub(crate) fn gain(parts: &[StackHistory<'_>], points: &Range<usize>) -> f64 {
    parts.iter().map(|part| part.history.change(points).growth() as f64).sum()
}

/// Whether a group holds allocations or hints.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum GroupKind {
    Allocated(Memory),
    Hint(Hint),
}

impl GroupKind {
    pub(crate) fn of(pool: Pool) -> Self {
        if let Pool::Hint(hint) = pool { Self::Hint(hint) } else { Self::Allocated(pool.memory()) }
    }
}

pub(crate) struct SiteGroup<'a> {
    pub(crate) kind: GroupKind,
    pub(crate) site: Site<'a>,
    pub(crate) parts: Vec<StackHistory<'a>>,
}

impl<'a> SiteGroup<'a> {
    pub(crate) fn histories(&self) -> impl Iterator<Item = &History> {
        self.parts.iter().map(|part| part.history)
    }

    /// Returns whether this is a size class of the heap whose line no window has seen.
    pub(crate) fn is_heap_class(&self) -> bool {
        matches!(self.site, Site::Sized(_)) && self.parts.iter().all(|part| part.pool == Pool::Heap)
    }

    /// Splits the parts by stack. CPython's arenas stay together, since any line may happen to need the next
    /// one.
    pub(crate) fn stacks(&self) -> impl Iterator<Item = &[StackHistory<'a>]> {
        self.parts.chunk_by(|a, b| self.site == Site::Arenas || a.stack == b.stack)
    }

    /// Returns the group's growth over a range of points.
    pub(crate) fn gain(&self, points: &Range<usize>) -> f64 {
        gain(&self.parts, points)
    }

    /// Returns the searches for the site's holder, latest first.
    pub(crate) fn searches<'t>(&self, timeline: &'t Timeline) -> impl Iterator<Item = &'t HolderSearch> {
        let is_own = |search: &&HolderSearch| {
            GroupKind::of(search.pool) == self.kind
                && Site::at(&timeline.names, search.stack, search.pool) == self.site
        };
        timeline.searches.iter().rev().filter(is_own)
    }
}

/// Returns a timeline's groups, in order of kind and site.
pub(crate) fn groups(timeline: &Timeline) -> Vec<SiteGroup<'_>> {
    let mut by_site = FxHashMap::<_, Vec<_>>::default();
    for (&(stack, pool, pid), history) in timeline.histories() {
        let parts = by_site.entry((GroupKind::of(pool), Site::at(&timeline.names, stack, pool))).or_default();
        parts.push(StackHistory { stack, pool, pid, history });
    }
    let mut groups =
        Vec::from_iter(by_site.into_iter().map(|((kind, site), parts)| SiteGroup { kind, site, parts }));
    groups.iter_mut().for_each(|group| group.parts.sort_by_key(StackHistory::key));
    groups.sort_unstable_by_key(|group| (group.kind, group.site));
    groups
}

pub(crate) fn find<'a>(
    groups: &'a [SiteGroup<'a>],
    kind: GroupKind,
    site: Site<'a>,
) -> Option<&'a SiteGroup<'a>> {
    Some(&groups[groups.binary_search_by_key(&(kind, site), |group| (group.kind, group.site)).ok()?])
}

/// Returns the groups with a notable share of the total gain, largest first. The largest is always included.
pub(crate) fn top_shares<'a>(
    gains: impl Iterator<Item = (&'a SiteGroup<'a>, f64)>,
) -> Vec<(&'a SiteGroup<'a>, f64)> {
    let mut gains = Vec::from_iter(gains.filter(|&(_, gain)| gain > 0.0));
    gains.sort_by(|a, b| b.1.total_cmp(&a.1));
    let all: f64 = gains.iter().map(|(_, gain)| gain).sum();
    gains.truncate(gains.iter().take_while(|(_, gain)| LARGE_RATIO * gain >= all).count().max(1));
    gains.into_iter().map(|(group, gain)| (group, gain / all)).collect()
}

/// Returns the bytes that a hint gives to all sites together at some points.
pub(crate) fn hinted_bytes(groups: &[SiteGroup<'_>], hint: Hint, points: &Range<usize>) -> f64 {
    groups.iter().filter(|group| group.kind == GroupKind::Hint(hint)).map(|group| group.gain(points)).sum()
}

/// Returns the sites that a hint points to at some points, largest first, with shares that sum to one.
pub(crate) fn shares<'a>(
    groups: &'a [SiteGroup<'a>],
    hint: Hint,
    points: &Range<usize>,
) -> Vec<(&'a SiteGroup<'a>, f64)> {
    let pointed =
        groups.iter().filter(|group| group.kind == GroupKind::Hint(hint) && group.site != Site::Unknown);
    let shares = top_shares(pointed.map(|group| (group, group.gain(points))));
    let listed: f64 = shares.iter().map(|(_, share)| share).sum();
    shares.into_iter().map(|(group, share)| (group, share / listed)).collect()
}
