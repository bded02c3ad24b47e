//! Defines the updates that the daemon sends and that a recording holds. They carry measurements and no
//! verdicts: clients make those, so old recordings gain from better analysis.

use serde::Serialize;

use crate::clock::{Clock, Step};
use crate::deltas::Delta;
use crate::devices::{DeviceOom, DeviceUse};
use crate::footprint::Footprint;
use crate::frames::{Frame, FrameId, Stack, StackId};
use crate::holders::HolderSearch;
use crate::notices::Notice;
use crate::process::{Member, Pid};

/// When in an epoch a stack allocated the memory that it still had at the end.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Timing {
    pub stack: StackId,
    pub bytes: u64,
    /// The mean time of allocation, in seconds from the epoch's start.
    pub mean_seconds: f64,
    /// The standard deviation of the time of allocation.
    pub spread_seconds: f64,
}

/// Running totals since the trace began. Every limit in the daemon counts its overflows here.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Counters {
    pub events: u64,
    /// Events that the kernel could not deliver.
    pub lost_events: u64,
    pub stacks: u64,
    /// Stacks that reach a Python frame or the thread's root.
    pub complete_stacks: u64,
    /// Blocks whose stack did not fit in the ring, the stack table or a window.
    pub lost_stacks: u64,
    /// Writes that were not wholly searched for epochs.
    pub lost_output: u64,
    /// Epoch marks that came too fast and were merged with the next.
    pub merged_epochs: u64,
    /// Children that did not fit in the table of processes.
    pub untraced_processes: u64,
    /// Mappings and GPU blocks that did not fit in the ledger.
    pub untracked_mappings: u64,
    /// Times that the ledger filled up and went on with a sparser sample.
    pub thinnings: u64,
    /// Times that a full cache of names or unwind rules was emptied.
    pub cache_resets: u64,
    /// Additions to the page cache that did not fit in the table of files.
    pub uncounted_cache: u64,
    /// Out-of-memory errors on GPUs that came too fast to be listed.
    pub unlisted_refusals: u64,
}

/// What tracing has cost the job so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Overhead {
    /// The CPU time that probes and the sampler have added.
    pub added_seconds: f64,
    /// The lesser of the job's elapsed and CPU time, without the added time.
    pub running_seconds: f64,
    /// The elapsed time by which the added time has held the job up.
    pub delay_seconds: f64,
    /// The number of probe windows so far.
    pub windows: u64,
    /// Since when the heap has been counted by censuses instead of probes, in seconds since the trace began.
    pub estimated_since: Option<f64>,
}

/// The most processes whose RAM a span lists.
pub const MAX_SPAN_PROCESSES: usize = 128;
/// A stretch of the trace and its deltas. The other fields are readings taken at its end.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Span {
    /// When the span ended, in seconds since the trace began.
    pub end_seconds: f64,
    pub footprint: Footprint,
    pub counters: Counters,
    /// The cost so far, or `None` if the job is only polled.
    pub overhead: Option<Overhead>,
    pub step: Option<Step>,
    pub devices: Vec<DeviceUse>,
    /// Whether the job uses a GPU through a framework's cache whose tensors and totals are both unseen.
    pub has_unread_cache: bool,
    /// Rises each time that the tensors' totals of all processes have been read. It is 0 while tensors are not estimated.
    pub tensor_readings: u64,
    /// Whether heaps are counted by size, and none was counted at the span's end.
    pub has_old_census: bool,
    /// The largest processes, each with its share of the job's RAM in bytes.
    pub processes: Vec<(Pid, u64)>,
    /// The most bytes that one sampled block of the heap stood for since the last span, or 0 in an older
    /// recording.
    pub max_sample_bytes: u64,
    /// What changed, hints included.
    pub deltas: Vec<Delta>,
}

/// The span between two marks.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Epoch {
    /// Counts whole epochs from 1; 0 for the part before the first mark or after the last.
    pub index: u64,
    /// The text of the mark that began the epoch.
    pub label: String,
    /// The number of epochs that the job plans to run, such as the 15 of `Epoch 3/15`.
    pub planned: Option<u64>,
    pub clock: Clock,
    pub seconds: f64,
    /// The RAM that was gained gradually within the epoch and released again.
    pub piled_bytes: u64,
    /// Like `piled_bytes`, for GPU memory.
    pub device_piled_bytes: u64,
    /// The timings of the stacks that grew most.
    pub timings: Vec<Timing>,
    /// The epoch's changes, including those that its ticks have already reported.
    pub span: Span,
}

/// The state from which the deltas start.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Snapshot {
    /// The trace's id in its daemon.
    pub trace: String,
    /// The root process.
    pub pid: Pid,
    pub command: Vec<String>,
    pub host: String,
    /// The start, in seconds since 1970.
    pub started_unix: u64,
    /// Whether every block is tracked.
    pub exact: bool,
    /// Whether kernel probes are missing.
    pub without_probes: bool,
    /// Whether the sampler is offered to the job.
    pub with_sampler: bool,
    /// Whether intervals were asked for, and so are the epochs that the user means.
    pub fixed_intervals: bool,
    /// Whether the daemon searches for the holders of leaks.
    pub with_holders: bool,
    pub footprint: Footprint,
}

impl Snapshot {
    /// Whether the trace sees no calls, so that it has only what can be read through `/proc`.
    pub fn is_proc_only(&self) -> bool {
        self.without_probes && !self.with_sampler
    }
}

/// Why a trace ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Ending {
    /// The trace reached the number of epochs or the time that was asked for.
    Done,
    /// A client or a signal stopped it.
    Stopped,
    JobEnded,
    /// The daemon could not go on; a notice says why.
    Failed,
    /// Memory ran short, so the daemon ended the trace to leave its own memory to the job.
    Yielded,
}

/// One message of a trace's stream, and one record of its recording. Updates need no number: a stream never
/// changes, so a client resumes it by a count.
#[derive(Clone, Debug, PartialEq)]
pub enum Update {
    /// Always first.
    Snapshot(Snapshot),
    /// Frames and stacks, sent before the first delta that uses them.
    Names(Vec<(FrameId, Frame)>, Vec<Stack>),
    /// Changes since the last tick or epoch, while an epoch is long.
    Tick(Span),
    Epoch(Epoch),
    Notice(Notice),
    /// A process has joined the job, or changed its role.
    Member(Member),
    /// The kernel has killed this process for memory.
    Killed(Pid),
    /// A GPU allocation has failed. The span before this update ends at that moment.
    DeviceOom(DeviceOom),
    /// A search for a holder has ended.
    Search(HolderSearch),
    /// Always last.
    End(Ending),
}
