//! Names a first suspect long before there are epochs enough for a verdict.

use serde::Serialize;
use tracer_model::{Amount, Memory, Pool};

use crate::boundaries::Boundaries;
use crate::report::FrameView;
use crate::sites::{self, Group, Kind, Site};
use crate::timeline::Timeline;
use crate::trend::{self, Shape};

/// The least stretch that is looked at.
const WINDOW_SECONDS: f64 = 10.0;
const MIN_BYTES: f64 = 256.0 * 1024.0;
const MAX_SUSPECTS: usize = 8;

/// A site that has grown throughout the latter part of the trace. It may yet stop, or be released.
#[derive(Debug, Serialize)]
pub struct Suspect {
    /// The site.
    pub site: FrameView,
    /// Where its memory lives.
    pub memory: Memory,
    /// Its rate.
    pub bytes_per_hour: i64,
    /// When it was found, in seconds since the trace began.
    pub seconds: f64,
}

/// Looks at a timeline as it grows, ever less often.
#[derive(Default)]
pub struct Suspects {
    looked_seconds: f64,
    named: Vec<FrameView>,
}

impl Suspects {
    /// The fastest-growing site, if it is time to look and that has not been named yet.
    pub fn look(&mut self, timeline: &Timeline) -> Option<Suspect> {
        let seconds = timeline.points.last()?.seconds;
        if seconds < WINDOW_SECONDS.max(1.15 * self.looked_seconds) || self.named.len() == MAX_SUSPECTS {
            return None;
        }
        self.looked_seconds = seconds;
        let from = timeline
            .points
            .partition_point(|point| point.seconds < seconds - WINDOW_SECONDS.max(seconds / 2.0));
        let window = Boundaries::improvised(timeline, from..timeline.points.len());
        let groups = sites::groups(&window);
        let rates = groups.iter().filter_map(|group| Some((group, steady_rate(&window, group)?)));
        let (group, rate) = rates.max_by(|a, b| a.1.total_cmp(&b.1))?;
        let Kind::Allocated(memory) = group.kind else { return None };
        let span = window.span();
        let by_pages = (group.site == Site::Arenas).then(|| sites::shares(&groups, Pool::ObjectPages, &span));
        let group = by_pages.and_then(|shares| Some(shares.first()?.0)).unwrap_or(group);
        let stack = group.parts.iter().max_by_key(|part| part.history.change(&span).growth())?.stack;
        let site = FrameView::from(timeline.site(stack)?);
        let is_import = timeline
            .frames(stack)
            .iter()
            .flat_map(|frame| &frame.file)
            .any(|file| file.contains("importlib"));
        if is_import || self.named.contains(&site) {
            return None;
        }
        self.named.push(site.clone());
        let bytes_per_hour = (rate * window.epochs() as f64 / window.seconds() * 3600.0) as i64;
        Some(Suspect { site, memory, bytes_per_hour, seconds })
    }
}

fn steady_rate(window: &Boundaries<'_>, group: &Group<'_>) -> Option<f64> {
    let is_candidate = matches!(group.kind, Kind::Allocated(_)) && group.site.is_named();
    if !is_candidate || group.gain(&window.span()) < MIN_BYTES {
        return None;
    }
    let Shape::Growing(growth) = trend::classify(&window.levels(group.histories(), Amount::growth)) else {
        return None;
    };
    (growth.total >= MIN_BYTES && 2 * growth.steps * growth.period > window.epochs())
        .then_some(growth.slope.rate)
}
