//! Judges growth that no allocation accounts for: copies, holes, buffers that fill, and page cache.

use tracer_model::units::bytes;
use tracer_model::{Causes, Memory, Pool};

use super::{Judge, Judged};
use crate::report::{Cause, Verdict};
use crate::sites::{self, Kind, Site};
use crate::trend::{self, Growth, MIN_EPOCHS, MIN_GROWTH, Shape};

/// Healthy jobs copy some pages and open some holes. They count from this share of the job.
pub(crate) const SHARE_OF_JOB: f64 = 0.05;
/// Growth that is uneven, or has stopped, counts from this share.
const GREAT_SHARE: f64 = 5.0 * SHARE_OF_JOB;
const MIN_PERIODS: usize = 8;
const MIN_BLURRED_STEPS: usize = 6;
/// Waiting for memory for this share of the time is thrashing.
const THRASHING: f64 = 0.05;

/// The boundaries at which the page tables were walked.
struct Walks {
    at: Vec<(usize, Causes)>,
    /// The mean number of epochs between them.
    gap: f64,
}

impl Walks {
    fn of(&self, cause: impl Fn(&Causes) -> u64) -> Vec<f64> {
        self.at.iter().map(|(_, causes)| cause(causes) as f64).collect()
    }

    /// What some causes hold beyond the ledger's `live`.
    fn beyond(&self, live: &[f64], cause: impl Fn(&Causes) -> u64) -> Vec<f64> {
        self.at.iter().map(|(index, causes)| cause(causes) as f64 - live[*index]).collect()
    }

    fn rate(&self, levels: &[f64]) -> f64 {
        trend::slope(levels).rate / self.gap
    }

    fn per_epoch(&self, growth: Growth) -> Shape {
        Shape::Growing(Growth { slope: growth.slope.scaled(1.0 / self.gap), ..growth })
    }
}

/// A healthy heap settles in a few uneven steps, so only growth in most epochs counts, or that
/// which keeps to a period for long. Says too whether it is slowing.
fn regular(levels: &[f64]) -> Option<(Growth, bool)> {
    let epochs = levels.len().checked_sub(1)?;
    let (growth, slowing) = match trend::classify(levels) {
        Shape::Growing(growth) => (growth, false),
        Shape::Unsettled { slowing: true, bytes } => {
            let slope = trend::slope(levels);
            (
                Growth {
                    slope,
                    total: bytes.min(slope.rate * epochs as f64),
                    steps: epochs,
                    period: 1,
                    is_periodic: true,
                },
                true,
            )
        }
        _ => return None,
    };
    let covered = growth.steps * if growth.steps >= MIN_PERIODS { growth.period } else { 1 };
    // Growth at an epoch's very end races its measurement, and falls now into that epoch and now into the next.
    let is_blurred = growth.steps >= MIN_BLURRED_STEPS
        && levels.windows(3).all(|two_epochs| two_epochs[2] - two_epochs[0] > growth.slope.rate / 2.0);
    (growth.total >= MIN_GROWTH && (covered * 4 >= epochs * 3 || is_blurred)).then_some((growth, slowing))
}

fn heap(causes: &Causes) -> u64 {
    causes.live_heap.saturating_add(causes.allocator_slack)
}

impl<'a> Judge<'a> {
    pub(super) fn weigh_pages(&mut self) {
        let at = self
            .boundaries
            .at()
            .enumerate()
            .filter_map(|(index, point)| Some((index, point.footprint.causes?)));
        let at: Vec<_> = at.collect();
        let mut is_explained = false;
        if let [(first, _), .., (last, _)] = at[..]
            && at.len() > MIN_EPOCHS
        {
            let walks = Walks { gap: (last - first) as f64 / (at.len() - 1) as f64, at };
            is_explained = self.weigh_copies(&walks) | self.weigh_holes(&walks) | self.weigh_filling(&walks);
            self.check_estimates(&walks);
        }
        let live = self.boundaries.live(Pool::is_in_ram);
        let rest: Vec<f64> = self.host.iter().zip(&live).map(|(host, live)| host - live).collect();
        if let Some((growth, _)) = regular(&self.host).and(regular(&rest)).filter(|_| !is_explained) {
            let doubt = format!(
                "The job's memory grows by {} per epoch beyond its live allocations, and the cause did not show. \
                 Suspect an allocator that was not probed; if the job is very large, trace more epochs.",
                bytes(growth.slope.rate as i64)
            );
            // Where allocations may have been missed, any growth may be a leak.
            let counts = self.is_large(growth.total) || self.ledger_incomplete;
            if counts { &mut self.doubts } else { &mut self.remarks }.push(doubt);
        }
        self.check_ledger();
        self.weigh_page_cache();
        self.weigh_dev_shm();
    }

