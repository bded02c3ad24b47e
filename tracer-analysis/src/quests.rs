//! Chooses the findings whose holders are to be sought, and ties what was found to them.

use tracer_model::{Quest, Search};

use crate::boundaries::Boundaries;
use crate::report::{Cause, Verdict};
use crate::sites::{self, Group, Kind, Site};
use crate::timeline::Timeline;
use crate::verdict::{self, Judged};

const MAX_QUESTS: usize = 5;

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
