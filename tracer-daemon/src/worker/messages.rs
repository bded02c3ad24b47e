//! Defines what the daemon sends to a worker.

use serde::{Deserialize, Serialize};
use tracer_model::Pid;

use crate::ipc::requests::User;
use crate::trace::TraceSetup;

/// The first message. With it come the broker's socket, the root's pidfd and, if there are probes, their ring.
#[derive(Serialize, Deserialize)]
pub(crate) struct Start {
    /// The user as whom the worker runs.
    pub(crate) user: User,
    pub(crate) max_memory: u64,
    /// The root process, and its command line.
    pub(crate) pid: Pid,
    pub(crate) command: Vec<String>,
    pub(crate) client_pid: Option<Pid>,
    pub(crate) task: Task,
}

/// The worker answers each with a `Result`, whose error is a [`crate::error::RequestError`].
#[derive(Serialize, Deserialize)]
pub(crate) enum Task {
    /// Answered with nothing, once the probes are in place.
    Trace(TraceSetup),
    /// Answered with an encoded `Inventory`.
    Snapshot,
    /// Answered with a list of what a trace would not see.
    Diagnose,
}

/// A later message to the worker of a trace. The answer says whether an epoch was marked.
#[derive(Serialize, Deserialize)]
pub(crate) enum Order {
    Mark(String),
    Stop,
}
