//! Chooses the sites whose holders the daemon should search for.

use std::collections::BTreeSet;

use rustc_hash::FxHashMap;
use tracer_model::frame_rank::{self, FrameRank};
use tracer_model::{
    Amount, Frame, Hint, HolderQuery, HolderSearch, Language, Memory, Pool, SearchResult, SizeClass, StackId,
};

use super::forecast::Pace;
use crate::constants::{LARGE_RATIO, MIN_EPOCHS, MIN_GROWTH, is_most};
use crate::series::boundaries::Boundaries;
use crate::series::sites::{self, GroupKind, SiteGroup, StackHistory};
use crate::stats::{Rate, Shape, Trend};
use crate::timeline::site::Site;
use crate::timeline::{Names, Timeline};
use crate::verdict::{self, Cause, RawFinding, Verdict};

/// One kept graph allocates on dozens of lines, and each needs its own answer to be listed with the others.
const MAX_QUERIES: usize = 128;
/// Of a finding that is spread over size classes, those with less than this share are not searched.
const MIN_CLASS_SHARE: f64 = 0.02;
/// A site replaces blocks from before the trace if they make up this share of what it allocates and keeps.
const REPLACED_SHARE: f64 = 0.1;
/// In a trace of up to `EARLY_EPOCHS` epochs, a site is searched once it has risen in the last `EARLY_RISES`. Its
/// holder is then known by the time of the verdict, which a job that is short or about to die may barely outlive.
const EARLY_EPOCHS: usize = 4 * MIN_EPOCHS;
const EARLY_RISES: usize = 2;

/// Whether the daemon may know some of a site's blocks. Its censuses show those of a size class and of a pile.
fn has_blocks(group: &SiteGroup<'_>) -> bool {
    match group.site {
        Site::Sized(_) => group.is_heap_class(),
        Site::Unknown => group.kind == GroupKind::Hint(Hint::AtPeak),
        site => site.is_named(),
    }
}

/// Whether something must be keeping a finding's memory, and the daemon can look for it.
pub(crate) fn is_searched(raw: &RawFinding<'_>) -> bool {
    use Cause::*;
    let is_kept = matches!(raw.cause, Allocations | PythonObjects | Filling | PileUp | Spike);
    let is_bounded_by_holder = raw.ceiling.is_some() && raw.cause != Filling;
    let is_harmful =
        matches!(raw.verdict, Verdict::Leak | Verdict::Peak) || raw.needs_holder || is_bounded_by_holder;
    is_kept && is_harmful && raw.group.map_or(raw.is_of_minor_classes(), has_blocks)
}

/// Returns the sites that rose in each of the last epochs, as the leaks that they may turn out to be.
fn early<'a>(boundaries: &Boundaries<'_>, groups: &'a [SiteGroup<'a>]) -> Vec<RawFinding<'a>> {
    let Some(first) = boundaries.epochs().checked_sub(EARLY_RISES).filter(|&first| first < EARLY_EPOCHS)
    else {
        return Vec::new();
    };
    let points = boundaries.points[first] + 1..boundaries.span().end;
    let is_wanted = |group: &&SiteGroup<'_>| {
        matches!(group.kind, GroupKind::Allocated(_) | GroupKind::Hint(Hint::ObjectPages))
            && has_blocks(group)
            && group.site != Site::Arenas
    };
    let rising = |group: &'a SiteGroup<'a>| {
        let bytes = Some(group.gain(&points)).filter(|&bytes| bytes > 0.0)?;
        let levels = boundaries.levels(group.histories(), Amount::growth);
        levels[first..].is_sorted_by(|before, after| before < after).then_some(())?;
        // A count of a size class includes the blocks that are in use, so it often rises twice by chance.
        let falls = levels.array_windows().map(|[from, to]| from - to);
        let is_chance = || is_most(falls.fold(0.0, f64::max), bytes);
        (!(matches!(group.site, Site::Sized(_)) && is_chance())).then_some(())?;
        let rate = Rate { mean: bytes / EARLY_RISES as f64, ..Rate::default() };
        let (window, bytes) = (first..first + EARLY_RISES, group.gain(&boundaries.span()).max(bytes));
        let trend =
            Trend { shape: Shape::Growing, rate, window, bytes, rises: EARLY_RISES, ..Trend::default() };
        let (parts, points) = (group.parts.clone(), points.clone());
        let raw = RawFinding { group: Some(group), parts, points, trend, ..RawFinding::default() };
        (!boundaries.timeline.names.is_import(raw.heaviest()?.0)).then_some(raw)
    };
    let mut rising = Vec::from_iter(groups.iter().filter(is_wanted).filter_map(rising));
    rising.sort_by_key(|raw| std::cmp::Reverse(raw.rate() as u64));
    // Together they must be on course to matter within those epochs.
    let rate: f64 = rising.iter().map(RawFinding::rate).sum();
    if rate * EARLY_EPOCHS as f64 >= MIN_GROWTH { rising } else { Vec::new() }
}

