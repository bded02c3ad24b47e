//! Says why a verdict is inconclusive, and what to do next.

use tracer_analysis::constants::MIN_EPOCHS;
use tracer_analysis::report::{Doubt, Dropout, Report};
use tracer_model::units::{bytes, plural};

pub(crate) fn doubts(report: &Report) -> Vec<String> {
    report.doubts.iter().map(doubt).collect()
}

pub(crate) fn doubt(reason: &Doubt) -> String {
    match reason {
        Doubt::Killed => "The job was killed for memory, but nothing in it was seen to grow beforehand. It may need \
             more than its limit, or share the limit with another job. Raise the limit, or trace it from its start.".into(),
        Doubt::DeviceOom => "The job ran out of GPU memory, but nothing in it was seen to grow from epoch to epoch. \
             One epoch may need more than the GPU has. See which lines held the memory.".into(),
        Doubt::TooFewEpochs(ended) => format!(
            "Only {} ended, and a verdict needs {MIN_EPOCHS}. Trace for longer, or mark shorter epochs.",
            plural(*ended as u64, "whole epoch")
        ),
        Doubt::EpochsStopped => "The job's epochs stopped long before the trace ended. If you gave --epoch-regex, see that \
             the text it matches differs in every epoch. Otherwise trace for longer, or mark shorter epochs.".into(),
        Doubt::AllocationsUnseen => "The job's heap could not be read, so a leak cannot be told from heap holes or ruled \
             out. Start the job with `leakline run`, or attach as root.".into(),
        Doubt::TensorsUnseen => "A framework's tensors could not be followed, so a leak of them cannot be ruled out. See the note below.".into(),
        Doubt::TooFewReadings => "The GPU's tensors have been counted too few times for a verdict. Trace more epochs, or as root raise --budget.".into(),
        Doubt::CacheWithoutHolder => "A framework's cache grows, but its tensors are not followed and no variable was seen to keep them. \
             They may only be changing their sizes. For PyTorch's pinned memory, run leakline as root.".into(),
        Doubt::UnexplainedDeviceGrowth => "NVML reports that the job's GPU memory grows, but no allocation that was seen accounts for that.".into(),
        Doubt::RisingDevicePeaks => "Each epoch needs more GPU memory at its peak than the last, and the cache grows with it. \
             Look for inputs that get longer, or for a growing list that is emptied before the epoch ends.".into(),
        Doubt::Yielded => "Memory ran so short that the trace had to end. Run leakline outside the job's cgroup.".into(),
        Doubt::TooEarly(needed) => format!(
            "Memory rose, but it is too early to tell whether that goes on. Trace {}.",
            needed.map_or("more epochs".into(), |count| format!("about {}", plural(count, "more epoch")))
        ),
        Doubt::UnconfirmedLeak(rate) => format!(
            "Allocations seem to grow by {} per epoch, but frees may have been missed and the job's measured \
             memory does not confirm it. Trace it again from its start with `leakline run`.",
            bytes(*rate)
        ),
        Doubt::UnexplainedGrowth(rate) => format!(
            "The job's memory grows by {} per epoch beyond its live allocations, and the cause was not found. \
             Suspect an allocator that was not probed; if the job is very large, trace more epochs.",
            bytes(*rate)
        ),
        Doubt::NodeLost(node, reason) => format!("{node} dropped out: {}.", dropout(reason)),
        Doubt::OnNode(node, reason) => format!("{node}: {}", doubt(reason)),
    }
}

pub(crate) fn dropout(reason: &Dropout) -> &str {
    match reason {
        Dropout::Error(error) => error,
        Dropout::CutShort => "its trace is cut short",
        Dropout::DaemonFailed => "its daemon could not go on",
        Dropout::StoppedEarly => "its trace was stopped early",
    }
}
