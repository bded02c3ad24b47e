//! Builds the report that every view shows. Its JSON is a public interface: add fields, but never change one.
//!
//! A report holds no sentences. The views write them, and add them to the JSON.

mod breakdown;
mod device_ooms;
mod epochs;
mod finding;
mod forecast;
pub(crate) mod frame_view;
mod grouping;
pub mod growth;
mod holder;
pub mod holder_queries;
pub mod nodes;

use std::collections::BTreeMap;

use serde::Serialize;
use tracer_model::{Amount, Clock, Counters, Ending, Member, Memory, Notice, Overhead, Pid, Pool, StackId};

use crate::series::boundaries::Boundaries;
use crate::series::sites::{self, SiteGroup};
use crate::timeline::Timeline;
use crate::timeline::history::EpochRange;
use crate::verdict::{self, Analysis};
pub use crate::verdict::{Cause, Doubt, Dropout, Overflows, Remark, SiteRate, Verdict};
pub use breakdown::{Breakdown, PageKind};
pub use device_ooms::{OutOfMemory, SiteUsage};
pub use epochs::EpochSummary;
pub use finding::{Evidence, Finding, Phase};
pub use forecast::{Forecast, Pace};
pub use frame_view::FrameView;
use growth::{Measure, Total};
pub use holder::{HolderView, NoHolder, TypeView};

/// The version of the JSON layout.
pub const SCHEMA: u32 = 1;
/// A report lists only this many findings, and counts the rest.
const MAX_FINDINGS: usize = 50;
/// At most this many lines are considered for those findings.
const MAX_LINES: usize = 4 * MAX_FINDINGS;

/// Everything that leakline has concluded about a trace.
#[derive(Debug, Serialize)]
pub struct Report {
    pub schema: u32,
    pub verdict: Verdict,
    /// Why the verdict is `inconclusive`.
    #[serde(skip)]
    pub doubts: Vec<Doubt>,
    /// About how many more epochs would settle growth that is `inconclusive`.
    pub epochs_needed: Option<u64>,
    /// The processes that the kernel killed for memory.
    pub killed: Vec<Member>,
    /// The latest allocations that failed for lack of GPU or pinned memory.
    pub out_of_memory: Vec<OutOfMemory>,
    pub job: JobSummary,
    /// The clock that ended the epochs.
    pub clock: Clock,
    /// The length of an epoch.
    pub pace: Pace,
    /// The epochs that were judged.
    pub epochs: Vec<EpochSummary>,
    /// The causes of growth, most important first.
    pub findings: Vec<Finding>,
    /// All the harmful growth of each kind of memory that has any. The headline, the gate and the forecast
    /// use this.
    pub bytes_per_epoch: BTreeMap<Memory, i64>,
    /// The 95% interval of each of those rates.
    pub bytes_per_epoch_interval: BTreeMap<Memory, [i64; 2]>,
    /// Growth per epoch, by cause.
    pub breakdown: Breakdown,
    /// What stacks have gained and released over the epochs.
    pub growth: BTreeMap<Measure, Total>,
    /// When RAM runs out, if it keeps growing and the limit is known.
    pub forecast: Option<Forecast>,
    /// When the first GPU runs out of memory.
    pub device_forecast: Option<Forecast>,
    /// The smallest leak, in bytes per epoch, that this many epochs would have shown.
    pub detection_limit: Option<i64>,
    /// What was allocated during the trace and still live at its end, by pool.
    pub outstanding: BTreeMap<Pool, Outstanding>,
    pub overhead: Option<Overhead>,
    #[serde(skip)]
    pub remarks: Vec<Remark>,
    pub lost_events: u64,
    /// Totals and overflow counts.
    pub counters: Counters,
    /// Why the trace ended, or `None` if the recording stops short.
    pub ending: Option<Ending>,
    /// The machines of a job that has several.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub nodes: Vec<NodeSummary>,
    /// Why the job could not be called healthy even without its findings.
    #[serde(skip)]
    pub(crate) gaps: Vec<Doubt>,
    /// The number of findings that are not listed, and are not known to be harmless.
    #[serde(skip)]
    pub(crate) unlisted_causes: u64,
    /// For each of the analysis's findings, the position of the listed finding that it is part of.
    #[serde(skip)]
    pub(crate) positions: Vec<usize>,
}

