//! Decides what the growth of each site, and of the job, amounts to.
//!
//! The ledger nominates sites. Wherever it may be incomplete, the memory that the kernel reports
//! must agree before the answer is confident.

mod allocations;
mod counts;
mod devices;
mod kinds;
mod pages;
mod peaks;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::ops::Range;

use tracer_model::units::plural;
use tracer_model::{Ending, Gpu, Memory, Pool};

use crate::boundaries::Boundaries;
use crate::sites::{self, Group, Kind, Part};
use crate::trend::{self, MIN_EPOCHS, Shape};
pub use kinds::{Cause, Verdict};
pub(crate) use pages::SHARE_OF_JOB;

pub(crate) const TOO_EARLY: &str =
    "Memory rose, but it is too early to tell a leak from a buffer that fills. Trace more epochs.";

/// A cause of growth with its verdict.
#[derive(Clone)]
pub(crate) struct Judged<'a> {
    /// Its site, if it has one.
    pub(crate) group: Option<&'a Group<'a>>,
    /// The points at which that site's stacks are the telling ones.
    pub(crate) points: Range<usize>,
    pub(crate) verdict: Verdict,
    pub(crate) cause: Cause,
    pub(crate) memory: Memory,
    /// Its GPU, where it has no site to tell of that.
    pub(crate) device: Gpu,
    pub(crate) shape: Shape,
    /// In how many epochs it grew, or piled up.
    pub(crate) epochs: usize,
    /// For what comes and goes within an epoch: its height.
    pub(crate) height: f64,
    /// The rate of the heap holes that it pins.
    pub(crate) holes: f64,
}

impl<'a> Judged<'a> {
    /// The bytes gained over the judged epochs, or within one.
    pub(crate) fn gained(&self) -> f64 {
        match self.shape {
            Shape::Flat => self.height,
            Shape::Growing(growth) => growth.total,
            Shape::Filled { bytes, .. } | Shape::Unsettled { bytes, .. } => bytes,
        }
    }

    pub(crate) fn rate(&self) -> f64 {
        if let Shape::Growing(growth) = self.shape { growth.slope.rate } else { 0.0 }
    }

    /// What it has gained by growing, one-off jumps aside.
    pub(crate) fn growth(&self) -> Option<f64> {
        if let Shape::Growing(growth) = self.shape { Some(growth.total) } else { None }
    }

    /// Its site's parts, without the stacks that took a workspace which dwarfs its growth.
    pub(crate) fn parts(&self) -> Vec<Part<'a>> {
        let mut parts = self.group.map(|group| group.parts.clone()).unwrap_or_default();
        let Some(growth) = self.growth().filter(|_| self.cause == Cause::Allocations) else { return parts };
        let mut gains = BTreeMap::<_, f64>::new();
        for part in &parts {
            *gains.entry(part.stack).or_default() += part.history.change(&self.points).growth() as f64;
        }
        gains.retain(|_, gain| *gain <= 2.0 * growth);
        if gains.values().sum::<f64>() >= growth / 2.0 {
            parts.retain(|part| gains.contains_key(&part.stack));
        }
        parts
    }

    /// The part of it that is down to one site.
    fn part(&self, group: &'a Group<'a>, share: f64) -> Self {
        Self {
            group: Some(group),
            shape: self.shape.scaled(share),
            height: self.height * share,
            ..self.clone()
        }
    }
}

/// The verdict on a job.
pub(crate) struct Judgement<'a> {
    pub(crate) verdict: Verdict,
    /// Most important first.
    pub(crate) findings: Vec<Judged<'a>>,
    /// Why the verdict is `inconclusive`, each with what to do next.
    pub(crate) doubts: Vec<String>,
    /// Why the job could not be called healthy even without its findings.
    pub(crate) gaps: Vec<String>,
    /// What else was seen.
    pub(crate) remarks: Vec<String>,
}

struct Judge<'a> {
    boundaries: &'a Boundaries<'a>,
    groups: &'a [Group<'a>],
    /// The job's memory at each boundary.
    host: Vec<f64>,
    /// The boundary since which that has been flat, if it ends so.
    level_since: Option<usize>,
    /// Frees may have been missed, or allocations.
    ledger_incomplete: bool,
    findings: Vec<Judged<'a>>,
    doubts: Vec<String>,
    remarks: Vec<String>,
}