    /// Where allocations may have been missed, a job that still grows is not healthy, however unevenly it does.
    fn check_ledger(&mut self) {
        let gained = match trend::classify(&self.host) {
            Shape::Growing(growth) => growth.total,
            Shape::Unsettled { bytes, slowing: false } => bytes,
            _ => return,
        };
        let is_clear = self.doubts.is_empty() && !self.has(Verdict::is_harmful);
        if self.ledger_incomplete && is_clear && gained >= MIN_GROWTH && self.is_large(gained) {
            self.doubts.push(format!(
                "The job's memory has grown by {}, and some of its allocations were not seen. Trace it for longer, or \
                 from its start with `leakline run`.",
                bytes(gained as i64)
            ));
        }
    }

    /// A count of the heap that fails leaves its last figures standing, which reads as a rest. The walks
    /// measure the same heap in another way.
    fn check_estimates(&mut self, walks: &Walks) {
        let is_estimated =
            self.boundaries.timeline.overhead.is_some_and(|cost| cost.estimated_since.is_some());
        if let Shape::Growing(growth) = trend::classify(&walks.of(|causes| causes.live_heap))
            && is_estimated
            && self.is_large(growth.total)
            && !self.has(Verdict::is_harmful)
        {
            self.doubts.push(format!(
                "The live heap grows by {} per epoch, but its counts by size do not show where. Raise --burst or \
                 --budget, or use `leakline run`.",
                bytes((growth.slope.rate / walks.gap) as i64)
            ));
        }
    }

    fn is_large(&self, bytes: f64) -> bool {
        bytes >= SHARE_OF_JOB * self.host.first().copied().unwrap_or(0.0)
    }

    /// Lists regular growth that is large beside the job, and remarks on the rest.
    fn list_if_large(&mut self, finding: Judged<'a>, clue: Pool, what: &str) {
        if self.is_large(finding.gained()) {
            self.findings.extend(self.by_clue(finding, clue));
        } else if finding.rate() > 0.0 {
            let rate = bytes(finding.rate() as i64);
            self.remarks
                .push(format!("{what} by {rate} per epoch, too little to judge. A longer trace would tell."));
        }
    }

    /// Each of these three says whether it has accounted for regular growth.
    fn weigh_copies(&mut self, walks: &Walks) -> bool {
        let levels = walks.of(|causes| causes.copy_on_write);
        let Some((growth, _)) = regular(&levels) else { return false };
        // A worker's leak may fill free heap that it inherited. Those copies are the leak itself.
        let others = |causes: &Causes| {
            [causes.copy_on_write, causes.allocator_slack]
                .into_iter()
                .fold(causes.host_bytes(), u64::saturating_sub)
        };
        let leaked = -walks.rate(&walks.beyond(&self.boundaries.live(Pool::is_in_ram), others));
        if leaked < growth.slope.rate / walks.gap / 2.0 {
            let finding = self.finding(Verdict::CopyOnWrite, Cause::Copies, &levels, walks.per_epoch(growth));
            self.list_if_large(finding, Pool::Copied, "Forked processes' copies of shared pages grow");
        }
        true
    }

    fn weigh_holes(&mut self, walks: &Walks) -> bool {
        // This is steadier than the slack itself, which a walk meets at some point of a step.
        let levels =
            walks.beyond(&self.boundaries.live(|pool| matches!(pool, Pool::Heap | Pool::Pooled)), heap);
        let (rate, slack) = (walks.rate(&levels), walks.rate(&walks.of(|causes| causes.allocator_slack)));
        if slack < rate / 2.0 || rate * (self.boundaries.epochs() as f64) < MIN_GROWTH {
            return false;
        }
        if self.tie_to_leaks(rate) {
            return true;
        }
        let Some((growth, slowing)) = regular(&levels) else { return false };
        let verdict = if slowing { Verdict::Inconclusive } else { Verdict::Fragmentation };
        let finding = self.finding(verdict, Cause::Holes, &levels, walks.per_epoch(growth));
        self.list_if_large(finding, Pool::Pinned, "Holes in the heap grow");
        true
    }

