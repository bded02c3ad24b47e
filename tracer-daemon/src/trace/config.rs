//! What a client asks of a trace.

use std::sync::mpsc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tracer_model::Pid;
use tracer_model::budget::BudgetLimit;

use crate::epochs::ClockChoice;
use crate::limits::self_limits::TableSizes;
use crate::process::root::RootProcess;
use crate::sources::sampler::Sampler;

/// What the daemon has settled before it starts a trace's worker.
#[derive(Serialize, Deserialize)]
pub(crate) struct TraceSetup {
    pub(crate) id: String,
    /// The client's encoded `StartTraceRequest`.
    pub(crate) request: Vec<u8>,
    /// This and the next field are those of [`tracer_common::config::ProbeSettings`].
    pub(crate) salt: u64,
    pub(crate) block_sample_log2: u32,
    pub(crate) sizes: TableSizes,
    /// Why the kernel programs could not be loaded, if so.
    pub(crate) no_probes: Option<String>,
}

/// What to trace, and until when.
pub(crate) struct TraceConfig {
    pub(crate) root: RootProcess,
    pub(crate) client_pid: Option<Pid>,
    pub(crate) clock: ClockChoice,
    /// Whether the root process has yet to `exec` the job, as under `leakline run`.
    pub(crate) from_start: bool,
    /// Whether the job has other nodes, which may be the only ones that print its epochs.
    pub(crate) is_multi_node: bool,
    pub(crate) epochs: Option<u64>,
    pub(crate) duration: Option<Duration>,
    /// An exact trace has no budget.
    pub(crate) allowance: Option<BudgetLimit>,
    pub(crate) sampler: Option<Sampler>,
    pub(crate) with_holders: bool,
}

/// A request to a running trace.
pub(crate) enum Command {
    /// Starts an epoch with this label, and answers once the previous epoch has been closed.
    Mark(String, mpsc::Sender<()>),
    Stop,
}