pub(crate) fn judge<'a>(boundaries: &'a Boundaries<'a>, groups: &'a [Group<'a>]) -> Judgement<'a> {
    let (counters, notices) = (boundaries.timeline.counters, &boundaries.timeline.notices);
    let losses = [counters.lost_events, counters.untracked_mappings, counters.untraced_processes];
    let host = boundaries.measured(|footprint| footprint.host_bytes);
    let mut judge = Judge {
        boundaries,
        groups,
        level_since: match trend::classify(&host) {
            Shape::Flat => Some(1),
            Shape::Filled { rest, .. } => Some(host.len() - 1 - rest),
            _ => None,
        },
        host,
        ledger_incomplete: losses != [0; 3] || notices.iter().any(|notice| notice.weakens_evidence),
        findings: Vec::new(),
        doubts: Vec::new(),
        remarks: Vec::new(),
    };
    for memory in [Memory::Host, Memory::Shared, Memory::Pinned, Memory::Device] {
        judge.weigh_allocations(memory);
    }
    judge.weigh_pages();
    judge.weigh_devices();
    judge.require_epochs();
    judge.weigh_peaks();
    judge.conclude()
}

impl<'a> Judge<'a> {
    /// A finding without a site, for a series with a shape.
    fn finding(&self, verdict: Verdict, cause: Cause, levels: &[f64], shape: Shape) -> Judged<'a> {
        let (points, memory, device) = (self.boundaries.span(), Memory::Host, None);
        let mut judged = Judged {
            group: None,
            points,
            verdict,
            cause,
            memory,
            device,
            shape,
            epochs: 0,
            height: 0.0,
            holes: 0.0,
        };
        let notable = judged.gained() / levels.len() as f64 / 10.0;
        judged.epochs = levels.windows(2).filter(|pair| pair[1] - pair[0] > notable).count();
        judged
    }

    /// Shares a finding out among the sites that a clue points to. Without any, it stays whole.
    fn by_clue(&self, whole: Judged<'a>, clue: Pool) -> Vec<Judged<'a>> {
        let points = self.after_start_up(&whole, clue).unwrap_or(whole.points.clone());
        let shares = sites::shares(self.groups, clue, &points);
        let parts: Vec<_> = shares.into_iter().map(|(group, share)| whole.part(group, share)).collect();
        if parts.is_empty() { vec![whole] } else { parts }
    }

    /// A rate leaves out what happens once at the start, such as a fork, and so must the shares of it.
    /// `None` if the clue says too little of the later epochs.
    fn after_start_up(&self, whole: &Judged<'a>, clue: Pool) -> Option<Range<usize>> {
        let (epochs, early) = (self.boundaries.epochs(), self.boundaries.epochs().div_ceil(4));
        let later = self.boundaries.points.get(early)? + 1..whole.points.end;
        let pointed = self.groups.iter().filter(|group| group.kind == Kind::Clue(clue));
        let (seen, grown) =
            (pointed.map(|group| group.gain(&later)).sum::<f64>(), whole.rate() * (epochs - early) as f64);
        (grown > 0.0 && seen >= grown / 4.0).then_some(later)
    }

    fn has(&self, wanted: impl Fn(Verdict) -> bool) -> bool {
        self.findings.iter().any(|finding| wanted(finding.verdict))
    }

    /// No trend counts on too few epochs.
    fn require_epochs(&mut self) {
        if self.boundaries.epochs() < MIN_EPOCHS {
            self.remarks.clear();
            self.doubts.clear();
            self.findings.iter_mut().for_each(|finding| finding.verdict = Verdict::Inconclusive);
        }
    }

    /// Why a job cannot be called healthy, whatever its findings.
    fn doubt_health(&mut self) {
        let (boundaries, timeline) = (self.boundaries, self.boundaries.timeline);
        if !timeline.kills.is_empty() {
            let doubt = "The job was killed for memory, but nothing in it was seen to grow towards that. It may need \
                 more than its limit, or share that with something else. Raise the limit, or trace it from its start.";
            self.doubts.push(doubt.into());
        } else if self.died_of_refusal() {
            let doubt = "The job ran out of GPU memory, but nothing in it was seen to grow from epoch to epoch. One epoch may \
                 need more than there is: see which lines held it.";
            self.doubts.push(doubt.into());
        } else if boundaries.epochs() < MIN_EPOCHS || boundaries.improvised {
            let ended =
                if boundaries.improvised { timeline.true_epochs().count() } else { boundaries.epochs() };
            self.doubts.push(format!(
                "Only {} ended, and a verdict needs {MIN_EPOCHS}. Trace for longer, or mark shorter epochs.",
                plural(ended as u64, "whole epoch")
            ));
        } else if timeline.snapshot.is_blind() {
            let doubt = "Without a view of its allocations, a leak cannot be told from heap holes or ruled out. \
                 Start the job with `leakline run`, or attach as root.";
            self.doubts.push(doubt.into());
        } else if timeline.notices.iter().any(|notice| notice.code == "tensors_unseen") {
            let doubt = "A framework's tensors could not be followed, so a leak of them cannot be ruled out. See the note below.";
            self.doubts.push(doubt.into());
        } else if self
            .findings
            .iter()
            .any(|finding| finding.memory == Memory::Device && finding.cause == Cause::Resident)
        {
            let doubt =
                "The job's GPU memory grows, by NVML, but no allocation that was seen accounts for that.";
            self.doubts.push(doubt.into());
        } else if timeline.ending == Some(Ending::Yielded) {
            let doubt =
                "Memory ran so short that the trace had to end. Run leakline outside the job's cgroup.";
            self.doubts.push(doubt.into());
        }
    }

    fn conclude(mut self) -> Judgement<'a> {
        self.doubt_health();
        let gaps = self.doubts.clone();
        if self.has(Verdict::is_harmful) {
            self.doubts.clear();
        } else if gaps.is_empty() && self.has(|verdict| verdict == Verdict::Inconclusive) {
            self.doubts.push(TOO_EARLY.into());
        } else if gaps.is_empty() && self.boundaries.clock.is_arbitrary() {
            let remark = "These are not the job's own epochs. A leak that comes less often than the trace is long, as \
                 at an evaluation, would not have shown.";
            self.remarks.push(remark.into());
        }
        let timeline = self.boundaries.timeline;
        if self.boundaries.improvised && timeline.true_epochs().next().is_none() && timeline.kills.is_empty()
        {
            let remark = "No epoch ended during the trace: this memory may yet be released when one does.";
            self.remarks.extend(self.has(|verdict| verdict == Verdict::Leak).then(|| remark.into()));
        }
        if let merged @ 1.. = self.groups.iter().map(|group| group.merged as u64).sum() {
            let sites = plural(merged, "minor site");
            self.remarks.push(format!(
                "{sites} were judged together, to save time. A shorter range of --epochs parts more of them."
            ));
        }
        let epochs = self.boundaries.epochs() as f64;
        // A cause is as large as all its sites together, and the holes that they pin.
        let size = |finding: &Judged<'_>| finding.gained() + finding.holes * epochs;
        let totals = Verdict::HARMFUL.map(|verdict| {
            (
                verdict,
                self.findings.iter().filter(|finding| finding.verdict == verdict).map(size).sum::<f64>(),
            )
        });
        let total = |finding: &Judged<'_>| {
            totals.iter().find(|sum| sum.0 == finding.verdict).map_or(-1.0, |sum| sum.1)
        };
        self.findings.sort_by(|a, b| {
            total(b).total_cmp(&total(a)).then(a.verdict.cmp(&b.verdict)).then(size(b).total_cmp(&size(a)))
        });
        let verdict = match self.findings.first() {
            _ if !self.doubts.is_empty() => Verdict::Inconclusive,
            first => first.map_or(Verdict::Steady, |finding| finding.verdict),
        };
        Judgement { verdict, findings: self.findings, doubts: self.doubts, gaps, remarks: self.remarks }
    }
}