#[derive(Debug, Serialize)]
pub struct JobSummary {
    /// The root process.
    pub pid: Pid,
    pub command: Vec<String>,
    pub host: String,
    /// When the trace began, in seconds since 1970.
    pub started_unix: u64,
    pub seconds: f64,
    /// The most RAM that the job had at any time.
    pub peak_bytes: u64,
    /// The most that it had in tensors and other blocks on any one GPU.
    pub device_peak_bytes: u64,
    /// Whether every block was tracked.
    pub exact: bool,
    /// What observed the job: `probes`, `sampler`, both or neither.
    pub sources: Vec<&'static str>,
    /// The last process to have each role.
    pub processes: Vec<Member>,
}

/// The live memory of one pool.
#[derive(Debug, Default, PartialEq, Eq, Serialize)]
pub struct Outstanding {
    pub bytes: i64,
    pub blocks: i64,
}

impl JobSummary {
    fn of(timeline: &Timeline) -> Self {
        let Timeline { snapshot, points, .. } = timeline;
        let devices = points.iter().flat_map(|point| &point.devices);
        let device_peaks = devices.map(|used| used.peak_bytes.saturating_add(used.outside_bytes));
        let sources =
            [(!snapshot.without_probes).then_some("probes"), snapshot.with_sampler.then_some("sampler")];
        Self {
            pid: snapshot.pid,
            command: snapshot.command.clone(),
            host: snapshot.host.clone(),
            started_unix: snapshot.started_unix,
            seconds: points.last().map_or(0.0, |point| point.seconds),
            peak_bytes: points.iter().map(|point| point.footprint.peak_bytes).max().unwrap_or(0),
            device_peak_bytes: device_peaks.max().unwrap_or(0),
            exact: snapshot.exact && timeline.counters.thinnings == 0 && !timeline.uses_census(),
            sources: sources.into_iter().flatten().collect(),
            processes: timeline.latest_members(),
        }
    }
}

impl Report {
    /// Returns the notices that the daemon sent. A report on several nodes has them inside `Remark::OnNode` instead.
    pub fn notices(&self) -> impl Iterator<Item = &Notice> {
        self.remarks.iter().filter_map(|it| if let Remark::Notice(notice) = it { Some(notice) } else { None })
    }

    /// Returns the notices about memory that the trace could not see at all.
    pub(crate) fn untraced_notices(&self) -> impl Iterator<Item = &Notice> {
        self.notices().filter(|notice| notice.code.is_blind_spot())
    }

    /// Returns the harmful growth per epoch, either on GPUs or in all kinds of RAM.
    pub fn harmful_growth(&self, on_device: bool) -> i64 {
        let rates =
            self.bytes_per_epoch.iter().filter(|(memory, _)| (**memory == Memory::Device) == on_device);
        rates.fold(0, |sum, (_, rate)| sum.saturating_add(*rate))
    }

    /// Judges a trace as it stands.
    pub fn of(timeline: &Timeline) -> Self {
        let boundaries = Boundaries::of(timeline);
        let groups = sites::groups(timeline);
        let analysis = verdict::analyze(&boundaries, &groups);
        let stacks = growth::by_stack(&growth::contributions(&boundaries, &groups, &analysis.findings));
        Self::from_analysis(&boundaries, &groups, analysis, growth::totals(&stacks))
    }