    /// Puts holes down to the leaks in the heap, unless other sites are seen to pin most of them.
    fn tie_to_leaks(&mut self, rate: f64) -> bool {
        let in_heap = |finding: &Judged<'_>| {
            let has_blocks =
                finding.group.is_some_and(|group| group.parts.iter().any(|part| part.pool == Pool::Heap));
            finding.verdict == Verdict::Leak && has_blocks
        };
        let span = self.boundaries.span();
        let mut pins = sites::shares(self.groups, Pool::Pinned, &span);
        if pins.iter().map(|(group, _)| group.gain(&span)).sum::<f64>()
            < rate * self.boundaries.epochs() as f64 / 4.0
        {
            pins.clear();
        }
        let weight = |finding: &Judged<'_>| {
            let site = finding.group.map_or(Site::Unknown, |group| group.site);
            let pinned = pins.iter().find(|(group, _)| group.site == site).map_or(0.0, |&(_, share)| share);
            if pins.is_empty() { finding.rate() } else { pinned }
        };
        let all: f64 = self.findings.iter().filter(|finding| in_heap(finding)).map(weight).sum();
        if all < 0.25 {
            return false;
        }
        for finding in self.findings.iter_mut().filter(|finding| in_heap(finding)) {
            finding.holes = rate * weight(finding) / all;
        }
        true
    }

    /// Memory that was allocated earlier and becomes resident as it is written.
    fn weigh_filling(&mut self, walks: &Walks) -> bool {
        let is_blind = self.boundaries.timeline.snapshot.is_blind();
        let written = |causes: &Causes| {
            let opaque = if is_blind { 0 } else { causes.opaque_heap };
            let rest = [causes.allocator_slack, causes.copy_on_write, opaque, causes.unclassified];
            rest.into_iter().fold(causes.host_bytes(), u64::saturating_sub)
        };
        // The lesser of the two, so that neither a leak nor the release of untouched blocks counts.
        let (resident, levels) =
            (walks.of(written), walks.beyond(&self.boundaries.live(Pool::is_in_ram), written));
        let share = |cause: fn(&Causes) -> u64| walks.rate(&walks.of(cause)) / walks.rate(&levels);
        let are_stacks = share(|causes| causes.thread_stacks) > 0.5;
        let great = MIN_GROWTH.max(GREAT_SHARE * self.host[0]);
        let rises =
            |least: f64| matches!(trend::classify(&resident), Shape::Growing(it) if it.total >= least);
        let shape =
            match (regular(&levels).filter(|_| regular(&resident).is_some()), trend::classify(&levels)) {
                (Some((growth, false)), _) if growth.slope.rate >= trend::slope(&resident).rate / 10.0 => {
                    walks.per_epoch(growth)
                }
                (Some((growth, true)), _) => Shape::Unsettled { bytes: growth.total, slowing: true },
                // Unlike a heap, stacks do not settle by uneven steps.
                (None, Shape::Growing(growth)) if are_stacks && rises(MIN_GROWTH) => walks.per_epoch(growth),
                (None, Shape::Growing(growth)) if growth.total >= great && rises(great) => {
                    Shape::Unsettled { bytes: growth.total, slowing: false }
                }
                (_, filled @ Shape::Filled { bytes, .. })
                    if bytes >= great && matches!(trend::classify(&resident), Shape::Filled { .. }) =>
                {
                    filled
                }
                _ => return false,
            };
        // In a heap that cannot be read, holes look like blocks.
        let is_sure =
            if is_blind { share(|causes| causes.opaque_heap) < 0.5 } else { !self.ledger_incomplete };
        let verdict = match shape {
            Shape::Growing(_) if is_sure => Verdict::Leak,
            Shape::Filled { .. } => Verdict::Bounded,
            _ => Verdict::Inconclusive,
        };
        let mut finding =
            self.finding(verdict, if is_blind { Cause::Resident } else { Cause::Filling }, &levels, shape);
        if verdict == Verdict::Leak && are_stacks {
            finding.cause = Cause::ThreadStacks;
        } else if verdict == Verdict::Leak && share(|causes| causes.shared) > 0.5 {
            finding.memory = Memory::Shared;
        }
        finding.group = self.groups.iter().find(|group| group.kind == Kind::Clue(Pool::Resident));
        // A walk comes a moment after the ledger's cut, so small differences between them mean nothing.
        self.list_if_large(finding, Pool::Touched, "Resident memory outgrows the allocations");
        is_sure || is_blind
    }

    fn weigh_page_cache(&mut self) {
        let levels = self.boundaries.measured(|footprint| footprint.page_cache_bytes);
        if let Some((growth, _)) = regular(&levels) {
            self.findings.push(self.finding(
                Verdict::PageCache,
                Cause::PageCache,
                &levels,
                Shape::Growing(growth),
            ));
        }
        let refaults = trend::slope(&self.boundaries.measured(|footprint| footprint.refault_bytes)).rate;
        let stalled = self.boundaries.measured(|footprint| (footprint.stalled_seconds * 1e3) as u64);
        let stalled = stalled.last().zip(stalled.first()).map_or(0.0, |(last, first)| last - first) / 1e3;
        if refaults >= MIN_GROWTH && stalled >= THRASHING * self.boundaries.seconds() {
            self.remarks.push(format!(
                "The page cache is thrashing: {} per epoch is read again after its eviction, and {:.0}% of the time is \
                 spent waiting for memory. Give the job more, or read less.",
                bytes(refaults as i64),
                100.0 * stalled / self.boundaries.seconds()
            ));
        }
    }

    /// Files in `/dev/shm` take RAM though nothing maps them. They may be another job's.
    fn weigh_dev_shm(&mut self) {
        let used = self.boundaries.measured(|footprint| {
            footprint.shared_headroom.map_or(0, |room| room.limit_bytes.saturating_sub(room.free_bytes))
        });
        let mapped = self.boundaries.live(|pool| pool == Pool::Shared);
        let rest: Vec<f64> = used.iter().zip(mapped).map(|(used, mapped)| used - mapped).collect();
        if let Some((growth, _)) = regular(&used).and(regular(&rest)) {
            self.remarks.push(format!(
                "/dev/shm gains {} per epoch in files that the job has not mapped. They take RAM until they are removed: \
                 list them, to see whether the job leaves them behind.",
                bytes(growth.slope.rate as i64)
            ));
        }
    }
}