fn users_line(names: &Names, stack: StackId) -> Option<&Frame> {
    names.site(stack).filter(|frame| frame_rank::rank(frame) == FrameRank::User)
}

/// Returns the packages and the line of the growth that does have stacks, which are the best clue to a site
/// without Python frames. There is a line only if it has most of what the user's lines have lately gained, and
/// that is more than a trifle.
fn origin_of_others(boundaries: &Boundaries<'_>, groups: &[SiteGroup<'_>]) -> (Vec<String>, Option<Frame>) {
    let (names, points) = (&boundaries.timeline.names, boundaries.span());
    let growing = groups.iter().filter(|group| {
        matches!(group.kind, GroupKind::Allocated(Memory::Host) | GroupKind::Hint(Hint::ObjectPages))
            && group.site.is_named()
            && group.gain(&points) > 0.0
    });
    // The first line to write to a page of objects may have made only short-lived ones.
    let at_lines = growing.clone().filter(|group| {
        group.kind != GroupKind::Hint(Hint::ObjectPages)
            && group.site != Site::Arenas
            && users_line(names, group.parts[0].stack).is_some()
    });
    let lately = points.start.midpoint(points.end)..points.end;
    let shares = sites::top_shares(at_lines.map(|group| (group, group.gain(&lately))));
    let is_main = |(group, share): &&(&SiteGroup<'_>, f64)| {
        is_most(*share, 1.0) && LARGE_RATIO * group.gain(&lately) >= MIN_GROWTH
    };
    let main = shares.first().filter(is_main).map(|&(group, _)| group);
    let packages_of = |group: &SiteGroup<'_>| {
        RawFinding { parts: group.parts.clone(), points: points.clone(), ..RawFinding::default() }
            .packages(names)
    };
    let packages = main.map_or_else(
        || BTreeSet::from_iter(growing.flat_map(packages_of)).into_iter().collect(),
        packages_of,
    );
    (packages, main.and_then(|group| users_line(names, group.parts[0].stack).cloned()))
}

struct Queries<'a> {
    boundaries: &'a Boundaries<'a>,
    epoch_seconds: f64,
    stacks: FxHashMap<Site<'a>, Vec<StackId>>,
    largest_pile: Option<Site<'a>>,
    others: (Vec<String>, Option<Frame>),
}

