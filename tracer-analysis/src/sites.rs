//! Gathers the stacks that share a site, over all processes.

use std::ops::Range;

use rustc_hash::FxHashMap;
use tracer_model::{Frame, Memory, Pid, Pool, SizeClass, StackId};

use crate::boundaries::Boundaries;
use crate::timeline::{History, Timeline};
use crate::trend::{self, MIN_GROWTH};

/// A clue's site is listed if it has this share of the clue.
const LEAST_SHARE: f64 = 0.1;
/// What judging all sites may take, in units of [`trend::cost`]: some tenths of a second.
const WORK: usize = 2_000_000;
/// So many are judged apart, however long the trace.
const MIN_SITES: usize = 64;

/// One stack's history in one process.
#[derive(Clone, Copy)]
pub(crate) struct Part<'a> {
    pub(crate) stack: StackId,
    pub(crate) pool: Pool,
    pub(crate) pid: Pid,
    pub(crate) history: &'a History,
}

/// A line; or, without one, a function; or, without that, an address.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Site<'a> {
    Line(&'a str, u32),
    Function(Option<&'a str>, &'a str),
    Address(Option<&'a str>, Option<u64>),
    Unknown,
    /// Blocks of one class that were counted, and that no window saw allocated.
    Sized(SizeClass),
    /// The memory from before the trace.
    Older,
    /// All of CPython's arenas. The line that happened to need a new one says little.
    Arenas,
}

impl<'a> Site<'a> {
    /// The site under which a stack's memory in a pool is gathered.
    pub(crate) fn at(timeline: &'a Timeline, stack: StackId, pool: Pool) -> Self {
        if pool == Pool::Arena { Self::Arenas } else { Self::of(stack, timeline.site(stack)) }
    }

    /// Whether it is a place in the job's code.
    pub(crate) fn is_named(self) -> bool {
        !matches!(self, Self::Unknown | Self::Older | Self::Sized(_))
    }

    pub(crate) fn of(stack: StackId, frame: Option<&'a Frame>) -> Self {
        match frame {
            Some(Frame { file: Some(file), line: Some(line), .. }) => Self::Line(file, *line),
            Some(Frame { function: Some(function), module, .. }) => {
                Self::Function(module.as_deref(), function)
            }
            Some(frame) => Self::Address(frame.module.as_deref(), frame.offset),
            None if stack == StackId::OLDER => Self::Older,
            None => stack.class().map_or(Self::Unknown, Self::Sized),
        }
    }
}

/// What a group holds.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Kind {
    Allocated(Memory),
    Clue(Pool),
}

impl Kind {
    pub(crate) fn of(pool: Pool) -> Self {
        if pool.is_clue() { Self::Clue(pool) } else { Self::Allocated(pool.memory()) }
    }
}

pub(crate) struct Group<'a> {
    pub(crate) kind: Kind,
    pub(crate) site: Site<'a>,
    pub(crate) parts: Vec<Part<'a>>,
    /// The sites that were merged into it, because there were too many to judge apart.
    pub(crate) merged: usize,
}

impl Group<'_> {
    pub(crate) fn histories(&self) -> impl Iterator<Item = &History> {
        self.parts.iter().map(|part| part.history)
    }

    pub(crate) fn is_sampled(&self) -> bool {
        self.histories().any(|history| history.sampled)
    }

    /// Its growth at some points.
    pub(crate) fn gain(&self, points: &Range<usize>) -> f64 {
        self.histories().map(|history| history.change(points).growth() as f64).sum()
    }
}

/// The groups to judge at these boundaries, in order of kind and site.
pub(crate) fn groups<'a>(boundaries: &Boundaries<'a>) -> Vec<Group<'a>> {
    let (timeline, mut by_site) = (boundaries.timeline, FxHashMap::<_, Vec<_>>::default());
    for (&(stack, pool, pid), history) in timeline.histories() {
        let parts = by_site.entry((Kind::of(pool), Site::at(timeline, stack, pool))).or_default();
        parts.push(Part { stack, pool, pid, history });
    }
    let mut groups = Vec::from_iter(by_site.into_iter().map(|((kind, site), parts)| Group {
        kind,
        site,
        parts,
        merged: 0,
    }));
    merge_minor(boundaries, &mut groups);
    groups.iter_mut().for_each(|group| group.parts.sort_by_key(|part| (part.stack, part.pool, part.pid)));
    groups.sort_by_key(|group| (group.kind, group.site));
    groups
}

/// Leaves as many named sites of allocation as there is time to judge, and merges the rest into the unknown one.
/// Those that move further than their own noise come first, so that busy ones cannot crowd out a small leak.
fn merge_minor<'a>(boundaries: &Boundaries<'_>, groups: &mut Vec<Group<'a>>) {
    let most = (WORK / trend::cost(boundaries.points.len())).max(MIN_SITES);
    let is_candidate = |group: &Group<'_>| matches!(group.kind, Kind::Allocated(_)) && group.site.is_named();
    if groups.iter().filter(|group| is_candidate(group)).count() <= most {
        return;
    }
    let weight = |group: &Group<'_>| {
        let changes = boundaries.changes(group.histories().map(|history| (history, 1.0)));
        let net: f64 = changes.iter().map(|&(_, bytes)| bytes as f64).sum();
        let levels = changes.iter().scan(0.0, |level, &(_, bytes)| {
            *level += bytes as f64 * net.signum();
            Some(*level)
        });
        let noise = trend::largest_drop(&Vec::from_iter([0.0].into_iter().chain(levels)));
        (net.abs() - noise >= MIN_GROWTH / 16.0, net.abs() as u64)
    };
    let mut ranked: Vec<_> =
        groups.extract_if(.., |group| is_candidate(group)).map(|group| (weight(&group), group)).collect();
    ranked.sort_by_key(|(weight, group)| (std::cmp::Reverse(*weight), group.parts[0].stack, group.kind));
    let mut ranked = ranked.into_iter().map(|(_, group)| group);
    let major: Vec<_> = ranked.by_ref().take(most).collect();
    for Group { kind, parts, .. } in ranked {
        let unknown = groups.iter().rposition(|group| (group.kind, group.site) == (kind, Site::Unknown));
        let unknown = unknown.unwrap_or(groups.len());
        groups.extend((unknown == groups.len()).then(|| Group {
            kind,
            site: Site::Unknown,
            parts: Vec::new(),
            merged: 0,
        }));
        let last = groups.len() - 1;
        // At the end it is found at once the next time.
        groups.swap(unknown, last);
        groups[last].parts.extend(parts);
        groups[last].merged += 1;
    }
    groups.extend(major);
}

/// The sites that a clue points to at some points, largest first, with shares that sum to one.
pub(crate) fn shares<'a>(
    groups: &'a [Group<'a>],
    clue: Pool,
    points: &Range<usize>,
) -> Vec<(&'a Group<'a>, f64)> {
    let pointed = groups.iter().filter(|group| group.kind == Kind::Clue(clue) && group.site != Site::Unknown);
    let mut gains: Vec<_> =
        pointed.map(|group| (group, group.gain(points))).filter(|&(_, gain)| gain > 0.0).collect();
    gains.sort_by(|a, b| b.1.total_cmp(&a.1));
    let sum = |gains: &[(_, f64)]| gains.iter().map(|(_, gain)| gain).sum::<f64>();
    let all = sum(&gains);
    gains.truncate(gains.iter().take_while(|(_, gain)| *gain >= LEAST_SHARE * all).count().max(1));
    let listed = sum(&gains);
    gains.into_iter().map(|(group, gain)| (group, gain / listed)).collect()
}
