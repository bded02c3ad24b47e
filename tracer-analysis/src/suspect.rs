//! Names a first suspect long before there are epochs enough for a verdict, and withdraws one that stops
//! growing.

use serde::Serialize;
use tracer_model::{Amount, Hint, Memory, Pool, StackId};

use crate::constants::{LARGE_RATIO, MIN_GROWTH, MIN_INTERVAL_SECONDS};
use crate::report::FrameView;
use crate::series::boundaries::Boundaries;
use crate::series::sites::{self, GroupKind, SiteGroup};
use crate::stats::{self, Shape, TestOptions, Trend};
use crate::timeline::Timeline;
use crate::timeline::site::Site;

/// Suspects are judged over at least this many seconds.
const WINDOW_SECONDS: f64 = 10.0;
/// The next poll comes when the trace is this many times as long, so that long traces cost little.
const POLL_BACKOFF: f64 = 1.15;
const MAX_SUSPECTS: usize = 8;

/// A site that has grown throughout the latter part of the trace. It may yet stop, or be released.
#[derive(Debug, Serialize)]
pub struct Suspect {
    pub site: FrameView,
    pub memory: Memory,
    /// The site's rate, or 0 if the suspect is withdrawn.
    pub bytes_per_hour: i64,
    /// When it was found or withdrawn, in seconds since the trace began.
    pub seconds: f64,
    /// Whether it was named earlier, and has stopped growing.
    #[serde(skip)]
    pub is_withdrawn: bool,
}

/// Polls a growing timeline for suspects, ever less often.
#[derive(Default)]
pub struct SuspectTracker {
    polled_seconds: f64,
    /// The current suspects, each with a stack and a pool that identify its group.
    active: Vec<(FrameView, StackId, Pool)>,
}

fn trend(window: &Boundaries<'_>, group: &SiteGroup<'_>) -> Trend {
    stats::fit(&window.levels(group.histories(), Amount::growth), &[], TestOptions::SINGLE)
}

impl SuspectTracker {
    /// If a poll is due, returns the suspects that have stopped, and the fastest-growing site if it is new.
    pub fn poll(&mut self, timeline: &Timeline) -> Vec<Suspect> {
        let seconds = timeline.points.last().map_or(0.0, |point| point.seconds);
        if seconds < WINDOW_SECONDS.max(POLL_BACKOFF * self.polled_seconds) {
            return Vec::new();
        }
        self.polled_seconds = seconds;
        let since = seconds - WINDOW_SECONDS.max(seconds / 2.0);
        let from = timeline.points.partition_point(|point| point.seconds < since);
        let window = Boundaries::fallback(timeline, from..timeline.points.len(), MIN_INTERVAL_SECONDS);
        let groups = sites::groups(timeline);
        let has_stopped = |&mut (_, stack, pool): &mut _| {
            let now = sites::find(&groups, GroupKind::of(pool), Site::at(&timeline.names, stack, pool))
                .map(|group| trend(&window, group));
            now.is_none_or(|now| now.is_released || matches!(now.shape, Shape::Flat | Shape::Stopped { .. }))
        };
        let mut changes = Vec::new();
        for (site, _, pool) in self.active.extract_if(.., has_stopped) {
            changes.push(Suspect {
                site,
                memory: pool.memory(),
                bytes_per_hour: 0,
                seconds,
                is_withdrawn: true,
            });
        }
        changes.extend(self.fastest(&window, &groups));
        changes
    }

    fn fastest(&mut self, window: &Boundaries<'_>, groups: &[SiteGroup<'_>]) -> Option<Suspect> {
        let (timeline, span, seconds) = (window.timeline, window.span(), self.polled_seconds);
        let heaviest = |group: &SiteGroup<'_>| sites::heaviest(&group.parts, &span);
        let is_candidate = |group: &&SiteGroup<'_>| {
            matches!(group.kind, GroupKind::Allocated(_))
                && group.site.is_named()
                && LARGE_RATIO * group.gain(&span) >= MIN_GROWTH
        };
        let mut candidates = Vec::from_iter(groups.iter().filter(is_candidate));
        candidates.sort_by_cached_key(|group| -group.gain(&span) as i64);
        let trends = candidates.into_iter().take(MAX_SUSPECTS).map(|group| (group, trend(window, group)));
        let (group, trend) = trends
            .filter(|(_, trend)| trend.grows() && !trend.is_released)
            .max_by(|a, b| a.1.rate.mean.total_cmp(&b.1.rate.mean))?;
        let by_pages = (group.site == Site::Arenas).then(|| sites::shares(groups, Hint::ObjectPages, &span));
        let (shown, _) = heaviest(by_pages.and_then(|shares| Some(shares.first()?.0)).unwrap_or(group))?;
        let (site, (stack, pool)) = (FrameView::from(timeline.names.site(shown)?), heaviest(group)?);
        let is_named = self.active.iter().any(|(named, ..)| *named == site);
        if is_named || timeline.names.is_import(shown) || self.active.len() == MAX_SUSPECTS {
            return None;
        }
        self.active.push((site.clone(), stack, pool));
        let bytes_per_hour = (trend.rate.mean * window.epochs() as f64 / window.seconds() * 3600.0) as i64;
        Some(Suspect { site, memory: pool.memory(), bytes_per_hour, seconds, is_withdrawn: false })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use tracer_model::test_traces::{TestSite, TraceBuilder};

    #[test]
    fn a_suspect_is_withdrawn_once_it_stops_growing_and_not_before() {
        for (growing, expected) in [(20, &[false, true][..]), (120, &[false])] {
            let mut job = TraceBuilder::with_sites([TestSite::new("train.py", 1, "step", "")]);
            let mut tracker = SuspectTracker::default();
            let polls = (0..120)
                .flat_map(|second| tracker.poll(&job.epochs(1, &[i64::from(second < growing)]).build()));
            assert_eq!(Vec::from_iter(polls.map(|suspect| suspect.is_withdrawn)), expected);
        }
    }
}