    pub(crate) fn from_analysis(
        boundaries: &Boundaries<'_>,
        groups: &[SiteGroup<'_>],
        analysis: Analysis<'_>,
        growth: BTreeMap<Measure, Total>,
    ) -> Self {
        let (timeline, epochs, pace) =
            (boundaries.timeline, epochs::list(boundaries, groups), Pace::of(boundaries));
        let [lines, minor] = [&analysis.findings, &analysis.minor]
            .map(|it| it.iter().take(MAX_LINES).map(|raw| Finding::of(boundaries, raw, &pace)));
        let (mut findings, positions) = grouping::by_holder(lines.collect(), minor, epochs.len());
        let beyond = analysis.findings.iter().skip(MAX_LINES).map(|raw| raw.verdict);
        let unlisted = Vec::from_iter(
            findings.drain(MAX_FINDINGS.min(findings.len())..).map(|it| it.verdict).chain(beyond),
        );
        // Holes that turn out to be a holder's no longer give the job its verdict.
        let verdict = findings.first().map(|first| first.verdict).filter(|_| analysis.verdict.is_harmful());
        let rates = || analysis.rates.iter().map(|(&memory, rate)| (memory, rate.map(f64::round)));
        Self {
            schema: SCHEMA,
            verdict: verdict.unwrap_or(analysis.verdict),
            killed: timeline.kills.iter().map(|&(pid, _)| timeline.member(pid)).collect(),
            out_of_memory: device_ooms::list(timeline, groups),
            job: JobSummary::of(timeline),
            clock: boundaries.clock,
            forecast: Forecast::of(boundaries, &analysis, &pace),
            device_forecast: Forecast::on_devices(boundaries, &analysis.findings, &pace),
            bytes_per_epoch: rates().map(|(memory, it)| (memory, it.mean as i64)).collect(),
            bytes_per_epoch_interval: rates()
                .map(|(memory, it)| (memory, [it.low as i64, it.high as i64]))
                .collect(),
            detection_limit: (!epochs.is_empty()).then_some(analysis.detection_limit.ceil() as i64),
            epochs_needed: analysis.epochs_needed,
            breakdown: Breakdown::of(boundaries, &analysis),
            outstanding: outstanding(timeline),
            overhead: timeline.overhead,
            remarks: remarks(timeline, analysis.remarks, unlisted.len()),
            doubts: analysis.doubts,
            gaps: analysis.gaps,
            unlisted_causes: unlisted.iter().filter(|&&it| it <= Verdict::Inconclusive).count() as u64,
            positions,
            nodes: Vec::new(),
            lost_events: timeline.counters.lost_events,
            counters: timeline.counters,
            ending: timeline.ending,
            epochs,
            findings,
            growth,
            pace,
        }
    }
}

/// Puts the analysis's remarks together with the trace's notices and overflows, in the order that views show.
fn remarks(timeline: &Timeline, from_analysis: Vec<Remark>, unlisted: usize) -> Vec<Remark> {
    let range = timeline.selected.iter().map(|EpochRange { points, skipped: [before, after], .. }| {
        let last = before + points.len() - 1;
        Remark::Range { first: before + 1, last, all: last + after }
    });
    let overflows = Overflows {
        counters: timeline.counters,
        dropped_ooms: timeline.dropped_ooms,
        dropped_updates: timeline.dropped_updates,
        compacted_points: timeline.compacted as u64,
        folded_points: timeline.folded,
        unlisted_findings: unlisted as u64,
    };
    let notices = timeline.notices.iter().cloned().map(Remark::Notice);
    range.chain(from_analysis).chain(notices).chain([Remark::Overflows(overflows)]).collect()
}

fn outstanding(timeline: &Timeline) -> BTreeMap<Pool, Outstanding> {
    let mut sums = BTreeMap::from(
        [Pool::Heap, Pool::Mapping, Pool::Shared, Pool::Device, Pool::PageLocked, Pool::Pooled, Pool::Arena]
            .map(|pool| (pool, Amount::default())),
    );
    for (&(_, pool, _), history) in
        timeline.histories().filter(|((stack, pool, _), _)| *stack != StackId::PREEXISTING && !pool.is_hint())
    {
        history.changes.iter().for_each(|&(_, amount)| *sums.entry(pool).or_default() += amount);
    }
    sums.into_iter().map(|(pool, sum)| (pool, Outstanding { bytes: sum.bytes, blocks: sum.blocks })).collect()
}

/// One machine's part in a job.
#[derive(Debug, Serialize)]
pub struct NodeSummary {
    /// The node's name, as the findings give it.
    pub name: String,
    /// The node's root process, or `None` if it was never traced.
    pub pid: Option<Pid>,
    pub verdict: Verdict,
    /// The clock that ended the node's epochs.
    pub clock: Option<Clock>,
    /// The number of epochs that were judged.
    pub epochs: usize,
    /// Why the node dropped out, if it did.
    #[serde(skip)]
    pub dropped_out: Option<Dropout>,
}