impl Queries<'_> {
    /// Returns the stacks of a finding's site.
    fn stacks_of(&self, raw: &RawFinding<'_>, group: &SiteGroup<'_>) -> Vec<StackId> {
        let mut stacks = match group.site {
            Site::Arenas => self.boundaries.timeline.names.stack_ids().chain([StackId::UNKNOWN]).collect(),
            site => self.stacks.get(&site).cloned().unwrap_or_default(),
        };
        // The site's other stacks were judged separately, and may be a bounded cache with a holder of its own.
        let has = |parts: &[StackHistory<'_>], id| parts.binary_search_by_key(&id, |part| part.stack).is_ok();
        stacks.retain(|&id| has(&raw.parts, id) || !has(&group.parts, id));
        // A pile has new blocks in each epoch, and most of those that a census meets are its largest line's.
        if group.kind == GroupKind::Hint(Hint::AtPeak) && self.largest_pile == Some(group.site) {
            stacks.extend((0..=u8::MAX).map(|class| StackId::for_class(SizeClass(class))));
        }
        stacks
    }

    /// Returns the query for a finding's site and, if it is spread over many size classes, one for each of the
    /// larger of those. A window sees only some of such a finding's blocks, and a census sees all kinds.
    fn of_finding(&self, raw: &RawFinding<'_>) -> Vec<HolderQuery> {
        let Some(whole) = self.query(raw, false) else { return Vec::new() };
        let mut classes = raw.own_classes();
        let is_spread = raw.group.is_none() || classes.first().is_some_and(|it| !is_most(it.1, 1.0));
        let timeline = self.boundaries.timeline;
        let (is_held, mut queries) = (raw.holder(timeline).is_some(), Vec::new());
        classes.retain(|&(_, share)| is_spread && whole.pool == Pool::Heap && share >= MIN_CLASS_SHARE);
        for (class, share) in classes {
            let stack = StackId::for_class(class);
            let has_holder =
                |it: &HolderSearch| it.stack == stack && matches!(it.result, SearchResult::Held(_));
            // Once the holder is known, a class that it does not reach is worth no further search.
            if !is_held || timeline.searches.iter().any(has_holder) {
                queries.push(HolderQuery {
                    stack,
                    stacks: vec![stack],
                    leaked: whole.leaked.map(|bytes| bytes * share),
                    bytes_per_second: whole.bytes_per_second * share,
                    ..whole.clone()
                });
            }
        }
        raw.group.map(|_| whole).into_iter().chain(queries).collect()
    }

    fn query(&self, raw: &RawFinding<'_>, is_early: bool) -> Option<HolderQuery> {
        let (names, epoch_seconds) = (&self.boundaries.timeline.names, self.epoch_seconds);
        let (stack, pool) = raw.heaviest()?;
        let mut stacks = raw.group.map_or(Vec::new(), |group| self.stacks_of(raw, group));
        stacks.push(stack);
        stacks.sort_unstable();
        stacks.dedup();
        let pile_up = (raw.cause == Cause::PileUp).then_some(raw.trend.bytes as u64);
        let epochs = if pile_up.is_some() { self.boundaries.epochs() } else { raw.trend.window.len() };
        let mut change = Amount::default();
        raw.parts.iter().for_each(|part| change += part.history.change(&raw.points));

        let (mut packages, mut line) = (raw.packages(names), users_line(names, stack).cloned());
        let made_in = packages.first().cloned();
        // A library's own threads have no Python frames, and a size class has no stack at all.
        if line.is_none() && names.site(stack).is_none_or(|site| site.language == Language::Native) {
            packages.extend_from_slice(&self.others.0);
            line.clone_from(&self.others.1);
        }
        Some(HolderQuery {
            stack,
            pool,
            stacks,
            is_early,
            pile_up,
            leaked: raw.trend.grows().then_some(raw.trend.bytes),
            bytes_per_second: raw.rate() / epoch_seconds,
            epoch_seconds,
            rise_seconds: epoch_seconds * (epochs as f64 / raw.trend.rises.max(1) as f64).max(1.0),
            replaces_blocks: change.replaced as f64 > REPLACED_SHARE * change.bytes as f64,
            made_in,
            packages,
            line,
        })
    }
}

/// Returns the holder queries for a trace as it stands, most important first.
pub fn of(timeline: &Timeline) -> Vec<HolderQuery> {
    let judged = Boundaries::of(timeline);
    let groups = sites::groups(timeline);
    let mut findings = verdict::analyze(&judged, &groups).findings;
    findings.retain(|raw| is_searched(raw) && raw.cause != Cause::Spike);
    let boundaries = judged.by_ticks().filter(|_| findings.is_empty());
    let boundaries = boundaries.as_ref().unwrap_or(&judged);
    let mut early = early(boundaries, &groups);
    early.retain(|raw| {
        !findings.iter().any(|firm| firm.group.zip(raw.group).is_some_and(|(a, b)| std::ptr::eq(a, b)))
    });
    if findings.is_empty() && early.is_empty() {
        return Vec::new();
    }
    let mut stacks = FxHashMap::<_, Vec<_>>::default();
    for id in timeline.names.stack_ids() {
        stacks.entry(Site::of(id, timeline.names.site(id))).or_default().push(id);
    }
    let largest_pile =
        findings.iter().find(|raw| raw.cause == Cause::PileUp).and_then(|raw| Some(raw.group?.site));
    let (epoch_seconds, others) =
        (Pace::of(boundaries).traced_seconds, origin_of_others(boundaries, &groups));
    let queries = Queries { boundaries, epoch_seconds, stacks, largest_pile, others };
    let firm = findings.iter().flat_map(|raw| queries.of_finding(raw));
    firm.chain(early.iter().filter_map(|raw| queries.query(raw, true))).take(MAX_QUERIES).collect()
}
