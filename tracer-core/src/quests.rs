//! Chooses the findings whose holders are to be sought, and ties what was found to them.

use crate::boundaries::Boundaries;
use crate::model::{Pool, Search, StackId};
use crate::report::{Cause, Verdict};
use crate::sites::{self, Group, Kind, Site};
use crate::timeline::Timeline;
use crate::verdict::{self, Judged};

const MAX_QUESTS: usize = 5;

/// A site whose holder is wanted.
#[derive(Clone, Debug, PartialEq)]
pub struct Quest {
    /// The stack under which the result is to be recorded.
    pub stack: StackId,
    /// The pool or clue in which it grows.
    pub pool: Pool,
    /// All the site's stacks, in order.
    pub stacks: Vec<StackId>,
    /// The usual height, if it piles up within each epoch.
    pub pile: Option<u64>,
    /// What it has leaked so far, if it leaks.
    pub leaked: Option<f64>,
}

impl Quest {
    /// Whether another is for the same finding.
    pub fn is_like(&self, earlier: &Self) -> bool {
        Kind::of(self.pool) == Kind::of(earlier.pool) && self.stacks.binary_search(&earlier.stack).is_ok()
    }
}

/// The site of a finding whose memory something must be keeping.
pub(crate) fn held<'a>(judged: &Judged<'a>) -> Option<&'a Group<'a>> {
    let is_kept = matches!(
        judged.cause,
        Cause::Allocations | Cause::PythonObjects | Cause::Filling | Cause::PileUp | Cause::Spike
    );
    let has_site = |group: &&Group<'_>| group.site.is_named();
    judged
        .group
        .filter(has_site)
        .filter(|_| is_kept && matches!(judged.verdict, Verdict::Leak | Verdict::Peak))
}

/// The quests for a trace as it stands, most important first.
pub fn of(timeline: &Timeline) -> Vec<Quest> {
    let boundaries = Boundaries::of(timeline);
    let groups = sites::groups(&boundaries);
    let quest = |judged: &Judged<'_>| {
        let group = held(judged).filter(|_| judged.cause != Cause::Spike)?;
        let (stack, pool) = group.parts.first().map(|part| (part.stack, part.pool))?;
        let mut stacks: Vec<_> =
            timeline.stack_ids().filter(|&id| Site::at(timeline, id, pool) == group.site).collect();
        stacks.push(stack);
        stacks.sort_unstable();
        Some(Quest {
            stack,
            pool,
            stacks,
            pile: (judged.cause == Cause::PileUp).then_some(judged.height as u64),
            leaked: judged.growth(),
        })
    };
    verdict::judge(&boundaries, &groups).findings.iter().filter_map(quest).take(MAX_QUESTS).collect()
}

/// The latest search for a site's holder.
pub(crate) fn result<'a>(timeline: &'a Timeline, group: &Group<'_>) -> Option<&'a Search> {
    let is_own = |search: &&Search| {
        Kind::of(search.pool) == group.kind && Site::at(timeline, search.stack, search.pool) == group.site
    };
    timeline.searches.iter().rfind(is_own)
}
