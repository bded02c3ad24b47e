//! Finds the gaps in a trace that keep a job from being called healthy, whatever its findings.

use tracer_model::{Ending, Memory, NoticeCode};

use super::caveats::{Doubt, Remark};
use super::kinds::{Cause, Verdict};
use super::raw_finding::RawFinding;
use crate::constants::{MIN_EPOCHS, is_most};
use crate::series::boundaries::Boundaries;

/// Returns the most serious gap in the evidence, if there is any.
pub(super) fn first(boundaries: &Boundaries<'_>, findings: &[RawFinding<'_>]) -> Option<Doubt> {
    let timeline = boundaries.timeline;
    // A job may have a context for a while before its first tensor, and only then can its cache be found.
    let has_unread_cache = boundaries.at().next_back().is_some_and(|point| point.has_unread_cache)
        || is_most(
            boundaries.at().filter(|point| point.has_unread_cache).count() as f64,
            boundaries.points.len() as f64,
        );
    let has_few_readings =
        boundaries.tensors_are_current().filter(|&is_current| is_current).count() <= MIN_EPOCHS;
    let ended = timeline.job_epochs().count();
    let gaps = [
        (timeline.has_kills(), Doubt::Killed),
        (timeline.died_of_device_oom(), Doubt::DeviceOom),
        (boundaries.is_fallback && ended >= MIN_EPOCHS, Doubt::EpochsStopped),
        (boundaries.is_fallback, Doubt::TooFewEpochs(ended)),
        (boundaries.epochs() < MIN_EPOCHS, Doubt::TooFewEpochs(boundaries.epochs())),
        (!timeline.sees_blocks(), Doubt::AllocationsUnseen),
        (timeline.has_notice(NoticeCode::TensorsUnseen) || has_unread_cache, Doubt::TensorsUnseen),
        (has_few_readings, Doubt::TooFewReadings),
        (findings.iter().any(is_unexplained_on_device), Doubt::UnexplainedDeviceGrowth),
        (timeline.ending == Some(Ending::Yielded), Doubt::Yielded),
    ];
    gaps.into_iter().find_map(|(applies, doubt)| applies.then_some(doubt))
}

fn is_unexplained_on_device(finding: &RawFinding<'_>) -> bool {
    finding.memory == Memory::Device && finding.cause == Cause::Resident
}

/// Returns what the reader must know about a verdict that does not rest on the job's own epochs.
pub(super) fn caveat(boundaries: &Boundaries<'_>, verdict: Verdict) -> Option<Remark> {
    let timeline = boundaries.timeline;
    let is_one_epoch = boundaries.is_fallback && timeline.job_epochs().next().is_none();
    if is_one_epoch && !timeline.has_kills() && verdict == Verdict::Leak {
        return Some(Remark::NoEpochEnded);
    }
    (boundaries.clock.is_synthetic() && verdict > Verdict::Inconclusive).then_some(Remark::SyntheticEpochs)
}
